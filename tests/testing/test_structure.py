"""`assert_splits` and `assert_fusions`, and what they print."""

import pytest
import torch

import graphsplit
from graphsplit.testing import assert_fusions, assert_splits
from tests.passes.support import attend, gated, project
from tests.support import line_of, pair, wave


def failure(check, *args, **kwargs):
    with pytest.raises(AssertionError) as caught:
        check(*args, **kwargs)
    assert isinstance(caught.value, graphsplit.GraphsplitError)
    return str(caught.value).splitlines()


def test_split_points_by_name_or_op_and_in_order():
    def model(x, *, gain):
        return pair(wave(x + 1) * gain)[0] - 1

    x, kwargs = torch.ones(3), {"gain": 3}
    assert_splits(model, (x,), ["test::wave", pair], kwargs=kwargs)
    for wrong in (["test::pair", "test::wave"], ["test::wave"], ["wave", "pair"], []):
        assert (
            f"expected {len(wrong)}, found 2"
            in failure(assert_splits, model, x, wrong, kwargs=kwargs)[0]
        )


@pytest.mark.parametrize(
    ("model", "mode", "cause"),
    [
        (lambda x: [y := wave(x), print(end=""), y + 1][2], "compiled", "1 graph break"),
        (lambda x: wave(x) + x.sum().item(), "breakable", "uncaptured at"),
    ],
)
def test_cuts_that_are_no_split_points(model, mode, cause):
    fast = graphsplit.wrap(model, mode)
    assert cause in failure(assert_splits, fast, torch.ones(3), [wave])[1]
    assert_splits(fast, torch.ones(3), [wave], strict=False)


@graphsplit.fusible
def layer(x, cache, leaks):
    for _ in range(3):
        x = wave(x)
    out = attend(x, cache)
    return out * x.sigmoid() + (out if leaks else 1)


def stack(x, cache, leaky):
    for index in range(12):
        x = layer(x, cache, index in leaky)
    return x


LAYER = [wave] * 3 + [gated]
ATTEND = line_of(layer, "attend(")


def test_one_changed_layer_is_found_among_many():
    args = torch.ones(3), torch.ones(3), [5]
    lines = failure(assert_splits, graphsplit.wrap(stack, "breakable"), args, LAYER * 12)
    assert lines[:-1] == [
        "split points differ from number 24 on: expected 48, found 48 (- missing, + unexpected)",
        "  5 times:",
        "      test::wave (3 times)",
        "      fusing::gated",
        "  test::wave (3 times)",
        "- fusing::gated",
        f"+ fusing::attend  at {ATTEND}",
        "  6 times:",
        "      test::wave (3 times)",
        "      fusing::gated",
    ]
    assert lines[-1].startswith(f"near miss of fusing::gated at {line_of(layer, 'return')}: ")


def test_a_change_in_every_layer_is_shown_once():
    args = torch.ones(3), torch.ones(3), range(12)
    lines = failure(assert_splits, graphsplit.wrap(stack, "breakable"), args, LAYER * 12)
    assert lines[1:-1] == [
        "  12 times:",
        "      test::wave (3 times)",
        "-     fusing::gated",
        f"+     fusing::attend  at {ATTEND}",
    ]
    assert lines[-1].endswith("(12 times)")


def test_fusions_in_any_order(wrapped):
    @graphsplit.fusible
    def model(x, cache, leaks):
        return project(layer(x, cache, leaks)) + x

    fast, args = wrapped.compile(model), (wrapped.randn(3), wrapped.randn(3))
    assert_fusions(fast, (*args, False), ["fusing::added", gated])
    assert_fusions(fast, (*args, False), [gated, "fusing::added"])
    assert_fusions(fast, (*args, False), [], options={"passes": []})
    lines = failure(assert_fusions, fast, args, [gated], kwargs={"leaks": True})
    assert lines[:-1] == [
        "fusions differ: expected 1, found 1",
        "+ fusing::added: expected 0, found 1",
        f"    at {line_of(model, 'project(')}",
        "- fusing::gated: expected 1, found 0",
    ]
    assert lines[-1].startswith("near miss of fusing::gated at ")


def test_a_failure_says_when_no_graph_was_traced():
    def looping(x):
        for _ in range(2):
            x = wave(x) if x.sum() > 0 else x - 1
        return x

    assert "traced no graph" in failure(assert_splits, looping, torch.ones(3), [wave] * 2)[-1]


@pytest.mark.parametrize("check", [assert_splits, assert_fusions])
@pytest.mark.parametrize("expected", ["test::wave", 3, {"test::wave": 3}])
def test_expected_must_be_a_list(check, expected):
    with pytest.raises(graphsplit.GraphsplitError, match="expected must be a list"):
        check(wave, torch.ones(3), expected)
