"""A restart, without the cost of a new process."""

import importlib
import itertools
import sys
import textwrap
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from graphsplit._torch.frames import Frame
from tests.support import counting

_numbers = itertools.count()


@contextmanager
def restarted():
    """Like `counting`, with nothing compiled at its start. `traces` counts Dynamo's."""
    torch.compiler.reset()
    compile_frame, traces = Frame.compile, []

    def tracing(frame):
        traces.append(frame.code)
        return compile_frame(frame)

    Frame.compile = tracing
    try:
        with counting() as grown:
            yield grown
    finally:
        Frame.compile = compile_frame
    grown.traces = len(traces)


def module_in(folder):
    """`load(source)` gives a module that has the same name and file each time."""
    name = f"edited_{next(_numbers)}"
    path = folder / f"{name}.py"
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, path))
    sys.modules[name] = module

    def load(source):
        path.write_text(source := textwrap.dedent(source))
        exec(compile(source, path, "exec"), vars(module))
        return SimpleNamespace(**vars(module))

    return load
