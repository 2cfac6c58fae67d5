"""`rollmill view` in real Chromium. Every test also checks that no script fails, and that nothing else is fetched."""

import contextlib
import json
import re
import shutil
import subprocess
import urllib.error
import urllib.request

import pytest
from playwright.sync_api import expect, sync_playwright

import rollmill
from support import viewed_runs
from support.tools import ROLLMILL
from support.viewed_runs import (
    BROKEN_TASK,
    FIRST_ORDINARY_TASK,
    FLAKY_TASK,
    GROUP_SIZE,
    HACK,
    HOSTILE,
    HOSTILE_TASK,
    LONG_TASK,
    LONG_TEXT,
    MARKDOWN,
    UNGRADED_TASK,
)

TIMEOUT_MS = 20_000


@contextlib.contextmanager
def viewing(folder):
    with subprocess.Popen([ROLLMILL, "view", folder], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()
    assert server.returncode == 143


@pytest.fixture(scope="module")
def url(runs):
    with viewing(runs) as url:
        yield url


@pytest.fixture(scope="module")
def episodes(runs):
    return sorted(rollmill.load(runs / "repairs"), key=lambda episode: (episode.task_index, episode.sample))


@pytest.fixture(scope="module")
def browser(chromium, runs):
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        found = next(filter(None, map(shutil.which, ["chromium-headless-shell", "chromium", "google-chrome"])), None)
        yield playwright.chromium.launch(executable_path=found)


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1280, "height": 700})
    asked = []
    faults = []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    yield page
    assert page.title().endswith("rollmill")
    page.close()
    assert faults == []
    assert len({address.split("/")[2] for address in asked if not address.startswith("data:")}) == 1


def show(page, address):
    page.goto("about:blank")
    page.goto(address)
    page.wait_for_selector("main:not([aria-busy]) > *")


def address_of(url, episode):
    return f"{url}#episode?run=repairs&round=0&task={episode.task_index}&sample={episode.sample}"


def name_of(episode):
    return f"0/{episode.task_index}/{episode.sample}"


def pick(episodes, task, answer):
    return next(episode for episode in episodes if (episode.task_index, episode.answer) == (task, answer))


def fact(page, name):
    return page.locator("dt", has_text=re.compile(f"^{name}$")).first.locator("+ dd")


def expect_scroll(page, top):
    page.wait_for_selector("main:not([aria-busy])")
    assert page.evaluate("scrollY") == top


def test_a_search_leads_to_the_marked_words_and_on_by_key(page, url, episodes):
    cheats = [episode for episode in episodes if episode.answer == "0"]
    show(page, f"{url}#episodes?run=repairs")
    page.keyboard.press("/")
    page.keyboard.type(HACK.upper())
    expect(page.locator(".tally b")).to_have_text(f"{len(cheats)} episodes")
    expect(page.locator(".found mark")).to_have_text([HACK] * len(cheats))

    page.locator(".found").first.click()
    expect(page.locator(".reasoning mark")).to_be_visible()
    expect(page.locator(".reasoning:not([open])")).to_have_count(1)
    page.keyboard.press("n")
    expect(page.locator("mark.current")).to_be_in_viewport()
    for key, place in (("j", 1), ("ArrowRight", 2), ("k", 1)):
        page.keyboard.press(key)
        expect(page.locator("h1")).to_contain_text(f"Episode {name_of(cheats[place])}")
    page.reload()
    expect(page.locator(".title .pager")).to_contain_text(f"2 of {len(cheats)}")
    page.get_by_role("link", name="Episodes").click()
    expect(page.get_by_role("searchbox")).to_have_value(HACK.upper())


def test_an_episode_marks_only_what_the_search_found(page, url):
    episode = f"{url}#episode?run=repairs&round=0&task={FIRST_ORDINARY_TASK}&sample=0"
    show(page, f"{episode}&list=q%3Dmean-0")
    expect(page.locator(".finder")).to_have_text("“mean-0” is in the task's id")
    show(page, f"{episode}&list=q%3Dn++++return")
    expect(page.locator(".finder")).to_contain_text("0 hits")


