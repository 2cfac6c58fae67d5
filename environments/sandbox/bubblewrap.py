"""The provider `bubblewrap`: the node's own tools, read-only, or an image's files under an overlay."""

import asyncio
import functools
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from rollmill.core import temp_dirs
from rollmill.core.errors import ConfigError
from rollmill.environments.sandbox import host_tools
from rollmill.environments.sandbox.contract import ROOT_USER, STANDARD_PATH, SandboxError
from rollmill.environments.sandbox.disk_space import Layer
from rollmill.environments.sandbox.engine import any_engine
from rollmill.environments.sandbox.host_tools import HOST_VARIABLES, HOSTS_FILE, MAX_TMPFS_BYTES, bwrap, memory_limit
from rollmill.environments.sandbox.images import is_folder, unpacked_image
from rollmill.environments.sandbox.listener import listener_beside
from rollmill.environments.sandbox.piped import BEST_SHELL, PIPES, Launch, PipedSandbox
from rollmill.environments.sandbox.processes import SYSTEM_PATH
from rollmill.environments.sandbox.spec import SandboxSpec

PROBE_TIMEOUT_S = 60

# What an image's root needs to install packages and to add users. Docker grants these too.
_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETUID", "SETGID", "NET_BIND_SERVICE")
_NAMESPACES = ("--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try")
_ONE_USER = ("--unshare-user", "--disable-userns", "--uid", "0", "--gid", "0")


class Bubblewrap(PipedSandbox):
    """It starts in milliseconds. It has no cgroup, so its limit on memory is for each process, and none is on CPU."""

    @classmethod
    def check(cls, spec: SandboxSpec) -> None:
        search_path = os.environ.get("PATH", "")
        if spec.image is None:
            host_tools.require_interpreters(spec)
        if problem := _why_not_bubblewrap(search_path):
            advice = (
                "Install bubblewrap 0.8 or newer; or set sandbox: none, to run the agent's commands with your rights"
            )
            raise ConfigError(f"the agent's code needs a sandbox, but {problem}. {advice}")
        if spec.image is None:
            return
        _user_namespace_for_images(search_path)
        if not is_folder(spec.image):
            any_engine()

    @classmethod
    async def fetch_image(cls, spec: SandboxSpec) -> None:
        await unpacked_image(spec)

    async def _prepare(self, folder: Path, pipes: Path) -> Launch:
        self._upper: Path | None = None
        with_pipes = ["--ro-bind", str(pipes), PIPES]
        if self.spec.image is None:
            return self._with_host_tools(folder, with_pipes)
        return await self._with_image(folder, with_pipes)

    def _with_host_tools(self, folder: Path, with_pipes: list[str]) -> Launch:
        spec = self.spec
        own_folders = {}
        if not spec.folders:
            own_folders = {self.directory: folder / "work", "/tmp": folder / "tmp", "/var/tmp": folder / "state"}
        for path in own_folders.values():
            path.mkdir()
        arguments = host_tools.arguments_for(spec, spec.folders or own_folders, with_pipes)
        command_line = [bwrap(), *arguments, host_tools.host_bash(), "--norc", "-s"]
        limits = f"{memory_limit(spec)} -u {spec.max_processes}"
        return Launch(command_line, HOST_VARIABLES, limits, {"HOME": "/tmp"}, list(own_folders.values()))

    async def _with_image(self, folder: Path, with_pipes: list[str]) -> Launch:
        spec = self.spec
        image, root = await unpacked_image(spec)
        self._adopt(image)
        self._upper = folder / "upper"
        _write_network_files(self._upper / "etc", spec.network)
        (folder / "overlay").mkdir()

        user_namespace = _user_namespace_for_images(os.environ.get("PATH", ""))
        arguments = [*_image_isolation(user_namespace, root, self._upper, folder / "overlay"), *with_pipes]
        if not spec.network:
            arguments.append("--unshare-net")
        for mount in spec.mounts:
            arguments += ["--ro-bind", str(mount), str(mount)]
        for target, path in spec.folders.items():
            arguments += ["--bind", str(path), target]
        for name, value in {"PATH": STANDARD_PATH, "HOME": "/root", **image.variables}.items():
            arguments += ["--setenv", name, value]  # not in bwrap's own environment, where LD_PRELOAD would act

        limits = memory_limit(spec)
        if user_namespace:  # outside one, this would count all the processes that the user has
            limits += f'\nif [ "$BASH" ]; then ulimit -u {spec.max_processes}; else ulimit -p {spec.max_processes}; fi'
        if spec.folders:  # whose files must stay ours
            self._default_user = ROOT_USER
        return Launch([bwrap(), *arguments, *BEST_SHELL], {}, limits)

    async def _find_layer(self) -> Layer | None:
        return Layer(self._upper, self._upper.parent, self._remove_inside) if self._upper else None

    async def listen(self) -> socket.socket | None:
        if self.spec.network:
            return None
        (first_process,) = await asyncio.to_thread(psutil.Process(self._launcher.pid).children)
        return await listener_beside(first_process.pid)

    def _require_users(self, user: str) -> None:
        super()._require_users(user)
        if not has_users():
            raise SandboxError(f'bubblewrap can run commands as "{user}" only if rollmill runs as root; use podman')


