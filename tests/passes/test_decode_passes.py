"""What the passes for short steps match, and what they leave alone.

On the CPU they run only where they are named, and their ops then run the references.
"""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import graphsplit
from graphsplit.viewer.reader import read_run
from graphsplit_passes import DECODE_PASSES
from tests.support import Machine, counting, seeded, wave

WIDTH = 12
PASSES = [*DECODE_PASSES]


class Program(nn.Module):
    """Runs lines of code on `x` and `y`. `a` to `d` are matrices, and `g` and `h` vectors."""

    def __init__(self, code):
        super().__init__()
        for name in "abcd":
            self.register_parameter(name, nn.Parameter(torch.randn(WIDTH, WIDTH) * 0.3))
        self.wide = nn.Parameter(torch.randn(2 * WIDTH, WIDTH) * 0.3)
        self.g, self.h = (nn.Parameter(torch.randn(WIDTH)) for _ in range(2))
        *lines, result = code.split("; ")
        head = "def run(m, x, y):", "a, b, c, d, wide, g, h = m.a, m.b, m.c, m.d, m.wide, m.g, m.h"
        names = {"torch": torch, "F": F, "L": F.linear, "wave": wave, "W": WIDTH}
        exec("\n ".join([*head, *lines, f"return {result}"]), names)
        self.run = names["run"]

    def forward(self, x, y):
        return self.run(self, x, y)


def wrap(machine, model, **options):
    return graphsplit.wrap(model, **machine.options | options)


def inputs(machine, *shape, dtype=torch.float32):
    return [torch.randn(*shape, WIDTH, device=machine.device).to(dtype) for _ in range(2)]


def fusions_in(report):
    return Counter(fusion.name.removeprefix("graphsplit::") for fusion in report.fusions)


def check(machine, code, shapes=((1, 1), (2, 3)), dtype=torch.float32, **options):
    """Hold the code's results to eager's, and return the report of its last shape."""
    model = Program(code).to(machine.device, dtype)
    fast = wrap(machine, model, **{"passes": PASSES} | options)
    tolerance = 1e-4 if dtype == torch.float32 else 0.1
    for shape in shapes:
        for _ in range(3):
            given = inputs(machine, *shape, dtype=dtype)
            copies = [x.clone() for x in given]
            torch.testing.assert_close(
                (fast(*given), given), (model(*copies), copies), rtol=tolerance, atol=tolerance
            )
    return graphsplit.explain(fast, *given)


@pytest.mark.parametrize(
    "code",
    [
        "L(x, a)",
        "L(x, weight=a, bias=g)",
        "x @ a.T",
        "torch.matmul(x, a)",
        "L(x, wide[3:9])",
        "torch.addmm(g, x.view(-1, W), a)",
        "torch.einsum('btd,fd->btf', x, a)",
        "torch.einsum('...d,df->...f', x, a)",
        "L(x.transpose(0, 1), a).contiguous()",
    ],
)
def test_spellings_of_a_projection(machine, code):
    assert fusions_in(check(machine, code))["projection"] == 1


@pytest.mark.parametrize(
    "norm",
    [
        "g * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))",
        "g * (x.float() * (x.float().square().mean(-1, True) + 1e-2).rsqrt()).to(x.dtype)",
        "(x.float() / ((x * x).sum(-1, True) / W + 1e-5).sqrt() * (1 + g.float())).type_as(x)",
        "x * torch.pow((x**2).mean(-1)[..., None] + 1e-3, -0.5)",
        "F.rms_norm(x, (W,), g)",
        "F.rms_norm(x, (W,), g + 1, 1e-4)",
        "F.layer_norm(x, (W,), g, h)",
        "F.layer_norm(x, (W,), eps=0.1)",
        "h + g * (x - x.mean(-1, True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()",
    ],
)
def test_spellings_of_a_norm(machine, norm):
    report = check(machine, f"n = {norm}; L(n, a), L(n, b)", dtype=torch.bfloat16)
    assert fusions_in(report) == {"projection": 2, "shared_input": 1, "norm": 1}
    assert [piece.op_count for piece in report.pieces] == [1]
    check(machine, f"x = x * 1e-3; L({norm}, a)", [(2, 3)])  # Here `eps` matters.


