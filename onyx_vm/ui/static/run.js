// One run: its figures, why it failed, its questions, and its tabs.

const TABS = {
  timeline,
  changes: changesPanel,
  source: sourcePanel,
  state: statePanel,
  checkpoints: checkpointsPanel,
};

// The overview (see views.py), with all its steps so far: `nodes` by name, `children` by parent, and the `top` one.
function loadRun(id) {
  return loaded(`run ${id} ${address().generation}`, isSaved || tick, async (before) => {
    let news = await partOfRun(id, "overview", { since: before?.seq ?? 0 });
    // It changes at a restart, and when another run has taken the name.
    const keyOf = ({ run, created, first_seq }) => `${run} ${created} ${first_seq}`;
    const goesOn = before?.key === keyOf(news);
    if (before && !goesOn) news = await partOfRun(id, "overview");
    if (goesOn && !news.nodes.length) return { ...before, ...news, nodes: before.nodes };
    const nodes = new Map(goesOn ? before.nodes : []);
    for (const node of news.nodes) nodes.set(node.step, node);
    const children = Map.groupBy(nodes.values(), (node) => node.parent);
    return { ...news, key: keyOf(news), nodes, children, top: nodes.values().next().value };
  });
}

const childrenOf = (run, node) => run.children.get(node.step) ?? [];
const nameOf = (node) => node.step.split("/").at(-1);
const secondsOf = (run, node) => Math.max(0, (node.end ?? run.now) - (node.began ?? node.start));
const statusOf = (run, node) =>
  node.status ?? (!run.live ? "unfinished" : run.paused.includes(node.step) ? "paused" : "running");
const unconfirmedText = (amount) => amount > 0 && `up to ${dollars(amount)} unconfirmed`;
const costOf = ({ cost = 0, unconfirmed_cost = 0 }) =>
  dotted([dollars(cost - unconfirmed_cost), unconfirmedText(unconfirmed_cost)]);

function runPill(run) {
  if (run.live && run.cancelled_at) return pill("cancelled", "cancelling");
  return run.fell_short || run.summary?.fell_short ? pill("short", "fell short") : pill(run.status);
}

function figures(run) {
  const { spent, unconfirmed, reserved, left, live, agents, generation } = run;
  const top = run.top ?? { start: run.now };
  const { input = 0, output = 0, cache_read = 0, calls = 0 } = top;
  const money = [
    unconfirmedText(unconfirmed),
    live && `${dollars(reserved)} reserved`,
    left !== null && `${dollars(left)} left`,
    top.saved && `${dollars(top.saved)} saved`,
  ];
  const states = [
    agents.open && `${agents.open} ${live ? "open" : "unfinished"}`,
    agents.failed && `${agents.failed} failed`,
  ];
  const figure = (name, value, remark) => h("", h("dt", name), h("dd", h("b", value), h("span.dim", remark)));
  return h(
    "dl.figures",
    // Only the money is of the whole run. The rest is of the generation that is shown.
    figure(generation > 1 ? "Spent since the run began" : "Spent", dollars(spent), dotted(money)),
    figure(
      generation > 1 ? `Time of generation ${generation}` : "Time",
      duration(secondsOf(run, top)),
      date((run.top?.start ?? run.created) * 1000),
    ),
    figure("Agents", count(Object.values(agents).reduce((a, b) => a + b, 0)), dotted(states)),
    figure("Model calls", count(calls), top.unconfirmed && `${top.unconfirmed} unconfirmed`),
    figure("Tokens", tokens(input + output), `${tokens(input)} in · ${tokens(output)} out`),
    figure("Cache hit rate", input ? percent(cache_read / input) : "–", `${tokens(cache_read)} cached`),
  );
}

function runPage(id) {
  const run = loadRun(id);
  if (!run) return null;
  document.title = `${run.program} · ${run.status} · Onyx`;
  const shown = Object.hasOwn(TABS, address().tab) ? address().tab : "timeline";
  const tab = (name) =>
    h("a", { href: linkWith({ tab: name }), "aria-current": name === shown && "page" }, capital(name));
  const origin = run.retry_of && [" · a retry of ", runLink(run.retry_of)];
  const steers = canSteer(run);
  const isExplained = steers && run.failure?.error.type === "Question";
  return [
    h(
      ".spread",
      h("h1", run.program, runPill(run), h("small.dim", run.run, origin)),
      generationPicker(run),
      steers && runControls(run),
    ),
    figures(run),
    run.retried_as &&
      h(
        ".card.kept",
        block(["Retried as ", runLink(run.retried_as)], "That run has taken over this one's work."),
      ),
    steers && ui.form && !run.live && goOnCard(run),
    steers && run.questions.map((question) => questionCard(run, question)),
    run.cancelled_at && cleanUpCard(run),
    run.failure && !isExplained && failureCard(run.failure),
    resultCard(run),
    h("nav.tabs", Object.keys(TABS).map(tab)),
    h(".panel", { key: shown }, TABS[shown](run)),
  ];
}

function generationPicker({ earlier, generation }) {
  const { generation: chosen = "" } = address();
  if (!earlier.length && !chosen) return null;
  const option = (value, text) => h("option", { value: `${value}` }, text);
  const onchange = ({ target }) =>
    (location.hash = linkWith({ generation: target.value, step: "", changed: "", point: "" }));
  return h(
    "select",
    { onchange, value: chosen, "aria-label": "Generation" },
    earlier.map(({ number, start }) => option(number, `Generation ${number} · ${date(start * 1000)}`)),
    chosen && option(generation, `Generation ${generation}`),
    option("", "Newest generation"),
  );
}

function resultCard({ result, summary }) {
  if (!summary) return result && h(".card.result.good", block("result", markup(result)));
  const { outcome, fell_short, branch, details, checked, doubts, next_command } = summary;
  const listed = (title, items) =>
    items.length > 0 &&
    block(
      title,
      h(
        "ul",
        items.map((item) => h("li", item)),
      ),
    );
  return h(
    `.card.result.${fell_short ? "short" : "good"}`,
    block(fell_short ? "fell short" : "result", h("p", h("b", outcome))),
    listed("details", details),
    listed("checked", checked),
    listed("doubts", doubts),
    branch && block("branch", h("code", branch)),
    next_command && block("next", h("code", next_command)),
    disclosure("details.block", "result", "The whole result", () => markup(result)),
  );
}

function failureCard({ error, step, causes, more_causes, source, traceback, writes, commands }) {
  const line = ([number, text]) =>
    h(number === error.line ? "pre.chosen" : "pre", `${number}`.padStart(4), "  ", text);
  const cause = ([name, evidence]) => h("li", stepLink(name), h("span.dim", ` · ${evidence}`));
  const more = (title, text) => text && h("details", { key: title }, h("summary", title), h("pre", text));
  return h(
    "section.card.failure",
    { "aria-label": "Why it stopped" },
    h(
      "",
      h("h2", error.type),
      h("pre.message", error.message),
      h(
        "p.dim",
        error.file && lineLink(`${error.file}:${error.line}`),
        step && !causes.length && [error.file && " · ", stepLink(step)],
      ),
      causes.length > 0 && [
        h("p", h("b", "Possible causes")),
        h("ul", causes.map(cause), more_causes && h("li.dim", `and ${count(more_causes)} more`)),
      ],
      more("Traceback", traceback),
      more("Variables", error.variables?.join("\n")),
      more("Last state writes", writes.join("\n")),
      isSaved && h("code", commands.at(-1)[1]),
    ),
    source.length > 0 && h(".excerpt", source.map(line)),
  );
}
