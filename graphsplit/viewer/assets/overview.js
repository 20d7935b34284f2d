// The tabs that cover the whole run: "Overview", and "Diff" if the page was made with --diff.

function overviewTab() {
  return element("div.stack", {},
    element("h2.verdict", {}, content.run.verdict),
    content.warnings.map((warning) => element("div.notice.warning", {}, warning)),
    content.notices.map(noticeCard),
    runCostCard());
}

function noticeCard(notice, position) {
  const place = [notice.graphs, notice.times > 1 && `\u00d7${notice.times}`].filter(Boolean).join(", ");
  const isFound = state.target?.notice === position;
  const made = element(`section.notice.${notice.level}`, { "aria-current": isFound ? "true" : null },
    element("p", {}, element("b", {}, notice.title), element("span.muted", {}, ` ${place} `), notice.cause),
    notice.source && element("p", {}, sourceLink(notice.source), " ", element("code", {}, notice.code)),
    notice.fix && element("p", {}, element("strong", {}, "Fix: "), notice.fix),
    notice.detail && element("details", {},
      element("summary.muted", {}, notice.level === "error" ? "Traceback" : "What Dynamo says"),
      element("pre", {}, notice.detail)));
  if (isFound) queueMicrotask(() => made.scrollIntoView({ block: "nearest" }));
  return made;
}

// A link to a line in the "Files" tab, or only its name if the dump lacks the file.
function sourceLink(source) {
  const [path, number] = pathAndLine(source ?? "");
  if (!files.has(path) || number === null) return element("span", { title: source }, short(source));
  const target = { file: [...files.keys()].indexOf(path), string: files.get(path), line: number - 1 };
  return link(short(source), { tab: "Files", target }, source);
}

function link(words, changes, title = null) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    show(changes);
  };
  return element("a", { href: addressOf(stateWith(changes)), title, onclick }, words);
}

function runCostCard() {
  const { costs, missingTimes } = content;
  if (!costs.length) return missingTimes && nothing(missingTimes);
  const onGpu = costs.some((cost) => cost.gpu_us !== null);
  const rows = costs.map((cost) => {
    const graph = content.graphs[cost.graph];
    const bar = element(`div.share.${cost.kind}`);
    bar.style.width = `${100 * cost.share}%`;
    return [
      cost.step === null ? cost.label : link(cost.label, { graph, tab: "Pieces", step: cost.step, entry: null }),
      sourceLink(graph.steps[cost.step]?.source),
      cost.count.toLocaleString("en"),
      micros(cost.host_us),
      ...(onGpu ? [micros(cost.gpu_us)] : []),
      `${Math.round(100 * cost.share)}%`,
      bar,
    ];
  });
  return element("div.card.costs", {},
    element("h2", {}, "Time in all replays"),
    table(["what", "at", ">runs", ">host", ...(onGpu ? [">GPU"] : []), ">share", ""], rows),
    missingTimes && nothing(missingTimes));
}

const TREND_STYLES = { better: "good", worse: "warning", noise: "muted", "": "plain" };

function diffTab() {
  const { verdict, facts, graphs } = content.diff;
  const row = ({ kind, what, before, after, change, trend }) =>
    [kind, what, before, after, element(`span.${TREND_STYLES[trend]}`, {}, change)];
  return element("div.stack", {},
    element("h2.verdict", {}, verdict),
    element("pre.muted", {}, facts.join("\n")),
    graphs.map((graph) => element("section.card.pass", {},
      element("h2", {}, graph.title),
      graph.code.map(([title, hunks]) => [element("h3.muted", {}, title), diffListing(title, hunks)]),
      graph.rows.length > 0 && table(["what", "", ">before", ">after", ">change"], graph.rows.map(row)))));
}