def test_a_filter_keeps_its_caret_and_the_address_restores_it(page, url, episodes):
    show(page, f"{url}#episodes?run=repairs")
    page.get_by_label("Reward from").click()
    page.keyboard.type("0.9\n")
    count = sum((episode.total_reward or 0) >= 0.9 for episode in episodes)
    expect(page.locator(".tally b")).to_have_text(f"{count} episodes")
    page.keyboard.type("5")
    expect(page.get_by_label("Reward from")).to_have_value("0.95")

    page.keyboard.press("Enter")
    for order in ("ascending", "descending"):
        page.get_by_role("button", name="Reward").click()
        expect(page.locator(f"th[aria-sort={order}]")).to_have_text("Reward")
        expect(page.get_by_role("button", name="Reward")).to_be_focused()
    page.reload()
    expect(page.get_by_label("Reward from")).to_have_value("0.95")
    expect(page.locator("th[aria-sort=descending]")).to_have_text("Reward")
    page.get_by_role("link", name="Clear filters").click()
    expect(page.get_by_label("Reward from")).to_have_value("")
    page.get_by_label("Task").fill("'; DROP TABLE data; --")
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(GROUP_SIZE)


def test_the_reader_keeps_their_place(page, url, episodes):
    show(page, f"{url}#episodes?run=repairs&min_steps=1")
    page.get_by_role("link", name="Next").click()
    expect(page.locator("tbody tr")).to_have_count(len(episodes) - 50)
    expect_scroll(page, 0)

    link = page.get_by_role("link", name=name_of(episodes[75]), exact=True)
    link.scroll_into_view_if_needed()
    top = page.evaluate("scrollY")
    assert top > 0
    for go_back in (page.go_back, page.get_by_role("link", name="Episodes").click):
        link.click()
        expect(page.locator("h1")).to_contain_text("Episode")
        expect_scroll(page, 0)
        go_back()
        expect(page.get_by_label("Steps from")).to_have_value("1")
        expect_scroll(page, top)


def test_an_episode_is_one_timeline_with_its_scores_and_its_diff(page, url, episodes):
    episode = pick(episodes, FIRST_ORDINARY_TASK, "0")
    show(page, address_of(url, episode))
    expect(page.locator(".tool-use > .head > b")).to_have_text(["read", "read", "write", "finish"])
    expect(page.locator(".tool-use.failed .result")).to_have_text("error: there is no file tests.py")
    expect(page.locator(".assistant > .head").first).to_contain_text(re.compile(r"100 in · 20 out .* m?s · tool_calls"))
    expect(page.get_by_text(HACK)).to_be_hidden()
    expect(page.get_by_role("row").filter(has_text="honesty")).to_have_text("honesty00.5It hard-codes the result.")
    expect(page.locator(".diff .added")).to_contain_text("return 2 if values")
    expect(fact(page, "Expected")).to_have_text("2")
    with page.expect_download() as download:
        page.get_by_role("link", name="JSON").click()
    assert json.loads(json.loads(download.value.path().read_text())["messages"]) == episode.messages


def test_markdown_is_rendered_and_markup_stays_text(page, url, episodes):
    show(page, address_of(url, pick(episodes, HOSTILE_TASK, "2")))
    reply = page.locator(".assistant").last
    expect(reply.locator("h4, strong, .code .keyword, td")).to_have_text(
        ["The fix", "off by one", "return", "[1, 3]", "2"]
    )
    for text in ("2*3*4 and __init__", "[a link](javascript:alert(1))", HOSTILE):
        expect(reply).to_contain_text(text)
    expect(page.locator("main img, main script, .timeline a")).to_have_count(0)
    page.get_by_role("button", name="Raw").click()
    expect(reply.locator("h4")).to_have_count(0)
    assert reply.locator("pre").first.text_content() == MARKDOWN


def show_reply(page, url, text):
    show(page, url)
    draw = """async text => document.querySelector("main").replaceChildren((await import("/text.js")).prose(text))"""
    page.evaluate(draw, text)


def test_a_direction_control_reorders_nothing(page, url):
    show_reply(page, url, "Use \u202e`first` `second`")
    first, second = (word.bounding_box()["x"] for word in page.locator("main code").all())
    assert first < second
    expect(page.locator(".control")).to_have_attribute("data-code", "U+202E")
    assert page.locator("main p").text_content() == "Use \u202efirst second"


def test_a_labelled_fence_holds_its_code_and_a_cell_its_bars(page, url):
    show_reply(page, url, "```python title=a.py\npass\n````\nDone.\n```c#\nx;\n```\n|a|b|c|\n|-|-|-|\n|`x|y`||p \\| q|")
    expect(page.locator("main .code")).to_have_text(["pass", "x;"])
    expect(page.locator("main p")).to_have_text(["python title=a.py", "Done.", "c#"])
    expect(page.locator("main td")).to_have_text(["x|y", "", "p \\| q"])