@pytest.mark.parametrize(
    "code",
    [
        "y + L(x, a, g)",
        "L(F.silu(L(x, a)) * L(x, b), c) + y",
        "F.gelu(L(x, a), approximate='tanh') * L(x, b, h)",
        "u, v = L(x, wide).chunk(2, -1); v * F.gelu(u)",
        "t = L(x, wide); (t[..., 1::2].clamp(-1, 1) + 1) * torch.sigmoid(t[..., ::2] * 1.7)",
        "t = L(x, a); 0.5 * t * (1 + torch.tanh(0.8 * (t + 0.04 * torch.pow(t, 3.0))))",
        "F.relu(L(x, a), inplace=True).square()",
        "t = L(x, a); t *= 0.2; t += y; t",
        "F.dropout(torch.addmm(g, x.view(-1, W), a).view(x.shape), 0.1, False) + y",
        "(1 - L(x, a).float() / 3).to(x.dtype) * y[..., :1]",
    ],
)
def test_epilogues_leave_only_launches(machine, code):
    report = check(machine, code)
    fusions = fusions_in(report)
    assert fusions["pointwise"] == fusions["projection"] - fusions["shared_input"]
    assert [piece.op_count for piece in report.pieces] == [fusions["pointwise"]]


@pytest.mark.parametrize(
    ("code", "name", "reason"),
    [
        ("L(x, a * 2)", "projection", "no parameter"),
        ("a.mul_(1); L(x, a)", "projection", "is written to"),
        ("torch.addmm(y.view(-1, W), x.view(-1, W), a)", "projection", "not a vector"),
        ("t = L(x, a); x.add_(1); t, L(x, b)", "shared_input", "writes to an input"),
        ("t = wave(L(x, a)); t, L(x, b)", "shared_input", "split point"),
        ("L(x / (x.square().mean(-1, True).sqrt() + 1e-6), a)", "norm", "no RMSNorm"),
        ("L(x * (x.square().mean(0, True) + 1e-6).rsqrt(), a)", "norm", "no RMSNorm"),
        ("L(F.rms_norm(x, (W,), g + 2, 1e-6), a)", "norm", "no RMSNorm"),
        ("L(x / (x.var(-1, keepdim=True) + 1e-5).sqrt(), a)", "norm", "no RMSNorm"),
        ("n = F.rms_norm(x, (W,), g, 1e-6); L(n, a) + n", "norm", "second user"),
        ("n = F.rms_norm(x, (W,), g, 1e-6); x.mul_(g); L(n, a)", "norm", "writes to an input"),
        ("t = L(x, a); t, F.silu(t)", "pointwise", "second user"),
        ("L(x, a).half().float() + y", "pointwise", "gives torch.float16"),
        ("y += L(x, a); y", "pointwise", "in place on an operand"),
        ("t = L(x, a); u = y * 2; u[..., 0] = 1; t + u", "pointwise", "writes to an input"),
        ("t = L(x, a); v = y[...]; y.mul_(2); t + v", "pointwise", "writes to an input"),
        ("t = L(x, a); u = t.view(-1, W); t.relu_(); u", "pointwise", "in place"),
        ("L(x, a) + y[:, :1]", "pointwise", "broadcasts"),
        ("L(x, a) ** 5", "pointwise", "arguments"),
    ],
)
def test_near_misses(machine, code, name, reason):
    report = check(machine, code)
    assert not fusions_in(report)[name]
    (miss,) = [miss for miss in report.near_misses if miss.name == f"graphsplit::{name}"]
    assert reason in miss.reason


