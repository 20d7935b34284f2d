"""Between text and token ids."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from qwen4exp.errors import Qwen4ExpError


class Tokenizer(Protocol):
    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str | None: ...


def tokenizer_in(folder: Path) -> Tokenizer:
    if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.json")):
        return Absent(f"{folder} has no tokenizer.json. Add the model's tokenizer files")
    try:
        from transformers import AutoTokenizer
    except ImportError:
        return Absent("transformers is not installed. Run `pip install 'graphsplit[qwen4exp]'`")
    try:
        return Pretrained(AutoTokenizer.from_pretrained(folder, trust_remote_code=False))
    except Exception as error:  # The tokenizers package raises plain `Exception`s.
        raise Qwen4ExpError(
            f"cannot load the tokenizer in {folder}: {error}. Copy or download its files again."
        ) from error


class Pretrained:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)


class Bytes:
    """For random weights: a token for each byte of UTF-8."""

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(min(token, 0xFF) for token in ids).decode(errors="replace")


class Absent:
    def __init__(self, reason: str) -> None:
        self._reason = reason

    def encode(self, text: str) -> list[int]:
        raise Qwen4ExpError(f"text needs a tokenizer, but {self._reason}, or give token ids.")

    def decode(self, ids: Sequence[int]) -> None:
        return None
