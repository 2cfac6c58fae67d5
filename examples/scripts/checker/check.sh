# Runs the agent's script on cases that it has never seen. cases.txt comes from the task: arguments, "=", the output.
set -e
test -s cases.txt
while IFS== read -r arguments expected; do
    test "$(sh "$WORKSPACE/tool.sh" $arguments </dev/null)" = "$expected"
done < cases.txt
