# The guessing game, played by a model. Start `scripts/model-server` first, or name another model and base_url.
environment:
  type: guessing
  high: 10
  max_turns: 4
policy:
  type: llm
  model: smol
  base_url: http://127.0.0.1:8089/v1
  sampling: {temperature: 1.0, max_tokens: 24}
tasks: 4
group_size: 2
resources:
  concurrency: 4
output: ../runs/guessing_llm
