"""`assert_op` on ops that are as declared, and on each way of not being so."""

import pytest
import torch
from torch import Tensor

import graphsplit
from graphsplit import GraphsplitError
from graphsplit.testing import assert_op
from tests.support import accumulate, exchange, like_input, pair, scaled, several, warned


def define(body, fake=like_input):
    @graphsplit.split_op("checking::op", mutates_args=("cache",))
    def op(x: Tensor, cache: Tensor) -> Tensor:
        cache.add_(1)
        return body(x, cache)

    if fake:
        op.register_fake(fake)
    return op


@pytest.mark.parametrize("inference", [False, True])
def test_sound_ops_pass_and_their_arguments_are_put_back(device, inference):
    with torch.inference_mode(inference):
        pool = torch.randn(3, 4, 6, device=device)
        before, (x, state, _) = pool.clone(), pool
        assert_op(pair, x.t(), token_dims={"x": 1})
        assert_op("test::several", ([x, state],), token_dims={"xs": 0})
        assert_op(several, ([x[:0]],))
        assert_op(accumulate, (x[:, ::2], state[:, ::2]))
        assert_op(accumulate, (x, x))
        assert_op(torch.ops.test.exchange, (x,), kwargs={"state": state})
        with graphsplit.metadata(scale=state):
            assert_op(scaled, x, token_dims={"x": 0, "metadata.scale": 0})
    assert torch.equal(pool, before)


def test_sizes_that_depend_on_data_and_ops_of_a_library(device):
    def fake(x, cache):
        return x.new_empty(torch.library.get_ctx().new_dynamic_size())

    args = torch.randn(2, 4, 6, device=device).unbind()
    assert_op(define(lambda x, cache: x[x > 0], fake), args)
    library = torch.library.Library("checking", "FRAGMENT")
    library.define("first(Tensor(a) x) -> Tensor(a)")
    library.impl("first", lambda x: x[0], "CompositeExplicitAutograd")
    assert_op("checking::first", args[0])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x, cache: x[1:] + 1, r"gives torch.float32\[4, 6\] .* body torch.float32\[3, 6\]"),
        (lambda x, cache: x.sum(0), r"its body torch.float32\[6\]"),
        (lambda x, cache: x.half(), "its body torch.float16"),
        (lambda x, cache: x.to("meta"), "its body .* on meta"),
        (lambda x, cache: x.t().contiguous().t(), r"strides \[6, 1\], .* strides \[1, 4\]"),
        (lambda x, cache: (x + 1, x + 2), "gives 1 result, and its body 2"),
        (lambda x, cache: None, "its body None"),
        (lambda x, cache: x.contiguous(), "its result shares memory with `x`"),
        (lambda x, cache: cache[:], "its result shares memory with `cache`"),
        (lambda x, cache: torch.from_dlpack(x[1:]), "its result shares memory with `x`"),
        (lambda x, cache: (x + 1).chunk(2), "result 0 shares memory with result 1"),
        (lambda x, cache: x.neg_() + 1, "it writes to `x`, which is not in its mutates_args"),
        (lambda x, cache: x.data.neg_() + 1, "it writes to `x`"),
        (lambda x, cache: x.clamp_(max=100) + 1, "it writes to `x`"),
        (lambda x, cache: x.t_() + 1, "it changes the shape, strides or storage of `x`"),
        (
            lambda x, cache: x + cache.as_strided([1], [1], 24).zero_(),
            "it writes outside its arguments, in the memory that `cache` is a view of",
        ),
    ],
)
def test_a_body_that_departs_from_its_declaration_fails(device, body, message):
    x, pool = torch.randn(4, 6, device=device), torch.randn(5, 6, device=device)
    before = x.clone(), pool.clone()
    with pytest.raises(AssertionError, match=f"^checking::op is not as declared: .*{message}"):
        assert_op(define(body), (x, pool[:4]))
    torch.testing.assert_close((x, pool), before, rtol=0, atol=0)


def test_a_result_in_memory_that_is_kept_fails(device):
    args, kept = torch.randn(2, 4, 6, device=device).unbind(), torch.empty(8, 6, device=device)
    op = define(lambda x, cache: kept[:4].copy_(x))
    with pytest.raises(AssertionError, match="shares memory with a result of the call before"):
        assert_op(op, args)
    with (
        graphsplit.metadata(out=kept),
        pytest.raises(AssertionError, match=r"shares memory with `metadata\.out`"),
    ):
        assert_op(op, args)


def test_a_write_that_torch_never_sees_fails():
    def body(x, cache):
        x.numpy()[1, 2] = 7
        return x + 1

    with pytest.raises(AssertionError, match="it writes to `x`"):
        assert_op(define(body), torch.randn(2, 4, 6).unbind())


@pytest.mark.parametrize(
    ("fake", "message"),
    [
        (None, "fake function is missing"),
        (lambda x: x, "fake function is missing, or fails. TypeError"),
        (lambda x, cache: x, "gives an argument"),
    ],
)
def test_a_bad_fake_function_fails(device, fake, message):
    with pytest.raises(AssertionError, match=message):
        assert_op(define(lambda x, cache: x + 1, fake), torch.ones(2, 4, device=device).unbind())


@pytest.mark.parametrize(
    ("body", "fake", "message"),
    [
        (lambda x, _: x + 1, lambda x, _: x.new_empty(4, 6), r"at 3 tokens: .*\[4, 6\]"),
        (lambda x, _: x.squeeze() + 1, like_input, r"at 1 token: .*\[1, 6\]"),
        (lambda x, _: x + 1, lambda x, _: x.new_empty(len(x), 6), "fixes the token count at 4"),
    ],
)
def test_a_fake_function_that_holds_at_one_size_only_fails(device, body, fake, message):
    op, args = define(body, fake), torch.randn(2, 4, 6, device=device).unbind()
    assert_op(op, args)
    with pytest.raises(AssertionError, match=message):
        assert_op(op, args, token_dims={"x": 0})


def test_an_argument_that_is_declared_and_left_alone_gets_a_warning(device):
    @torch.library.custom_op("checking::rebinding", mutates_args=("state",))
    def rebinding(x: Tensor, state: Tensor) -> None:
        state = state + x

    x, state = torch.zeros(4, device=device), torch.zeros(4, device=device)
    assert_op(exchange, (x, state))  # It writes the values that are there already.
    with warned("has `state` in its mutates_args, but this call left it as it was"):
        assert_op(rebinding, (x, state))


@pytest.mark.parametrize(
    ("op", "settings", "message"),
    [
        (torch.sin, {}, "not a custom op"),
        (exchange, {"token_dims": ["x"]}, "must be a dict"),
        (exchange, {"token_dims": {"stat": 0}}, "Did you mean 'state'"),
        (exchange, {"token_dims": {"x": 2}}, "no such tensor or dim"),
        (exchange, {"token_dims": {"x": 0, "state": 1}}, r"one size, .* but have \[4, 6\]"),
    ],
)
def test_bad_input(op, settings, message):
    with pytest.raises(GraphsplitError, match=message):
        assert_op(op, torch.randn(2, 4, 6).unbind(), **settings)
