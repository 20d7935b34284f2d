"""An edited model never gets the code of the old one, and an unedited one is not traced again."""

import sys
from collections import OrderedDict

import pytest
import torch

import graphsplit
from tests.compiled import support
from tests.compiled.support import module_in, restarted
from tests.support import Machine

SOURCE = """
import dataclasses, enum, functools, math, os, sys
import torch
import torch.nn.functional as F
from tests.support import wave
from tests.compiled import support as SETTINGS

SCALE = 2.0
TABLE = {"shift": 1, "other": 5}
ORDER = {"first": 2, "second": 3}
NAMES = {"a"}
MISSING, OTHER = object(), object()

class Kind(enum.Enum):
    PLAIN = 1
    SQUARED = 2

class Preset(enum.Enum):
    SMALL = {"width": 14}

class Limits:
    __level__ = 16
    WINDOWS, KINDS, NESTED = [1, 12], {"near"}, ([13], 0)

@dataclasses.dataclass(frozen=True)
class Config:
    gain: float = 1.25

def decorated(offset):
    def decorate(function):
        @functools.wraps(function)
        def call(*args):
            return function(*args) + offset
        return call
    return decorate

def helper(x, bias=0.5, *, power=1):
    return (x + bias) ** power

def shifted(x, by=[15]):
    return x + by[0]

def found(lookup):
    try:
        return lookup()
    except (LookupError, AttributeError):
        return 0

class Plain:
    pass

class Base(torch.nn.Module):
    factor = 3

    def inherited(self, x):
        return x - 7

    @property
    def width(self):
        return 4

    @staticmethod
    def fixed(x):
        return x / 6

class Model(Base):
    def __init__(self):
        super().__init__()
        self.linear, self.drop = torch.nn.Linear(6, 6), torch.nn.Identity()
        self.blocks = torch.nn.ModuleList([torch.nn.Tanh()] * 1)
        self.eps, self.act, self.kind, self.config = 0.125, F.silu, Kind.PLAIN, Config()
        self.option, self.sentinel, self.sizes = None, MISSING, [1, 2]
        self.plain = Plain()
        self.partial = functools.partial(torch.clamp, min=-8)
        self.register_buffer("offset", torch.ones(6))

    @decorated(0.25)
    def wrapped(self, x):
        return x.cos()

    def forward(self, x):
        x = self.act(self.drop(self.linear(x))) * SCALE + TABLE["shift"] + self.eps
        for block in self.blocks:
            x = block(x)
        x = wave(helper(x) * self.factor) + self.inherited(x) * self.width + self.fixed(x)
        for number in ORDER.values():
            x = x * number + 1
        x = x * x if self.kind is Kind.SQUARED else x + self.kind.value
        x = x + 1 if self.option is None else x
        x = x + 1 if self.sentinel is MISSING else x
        x = x + 1 if hasattr(self, "extra") else x
        x = x + 1 if "b" in NAMES else x
        x = x + 1 if self.training else x
        x = x + 1 if os.getenv("TEST_SWITCH") else x
        x = x + int(os.environ.get("TEST_NUMBER", "0")) + sum(self.sizes) + math.sqrt(4)
        x = x + sum(step * 11 for step in range(2)) + self.offset.element_size()
        x = x + found(lambda: TABLE["late"]) + found(lambda: self.late) + found(lambda: Plain.late)
        x = x + found(lambda: self.plain.other) + found(lambda: SETTINGS.late)
        x = x + getattr(SETTINGS, "level", 0) + round(2.25) + ("edited_loaded" in sys.modules)
        x = shifted(x) + Limits.WINDOWS[1] + ("far" in Limits.KINDS) + Limits.NESTED[0][0]
        x = x + Limits.__level__ + Preset.SMALL.value["width"]
        return self.partial(x / 99) + self.wrapped(x) * self.config.gain + x

def build():
    torch.manual_seed(0)
    model = Model()
    return model
"""

