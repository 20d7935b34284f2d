// The tabs of a graph, other than "Pieces", and the list of all tabs.

function tapesTab() {
  const { graph } = state;
  if (!graph.tapes.length) return nothing(graph.whyNoTape);
  const headings = ["tape", "for", ">entries", ">replays", ">recorded in", ">pool", ">host", ">GPU", "strip"];
  const rows = graph.tapes.map((tape) => {
    const small = element("div.small-strip");
    whenVisible(small, () => small.append(...drawLanes(graph, tape, 0)));
    return [
      element("button.link", { onclick: () => show({ tab: "Pieces", tape, entry: null }) }, `${tape.id}: ${tape.graphs}`),
      element("span", { title: tape.inputs }, tapeSize(tape)),
      String(tape.entries.length),
      tape.allReplays?.toLocaleString("en"),
      seconds(tape.seconds),
      mebibytes(tape.poolBytes),
      micros(tape.hostTotal),
      micros(tape.gpuTotal),
      small,
    ];
  });
  return element("div.stack", {}, costCard(state.tape), element("div.card.tapes", {}, table(headings, rows)));
}

function costCard(tape) {
  if (!tape.costs.length) return null;
  const longest = Math.max(tape.costs[0].host_us, tape.costs[0].gpu_us ?? 0) || 1;
  const lane = (cost, us) => {
    const bar = element(`div.share.${cost.kind}`);
    bar.style.width = `${(100 * us) / longest}%`;
    return [micros(us), bar];
  };
  const rows = tape.costs.map((cost) => [
    cost.name, String(cost.count), ...lane(cost, cost.host_us), ...(tape.gpu ? lane(cost, cost.gpu_us) : []),
  ]);
  return element("div.card.costs", {},
    element("h2", {}, `Time in tape ${tape.id}: ${tape.graphs}, ${tapeSize(tape)}`),
    table(["what", ">times", ">host", "", ...(tape.gpu ? [">GPU", ""] : [])], rows));
}

const passName = (pass) => pass.name + (pass.scope ? ` in ${pass.scope}` : "");

const NO_PASS = {
  compiled: "No pass ran on this graph.",
  breakable: "No pass ran. In breakable mode, passes see only the functions that are marked with `@graphsplit.fusible`.",
};

function passesTab() {
  const { graph, target } = state;
  if (!graph.passes.length && !graph.fusions.length) return nothing(NO_PASS[graph.mode] ?? NO_PASS.compiled);
  const rows = graph.fusions.map((note) => [
    note.name,
    note.op,
    String(note.times),
    sourceLink(note.source),
    "reason" in note ? element("span.warning", {}, `near miss: ${note.reason}`) : element("span.good", {}, "fused"),
  ]);
  const opened = graph.passes[target?.pass] ?? graph.passes.find((pass) => pass.hunks.length);
  const diffs = graph.passes.map((pass) => {
    const changes = pass.hunks.reduce((sum, hunk) => sum + hunk.times, 0);
    const made = element("details.card.pass", {},
      element("summary", {}, element("b", {}, passName(pass)), element("span.muted", {}, changes ? count(changes, "change") : "no change")));
    const fill = () => {
      if (made.children.length > 1) return;
      made.append(changes ? diffListing(passName(pass), pass.hunks, target?.words) : nothing("It left the graph as it was."));
    };
    made.addEventListener("toggle", fill);
    if (pass === opened) {
      made.open = true;
      fill();
      if (graph.passes[target?.pass]) queueMicrotask(() => made.scrollIntoView({ block: "nearest" }));
    }
    return made;
  });
  const fusions = rows.length > 0 && element("div.card", {}, table(["pass", "op", ">times", "at", "outcome"], rows));
  return element("div.stack", {}, fusions, diffs);
}

function tracedTab() {
  const title = state.graph.mode === "compiled" ? "Dynamo's graph" : "The calls of a warm-up run";
  return element("div.panes", {}, codePane(title, state.graph.traced, "The dump has no traced graph here."));
}

function bytecodeTab() {
  const { python, disassembly } = state.graph;
  if (disassembly === null) return nothing("The dump has no bytecode here.");
  return element("div.panes", {},
    python !== null && codePane("Decompiled", python),
    codePane("Disassembly", disassembly));
}

function filesTab() {
  if (!files.size) return nothing("The dump has no source files.");
  const paths = [...files.keys()];
  const shown = paths[state.target?.file] ?? paths[0];
  const options = paths.map((path) => element("option", { selected: path === shown ? "" : null }, path));
  const choose = (event) => show({ target: { file: event.target.selectedIndex } });
  return element("div.detail", {},
    element("div.bar", {}, element("select", { id: "file", "aria-label": "File", onchange: choose }, options)),
    element("div.panes", {}, codePane(short(shown), files.get(shown))));
}

function runTab() {
  const { run, equalRuns, differentRuns } = content;
  const facts = [
    ["file", run.file],
    ["command", run.command],
    ["started", run.started],
    ["process", `${run.pid}${run.rank === null ? "" : `, rank ${run.rank}`}`],
    ["device", state.graph.device],
    ...Object.entries(run.versions),
    ["equal runs", equalRuns.join(", ")],
    ["different runs, not on this page", differentRuns.join(", ")],
  ];
  return element("div.stack", {},
    element("div.card", {}, table(["run", ""], facts.filter(([, value]) => value))),
    element("div.card", {}, table(["option", ""], state.graph.options)));
}

// The page opens on the first tab.
const RUN_TABS = { ...(content.diff && { Diff: diffTab }), Overview: overviewTab };
const TABS = {
  ...RUN_TABS,
  Pieces: piecesTab,
  Tapes: tapesTab,
  Passes: passesTab,
  Traced: tracedTab,
  Bytecode: bytecodeTab,
  Files: filesTab,
  Run: runTab,
};
