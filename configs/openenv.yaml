# An OpenEnv server. Start `python examples/openenv_server.py` first, which needs the openenv extra.
environment: {type: openenv, url: "http://127.0.0.1:8001"}
policy: random
tasks: 20
limits: {max_steps: 5}
output: ../runs/openenv