EDITS = {
    "a number in forward": ("x / 99", "x / 88"),
    "a global": ("SCALE = 2.0", "SCALE = 3.0"),
    "an item of a global dict": ('"shift": 1', '"shift": 2'),
    "the order of a dict": ('"first": 2, "second": 3', '"second": 3, "first": 2'),
    "a set": ('NAMES = {"a"}', 'NAMES = {"b"}'),
    "a helper": ("(x + bias)", "(x - bias)"),
    "a default": ("bias=0.5", "bias=0.7"),
    "a keyword default": ("power=1", "power=2"),
    "a closure": ("@decorated(0.25)", "@decorated(0.75)"),
    "a decorated method": ("x.cos()", "x.sin()"),
    "a generator": ("step * 11", "step * 12"),
    "a class attribute": ("factor = 3", "factor = 4"),
    "a base class": ("x - 7", "x - 8"),
    "a property": ("return 4", "return 5"),
    "a static method": ("x / 6", "x / 2"),
    "an attribute": ("0.125", "0.375"),
    "a function in an attribute": ("F.silu", "F.gelu"),
    "an enum member": ("F.silu, Kind.PLAIN", "F.silu, Kind.SQUARED"),
    "an enum value": ("PLAIN = 1", "PLAIN = 5"),
    "a dict in an enum": ('"width": 14', '"width": 24'),
    "a class's list": ("[1, 12]", "[1, 22]"),
    "a class's set": ('{"near"}', '{"far"}'),
    "a list in a class's tuple": ("[13]", "[23]"),
    "a class's dunder": ("__level__ = 16", "__level__ = 26"),
    "a list as a default": ("[15]", "[25]"),
    "a dataclass": ("gain: float = 1.25", "gain: float = 1.75"),
    "a partial": ("min=-8", "min=1"),
    "a list": ("[1, 2]", "[1, 3]"),
    "None": ("= None, MISSING", "= 1234, MISSING"),
    "a sentinel": ("= None, MISSING", "= None, OTHER"),
    "a child's class": ("torch.nn.Identity()", "torch.nn.Softsign()"),
    "the depth": ("] * 1)", "] * 2)"),
    "a missing bias": ("Linear(6, 6)", "Linear(6, 6, False)"),
    "a buffer's dtype": ("torch.ones(6)", "torch.ones(6).half()"),
}


def scope(model):
    return type(model).forward.__globals__


# With not a letter of the source changed.
PATCHES = {
    "eval": lambda model, patch: model.eval(),
    "a new attribute": lambda model, patch: setattr(model, "extra", 1),
    "a hook": lambda model, patch: model.linear.register_forward_hook(lambda m, x, y: y * 2),
    "an instance's forward": lambda model, patch: setattr(model.drop, "forward", torch.neg),
    "torch's class": lambda model, patch: patch.setattr(
        torch.nn.Identity, "forward", lambda self, x: x * 2
    ),
    "the model's class": lambda model, patch: patch.setattr(type(model), "factor", 8, False),
    "a key that was missing": lambda model, patch: patch.setitem(scope(model)["TABLE"], "late", 1),
    "a module's missing attribute": lambda model, patch: setattr(model, "late", 1),
    "an object's": lambda model, patch: setattr(model.plain, "other", 1),
    "a class's": lambda model, patch: setattr(type(model.plain), "late", 1),
    "a Python module's": lambda model, patch: patch.setattr(support, "late", 1, False),
    "one with a default": lambda model, patch: patch.setattr(support, "level", 1, False),
    "a loaded module": lambda model, patch: patch.setitem(sys.modules, "edited_loaded", support),
    "a hidden builtin": lambda model, patch: patch.setitem(scope(model), "round", lambda x: x),
    "os.getenv": lambda model, patch: patch.setenv("TEST_SWITCH", "1"),
    "os.environ": lambda model, patch: patch.setenv("TEST_NUMBER", "4"),
}


@pytest.fixture(params=["compiled", None], ids=["wrap", "backend"])
def cpu(request):
    return Machine("cpu", "eager", request.param)


def traces_for(machine, model):
    with restarted() as grown:
        machine.check(model, calls=3)
    return grown.traces


def test_no_edit(cpu, tmp_path):
    load = module_in(tmp_path)
    assert [traces_for(cpu, load(SOURCE).build()) for _ in range(2)] == [1, 0]


def test_new_weights_need_no_trace(cpu, tmp_path):
    module = module_in(tmp_path)(SOURCE)
    assert [traces_for(cpu, module.Model()) for _ in range(2)] == [1, 0]


@pytest.mark.slow
def test_every_edit_misses(tmp_path, monkeypatch):
    load, machine, x = module_in(tmp_path), Machine("cpu", "eager", "compiled"), torch.randn(4, 6)
    original = load(SOURCE).build()
    before, traces = original(x), {}
    assert [traces_for(machine, original) for _ in range(2)] == [1, 0]
    monkeypatch.setattr("graphsplit.compiled.piece_cache.DiskStore.write", lambda *_: None)
    for name, (old, new) in EDITS.items():
        assert SOURCE.count(old) == 1, name
        model = load(SOURCE.replace(old, new)).build()
        assert not torch.allclose(model(x), before), name
        traces[name] = traces_for(machine, model)
    for name, apply in PATCHES.items():
        with monkeypatch.context() as patch:
            apply(model := load(SOURCE).build(), patch)
            assert not torch.allclose(model(x), before), name
            traces[name] = traces_for(machine, model)
    assert traces == dict.fromkeys(traces, 1)
    assert traces_for(machine, load(SOURCE).build()) == 0


