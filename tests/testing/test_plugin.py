"""The pytest plugin, in pytest runs of their own."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import graphsplit
from graphsplit.testing.pins import Pins
from tests.passes import support  # noqa: F401 - imported in a test, its epilogues would not last
from tests.support import wave

# Whether or not the entry point is installed, this loads the plugin once.
LOAD = ["--disable-plugin-autoload", "-p", "graphsplit.pytest_plugin", "-p", "no:cacheprovider"]
UPDATE = "--graphsplit-update"

TESTS = """
import pytest, torch, graphsplit
from tests.passes.support import attend
from tests.support import wave

@graphsplit.fusible
def model(x, cache):
    return attend(wave(wave(x)), cache) * x.sigmoid()

fast, args = graphsplit.wrap(model, "breakable"), (torch.ones(3), torch.ones(3))

def test_model(graphsplit_pin):
    graphsplit_pin(fast, args)
"""
PIN = """graphsplit pin, format 1

[split points]
2 x test::wave
1 x fusing::gated

[fusions]
1 x fusing::gated
"""


@pytest.fixture
def pin(tmp_path):
    return tmp_path / "test_it.pins" / "test_model.txt"


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """Runs pytest in this process, which spares it the import of torch."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(*flags, tests=TESTS):
        (tmp_path / "test_it.py").write_text(tests)
        try:
            common = "--import-mode=importlib", "--assert=plain", "--capture=no", "--tb=short"
            status = pytest.main([str(tmp_path), f"--rootdir={tmp_path}", *LOAD, *common, *flags])
        finally:
            sys.modules.pop("test_it", None)
        return status, capsys.readouterr().out

    return run


def test_the_life_of_a_pin(run, pin):
    status, output = run()
    assert (status, pin.parent.exists()) == (1, False)
    assert f"there is no pin at {pin}" in output
    assert UPDATE in output
    assert run(UPDATE)[0] == 0
    assert pin.read_bytes() == PIN.encode()
    assert run(tests="\n\n" + TESTS)[0] == 0

    changed = TESTS.replace("sigmoid", "tanh")
    status, output = run(tests=changed)
    assert (status, pin.read_text()) == (1, PIN)
    assert f"+ fusing::attend  at {pin.parents[1] / 'test_it.py'}:8" in output
    assert "- fusing::gated: expected 1, found 0" in output
    assert run(UPDATE, tests=changed)[0] == 0
    assert pin.read_text().endswith("1 x fusing::attend\n\n[fusions]\n")


def test_a_pin_survives_editors(run, pin):
    pin.parent.mkdir()
    edited = ("\ufeff" + PIN + "# Why.  \n").replace("\n", " \r\n").encode()
    pin.write_bytes(edited)
    assert (run()[0], run(UPDATE)[0], pin.read_bytes()) == (0, 0, edited)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", ":1: a pin begins with"),
        (PIN.replace("format 1", "format 2"), ":1: it has format 2, and this graphsplit reads 1"),
        (PIN.replace("2 x", "<<<<<<< HEAD\n2 x"), ":4: '<<<<<<< HEAD' is no new section"),
        (PIN.partition("[fusions]")[0], ":5: it ends with no [fusions] section"),
    ],
)
def test_a_damaged_pin_fails_and_can_be_replaced(run, pin, text, message):
    pin.parent.mkdir()
    pin.write_text(text)
    status, output = run()
    assert status == 1
    assert f"cannot read {pin}{message}" in output
    assert (run(UPDATE)[0], pin.read_text()) == (0, PIN)


MORE_TESTS = """
class TestOne:
    @pytest.mark.parametrize("case", ["a/b", "a:b", "a", "A", "../" * 100])
    def test_model(self, graphsplit_pin, case):
        graphsplit_pin(fast, args)

@pytest.mark.parametrize("case", range(2))
def test_named(graphsplit_pin, case):
    graphsplit_pin(fast, args, name="fused")
    graphsplit_pin(fast, args, options={"passes": []}, name="plain")

def test_unnamed(graphsplit_pin):
    graphsplit_pin(fast, args)
    graphsplit_pin(fast, args, options={"passes": []})
"""


def test_each_test_and_each_name_has_its_own_file(run, pin):
    _, output = run(UPDATE, tests=TESTS + MORE_TESTS)
    assert "1 failed, 8 passed" in output
    assert "Give each its own `name`" in output
    names = {path.name.lower() for path in pin.parent.iterdir()}
    assert len(names) == 9
    assert {"fused.txt", "plain.txt", "test_model.txt"} < names


def test_workers_that_share_a_pin_never_read_half_of_it(tmp_path):
    def update(count):
        def model(x):
            return [wave(x) for _ in range(count)]

        pins = Pins(tmp_path / "test_it.py", "shared", update=True)
        try:
            pins(graphsplit.wrap(model, "breakable"), torch.ones(3))
        except AssertionError as error:
            return str(error)

    with ThreadPoolExecutor(4) as pool:
        failures = list(filter(None, pool.map(update, [1, 2] * 20)))
    assert all(failure.startswith("split points differ") for failure in failures)
    assert [path.name for path in (tmp_path / "test_it.pins").iterdir()] == ["shared.txt"]


UNUSED = """
import sys

def test_nothing_is_loaded(request):
    loaded = {name for name in sys.modules if name.startswith(("torch", "graphsplit"))}
    assert loaded == {"graphsplit", "graphsplit.pytest_plugin"}
    assert request.fixturenames == ["request"]
    manager = request.config.pluginmanager
    hooks = manager.get_hookcallers(sys.modules["graphsplit.pytest_plugin"])
    assert [hook.name for hook in hooks] == ["pytest_addoption"]
"""


def test_an_unused_plugin_costs_nothing(tmp_path):
    (tmp_path / "test_it.py").write_text(UNUSED)
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *LOAD],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(Path(graphsplit.__file__).parents[1])},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
