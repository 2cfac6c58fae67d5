"""Makes the content of `run.json` for a run that is about to start."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import platform
import re
import uuid
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from rollmill.core import redaction
from rollmill.core.loading import env_vars
from rollmill.core.loading.registry import Registry
from rollmill.environments.registry import ENVIRONMENTS
from rollmill.policies.models.settings import MAY_CHANGE_ON_RESUME
from rollmill.policies.registry import POLICIES
from rollmill.runtime.config import RunConfig
from rollmill.runtime.dataset.json_values import to_json
from rollmill.runtime.dataset.manifest import FORMAT_VERSION, RESCORED_FROM, Manifest, PlanInfo, RunState, StorageInfo
from rollmill.runtime.dataset.schema import CALL, episode_schema, error_schema
from rollmill.runtime.driver import user_files
from rollmill.runtime.driver.prepare import Prepared
from rollmill.runtime.grading.grader import GRADERS
from rollmill.runtime.tasks.rows import Tasks

_ADDRESS_VARIABLE = re.compile(r"(^|_)(URL|URI|DSN|HOST|PORT|ADDRESS|ENDPOINT|SERVER|USER|PATH|DIR|HOME)S?($|_)", re.I)


def new_manifest(config: RunConfig, prepared: Prepared, tasks: Tasks) -> Manifest:
    run_spec = prepared.run_spec
    codecs = run_spec.codecs()
    stored_config = stored_config_of(config)
    return Manifest(
        format_version=FORMAT_VERSION,
        run_id=uuid.uuid4().hex[:12],
        state=RunState.RUNNING,
        stopped=None,
        created_at=datetime.now(UTC).isoformat(timespec="seconds"),
        environment=run_spec.environment_info.name,
        plan=plan_info(tasks, config.group_size),
        config=stored_config,
        config_folder=str(config._base),
        columns=episode_schema(codecs).names,
        call_fields=CALL.names,
        error_columns=error_schema(codecs).names,
        storage=StorageInfo(run_spec.frames),
        spaces=run_spec.environment_info.spaces,
        description=_as_json_values(run_spec.environment_info.description),
        played_with_graders=run_spec.has_graders,
        is_collected=False,
        identity=_identity(config, stored_config, prepared),
        versions=_versions(),
        sources=user_files.digests(
            run_spec.specs, config._base, [*_task_set(config, prepared), *prepared.policy.files]
        ),
        source_edits=[],
        usage=None,
        env_spec=_as_json_values(prepared.env_spec) if prepared.env_spec else None,
    )


def plan_info(tasks: Tasks, group_size: int) -> PlanInfo:
    return PlanInfo(tasks.count * group_size, tasks.count, group_size, tasks.digest(tasks.count))


def _task_set(config: RunConfig, prepared: Prepared) -> list[Path]:
    """A folder of Harbor tasks. Its rows do not show an edit of a test or a Dockerfile."""
    path = None if isinstance(config.tasks, int) else config.tasks.path
    if not (prepared.task_folders and isinstance(path, Path)):
        return []
    folder = config._locate(path)
    return [folder] if folder.is_dir() else []


def as_collected(manifest: Manifest) -> Manifest:
    """A collector's policy and tasks change as it goes, so they are no part of its identity."""
    identity = {key: value for key, value in manifest.identity.items() if not key.startswith("policy.")}
    return replace(manifest, is_collected=True, identity=identity)


def rescored_manifest(source: Manifest, config: RunConfig, prepared: Prepared) -> Manifest:
    """A new run, in today's format, that says of its episodes what the source said."""
    own = new_manifest(config, prepared, Tasks(1))
    identity = {key: value for key, value in own.identity.items() if key.startswith(("graders.", "seed"))}
    return replace(
        own,
        environment=source.environment,
        plan=source.plan,
        config=source.config | {"graders": own.config["graders"]},
        config_folder=source.config_folder,
        spaces=source.spaces,
        description=source.description,
        played_with_graders=source.played_with_graders,
        is_collected=source.is_collected,
        identity={RESCORED_FROM: source.run_id, **identity},
        versions=source.versions,
        origin=source.origin or source.run_id,
        env_spec=source.env_spec,
    )


def _as_json_values(values: dict[str, Any]) -> dict[str, Any]:
    """As they will be when they are read back."""
    restored: dict[str, Any] = json.loads(to_json(values, set(), lenient=True))
    return restored


def stored_config_of(config: RunConfig) -> dict[str, Any]:
    stored = _as_json_values(config._for_the_record())
    _use_registered_name(stored["environment"], ENVIRONMENTS)
    _use_registered_name(stored["policy"], POLICIES)
    for grader in stored["graders"]:
        _use_registered_name(grader, GRADERS)
    return stored


def _use_registered_name(component: dict[str, Any], registry: Registry) -> None:
    """A built-in class that was given as `type` is stored by its name, because its module may move.

    A user's own class keeps its path: its name may not be registered in the process that replays the run.
    """
    if not component["type"].startswith("rollmill."):
        return
    for name in registry:
        if registry.target(name) == component["type"]:
            component["type"] = name
            return


def _identity(config: RunConfig, stored_config: dict[str, Any], prepared: Prepared) -> dict[str, Any]:
    """All that decides what an episode is, by dotted key."""
    parts = {
        "environment": _fixed_settings(stored_config["environment"]),
        "policy": prepared.policy.identity(_fixed_settings(stored_config["policy"])),
        "graders": {str(at): _fixed_settings(grader) for at, grader in enumerate(stored_config["graders"])},
        "seed": config.seed,
        "limits": {"max_steps": config.limits.max_steps, "token_limit": config.limits.token_limit},
    }
    identity = _flatten(parts)
    movable = [
        f"environment.{role}.{name}." for role in ("opponent", *prepared.helpers) for name in MAY_CHANGE_ON_RESUME
    ]
    identity = {key: value for key, value in identity.items() if not f"{key}.".startswith(tuple(movable))}
    for name in sorted(env_vars.names_in(parts)):
        value = os.environ.get(name, "")
        may_change = redaction.looks_secret(name, value) or _ADDRESS_VARIABLE.search(name)
        if not may_change:
            digest = hashlib.sha256(os.fsencode(value)).hexdigest()[:8]
            identity[f"${{env:{name}}}"] = f"sha256:{digest}"
    return identity


def _fixed_settings(component: dict[str, Any]) -> dict[str, Any]:
    """Those that a resumed run must have the same."""
    may_change = {"options"}
    if component["type"] == "judge":
        may_change.update(MAY_CHANGE_ON_RESUME)
    return {name: value for name, value in component.items() if name not in may_change}


def _flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("rollmill", "ray", "pyarrow", "numpy", "gymnasium"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions
