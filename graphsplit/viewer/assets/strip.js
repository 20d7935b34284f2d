// A tape as lanes of blocks. Host and GPU share one scale, and each lane lays its times end to end.

const NARROWEST_LABEL = 44;
const MOST_ZOOM = 256;
// Without times, graphs and calls are drawn alike, and the rest thinner.
const UNTIMED_WIDTHS = { graph: 4, call: 4, copy: 1, other: 1 };

function lanesOf(tape) {
  if (!tape.host || !(tape.hostTotal || tape.gpuTotal)) {
    const widths = tape.entries.map(([kind]) => UNTIMED_WIDTHS[kind]);
    return [{ name: "order", total: widths.reduce((sum, width) => sum + width, 0), widths, timed: false }];
  }
  const lanes = [{ name: "host", total: tape.hostTotal, widths: tape.host, timed: true }];
  if (tape.gpu) lanes.push({ name: "GPU", total: tape.gpuTotal, widths: tape.gpu, timed: true });
  return lanes;
}

const entryName = (entry) => (entry.steps.length ? entry.group : entry.name);

function blockStyle(graph, entry) {
  const uncaptured = entry.kind === "call" && graph.steps[entry.steps[0]]?.kind === "uncaptured";
  return uncaptured ? "uncaptured" : entry.kind;
}

// `pixels` is about how wide the longest lane will be.
function drawLanes(graph, tape, pixels) {
  const lanes = lanesOf(tape);
  const longest = Math.max(...lanes.map((lane) => lane.total));
  return lanes.map((lane) => {
    const made = element("div.lane", { "data-lane": lane.name });
    let start = 0;
    lane.widths.forEach((width, position) => {
      const entry = entryAt(tape, position);
      const share = width / longest;
      const block = document.createElement("div");
      block.className = `block ${blockStyle(graph, entry)}${share * pixels > 4 ? " wide" : ""}`;
      block.style.left = `${start * 100}%`;
      block.style.width = `${share * 100}%`;
      if (share * pixels > NARROWEST_LABEL) block.textContent = entryName(entry).split("::").pop();
      made.append(block);
      start += share;
    });
    return made;
  });
}

function describeEntry(tape, position) {
  const entry = entryAt(tape, position);
  return [`${entryName(entry)} (${entry.kind} entry, ${position + 1} of ${tape.entries.length})`, ...entryTimes(tape, position)].join(" \u00b7 ");
}

class Strip {
  constructor(graph, tape, onSelect) {
    Object.assign(this, { graph, tape, onSelect, zoom: 1, selected: null, lanes: [] });
    this.track = element("div.track");
    this.scroller = element("div.scroller", {
      tabindex: 0,
      role: "slider",
      "aria-label": "Tape entries",
      "aria-valuemin": 1,
      "aria-valuemax": tape.entries.length,
      onclick: (event) => this.pointAt(event, onSelect),
      onmousemove: (event) => this.pointAt(event, (at) => (event.target.title = describeEntry(tape, at))),
      onkeydown: (event) => this.press(event),
    }, this.track);
    const names = lanesOf(tape).map((lane) =>
      element("div", {}, lane.name, lane.timed && element("b", {}, micros(lane.total))));
    this.element = element("div.strip", {}, element("div.lane-names", {}, names), this.scroller);
    this.draw();
  }

  draw() {
    this.track.style.width = `${this.zoom * 100}%`;
    this.lanes = drawLanes(this.graph, this.tape, (this.scroller.clientWidth || innerWidth - 150) * this.zoom);
    this.track.replaceChildren(...this.lanes);
  }

  zoomBy(factor) {
    this.zoom = Math.min(Math.max(this.zoom * factor, 1), MOST_ZOOM);
    this.draw();
    this.mark(this.selected);
  }

  // Marks an entry, and more lightly the other entries that run the same thing.
  mark(selected) {
    this.selected = selected;
    const group = selected === null ? null : this.tape.entries[selected][2];
    for (const lane of this.lanes) {
      [...lane.children].forEach((block, position) => {
        block.classList.toggle("selected", position === selected);
        block.classList.toggle("twin", this.tape.entries[position][2] === group);
      });
    }
    if (selected === null) return;
    this.scroller.setAttribute("aria-valuenow", selected + 1);
    this.scroller.setAttribute("aria-valuetext", describeEntry(this.tape, selected));
    if (this.zoom === 1) return;
    const { scrollLeft, clientWidth } = this.scroller;
    const left = this.lanes[0].children[selected].offsetLeft;
    if (left < scrollLeft || left > scrollLeft + clientWidth - NARROWEST_LABEL) {
      this.scroller.scrollLeft = left - clientWidth / 2;
    }
  }

  pointAt({ target }, act) {
    if (target.classList.contains("block")) act([...target.parentNode.children].indexOf(target));
  }

  press(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const last = this.tape.entries.length - 1;
    const now = this.selected ?? -1;
    const position = { ArrowLeft: now - 1, ArrowRight: now + 1, Home: 0, End: last }[event.key];
    const factor = { "+": 2, "=": 2, "-": 0.5 }[event.key];
    if (position !== undefined && last >= 0) this.onSelect(Math.min(Math.max(position, 0), last), true);
    else if (factor) this.zoomBy(factor);
    else return;
    event.preventDefault();
  }
}

function legend() {
  const names = { graph: "graph replay", call: "eager call", uncaptured: "uncaptured", copy: "copy", other: "other" };
  return element("span.legend", {}, Object.entries(names).map(([style, name]) =>
    element("span", {}, element(`i.${style}`), name)));
}
