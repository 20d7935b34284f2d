"""Each value of the state that captured code reads gives eager's result, and keeps its recording.

Each case returns a model, and a function that sets the state to 1 or to 2.
"""

import argparse
import collections
import contextvars
import cProfile
import dataclasses
import enum
import functools
import gc
import logging
import operator
import os
import sys
import threading
import types
import warnings
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graphsplit
from tests.support import Machine, callback, counting, like_input, warned, wave

CASES = {}
FLAG, TABLE, CONFIG = 1, None, SimpleNamespace(scale=1)


def case(function):
    CASES[function.__name__.replace("_", " ")] = function
    return function


def module(forward, **attributes):
    made = type("Model", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(made, name, value)
    return made


def setting(owner, name):
    return lambda value: setattr(owner, name, value)


def times(factor):
    return lambda x, *args, **kwargs: x * factor


TIMES = {1: times(1), 2: times(2)}


@case
def a_global(patch, device):
    return lambda x: x * FLAG, lambda value: patch.setitem(globals(), "FLAG", value)


@case
def a_global_of_a_helper_in_one_branch(patch, device):
    def helper(x):
        return x * CONFIG.scale * 5

    model = module(lambda self, x: helper(x) if FLAG == 2 else x + 1)
    return model, lambda value: patch.setitem(globals(), "FLAG", value)


@case
def a_global_tensor(patch, device):
    tables = {value: torch.full((6,), value, device=device) for value in (1, 2)}
    model = module(lambda self, x: x * TABLE)
    return model, lambda value: patch.setitem(globals(), "TABLE", tables[value])


@case
def the_data_of_a_global_tensor(patch, device):
    tables = {value: torch.full((6,), value, device=device) for value in (1, 2)}
    patch.setitem(globals(), "TABLE", tables[1].clone())
    return module(lambda self, x: x * TABLE), lambda value: setattr(TABLE, "data", tables[value])


@case
def a_replaced_object(patch, device):
    def put(value):
        patch.setitem(globals(), "CONFIG", SimpleNamespace(scale=value, unread=object()))

    return lambda x: x * CONFIG.scale, put


@case
def a_closure_cell(patch, device):
    scale = 1

    def put(value):
        nonlocal scale
        scale = value

    return module(lambda self, x: x * scale), put


@case
def a_default(patch, device):
    def scaled(x, scale=1):
        return x * scale

    return lambda x: scaled(x), lambda value: setattr(scaled, "__defaults__", (value,))


@case
def a_keyword_default(patch, device):
    def scaled(x, *, scale=1):
        return x * scale

    return lambda x: scaled(x), lambda value: scaled.__kwdefaults__.update(scale=value)


@case
def reloaded_code(patch, device):
    def scaled(x):
        return x

    codes = {1: scaled.__code__, 2: (lambda x: x * 2).__code__}
    return lambda x: scaled(x) + 1, lambda value: setattr(scaled, "__code__", codes[value])


@case
def an_attribute_of_a_function(patch, device):
    def scaled(x):
        return x * scaled.scale

    return lambda x: scaled(x), setting(scaled, "scale")


@case
def a_class_attribute(patch, device):
    model = module(lambda self, x: x * self.scale)
    return model, setting(type(model), "scale")


@case
def a_new_attribute_of_a_subclass(patch, device):
    base = type(module(lambda self, x: x * self.scale))
    base.scale, kind = 1, type("Derived", (base,), {})

    def put(value):
        patch.setattr(kind, "scale", 2, raising=False) if value == 2 else patch.undo()

    return kind(), put


@case
def a_patched_forward(patch, device):
    forwards = {1: lambda self, x: x + 1, 2: lambda self, x: x * 2}
    block = module(None)
    return nn.Sequential(block), lambda value: setattr(type(block), "forward", forwards[value])


@case
def a_patched_layer_of_torch(patch, device):
    forwards = {1: nn.Tanh.forward, 2: lambda self, x: x * 2}
    return nn.Sequential(nn.Tanh()), lambda value: patch.setattr(
        nn.Tanh, "forward", forwards[value]
    )


@case
def a_patched_property(patch, device):
    model = module(lambda self, x: x * self.scale)
    properties = {1: property(lambda self: 1), 2: property(lambda self: 2)}
    return model, lambda value: setattr(type(model), "scale", properties[value])


@case
def a_swapped_class(patch, device):
    blocks = {1: module(lambda self, x: x + 1), 2: module(lambda self, x: x * 2)}
    kinds = {value: type(block) for value, block in blocks.items()}
    return nn.Sequential(blocks[1]), lambda value: setattr(blocks[1], "__class__", kinds[value])


@case
def a_patched_function_of_torch(patch, device):
    functions = {1: F.silu, 2: TIMES[2]}
    return nn.Sequential(nn.SiLU()), lambda value: patch.setattr(F, "silu", functions[value])


@case
def a_context_variable(patch, device):
    context = contextvars.ContextVar("context")
    return lambda x: x * context.get().scale, lambda x: context.set(SimpleNamespace(scale=x))


@case
def a_thread_local(patch, device):
    local = threading.local()
    return lambda x: x * local.scale, setting(local, "scale")


@case
def a_variable_of_the_environment(patch, device):
    def put(value):
        patch.setenv("GUARDED", "yes") if value == 2 else patch.delenv("GUARDED", raising=False)

    return lambda x: x * 2 if os.environ.get("GUARDED") else x + 1, put


@case
def a_variable_with_a_computed_name(patch, device):
    model = module(lambda self, x: x * int(os.getenv(f"{self.name}_SCALE", "1")), name="GUARDED")

    def put(value):
        patch.setenv("GUARDED_SCALE", "2") if value == 2 else patch.undo()

    return model, put


@case
def a_hook_for_every_module(patch, device):
    def hook(layer, args, out):
        return out * 2 if isinstance(layer, nn.Tanh) else None

    table = nn.modules.module._global_forward_hooks
    return nn.Sequential(
        nn.Tanh()
    ), lambda x: patch.setitem(table, -1, hook) if x == 2 else patch.undo()


@case
def a_replaced_table_of_hooks(patch, device):
    model = nn.Sequential(nn.Tanh())
    model[0].register_forward_hook(lambda _, args, out: out * 2)
    tables = {1: model[0]._forward_hooks, 2: collections.OrderedDict()}
    return model, lambda value: setattr(model[0], "_forward_hooks", tables[value])


@case
def the_object_of_a_hook(patch, device):
    class Steering:
        def __call__(self, layer, args, out):
            return out * self.strength

    model, steering = nn.Sequential(nn.Tanh()), Steering()
    model[0].register_forward_hook(steering.__call__)
    return model, setting(steering, "strength")


@case
def the_order_of_layers(patch, device):
    model = nn.Sequential(nn.Tanh(), nn.Sigmoid())
    return (
        model,
        lambda value: (
            model._modules.move_to_end("0", last=value == 2)
            if isinstance(model._modules, collections.OrderedDict)
            else model._modules.update({(name := str(2 - value)): model._modules.pop(name)})
        ),
    )


@case
def a_partial(patch, device):
    scaled = functools.partial(lambda x, scale: x * scale, scale=1)
    model = module(lambda self, x: self.scaled(x), scaled=scaled)
    return model, lambda value: scaled.keywords.update(scale=value)


@case
def a_method_of_another_module(patch, device):
    other = module(lambda self, x: x * self.scale)
    return module(lambda self, x: self.run(x), run=other.forward), setting(other, "scale")


@case
def a_method_of_a_dict(patch, device):
    table = {}
    model = module(lambda self, x: x * self.get("scale"), get=table.get)
    return model, lambda value: table.update(scale=value)


@case
def a_weak_reference(patch, device):
    owner = module(None)
    model = module(lambda self, x: x * self.owner().scale, owner=weakref.ref(owner))
    return model, setting(owner, "scale")


@case
def a_weak_proxy(patch, device):
    owner = type("Trainer", (), {})()
    model = module(lambda self, x: x * self.owner.scale, owner=weakref.proxy(owner))
    return model, setting(owner, "scale")


@case
def a_slot(patch, device):
    config = dataclasses.make_dataclass("Config", ["scale"], slots=True)(1)
    return lambda x: x * config.scale, setting(config, "scale")


@case
def an_attribute_with_a_computed_name(patch, device):
    config = SimpleNamespace()
    return lambda x: x * getattr(config, f"scale_{x.dim()}"), setting(config, "scale_2")


@case
def an_attribute_that_may_be_missing(patch, device):
    config = SimpleNamespace(other=0)

    def put(value):
        vars(config).update(scale=2) if value == 2 else vars(config).pop("scale", None)

    return lambda x: x * getattr(config, "scale", 1), put


@case
def a_module_that_is_imported_inside(patch, device):
    patch.setitem(sys.modules, "guarded_settings", settings := types.ModuleType("guarded_settings"))

    def model(x):
        import guarded_settings

        return x * guarded_settings.scale

    return model, setting(settings, "scale")


@case
def a_cached_singleton(patch, device):
    settings = functools.lru_cache(lambda: singleton)
    singleton = SimpleNamespace()
    settings()
    return lambda x: x * settings().scale, setting(singleton, "scale")


@case
def a_cleared_cache(patch, device):
    scale = functools.cache(lambda: FLAG)

    def put(value):
        patch.setitem(globals(), "FLAG", value)
        scale.cache_clear()
        scale()

    return lambda x: x * scale(), put


@case
def a_full_cache_that_is_cleared(patch, device):
    scale = functools.lru_cache(1)(lambda: FLAG)

    def put(value):
        patch.setitem(globals(), "FLAG", value)
        scale.cache_clear()
        scale()

    return lambda x: x * scale(), put


@case
def a_dict_that_only_another_branch_adds_to(patch, device):
    scales = {}

    def model(x):
        scale = scales.get(len(x), 1)
        if x.dim() == 5:
            scales[len(x)] = 3
        return x * scale

    return model, lambda value: scales.update({4: 2}) if value == 2 else scales.clear()


@case
def a_set_that_a_miss_may_not_add_to(patch, device):
    failed = set()

    def model(x):
        if len(x) not in failed:
            if x.dim() < 5:
                return x + 1
            failed.add(len(x))
        return x * 2

    return model, lambda value: failed.add(4) if value == 2 else failed.clear()


@case
def an_attribute_of_a_function_that_is_not_called(patch, device):
    holder = times(0)
    return lambda x: x * holder.scale, setting(holder, "scale")


@case
def a_class_attribute_that_a_constructor_reads(patch, device):
    class Options:
        def __init__(self):
            self.scale = Options.default

    return lambda x: x * Options().scale, setting(Options, "default")


@case
def a_patched_operator(patch, device):
    kind, tests = type("Switch", (), {}), {1: lambda _: False, 2: lambda _: True}
    flag = kind()
    return lambda x: x * 2 if flag else x + 1, lambda x: setattr(kind, "__bool__", tests[x])


@case
def an_event(patch, device):
    event = threading.Event()
    return lambda x: x * (1 + event.is_set()), lambda x: event.set() if x == 2 else event.clear()


@case
def a_dict_with_weak_keys(patch, device):
    scales, key = weakref.WeakKeyDictionary(), module(None)

    def put(value):
        scales.update({key: 2}) if value == 2 else scales.clear()

    return lambda x: x * scales.get(key, 1), put


@case
def an_argument_that_may_be_missing(patch, device):
    args = argparse.Namespace()

    def put(value):
        vars(args).update(double=True) if value == 2 else vars(args).clear()

    return lambda x: x * 2 if "double" in args else x + 1, put


@case
def a_field_that_a_pattern_matches(patch, device):
    kind = dataclasses.make_dataclass("Scale", ["factor"])
    config = kind(1)

    def model(x):
        match config:
            case kind(value):
                return x * value

    return model, setting(config, "factor")


@case
def an_attribute_that_a_getter_reads(patch, device):
    config, get = SimpleNamespace(), operator.attrgetter("gain")
    return lambda x: x * get(config), setting(config, "gain")


@case
def a_module_that_is_looked_up(patch, device):
    patch.setitem(sys.modules, "guarded_options", options := types.ModuleType("guarded_options"))
    return lambda x: x * sys.modules["guarded_options"].scale, setting(options, "scale")


@case
def the_level_of_a_logger(patch, device):
    logger = logging.getLogger("guarded.level")
    return lambda x: x * (1 + logger.isEnabledFor(10)), lambda x: logger.setLevel(30 - 10 * x)


@case
def a_flag_of_cudnn(patch, device):
    cudnn = torch.backends.cudnn
    return lambda x: x * (1 + cudnn.benchmark), lambda x: patch.setattr(cudnn, "benchmark", x == 2)


@case
def a_set(patch, device):
    chosen = set()
    return lambda x: x * 2 if 2 in chosen else x + 1, lambda x: chosen.clear() or chosen.add(x)


@case
def an_array(patch, device):
    scales = numpy.ones(5000)
    return module(lambda self, x: x * float(self.scales[7]), scales=scales), scales.fill


@case
def a_long_list(patch, device):
    model = module(lambda self, x: x * self.scales[7], scales=[1] * 5000)
    return model, lambda value: model.scales.__setitem__(7, value)


@case
def an_enum(patch, device):
    kinds, config = enum.Enum("Kind", "ONE TWO"), SimpleNamespace()
    return lambda x: x * config.kind.value, lambda value: setattr(config, "kind", kinds(value))


@case
def the_current_layer(patch, device):
    kind = type(module(lambda self, x: x * 2 if self is CONFIG.layer else x + 1))
    model = nn.Sequential(kind(), kind())
    return model, lambda value: patch.setattr(CONFIG, "layer", model[value - 1], raising=False)


@case
def the_current_layer_after_another_models(patch, device):
    model, _ = the_current_layer(patch, device)
    layers = type(model[0])(), model[1]
    return model, lambda value: patch.setattr(CONFIG, "layer", layers[value - 1], raising=False)


@case
def an_attribute_of_a_parameter(patch, device):
    weight = nn.Parameter(torch.ones(6, device=device))
    model = module(lambda self, x: x * self.weight * self.weight.scale, weight=weight)
    return model, setting(weight, "scale")


@case
def a_global_of_a_compiled_helper(patch, device):
    def scale():
        return FLAG

    helper = torch.compile(lambda x: x.sin() * scale(), backend="eager")

    def put(value):
        patch.setitem(globals(), "FLAG", value)
        gc.collect()  # It takes the functions that Dynamo has made for one call.

    return lambda x: helper(x) + 1, put


def switch(machine, model, put, **options):
    """Returns how many recordings the second round has made."""
    fast, grown = machine.compile(model, **options), []
    for value in (1, 2, 1, 2):
        put(value)
        grown.append(machine.check(model, fast=fast, replays=False))
        assert grown[-1].replays
    x = machine.randn(4, 6)
    results = [put(value) or model(x) for value in (1, 2)]
    assert not torch.equal(*results)
    return grown[2].recordings + grown[3].recordings


@pytest.mark.parametrize("make", CASES.values(), ids=CASES)
def test_state_of_the_model(wrapped, make):
    with pytest.MonkeyPatch.context() as patch:
        model, put = make(patch, wrapped.device)
        recordings = switch(wrapped, model, lambda value: (put(value), None)[1])
    # Dynamo may trace again with a number that has changed made symbolic.
    assert recordings == 0 or wrapped.mode == "compiled" or make is a_full_cache_that_is_cleared


@pytest.mark.parametrize("name", ["a global", "a class attribute", "a context variable"])
def test_state_under_padding(breakable, name, monkeypatch):
    model, put = CASES[name](monkeypatch, breakable.device)
    assert switch(breakable, model, lambda x: (put(x), None)[1], capture_sizes=[8]) == 0


def natively_held():
    scale = 1

    def put(value):
        nonlocal scale
        scale = value

    function = numpy.frompyfunc(lambda _: scale, 1, 1)
    return lambda x: x * function(0), put


def test_a_closure_that_only_native_code_holds(breakable):
    assert switch(breakable, *natively_held()) == 0


def test_that_closure_is_not_captured_if_it_cannot_be_found(breakable, monkeypatch):
    monkeypatch.setattr(gc, "get_referrers", lambda *_: [])  # As after `gc.freeze()`.
    model, _ = natively_held()
    with pytest.warns(graphsplit.GraphsplitWarning, match="hides the closure"):
        assert breakable.check(model, replays=False).replays == 0


def test_a_value_that_stops_the_padding(breakable, monkeypatch):
    def model(x):
        return x / len(x) if FLAG == 2 else x + 1

    fast = breakable.compile(model, capture_sizes=[8])
    breakable.check(model, fast=fast)
    monkeypatch.setitem(globals(), "FLAG", 2)
    with pytest.warns(graphsplit.GraphsplitWarning, match="exact token count"):
        breakable.check(model, fast=fast)


bodies = SimpleNamespace()


@torch.library.custom_op("guards::inside", mutates_args=())
def inside(x: Tensor) -> Tensor:
    return bodies.body(x).clone()


inside.register_fake(like_input)
IN_BODIES = [
    "a global",
    "a closure cell",
    "a context variable",
    "a thread local",
    "a global tensor",
]


@pytest.mark.parametrize("name", IN_BODIES)
@pytest.mark.parametrize("mode", ["breakable", "compiled", None])
def test_state_of_a_custom_op_in_a_piece(device, mode, name, monkeypatch):
    bodies.body, put = CASES[name](monkeypatch, device)
    machine = Machine(device, "eager", mode)
    assert switch(machine, lambda x: wave(inside(x + 1) * 3), lambda x: (put(x), None)[1]) == 0


@pytest.mark.parametrize("name", IN_BODIES)
def test_state_of_a_body_in_a_full_graph(wrapped, name, monkeypatch):
    body, put = CASES[name](monkeypatch, wrapped.device)
    with graphsplit.metadata(callback=lambda x: body(x).clone()):
        model = lambda x: callback(x + 1) * 3  # noqa: E731
        assert switch(wrapped, model, lambda x: (put(x), None)[1], graphs="full") == 0


@pytest.mark.parametrize("mode", ["breakable", "compiled", None])
@pytest.mark.parametrize("declare", [graphsplit.split_op, torch.library.custom_op])
def test_a_kernel_that_is_registered_later(device, mode, declare):
    @declare("guards::shift", mutates_args=())
    def shift(x: Tensor) -> Tensor:
        return x + 1

    def model(x):
        return shift(x * 2) * 2

    shift.register_fake(like_input)
    machine = Machine(device, "eager", mode)
    machine.check(model, fast=(fast := machine.compile(model)))
    shift.register_kernel(device)(lambda x: x + 5)
    machine.check(model, fast=fast)


def test_state_that_no_captured_code_names_may_change(breakable):
    context = SimpleNamespace(scale=2, step=0, log=[])

    def body(x):
        context.log.append(context.step)
        return x + context.step

    def model(x):
        return callback(x * context.scale) + 1

    fast, x = breakable.compile(model), breakable.randn(3)
    with graphsplit.metadata(callback=body), counting() as grown:
        for context.step in range(6):
            torch.testing.assert_close(fast(x), x * 2 + context.step + 1)
    assert (grown.replays, context.log) == (4, [*range(6)])


@pytest.mark.parametrize("sizes", [None, [8, 16]])
def test_logging_and_caches_are_no_state_that_matters(breakable, sizes, capsys):
    said, rates, logger = set(), {}, logging.getLogger("guarded")

    @functools.lru_cache
    def scale(width):
        return width**-0.5

    def model(x):
        logger.warning(f"given {x.shape}")
        print("and", x.shape)
        if "slow" not in said:
            said.add("slow")
            warnings.warn("This is slow.", stacklevel=1)
        if x.dtype not in rates:
            rates[x.dtype] = 3
        return wave(x * scale(x.shape[1])) * rates[x.dtype]

    fast, x = breakable.compile(model, capture_sizes=sizes), breakable.randn(4, 6)
    with pytest.warns(UserWarning, match="This is slow"):
        fast(x)
    assert breakable.check(model, fast=fast).replays == 3
    fast(x.double()), said.add(7)
    assert breakable.check(model, fast=fast).replays == 4


def test_text_and_hooks_that_come_and_go_are_no_state_that_matters(breakable):
    context, logger, layer = SimpleNamespace(step=0, scale=2), logging.getLogger("x"), nn.Tanh()

    def model(x):
        logger.debug("at step %d", context.step)
        if x.dim() > 1:
            raise ValueError("it has {} dimensions".format(x.dim()))  # noqa: UP032
        with layer.register_forward_hook(lambda _, args, out: out + 1):
            return layer(x) * context.scale

    fast, x = breakable.compile(model), breakable.randn(3)
    with counting() as grown:
        for context.step in range(6):
            torch.testing.assert_close(fast(x), model(x))
    assert grown.replays == 4


def test_a_cache_of_types_does_not_stop_the_padding(breakable):
    backends = {}

    def backend_of(x):
        if (found := backends.get(type(x))) is None:
            found = backends[type(x)] = torch.sin
        return found

    breakable.check_counts(lambda x: backend_of(x)(x), [3, 4, 5, 6], capture_sizes=[8])
    assert [*backends] == [Tensor]


def test_namespaces_that_are_compared(breakable):
    ours, theirs = SimpleNamespace(kind=1), SimpleNamespace(kind=1)
    assert switch(breakable, lambda x: x * (1 + (ours == theirs)), setting(ours, "kind")) == 0


def test_a_function_that_is_registered_for_a_type(wrapped):
    shift = functools.singledispatch(lambda x: x + 1)
    wrapped.check(model := lambda x: shift(x), fast=(fast := wrapped.compile(model)))
    shift.register(Tensor, lambda x: x * 3)
    wrapped.check(model, fast=fast)


@pytest.mark.parametrize("limit", [None, 1, 8])
def test_a_cached_result_that_is_changed(wrapped, limit):
    settings = functools.lru_cache(limit)(lambda name, base=0: {"scale": base + 1})

    def model(x):
        return x * settings("main", base=2)["scale"]

    wrapped.check(model, fast=(fast := wrapped.compile(model)))
    settings("main", base=2)["scale"] = 5
    is_compiled = wrapped.mode == "compiled"
    with warned("lru_cache") if is_compiled else nullcontext():
        wrapped.check(model, fast=fast, replays=not is_compiled)


def test_the_warning_names_a_value_that_never_repeats(breakable):
    context = SimpleNamespace()
    fast, x = breakable.compile(lambda x: x * context.step), breakable.randn(3)
    with warned("`context.step` has a new value"):
        for context.step in range(40):
            torch.testing.assert_close(fast(x), x * context.step)


def test_a_global_tensor_that_is_new_on_every_call_is_not_recorded_over_and_over(breakable):
    context, x = SimpleNamespace(), breakable.randn(3)
    fast, memory = breakable.compile(lambda x: x + context.offset), breakable.randn(3)
    with warned("new address call after call"), counting() as grown:
        for step in range(12):
            # It has the address of the last one, as an allocator would see to.
            context.offset = torch.from_dlpack(memory.fill_(step))
            torch.testing.assert_close(fast(x), x + step)
    assert grown.recordings <= 4


def test_the_tensors_of_a_replaced_global_are_freed(wrapped, monkeypatch):
    monkeypatch.setitem(globals(), "TABLE", None)
    globals()["TABLE"] = SimpleNamespace(cache=wrapped.randn(6))
    fast, cache = wrapped.compile(lambda x: x + TABLE.cache), weakref.ref(TABLE.cache)
    [fast(wrapped.randn(6)) for _ in range(3)]
    globals()["TABLE"] = None
    gc.collect()
    assert cache() is None


def test_a_class_dies_with_its_model(breakable):
    model = nn.Sequential(module(lambda self, x: x + 1))
    breakable.check(model)
    kind = weakref.ref(type(model[0]))
    del model
    gc.collect(), gc.collect()
    assert kind() is None


@pytest.mark.parametrize("graphs", ["piecewise", "full"])
def test_a_warmup_run_frees_its_tensors_without_a_collection(wrapped, graphs):
    fast = wrapped.compile(module(lambda self, x: x.sin() * CONFIG.scale), graphs=graphs)
    for count in (3, 4):  # Dynamo has cycles of its own.
        fast(wrapped.randn(count, 6))
    gc.disable()
    try:
        with graphsplit.metadata(cache=(x := wrapped.randn(5, 6))):
            fast(x)
        given = weakref.ref(x)
        del x
        assert given() is None
    finally:
        gc.enable()


def test_the_defaults_of_a_split_function_in_a_full_graph(wrapped):
    def scaled(x, scale=1):
        return x * scale

    def put(value):
        scaled.__defaults__ = (value,)
        gc.collect()

    assert switch(wrapped, lambda x: scaled(x + 1), put, split_ops=[scaled], graphs="full") == 0


def test_a_table_that_is_made_for_each_length(breakable):
    tables = {}

    def model(x):
        if len(x) not in tables:
            tables[len(x)] = torch.arange(len(x), device=x.device)[:, None]
        return wave(x + tables[len(x)])

    fast = breakable.compile(model)
    breakable.check_counts(model, [3, 4, 5] * 3, fast=fast, replays=False)
    assert breakable.check_counts(model, [3, 4, 5], fast=fast).replays == 3


def test_each_thread_has_its_own_value(breakable):
    local, results = threading.local(), {}
    fast, x = breakable.compile(lambda x: wave(x) * local.scale), breakable.randn(3)

    def work(scale):
        local.scale = scale
        with torch.no_grad():
            results[scale] = [fast(x) for _ in range(4)]

    for scale in (2, 3):
        (thread := threading.Thread(target=work, args=[scale])).start()
        thread.join()
    torch.testing.assert_close(results, {scale: [x.sin() * scale] * 4 for scale in (2, 3)})


def test_a_body_gets_the_present_object(breakable):
    context, given = contextvars.ContextVar("context"), []

    def plain(x, batch):
        given.append(batch)
        return x + batch.step

    fast = breakable.compile(lambda x: plain(x * 2, context.get()), split_ops=[plain])
    x = breakable.randn(3)
    with counting() as grown:
        for step in range(5):
            context.set(batch := SimpleNamespace(step=step))
            torch.testing.assert_close(fast(x), x * 2 + step)
            assert given.pop() is batch
    assert grown.replays == 3


def test_an_input_that_is_a_view_of_a_global_which_the_model_writes_to(breakable):
    state = {"total": breakable.randn(2, 6)}

    def model(x):
        state["total"].add_(1)
        return x * 2

    fast = breakable.compile(model)
    for _ in range(3):
        fast(breakable.randn(6))
    with pytest.warns(graphsplit.GraphsplitWarning, match="shares memory"):
        torch.testing.assert_close(fast(state["total"][0]), state["total"][0] * 2)


def test_a_profiler_goes_on_after_a_warm_up_run(breakable):
    def later():
        pass

    with cProfile.Profile() as profile:
        breakable.check(lambda x: wave(x) + FLAG)
        later()
    assert later.__code__ in [entry.code for entry in profile.getstats()]


def test_simulation_freezes_what_a_body_reads(monkeypatch):
    """With no guard on the value, a simulated replay is as wrong as a real one would be."""
    hidden = logging.NullHandler()
    bodies.body = lambda x: x * hidden.scale
    for mode, graphs in [
        ("breakable", "piecewise"),
        ("compiled", "piecewise"),
        ("compiled", "full"),
    ]:
        split_ops, hidden.scale = [inside] * (graphs == "full"), 1
        fast = Machine("cpu", "eager", mode).compile(
            lambda x: inside(x + 1) + 1, graphs=graphs, split_ops=split_ops
        )
        x = torch.randn(3)
        fast(x), fast(x)
        hidden.scale = 2
        torch.testing.assert_close(fast(x * 3), x * 3 + 2)
