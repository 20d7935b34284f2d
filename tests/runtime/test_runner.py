"""A call takes effect exactly once, and never silently wrong."""

import gc
import itertools
import random
import sys
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import Tensor

import graphsplit
from graphsplit.events import WarmupStarted, listening
from graphsplit.runtime.cache import CALLS_BEFORE_EVICTING
from graphsplit.runtime.devices import graph_device, interface
from graphsplit.runtime.devices.simulated import SimulatedDevice
from tests.support import (
    Machine,
    Net,
    accumulate,
    callback,
    counting,
    no_result,
    scaled,
    warned,
    wave,
)

seen = []


def simple(x):
    return wave(x * 2) + x


def stateful(x, state):
    state.mul_(0.5)
    accumulate(x + 1, state)
    return wave(state) * 2


def test_plain_then_recorded_then_replayed(either):
    fast, state, steps = either.compile(stateful), either.randn(4, 6), []
    for _ in range(4):
        grown = either.check(stateful, state=[state], fast=fast, calls=1, replays=False)
        steps.append((grown.recordings, grown.replays, grown.fallbacks))
    assert steps == [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 1, 0)]


def test_graphs_none_and_the_bare_cpu_record_nothing(machine):
    for options in ({"graphs": "none"}, {"simulate": False})[: 2 if machine.device == "cpu" else 1]:
        grown = machine.check(simple, replays=False, **options)
        assert (grown.recordings, grown.replays, grown.fallbacks) == (0, 0, 0)


def test_all_sizes_replayed_shuffled_and_outputs_kept(either):
    model = Net().to(either.device)
    fast, sizes = either.compile(model, dynamic=True), [40, 2, 17, 300, 5]
    order = [size for size in sizes for _ in range(2)] + random.Random(0).choices(sizes, k=30)
    rows = iter(order)
    grown = either.check(model, lambda: [either.randn(next(rows), 6)], fast=fast, calls=len(order))
    assert (grown.recordings, grown.replays) == (5, 30)


@pytest.mark.parametrize(
    ("change", "recordings"),
    [
        (lambda net: net.load_state_dict(Net().state_dict()), 0),
        (lambda net: setattr(net.first, "weight", torch.nn.Parameter(net.first.weight + 1)), 1),
        (lambda net: setattr(net.last.bias, "data", net.last.bias + 1), 1),
        (lambda net: setattr(net, "offset", net.offset + 1), 1),
        (lambda net: setattr(net, "last", torch.nn.Linear(6, 6, device=net.offset.device)), 1),
    ],
    ids=["in place", "parameter", "data", "buffer", "child"],
)
def test_reloaded_weights(machine, change, recordings):
    model = Net().to(machine.device)
    fast = machine.compile(model)
    machine.check(model, fast=fast)
    old = [tensor.detach() for tensor in model.state_dict().values()]
    change(model)
    assert machine.check(model, fast=fast, calls=2).recordings == recordings
    del old


def test_two_instances_share_code_but_not_recordings(machine):
    models = [Net().to(machine.device) for _ in range(2)]
    fast = [machine.compile(model) for model in models]
    with counting() as grown:
        for index in (0, 1) * 3:
            machine.check(models[index], fast=fast[index], calls=1, replays=False)
    assert (grown.recordings, grown.replays) == (2, 3)


def test_layers_that_share_one_graph_are_all_recorded(machine):
    layers = [Net().to(machine.device) for _ in range(10)]
    fast = [machine.compile(layer) for layer in layers]
    for _ in range(3):
        with counting() as grown:
            for layer, fast_layer in zip(layers, fast, strict=True):
                machine.check(layer, fast=fast_layer, calls=1, replays=False)
    assert grown.replays == 10


def test_each_cache_gets_its_own_recording(machine):
    fast = machine.compile(stateful)
    caches = [machine.randn(4, 6) for _ in range(6)]
    recorded = [machine.check(stateful, state=[c], fast=fast).recordings for c in caches * 2]
    assert recorded == [1] * 6 + [0] * 6


