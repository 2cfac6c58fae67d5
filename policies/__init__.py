"""What acts in an episode.

`contract` says what the runtime needs of a policy, and `registry` builds one from a config. `scripted` adapts a user's
function or class, `uniform` is the `random` policy, and `opponent` lets any policy play the other side of a game.
`batched/` calls a user's network for many episodes at once.
`llm/` has a model play, and `agent/` a user's own agent. Each is a `model_policy`, which calls the client in `models/`,
and each records a `transcript`.
"""
