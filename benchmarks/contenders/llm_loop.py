"""Three-turn episodes from a hand-written loop that records nothing. Usage: aiohttp|openai URL EPISODES IN_FLIGHT"""

import asyncio
import contextlib
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from stopwatch import report

Ask = Callable[[list[dict[str, str]]], Awaitable[str]]


@contextlib.asynccontextmanager
async def with_aiohttp(url: str) -> AsyncIterator[Ask]:
    import aiohttp
    import msgspec

    async def ask(messages: list[dict[str, str]]) -> str:
        body = msgspec.json.encode({"model": "mock", "messages": messages})
        async with session.post(f"{url}/chat/completions", data=body) as response:
            return msgspec.json.decode(await response.read())["choices"][0]["message"]["content"]

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        yield ask


@contextlib.asynccontextmanager
async def with_openai(url: str) -> AsyncIterator[Ask]:
    import openai

    async def ask(messages: list[dict[str, str]]) -> str:
        return (await completions.create(model="mock", messages=messages)).choices[0].message.content

    async with openai.AsyncOpenAI(base_url=url, api_key="none", http_client=openai.DefaultAioHttpClient()) as client:
        completions = client.chat.completions
        yield ask


async def main(client: str, url: str, episodes: int, in_flight: int) -> None:
    left = iter(range(episodes))

    async def play() -> None:
        for _ in left:
            messages = [{"role": "system", "content": "Choose a door in each room."}]
            for room in range(3):
                messages.append({"role": "user", "content": f"You are in room {room}."})
                messages.append({"role": "assistant", "content": await ask(messages)})

    async with {"aiohttp": with_aiohttp, "openai": with_openai}[client](url) as ask:
        began = time.time()
        await asyncio.gather(*(play() for _ in range(in_flight)))
        report(began, 3 * episodes)


asyncio.run(main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])))
