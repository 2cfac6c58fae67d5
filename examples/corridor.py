"""An environment with a declared action, which a model sees as a tool."""

from typing import Any, Literal

import rollmill


class Corridor(rollmill.Environment):
    """You are in a corridor. Walk to the goal."""

    def reset(self, *, task: dict[str, Any] | None = None) -> rollmill.Observation:
        self.offset = (task or {}).get("goal", 2)
        return self._look()

    @rollmill.action
    def move(self, direction: Literal["left", "right"]) -> rollmill.Observation:
        """Take one step."""
        self.offset += 1 if direction == "left" else -1
        return self._look()

    def _look(self) -> rollmill.Observation:
        if self.offset == 0:
            return rollmill.Observation("You are at the goal.", reward=1.0, done=True)
        return rollmill.Observation(f"The goal is to your {'right' if self.offset > 0 else 'left'}. Use the move tool.")
