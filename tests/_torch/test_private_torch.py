"""Each use of torch's private API, tested alone, so that a new torch names what it broke."""

import ast
import functools
import inspect
import os
import threading
import uuid
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import graphsplit
from graphsplit import _torch
from graphsplit._torch.dynamo import backend_and_options, compile_mode
from graphsplit._torch.frames import (
    Frame,
    in_own_frame,
    intercept_frames,
)
from graphsplit._torch.inductor import (
    Artifact,
    adopt_guards,
    caches_are_disabled,
    compile_with_inductor,
    compiler_settings,
    inductor_entry,
    inductor_has_custom_passes,
    inductor_writes,
    load_artifact,
)
from graphsplit._torch.module_state import following_module_state
from graphsplit._torch.traces import (
    GuardSpec,
    Trace,
    TraceLoader,
    collecting_unguarded,
    earlier_entries,
    export_trace,
    portable_name,
    portable_source,
    tensor_traits,
)
from graphsplit.analysis.patching import Patches
from tests.support import line_of

CPU = torch.device("cpu")
PACKAGE = Path(graphsplit.__file__).parent
OF_TRANSFORMERS = "internals.py", "generation.py"


def test_no_other_module_touches_private_names():
    def is_private(name):
        return name.startswith("_") and not name.endswith("__") and name != "_replace"

    found = []
    exempt = {
        *PACKAGE.glob("_torch/*"),
        *(PACKAGE / "transformers" / name for name in OF_TRANSFORMERS),
    }
    for path in set(PACKAGE.rglob("*.py")) - exempt:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
                parts = [
                    part for name in names if ".torch." in f".{name}" for part in name.split(".")
                ]
            elif isinstance(node, ast.Attribute):
                is_ours = ast.unparse(node.value) in ("self", "cls", "super()", "recordings")
                parts = [] if is_ours else [node.attr]
            else:
                continue
            found += [f"{path.name}:{node.lineno}" for part in parts if is_private(part)]
    assert found == []


