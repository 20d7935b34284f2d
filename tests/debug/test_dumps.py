"""What a dump holds, and that writing one changes nothing else."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import Tensor

import graphsplit
from graphsplit.debug import timing
from graphsplit.debug.dump_section import write_new_counts
from graphsplit.errors import SPLIT_AROUND_IT, log_once
from graphsplit.fusion import discovery
from graphsplit.viewer import cli, schema
from graphsplit.viewer.notices import notices
from graphsplit.viewer.reader import read_run
from tests.compiled.support import restarted
from tests.support import Machine, Unguarded, accumulate, like_input, line_of, ramp, warned, wave


class Dump:
    """The only file in a folder."""

    def __init__(self, folder):
        (path,) = Path(folder).glob("run-*.jsonl")
        self.lines = [json.loads(line) for line in path.read_text("ascii").splitlines()]
        self.texts = {line["id"]: line["text"] for line in self.all("text")}
        assert cli.main(["view", str(folder), "--html", str(path.with_name("page.html"))]) == 0

    def all(self, kind):
        return [line for line in self.lines if line["kind"] == kind]

    def one(self, kind):
        (line,) = self.all(kind)
        return line


@graphsplit.split_op("dumped::mix")
def mix(x: Tensor) -> Tensor:
    return x.flip(0).sin()


@graphsplit.split_op("dumped::gated_mix")
def gated_mix(x: Tensor, gate: Tensor) -> Tensor:
    return x.flip(0).sin() * gate.sigmoid()


mix.register_fake(like_input)
gated_mix.register_fake(like_input)


@pytest.fixture
def layered():
    graphsplit.epilogue(mix, fused=gated_mix)(lambda out, gate: out * gate.sigmoid())
    return layers


@graphsplit.fusible
def layer(x):
    hidden = x.cos()
    return mix(hidden) * hidden.sigmoid()


def layers(x):
    for _ in range(3):
        x = layer(x)
    return x + 1


def test_cuts_passes_code_and_tapes(shipped, layered, tmp_path):
    shipped.check_counts(layered, [8, 8, 5, 3, 3, 4], capture_sizes=[4, 8], dump_dir=tmp_path)
    dump = Dump(tmp_path)
    assert dump.lines[0]["version"] == 1
    assert (dump.lines[0]["format"], dump.lines[0]["version"]) == (schema.FORMAT, schema.VERSION)
    graph, steps = dump.one("graph"), dump.one("steps")["steps"]
    assert (graph["name"], graph["mode"]) == ("layers", shipped.mode)
    assert dump.texts[dump.one("file")["text"]] == Path(__file__).read_text()

    assert [step.get("code", step.get("op")) for step in steps] == [0, "dumped::gated_mix"] * 3 + [
        1
    ]
    assert {step["source"] for step in steps[1::2]} == {line_of(layer, "mix(hidden)")}
    assert steps[0]["lines"] == [line_of(layer, "x.cos()")]
    assert "cos(" in dump.texts[steps[0]["fx"]]
    assert len({step["fx"] for step in steps[:6:2]}) == 1
    assert [each["op"] for each in dump.one("fusions")["fusions"]] == ["dumped::mix"] * 3
    rewrite = next(line for line in dump.all("pass") if line["name"] == "dumped::gated_mix")
    before, after = dump.texts[rewrite["before"]], dump.texts[rewrite["after"]]
    assert ["sigmoid" in before, "sigmoid" in after, "gated_mix(" in after] == [True, False, True]
    assert rewrite["scope"] == ("layer" if shipped.mode == "breakable" else None)

    assert [(t["graphs"], t["tokens"]) for t in dump.all("tape")] == [
        ("piecewise", n) for n in (8, 4)
    ]
    for tape in dump.all("tape"):
        work = [(e["kind"], e["steps"]) for e in tape["entries"] if e["steps"]]
        assert work == [(("graph", "call")[n % 2], [n]) for n in range(7)]
        assert tape["pool_bytes"] is None if shipped.device == "cpu" else tape["pool_bytes"] > 0
    assert not dump.all("timing")
    if shipped.mode == "compiled":
        assert "dumped.mix(" in dump.texts[dump.one("traced")["fx"]]
        assert ["def call(" in dump.texts[c["inductor"]] for c in dump.all("code")] == [True] * 2
        assert "__compiled_fn" in dump.texts[dump.one("bytecode")["python"]]
        assert dump.one("compiled")["seconds"] > sum(code["seconds"] for code in dump.all("code"))


def test_a_full_graph_is_one_entry_with_every_step(wrapped, tmp_path):
    def model(x):
        return ramp(ramp(x + 1) * 2) - 1

    wrapped.check(model, graphs="full", dump_dir=tmp_path)
    dump = Dump(tmp_path)
    assert [step["kind"] for step in dump.one("steps")["steps"]] == ["piece", "split"] * 2 + [
        "piece"
    ]
    assert dump.one("tape")["graphs"] == "full"
    assert [e["steps"] for e in dump.one("tape")["entries"] if e["steps"]] == [[0, 1, 2, 3, 4]]


def test_a_warm_start_dumps_the_same(device, layered, tmp_path):
    machine, dumps = Machine(device, "inductor", "compiled"), []
    machine.check(layered)
    for name in ("first", "second"):
        with restarted():
            machine.check(layered, dump_dir=tmp_path / name)
        dumps.append(Dump(tmp_path / name))
    first, second = dumps
    assert first.one("compiled")["missed"] == "it was stored without a dump"
    assert [dump.one("compiled")["warm"] for dump in dumps] == [False, True]
    assert first.texts == second.texts
    for kind in ("traced", "pass", "fusions", "steps", "bytecode"):
        assert first.all(kind) == second.all(kind) != []
    assert first.one("tape")["entries"] == second.one("tape")["entries"]


def test_timings(wrapped, tmp_path, monkeypatch):
    clock = [0]
    monkeypatch.setattr(timing.time, "perf_counter_ns", lambda: clock[0])

    def slow(x):
        clock[0] += 5000
        return x.sin()

    def model(x):
        return torch.ops.test.callback(x + 1) * 2

    with graphsplit.metadata(callback=slow):
        wrapped.check(model, calls=40, dump_dir=tmp_path, dump_timings=True)
    dump = Dump(tmp_path)
    entries, last = dump.one("tape")["entries"], dump.all("timing")[-1]
    assert last["replays"] == timing.TIMED_REPLAYS
    assert last["host_us"] == [5 * (entry["name"] == "test::callback") for entry in entries]
    if wrapped.device == "cpu":
        assert last["gpu_us"] is None
    else:
        assert all(us > 0 for us, e in zip(last["gpu_us"], entries, strict=True) if e["steps"])


def test_timings_need_a_dump():
    with pytest.raises(graphsplit.GraphsplitError, match='Set the "dump_dir"'):
        graphsplit.wrap(layers, dump_timings=True)


def test_dumping_changes_no_bit(shipped, tmp_path):
    def model(x, state):
        accumulate(torch.rand_like(x), state)
        return ramp(x * state.sum()) + torch.rand_like(x)

    def run(**options):
        with restarted() as grown:
            torch.manual_seed(1)
            fast, state = shipped.compile(model, cache_dir=False, **options), shipped.randn(4, 6)
            results = [fast(shipped.randn(4, 6), state) for _ in range(6)]
        return [*results, state, shipped.randn(1)], grown

    plain, dumped = run(), run(dump_dir=tmp_path, dump_timings=True)
    torch.testing.assert_close(plain[0], dumped[0], rtol=0, atol=0)
    assert plain[1] == dumped[1]
    assert Dump(tmp_path).all("timing")


def test_graph_breaks_and_recompiles(machine, tmp_path):
    def model(x):
        y = wave(x + 1)
        print(end="")
        return y * 2

    def looping(x):
        for _ in range(2):
            x = x + 1
            print(end="")
        return x

    fast = machine.compile(model, dump_dir=tmp_path)
    for x in (machine.randn(3), machine.randn(3).double()):
        fast(x)
    machine.compile(looping, dump_dir=tmp_path)(x)
    dump = Dump(tmp_path)
    assert [graph["name"] for graph in dump.all("graph")] == [
        *["model", "model, after a graph break"] * 2,
        "looping",
    ]
    assert [(line["source"], "print" in line["reason"]) for line in dump.all("graph_break")] == [
        (line_of(function, "print"), True) for function in (model, model, looping)
    ]
    assert [line["graph"] for line in dump.all("recompile")] == [2, 3]
    assert "dtype mismatch" in dump.all("recompile")[0]["reasons"][0]
    assert dump.all("compiled")[0]["not_stored"] == "it has a graph break"
    assert not dump.all("error")
    run = read_run(*tmp_path.glob("*.jsonl"))
    skipped = ["no graph" in str(notices(run, [graph])) for graph in run.graphs]
    assert skipped == [False] * 4 + [True]


def test_fallbacks_are_counted(wrapped, tmp_path):
    def mixing(x):
        return wave(x + 1 if len(x) == 3 else x - 1)

    fast = wrapped.compile(mixing, capture_sizes=[4], dump_dir=tmp_path)
    with warned("not padding"):
        for rows in [3, 3] + [9] * 21:
            fast(wrapped.randn(rows, 2))
    assert len(Dump(tmp_path).all("fallback")) < 21
    write_new_counts()
    last = {line["headline"]: line for line in Dump(tmp_path).all("fallback")}
    assert last["not padding"]["source"] == line_of(mixing, "len(x)")
    assert "largest capture size" in last["not capturing"]["cause"]
    assert last["not capturing"]["calls"] == 21


def test_uncaptured_code(machine, tmp_path):
    def syncing(x):
        return x[x > 0].sum() + x.sin().cos().tanh()

    machine.compile(syncing, fullgraph=True, dump_dir=tmp_path)(machine.randn(4))
    step = next(s for s in Dump(tmp_path).one("steps")["steps"] if s["kind"] == "uncaptured")
    assert (step["source"], step["fix"]) == (
        line_of(syncing, "x > 0"),
        f"keep sizes fixed, as `torch.where` does, or {SPLIT_AROUND_IT}",
    )


def test_a_model_that_raises(wrapped, tmp_path):
    def model(x):
        return wave(x) + x.new_ones(7)

    with pytest.raises(RuntimeError):
        wrapped.compile(model, dump_dir=tmp_path)(wrapped.randn(3))
    error = Dump(tmp_path).one("error")
    assert "must match the size" in error["message"] or "broadcast" in error["message"]
    assert error["source"] == line_of(model, "new_ones")


def test_an_error_is_written_once(breakable, tmp_path):
    fast = breakable.compile(lambda x: wave(x) + x.new_ones(7), dump_dir=tmp_path)
    for _ in range(3):
        with pytest.raises(RuntimeError):
            fast(breakable.randn(3))
    assert len(Dump(tmp_path).all("error")) == 1


def test_a_failed_pass(machine, tmp_path, monkeypatch):
    passes = {"fine": lambda rewriting: None, "broken": lambda rewriting: 1 / 0}
    monkeypatch.setattr(discovery, "_offers", lambda: [lambda: passes])
    with pytest.raises(graphsplit.GraphsplitError, match="the pass broken failed"):
        machine.compile(layers, dump_dir=tmp_path)(machine.randn(3))
    dump = Dump(tmp_path)
    assert dump.all("traced")
    assert [line["name"] for line in dump.all("pass")] == ["fine", "broken"]
    assert "ZeroDivisionError" in dump.texts[dump.one("error")["traceback"]]


def test_a_failure_in_inductor(device, tmp_path, monkeypatch):
    def fail(*args):
        raise RuntimeError("no compiler")

    monkeypatch.setattr("graphsplit.compiled.codegen.compile_with_inductor", fail)
    with pytest.raises(RuntimeError, match="no compiler"):
        Machine(device, "inductor").compile(layers, dump_dir=tmp_path)(torch.ones(3, device=device))
    dump = Dump(tmp_path)
    assert len(dump.one("steps")["steps"]) == 7
    assert "no compiler" in dump.one("error")["message"]


def test_a_failed_capture(breakable, tmp_path, capsys):
    hidden = Unguarded(calls=iter(range(2)))

    def model(x):
        y = wave(x + 1) * 2
        return y * y.sum().item() if next(hidden.calls) else y

    fast = breakable.compile(model, dump_dir=tmp_path)
    fast(breakable.randn(3))
    with pytest.raises(graphsplit.CaptureError):
        fast(breakable.randn(3))
    assert "waits for the device" in Dump(tmp_path).one("error")["message"]
    capsys.readouterr()
    assert cli.main(["view", str(tmp_path)]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "cannot capture" in shown
    assert "failed" not in shown.replace("a_failed_capture", "")  # Nothing was compiled.


def test_a_dump_that_cannot_be_written(wrapped, tmp_path, capsys):
    log_once.cache_clear()
    (tmp_path / "file").touch()
    wrapped.check(layers, dump_dir=tmp_path / "file" / "below", dump_timings=True)
    assert capsys.readouterr().err.count("the dump is incomplete") == 1


def test_a_folder_that_is_cleared_gets_a_new_file(breakable, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHSPLIT_DUMP_DIR", str(folder := tmp_path / "dump"))
    for _ in range(2):
        breakable.check(layers)
        assert Dump(folder).one("tape")
        shutil.rmtree(folder)
    breakable.check(layers, dump_dir=False)
    assert not folder.exists()


def test_two_ranks_share_a_folder(tmp_path):
    program = (
        "import torch, graphsplit\n"
        "fast = graphsplit.wrap(torch.nn.Tanh(), 'breakable', simulate=True)\n"
        "for _ in range(3): fast(torch.ones(3))"
    )
    environment = os.environ | {"GRAPHSPLIT_DUMP_DIR": str(tmp_path)}
    ranks = [
        subprocess.Popen([sys.executable, "-c", program], env=environment | {"RANK": rank})
        for rank in "01"
    ]
    assert [rank.wait() for rank in ranks] == [0, 0]
    found = [[*map(json.loads, path.read_text().splitlines())] for path in tmp_path.iterdir()]
    assert sorted((lines[0]["rank"], lines[-1]["kind"]) for lines in found) == [
        (0, "calls"),
        (1, "calls"),
    ]