def test_new_views_of_one_cache_replay(machine):
    fast, cache = machine.compile(stateful), torch.zeros(2, 4, 6, device=machine.device)
    with counting() as grown:
        for _ in range(4):
            machine.check(stateful, state=[cache[1]], fast=fast, calls=1, replays=False)
    assert (grown.recordings, grown.replays) == (1, 2)


@pytest.mark.parametrize("keep_alive", [True, False])
def test_changing_addresses_run_uncaptured_with_one_warning(machine, keep_alive):
    fast, kept = machine.compile(stateful), []

    def call_with_new_caches():
        for _ in range(12):
            state = [machine.randn(4, 6)]
            machine.check(stateful, state=state, fast=fast, calls=1, replays=False)
            kept.extend(state * keep_alive)
            del state

    with warned("new address") as caught, counting() as grown:
        call_with_new_caches()
    assert (len(caught), grown.recordings, grown.fallbacks) == (1, 3, 8)
    with counting() as grown:
        machine.check(stateful, state=[machine.randn(4, 6)], fast=fast, replays=False)
    assert grown.replays == 2


def test_recordings_die_with_their_tensors(machine):
    model, state = Net().to(machine.device), machine.randn(4, 6)
    machine.check(model)
    machine.check(stateful, state=[state])
    pool = weakref.ref(graph_device(state.device, machine.options["simulate"]).pool(None))
    memory = [weakref.ref(t.untyped_storage()) for t in (state, model.first.weight, model.offset)]
    del model, state
    gc.collect()
    assert [storage() for storage in memory] == [None] * 3
    assert pool() is None


def test_reset_drops_recordings(machine):
    fast = machine.compile(simple)
    machine.check(simple, fast=fast)
    pool = weakref.ref(graph_device(machine.randn().device, machine.options["simulate"]).pool(None))
    assert pool() is not None
    torch.compiler.reset()
    assert pool() is None


@pytest.mark.parametrize("aliased_first", [True, False])
def test_input_that_shares_memory_with_a_written_one(either, aliased_first):
    def model(row, state):
        state.add_(1)
        return wave(row * 2) + row

    fast, state = either.compile(model), either.randn(4, 6)
    expected_state = state.clone()

    def call(aliased):
        for _ in range(3):
            row = either.randn(6)
            wanted = model(expected_state[1] if aliased else row, expected_state)
            torch.testing.assert_close(fast(state[1] if aliased else row, state), wanted)

    call(aliased_first)
    # Traced with the alias, the row is bound by address like the state. Otherwise it is copied.
    warns = warned("shares memory")
    with nullcontext() if aliased_first else warns:
        call(not aliased_first)
    torch.testing.assert_close(state, expected_state)


def test_written_inputs_that_overlap(either):
    def model(x, first, second):
        first.add_(x)
        second.mul_(2)
        return wave(first + second)

    fast, pool = either.compile(model), either.randn(16)
    expected = pool.clone()
    with counting() as grown:
        for start in (8, 8, 8, 4, 4, 4):
            x = either.randn(8)
            got = fast(x, pool[:8], pool[start : start + 8])
            torch.testing.assert_close(got, model(x, expected[:8], expected[start : start + 8]))
    assert grown.replays == 3


def test_recordings_are_bounded(machine):
    fast = machine.compile(simple, dynamic=True, max_recordings=3)

    def call(rows, calls):
        args = lambda: [machine.randn(rows, 16)]  # noqa: E731
        return machine.check(simple, args, fast=fast, calls=calls, replays=False)

    with warned("max_recordings") as caught:
        recorded = [call(rows, 3).recordings for rows in range(2, 8)]
    assert (recorded, len(caught)) == ([1, 1, 1, 0, 0, 0], 1)
    call(2, 1)
    assert call(9, CALLS_BEFORE_EVICTING + 1).replays == 1
    assert [call(rows, 1).replays for rows in (2, 3, 4)] == [1, 0, 1]


