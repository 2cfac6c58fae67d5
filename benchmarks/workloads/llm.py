"""Model calls against a mock server on the same cores."""

import contextlib
from collections.abc import Iterator
from typing import Any

from harness import mock, peers
from harness.figures import Figure
from harness.trials import CONTENDERS, Trial, contender, launch, rollmill_run

_IN_FLIGHT = 256


def _config(server: mock.Mock, episodes: int, concurrency: int, world: str = "Doors", **keys: Any) -> dict[str, Any]:
    return {
        "environment": {"type": f"{CONTENDERS}/worlds.py:{world}"},
        "policy": {"type": "llm", "model": "mock", "base_url": server.url},
        "tasks": episodes,
        "resources": {"concurrency": concurrency},
    } | keys


def _timed_by(server: mock.Mock, trial: Trial, episodes: int) -> Trial:
    """From the first call to the last reply, which leaves out a peer's last writes."""
    calls = server.take_calls()
    assert len(calls) == 3 * episodes, f"the mock saw {len(calls)} calls for {episodes} episodes"
    trial.began, trial.ended, trial.count = min(calls)[0], calls[-1][1], len(calls)
    return trial


def _inspect(server: mock.Mock, episodes: int) -> Trial:
    command = [peers.program("inspect"), CONTENDERS / "llm_inspect.py", server.url, episodes, _IN_FLIGHT]
    return _timed_by(server, launch(command), episodes)


def _verifiers(server: mock.Mock, episodes: int) -> Trial:
    flags = f"""
        llm_verifiers --env.agent.harness.id llm_verifiers --env.agent.runtime.type subprocess
        --env.interception.type elastic --env.interception.multiplex 8 --no-push --no-rich
        --client.base-url {server.url} --client.api-key-var MOCK_API_KEY -m mock -n {episodes} -c {_IN_FLIGHT}
    """
    variables = {"MOCK_API_KEY": "none", "PYTHONPATH": str(CONTENDERS)}
    return _timed_by(server, launch([peers.program("verifiers", "vf-eval"), *flags.split()], variables), episodes)


def three_turns() -> Iterator[Figure]:
    episodes = 20 * _IN_FLIGHT
    with mock.serving(0.2) as server:
        bare = contender("llm_loop.py", "aiohttp", server.url, episodes, _IN_FLIGHT)
        ours, _ = rollmill_run(_config(server, episodes, _IN_FLIGHT))
        openai = contender("llm_loop.py", "openai", server.url, episodes, _IN_FLIGHT, python=peers.program("openai"))
        server.take_calls()
        inspect, verifiers = _inspect(server, 4 * _IN_FLIGHT), _verifiers(server, 4 * _IN_FLIGHT)
    yield Figure("LLM, against bare aiohttp", ours.rate, bare.rate, "calls/s", at_least=0.95)
    yield Figure("LLM, against an `openai` loop", ours.rate, openai.rate, "calls/s")
    yield Figure("LLM, against Inspect", ours.rate, inspect.rate, "calls/s", at_least=5)
    yield Figure("LLM, against verifiers", ours.rate, verifiers.rate, "calls/s", at_least=5)
    yield Figure("LLM, CPU for a call, against 0.6 ms", 1000 * ours.cpu_each, 0.6, "ms", at_most=1)


def agent() -> Iterator[Figure]:
    episodes = 20 * _IN_FLIGHT
    trials = []
    with mock.serving(0.2) as server:
        recorded = {"type": "agent", "function": f"{CONTENDERS}/agents.py:solve", "model": "mock", "max_calls": 3}
        for policy in (recorded, {"type": f"{CONTENDERS}/agents.py:unrecorded"}):
            config = _config(server, episodes, _IN_FLIGHT, policy=policy | {"base_url": server.url})
            config["environment"]["turns"] = 1
            trial, _ = rollmill_run(config)
            trials.append(_timed_by(server, trial, episodes))
    ours, plain = trials
    added = 1000 * (ours.cpu_each - plain.cpu_each)
    yield Figure("An agent, against the same one unrecorded", ours.rate, plain.rate, "calls/s", at_least=0.85)
    yield Figure("The proxy's CPU for a call, against 1.5 ms", added, 1.5, "ms", at_most=1)


def crowd() -> Iterator[Figure]:
    in_flight, latency = 10_000, 10
    few_files = ["sh", "-c", 'ulimit -Sn 1024 && exec "$@"', "sh"]  # as most machines start a process
    with mock.serving(latency) as server:
        ours, dataset = rollmill_run(_config(server, 5 * in_flight, in_flight), with_memory=True, prefix=few_files)
    assert not dataset.failed_attempts
    yield Figure("10,000 in flight, against the ideal", ours.rate, in_flight / latency, "calls/s", at_least=0.9)
    yield Figure("10,000 in flight, memory, against 2 GB", ours.peak_bytes / 1e6, 2000, "MB", at_most=1)


def multitude() -> Iterator[Figure]:
    """A process may be allowed only 20,000 open files, so there are four servers and four actors."""
    in_flight, latency = 50_000, 30
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(mock.serving(latency)) for _ in range(4)]
        config = _config(servers[0], 3 * in_flight, in_flight, "AsyncDoors")
        config["policy"]["base_url"] = [server.url for server in servers]
        config["resources"]["actors"] = 4
        ours, dataset = rollmill_run(config, with_memory=True)
        calls = [call for server in servers for call in server.take_calls()]
    assert not dataset.failed_attempts
    busy = _mean_in_flight(calls, ours.began + 3 * latency, dataset.last_start)
    yield Figure("50,000 in flight, against the ideal", ours.rate, in_flight / latency, "calls/s", at_least=0.9)
    yield Figure("50,000 in flight, once under way, against the ideal", busy / latency, in_flight / latency, "calls/s")
    yield Figure("50,000 in flight, memory, against 10 GB", ours.peak_bytes / 1e6, 10_000, "MB", at_most=1)


def _mean_in_flight(calls: list[tuple[float, float]], start: float, end: float) -> float:
    return sum(max(0, min(answered, end) - max(arrived, start)) for arrived, answered in calls) / (end - start)


def long_tail() -> Iterator[Figure]:
    with mock.serving(0.2, spread=1) as server:
        _, dataset = rollmill_run(_config(server, 20 * _IN_FLIGHT, _IN_FLIGHT, "LongTailedDoors"))
        calls = server.take_calls()
    busy = _mean_in_flight(calls, min(calls)[0], dataset.last_start)
    yield Figure("Long tails, against every slot busy", busy, _IN_FLIGHT, "calls in flight", at_least=0.95)


def tokens() -> Iterator[Figure]:
    episodes, found = 40, []
    with mock.serving(0.0) as server:
        for turns in (100, 10):
            config = _config(server, episodes, 64)
            config["environment"]["turns"], config["policy"]["capture_tokens"] = turns, True
            dataset = rollmill_run(config)[1]
            found.append((dataset.stored_bytes / episodes / turns, dataset.plain_bytes / episodes / turns))
    for at, form in enumerate(("stored", "uncompressed")):
        yield Figure(f"Tokens {form}, 100 turns against 10", found[0][at], found[1][at], "bytes a turn", at_most=1.05)
