"""From a scripted expert to a better model: collect, export, fine-tune, and measure before and after.

Run it in a clone, with `scripts/training examples/compass_sft.py`. It writes to runs/compass.
"""

import contextlib
import os
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from datasets import load_dataset
from trl import SFTConfig, SFTTrainer

import rollmill

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "scripts"))

import gguf_conversion  # noqa: E402
import model_server  # noqa: E402

WORK = ROOT / "runs" / "compass"
GAME = {"environment": f"{ROOT}/examples/compass.py:Compass", "limits": {"max_steps": 4}}


def command(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "rollmill", *map(str, arguments)], check=True)


def evaluate(weights: Path, name: str) -> None:
    """On 50 seeds that the expert's run did not have."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    line = [*model_server.command(port, context=512, weights=weights), "--threads", "1"]
    with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(120):
                with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
                    break
                time.sleep(0.5)
            policy = {"type": "llm", "model": "smol", "base_url": f"http://127.0.0.1:{port}/v1"}
            policy |= {"sampling": {"temperature": 0, "max_tokens": 12}}
            rollmill.run(GAME | {"policy": policy, "tasks": 50, "seed": 1, "output": WORK / name})
        finally:
            server.kill()


def fine_tune(examples: Path, target: Path) -> None:
    settings = {
        "max_steps": 20,
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-4,
        "use_cpu": True,
        "bf16": False,
    }
    trainer = SFTTrainer(
        model=model_server.MODEL,
        train_dataset=load_dataset("json", data_files=os.fspath(examples), split="train"),
        args=SFTConfig(os.fspath(WORK / "model"), save_strategy="no", gradient_checkpointing=False, **settings),
    )
    trainer.train()
    trainer.save_model()
    gguf_conversion.convert(WORK / "model", target)


if __name__ == "__main__":
    rollmill.run(GAME | {"policy": f"{ROOT}/examples/compass.py:expert", "tasks": 80, "output": WORK / "expert"})
    command("export", WORK / "expert", "--format", "sft", "--where", "total_reward = 1", "--output", WORK / "sft.jsonl")
    evaluate(model_server.WEIGHTS, "before")
    fine_tune(WORK / "sft.jsonl", WORK / "tuned.gguf")
    evaluate(WORK / "tuned.gguf", "after")
    command("stats", WORK / "before", WORK / "after")
