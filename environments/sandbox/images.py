"""Pulls, builds and unpacks images, each once for a node."""

import asyncio
import contextlib
import json
import os
from pathlib import Path

from rollmill.core import temp_dirs
from rollmill.core.errors import ConfigError
from rollmill.core.logging import log
from rollmill.core.text import decode
from rollmill.environments.sandbox.contract import Image
from rollmill.environments.sandbox.dockerfiles import with_replacements
from rollmill.environments.sandbox.engine import Engine, any_engine, new_container
from rollmill.environments.sandbox.node_cache import (
    cached_folder,
    digest_of,
    digest_of_folder,
    node_lock,
    once_in_a_run,
)
from rollmill.environments.sandbox.processes import ProgramFailed, run_program
from rollmill.environments.sandbox.spec import IMAGE_TIMEOUT_S, Build, SandboxSpec

BUILT_IMAGES = "localhost/rollmill-task"


def is_folder(image: str | Build) -> bool:
    """Whether it is the path of an unpacked image. No image's name starts with a slash."""
    return isinstance(image, str) and image.startswith("/")


async def image_in(engine: Engine, spec: SandboxSpec) -> Image:
    """The spec's image, which the engine then has. Raises ConfigError if it cannot be had."""
    wanted = spec.image
    assert wanted
    if isinstance(wanted, Build):
        return await once_in_a_run((engine, wanted), lambda: _built(engine, wanted, spec.image_timeout))
    return await _pulled(engine, wanted)


async def _pulled(engine: Engine, name: str) -> Image:
    async def pull() -> Image:
        async with node_lock(f"{engine.name} {name}"):
            if image := await _inspect(engine, name):
                return image
            log.info("image_pulling", image=name)
            try:
                await engine.run("pull", "--quiet", "--", name, timeout=IMAGE_TIMEOUT_S)
            except ProgramFailed as error:
                remedy = f"Correct its name, or load it until `{engine.name} image inspect` finds it"
                raise ConfigError(f'the image "{name}" could not be pulled: {error}. {remedy}') from None
            return await _require(engine, name)

    return await once_in_a_run((engine, name), pull)


async def _built(engine: Engine, build: Build, timeout: float) -> Image:
    written = decode((build.folder / "Dockerfile").read_bytes()) or ""
    dockerfile, base_names = with_replacements(written, dict(build.replacements))
    bases = [(await _pulled(engine, name)).digest for name in base_names]
    name = f"{BUILT_IMAGES}:{await asyncio.to_thread(_digest_of_build, build.folder, dockerfile, bases)}"
    async with node_lock(f"{engine.name} {name}"):
        if image := await _inspect(engine, name):
            return image
        log.info("image_building", folder=str(build.folder))
        folder = temp_dirs.new_folder()
        try:
            (folder / "Dockerfile").write_text(dockerfile, "utf-8")
            options = ["--force-rm", "--network=host", f"--tag={name}", f"--file={folder / 'Dockerfile'}"]
            if engine.name == "podman":  # its own format has no SHELL
                options += ["--format=docker", *engine.limits()]
            await engine.run("build", *options, build.folder, timeout=timeout)
        except ProgramFailed as error:
            raise ConfigError(f"{build.folder / 'Dockerfile'} could not be built: {error}") from None
        finally:
            temp_dirs.remove(folder)
        return await _require(engine, name)


def _digest_of_build(context: Path, dockerfile: str, bases: list[str]) -> str:
    modes = [path.lstat().st_mode for path in sorted(context.rglob("*"))]
    return digest_of(json.dumps([dockerfile, bases, modes, digest_of_folder(context)]))


async def _require(engine: Engine, name: str) -> Image:
    image = await _inspect(engine, name)
    if image is None:
        raise ConfigError(f'{engine.name} does not have the image "{name}", though it has just fetched or built it')
    return image


async def _inspect(engine: Engine, name: str) -> Image | None:
    try:
        found = json.loads(await engine.run("image", "inspect", "--", name))[0]
    except ProgramFailed:
        return None
    config = found.get("Config") or {}
    return Image(
        digest=f"sha256:{found['Id'].removeprefix('sha256:')}",
        directory=config.get("WorkingDir") or "",
        user=config.get("User") or "",
        entrypoint=tuple(config.get("Entrypoint") or ()),
        variables=dict(entry.partition("=")[::2] for entry in config.get("Env") or ()),
    )


async def unpacked_image(spec: SandboxSpec) -> tuple[Image, Path]:
    """The spec's image, and a folder with its files. Raises ConfigError if it cannot be had."""
    if isinstance(spec.image, str) and is_folder(spec.image):
        if not os.path.lexists(f"{spec.image}/bin/sh"):
            raise ConfigError(f"the image {spec.image} must be a folder that has bin/sh")
        return Image(digest=""), Path(spec.image)

    engine = any_engine()
    image = await image_in(engine, spec)

    async def unpack() -> Path:
        return await cached_folder("images", image.digest.partition(":")[2], lambda into: _unpack(engine, image, into))

    return image, await once_in_a_run(("unpacked", image.digest), unpack)


async def _unpack(engine: Engine, image: Image, folder: Path) -> None:
    log.info("image_unpacking", image=image.digest)
    name, naming = new_container()
    archive = folder.with_name(f"{folder.name}.tar")
    try:
        await engine.run("create", *naming, "--network=none", "--entrypoint=/bin/sh", image.digest)
        await engine.run("export", f"--output={archive}", name, timeout=IMAGE_TIMEOUT_S)
        options = ["--extract", "--preserve-permissions", "--numeric-owner", "--anchored", "--exclude=dev/*"]
        await run_program("tar", *options, f"--file={archive}", f"--directory={folder}", timeout=IMAGE_TIMEOUT_S)
    except ProgramFailed as error:
        raise ConfigError(f"the image {image.digest} could not be unpacked into {folder.parent}: {error}") from None
    finally:
        with contextlib.suppress(FileNotFoundError):
            archive.unlink()
        await engine.remove(name)
