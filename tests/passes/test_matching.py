"""What is fused, and what is left alone and why. Every case runs in both modes, beside eager."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import graphsplit
from tests.passes.support import attend, attended, bodies, check, gated, program, project
from tests.support import contiguous_like_input, counting, line_of, warned

Y = "y = attend(x, cache); "
GATES = [
    Y + "torch.sigmoid(g) * y",
    Y + "torch.mul(other=F.sigmoid(g), input=y)",
    Y + "y.mul_(g.sigmoid()); y + 1",
    Y + "y *= torch.special.expit(g); y[1:].t()",
    Y + "g.sigmoid().mul_(y)",
    Y + "torch.ops.aten.mul.Tensor(y, torch.ops.aten.sigmoid.default(g))",
    "y = torch.ops.fusing.attend(cache=cache, q=x); y.multiply(g.clone().sigmoid_())",
    # Reshapes and casts that change nothing.
    Y + "y.view(y.shape).to(g.dtype).contiguous() * g.sigmoid().view_as(y).type_as(y)",
    Y + "y.double().float()[:] * g.sigmoid()",
    Y + "F.dropout(y, 0.5, training=False) * g.sigmoid()",
    Y + "y.flatten() * g.flatten().sigmoid()",
    Y + "y.view(4, 2, 3) * torch.cat([g, g], 1).view(4, 2, 6)[..., :3].sigmoid()",
    # Operands that are computed later, or that have other users.
    Y + "z = (x @ g.t()).tanh() @ g; y * z.sigmoid()",
    Y + "s = g.sigmoid(); y * s, s + 1",
    "s = g.sigmoid(); " + Y + "cache.mul_(2); (y * s).add_(1), g.add_(1)",
    "h = g + 1; h.mul_(3); " + Y + "y * h.sigmoid()",
    Y + "y * x.sigmoid()",
]
NEAR_MISSES = {
    Y + "y * g.sigmoid(), y": "second user: it also is returned",
    Y + "y * g.sigmoid() + y.cos()": "second user: it also goes to `cos`",
    Y + "v = y.view(-1); y.mul_(g.sigmoid()); v": "second user",
    "torch.add(project(x), g, alpha=2)": r"computes add\(result, residual, alpha=2\), and the",
    Y + "y * g[0].sigmoid()": r"broadcasts sigmoid\(gate\) from float32\[6\] to float32\[4, 6\]",
    Y + "y * g[:, :1].clone().sigmoid()": r"broadcasts .* float32\[4, 1\]",
    Y + "y * torch.stack([g, g]).sigmoid()": "broadcasts result",
    Y + "y * (g.double() + 1).sigmoid()": "mixes float32 and float64",
    Y + "y * (g.half() + 1).sigmoid()": "mixes float16 and float32",
    Y + "y.half().float() * g.sigmoid()": r"computes mul\(float32\(float16\(result\)\)",
    Y + "y * g.sigmoid().half().float()": "float16",
    "s = g.sigmoid(); g.add_(1); " + Y + "y * s": "`add` writes to `gate` in between",
    "h = g + 1; " + Y + "h[0] = 5; y * h.sigmoid()": "`setitem` writes to `gate` in between",
    "s = g.sigmoid(); s[0].zero_(); " + Y + "y * s": "`zero` writes to a tensor that `mul` reads",
    Y + "y * cache.sigmoid()": "`gate` shares memory with what the op writes to",
    Y + "y * (cache + 1).sigmoid()": "shares memory with what the op writes to",
    Y + "y * y.sigmoid()": "`gate` depends on the op's result",
    Y + "y * (y.sum() + g).sigmoid()": "`gate` depends on the op's result",
    Y + "y * project(g).sigmoid()": "computed after the op, and `project` cannot be moved",
    Y + "y * g.sigmoid_()": "works in place on a tensor that is not the epilogue's own",
    "h = g + 1; v = h[0]; h += project(x); v * 2": "works in place",
    "g.t().contiguous().t() + project(x)": r"strides \[1, 4\], the fused op's \[6, 1\]",
    "project(x) + 1": "fake function refuses",
}


@pytest.mark.parametrize("body", GATES)
def test_spellings(wrapped, body):
    assert check(wrapped, program(body), fusions=["gated"]).near_misses == []


@pytest.mark.parametrize(("body", "reason"), NEAR_MISSES.items())
def test_near_misses(wrapped, body, reason):
    (miss,) = check(wrapped, program(body), fusions=[]).near_misses
    assert re.search(reason, miss.reason)


@pytest.mark.parametrize(
    ("body", "fusions"),
    [
        ("g + project(x, 3.0)", ["added"]),
        ("project(x, factor=0.5).add(g, alpha=1)", ["added"]),
        ("project(x) + project(g)", ["added"]),
        ("t = g + project(x); F.rms_norm(t, (6,), g[0], 1e-2) * t", ["normed"]),
        ("t = g + project(x); F.rms_norm(t, (6,), g[0], 1e-3) * t", ["added"]),
        ("t = g + project(x); F.rms_norm(t, (6,), g[0].double(), 1e-2) * t", ["added"]),
        (Y + "z = attend(y * g.sigmoid(), cache); z * y.sigmoid()", ["gated"]),
        ("y = attend(x, cache) * g.sigmoid(); attend(y, cache) * y.sigmoid()", ["gated"] * 2),
        (Y + "y * g.tanh()", []),
    ],
)
def test_ordinary_ops_and_several_epilogues(wrapped, body, fusions):
    check(wrapped, program(body), fusions=fusions)


def test_reports_give_lines(wrapped):
    @graphsplit.fusible
    def model(x, g, cache):
        first = attend(x, cache)
        second = attend(first * g.sigmoid(), cache)
        spare = second.cos()
        return second * g.sigmoid(), spare

    report = check(wrapped, model, fusions=["gated"])
    (fusion,), (miss,) = report.fusions, report.near_misses
    assert (fusion.op, fusion.source) == ("fusing::attend", line_of(model, "first = "))
    assert (miss.name, miss.source) == ("fusing::gated", line_of(model, "spare = "))
    assert [(point.op, point.source) for point in report.split_points] == [
        ("fusing::gated", line_of(model, "first = ")),
        ("fusing::attend", line_of(model, "second = ")),
    ]
    assert "near miss at fusing::attend" in str(report)
    assert str(report).endswith("1 fusion, 1 near miss")


@pytest.mark.parametrize(
    ("passes", "fusions"), [([], []), (["fusing::added"], ["added"]), (None, ["added", "gated"])]
)
def test_passes_option(wrapped, passes, fusions):
    model = program("attend(project(x) + g, cache) * g.sigmoid()")
    fast = wrapped.compile(model, passes=passes)
    report = graphsplit.explain(fast, *(wrapped.randn(4, 6) for _ in range(3)))
    assert sorted(fusion.name for fusion in report.fusions) == [f"fusing::{x}" for x in fusions]
    bodies.clear()
    fast(*(wrapped.randn(4, 6) for _ in range(3)))
    assert bodies == {"gated" if "gated" in fusions else "attend": 1}


@pytest.mark.parametrize("graphs", ["piecewise", "full"])
def test_with_padding_and_as_users_run_it(shipped, graphs):
    model = program(
        "y = attend(project(x) + x.tanh(), cache); "
        "y.view(y.shape[0], 2, 3) * (g * 2).view(-1, 2, 3).sigmoid()"
    )
    bodies.clear()
    grown = shipped.check_counts(
        model,
        [7, 5, 8, 3, 6],
        make_args=lambda count: [shipped.randn(count, 6), shipped.randn(count, 6)],
        state=[shipped.randn(3)],
        capture_sizes=[8],
        graphs=graphs,
    )
    assert (grown.recordings, bodies["attend"]) == (1, 5)  # Those are eager's calls.


def test_several_symbolic_sizes_and_no_new_guard(either):
    model = program(Y + "y.flatten(0, 1) * g.sigmoid()")
    sizes = iter([(3, 4, 5), (2, 7, 3), (3, 4, 5), (3, 4, 5), (6, 2, 2)])

    def make_args():
        batch, tokens, width = next(sizes)
        return [either.randn(batch, tokens, width), either.randn(batch * tokens, width)]

    fast = either.compile(model, dynamic=True)
    bodies.clear()
    either.check(model, make_args, state=[either.randn(9)], calls=5, fast=fast)
    assert bodies == {"attend": 5, "gated": 5}


def test_a_fused_op_for_some_sizes_adds_no_guard(wrapped):
    @graphsplit.split_op("fusing::few", mutates_args=("cache",))
    def few(q: Tensor, cache: Tensor, other: Tensor) -> Tensor:
        assert len(q) <= 16
        return attended(q, cache) - other

    @few.register_fake
    def _(q, cache, other):
        if q.shape[0] > 16:
            raise ValueError("too many rows")
        return q.new_empty(q.shape)

    graphsplit.epilogue(attend, fused=few)(lambda out, other: out - other)
    less = program(Y + "y - g")

    def model(x, g, cache):
        return less(x, g, cache) + less(fixed, fixed, cache)

    fixed, state = wrapped.randn(1, 6), wrapped.randn(3)
    fast = wrapped.compile(model, capture_sizes=[8, 32])
    report = graphsplit.explain(fast, wrapped.randn(7, 6), wrapped.randn(7, 6), state)
    assert len(report.fusions) == 1
    assert ["can vary with the sizes" in miss.reason for miss in report.near_misses] == [True]
    grown = wrapped.check_counts(
        model,
        [7, 5, 6, 20, 19, 18],
        make_args=lambda count: [wrapped.randn(count, 6), wrapped.randn(count, 6)],
        state=[state],
        fast=fast,
    )
    assert grown.recordings == 2


def test_inputs_that_come_to_overlap(wrapped):
    model = program(Y + "y * g.sigmoid()")
    fast, x = wrapped.compile(model), wrapped.randn(4, 6)
    for _ in range(3):
        fast(x, wrapped.randn(4, 6), wrapped.randn(4, 6))
    cache = wrapped.randn(4, 6)
    wanted = model(x, (copy := cache.clone()).detach(), copy)
    with warned("shares memory"):
        torch.testing.assert_close((fast(x, cache.detach(), cache), cache), (wanted, copy))


def test_operands_that_are_numbers_or_that_the_epilogue_broadcasts(wrapped):
    @torch.library.custom_op("fusing::affine", mutates_args=())
    def affine(x: Tensor, factor: float, scale: float, bias: Tensor) -> Tensor:
        return project(x, factor) * scale - bias.float()

    affine.register_fake(contiguous_like_input)

    @graphsplit.epilogue(project, fused=affine)
    def _(out, scale, bias):
        return out * scale - bias.expand_as(out).float()

    for body in ("3 * project(x) - g[0]", "project(x) * 0.5 - g[0].half().float()"):
        check(wrapped, program(body), fusions=["affine"])
    (miss,) = check(wrapped, program("g[0] - project(x) * 3"), fusions=[]).near_misses
    assert re.match(
        r"it computes sub\(broadcast.*, and the epilogue sub\(mul\(result, 3\)", miss.reason
    )


def test_an_op_with_two_results_and_an_epilogue_of_a_fused_op(wrapped):
    @graphsplit.split_op("fusing::two")
    def two(x: Tensor) -> tuple[Tensor, Tensor]:
        return x.sin(), x.cos()

    @graphsplit.split_op("fusing::two_silu")
    def two_silu(x: Tensor) -> tuple[Tensor, Tensor]:
        return x.sin(), F.silu(x.cos())

    @graphsplit.split_op("fusing::all")
    def product(x: Tensor, scale: Tensor) -> Tensor:
        return x.sin() * F.silu(x.cos()) / scale

    for op in (two, two_silu):
        op.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))
    product.register_fake(contiguous_like_input)
    graphsplit.epilogue(two_silu, fused=product)(lambda pair, scale: pair[0] * pair[1] / scale)
    graphsplit.epilogue(two, fused=two_silu)(lambda pair: (pair[0], F.silu(pair[1])))
    both = "a, b = torch.ops.fusing.two(x); "
    check(wrapped, program(both + "a - F.silu(b, inplace=True)"), fusions=["two_silu"])
    check(wrapped, program(both + "b - F.silu(a)"), fusions=[])
    check(wrapped, program(both + "F.silu(b) * a / g"), fusions=["two_silu", "all"])


def test_a_fused_op_is_split_where_its_op_is(wrapped):
    model = program("project(x) + g")
    report = check(wrapped, model, fusions=["added"], split_ops=[project])
    assert [point.op for point in report.split_points] == ["fusing::added"]
    assert check(wrapped, model, fusions=["added"]).split_points == []


def test_a_fused_op_stays_out_of_full_graphs_with_its_op(wrapped):
    @graphsplit.split_op("fusing::waits", capturable=False)
    def waits(x: Tensor) -> Tensor:
        return x * x.sum().item()

    @torch.library.custom_op("fusing::waits_abs", mutates_args=())
    def waits_abs(x: Tensor) -> Tensor:
        return (x * x.sum().item()).abs()

    for op in (waits, waits_abs):
        op.register_fake(torch.empty_like)
    graphsplit.epilogue(waits, fused=waits_abs)(lambda y: y.abs())
    check(wrapped, program("torch.ops.fusing.waits(x).abs()"), fusions=["waits_abs"], graphs="full")


def test_a_split_point_is_not_fused_away(wrapped):
    model = program(Y + "y * g.sigmoid()")
    (miss,) = check(wrapped, model, fusions=[], split_ops=["aten::sigmoid"]).near_misses
    assert miss.reason == "`sigmoid` is a split point."


def test_autocast_in_the_epilogue_alone(wrapped):
    @torch.library.custom_op("fusing::product", mutates_args=())
    def product(x: Tensor, factor: float, weight: Tensor) -> Tensor:
        return project(x, factor) @ weight

    product.register_fake(contiguous_like_input)
    graphsplit.epilogue(project, fused=product)(lambda out, weight: out @ weight)

    @graphsplit.fusible
    def model(x, g, cache):
        y = project(x)
        with torch.autocast(x.device.type):
            return y @ g

    check(wrapped, model, fusions=[], shape=(6, 6))
    check(wrapped, program("project(x).matmul(g)"), fusions=["product"], shape=(6, 6))


def test_gradients_are_right(wrapped):
    model, x = program("project(x) + g"), wrapped.randn(4, 6)
    g = wrapped.randn(4, 6, requires_grad=True)
    with torch.enable_grad():
        wrapped.compile(model, graphs="none")(x, g, None).square().sum().backward()
    torch.testing.assert_close(g.grad, 2 * model(x, g, None))


def test_a_new_declaration_takes_effect(wrapped):
    model = program(Y + "y * g.sigmoid()")
    fast, args = wrapped.compile(model), [wrapped.randn(4, 6) for _ in range(3)]
    for _ in range(3):
        fast(*args)
    graphsplit.epilogue(attend, fused=gated)(lambda out, gate: out * gate.tanh())
    bodies.clear()
    with counting() as grown:
        fast(*args)
    assert (bodies, grown.replays) == ({"attend": 1}, 0)
