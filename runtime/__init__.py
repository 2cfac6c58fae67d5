"""A run, without Ray.

On the driver, a `config` goes through `preparing` to a `blueprint`, and the `scheduler` hands out the `plan`. In each
actor, a `worker` has a `slot` for each `episode` in flight. The `recorder` takes their reports into the `dataset`.
"""
