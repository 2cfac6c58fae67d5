"""A proxy on loopback through which all of a browser's traffic passes.

Playwright's own routing does not see redirects, and cannot know what a name will resolve to. The proxy resolves each
name itself, and connects to just the address that it checked. It also gives a served folder an address with no port.
"""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from rollmill.environments.web import addresses
from rollmill.environments.web.site import Site, serving

PROBLEM_HEADER = "x-rollmill-problem"
_CONNECT_TIMEOUT = 20.0
_HOP_HEADERS = (b"connection:", b"proxy-connection:", b"keep-alive:", b"proxy-authorization:")


class _Refused(Exception):
    def __init__(self, status: int, text: str) -> None:
        self.status, self.text = status, text


class Gateway:
    def __init__(self, allowed_hosts: Sequence[str] | None, site: Site | None) -> None:
        self._allowed, self._site = allowed_hosts, site
        self._handlers: set[asyncio.Task[None] | None] = set()
        self.url = ""

    @classmethod
    @contextlib.asynccontextmanager
    async def running(cls, allowed_hosts: Sequence[str] | None, site: Path | None) -> AsyncIterator["Gateway"]:
        async with serving(site) if site else contextlib.nullcontext() as served:
            gateway = cls(allowed_hosts, served)
            server = await asyncio.start_server(gateway._handle, "127.0.0.1", 0, backlog=1024, limit=2**18)
            gateway.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            try:
                yield gateway
            finally:
                server.close()
                for handler in filter(None, gateway._handlers):
                    handler.cancel()

    def refusal(self, host: str, port: int) -> str | None:
        """What can be told from the name alone."""
        return None if self._site and host == addresses.SITE_HOST else addresses.refusal(host, port, self._allowed)

    async def _handle(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._handlers.add(task := asyncio.current_task())
        try:
            await self._relay(reader, writer)
        except _Refused as refused:
            text = refused.text.encode("ascii", "replace")
            head = f"HTTP/1.1 {refused.status} Refused\r\nContent-Type: text/plain\r\nConnection: close\r\n"
            writer.write(
                f"{head}{PROBLEM_HEADER}: {text.decode()}\r\nContent-Length: {len(text)}\r\n\r\n".encode() + text
            )
        except (OSError, ValueError, asyncio.IncompleteReadError, asyncio.LimitOverrunError, asyncio.CancelledError):
            pass  # either end has gone, and the browser reports that itself
        finally:
            writer.close()
            self._handlers.discard(task)

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while True:
            first, *headers = (await reader.readuntil(b"\r\n\r\n")).split(b"\r\n")[:-2]
            method, target, version = first.decode("latin-1").split(" ")
            if (response := self._from_site(method, target, headers)) is None:
                break
            writer.write(response)
            await writer.drain()
        is_tunnel = method == "CONNECT"
        url = urlsplit(f"//{target}" if is_tunnel else target)
        far_reader, far_writer = await self._connect(url.hostname or "", url.port or 80)
        upload = None
        try:
            if is_tunnel:
                writer.write(b"HTTP/1.1 200 Connected\r\n\r\n")
            else:
                path = "/" + target.partition("://")[2].partition("/")[2]
                far_writer.write(_closing(f"{method} {path} {version}".encode("latin-1"), headers))
            upload = asyncio.create_task(_copy(reader, far_writer))
            if not is_tunnel:  # one request for each connection, since the next may be for another host
                first, *headers = (await far_reader.readuntil(b"\r\n\r\n")).split(b"\r\n")[:-2]
                writer.write(_closing(first, headers))
            await _copy(far_reader, writer)
        finally:
            far_writer.close()
            if upload:
                upload.cancel()

    def _from_site(self, method: str, target: str, headers: list[bytes]) -> bytes | None:
        is_whole = method == "GET" and not any(header.lower().startswith(b"range:") for header in headers)
        is_ours = is_whole and target.startswith(addresses.SITE)
        return self._site.whole_response(urlsplit(target).path) if self._site and is_ours else None

    async def _connect(self, host: str, port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        if reason := self.refusal(host, port):
            raise _Refused(403, reason)
        if self._site and host == addresses.SITE_HOST:
            return await asyncio.open_connection("127.0.0.1", self._site.port)
        with contextlib.suppress(OSError, UnicodeError):
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                for address in await self.resolve(host, port):
                    with contextlib.suppress(OSError):
                        return await asyncio.open_connection(address, port, limit=2**18)
        raise _Refused(502, f"Could not connect to {host}")

    async def resolve(self, host: str, port: int) -> list[str]:
        name = "localhost" if host.endswith(".localhost") else host
        found = await asyncio.get_running_loop().getaddrinfo(name, port, type=socket.SOCK_STREAM)
        candidates = [str(entry[4][0]) for entry in found]
        if any(map(addresses.is_forbidden_address, candidates)):
            raise _Refused(403, f"Blocked: {host} is a link-local or metadata address")
        return candidates


def _closing(first: bytes, headers: list[bytes]) -> bytes:
    kept = [header for header in headers if not header.lower().startswith(_HOP_HEADERS)]
    return b"\r\n".join([first, *kept, b"Connection: close", b"", b""])


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        while chunk := await reader.read(2**16):
            writer.write(chunk)
            await writer.drain()
    writer.close()
