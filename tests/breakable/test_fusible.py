"""In breakable mode, a marked function behaves as it does unmarked."""

import dataclasses

import numpy
import pytest
import torch
from torch import Tensor

import graphsplit
from graphsplit.analysis.patching import Patches
from graphsplit.breakable.lazy.traces import TraceTree
from tests.passes.support import attend, bodies, check, program, project
from tests.support import Machine, Unguarded, contiguous_like_input, line_of, scaled, warned


def arguments(machine):
    return [machine.randn(4, 6) for _ in range(3)]


def test_without_a_mark_explain_says_so(breakable):
    def model(x, g, cache):
        return attend(x, cache) * g.sigmoid()

    (miss,) = check(breakable, model, fusions=[]).near_misses
    assert (miss.source, "`@graphsplit.fusible`" in miss.reason) == (line_of(model, "att"), True)


def test_layers_share_a_trace_and_their_python_still_runs(breakable, monkeypatch):
    class Layer(torch.nn.Linear):
        @graphsplit.fusible
        def forward(self, x, cache):
            return attend(x, cache) * super().forward(x).sigmoid() * next(spy.factors)

    def model(x, cache):
        for layer in layers:
            x = layer(x, cache)
        return x

    examined, trace = [], TraceTree.trace_call
    monkeypatch.setattr(TraceTree, "trace_call", lambda *args: examined.append(0) or trace(*args))
    layers = torch.nn.ModuleList(Layer(6, 6, device=breakable.device) for _ in range(5))
    spy = Unguarded(factors=iter([1, 1, 2, 1, 2] * 8))
    bodies.clear()
    breakable.check(model, state=[breakable.randn(3)])
    assert (bodies["gated"], len(examined)) == (20, 6)


def test_tensors_that_outlive_the_call_are_real(breakable):
    @dataclasses.dataclass
    class Result:
        value: Tensor

    @graphsplit.fusible
    def model(x, g, cache):
        kept.append(raw := attend(x, cache))
        return Result(raw * g.sigmoid())

    kept, (x, g, cache) = [], arguments(breakable)
    wanted = model(x, g, cache.clone())
    got = breakable.compile(model, graphs="none")(x, g, cache)
    assert (type(got.value), type(kept[1])) == (Tensor, Tensor)
    torch.testing.assert_close((got.value, kept[1]), (wanted.value, kept[0]))


@pytest.mark.parametrize(
    "body",
    [
        "n = int((x > 0).sum().item()); attend(x * n, cache) * g.sigmoid()",
        "h = x + 1; h.data_ptr(), repr(h), h.tolist(); attend(h, cache) * g.sigmoid()",
        "h = x[x > 0].sum() + x; attend(h, cache) * g.sigmoid()",
        "h = x + 1; h.unsqueeze_(0); attend(h[0], cache) * g.sigmoid()",
        "h = (x + 1).requires_grad_(); h.data = h.data * 2; attend(h, cache) * g.sigmoid()",
        "h = x.new_empty(0); torch.add(x, 1, out=h); attend(h, cache) * g.sigmoid()",
        "torch.manual_seed(1); h = torch.rand_like(x); torch.manual_seed(2); "
        "attend(h, cache) * g.sigmoid()",
        "h = x.T.mT.sort(1).values + torch.tensor(2); x[0] = 3; attend(h, cache) * g.sigmoid()",
        "h = x.to_sparse().to_dense().cpu().to(x.device); attend(h, cache) * g.sigmoid()",
        "y = attend(x, cache); y * (g + torch.ones(len(y), 6, device=y.device)).sigmoid()",
    ],
)
def test_calls_that_cannot_be_put_off(breakable, body):
    model, ours = program(body), arguments(breakable)
    theirs = [tensor.clone() for tensor in ours]
    fast = breakable.compile(model, graphs="none")
    bodies.clear()
    for _ in range(2):
        torch.testing.assert_close((fast(*ours), ours), (model(*theirs), theirs))
    assert bodies == {"gated": 2, "attend": 2}


@pytest.mark.parametrize(
    "body",
    [
        "y.contiguous().zero_(); y",
        "y.contiguous().view(-1)",
        "y.reshape(-1).add_(1); y",
        "y * y.stride(0) + y.is_contiguous()",
    ],
)
def test_a_result_with_other_strides_than_its_fake(breakable, body):
    @torch.library.custom_op("fusing::by_columns", mutates_args=())
    def by_columns(x: Tensor) -> Tensor:
        return x.t().contiguous().t()

    by_columns.register_fake(contiguous_like_input)
    check(breakable, program("y = torch.ops.fusing.by_columns(x); " + body), fusions=[])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_code_that_no_function_mode_sees(breakable):
    @graphsplit.fusible
    def model(x, g, cache):
        g.add_(1)
        return scripted(g) + scripted(attend(x, cache) * g.sigmoid())

    scripted = torch.jit.CompilationUnit("def double(x):\n  return x * 2\n").double
    check(breakable, model, fusions=["gated"])


def test_an_array_that_is_refilled_and_an_attribute_of_a_result():
    @graphsplit.fusible
    def model(x):
        array = numpy.zeros(3, numpy.float32)
        for step in range(3):
            array[:] = step
            x = x + torch.from_numpy(array)
        x = x + 1
        x.note = "kept"
        return x

    result = graphsplit.wrap(model, "breakable")(torch.zeros(3))
    assert (result.tolist(), result.note) == ([4] * 3, "kept")


