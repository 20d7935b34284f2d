// Code with line numbers. Lines are made in chunks as they come into view, so length costs nothing.

const LINE_HEIGHT = 18; // As in the style sheet. A line that wraps is higher.
const CHUNK_LINES = 100;
const LINES_ABOVE_A_RESULT = 3;
// A traced graph's signature is one line with every parameter on it.
const MOST_TO_HIGHLIGHT = 1000;

const TOKEN = new RegExp(
  [
    /(?<comment>#.*|^\s*\/\/.*)/,
    /(?<string>"[^"]*"|'[^']*')/,
    /(?<keyword>\b(?:and|as|assert|auto|class|const|def|del|elif|else|for|from|if|import|in|is|lambda|not|or|raise|return|void|while|with|yield|None|True|False)\b)/,
    /(?<callee>\b[A-Za-z_]\w*(?=\())/,
    /(?<literal>\b\d[\w.]*)/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);

function highlighted(line) {
  const parts = [];
  let end = 0;
  for (const match of line.slice(0, MOST_TO_HIGHLIGHT).matchAll(TOKEN)) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name] !== undefined);
    parts.push(line.slice(end, match.index), element(`span.${kind}`, {}, match[0]));
    end = match.index + match[0].length;
  }
  return [...parts, line.slice(end)];
}

const splitLines = (text) => text.replace(/\n$/, "").split(/\r?\n/);

// A row is { text, number, style }. `shown` is the position of the row that starts at the top.
function listing(label, rows, shown = 0) {
  const body = element("div.lines");
  for (let start = 0; start < rows.length; start += CHUNK_LINES) {
    const own = rows.slice(start, start + CHUNK_LINES);
    const chunk = element("div");
    const fill = () => chunk.append(...own.map(listingLine));
    chunk.style.minHeight = `${own.length * LINE_HEIGHT}px`;
    if (Math.abs(start - shown) <= CHUNK_LINES) fill();
    else whenVisible(chunk, fill);
    body.append(chunk);
  }
  const made = element("div.listing", { tabindex: 0, role: "region", "aria-label": label }, body);
  // It has no size until the caller has placed it.
  const top = body.children[Math.floor(shown / CHUNK_LINES)]?.children[shown % CHUNK_LINES];
  if (shown && top) queueMicrotask(() => (made.scrollTop = top.offsetTop));
  return made;
}

function listingLine({ text, number, style }) {
  const parts = style === "heading" ? text : highlighted(text);
  return element(style ? `div.line.${style}` : "div.line", { "data-number": number ?? "" }, element("span", {}, parts));
}

// Lists the string at `position`. If it holds a search result, that line is marked and shown.
// Otherwise the first line that matches `start` is shown, to skip what is alike in every piece.
function codeListing(label, position, start) {
  const found = state.target?.string === position ? state.target.line ?? null : null;
  const rows = splitLines(string(position)).map((text, index) => (
    { text, number: index + 1, style: index === found ? "found" : null }
  ));
  const shown = found === null ? rows.findIndex((row) => start.test(row.text)) : found - LINES_ABOVE_A_RESULT;
  return listing(label, rows, Math.max(shown, 0));
}

function pane(title, body) {
  return element("section.pane", {}, element("h3", {}, title), body);
}

function codePane(title, position, otherwise, start = /^/) {
  return pane(title, position === null ? nothing(otherwise) : codeListing(title, position, start));
}

const SOURCE_CONTEXT = 2;

// The given lines of the user's files, each with a few lines around it.
function sourceListing(sources) {
  const marked = new Map();
  for (const [path, number] of sources.map(pathAndLine)) {
    if (!marked.has(path)) marked.set(path, new Set());
    if (number !== null) marked.get(path).add(number);
  }
  const rows = [...marked].flatMap(([path, numbers]) => fileRows(path, numbers));
  return rows.length ? listing("Source", rows) : nothing("No source line is known.");
}

function fileRows(path, numbers) {
  const sorted = [...numbers].sort((a, b) => a - b);
  const lines = files.has(path) ? splitLines(string(files.get(path))) : null;
  if (!lines) return [{ text: `${short(path)}:${sorted.join(", ")} (not in the dump)`, style: "heading" }];
  const rows = [];
  let next = 0;
  for (const mark of sorted) {
    const first = Math.max(mark - SOURCE_CONTEXT, 1);
    if (first > next + 1 || !next) {
      rows.push({ text: `${short(path)}:${mark}`, style: "heading" });
      next = first;
    }
    for (; next <= Math.min(mark + SOURCE_CONTEXT, lines.length); next++) {
      rows.push({ text: lines[next - 1], number: next, style: numbers.has(next) ? "marked" : "around" });
    }
  }
  return rows;
}

const DIFF_STYLES = { "+": "added", "-": "removed", " ": "around" };

const hunkHeading = ({ line, times }) =>
  `${line ? `line ${line}` : "this one"}${times > 1 ? `, and ${times - 1} more like it` : ""}`;

function diffListing(label, hunks, found) {
  const rows = hunks.flatMap((hunk) => [
    ...(hunk.line || hunk.times > 1 ? [{ text: hunkHeading(hunk), style: "heading" }] : []),
    ...hunk.lines.map((line) => ({ text: line.slice(1), number: line[0], style: DIFF_STYLES[line[0]] })),
  ]);
  const shown = found ? rows.findIndex((row) => row.text.toLowerCase().includes(found)) : 0;
  return listing(label, rows, Math.max(shown - LINES_ABOVE_A_RESULT, 0));
}
