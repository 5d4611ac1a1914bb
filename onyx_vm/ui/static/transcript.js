// One step in full, beside the timeline. See entries.py for what an entry holds.

function transcript(run, node) {
  const { step, seq: began } = node;
  const name = `${run.key} ${step} ${began}`;
  const told = loaded(`step ${name}`, node.end && !run.live ? node.changed : run.seq, async (before) => {
    const news = await partOfRun(run.run, "step", { step, since: before?.seq ?? 0 });
    // After a restart the name is another step's, until the overview catches up.
    return news.began === began
      ? { ...news, entries: [...(before?.entries ?? []), ...news.entries] }
      : before;
  });
  const isCause = step === run.failure?.step;
  const region = {
    scroll: name,
    tabindex: 0,
    role: "region",
    "aria-label": `Transcript of ${step}`,
    "data-follows": "",
    "data-starts-at-end": isCause || (run.live && !node.end),
  };
  return h(
    "aside.card.transcript",
    transcriptHead(run, node),
    told &&
      h(
        ".entries",
        region,
        told.entries.map((entry, at) => entryView(run, step, entry, at)),
      ),
  );
}

function transcriptHead(run, node) {
  const facts = [node.model, duration(secondsOf(run, node))];
  if (node.calls) facts.push(`${tokens(node.input)} in, ${tokens(node.output)} out`, costOf(node));
  const { wide } = address();
  const widen = h(
    "button.quiet",
    { onclick: () => amendAddress({ wide: wide ? "" : "1" }) },
    wide ? "Narrow" : "Widen",
  );
  return h(
    ".head",
    h(
      ".spread",
      h("h2", h("span", node.step), pill(statusOf(run, node))),
      h(".controls", stepControls(run, node), widen),
    ),
    h("p.dim", lineLink(node.source), node.source && " · ", dotted(facts)),
  );
}

function entryView(run, step, { title, body, tone = "", images = [], request, output, has_changes }, at) {
  if (request) return isSaved ? h("p.call", title) : requestView(run, step, request, title);
  return block(
    title,
    [
      markup(body),
      images.map((image, number) => picture(`image ${step} ${at} ${number}`, image)),
      output && !isSaved && outputLink(run, step, output),
      has_changes && h("a", { href: linkWith({ tab: "changes", changed: step }) }, "See the changes"),
    ],
    tone,
  );
}

function outputLink(run, step, seq) {
  const query = new URLSearchParams({ token: token(), step, seq, generation: address().generation ?? "" });
  const href = `/api/runs/${encodeURIComponent(run.run)}/output?${query}`;
  return h("a", { href, target: "_blank" }, "Read the whole output");
}

function requestView(run, step, number, title) {
  const key = `request ${run.key} ${step} ${number}`;
  const sent = () =>
    partOfRun(run.run, "request", { step, number }).then(
      (body) => JSON.stringify(body, null, 2),
      (error) => error.message,
    );
  return disclosure("details.call", key, title, () => h("pre.code", loaded(key, "", sent)));
}

function picture(key, { media_type, data }) {
  const isLarge = ui.toggled.has(key);
  const onkeydown = (event) => event.key === "Escape" && ui.toggled.delete(key);
  const attributes = {
    "aria-label": isLarge ? "Shrink the image" : "Enlarge the image",
    onclick: () => toggle(key),
    onkeydown,
  };
  return h(
    `button.picture.${isLarge ? "large" : ""}`,
    attributes,
    h("img", { src: `data:${media_type};base64,${data}`, alt: "" }),
  );
}
