"""What a node fetches once for all its actors, such as an image or a repository."""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import socket
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from rollmill.core import temp_dirs
from rollmill.core.errors import ConfigError
from rollmill.core.execution import running_time
from rollmill.core.execution.shared_resources import shared

T = TypeVar("T")

LOCK_POLL_INTERVAL_S = 0.05
REMEMBER_FAILURE_S = 60.0


@dataclass(slots=True)
class _Outcome:
    """Of one fetch, in this process."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    value: Any = None
    error: str | None = None
    failed_at: float = 0.0


async def once_in_a_run(key: Hashable, fetch: Callable[[], Awaitable[T]]) -> T:
    """Its result is kept for the run, and its ConfigError for a minute, so that retries do not fetch again."""
    async with shared("fetched", lambda: contextlib.nullcontext(dict[Hashable, _Outcome]())) as outcomes:
        outcome = outcomes.setdefault(key, _Outcome())
        async with outcome.turn:
            if outcome.error and running_time.now() - outcome.failed_at < REMEMBER_FAILURE_S:
                raise ConfigError(outcome.error)
            if outcome.value is None:
                try:
                    outcome.value = await fetch()
                except ConfigError as error:
                    outcome.error, outcome.failed_at = str(error), running_time.now()
                    raise
        value: T = outcome.value
        return value


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


def digest_of_folder(folder: Path) -> str:
    """Of its names and contents. A copy has the same."""
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        digest.update(os.fsencode(f"{path.relative_to(folder)}\0"))
        if path.is_symlink():
            digest.update(os.fsencode(os.readlink(path)))
        elif path.is_file():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]


@contextlib.asynccontextmanager
async def node_lock(name: str) -> AsyncIterator[None]:
    """Held by one of this user's processes on this node at a time. Each holder has a deadline of its own."""
    path = Path(tempfile.gettempdir(), f"rollmill-lock-{os.getuid()}-{digest_of(name)}")
    while (descriptor := _try_lock(path)) is None:
        await asyncio.sleep(LOCK_POLL_INTERVAL_S)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
        os.close(descriptor)


def _try_lock(path: Path) -> int | None:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    with contextlib.suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), path.stat()):  # or its last holder has just removed it
            return descriptor
    os.close(descriptor)
    return None


async def cached_folder(kind: str, name: str, fill: Callable[[Path], Awaitable[None]]) -> Path:
    """A folder that lasts from run to run. `fill` writes its content if it is new. Raises ConfigError."""
    folder = _cache(kind) / name
    async with node_lock(str(folder)):
        if folder.exists():
            return folder
        draft = folder.with_name(f"{name}.{socket.gethostname()}.part")  # other nodes may share the disk
        try:
            await asyncio.to_thread(temp_dirs.remove, draft)
            draft.mkdir()
            await fill(draft)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.exists():  # or another node was quicker
                    raise
        finally:
            if draft.exists():
                await asyncio.to_thread(temp_dirs.remove, draft)
    return folder


def _cache(kind: str) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rollmill")
    folder = Path(os.environ.get("ROLLMILL_CACHE_DIR") or usual).expanduser().absolute() / kind
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # private, since images hold set-user-ID programs
    except OSError as error:
        raise ConfigError(f"{folder} cannot be made ({error.strerror}); set ROLLMILL_CACHE_DIR") from None
    return folder
