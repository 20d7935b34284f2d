"""The cache's files: where they go, and what becomes of damaged or shared ones."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import graphsplit
from graphsplit.compiled import piece_cache
from graphsplit.compiled.piece_cache import DiskStore
from tests.compiled.support import restarted
from tests.support import Machine, wave

PROGRAM = """
import json, sys, torch, graphsplit
from graphsplit._torch import releases
from graphsplit._torch.frames import Frame
from benchmarks.decoder import Decoder

releases.TESTED_RELEASES.append(torch.__version__)
if sys.argv[2] == "warm":
    Frame.compile = None
model = Decoder(layers=2, hidden=64, vocabulary=50, context=8).to(sys.argv[1])
fast = graphsplit.wrap(model, simulate=sys.argv[1] == "cpu")
with torch.no_grad(), graphsplit.metadata(start=0):
    for _ in range(3):
        ids = torch.randint(50, (5,), device=sys.argv[1])
        torch.testing.assert_close(fast(ids, ids), model(ids, ids), rtol=1e-4, atol=1e-4)
print(json.dumps(vars(graphsplit.stats())))
"""


def model(x):
    return wave(x + 1) * 2


def entries(folder):
    return sorted(Path(folder).rglob("*.entry"))


def work(machine, **options):
    with restarted() as grown:
        machine.check(model, **options)
    return grown.traces, grown.compiles


def test_two_processes_at_once_and_then_a_third(device, tmp_path):
    def start(kind, **variables):
        variables |= {"GRAPHSPLIT_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.Popen(
            [sys.executable, "-c", PROGRAM, device, kind],
            cwd=Path(__file__).parents[2],
            env=os.environ | variables,
            stdout=subprocess.PIPE,
        )

    def stats(process):
        output = process.communicate()[0]
        assert process.returncode == 0
        return json.loads(output)

    # On a GPU, the passes leave only their own ops in the middle piece, so it needs no compiler.
    pieces = 2 if device == "cuda" else 3
    first = [*map(stats, [start("cold", PYTHONHASHSEED=seed) for seed in "12"])]
    assert sum(each["compiles"] for each in first) >= pieces
    # On a GPU, the entries hold all that is needed. torch builds a CPU's kernels again.
    empty = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "torch")} if device == "cuda" else {}
    third = stats(start("warm", PYTHONHASHSEED="3", **empty))
    assert (third["compiles"], third["cache_hits"], third["replays"]) == (0, pieces, 1)
    assert len(entries(tmp_path / "cache")) == pieces + 1


DAMAGE = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "one bit": lambda data: data[:-40] + bytes([data[-40] ^ 1]) + data[-39:],
}


def test_damaged_entries_are_rebuilt(device, tmp_path):
    machine = Machine(device, "inductor")
    work(machine, cache_dir=tmp_path)
    for damage in DAMAGE.values():
        for path in entries(tmp_path):
            path.write_bytes(damage(path.read_bytes()))
        assert [work(machine, cache_dir=tmp_path) for _ in range(2)] == [(1, 2), (0, 0)]

    _, first, second = entries(tmp_path)
    first.write_bytes(second.read_bytes())
    for path in tmp_path.rglob("frame-*/*"):
        DiskStore(str(tmp_path)).write(path.parent.name, path.stem, b"whole, but no pickle")
    assert [work(machine, cache_dir=tmp_path) for _ in range(2)] == [(1, 1), (0, 0)]


def test_a_reader_never_sees_half_an_entry(tmp_path):
    shared, versions = DiskStore(str(tmp_path)), [bytes([n]) * 200_000 for n in range(4)]
    shared.write("key", "variant", versions[0])

    def write(data):
        for _ in range(20):
            shared.write("key", "variant", data)

    writers = [threading.Thread(target=write, args=[data]) for data in versions]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        ((_, data),) = shared.variants("key")
        assert data in versions
    assert [path.name for path in (tmp_path / "v1" / "key").iterdir()] == ["variant.entry"]


def test_the_least_recently_used_entries_go(tmp_path, monkeypatch):
    monkeypatch.setattr(piece_cache, "MAX_BYTES", 3500)
    limited = DiskStore(str(tmp_path))
    for age, key in enumerate("abc"):
        limited.write(key, "variant", bytes(1000))
        os.utime(entries(tmp_path)[-1], (age, age))
    (theirs := tmp_path / "v1" / "b" / "notes.txt").write_text("kept")
    limited.note_use(entries(tmp_path)[0])
    limited.write("d", "variant", bytes(1000))
    assert [path.parent.name for path in entries(tmp_path)] == ["a", "c", "d"]
    assert theirs.exists()

    monkeypatch.setattr(piece_cache, "MAX_VARIANTS", 2)
    for variant in "xyz":
        limited.write("e", variant, b"")
    assert len([*limited.variants("e")]) == 2


def test_where_the_cache_is(machine, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("GRAPHSPLIT_CACHE_DIR", str(tmp_path / "variable"))
    work(machine, cache_dir=False)
    with torch.compiler.config.patch(force_disable_caches=True):
        work(machine)
    assert not entries(tmp_path)
    work(machine, cache_dir=tmp_path / "option")
    work(machine)
    monkeypatch.delenv("GRAPHSPLIT_CACHE_DIR")
    work(machine)
    folders = [path.relative_to(tmp_path).parts[0] for path in entries(tmp_path)]
    assert folders == ["graphsplit", "option", "variable"]


def test_a_cache_that_cannot_be_written_costs_only_the_warm_start(machine, tmp_path, capsys):
    (tmp_path / "file").touch()
    assert [work(machine, cache_dir=tmp_path / "file" / "below") for _ in range(2)] == [(1, 0)] * 2
    assert capsys.readouterr().err.count("cannot write to the cache") == 1


@pytest.mark.parametrize("option", ["cache_dir", "dump_dir"])
def test_bad_folders(option):
    with pytest.raises(graphsplit.GraphsplitError, match=f"{option} must be a folder, but .* file"):
        graphsplit.wrap(model, **{option: __file__})
    for value in (True, "", 3, b"bytes"):
        with pytest.raises(graphsplit.GraphsplitError, match="the path of a folder, or False"):
            graphsplit.wrap(model, **{option: value})
