"""click-button on the miniwob package: one page for all episodes, no screenshots. Usage: BROWSER DRIVER EPISODES"""

import os
import sys
import time

import gymnasium
import miniwob
from miniwob.action import ActionTypes

from stopwatch import report

os.environ |= {"MINIWOB_CHROME_BINARY": sys.argv[1], "MINIWOB_CHROMEDRIVER": sys.argv[2]}
gymnasium.register_envs(miniwob)
episodes, began = int(sys.argv[3]), time.time()
env = gymnasium.make("miniwob/click-button-v1", disable_env_checker=True)
for seed in range(episodes):
    seen, _ = env.reset(seed=seed, options={"record_screenshots": False})
    wanted = "button", seen["utterance"].split('"')[1]
    button = next(element for element in seen["dom_elements"] if (element["tag"], element["text"]) == wanted)
    assert env.step(env.unwrapped.create_action(ActionTypes.CLICK_ELEMENT, ref=button["ref"]))[1] > 0
report(began, episodes)
env.close()
