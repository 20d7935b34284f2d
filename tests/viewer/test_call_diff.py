"""A diff of calls ignores names, and nothing else."""

import random

import pytest

from graphsplit.viewer.call_diff import compare_calls

LISTING = """x: f32[4]
l_self_modules_up_parameters_weight_: f32[4, 4]
y: f32[4] = F.linear(x, l_self_modules_up_parameters_weight_, None)  # model.py:1
z: f32[4] = y.sub(x, alpha=2)  # model.py:2
return (z,)"""


def changed(before, after):
    return [line for hunk in compare_calls(before, after).calls for line in hunk.lines]


@pytest.mark.parametrize(
    ("old", "new", "added"),
    [
        ("alpha=2", "alpha=3", "+z = y.sub(x, alpha=3)  # model.py:2"),
        ("y.sub(x", "x.sub(y", "+z = x.sub(y, alpha=2)  # model.py:2"),
        ("(z,)", "(y,)", "+return (y,)"),
        ("_up_", "_down_", "+y = F.linear(x, self.down.weight, None)  # model.py:1"),
    ],
)
def test_one_change_is_one_call(old, new, added):
    assert changed(LISTING, LISTING.replace(old, new))[1:] == [added]


def test_types_are_reported_apart():
    found = compare_calls(LISTING, LISTING.replace("f32[4]", "bf16[4]"))
    assert (found.calls, found.types) == ([], [("f32[4]", "bf16[4]")])


def listing(calls, prefix):
    lines = [
        f"{prefix}_{n + 1}: f32[] = {op}({prefix}_{a}, {prefix}_{b})" for n, (op, a, b) in calls
    ]
    return "\n".join([f"{prefix}_0: f32[]", *lines])


@pytest.mark.parametrize("seed", range(20))
def test_random_programs(seed):
    chance = random.Random(seed)
    calls = [
        (n, (chance.choice("fg"), n, chance.randrange(n + 1))) for n in range(600 * seed % 700 + 3)
    ]
    before = listing(calls, "a")
    assert changed(before, listing(calls, "b")) == []
    place = chance.randrange(1, len(calls))
    op, first, second = calls[place][1]
    edits = ("h", first, second), (op, first, (second + 1) % (place + 1))
    calls[place] = place, edits[seed % 2]
    lines = changed(before, listing(calls, "b"))
    assert any(line.startswith(f"+b_{place + 1} = ") for line in lines)
