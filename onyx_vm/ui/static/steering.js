// A run's controls. See steering.py for what each order does.

const STOPPED = ["suspended", "interrupted"];
const canSteer = (run) => !isSaved && !address().generation && !run.retried_as;
const takesMessages = (node) => node?.kind === "agent" || node?.kind === "program";
const isCleanUp = (run, node) => run.cancelled_at !== null && node.seq > run.cancelled_at;
const named = (node) => ({ step: node?.step, seq: node?.seq });

async function order(run, body) {
  const here = ui;
  const answer = await api(`runs/${encodeURIComponent(run.run)}`, {}, { ...body, created: run.created });
  if (answer.run && answer.run !== run.run && ui === here) location.hash = link({ run: answer.run });
  return answer;
}

const orderButton = (run, label, body) => actionButton("button", label, body.action, () => order(run, body));

function runControls(run) {
  const isStopped = STOPPED.includes(run.status);
  const goesOn = run.live && run.cancelled_at === null;
  const cancel = async () =>
    confirm("Cancel this run? It cannot be resumed.") && order(run, { action: "cancel" });
  const open = (label) => h("button", { key: label, onclick: () => (ui.form = label) }, label);
  return h(
    ".controls",
    goesOn && messageForm(run),
    goesOn &&
      run.status !== "queued" &&
      (run.status === "paused"
        ? orderButton(run, "Resume", { action: "unpause" })
        : orderButton(run, "Pause", { action: "pause" })),
    isStopped && open("Resume"),
    !run.live && open("Retry"),
    (isStopped || goesOn) && actionButton("button", "Cancel", "cancel", cancel),
  );
}

function stepControls(run, node) {
  if (!canSteer(run) || !run.live || node.end || !node.parent || !takesMessages(node)) return null;
  const [label, action] = run.paused.includes(node.step) ? ["Resume", "unpause"] : ["Pause", "pause"];
  return orderButton(run, `${label} ${nameOf(node)}`, { action, ...named(node) });
}

// Once a recipient is chosen or a message begun, only the person changes who gets it.
function messageForm(run) {
  const running = [...run.nodes.values()].filter((node) => !node.end && takesMessages(node));
  const agents = running.filter(({ kind }) => kind === "agent");
  const inAddress = run.nodes.get(address().step);
  const to =
    ui.recipient ?? (takesMessages(inAddress) ? inAddress : agents.length === 1 ? agents[0] : run.top);
  if (!to) return null;
  const isRunning = running.some(({ seq }) => seq === to.seq);
  const choices = isRunning ? running : [to, ...running];
  const option = (node) => {
    const name = node.kind === "program" ? `${node.step}'s inbox` : node.step.slice(run.top.step.length + 1);
    return h(
      "option",
      { key: node.seq, value: `${node.seq}` },
      `To ${name}${node === to && !isRunning ? " (ended)" : ""}`,
    );
  };
  const onchange = ({ target }) => (ui.recipient = choices.find(({ seq }) => `${seq}` === target.value));
  const oninput = ({ target }) => Object.assign(ui, { recipient: to, message: target.value });
  const onsubmit = acting("notify", async () => {
    await order(run, { action: "notify", ...named(to), value: ui.message });
    Object.assign(ui, { message: "", sentTo: to.step });
  });
  const placeholder = ui.sentTo ? `Sent to ${ui.sentTo}` : "Message";
  return h(
    "form.controls",
    { onsubmit },
    h("select", { "aria-label": "Recipient", value: `${to.seq}`, onchange }, choices.map(option)),
    h("input", { required: true, placeholder, "aria-label": "Message", value: ui.message ?? "", oninput }),
    h("button", "Notify"),
  );
}

function cleanUpCard(run) {
  const steps = [...run.nodes.values()].filter((node) => isCleanUp(run, node));
  const item = (node) =>
    h(
      "li",
      { key: node.step },
      pill(statusOf(run, node)),
      " ",
      stepLink(node.step),
      " ",
      h("code.dim", node.title),
    );
  const title = run.live ? "Cancelling: its clean-up is running" : "Its clean-up";
  return (
    (run.live || steps.length > 0) &&
    h(
      "section.card.cancelled",
      { "aria-label": "Clean-up" },
      block(title, h("ul", steps.slice(-20).map(item))),
    )
  );
}

// The form that Resume or Retry opens.
function goOnCard(run) {
  const budget = draft("budget");
  const send = (label, body) =>
    actionButton("button.primary", label, "go on", async () => {
      await order(run, { ...body, budget: budget.value.trim().replace(/^\$/, "") });
      ui.form = null;
    });
  const [explanation, buttons] =
    ui.form === "Retry" ? retryParts(run, send) : [null, send("Resume now", { action: "resume" })];
  const hint = h("small.dim", `Dollars, as 5 or 5/day. Left empty, it stays ${run.budget}.`);
  return h(
    "section.card.going",
    { "aria-label": ui.form },
    h(".fields", h("h2", ui.form), explanation, h("label", "Budget", h("input", budget), hint)),
    h(".controls", buttons, h("button.quiet", { onclick: () => (ui.form = null) }, "Close")),
  );
}

