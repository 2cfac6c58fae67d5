import os
from pathlib import Path

from rollmill import Action, Environment, InvalidAction, Observation, action


class Till(Environment):
    """Pay, and say how much."""

    def reset(self, *, task):
        if task["id"] == "crash" and (marks := sorted(Path(os.environ.get("CRASH_MARKS", "none")).glob("*"))):
            marks[0].unlink()
            os._exit(1)
        return Observation(task["prompt"], metadata={"open": True})

    @action
    def pay(self, coins: int):
        if coins < 1:
            raise InvalidAction("too few")
        return Observation({"paid": coins, "note": "thanks\n\N{GRINNING FACE}"}, reward=0.5)

    @action
    def finish(self, answer: str):
        return Observation("", done=True)


class Cashier:
    def reset(self, *, task):
        paying = [Action("pay", {"coins": coins}) for coins in (0, task["coins"])]
        self.actions = iter([*paying, Action("finish", {"answer": str(task["coins"])})])

    def act(self, observation):
        return next(self.actions)


def click(data):
    return Action("click", {"selector": "button"})
