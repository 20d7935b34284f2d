"""When capture cannot work, the user gets the line, the cause and the fix, and can go on."""

import gc
import importlib.util
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import Tensor

import graphsplit
from tests.support import Net, Unguarded, callback, counting, line_of, ramp, warned, wave


def synchronize(x):
    return torch.cuda.synchronize if x.is_cuda else torch.cpu.synchronize


HAZARDS = {
    "item": (lambda x: x + x.sum().item(), "waits for the device"),
    "tolist": (lambda x: x + x[0].tolist()[0], "waits for the device"),
    "cpu": (lambda x: x.cpu().cos().to(x.device), "waits for the device"),
    "branch": (lambda x: x + 1 if x.sum() > 0 else x - 1, "waits for the device"),
    "print": (lambda x: x + len(repr(x)), "waits for the device"),
    "synchronize": (lambda x: synchronize(x)() or x + 1, "waits for the device"),
    "mask": (lambda x: x + x[x > 0].sum(), "depends on the values"),
    "nonzero": (lambda x: x + len(torch.where(x > 0)[0]), "depends on the values"),
    "unique": (lambda x: x + x.round().unique().sum(), "depends on the values"),
    "upload": (lambda x: x + torch.tensor([[1.0] * 6] * 4, device=x.device), "copies Python data"),
    "metadata": (lambda x: x * graphsplit.current_metadata().scale, "reads per-call metadata"),
}
each_hazard = pytest.mark.parametrize(("hazard", "cause"), HAZARDS.values(), ids=HAZARDS)


@each_hazard
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_hazard_on_every_call_becomes_a_cut(breakable, hazard, cause, mode):
    def model(x):
        return wave(hazard(wave(x.sin().cos() * 2) + 1)).sin().cos().tanh() * 3

    fast = breakable.compile(model)
    with mode(), graphsplit.metadata(scale=2):
        assert breakable.check(model, fast=fast, calls=6).replays == 2
        (cut,) = graphsplit.explain(fast, breakable.randn(4, 6)).uncaptured[:1]
    assert cause in cut.cause
    assert cut.source == line_of(hazard, "lambda")


@pytest.mark.parametrize("name", ["item", "tolist", "branch", "print", "nonzero", "metadata"])
def test_hazard_that_only_the_whole_model_holds_runs_uncaptured(breakable, name):
    model, cause = HAZARDS[name]
    with graphsplit.metadata(scale=2), warned(cause) as caught:
        grown = breakable.check(model, replays=False, calls=9)
    assert (len(caught), grown.recordings) == (1, 0)
    assert grown.fallbacks >= 2
    assert line_of(model, "lambda") in caught[0]
    assert 'use `mode="compiled"`' in caught[0]


def draw_elsewhere(x):
    return torch.rand([], device="cpu" if x.is_cuda else "meta")


def test_unused_draw_on_another_device_is_no_hazard(breakable):
    def model(x):
        chance, is_training = draw_elsewhere(x), False
        return x if is_training and chance < 0.1 else wave(x + 1)

    breakable.check(model)


def takes_a_draw(x, chance):
    return x + 1


@pytest.mark.parametrize(
    "use",
    [
        lambda x, chance: (chance + 1).dim(),
        lambda x, chance: chance,
        takes_a_draw,
        lambda x, chance: x.new_zeros(chance.numel()),
        lambda x, chance: torch.is_complex(input=chance),
    ],
    ids=["op", "output", "split point", "no op", "by keyword"],
)
def test_used_draw_on_another_device_is_a_hazard(breakable, use):
    split_ops, x = [use] if use is takes_a_draw else [], breakable.randn(3)
    fast = breakable.compile(lambda x: use(x + 1, draw_elsewhere(x)), split_ops=split_ops)
    with warned("draws random numbers on"), counting() as grown:
        for _ in range(4):
            fast(x)
    assert grown.recordings == 0


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.tensor_split(torch.randint(1, 9, (1,)))[0].sum(),
        lambda x: x[: int(torch.tensor([torch.rand(()), torch.rand(())]).sum() * 4)].sum(),
        lambda x: torch.compile(torch.mul)(x, torch.rand(())),
    ],
    ids=["composite op", "Python data", "Inductor"],
)
@pytest.mark.filterwarnings("ignore:not capturing")
def test_draw_that_is_read_past_the_dispatcher_is_not_frozen(gpu, use):
    def run(function):
        torch.manual_seed(0)
        return [function(x) for _ in range(9)]

    def model(x):
        return use(x.sin().cos().tanh().exp().sigmoid().neg() + 1)

    x = torch.rand(9, device="cuda")
    torch.testing.assert_close(run(graphsplit.wrap(model, "breakable")), run(model))


