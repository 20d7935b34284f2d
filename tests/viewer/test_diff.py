"""`--diff`."""

import pytest

from tests.viewer import samples


@pytest.fixture
def diff(view, tmp_path):
    def run(before, after):
        arguments = before.write(tmp_path / "a"), "--diff", after.write(tmp_path / "b")
        return view(*arguments).rows, view(*arguments, "--json").json

    return run


def test_paths_and_times_are_no_change_of_structure(diff):
    rows, found = diff(samples.model(8, 1), samples.model(8, 1, folder="/other", slowdown=2))
    assert (found["format"], found["version"], found["same"]) == ("graphsplit-diff", 1, True)
    assert rows[0].startswith("No call, split point, fusion or fallback differs. Not compared: ")
    assert "host time piecewise, 2 tokens 820 us 1.64 ms +100%" in rows
    assert "GPU time full, 2 tokens 62 us 124 us +100%" in rows


def test_a_lost_fusion(diff):
    rows, found = diff(samples.model(8, 1), samples.model(8, 1, fused=False))
    assert not found["same"]
    assert found["graphs"][0]["fusions"] == [
        {"what": "gate at demo::attention", "before": 2, "after": 0}
    ]
    for row in ("split points demo::gated 2 0 -2", "split points demo::attention 0 2 +2"):
        assert row in rows
    assert "option passes: None -> []" in rows


def test_changed_code(diff):
    rows, found = diff(samples.model(8, 1), samples.model(8, 1, activation="gelu"))
    (change,) = found["graphs"][0]["pieces"]
    assert change["before"] == change["after"] == {"code": 3, "ops": 23, "count": 3}
    assert rows[0] == "Changed: pieces."
    for call in ("-out_3 = aten.silu(input_0)", "+out_3 = aten.gelu(input_0)"):
        assert f"{call} # /app/model.py:13" in rows


def test_changed_inductor_code(diff):
    after = samples.model(8, 1)
    next(line for line in after if "triton_fused_0" in line.get("text", ""))["text"] = "tiled()"
    rows, found = diff(samples.model(8, 1), after)
    assert not found["same"]
    assert {"pieces piece 0: other Inductor code 1 1", "+tiled()"} <= set(rows)


def test_the_same_split_points_in_another_order(diff):
    after = samples.model(8, 1)
    steps = after.first("steps")["steps"]
    steps[1], steps[3] = steps[3], steps[1]
    rows, found = diff(samples.model(8, 1), after)
    assert not found["same"]
    assert "split points the same ops, in another order" in rows


def test_a_new_graph_with_a_fallback(diff):
    rows, found = diff(samples.model(4, 1), samples.troubled())
    assert [graph["same"] for graph in found["graphs"]] == [True, True, False]
    assert "no graph -> graph 2 (sample, breakable)" in rows
    assert "fallbacks not padding: rows are mixed. 0 1 +1" in rows


def test_an_earlier_release_has_less_to_compare(view):
    (file,) = samples.FROZEN.iterdir()
    assert "module attributes" in " ".join(view(file, "--diff", file).rows)


def test_an_edited_file_is_named_even_if_no_call_changed(diff):
    after = samples.model(4, 1)
    after.first("text")["text"] += "\nscale = 2"
    assert "edited: model.py" in diff(samples.model(4, 1), after)[0]


@pytest.mark.parametrize("form", ["DIR --diff", "--diff DIR", "DIR --diff DIR"])
def test_one_folder_compares_the_last_two_runs_of_a_rank(view, tmp_path, form):
    def run(day, rank, **settings):
        started = f"2026-01-0{day}T00:00:0{rank}"
        samples.model(4, 1, started=started, rank=rank, **settings).write(tmp_path, f"{day}{rank}")

    arguments = [tmp_path if word == "DIR" else word for word in form.split()]
    run(1, 0)
    run(1, 1)
    assert "only one run of each rank\nFix: " in view(*arguments, status=1).err
    for rank in (0, 1):
        run(2, rank)
        run(3, rank, activation="gelu")
    found = view(*arguments, "--json").json
    assert (found["before"]["file"], found["after"]["file"]) == ("run-21.jsonl", "run-31.jsonl")
    assert not found["same"]
