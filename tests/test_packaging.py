"""Installed from a wheel or a git URL, the packages run the main example outside the checkout."""

import ast
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = "graphsplit", "passes/graphsplit_passes", "qwen4exp"
PIP = sys.executable, "-m", "pip"

PROGRAM = """
import sys, torch
from pathlib import Path

# torch finds the backend by its entry point alone.
assert "graphsplit" not in sys.modules
options = dict(compiler="eager", split_ops=["aten::cos"])
fast, x = torch.compile(lambda x: x.cos() * 2, backend="graphsplit", options=options), torch.ones(3)
torch.testing.assert_close(fast(x), x.cos() * 2)

import generate
generate.CONFIG["num_hidden_layers"] = 3  # Only --random-weights reads it.
generate.main()

ours = {name: each.__file__ for name, each in sys.modules.items() if name.startswith("graphsplit")}
assert "graphsplit_passes" in ours
assert all(Path(file).is_relative_to(Path.cwd().with_name("site")) for file in ours.values()), ours
"""


def run(*command, **settings):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **settings)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "GraphsplitWarning" not in result.stderr
    return result.stdout


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


class Installation:
    """A copy of the checkout, a folder to install it in, and another to work in."""

    def __init__(self, root):
        self.source, self.site, self.work = root / "source", root / "site", root / "work"
        bytecode = shutil.ignore_patterns("__pycache__")
        for package in PACKAGES:
            shutil.copytree(ROOT / package, self.source / package, ignore=bytecode)
        for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
            shutil.copy(ROOT / name, self.source)
        self.work.mkdir()
        shutil.copy(ROOT / "examples" / "generate.py", self.work)

    def install(self, requirement):
        run(*PIP, "install", "--no-deps", "--no-compile", "--target", self.site, requirement)
        for package in PACKAGES:
            assert files_in(self.site / Path(package).name) == files_in(self.source / package)
        (entry_points,) = self.site.glob("graphsplit-*.dist-info/entry_points.txt")
        assert "[torch_dynamo_backends]" in entry_points.read_text()

    def run(self, *command):
        return run(*command, cwd=self.work, env=os.environ | {"PYTHONPATH": str(self.site)})

    def run_example(self, *arguments):
        output = self.run(sys.executable, "-c", PROGRAM, *arguments)
        assert "tokens/s" in output
        tokens = int(re.search(r"Same (\d+) tokens as eager", output)[1])
        steps = tokens + ("<|im_end|>" in output)  # One was launched before the end was known.
        # Prefill and decode each spend one call warming up and one recording.
        calls = 2 * steps + 1  # The program's own call counts too.
        assert f"{2 * steps - 4} of {calls} steps replayed" in output
        return output


@pytest.mark.hub
@pytest.mark.index
@pytest.mark.slow
def test_from_a_wheel(tmp_path):
    """The example as a user runs it: trained weights, and Inductor."""
    installed = Installation(tmp_path)
    run(*PIP, "wheel", "--no-deps", "-w", tmp_path, installed.source)
    installed.install(*tmp_path.glob("*.whl"))
    question = "--prompt", "What is the capital of France?", "--tokens", "12"
    assert "Paris" in installed.run_example(*question)


@pytest.mark.index
@pytest.mark.slow
def test_from_a_git_url(tmp_path):
    """Both routes install the same files, so this one spares the download and the compiler."""
    installed = Installation(tmp_path)
    author = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
        run("git", "-C", installed.source, *author, *command)
    installed.install(f"git+{installed.source.as_uri()}")
    installed.run_example("--random-weights", "--mode", "breakable", "--tokens", "4")
    words = "generate tiny --random-weights --mode eager --ids 5,6 --max-tokens 3 --ignore-eos"
    assert len(installed.run(installed.site / "bin" / "qwen4exp", *words.split()).split(",")) == 3


def test_no_class_name_means_two_things():
    names = Counter(
        node.name.lstrip("_")
        for folder in ("graphsplit", "passes", "qwen4exp")
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef)
    )
    assert names["Tape"] == 1
    assert [name for name, count in names.items() if count > 1] == []
