"""Copies folders into a sandbox and out of it, through `exec`."""

import asyncio
import io
import os
import shlex
import stat
import tarfile
from collections.abc import Iterator
from pathlib import Path

from rollmill.environments.sandbox.contract import MAX_FILE_BYTES, CommandFailed, FileRefused, Sandbox
from rollmill.environments.sandbox.workspace import FIXED_TIME_S

_NO_TAR = b"no tar"


async def upload(sandbox: Sandbox, source: Path, target: str, *, user: str | None = None) -> None:
    """Lay a folder's content over `target`, as the user's own files. Links stay links. Raises CommandFailed."""
    folder = shlex.quote(target)
    unpack = f"""
        [ -d {folder} ] || mkdir -p -- {folder}
        if command -v tar >/dev/null; then tar -x -o -f - -C {folder}; else printf 'no tar'; fi"""
    archives = _archives(source)
    while archive := await asyncio.to_thread(next, archives, b""):
        if await sandbox.run(unpack, user=user, stdin=archive) == _NO_TAR:
            await _upload_one_by_one(sandbox, source, target, user)
            return


def _paths_below(source: Path) -> Iterator[Path]:
    """Each folder comes before its content."""
    for folder, subfolders, files in os.walk(source):
        subfolders.sort()
        for name in sorted(subfolders + files):
            yield Path(folder, name)


def _archives(source: Path) -> Iterator[bytes]:
    """Several for a large folder, so that it is never all in memory."""
    paths = _paths_below(source)
    is_done = False
    while not is_done:
        content = io.BytesIO()
        with tarfile.open(fileobj=content, mode="w", format=tarfile.GNU_FORMAT) as archive:
            is_done = True
            for path in paths:
                archive.add(path, str(path.relative_to(source)), recursive=False, filter=_normalized)
                if content.tell() > MAX_FILE_BYTES:
                    is_done = False
                    break
        yield content.getvalue()


def _normalized(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """The same on every node, whatever the owner, the times and the umask there."""
    if member.isdev():
        return None
    member.mode = 0o755 if member.isdir() or member.mode & stat.S_IXUSR else 0o644
    member.mtime = FIXED_TIME_S
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


async def _upload_one_by_one(sandbox: Sandbox, source: Path, target: str, user: str | None) -> None:
    for path in _paths_below(source):
        inside = f"{target}/{path.relative_to(source)}"
        if path.is_symlink():
            await sandbox.run(shlex.join(["ln", "-sfn", "--", os.readlink(path), inside]), user=user)
        elif path.is_dir():
            await sandbox.run(shlex.join(["mkdir", "-p", "--", inside]), user=user)
        elif path.is_file():
            try:
                await sandbox.write(inside, await asyncio.to_thread(path.read_bytes), user=user)
            except FileRefused as error:
                raise CommandFailed(f"{inside}: {error}") from None
            if os.access(path, os.X_OK):
                await sandbox.run(shlex.join(["chmod", "+x", "--", inside]), user=user)


async def download(sandbox: Sandbox, path: str, *, user: str | None = None) -> dict[str, bytes]:
    """A file under the name "", or a folder's regular files by their paths in it. Empty if there is neither.

    Raises CommandFailed if it cannot be read, or is over 32 MiB.
    """
    quoted = shlex.quote(path)
    # An empty folder needs no tar, which an image may lack. tar exits with 1 if a file was changing.
    script = f"""
        if [ -f {quoted} ]; then printf f; fi
        [ -d {quoted} ] || exit 0
        cd {quoted}
        if names=$(ls -A) && [ -z "$names" ]; then exit 0; fi
        printf d
        tar -c -f - . || [ $? = 1 ]"""
    output = await sandbox.run(script, user=user)
    try:
        if output == b"f":
            return {"": await sandbox.read(path, user=user)}
        return await asyncio.to_thread(_files_in, output[1:]) if output else {}
    except (FileRefused, tarfile.TarError) as error:
        raise CommandFailed(str(error)) from None


def _files_in(content: bytes) -> dict[str, bytes]:
    files = {}
    size = 0
    with tarfile.open(fileobj=io.BytesIO(content), mode="r:", errors="replace") as archive:
        for member in archive:
            is_plain = (member.isreg() and not member.issparse()) or member.islnk()
            if is_plain and (file := archive.extractfile(member)):
                files[member.name.removeprefix("./")] = data = file.read()
                size += len(data)
            if size > MAX_FILE_BYTES:
                raise FileRefused(f"it is over {MAX_FILE_BYTES // 2**20} MiB")
    return dict(sorted(files.items()))
