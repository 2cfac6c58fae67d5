"""Calls a user's `BatchPolicy`: builds each batch, checks the result, and finds the episode at fault."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollmill.core.execution.running_time import now
from rollmill.core.logging import log
from rollmill.environments import stacks
from rollmill.environments.stacks import Rows, Stack
from rollmill.policies.batched.batch import Batch, BatchPolicy
from rollmill.policies.lane_player import Choices, LanePlayer, NewEpisodes
from rollmill.policies.outputs import Outputs, as_arrays, split_outputs

ROW_MULTIPLE = 8
"""Without a `batch_size`, batches are padded to a multiple of this. BLAS rounds a remainder of rows differently."""

Indices = NDArray[np.intp]


class BatchCalls(LanePlayer):
    """Keeps each lane's seed, step and recurrent state."""

    _instance: BatchPolicy

    def __init__(self) -> None:
        super().__init__()
        self.call_started: float | None = None
        """While the user's code runs. Another thread reads it."""
        self._action_space: Any = None
        self._lanes: dict[str, Any] = {}
        """Stacks with a row for each lane, by the name of the `Batch` field."""
        self._initial_state: Stack = None
        self._next_size_to_compare: float = 2 * ROW_MULTIPLE
        self._output_forms: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] | None = None

    def use(self, instance: BatchPolicy) -> None:
        """When it was built, and after new weights. No episode is under way. Raises what the user's code raises."""
        size = instance.batch_size
        if size is not None and not (isinstance(size, int) and size > 0):
            raise ValueError(f"batch_size must be a whole number of at least 1, not {size!r}")
        self._instance = instance
        self._output_forms = None
        self._lanes = {
            "steps": np.zeros(1, np.int64),
            "seeds": np.zeros(1, np.int64),
            "tasks": np.empty(1, object),
            "is_evaluation": np.zeros(1, np.bool_),
        }
        state = instance.initial_state()
        self._initial_state = None if state is None else stacks.map_arrays(_as_one_row, state)
        if state is not None:
            self._lanes["state"] = stacks.map_arrays(np.copy, self._initial_state)

    def begin(self, new: NewEpisodes) -> None:
        self._action_space = new.environment.action_space
        width = len(self._lanes["steps"])
        if new.lanes.max() >= width:
            self._lanes = stacks.take(self._lanes, np.arange(2 * new.lanes.max() + 1) % width)
        first_values = {
            "steps": 0,
            "seeds": new.seeds,
            "tasks": stacks.objects(new.tasks),
            "is_evaluation": new.is_evaluation,
            "state": self._initial_state,
        }
        stacks.put(self._lanes, new.lanes, first_values)

    def act(self, lanes: Indices, observations: Stack, masks: Sequence[Any] | None) -> Choices:
        size = self._instance.batch_size or len(lanes)
        waiting = [np.arange(start, min(start + size, len(lanes))) for start in range(0, len(lanes), size)]
        parts = []
        errors = []
        while waiting:
            rows = waiting.pop(0)
            try:
                parts.append(self._call(lanes, observations, masks, rows))
            except BaseException as error:
                if len(rows) == 1:
                    errors.append((int(lanes[rows[0]]), error))
                else:
                    waiting[:0] = np.array_split(rows, 2)
            finally:
                self.call_started = None
        choices = parts[0] if len(parts) == 1 else _joined(parts)
        choices.errors = errors
        return choices

    def _call(self, all_lanes: Indices, observations: Stack, masks: Sequence[Any] | None, rows: Indices) -> Choices:
        """It changes no lane unless it succeeds."""
        size = len(rows)
        actions, outputs, state = self._ask(all_lanes, observations, masks, rows)
        if size >= self._next_size_to_compare and not self._instance.batch_size:
            few_actions, few_outputs, _ = self._ask(all_lanes, observations, masks, rows[:ROW_MULTIPLE])
            self._compare(size, {"actions": actions, **outputs}, {"actions": few_actions, **few_outputs})

        lanes = all_lanes[rows]
        if state is not None:
            stacks.put(self._lanes["state"], lanes, state)
        self._lanes["steps"][lanes] += 1
        return Choices(lanes, actions, outputs)

    def _compare(self, size: int, among_many: dict[str, Any], among_few: dict[str, Any]) -> None:
        """Once for each doubling of the size."""
        self._next_size_to_compare = 2 * size
        for name, few in among_few.items():
            if isinstance(few, np.ndarray) and few.tobytes() != among_many[name][: len(few)].tobytes():
                self._next_size_to_compare = math.inf
                cause = f"a row's {name} came out differently in batches of {len(few)} and of {size}"
                log.warning("results_depend_on_the_batch", cause=cause, advice="if that is rounding, set batch_size")
                return

    def _ask(
        self, all_lanes: Indices, observations: Stack, masks: Sequence[Any] | None, rows: Indices
    ) -> tuple[Rows, Outputs, Stack]:
        """These rows' actions, outputs and next state."""
        size = len(rows)
        padded_size = self._instance.batch_size or ROW_MULTIPLE * math.ceil(size / ROW_MULTIPLE)
        padded = rows if size == padded_size else np.resize(rows, padded_size)
        by_lane: dict[str, Any] = {"state": None} | stacks.take(self._lanes, all_lanes[padded])
        batch = Batch(
            size=size,
            observations=stacks.take(observations, padded),
            action_mask=None if masks is None else _stacked_masks([masks[row] for row in padded.tolist()]),
            **by_lane,
        )
        self.call_started = now()
        returned, given_outputs = split_outputs(self._instance.act(batch), self._action_space)
        actions = self._checked_actions(returned, padded_size)
        outputs = self._checked_outputs(given_outputs or {}, padded_size)
        state = None
        if self._initial_state is not None:
            state = stacks.take(stacks.map_arrays(_checked_state, self._initial_state, batch.state), np.arange(size))
        elif batch.state is not None:
            raise ValueError("to keep batch.state, the policy needs a method initial_state()")
        return actions[:size], {name: values[:size] for name, values in outputs.items()}, state

    def _checked_actions(self, returned: Any, size: int) -> Rows:
        try:
            actions = stacks.unstack(self._action_space, returned)
            count = len(actions)
        except (TypeError, ValueError, LookupError) as error:
            raise TypeError(f"act must return an action for each row, not {returned!r:.80}: {error}") from None
        if count != size:
            raise ValueError(f"act returned {count} actions for a batch of {size} rows")
        return actions.copy() if isinstance(actions, np.ndarray) else actions

    def _checked_outputs(self, given: Mapping[str, Any], size: int) -> Outputs:
        outputs = as_arrays(given)
        for name, values in outputs.items():
            if values.shape[:1] != (size,):
                raise ValueError(f'the output "{name}" has the shape {values.shape}, for a batch of {size} rows')
        forms = {name: (values.dtype, values.shape[1:]) for name, values in outputs.items()}
        if self._output_forms is None:
            self._output_forms = forms
        if forms != self._output_forms:
            raise ValueError(f"the outputs must keep their names, types and shapes: {self._output_forms}, then {forms}")
        return outputs


