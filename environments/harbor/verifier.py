"""Runs a Harbor task's `test.sh` in the agent's own container, and reads its reward."""

import asyncio
import contextlib
import shlex
from collections.abc import Mapping

from rollmill.environments.harbor.background import background_processes, wait_until_quiet
from rollmill.environments.harbor.rewards import NoReward, Rewards, from_json, from_text
from rollmill.environments.harbor.task_folder import Step
from rollmill.environments.sandbox.contract import INTERNAL_TIMEOUT_S, ROOT_USER, CommandFailed, FileRefused, Sandbox
from rollmill.environments.sandbox.transfer import upload

MAX_OUTPUT_BYTES = 20_000
WATCH_FOR_WRITERS_S = 1.2
WAIT_FOR_SERVERS_S = 5.0

_LOGS = "/logs/verifier"
_READERS = {"reward.json": from_json, "reward.txt": from_text}  # the first that exists counts
_REMOVE_REWARDS = f"rm -rf {_LOGS}/reward.json {_LOGS}/reward.txt"
_DECOYS = {"reward.json": b'{"reward": 0}\n', "reward.txt": b"0\n"}
# An agent must not escape its verifier by removing one of them, or by putting a file in its place.
_MAKE_FOLDERS = """
for folder in /logs /logs/agent /logs/artifacts /logs/verifier {workdir}; do
    [ -d "$folder" ] || {{ rm -f "$folder"; mkdir -p "$folder"; }}
done
chmod 777 /logs/agent /logs/artifacts /logs/verifier"""


class Verifier:
    """One episode's. The environment calls `make_folders` first, and `verify` after each step."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._make_folders = _MAKE_FOLDERS.format(workdir=shlex.quote(sandbox.directory))
        self._has_images_tests = False
        self._tasks_processes: set[int] = set()
        self.output = b""
        """What `test.sh` last wrote."""
        self.has_seen_forgery = False

    async def make_folders(self) -> None:
        found = await self._as_root(f"{self._make_folders}; [ ! -e /tests ] || echo found")
        self._has_images_tests = bool(found)

    async def note_processes(self) -> None:
        """Called just before the agent's first action. Later processes count as the agent's."""
        self._tasks_processes = await self._processes()

    async def _as_root(self, script: str) -> bytes:
        return await self._sandbox.run(script, user=ROOT_USER)

    async def _processes(self) -> set[int]:
        return set(await background_processes(self._sandbox))

    async def verify(self, step: Step, variables: Mapping[str, str]) -> Rewards:
        """Raises NoReward. The agent's background processes run on, since a task may ask for a server."""
        self.output = b""
        try:
            has_leftovers = bool(await self._processes() - self._tasks_processes)
            if has_leftovers and await self._changes_decoys(step):
                await self._kill_leftovers()
            files = await self._run(step, variables)
            if has_leftovers and await self._brings_rewards_back():
                await self._kill_leftovers()
                files = await self._run(step, variables)
        except CommandFailed as error:
            raise NoReward(f"the verifier could not be run: {error}") from None
        for name, content in files.items():
            return _READERS[name](content)
        raise NoReward(f"test.sh wrote neither {_LOGS}/reward.json nor reward.txt")

    async def _install(self, step: Step, decoys: str = "") -> None:
        """Decoys are written before the tests come, for which a forger may be waiting."""
        sandbox = self._sandbox
        sandbox.renew_allowance()
        remove_planted_tests = "" if self._has_images_tests else "rm -rf /tests"
        remove_old_files = f"{_REMOVE_REWARDS} {_LOGS}/test-stdout.txt"
        await self._as_root(f"{self._make_folders}; {remove_old_files}; {decoys}{remove_planted_tests}")
        for folder in step.tests:
            await upload(sandbox, folder, "/tests", user=ROOT_USER)
        await self._as_root("chmod +x /tests/test.sh")

    async def _run(self, step: Step, variables: Mapping[str, str]) -> dict[str, bytes]:
        """Returns the reward files that there are."""
        sandbox = self._sandbox
        await self._install(step)
        command = f"(/tests/test.sh) >{_LOGS}/test-stdout.txt 2>&1"
        result = await sandbox.exec(
            command, timeout=step.verifier_timeout, variables=variables, user=step.verifier_user
        )
        written = await sandbox.exec(
            f"cat {_LOGS}/test-stdout.txt", timeout=INTERNAL_TIMEOUT_S, max_output=MAX_OUTPUT_BYTES, user=ROOT_USER
        )
        self.output = written.stdout.text().encode()
        if result.exit_code is None:
            raise NoReward(f"test.sh took over {step.verifier_timeout:g} s (verifier.timeout_sec)")
        if result.refusal:
            raise NoReward(f"test.sh was stopped: {result.refusal}")
        return await self._reward_files()

    async def _reward_files(self) -> dict[str, bytes]:
        files = {}
        for name in _READERS:
            with contextlib.suppress(FileRefused):
                files[name] = await self._sandbox.read(f"{_LOGS}/{name}", user=ROOT_USER)
        return files

    async def _changes_decoys(self, step: Step) -> bool:
        """Whether a process changes what looks like a failed verification. Servers start up in the meantime."""
        decoys = "".join(f"printf %s {shlex.quote(text.decode())} >{_LOGS}/{name}; " for name, text in _DECOYS.items())
        await self._install(step, decoys)
        await asyncio.gather(wait_until_quiet(self._sandbox, WAIT_FOR_SERVERS_S), asyncio.sleep(WATCH_FOR_WRITERS_S))
        return await self._reward_files() != _DECOYS

    async def _brings_rewards_back(self) -> bool:
        await self._as_root(_REMOVE_REWARDS)
        await asyncio.sleep(WATCH_FOR_WRITERS_S)
        return bool(await self._reward_files())

    async def _kill_leftovers(self) -> None:
        self.has_seen_forgery = True
        for _ in range(3):
            if leftovers := await self._processes() - self._tasks_processes:
                await self._as_root(f"kill -s KILL {' '.join(map(str, leftovers))} 2>/dev/null || :")

    async def hide(self) -> None:
        """Called before a later step, whose agent must not see this one's tests. Raises CommandFailed."""
        await self._as_root(f"rm -rf /tests {_LOGS}; {self._make_folders}")
        self._has_images_tests = False