def test_each_export_is_tested_here():
    def used_in(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and "._torch." in node.module:
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "_torch":
                yield node.attr

    exported = {name for path in PACKAGE.rglob("*.py") for name in used_in(path)}
    assert exported > {"Frame", "schema_of"}
    tested = {name for path in Path(__file__).parent.glob("*.py") for name in used_in(path)}
    assert exported - tested == set()


def body(x: Tensor) -> Tensor:
    return x.cos()


op = torch.library.custom_op("private::op", body, mutates_args=())
op.register_fake(torch.empty_like)


def traced(function, *args, look=lambda graph: graph, **settings):
    """What `look` makes of each graph, from inside the backend call."""
    seen = []

    def backend(graph, inputs, options=None):
        seen.append(look(graph))
        return graph

    torch.compile(function, backend=backend, **settings)(*args)
    return seen


def test_operators():
    overload = _torch.overload_of(op)
    assert isinstance(op, _torch.CustomOpDef)
    assert isinstance(overload, _torch.OpOverload)
    assert isinstance(overload.overloadpacket, _torch.OpOverloadPacket)
    assert isinstance(torch.ops.higher_order.cond, _torch.HigherOrderOperator)
    assert _torch.schema_of(overload).name == "private::op"
    assert _torch.packet_name(overload.overloadpacket) == "private::op"
    assert "private::op" in _torch.registered_op_names()


def test_python_kernel():
    assert _torch.python_kernel(_torch.overload_of(op), CPU) is body
    assert _torch.python_kernel(torch.ops.aten.cos.default, CPU) is None


def test_call_past_function_modes():
    seen = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    x = torch.ones(1)
    with Spy():
        _torch.call_past_function_modes(_torch.overload_of(op), (x,), {})
    assert Tensor.cos in seen


def test_dispatch_mode_sees_scalar_reads():
    class Answer(_torch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return 42 if func is _torch.READ_SCALAR else func(*args, **(kwargs or {}))

    with Answer():
        assert torch.zeros((), dtype=torch.int64).item() == 42


def test_storages_and_write_counts():
    x = torch.zeros(4)
    assert _torch.storage_id(x[1:]) == _torch.storage_id(x) != _torch.storage_id(x + 1)
    assert [_torch.write_count(x), _torch.write_count(x.add_(1))] == [0, 1]
    unowned, owner = _torch.unowned_storage(x.untyped_storage()), weakref.ref(x.untyped_storage())
    assert (unowned.data_ptr(), unowned.nbytes()) == (x.data_ptr(), 16)
    del x
    assert owner() is None


def test_allocating_in_a_pool(gpu):
    def pool_of(tensor):
        segments = torch.cuda.memory_snapshot()
        return next(
            tuple(segment["segment_pool_id"])
            for segment in segments
            if 0 <= tensor.data_ptr() - segment["address"] < segment["total_size"]
        )

    torch.cuda.init()  # This may be the first test to use the GPU.
    pool = torch.cuda.graph_pool_handle()
    with _torch.allocating_in_pool(0, pool, release=False):
        inside = gpu.randn(4)
    assert (pool_of(inside), pool_of(gpu.randn(4))) == (tuple(pool), (0, 0))
    with pytest.raises(RuntimeError, match="not currently recording"):
        _torch.stop_allocating_in_pool(0, pool)


def test_blas_workspaces_are_freed(gpu):
    matrix = gpu.randn(16, 16)
    matrix @ matrix
    before = torch.cuda.memory_allocated()
    _torch.free_blas_workspaces()
    assert torch.cuda.memory_allocated() < before


def test_triton_launches(gpu):
    import triton
    import triton.language as tl

    @triton.jit
    def copy(source, target, NAME: tl.constexpr):
        tl.store(target, tl.load(source))

    def look(graph):
        (node,) = [n for n in graph.graph.nodes if "constant_args_idx" in n.kwargs]
        launch = torch.fx.map_arg(node.kwargs, lambda n: n.meta["example_value"])
        constants = _torch.triton_constants(launch["constant_args_idx"])
        return _torch.triton_writes(launch), isinstance(constants, dict)

    def launch(x, y):
        copy[(1,)](x, y, NAME=1)

    assert traced(launch, gpu.randn(1), gpu.randn(1), look=look) == [(["target"], True)]


def test_fake_execution_and_fake_copies():
    real = torch.ones(3)

    def look(graph):
        mode = _torch.backend_fake_mode()
        assert isinstance(mode, _torch.FakeTensorMode)
        with _torch.fake_execution(mode):
            result = (real + 1).nonzero()
        assert not mode.allow_non_fake_inputs
        assert not mode.shape_env.pending_fresh_unbacked_symbols
        return result, _torch.copy_with_fake_tensors([real], mode)[0]

    (fakes,) = traced(torch.cos, real, look=look, fullgraph=True)
    assert [type(fake) for fake in fakes] == [_torch.FakeTensor] * 2


def test_state_changes():
    def model(x):
        with torch.enable_grad(), torch.autocast("cpu"), torch.inference_mode():
            y = x + 1
        with sdpa_kernel(SDPBackend.MATH):
            return y + 1

    (graph,) = traced(model, torch.ones(1))
    assert {_torch.state_change(node) for node in graph.graph.nodes} == {
        *(None, "grad", "enter autocast", "exit autocast", "enter inference", "exit inference"),
        *("attention", "attention backend"),
    }
    with sdpa_kernel(SDPBackend.MATH):
        assert _torch.enabled_attention_backends() == ["MATH"]


def test_kinds_of_input():
    norm = torch.nn.BatchNorm1d(3, affine=False).eval()

    def look(graph):
        inputs = graph.graph.find_nodes(op="placeholder")
        return sum(map(_torch.is_module_state, inputs)), sum(map(_torch.is_wrapped_float, inputs))

    def model(x, factor):
        return (x + norm.running_mean) * factor

    assert traced(model, torch.ones(3), 0.5, look=look, dynamic=True) == [(1, 1)]


def test_a_subclass_among_the_inputs():
    class Image(Tensor):
        pass

    def look(graph):
        return sum(map(_torch.is_subclass_input, graph.graph.nodes))

    x = torch.ones(3)
    inputs = x, torch.nn.Parameter(x.clone()), x.clone().as_subclass(Image)
    assert traced(lambda x, y, z: x + y + z, *inputs, look=look) == [1]


def test_place_of_a_graph_in_the_call():
    def broken(x):
        y = x + 1
        torch._dynamo.graph_break()
        return y * 2

    def look(graph):
        frame, outermost = _torch.enclosing_call()
        assert frame.f_back.f_code is traced.__code__
        return outermost, _torch.ends_in_graph_break(graph)

    assert traced(lambda x: x + 1, torch.ones(1), look=look) == [(True, False)]
    assert traced(broken, torch.ones(1), look=look) == [(True, True), (False, False)]
    assert _torch.enclosing_call() == (None, False)


def test_compile_with_inductor():
    def look(graph):
        with _torch.backend_fake_mode():
            example = torch.empty(2)
        module = torch.fx.symbolic_trace(lambda x: (x * 3,))
        return compile_with_inductor(module, [example], None)[0]

    (compiled,) = traced(torch.cos, torch.ones(1), look=look)
    assert compiled(torch.ones(2))[0].tolist() == [3, 3]


def test_dynamos_cache():
    def model(x):
        return x + 1

    with _torch.no_recompile_limit():
        for size in range(12):
            codes = traced(model, torch.ones(size), look=lambda _: _torch.code_being_compiled())
    assert codes == [model.__code__]
    assert _torch.compiled_version_count(model.__code__) == 12
    _torch.forget_compiled(model.__code__)
    assert _torch.compiled_version_count(model.__code__) == 0


@pytest.mark.parametrize("model", [body, torch.nn.Linear(1, 1)])
def test_uncompiled(model):
    compiled = torch.compile(model, backend=print, options={"a": 1})
    assert _torch.uncompiled(compiled) == (model, print, {"a": 1})
    assert _torch.uncompiled(model) == (model, None, None)


def test_backend_and_options():
    def backend(graph, inputs, options):
        return graph.forward

    compiled = torch.compile(torch.nn.ReLU(), backend=backend, options={"level": 1})
    assert backend_and_options(compiled.dynamo_ctx.callback) == (backend, {"level": 1})
    assert backend_and_options(backend) == (backend, None)
    assert compile_mode(compiled.dynamo_ctx.callback) is None
    tuned = torch.compile(torch.nn.ReLU(), backend=backend, mode="tuned")
    assert compile_mode(tuned.dynamo_ctx.callback) == "tuned"


def test_module_compiled_in_place():
    module = torch.nn.Linear(1, 1)
    module.compile(backend=print, options={"a": 1})
    assert _torch.uncompiled(module) == (module, print, {"a": 1})


def test_dynamo_would_inline():
    assert _torch.dynamo_would_inline(body)
    assert not _torch.dynamo_would_inline(torch.nn.functional.softmax)


def test_separate_symbols():
    def symbols(graph):
        return sum(isinstance(x.meta.get("example_value"), torch.SymInt) for x in graph.graph.nodes)

    with _torch.separate_symbols():
        assert traced(body, torch.ones(3, 3), look=symbols, dynamic=True) == [2]


def test_following_module_state():
    class Counts(torch.nn.Module):
        def forward(self, x):
            self.count += 1
            return x * self.count

    module, graphs = Counts(), []
    module.count = 2
    fast = torch.compile(module, backend=lambda graph, _: graphs.append(graph) or graph)
    with following_module_state(lambda source: module):
        assert [fast(torch.ones(())).item() for _ in range(5)] == [3, 4, 5, 6, 7]
    assert len(graphs) <= 3


def test_intercept_calls(monkeypatch):
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase
    from torch._dynamo.variables.builder import VariableBuilder

    # Undo the test's hook afterwards, whether or not graphsplit's own is in place.
    tables = functools.cache(lambda trace_numpy: dict(original(trace_numpy)))
    original = VariableBuilder._type_dispatch_impl
    monkeypatch.setattr(VariableBuilder, "_type_dispatch_impl", staticmethod(tables))
    inline = InstructionTranslatorBase.inline_user_function_return
    monkeypatch.setattr(InstructionTranslatorBase, "inline_user_function_return", inline)

    def trace(call: _torch.TracedCall):
        (x,), _ = call.arguments()
        assert call.stack[-1].filename == __file__
        if x.node.meta["example_value"].ndim:
            call.break_graph("only scalars")
        return call.emit(torch.sin, [x], x.node.meta["example_value"].sin())

    def choose(function, backend, options) -> _torch.Tracer | None:
        return trace if function is body and options == {"mine": True} else None

    def model(x):
        return body(x + 1)

    _torch.intercept_calls(choose)
    assert "sin" in traced(model, torch.ones(()), options={"mine": True})[0].code
    assert "cos" in traced(model, torch.ones(()))[0].code
    assert len(traced(model, torch.ones(1), options={"mine": True})) == 2


def test_composites_and_decompositions():
    aten, x = torch.ops.aten, torch.randn(2, 2)
    assert [*map(_torch.is_composite, (aten.linear.default, aten.mm.default))] == [True, False]
    torch.testing.assert_close(_torch.call_composite(aten.matmul.default, (x, x), {}), x @ x)
    torch.testing.assert_close(_torch.decomposition(aten.matmul.default)(x, x), x @ x)
    torch.testing.assert_close(_torch.decomposition(aten.trace.default)(x), x.trace())
    assert _torch.decomposition(_torch.overload_of(op)) is None


def test_without_modes():
    seen = []

    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(self)
            return func(*args)

    class Ops(_torch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(self)
            return func(*args)

    x = torch.ones(1)
    with Functions() as first, Functions() as second, Ops() as third:
        with _torch.without_modes(lambda mode: mode is not second):
            x.cos()
        x.cos()
    assert seen == [second, second, first, third]


def test_tables_of_a_module():
    module = torch.nn.Linear(1, 1)
    module.child = torch.nn.ReLU()
    module.register_forward_hook(print)
    tables = _torch.module_tables(module)
    assert [*map(len, tables)] == [2, 0, 1, 0, 1]
    counted = [_torch.is_hook_table(module, table) for table in tables]
    assert counted == [False, False, False, True, True]
    assert [i for i, table in enumerate(tables) if _torch.is_buffer_table(module, table)] == [1]
    assert vars(module).keys() - _torch.MODULE_BOOKKEEPING == {
        "training",
        "in_features",
        "out_features",
    }


def test_marks_and_layouts():
    x, static = torch.ones(2, 2), torch.ones(1)
    torch._dynamo.mark_static_address(static)
    assert [*map(_torch.is_marked_static, (x, static))] == [False, True]
    check = _torch.layout_check([x])
    assert [*map(check, (x + 1, x.t(), x.int(), None))] == [True, False, False, False]


def test_current_stream(gpu):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        assert _torch.current_stream_id(0) == side.stream_id
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        is_capturing = _torch.is_stream_capturing()
        gpu.randn(1)
    assert (is_capturing, _torch.is_stream_capturing()) == (True, False)


def test_symbolic_sizes():
    mode = _torch.symbolic_mode()
    size = _torch.new_size(mode, 5)
    assert _torch.new_size(mode, 5).node.expr != size.node.expr
    with _torch.without_guards(mode):
        assert size > 4
    assert _torch.guard_count(mode) == 0
    assert bool(size == 5)
    ((guard, line),) = _torch.size_guards(mode)
    assert line == line_of(test_symbolic_sizes, "assert bool" + "(")
    assert guard.free_symbols
    assert not _torch.with_known_sizes(mode, guard).free_symbols


def test_guards_and_inputs_of_a_traced_function():
    def function(x):
        return x + 1 if x.shape[0] > 2 else x

    def look(graph):
        lines = [line for _, line in _torch.size_guards(_torch.backend_fake_mode())]
        return lines, _torch.origin_of(graph.graph.find_nodes(op="placeholder")[-1])

    x = torch.ones(3)
    _torch.mark_dynamic(x, 0)
    ((lines, (name, value)),) = traced(function, x, look=look)
    assert (lines, name, value is x) == ([line_of(function, "return")], "L['x']", True)


def test_fakes_made_past_the_dispatch():
    mode = _torch.symbolic_mode()
    size = _torch.new_size(mode, 5)
    base = _torch.new_fake(mode, size * 4, torch.int32, CPU)
    view = _torch.fake_view(base, (size, 2), (4, 1), 1)
    for each in view, _torch.alias_of(view):
        assert _torch.is_plain_fake(each)
        assert (each.fake_mode, each.device, each.dtype) == (mode, CPU, torch.int32)
        assert str((*each.shape, *each.stride(), each.storage_offset())) == f"({size}, 2, 4, 1, 1)"
        assert _torch.storage_id(each) == _torch.storage_id(base)
    assert _torch.guard_count(mode) == 0
    with _torch.fake_execution(mode):
        assert not _torch.is_plain_fake(torch.tensor(1))


def kernel_choices():
    return _torch.attention_choices(), _torch.precision_choices()


def test_kernel_choices():
    found = {kernel_choices()}
    for backend in SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION:
        with sdpa_kernel(backend):
            found.add(kernel_choices())
            assert _torch.enabled_attention_backends() == [backend.name]
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    found.add(kernel_choices())
    matmul.fp32_precision = before
    assert len(found) == 5


def test_fake_with_a_dynamic_size():
    ops = torch.ops.aten.nonzero.default, _torch.overload_of(op)
    assert [_torch.fake_has_dynamic_size(each, [torch.ones(1)], {}) for each in ops] == [
        True,
        False,
    ]


def test_frames_can_be_kept_from_the_compiler():
    def inner(x):
        return x + 1

    x = torch.ones(1)
    with Patches() as patches:
        patches.add(_torch.frame_compiler(), _torch.leave_frame_uncompiled)
        assert traced(inner, x) == []
    assert len(traced(inner, x)) == 1
    skipped = lambda x: (lambda: x * 2)()  # noqa: E731
    _torch.never_compile(skipped.__code__)
    assert traced(skipped, x) == []
    assert len(traced(lambda x: (x + 1, _torch.break_graph(), x + 2), x)) == 2


def test_unguarded_dispatch_mode():
    class Mode(_torch.UnguardedDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return inspect.currentframe().f_back.f_code.co_name == name and func(*args)

    x, name = torch.ones(1), "test_unguarded_dispatch_mode"
    with Mode():
        assert x.cos() is not False


def test_inductors_entry():
    writes = []

    def spy(proceed, compiled, inputs):
        writes.extend(inputs[index] for index in inductor_writes(compiled))
        return proceed(compiled, inputs)

    compiled, x, state = (
        torch.compile(lambda x, state: state.add_(x) * 2),
        *torch.ones(2, 3).clone(),
    )
    compiled(x.clone(), state.clone())
    with Patches() as patches:
        patches.add(inductor_entry(), spy)
        compiled(x.clone(), state := state.clone())
    assert [tensor is state for tensor in writes] == [True]


def test_own_frames_do_not_share_what_dynamo_learns():
    def placeholders(graph):
        return len(graph.graph.find_nodes(op="placeholder"))

    for size in range(2, 12):
        assert traced(in_own_frame(body), torch.ones(size), look=placeholders) == [1]


def test_a_hollow_tensor_turns_into_a_real_one():
    class Hollow(Tensor):
        @classmethod
        def __torch_dispatch__(cls, *args, **kwargs):
            raise NotImplementedError

    real = torch.randn(3, 4).t()
    hollow = _torch.hollow_like(real, Hollow)
    assert (hollow.shape, hollow.stride()) == (real.shape, real.stride())
    with pytest.raises(RuntimeError, match="data pointer"):
        hollow.data_ptr()
    held = weakref.ref(hollow)
    _torch.turn_into(hollow, real)
    assert (type(held()), hollow.data_ptr(), type(real)) == (Tensor, real.data_ptr(), Tensor)


def test_without_function_modes():
    with torch.device("meta"), _torch.without_function_modes():
        assert torch.empty(1).device == CPU


def test_refusing_guards(capfd):
    mode = _torch.symbolic_mode()
    size = _torch.new_size(mode, 5)
    with _torch.refusing_guards(mode), pytest.raises(RuntimeError, match="can vary"):
        bool(size > 4)
    assert (_torch.guard_count(mode), capfd.readouterr().err) == (0, "")
    assert (bool(size > 4), _torch.guard_count(mode)) == (True, 1)


def test_an_artifact_runs_again_and_keeps_its_guards():
    mode = _torch.symbolic_mode()
    rows = _torch.new_size(mode, 5)
    with mode:
        inputs = [rows, torch.empty(rows)]
    module = torch.fx.symbolic_trace(lambda rows, x: (x + 1,))
    _, artifact = compile_with_inductor(module, inputs, "key")
    assert "def call(" in artifact.source
    assert load_artifact(artifact)(3, torch.zeros(3))[0].tolist() == [1, 1, 1]

    before = _torch.guard_count(mode)
    assert not adopt_guards(Artifact("", b"", "L['t0'] > 9"), inputs)
    assert _torch.guard_count(mode) == before
    assert adopt_guards(Artifact("", b"", "L['t0'] < 9"), inputs)
    assert _torch.guard_count(mode) == before + 1


def test_an_artifact_has_source_whichever_of_torchs_caches_hit():
    module = functools.partial(torch.fx.symbolic_trace, lambda x: (x + 2,))
    for key in ("key", "key", None, None):
        _, artifact = compile_with_inductor(module(), [torch.empty(3)], key)
        assert artifact.source.count("def call(") == 1
        assert (artifact.data is None) is (key is None)


def test_constants_are_pickled_outside_fake_mode(monkeypatch):
    """On a GPU, pickling one in fake mode would crash the process."""
    graph = torch.fx.Graph()
    x = graph.placeholder("x")
    constant = graph.call_function(torch.tensor, ([*map(float, range(24))],))
    graph.output((graph.call_function(torch.add, (x, constant)),))
    reduce, modes = torch.storage.TypedStorage.__reduce__, []

    def spy(storage):
        modes.append(torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE))
        return reduce(storage)

    monkeypatch.setattr(torch.storage.TypedStorage, "__reduce__", spy)
    module = torch.fx.GraphModule({}, graph)
    _, artifact = compile_with_inductor(module, [torch.empty(24)], uuid.uuid4().hex)
    assert modes == [None, None]  # For torch's cache, and for the artifact.
    assert load_artifact(artifact)(torch.zeros(24))[0].tolist() == [*range(24)]


def test_only_the_tracing_thread_collects_unguarded_values():
    from torch._dynamo import symbolic_convert
    from torch._dynamo.variables import PythonModuleVariable

    def read(module):
        PythonModuleVariable(module)
        skips_os.append(symbolic_convert.is_stdlib(os))

    found, skips_os = [], []
    with collecting_unguarded(found):
        read(ast)
        (thread := threading.Thread(target=read, args=[inspect])).start()
        thread.join()
    read(weakref)
    assert (found, skips_os) == ([ast], [False, True, True])


def test_export_trace_refuses_a_global_that_cannot_be_imported():
    output = SimpleNamespace(global_scope={"added": object()}, installed_globals={"added"})
    assert export_trace(body.__code__, body.__code__, output, [], set()) is None


def test_earlier_entries():
    assert earlier_entries({"cache_entry": 1}) == 1
    assert earlier_entries({"cache_entry": 1, "cache_entries": [1, 2]}) == [1, 2]


def test_settings_that_a_cache_must_follow():
    before = compiler_settings()
    with torch._inductor.config.patch(size_asserts=False):
        assert compiler_settings() != before
    with torch.enable_grad():
        assert compiler_settings() != before
    assert not inductor_has_custom_passes()
    with torch._inductor.config.patch(post_grad_custom_post_pass=print):
        assert inductor_has_custom_passes()
    assert not caches_are_disabled()
    with torch.compiler.config.patch(force_disable_caches=True):
        assert caches_are_disabled()


def test_a_frame_adopts_the_trace_of_another(monkeypatch):
    from torch._dynamo import convert_frame

    frames = []

    def backend(graph, inputs):
        frames[-1].note_backend_call()
        return graph

    def handle(frame):
        frames.append(frame)
        if frames[0] is frame:
            return frame.compile()
        frame.loader.add_globals(trace := frames[0].trace)
        return frame.adopt(trace, frame.loader.guards_for(trace), lambda x: (x - 1,))

    def function(x):
        return x + len(x)

    monkeypatch.setattr(convert_frame, "_compile", convert_frame._compile)
    intercept_frames(backend, handle)
    for expected in (1, -1):
        torch.compiler.reset()
        assert torch.compile(function, backend=backend)(torch.zeros(1)).item() == expected
    assert type(frames[0]) is Frame
    assert type(frames[0].loader) is TraceLoader
    trace = frames[0].trace
    assert type(trace) is Trace
    assert portable_name("__compiled_fn_1_a") in trace.bytecode.co_names

    (guard,) = (guard for guard in trace.guards if guard.kind == "TENSOR_MATCH")
    assert guard == GuardSpec(guard.source, "TENSOR_MATCH", {})
    kind, fields = portable_source(guard.source)
    assert kind(*fields) == guard.source
    assert portable_source("no source") is None
    plain = tensor_traits(tensor := torch.zeros(3), guard.source)
    _torch.mark_dynamic(tensor, 0)
    assert tensor_traits(tensor, guard.source) != plain


def test_what_a_compiler_sees_of_functions_and_ops():
    assert _torch.is_assumed_constant(torch.compiler.assume_constant_result(lambda: 1))
    assert not _torch.is_assumed_constant(body)
    assert _torch.fake_function(torch.ops.private.op.default) is torch.empty_like
    assert _torch.is_opaque(torch.ops.private.op.default)
    assert not _torch.is_opaque(torch.ops.aten.linear.default)
    inlined = torch.library.triton_op("private::inlined", body, mutates_args=())
    assert not _torch.is_opaque(_torch.overload_of(inlined))
    casting = torch.library.custom_op("private::casting", body, mutates_args=())
    casting.register_autocast("cpu", torch.float16)
    assert not _torch.is_opaque(_torch.overload_of(casting))


def test_the_order_of_attention_backends_stays_once_settled(device):
    query = torch.randn(1, 2, 4, 8, device=device, dtype=torch.bfloat16)
    _torch.settle_attention_order()
    before = kernel_choices()
    torch.nn.functional.scaled_dot_product_attention(query, query, query)
    assert kernel_choices() == before


def test_keep_gpu_busy(gpu):
    torch.cuda.synchronize()
    _torch.keep_gpu_busy(2 * 10**9)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


@pytest.mark.parametrize("dtype", [torch.int32, torch.float64])
def test_copy_together(device, dtype):
    sources = [torch.arange(6, device=device).to(kind) for kind in (torch.int32, dtype, dtype)]
    sources[1:] = sources[1].view(2, 3).T, sources[2][5]
    targets = [source.new_zeros(source.shape) for source in sources]
    _torch.copy_together(targets, sources)
    _torch.copy_together([], [])
    torch.testing.assert_close(targets, sources)
