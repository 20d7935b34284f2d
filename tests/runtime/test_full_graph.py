"""A full graph captures the split ops too, and with them the metadata that they read."""

import random
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor

import graphsplit
from graphsplit.runtime.devices import graph_device
from graphsplit.runtime.tape import Tape
from tests.support import (
    Machine,
    Net,
    Unguarded,
    accumulate,
    callback,
    counting,
    exchange,
    like_input,
    line_of,
    pair,
    ramp,
    scaled,
    warned,
    wave,
)


@graphsplit.split_op("full::on_host", capturable=False)
def on_host(x: Tensor) -> Tensor:
    return x * graphsplit.current_metadata().step + x.sum().item()


@graphsplit.split_op("full::calls_another")
def calls_another(x: Tensor, times: int) -> Tensor:
    return ramp(x) * times


on_host.register_fake(like_input)
calls_another.register_fake(like_input)


@pytest.fixture
def launches(monkeypatch):
    """How many graphs the latest replay launched."""
    latest, replay = SimpleNamespace(), Tape.replay

    def counting_replay(tape, inputs):
        names = [getattr(entry, "__qualname__", "") for entry in tape.entries]
        latest.graphs = sum(name.startswith("graph_entry") for name in names)
        return replay(tape, inputs)

    monkeypatch.setattr(Tape, "replay", counting_replay)
    return latest


def layers(x, state):
    for index in range(3):
        accumulate(x * 2, state[index])
        x = sum(pair(ramp(x + 1))) + calls_another(exchange(x.cos(), state[index]), index)
    return x * 2


def test_one_graph(shipped, launches):
    shipped.check(layers, state=[shipped.randn(3, 4, 6)], graphs="full")
    assert launches.graphs == 1


def test_bare_backend(machine, launches):
    machine.check(layers, state=[machine.randn(3, 4, 6)], graphs="full")
    assert launches.graphs == 1


def test_each_call_can_choose_and_all_share_one_pool(wrapped, launches):
    fast, state = wrapped.compile(layers), wrapped.randn(3, 4, 6)
    kinds = ["full", "piecewise"] * 2 + random.Random(0).choices(
        ["full", "piecewise", "none"], k=12
    )
    with counting() as grown:
        for index, kind in enumerate(kinds):
            with graphsplit.use_graphs(kind):
                wrapped.check(layers, state=[state], fast=fast, calls=1, replays=False)
            if index > 3 and kind != "none":
                assert (launches.graphs == 1) == (kind == "full")
    assert (grown.recordings, grown.replays) == (2, len(kinds) - 4 - kinds.count("none"))
    assert len(graph_device(state.device, wrapped.options["simulate"])._pools) == 1


def test_unknown_kind_of_graphs():
    with pytest.raises(graphsplit.GraphsplitError, match="Did you mean 'full'"):
        graphsplit.use_graphs("ful").__enter__()


def scaling(x):
    return scaled(x + 1) * 2


def call_with(machine, model, fast, fields):
    """One call for each of the `fields`, which are all kept alive."""
    fields = list(fields)
    with counting() as grown:
        for metadata in fields:
            with graphsplit.metadata(**metadata):
                machine.check(model, fast=fast, calls=1, replays=False)
    return grown.recordings, grown.replays, grown.fallbacks


def test_metadata_tensors_are_copied(wrapped):
    fast = wrapped.compile(scaling, graphs="full")
    fields = ({"scale": wrapped.randn(6)} for _ in range(5))
    assert call_with(wrapped, scaling, fast, fields) == (1, 3, 0)


def test_other_metadata_joins_the_key(wrapped):
    fast = wrapped.compile(scaling, graphs="full")
    fields = ({"scale": scale} for scale in (2, 3) * 4)
    assert call_with(wrapped, scaling, fast, fields) == (2, 4, 0)


def test_metadata_objects_are_checked_by_address(wrapped):
    def body(x):
        batch = graphsplit.current_metadata().batch
        return x * batch.scales[0] + batch.shift

    def model(x):
        return callback(x * 2) + 1

    fast = wrapped.compile(model, graphs="full")
    first, second = (SimpleNamespace(scales=[wrapped.randn(6)], shift=1) for _ in range(2))
    with graphsplit.metadata(callback=body):
        assert call_with(wrapped, model, fast, [{"batch": first}] * 3) == (1, 1, 0)
        first.scales[0].add_(1)
        assert call_with(wrapped, model, fast, [{"batch": first}]) == (0, 1, 0)
        assert call_with(wrapped, model, fast, [{"batch": second}] * 2) == (1, 1, 0)


def test_metadata_that_a_body_writes_to(wrapped):
    def body(x):
        return graphsplit.current_metadata().total.add_(x) + 1

    def run(model):
        with graphsplit.metadata(callback=body, total=(total := x * 0)):
            return [model(x * step) for step in range(5)], total

    def model(x):
        return callback(x * 2) + 1

    x = wrapped.randn(3)
    with counting() as grown:
        torch.testing.assert_close(run(wrapped.compile(model, graphs="full")), run(model))
    assert grown.replays == 3


