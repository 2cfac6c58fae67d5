"""A small OpenEnv server: `python examples/openenv_server.py [PORT]`."""

import random
import sys
from typing import Any

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    """Guess the hidden number, from 0 to 9."""

    number: int


class Hint(Observation):
    hint: str


class Game(Environment):
    def reset(self, seed: int | None = None, episode_id: str | None = None, **options: Any) -> Hint:
        self.hidden = random.Random(seed).randrange(10)
        return Hint(hint="Guess.")

    def step(self, action: Guess, timeout_s: float | None = None, **options: Any) -> Hint:
        if action.number == self.hidden:
            return Hint(hint="Right.", reward=1, done=True)
        return Hint(hint="Higher." if action.number < self.hidden else "Lower.", reward=0)

    @property
    def state(self) -> State:
        return State()


if __name__ == "__main__":
    port = int(sys.argv[1]) if sys.argv[1:] else 8001
    uvicorn.run(create_fastapi_app(Game, Guess, Hint), host="127.0.0.1", port=port, log_level="warning")
