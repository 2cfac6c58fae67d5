"""Which episodes a run consists of, and which of them are written."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rollmill.runtime.tasks import Tasks

Key = tuple[int, int, int]
"""Round, task index and sample."""


class Job(NamedTuple):
    key: Key
    task: str
    attempt: int = 1


class Plan:
    """Tasks times samples, at one byte for each episode."""

    def __init__(self, tasks: Tasks, group_size: int) -> None:
        self.tasks, self.group_size = tasks, group_size
        self.size = tasks.count * group_size
        self._written = bytearray(self.size)

    def missing(self) -> Iterator[Job]:
        written, size = self._written, self.group_size
        rows, row, last, place = self.tasks.rows(), "", -1, -1
        while (place := written.find(0, place + 1)) >= 0:
            index, sample = divmod(place, size)
            if index != last:
                row, last = next(itertools.islice(rows, index - last - 1, None)), index
            yield Job((0, index, sample), row)

    def mark(self, task_indexes: Any, samples: Any) -> Any:
        """Note these episodes as written. Returns, for each, whether this is its first copy."""
        places = task_indexes * self.group_size + samples
        written = np.frombuffer(self._written, np.bool_)
        is_first = np.zeros(len(places), np.bool_)
        is_first[np.unique(places, return_index=True)[1]] = True
        is_first &= ~written[places]
        written[places] = True
        return is_first
