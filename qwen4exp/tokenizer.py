"""Convert between text and token ids."""

import functools
import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, Protocol

from qwen4exp.errors import Qwen4ExpError

REPLACEMENT = "\ufffd"
"""The character that invalid or incomplete UTF-8 decodes to."""
Messages = list[dict[str, Any]]
VISION_START, VISION_END = "<|vision_start|>", "<|vision_end|>"
PAD_TOKENS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
"""The tokens that the embeddings of images and of videos replace."""

# Byte-level BPE spells a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Tokenizer(Protocol):
    """What the engine needs of a tokenizer. The defaults suit one with no added tokens."""

    eos_ids: frozenset[int] = frozenset()
    """The tokenizer's own stop tokens. In a chat model, that is the end of a turn."""
    added: Mapping[str, int] = MappingProxyType({})
    """The added tokens, such as `<think>`, which are matched before the rest of a text is split."""
    special: frozenset[str] = frozenset()
    """The added tokens that decoding skips, such as `<|im_start|>`."""

    def encode(self, text: str, adds_special: bool = True) -> list[int]: ...

    def encode_chat(self, text: str, nonce: str) -> list[int]:
        """Encode a chat and drop `nonce`. An added token that it interrupts stays plain text."""
        return self.encode(text.replace(nonce, ""), adds_special=False)

    def decode(self, ids: Sequence[int], skips_special: bool = True) -> str | None: ...

    def chat_text(self, messages: Messages, variables: Mapping[str, Any], **options: Any) -> str:
        """Render the chat template with `variables`. `options` go to `apply_chat_template`."""

    def bytes_of(self, token: int) -> bytes: ...

    def name_of(self, token: int) -> str:
        """Return a token's text, or its bytes in OpenAI's notation if they are not valid UTF-8."""
        data = self.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def for_grammars(self, vocabulary: int, eos_ids: list[int], slices: list[str]) -> Any:
        """Return the vocabulary as llguidance's `LLTokenizer`."""


def marker_of(kind: str) -> str:
    """Return what a chat template writes for an image or a video."""
    return VISION_START + PAD_TOKENS[kind] + VISION_END


