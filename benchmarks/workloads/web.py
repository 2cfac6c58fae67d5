"""MiniWoB++ click-button. Every contender solves every episode, with the same Chromium."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from harness import peers
from harness.figures import Figure
from harness.trials import ROOT, contender, rollmill_run
from rollmill.environments.web.miniwob import pages_folder

_EPISODES = 240
_BEHIND_DEBIANS_WRAPPER = Path("/usr/lib/chromium/chromium-headless-shell")  # Selenium would leave the browser running


def _program(name: str, package: str) -> str:
    return shutil.which(name) or sys.exit(f"The browser workload needs {name}. On Debian: apt install {package}")


def click_button() -> Iterator[Figure]:
    pages, driver = pages_folder() / "miniwob", _program("chromedriver", "chromium-driver")
    browser = _program("chromium-headless-shell", "chromium-headless-shell")
    browser = str(_BEHIND_DEBIANS_WRAPPER) if _BEHIND_DEBIANS_WRAPPER.exists() else browser
    environment = {"type": "miniwob", "page": "click-button", "executable": browser}
    config = {"environment": environment, "policy": f"{ROOT}/examples/solvers.py:MiniWoB", "tasks": _EPISODES}

    before = contender("web_playwright.py", pages, browser, _EPISODES, 8)
    ours, dataset = rollmill_run(config, counting="episodes")
    plain = (before.rate + contender("web_playwright.py", pages, browser, _EPISODES, 8).rate) / 2
    assert dataset.mean_reward == 1
    gym = contender("web_browsergym.py", pages, browser, 12, python=peers.program("browsergym"))
    selenium = contender("web_selenium.py", browser, driver, _EPISODES, python=peers.program("selenium"))
    cheapness, unit = 1 / ours.cpu_each, "episodes/CPU s"
    yield Figure("MiniWoB++, against BrowserGym", cheapness, 1 / gym.cpu_each, unit, at_least=4)
    yield Figure("MiniWoB++, against plain Playwright", ours.rate, plain, "episodes/s", at_least=0.85)
    yield Figure("MiniWoB++, against Selenium on one reused page", cheapness, 1 / selenium.cpu_each, unit)