def test_body_that_changes_its_metadata_is_named_and_runs_every_time(wrapped):
    def body(x):
        graphsplit.current_metadata().log.append(len(x))
        return x + 1

    fast, log = wrapped.compile(lambda x: callback(x * 2) + 1, graphs="full"), []
    with graphsplit.metadata(callback=body, log=log), warned("`metadata.log`"):
        [fast(wrapped.randn(3)) for _ in range(6)]
    assert log == [3] * 6


def test_op_that_is_not_capturable_still_splits_and_reads_what_it_likes(wrapped, launches):
    def model(x):
        return ramp(on_host(scaling(x)[1:]) * 2) + 1

    fast = wrapped.compile(model, graphs="full")
    fields = ({"scale": wrapped.randn(6), "step": step} for step in range(6))
    assert call_with(wrapped, model, fast, fields) == (1, 3, 0)
    assert launches.graphs == 2


def test_split_at_can_say_so_too(wrapped, launches):
    def plain(x):
        return x * x.sum().item()

    graphsplit.split_at(plain, capturable=False)
    wrapped.check(lambda x: ramp(plain(ramp(x) + 1)) * 2, graphs="full")
    assert launches.graphs == 2


def test_field_that_is_read_only_later_joins_the_key(wrapped):
    def body(x):
        fields = graphsplit.current_metadata()
        return x * (fields.scale if fields.is_scaled else 1)

    def model(x):
        return callback(x * 2) + 1

    fast = wrapped.compile(model, graphs="full")
    with graphsplit.metadata(callback=body):
        call_with(wrapped, model, fast, ({"is_scaled": False, "scale": n} for n in range(4)))
        fields = ({"is_scaled": True, "scale": n} for n in (2, 2, 2, 2, 3, 3, 3))
        assert call_with(wrapped, model, fast, fields) == (2, 2, 0)


def test_body_that_syncs_is_named_and_the_call_runs_piecewise(wrapped):
    with warned("capturable=False") as caught:
        grown = wrapped.check(lambda x: wave(x * 2) + 1, graphs="full", calls=6, replays=False)
    assert (len(caught), grown.replays, grown.fallbacks) == (1, 2, 4)
    assert line_of(wave._init_fn.__wrapped__, "item()") in caught[0]


def test_integers_that_only_bodies_read_join_the_key(machine):
    def model(x, times):
        return calls_another(x + 1, times) * 2

    fast = machine.compile(model, graphs="full", dynamic=True)
    for times in (2, 3):
        machine.check(model, lambda times=times: [machine.randn(4, 6), times], fast=fast)


def test_weights_of_a_module_that_a_plain_function_takes(wrapped):
    def plain(module, x):
        return module.first(x)

    def model(x):
        return plain(net, x * 2) + 1

    net = Net().to(wrapped.device)
    fast = wrapped.compile(model, graphs="full", split_ops=[plain])
    wrapped.check(model, fast=fast)
    old, net.first.weight = net.first.weight, torch.nn.Parameter(net.first.weight + 1)
    assert wrapped.check(model, fast=fast).recordings == 1
    del old


def test_workspace_that_a_body_regrows(wrapped):
    workspace = [wrapped.randn(0, 6)]

    def body(x):
        if len(workspace[0]) < len(x):
            workspace[0] = torch.empty_like(x)
        return workspace[0][: len(x)].copy_(x.sin()) + 1

    def model(x):
        return callback(x * 2) * 3

    fast = wrapped.compile(model, graphs="full")
    with graphsplit.metadata(callback=body):
        for rows in (2, 50, 2):
            wrapped.check(model, lambda rows=rows: [wrapped.randn(rows, 6)], fast=fast, calls=5)


def test_exception_in_a_captured_body_leaves_the_next_call_correct(wrapped):
    spy = Unguarded(failures=(failures := []))

    def body(x):
        if spy.failures:
            raise spy.failures.pop()
        return x + 1

    def model(x):
        return callback(x * 2) * 3

    fast = wrapped.compile(model, graphs="full")
    with graphsplit.metadata(callback=body):
        fast(wrapped.randn(4, 6))
        failures.append(KeyError("from the body"))
        with pytest.raises(KeyError, match="from the body"):
            fast(wrapped.randn(4, 6))
        wrapped.check(model, fast=fast)


@pytest.mark.parametrize(
    ("options", "is_capturable", "cuts"),
    [
        ({"graphs": "full"}, True, 1),
        ({"graphs": "full"}, False, 2),
        ({"graphs": "full", "capture_sizes": [8]}, True, 2),
        ({"graphs": "piecewise"}, True, 2),
    ],
)
def test_a_model_for_full_graphs_is_not_cut_at_torchs_own_ops(options, is_capturable, cuts):
    graphsplit.split_at(torch.cumsum, capturable=is_capturable)
    report = graphsplit.explain(
        lambda x: wave(torch.cumsum(x + 1, 1) * 2).sin(), torch.ones(4, 6), options=options
    )
    assert [point.is_cut for point in report.split_points] == [cuts == 2, True]
    assert (len(report.pieces), "not cut" in str(report)) == (cuts + 1, cuts == 1)


def test_full_graph_that_was_compiled_through_a_split_point(device):
    machine = Machine(device, "inductor")
    machine.check(lambda x: (x + 1).cumsum(1).sin(), graphs="full", split_ops=["aten::cumsum"])
