"""Dumps written straight to the format, so that the viewer's tests compile nothing."""

import json
from pathlib import Path

FROZEN = Path(__file__).parent / "version1"
GOLDEN = Path(__file__).parent / "golden"
ON_GPU = Path(__file__).parent / "gpu"
"""Fifty calls of the model in that dump, compiled and timed on an H200 with torch 2.11."""

SOURCE = "\n".join(f"x = step_{line}(x)" for line in range(1, 61))

# Each would act if it were read as markup, as HTML or by a terminal.
AWKWARD = (
    "[red]a[/b] </script><!--<script><img src=x onerror=document.title='run'> "
    "\x1b[31m\x9b2J\x07 \u2028\ud800\u202e \u00e9 {style} \\"
)


class Lines(list):
    """The lines of one run."""

    def __init__(self, started="2026-01-02T03:04:05+00:00", rank=None):
        header = {"kind": "header", "format": "graphsplit-dump", "version": 1, "started": started}
        process = {"pid": 7, "rank": rank, "command": "serve.py", "versions": {"torch": "2.11.0"}}
        super().__init__([header | process])
        self._texts = {}

    def add(self, kind, **fields):
        self.append({"kind": kind, **fields})

    def text(self, text):
        if text not in self._texts:
            self._texts[text] = f"t{len(self._texts)}"
            self.add("text", id=self._texts[text], text=text)
        return self._texts[text]

    def first(self, kind):
        return next(line for line in self if line["kind"] == kind)

    def write(self, folder, name="a"):
        folder.mkdir(exist_ok=True)
        path = folder / f"run-{name}.jsonl"
        path.write_text("".join(json.dumps(line) + "\n" for line in self))
        return path


def model(layers=48, sizes=11, *, fused=True, activation="silu", slowdown=1, folder="/app", **run):
    """Three linear layers to one of attention, with an extra op in the second layer.

    One graph has a piecewise and a full tape for each size, and another a tape for one token.
    """
    lines = Lines(**run)
    path = f"{folder}/model.py"
    lines.add("file", path=path, text=lines.text(SOURCE))
    attention = "demo::gated" if fused else "demo::attention"
    cuts = [attention if layer % 4 == 3 else "demo::linear" for layer in range(layers)]
    cuts.insert(1, "demo::lookup")
    for graph, tokens in enumerate([[2**power for power in range(1, sizes + 1)], [1]]):
        options = {"passes": None if fused else []}
        where = {"name": "Model.forward", "source": f"{path}:1"}
        lines.add("graph", id=graph, mode="compiled", options=options, **where)
        if graph:
            lines.add("recompile", graph=graph, reasons=["2 <= ids.size()[0]"])
        _add_passes(lines, graph, layers, path, fused)
        steps = _add_steps(lines, graph, cuts, path, activation)
        python, disassembly = lines.text("return __compiled_fn(ids)"), lines.text("LOAD_FAST ids")
        lines.add("bytecode", graph=graph, python=python, disassembly=disassembly)
        lines.add("compiled", graph=graph, seconds=12.5, warm=bool(graph), not_stored=None)
        for kind in ("piecewise",) if graph else ("piecewise", "full"):
            for count in tokens:
                _add_tape(lines, graph, kind, count, steps, slowdown)
        attributes = lines.text("self = Model\nself.scale = 0.5\n")
        lines.add("model", graph=graph, attributes=attributes, bodies=[])
        tapes = [line["id"] for line in lines if line["kind"] == "tape" and line["graph"] == graph]
        replays = [{"tape": tape, "count": 8} for tape in tapes]
        lines.add("calls", graph=graph, calls=10 * len(tapes), replays=replays)
    return lines


