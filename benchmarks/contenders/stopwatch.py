"""How a contender reports its timed part. Peers import this too, so it needs only the standard library."""

import json
import time


def report(began: float, count: int) -> None:
    print(json.dumps([began, time.time(), count]), flush=True)
