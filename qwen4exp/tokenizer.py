"""Between text and token ids."""

import functools
import inspect
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from qwen4exp.errors import Qwen4ExpError

REPLACEMENT = "\ufffd"
"""What bytes decode to that are no character, or not yet."""
Messages = list[dict[str, Any]]

# Byte-level BPE spells a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Tokenizer(Protocol):
    eos_ids: frozenset[int]
    """A chat model's is the end of a turn."""

    def encode(self, text: str, is_chat: bool = False) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str | None: ...

    def chat_text(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        """Up to where the assistant's reply starts. The template gets the `variables` too."""

    def bytes_of(self, token: int) -> bytes: ...


def ids_of(
    text: str, tokenizer: Tokenizer, enough: int | None = None, is_chat: bool = False
) -> list[int]:
    """Once a start of the text has `enough` tokens, only those. Megabytes would take seconds."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Qwen4ExpError(f"character {error.start} is not valid Unicode.") from None
    length = 4 * enough if enough else len(text)
    while True:
        ids = tokenizer.encode(text[:length], is_chat) if text else []
        if length >= len(text) or len(ids) >= (enough or 0):
            return ids
        length *= 2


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
        self.eos_ids = frozenset({tokenizer.eos_token_id} - {None})
        self._spelt = functools.cache(self._spell)
        # The first call turns truncation off, which no other thread may witness.
        self.encode("")

    def encode(self, text: str, is_chat: bool = False) -> list[int]:
        # A template writes its own special tokens.
        return self._tokenizer.encode(text, add_special_tokens=not is_chat, verbose=False)

    def decode(self, ids: Sequence[int], skips_special: bool = True) -> str:
        # The clean-up would take spaces out of text that has already been streamed.
        return self._tokenizer.decode(
            ids, skip_special_tokens=skips_special, clean_up_tokenization_spaces=False
        )

    def chat_text(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        if not self._tokenizer.chat_template:
            raise _no_template("the checkpoint has none. Add its chat_template.jinja")
        render = self._tokenizer.apply_chat_template
        # One of these would replace the template itself.
        if taken := sorted(variables.keys() & {"messages", *inspect.signature(render).parameters}):
            raise Qwen4ExpError(f"chat_template_kwargs cannot set {taken[0]!r}. Leave it out.")
        try:
            return render(messages, tokenize=False, add_generation_prompt=True, **variables)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise Qwen4ExpError(f"the chat template refuses these messages: {error}") from None

    def bytes_of(self, token: int) -> bytes:
        return self._spelt(token)

    def _spell(self, token: int) -> bytes:
        # Some decoders drop the space before a text's first word.
        alone, twice = (self.decode([token] * count, skips_special=False) for count in (1, 2))
        if REPLACEMENT in alone:
            piece = self._tokenizer.convert_ids_to_tokens(token)
            if found := re.fullmatch("<0x([0-9A-F]{2})>", piece):
                return bytes.fromhex(found[1])
            if _BYTE_OF.keys() >= {*piece}:
                return bytes(map(_BYTE_OF.__getitem__, piece))
        return twice[len(alone) :].encode()


class Bytes:
    """For random weights: a token for each byte of UTF-8. Larger ids wrap around."""

    eos_ids = frozenset[int]()

    def encode(self, text: str, is_chat: bool = False) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self.bytes_of, ids)).decode(errors="replace")

    def chat_text(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        turns = "".join(f"{each['role']}: {each['content']}\n" for each in messages)
        return f"{turns}assistant: "

    def bytes_of(self, token: int) -> bytes:
        return bytes([token % 256])


class Absent:
    eos_ids = frozenset[int]()

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def encode(self, text: str, is_chat: bool = False) -> list[int]:
        raise Qwen4ExpError(f"text needs a tokenizer, but {self._reason}, or give token ids.")

    def decode(self, ids: Sequence[int]) -> None:
        return None

    def chat_text(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        raise _no_template(self._reason)

    def bytes_of(self, token: int) -> bytes:
        return f"token_id:{token}".encode()


def _no_template(reason: str) -> Qwen4ExpError:
    return Qwen4ExpError(f"a chat needs a template, but {reason}, or use /v1/completions.")
