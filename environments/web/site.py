"""Serves a folder of static pages. Hidden files, and links that lead out of the folder, are not served."""

import contextlib
import mimetypes
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from aiohttp import web

_TEXTS = {".html": "text/html", ".htm": "text/html", ".txt": "text/plain"}
_LARGEST_READ_AT_ONCE = 2**20


@dataclass(frozen=True, slots=True)
class Site:
    folder: Path
    port: int
    """On loopback."""

    def whole_response(self, raw_path: str) -> bytes | None:
        """To a plain GET of a small file, which is then spared the trip to the port. None for anything else."""
        with contextlib.suppress(OSError):
            path = _file_at(self.folder, unquote(raw_path))
            if path and path.stat().st_size <= _LARGEST_READ_AT_ONCE:
                body = path.read_bytes()
                head = f"HTTP/1.1 200 OK\r\nContent-Type: {_type_of(path, body)}\r\nContent-Length: {len(body)}"
                return f"{head}\r\nAccept-Ranges: bytes\r\n\r\n".encode() + body
        return None


def _place_of(folder: Path, written: str) -> Path:
    return Path(os.path.realpath(folder / written.replace("\0", "").lstrip("/")))


def _file_at(folder: Path, written: str) -> Path | None:
    path = _place_of(folder, f"{written}index.html" if written.endswith("/") else written)
    is_inside = path.is_relative_to(folder) and "/." not in f"/{path.relative_to(folder)}"
    return path if is_inside and os.path.isfile(path) else None


def _type_of(path: Path, body: bytes) -> str:
    if kind := _TEXTS.get(path.suffix.lower()):
        with contextlib.suppress(UnicodeDecodeError):  # a browser takes an undeclared encoding for Windows-1252
            body.decode()
            return f"{kind}; charset=utf-8"
    kind, compression = mimetypes.guess_type(path)
    return kind if kind and not compression else "application/octet-stream"


@contextlib.asynccontextmanager
async def serving(folder: Path) -> AsyncIterator[Site]:
    async def answer(request: web.BaseRequest) -> web.StreamResponse:
        if not request.path.endswith("/") and os.path.isdir(_place_of(folder, request.path)):
            # Or its relative links would miss.
            path_there, query = request.rel_url.raw_path.strip("/"), request.rel_url.raw_query_string
            return web.Response(status=302, headers={"Location": f"/{path_there}/{query and '?'}{query}"})
        if (path := _file_at(folder, request.path)) is None:
            return web.Response(status=404, text="Not found")
        if path.suffix.lower() in _TEXTS:
            return web.Response(body=(body := path.read_bytes()), headers={"Content-Type": _type_of(path, body)})
        return web.FileResponse(path)

    runner = web.ServerRunner(web.Server(answer, access_log=None), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        yield Site(folder, runner.addresses[0][1])
    finally:
        await runner.cleanup()
