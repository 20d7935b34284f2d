"""Outlines and diffs are short, and lose nothing."""

import random

import pytest

from graphsplit.viewer.repeats import RepeatedBlock, hunks, outline
from graphsplit.viewer.schema import SplitRecord


def spelled(ops, expand=False):
    def spell(part):
        if not isinstance(part, RepeatedBlock):
            return "".join(ops[place] for place in part)
        body = "".join(map(spell, part.body))
        return body * part.times if expand else f"{part.times}({body})"

    return "".join(map(spell, outline([SplitRecord(op, None) for op in ops])))


@pytest.mark.parametrize(
    ("ops", "folded"),
    [
        ("", ""),
        ("abc", "abc"),
        ("a" * 500, "500(a)"),
        ("gpgga" + "ggga" * 11 + "z", "gp2(g)a11(3(g)a)z"),
    ],
    ids=["empty", "distinct", "equal", "odd layer"],
)
def test_outline(ops, folded):
    assert spelled(ops) == folded


def test_random_outlines_expand_to_their_steps():
    chance = random.Random(0)
    for _ in range(200):
        blocks = ("".join(chance.choices("abc", k=chance.randint(1, 4))) for _ in range(5))
        ops = "".join(block * chance.randint(1, 5) for block in blocks)
        assert spelled(ops, expand=True) == ops


def test_random_hunks_turn_one_text_into_the_other():
    chance, checked = random.Random(0), 0
    for _ in range(300):
        old = ["".join(chance.choices("abcd", k=3)) for _ in range(40)]
        new = old.copy()
        for _ in range(chance.randint(0, 5)):
            start = chance.randrange(len(new))
            new[start : start + chance.randint(0, 3)] = chance.sample(old, chance.randint(0, 3))
        found = hunks("\n".join(old), "\n".join(new))
        if any(hunk.times > 1 for hunk in found):
            continue
        for hunk in reversed(found):
            before, after = ([x[1:] for x in hunk.lines if x[0] != sign] for sign in "+-")
            place = slice(hunk.line - 1, hunk.line - 1 + len(before))
            assert old[place] == before
            old[place] = after
        assert old == new
        checked += 1
    assert checked > 250


def test_texts_with_nothing_in_common_are_one_hunk():
    old, new = ("\n".join(f"{name}_{n}" for n in range(30_000)) for name in "ab")
    (hunk,) = hunks(old, new)
    assert len(hunk.lines) == 60_000
