"""Checks a commit out into a workspace, with its history and nothing that came after it."""

import asyncio
import contextlib
import shlex
from pathlib import Path

from rollmill.core import temp_dirs
from rollmill.core.errors import ConfigError
from rollmill.core.redaction import redact
from rollmill.environments.sandbox.contract import Sandbox
from rollmill.environments.sandbox.node_cache import (
    cached_folder,
    digest_of,
    digest_of_folder,
    node_lock,
    once_in_a_run,
)
from rollmill.environments.sandbox.processes import ProgramFailed, run_program
from rollmill.environments.sandbox.transfer import upload
from rollmill.environments.terminal.git import PLAIN_GIT, git_prelude
from rollmill.environments.terminal.recipe import COMMIT, FOLDER_DIGEST, Recipe

CLONE_TIMEOUT_S = 3600.0
_NO_PROMPT = {"GIT_TERMINAL_PROMPT": "0"}

# Hiding branches would leave their objects to be found, so a new repository gets only what the commit leads back to.
# Earlier tags stay, since build tools read a version from them.
_COPY_HISTORY = """
git init --quiet --bare --template= "$new"
git --git-dir="$new" config core.bare false
git --git-dir="$new" config user.name agent
git --git-dir="$new" config user.email agent@localhost
git --git-dir="$new" symbolic-ref HEAD refs/heads/main
tags=$(git --git-dir="$old" for-each-ref --merged="$commit" --format='%(objectname) %(refname)' refs/tags)
{ echo "$commit"; printf '%s\\n' "$tags" | while read -r object _; do [ -z "$object" ] || echo "$object"; done; } |
    git --git-dir="$old" pack-objects --quiet --revs --delta-base-offset "$new/objects/pack/pack" >/dev/null
[ -z "$tags" ] || printf '%s\\n' "$tags" >"$new/packed-refs"
[ ! -f "$old/shallow" ] || cp "$old/shallow" "$new/shallow"
echo "$commit" >"$new/refs/heads/main"
"""
_ON_NODE = f"""
new=$PWD/.git
{_COPY_HISTORY}
git --git-dir=.git --work-tree=. read-tree --reset -u HEAD
git --git-dir=.git read-tree HEAD
"""
_IN_IMAGE = f"""
old=$PWD/.git new=$PWD/.git-new
git --git-dir=.git --work-tree=. read-tree --reset -u "$commit"
{_COPY_HISTORY}
for kept in modules info; do [ ! -d "$old/$kept" ] || mv "$old/$kept" "$new/$kept"; done
rm -rf "$old" "$new/info/refs"
mv "$new" "$old"
git --git-dir=.git read-tree HEAD
"""


def is_repository(folder: Path) -> bool:
    """A folder inside another's checkout is not one."""
    return (folder / ".git").exists() or ((folder / "HEAD").is_file() and (folder / "objects").is_dir())


def check_source(recipe: Recipe) -> None:
    """Raise ConfigError for what can be seen to be wrong with `repo` and `commit`, without a sandbox."""
    source = recipe.source()
    if recipe.commit and recipe.sandbox.image:  # the image may have it
        return
    _require_usable(source, recipe.commit)


def _require_usable(source: str | Path | None, commit: str | None) -> None:
    if source is None and commit:
        raise ConfigError(f"the commit {commit} needs a repo, or an image that has it in its workdir")
    if isinstance(source, str) and not commit:
        raise ConfigError(redact(f"the repo {source} needs a commit, or its episodes could differ from day to day"))
    if isinstance(source, Path) and not source.is_dir():
        remedy = "For a name such as owner/project, set repo_base, or use an image with the commit in its workdir"
        raise ConfigError(f"the repo {source} is not a folder. {remedy}")
    if isinstance(source, Path) and commit and not is_repository(source):
        raise ConfigError(f"the repo {source} is not a git repository, so it has no commit {commit}")


