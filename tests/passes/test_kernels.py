"""The passes' kernels against their references: in the interpreter, and on a GPU at real sizes."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from graphsplit.transformers.kernels import references
from graphsplit.transformers.kernels.decode_attention import decode_attention
from graphsplit_passes.decode.launches import Norm
from graphsplit_passes.decode.pointwise import FUNCTIONS
from graphsplit_passes.decode.projection import project_reference, project_triton
from graphsplit_passes.decode.rope import HeadWork, Prologue
from graphsplit_passes.kernels.launch import Tiles
from tests.adapter.test_kernels import assert_close, attention_inputs, strided

FIRST, SECOND, THIRD = (("product", index) for index in range(3))
SWIGLU = "mul", ("silu", FIRST), SECOND
RESIDUAL = "add", ("add", FIRST, ("operand", 0)), ("operand", 1)
# The interpreter takes its time for each program, so these have many columns.
TILES = {
    "a row": Tiles(1, 16, 32),
    "a row, loaded early": Tiles(1, 16, 32, early=2),
    "rows": Tiles(16, 16, 32, stages=2, prefetches=1),
    "rows, sliced": Tiles(8, 16, 64, stages=2, splits=2),
}


@pytest.fixture(autouse=True)
def _poisoned_results(monkeypatch):
    """An element that a kernel does not write must not pass."""
    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        tensor = new_empty(*args, **kwargs)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.fixture(params=TILES)
def tiles(request):
    return TILES[request.param]


def weight(like, *shape):
    return strided(like, *shape).mul_(shape[-1] ** -0.5)


def check(*args, tiles=None):
    assert_close_each(project_triton(*args, tiles=tiles), project_reference(*args))


def assert_close_each(got, wanted):
    for ours, theirs in zip(got, wanted, strict=True):
        assert_close(ours, theirs)


def test_projections_of_one_input(like, tiles):
    x = strided(like, 1, min(tiles.rows, 7), 75)
    weights = [weight(like, 37, 75), weight(like, 75, 5).T * 0.2, weight(like, 16, 75)]
    formulas = [FIRST, ("add", SECOND, ("operand", 0)), THIRD]
    check(x, weights, [strided(like, 5)], formulas, None, None, tiles=tiles)


@pytest.mark.parametrize("kind", ["plain", "rms", "one plus", "layer"])
def test_a_norm_and_swiglu(like, tiles, kind):
    x = strided(like, min(tiles.rows, 16), 75) * 3 + 1
    gain, shift = strided(like, 75) * 0.3, strided(like.float(), 1, 75) * 0.3
    norm = {
        "plain": Norm(None, None, 0.0, 0.5, False),
        "rms": Norm(gain, None, 0.0, 1e-6, False),
        "one plus": Norm(gain.float(), None, 1.0, 1e-6, False),
        "layer": Norm(gain, shift, 0.0, 1e-5, True),
    }[kind]
    both = weight(like, 42, 75) * 0.5
    check(x, [both[::2], both[1::2]], [], [SWIGLU], None, norm, tiles=tiles)


def test_a_norm_of_rows_that_would_overflow_float16_before_their_scale(like, tiles):
    x, gain = strided(like, tiles.rows, 40) * 1e4, torch.full((40,), 9.0).to(like)
    norm = Norm(gain, None, 0.0, 1e-6, False)
    check(x, [weight(like, 9, 40) / 9], [], [FIRST], None, norm, tiles=tiles)


def test_every_function_and_kind_of_operand(like):
    x, weights = strided(like, 3, 20), [weight(like, 11, 20)]
    shapes = (11,), (1, 3, 11), (3, 1), ()
    operands = [strided(like, *shape).abs() + 1 for shape in shapes]
    operands[1][0, 0, 0] = torch.nan
    for index, name in enumerate(FUNCTIONS):
        unary = name in ("erf", "exp", "sigmoid", "silu", "tanh")
        arguments = [("mul", FIRST, ("number", 0.3))] if unary else [FIRST, ("operand", index % 4)]
        given = x, weights, operands, [(name, *arguments)]
        (got,), (wanted,) = project_triton(*given, tiles=TILES["rows"]), project_reference(*given)
        assert got.isnan().equal(wanted.isnan())
        assert wanted.isnan().sum() == (not unary and index % 4 == 1)
        assert_close(got.nan_to_num(), wanted.nan_to_num())


@pytest.mark.parametrize(("tokens", "experts"), [(1, 5), (3, 5), (16, 2)])
def test_experts(like, tokens, experts):
    """With 16 tokens, an expert has more pairs than a tile has rows."""
    tiles = TILES["a row" if tokens == 1 else "rows"]
    choices = torch.randint(experts, (3, tokens), device=like.device).T
    both = weight(like, experts + 1, 22, 40) * 0.5
    both[-1] = torch.nan  # Nobody has chosen it.
    norm = Norm(strided(like, 40) * 0.5, None, 0.0, 1e-6, False)
    halves = both[:, :11], both[:, 11:]
    check(strided(like, tokens, 40), halves, [], [SWIGLU], choices, norm, tiles=tiles)
    scaled = [strided(like, tokens, 3, 1)], [("mul", FIRST, ("operand", 0))]
    check(strided(like, tokens, 3, 40), [both], *scaled, choices, None, tiles=tiles)


def test_the_reference_is_torchs():
    x, gate, up, gain, shift = map(torch.randn, [(2, 3, 8), (5, 8), (5, 8), (8,), (8,)])
    (got,) = project_reference(x, [gate, up], [], [SWIGLU], None, Norm(gain, shift, 0, 0.1, True))
    normed = F.layer_norm(x, (8,), gain, shift, 0.1)
    assert_close(got, F.silu(F.linear(normed, gate)) * F.linear(normed, up))


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize(("inputs", "outputs"), [(2048, 8192), (896, 4864), (1153, 50257), (7, 3)])
def test_projections_with_the_tiles_of_their_shapes(gpu, tokens, inputs, outputs):
    like = torch.empty(0, dtype=torch.bfloat16, device="cuda")
    x, norm = strided(like, tokens, inputs).contiguous(), Norm(None, None, 0.0, 1e-6, False)
    gate, up = (weight(like, outputs, inputs).contiguous() * 0.7 for _ in range(2))
    check(x, [gate, up], [], [SWIGLU], None, norm)
    operands = strided(like, inputs), x
    check(weight(like, tokens, outputs).contiguous(), [up.T], operands, [RESIDUAL], None, None)


WORKS = {
    "rope": (None, 12, 12, False),
    "norm alone": (0.0, 0, 0, False),
    "norm and a part, with half of the columns": (1.0, 8, 4, False),
    "interleaved": (None, 12, 12, True),
    "interleaved, with half of the columns": (0.0, 6, 3, True),
}


def prologue_for(like, name, tokens):
    offset, rotated, columns, is_interleaved = WORKS[name]

    def work():
        angles = strided(like, 1, tokens, columns)
        tables = (angles.cos(), angles.sin()) if rotated else (None, None)
        gain, eps = (None, None) if offset is None else (strided(like, 12) * 0.5, 0.1)
        return HeadWork(gain, *tables, offset or 0.0, eps, rotated, is_interleaved)

    return Prologue(work(), work(), tokens, 12)


@pytest.mark.parametrize("name", WORKS)
def test_norm_and_rope_alone(like, name):
    prologue, heads = (
        prologue_for(like, name, 3),
        (strided(like, 3, 5, 12), strided(like, 3, 2, 12)),
    )
    assert_close_each(prologue.triton(*heads), prologue.reference(*heads))


@pytest.mark.parametrize("name", WORKS)
def test_norm_and_rope_in_attention_with_a_padding_row(like, name):
    *_, keys, values, span = attention_inputs(like, 2, 2, 3, (12, 12), 140)
    query, new = strided(like, 3, 6, 12), (strided(like, 3, 2, 12), strided(like, 3, 2, 12))
    prologue, stored = prologue_for(like, name, 3), (keys.clone(), values.clone())
    wanted = references.decode_attention(
        query, new, *stored, span, 0.2, prologue=prologue.reference
    )
    assert_close(decode_attention(query, new, keys, values, span, 0.2, prologue=prologue), wanted)
    assert not wanted[2].any()
    assert_close_each([x[:, :, :140] for x in (keys, values)], [x[:, :, :140] for x in stored])


@pytest.mark.slow
def test_they_compile_for_sm_90_and_fit_smaller_gpus():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.passes.compile_kernels"]
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    names, fits, waits = zip(*map(str.split, lines), strict=True)
    assert set(names) == {"_linear", "_normalize", "_norm_and_rope", "_decode_attention"}
    assert {*fits, *waits} == {"True"}
