// One episode: its timeline, scores and artifacts, beside its facts.

import { address, attemptsAddress, changed, episodeAddress, groupAddress, parseQuery, refine } from "./address.js";
import { ask, downloadUrl, keepSearching } from "./api.js";
import { artifacts } from "./artifacts.js";
import { callTree } from "./call_tree.js";
import { h, replaceAround } from "./dom.js";
import { errorsPage } from "./errors_page.js";
import { film } from "./film.js";
import { counted, exact, keyOf, number, seconds } from "./format.js";
import { grades } from "./grades.js";
import { countHits, goToNextHit, revealHits } from "./hits.js";
import { clipped, facts, flags, fold, linkButton, pager, reward, section, taskName, warning } from "./parts.js";
import { plain } from "./text.js";
import { callFigures, timeline } from "./timeline.js";

/** An episode whose attempts all failed has no row, so its address shows those attempts. */
export async function episodePage(query, signal) {
  try {
    return await storedEpisodePage(query, signal);
  } catch (error) {
    const key = `${query.round}/${query.task}/${query.sample}`;
    const { rows } = await ask("errors", { episode: key });
    if (!rows.length || rows[0].is_stored) throw error;
    return errorsPage({ episode: key, page: query.page });
  }
}

async function storedEpisodePage(query, signal) {
  const reading = { ...query, q: parseQuery(query.list).q };
  const [episode, neighbours] = await Promise.all([ask("episode", reading), ask("neighbours", query)]);
  const story = timeline(episode, reading);
  revealHits(story);
  const pages = episode.steps >= episode.per_page && !query.call;
  const stepPager = () => pager({ page: episode.page }, episode.steps + 1, episode.per_page, "observation");

  const body = h(
    "div",
    { class: "story" },
    film(episode, query, signal),
    h("div", { class: "toolbar" }, switches(episode, query), reading.q && hitFinder(story, episode, reading.q)),
    query.call && oneCallBanner(query.call),
    pages && stepPager(),
    story,
    pages && stepPager(),
    grades(episode),
    artifacts(episode),
    episode.is_tree && section("The agent's calls", callTree(episode.calls, query.call)),
    episode.helper_calls.length > 0 && section("Helper models' calls", episode.helper_calls.map(helperCall)),
    episode.task && section("Task", fold("Its row", plain(episode.task), { class: "card" })),
    episode.tools && section("Tools", fold("As the model was offered them", plain(episode.tools), { class: "card" })),
  );
  const stepper = episodeStepper(neighbours, query, signal);
  const task = h("a", { href: groupAddress(episode), title: "All samples of this task" }, taskName(episode.task_id));
  const heading = h("h1", {}, h("span", {}, `Episode ${keyOf(episode)}`), h("span", { class: "of" }, "task"), task);
  const press = rel => () => stepper.querySelector(`[rel=${rel}]`).click();
  return {
    title: `Episode ${keyOf(episode)}`,
    nodes: [h("div", { class: "title" }, heading, stepper), h("div", { class: "episode" }, summary(episode), body)],
    keys: { k: press("prev"), ArrowLeft: press("prev"), j: press("next"), ArrowRight: press("next"), n: () => goToNextHit(story) },
  };
}

/** Previous and next, in the list that the reader came from. */
function episodeStepper(first, query, signal) {
  const stepper = h("div", { class: "pager" });
  const to = key => key && episodeAddress(key, { list: query.list, raw: query.raw, steps: query.steps });
  const show = ({ previous, next, position, count, searched }) =>
    replaceAround(stepper, [
      linkButton("← Previous", to(previous), { rel: "prev", title: "Key: k or ←" }),
      position && h("span", {}, `${number(position)} of ${number(count)}${searched < 1 ? "+" : ""}`),
      linkButton("Next →", to(next), { rel: "next", title: "Key: j or →" }),
    ]);
  show(first);
  keepSearching("neighbours", query, first, signal, show, error => stepper.append(error.message));
  return stepper;
}

