// The tree of steps on a time axis. Only the rows in view exist, so its size does not matter.

const ROW_HEIGHT = 28;
const MARKS = { ok: "✓", failed: "✕", cancelled: "⊘", running: "●", unfinished: "○" };

class Timeline {
  constructor(run) {
    Object.assign(this, { run, rows: [], closed: new Set(), transcript: null });
    this.filter = h("input", { type: "search", placeholder: "Filter steps", "aria-label": "Filter steps" });
    this.filter.addEventListener("input", () => this.#lay());
    this.axis = h(".axis");
    this.canvas = h(".canvas");
    const role = { role: "tree", tabindex: 0, "aria-label": "Steps" };
    this.list = h(
      ".steps",
      { ...role, onscroll: () => this.#paint(), onkeydown: (e) => this.#key(e) },
      this.canvas,
    );
    this.side = h("aside.card", empty("Choose a step to see all of it."));
    const figures = ["Time", "Tokens", "Cost"].map((title) => h("span.figure", title));
    this.element = h(
      ".timeline",
      h(".card", h(".row.titles", this.filter, this.axis, figures), this.list),
      this.side,
    );
    new ResizeObserver(() => this.#paint()).observe(this.list);
  }

  async show(params) {
    const { run } = this;
    const step = params.get("step") ?? run.overview.failure?.step;
    const node = run.nodes.get(step) ?? run.top;
    const isNew = node && node.step !== this.transcript?.step;
    if (isNew) {
      this.transcript = new Transcript(run, node);
      fill(this.side, this.transcript.element);
    }
    this.#lay();
    if (isNew) this.#reveal();
    await this.transcript?.update();
  }

  get #chosen() {
    return this.rows.findIndex((row) => row.node.step === this.transcript?.step);
  }

  #lay() {
    const wanted = this.filter.value.trim().toLowerCase();
    const fits = (node) =>
      `${node.step} ${node.title ?? ""} ${this.run.statusOf(node)}`.toLowerCase().includes(wanted);
    const rows = (this.rows = []);
    const walk = (node, depth) => {
      const length = rows.push({ node, depth });
      if (wanted || !this.closed.has(node.step)) for (const child of node.children) walk(child, depth + 1);
      if (wanted && rows.length === length && !fits(node)) rows.pop();
    };
    if (this.run.top) walk(this.run.top, 0);
    this.canvas.style.height = `${rows.length * ROW_HEIGHT}px`;
    const whole = this.run.top ? this.run.seconds(this.run.top) : 0;
    fill(
      this.axis,
      [0, 0.5, 1].map((share) => h("span", share ? duration(whole * share) : "0")),
    );
    this.#paint();
  }

  #paint() {
    const first = Math.max(0, Math.floor(this.list.scrollTop / ROW_HEIGHT) - 5);
    const shown = this.rows.slice(first, first + Math.ceil(this.list.clientHeight / ROW_HEIGHT) + 10);
    fill(
      this.canvas,
      shown.map((row, at) => this.#row(row, first + at)),
    );
    this.list.setAttribute("aria-activedescendant", `step-${this.#chosen}`);
  }

  #row({ node, depth }, at) {
    const { run } = this;
    const status = run.statusOf(node);
    const along = (time) => (100 * (time - run.top.start)) / (run.seconds(run.top) || 1);
    const bar = (style, from, to) =>
      h(style, { style: { left: `${along(from)}%`, width: `${along(to) - along(from)}%` } });
    const end = node.end ?? run.overview.now;
    const began = node.began ?? (run.isQueued(node) ? end : node.start);
    const isInstant = node.end === node.start;
    const isOpen = !this.closed.has(node.step);
    const doing = run.isQueued(node) ? "waiting for a slot" : run.overview.doing[node.step];
    const note = doing || node.error || `${node.reused ? "kept: " : ""}${node.title ?? ""}`;
    const attributes = {
      id: `step-${at}`,
      role: "treeitem",
      "aria-level": depth + 1,
      "aria-selected": `${node.step === this.transcript?.step}`,
      "aria-expanded": node.children.length > 0 && `${isOpen}`,
      title: note,
      style: { top: `${at * ROW_HEIGHT}px` },
      // Not a click: a live run may redraw the row between press and release.
      onpointerdown: (event) =>
        event.target.matches(".fold") ? this.#fold(node, isOpen) : this.#choose(node),
    };
    return h(
      `.row.${status}.${node.kind}`,
      attributes,
      h(
        ".name",
        { style: { paddingLeft: `${Math.min(depth, 12) * 14}px` } },
        h("span.fold", { "aria-hidden": "true" }, node.children.length > 0 && (isOpen ? "▾" : "▸")),
        h("span.mark", { "aria-label": status }, node.kind === "checkpoint" ? "◆" : MARKS[status]),
        h("b", node.step.split("/").at(-1)),
        h(doing ? "span.doing" : "span.dim", note),
      ),
      h(
        ".track",
        began > node.start && bar(".wait", node.start, began),
        (isInstant || end > began) && bar(isInstant ? ".point" : ".bar", began, end),
      ),
      h("span.figure", end > began && duration(end - began)),
      h("span.figure", node.calls && tokens((node.input ?? 0) + (node.output ?? 0))),
      h("span.figure", node.calls && `${node.unconfirmed ? "~" : ""}${dollars(node.cost)}`),
    );
  }

  #choose(node) {
    if (node) location.replace(link({ run: this.run.id, step: node.step }));
  }

  #fold(node, close) {
    this.closed[close ? "add" : "delete"](node.step);
    this.#lay();
  }

  #reveal() {
    const top = this.#chosen * ROW_HEIGHT;
    this.list.scrollTop = Math.min(
      top,
      Math.max(this.list.scrollTop, top + ROW_HEIGHT - this.list.clientHeight),
    );
  }

  #key(event) {
    const at = this.#chosen;
    const node = this.rows[at]?.node;
    const page = Math.floor(this.list.clientHeight / ROW_HEIGHT);
    const moves = {
      ArrowDown: 1,
      ArrowUp: -1,
      PageDown: page,
      PageUp: -page,
      End: Infinity,
      Home: -Infinity,
    };
    if (event.key in moves) {
      this.#choose(this.rows[Math.max(0, Math.min(this.rows.length - 1, at + moves[event.key]))]?.node);
    } else if (node && event.key === "ArrowRight") {
      this.#fold(node, false);
    } else if (node && event.key === "ArrowLeft") {
      if (node.children.length && !this.closed.has(node.step)) this.#fold(node, true);
      else this.#choose(this.run.nodes.get(node.parent));
    } else return;
    event.preventDefault();
  }
}
