"""Each op stays in its graph if it keeps rows apart, is cut if not, and is right either way."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import graphsplit
from graphsplit.events import Recorded, call_and_collect
from tests.support import Machine, ramp

# `x` is [tokens, 6], `n` the token count, `w` is [6, 6] and `table` [32, 6].
APART = """
(x.to(torch.float64) * 2).float().clamp(-1, 1).masked_fill(x > 0, 0).where(x < 1, x)
F.gelu(x) + F.silu(x) + F.relu(x) + F.softplus(x) + F.leaky_relu(x) + F.dropout(x, training=False)
x.sum(-1, keepdim=True) + x.var(1)[:, None] + x.norm(dim=-1).unsqueeze(1) + x.logsumexp(1, True)
x.softmax(-1).cumsum(1).flip(-1).roll(1, 1) + x.max(-1, True).values + F.normalize(x)
x.gather(1, x.argsort(-1)) + torch.zeros_like(x).scatter(1, *x.topk(2)[::-1])
F.layer_norm(x, (6,)) + F.rms_norm(x, (6,), w[0]) + F.batch_norm(x, w[0], w[1].abs())
F.linear(x, w, w[0]) + x @ w + (w @ x.T).T + torch.addmm(w[0], x, w) + (x @ w[0])[:, None]
F.linear(torch.stack([x, x]), w).mean(0) + torch.einsum("td,ed->te", x, w)
torch.bmm(x.view(n, 2, 3), x.view(n, 3, 2)).flatten(1)
x.view(n * 2, 3).cos().view(-1, 6) + x.reshape(-1).sin().unflatten(0, (n, 6))
torch.cat(x.split([2, 4], 1)[::-1], 1) + torch.stack(x.unbind(1), -1) + x[:, None, :].squeeze(1)
x[:, ::2].repeat(1, 2) + x[..., :3].repeat_interleave(2, -1) + F.pad(x[:, 1:], (1, 0))
x.repeat_interleave(2, 0).view(n, 2, 6).sum(1)
x + table[:n] + table[3 : 3 + n] + table.narrow(0, 1, n) + torch.arange(n, device=x.device)[:, None]
x + table[x.argmax(-1)] + F.embedding(x.argmin(-1), table) + x[:, w[0].argsort()]
x + x.new_ones(n, 1) + torch.full((n, 6), 2.0, device=x.device) + w[0].expand(n, 6)
(x @ x.T).tril()
x.clone().mul_(2).index_fill_(1, w[0].argmax()[None], 0)
F.conv1d(x[:, None], w[:2, None, :3]).flatten(1)
F.scaled_dot_product_attention(x[None], w[None], w[None])[0]
torch.view_as_real(torch.view_as_complex(x.view(n, 3, 2)) * 2j).flatten(1)
F.one_hot(x.argmax(-1), 6) + torch.outer(x[:, 0], w[0])
x.T.contiguous().exp()
F.scaled_dot_product_attention(x[None], x[None], x[None])
"""
MIXING = """
x + x.sum()
x + x.var(0)
x + x.norm()
x + x.amax((0, 1))
x + x.argmin()
x + (x > 9).all(0)
x.sort(0).values
x.flip(0)
x.roll(1)
x.roll(1, 0)
x + x[-2:].sum(0)
x + x.select(0, n - 1)
x + x.select(0, n // 2)
x[:-1].cos()
x + table[-n:]
x + table[n : 2 * n]
x + table.select(0, n)
torch.cat([x, x]).cos()
x.repeat(2, 1).cos()
F.pad(x, (0, 0, 1, -1))
x.T.flatten().cos()
x.reshape(6, n).cos()
torch.stack([x, x]).view(-1, 6).cos()
x.diff(dim=0)
x * n
x + n**-0.5
x + torch.full((), n, device=x.device)
x + torch.arange(n, 0, -1, device=x.device)[:, None]
F.layer_norm(x.T, (n,))
F.batch_norm(x, None, None, training=True)
F.normalize(x, dim=0)
F.conv1d(x.T[None], w[..., None].expand(6, 6, 3), padding=1)
F.avg_pool1d(x.T[None], 3, 1, 1)
torch.einsum("td,te->de", x, x)
F.linear(x.T, x.T)
torch.mm(x.T, x, out=torch.empty_like(w))
torch.zeros_like(w).index_add(0, x.argmax(-1), x)
torch.zeros_like(x).scatter_add(0, (x > 0).long(), x)
torch.zeros_like(table).scatter(1, x.argsort(-1), x).sum(0)
torch.zeros_like(table)[:n].copy_(x).cos()
x.clone().index_fill_(0, w[0].argmax()[None] * 0 - 1, 0)
torch.fft.fft(x, dim=0).real + 1
x + x.median()
"""
# These fix the count in a trace, make a size that is no multiple of it, or give strides as numbers.
REFUSED = """
x + torch.linspace(0, 1, n, device=x.device)[:, None]
x[::2].cos()
x.chunk(2)[0].cos()
x.as_strided((2, 6), (6, 1), 6 * n - 12).cos()
"""
# `x` is [b, n, 6], `ids` and `keep` are [b, n].
PAIRS_APART = """
F.linear(x, w).softmax(-1) + table[ids] + table[:n] + table[:b, None] + keep[..., None]
x.view(b, n, 2, 3).transpose(1, 2).reshape(b * 2, n, 3).cos() @ w[:3]
keep[torch.arange(b)[:, None, None], torch.arange(n)[None, None] + 0].expand(b, n, n) * x[..., :1]
x.transpose(0, 1).contiguous().sum(-1)
"""
PAIRS_MIXING = """
x[:, 0].cos()
x[:, -1:].cos()
x[0].cos() + x[-1]
(x * keep[..., None]).sum(1) / keep.sum(1, keepdim=True)
x - x.mean(0)
x.view(-1, 6).cos().view(b, n, 6) + 1
x.view(-1, 6).cos().view(*ids.shape, 6) + table[ids]
x.transpose(0, 1).flatten(0, 1).cos()
x.flatten(0, 1)[ids.flatten().argsort(stable=True)].cos()
x + table[keep.cumsum(1)]
x[torch.arange(b), keep.sum(1) - 1].cos()
x[torch.arange(b), ids[:, 0] * 0 - 1].cos()
(x @ x.mT).softmax(-1) @ x
torch.cat([x[:, :1], x], 1).cos()
x * b + n
"""


def cases(**kinds):
    return [(line, kind) for kind, lines in kinds.items() for line in lines.strip().splitlines()]


def check_expression(machine, source, kind, counts, make_args, **options):
    """All the counts are in one bucket. The model has a kernel on each side of the expression."""
    names = {"torch": torch, "F": F, "ramp": ramp}
    names |= {"w": machine.randn(6, 6), "table": machine.randn(32, 6)}
    exec(source, names)
    options |= {"make_args": make_args, "replays": False}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        grown = call_and_collect(
            events := [], machine.check_counts, (names["model"], counts), options
        )
    messages = [str(w.message) for w in caught if w.category is graphsplit.GraphsplitWarning]
    if kind == "refused":
        assert (messages[0].startswith("not padding"), grown.replays) == (True, 0)
        return
    # So small a model may have more ops in its cuts than in its graphs.
    assert [text for text in messages if kind == "apart" or "between graphs" not in text] == []
    assert (grown.recordings, grown.replays) == (1, len(counts) - 2)
    (entries,) = [event.entries for event in events if isinstance(event, Recorded)]
    assert (sum(entry.kind == "graph" for entry in entries) > 1) == (kind == "cut")


@pytest.mark.parametrize("mode", ["breakable", "compiled"])
@pytest.mark.parametrize(("expression", "kind"), cases(apart=APART, cut=MIXING, refused=REFUSED))
def test_expression(mode, expression, kind):
    machine = Machine("cpu", "eager", mode)
    source = f"def model(x):\n    n, x = x.shape[0], ramp(x).sin()\n    return ({expression}) * 2"
    check_expression(
        machine, source, kind, [5, 3, 7, 4], lambda n: [machine.randn(n, 6)], capture_sizes=[9]
    )


@pytest.mark.parametrize("mode", ["breakable", "compiled"])
@pytest.mark.parametrize(("expression", "kind"), cases(apart=PAIRS_APART, cut=PAIRS_MIXING))
def test_expression_with_two_padded_dims(mode, expression, kind):
    def make_args(counts):
        keep = torch.arange(counts[1]) <= torch.randint(counts[1], (counts[0], 1))
        return [machine.randn(*counts, 6), torch.randint(32, counts), keep]

    machine = Machine("cpu", "eager", mode)
    source = "def model(x, ids, keep):\n    (b, n, _), x = x.shape, x.sin()\n"
    source += f"    return ({expression}) * 2"
    options = {"capture_sizes": [9], "token_dims": dict.fromkeys(range(3), (0, 1))}
    check_expression(machine, source, kind, [(5, 3), (3, 3), (2, 9), (9, 4)], make_args, **options)
