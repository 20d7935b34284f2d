"""On a torch that nobody has tested, graphsplit is right, or says which releases to use."""

import importlib
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import graphsplit
from graphsplit import _torch
from graphsplit._torch import frames, releases
from graphsplit._torch.releases import versions
from graphsplit.errors import log_once
from tests.compiled.support import restarted
from tests.support import Machine, callback, wave

ROOT = Path(__file__).parents[2]
TESTED = r"tested with torch 2\.11, 2\.13, 2\.14\.1,? .*2\.16"


def model(x):
    return wave(x + 1) * 2


def remove(monkeypatch, path):
    module, _, members = path.partition(":")
    *holders, name = members.split(".")
    holder = importlib.import_module(module)
    for each in holders:
        holder = getattr(holder, each)
    monkeypatch.delattr(holder, name)
    return name


@pytest.fixture
def newer_torch(monkeypatch):
    importlib.import_module("graphsplit.backend")  # Libraries read the version as they load.
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("9.1.0+cu130"))
    log_once.cache_clear()


@pytest.mark.parametrize(
    ("version", "is_newer"),
    [
        ("2.11.0+cu130", False),
        ("2.12.1", False),
        ("2.16.3", False),
        ("2.17.0.dev20270105+cpu", True),
        ("2.17.0a0+git1f2e3d4", True),
        ("2.100.0", True),
        ("3.0.0", True),
    ],
)
def test_which_releases_are_newer(monkeypatch, version, is_newer):
    monkeypatch.setattr(releases, "TESTED_RELEASES", ["2.11", "2.16", "2.14.1"])
    monkeypatch.setattr(torch, "__version__", version)
    assert _torch.is_newer_than_tested() is is_newer


def test_the_readme_and_ci_name_the_tested_releases():
    source = Path(releases.__file__).read_text()
    *older, newest = re.findall(r'"([\d.]+)"', re.search("TESTED_RELEASES = .*", source)[0])
    assert f"torch {', '.join(older)} and {newest} are tested" in (ROOT / "README.md").read_text()
    assert f'"torch=={newest}.*"' in (ROOT / ".ci" / "run").read_text()


@pytest.mark.usefixtures("newer_torch")
def test_a_newer_torch_traces_each_time_and_says_so_once(capsys, monkeypatch):
    # Only the trace cache uses this.
    monkeypatch.setattr(frames, "collecting_unguarded", None)
    found = []
    for mode in ("compiled", "compiled", None):
        with restarted() as grown:
            Machine("cpu", "inductor", mode).check(model)
        found.append((grown.traces, grown.compiles))
    assert found == [(1, 2), (1, 0), (1, 0)]
    (notice,) = re.findall("graphsplit: .*", capsys.readouterr().err)
    assert re.search(rf"torch 9\.1\.0.* the trace cache is off.*{TESTED}", notice)
    assert notice.endswith(_torch.advice_on_releases())
    assert not [*Path(os.environ["GRAPHSPLIT_CACHE_DIR"]).rglob("frame-*")]


@pytest.mark.usefixtures("newer_torch")
@pytest.mark.parametrize("options", [{"mode": "breakable"}, {"cache_dir": False}], ids=str)
def test_no_notice_where_no_trace_would_be_stored(capsys, options):
    fast = graphsplit.wrap(model, simulate=True, compiler="eager", **options)
    Machine("cpu", "eager").check(model, fast=fast)
    assert "trace cache" not in capsys.readouterr().err


WAYS_IN = {
    "wrap": lambda x: graphsplit.wrap(model, simulate=True)(x),
    "backend": lambda x: torch.compile(model, backend="graphsplit", options={"simulate": True})(x),
    "explain": lambda x: graphsplit.explain(model, x),
    "breakable": lambda x: graphsplit.wrap(model, "breakable", simulate=True)(x),
}


@pytest.mark.parametrize(
    ("way", "path"),
    [
        ("wrap", "torch._dynamo.utils:graph_break_reasons"),
        ("wrap", "torch._inductor.compile_fx:compile_fx_inner"),
        ("breakable", "torch._C:_get_function_stack_at"),
        ("backend", "torch.nn.attention:_backend_from_string"),
        ("backend", "torch._inductor.compile_fx:compile_fx"),
        ("explain", "torch._dynamo.eval_frame:remove_from_cache"),
        ("explain", "torch.nn.attention:_backend_from_string"),
        ("breakable", "torch._C:_get_fp32_precision_getter"),
        ("breakable", "torch._dynamo.eval_frame:set_code_exec_strategy"),
    ],
)
def test_a_private_name_that_has_gone(monkeypatch, way, path):
    name = remove(monkeypatch, path)
    with pytest.raises(graphsplit.GraphsplitError, match=f"{name}.*{TESTED}"):
        WAYS_IN[way](torch.ones(3))


def test_a_name_that_only_loading_needs_costs_the_warm_start(monkeypatch, capsys):
    module = "torch._functorch._aot_autograd.aot_autograd_result"
    machine = Machine("cpu", "inductor", "compiled")
    machine.check(model)
    name = remove(monkeypatch, f"{module}:deserialize_bundled_cache_entry")
    with restarted() as grown:
        machine.check(model)
    (notice,) = re.findall("graphsplit: .*", capsys.readouterr().err)
    assert re.search(f"cannot load from the cache.*{name}.*{TESTED}", notice)
    assert grown.compiles == 2


def test_a_setting_that_has_gone(monkeypatch):
    monkeypatch.delitem(torch._dynamo.config._config, "accumulated_recompile_limit")
    with pytest.raises(graphsplit.GraphsplitError, match=f"accumulated_recompile_limit.*{TESTED}"):
        WAYS_IN["explain"](torch.ones(3))


def test_a_parameter_that_has_gone_leaves_other_backends_alone(monkeypatch):
    from torch._dynamo import convert_frame

    monkeypatch.setattr(convert_frame, "_compile", renamed := lambda code, scope: None)
    with pytest.raises(graphsplit.GraphsplitError, match=f"no parameter.*{TESTED}"):
        frames.intercept_frames(print, print)
    assert convert_frame._compile is renamed


def test_a_name_that_has_gone_before_the_import():
    program = """
import torch._library.custom_ops, graphsplit
del torch._library.custom_ops.OPDEFS
try:
    graphsplit.wrap
except graphsplit.GraphsplitError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert re.search(f"OPDEFS.*{TESTED}", done.stdout), done.stderr


@pytest.mark.parametrize("fail", [lambda x: x.no_such_name, lambda x: __import__("no_such_name")])
@pytest.mark.parametrize("call", ["model", "explain"])
def test_the_users_own_errors_stay_as_they_are(wrapped, fail, call):
    fast, x = wrapped.compile(lambda x: callback(x + 1)), wrapped.randn(3)
    with (
        graphsplit.metadata(callback=fail),
        pytest.raises((AttributeError, ImportError), match="no_such_name"),
    ):
        fast(x) if call == "model" else graphsplit.explain(fast, x)


def test_a_module_that_was_never_initialised_is_not_blamed_on_torch(wrapped):
    class Forgetful(torch.nn.Module):
        def __init__(self):
            pass

    with pytest.raises(AttributeError, match="'Forgetful' object has no attribute"):
        wrapped.compile(Forgetful())(wrapped.randn(3))


def test_versions():
    found = versions()
    assert (found["torch"], found["python"]) == (torch.__version__, platform.python_version())
