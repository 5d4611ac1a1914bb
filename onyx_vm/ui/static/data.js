// All that the page is drawn from: the address after the #, what the server said, and what the person is doing.

const isSaved = Boolean(document.getElementById("saved-overview"));

// The token moves from the address to where every tab finds it. See server.py.
const token = () => localStorage.getItem("token");
const givenToken = !isSaved && new URLSearchParams(location.search).get("token");
if (givenToken) {
  localStorage.setItem("token", givenToken);
  history.replaceState(null, "", `/${location.hash}`);
}

// The address says what is shown, so Back, a reload and a link all bring it back.
const address = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const link = (params) => `#${new URLSearchParams(Object.entries(params).filter(([, value]) => value))}`;
const linkWith = (changes) => link({ ...address(), ...changes });

function amendAddress(changes) {
  history.replaceState(null, "", linkWith(changes));
  redraw();
}

// What is typed, open or under way on this page. Going to another page or run starts it afresh.
const freshState = () => ({ drafts: {}, toggled: new Set(), busy: new Set(), notice: "" });
let ui = freshState();
let tick = 0;

const toggle = (key) => ui.toggled.delete(key) || ui.toggled.add(key);

// The attributes that tie a field to `ui.drafts[key]`.
const draft = (key, initial = "") => ({
  value: ui.drafts[key] ?? initial,
  oninput: ({ target }) => (ui.drafts[key] = target.value),
});

class Unreachable extends Error {}

async function api(path, query = {}, body) {
  const options = { headers: { authorization: `Bearer ${token()}` } };
  if (body) Object.assign(options, { method: "POST", body: JSON.stringify(body) });
  const response = await fetch(`/api/${path}?${new URLSearchParams(query)}`, options).catch(() => {
    throw new Unreachable("The server does not answer. Start `onyx ui` again, and open the address it prints.");
  });
  if (!response.ok) throw new (response.status === 403 ? Unreachable : Error)(await response.text());
  return response.json();
}

async function partOfRun(run, part, query = {}) {
  const { generation = "" } = address();
  if (!isSaved) return api(`runs/${encodeURIComponent(run)}/${part}`, { ...query, generation });
  const block = document.getElementById(generation ? `saved-${part}-${generation}` : `saved-${part}`);
  const whole = (block.parsed ??= JSON.parse(block.textContent));
  if (!("step" in query)) return whole;
  if (!Object.hasOwn(whole, query.step)) throw new Error("That is not in this file. `onyx ui` shows it.");
  return whole[query.step];
}

// A view asks for its data with `loaded`, and gets what has arrived so far. It is fetched again when `version`
// changes, and forgotten when no view asks for it. `fetcher` gets the value before, to add to.
const loads = new Map();

function loaded(key, version, fetcher) {
  if (!loads.has(key)) loads.set(key, {});
  const load = Object.assign(loads.get(key), { isUsed: true });
  const wanted = `${version} ${load.error ? tick : ""}`;
  if (!load.isPending && load.version !== wanted) {
    Object.assign(load, { isPending: true, version: wanted });
    const failed = (error) => ({
      error,
      value: error instanceof Unreachable ? load.value : undefined,
      version: `${version} ${tick}`,
    });
    fetcher(load.value)
      .then((value) => ({ value, error: null, version: `${version} ` }), failed)
      .then((outcome) => (Object.assign(load, outcome, { isPending: false }), redraw()));
  }
  return load.value;
}

function forgetUnused() {
  for (const [key, load] of loads) {
    if (!load.isUsed) loads.delete(key);
    load.isUsed = false;
  }
}

// A handler for what changes something. It runs once at a time, and shows what went wrong.
function acting(key, action) {
  return async (event) => {
    event.preventDefault();
    const state = ui;
    if (state.busy.has(key)) return;
    state.busy.add(key);
    state.notice = "";
    await action().catch((error) => (state.notice = error.message));
    state.busy.delete(key);
    tick += 1;
    redraw();
  };
}

const actionButton = (selector, label, key, action) =>
  h(
    selector,
    { key: label, type: "button", "aria-disabled": ui.busy.has(key) && "true", onclick: acting(key, action) },
    label,
  );

// The second click of a double click, or a held key, would press whatever has taken the button's place.
function ignoreRepeat(event) {
  if (!event.target.closest?.("button:not(.repeats)")) return;
  if (event.detail > 1 || (event.repeat && event.key === "Enter")) {
    event.preventDefault();
    event.stopPropagation();
  }
}
for (const type of ["click", "keydown"]) addEventListener(type, ignoreRepeat, { capture: true });
