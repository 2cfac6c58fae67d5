"""The real scheduler against simulated workers."""

import asyncio
import itertools
import random
import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill.core.execution.clock import Stage
from rollmill.runtime.config import Limits
from rollmill.runtime.driver.backlog import MAX_EXCUSES, Backlog
from rollmill.runtime.driver.scheduler import Scheduler
from rollmill.runtime.episode_ids import NO_ROW
from rollmill.runtime.messages import Failure, Report, WorkerLost
from rollmill.runtime.plan import Plan


class Simulation:
    """The pool and the receiver. Tasks in `raising` fail, those in `lethal` kill their worker."""

    def __init__(self, seed=0, raising=(), lethal=(), accidents=0):
        self.random = random.Random(seed)
        self.raising = raising
        self.lethal = lethal
        self.accidents = accidents
        self.written = Counter()
        self.failures = []
        self.workers = []

    @property
    def episodes(self):
        return len(self.written)

    async def receive(self, report):
        self.written.update(report.finished)
        self.failures += report.failures

    async def start(self, slots):
        await asyncio.sleep(0)
        self.workers.append(SimulatedWorker(self, slots))
        return self.workers[-1]

    def needs(self):
        return "1 unobtainium"

    async def run(self, tasks, group_size=1, slots=(4,), start_timeout=60, **limits):
        plan = Plan(tasks, group_size)
        self.backlog = Backlog(plan.missing(itertools.repeat(NO_ROW)), plan.size, Limits(**limits).attempts)
        self.scheduler = Scheduler(self.backlog, self, self, list(slots), Limits(**limits), start_timeout)
        async with asyncio.timeout(60):
            await self.scheduler.run()
        assert all(worker.is_dead for worker in self.workers)
        return self


class SimulatedWorker:
    name = "simulated"

    def __init__(self, simulation, slots):
        self.simulation = simulation
        self.slots = slots
        self.jobs = []
        self.is_dead = False
        self.played = 0

    async def exchange(self, jobs, slots, interval):
        simulation = self.simulation
        report = Report()
        self.jobs += jobs
        await asyncio.sleep(0)
        if simulation.accidents and len(self.jobs) > 1 and simulation.random.random() < 0.2:
            simulation.accidents -= 1
            raise WorkerLost("an accident", is_accident=simulation.random.random() < 0.5)
        for _ in range(simulation.random.randint(0, len(self.jobs))):
            job = self.jobs.pop(simulation.random.randrange(min(self.slots, len(self.jobs))))
            self.played += 1
            if job.key[1] in simulation.lethal:
                culprit = simulation.random.choice([None, Failure(job, Stage.STEP, "a hang")])
                raise WorkerLost("a segfault", culprit=culprit, is_hang=simulation.random.random() < 0.5)
            if job.key[1] in simulation.raising:
                report.failures.append(Failure(job, Stage.STEP, "broken"))
            else:
                report.finished.append(job.key)
        return report

    async def drain(self, grace):
        return Report()

    def kill(self):
        self.is_dead = True


@given(
    seed=st.integers(),
    tasks=st.integers(1, 120),
    group_size=st.integers(1, 3),
    slots=st.lists(st.integers(1, 9), min_size=1, max_size=5),
    raising=st.sets(st.integers(0, 120), max_size=5),
    lethal=st.sets(st.integers(0, 120), max_size=3),
    accidents=st.integers(0, 5),
)
def test_each_episode_is_written_once_and_only_the_guilty_spend_attempts(
    seed, tasks, group_size, slots, raising, lethal, accidents
):
    simulation = asyncio.run(Simulation(seed, raising, lethal, accidents).run(tasks, group_size, slots))
    keys = [(0, task, sample) for task in range(tasks) for sample in range(group_size)]
    guilty = [key for key in keys if key[1] in raising | lethal]
    assert simulation.written == Counter(key for key in keys if key not in guilty)
    assert sorted((f.job.key, f.job.attempt) for f in simulation.failures) == [
        (key, n) for key in guilty for n in (1, 2, 3)
    ]
    assert (simulation.backlog.failed, simulation.scheduler.stopped) == (len(guilty), None)


async def test_a_few_episodes_are_shared_among_all_workers():
    simulation = await Simulation().run(8, slots=[16] * 4)
    assert all(worker.played for worker in simulation.workers)


async def test_a_run_that_mostly_fails_stops_early_unless_told_otherwise():
    raising = {task for task in range(20_000) if task % 10}
    simulation = await Simulation(raising=raising).run(20_000)
    assert "max_failure_rate" in simulation.scheduler.stopped
    assert simulation.backlog.failed < 2_000
    simulation = await Simulation(raising=raising).run(500, max_failure_rate=1)
    assert (simulation.scheduler.stopped, simulation.episodes) == (None, 50)


