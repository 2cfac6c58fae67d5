"""podman or docker, as a command. Containers are labelled with their owner, so that a dead one's can be removed."""

import contextlib
import functools
import json
import os
import resource
import secrets
import shutil
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil

from rollmill.core.errors import ConfigError
from rollmill.environments.sandbox.node_cache import digest_of
from rollmill.environments.sandbox.processes import ProgramFailed, run_program

ENGINES = ("podman", "docker")
COMMAND_TIMEOUT_S = 120.0
MAX_OPEN_FILES = 2**20
LABEL = "rollmill.node"

_REMEDIES = {
    "podman": "Install podman, or repair its set-up until `podman info` works",
    "docker": "Install docker and start its daemon, or set DOCKER_HOST, until `docker info` works",
}


@dataclass(frozen=True, slots=True)
class Engine:
    """A container engine that has been seen to work. Its calls raise ProgramFailed."""

    name: str
    program: str
    is_rootless: bool
    storage: Path

    async def run(self, *arguments: str | Path, timeout: float = COMMAND_TIMEOUT_S) -> bytes:
        return await run_program(self.program, *arguments, timeout=timeout)

    def limits(self) -> list[str]:
        """Our own. By default podman asks for more than a restricted root may have, behind the docker command too."""
        files = _hard_limit(resource.RLIMIT_NOFILE, MAX_OPEN_FILES)
        processes = _hard_limit(resource.RLIMIT_NPROC, int(Path("/proc/sys/kernel/pid_max").read_text()))
        return [f"--ulimit=nofile={files}:{files}", f"--ulimit=nproc={processes}:{processes}"]

    async def remove(self, *containers: str) -> None:
        at_once = ["--time=0"] if self.name == "podman" else []
        with contextlib.suppress(ProgramFailed):  # it is gone already
            await self.run("rm", "--force", "--volumes", *at_once, *containers)

    async def remove_abandoned(self) -> bool:
        """A container ends with its pipe. One whose owner was killed before it had started never had that."""
        with contextlib.suppress(ProgramFailed):
            listing = await self.run("ps", "--all", f"--filter=label={LABEL}={_node()}", "--format={{.Names}}")
            if abandoned := list(filter(_is_abandoned, listing.decode().split())):
                await self.remove(*abandoned)
        return True


def _hard_limit(kind: int, most: int) -> int:
    _, limit = resource.getrlimit(kind)
    return most if limit == resource.RLIM_INFINITY else min(limit, most)


def new_container() -> tuple[str, list[str]]:
    """A name that says which process owns it, and the arguments that give it that name and its label."""
    name = f"rollmill-{os.getpid()}-{_birth(os.getpid())}-{secrets.token_hex(4)}"
    return name, [f"--name={name}", f"--label={LABEL}={_node()}"]


def _birth(pid: int) -> str:
    """Tells a process from a later one with its number. Unlike a date, it does not move when the clock is set."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[19]


def _is_abandoned(name: str) -> bool:
    match name.split("-"):
        case ["rollmill", pid, birth, _] if pid.isdecimal():
            try:
                return _birth(int(pid)) != birth or psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
            except (OSError, psutil.NoSuchProcess):
                return True
    return False


def _node() -> str:
    """The same for the processes that can see each other's numbers."""
    return digest_of(f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')} {os.getuid()}")


def engine_named(name: str) -> Engine:
    """Raises ConfigError, with the remedy, if it does not work."""
    program = shutil.which(name)
    if program is None:
        raise ConfigError(f"{name} was not found. {_REMEDIES[name]}; or choose another sandbox")
    if not os.path.exists("/proc/self/ns/pid"):
        raise ConfigError(f"{name} can be used only on Linux, where its containers can share a named pipe with us")
    return _probe(name, program, os.environ.get("DOCKER_HOST"))


def any_engine() -> Engine:
    """For pulling and building. Raises ConfigError if neither works."""
    problems = []
    for name in ENGINES:
        try:
            return engine_named(name)
        except ConfigError as error:
            problems.append(str(error).partition(f". {_REMEDIES[name]}")[0])
    raise ConfigError(f"an image needs podman or docker, but {' and '.join(problems)}. Install or repair one of them")


@functools.cache
def _probe(name: str, program: str, _host: str | None) -> Engine:
    command = [program, "info", "--format", "{{json .}}"]
    try:
        probe = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=COMMAND_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise ConfigError(f"{name} did not answer for {COMMAND_TIMEOUT_S:g} s. {_REMEDIES[name]}") from None
    info = {}
    with contextlib.suppress(ValueError):
        info = json.loads(probe.stdout)
    if probe.returncode or not info or info.get("ServerErrors"):
        reason = probe.stderr.decode(errors="replace").strip() or " ".join(info.get("ServerErrors") or ())
        raise ConfigError(f"{name} does not work here ({reason[-500:]}). {_REMEDIES[name]}")
    if "host" in info:  # podman, by whichever name
        return Engine("podman", program, info["host"]["security"]["rootless"], Path(info["store"]["graphRoot"]))
    is_rootless = any("rootless" in option for option in info.get("SecurityOptions") or ())
    return Engine("docker", program, is_rootless, Path(info.get("DockerRootDir") or "/"))