def test_explain_names_what_made_the_calls_early(breakable):
    @graphsplit.fusible
    def model(x, g, cache):
        y = attend(x, cache)
        noise = torch.rand_like(g)
        return y * noise.sigmoid()

    fast = breakable.compile(model)
    (miss,) = graphsplit.explain(fast, *arguments(breakable)).near_misses
    assert ("because of `rand_like`" in miss.reason, miss.source) == (True, line_of(model, "rand_"))
    fast, (x, g, _) = breakable.compile(program("g + project(x)")), arguments(breakable)
    with torch.enable_grad():
        (miss, *_) = graphsplit.explain(fast, x, g.requires_grad_(), None).near_misses
    assert "because of gradients" in miss.reason


def test_an_error_in_a_body_spoils_only_what_follows_it(breakable):
    @graphsplit.fusible
    def model(x):
        kept.append(x + 1)
        kept.append(scaled(x))

    kept, x = [], breakable.randn(4)
    with pytest.raises(AttributeError, match="no metadata named 'scale'"):
        breakable.compile(model)(x)
    torch.testing.assert_close(kept[0], x + 1)
    with pytest.raises(graphsplit.GraphsplitError, match=r"never computed.*no metadata named"):
        kept[1] + 1


def test_metadata_that_is_set_inside(breakable):
    @graphsplit.fusible
    def model(x):
        y = scaled(x)
        with graphsplit.metadata(scale=3):
            y = scaled(y)
        return scaled(y)

    x = breakable.randn(4)
    with graphsplit.metadata(scale=2):
        torch.testing.assert_close(breakable.compile(model, graphs="none")(x), 12 * x)


def test_a_plain_split_function_inside(breakable):
    def clipped(x):
        return x / max(1.0, x.abs().max().item())

    @graphsplit.fusible
    def inner(x, g, cache):
        return attend(x, cache) * g.sigmoid()

    @graphsplit.fusible
    def model(x, g, cache):
        return clipped(inner(clipped(x * 2), g, cache)) + 1

    assert len(check(breakable, model, fusions=["gated"], split_ops=[clipped]).split_points) == 3


def test_diversions_may_end_in_any_order():
    """A CUDA graph's end at a split point, inside a marked function's, must leave that one be."""

    def function():
        return "own"

    first = Patches().__enter__()
    with Patches() as second:
        second.add(function, lambda proceed: "second")
        first.__exit__()
        third = Patches().__enter__()
        assert function() == "second"
        third.add(function, lambda proceed: "third")
    assert function() == "third"
    third.__exit__()
    assert function() == "own"


def test_an_error_leaves_the_state_as_in_eager(breakable):
    model, (x, g, cache) = program("attend(x, cache) @ g"), arguments(breakable)
    wanted = cache + 1
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        breakable.compile(model)(x, g, cache)
    torch.testing.assert_close(cache, wanted)


def test_a_hazard_has_its_own_line(breakable):
    @torch.library.custom_op("fusing::syncs", mutates_args=())
    def syncs(x: Tensor) -> Tensor:
        return x * x.sum().item()

    syncs.register_fake(torch.empty_like)

    @graphsplit.fusible
    def model(x):
        return syncs(x + 1) + 1

    with warned("waits for the device") as messages:
        breakable.check(model, replays=False)
    assert line_of(test_a_hazard_has_its_own_line, "x * x.sum()" + ".item()") in messages[0]


def test_a_wrong_fake_function_is_an_error(breakable):
    @torch.library.custom_op("fusing::lies", mutates_args=())
    def lies(x: Tensor) -> Tensor:
        return x[:2].clone()

    lies.register_fake(torch.empty_like)
    with pytest.raises(graphsplit.GraphsplitError, match=r"\[2, 6\], where a fake .*\[4, 6\]"):
        breakable.compile(graphsplit.fusible(lambda x: lies(x)))(breakable.randn(4, 6))


def test_what_cannot_work_is_refused(breakable):
    def change_a_setting(x):
        y = x + 1
        torch.set_default_dtype(torch.float64)
        try:
            return y + 1
        finally:
            torch.set_default_dtype(torch.float32)

    def call_native_code(x):
        y = x + 1
        with torch._C.DisableTorchFunction():
            return y + 1

    for function, cause in {change_a_setting: "global setting", call_native_code: "native"}.items():
        with pytest.raises(graphsplit.GraphsplitError, match=f"(?s){cause}.*fusible"):
            breakable.compile(graphsplit.fusible(function))(breakable.randn(4))
    with pytest.raises(graphsplit.GraphsplitError, match="marks a function or a method"):
        graphsplit.fusible(torch.nn.Linear)


def test_a_nested_compile_is_fused_through(breakable):
    inner = torch.compile(lambda x, g: project(x) + g, backend="eager")
    check(breakable, graphsplit.fusible(lambda x, g, cache: inner(x, g)), fusions=["added"])


def test_nothing_is_compiled(breakable):
    counts = torch._dynamo.utils.counters["stats"]
    before = counts["unique_graphs"]
    check(breakable, program("attend(x, cache) * g.sigmoid()"), fusions=["gated"])
    assert counts["unique_graphs"] == before


def test_a_raw_triton_kernel_inside(gpu):
    from tests.kernels import double_into

    @graphsplit.fusible
    def model(x, g, cache):
        double_into(x + 1, doubled := torch.empty_like(x))
        return attend(doubled, cache) * g.sigmoid()

    check(Machine(gpu.device, "eager", "breakable"), model, fusions=["gated"])