function switches(episode, query) {
  const choice = (label, isOn, changes) => {
    const click = () => refine({ page: query.page, ...changes });
    return h("button", { click, "aria-pressed": String(isOn), "data-focus": label }, label);
  };
  if (!episode.messages) return h("h2", {}, "Steps");
  const pair = (name, off, on) =>
    h("div", { class: "switch" }, choice(off, !query[name], { [name]: "" }), choice(on, Boolean(query[name]), { [name]: 1 }));
  return [pair("steps", "Conversation", "Steps"), pair("raw", "Rendered", "Raw")];
}

function hitFinder(story, episode, phrase) {
  const count = story.querySelectorAll("mark.hit").length;
  const otherPages = episode.hit_pages.filter(page => page !== episode.page);
  const nextPage = otherPages.find(page => page > episode.page) ?? otherPages[0];
  const isOnlyInId = count === 0 && nextPage === undefined && countHits(episode.task_id ?? "", phrase) > 0;
  return h(
    "div",
    { class: "finder" },
    clipped(isOnlyInId ? `“${phrase}” is in the task's id` : `${counted(count, "hit")} for “${phrase}”`),
    count > 0 && h("button", { click: () => goToNextHit(story), title: "Key: n" }, "Next hit"),
    nextPage !== undefined && linkButton(`More on page ${nextPage + 1}`, changed({ page: nextPage })),
  );
}

function oneCallBanner(call) {
  const back = h("a", { href: changed({ call: "" }) }, "Show all messages");
  return warning(`This is what the model was sent in call ${call}, and its reply. `, back);
}

function helperCall(call, place) {
  const summary = [h("b", {}, call.role), callFigures({ ...call, number: place, flags: [] })];
  return fold(summary, plain(call.reply), { class: "card" });
}

/** Null if no call has that figure. */
function total(calls, name) {
  const known = calls.filter(call => call[name] != null);
  return known.length ? known.reduce((sum, call) => sum + call[name], 0) : null;
}

function summary(episode) {
  const { calls } = episode;
  const [sent, received, cost] = ["prompt_tokens", "completion_tokens", "cost"].map(name => total(calls, name));
  const siblings = address("episodes", { task_id: episode.task_id });
  const outcome = [
    ["Total reward", h("span", { class: "large" }, reward(episode.total_reward, exact)), episode.reason],
    ...episode.grades.map(grade => [grade.name, reward(grade.score, exact)]),
  ];
  const texts = [
    !episode.messages && ["Prompt", episode.prompt && plain(episode.prompt)],
    ["Answer", episode.answer && plain(episode.answer)],
    ["Expected", episode.expected && plain(episode.expected)],
  ];
  const details = [
    ["Stop reason", episode.stop_reason, episode.stop_detail],
    episode.flags.length > 0 && ["Flags", h("span", { class: "badges" }, flags(episode.flags))],
    ["Steps", number(episode.steps)],
    ["Model", calls[0]?.model],
    (sent ?? received) !== null && ["Tokens", `${number(sent)} in, ${number(received)} out`],
    cost !== null && ["Cost", number(cost)],
    ["Duration", seconds(episode.duration)],
    ["Source", episode.source],
    ["Policy version", episode.policy_version],
    ["Seed", episode.env_seed],
    episode.attempts > 1 && ["Attempts", h("a", { href: attemptsAddress(keyOf(episode)) }, episode.attempts)],
  ];
  const link = (label, name) => h("a", { href: downloadUrl(name, episode), download: true }, label);
  const links = [
    ["This task", [h("a", { href: groupAddress(episode) }, "Group"), " · ", h("a", { href: siblings }, "All rounds")]],
    ["Download row", [link("JSON", "row.json"), " · ", link("Parquet", "row.parquet")]],
  ];
  return h("aside", { class: "card" }, facts(outcome), facts(texts, "facts stacked"), facts(details), facts(links));
}
