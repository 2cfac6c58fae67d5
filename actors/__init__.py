"""All Ray code: starting or joining a cluster, the environment actor, the pool of them, and `spawn`."""
