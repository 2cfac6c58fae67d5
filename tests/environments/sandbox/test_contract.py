"""What every provider must do. Each test makes few sandboxes, since a container takes a while to start."""

import asyncio
import contextlib
import random
import socket
import uuid

import pytest

from rollmill.environments.sandbox.contract import FileRefused
from rollmill.environments.sandbox.registry import started
from rollmill.environments.sandbox.spec import SandboxSpec
from rollmill.environments.sandbox.transfer import download, upload
from support.images import BARE, BASE
from support.tools import ROOT, processes_with, wait_until

PLUGIN = f"{ROOT}/tests/support/plain_sandbox.py:Plain"
WITH_IMAGES = [
    pytest.param((kind, BASE), id=f"{kind}-image", marks=pytest.mark.slow)
    for kind in ("bubblewrap", "podman", "docker")
]
ISOLATED = [pytest.param(("bubblewrap", None), id="bubblewrap"), *WITH_IMAGES]
ALL = [*ISOLATED, pytest.param(("none", None), id="none"), pytest.param((PLUGIN, None), id="plugin")]


@pytest.fixture
def start(request):
    kind, image = request.param
    if image:
        request.getfixturevalue("podman")
    if kind in ("bubblewrap", "docker"):
        request.getfixturevalue(kind)

    @contextlib.asynccontextmanager
    async def start(**settings):
        async with started(SandboxSpec(kind, **{"image": image, **settings})) as sandbox:
            await sandbox.run(f"[ -d {sandbox.directory} ] || mkdir {sandbox.directory}", user="root")
            yield sandbox

    start.kind = kind
    return start


async def said(sandbox, command, **options):
    result = await sandbox.exec(command, timeout=30, **options)
    assert result.exit_code == 0, result.last_output()
    return result.stdout.text()


def new_sleep():
    return f"sleep 999.{uuid.uuid4().int % 10**9}"


@pytest.mark.parametrize("start", ALL, indirect=True)
async def test_a_command_gets_its_input_and_gives_its_output(start, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-not-for-agents")
    monkeypatch.setenv("https_proxy", "http://user:not-for-agents@127.0.0.1:1")
    async with start(variables={"GIVEN": "a 'b'"}) as sandbox:
        result = await sandbox.exec("echo out; echo err >&2; exit 3", timeout=30)
        assert (result.stdout.text(), result.stderr.text(), result.exit_code) == ("out\n", "err\n", 3)
        assert await said(sandbox, 'echo "$GIVEN $OWN $PWD"', variables={"OWN": "$x"}, directory="/") == "a 'b' $x /\n"
        assert await said(sandbox, 'echo "$OWN$PWD"; cat') == f"{sandbox.directory}\n"
        assert await said(sandbox, "cat", stdin=b"given") == "given"
        assert "not-for-agents" not in await said(sandbox, "env")
        text = " é\\n\t$HOME 😀 \x01\x7f\n" * 4000
        assert await said(sandbox, f"printf %s '{text}'") == text
        assert await said(sandbox, "seq 1000", max_output=9) == "1\n2\n3\n[cut: 3884 more bytes]\n000\n"
        assert (await sandbox.exec("kill -9 $$", timeout=30)).exit_code == 137


@pytest.mark.parametrize("start", ALL, indirect=True)
async def test_files_go_in_and_out_unchanged(start, tmp_path):
    content = random.Random(0).randbytes(3_000_000)
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "run me").write_text("#!/bin/sh\necho ran\n")
    (tmp_path / "sub" / "run me").chmod(0o700)
    (tmp_path / "link").symlink_to("sub/run me")
    async with start() as sandbox:
        for name in ("new/deep/file", "-n 'odd' $(name)\n"):
            await sandbox.write(name, content)
            assert await sandbox.read(name) == content
        await sandbox.write("new/empty", b"")
        assert await download(sandbox, f"{sandbox.directory}/new") == {"deep/file": content, "empty": b""}
        await upload(sandbox, tmp_path, f"{sandbox.directory}/copy")
        assert await said(sandbox, "copy/link") == "ran\n"
        for path, cause in (("absent", "No such file"), ("new", "Is a directory"), ("/dev/zero", "Not a regular")):
            with pytest.raises(FileRefused, match=cause):
                await sandbox.read(path)
        with pytest.raises(FileRefused):
            await sandbox.write("new/empty/below", b"")


@pytest.mark.parametrize("start", ALL, indirect=True)
async def test_processes_last_until_they_time_out_or_the_sandbox_stops(start):
    left, timed_out, cancelled = new_sleep(), new_sleep(), new_sleep()
    async with start() as sandbox:
        await said(sandbox, f"{left} & while :; do echo noise; sleep 0.01; done &")
        waiting = asyncio.create_task(said(sandbox, "until [ -e go ]; do sleep 0.01; done; echo saw"))
        assert await said(sandbox, "touch go") == "" and await waiting == "saw\n"

        result = await sandbox.exec(f"echo before; {timed_out} | cat", timeout=0.5)
        assert (result.exit_code, result.stdout.text()) == (None, "before\n")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(sandbox.exec(f"{cancelled}; :", timeout=60), 0.5)
        wait_until(lambda: not processes_with(timed_out) and not processes_with(cancelled), 10)
        assert processes_with(left)
    wait_until(lambda: not processes_with(left), 10)


