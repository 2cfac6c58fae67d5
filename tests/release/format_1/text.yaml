environment: worlds.py:Till
policy: worlds.py:Cashier
tasks: tasks.jsonl
graders: [exact]
resources: {actors: 1, concurrency: 1}
output: text
