// The page's address holds what is shown, so that a reload, a shared link and Back return to it.

const TARGET_NUMBERS = ["string", "line", "file", "pass", "notice"];

function addressOf({ graph, tab, tape, step, entry, code, target }) {
  const fields = { tab, graph: graph.id, tape: tape?.id, step, entry, code, ...target };
  return `#${new URLSearchParams(Object.entries(fields).filter(([, value]) => value !== null && value !== undefined))}`;
}

// With `replace`, Back skips this place. That suits small moves, such as a key press on the strip.
function remember(replace = false) {
  const address = addressOf(state);
  if (address !== location.hash) history[replace ? "replaceState" : "pushState"](null, "", address);
}

// An address may be of another dump, or mistyped. Whatever this dump lacks is left out.
function stateInAddress() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const number = (name, length) => {
    const value = /^\d{1,9}$/.test(fields.get(name) ?? "") ? Number(fields.get(name)) : length;
    return value < length ? value : null;
  };
  const graph = content.graphs.find(({ id }) => id === fields.get("graph")) ?? content.graphs[content.firstGraph];
  const tape = graph.tapes.find(({ id }) => id === fields.get("tape")) ?? graph.tapes[graph.firstTape] ?? null;
  const entry = number("entry", tape?.entries.length ?? 0);
  const target = Object.fromEntries(TARGET_NUMBERS.map((name) => [name, number(name, Infinity)]));
  return {
    graph,
    tape,
    entry,
    tab: Object.hasOwn(TABS, fields.get("tab")) ? fields.get("tab") : Object.keys(TABS)[0],
    step: number("step", graph.steps.length) ?? (entry === null ? mostCommonPiece(graph) : null),
    code: fields.get("code") === "inductor" ? "inductor" : "fx",
    target: { ...target, words: fields.get("words") },
  };
}
