"""Scores reasoning-gym answers. This is a program of its own, run in a sandbox, and imports nothing of rollmill's.

Some scorers evaluate the answer as code. The sandbox keeps that from the machine, and a fork for each answer keeps it
from the next. Neither would stop it from reading the expected answer, so such scorers are given only literals or sums.
"""

import ast
import importlib
import inspect
import json
import os
import pickle
import re
import resource
import signal
import sys
from typing import Any

_CPU_SECONDS, _MEMORY = 10, 4 * 2**30
_NAMES = "sqrt|exp|log|ln|abs|Abs|pi|(?:a|arc)?(?:sin|cos|tan|cot|sec|csc)h?|[A-Za-z]"
_FORMULA = re.compile(rf"(?:[-+*/^(),\s]|\d++\.?+\d*+|\.\d++|(?:{_NAMES})\b)*+")


def _score(dataset: Any, entry: dict[str, Any], answer: str) -> tuple[float | None, str | None]:
    inner = dataset.datasets[entry["metadata"]["source_dataset"]] if hasattr(dataset, "datasets") else dataset
    source = inspect.getsource(inner.score_answer)
    if re.search(r"\beval\(answer", source):
        vars(sys.modules[inner.score_answer.__module__])["eval"] = ast.literal_eval
    if re.search(r"(parse_expr|sympify)\(answer", source) and not _FORMULA.fullmatch(answer):
        answer = "?"  # scored as any other that cannot be read
    try:
        return float(dataset.score_answer(answer, entry)), None
    except Exception as error:
        remark = f"the scorer raised {type(error).__name__}: {error}"[:300]
    try:  # if it can score the right answer, the fault is this one's
        return 0.0 if dataset.score_answer(entry["answer"], entry) > 0 else None, remark
    except Exception:
        return None, remark


def _in_a_fork(*question: Any) -> Any:
    ours, theirs = os.pipe()
    if not (child := os.fork()):
        try:
            os.dup2(theirs, 3)
            os.closerange(4, 1024)
            os.close(0)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS + 1))
            resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
            os.write(3, json.dumps(_score(*question)).encode())
        finally:
            os._exit(0)
    os.close(theirs)
    with open(ours, "rb") as pipe:
        verdict = pipe.read(4096)
    if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGXCPU:
        return 0.0, f"the answer took over {_CPU_SECONDS} s of CPU to evaluate"
    return json.loads(verdict) if verdict else (None, "the scorer ended without a verdict")


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # scorers print
    gym, datasets = importlib.import_module("reasoning_gym"), dict[str, Any]()
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        name, settings, entry, answer = pickle.load(sys.stdin.buffer)
        if (key := f"{name} {settings}") not in datasets:
            datasets = dict(list(datasets.items())[-200:]) | {key: gym.create_dataset(name, size=1, seed=0, **settings)}
        print(json.dumps(_in_a_fork(datasets[key], entry, answer)), file=replies, flush=True)


if __name__ == "__main__":
    main()
