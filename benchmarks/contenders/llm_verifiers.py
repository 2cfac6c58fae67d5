"""Three-turn episodes on verifiers, as a plug-in for `vf-eval`.

Its own harnesses start a Python process for each turn. This one plays all three turns in the evaluator's process.
"""

import functools
from collections.abc import Iterator
from typing import Any

import aiohttp
import verifiers.v1 as vf
from verifiers.v1.configs.harness import HarnessConfig
from verifiers.v1.harness import Harness
from verifiers.v1.runtimes import ProgramResult

__all__ = ["Doors", "InProcess"]


class Door(vf.Task[vf.TaskData, vf.State, vf.TaskConfig]):
    pass


class Doors(vf.Taskset[Door, vf.TasksetConfig]):
    INFINITE = True

    def load(self) -> Iterator[Door]:
        for number in range(10**9):
            yield Door(vf.TaskData(name=str(number), prompt="You are in room 0."), self.config.task)


@functools.cache
def session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


class InProcess(Harness[HarnessConfig]):
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(self, ctx: Any, trace: Any, runtime: Any, endpoint: str, secret: str, *_: Any, **__: Any) -> Any:
        messages = [{"role": "system", "content": "Choose a door in each room."}]
        for room in range(3):
            messages.append({"role": "user", "content": f"You are in room {room}."})
            request, key = {"model": "mock", "messages": messages}, {"Authorization": f"Bearer {secret}"}
            async with session().post(f"{endpoint}/chat/completions", json=request, headers=key) as response:
                messages.append((await response.json())["choices"][0]["message"])
        return ProgramResult(exit_code=0, stdout="", stderr="")
