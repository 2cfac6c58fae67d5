"""A Ray start, one actor call and a shutdown. Ray starts as it does for rollmill, which is quicker than its default."""

import ray

from rollmill.actors import embedded


@ray.remote
class Echo:
    def say(self, word: str) -> str:
        return word


with embedded.patched():
    ray.init(address="local", include_dashboard=False)
assert ray.get(Echo.remote().say.remote("hello")) == "hello"
ray.shutdown()
