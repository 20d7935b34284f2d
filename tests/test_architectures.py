"""Fifteen architectures of transformers at their smallest, split at attention, in both modes."""

import inspect
import os

import pytest
import torch
from transformers.cache_utils import StaticSlidingWindowLayer

import graphsplit
from tests.support import Machine, counting, warned
from tests.zoo import ARCHITECTURES, TINY, Specimen, tensors_of

IS_THOROUGH = int(os.environ.get("GRAPHSPLIT_TEST_EFFORT", "1")) > 1
# A position of a sliding window may be traced, tried and recorded before it is replayed.
PASSES, CALLS = 4, 2
# One for each layer, and one more where a decoder layer attends to an encoder.
SPLIT_POINTS = dict.fromkeys(ARCHITECTURES, 2) | dict.fromkeys(["T5", "BART", "Whisper"], 3)


def wrap(machine, name):
    specimen = Specimen(ARCHITECTURES[name], TINY, machine.device, torch.float32)
    return specimen, machine.compile(specimen.model, split_ops=specimen.split_ops)


def check_against_eager(specimen, fast, **tolerance):
    """Passes over the same positions, each with new values. Returns the counts of the last."""
    for _ in range(PASSES):
        calls, outputs = [specimen.new_arguments() for _ in range(CALLS)], []
        with counting() as grown:
            for model in (fast, specimen.model):
                specimen.reset()
                outputs.append([tensors_of(model(**arguments)) for arguments in calls])
        assert all(outputs[1])
        torch.testing.assert_close(*outputs, **tolerance)
    return grown


def check_replays(specimen, fast, **tolerance):
    for graphs in ("piecewise", "full"):
        with graphsplit.use_graphs(graphs):
            grown = check_against_eager(specimen, fast, **tolerance)
        assert (grown.replays, grown.fallbacks) == (CALLS, 0)


def check_split_points(specimen, fast, name):
    report = graphsplit.explain(fast, **specimen.new_arguments())
    assert (len(report.split_points), report.graph_breaks) == (SPLIT_POINTS[name], 0)


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name != "Gemma3"])
def test_breakable(breakable, name):
    specimen, fast = wrap(breakable, name)
    check_split_points(specimen, fast, name)
    check_replays(specimen, fast)


def test_breakable_names_the_line_that_counts_a_sliding_window_in_python(breakable):
    specimen, fast = wrap(breakable, "Gemma3")
    with warned("cumulative_length") as caught:
        check_against_eager(specimen, fast)
    assert len(caught) == 1
    assert inspect.getsourcefile(StaticSlidingWindowLayer) in caught[0]


# On a GPU, only Inductor folds away the index that a sliding window makes from a list.
@pytest.mark.filterwarnings("ignore:(?s)not capturing.*cache_utils.*copies Python data")
@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.slow
def test_compiled(device, name):
    specimen, fast = wrap(Machine(device, "eager", "compiled"), name)
    if IS_THOROUGH or name in ("Qwen3-Next", "T5", "Swin"):  # `explain` traces once more.
        check_split_points(specimen, fast, name)
    check_replays(specimen, fast)


@pytest.mark.skipif(not IS_THOROUGH, reason="needs GRAPHSPLIT_TEST_EFFORT=2")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_compiled_by_inductor(device, name):
    specimen, fast = wrap(Machine(device, "inductor", "compiled"), name)
    # Inductor may pick another convolution, and two in TF32 agree to three digits only.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check_replays(specimen, fast, rtol=1e-4, atol=1e-4)
