// The tabs of a run besides its timeline.

const partOf = (run, part, query, version = run.seq) =>
  loaded(`${part} ${run.key} ${query?.step}`, version, () => partOfRun(run.run, part, query));

const lastOf = (shown, total, noun) =>
  shown < total && h("p.dim", `The last ${count(shown)} of ${count(total)} ${noun}.`);

function sourcePanel(run) {
  const { files = [], costs } = partOf(run, "source") ?? {};
  const { line: wanted } = address();
  const error = run.failure?.error;
  const after = (element) => {
    if (ui.line !== wanted) element.scrollIntoView({ block: "center" });
    ui.line = wanted;
  };
  const row = (file, text, number) => {
    const place = `${file}:${number}`;
    const { cost = 0, unconfirmed, seconds, calls, times } = costs[place] ?? {};
    const share = h(".share", { style: { width: percent(Math.min(1, cost / (run.top?.cost || cost))) } });
    const figures = [
      calls && costOf({ cost, unconfirmed_cost: unconfirmed }),
      times && duration(seconds),
      calls && count(calls),
      times && count(times),
    ];
    return h(
      `tr.line.${place === `${error?.file}:${error?.line}` ? "bad" : ""}.${place === wanted ? "chosen" : ""}`,
      { after: place === wanted && after },
      h("td.shares", cost && share),
      figures.map((figure) => h("td.figure", figure)),
      h("td.figure.dim", `${number}`),
      h("td.text", markup(text)),
    );
  };
  const titles = ["Share", "Cost", "Time", "Calls", "Times", ""].map((title) => h("th.figure", title));
  return files.map(({ file, lines }) => {
    const body = h(
      "tbody",
      lines.map((text, at) => row(file, text, at + 1)),
    );
    return h(".card", { key: file }, h("table.source", h("thead", h("tr", titles, h("th", file))), body));
  });
}

function changesPanel(run) {
  const changes = partOf(run, "changes");
  if (!changes) return null;
  const { steps, off, warnings } = changes;
  const notes = off ? [`Snapshots were off, so changes may be missing: ${off}.`, ...warnings] : warnings;
  const warning = notes.length > 0 && notes.map((text) => h("p", { role: "note" }, text));
  if (!steps.length && run.generation === 1) return warning || empty("This run changed no files.");
  const { changed: step = "" } = address();
  const choice = (name, text, ...more) =>
    h(
      "a",
      { key: name, href: linkWith({ changed: name }), "aria-current": name === step && "true" },
      h("b", text),
      more,
    );
  const paths = ({ paths, count: total }) => [
    ...paths,
    total > paths.length && `${count(total - paths.length)} more`,
  ];
  const diff = partOf(run, "diff", { step }, changes.seq);
  const remark = (text, names) => names?.length > 0 && h("p.dim", `${text}: ${names.join(", ")}`);
  return [
    warning,
    h(
      ".changes",
      h(
        "nav.card",
        { "aria-label": "Steps that changed files" },
        choice("", "The whole run"),
        steps.map((each) =>
          choice(
            each.step,
            each.step,
            paths(each).map((path) => path && h("code.dim", path)),
          ),
        ),
      ),
      h(
        ".panel",
        h(
          ".spread",
          h("h2", step ? stepLink(step) : "The whole run"),
          undoControls(run, run.nodes.get(step)),
        ),
        undoReport(),
        remark("Ignored, too large or secret, so with no diff and no undo", diff?.not_stored),
        remark("These steps wrote at the same time, and may have made some of this", diff?.beside),
        markup(diff?.body),
      ),
    ),
  ];
}

function statePanel(run) {
  // Other runs write too, so it is read again every few seconds.
  const namespaces = partOf(run, "state", {}, `${run.seq} ${Math.floor(tick / 5)}`);
  if (namespaces?.length === 0) return empty("This run used no state.");
  const author = ({ run: id, step }) => {
    if (!id) return `${step}, from the command line`;
    const writer = step.slice(0, Math.max(0, step.lastIndexOf("/"))) || step;
    if (id === run.run) return stepLink(run.nodes.get(step)?.parent ?? writer);
    return [`${writer} in run `, runLink(id)];
  };
  const write = (each) =>
    h(
      ".write",
      { key: each.version },
      h("p.dim", h("b", `Version ${each.version}`), " by ", author(each), ` · ${date(each.time * 1000)}`),
      markup(each.diff),
    );
  return namespaces?.map(({ scope, name, version, value, writes }) =>
    h(
      "section.card",
      { key: `${scope} ${name}`, "aria-label": name },
      h(".head", h("h2", name, h("span.dim", `${scope} state`))),
      h(
        ".namespace",
        block(`Now, at version ${version}`, markup(value)),
        h(".writes", lastOf(writes.length, version, "writes"), writes.toReversed().map(write)),
      ),
    ),
  );
}

function checkpointsPanel(run) {
  const data = partOf(run, "checkpoints");
  if (!data) return null;
  const { total, plotted, listed, curves } = data;
  if (!total) return empty("This run has no checkpoints.");
  const linkTo = (point) => linkWith({ point });
  const row = ({ time, step, name, message, data }) => [
    step,
    duration(time - run.top.start),
    h("a", { href: linkTo(step) }, step),
    name,
    message,
    h("span.dim", data),
  ];
  return [
    lastOf(plotted, total, "checkpoints are plotted"),
    charts([{ curves, linkTo }]),
    address().point && pointCard(run, address().point),
    lastOf(listed.length, total, "checkpoints are listed"),
    h(".card.list", table(["At ", "Step", "Name", "Message", "Data"], listed.toReversed().map(row))),
  ];
}

function pointCard(run, step) {
  const point = partOf(run, "point", { step }, "");
  const after = (element) => {
    if (ui.point !== step) element.scrollIntoView({ block: "nearest" });
    ui.point = step;
  };
  return (
    point &&
    h(
      "section.card.checkpoint",
      { key: step, after, "aria-label": "Checkpoint" },
      h(".head.spread", h("h2", point.message || step), stepLink(step, "See it in the timeline")),
      block("data", markup(point.data)),
      point.files.map(({ name, path, body }) => block(`${name} · ${path}`, markup(body))),
    )
  );
}
