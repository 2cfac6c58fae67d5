"""click-button in a fresh context each, with a snapshot before and after. Usage: PAGES BROWSER EPISODES IN_FLIGHT"""

import asyncio
import re
import sys
import time

from playwright.async_api import Browser, async_playwright

from stopwatch import report

START = """seed => {
    Math.seedrandom(seed);
    core.startEpisodeReal();
    clearTimeout(core.EP_TIMER);
    return core.getUtterance();
}"""


async def play(browser: Browser, pages: str, seed: int) -> None:
    context = await browser.new_context(viewport={"width": 332, "height": 214})
    page = await context.new_page()
    await page.goto(f"file://{pages}/click-button.html")
    label = (await page.evaluate(START, seed)).split('"')[1]
    reference = re.findall(rf'button "{re.escape(label)}".*?\[ref=(\w+)\]', await page.aria_snapshot(mode="ai"))[0]
    await page.locator(f"aria-ref={reference}").click()
    await page.aria_snapshot(mode="ai")
    assert await page.evaluate("WOB_RAW_REWARD_GLOBAL") == 1
    await context.close()


async def main(pages: str, executable: str, episodes: int, in_flight: int) -> None:
    seeds, began = iter(range(episodes)), time.time()

    async def keep_playing() -> None:
        for seed in seeds:
            await play(browser, pages, seed)

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=executable)
        await asyncio.gather(*(keep_playing() for _ in range(in_flight)))
        report(began, episodes)
        await browser.close()


asyncio.run(main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])))
