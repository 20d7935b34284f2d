"""Folders of runs, and dumps that are missing, damaged, newer or older."""

import codecs
import copy
import json
import random

import pytest

from graphsplit.viewer.reader import read_run
from tests.viewer import samples


def test_version_1_opens_whole(view):
    (file,) = samples.FROZEN.iterdir()
    run = read_run(file)
    for part in vars(run.graphs[0]).keys() - {
        "calls",
        "warm_up_calls",
        "attributes",
        "bodies",
    }:  # Added since.
        assert any(getattr(graph, part) for graph in run.graphs), part
    assert "def layer(x):" in run.files["/app/model.py"]
    result = view(samples.FROZEN, "--json")
    compiled, breakable, *_ = result.json["graphs"]
    for graph in (compiled, breakable):
        cuts = [(each["op"], each["count"]) for each in graph["split_points"]]
        assert cuts == [("demo::gated", 3), ("demo::attention", 1)]
        assert graph["tapes"][0]["host_us"] > 0
    assert result.err == ""
    for graph in run.graphs:
        assert graph.name in view(file, "--graph", graph.id).out
        for code, twins in graph.twins.items():
            assert twins[0].fx.strip() in view(file, "--graph", graph.id, "--piece", code).out


def test_equal_runs_fold_and_the_newest_is_shown(view, tmp_path):
    old = samples.model(4, fused=False, started="2026-01-01T00:00:00").write(tmp_path, "old")
    for rank in range(3):
        started = f"2026-01-02T00:00:0{3 - rank}+00:00"
        samples.model(4, rank=rank, started=started, slowdown=rank + 1).write(tmp_path, rank)
    samples.Lines(started="2026-01-03T00:00:00Z").write(tmp_path, "idle")
    (tmp_path / "notes.txt").write_text("not a run")
    rows = view(tmp_path).rows
    rows = rows[next(n for n, row in enumerate(rows) if row.startswith("run-")) :]
    assert rows[0].startswith("run-0.jsonl (rank 0)")
    assert rows[1] == "The same in 2 other runs: run-1.jsonl (rank 1) and 1 more"
    assert rows[2].startswith("Different: run-old.jsonl and 1 more.")
    assert view(old, "--json").json["graphs"][0]["fusions"] == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "holds no dump"),
        (b"", "is empty"),
        (b'{"kind": "head', "damaged at line 1: it is not valid JSON"),
        (b"\x80\xff\x00\n", "damaged at line 1"),
        pytest.param(b"[" * 100_000, "damaged at line 1", id="deep"),
        (b"[]\n", "a JSON object was expected"),
        (b'{"prompt": "hi"}\n', "not the header of a graphsplit dump"),
        (b'{"format": "graphsplit-dump", "version": 2}', "reads up to 1\nFix: upgrade graphsplit"),
        (json.dumps(samples.Lines()[0]).encode(), "holds no graphs"),
    ],
)
def test_no_usable_dump(view, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "run-a.jsonl").write_bytes(content)
    result = view(tmp_path, status=1)
    assert cause in result.err
    assert "\nFix: " in result.err
    assert result.out == ""


def test_missing_folder(view, tmp_path):
    assert r"no\x1b does not exist" in view(tmp_path / "no\x1b", status=1).err
    assert "does not exist" in view(samples.FROZEN, "--diff", tmp_path / "no", status=1).err


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("header", {"started": "noon"}, '"started" should be an ISO 8601 time'),
        ("graph", {"name": 5}, '"name" should be a string'),
        ("graph", {"id": 1}, "refers to graph 0, which no earlier line holds"),
        ("traced", {"fx": "gone"}, "refers to text 'gone'"),
        ("compiled", {"seconds": float("nan")}, '"seconds" should be a number'),
        ("steps", {"steps": [{"kind": "split", "op": "a"}]}, "tape 0 runs step 10"),
        ("timing", {"tape": 99}, "refers to tape 99"),
        ("timing", {"gpu_us": [1]}, "one time for each entry"),
    ],
)
def test_valid_json_that_breaks_the_format(view, tmp_path, kind, change, cause):
    lines = samples.model(4, sizes=1)
    lines.first(kind).update(change)
    assert cause in view(lines.write(tmp_path), status=1).err


def _slots(value):
    for key in value.keys() if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _slots(value[key])


def test_random_damage_gives_a_view_or_a_message(view, tmp_path):
    chance, whole = random.Random(0), samples.troubled(layers=2)
    intact = whole.write(tmp_path / "intact")
    strange = [None, True, -1, 0, 3, 0.5, 1e999, 10**30, "", "x:0", [], [[]], {}]
    statuses = set()
    for _ in range(100):
        lines = copy.deepcopy(whole)
        holder, key = chance.choice(list(_slots(lines)))
        if chance.random() < 0.3:
            del holder[key]
        else:
            holder[key] = chance.choice(strange)
        dump, page = lines.write(tmp_path), tmp_path / "page.html"
        for flags in ([], ["--graph", 0], ["--piece", 0], ["--diff", intact], ["--html", page]):
            result = view(dump, *flags, status=None)
            assert result.status == 0 or "\nFix: " in result.err
            statuses.add(result.status)
    assert statuses == {0, 1}


def test_a_graph_may_lack_any_line(view, tmp_path):
    whole = samples.troubled()
    for kind in {line["kind"] for line in whole if "graph" in line}:
        lines = copy.copy(whole)
        dropped = {kind, "timing"} if kind == "tape" else {kind}
        lines[:] = [line for line in whole if line["kind"] not in dropped]
        assert "Model.forward" in view(lines.write(tmp_path)).out


def test_half_written_last_line(view, tmp_path):
    dump = samples.model(4).write(tmp_path)
    dump.write_bytes(dump.read_bytes()[:-20])
    result = view(tmp_path, "--json")
    assert "half written" in result.err
    assert result.json["graphs"][1]["tapes"][0]["replays"] is None


def test_damaged_file_among_others(view, tmp_path):
    damaged = samples.model(4).write(tmp_path, "damaged")
    damaged.write_bytes(damaged.read_bytes().replace(b'"traced"', b'"tra', 1))
    assert "damaged at line 6" in view(tmp_path, status=1).err
    samples.model(4).write(tmp_path, "whole")
    result = view(tmp_path)
    assert "\nrun-whole.jsonl" in result.out
    assert "warning" in result.err
    assert "run-damaged.jsonl" in result.err


def test_bom_crlf_and_later_additions_change_nothing(view, tmp_path):
    lines = samples.troubled()
    expected = view(lines.write(tmp_path), "--json")
    lines.add("added later", graph=99)
    lines.first("tape")["added later"] = [1]
    dump = lines.write(tmp_path)
    dump.write_bytes(codecs.BOM_UTF8 + dump.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert view(dump, "--json") == expected
