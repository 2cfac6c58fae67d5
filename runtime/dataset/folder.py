"""A run's folder: what is in it, who may write to it, and how a file appears in it whole."""

import contextlib
import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from rollmill.environments.errors import ConfigError
from rollmill.environments.logs import log
from rollmill.runtime.dataset.schema import FORMAT_VERSION

_STAGING, _LOCK = ".staging", ".lock"
_NOT_CONTENT = {_STAGING, _LOCK, ".DS_Store", "lost+found"}


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()

    def shards(self, kind: str = "data") -> list[Path]:
        """Hidden files are not shards: copying on macOS leaves `._name.parquet` beside each."""
        return sorted(path for path in (self.path / kind).glob("*.parquet") if not path.name.startswith("."))

    def manifest(self) -> dict[str, Any]:
        """The content of `run.json`."""
        path = self.path / "run.json"
        if not path.is_file():
            raise ConfigError(
                f"{self.path} is not a run: {'it has no run.json' if self.path.exists() else 'no such folder'}"
            )
        try:
            manifest: dict[str, Any] = json.loads(path.read_bytes())
            version, _, _ = manifest["format_version"], manifest["spaces"], manifest["plan"]
        except OSError as error:
            raise ConfigError(f"{path}: {error.strerror}") from None
        except (ValueError, LookupError, TypeError):
            raise ConfigError(f"{path} is damaged, or was not written by rollmill") from None
        if version != FORMAT_VERSION:
            raise ConfigError(f"{self.path} is in format {version}; upgrade rollmill, which reads {FORMAT_VERSION}")
        return manifest

    def earlier_manifest(self) -> dict[str, Any] | None:
        """That of the run to resume; None if the folder is free. Changes nothing."""
        try:
            names = {entry.name for entry in self.path.iterdir()} - _NOT_CONTENT
        except FileNotFoundError:
            return None
        except OSError as error:
            raise ConfigError(f"the output {self.path} cannot be used: {error.strerror}") from None
        if names and "run.json" not in names:
            raise ConfigError(f'the output {self.path} holds something else ("{min(names)}"); choose an empty folder')
        return self.manifest() if names else None

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """The right to write. The kernel ends it when this process dies."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / _LOCK).open("ab")
        except OSError as error:
            raise ConfigError(f"the output {self.path} cannot be written: {error.strerror}") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(f"another run is writing to {self.path}") from None
            except OSError as error:
                log.warning("output_cannot_be_locked", cause=error.strerror)
            shutil.rmtree(self.path / _STAGING, ignore_errors=True)
            try:
                yield
            finally:
                shutil.rmtree(self.path / _STAGING, ignore_errors=True)

    def write_manifest(self, manifest: dict[str, Any]) -> None:
        self.publish("run.json", lambda file: file.write(json.dumps(manifest, indent=2).encode() + b"\n"))

    def publish(self, name: str, write: Callable[[BinaryIO], object]) -> None:
        """Write aside, make durable, then rename: a reader sees the whole file or none, even after a power cut."""
        draft, target = self.path / _STAGING / uuid.uuid4().hex, self.path / name
        draft.parent.mkdir(exist_ok=True)
        target.parent.mkdir(exist_ok=True)
        try:
            with draft.open("wb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
        directory = os.open(target.parent, os.O_RDONLY)
        with contextlib.suppress(OSError):  # not every file system can
            os.fsync(directory)
        os.close(directory)
