"""Streamed text is the tokenizer's own, whatever the tokens."""

import functools

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from qwen4exp.chat.reply import ReplyOptions, ReplyParser
from qwen4exp.tokenizer import ByteTokenizer, MissingTokenizer, PretrainedTokenizer, ids_of
from tests.qwen4exp.server.support import CORPUS, SPECIAL, byte_level_tokenizer
from tests.support import seeded


@functools.cache
def tokenizer_of(kind):
    if kind == "bytes":
        return ByteTokenizer()
    if kind == "byte level":
        return PretrainedTokenizer(byte_level_tokenizer())
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    trained.decoder = tokenizers.decoders.Metaspace()
    trained.train_from_iterator(CORPUS, tokenizers.trainers.BpeTrainer(special_tokens=SPECIAL))
    return PretrainedTokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=trained))


def pieces(tokenizer, ids, stops=()):
    stream, given_out = ReplyParser(tokenizer, ReplyOptions(stops=stops)), []
    for token in ids:
        given_out.append(stream.add(token).text)
        if stream.has_stopped:
            break
    return [*given_out, stream.finish().text]


@pytest.mark.parametrize("kind", ["bytes", "byte level", "metaspace"])
@seeded(150, "eager")
@given(st.lists(st.text("a .é猫🐈\ufffd", max_size=9) | st.lists(st.integers(0, 319)), max_size=9))
def test_any_tokens(kind, parts):
    """Whole characters, stray bytes, special tokens, and ids past the tokenizer's."""
    tokenizer = tokenizer_of(kind)
    ids = [t for part in parts for t in (tokenizer.encode(part) if isinstance(part, str) else part)]
    assert "".join(pieces(tokenizer, ids)) == tokenizer.decode(ids)


@seeded(150, "eager")
@given(st.text("ab猫", max_size=30), st.lists(st.text("ab猫", min_size=1, max_size=4), max_size=3))
def test_stop_strings(text, stops):
    ends = (end for end in range(len(text) + 1) if any(stop in text[:end] for stop in stops))
    seen = text[: next(ends, None)]
    wanted = seen[: min((seen.index(stop) for stop in stops if stop in seen), default=None)]
    assert "".join(pieces(ByteTokenizer(), text.encode(), stops)) == wanted


def test_text_comes_as_soon_as_it_is_certain():
    assert pieces(ByteTokenizer(), "a猫<e<".encode(), ["<end"]) == [
        "a",
        "",
        "",
        "猫",
        "",
        "",
        "<e",
        "<",
    ]


def test_the_work_for_a_token_does_not_grow():
    class Counting(ByteTokenizer):
        longest = 0

        def decode(self, ids, skips_special):
            self.longest = max(self.longest, len(ids))
            return super().decode([*filter(None, ids)])  # 0 is a special token.

    for ids in (
        "🐈".encode() * 100,
        b"\xff" * 400,
        b"a" * 400,
        b"\xe7" + b"\0" * 400 + b"\x8c\xab",
    ):
        text = "".join(pieces(tokenizer := Counting(), ids))
        assert text == ids.replace(b"\0", b"").decode(errors="replace")
        assert tokenizer.longest < 40


def test_without_a_tokenizer():
    assert "".join(pieces(MissingTokenizer("none"), range(40))) == ""


@pytest.mark.parametrize(("kind", "start"), [("byte level", ""), ("metaspace", " ")])
def test_bytes_of_tokens(kind, start):
    tokenizer, text = tokenizer_of(kind), "the 猫 sat on 🐈" + " ü€" * (kind == "byte level")
    assert b"".join(map(tokenizer.bytes_of, tokenizer.encode(text))).decode() == start + text


def test_a_text_is_encoded_only_until_it_is_too_long():
    tokenizer, text = tokenizer_of("byte level"), " assistant" * 5000
    whole = tokenizer.encode(text)
    assert 100 <= len(ids_of(text, tokenizer.encode, enough=100)) < 200 < len(whole)
    assert ids_of(text, tokenizer.encode, enough=len(whole) + 1) == whole