def _add_passes(lines, graph, layers, path, fused):
    def traced(gate):
        body = [f"y_{n}_{i} = mix(y_{n}_{i - 1})" for n in range(layers) for i in range(1, 63)]
        for layer in range(3, layers, 4):
            body[layer * 62] = f"out_{layer} = {gate.format(layer)}"
        return lines.text("\n".join([*body, "return last_line"]))

    before = traced("attention(q_{0}) * gate_{0}.sigmoid()")
    lines.add("traced", graph=graph, fx=before)
    if fused:
        after = traced("gated(q_{0}, gate_{0})")
        lines.add("pass", graph=graph, name="gate", scope=None, before=before, after=after)
        lines.add("pass", graph=graph, name="idle", scope=None, before=after, after=after)
        fusion = {"name": "gate", "op": "demo::attention", "source": f"{path}:30"}
        miss = {"name": "idle", "op": "demo::linear", "source": None, "reason": "another eps"}
        lines.add("fusions", graph=graph, fusions=[fusion] * (layers // 4), near_misses=[miss])


def _add_steps(lines, graph, cuts, path, activation):
    """Pieces are twins where the same ops come before and after them."""
    steps, codes = [], {}
    for before, after in zip([None, *cuts], [*cuts, None], strict=True):
        code = codes.setdefault((before, after), len(codes))
        source = f"{path}:{10 + code}"
        call = activation if code == 3 else "relu"
        fx = lines.text(f"input_0: f32[s0]\nout_{code} = aten.{call}(input_0)  # {source}")
        piece = {"code": code, "ops": 20 + code, "source": source, "lines": [source], "fx": fx}
        steps.append({"kind": "piece", **piece})
        if after:
            steps.append({"kind": "split", "op": after, "source": f"{path}:{len(after) + 30}"})
    lines.add("steps", graph=graph, device="cuda:0", steps=steps)
    for code in codes.values():
        inductor = lines.text(f"# kernel path: {path}\ndef triton_fused_{code}(): ...")
        lines.add("code", graph=graph, code=code, inductor=inductor, seconds=0.5, cached=False)
    return steps


_HOST_US = {"graph": 4, "call": 80, "copy": 6}
_GPU_US = {"graph": 60, "call": 20, "copy": 2}


def _add_tape(lines, graph, kind, tokens, steps, slowdown):
    entries = [{"kind": "copy", "name": "input", "steps": []}]
    if kind == "full":
        entries.append({"kind": "graph", "name": "graph", "steps": list(range(len(steps)))})
    for place, step in enumerate(steps if kind == "piecewise" else []):
        if step["kind"] == "piece":
            entries.append({"kind": "graph", "name": "graph", "steps": [place]})
        else:
            entries.append({"kind": "call", "name": step["op"], "steps": [place]})
            entries.append({"kind": "copy", "name": "result", "steps": []})
    tape = sum(line["kind"] == "tape" for line in lines)
    shapes = {"graphs": kind, "tokens": tokens, "inputs": f"int64[{tokens}]"}
    lines.add(
        "tape", graph=graph, id=tape, seconds=0.1, pool_bytes=2**26, entries=entries, **shapes
    )
    host, gpu = ([us[entry["kind"]] * slowdown for entry in entries] for us in (_HOST_US, _GPU_US))
    lines.add("timing", graph=graph, tape=tape, replays=8, host_us=host, gpu_us=gpu)


def troubled(layers=4):
    """The model, and a third graph in which everything goes wrong."""
    lines = model(layers, sizes=1)
    lines.add("graph", id=2, mode="breakable", name="sample", source=None, options={})
    why = {
        "cause": "it waits for the device.",
        "fix": "keep a tensor.",
        "source": "/app/model.py:5",
    }
    lines.add("steps", graph=2, device="cpu", steps=[{"kind": "uncaptured", "op": "item", **why}])
    lines.add("graph_break", graph=2, reason="print is a builtin\nHint: log.", source=None)
    lines.add("error", graph=2, message="out of memory", traceback=lines.text("Traceback: here"))
    lines.add("compiled", graph=2, seconds=1, warm=False, not_stored="it has a graph break")
    for calls in (1, 5):
        why = {"cause": "rows are mixed.", "fix": "mark the op.", "source": "/app/model.py:6"}
        lines.add("fallback", graph=2, headline="not padding", calls=calls, **why)
    return lines


def awkward():
    """`troubled`, with `AWKWARD` in every string that is the user's."""
    fixed = {"kind", "format", "started", "id", "mode", "fx", "before", "after", "inductor"}
    fixed |= {"python", "disassembly", "traceback", "attributes"}

    def marked(value):
        if isinstance(value, dict):
            kept = fixed | ({"text"} if value.get("kind") == "file" else set())
            return {name: item if name in kept else marked(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(marked, value))
        return AWKWARD.replace("/", "|") + value + AWKWARD if isinstance(value, str) else value

    lines = troubled()
    lines[:] = map(marked, lines)
    return lines
