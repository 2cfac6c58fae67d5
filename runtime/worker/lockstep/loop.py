"""The loop that plays many episodes at once: begin, act, step, record."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollmill.core.errors import explain
from rollmill.core.execution.clock import Stage
from rollmill.core.execution.rng_states import DrawDetector
from rollmill.core.execution.running_time import now
from rollmill.core.logging import log
from rollmill.environments import stacks
from rollmill.environments.action_masks import action_mask_of
from rollmill.environments.lanes.contract import Indices, Lanes, Results
from rollmill.environments.outcomes import Flag
from rollmill.environments.stacks import Rows, Stack
from rollmill.policies.lane_player import Choices, LanePlayer, NewEpisodes
from rollmill.runtime.dataset.episode_buffer import encode_info, too_large
from rollmill.runtime.dataset.json_values import Unstorable
from rollmill.runtime.dataset.stacked_episodes import LaneEpisode
from rollmill.runtime.dataset.stacked_values import encode_rows, rows_to_list, sizes_of
from rollmill.runtime.episode_ids import identify, task_of
from rollmill.runtime.messages import EVALUATION_ROUND, Job
from rollmill.runtime.run_spec import LaneKind
from rollmill.runtime.worker.context import WorkerContext
from rollmill.runtime.worker.lockstep.actions import Accepted, accept
from rollmill.runtime.worker.lockstep.roster import Outcomes, Roster
from rollmill.runtime.worker.lockstep.tape import Tape

MAX_CUT_BYTES = 2**29
"""Episodes that end together are cut from the tape in parts of about this size, which Arrow can hold."""


class DrawsGlobally(Exception):
    """The environment has used a global random generator, which the lanes share."""


class LockstepLoop:
    """All its methods but `job_in` are called on the player's thread. It raises only for a fault of its own."""

    def __init__(self, context: WorkerContext, lanes: Lanes, player: LanePlayer, width: int) -> None:
        self.lanes = lanes
        self.width = width
        self.stage = Stage.BUILD
        self.calls = 0
        """With the stage and `lanes.current`, it tells one call of the user's code from the next."""
        self.draws_globally = False
        """Once it does, lockstep must not be used again."""
        self._player = player
        self._config = context.config
        self._codecs = context.codecs
        self._run_seed = context.run_spec.seed
        self._info = context.run_spec.environment_info
        self._shares_seeds = self._info.lanes is LaneKind.SHARED_SEED
        self._roster = Roster(width)
        self._tape = Tape(width)
        self._observations: Stack = None
        """The latest of each lane, for the policy."""
        self._masks: NDArray[np.object_] | None = None
        self._outcomes = Outcomes()
        self.detector = DrawDetector()

    @property
    def is_idle(self) -> bool:
        return not len(self._roster.live())

    def job_in(self, lane: int) -> Job:
        job: Job = self._roster.episodes[lane].job
        return job

    def play(self, take_jobs: Callable[[int], list[Job]], version: int, seconds: float) -> Outcomes:
        """For about so long, or until no episode is left. `take_jobs` gives at most the number asked for."""
        self._outcomes = Outcomes()
        ends = now() + seconds
        try:
            while now() < ends:
                self._begin(take_jobs, version)
                live = self._roster.live()
                if not len(live):
                    break
                self._step(self._act(live))
        except DrawsGlobally:
            self.draws_globally = True
            self._set_aside(self._roster.live())
        return self._outcomes

    def _begin(self, take_jobs: Callable[[int], list[Job]], version: int) -> None:
        ready = self.lanes.ready(self._roster.free())
        jobs = take_jobs(len(ready))
        if not jobs:
            return
        lanes = ready[: len(jobs)]
        tasks = [task_of(job) for job in jobs]
        first_flags = [Flag.SHARED_SEED] if self._shares_seeds else []
        episodes = [
            LaneEpisode(job, identify(job, task, self._run_seed), set(first_flags))
            for job, task in zip(jobs, tasks, strict=True)
        ]
        self._roster.enter(lanes, episodes, version)
        self._tape.begin(lanes)
        seeds = [episode.ids.env_seed for episode in episodes]
        results = self._call(Stage.RESET, lanes, lambda: self.lanes.reset(lanes, seeds, tasks))
        if results and len(begun := self._record(results).lanes):
            self._introduce(begun)

    def _introduce(self, lanes: Indices) -> None:
        episodes = self._roster.episodes[lanes].tolist()
        for lane, episode in zip(lanes.tolist(), episodes, strict=True):
            episode.description = self.lanes.environment_in(lane).describe()
        new = NewEpisodes(
            lanes,
            [episode.ids.policy_seed for episode in episodes],
            [task_of(episode.job) for episode in episodes],
            [episode.job.key[0] <= EVALUATION_ROUND for episode in episodes],
            episodes[0].description,
        )
        self._player.begin(new)

    def _act(self, lanes: Indices) -> Choices:
        self.stage = Stage.POLICY
        started = now()
        masks = None if self._masks is None else self._masks[lanes].tolist()
        choices = self._player.act(lanes, stacks.take(self._observations, lanes), masks)
        self._roster.policy_seconds[lanes] += (now() - started) / len(lanes)
        if self.detector.has_seen_a_draw():
            for flags in self._roster.flags[lanes]:
                flags.add(Flag.SHARED_RANDOM)
        for lane, error in choices.errors:
            self._fail(lane, Stage.POLICY, error)
        return choices

    def _step(self, choices: Choices) -> None:
        accepted = self._accept(choices)
        if accepted is None:
            return
        lanes = choices.lanes
        tape = self._tape
        tape.add_actions(lanes, accepted.encoded, choices.outputs)
        output_bytes = sum(values[:1].nbytes for values in choices.outputs.values())
        tape.sizes[lanes] += np.add(sizes_of(self._codecs.actions, accepted.encoded), output_bytes)
        results = self._call(Stage.STEP, lanes, lambda: self.lanes.step(lanes, accepted.for_environment))
        if results and len(results.lanes):
            tape.add_rewards(results.lanes, results.rewards)
            self._end_episodes(self._record(results))

    def _accept(self, choices: Choices) -> Accepted | None:
        """Lanes whose action is invalid are taken out of the choices, and set aside. None if none is left."""
        if not len(choices.lanes):
            return None
        codec = self._codecs.actions
        environment = self.lanes.environment_in(choices.lanes[0])
        if accepted := accept(choices.actions, codec, environment):
            return accepted
        is_valid = np.array([accept([action], codec, environment) is not None for action in choices.actions])
        if is_valid.all():  # each is valid alone, but they cannot be taken together
            is_valid[:] = False
        self._set_aside(choices.lanes[~is_valid])
        choices.lanes = choices.lanes[is_valid]
        choices.actions = _kept(choices.actions, is_valid)
        choices.outputs = {name: values[is_valid] for name, values in choices.outputs.items()}
        return self._accept(choices)

    def _call(self, stage: Stage, lanes: Indices, call: Callable[[], Results]) -> Results | None:
        """A reset or a step. If it raises, nobody can be blamed, so each episode is played again by itself."""
        self.calls += 1
        self.stage = stage
        started = now()
        try:
            results = call()
        except BaseException as error:
            log.warning("vector_environment_failed", stage=stage, error=explain(error))
            self._set_aside(self._roster.live())
            self.lanes.close()
            return None
        self.stage = Stage.RECORD
        self._roster.env_seconds[lanes] += (now() - started) / len(lanes)
        if self._info.uses_global_random and self.detector.has_seen_a_draw() and not self._shares_seeds:
            raise DrawsGlobally
        for lane, failed_stage, cause in results.errors:
            self._fail(lane, failed_stage, cause)
        return results

    def _record(self, results: Results) -> Results:
        """Returns the results of the lanes that go on, since what they saw could be stored."""
        lanes = results.lanes
        if not len(lanes):
            return results
        try:
            observations, infos = self._encode(results.observations, results.infos, self._roster.flags[lanes])
        except Unstorable:
            return self._record(_only(results, self._fail_unstorable(results)))
        tape = self._tape
        tape.add_observations(lanes, observations, infos)
        tape.sizes[lanes] += sizes_of(self._codecs.observations, observations)
        if infos is not None:
            tape.sizes[lanes] += [self._codecs.infos.size_of(info or "") for info in infos]
        self._show(results, observations)

        fits = tape.sizes[lanes] <= self._config.max_size
        if fits.all():
            return results
        for lane in lanes[~fits].tolist():
            self._fail(lane, Stage.RECORD, too_large(self._config.max_size, tape.steps[lane]))
        return _only(results, fits)

    def _encode(self, observations: Rows, infos: Any, flags: Any) -> tuple[NDArray[Any], NDArray[np.object_] | None]:
        encoded = encode_rows(self._codecs.observations, observations, flags)
        if infos is None:
            return encoded, None
        pairs = zip(infos, flags, strict=True)
        return encoded, stacks.objects(encode_info(self._codecs, info, own) if info else None for info, own in pairs)

    def _fail_unstorable(self, results: Results) -> NDArray[np.bool_]:
        """Returns which rows can be stored."""
        is_storable = np.ones(len(results.lanes), np.bool_)
        for row, lane in enumerate(results.lanes.tolist()):
            try:
                self._encode([results.observations[row]], results.infos and [results.infos[row]], [set()])
            except Unstorable as error:
                is_storable[row] = False
                self._fail(lane, Stage.RECORD, error)
        return is_storable

    def _show(self, results: Results, encoded: NDArray[Any]) -> None:
        """Keep what the policy is to see next."""
        space = self.lanes.environment_in(results.lanes[0]).observation_space
        is_plain = self._codecs.observations.array_form is not None
        stacked = stacks.stack(space, encoded if is_plain else results.observations)
        if self._observations is None:
            self._observations = stacks.take(stacked, np.zeros(self.width, np.intp))
        stacks.put(self._observations, results.lanes, stacked)

        if results.infos is None and self._masks is None and not isinstance(stacked, dict):
            return
        infos = results.infos or [{}] * len(results.lanes)
        masks = list(map(action_mask_of, results.observations, infos))
        if self._masks is None and any(mask is not None for mask in masks):
            self._masks = np.empty(self.width, object)
        if self._masks is not None:
            self._masks[results.lanes] = stacks.objects(map(_copy_of, masks))

    def _end_episodes(self, results: Results) -> None:
        lanes = results.lanes
        roster = self._roster
        is_at_limit = self._tape.steps[lanes] >= self._config.max_steps
        is_late = roster.env_seconds[lanes] + roster.policy_seconds[lanes] > self._config.episode_timeout
        reasons = np.array([results.terminated, results.truncated, is_at_limit, is_late])  # as in STOP_REASONS
        rows = np.flatnonzero(reasons.any(axis=0))
        if not len(rows):
            return
        ended = lanes[rows]
        stops = reasons[:, rows].argmax(axis=0)
        for lane in self._release(ended, is_sound=True):
            roster.flags[lane].add(Flag.CLOSE_FAILED)
        parts = self._tape.sizes[ended].cumsum() // MAX_CUT_BYTES
        for part in range(parts[0], parts[-1] + 1):
            if len(cut := ended[parts == part]):
                columns = roster.columns(cut) | {"stop": stops[parts == part]}
                self._outcomes.finished.append(self._tape.cut(cut, roster.leave(cut), columns))

    def _fail(self, lane: int, stage: Stage, error: BaseException) -> None:
        count = int(self._tape.steps[lane]) + (stage is Stage.STEP)
        actions = rows_to_list(self._codecs.actions, self._tape.actions_in(lane, count)) if count else []
        self._outcomes.add_error(self.job_in(lane), stage, error, actions)
        self._release(np.array([lane]), is_sound=False)
        self._roster.leave(np.array([lane]))

    def _set_aside(self, lanes: Indices) -> None:
        self._release(lanes, is_sound=False)
        self._outcomes.set_aside += [episode.job for episode in self._roster.leave(lanes)]

    def _release(self, lanes: Indices, is_sound: bool) -> list[int]:
        self.calls += 1
        self.stage = Stage.CLOSE
        failed = self.lanes.release(lanes, is_sound)
        self.stage = Stage.RECORD
        return failed


def _copy_of(mask: Any) -> Any:
    """The environment may write over its own."""
    return stacks.map_arrays(lambda part: part.copy() if isinstance(part, np.ndarray | list) else part, mask)


def _kept(rows: Any, is_kept: NDArray[np.bool_]) -> Any:
    return [row for row, keep in zip(rows, is_kept.tolist(), strict=True) if keep]


def _only(results: Results, is_kept: NDArray[np.bool_]) -> Results:
    """A reset's results have no rewards."""
    by_step: tuple[Any, ...] = (results.rewards, results.terminated, results.truncated)
    return Results(
        results.lanes[is_kept],
        _kept(results.observations, is_kept),
        results.infos and _kept(results.infos, is_kept),
        *(values[is_kept] if len(values) else values for values in by_step),
    )
