"""Environments and policies as users write them, well and badly."""

import asyncio
import ctypes
import os
import random
import sqlite3
import sys
import time
from pathlib import Path
from typing import Annotated, Literal

import gymnasium
import numpy as np
import structlog
from gymnasium import spaces

import rollmill
from rollmill import Observation


def say_go(data):
    return "go"


async def say_go_later(data):
    await asyncio.sleep(0.002)
    return "go"


def roll_global_dice(data):
    return f"{random.random()} {np.random.normal()}"


class Counter(rollmill.Environment):
    """Count to three."""

    def reset(self):
        self.count = 0
        return Observation("at 0")

    def step(self, action):
        self.count += 1
        return Observation(f"at {self.count}", reward=float(self.count == 3), done=self.count == 3)


class AsyncCounter(rollmill.AsyncEnvironment):
    async def reset(self, *, seed=None):
        self.count = 0
        return Observation("at 0")

    async def step(self, action):
        count = self.count
        await asyncio.sleep(0.01)
        self.count = count + 1
        return Observation(f"at {self.count}", reward=float(self.count == 3), done=self.count == 3)


def make_counter():
    return Counter()


async def make_counter_later():
    return AsyncCounter()


class Calculator(rollmill.Environment):
    """Reach ten."""

    def reset(self):
        self.total = 0
        return Observation({"total": 0})

    @rollmill.action
    def add(self, amount: Annotated[int, "How much."], sign: Literal["plus", "minus"] = "plus"):
        """Add to the total."""
        if amount == 13:
            raise rollmill.InvalidAction("13 is unlucky")
        self.total += amount if sign == "plus" else -amount
        return Observation({"total": self.total}, reward=float(self.total == 10), done=self.total == 10)

    @rollmill.action
    def look(self):
        """Show the total."""
        return {"total": self.total}


class Scripted(rollmill.Environment):
    """Does what its task says: `{"at": "step", "do": "raise"}`. Its episodes take two steps."""

    def __init__(self, marks: Path | None = None):
        self.marks, self.task = marks, {}

    def reset(self, *, task):
        self.task, self.count = task, 0
        self._misbehave("reset")
        return Observation("ready")

    def step(self, action):
        self.count += 1
        if self.count == 2:
            self._misbehave("step")
        return Observation("on", reward=float(self.task.get("reward", 1)), done=self.count == 2)

    def close(self):
        self._misbehave("close")

    def _misbehave(self, stage):
        if self.task.get("at") != stage:
            return
        if self.task.get("once"):
            if (self.marks / self.task["id"]).exists():
                return
            (self.marks / self.task["id"]).touch()
        match self.task["do"]:
            case "raise":
                raise RuntimeError(f"broken {stage}{os.environ.get('WORLD_API_KEY', '')}")
            case "exit":
                sys.exit(3)
            case "cancel":
                raise asyncio.CancelledError
            case "segfault":
                ctypes.string_at(0)
            case "hang":
                time.sleep(600)
            case "spin":
                while True:
                    pass
            case "seize":  # C code that keeps every other thread out
                ctypes.PyDLL(None).sleep(600)
            case "swell":
                self.hoard = [b"x" * 2**20 + bytes([n % 256]) for n in range(600)]
                time.sleep(600)
            case "log":
                structlog.get_logger().info("from_user_code")
                print("printed by user code")


class Lottery(rollmill.Environment):
    """Say a word. The task lists the prize for each."""

    inline = True
    choices = ("a", "b")

    def reset(self, *, task):
        self.task = task
        if "hint" in task:
            self.instructions = task["hint"]
        return Observation(task.get("says", "Choose."))

    def step(self, action):
        if self.task.get("broken"):
            raise RuntimeError(f"broken {self.task['broken']}")
        return Observation(f"You said {action}.", float(self.task.get("prizes", {}).get(action, 0)), done=True)


class Sleeper(rollmill.AsyncEnvironment):
    async def reset(self, *, task):
        self.task = task
        return Observation("ready")

    async def step(self, action):
        try:
            await asyncio.sleep(self.task["sleep"])
        except asyncio.CancelledError:
            if not self.task.get("swallow"):
                raise
            return Observation("gave up", done=True)
        return Observation("slept", reward=1.0, done=self.task.get("done", False))


class Gate(rollmill.AsyncEnvironment):
    """Tasks marked `waits` end only once the file exists."""

    def __init__(self, file: Path):
        self.file = file

    async def reset(self, *, task):
        while task.get("waits") and not self.file.exists():
            await asyncio.sleep(0.02)
        return Observation("ready")

    async def step(self, action):
        return Observation("through", reward=1.0, done=True)


