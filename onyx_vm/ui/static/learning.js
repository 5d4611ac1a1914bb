// What agents want to learn, and what they have learned.

class LearningPage {
  constructor() {
    this.element = h(".page");
  }

  async refresh() {
    const learning = await api("learning");
    if (JSON.stringify(learning) === this.seen) return;
    this.seen = JSON.stringify(learning);
    const { project, queue, history } = learning;
    fill(
      this.element,
      h("h1", "Learning", h("small.dim", project)),
      h("h2", "Waiting for review"),
      queue.length
        ? queue.map((each) => changeCard(each, ["approve", "reject"]))
        : empty("Nothing is waiting."),
      h("h2", "History"),
      history.length
        ? history.map((each) => changeCard(each, each.undone ? [] : ["undo"]))
        : empty("Nothing has changed yet."),
    );
  }
}

function changeCard({ id, time, author, agent, title, evidence, undone }, actions) {
  const body = h("");
  const decide = (action) => async () => {
    await api(`learning/${id}`, {}, { action });
    await refresh();
  };
  const button = (action) =>
    h(
      action === "approve" ? "button.primary" : "button",
      { onclick: acting(decide(action)) },
      capital(action),
    );
  const ontoggle = async () => {
    const shown = await api(`learning/${id}`).catch((error) => ({ problem: error.message }));
    fill(
      body,
      evidence && block("evidence", evidence),
      shown.problem ? block("It cannot be applied", shown.problem, "bad") : diff(shown.diff.split("\n")),
      actions.length > 0 && h(".controls", actions.map(button)),
    );
  };
  const facts = [author, agent && `for ${agent}`, date(time)].filter(Boolean).join(" · ");
  const summary = h("summary", h("b", title), " ", undone && pill("undone"), h("span.dim", ` ${facts}`));
  return h("details.card.change", { ontoggle, open: actions.includes("approve") }, summary, body);
}
