"""What the lockstep loop needs of a policy: the next actions of many episodes in one call."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollmill.core.execution.pinned_thread import PinnedThread
from rollmill.environments.stacks import Rows, Stack
from rollmill.environments.values import Description, Task
from rollmill.policies.outputs import Outputs


@dataclass(slots=True)
class Choices:
    """With a row for each lane that has no error."""

    lanes: NDArray[np.intp]
    actions: Rows
    outputs: Outputs = field(default_factory=dict)
    errors: list[tuple[int, BaseException]] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class NewEpisodes:
    """Episodes that have just been reset, with an item for each lane."""

    lanes: NDArray[np.intp]
    seeds: Sequence[int]
    tasks: Sequence[Task]
    is_evaluation: Sequence[bool]
    environment: Description


class LanePlayer:
    """Plays one episode in each lane. Lanes are numbered from 0. Call it only on its `thread`, in an actor."""

    def __init__(self) -> None:
        self.thread = PinnedThread()

    def begin(self, new: NewEpisodes) -> None:
        """Must not raise."""
        raise NotImplementedError

    def act(self, lanes: NDArray[np.intp], observations: Stack, masks: Sequence[Any] | None) -> Choices:
        """The other arguments have a row for each lane. What the user's code raises is in the result."""
        raise NotImplementedError
