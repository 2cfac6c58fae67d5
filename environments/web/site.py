"""Serves a folder of static pages on loopback."""

import contextlib
import os
from collections.abc import AsyncIterator
from pathlib import Path

from aiohttp import web

_TEXTS = {".html": "text/html", ".htm": "text/html", ".txt": "text/plain"}


@contextlib.asynccontextmanager
async def serving(folder: Path) -> AsyncIterator[int]:
    """Yields the port. Hidden files, and links that lead out of the folder, are not served."""

    async def answer(request: web.BaseRequest) -> web.StreamResponse:
        path = Path(os.path.realpath(folder / request.path.replace("\0", "").lstrip("/")))
        if os.path.isdir(path):
            if not request.path.endswith("/"):  # or its relative links would miss
                return web.Response(status=302, headers={"Location": f"/{request.rel_url.raw_path.strip('/')}/"})
            path = Path(os.path.realpath(path / "index.html"))
        is_inside = path.is_relative_to(folder) and "/." not in f"/{path.relative_to(folder)}"
        if not is_inside or not os.path.isfile(path):
            return web.Response(status=404, text="Not found")
        if kind := _TEXTS.get(path.suffix.lower()):
            with contextlib.suppress(UnicodeDecodeError):  # a browser takes an undeclared encoding for Windows-1252
                return web.Response(text=path.read_bytes().decode(), content_type=kind)
        return web.FileResponse(path)

    runner = web.ServerRunner(web.Server(answer, access_log=None), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
