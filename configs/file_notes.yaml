# Finding things in a folder, graded by the file that the agent leaves.
environment:
  type: file
  root_directory: ../examples/notes/folder
policy: ../examples/solvers.py:Clerk
tasks: ../examples/notes/tasks.jsonl
graders:
  - {type: file, path: result.txt}
limits:
  max_steps: 8
output: ../runs/file_notes
