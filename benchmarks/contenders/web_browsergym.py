"""click-button on BrowserGym, without its delays. Usage: PAGES BROWSER EPISODES"""

import os
import sys
import time
from pathlib import Path

from stopwatch import report

pages, executable, episodes = sys.argv[1], sys.argv[2], int(sys.argv[3])
# Its chat window launches a second browser, which can only be Playwright's own build.
own_build = Path.cwd() / "chromium-1117" / "chrome-linux" / "chrome"
own_build.parent.mkdir(parents=True)
own_build.symlink_to(executable)
os.environ |= {"PLAYWRIGHT_BROWSERS_PATH": str(Path.cwd()), "MINIWOB_URL": f"file://{pages}/"}

import browsergym.miniwob  # noqa: E402, F401 - it registers the tasks
import gymnasium  # noqa: E402

env = gymnasium.make("browsergym/miniwob.click-button", slow_mo=0, pre_observation_delay=0)
began = time.time()
for seed in range(episodes):
    seen, _ = env.reset(seed=seed)
    wanted = "button", seen["goal"].split('"')[1]
    nodes = [node for node in seen["axtree_object"]["nodes"] if "name" in node]
    button = next(node for node in nodes if (node["role"]["value"], node["name"]["value"]) == wanted)
    assert env.step(f"click({button['browsergym_id']!r})")[1] == 1
report(began, episodes)
env.close()
