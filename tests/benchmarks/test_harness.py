"""The instruments, not the figures."""

import subprocess
import sys

import pytest

from support.tools import ROOT


def cpu_of(*command):
    """In a process of its own, since the harness adopts orphans."""
    script = "import sys; from harness.trials import launch; print(launch(sys.argv[1:]).cpu_samples[-1][1])"
    line = [sys.executable, "-c", script, *command]
    return subprocess.run(line, cwd=ROOT / "benchmarks", capture_output=True, text=True, timeout=120)


def test_cpu_is_counted_for_children_and_orphans_that_have_exited():
    burn = "import time\nwhile time.process_time() < 0.5: pass"
    result = cpu_of("sh", "-c", '"$0" -c "$1"; ("$0" -c "$1" &) | cat; true', sys.executable, burn)
    assert float(result.stdout) >= 0.95


def test_a_contender_that_fails_gives_no_figure():
    result = cpu_of("sh", "-c", "echo broken >&2; exit 1")
    assert (result.stdout, result.stderr.split()[-2:]) == ("", ["failed:", "broken"])


def test_a_missed_target_is_marked_by_the_median_of_the_rounds(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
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


@pytest.mark.slow
def test_stored_tokens_grow_linearly_with_turns():
    """The one workload whose figure does not depend on the machine."""
    command = [sys.executable, ROOT / "benchmarks" / "compare.py", "tokens"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert (result.returncode, result.stdout.count("≤ 1.05 |")) == (0, 2), result


def test_more_cpu_for_a_step_is_drawn_as_less_speed(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from harness.figures import CPU_PER_STEP, Figure, gather

    figures = [
        Figure("rate", 4, 2, "steps/s"),
        Figure("cost", 4, 2, CPU_PER_STEP),
        Figure("size", 4, 2, "MB", at_most=1),
    ]
    assert [series.speeds for series in gather(figures)] == [[2], [0.5], []]
