"""Serves SmolLM2-135M-Instruct as "smol" with llama.cpp, on loopback.

The first use fetches llama.cpp from conda-forge and the model from Hugging Face, about 450 MB, and keeps them in
.cache/ (or in ROLLMILL_CACHE). Arguments that this script does not know go to llama-server.
"""

import argparse
import asyncio
import os
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("ROLLMILL_CACHE") or HERE.parent / ".cache").absolute()
LLAMA_BUILD = 9222
LLAMA = CACHE / f"llama.cpp-{LLAMA_BUILD}"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHTS = CACHE / "smol.gguf"


async def install_llama() -> None:
    import rattler

    wanted = [f"llama.cpp =={LLAMA_BUILD} cpu*"]
    packages = await rattler.solve(["conda-forge"], wanted, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(packages, LLAMA, show_progress=False)
    (LLAMA / "installed").touch()


def convert_model() -> None:
    from gguf_conversion import convert
    from huggingface_hub import snapshot_download

    folder = snapshot_download(MODEL, allow_patterns=["config.json", "tokenizer.json", "model.safetensors"])
    draft = WEIGHTS.with_suffix(".draft")
    convert(Path(folder), draft)
    draft.replace(WEIGHTS)


def is_set_up() -> bool:
    return (LLAMA / "installed").exists() and WEIGHTS.exists()


def set_up() -> None:
    CACHE.mkdir(parents=True, exist_ok=True)
    if not (LLAMA / "installed").exists():
        print(f"Installing llama.cpp into {LLAMA}", file=sys.stderr)
        asyncio.run(install_llama())
    if not WEIGHTS.exists():
        print(f"Converting {MODEL} into {WEIGHTS}", file=sys.stderr)
        convert_model()


def command(port: int, slots: int = 4, context: int = 4096, weights: Path = WEIGHTS) -> list[str]:
    return [
        str(LLAMA / "bin" / "llama-server"),
        *("--model", str(weights), "--alias", "smol", "--host", "127.0.0.1", "--port", str(port)),
        *("--parallel", str(slots), "--ctx-size", str(slots * context), "--flash-attn", "off"),
        # The model's own template leaves tools out of the prompt.
        *("--jinja", "--chat-template-file", str(HERE / "chat_template.jinja")),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--port", type=int, default=8089)
    parser.add_argument("--slots", type=int, default=4, help="requests served at once")
    parser.add_argument("--context", type=int, default=4096, help="tokens for each slot")
    parser.add_argument("--setup-only", action="store_true")
    options, others = parser.parse_known_args()
    set_up()
    if not options.setup_only:
        line = command(options.port, options.slots, options.context) + others
        os.execv(line[0], line)


if __name__ == "__main__":
    main()