def has_users() -> bool:
    """Whether an image can have users other than root here."""
    return not _user_namespace_for_images(os.environ.get("PATH", ""))


def _write_network_files(etc: Path, has_network: bool) -> None:
    """Copies, since a task may change them."""
    etc.mkdir(parents=True)
    hosts = HOSTS_FILE.read_bytes()
    if has_network:
        for name in ("resolv.conf", "hosts"):
            if os.path.exists(f"/etc/{name}"):
                shutil.copyfile(f"/etc/{name}", etc / name)
    with (etc / "hosts").open("ab") as file:
        file.write(b"\n" + hosts if has_network else hosts)
    for path in (etc.parent, etc, *etc.iterdir()):
        path.chmod(0o755 if path.is_dir() else 0o644)


def _image_isolation(user_namespace: tuple[str, ...], root: Path, upper: Path, work: Path) -> list[str]:
    arguments = [*_NAMESPACES, *user_namespace, "--die-with-parent", "--as-pid-1", "--new-session"]
    arguments += ["--cap-drop", "ALL"]
    for capability in _CAPABILITIES:
        arguments += ["--cap-add", f"CAP_{capability}"]
    arguments += ["--hostname", "sandbox", "--chdir", "/"]
    arguments += ["--overlay-src", str(root), "--overlay", str(upper), str(work), "/"]
    arguments += ["--proc", "/proc", "--remount-ro", "/proc"]
    return [*arguments, "--dev", "/dev", "--perms", "1777", "--size", str(MAX_TMPFS_BYTES), "--tmpfs", "/dev/shm"]


@functools.cache
def _user_namespace_for_images(search_path: str) -> tuple[str, ...]:
    """bwrap's arguments for it. Only real root can do without one, and so have many users. Raises ConfigError."""
    problem = None
    for user_namespace in ((), _ONE_USER) if os.geteuid() == 0 else (_ONE_USER,):
        folder = temp_dirs.new_folder()
        root, upper, work = (folder / name for name in ("root", "upper", "work"))
        try:
            for path in (root, upper, work):
                path.mkdir()
            arguments = [*_image_isolation(user_namespace, root, upper, work), *host_tools.system_mounts()]
            problem = _problem_with(arguments, search_path)
        finally:
            temp_dirs.remove(folder)
        if problem is None:
            return user_namespace
    advice = "That needs bubblewrap 0.11 or newer, and a TMPDIR that is not on NFS or on an overlay. Or use podman"
    raise ConfigError(f"bubblewrap cannot lay an overlay over an image: {problem}. {advice}")


@functools.cache
def _why_not_bubblewrap(search_path: str) -> str | None:
    return _problem_with(host_tools.arguments_for(SandboxSpec(), {}, []), search_path)


def _problem_with(arguments: list[str], search_path: str) -> str | None:
    """Runs an empty command in a sandbox. None if that works."""
    program = shutil.which("bwrap", path=search_path)
    if sys.platform != "linux" or program is None:
        return "bwrap was not found"
    probe = subprocess.run(
        [program, *arguments, "bash", "-c", ":"],
        env={"PATH": SYSTEM_PATH},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=PROBE_TIMEOUT_S,
    )
    if probe.returncode == 0:
        return None
    reason = probe.stderr.decode(errors="replace").strip()
    return f"bwrap does not work here ({reason})"