def _as_one_row(value: Any) -> NDArray[Any]:
    return stacks.as_numpy(value)[None].copy()


def _checked_state(initial: NDArray[Any], new: Any) -> NDArray[Any]:
    values = stacks.as_numpy(new)
    if values.shape[1:] != initial.shape[1:] or not np.can_cast(values.dtype, initial.dtype, "same_kind"):
        expected = f"rows of {initial.dtype} {initial.shape[1:]}"
        raise ValueError(f"batch.state holds {values.dtype} {values.shape}, where initial_state() gave {expected}")
    return values


def _stacked_masks(masks: list[Any]) -> Any:
    """Where only some episodes have a mask, all actions are legal in the others."""
    example = next((mask for mask in masks if mask is not None), None)
    if example is None:
        return None
    all_legal = stacks.map_arrays(np.ones_like, example) if any(mask is None for mask in masks) else None
    filled = [all_legal if mask is None else mask for mask in masks]
    if isinstance(example, tuple) and np.ndim(example[0]) == 0:  # one mask, and not one for each part of the action
        return np.array(filled, np.bool_)
    return stacks.map_arrays(lambda *rows: np.array(rows, np.bool_), *filled)


def _joined(parts: list[Choices]) -> Choices:
    if not parts:
        return Choices(np.zeros(0, np.intp), [])
    return Choices(
        np.concatenate([part.lanes for part in parts]),
        [action for part in parts for action in part.actions],
        {name: np.concatenate([part.outputs[name] for part in parts]) for name in parts[0].outputs},
    )
