"""The keys under which the prefix cache knows a request's first tokens.

A key is a SHA-256 digest of all that the state after those tokens depends on: their ids, their own
positions and embeddings, their images' pixels, and the salt. Each page's key goes into the next
one's.
"""

import hashlib
from array import array

import torch

from qwen4exp.engine.prompts import Prompt


class PrefixKeys:
    def __init__(
        self, prompt: Prompt, tokens: list[int], positions: list[int], page_tokens: int
    ) -> None:
        """`tokens` and `positions` are the request's own lists, which grow with its reply."""
        self._tokens, self._positions, self._page_tokens = tokens, positions, page_tokens
        self._embeddings = _embedding_digests(prompt)
        self._pages = [_digest((prompt.cache_salt or "").encode(errors="surrogatepass"))]
        self._known: dict[int, bytes] = {}
        self.of_pages(len(tokens))  # A server does this outside the engine's thread.

    def of_pages(self, length: int) -> list[bytes]:
        """Return the keys of the first 0, 1, 2 and more whole pages of `length` tokens."""
        count = length // self._page_tokens + 1
        while len(self._pages) < count:
            page = len(self._pages) - 1
            self._pages.append(self._after(page, (page + 1) * self._page_tokens))
        return self._pages[:count]

    def of(self, length: int) -> bytes:
        """Return the key of the first `length` tokens."""
        if length not in self._known:
            self._known[length] = self._after(len(self.of_pages(length)) - 1, length)
        return self._known[length]

    def _after(self, pages: int, end: int) -> bytes:
        start = pages * self._page_tokens
        positions = self._positions[3 * start : 3 * end]
        if positions and all(x == start + place // 3 for place, x in enumerate(positions)):
            positions = []  # So the text before a first image has the keys that it has alone.
        return _digest(
            self._pages[pages],
            array("i", self._tokens[start:end]).tobytes(),
            array("i", positions).tobytes(),
            b"".join(self._embeddings[start:end]),
        )


def _digest(*parts: bytes) -> bytes:
    # With the lengths, no bytes can pass from one part to the next.
    return hashlib.sha256(b"".join(len(part).to_bytes(8) + part for part in parts)).digest()


def _embedding_digests(prompt: Prompt) -> list[bytes]:
    """Return a digest for each token, which is empty where the id gives the embedding."""
    if (embeddings := prompt.embeddings) is not None:
        rows = embeddings.detach().cpu().contiguous().view(torch.uint8).numpy()
        return [_digest(str(embeddings.dtype).encode(), row.tobytes()) for row in rows]
    digests: list[bytes] = []
    for start, patches in prompt.placeholders:
        digests += [b""] * (start - len(digests)) + [patches.digest] * len(patches.pixels)
    return digests
