// The "Pieces" tab: one tape, the folded outline of the model, and the selected step's code.

const FIRST_OP = / = /;
const FIRST_KERNEL = /^@triton\.jit|= async_compile\.cpp|def call\(/;

function piecesTab() {
  const { graph, tape } = state;
  if (!graph.steps.length && !tape) return nothing(graph.whyNoTape);
  const detail = element("div.detail");
  const chips = new Map();
  const strip = tape && new Strip(graph, tape, selectEntry);

  function refresh() {
    strip?.mark(state.entry);
    const step = graph.steps[state.step];
    for (const [position, chip] of chips) {
      chip.setAttribute("aria-pressed", Boolean(step) && areTwins(step, graph.steps[position]));
    }
    detail.replaceChildren(...(step ? stepDetail(state.step, selectStep) : entryDetail()));
  }

  function selectEntry(position, isByKey = false) {
    Object.assign(state, { entry: position, step: entryAt(tape, position).steps[0] ?? null, target: null });
    refresh();
    remember(isByKey);
  }

  function selectStep(position) {
    Object.assign(state, { entry: entryOfStep(tape, position), step: position, target: null });
    // The button that was pressed may be replaced with the rest of the detail.
    const pressed = document.activeElement.id;
    refresh();
    remember();
    if (pressed) document.getElementById(pressed)?.focus();
  }

  function outlinePart(part) {
    if (typeof part !== "number") {
      return element("div.repeat", {}, element("b", {}, `\u00d7${part.times}`), part.body.map(outlinePart));
    }
    const step = graph.steps[part];
    const attributes = { title: short(step.source), onclick: () => selectStep(part) };
    chips.set(part, element(`button.chip.${step.kind}`, attributes, stepName(step)));
    return chips.get(part);
  }

  const outline = element("div.outline", { role: "group", "aria-label": "Steps" }, graph.outline.map(outlinePart));
  if (state.entry === null) state.entry = entryOfStep(tape, state.step);
  refresh();
  const recording = strip ? [tapeBar(strip), strip.element] : nothing(graph.whyNoTape);
  return element("div.pieces", {}, element("div.card", {}, recording, outline), detail);
}

function entryOfStep(tape, step) {
  const found = tape?.entries.findIndex(([kind, , , steps]) => kind !== "copy" && steps.includes(step)) ?? -1;
  return found < 0 ? null : found;
}

function tapeBar(strip) {
  const { graph, tape } = state;
  const options = graph.tapes.map((each) => element(
    "option", { selected: each === tape ? "" : null }, `tape ${each.id}: ${each.graphs}, ${tapeSize(each)}`,
  ));
  const choose = (event) => show({ tape: graph.tapes[event.target.selectedIndex], entry: null });
  const zoom = (sign, name, factor) =>
    element("button", { "aria-label": name, title: name, onclick: () => strip.zoomBy(factor) }, sign);
  return element("div.bar", {},
    element("select", { id: "tape", "aria-label": "Tape", onchange: choose }, options),
    element("span.muted", {}, tape.host ? `medians of ${count(tape.replays, "replay")}` : "not timed"),
    legend(),
    zoom("\u2212", "Zoom out", 0.5),
    zoom("+", "Zoom in", 2));
}

function entryDetail() {
  if (state.entry === null) return [nothing("Choose an entry of the tape.")];
  return [
    element("div.bar", {}, element("h2", {}, describeEntry(state.tape, state.entry))),
    nothing("This entry runs none of the model's steps."),
  ];
}

function stepDetail(position, selectStep) {
  const { graph } = state;
  const step = graph.steps[position];
  const twins = [...graph.steps.keys()].filter((other) => areTwins(step, graph.steps[other]));
  const rank = twins.indexOf(position);
  const move = (id, sign, name, by) => element("button", {
    id, title: name, "aria-label": name, onclick: () => selectStep(twins.at((rank + by) % twins.length)),
  }, sign);
  const bar = element("div.bar", {},
    element(`h2.${step.kind}`, {}, stepName(step)),
    element("span.muted.facts", {}, stepFacts(step).join(" \u00b7 ")),
    twins.length > 1 && [
      element("span.muted", {}, `${step.kind === "piece" ? "twin" : "call"} ${rank + 1} of ${twins.length}`),
      move("previous-twin", "\u2039", "Previous twin", -1),
      move("next-twin", "\u203a", "Next twin", 1),
    ]);
  return [bar, element("div.panes", {}, step.kind === "piece" ? piecePanes(step) : eagerPanes(step))];
}

function stepFacts(step) {
  const { graph, tape, entry } = state;
  const facts = [step.kind === "piece" ? count(step.ops, "op") : { split: "split point" }[step.kind] ?? step.kind];
  const code = step.kind === "piece" && graph.codes[step.code];
  if (code) facts.push(`${code.cached ? "from the cache" : "compiled"} in ${seconds(code.seconds)}`);
  if (entry !== null) {
    const { steps, group } = entryAt(tape, entry);
    if (steps.length > 1) facts.push(`in a ${group}`);
    facts.push(...entryTimes(tape, entry));
  }
  return facts;
}

function piecePanes(piece) {
  const { graph } = state;
  const sources = piece.lines.length ? piece.lines.map(string) : [piece.source].filter(Boolean);
  const inductor = graph.codes[piece.code]?.inductor ?? null;
  const languages = { fx: [graph.mode === "compiled" ? "FX" : "Ops", piece.fx, FIRST_OP] };
  if (inductor !== null) languages.inductor = ["Inductor code", inductor, FIRST_KERNEL];
  // The languages share one pane, since three panes would leave no room for a line of any.
  const shown = languages[state.code] ?? languages.fx;
  const choices = Object.entries(languages).map(([code, each]) =>
    element("button", { id: `code-${code}`, "aria-pressed": each === shown, onclick: () => show({ code }) }, each[0]));
  return [pane("Source", sourceListing(sources)), pane(choices, codeListing(...shown))];
}

function eagerPanes(step) {
  const why = step.kind === "split"
    ? [element("p", {}, "The model is cut here. A piecewise tape calls this op between two graphs, and a full graph captures it with the rest.")]
    : [element("p", {}, element("b", {}, "Cause: "), step.cause), element("p", {}, element("b", {}, "Fix: "), step.fix || "none is needed.")];
  return [
    pane("Source", sourceListing([step.source].filter(Boolean))),
    pane(step.kind === "split" ? "Split point" : "Not captured", element("div.prose", {}, why)),
  ];
}
