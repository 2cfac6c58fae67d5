"""The `file` environment: reading and writing below one root."""

import errno
import fnmatch
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from rollmill.core.errors import ConfigError, InvalidAction
from rollmill.core.text import decode
from rollmill.environments.actions import action
from rollmill.environments.defaults import set_defaults
from rollmill.environments.goals import GoalEnvironment, with_goal
from rollmill.environments.sandbox.sensitive_paths import DENIED, is_sensitive, is_sensitive_name
from rollmill.environments.sandbox.spec import MAX_WORKSPACE_BYTES
from rollmill.environments.sandbox.workspace import Workspace, WorkspaceTemplate, check_files
from rollmill.environments.values import Observation, Task

MAX_LISTED = 1000
MAX_PATH_DEPTH = 200
# What an agent's choice of path can cause. Any other, such as a full disk, is an infrastructure failure.
_ERRORS_OF_A_BAD_PATH = {
    errno.EACCES,
    errno.EEXIST,
    errno.EILSEQ,
    errno.EINVAL,
    errno.EISDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EPERM,
}


class FileEnvironment(GoalEnvironment):
    """You work with the files in a folder, and cannot leave it. Paths are relative to your current directory."""

    name = "file"

    def __init__(
        self,
        root_directory: str | Path | None = None,
        safe_mode: bool = True,
        max_file_size: float = 10 * 2**20,
        *,
        max_workspace_size: float = MAX_WORKSPACE_BYTES,
        isolate: bool = False,
    ) -> None:
        if not max_file_size >= 0:
            raise ConfigError(f"max_file_size must be a number of bytes, not {max_file_size}")
        if not max_workspace_size >= 0:
            raise ConfigError(f"max_workspace_size must be a number of bytes, not {max_workspace_size}")
        self.workspace_template = WorkspaceTemplate(root_directory, isolate, "root_directory")
        self.root_directory = self.workspace_template.in_place
        self.safe_mode = safe_mode
        self.max_file_size = max_file_size
        self.max_workspace_size = max_workspace_size
        self._workspace = Workspace(self.root_directory)
        set_defaults(self, agent_folders=[self.workspace_template.folder])
        if type(self) is FileEnvironment:  # a subclass makes its own promises
            self.uses_global_random = False

    @property
    def workspace(self) -> Path:
        """The real folder, for graders."""
        return self._workspace.root

    def reset(self, *, seed: int | None = None, task: Task | None = None) -> Observation:
        self.close()
        self._workspace = self.workspace_template.open(task)
        root = self._workspace.root
        listing = self._listing(root)
        del listing["count"]
        data = {"directory": self._workspace.show(root), **listing, "status": "ready"}
        return Observation(with_goal(data, task))

    def step(self, action: Any) -> Observation:
        try:
            return super().step(action)
        except OSError as error:
            if error.errno not in _ERRORS_OF_A_BAD_PATH:
                raise
            raise InvalidAction(self._workspace.show(f"{error.strerror}: {error.filename}")) from None

    def close(self) -> None:
        self._workspace.close()
        self._workspace = Workspace(self.root_directory)
        self._tracked.current_observation = None  # the workspace is gone, so another step must begin with a reset

    def preflight_task(self, task: Task) -> None:
        check_files(task.get("files") or {})

    def get_status(self) -> dict[str, Any]:
        return {
            "current_directory": self._workspace.show(self._workspace.directory),
            "root_directory": self._workspace.show(self._workspace.root),
            "safe_mode": self.safe_mode,
            "steps": self.get_state().step_count,
        }

    def _allowed(self, written: str) -> Path:
        """Where a path from the agent leads. Raises InvalidAction if that is outside the root, or sensitive."""
        path = self._workspace.resolve(written)
        # Both the name as written and where it leads, since either may be a link.
        named = Path(os.path.normpath(self._workspace.locate(written)))
        if self.safe_mode and (is_sensitive(named, self._workspace.root) or is_sensitive(path, self._workspace.root)):
            raise InvalidAction(DENIED)
        return path

    def _check_size(self, size: int) -> None:
        if size > self.max_file_size:
            raise InvalidAction(f"File too large: {size} bytes, and the limit is {self.max_file_size:.0f}")

    def _check_growth(self, growth: int) -> None:
        total = self._workspace.growth + growth
        if self._workspace.is_private and total > self.max_workspace_size:
            limit = f"{self.max_workspace_size:.0f}"
            raise InvalidAction(f"Workspace too large: it would have grown by {total} bytes, and the limit is {limit}")

    def _listing(self, folder: Path) -> dict[str, Any]:
        names = sorted(os.listdir(folder))
        entries = [self._entry(folder / name) for name in names[:MAX_LISTED]]
        return {"contents": entries, "count": len(names), **_note_if_cut(len(names))}

    def _entry(self, path: Path) -> dict[str, Any]:
        target = Path(os.path.realpath(path))
        is_inside = target.is_relative_to(self._workspace.root)  # of a link that leads out, nothing is told
        shown = self._workspace.show(path)
        if is_inside and os.path.isdir(target):
            return {"name": path.name, "type": "directory", "path": shown}
        size = target.stat().st_size if is_inside and os.path.exists(target) else 0
        return {"name": path.name, "type": "file", "path": shown, "size": size}

    @action
    def list(self, path: str = ".") -> dict[str, Any]:
        """List a directory."""
        self._allowed(path)
        folder = self._workspace.existing_directory(path)
        return {"action": "list", "path": self._workspace.show(folder), **self._listing(folder)}

    @action
    def read(self, filepath: str) -> dict[str, Any]:
        """Read a text file."""
        path = self._allowed(filepath)
        if not path.is_file():
            problem = "Not a file" if path.exists() else "File not found"
            raise InvalidAction(f"{problem}: {filepath}")
        self._check_size(path.stat().st_size)
        raw = path.read_bytes()
        content = decode(raw)
        if content is None:
            raise InvalidAction(f"Binary file: {filepath} holds {len(raw)} bytes that are not UTF-8 text")
        return {"action": "read", "filepath": self._workspace.show(path), "content": content, "size": len(raw)}

    @action
    def write(self, filepath: str, content: str) -> dict[str, Any]:
        """Write a text file, replacing it if it exists."""
        path = self._allowed(filepath)
        raw = content.encode(errors="replace")
        self._check_size(len(raw))
        if path.exists() and not path.is_file():
            raise InvalidAction(f"Not a file: {filepath}")
        growth = len(raw) - (path.stat().st_size if path.exists() else 0)
        self._check_growth(growth)
        _make_folders(path.parent)
        path.write_bytes(raw)
        self._workspace.growth += growth
        return {"action": "write", "filepath": self._workspace.show(path), "bytes_written": len(raw), "success": True}

    @action
    def create_dir(self, dirname: str) -> dict[str, Any]:
        """Make a directory, and any that are missing above it."""
        path = self._allowed(dirname)
        _make_folders(path)
        return {"action": "create_dir", "path": self._workspace.show(path), "success": True}

    @action
    def navigate(self, path: str) -> dict[str, Any]:
        """Change the current directory."""
        self._allowed(path)
        listing = self._listing(self._workspace.existing_directory(path))
        self._workspace.change_directory(path)
        return {"action": "navigate", "directory": self._workspace.show(self._workspace.directory), **listing}

    @action
    def search(self, pattern: Annotated[str, "Such as *.py, or src/*.py"]) -> dict[str, Any]:
        """Find files by name, anywhere below the current directory."""
        # Every pattern is tried at any depth anyway.
        simplified = pattern.removeprefix("./").removeprefix("**/").removeprefix("*/")
        matches = sorted(path for path in self._files_below() if _matches(path, simplified))
        found = {"matches": matches[:MAX_LISTED], "count": len(matches), **_note_if_cut(len(matches))}
        return {"action": "search", "pattern": pattern, **found}

    def _files_below(self) -> Iterator[str]:
        """Relative to the current directory. Links to directories are not followed."""
        for folder, folders, names in os.walk(self._workspace.directory):
            if self.safe_mode:
                folders[:] = [name for name in folders if not is_sensitive_name(name)]
            for name in names:
                yield os.path.relpath(os.path.join(folder, name), self._workspace.directory)


def _matches(path: str, pattern: str) -> bool:
    """By the file's name, or by the end of its path if the pattern has a slash."""
    if fnmatch.fnmatchcase(os.path.basename(path), pattern):
        return True
    if "/" not in pattern:
        return False
    # In fnmatch a `*` also matches slashes. With each slash doubled, `/*/` also matches where there is no folder.
    doubled_pattern = f"/{pattern}".replace("/", "//").replace("//**//", "/*/")
    doubled_path = f"/{path}".replace("/", "//")
    return fnmatch.fnmatchcase(doubled_path, f"*{doubled_pattern}")


def _make_folders(path: Path) -> None:
    if len(path.parts) > MAX_PATH_DEPTH:
        raise InvalidAction("Invalid path: it is nested too deep")
    path.mkdir(parents=True, exist_ok=True)


def _note_if_cut(count: int) -> dict[str, str]:
    return {"cut": f"only the first {MAX_LISTED} are shown"} if count > MAX_LISTED else {}