def test_metadata_reaches_bodies_on_every_call(either):
    def model(x):
        return scaled(x + 1) * 2

    fast = either.compile(model)
    with counting() as grown:
        for scale in (1.0, 2.0, either.randn(6), 3, either.randn(4, 1)):
            with graphsplit.metadata(scale=scale):
                either.check(model, fast=fast, calls=1, replays=False)
    assert (grown.recordings, grown.replays) == (1, 3)


def test_request_boundaries_are_not_frozen(machine):
    def per_request_cumsum(x):
        return torch.cat(
            [part.cumsum(0) for part in x.split(graphsplit.current_metadata().lengths)]
        )

    def model(x):
        return callback(x * 2) + 1

    fast = machine.compile(model)
    for lengths in ([8], [8], [1] * 8, [3, 5]):
        with graphsplit.metadata(callback=per_request_cumsum, lengths=lengths):
            machine.check(model, lambda: [machine.randn(8, 6)], fast=fast, calls=3)


def test_body_may_return_and_regrow_its_own_workspace(machine):
    workspace = [machine.randn(0, 6)]

    def through_workspace(x):
        if len(workspace[-1]) < len(x):
            workspace.append(torch.empty_like(x))
        return workspace[-1][: len(x)].copy_(x.sin())

    def model(x):
        return callback(callback(x * 2) + 1) * 3

    fast = machine.compile(model, dynamic=True)
    with graphsplit.metadata(callback=through_workspace):
        for rows in (2, 50, 2):
            machine.check(model, lambda rows=rows: [machine.randn(rows, 6)], fast=fast)


def test_body_gets_the_callers_own_tensors(machine):
    def model(x):
        return callback(x) + 1

    fast = machine.compile(model)
    with graphsplit.metadata(callback=lambda x: seen.append(x) or x + 1):
        for _ in range(4):
            x = machine.randn(3)
            fast(x)
            assert seen.pop() is x


def test_body_that_returns_its_argument_on_a_replay(machine):
    fast, x = machine.compile(lambda x: callback(x * 2)), machine.randn(4, 6)
    with graphsplit.metadata(callback=torch.cos):
        for _ in range(3):
            fast(x)
    with graphsplit.metadata(callback=lambda y: y):
        kept = fast(x)
        fast(x + 1)
    torch.testing.assert_close(kept, x * 2)


@pytest.mark.parametrize("good_calls", [0, 1, 2])
def test_exception_in_a_body_is_not_retried(machine, good_calls):
    def model(count):
        count.add_(1)
        return callback(count * 2) + 1

    def fail(x):
        raise KeyError("from the body")

    fast, count = machine.compile(model), torch.zeros(1, device=machine.device)
    with graphsplit.metadata(callback=torch.cos):
        for _ in range(good_calls):
            fast(count)
        with graphsplit.metadata(callback=fail), pytest.raises(KeyError, match="from the body"):
            fast(count)
        assert count.item() == good_calls + 1
        assert gc.isenabled()
        machine.check(model, list, state=[count], fast=fast)


def test_random_numbers_differ_and_follow_the_seed(either):
    fast = either.compile(lambda x: wave(x + torch.rand_like(x)) + torch.rand_like(x))
    x = either.randn(64)
    fast(x)
    fast(x)
    runs = []
    with counting() as grown:
        for _ in range(2):
            torch.manual_seed(7)
            runs.append([fast(x), fast(x)])
    assert grown.replays == 4
    assert not torch.equal(*runs[0])
    torch.testing.assert_close(runs[0], runs[1], rtol=0, atol=0)


def test_model_called_from_an_op_body(machine):
    inner = machine.compile(simple)
    machine.check(simple, fast=inner)

    def model(x):
        y = x.cos()
        return callback(y * 2) + y

    fast = machine.compile(model)

    def compare():
        for _ in range(4):
            x = machine.randn(4, 6)
            with graphsplit.metadata(callback=inner):
                got = fast(x)
            with graphsplit.metadata(callback=simple):
                torch.testing.assert_close(got, model(x))

    with warned("another graph"):
        compare()


