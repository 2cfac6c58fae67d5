"""The `llm` policy.

`player` holds one episode's conversation, in the form that `protocols` sets. `caller` makes each call, choosing a
server through `fleet`, and reading the answer with `replies`, `faults` and `tokens`.
"""