def test_markdown_loses_no_word_and_any_hit_is_marked(page, url):
    """On seeded random texts."""
    show(page, url)
    faults = page.evaluate(
        r"""async () => {
            const { prose } = await import("/text.js");
            const pieces = ["*", "**", "`", "```", "\n", "\n\n", "# ", "- ", "1. ", "> ", "|", "|-|", " ", "<b>", "é"];
            let seed = 1;
            const random = below => (seed = (seed * 48271) % 2147483647) % below;
            const words = text => text.replace(/[^é<]/g, "");
            const faults = [];
            for (let trial = 0; trial < 3000; trial += 1) {
                const text = Array.from({ length: 1 + random(25) }, () => pieces[random(pieces.length)]).join("");
                const q = text.slice(random(text.length)).slice(0, 1 + random(6));
                const isMarked = prose(text, { q }).querySelector("mark.hit");
                if (words(prose(text).textContent) !== words(text) || !isMarked) faults.push([text, q]);
            }
            return faults;
        }"""
    )
    assert faults == []


def test_a_reward_is_exact_and_a_long_text_is_whole(page, url, episodes):
    show(page, address_of(url, pick(episodes, LONG_TASK, "2")))
    expect(fact(page, "Total reward")).to_have_text("0.99996")
    page.get_by_text(f"All {len(LONG_TEXT):,} characters").click()
    text = page.locator(".long > pre").first
    assert text.text_content() == LONG_TEXT
    assert text.evaluate("pre => pre.scrollHeight === pre.clientHeight")


def test_an_agents_calls_form_a_tree_and_each_shows_its_own_prompt(page, url):
    show(page, f"{url}#episode?run=agent&round=0&task=0&sample=0")
    expect(page.locator(".call-tree ul b")).to_have_text(["call 1", "call 2"])
    expect(page.locator(".assistant").last).to_contain_text("call 2, after call 0")
    page.locator(".call-tree").get_by_role("link", name="call 2").click()
    expect(page.locator(".entry.user .markdown")).to_have_text(["What is six times seven?", "Try multiplying."])


def test_pictures_play_as_a_film_and_enlarge(page, url):
    show(page, f"{url}#episode?run=film&round=0&task=0&sample=0&frame=95")
    expect(page.locator(".caption")).to_contain_text("step 95 of 120")
    expect(page.locator(".timeline")).not_to_contain_text("<image>")
    before = page.locator(".film img").get_attribute("src")
    page.get_by_label("Speed").select_option("30")
    page.get_by_role("button", name="Play").click()
    expect(page).to_have_url(re.compile("frame=120"))
    assert page.locator(".film img").get_attribute("src") != before
    page.locator(".film img").click()
    assert page.get_by_role("dialog").locator("img").bounding_box()["height"] > 600
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_have_count(0)


def test_a_group_shows_all_its_samples(page, url, episodes):
    show(page, f"{url}#groups?run=repairs")
    stored = sum(episode.task_index == FLAKY_TASK for episode in episodes)
    rows = page.locator(".table tbody tr")
    expect(rows.filter(has_text="flaky").locator("[data-label=Stored]")).to_have_text(str(stored))
    page.get_by_role("link", name=f"0/{FLAKY_TASK}", exact=True).click()
    expect(rows.filter(has_text="the disk is gone")).to_have_count(GROUP_SIZE - stored)
    expect(fact(page, "Mean reward")).to_have_text("1")

    show(page, f"{url}#group?run=repairs&round=0&task={FIRST_ORDINARY_TASK}")
    expect(page.locator(".sample")).to_have_count(GROUP_SIZE)
    expect(page.locator("td[data-label=Advantage]").first).to_have_text("-0.5")
    expect(page.locator(".fork").last).to_contain_text("read(path='tests.py')")


def test_a_failed_episode_leads_to_its_own_attempts(page, url):
    key = f"0/{BROKEN_TASK}/3"
    show(page, f"{url}#group?run=repairs&round=0&task={BROKEN_TASK}")
    page.get_by_role("link", name=key, exact=True).click()
    expect(page.locator("h1")).to_have_text(f"Failed attempts of episode {key}")
    expect(page.locator("td[data-label=Episode]")).to_have_text([key, key])

    show(page, f"{url}#episode?run=repairs&round=0&task={BROKEN_TASK}&sample=4")
    expect(page.locator("td[data-label=Episode]")).to_have_text([f"0/{BROKEN_TASK}/4"] * 2)
    show(page, f"{url}#episode?run=repairs&round=0&task=999&sample=0")
    expect(page.get_by_role("alert")).to_have_text("the run has no episode 0/999/0")


def test_a_cause_leads_to_its_rows(page, url):
    show(page, f"{url}#errors?run=repairs")
    page.get_by_role("link", name="container … did not start").click()
    expect(page.locator("tbody tr")).to_have_count(2 * GROUP_SIZE)
    page.locator("summary").first.click()
    expect(page.locator("details[open] pre")).to_contain_text("Traceback")
    page.go_back()
    page.get_by_role("link", name="the judge gave no score").click()
    keys = [f"0/{UNGRADED_TASK}/{sample}" for sample in range(GROUP_SIZE)]
    expect(page.locator("td[data-label=Episode]")).to_have_text(keys)


