"""Each peer's own virtual environment, from its published packages."""

import subprocess
import sys
from pathlib import Path

from harness.trials import ROOT

REQUIREMENTS = {
    "openai": ["openai[aiohttp]==3.76.1"],
    "inspect": ["inspect-ai==0.3.298", "openai==3.76.1"],
    "verifiers": ["verifiers==0.4.0"],
    "browsergym": ["browsergym-miniwob==0.14.3"],
    "selenium": ["miniwob==1.1.0"],
    "minari": ["minari[create,hdf5]==0.5.4", "pillow"],
}


def program(peer: str, name: str = "python") -> Path:
    return ROOT / ".cache" / "peers" / peer / "bin" / name


def install(peer: str) -> None:
    folder, wanted = program(peer).parents[1], REQUIREMENTS[peer]
    stamp = folder / "installed.txt"
    if stamp.exists() and stamp.read_text().split() == wanted:
        return
    print(f"Installing {peer} into {folder}", file=sys.stderr)
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([program(peer, "pip"), "install", "--quiet", "--disable-pip-version-check", *wanted], check=True)
    stamp.write_text("\n".join(wanted))
