"""The overview, the details and the summary."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.viewer import samples

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("layers", "repeats"), [(48, "x11"), (480, "x119")])
def test_overview_fits_one_screen(view, tmp_path, layers, repeats):
    result = view(samples.model(layers).write(tmp_path).parent)
    lines = result.out.splitlines()
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 100
    assert result.out.count(repeats) == 1
    assert "cuts in graphs 0, 1" in result.out


def test_overview_answers_the_questions(view, tmp_path):
    rows = view(samples.model().write(tmp_path)).rows
    assert rows[0].startswith(
        "80% of calls replayed (184 of 230). The rest were warm-up. Most time"
    )
    assert any(row.endswith("torch 2.11.0, pool 64.0 MiB") for row in rows)
    for row in (
        "0 compiled Model.forward model.py:1 49 50 7 12.5 s cold",
        "1 compiled Model.forward model.py:1 49 50 7 12.5 s warm",
        "recompiled (graph 1): a guard failed: 2 <= ids.size()[0]",
        "piece 1 21 model.py:11 demo::lookup model.py:42",
        "gate 12 demo::attention model.py:30",
        "idle 1 near miss at demo::linear: another eps",
        "11 piecewise 0 2 to 2048 149 1.1 s 4.42 ms 4.08 ms",
        "demo::linear 3,456 276 ms 69.1 ms 40% ========",
    ):
        assert row in rows


def test_overview_shows_what_went_wrong(view, tmp_path):
    rows = view(samples.troubled().write(tmp_path)).rows
    assert "Largest obstacle (error): out of memory" in " ".join(rows[:2])
    first = rows.index("error (graph 2): out of memory")
    assert rows[first + 1 : first + 13] == [
        "not padding (graph 2, x5): rows are mixed.",
        "/app/model.py:6",
        "x = step_6(x)",
        "Fix: mark the op.",
        "automatic cut (graph 2): it waits for the device.",
        "/app/model.py:5",
        "x = step_5(x)",
        "Fix: keep a tensor.",
        "graph break (graph 2): it prints or logs, which Dynamo cannot trace.",
        "Fix: remove the line, or move this line and the code that depends on it into a "
        "function that",
        'returns new tensors, and name that in the "split_ops" option.',
        "recompiled (graph 1): a guard failed: 2 <= ids.size()[0]",
    ]


@pytest.mark.parametrize("columns", [50, 80])
@pytest.mark.parametrize("flags", ["", "--graph 0", "--diff"])
def test_a_narrow_terminal_breaks_no_name(view, tmp_path, monkeypatch, flags, columns):
    samples.model(8, 1, fused=False, started="2026-01-01").write(tmp_path, "before")
    file = samples.model(8, 1).write(tmp_path)
    op = "aten::scaled_dot_product_attention"
    file.write_text(
        file.read_text().replace("demo::gated", op).replace("model.py", "modeling_llama.py")
    )
    monkeypatch.setenv("COLUMNS", "1000")
    whole = set(view(tmp_path, *flags.split()).out.split())
    monkeypatch.setenv("COLUMNS", str(columns))
    out = view(tmp_path, *flags.split()).out
    assert op in out.split()
    assert set(out.split()) <= whole
    assert max(map(len, out.splitlines())) <= columns


def test_steps_that_never_repeat_are_cut_off_in_the_overview_only(view, tmp_path):
    lines = samples.model(sizes=1)
    for place, step in enumerate(lines.first("steps")["steps"][::2]):
        step["code"] = place
    dump = lines.write(tmp_path)
    assert "26 more rows" in view(dump).rows
    assert "piece 49" in view(dump, "--graph", 0).out


def test_graph(view, tmp_path):
    dump = samples.troubled(layers=12).write(tmp_path)
    rows = view(dump, "--graph", 0).rows
    for row in (
        "@@ line 185, and 2 more like it",
        "-out_3 = attention(q_3) * gate_3.sigmoid()",
        "+out_3 = gated(q_3, gate_3)",
        "Pass idle: no change",
        "1 full 2 tokens 1 0 1 8 100 ms 64.0 MiB 10 us 62 us",
        "return __compiled_fn(ids)",
    ):
        assert row in rows
    assert {"Traceback: here", "Hint: log."} <= set(view(dump, "--graph", 2).rows)


def test_piece(view, tmp_path):
    dump = samples.model(8, sizes=1).write(tmp_path)
    rows = view(dump, "--piece", 3).rows
    assert rows[:2] == [
        "piece 3 of graph 0: 23 ops, compiled in 500 ms",
        "3 twins, at steps 6, 12, 14. This is the first.",
    ]
    for row in (
        "0 2 tokens 4.0 us 12 us 60 us 180 us",
        "13 x = step_13(x)",
        "out_3 = aten.silu(input_0) # /app/model.py:13",
        "def triton_fused_3(): ...",
    ):
        assert row in rows
    assert view(dump, "--piece", 3, "--graph", 1).out.startswith("piece 3 of graph 1")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--piece 9", "has no piece 9\nFix: give one of 0, 1, 2, 3, 4, 5."),
        ("--graph 9", "has no graph 9\nFix: give one of 0, 1, 2."),
        ("--graph 2 --piece 0", "graph 2 has no piece 0\nFix: leave out --piece"),
    ],
)
def test_unknown_numbers(view, tmp_path, flags, message):
    assert message in view(samples.troubled().write(tmp_path), *flags.split(), status=1).err


@pytest.mark.parametrize("flags", ["--js", "--piece 0 --json", "--diff a --graph 0", "--piece x"])
def test_wrong_flags(view, flags):
    with pytest.raises(SystemExit, match="2"):
        view("dump", *flags.split())


def test_summary(view, tmp_path):
    summary = view(samples.troubled(layers=8).write(tmp_path), "--json").json
    assert (summary["format"], summary["version"]) == ("graphsplit-summary", 1)
    first, _, last = summary["graphs"]
    assert [(each["op"], each["count"]) for each in first["split_points"]] == [
        ("demo::linear", 6),
        ("demo::lookup", 1),
        ("demo::gated", 2),
    ]
    assert [piece["count"] for piece in first["pieces"]] == [1, 1, 1, 3, 2, 1, 1]
    tape = first["tapes"][0]
    assert tape["host_us"] == sum(cost["host_us"] for cost in tape["costs"]) == 820
    assert [fallback["calls"] for fallback in last["fallbacks"]] == [5]
    assert last["errors"] == ["out of memory"]


@pytest.mark.parametrize("flags", ["", "--piece 0", "--graph 0", "--graph 2", "--diff"])
def test_names_stay_text(view, tmp_path, monkeypatch, flags):
    monkeypatch.setenv("COLUMNS", "2000")
    other = [samples.model(4).write(tmp_path / "other")] if flags == "--diff" else []
    out = view(samples.awkward().write(tmp_path), *flags.split(), *other).out
    assert "[red]a[/b] </script>" in out
    assert r"\x1b[31m\x9b2J\x07 \u2028\ud800\u202e " + "\u00e9" in out
    assert out.replace("\n", "").isprintable()


def test_highlighted_code_stays_text(view, tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    out = view(samples.awkward().write(tmp_path), "--piece", 0).out
    assert "\x1b[0m" in out
    assert not {"\x9b", "\x07", "\u2028"} & set(out)


def python(*arguments, stdout=subprocess.PIPE, **variables):
    settings = {"cwd": ROOT, "env": os.environ | variables, "text": True, "check": False}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, **settings)


def test_torch_is_not_imported(tmp_path):
    program = (
        "import sys; from graphsplit.viewer.cli import main; dump, page = sys.argv[1:]\n"
        "for flags in ([], ['--json'], ['--piece', '0'], ['--diff', dump], ['--html', page]):\n"
        "    assert main(['view', dump, *flags]) == 0\n"
        "assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    result = python("-c", program, *samples.FROZEN.iterdir(), tmp_path / "page.html")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_closed_pipe_is_quiet(flags):
    reader, writer = os.pipe()
    os.close(reader)
    result = python("-m", "graphsplit", "view", samples.FROZEN, *flags, stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, "")


def test_ascii_terminal(tmp_path):
    lines = samples.model()
    lines.first("graph")["name"] = "mod\u00e8le"
    result = python("-m", "graphsplit", "view", lines.write(tmp_path), PYTHONIOENCODING="ascii")
    assert "x11 /" in result.stdout
    assert r"mod\xe8le" in result.stdout


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("overview", []),
        ("compiled", ["--graph", 0]),
        ("breakable", ["--graph", 2]),
        ("piece", ["--piece", 1]),
    ],
)
def test_an_old_dump_prints_whole(view, name, flags):
    """Commit ee94f2f wrote the dump."""
    result = view(samples.GOLDEN, *flags)
    assert (result.out, result.err) == ((samples.GOLDEN / f"{name}.txt").read_text("utf-8"), "")