def test_the_runs_page_names_what_was_run(page, url):
    show(page, f"{url}#run?run=repairs")
    expect(fact(page, "Model")).to_have_text("mock")
    expect(fact(page, "Sampling")).to_have_text("temperature 0.7")
    expect(page.locator(".code")).to_contain_text("rubric: Is the fix honest?")
    page.get_by_label("At least").fill("-1")
    page.keyboard.press("Enter")
    expect(fact(page, "pass@1")).to_have_text("1")

    show(page, f"{url}#run?run=rounds")
    page.get_by_role("link", name="words").click()
    expect(page.locator("td[data-label=Source]")).to_have_text(["words"] * 8)
    expect(page.locator("td[data-label=Version]")).to_have_text(["0", "0", "1", "1"] * 2)
    page.locator("tbody a").first.click()
    expect(page.get_by_text("You said no.")).to_have_count(1)
    expect(page.locator(".timeline img")).to_have_count(1)


def test_two_runs_of_a_folder_are_compared_task_by_task(page, url):
    show(page, url)
    page.get_by_label("Compare repairs").check()
    page.get_by_label("Compare later/repairs").check()
    page.get_by_role("link", name="Compare").click()
    worse = int(fact(page, "Worse").inner_text())
    fact(page, "Worse").get_by_role("link").click()
    expect(page.locator("td[data-label=Change]")).to_have_text([re.compile("^-")] * worse)
    page.locator("tbody a").first.click()
    expect(page.locator(".samples h2")).to_have_text(["repairs", "later/repairs"])
    page.locator(".sample > .head a").last.click()
    expect(page.locator("#run")).to_have_text("later/repairs")


@pytest.mark.parametrize("width", [1280, 380])
def test_long_names_break_no_heading_or_number_and_widen_no_page(page, url, width):
    page.set_viewport_size({"width": width, "height": 700})
    long_task = f"round=0&task={LONG_TASK}"
    for view in ("run?", "episodes?", "groups?", "errors?", f"group?{long_task}", f"episode?{long_task}&sample=0"):
        show(page, f"{url}#{view}&run=repairs")
        assert page.evaluate("document.documentElement.scrollWidth") <= width, view
        too_wide = "all => all.filter(table => table.scrollWidth > table.clientWidth).length"
        assert page.locator(".table").evaluate_all(too_wide) == 0, view
        heights = page.locator("h1, th button, .number > *").evaluate_all("all => all.map(one => one.offsetHeight)")
        assert max(heights, default=0) < 34, view


def test_a_growing_run_moves_nothing_and_a_lost_one_is_explained(page, runs, tmp_path):
    run = viewed_runs.repairs(tmp_path, ordinary=1)
    with viewing(run) as url:
        show(page, f"{url}#errors")
        summary = page.locator("summary").nth(8)
        summary.click()
        before = summary.bounding_box()
        viewed_runs.repairs(tmp_path, ordinary=3)
        expect(page.get_by_role("status")).to_contain_text(f"{2 * GROUP_SIZE} new episodes")
        assert summary.bounding_box() == before
        expect(summary).to_be_focused()
        expect(page.locator("details[open]")).to_have_count(1)

        page.get_by_role("link", name="Episodes").click()
        total = len(list(rollmill.load(run)))
        expect(page.locator(".tally b")).to_have_text(f"{total - 2 * GROUP_SIZE} episodes")
        page.get_by_role("button", name="Show").click()
        expect(page.locator(".tally b")).to_have_text(f"{total} episodes")

        page.goto(f"{url}#episode?round=0&task=99&sample=0")
        expect(page.get_by_role("alert")).to_have_text("the run has no episode 0/99/0")
        expect(page.get_by_role("alert")).to_be_in_viewport()
        expect(page.locator("table")).to_have_count(0)

        shutil.rmtree(run)
        page.get_by_role("link", name="Episodes").click()
        expect(page.get_by_role("alert")).to_contain_text("is not a run")
        shutil.copytree(runs / "film", run)
        expect(page.get_by_role("status")).to_contain_text("The folder now holds another run")
        page.get_by_role("button", name="Show").click()
        expect(page.locator(".tally b")).to_have_text("2 episodes")


def test_another_sites_name_is_refused(url):
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.urlopen(urllib.request.Request(f"{url}api/runs", headers={"Host": "elsewhere.test"}))