@pytest.mark.parametrize(
    "code",
    [
        "L(F.rms_norm(x, (W,), g, 1e-6).clamp(-50, 50), a)",  # It would agree on any sample.
        "L(F.rms_norm(x, (W,), g, 1e-6).roll(3, 1), a)",  # It would agree at three tokens.
        "L(F.rms_norm(x, (W,), None, 1e-6) * y, a)",
        "L(F.rms_norm(x, (W,), g, 1e-6).half().float(), a)",
        "L(F.dropout(F.rms_norm(x, (W,), g, 1e-6), 1e-9), a)",
    ],
)
def test_a_norm_with_more_after_it_is_left(machine, code):
    assert fusions_in(check(machine, code, [(1, 4), (1, 5)])) == {"projection": 1}


def test_a_cast_to_the_dtype_of_a_norm_is_no_second_user(machine):
    code = "n = F.rms_norm(x, (W,), g, 1e-6); L(n, a).softmax(-1).type_as(n)"
    assert fusions_in(check(machine, code))["norm"] == 1


def test_inputs_that_share_memory_in_the_first_call_only(machine):
    model, (x, y) = Program("L(x, a), L(y, b)").to(machine.device), inputs(machine, 1, 2)
    fast = wrap(machine, model, passes=PASSES)
    for other in (x.view(x.shape), y):
        torch.testing.assert_close(fast(x, other), model(x, other), rtol=1e-4, atol=1e-4)


def test_a_part_of_a_result_keeps_the_rest_of_its_memory(machine):
    check(machine, "(L(x, a) + 1)[..., 6:].as_strided((6,), (1,), 0)", [(1, 1)])


STEPS = [
    "x = L(x, a)",
    "y = L(x, b, g)",
    "x, y = L(x, c), L(x, d)",
    "x, y = L(y, wide).chunk(2, -1)",
    "x = F.rms_norm(x, (W,), h, 1e-2)",
    "y = F.layer_norm(x, (W,), g, h, 1e-2)",
    "x = x + y",
    "x = F.silu(x) * y",
    "y = y.tanh()",
    "x += 1",
    "y.mul_(0.5)",
    "x = x - g",
    "y = y * 2; y[..., :5] = 1",
    "x = x * y[...]",
    "x, y = y, x",
    "y = x.view(x.shape)",
    "x = x.flip(-1)",
    "x = wave(x.contiguous())",
]


def test_random_programs(machine):
    @seeded(40, machine.options["compiler"])
    @given(st.lists(st.sampled_from(STEPS), min_size=3, max_size=9))
    def run(steps):
        torch.compiler.reset()
        torch.manual_seed(0)
        check(machine, "; ".join(["x = L(x, d)", *steps, "x, y"]), [(1, 3)])

    run()


BLOCK = "n = F.rms_norm(x, (W,), g, 1e-6); y + L(F.silu(L(n, a)) * L(n, b), c)"


PADDED = {"capture_sizes": [4, 12, 32], "token_dims": {"x": 1, "y": 1}}


def test_one_trace_serves_short_steps_and_long_ones(either, tmp_path):
    model = Program(BLOCK).to(either.device)
    for is_warm in (False, True):
        torch.compiler.reset()
        fast = wrap(either, model, passes=PASSES, dump_dir=tmp_path / str(is_warm), **PADDED)
        with counting() as grown:
            for tokens in (20, 3, 12, 13, 4, 11, 30, 40) * 2:
                given = inputs(either, 1, tokens)
                torch.testing.assert_close(fast(*given), model(*given), rtol=1e-4, atol=1e-4)
        assert grown.compiles == (
            1 if either.options["compiler"] == "inductor" and not is_warm else 0
        )
        general, short = read_run(*(tmp_path / str(is_warm)).glob("run-*")).graphs
        assert short.name == f"{general.name}, short steps"
        assert (len(general.fusions), len(short.fusions)) == (0, 7)
        assert [sorted(tape.tokens for tape in x.tapes) for x in (general, short)] == [
            [32],
            [4, 12],
        ]
    # Thirteen tokens are padded to more than the kernel takes.
    counts = [len(graphsplit.explain(fast, *inputs(either, 1, n)).fusions) for n in (12, 13)]
    assert counts == [7, 0]


