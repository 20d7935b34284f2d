"""Split ops of every kind, and a way to hold a compiled function to its eager self."""

import inspect
import logging
import os
from contextlib import contextmanager
from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from torch import Tensor

import graphsplit


def like_input(x, *args, **kwargs):
    return torch.empty_like(x)


def contiguous_like_input(x, *args, **kwargs):
    return x.new_empty(x.shape)


def no_result(*args, **kwargs):
    return None


@graphsplit.split_op("test::wave")
def wave(x: Tensor) -> Tensor:
    # The sync makes a real capture of this body fail.
    return x.sin() + 0 * x.sum().item()


@graphsplit.split_op("test::pair")
def pair(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.cos(), x + 1


@graphsplit.split_op("test::several")
def several(xs: list[Tensor]) -> list[Tensor]:
    return [x * (index + 2) for index, x in enumerate(xs)]


@graphsplit.split_op("test::accumulate", mutates_args=("state",))
def accumulate(x: Tensor, state: Tensor) -> None:
    state.add_(x)


@graphsplit.split_op("test::exchange", mutates_args=("state",))
def exchange(x: Tensor, state: Tensor) -> Tensor:
    before = state.clone()
    state.copy_(x)
    return before


@graphsplit.split_op("test::scaled")
def scaled(x: Tensor) -> Tensor:
    return x * graphsplit.current_metadata().scale


@graphsplit.split_op("test::ramp")
def ramp(x: Tensor) -> Tensor:
    """Any padding row would show in its result, and a full graph can hold it."""
    return x.flip(0).cumsum(0) / len(x)


@graphsplit.split_op("test::callback")
def callback(x: Tensor) -> Tensor:
    return graphsplit.current_metadata().callback(x)


ramp.register_fake(contiguous_like_input)
callback.register_fake(like_input)
wave.register_fake(like_input)
wave.register_autograd(
    lambda ctx, grad: grad * ctx.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
pair.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))
several.register_fake(lambda xs: [torch.empty_like(x) for x in xs])
accumulate.register_fake(no_result)
exchange.register_fake(lambda x, state: torch.empty_like(state))
scaled.register_fake(like_input)


class Unguarded(logging.NullHandler):
    """Attributes that a test can change and captured code can read, as if they were a logger's."""

    def __init__(self, **attributes):
        super().__init__()
        vars(self).update(attributes)


@contextmanager
def counting():
    """Yields an object that afterwards holds how much each counter grew."""
    grown, before = SimpleNamespace(), asdict(graphsplit.stats())
    yield grown
    vars(grown).update({k: v - before[k] for k, v in asdict(graphsplit.stats()).items()})


@contextmanager
def warned(match):
    """Yields a list that afterwards holds graphsplit's warnings, of which one must match."""
    messages = []
    with pytest.warns(graphsplit.GraphsplitWarning, match=match) as caught:
        yield messages
    messages += [str(w.message) for w in caught if w.category is graphsplit.GraphsplitWarning]


def seeded(examples, compiler):
    return settings(
        max_examples=examples * int(os.environ.get("GRAPHSPLIT_TEST_EFFORT", "1")),
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.explicit, Phase.generate] + [Phase.shrink] * (compiler != "inductor"),
        suppress_health_check=list(HealthCheck),
    )


def line_of(function, text):
    """The "path:line" of the line of `function` that contains `text`."""
    lines, first = inspect.getsourcelines(function)
    (offset,) = [index for index, line in enumerate(lines) if text in line]
    return f"{inspect.getsourcefile(inspect.unwrap(function))}:{first + offset}"


def same_layout_copy(value):
    if not isinstance(value, Tensor):
        return value
    copy = value.new_empty(0)
    return copy.set_(
        value.untyped_storage().clone(), value.storage_offset(), value.shape, value.stride()
    )


class Machine:
    """With a `mode`, models go through `wrap`, and otherwise through the bare backend."""

    def __init__(self, device, compiler, mode=None):
        self.device, self.mode = device, mode
        self.options = {"simulate": device == "cpu", "compiler": compiler}

    def randn(self, *shape, **kwargs):
        return torch.randn(shape, device=self.device, **kwargs)

    def compile(self, function, *, dynamic=None, fullgraph=False, **options):
        if self.mode:
            return graphsplit.wrap(function, self.mode, **self.options | options)
        return torch.compile(
            function,
            backend="graphsplit",
            dynamic=dynamic,
            fullgraph=fullgraph,
            options=self.options | options,
        )

    def explain(self, function, *args, **options):
        return graphsplit.explain(function, *args, options=self.options | options)

    def check(
        self, function, make_args=None, *, state=(), calls=4, replays=True, fast=None, **options
    ):
        """Compare outputs and state with eager over several calls, each with new values.

        `state` follows the other arguments and lasts from call to call. Every tensor is kept
        alive, so that a stale address cannot pass for a new one, and outputs are compared last, so
        that a later call must not have changed them.
        """
        make_args = make_args or (lambda: [self.randn(4, 6)])
        if fast is None:
            fast = self.compile(function, **options)
        eager_state = [same_layout_copy(tensor) for tensor in state]
        history = []
        with counting() as grown:
            for _ in range(calls):
                args = make_args()
                eager_args = [same_layout_copy(arg) for arg in args]
                history.append(
                    (fast(*args, *state), function(*eager_args, *eager_state), args, eager_args)
                )
                torch.testing.assert_close(list(state), eager_state)
        for got, wanted, args, eager_args in history:
            torch.testing.assert_close(got, wanted)
            torch.testing.assert_close(args, eager_args)
        if replays:
            assert grown.replays > 0
            assert grown.fallbacks == 0
        return grown

    def check_counts(self, function, counts, *, make_args=None, **settings):
        """`check`, with one call for each of the token counts."""
        make_args = make_args or (lambda count: [self.randn(count, 6)])
        remaining = iter(counts)
        return self.check(
            function, lambda: make_args(next(remaining)), calls=len(counts), **settings
        )


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(6, 6), torch.nn.Linear(6, 6)
        self.register_buffer("offset", torch.randn(6))

    def forward(self, x):
        return self.last(wave(self.first(x)) * self.first.weight.t().sum(0)) + wave(self.offset)
