"""The packages install, and the backend and the command work outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

PROGRAM = """
import sys, torch
assert "graphsplit" not in sys.modules
options = {"simulate": True, "compiler": "eager", "split_ops": ["aten::cos"]}
fast = torch.compile(lambda x: (x + 1).cos() * 2, backend="graphsplit", options=options)
for _ in range(3):
    x = torch.randn(3)
    torch.testing.assert_close(fast(x), (x + 1).cos() * 2)
import graphsplit
print(graphsplit.__file__, graphsplit.stats().replays, sys.modules["graphsplit_passes"].__file__)
"""


def run(*command, **settings):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **settings)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.index
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_install(tmp_path, route):
    source, site, pip = tmp_path / "source", tmp_path / "site", [sys.executable, "-m", "pip"]
    for package in ("graphsplit", "passes", "qwen4exp"):
        shutil.copytree(ROOT / package, source / package)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    if route == "wheel":
        run(*pip, "wheel", "--no-deps", "-w", tmp_path, source)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
            run(*git, *command)
        requirement = f"git+{source.as_uri()}"
    run(*pip, "install", "--no-deps", "--target", site, requirement)

    (entry_points,) = site.glob("graphsplit-*.dist-info/entry_points.txt")
    assert "[torch_dynamo_backends]" in entry_points.read_text()
    outside = {"cwd": site, "env": os.environ | {"PYTHONPATH": str(site)}}
    output = run(sys.executable, "-c", PROGRAM, **outside)
    assert output.split() == [
        str(site / "graphsplit" / "__init__.py"),
        "1",
        str(site / "graphsplit_passes" / "__init__.py"),
    ]
    words = "generate tiny --random-weights --mode eager --ids 5,6 --max-tokens 3 --ignore-eos"
    assert len(run(site / "bin" / "qwen4exp", *words.split(), **outside).split(",")) == 3
