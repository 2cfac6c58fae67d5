"""Graders: `grade(episode, task) -> float | None`, as a function or as a method."""

import inspect
import math
import numbers
from dataclasses import dataclass
from typing import Any

from rollmill.environments.errors import ConfigError
from rollmill.environments.hosting import Host
from rollmill.environments.loading import Recipe
from rollmill.environments.registry import Registry
from rollmill.runtime.rollouts import Rollout

GRADERS = Registry("grader", "rollmill.graders", {})


@dataclass(frozen=True, slots=True)
class GraderRecipe:
    recipe: Recipe
    name: str
    weight: float
    inline: bool | None


class Grader:
    def __init__(self, plan: GraderRecipe) -> None:
        self.name, self.weight = plan.name, plan.weight
        self._code: Any = plan.recipe.load()
        self._is_class = inspect.isclass(self._code)
        if self._is_class and not hasattr(self._code, "grade"):
            raise ConfigError(f"the grader class {self._code.__name__} needs a method grade(episode, task)")
        function = self._code.grade if self._is_class else self._code  # type: ignore[attr-defined]
        names = list(inspect.signature(function).parameters)
        if len(names) < 2 + self._is_class:
            raise ConfigError(f'the grader "{self.name}" must take (episode, task)')
        self._wants_environment = "environment" in names
        self._settings = plan.recipe.bind(self._code, given=[] if self._is_class else [*names[:2], "environment"])
        self.inline = bool(getattr(self._code, "inline", False)) if plan.inline is None else plan.inline

    async def score(self, host: Host, episode: Rollout, environment: object) -> float:
        """Raises if it cannot grade."""
        extra = {"environment": environment} if self._wants_environment else {}
        if self._is_class:
            instance = await host.call(self._code, **self._settings)
            value = await host.call(instance.grade, episode, episode.task, **extra)
        else:
            value = await host.call(self._code, episode, episode.task, **extra, **self._settings)
        value = value.item() if hasattr(value, "item") else value
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise ValueError(f"the grader returned {value!r:.80}")
        return float(value)
