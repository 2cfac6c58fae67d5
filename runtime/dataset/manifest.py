"""`run.json` as a typed record. docs/dataset.md says what each key means."""

import json
from enum import StrEnum
from typing import Any

import msgspec

from rollmill.core.errors import ConfigError
from rollmill.runtime.dataset import format_1
from rollmill.runtime.dataset.spaces import Spaces

FORMAT_VERSION = 2

RESCORED_FROM = "rescored_from"
"""The key of `identity` that a rescored run has: the id of the run that it was made from."""


class RunState(StrEnum):
    """How the run stood when `run.json` was last written. A run that was killed stays RUNNING."""

    RUNNING = "running"
    COMPLETE = "complete"
    INCOMPLETE = "incomplete"


class FrameStorage(StrEnum):
    """How picture-sized `uint8` arrays are stored."""

    BINARY = "binary"
    """One compressed binary value for each frame."""
    LIST = "list"
    """A list of numbers, like any other array."""


class StorageInfo(msgspec.Struct, frozen=True):
    """The choices that a reader must know to decode the columns."""

    frames: FrameStorage


class PlanInfo(msgspec.Struct, frozen=True):
    """How many episodes the run is to have, and of which tasks."""

    episodes: int
    tasks: int
    group_size: int
    tasks_digest: str | None


class SourceEdit(msgspec.Struct, frozen=True):
    """The user's files that had changed when the run was resumed."""

    at: str
    files: list[str]


class Spending(msgspec.Struct, frozen=True):
    """What the run has spent on models, on unfinished episodes too."""

    calls: int
    prompt_tokens: int
    completion_tokens: int
    cost: float


class PartInfo(msgspec.Struct, frozen=True):
    """What differs between the parts of a mixture, beyond their configs."""

    environment: str
    played_with_graders: bool


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """The content of `run.json`. The driver writes it, and every reader starts from it."""

    format_version: int
    run_id: str
    state: RunState
    stopped: str | None
    created_at: str
    environment: str
    plan: PlanInfo
    config: dict[str, Any]
    config_folder: str
    columns: list[str]
    call_fields: list[str]
    error_columns: list[str]
    storage: StorageInfo
    spaces: Spaces
    description: dict[str, Any]
    played_with_graders: bool
    is_collected: bool
    identity: dict[str, Any]
    """All that decides what an episode is, by dotted key. A resume must not change it."""
    versions: dict[str, str]
    sources: dict[str, str]
    source_edits: list[SourceEdit]
    usage: Spending | None
    parts: dict[str, PartInfo] = {}
    """Only a mixture has any."""
    origin: str | None = None
    """For a copy or a rescore: the id of the run that first played its episodes."""
    env_spec: dict[str, Any] | None = None
    """Gymnasium's `EnvSpec`, where the environment can be built again from one."""

    @property
    def is_rescored(self) -> bool:
        return RESCORED_FROM in self.identity


def encode_manifest(manifest: Manifest) -> bytes:
    """The file's content, in the run's own format."""
    values = msgspec.to_builtins(manifest)
    for name in ("parts", "origin", "env_spec"):
        if not values[name]:
            del values[name]
    if manifest.format_version == 1:
        values = format_1.without_implied_keys(values)
    return json.dumps(values, indent=2).encode() + b"\n"


def decode_manifest(raw: bytes, folder: str) -> Manifest:
    """Raises ConfigError, naming the folder, if the file is damaged or of a later format."""
    damaged = f"{folder}/run.json is damaged, or was not written by rollmill"
    try:
        values = json.loads(raw)  # not msgspec's parser, since a config may hold Infinity
        version = values["format_version"]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ConfigError(damaged) from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise ConfigError(f"{folder} is in format {version}; upgrade rollmill, which reads 1 to {FORMAT_VERSION}")
    if version == 1:
        values = format_1.with_implied_keys(values)
    try:
        manifest = msgspec.convert(values, Manifest)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{damaged}: {error}") from None
    if version == 1:
        format_1.use_registered_names(manifest.config, manifest.identity)
    return manifest
