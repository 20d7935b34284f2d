// Search in names first, then in code, then in source files. Each result holds the state that shows it.

// These limits keep a long text from crowding out the others. What they hide is counted.
const MOST_RESULTS = 200;
const MOST_IN_ONE_TEXT = 8;
const EXCERPT = 110;

function* searchResults(words) {
  const graphs = [state.graph, ...content.graphs.filter((graph) => graph !== state.graph)];
  for (const [notice, { title, cause, source }] of content.notices.entries()) {
    const text = `${cause} ${short(source)}`;
    if (`${title} ${text}`.toLowerCase().includes(words)) yield { place: title, text, shows: { tab: "Overview", target: { notice } } };
  }
  for (const graph of graphs) yield* nameResults(graph, words);
  for (const graph of graphs) yield* codeResults(graph, words);
  for (const [file, [path, position]] of [...files].entries()) {
    yield* lineResults(position, words, short(path), { tab: "Files" }, { file });
  }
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

const twinCount = ({ steps }, position) => steps.filter((step) => areTwins(step, steps[position])).length;

function* nameResults(graph, words) {
  const candidates = [
    ["function", `${graph.name} ${short(graph.source)}`, { tab: "Pieces" }, 1],
    ...distinctSteps(graph).map((step) => {
      const { kind, source } = graph.steps[step];
      return [kind, `${stepName(graph.steps[step])} ${short(source)}`, { tab: "Pieces", step, entry: null }, twinCount(graph, step)];
    }),
    ...graph.fusions.map((note) => [
      "reason" in note ? "near miss" : "fusion", `${note.name} at ${note.op} ${note.reason ?? ""}`, { tab: "Passes" }, note.times,
    ]),
  ];
  for (const [what, text, shows, times] of candidates) {
    if (`${what} ${text}`.toLowerCase().includes(words)) yield { place: inGraph(graph, what), text, times, shows: { graph, ...shows } };
  }
}

function* codeResults(graph, words) {
  for (const step of distinctSteps(graph).filter((position) => graph.steps[position].kind === "piece")) {
    const piece = graph.steps[step];
    const shows = { graph, tab: "Pieces", step, entry: null };
    const texts = [["fx", "FX", piece.fx], ["inductor", "Inductor", graph.codes[piece.code]?.inductor ?? null]];
    for (const [code, language, position] of texts) {
      const found = lineResults(position, words, inGraph(graph, `${stepName(piece)}, ${language}`), { ...shows, code });
      for (const result of found) yield { ...result, times: twinCount(graph, step) };
    }
  }
  for (const [pass, { name, hunks }] of graph.passes.entries()) {
    const group = inGraph(graph, `pass ${name}`);
    for (const { lines, times } of hunks) {
      for (const text of lines.filter((line) => line.toLowerCase().includes(words))) {
        yield { group, place: group, text, times, shows: { graph, tab: "Passes", target: { pass, words } } };
      }
    }
  }
  yield* lineResults(graph.traced, words, inGraph(graph, "traced"), { graph, tab: "Traced" });
  yield* lineResults(graph.python, words, inGraph(graph, "bytecode"), { graph, tab: "Bytecode" });
  yield* lineResults(graph.disassembly, words, inGraph(graph, "disassembly"), { graph, tab: "Bytecode" });
}

function* lineResults(position, words, place, shows, target = {}) {
  if (position === null || !string(position).toLowerCase().includes(words)) return;
  for (const [line, text] of splitLines(string(position)).entries()) {
    if (!text.toLowerCase().includes(words)) continue;
    yield { group: place, place: `${place}:${line + 1}`, text, shows: { ...shows, target: { ...target, string: position, line } } };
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
    autocomplete: "off", oninput: () => update(), onclick: () => update(),
  });

  // `only` is the name of one text, to list its results alone.
  function update(only = null) {
    const words = input.value.trim().toLowerCase();
    results.hidden = !words;
    if (!words) return;
    const groups = new Map();
    for (const result of searchResults(words)) {
      if (only !== null && result.group !== only) continue;
      const key = result.group ?? result;
      if (!groups.has(key)) groups.set(key, []);
      groups.get(key).push(result);
    }
    const most = only === null ? MOST_IN_ONE_TEXT : MOST_RESULTS;
    const buttons = [];
    let [total, listed] = [0, 0];
    for (const [group, found] of groups) {
      total += found.length;
      if (listed >= MOST_RESULTS) continue;
      listed += Math.min(found.length, most);
      buttons.push(...found.slice(0, most).map((result) => resultButton(result, words)));
      if (only === null && found.length > most) buttons.push(moreButton(group, found.length - most));
    }
    const summary = `${count(total, "result")}${listed < total ? `, of which ${listed} are listed` : ""}`;
    results.replaceChildren(element("p.nothing", { role: "status" }, total ? summary : "Nothing found."), ...buttons);
  }

  function resultButton({ place, text, times = 1, shows }, words) {
    return element("button", { onclick: () => choose(shows) },
      element("span.muted", {}, place, times > 1 && ` \u00d7${times}`), element("code", {}, excerpt(text, words)));
  }

  function moreButton(group, hidden) {
    const onclick = (event) => {
      event.stopPropagation(); // The button is about to leave the box, as if the click were outside it.
      input.focus();
      update(group);
    };
    return element("button", { onclick }, element("span.muted", {}, group), element("span.link", {}, `${hidden.toLocaleString("en")} more`));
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