@pytest.mark.parametrize("slots", [[4], [16, 16, 16]])
@pytest.mark.parametrize(("kind", "bad", "group_size"), [("raising", 40, 8), ("lethal", 40, 1), ("raising", 300, 1)])
async def test_bad_tasks_at_the_top_do_not_stop_the_others(kind, bad, group_size, slots):
    simulation = await Simulation(**{kind: range(bad)}).run(2000, group_size, slots)
    assert (simulation.scheduler.stopped, simulation.backlog.failed) == (None, bad * group_size)
    assert simulation.written == Counter(itertools.product([0], range(bad, 2000), range(group_size)))


async def test_a_run_whose_other_tasks_fail_too_stops_and_names_tasks():
    raising = set(range(20_000)) - set(range(100, 120))
    simulation = await Simulation(raising=raising).run(20_000)
    assert simulation.backlog.failed < 2_000
    named = re.search(r'The tasks ((?:"\d+",? )+)and [\d,]+ more had errors', simulation.scheduler.stopped)
    assert {int(name) for name in re.findall(r"\d+", named[1])} <= raising


def test_blameless_failures_spend_no_attempt_until_there_are_too_many():
    backlog = Backlog(Plan(1, 1).missing(itertools.repeat(NO_ROW)), 1, attempts=3)
    attempts = []
    while jobs := backlog.take(1):
        attempts.append(jobs[0].attempt)
        failure = Failure(jobs[0], Stage.STEP, "no space", is_blameless=True)
        if not backlog.excuse(failure):
            backlog.fail(failure)
    assert attempts == [1] * MAX_EXCUSES + [1, 2, 3]


async def test_workers_that_never_start_end_the_run_with_what_they_need():
    simulation = Simulation()
    simulation.start = lambda slots: asyncio.Event().wait()
    assert "each needs 1 unobtainium" in (await simulation.run(5, start_timeout=0.1)).scheduler.stopped


async def test_workers_that_fail_to_start_end_the_run_with_the_cause():
    async def fail(slots):
        raise WorkerLost("No module named 'mine'")

    simulation = Simulation()
    simulation.start = fail
    assert "No module named 'mine'" in (await simulation.run(5)).scheduler.stopped


async def test_a_run_whose_episodes_all_kill_their_workers_stops_sooner_still():
    simulation = await Simulation(lethal=range(1000)).run(1000)
    assert simulation.backlog.failed == 10 and "; most with " in simulation.scheduler.stopped


async def test_a_receiver_that_is_behind_holds_the_workers_back():
    simulation = Simulation()
    caught_up = asyncio.Event()
    receive = simulation.receive

    async def receive_late(report):
        await caught_up.wait()
        await receive(report)

    simulation.receive = receive_late
    running = asyncio.create_task(simulation.run(10_000, slots=[4, 4]))
    for _ in range(1000):
        await asyncio.sleep(0)
    assert len(simulation.workers) == 2 and sum(worker.played for worker in simulation.workers) <= 8
    caught_up.set()
    assert (await running).episodes == 10_000


async def test_the_workers_that_fit_finish_the_run():
    simulation = Simulation()
    start = simulation.start
    simulation.start = lambda slots: start(slots) if slots == 2 else asyncio.Event().wait()
    assert (await simulation.run(40, slots=[2, 3, 3])).episodes == 40


async def test_near_the_end_no_slow_episode_waits_in_a_queue():
    simulation = Simulation()
    held = []
    start = simulation.start

    async def start_slow(slots):
        worker = await start(slots)

        async def exchange(jobs, slots, interval):
            worker.jobs += jobs
            held.append(len(worker.jobs))
            await asyncio.sleep(0.02)
            return Report(finished=[worker.jobs.pop(0).key for _ in range(min(2, len(worker.jobs)))])

        worker.exchange = exchange
        return worker

    simulation.start = start_slow
    assert (await simulation.run(238, slots=[60, 60])).episodes == 238
    assert max(held) == 60


@pytest.mark.parametrize(("workers", "longest"), [(2, 0.25), (24, 3), (1000, 8)])
async def test_more_workers_report_less_often(workers, longest):
    simulation = Simulation()
    intervals = set()
    start = simulation.start

    async def start_watched(slots):
        worker = await start(slots)
        exchange = worker.exchange

        async def watched(jobs, slots, interval):
            intervals.add(interval)
            return await exchange(jobs, slots, interval)

        worker.exchange = watched
        return worker

    simulation.start = start_watched
    assert (await simulation.run(2 * workers, slots=[1] * workers)).episodes == 2 * workers
    assert intervals == {longest}
