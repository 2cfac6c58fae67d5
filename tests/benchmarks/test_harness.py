"""The instruments, not the figures."""

import subprocess
import sys

import pytest

from support.tools import ROOT


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


def test_cpu_is_counted_for_grandchildren_that_have_exited():
    from harness.trials import launch

    burn = "import time\nwhile time.process_time() < 0.5: pass"
    trial = launch(["sh", "-c", '"$0" -c "$1"; "$0" -c "$1"; true', sys.executable, burn])
    assert trial.cpu_samples[-1][1] >= 0.95


def test_a_contender_that_fails_gives_no_figure():
    from harness.trials import launch

    with pytest.raises(RuntimeError, match="broken"):
        launch(["sh", "-c", "echo broken >&2; exit 1"])


def test_a_missed_target_is_marked_by_the_median_of_the_rounds(tmp_path):
    from harness import chart
    from harness.figures import Figure, gather, table

    figures = [Figure("speed", ours, 10, "steps/s", at_least=1.2) for ours in (9, 11, 30)]
    found = gather([*figures, Figure("time", 5, 4, "s", at_most=1.3)])
    assert table(found).splitlines()[2:] == [
        "| speed | 11.0 steps/s | 10.0 | 1.10× | 0.90 to 3.00 | ≥ 1.2, **missed** |",
        "| time | 5.00 s | 4.00 | 1.25× |  | ≤ 1.3 |",
    ]
    chart.draw(found, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_stored_tokens_grow_linearly_with_turns():
    """The one workload whose figure does not depend on the machine."""
    command = [sys.executable, ROOT / "benchmarks" / "compare.py", "tokens"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert (result.returncode, result.stdout.count("≤ 1.05 |")) == (0, 2), result
