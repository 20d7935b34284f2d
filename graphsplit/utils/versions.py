"""The versions that a cache entry depends on, and that a dump names."""

import importlib
import importlib.util
import platform

import torch


def versions() -> dict[str, str | None]:
    has_triton = importlib.util.find_spec("triton") is not None
    return {
        "torch": str(torch.__version__),
        "triton": importlib.import_module("triton").__version__ if has_triton else None,
        "python": platform.python_version(),
    }
