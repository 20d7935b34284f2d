"""The package installs, and its backend is found by name, outside the checkout."""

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
print(graphsplit.__file__, graphsplit.stats().replays)
"""


def run(*command, **settings):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **settings)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.index
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_install(tmp_path, route):
    source, site, pip = tmp_path / "source", tmp_path / "site", [sys.executable, "-m", "pip"]
    shutil.copytree(ROOT / "graphsplit", source / "graphsplit")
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
    output = run(
        sys.executable, "-c", PROGRAM, cwd=site, env=os.environ | {"PYTHONPATH": str(site)}
    )
    assert output.split() == [str(site / "graphsplit" / "__init__.py"), "1"]