def test_two_symbolic_dims(machine):
    code = "torch.addmm(g, F.layer_norm(x, (W,), g, h).view(-1, W), a).view(x.shape) + y"
    report = check(machine, code, [(2, 3), (5, 6), (3, 4)])
    assert fusions_in(report) == {"projection": 1, "norm": 1, "pointwise": 1}


def test_a_long_step_is_left_to_inductor(machine):
    assert [len(check(machine, BLOCK, [(1, n)]).fusions) for n in (16, 17)] == [7, 0]


@pytest.mark.parametrize("name", ["shared_input", "norm", "pointwise", "projection"])
def test_each_pass_can_be_switched_off(machine, name):
    fusions = fusions_in(check(machine, BLOCK, passes=[*PASSES, f"-graphsplit::{name}"]))
    others = {"projection", "shared_input", "norm", "pointwise"} - {name}
    assert fusions.keys() == (set() if name == "projection" else others)


def test_a_name_to_leave_out_is_checked():
    with pytest.raises(graphsplit.GraphsplitError, match="no pass is named 'graphsplit::nrom'"):
        graphsplit.wrap(Program(BLOCK), passes=["-graphsplit::nrom"])


@pytest.mark.parametrize(
    ("options", "on_a_gpu"),
    [
        ({}, 7),
        ({"passes": ["-graphsplit::norm"]}, 6),
        ({"passes": []}, 0),
        ({"compiler": "eager"}, 0),
        ({"graphs": "none"}, 0),
        ({"mode": "breakable"}, 0),
    ],
    ids=str,
)
def test_by_default_they_run_where_inductor_compiles_for_a_gpu(device, options, on_a_gpu):
    fast = graphsplit.wrap(Program(BLOCK).to(device), simulate=device == "cpu", **options)
    report = graphsplit.explain(fast, *inputs(Machine(device, "eager"), 1, 2))
    assert len(report.fusions) == (on_a_gpu if device == "cuda" else 0)


def test_an_old_gpu_gets_inductors_code(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))
    fast = graphsplit.wrap(Program(BLOCK).cuda(), passes=PASSES)
    assert not graphsplit.explain(fast, *inputs(gpu, 1, 2)).fusions


def test_weights_are_read_where_they_lie(either):
    model = Program(BLOCK).to(either.device)
    fast, given = wrap(either, model, passes=PASSES), inputs(either, 1, 1)
    with counting() as grown:
        for weight in [model.a, model.b, model.c, model.g] * 2:
            weight.mul_(-1.1)
            torch.testing.assert_close(fast(*given), model(*given), rtol=1e-4, atol=1e-4)
    assert grown.replays == 6


@pytest.mark.filterwarnings("ignore::graphsplit.GraphsplitWarning")
def test_a_frozen_weight_beside_one_that_is_trained(machine):
    model, given = Program("L(x, a) * g").to(machine.device), inputs(machine, 1, 2)
    model.a.requires_grad_(False)
    with torch.enable_grad():
        results = wrap(machine, model, passes=PASSES)(*given), model(*given)
        torch.testing.assert_close(*(torch.autograd.grad(x.sum(), model.g) for x in results))


@pytest.mark.filterwarnings("ignore::graphsplit.GraphsplitWarning")
def test_gradients_and_autocast_are_left_alone(machine):
    model, given = Program(BLOCK).to(machine.device), inputs(machine, 1, 2)
    fast = wrap(machine, model, passes=PASSES)
    for mode in (torch.enable_grad(), torch.autocast(machine.device, torch.bfloat16)):
        with mode:
            assert not graphsplit.explain(fast, *given).fusions
            torch.testing.assert_close(fast(*given), model(*given))
