"""Makes .venv in the checkout and installs rollmill into it, unless that is up to date. Needs only Python 3.11+.

Usage: python3 scripts/bootstrap.py [--dev | --training]
"""

import contextlib
import fcntl
import hashlib
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
IS_FOR_TRAINING = "--training" in sys.argv  # PyTorch and TRL get an environment of their own
VENV = ROOT / (".venv-training" if IS_FOR_TRAINING else ".venv")
LAYERS = ("app", "actors", "runtime", "policies", "environments", "core")


def fingerprint() -> str:
    """The install is a tree of links to the source files, so it follows edits but not new files."""
    files = sorted(str(path) for layer in LAYERS for path in (ROOT / layer).rglob("*.py"))
    pins = (ROOT / "pyproject.toml").read_text() + (ROOT / "constraints.txt").read_text()
    return hashlib.sha256((pins + "".join(files)).encode()).hexdigest()


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 - this script is what an older Python meets first
        sys.exit(f"rollmill needs Python 3.11 or newer, and this is {sys.version.split()[0]}. Set PYTHON to another.")
    extras = "[dev,trl]" if IS_FOR_TRAINING else "[dev]" if "--dev" in sys.argv else ""
    stamp, wanted = VENV / "rollmill.stamp", fingerprint()
    is_linked = any(ROOT.glob("build/__editable__*"))
    if is_linked and stamp.exists() and stamp.read_text() in (wanted + extras, wanted + "[dev]"):
        return
    print(f"Installing rollmill{extras} into {VENV}", file=sys.stderr, flush=True)
    if not (VENV / "bin" / "pip").exists() and subprocess.run([sys.executable, "-m", "venv", VENV]).returncode:
        sys.exit("Python could not make a virtual environment. On Debian and Ubuntu: apt install python3-venv")
    pip = [str(VENV / "bin" / "python"), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    # The pins are those that CI tests, on Python 3.11. A newer Python may have no wheels for them.
    pins = ["--constraint", "constraints.txt"] if sys.version_info < (3, 14) else []
    pins = ["torch==2.13.0", "tensorboard", "stable-baselines3"] if IS_FOR_TRAINING else pins
    # The tests import a small part of what they install, and compile that as they go.
    pins += ["--no-compile"] if extras == "[dev]" else []
    editable = ["--config-settings", "editable_mode=strict", "--editable", f".{extras}"]
    if subprocess.run([*pip, *pins, *editable], cwd=ROOT, stdout=sys.stderr).returncode:
        sys.exit("The install failed; pip's message is above.")
    stamp.write_text(wanted + extras)


if __name__ == "__main__":
    with Path(__file__).open() as lock:
        # A second call waits for the first, and then finds the install up to date. NFS may refuse the lock.
        with contextlib.suppress(OSError):
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                print("Waiting for another install in this checkout", file=sys.stderr, flush=True)
                fcntl.flock(lock, fcntl.LOCK_EX)
        main()
