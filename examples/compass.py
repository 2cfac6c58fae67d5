"""A text game that a small model loses until it is taught, and an expert at it."""

import random
import re

import rollmill

MOVES = {"north": (1, 0), "south": (-1, 0), "east": (0, 1), "west": (0, -1)}


class Compass(rollmill.Environment):
    """Walk to the exit. Reply with one word: north, south, east or west."""

    inline = True

    def reset(self, *, seed: int | None = None) -> rollmill.Observation:
        places = [(y, x) for y in range(-2, 3) for x in range(-2, 3) if y or x]
        self.north, self.east = random.Random(seed).choice(places)
        return self._look()

    def step(self, action: str) -> rollmill.Observation:
        named = re.findall("|".join(MOVES), action.lower())
        north, east = MOVES[named[0]] if len(named) == 1 else (0, 0)
        self.north, self.east = self.north - north, self.east - east
        return self._look()

    def _look(self) -> rollmill.Observation:
        ways = [(self.north, "north"), (-self.north, "south"), (self.east, "east"), (-self.east, "west")]
        left = " and ".join(f"{distance} {way}" for distance, way in ways if distance > 0)
        return rollmill.Observation(f"The exit is {left}.") if left else rollmill.Observation("Out!", 1, done=True)


def expert(observation: str) -> str:
    return re.findall("|".join(MOVES), observation)[0]