def test_hazard_is_named_although_no_shape_repeats(breakable):
    def model(x):
        return wave(x) + x.sum().item()

    with warned("waits for the device") as caught:
        grown = breakable.check_counts(model, range(2, 8), replays=False, capture_sizes=[8])
    assert (len(caught), grown.fallbacks) == (1, 4)
    assert line_of(model, "item()") in caught[0]


def fails_in_capture(machine, hazard, kind=graphsplit.CaptureError):
    """Returns the message. The model, another one and the random generator must all go on."""
    steps = Unguarded(now=torch.cos)

    def model(x, count):
        count.add_(1)
        return wave(steps.now(wave(x) + torch.rand_like(x) * 0)) * 3

    other = Net().to(machine.device)
    fast, other_fast = machine.compile(model), machine.compile(other)
    machine.check(other, fast=other_fast)
    count = torch.zeros(1, device=machine.device)
    fast(machine.randn(4, 6), count)
    steps.now = hazard
    with graphsplit.metadata(scale=2), pytest.raises(kind) as error:
        fast(machine.randn(4, 6), count)
    assert count.item() == 2
    assert gc.isenabled()
    steps.now = torch.cos
    machine.check(model, state=[count], fast=fast)
    assert machine.check(other, fast=other_fast).recordings == 0
    assert kind is ValueError or "state may be partly updated" in str(error.value)
    return str(error.value)


@each_hazard
def test_hazard_that_first_comes_in_the_capture_raises(breakable, hazard, cause):
    message = fails_in_capture(breakable, hazard)
    assert line_of(hazard, "lambda") in message
    assert cause in message
    assert "CUDA error" not in message


def test_hazard_that_the_model_swallows_still_raises(breakable):
    def hazard(x):
        try:
            return x + x.sum().item()
        except Exception:
            return x

    assert line_of(hazard, "item()") in fails_in_capture(breakable, hazard)


def test_error_of_the_model_in_the_capture_passes_as_it_is(breakable):
    def hazard(x):
        raise ValueError("not now")

    assert fails_in_capture(breakable, hazard, ValueError) == "not now"


def test_nested_compile_that_first_fires_in_the_capture(breakable):
    # A process's first compilation patches `nn.Module.__init__`, for which models record again.
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))
    inner = torch.compile(lambda x: x.tan() + 1, backend="eager")

    def hazard(x):
        return inner(x)

    message = fails_in_capture(breakable, hazard)
    assert line_of(hazard, "return") in message
    assert "nested `torch.compile`" in message
    x = breakable.randn(3)
    torch.testing.assert_close(inner(x), x.tan() + 1)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("sizes", [None, [4]])
def test_nested_compile_that_the_first_call_triggers_works(breakable, backend, sizes):
    graphs = []

    def counted(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    @torch.compile(backend=counted)
    def inner(x, state):
        state.add_(1)
        return (x @ x.new_ones(6, 6)).cos() + state

    def model(x, state):
        return wave(inner(wave(x), state)) * 2

    grown = breakable.check(model, state=[breakable.randn(6)], capture_sizes=sizes)
    assert grown.replays == 2
    assert graphs


@pytest.fixture
def tuned(device, tmp_path):
    """A kernel that is autotuned on its first call: Triton's own, or a stand-in in its place."""
    if device == "cuda":
        from tests.kernels import autotuned_double

        return autotuned_double()
    path = tmp_path / "triton" / "runtime" / "autotuner.py"
    path.parent.mkdir(parents=True)
    path.write_text(
        "import functools, torch\n"
        "tune = functools.cache(lambda: torch.cpu.synchronize())\n"
        "def double(x): return tune() or x * 2\n"
    )
    spec = importlib.util.spec_from_file_location("autotuner", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.double


def test_autotuning_that_first_fires_in_the_capture(breakable, tuned):
    message = fails_in_capture(breakable, tuned)
    assert "autotuning first fired" in message
    assert message.startswith(f"cannot capture {__file__.rpartition('breakable')[0]}")


def test_autotuning_that_the_first_call_triggers_works(breakable, tuned):
    assert breakable.check(lambda x: wave(tuned(x)) + tuned(x + 1)).replays == 2


def test_library_that_skips_its_syncs_when_captured(breakable):
    def is_capturing():
        try:
            return torch.cuda.is_current_stream_capturing()
        except RuntimeError:  # This torch has no CUDA.
            return False

    def model(x):
        assert is_capturing() or x.isfinite().all()
        return wave(x) + 1

    breakable.check(model)


@graphsplit.split_op("hazards::positives")
def positives(x: Tensor) -> Tensor:
    return x[x > 0]


@graphsplit.split_op("hazards::count")
def count_positives(x: Tensor) -> int:
    return int((x > 0).sum())


positives.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda x: x * len(positives(x * 2)), "depends on the values"),
        (lambda x: x * count_positives(x + 1), "returns a number"),
    ],
)
def test_split_op_with_results_that_depend_on_data(breakable, model, cause):
    with warned(cause) as caught:
        breakable.check(model, replays=False, calls=6)
    assert line_of(model, "lambda") in caught[0]