function retryParts(run, send) {
  const plan = () => order(run, { action: "plan" }).catch((error) => ({ problem: error.message }));
  const planned = loaded(`plan ${run.key}`, "", plan);
  if (!planned) return [h("p.dim", "Working out what can be kept…"), null];
  if (planned.problem) return [block("It cannot be retried", planned.problem, "bad"), null];
  const { kept, live, later, saved_usd, taken_back = [], question } = planned.plan;
  const rows = Object.entries({ "runs again": live, "may run again": later, kept }).flatMap(
    ([verdict, steps]) =>
      steps.map(({ step, source, cost_usd, why }) => [
        step,
        verdict,
        h("code", step),
        source,
        cost_usd && dollars(cost_usd),
        why,
      ]),
  );
  const explanation = [
    h("p", `It keeps ${count(kept.length)} of the finished steps, which saves ${dollars(saved_usd)}.`),
    rows.length > 0 &&
      h(".plan", table(["", "Step", "Source", "Cost ", "Why"], rows.slice(0, MOST_COMPARED))),
    taken_back.length > 0 && h("p", `Earlier output is first taken back from: ${taken_back.join(", ")}`),
    planned.error && block(`It would fail with ${planned.error.type}`, planned.error.message, "bad"),
    question && staleQuestion(question),
  ];
  if (!question) return [explanation, send("Start the retry", { action: "retry" })];
  const redo = question.steps.map(({ step }) => step).filter((step) => ui.toggled.has(`redo ${step}`));
  // --keep would also answer for the conflicts, so it is sent only where the person was told of them or keeps a step.
  const keep = question.conflicts.length + question.skipped.length > 0 || redo.length < question.steps.length;
  const label = redo.length ? `Retry, and run ${redo.length} again` : "Retry, and keep them";
  return [explanation, send(label, { action: "retry", keep, redo })];
}

function staleQuestion({ steps, conflicts, skipped, no_snapshots }) {
  const tickBox = ({ step, files, cost_usd, online }) => {
    const key = `redo ${step}`;
    const facts = dotted([
      files.join(", "),
      dollars(cost_usd),
      online && "it had the network or a credential",
    ]);
    const box = h("input", { type: "checkbox", checked: ui.toggled.has(key), onchange: () => toggle(key) });
    return h("label.tick", { key }, box, `Run ${step} again`, h("span.dim", facts));
  };
  const why = no_snapshots
    ? `There are no snapshots, because ${no_snapshots}. If files have changed, these steps may be out of date.`
    : "Files have changed since the run stopped. These finished steps wrote them, or may have seen them.";
  const stuck = conflicts.map(({ path, step, why }) => `${path}, from ${step}: ${why}`).join("\n");
  return [
    steps.length > 0 && h("fieldset", h("legend", why), steps.map(tickBox)),
    skipped.length > 0 &&
      block(
        "The program now skips these steps, or comes to them later. Their output stays for the others to see. To take it back, run onyx retry --redo-stale.",
        skipped.map(({ step, files }) => `${step}: ${files.join(", ")}`).join("\n"),
      ),
    stuck &&
      block(
        "Earlier output cannot be taken back from these files. A retry runs on top of them as they are.",
        stuck,
        "bad",
      ),
  ];
}

// Its report and its Redo are shown only with the step that it was for.
const lastUndo = () => (ui.undone?.changed === address().changed ? ui.undone : null);

function undoControls(run, node) {
  if (isSaved || address().generation) return null;
  const { changed } = address();
  const act = (action, body) => async () =>
    (ui.undone = { action, changed, ...(await order(run, { action, ...body })) });
  const undo = act("undo", named(node));
  const what = node ? `what ${node.step} changed` : "all that this run changed";
  return h(
    ".controls",
    lastUndo()?.action === "undo" &&
      ui.undone.files.length > 0 &&
      actionButton("button", "Redo", "undo", act("redo")),
    (node || !(run.live || address().changed)) &&
      actionButton("button", "Undo", "undo", async () => confirm(`Take back ${what}?`) && undo()),
  );
}

function undoReport() {
  if (!lastUndo()) return null;
  const { action, files, conflicts, not_stored, cut_short, in_use } = ui.undone;
  const report = conflicts.length
    ? block(
        "Nothing was changed. These have been edited since, in the same lines:",
        conflicts.map((path) => (in_use.includes(path) ? `${path} (it is in use: close it)` : path)).join("\n"),
        "bad",
      )
    : block(
        action === "undo" ? "Taken back" : "Put back",
        files.join("\n") || "There was nothing left to change.",
        "good",
      );
  return h(
    ".card",
    { role: "status" },
    report,
    not_stored.length > 0 && block("Left as they are", not_stored.join("\n")),
    cut_short.length > 0 &&
      block(
        "These changes were found after Onyx was killed, and may have included your edits. Redo restores them:",
        cut_short.join("\n"),
        "bad",
      ),
  );
}