def test_the_order_of_an_ordered_dict(cpu):
    def model(x):
        for number in steps.values():
            x = x * number + 1
        return x

    moved = OrderedDict(b=3, a=2)
    moved.move_to_end("b")
    for each in (OrderedDict(a=2, b=3), OrderedDict(b=3, a=2), moved):
        steps = each
        assert [traces_for(cpu, model) for _ in range(2)][1] == 0


def test_a_global_that_names_one_of_the_models_modules(cpu, tmp_path):
    source = """
import torch
class Layer(torch.nn.Module):
    def forward(self, x):
        return x * 2 if self is CURRENT else x + 1
model = torch.nn.Sequential(Layer(), Layer())
CURRENT = WHICH
"""
    load = module_in(tmp_path)
    for which in ("Layer()", "model[1]", "model[0]", "Layer()"):
        model = load(source.replace("WHICH", which)).model
        assert [traces_for(cpu, model) for _ in range(2)][1] == 0


def test_a_context_variable(cpu, tmp_path):
    """Dynamo traces the read from torch 2.14 on. Before that, it is a graph break."""
    source = """
import contextvars
scale = contextvars.ContextVar("scale", default=DEFAULT)
def model(x):
    return x * scale.get()
"""
    load = module_in(tmp_path)
    for default, value in ((2, None), (3, None), (3, 4), (2, None)):
        module = load(source.replace("DEFAULT", str(default)))
        if value:
            module.scale.set(value)
        with restarted():
            assert cpu.compile(module.model)(torch.ones(1)).item() == (value or default)


def test_an_fx_annotation_gets_its_own_trace(cpu):
    def model(x):
        return x + 1

    found = []
    for annotation in ({}, {"stage": 1}, {"stage": 1}, {}):
        with torch.fx.traceback.annotate(annotation):
            found.append(traces_for(cpu, model))
    assert found == [1, 1, 0, 0]


def test_an_enum_with_a_property_is_always_traced(cpu, tmp_path):
    source = """
import enum
SCALES = {"small": 2}
class Size(enum.Enum):
    SMALL = "small"
    @property
    def scale(self):
        return SCALES[self.value]
def model(x):
    return x * Size.SMALL.scale
"""
    load = module_in(tmp_path)
    assert [traces_for(cpu, load(source.replace("2", n)).model) for n in "23"] == [1, 1]


# Dynamo guards nothing that a method holds, if the model makes the object as it runs.
HELD = """
import collections, dataclasses, functools, types, torch
class Plain:
    number = NUMBER
@dataclasses.dataclass(frozen=True)
class Frozen:
    number: int
Pair = collections.namedtuple("Pair", "number")
def module():
    made = types.ModuleType("made")
    made.number = NUMBER
    return made
def made(enclosed):
    class Made:
        def __init__(self, default=VALUE):
            held = WHICH
            self.number = READ
    return Made
Made = made(VALUE)
def model(x):
    return x * Made().number
"""


@pytest.mark.parametrize("which", ["default", "enclosed"])
@pytest.mark.parametrize(
    ("value", "read"),
    [
        ("{'a': [NUMBER]}", "held['a'][0]"),
        ("collections.OrderedDict(a=NUMBER)", "held['a']"),
        ("types.MappingProxyType({'a': NUMBER})", "held['a']"),
        ("collections.deque([NUMBER])", "held[0]"),
        ("[len, NUMBER]", "held[1]"),
        ("[lambda n=NUMBER: n]", "held[0]()"),
        ("Plain", "held.number"),
        ("{'a': [Plain]}", "held['a'][0].number"),
        ("type('Outer', (), {'inner': Plain})", "held.inner.number"),
        ("functools.wraps(Plain)(lambda: 0)", "held.number"),
        ("functools.wraps(type('nNUMBER', (), {}))(lambda: 0)", "int(held.__name__[1:])"),
        ("Plain()", "held.number"),
        ("Frozen(NUMBER)", "held.number"),
        ("Pair(NUMBER)", "held.number"),
        ("types.SimpleNamespace(number=NUMBER)", "held.number"),
        ("module()", "held.number"),
        ("torch.tensor(NUMBER)", "held"),
    ],
)
def test_what_a_method_holds(tmp_path, value, read, which):
    load, machine = module_in(tmp_path), Machine("cpu", "eager", None)
    source = HELD.replace("VALUE", value).replace("READ", read).replace("WHICH", which)
    for number in (2, 3):
        with restarted():
            model = load(source.replace("NUMBER", str(number))).model
            assert machine.compile(model)(torch.ones(1)).item() == number


