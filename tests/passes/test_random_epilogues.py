"""Random spellings of an epilogue, with random trouble around them, behave as in eager mode."""

import pytest
import torch
from hypothesis import given, note
from hypothesis import strategies as st

from tests.passes.support import bodies, program
from tests.support import Machine, seeded

# `h` is the gate, and `v` a view of it. {y} and {s} are the op's result and the gate's sigmoid.
GATES = ["h = g", "h = g * 2", "h = x @ g.t() @ g", "h = torch.cat([g, x], 1)[:, 3:9]"]
ODD_GATES = [
    "h = cache",
    "h = cache.view(4, 6)",
    "h = cache + 1",
    "h = project(g)",
    "h = g[:1] + 1",
]
ODD_GATES += ["h = g.double() + 1", "h = g[:, :1] + 1", "h = (g + 1).t().contiguous().t()"]
SIGMOIDS = ["torch.sigmoid({})", "{}.sigmoid()", "F.sigmoid({})", "{}.clone().sigmoid_()"]
PRODUCTS = ["r = {y} * {s}", "r = {s} * {y}", "r = torch.mul({y}, {s})", "r = {y}.mul_({s})"]
PRODUCTS += ["r = {y}; r *= {s}", "r = {y}; r.mul_({s})", "r = {s}.mul(other={y})"]
ADAPTORS = ["{}", "{}", "{}.contiguous()", "{}.flatten().view({}.shape)", "{}.to(x.dtype)", "{}[:]"]
ODD_ADAPTORS = ["{}.half().float()", "{}.double()", "{}.flip(0)", "{}.t().contiguous().t()"]
TROUBLE = ["g.add_(1)", "cache.mul_(2)", "h[0].neg_()", "h.mul_(2)", "s.mul_(2)", "s[0].zero_()"]
TROUBLE += ["y.add_(1)", "y[0].neg_()", "h = h + y", "r[0].add_(1)", "r.neg_()"]
TROUBLE += [f"kept.append({value})" for value in ("y", "y[0]", "y + 1", "s", "s[0]", "h[0]", "r")]
TROUBLE += ["kept.append(attend(x, cache))", "kept.append(project(x) + y)"]


@st.composite
def programs(draw):
    """Also says whether it is free of trouble, and so must be fused."""
    kinds = draw(st.sets(st.sampled_from(["gate", "adaptor", "statements"]), max_size=2))

    def pick(usual, odd=(), kind=None):
        return draw(st.sampled_from([*odd, *usual] if kind in kinds else usual))

    def adapted(name):
        return pick(ADAPTORS, ODD_ADAPTORS, "adaptor").replace("{}", name)

    lines = [pick(GATES, ODD_GATES, "gate"), "s = " + pick(SIGMOIDS).format(adapted("h"))]
    lines.insert(draw(st.integers(0, 2)), "y = attend(x, cache)")
    lines.append(pick(PRODUCTS).format(y=adapted("y"), s=adapted("s")))
    for statement in draw(st.lists(st.sampled_from(TROUBLE), max_size=3 * ("statements" in kinds))):
        names = set(statement.replace(".", " ").replace("(", " ").replace("[", " ").split())
        names |= {name.rstrip(")") for name in names}
        made = [i for i, line in enumerate(lines) if line[0] in names and line[1:4] == " = "]
        lines.insert(draw(st.integers(max(made, default=-1) + 1, len(lines))), statement)
    return "; ".join(["kept = []", *lines, "r, kept"]), not kinds


@pytest.mark.parametrize(("mode", "examples"), [("compiled", 60), ("breakable", 200)])
def test_random_epilogues(device, mode, examples):
    machine, fused = Machine(device, "eager", mode), []

    @seeded(examples, "eager")
    @given(programs())
    def holds(drawn):
        body, is_plain = drawn
        note(body)
        torch.compiler.reset()
        bodies.clear()
        machine.check(program(body), state=[machine.randn(4, 6) for _ in range(2)], calls=3)
        assert bodies["gated"] == 3 or not is_plain
        fused.append(bodies["gated"] > 0)

    holds()
    assert 0.25 < sum(fused) / len(fused) < 0.9
