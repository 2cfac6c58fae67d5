"""Starts a private Ray instance that touches nothing beyond loopback.

Ray has no public switch for most of this. Every use of its private names is in this file, and
tests/actors/test_embedded.py fails when a new Ray moves them.
"""

import contextlib
import logging
import os
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any

import psutil
import ray
from ray._private import node, ray_constants, utils, worker
from ray._private.utils import get_num_cpus

# A Unix socket's path holds 103 bytes on macOS and 107 on Linux, and Ray adds up to 72 to the temporary folder's.
_LONGEST_TEMPORARY_PATH = 30

_VARIABLES = {
    # Ray would otherwise find its address by opening a socket towards a public DNS server, and listen on it.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Sets of strings then iterate alike in every actor and every run.
    "PYTHONHASHSEED": "0",
}


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


PATCHES: list[tuple[Any, str, Any]] = [
    (node.Node, "start_api_server", _do_nothing),  # it probes the cloud metadata service, whatever the settings
    (node.Node, "start_monitor", _do_nothing),  # the autoscaler has nothing to scale
    (utils, "get_dashboard_dependency_error", ImportError),  # with ray[default], an agent would report to nobody
    (ray_constants, "ENABLE_RAY_CLUSTER", False),  # as the first variable, for a Ray that is already imported
    (ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),  # or `uv run` makes workers build a new environment
]


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """For the start alone: none of it may leak into joining a real cluster later."""
    with contextlib.ExitStack() as undo:
        for owner, name, value in PATCHES:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        for name, text in _VARIABLES.items():
            if name in os.environ:
                undo.callback(os.environ.__setitem__, name, os.environ[name])
            else:
                undo.callback(os.environ.pop, name, None)
            os.environ[name] = text
        yield


def is_lone_head() -> bool:
    """Whether this process started the Ray instance that it is connected to."""
    return worker._global_node is not None and bool(worker._global_node.is_head())


def usable_cpus() -> int:
    """Ray knows of container quotas, but not of the affinity mask that Slurm sets."""
    quota = int(get_num_cpus(override_docker_cpu_warning=True))
    return max(1, min(quota, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else quota)


@contextlib.contextmanager
def running() -> Iterator[None]:
    try:
        _start()
        with _agents_tied_to_this_process():
            yield
            ray.shutdown(wait_for_processes=True)
    finally:
        ray.shutdown()


def _start() -> None:
    folder = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    if len(os.fsencode(folder)) > _LONGEST_TEMPORARY_PATH:
        folder = "/tmp"
    with patched():
        ray.init(
            address="local",
            num_cpus=usable_cpus(),
            include_dashboard=False,
            logging_level=logging.ERROR,
            _temp_dir=os.path.join(folder, "ray"),
        )


@contextlib.contextmanager
def _agents_tied_to_this_process() -> Iterator[None]:
    """If this process is killed, Ray's two agents would spend a minute trying to report it to their dead server."""
    assert worker._global_node
    raylet = psutil.Process(worker._global_node.all_processes[ray_constants.PROCESS_TYPE_RAYLET][0].process.pid)
    agents = []
    for child in raylet.children():
        with contextlib.suppress(psutil.Error):
            if "agent" in " ".join(child.cmdline()[:3]).lower():
                agents.append(str(child.pid))
    # The pipe closes only when this process dies.
    command = ["/bin/sh", "-c", 'read line; kill -9 "$@"', "sh", *agents]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True) as guard:
        try:
            yield
        finally:
            guard.kill()
