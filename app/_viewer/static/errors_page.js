// Failed attempts and ungraded episodes, by cause.

import { address, episodeAddress, groupAddress } from "./address.js";
import { ask } from "./api.js";
import { h } from "./dom.js";
import { counted, keyOf, number } from "./format.js";
import { empty, fold, pager, section, taskName } from "./parts.js";
import { excerpt, nameColumn, numberColumn, table, wideColumn } from "./tables.js";

export async function errorsPage(query) {
  const { causes, ungraded, rows, count, per_page } = await ask("errors", query);
  const isFiltered = Boolean(query.cause || query.stage || query.group || query.episode);
  const attempts = [attemptTable(rows), pager(query, count, per_page, "failed attempt")];
  if (isFiltered) {
    const all = h("a", { href: address("errors") }, "Show all causes");
    return { title: "Errors", nodes: [h("div", { class: "title" }, h("h1", {}, filteredTitle(query)), all), attempts] };
  }
  const nodes = [
    section("Causes of failed attempts", causes.length ? causeTable(causes) : empty("No attempt has failed.")),
    section("Reasons for ungraded episodes", ungraded.length ? reasonTable(ungraded) : empty("No episode is ungraded.")),
    count > 0 && section("Failed attempts", attempts),
  ];
  return { title: "Errors", nodes };
}

function filteredTitle({ episode, group }) {
  if (episode) return `Failed attempts of episode ${episode}`;
  return group ? `Failed attempts of group ${group}` : "Failed attempts with one cause";
}

function commonest(columns, rows, target) {
  const others = rows[0].among - rows.length;
  const count = numberColumn("Count", row => number(row.count));
  return [table([count, ...columns], rows, { target }), others > 0 && empty(`And ${counted(others, "rarer one")}.`)];
}

function causeTable(causes) {
  const target = row => address("errors", { cause: row.cause, stage: row.stage });
  const columns = [nameColumn("Stage", row => row.stage), wideColumn("Error", row => h("a", { href: target(row) }, excerpt(row.error)))];
  return commonest(columns, causes, target);
}

function reasonTable(reasons) {
  const target = row => address("episodes", { cause: row.cause });
  return commonest([wideColumn("Reason", row => h("a", { href: target(row) }, excerpt(row.reason)))], reasons, target);
}

function attemptTable(rows) {
  const whole = row => (row.traceback?.includes(row.error) ? row.traceback : [row.error, row.traceback].join("\n\n").trim());
  const columns = [
    nameColumn("Episode", row => (row.is_stored ? h("a", { href: episodeAddress(row) }, keyOf(row)) : keyOf(row))),
    nameColumn("Task", row => h("a", { href: groupAddress(row) }, taskName(row.task_id))),
    numberColumn("Attempt", row => row.attempt),
    nameColumn("Stage", row => row.stage),
    wideColumn("Error", row => fold(excerpt(row.error), h("pre", { class: "code" }, whole(row)), { class: "traceback" })),
  ];
  return rows.length ? table(columns, rows) : empty("No failed attempt matches.");
}
