// Search in names first, then in code. Each result holds the state that shows it.

const MOST_RESULTS = 60;
// This limit keeps a long text from crowding out the others.
const MOST_IN_ONE_TEXT = 4;
const EXCERPT = 110;

function* searchResults(words) {
  const graphs = [state.graph, ...content.graphs.filter((graph) => graph !== state.graph)];
  for (const graph of graphs) yield* nameResults(graph, words);
  for (const [path, position] of files) {
    yield* lineResults(position, words, short(path), { tab: "Files" }, { path });
  }
  for (const graph of graphs) yield* codeResults(graph, words);
}

const inGraph = (graph, what) => (content.graphs.length > 1 ? `graph ${graph.id}, ${what}` : what);

// The position of the first of each set of twins.
function distinctSteps(graph) {
  const firsts = [];
  graph.steps.forEach((step, position) => {
    if (!firsts.some((first) => areTwins(step, graph.steps[first]))) firsts.push(position);
  });
  return firsts;
}

function* nameResults(graph, words) {
  const candidates = [
    ["function", `${graph.name} ${short(graph.source)}`, {}],
    ...distinctSteps(graph).map((step) => {
      const { kind, source } = graph.steps[step];
      return [kind, `${stepName(graph.steps[step])} ${short(source)}`, { tab: "Pieces", step, entry: null }];
    }),
    ...graph.notices.map((notice) => [notice.title, `${notice.cause} ${short(notice.source)}`, { target: { notice } }]),
    ...graph.fusions.map((note) => [
      "reason" in note ? "near miss" : "fusion", `${note.name} at ${note.op} ${note.reason ?? ""}`, { tab: "Passes" },
    ]),
  ];
  for (const [what, text, shows] of candidates) {
    if (`${what} ${text}`.toLowerCase().includes(words)) yield { place: inGraph(graph, what), text, shows: { graph, ...shows } };
  }
}

function* codeResults(graph, words) {
  for (const step of distinctSteps(graph).filter((position) => graph.steps[position].kind === "piece")) {
    const piece = graph.steps[step];
    const shows = { graph, tab: "Pieces", step, entry: null };
    yield* lineResults(piece.fx, words, inGraph(graph, `${stepName(piece)}, FX`), shows);
    yield* lineResults(graph.codes[piece.code]?.inductor ?? null, words, inGraph(graph, `${stepName(piece)}, Inductor`), shows);
  }
  for (const pass of graph.passes) {
    const text = pass.hunks.flatMap((hunk) => hunk.lines).find((line) => line.toLowerCase().includes(words));
    if (text) yield { place: inGraph(graph, `pass ${pass.name}`), text, shows: { graph, tab: "Passes", target: { pass, words } } };
  }
  yield* lineResults(graph.traced, words, inGraph(graph, "traced"), { graph, tab: "Traced" });
  yield* lineResults(graph.python, words, inGraph(graph, "bytecode"), { graph, tab: "Bytecode" });
  yield* lineResults(graph.disassembly, words, inGraph(graph, "disassembly"), { graph, tab: "Bytecode" });
}

function* lineResults(position, words, place, shows, target = {}) {
  if (position === null || !string(position).toLowerCase().includes(words)) return;
  let found = 0;
  for (const [line, text] of splitLines(string(position)).entries()) {
    if (!text.toLowerCase().includes(words)) continue;
    yield { place: `${place}:${line + 1}`, text, shows: { ...shows, target: { ...target, string: position, line } } };
    if (++found === MOST_IN_ONE_TEXT) return;
  }
}

function excerpt(text, words) {
  const at = text.toLowerCase().indexOf(words);
  if (at < 0) return text.slice(0, EXCERPT);
  const end = at + words.length;
  const before = text.slice(Math.max(at - EXCERPT / 4, 0), at).trimStart();
  return [before, element("mark", {}, text.slice(at, end)), text.slice(end, end + EXCERPT)];
}

function searchBox() {
  const results = element("div.results", { hidden: "" });
  const input = element("input", {
    id: "search", type: "search", placeholder: "Search ops and code  ( / )", "aria-label": "Search",
    autocomplete: "off", oninput: update, onclick: update,
  });

  function update() {
    const words = input.value.trim().toLowerCase();
    results.hidden = !words;
    if (!words) return;
    const buttons = [];
    for (const { place, text, shows } of searchResults(words)) {
      const button = element("button", { onclick: () => choose(shows) },
        element("span.muted", {}, place), element("code", {}, excerpt(text, words)));
      if (buttons.push(button) === MOST_RESULTS) break;
    }
    results.replaceChildren(...(buttons.length ? buttons : [nothing("Nothing found.")]));
  }

  function choose(shows) {
    input.focus();
    results.hidden = true;
    show(shows);
  }

  function press(event) {
    const stops = [input, ...results.querySelectorAll("button")];
    const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.key === "Escape") {
      input.focus();
      results.hidden = true;
    } else if (results.hidden && (by || event.key === "Enter")) update();
    else if (by) stops.at((stops.indexOf(event.target) + by) % stops.length).focus();
    else if (event.key === "Enter" && event.target === input) stops[1]?.click();
    else return;
    event.preventDefault();
  }

  const box = element("div.search", { role: "search", onkeydown: press }, input, results);
  for (const type of ["click", "focusin"]) {
    document.addEventListener(type, (event) => (results.hidden ||= !box.contains(event.target)));
  }
  return box;
}