async def check_out(sandbox: Sandbox, recipe: Recipe) -> dict[str, str]:
    """Returns what names the version, if the recipe alone may not.

    Raises ConfigError if the repository or the commit cannot be had, and CommandFailed if a copy fails.
    """
    source = recipe.source()
    if recipe.commit and recipe.sandbox.image and await _reset_images_own(sandbox, recipe.commit):
        return {}
    _require_usable(source, recipe.commit)
    if source is None:
        return {}
    if recipe.sandbox.image and await sandbox.run(f"[ ! -e {shlex.quote(sandbox.directory)}/.git ] || echo found"):
        raise ConfigError(f"the image has another repository in {sandbox.directory}; give the task another workdir")
    if isinstance(source, Path) and not is_repository(source):
        digest = await once_in_a_run(("folder", source), lambda: asyncio.to_thread(digest_of_folder, source))
        if recipe.folder_digest not in (None, digest):
            raise ConfigError(f"the repo {source} has changed since the episode was played")
        await upload(sandbox, source, sandbox.directory)
        return {FOLDER_DIGEST: digest}

    revision = recipe.commit or "HEAD"
    git_folder, commit = await once_in_a_run((source, revision), lambda: _find_commit(source, revision))
    folder = temp_dirs.new_folder()
    try:
        settings = f"cd {shlex.quote(str(folder))}; old={shlex.quote(git_folder)} commit={commit}"
        await run_program("sh", "-ec", f"{PLAIN_GIT}{settings}{_ON_NODE}", timeout=recipe.setup_timeout)
        await upload(sandbox, folder, sandbox.directory)
    except ProgramFailed as error:
        raise ConfigError(redact(f"the commit {revision} of {source} could not be checked out: {error}")) from None
    finally:
        await asyncio.to_thread(temp_dirs.remove, folder)
    return {COMMIT: commit}


async def _reset_images_own(sandbox: Sandbox, revision: str) -> bool:
    """Whether the workdir is a repository that has the commit. Untracked files, such as a build's, stay."""
    directory = shlex.quote(sandbox.directory)
    if not await sandbox.run(f"[ ! -d {directory}/.git ] || echo found"):
        return False
    find = f"git --git-dir=.git rev-parse --verify --quiet {shlex.quote(f'{revision}^{{commit}}')}"
    script = f"{await git_prelude(sandbox)}cd {directory}\ncommit=$({find}) || exit 0{_IN_IMAGE}echo done"
    return bool(await sandbox.run(script))


async def _find_commit(source: str | Path, revision: str) -> tuple[str, str]:
    """A repository on this node that has it, and its full name."""
    try:
        if isinstance(source, Path):
            place = source / ".git" if (source / ".git").exists() else source
            git_folder = await _git(place, "rev-parse", "--git-common-dir")
            return git_folder, await _resolve(place, revision)
        return await _find_in_mirror(source, revision)
    except ProgramFailed as error:
        raise ConfigError(redact(f"the commit {revision} of {source} cannot be had: {error}")) from None


async def _find_in_mirror(url: str, revision: str) -> tuple[str, str]:
    async def clone(folder: Path) -> None:
        await _git(folder, "init", "--quiet", "--bare")
        await _fetch(folder, url, "+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")

    mirror = await cached_folder("repositories", digest_of(url), clone)
    async with node_lock(str(mirror)):
        with contextlib.suppress(ProgramFailed):
            return str(mirror), await _resolve(mirror, revision)
        await _fetch(mirror, url, "+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
        with contextlib.suppress(ProgramFailed):  # it may be on no branch, as a pull request's is
            await _fetch(mirror, url, revision)
        return str(mirror), await _resolve(mirror, revision)


async def _fetch(mirror: Path, url: str, *references: str) -> None:
    await _git(mirror, "-c", "gc.auto=0", "fetch", "--quiet", "--", url, *references)


async def _resolve(git_folder: Path, revision: str) -> str:
    return await _git(git_folder, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")


async def _git(git_folder: Path, *arguments: str) -> str:
    """With the user's own settings, which may hold the right to read a private repository."""
    try:
        command = ("git", f"--git-dir={git_folder}", *arguments)
        return (await run_program(*command, timeout=CLONE_TIMEOUT_S, variables=_NO_PROMPT)).decode().strip()
    except FileNotFoundError:
        raise ProgramFailed("git is not installed") from None
