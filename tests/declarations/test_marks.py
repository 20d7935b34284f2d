"""Which calls are split points."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import graphsplit
from graphsplit.testing import assert_splits
from tests.support import like_input, warned, wave

library = torch.library.Library("marking", "FRAGMENT")
for definition, body in {
    "attn(Tensor x) -> Tensor": lambda x: x.sin(),
    "attn.biased(Tensor x, Tensor bias) -> Tensor": lambda x, bias: x.cos() + bias,
    "attn_out(Tensor x) -> Tensor": lambda x: x * 3,
}.items():
    library.define(definition)
    name = definition.partition("(")[0]
    library.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"marking::{name}", like_input, lib=library)
ops = torch.ops.marking


def uses_ops(x):
    return ops.attn_out(ops.attn.biased(ops.attn.default(ops.attn(x)), x) + ops.attn(x, x))


@pytest.mark.parametrize("through_option", [True, False])
@pytest.mark.parametrize(
    ("target", "count"),
    [
        (ops.attn, 4),
        ("marking::attn", 4),
        (ops.attn.default, 2),
        (ops.attn.biased, 2),
        ("marking::attn.biased", 2),
    ],
    ids=["op", "name", "default", "overload", "overload name"],
)
def test_ops_match_whole_under_any_spelling(machine, target, count, through_option):
    options = {"split_ops": [target]} if through_option else {}
    if not through_option:
        graphsplit.split_at(target)
    assert_splits(uses_ops, machine.randn(3), ["marking::attn"] * count, options=options)
    machine.check(uses_ops, **options)


def attends(x):
    y = F.scaled_dot_product_attention(x[None, None] * 2, x[None, None], x[None, None])
    return F.softmax(y, -1).cumsum(-1) + torch.cumsum(y, -1)


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (F.scaled_dot_product_attention, ["aten::scaled_dot_product_attention"]),
        ("aten::scaled_dot_product_attention", ["aten::scaled_dot_product_attention"]),
        (F.softmax, ["torch.nn.functional.softmax"]),
        (torch.cumsum, ["aten::cumsum"]),
        (Tensor.cumsum, ["aten::cumsum"]),
        (torch.ops.aten.cumsum, ["aten::cumsum"] * 2),
        (torch.ops.aten.mul.Tensor, ["aten::mul"]),
        ("aten::softmax", ["aten::softmax"]),
        (torch.ops.aten.softmax.int, ["aten::softmax"]),
    ],
    ids=[
        *("function", "its op", "python function", "binding", "method", "both", "operator"),
        *("composite", "composite overload"),
    ],
)
def test_torch_functions(machine, target, expected):
    assert_splits(attends, machine.randn(4, 8), expected, options={"split_ops": [target]})
    machine.check(attends, lambda: [machine.randn(4, 8)], split_ops=[target])


def test_composite_ops_behind_modules_and_operators(either):
    norm = torch.nn.LayerNorm(6, device=either.device)

    def model(x):
        return (norm(x * 2) @ x.T).relu_()

    names = ["aten::layer_norm", "aten::matmul"]
    assert_splits(model, either.randn(4, 6), names, options={"split_ops": names})
    either.check(model, split_ops=names)


def test_in_place_and_view_ops_as_split_points(machine):
    def model(x):
        y = x * 2
        row = y[0]
        return y.relu_().cos() + row, (x + 1).flip(0).t() * 2

    machine.check(model, split_ops=[Tensor.relu_, Tensor.t])


def test_option_holds_for_one_model_only():
    assert_splits(uses_ops, torch.ones(3), [ops.attn_out], options={"split_ops": [ops.attn_out]})
    assert_splits(uses_ops, torch.ones(3), [])


def test_split_at_after_compiling_takes_effect(machine):
    fast = machine.compile(uses_ops)
    machine.check(uses_ops, fast=fast)
    graphsplit.split_at(ops.attn)
    assert machine.check(uses_ops, fast=fast).recordings == 1


def whole(x):
    return ops.attn(x + 1) * 2


def broken(x):
    y = x.cos()
    torch._dynamo.graph_break()
    z = ops.attn(y + 1)
    torch._dynamo.graph_break()
    return z * 2


@pytest.mark.parametrize("model", [whole, broken])
@pytest.mark.parametrize("through_option", [True, False])
def test_split_point_that_matches_nothing_warns_once(model, through_option):
    wanted = [ops.attn, ops.attn_out]
    for target in [] if through_option else wanted:
        graphsplit.split_at(target)
    options = {"compiler": "eager", "split_ops": wanted if through_option else []}
    fast = torch.compile(model, backend="graphsplit", options=options)
    with warned("") as caught:
        fast(torch.ones(3))
    fast(torch.ones(3))
    (message,) = caught
    assert "marking::attn_out matches nothing" in message


def test_explain_warns_too():
    with warned("attn_out matches nothing"):
        graphsplit.explain(broken, torch.ones(3), options={"split_ops": ["marking::attn_out"]})


def test_split_op_is_an_ordinary_custom_op_elsewhere():
    x = torch.randn(3)
    torch.testing.assert_close(torch.ops.test.wave(x), x.sin())
    stock = torch.compile(lambda x: wave(x) + 1, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(stock(x), x.sin() + 1)


def test_string_annotations_are_read_in_the_functions_own_module():
    module = types.ModuleType("annotated")
    source = "from torch import Tensor as T\ndef double(x: 'T') -> 'T':\n    return x * 2"
    exec(source, vars(module))
    assert graphsplit.split_op("marking::double")(module.double)(torch.ones(1)) == 2


def test_replay_runs_the_kernel_that_the_dispatcher_would(machine):
    @graphsplit.split_op("marking::special")
    def special(x: Tensor) -> Tensor:
        return x + 1

    special.register_fake(like_input)
    special.register_kernel(machine.device, lambda x: x + 2)
    machine.check(lambda x: special(x * 2))


def test_replay_keeps_an_ops_autocast_rule(machine):
    @graphsplit.split_op("marking::widened")
    def widened(x: Tensor) -> Tensor:
        return x / 3

    widened.register_fake(like_input)
    widened.register_autocast(machine.device, torch.float32)
    with torch.autocast(machine.device, torch.bfloat16):
        machine.check(lambda x: widened(x.bfloat16()))


def annotated(x: Tensor, cache: Tensor) -> Tensor:
    return x + cache


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: graphsplit.split_at("marking::atn"), "Did you mean 'marking::attn'"),
        (lambda: graphsplit.split_at("attn_out"), "Did you mean 'marking::attn_out'"),
        (lambda: graphsplit.split_at("marking::attn.biassed"), "'marking::attn.biased'"),
        (lambda: graphsplit.split_at(F, "sofmax"), "Did you mean 'softmax'"),
        (lambda: graphsplit.split_at(3), "cannot split at 3"),
        (lambda: graphsplit.split_at(torch.nn.ReLU()), "Name its class, `ReLU`"),
        (lambda: graphsplit.split_at(torch.nn.ReLU().forward), "`ReLU.forward`"),
        (lambda: graphsplit.split_at(dict), "Name one of its methods"),
        (lambda: graphsplit.split_at("torch.ops.marking.attn"), "Did you mean 'marking::attn'"),
        (lambda: graphsplit.split_at(ops.attn, ops.attn_out), "once for each"),
        (lambda: graphsplit.split_at(ops.attn, fake=like_input), "takes no `fake`"),
        (lambda: graphsplit.split_op("no_namespace"), "namespace::op"),
        (lambda: graphsplit.split_op(annotated), "needs a name"),
        (lambda: graphsplit.split_op("m::a", mutates_args=["cach"])(annotated), "mean 'cache'"),
        (lambda: graphsplit.split_op("m::a")(lambda x: x), "type annotation"),
    ],
)
def test_bad_requests(attempt, message):
    with pytest.raises(graphsplit.GraphsplitError, match=message):
        attempt()
