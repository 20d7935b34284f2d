"""One small language model, unchanged, in all three modes of `graphsplit.wrap`.

Prompts of any length are padded up to a few recorded sizes and run piecewise. Each later token is
one full graph. Without a GPU the graphs are simulated.
"""

import argparse
import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graphsplit

VOCABULARY, WIDTH, CONTEXT, LAYERS = 256, 64, 64, 2


@graphsplit.split_op("example::attention", mutates_args=("cache",))
def attention(q: Tensor, k: Tensor, v: Tensor, cache: Tensor) -> Tensor:
    positions = graphsplit.current_metadata().positions
    cache[0, positions], cache[1, positions] = k, v
    visible = torch.arange(CONTEXT, device=q.device) <= positions[:, None]
    return F.scaled_dot_product_attention(q, cache[0], cache[1], visible)


@attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, cache: Tensor) -> Tensor:
    return q.new_empty(q.shape)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(LAYERS))
        self.cache = nn.Buffer(torch.zeros(LAYERS, 2, CONTEXT, WIDTH))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embed(ids)
        for layer, cache in zip(self.layers, self.cache, strict=True):
            x = x + attention(*layer(F.rms_norm(x, [WIDTH])).chunk(3, -1), cache)
        return self.head(x)

    def step(self, ids: list[int], start: int = 0) -> int:
        device = self.cache.device
        positions = torch.arange(start, start + len(ids), device=device)
        graphs = "full" if len(ids) == 1 else "piecewise"
        with graphsplit.metadata(positions=positions), graphsplit.use_graphs(graphs):
            return int(self(torch.tensor(ids, device=device))[-1].argmax())

    def generate(self, prompt: bytes, count: int) -> list[int]:
        tokens = [self.step(list(prompt))]
        for start in range(len(prompt), len(prompt) + count):
            tokens.append(self.step(tokens[-1:], start))
        return tokens


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    model, prompts = Model().to(device), [b"Hello", b"Written once,", b"run three ways, any length"]
    expected = [model.generate(prompt, 8) for prompt in prompts]

    for mode in ("eager", "compiled", "breakable"):
        fast = graphsplit.wrap(model, mode, capture_sizes=[8, 16, 32], simulate=device == "cpu")
        graphsplit.warm_up(fast, lambda tokens, fast=fast: fast.step([0] * tokens))  # type: ignore[misc]
        before = graphsplit.stats()
        if [fast.generate(prompt, 8) for prompt in prompts] != expected:
            sys.exit(f"{mode}: the tokens differ from the model's own.")
        replays = graphsplit.stats().replays - before.replays
        print(f"{mode}: same tokens as the model, {replays} replays")


if __name__ == "__main__":
    main()
