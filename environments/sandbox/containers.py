"""The providers `podman` and `docker`: one container for the episode, which ends when its pipe closes."""

import os
import re
import socket
from pathlib import Path

from rollmill.core import temp_dirs
from rollmill.core.errors import ConfigError
from rollmill.environments.sandbox.contract import ROOT_USER
from rollmill.environments.sandbox.disk_space import Layer
from rollmill.environments.sandbox.engine import engine_named, new_container
from rollmill.environments.sandbox.images import image_in, is_folder
from rollmill.environments.sandbox.listener import listener_beside
from rollmill.environments.sandbox.node_cache import once_in_a_run
from rollmill.environments.sandbox.piped import BEST_SHELL, PIPES, Launch, PipedSandbox
from rollmill.environments.sandbox.spec import SandboxSpec

_UPPER_FOLDER = re.compile(r"^\S+ / overlay \S*upperdir=([^,\s]+)", re.MULTILINE)


class Container(PipedSandbox):
    """The engine's cgroup limits its memory, its processes and its CPU."""

    _exit_timeout = 30.0

    @classmethod
    def check(cls, spec: SandboxSpec) -> None:
        engine_named(spec.kind)
        if spec.image is None:
            raise ConfigError(f"sandbox: {spec.kind} needs an image")
        if is_folder(spec.image):
            raise ConfigError(f"the image {spec.image} is a folder, which only sandbox: bubblewrap can run")

    @classmethod
    async def fetch_image(cls, spec: SandboxSpec) -> None:
        await image_in(engine_named(spec.kind), spec)

    async def _prepare(self, folder: Path, pipes: Path) -> Launch:
        spec = self.spec
        self.check(spec)
        self._engine = engine = engine_named(spec.kind)
        await once_in_a_run((engine, "swept"), engine.remove_abandoned)
        image = await image_in(engine, spec)
        self._adopt(image)
        self._name, naming = new_container()

        options = ["--rm", "--interactive", "--pull=never", "--log-driver=none", "--no-healthcheck", *naming]
        options += ["--hostname=sandbox", "--workdir=/", f"--user={self._launchers_user()}"]
        options += self._limits()
        if engine.name == "podman":  # it would pass on our proxy's address and password
            options.append("--http-proxy=false")
        if not spec.network:
            options.append("--network=none")
        options.append(_volume(pipes, PIPES, "ro"))
        options += [_volume(mount, str(mount), "ro") for mount in spec.mounts]
        options += [_volume(path, target, "rw") for target, path in spec.folders.items()]
        program, *arguments = BEST_SHELL
        return Launch([engine.program, "run", *options, f"--entrypoint={program}", image.digest, *arguments])

    def _launchers_user(self) -> str:
        """Files in the node's folders must stay ours, so there every command runs as us."""
        if not self.spec.folders:
            return "0:0"
        self._default_user = ROOT_USER
        return "0:0" if self._engine.is_rootless else f"{os.getuid()}:{os.getgid()}"

    def _limits(self) -> list[str]:
        spec = self.spec
        memory = int(spec.max_memory)
        limits = [f"--memory={memory}", f"--memory-swap={memory}", f"--pids-limit={spec.max_processes}"]
        if spec.cpus:
            limits.append(f"--cpus={min(spec.cpus, os.cpu_count() or 1)}")
        return [*limits, *self._engine.limits()]

    async def _find_layer(self) -> Layer | None:
        found = _UPPER_FOLDER.search(await self._table("/proc/self/mounts"))
        upper = Path(found[1]) if found and os.access(found[1], os.R_OK) else None
        disk = self._engine.storage
        return Layer(upper, disk, self._remove_inside) if os.path.exists(disk) else None

    async def listen(self) -> socket.socket:
        return await listener_beside(int(await self._engine.run("inspect", "--format={{.State.Pid}}", self._name)))

    async def _clean_up_after_kill(self) -> None:
        await self._engine.remove(self._name)


def _volume(path: Path, target: str, mode: str) -> str:
    if ":" in f"{path}{target}":
        raise ConfigError(f"{path} cannot be mounted in a container, since its path has a colon")
    for_selinux = ",z" if temp_dirs.is_temporary(path) else ""  # the user's own files keep their labels
    return f"--volume={path}:{target}:{mode}{for_selinux}"
