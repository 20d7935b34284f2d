"""A restart, without the cost of a new process, and a Llama under the bare backend."""

import copy
import importlib
import itertools
import sys
import textwrap
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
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


def check_generate(machine, layers, lengths, tokens, **options):
    """Compare a default `generate` with eager for each prompt length, and return the counters."""
    transformers = pytest.importorskip("transformers")
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": layers,
        "vocab_size": 50,
    }
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=2, eos_token_id=None, pad_token_id=0
    )
    model = transformers.LlamaForCausalLM(config).to(machine.device).eval()
    fast = copy.deepcopy(model)
    fast.compile(backend="graphsplit", options=machine.options | options)
    settings = {"max_new_tokens": tokens, "output_logits": True, "return_dict_in_generate": True}
    with counting() as grown:
        for length in lengths:
            ids = torch.randint(1, 50, (2, length), device=machine.device)
            ids[0, :3] = 0
            got, wanted = (
                x.generate(ids, attention_mask=ids.sign(), **settings) for x in (fast, model)
            )
            torch.testing.assert_close(got.logits, wanted.logits)
    return grown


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
