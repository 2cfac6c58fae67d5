"""Installs a browser and bubblewrap for the tests, if the machine lacks them.

As root on Debian they come from apt. Otherwise the browser is Playwright's, and bubblewrap conda-forge's, in .cache/.
"""

import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path

BUBBLEWRAP = Path(__file__).resolve().parent.parent / ".cache" / "bubblewrap"
BROWSERS = ("chromium-headless-shell", "chromium", "google-chrome")


def from_apt(*packages: str) -> bool:
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        return False
    print(f"Installing {', '.join(packages)} with apt", file=sys.stderr)
    subprocess.run(["apt-get", "update", "-qq"], stdout=subprocess.DEVNULL)
    command = ["apt-get", "install", "-qq", "--yes", "--no-install-recommends", *packages]
    return not subprocess.run(
        command, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"}, stdout=subprocess.DEVNULL
    ).returncode


async def bubblewrap_from_conda_forge() -> None:
    import rattler

    packages = await rattler.solve(["conda-forge"], ["bubblewrap"], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(packages, BUBBLEWRAP, show_progress=False)


def main() -> None:
    if sys.platform == "linux" and not shutil.which("bwrap") and not from_apt("bubblewrap"):
        asyncio.run(bubblewrap_from_conda_forge())
    if not any(map(shutil.which, BROWSERS)) and not from_apt("chromium-headless-shell", "fonts-liberation"):
        sys.exit(subprocess.run([sys.executable, "-m", "playwright", "install", "chromium-headless-shell"]).returncode)


if __name__ == "__main__":
    main()