def test_an_edit_after_a_warm_start_compiles_again(cpu, tmp_path):
    module = module_in(tmp_path)(SOURCE)
    traces_for(cpu, module.build())
    with restarted() as grown:
        fast = cpu.compile(model := module.build())
        cpu.check(model, fast=fast)
        model.act, module.TABLE["shift"] = torch.relu, 3
        cpu.check(model, fast=fast)
    assert grown.traces == 1


OPS = """
import torch, graphsplit

def layout(x):
    return x.new_empty(x.shape)

@torch.library.custom_op("edited::inner", mutates_args=())
def inner(x: torch.Tensor) -> torch.Tensor:
    return layout(x).copy_(x * 2)

inner.register_fake(lambda x: layout(x))

def model(x):
    return inner(x + 1).float().cumsum(0)
"""


@pytest.mark.parametrize(
    "layout", ["x.new_empty(x.shape[::-1]).t()", "x.new_empty(x.shape, dtype=torch.float64)"]
)
def test_an_edit_to_what_a_fake_function_calls(device, tmp_path, layout):
    load, machine = module_in(tmp_path), Machine(device, "inductor", "compiled")
    found = []
    for source in (OPS, OPS, OPS.replace("x.new_empty(x.shape)", layout)):
        with restarted() as grown:
            machine.check(load(source).model)
        found.append((grown.traces, grown.compiles))
    assert found == [(1, 1), (0, 0), (1, 1)]


UNGUARDED = {
    "allow_in_graph": """
        import torch
        def inner(x): return x * NUMBER
        @torch.compiler.allow_in_graph
        def outer(x): return inner(x)
        def model(x): return outer(x)
    """,
    "assume_constant_result": """
        import torch
        def inner(): return NUMBER
        @torch.compiler.assume_constant_result
        def outer(): return inner()
        def model(x): return x * outer()
    """,
    "a composite op": """
        import torch
        if "library" in globals(): library._destroy()
        library = torch.library.Library("composite_edited", "FRAGMENT")
        library.define("times(Tensor x) -> Tensor")
        library.impl("times", lambda x: x * NUMBER, "CompositeImplicitAutograd")
        def model(x): return torch.ops.composite_edited.times(x)
    """,
}


@pytest.mark.parametrize("kind", UNGUARDED)
def test_code_that_nothing_guards(device, tmp_path, kind):
    load, machine = module_in(tmp_path), Machine(device, "inductor", "compiled")
    for number in "23":
        assert traces_for(machine, load(UNGUARDED[kind].replace("NUMBER", number)).model) == 1


def test_a_patch_under_one_of_torchs_functions(device, monkeypatch):
    machine = Machine(device, "inductor", "compiled")
    for function in (torch.relu, lambda x: x * 2, lambda x: x * 3):
        monkeypatch.setattr(torch, "relu", function)
        assert traces_for(machine, lambda x: torch.nn.functional.relu(x) + 1) == 1


def test_a_new_autocast_rule(device, tmp_path):
    source = OPS + "def casting(x):\n    with torch.autocast(x.device.type): return model(x)\n"
    module, machine = module_in(tmp_path)(source), Machine(device, "inductor", "compiled")
    assert [traces_for(machine, module.casting) for _ in range(2)] == [1, 0]
    module.inner.register_autocast(device, torch.bfloat16)
    assert traces_for(machine, module.casting) == 1


def test_a_rank_gets_its_own_trace(cpu, tmp_path):
    def model(x):
        return x + torch.distributed.get_rank()

    from torch.testing._internal.distributed.fake_pg import FakeStore

    for rank, traces in ((0, 1), (1, 1), (0, 0)):
        torch.distributed.init_process_group("fake", rank=rank, world_size=2, store=FakeStore())
        try:
            assert traces_for(cpu, model) == traces
        finally:
            torch.distributed.destroy_process_group()


def test_a_new_split_point_cuts_a_stored_model(cpu):
    def model(x):
        return (x + 1).cos() * 2

    traces_for(cpu, model)
    graphsplit.split_at("aten::cos")
    assert [traces_for(cpu, model) for _ in range(2)] == [1, 0]
