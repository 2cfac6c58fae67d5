"""Whether a run may carry on in a folder that already holds one, and what it takes over from that."""

import json
import re
from typing import Any

from msgspec.structs import replace

from rollmill.core.errors import ConfigError
from rollmill.core.redaction import MASK
from rollmill.runtime.config import RunConfig
from rollmill.runtime.dataset.codecs import Codecs
from rollmill.runtime.dataset.folder import RunFolder
from rollmill.runtime.dataset.manifest import RESCORED_FROM, FrameStorage, Manifest, SourceEdit
from rollmill.runtime.dataset.schema import ShardKind
from rollmill.runtime.tasks.rows import Tasks


def frame_storage(config: RunConfig, folder: RunFolder, default: FrameStorage = FrameStorage.BINARY) -> FrameStorage:
    """As the config says, or else as the folder's shards have it. Raises ConfigError if the folder cannot be used."""
    earlier = folder.earlier_manifest()
    if config.storage.frames:
        return FrameStorage(config.storage.frames)
    if earlier and (folder.shards(ShardKind.DATA) or folder.shards(ShardKind.ERRORS)):
        return earlier.storage.frames
    return default


def resumed_manifest(folder: RunFolder, fresh: Manifest, tasks: Tasks) -> Manifest:
    """The fresh manifest, with what carries over from a run that is already in the folder.

    Raises ConfigError if that run's episodes are not those that this one would play.
    """
    earlier = folder.earlier_manifest()
    if earlier is None:
        return fresh
    manifest = replace(
        fresh,
        run_id=earlier.run_id,
        created_at=earlier.created_at,
        usage=earlier.usage,
        origin=earlier.origin or fresh.origin,
        source_edits=earlier.source_edits,
    )
    has_episodes = bool(folder.shards(ShardKind.DATA))
    if not (has_episodes or folder.shards(ShardKind.ERRORS)):
        return manifest

    # A run that never wrote an episode has nothing to be mixed with, so long as its errors keep their schema.
    if has_episodes or earlier.spaces != fresh.spaces or _stores_frames_differently(earlier, fresh):
        difference = _difference(earlier, fresh, tasks)
        if difference:
            raise ConfigError(f"{folder} holds a different run: {difference}. Choose another output, or undo that.")
        was_masked = _is_masked(earlier.description, fresh.description, [MASK])
        manifest = replace(
            manifest,
            description=fresh.description if was_masked else earlier.description,  # rows refer to it
            source_edits=[*earlier.source_edits, *_new_edits(earlier, fresh)],
        )
    return replace(
        manifest,
        format_version=earlier.format_version,
        columns=earlier.columns,
        call_fields=earlier.call_fields,
        error_columns=earlier.error_columns,
        storage=earlier.storage,
    )


def _new_edits(earlier: Manifest, fresh: Manifest) -> list[SourceEdit]:
    edited = [name for name, digest in earlier.sources.items() if fresh.sources.get(name, digest) != digest]
    return [SourceEdit(fresh.created_at, edited)] if edited else []


def _stores_frames_differently(earlier: Manifest, fresh: Manifest) -> bool:
    return earlier.storage != fresh.storage and Codecs.for_spaces(fresh.spaces, FrameStorage.BINARY).has_frames


def _difference(earlier: Manifest, fresh: Manifest, tasks: Tasks) -> str | None:
    """The first reason why the two are not one run, in words."""
    if earlier.is_collected != fresh.is_collected:
        return "it was written by a Collector" if earlier.is_collected else "it was not written by a Collector"
    if difference := _identity_difference(earlier, fresh):
        return difference
    if earlier.spaces != fresh.spaces:
        return "the environment's spaces have changed"
    if _stores_frames_differently(earlier, fresh):
        return f"storage.frames was {earlier.storage.frames}, and is now {fresh.storage.frames}"
    if fresh.is_collected or fresh.is_rescored:
        return None
    return _plan_difference(earlier, fresh, tasks)


def _identity_difference(earlier: Manifest, fresh: Manifest) -> str | None:
    identity = _unmasked(earlier.identity, fresh.identity)
    keys = sorted(identity | fresh.identity, key=lambda key: key != RESCORED_FROM)  # which explains any other
    for key in keys:
        was = json.dumps(identity[key]) if key in identity else "not set"
        now = json.dumps(fresh.identity[key]) if key in fresh.identity else "not set"
        if was != now:
            return f"{key} was {was:.100}, and is now {now:.100}"
    return None


def _unmasked(earlier: dict[str, Any], fresh: dict[str, Any]) -> dict[str, Any]:
    """The earlier identity, with today's text for whatever was then taken for a secret and is no longer.

    What was not stored cannot be compared. Such a variable had no entry, and such a value was replaced by a label
    wherever it stood, in keys too.
    """
    variables = {key: value for key, value in fresh.items() if key.startswith("${env:") and key not in earlier}
    labels = [MASK, *variables]
    identity = dict(variables)
    for masked_key, value in earlier.items():
        key = next((key for key in fresh if key not in earlier and _is_masked(masked_key, key, labels)), masked_key)
        was_masked = key in fresh and _is_masked(value, fresh[key], labels)
        identity[key] = fresh[key] if was_masked else value
    return identity


def _is_masked(masked: object, plain: object, labels: list[str]) -> bool:
    """Whether the two are the same, but for text that labels stand for in the first."""
    label = re.compile("|".join(map(re.escape, labels)))
    parts = label.split(json.dumps(masked))
    plain_json = json.dumps(plain)
    if len(parts) <= len(label.split(plain_json)):
        return False
    within_one_string = r'(?:[^"\\]|\\.)*'
    return re.fullmatch(within_one_string.join(map(re.escape, parts)), plain_json) is not None


def _plan_difference(earlier: Manifest, fresh: Manifest, tasks: Tasks) -> str | None:
    for key in ("tasks", "group_size"):
        was = getattr(earlier.plan, key)
        now = getattr(fresh.plan, key)
        if now < was:
            return f"{key} was {was}, and can be raised but not lowered to {now}"
    if tasks.digest(earlier.plan.tasks) != earlier.plan.tasks_digest:
        return "the tasks have changed, and rows can only be added at the end"
    return None