def test_interrupt_at_any_point_leaves_the_device_free():
    """Python raises one on entering a function, or when a built-in one returns."""
    device = SimulatedDevice(torch.device("cpu"))
    for point in itertools.count():
        events = itertools.count()

        def interrupt(frame, event, _, point=point, events=events):
            is_ours = frame.f_code.co_filename == interface.__file__
            if is_ours and event in ("call", "c_return") and next(events) == point:
                raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            device.with_device_lock(int)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        with ThreadPoolExecutor(1) as other:
            assert (
                device.with_device_lock(int)
                == other.submit(device.with_device_lock, int).result()
                == 0
            )
    assert point >= 4


def test_thread_that_a_body_waits_for_does_not_disturb_a_replay(machine, monkeypatch):
    monkeypatch.setattr(interface, "LOCK_TIMEOUT_SECONDS", 0.01)

    def model(x):
        y = x.cos()
        return callback(y * 2) + y

    fast, results = machine.compile(model), {}
    first, second = machine.randn(4, 6), machine.randn(4, 6)

    def other_thread():
        with graphsplit.metadata(callback=torch.sin), torch.no_grad():
            results["second"] = fast(second)

    def meanwhile(x):
        thread = threading.Thread(target=other_thread)
        thread.start()
        thread.join()
        return x.sin()

    with graphsplit.metadata(callback=torch.sin):
        machine.check(model, fast=fast)
        wanted = {"first": model(first), "second": model(second)}
    with warned(""), graphsplit.metadata(callback=meanwhile):
        results["first"] = fast(first)
    torch.testing.assert_close(results, wanted)


def test_replay_skips_the_dispatcher_and_fx(machine):
    stacks = []

    def spy(x):
        stacks.append([frame.filename for frame in traceback.extract_stack()])
        return x + 1

    fast = machine.compile(lambda x: callback(x * 2) + 1)
    with graphsplit.metadata(callback=spy):
        for _ in range(3):
            fast(machine.randn(3))
    plain, _, replayed = ("\n".join(stack) for stack in stacks)
    assert "custom_ops.py" in plain
    assert not any(name in replayed for name in ("custom_ops.py", "_ops.py", "eval_with_key"))


@graphsplit.split_op("runner::forgetful")
def forgetful(x: Tensor, state: Tensor) -> None:
    state.data.add_(x)  # As with a raw kernel, the tensor does not count this write.


@graphsplit.split_op("runner::indirect")
def indirect(x: Tensor) -> None:
    graphsplit.current_metadata().state.add_(x)


forgetful.register_fake(no_result)
indirect.register_fake(no_result)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", [forgetful, lambda x, state: indirect(x)], ids=["given", "found"])
@pytest.mark.parametrize("wrap_mode", [None, "breakable"])
def test_undeclared_write_to_an_input(device, wrap_mode, write, mode):
    machine = Machine(device, "eager", wrap_mode)

    def model(x, state):
        write(x + state, state)
        return state * 2

    def run(model):
        state = x * 0
        with graphsplit.metadata(state=state):
            return [model(x * step, state) for step in range(5)], state

    with mode(), counting() as grown:
        x = machine.randn(3)
        torch.testing.assert_close(run(machine.compile(model)), run(model))
    assert grown.replays == 3


def test_input_that_every_piece_reads_is_copied_once(machine):
    fast = machine.compile(lambda x, shared: wave(wave(x + shared) + shared) + shared)
    x, shared = machine.randn(4, 3), machine.randn(3)
    for _ in range(2):
        fast(x, shared)
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
        fast(x, shared)
    copies = [event.input_shapes[0] for event in profile.events() if event.name == "aten::copy_"]
    assert copies.count([3]) == 1


def test_warm_up_run_waits_for_a_second_call_once_many_shapes_are_new(breakable):
    fast, events = breakable.compile(torch.sin), []
    with listening(events.append):
        grown = breakable.check_counts(torch.sin, range(2, 14), fast=fast, replays=False)
    assert (sum(isinstance(x, WarmupStarted) for x in events), grown.fallbacks) == (8, 0)
    assert breakable.check_counts(torch.sin, [13, 13, 13], fast=fast).replays == 1
