"""Per-layer embedding: hashed n-grams pick table rows, which are gated into every stream."""

import itertools
import operator

import torch
import torch.nn.functional as F
from torch import Tensor

import graphsplit
from qwen4exp.ops.batch import current_batch
from qwen4exp.ops.history import causal_conv, look_back
from qwen4exp.ops.norm import norm


def ngram_rows(
    ngrams: Tensor, multipliers: Tensor, sizes: Tensor, offsets: Tensor, eos: int
) -> Tensor:
    """[tokens, n] ids, the token's own first -> [tokens, heads] rows of the table."""
    own, earlier = ngrams[:, :1], ngrams[:, 1:]
    earlier = earlier.masked_fill((earlier == eos).cumsum(1) > 0, eos)
    terms = torch.cat([own, earlier], 1) * multipliers
    hashes = torch.stack([*itertools.accumulate(terms.unbind(1), operator.xor)][1:], 1)
    return offsets + hashes.repeat_interleave(len(sizes) // hashes.shape[1], dim=1) % sizes


def ple_reference(
    streams: Tensor,
    ids: Tensor,
    table: Tensor,
    multipliers: Tensor,
    sizes: Tensor,
    offsets: Tensor,
    key_proj: Tensor,
    value_proj: Tensor,
    key_norm: Tensor,
    query_norm: Tensor,
    conv_norm: Tensor,
    conv_weight: Tensor,
    id_ring: Tensor,
    conv_ring: Tensor,
    eos: int,
    eps: float,
) -> Tensor:
    """[tokens, streams, hidden] and [tokens] -> what to add to the streams.

    The hash and the conv both need request boundaries. With the projections between them in here
    too, they are one split point.
    """
    batch, n = current_batch(), len(multipliers)
    ngrams = look_back(ids[:, None].long(), id_ring, batch, n, before_start=eos)[..., 0].flip(1)
    embedding = table[ngram_rows(ngrams, multipliers, sizes, offsets, eos)].flatten(1)

    keys = norm(F.linear(embedding, key_proj).view(streams.shape), key_norm, eps)
    queries = norm(streams, query_norm, eps)
    score = (keys.float() * queries).sum(-1, keepdim=True) * streams.shape[-1] ** -0.5
    gate = torch.sigmoid(score.sign() * score.abs().clamp(min=1e-6).sqrt())
    gated = (gate * F.linear(embedding, value_proj)[:, None]).to(streams.dtype)

    mixed = causal_conv(norm(gated, conv_norm, eps).flatten(1), conv_weight, conv_ring, batch, n)
    return (gated + mixed.view(streams.shape)).to(streams.dtype)


ple = graphsplit.split_op("qwen4exp::ple", mutates_args=("id_ring", "conv_ring"))(ple_reference)
ple.register_fake(lambda streams, *_: streams.new_empty(streams.shape))
graphsplit.allow_padding(ple)
