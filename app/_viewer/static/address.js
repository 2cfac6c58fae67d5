// Every view's state is in its address: `#name?query`. In a folder of runs, the query names the `run`.

let wishesToStay = false;

export function currentRoute() {
  const [name, ...rest] = location.hash.slice(1).split("?");
  return { name, query: parseQuery(rest.join("?")) };
}

export const parseQuery = text => Object.fromEntries(new URLSearchParams(text));

export function queryText(query) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return new URLSearchParams(given).toString();
}

/** It is of the current run, unless the query names another. */
export function address(name, query = {}) {
  const text = queryText({ run: currentRoute().query.run, ...query });
  return text ? `#${name}?${text}` : `#${name}`;
}

/** The current address, with changes. */
export function changed(changes) {
  const { name, query } = currentRoute();
  return address(name, { ...query, ...changes });
}

/** `list` is the query of the list that the reader came from, which gives "previous" and "next" their meaning. */
export function episodeAddress(row, more = {}) {
  return address("episode", { round: row.round, task: row.task_index, sample: row.sample, ...more });
}

export const groupAddress = (row, more = {}) => address("group", { round: row.round, task: row.task_index, ...more });

/** `key` is as in "0/41/3". */
export const attemptsAddress = key => address("errors", { episode: key });

/** Filter or sort anew, from the first page, and without scrolling. */
export function refine(changes, { replace = false } = {}) {
  const target = changed({ page: "", ...changes });
  if (target === location.hash) return;
  wishesToStay = true;
  if (replace) location.replace(target);
  else location.assign(target);
}

/** Note in the address what the page already shows. */
export const note = changes => history.replaceState(history.state, "", changed(changes));

export function takeWishToStay() {
  const wished = wishesToStay;
  wishesToStay = false;
  return wished;
}
