// One group: all of its samples, where they part, and their transcripts side by side.

import { attemptsAddress, episodeAddress, queryText } from "./address.js";
import { ask } from "./api.js";
import { h } from "./dom.js";
import { counted, keyOf, NONE, number, signed } from "./format.js";
import { badge, clipped, empty, flags, pager, reward, section, taskName, tiles } from "./parts.js";
import { sampleCard } from "./samples.js";
import { excerpt, nameColumn, numberColumn, table, wideColumn } from "./tables.js";
import { prose } from "./text.js";

export async function groupPage(query) {
  const group = await ask("group", query);
  const name = `${query.round}/${query.task}`;
  const list = queryText({ group: name });
  const bySample = new Map(group.samples.map(sample => [sample.sample, sample]));
  const graded = group.samples.filter(sample => sample.total_reward != null).length;
  const prompt = group.episodes[0]?.prompt ?? group.samples[0]?.prompt;
  const expected = group.samples[0]?.expected;
  const cards = group.episodes.map(episode => sampleCard(episode, { list }, advantage(bySample.get(episode.sample), "advantage ")));

  const heading = h("h1", {}, h("span", {}, `Group ${name}`), h("span", { class: "of" }, "task"), taskName(group.task_id));
  const nodes = [
    h("div", { class: "title" }, heading),
    tiles([
      ["Mean reward", number(group.mean_reward), `of ${counted(graded, "graded sample")}`],
      ["Samples", number(group.count + group.failed.length + group.missing.length)],
      ["Ungraded", number(group.count - graded)],
      ["Failed", number(group.failed.length)],
      group.missing.length > 0 && ["Not played", number(group.missing.length)],
      expected && ["Expected", clipped(expected)],
    ]),
    prompt && h("div", { class: "card prompt" }, h("h3", {}, "Prompt"), prose(prompt)),
    sampleTable(group, name, list),
    group.count > 1 && section("Where they first diverge", forks(group.divergence, bySample, list)),
    group.count > 0 && [
      section("Side by side", h("div", { class: "samples" }, cards)),
      pager(query, group.count, group.per_page, "stored sample"),
    ],
  ];
  return { title: `Group ${name}`, nodes };
}

const kindOf = ({ advantage }) => (advantage ? (advantage > 0 ? "good" : "bad") : "");

function advantage(sample, label = "") {
  return sample.advantage == null ? null : badge(label + signed(sample.advantage), kindOf(sample));
}

function sampleTable(group, name, list) {
  const rows = [
    ...group.samples.map(sample => ({ ...sample, isStored: true, href: episodeAddress(sample, { list }) })),
    ...group.failed.map(sample => ({ ...sample, href: attemptsAddress(`${name}/${sample.sample}`) })),
    ...group.missing.map(sample => ({ sample })),
  ].sort((one, other) => one.sample - other.sample);
  const stored = cell => row => (row.isStored ? cell(row) : NONE);
  const absence = row => (row.href ? badge("failed", "bad") : badge("not played"));
  const words = row => row.reason ?? row.answer ?? (row.error && `${counted(row.attempts, "attempt")}, in ${row.stage}: ${row.error}`);
  const columns = [
    nameColumn("Episode", row => h("a", { href: row.href }, `${name}/${row.sample}`)),
    numberColumn("Reward", row => (row.isStored ? reward(row.total_reward) : absence(row))),
    numberColumn("Advantage", row => advantage(row) ?? NONE),
    Object.keys(group.samples[0]?.scores ?? {}).map(grader => numberColumn(grader, stored(row => number(row.scores[grader])))),
    wideColumn("Answer or error", row => excerpt(words(row))),
    numberColumn("Steps", stored(row => number(row.steps))),
    nameColumn("Stop reason", stored(row => h("div", { class: "stack" }, row.stop_reason, flags(row.flags)))),
  ];
  return table(columns, rows, { target: row => row.href });
}

function forks({ messages, actions }, bySample, list) {
  if (!messages && !actions) return empty("They do not: all samples have the same messages and actions.");
  const link = number => {
    const sample = bySample.get(number);
    const title = `Episode ${keyOf(sample)}, reward ${sample.total_reward ?? "ungraded"}`;
    return h("a", { class: `badge ${kindOf(sample)}`, href: episodeAddress(sample, { list }), title }, `sample ${number}`);
  };
  const branch = ({ samples, text }) => {
    const nothing = h("span", { class: "remark" }, text === null ? "The episode had ended." : "It stops here.");
    const words = text ? h("pre", {}, text.replace(/^\n(?=.)/, "")) : nothing;
    return h("li", {}, h("div", { class: "badges" }, samples.map(link)), words);
  };
  const fork = (found, noun) =>
    found &&
    h(
      "div",
      { class: "card fork" },
      h("h3", {}, `At ${noun} ${number(found.shared + 1)}`),
      found.common && h("pre", { class: "common", title: "What they share" }, found.common),
      h("ul", {}, found.branches.map(branch)),
    );
  return h("div", { class: "cards" }, fork(messages, "message"), fork(actions, "action"));
}
