"""The wrapper stands in for the model, in every mode."""

import copy
import functools
import inspect
import pickle

import pytest
import torch
from torch import nn

import graphsplit
from tests.support import Machine, Net, counting, wave


class Generating(Net):
    def generate(self, x, steps):
        for _ in range(steps):
            x = self(x) + self.forward(x)
        return x


@pytest.fixture(params=["eager", "compiled", "breakable"])
def each(request, device):
    return Machine(device, "eager", request.param)


def test_wrapper_is_the_module(each):
    model = Generating()
    fast = each.compile(model).to(each.device).eval()
    assert isinstance(fast, Generating)
    assert (model.training, model.offset.device.type) == (False, each.device)
    assert list(fast.state_dict()) == list(model.state_dict())
    assert list(nn.Sequential(fast).state_dict()) == list(nn.Sequential(model).state_dict())
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    fast.load_state_dict(Generating().state_dict(), assign=each.device == "cpu")
    assert fast.first.weight is model.first.weight
    assert type(model) is Generating


def test_methods_go_through_the_wrapper(each):
    model, x = Generating().to(each.device), each.randn(4, 6)
    with counting() as grown:
        torch.testing.assert_close(each.compile(model).generate(x, 3), model.generate(x, 3))
    assert grown.replays == (0 if each.mode == "eager" else 4)


def test_hooks_run_once_whenever_they_were_added(each):
    model = Net().to(each.device)
    fast = each.compile(model)
    for module in (model, model.first):
        each.check(model, fast=fast, replays=each.mode != "eager")
        module.register_forward_hook(lambda module, args, out: out * 2)
    each.check(model, fast=fast, replays=each.mode != "eager")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copy_is_a_wrapper_of_a_copy(each, duplicate):
    model = Net().to(each.device)
    fast, reference = duplicate(each.compile(model)), copy.deepcopy(model)
    model.offset.add_(1)
    each.check(reference, fast=fast, replays=each.mode != "eager")


def test_sequential(each):
    model = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 2)).to(each.device)
    fast = each.compile(model)
    each.check(model, fast=fast, replays=each.mode != "eager")
    each.check(model[:2], fast=fast[:2], replays=False)


def test_forward_can_be_replaced_by_its_wrapper(wrapped):
    model = Net().to(wrapped.device)
    reference = copy.deepcopy(model)
    model.forward = wrapped.compile(model.forward)
    wrapped.check(reference, fast=model)


def test_wrapping_again_replaces_the_mode(wrapped):
    model = Net().to(wrapped.device)
    wrapped.check(model, fast=wrapped.compile(graphsplit.wrap(model, "eager")))
    eager = graphsplit.wrap(wrapped.compile(model), "eager")
    assert wrapped.check(model, fast=eager, replays=False).recordings == 0


def test_decorator_around_a_wrapper_is_kept(wrapped):
    inner = graphsplit.wrap(lambda x: wave(x) + 1, "eager")
    wrapped.check(functools.wraps(inner)(lambda x: inner(x) * 2))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_modules_of_generated_classes(breakable):
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh()).to(breakable.device)
    breakable.check(torch.fx.symbolic_trace(model))
    with pytest.raises(graphsplit.GraphsplitError, match="TorchScript"):
        breakable.compile(torch.jit.ScriptModule())


def test_wrapped_part_of_a_wrapped_model(wrapped):
    part = Net().to(wrapped.device)
    inner = graphsplit.wrap(part, "breakable", **wrapped.options)
    fast = wrapped.compile(nn.Sequential(inner, nn.Tanh()))
    assert wrapped.check(nn.Sequential(part, nn.Tanh()), fast=fast).recordings == 1


def test_many_models_of_one_class_all_replay(wrapped):
    for width in range(2, 12):
        model = nn.Linear(6, width, device=wrapped.device)
        wrapped.check(model, calls=3)


def test_drop_recordings(wrapped):
    model = Net().to(wrapped.device)
    fast = wrapped.compile(model)
    wrapped.check(model, fast=fast)
    graphsplit.drop_recordings(fast)
    assert wrapped.check(model, fast=fast).recordings == 1
    with pytest.raises(graphsplit.GraphsplitError, match="not a Net"):
        graphsplit.drop_recordings(model)


def test_explain_takes_a_wrapper(each):
    fast = each.compile(lambda x: wave(x).cos() + 1, split_ops=["aten::cos"])
    report = graphsplit.explain(fast, each.randn(3))
    assert [point.op for point in report.split_points] == ["test::wave", "aten::cos"]


@pytest.mark.parametrize("mode", ["compiled", "breakable"])
def test_cpu_without_simulation_just_runs(mode):
    machine = Machine("cpu", "eager", mode)
    grown = machine.check(Net(), replays=False, simulate=False, capture_sizes=[8])
    assert (grown.recordings, grown.fallbacks) == (0, 0)


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((Net(), "breakabel"), {}, "Did you mean 'breakable'"),
        ((Net(), "eager"), {"capture_size": [4]}, "Did you mean 'capture_sizes'"),
        ((Net(), "compiled"), {"graphs": "whole"}, "'piecewise' or 'full' or 'none'"),
        ((Net, "eager"), {}, "needs a module or function"),
        ((3,), {}, "needs a module or function"),
    ],
)
def test_mistakes_raise_at_once(args, options, message):
    with pytest.raises(graphsplit.GraphsplitError, match=message):
        graphsplit.wrap(*args, **options)


def test_the_wrappers_forward_can_be_patched_around_itself(wrapped):
    model, x = torch.nn.Sequential(torch.nn.Tanh()), wrapped.randn(3)
    model.register_forward_hook(lambda module, args, out: out + 1)
    fast = wrapped.compile(model)
    old = fast.forward
    fast.forward = lambda x: old(x) * 2
    with counting() as grown:
        torch.testing.assert_close([fast(x) for _ in range(4)], [x.tanh() * 2 + 1] * 4)
    assert grown.replays == 2
    torch.testing.assert_close(model(x), x.tanh() + 1)
    fast.forward = old
    torch.testing.assert_close([fast(x), fast.forward(x)], [x.tanh() + 1, x.tanh()])


def test_accelerates_hooks(wrapped):
    hooks = pytest.importorskip("accelerate.hooks")

    class Doubling(hooks.ModelHook):
        def post_forward(self, module, output):
            return output * 2

    model, x = torch.nn.Sequential(torch.nn.Tanh()), wrapped.randn(3)
    fast = hooks.add_hook_to_module(wrapped.compile(model), Doubling())
    with counting() as grown:
        torch.testing.assert_close([fast(x) for _ in range(4)], [x.tanh() * 2] * 4)
    assert grown.replays == 2
    torch.testing.assert_close(model(x), x.tanh())
    hooks.remove_hook_from_module(fast)
    torch.testing.assert_close(fast(x), x.tanh())


def test_a_shallow_copy_has_attributes_of_its_own(wrapped):
    model = torch.nn.Dropout(0.5)
    other = copy.copy(wrapped.compile(model))
    other.p = 0.0
    assert model.p == 0.5
    assert wrapped.check(torch.nn.Identity(), fast=lambda x: other(x) + 0, replays=False).calls == 4


def test_an_error_of_the_models_own_passes_through_a_recording():
    for mode in ("breakable", "compiled"):
        fast, ids = (
            graphsplit.wrap(torch.nn.Embedding(4, 4), mode, simulate=True, compiler="eager"),
            torch.tensor([1, 2]),
        )
        fast(ids)
        with pytest.raises(IndexError):
            fast(ids + 9)
        with counting() as grown:
            [fast(ids) for _ in range(3)]
        assert grown.replays == 1
