// The numbers in checkpoints' data, one chart for each.

const MOST_CHARTS = 24;
const MOST_DOTS = 200;

// From a title to its points. Checkpoints with different names are different series.
function seriesOf(checkpoints) {
  const series = new Map();
  for (const { name, message, numbers } of checkpoints) {
    for (const [key, value] of Object.entries(numbers)) {
      const title = name ? `${name} · ${key}` : key;
      if (!series.has(title)) series.set(title, []);
      series.get(title).push({ value, message });
    }
  }
  return series;
}

// `runs` holds the series of one run, or of two to compare.
function charts(runs) {
  const titles = [...new Set(runs.flatMap((series) => [...series.keys()]))].slice(0, MOST_CHARTS);
  return (
    titles.length > 0 &&
    h(
      ".charts",
      titles.map((title) =>
        chart(
          title,
          runs.map((s) => s.get(title) ?? []),
        ),
      ),
    )
  );
}

function chart(title, curves) {
  const [width, height, left, right, top, bottom] = [440, 190, 52, 14, 12, 24];
  const values = curves.flat().map((point) => point.value);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const longest = Math.max(...curves.map((points) => points.length));
  const x = (at) => left + (width - left - right) * (longest > 1 ? at / (longest - 1) : 0.5);
  const y = (value) => top + (height - top - bottom) * (high > low ? (high - value) / (high - low) : 0.5);
  const figure = (value) => value.toLocaleString("en", { maximumSignificantDigits: 5, notation: "compact" });
  const summary = `low ${figure(low)} · high ${figure(high)}`;
  const grid = [...new Set([low, (low + high) / 2, high])].map((value) => [
    h("line", { x1: left, x2: width - right, y1: y(value), y2: y(value) }),
    h("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, figure(value)),
  ]);
  const ticks = [...new Set([0, Math.floor((longest - 1) / 2), longest - 1])].map((at) =>
    h("text", { x: x(at), y: height - 4, "text-anchor": "middle" }, count(at + 1)),
  );
  const drawn = curves.map((points, run) => [
    h(`polyline.run${run}`, { points: points.map(({ value }, at) => `${x(at)},${y(value)}`).join(" ") }),
    points.length <= MOST_DOTS &&
      points.map(({ value, message }, at) =>
        h(`circle.run${run}`, { cx: x(at), cy: y(value), r: 3 }, h("title", `${value} ${message}`)),
      ),
  ]);
  return h(
    "figure.card",
    h("figcaption", h("b", title), h("span.dim", summary)),
    h(
      "svg",
      { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${title}: ${summary}` },
      grid,
      ticks,
      drawn,
    ),
  );
}
