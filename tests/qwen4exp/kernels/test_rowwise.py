"""The kernels that never look beyond a token's own row."""

import functools

import pytest
import torch

import graphsplit
from qwen4exp.ops.experts import experts_reference, experts_triton
from qwen4exp.ops.fp8 import FP8, blocks
from qwen4exp.ops.hyper import hyper_reference, hyper_triton
from qwen4exp.ops.linear import linear_reference, linear_triton
from qwen4exp.ops.logits import (
    count_tokens_reference,
    count_tokens_triton,
    process_logits_reference,
    process_logits_triton,
)
from qwen4exp.ops.mailbox import new_mailbox
from qwen4exp.ops.moe_tail import moe_tail_reference, moe_tail_triton
from qwen4exp.ops.rope_table import rope_table_reference, rope_table_triton
from qwen4exp.ops.router import route_reference, route_triton
from qwen4exp.ops.sampling import sample_reference, sample_triton


@pytest.mark.parametrize("tokens", [1, 3, 16, 17])
def test_linear(case, tokens):
    real = [(16480, 2560), (2560, 6144), (1360, 2560), (30_000, 2560)]
    for outputs, inputs in case.pick([(45, 44), (7, 1100), (9, 4100)], real):
        x, weight = case.random(tokens, inputs), case.matrix(outputs, inputs)
        case.check(linear_reference, linear_triton, x, weight)


@pytest.mark.parametrize("scale", [1.0, 1.25])
def test_rope_table(case, scale):
    """Up to a million tokens, where a hardware sine has lost all its digits."""
    pairs = case.pick(5, 32)
    positions = torch.randint(2**20, (7, 3), dtype=torch.int32, device=case.device)
    axes = torch.arange(pairs, device=case.device) % 3
    frequencies = 1e7 ** -(torch.arange(pairs, device=case.device) / pairs)
    args = positions, axes, frequencies, scale, case.dtype
    case.check(rope_table_reference, rope_table_triton, *args)


def with_mailbox(case, op, place):
    """Calls the op twice with one mailbox, which each call must leave empty."""

    def run(*args):
        mailbox = new_mailbox(512).to(case.device)
        for _ in range(2):
            results = op(*args[:place], mailbox, *args[place:])
            assert not mailbox.any()
        return results

    return run


@pytest.mark.parametrize(
    ("tokens", "writes_back"), [(1, 1), (1, 0), (5, 1), (16, 0), (17, 0), (71, 1)]
)
def test_hyper(case, tokens, writes_back):
    tokens = case.pick(tokens, {17: 300}.get(tokens, tokens))
    count, hidden, rank = (
        case.config.hc_count,
        case.config.hidden_size,
        case.pick(70 if tokens > 1 else 14, 320),
    )
    streams = case.random(tokens, count, hidden) * case.random(tokens, count, 1).exp()
    update = (
        (case.random(tokens, hidden), case.random(tokens, count)) if writes_back else [None] * 2
    )
    width = count * hidden
    weights = case.random(width, scale=0.3), case.matrix(rank + 16, width), case.matrix(width, rank)
    ops = (with_mailbox(case, op, 6) for op in (hyper_reference, hyper_triton))
    case.check(*ops, streams, *update, *weights, 1e-2)


def routed(case, route, logits, *settings):
    """Projects a token that is all ones by each row of logits in turn, and then all together."""
    (tokens, experts), run = logits.shape, with_mailbox(case, route, 2)
    one = logits.new_ones(1, 1)
    alone = [run(one, row[:, None], experts, *settings) for row in logits]
    x = torch.eye(tokens, dtype=logits.dtype, device=logits.device)
    together = run(x, logits.T, experts, *settings)
    return [torch.cat(parts) for parts in zip(*alone, together, strict=True)]


