"""How right and how fast the answer graders are, on JSON Lines files in the form of MATH-500 or GSM8K."""

import argparse
import json
import random
import re
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from math_verify import parse, verify

from rollmill.environments.answers.matching import Matcher
from rollmill.environments.answers.math_matching import MathMatcher

Case = tuple[str, str, str]
"""A reply, the expected answer, and the problem."""


def spoiled(answer: str, generator: random.Random) -> str | None:
    """The answer with one digit changed, or None if it has no digit."""
    digits = list(re.finditer(r"\d", answer))
    if not digits:
        return None
    digit = generator.choice(digits)
    return f"{answer[: digit.start()]}{(int(digit[0]) + 1) % 10}{answer[digit.end() :]}"


def cases_in(file: Path) -> tuple[list[Case], list[Case]]:
    """The reference solutions, and each with its final answer spoiled."""
    generator = random.Random(0)
    right, wrong = [], []
    for row in map(json.loads, file.read_text("utf-8").splitlines()):
        solution = row.get("solution", row["answer"])
        final = row["answer"].rpartition("#### ")[2]
        problem = row.get("problem") or row["question"]
        right.append((solution, row["answer"], problem))
        before, found, after = solution.rpartition(final)
        changed = spoiled(final, generator)
        if changed:
            is_marked = found and before.endswith(("boxed{", "#### "))
            reply = before + changed + after if is_marked else rf"So it is $\boxed{{{changed}}}$."
            wrong.append((reply, row["answer"], problem))
    return right, wrong


def tally(matches: Callable[[str, str, str], bool], cases: list[Case]) -> str:
    counts: Counter[str] = Counter()
    for case in cases:
        try:
            counts["accepted"] += matches(*case)
        except ValueError:
            counts["ungraded"] += 1
    return f"{counts['accepted']:,} of {len(cases):,} accepted, {counts['ungraded']:,} ungraded"


def directly(reply: str, expected: str, problem: str) -> bool:
    return verify(parse(expected if "####" in expected else f"${expected}$"), parse(reply))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    math = MathMatcher()
    numeric = Matcher("numeric")
    graders = {
        "math": lambda reply, expected, problem: math.submit(reply, expected, problem=problem).result(),
        "math-verify, called directly": directly,
        "numeric": lambda reply, expected, problem: numeric.matches(reply, expected),
    }
    for file in parser.parse_args().files:
        right, wrong = cases_in(file)
        print(file.name)
        for name, matches in graders.items():
            matches("1", "2", "")  # start-up is not timed
            started = time.perf_counter()
            results = f"right answers {tally(matches, right)}; wrong answers {tally(matches, wrong)}"
            rate = (len(right) + len(wrong)) / (time.perf_counter() - started)
            print(f"  {name}: {results}; {rate:,.0f} a second", flush=True)


if __name__ == "__main__":
    main()