@pytest.mark.parametrize("start", ALL, indirect=True)
async def test_a_shell_keeps_its_state_until_it_ends(start):
    server, hung = new_sleep(), new_sleep()
    async with start() as sandbox:
        shell = await sandbox.open_shell(max_output=1000)
        await shell.run(f"mkdir sub; cd sub; plain=1; export GIVEN=2; greet() {{ echo hi; }}; {server} &", 30)
        assert (await shell.run("if then 'unclosed", 30)).exit_code == 2
        result = await shell.run("echo $plain; printenv GIVEN; greet; read line; false", 30)
        assert (result.stdout.text(), result.exit_code, shell.has_ended) == ("1\n2\nhi\n", 1, False)
        assert shell.directory == f"{sandbox.directory}/sub"

        assert (await shell.run(hung, 0.5)).exit_code is None and shell.has_ended
        wait_until(lambda: not processes_with(hung), 10)
        shell = await sandbox.open_shell(max_output=1000)
        result = await shell.run('echo "[$plain]"; exit 4', 30)
        assert (result.stdout.text(), result.exit_code, shell.has_ended) == ("[]\n", 4, True)
        assert processes_with(server)


@pytest.mark.parametrize("start", ALL, indirect=True)
async def test_a_disowned_process_outlasts_its_shell(start):
    async with start() as sandbox:
        for ends_by_timeout in (False, True):
            shell = await sandbox.open_shell(max_output=1000)
            await shell.run("sleep 600 & echo $! > pid; disown", 30)
            if ends_by_timeout:
                await shell.run("sleep 600", 0.3)
            await shell.close()
            assert await said(sandbox, "cut -d' ' -f3 /proc/$(cat pid)/stat") in ("R\n", "S\n")


@pytest.mark.parametrize("start", ISOLATED, indirect=True)
async def test_the_node_is_out_of_reach_and_a_command_cannot_end_the_sandbox(start, tmp_path):
    (tmp_path / "hidden").touch()
    (tmp_path / "lent").mkdir()
    (tmp_path / "lent" / "file").write_text("lent")
    with socket.create_server(("127.0.0.1", 0)) as server:
        async with start(mounts=[tmp_path / "lent"]) as sandbox:
            assert await said(sandbox, f"cat {tmp_path}/lent/file; touch made") == "lent"
            connect = f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}"
            for command in (f"cat {tmp_path}/hidden", f"touch {tmp_path}/lent/new", connect):
                assert (await sandbox.exec(command, timeout=30)).exit_code == 1
            for command in ("kill -9 -1", "kill 0", "kill -9 1", "yes"):
                assert (await sandbox.exec(command, timeout=30)).exit_code is not None
            assert await said(sandbox, "ls") == "made\n"
    async with start() as sandbox:
        assert await said(sandbox, "ls") == ""


@pytest.mark.parametrize("start", ISOLATED, indirect=True)
async def test_memory_and_the_workspace_are_limited(start):
    async with start(max_memory=64 * 2**20, max_workspace_size=2**20, cpus=1) as sandbox:
        result = await sandbox.exec("x=$(head -c 200000000 /dev/zero | tr '\\0' a); echo ${#x}", timeout=60)
        assert result.exit_code and "200000000" not in result.stdout.text()
        result = await sandbox.exec("echo > small; head -c 2000000 /dev/zero > big; sleep 60", timeout=60)
        assert result.refusal.startswith("Workspace too large")
        assert await said(sandbox, "ls") == "small\n"


@pytest.mark.parametrize("start", WITH_IMAGES, indirect=True)
async def test_an_images_users_have_their_own_rights(start):
    async with start() as sandbox:
        assert sandbox.image.digest.startswith("sha256:")
        await said(sandbox, "echo secret > /etc/mine; chmod 600 /etc/mine")
        assert await said(sandbox, "id -un; echo $HOME", user="worker") == "worker\n/home/worker\n"
        assert await said(sandbox, "id -u; id -g", user="1234:1000") == "1234\n1000\n"
        with pytest.raises(FileRefused, match="Permission denied"):
            await sandbox.read("/etc/mine", user="worker")
        shell = await sandbox.open_shell(max_output=1000, user="worker")
        result = await shell.run("echo to > /dev/stderr; cat /etc/mine", 30)
        assert result.exit_code == 1 and result.stderr.text().startswith("to\n")


@pytest.mark.parametrize("start", WITH_IMAGES, indirect=True)
async def test_an_image_needs_nothing_but_a_shell(start):
    async with start(image=BARE) as sandbox:
        await sandbox.write("file", b" a\\b \n\nlast")
        assert await sandbox.read("file") == b" a\\b \n\nlast"
        shell = await sandbox.open_shell(max_output=1000)
        await shell.run("cd /etc; word=kept", 30)
        assert (await shell.run("if then", 30)).exit_code == 2
        assert (await shell.run("echo $word $PWD", 30)).stdout.text() == "kept /etc\n"
        assert (await shell.run("while :; do :; done", 0.3)).exit_code is None
        await sandbox.exec("kill 0", timeout=30)
        assert await said(sandbox, "echo alive") == "alive\n"


@pytest.mark.parametrize("start", WITH_IMAGES[1:], indirect=True)
async def test_a_container_limits_its_processes(start):
    program = "import os, time\nfor count in range(100):\n if not os.fork(): time.sleep(1); os._exit(0)"
    async with start(max_processes=30) as sandbox:
        assert "BlockingIOError" in (await sandbox.exec("python -", timeout=30, stdin=program.encode())).stderr.text()