class Rendezvous(rollmill.Environment):
    """Its `step` blocks until that of a neighbour has begun, which is possible only if neither stalls the other."""

    def __init__(self, folder: Path, party=2):
        self.folder, self.party = folder, party
        self.database = sqlite3.connect(":memory:")

    def reset(self, *, seed):
        self.seed = seed
        return Observation(self.database.execute("select 1").fetchone()[0])

    def step(self, action):
        (self.folder / str(self.seed)).touch()
        while len(list(self.folder.iterdir())) < self.party:
            time.sleep(0.01)
        return Observation(self.database.execute("select 2").fetchone()[0], done=True)

    def close(self):
        self.database.close()


class GlobalDice(rollmill.Environment):
    def __init__(self, seeds_itself=True, pause=0.0):
        self.seeds_itself, self.pause = seeds_itself, pause

    def reset(self, *, seed):
        if self.seeds_itself:
            random.seed(seed)
            np.random.seed(seed)
        self.count = 0
        return Observation(roll_global_dice(None))

    def step(self, action):
        self.count += 1
        if self.pause:
            time.sleep(self.pause)
        return Observation(roll_global_dice(None), done=self.count == 5)


class AsyncGlobalDice(rollmill.AsyncEnvironment):
    async def reset(self, *, seed):
        random.seed(seed)
        np.random.seed(seed)
        self.count = 0
        await asyncio.sleep(0.001)
        return Observation(roll_global_dice(None))

    async def step(self, action):
        self.count += 1
        return Observation(await asyncio.wait_for(asyncio.create_task(self.roll()), 60), done=self.count == 5)

    async def roll(self):
        await asyncio.sleep(0.001)
        return roll_global_dice(None)


class OffloadedGlobalDice(AsyncGlobalDice):
    async def roll(self):
        return await asyncio.to_thread(lambda: time.sleep(0.02) or roll_global_dice(None))


class InPlace(rollmill.Environment):
    """Updates one array and one dict in place, and takes its task and its settings apart."""

    def __init__(self, typed, cards):
        self.card = cards.pop()
        if typed:
            self.observation_space = spaces.Box(0, 9, (1,), np.int64)

    def reset(self, *, task):
        self.array, self.info = np.zeros(1, np.int64), {"word": task.pop("word"), "card": self.card, "at": 0}
        return Observation(self.array, metadata=self.info)

    def step(self, action):
        self.array += 1
        self.info["at"] += 1
        action.clear()
        return Observation(self.array, done=self.array[0] == 2, metadata=self.info)


class Playback(rollmill.Environment):
    """Shows what its task lists."""

    def reset(self, *, task):
        self.frames = iter(task["frames"])
        return self.step(None)

    def step(self, action):
        frame = next(self.frames)
        if "hex" in frame:
            frame["data"] = bytes.fromhex(frame.pop("hex"))
        if "image" in frame:
            frame["image"] = frame["image"].encode()
        return Observation(**frame)


def every_space():
    return spaces.Dict(
        box=spaces.Box(-np.inf, np.inf, (2, 3), np.float32),
        half=spaces.Box(0, 1, (2,), np.float16),
        scalar=spaces.Box(0, 1, (), np.float64),
        picture=spaces.Box(0, 255, (84, 84, 3), np.uint8),
        discrete=spaces.Discrete(5, start=-2),
        multi=spaces.MultiDiscrete([[2, 3], [4, 5]]),
        binary=spaces.MultiBinary([2, 2]),
        text=spaces.Text(8),
        nested=spaces.Tuple([spaces.Discrete(2), spaces.Dict(flag=spaces.Box(0, 1, (3,), np.bool_))]),
        sequence=spaces.Sequence(spaces.Box(0, 1, (2,))),
        graph=spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
        one_of=spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (1,))]),
    )


class Kaleidoscope(gymnasium.Env):
    def __init__(self):
        self.observation_space, self.action_space = every_space(), every_space()

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.count = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.count += 1
        return action, 0.5, self.count == 2, False, {}


class Sampling:
    def reset(self, *, environment):
        self.space = environment.action_space

    def act(self, observation):
        return self.space.sample()


class AsyncTally:
    def __init__(self, word):
        self.said = [word]

    async def reset(self, *, seed, task):
        self.said.append(task["id"])

    async def act(self, observation):
        self.said.append(observation.text)
        return "|".join(self.said)


def grade_by_task(episode, task):
    episode.rewards.clear()
    if task["score"] == "raise":
        raise OSError("the checker was killed")
    return task["score"] and float(task["score"])


class CountGrader:
    def __init__(self, scale):
        self.scale = scale

    async def grade(self, episode, task, environment):
        return environment.count * self.scale
