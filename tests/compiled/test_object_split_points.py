"""Module classes and methods as split points, which take objects and change them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphsplit
from tests.compiled.support import restarted
from tests.support import counting, line_of, warned

WIDTH = 6


class Cache:
    def __init__(self):
        self.keys, self.length = [], 0

    def update(self, layer, k):
        if layer == len(self.keys):
            self.keys.append(k)
        else:
            self.keys[layer] = torch.cat([self.keys[layer], k])
        self.length = len(self.keys[layer])
        return self.keys[layer]


def attend(q, keys):
    return F.scaled_dot_product_attention(q[None], keys[None], keys[None])[0]


class Attention(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.project = layer, nn.Linear(WIDTH, WIDTH)

    def forward(self, x, cache):
        return attend(x, cache.update(self.layer, self.project(x)))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.mixers = nn.ModuleList(map(Attention, range(2)))
        self.dense = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, cache):
        for mixer in self.mixers:
            x = self.dense(x + mixer(self.dense(x).sin() * 2, cache)).tanh()
        return x


def serve(machine, fast, model, prompts=(3, 2), steps=6, new_cache=Cache):
    """Compare whole requests with eager, and return the counters of the last."""
    for length in prompts:
        ours, theirs = new_cache(), new_cache()
        with counting() as grown:
            for count in [length] + [1] * steps:
                x = machine.randn(count, WIDTH)
                torch.testing.assert_close(fast(x, ours), model(x, theirs))
        torch.testing.assert_close(vars(ours), vars(theirs))
    return grown


@pytest.mark.parametrize("points", [[Attention], [Cache.update], [Cache.update, attend]])
@pytest.mark.parametrize("padded", [False, True])
def test_every_step_with_a_new_cache_replays(machine, points, padded):
    model = Decoder().to(machine.device)
    options = machine.options | {"split_ops": points}
    fast = graphsplit.wrap(model, "compiled", **options, capture_sizes=[1, 4] * padded or None)
    grown = serve(machine, fast, model, prompts=(3, 2, 4) if padded else (3, 2))
    assert (grown.replays >= 6 + padded, grown.fallbacks) == (True, 0)