def ids_of(text: str, encode: Callable[[str], list[int]], enough: int | None = None) -> list[int]:
    """Encode a text, or only a prefix that has `enough` tokens, since megabytes take seconds."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Qwen4ExpError(f"character {error.start} is not valid Unicode.") from None
    length = 4 * enough if enough else len(text)
    while True:
        ids = encode(text[:length]) if text else []
        if length >= len(text) or len(ids) >= (enough or 0):
            return ids
        length *= 2


def tokenizer_in(folder: Path) -> Tokenizer:
    if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.json")):
        return MissingTokenizer(f"{folder} has no tokenizer.json. Add the model's tokenizer files")
    try:
        from transformers import AutoTokenizer
    except ImportError:
        return MissingTokenizer(
            "transformers is not installed. Run `pip install 'graphsplit[qwen4exp]'`"
        )
    try:
        return PretrainedTokenizer(AutoTokenizer.from_pretrained(folder, trust_remote_code=False))
    except Exception as error:  # The tokenizers package raises plain `Exception`s.
        raise Qwen4ExpError(
            f"cannot load the tokenizer in {folder}: {error}. Copy or download its files again."
        ) from error


class PretrainedTokenizer(Tokenizer):
    def __init__(self, tokenizer: Any) -> None:
        import tokenizers

        self._tokenizer, backend = tokenizer, tokenizer.backend_tokenizer
        self.eos_ids = frozenset({tokenizer.eos_token_id} - {None})
        added = backend.get_added_tokens_decoder()
        self.added = {token.content: number for number, token in added.items()}
        self.special = frozenset(token.content for token in added.values() if token.special)
        longest_first = sorted(self.added, key=len, reverse=True)
        self._added_token = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._plain = tokenizers.Tokenizer(backend.model)  # It has no added tokens.
        self._plain.normalizer, self._plain.pre_tokenizer = (
            backend.normalizer,
            backend.pre_tokenizer,
        )
        self._token_bytes = functools.cache(self._find_bytes)
        # The first call turns truncation off, so it must precede any use by other threads.
        self.encode("")

    def encode(self, text: str, adds_special: bool = True) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=adds_special, verbose=False)

    def encode_chat(self, text: str, nonce: str) -> list[int]:
        if nonce not in text:
            return self.encode(text, adds_special=False)
        parts = self._added_token.split(text)
        texts = self._plain.encode_batch_fast([part.replace(nonce, "") for part in parts[::2]])
        ids = texts[0].ids
        for token, following in zip(parts[1::2], texts[1:], strict=True):
            ids += self.added[token], *following.ids
        return ids

    def decode(self, ids: Sequence[int], skips_special: bool = True) -> str:
        # The clean-up would take spaces out of text that has already been streamed.
        return self._tokenizer.decode(
            ids, skip_special_tokens=skips_special, clean_up_tokenization_spaces=False
        )

    def chat_text(self, messages: Messages, variables: Mapping[str, Any], **options: Any) -> str:
        if not self._tokenizer.chat_template:
            raise _no_template("the checkpoint has none. Add its chat_template.jinja")
        render = self._tokenizer.apply_chat_template
        # One of these would replace the template itself.
        if taken := sorted(variables.keys() & {"messages", *inspect.signature(render).parameters}):
            raise Qwen4ExpError(f"chat_template_kwargs cannot set {taken[0]!r}. Leave it out.")
        try:
            return render(messages, tokenize=False, **options, **variables)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise Qwen4ExpError(f"the chat template refuses these messages: {error}") from None

    def bytes_of(self, token: int) -> bytes:
        return self._token_bytes(token)

    def for_grammars(self, vocabulary: int, eos_ids: list[int], slices: list[str]) -> Any:
        from llguidance import hf

        return hf.from_tokenizer(self._tokenizer, vocabulary, eos_ids, slices)

    def _find_bytes(self, token: int) -> bytes:
        # Some decoders drop the space before a text's first word.
        alone, twice = (self.decode([token] * count, skips_special=False) for count in (1, 2))
        if REPLACEMENT in alone:
            piece = self._tokenizer.convert_ids_to_tokens(token)
            if found := re.fullmatch("<0x([0-9A-F]{2})>", piece):
                return bytes.fromhex(found[1])
            if _BYTE_OF.keys() >= {*piece}:
                return bytes(map(_BYTE_OF.__getitem__, piece))
        return twice[len(alone) :].encode()


class ByteTokenizer(Tokenizer):
    """A tokenizer for random weights, with a token for each UTF-8 byte. Larger ids wrap around."""

    # These take ids that UTF-8 never uses.
    added = MappingProxyType(
        {name: 252 + n for n, name in enumerate([VISION_START, VISION_END, *PAD_TOKENS.values()])}
    )
    special = frozenset(added)

    def encode(self, text: str, adds_special: bool = True) -> list[int]:
        return self.encode_chat(text, "")

    def encode_chat(self, text: str, nonce: str) -> list[int]:
        data = text.encode()
        for name, token in self.added.items():
            data = data.replace(name.encode(), bytes([token]))
        return list(data.replace(nonce.encode(), b""))

    def decode(self, ids: Sequence[int], skips_special: bool = True) -> str:
        return b"".join(map(self.bytes_of, ids)).decode(errors="replace")

    def chat_text(self, messages: Messages, variables: Mapping[str, Any], **options: Any) -> str:
        def written(content: Any) -> str:
            parts = [{"text": content}] if isinstance(content, str) else content
            return "".join(x["text"] if "text" in x else marker_of(x["type"]) for x in parts)

        tools = [json.dumps(tool, ensure_ascii=False) for tool in options.get("tools") or ()]
        text = "\n".join([*tools, *(f"{x['role']}: {written(x['content'])}" for x in messages)])
        if options.get("continue_final_message"):
            return text
        return f"{text}\n" + "assistant: " * options.get("add_generation_prompt", False)

    def bytes_of(self, token: int) -> bytes:
        return bytes([token % 256])

    def for_grammars(self, vocabulary: int, eos_ids: list[int], slices: list[str]) -> Any:
        from llguidance import LLTokenizer, TokenizerWrapper

        class Vocabulary:
            tokens = tuple(map(self.bytes_of, range(vocabulary)))
            eos_token_id, bos_token_id, special_token_ids = eos_ids[0], None, eos_ids

            def __call__(self, text: bytes) -> list[int]:
                return [*text]

        return LLTokenizer(TokenizerWrapper(Vocabulary()), eos_token=eos_ids, slices=slices)


class MissingTokenizer(Tokenizer):
    """Stands in where there is no tokenizer, and explains why when text is needed."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def encode(self, text: str, adds_special: bool = True) -> list[int]:
        raise Qwen4ExpError(f"text needs a tokenizer, but {self._reason}, or give token ids.")

    def decode(self, ids: Sequence[int], skips_special: bool = True) -> None:
        return None

    def chat_text(self, messages: Messages, variables: Mapping[str, Any], **options: Any) -> str:
        raise _no_template(self._reason)

    def bytes_of(self, token: int) -> bytes:
        return f"token_id:{token}".encode()

    def for_grammars(self, vocabulary: int, eos_ids: list[int], slices: list[str]) -> Any:
        raise Qwen4ExpError(f"{self._reason}.")


def _no_template(reason: str) -> Qwen4ExpError:
    return Qwen4ExpError(f"a chat needs a template, but {reason}, or use /v1/completions.")
