"""The private names behind split points that take objects, and whose results change in size."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables.builder import VariableBuilder

from graphsplit import _torch


class Box:
    def __init__(self):
        self.early, self.late, self.items = 1, 2, [3]

    def scale(self, x):
        return x * self.early


@pytest.fixture
def trace_with(monkeypatch):
    """Compile a function, with a tracer for `Box.scale`. The hooks are undone afterwards."""
    tables = {flag: dict(VariableBuilder._type_dispatch_impl(flag)) for flag in (False, True)}
    monkeypatch.setattr(VariableBuilder, "_type_dispatch_impl", staticmethod(tables.get))
    inline = InstructionTranslatorBase.inline_user_function_return
    monkeypatch.setattr(InstructionTranslatorBase, "inline_user_function_return", inline)

    def compile_with(tracer, function):
        _torch.follow_reads()
        _torch.intercept_calls(lambda called, *_: tracer if called is Box.scale else None)
        return torch.compile(function, backend=lambda graph, _: graph.forward, fullgraph=True)

    return compile_with


def emit_scale(call):
    (box, x), _ = call.arguments()
    given = call.input_for(box)
    assert isinstance(given.node.meta["example_value"], _torch.ObjectInput)
    return call.emit(Box.scale, [given, x], x.node.meta["example_value"].clone())


def test_object_is_an_input_of_the_graph(trace_with):
    traces, other = [], Box()
    fast = trace_with(lambda c: traces.append(c) or emit_scale(c), lambda x, box: box.scale(x))
    other.early = 5
    assert [fast(torch.ones(()), box).item() for box in (Box(), other)] == [1, 5]
    assert len(traces) == 1


def test_trace_reads(trace_with):
    box, found, held = Box(), [], set()

    def tracer(call):
        reads = call.per_trace(lambda x: _torch.TraceReads(x, lambda: held.update(reads.objects)))
        found.append(reads)
        assert reads.has_pending_store({id(box)}, {"stored"})
        assert not reads.has_pending_store({id(box)}, {"early"})
        reads.expose({id(box), id(box.items)})
        return emit_scale(call)

    def model(x, box):
        box.stored, items, early = 0, box.items, box.early
        return box.scale(x) + box.late + len(items), early

    trace_with(tracer, model)(torch.ones(()), box)
    (reads,) = found
    assert {name for _, name in reads.attributes} & {"early", "late", "__dict__"} == {"late"}
    assert id(box.items) in held
    assert "late" not in reads.reloaded


@pytest.mark.parametrize("read", [len, lambda y: y.shape[0], lambda y: y.size(0), torch.sum])
def test_was_size_read(trace_with, read):
    results = []

    def tracer(call):
        variable = emit_scale(call)
        results.append(variable.as_proxy().node.meta["example_value"])
        return variable

    trace_with(tracer, lambda x, box: x + read(box.scale(x)))(torch.ones(2), Box())
    assert _torch.was_size_read(results[0]) == (read is not torch.sum)


def test_restart_trace(trace_with):
    calls = []

    def tracer(call):
        calls.append(call)
        return _torch.restart_trace() if len(calls) == 1 else None

    assert trace_with(tracer, lambda x, box: box.scale(x) + 1)(torch.ones(()), Box()) == 2
    assert len(calls) == 2


def test_let_attention_ask(trace_with):
    def tracer(call):
        (box, x), _ = call.arguments()
        given, size = call.input_for(box), _torch.new_unbacked_size(call.fake_mode)
        _torch.let_attention_ask(call.fake_mode, {size.node.expr: 3})
        return call.emit(
            Box.scale, [given, x], x.node.meta["example_value"].new_empty(1, 1, size, 4)
        )

    def model(x, box, mask):
        keys = box.scale(x)
        return F.scaled_dot_product_attention(x, keys, keys, mask)

    arguments = torch.randn(1, 1, 3, 4), Box(), torch.randn(3, 3)
    torch.testing.assert_close(trace_with(tracer, model)(*arguments), model(*arguments))


def test_attention_may_ask_anything_of_an_unbacked_size():
    mode = _torch.symbolic_mode()
    size, unknown = _torch.new_size(mode, 5), _torch.new_unbacked_size(mode)
    _torch.let_attention_ask(mode, {unknown.node.expr: size.node.expr})
    guards = _torch.guard_count(mode)
    with _torch.running_node(torch.fx.Graph().call_function(F.scaled_dot_product_attention)):
        assert (bool(unknown % 8 == 0), bool(unknown > 4), int(unknown)) == (False, True, 5)
    assert _torch.guard_count(mode) == guards
    with pytest.raises(RuntimeError, match="data-dependent"):
        bool(unknown > 6)


def test_unguarded_sizes():
    mode = _torch.symbolic_mode()
    size, unknown = _torch.new_size(mode, 5), _torch.new_unbacked_size(mode)
    guards = _torch.guard_count(mode)
    with _torch.unguarded_sizes(mode, {unknown.node.expr: size.node.expr}, pins=True) as pinned:
        assert (bool(unknown > 4), int(size)) == (True, 5)
    assert (pinned, _torch.guard_count(mode)) == ({size.node.expr}, guards)
    with _torch.unguarded_sizes(mode, {}, pins=True):
        assert size < 9
    assert _torch.guard_count(mode) == guards + 1


def test_sizes_from_data_and_logs(monkeypatch):
    logger, records = logging.getLogger("torch._subclasses.fake_tensor"), []
    monkeypatch.setattr(logger, "callHandlers", records.append)
    mode = _torch.symbolic_mode()
    with _torch.fake_execution(mode), _torch.sizes_from_data(mode), _torch.without_logs():
        assert isinstance(torch.ones(3).nonzero().shape[0], torch.SymInt)
        with pytest.raises(RuntimeError):
            torch.ones(2, 3) @ torch.ones(2, 3)
    assert not records
