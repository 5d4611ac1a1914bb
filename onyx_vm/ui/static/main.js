// The address after the # says what is shown. A page has `element` and `refresh()`, and may have `show(params)`.

const POLL_MILLISECONDS = 1000;
let current = { key: null, page: null };

function pageFor(params) {
  if (isSaved) return ["saved", () => new RunPage("")];
  if (params.has("run")) return [`run ${params.get("run")}`, () => new RunPage(params.get("run"))];
  const pair = [params.get("first"), params.get("second")];
  if (params.get("page") === "compare") return [`compare ${pair}`, () => new ComparePage(pair)];
  return params.get("page") === "learning"
    ? ["learning", () => new LearningPage()]
    : ["runs", () => new RunsPage()];
}

let problem = "";

const refresh = inTurn(async (anew = true) => {
  const params = new URLSearchParams(location.hash.slice(1));
  const [key, make] = pageFor(params);
  if (key !== current.key) {
    current = { key, page: make(), isLoaded: false };
    document.title = "Onyx";
    notice("");
    fill(document.querySelector("main"), current.page.element);
    for (const a of document.querySelectorAll("header a"))
      a.ariaCurrent = a.hash.endsWith(key) ? "page" : null;
  }
  try {
    if (anew || !current.isLoaded) await current.page.refresh();
    current.isLoaded = true;
    await current.page.show?.(params);
    if (problem) notice((problem = ""));
  } catch (error) {
    notice((problem = error.message));
  }
});

async function poll() {
  if (!document.hidden || !current.page) await refresh();
  if (!isSaved) setTimeout(poll, POLL_MILLISECONDS);
}

document.getElementById("theme").addEventListener("click", () => {
  const { style } = document.documentElement;
  const isDark = style.colorScheme
    ? style.colorScheme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
});
if (isSaved) document.querySelector("header nav").remove();
addEventListener("hashchange", () => refresh(false));
poll();
