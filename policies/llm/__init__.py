"""The `llm` policy.

`player` holds one episode's conversation, in the form that `protocols` sets. `client` makes each call, choosing a
server through `fleet`, and reading the answer with `replies`, `faults` and `tokens`.
"""
