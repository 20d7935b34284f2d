// The frame of the page. `show` is the one way to another graph, tab or tape.

const main = element("main");

function stateWith(changes) {
  const { graph } = changes;
  const isOther = graph && graph !== state.graph;
  const opening = isOther && { tape: graph.tapes[graph.firstTape] ?? null, step: mostCommonPiece(graph), entry: null };
  return { ...state, ...opening, target: null, ...changes };
}

function show(changes, replace = false) {
  Object.assign(state, stateWith(changes));
  // Everything is drawn anew, so the focus goes to the successor of the control that had it.
  const focused = main.contains(document.activeElement) && document.activeElement;
  main.replaceChildren(
    graphList(),
    tabList(),
    element("div.panel", { role: "tabpanel", "aria-labelledby": `tab-${state.tab}` }, TABS[state.tab]()),
  );
  // In some versions of Chromium, `scrollIntoView` would make the first Tab skip the search box.
  const graphs = main.querySelector(".graphs");
  const chosen = graphs.querySelector('[aria-pressed="true"]');
  graphs.scrollTop = chosen.getBoundingClientRect().bottom - graphs.getBoundingClientRect().bottom;
  if (focused) (document.getElementById(focused.id) ?? document.getElementById(`tab-${state.tab}`)).focus();
  remember(replace);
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
    const { worst } = graph;
    const onclick = () => show({ graph, tab: state.tab in RUN_TABS ? "Pieces" : state.tab });
    return element("button.card", { id: `graph-${position}`, "aria-pressed": graph === state.graph, onclick },
      element("span", {},
        element("b", {}, `graph ${graph.id}: ${graph.name}`),
        element("span.muted", {}, ` ${graph.mode}  ${short(graph.source)} `),
        worst && element(`b.${worst.level}`, {}, worst.title)),
      element("span.muted", {}, graphFacts(graph)));
  });
  return element("nav.graphs", { "aria-label": "Graphs" }, buttons);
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
show(stateInAddress(), true);
addEventListener("popstate", () => show(stateInAddress(), true));
