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
from typing import Any, NamedTuple

MAX_CPU_S = 10
MAX_MEMORY_BYTES = 4 * 2**30
MAX_REMARK_CHARACTERS = 300
MAX_VERDICT_BYTES = 4096
MAX_DATASETS_KEPT = 200

_VERDICT_FD = 3
_NAMES = "sqrt|exp|log|ln|abs|Abs|pi|(?:a|arc)?(?:sin|cos|tan|cot|sec|csc)h?|[A-Za-z]"
_FORMULA = re.compile(rf"(?>(?:[-+*/^(),\s]|\d++\.?+\d*+|\.\d++|(?:{_NAMES})\b)*)")


class Verdict(NamedTuple):
    """A score, or None if the scorer failed, and what went wrong. It is sent as a JSON list."""

    score: float | None
    remark: str | None = None


def _made_safe(dataset: Any, entry: dict[str, Any], answer: str) -> str:
    """Keep a scorer that evaluates answers from running this one as code. Returns the answer to give it."""
    is_composite = hasattr(dataset, "datasets")
    if is_composite:
        dataset = dataset.datasets[entry["metadata"]["source_dataset"]]
    source = inspect.getsource(dataset.score_answer)
    if re.search(r"\beval\(answer", source):
        module = sys.modules[dataset.score_answer.__module__]
        vars(module)["eval"] = ast.literal_eval
    if re.search(r"(parse_expr|sympify)\(answer", source) and not _FORMULA.fullmatch(answer):
        return "?"  # scored as any other that cannot be read
    return answer


def _score(dataset: Any, entry: dict[str, Any], answer: str) -> Verdict:
    answer = _made_safe(dataset, entry, answer)
    try:
        return Verdict(float(dataset.score_answer(answer, entry)))
    except Exception as error:
        remark = f"the scorer raised {type(error).__name__}: {error}"[:MAX_REMARK_CHARACTERS]
    is_answers_fault = _scores_the_right_answer(dataset, entry)
    return Verdict(0.0 if is_answers_fault else None, remark)


def _scores_the_right_answer(dataset: Any, entry: dict[str, Any]) -> bool:
    try:
        return bool(dataset.score_answer(entry["answer"], entry) > 0)
    except Exception:
        return False


def _confine(verdict_pipe: int) -> None:
    """Leave this fork no way to read requests or to write replies, and limit its time and memory."""
    os.dup2(verdict_pipe, _VERDICT_FD)
    os.closerange(_VERDICT_FD + 1, 1024)
    os.close(0)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_S, MAX_CPU_S + 1))
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))


def _score_in_a_fork(dataset: Any, entry: dict[str, Any], answer: str) -> Verdict:
    read_end, write_end = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            _confine(write_end)
            verdict = _score(dataset, entry, answer)
            os.write(_VERDICT_FD, json.dumps(verdict).encode())
        finally:
            os._exit(0)
    os.close(write_end)
    with open(read_end, "rb") as pipe:
        written = pipe.read(MAX_VERDICT_BYTES)
    _, status = os.waitpid(child, 0)
    if os.waitstatus_to_exitcode(status) == -signal.SIGXCPU:
        return Verdict(0.0, f"the answer took over {MAX_CPU_S} s of CPU to evaluate")
    if not written:
        return Verdict(None, "the scorer ended without a verdict")
    return Verdict(*json.loads(written))


def main() -> None:
    """Answer each pickled request on standard input with a line of JSON, until the input ends."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # scorers print
    gym = importlib.import_module("reasoning_gym")
    datasets: dict[str, Any] = {}
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        name, settings, entry, answer = pickle.load(sys.stdin.buffer)
        key = f"{name} {settings}"
        if key not in datasets:
            if len(datasets) >= MAX_DATASETS_KEPT:
                oldest = next(iter(datasets))
                del datasets[oldest]
            datasets[key] = gym.create_dataset(name, size=1, seed=0, **settings)
        verdict = _score_in_a_fork(datasets[key], entry, answer)
        print(json.dumps(verdict), file=replies, flush=True)


if __name__ == "__main__":
    main()