def test_result_of_another_shape_raises_once_and_is_never_wrong(breakable):
    def first_rows(x):
        return x[: graphsplit.current_metadata().rows] * 2

    def model(x):
        return first_rows(x + 1).sum(0)

    fast = breakable.compile(model, split_ops=[first_rows])
    with graphsplit.metadata(rows=3):
        breakable.check(model, fast=fast)
    with graphsplit.metadata(rows=1):
        with pytest.raises(graphsplit.CaptureError, match=r"\[1, 6\] where .*\[3, 6\]") as error:
            fast(breakable.randn(4, 6))
        assert line_of(model, "return") in str(error.value)
        breakable.check(model, fast=fast)


def test_metadata_set_inside_the_model(breakable):
    def model(x):
        with graphsplit.metadata(callback=torch.cos):
            return callback(x + 1)

    with graphsplit.metadata(callback=torch.sin), warned("sets metadata"):
        breakable.check(model, replays=False)


@pytest.mark.parametrize("good_calls", [0, 1, 2])
@pytest.mark.parametrize("sizes", [None, [8]])
def test_exception_in_a_body_leaves_the_next_call_correct(wrapped, good_calls, sizes):
    def model(x, count):
        count.add_(1)
        return callback(x * count) + 1

    def fail(x):
        raise KeyError("from the body")

    fast, x = wrapped.compile(model, capture_sizes=sizes), wrapped.randn(4, 6)
    count = torch.zeros(1, device=wrapped.device)
    with graphsplit.metadata(callback=torch.cos):
        for _ in range(good_calls):
            fast(x, count)
        with graphsplit.metadata(callback=fail), pytest.raises(KeyError, match="from the body"):
            fast(x, count)
        assert count.item() == good_calls + 1
        wrapped.check(model, state=[count], fast=fast)


@pytest.mark.parametrize("options", [{}, {"graphs": "full"}, {"capture_sizes": [80]}], ids=str)
def test_random_numbers_are_fresh_and_follow_the_seed(wrapped, options):
    def model(x):
        return ramp(x + torch.rand_like(x)), torch.nn.functional.dropout(x) + torch.randn_like(x)

    fast, x, runs = wrapped.compile(model, **options), wrapped.randn(64), []
    fast(x), fast(x)
    with counting() as grown:
        for _ in range(2):
            torch.manual_seed(7)
            runs.append([fast(x), fast(x)])
    assert grown.replays == 4
    assert not any(map(torch.equal, *runs[0]))
    torch.testing.assert_close(runs[0], runs[1], rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"graphs": "full"}, {"capture_sizes": [8]}], ids=str)
@pytest.mark.filterwarnings("ignore:(?s)not capturing.*another thread")
def test_calls_from_two_threads(wrapped, options):
    net = Net().to(wrapped.device)

    def model(x):
        y = net.first(x)
        return net.last(ramp(y) * y) + y

    fast, start = wrapped.compile(model, **options), threading.Barrier(2)
    inputs = [[wrapped.randn(rows, 6) for _ in range(40)] for rows in (5, 7)]

    @torch.no_grad()
    def work(batches):
        start.wait()
        return [*map(fast, batches)]

    with ThreadPoolExecutor(2) as pool, counting() as grown:
        got = [*pool.map(work, inputs)]
    torch.testing.assert_close(got, [[*map(model, batches)] for batches in inputs])
    assert grown.replays > 60