@pytest.mark.parametrize(
    ("renormalizes", "is_partial"), [(True, False), (False, False), (True, True)]
)
def test_route(case, renormalizes, is_partial):
    experts, top_k = case.pick((13, 3), (512, 10))
    logits = case.random(4, experts, scale=3)
    logits[1], logits[2], logits[3] = logits[1].round(), 0, -logits[3].abs() - 200
    logits[2, 0] = -0.0
    held = (2, experts // 2) if is_partial else (0, experts)
    ops = (functools.partial(routed, case, op) for op in (route_reference, route_triton))
    case.check(*ops, logits.bfloat16().to(case.dtype), top_k, renormalizes, *held)


def test_route_of_one_token_projects_too(case):
    """Small whole numbers add up exactly, so no rounding changes the order of the experts."""
    experts, inputs, outputs = case.pick((5, 300, 9), (512, 2560, 1808))
    x, weight = case.random(1, inputs).sign(), case.random(outputs, inputs).sign()
    ops = (with_mailbox(case, op, 2) for op in (route_reference, route_triton))
    case.check(*ops, x, weight / 64, experts, 3, True, 0, experts)


def test_route_of_nan_picks_distinct_experts_and_shows(case):
    logits = case.random(4, 5)
    logits[0], logits[1], logits[2, 1] = torch.nan, -torch.inf, torch.nan
    logits[3, 2] = -logits[0, 0]
    _, weights, chosen = routed(case, route_triton, logits, 3, True, 0, 5)
    assert weights.isnan().all()
    assert all(len({*row} & {*range(5)}) == 3 for row in chosen.tolist())


def test_padding_rows_choose_no_expert(case, monkeypatch):
    count = torch.tensor(2, dtype=torch.int32, device=case.device)
    monkeypatch.setattr(graphsplit, "token_count", lambda: count)
    args = case.random(4, 1).sign(), case.random(5, 1), None, 5, 3, True, 0, 5
    wanted = route_reference(*args)[2].tolist()[:2] + [[-1] * 3] * 2
    assert route_triton(*args)[2].tolist() == wanted


def expert_arguments(case, tokens, routing, is_fp8):
    c = case.config
    count, hidden, width = c.num_experts, c.hidden_size, case.pick(18, c.moe_intermediate_size)
    if is_fp8 and tokens in (1, 3, 17, 33):  # Several blocks, the last one short.
        hidden, width = case.pick((260, 130), (hidden, width))
    width += case.pick(tokens == 41, 0)  # FP8 weights that make no whole pairs.
    tokens = case.pick(tokens, {33: 130, 120: 250, 150: 500, 300: 2100}.get(tokens, tokens))
    scores = torch.rand(tokens, count, device=case.device)
    if routing == "crowded":
        scores[:, 1], scores[:, 2] = 2, -1
    x, chosen = case.random(tokens, hidden), scores.topk(c.num_experts_per_tok).indices.int()
    real = tokens // 2 if routing == "padded" else tokens
    x[real:], chosen[real:] = torch.nan, -1
    if is_partial := routing == "partial":
        chosen[1:2], chosen[chosen % 2 == 1] = -1, -1

    weights = case.matrix(count, 2 * width, hidden), case.matrix(count, hidden, width)
    scales = None, None
    if is_fp8:
        weights = [case.random(*weight.shape, scale=50).to(FP8) for weight in weights]
        rows, cols = blocks(width), blocks(hidden)
        shapes = (count, 2 * rows, cols), (count, cols, rows)
        scales = [case.random(*shape, scale=0.5).float().exp() / 2000 for shape in shapes]
    return (x, chosen, *weights, *scales, count * (1 + is_partial)), slice(real)


@pytest.mark.parametrize(
    ("tokens", "routing"),
    [
        (1, "even"),
        (3, "even"),
        (16, "crowded"),
        (16, "padded"),
        (5, "partial"),
        (40, "partial"),
        (17, "even"),
        (33, "even"),
        (41, "even"),
        (70, "padded"),
        (120, "crowded"),
        (150, "even"),
        (300, "crowded"),
    ],
)
@pytest.mark.parametrize("is_fp8", [False, True], ids=["plain", "fp8"])
def test_experts(case, tokens, routing, is_fp8):
    args, rows = expert_arguments(case, tokens, routing, is_fp8)
    case.check(experts_reference, experts_triton, *args, rows=rows)


@pytest.mark.parametrize(
    ("tokens", "routing", "is_fp8"),
    [
        (1, "even", False),
        (1, "even", True),
        (1, "partial", False),
        (3, "partial", False),
        (16, "padded", False),
        (21, "padded", False),
    ],
)
def test_moe_tail(case, tokens, routing, is_fp8):
    """A padding row's routed outputs are unset, and must stay in that row."""
    args, rows = expert_arguments(case, tokens, routing, is_fp8)
    x, chosen, width = *args[:2], case.pick(150, 640)
    if routing == "partial":
        chosen[0, 0] = -1
    shared = *case.random(2, tokens, width), case.matrix(x.shape[1], width)
    args += case.random(*chosen.shape).softmax(1), *shared, case.random(tokens, 1, scale=2)
    case.check(moe_tail_reference, moe_tail_triton, *args, rows=rows)


@pytest.mark.parametrize(
    ("top_k", "has_scores"),
    [(1, False), (20, False), (20, True), (64, False), (130, False), (130, True), (None, False)],
)
def test_sample(case, top_k, has_scores):
    """With ties, with few allowed tokens, and with a top-p that rejects many winners or none."""
    logits = case.random(6, case.pick(2300, 248_320), scale=3)
    logits[1], logits[2], logits[3, 5:] = logits[1].round(), 0, -torch.inf
    logits[4, -3:], top_k = 20, top_k or logits.shape[1]
    settings = torch.rand(6, 5, dtype=torch.float64, device=case.device)
    settings[:, 0], settings[:, 2] = settings.new_tensor([1, 5, 1, 2, 1, 1e-300]), top_k
    settings[1::3, 1], settings[0, 1], settings[::4, 3], settings[2, 3] = 0, 1e-3, 1, 0.013
    settings[0, 2], settings[:, 4] = (top_k + 1) // 2, (settings[:, 4] * 2**53).floor()

    def drawing(sample):
        def run(logits, indices):
            scores = logits.float().flip(0).where(logits > -1, -torch.inf) if has_scores else None
            return sample(logits, scores, settings, indices)

        return run

    if has_scores:
        logits[3, 5:] = 1
    indices = torch.randint(300_000, (6,), dtype=torch.int32, device=case.device)
    case.check(drawing(sample_reference), drawing(sample_triton), logits, indices)


@pytest.mark.parametrize("top_k", [3, 700])
@pytest.mark.parametrize("sample", [sample_reference, sample_triton])
def test_sample_of_nan_or_of_no_allowed_token_gives_a_valid_token_and_shows(case, sample, top_k):
    logits = case.random(5, 700)
    settings = torch.tensor([[1, 0, top_k, 0.9, 9]] * 5, dtype=torch.float64, device=case.device)
    drawn = [sample(logits, logits.float() - torch.inf, settings, settings[:, 0].int())]
    logits[0], logits[1], logits[2, 600], logits[3, 1] = torch.nan, -torch.inf, torch.nan, torch.inf
    logits[4, 2] = -logits[0, 0]
    for tokens, logprobs in [*drawn, sample(logits, None, settings, settings[:, 0].int())]:
        assert not logprobs.isfinite().any()
        assert all(0 <= token < 700 for token in tokens.tolist())


@pytest.mark.parametrize("width", [1, 3])
def test_penalize_and_count(case, width):
    """Three decodes, of which one has no counts, and the end of a prompt."""
    vocabulary, rows = case.pick(2309, 248_320), 3 * width + 1

    def integers(least, most, *shape):
        return torch.randint(least, most, shape, dtype=torch.int32, device=case.device)

    settings = [
        [slot, drafts, mask, slot % 2, 50, 1.3 * slot + 0.5, 1.5 - slot, 0.4]
        for slot, mask, count in [(2, -1, width), (0, 1, width), (1, 0, width), (3, -1, 1)]
        for drafts in range(count)
    ]
    settings = torch.tensor(settings, dtype=torch.float64, device=case.device)
    counts = integers(0, 20, 4, vocabulary) * integers(0, 2, 4, vocabulary)
    masks = integers(-(2**31), 2**31 - 1, 2, -(-vocabulary // 32))
    ids, indices = integers(0, 3, rows), integers(48, 52, rows)

    def bounded(penalize):
        def run(*args):
            scores = penalize(*args, width)
            return scores.clamp(min=-300), (scores == -torch.inf).int()

        return run

    args = case.random(rows, vocabulary, scale=3), settings, ids, indices, counts
    biases = case.random(4, vocabulary).float()
    case.check(
        bounded(process_logits_reference), bounded(process_logits_triton), *args, biases, masks
    )
    accepted = counts.new_tensor([0, width - 1, width // 2, 0])
    case.check(count_tokens_reference, count_tokens_triton, counts, settings, ids, accepted)
