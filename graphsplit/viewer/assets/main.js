// The frame of the page. `show` is the one way to another graph, tab or tape.

const main = element("main");

function show(changes) {
  if (changes.graph && changes.graph !== state.graph) {
    const { tapes, firstTape } = changes.graph;
    Object.assign(state, { tape: tapes[firstTape] ?? null, step: mostCommonPiece(changes.graph), entry: null });
  }
  Object.assign(state, { target: null }, changes);
  // Everything is drawn anew, so the focus goes to the successor of the control that had it.
  const focused = main.contains(document.activeElement) && document.activeElement;
  main.replaceChildren(
    graphList(),
    noticeList(),
    tabList(),
    element("div.panel", { role: "tabpanel", "aria-labelledby": `tab-${state.tab}` }, TABS[state.tab]()),
  );
  // In some versions of Chromium, `scrollIntoView` would make the first Tab skip the search box.
  const graphs = main.querySelector(".graphs");
  const chosen = graphs.querySelector('[aria-pressed="true"]');
  graphs.scrollTop = chosen.getBoundingClientRect().bottom - graphs.getBoundingClientRect().bottom;
  if (focused) (document.getElementById(focused.id) ?? document.getElementById(`tab-${state.tab}`)).focus();
}

function mostCommonPiece({ steps }) {
  const counts = new Map();
  for (const { kind, code } of steps) if (kind === "piece") counts.set(code, (counts.get(code) ?? 0) + 1);
  const most = Math.max(...counts.values());
  const position = steps.findIndex((step) => counts.get(step.code) === most);
  return position >= 0 ? position : steps.length ? 0 : null;
}

function graphFacts(graph) {
  const pieces = graph.steps.filter((step) => step.kind === "piece");
  const facts = [
    count(graph.steps.filter((step) => step.kind === "split").length, "split point"),
    `${count(pieces.length, "piece")} (${new Set(pieces.map((piece) => piece.code)).size} distinct)`,
    count(graph.tapes.length, "tape"),
  ];
  if (graph.compiled) facts.push(`${seconds(graph.compiled.seconds)} ${graph.compiled.warm ? "warm" : "cold"}`);
  return facts.join(" \u00b7 ");
}

function graphList() {
  const buttons = content.graphs.map((graph, position) => {
    const worst = graph.notices[0];
    return element("button.card", { id: `graph-${position}`, "aria-pressed": graph === state.graph, onclick: () => show({ graph }) },
      element("span", {},
        element("b", {}, `graph ${graph.id}: ${graph.name}`),
        element("span.muted", {}, ` ${graph.mode}  ${short(graph.source)} `),
        worst && worst.level !== "note" && element(`b.${worst.level}`, {}, worst.title)),
      element("span.muted", {}, graphFacts(graph)));
  });
  return element("nav.graphs", { "aria-label": "Graphs" }, buttons);
}

function noticeList() {
  const warnings = content.warnings.map((warning) => element("div.notice.warning", {}, warning));
  const notices = state.graph.notices.map((notice) => {
    const place = [short(notice.source), notice.times > 1 && `\u00d7${notice.times}`].filter(Boolean).join(" ");
    return element(`details.notice.${notice.level}`, { open: state.target?.notice === notice ? "" : null },
      element("summary", {}, element("b", {}, notice.title), element("span.muted", {}, ` ${place} `), element("span.gist", {}, notice.cause.trim().split("\n")[0])),
      element("pre", {}, notice.cause),
      notice.fix && element("p", {}, element("b", {}, "Fix: "), notice.fix),
      notice.traceback && element("pre.muted", {}, notice.traceback));
  });
  return element("div.notices", {}, warnings, notices);
}

function tabList() {
  const names = Object.keys(TABS);
  const press = (event) => {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!by || event.altKey || event.metaKey) return;
    show({ tab: names.at((names.indexOf(state.tab) + by) % names.length) });
    document.getElementById(`tab-${state.tab}`).focus();
  };
  return element("div.tabs", { role: "tablist", onkeydown: press }, names.map((tab) => element("button", {
    id: `tab-${tab}`, role: "tab", "aria-selected": tab === state.tab, tabindex: tab === state.tab ? 0 : -1,
    onclick: () => show({ tab }),
  }, tab)));
}

function header() {
  const { run, poolBytes, differentRuns } = content;
  const facts = [
    run.file,
    run.rank !== null && `rank ${run.rank}`,
    run.versions.torch && `torch ${run.versions.torch}`,
    poolBytes !== null && `pool ${mebibytes(poolBytes)}`,
    differentRuns.length > 0 && `${count(differentRuns.length, "different run")} not shown`,
  ];
  return element("header", {},
    element("h1", {}, "graphsplit"),
    element("span.muted.facts", {}, facts.filter(Boolean).join(" \u00b7 ")),
    searchBox());
}

document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.id === "search") return;
  event.preventDefault();
  document.getElementById("search").select();
  document.getElementById("search").focus();
});

document.title = `graphsplit: ${content.run.file}`;
document.body.append(header(), main);
show({ graph: content.graphs[content.firstGraph] });
