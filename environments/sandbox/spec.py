"""What a sandbox is asked to be."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rollmill.core.errors import ConfigError

MAX_MEMORY_BYTES = 2 * 2**30
MAX_FILE_SIZE_BYTES = 256 * 2**20
MAX_WORKSPACE_BYTES = 4 * 2**30
MAX_PROCESSES = 512
IMAGE_TIMEOUT_S = 3600.0

_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


@dataclass(frozen=True, slots=True)
class Build:
    """An image that is made from the `Dockerfile` in a folder."""

    folder: Path
    replacements: tuple[tuple[str, str], ...] = ()
    """Names of base images, each with the name to use instead."""


@dataclass(frozen=True, slots=True)
class SandboxSpec:
    """A sandbox's settings. It holds no process: environments and graders start theirs from it, in an actor."""

    kind: str = "bubblewrap"
    network: bool = False
    max_memory: int = MAX_MEMORY_BYTES
    max_file_size: int = MAX_FILE_SIZE_BYTES
    mounts: Sequence[Path] = ()
    """The node's paths that can be read, each at its own path."""
    variables: Mapping[str, str] = field(default_factory=dict)
    max_workspace_size: int = MAX_WORKSPACE_BYTES
    max_processes: int = MAX_PROCESSES
    cpus: float | None = None
    image: str | Build | None = None
    """None for the node's own tools."""
    image_timeout: float = IMAGE_TIMEOUT_S
    directory: str | None = None
    """Where commands start. None leaves it to the image."""
    user: str | None = None
    """Who runs a command that names nobody. None leaves it to the image."""
    folders: Mapping[str, Path] = field(default_factory=dict)
    """The node's folders that can be written, by their path inside. Only `cli` and its checkers have them."""
    keeps_processes: bool = True
    """If not, no process outlives its command."""

    def __post_init__(self) -> None:
        check_variables(self.variables)

    def over(self, folders: Mapping[str, Path], variables: Mapping[str, str]) -> "SandboxSpec":
        """One whose commands work in the node's folders, and leave no process. Its own variables win."""
        return replace(self, folders=folders, variables={**variables, **self.variables}, keeps_processes=False)

    def path_inside(self, folder: Path, mount: str) -> str:
        """The path at which a command finds `folder`: at `mount` in a sandbox, and otherwise where it really is."""
        return str(folder) if self.kind == "none" else mount


def check_variables(variables: Mapping[str, str]) -> None:
    """Raise ConfigError for one that a shell could not export."""
    for name, value in variables.items():
        if not _VARIABLE_NAME.fullmatch(str(name)) or "\0" in str(value):
            raise ConfigError(f'the variable "{name}" needs a name of letters, digits and _, and a value with no NUL')


def require_positive(**settings: object) -> None:
    """Raise ConfigError, by the setting's name."""
    for name, value in settings.items():
        if not (isinstance(value, int | float) and 0 < value < 2**62):
            raise ConfigError(f"{name} must be a positive, finite number, not {value!r}")


def absolute_mounts(mounts: Sequence[str | Path] | None) -> list[Path]:
    """The `mounts` setting. Raises ConfigError for a lone path."""
    if isinstance(mounts, str | Path):
        raise ConfigError("mounts must be a list of paths")
    return [Path(mount).absolute() for mount in mounts or ()]
