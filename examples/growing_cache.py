"""A hand-written decoder whose KV cache grows on every step gets graphs, with no marks at all.

The model is plain torch. graphsplit finds what a graph cannot hold, runs that between graphs, and
replays the rest. Without a GPU the graphs are simulated.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graphsplit

VOCABULARY, WIDTH, HEADS, CONTEXT, LAYERS = 256, 64, 4, 128, 2
PROMPT, NEW_TOKENS = b"No marks", 100


class Cache:
    def __init__(self) -> None:
        self.keys: list[Tensor] = []
        self.values: list[Tensor] = []

    def update(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Append [batch, heads, tokens, width] twice, and return the keys and values so far."""
        if layer == len(self.keys):
            self.keys.append(k)
            self.values.append(v)
        else:
            self.keys[layer] = torch.cat([self.keys[layer], k], dim=2)
            self.values[layer] = torch.cat([self.values[layer], v], dim=2)
        return self.keys[layer], self.values[layer]


class Attention(nn.Module):
    def __init__(self, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, cache: Cache) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3 * HEADS, -1)).transpose(1, 2).chunk(3, dim=1)
        keys, values = cache.update(self.layer, k, v)
        # Only the prompt has several tokens. A later token sees the whole cache.
        mixed = F.scaled_dot_product_attention(q, keys, values, is_causal=x.shape[1] > 1)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, layer: int) -> None:
        super().__init__()
        self.attention = Attention(layer)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor, cache: Cache) -> Tensor:
        x = x + self.attention(F.rms_norm(x, [WIDTH]), cache)
        return x + self.down(F.gelu(self.up(F.rms_norm(x, [WIDTH]))))


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.position = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(Block(layer) for layer in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids: Tensor, positions: Tensor, cache: Cache) -> Tensor:
        """[batch, tokens] and [tokens] -> [batch, tokens, vocabulary]."""
        x = self.embed(ids) + self.position(positions)
        for block in self.blocks:
            x = block(x, cache)
        return self.head(F.rms_norm(x, [WIDTH]))


def generate(model: Decoder, device: str) -> list[int]:
    cache, tokens, start = Cache(), list(PROMPT), 0
    for _ in range(NEW_TOKENS):
        ids = torch.tensor([tokens[start:]], device=device)
        positions = torch.arange(start, len(tokens), device=device)
        start = len(tokens)
        tokens.append(int(model(ids, positions, cache)[0, -1].argmax()))
    return tokens


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    model = Decoder().to(device)
    expected = generate(model, device)

    for mode in ("compiled", "breakable"):
        fast = graphsplit.wrap(model, mode, simulate=device == "cpu")
        before = graphsplit.stats()
        assert generate(fast, device) == expected, f"{mode}: the tokens differ from eager's."
        after = graphsplit.stats()
        share = (after.replays - before.replays) / (after.calls - before.calls)
        print(f"{mode}: same tokens as eager, {share:.0%} of calls replayed")


if __name__ == "__main__":
    main()
