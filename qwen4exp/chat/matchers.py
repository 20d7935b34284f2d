"""Compile grammars for a model's vocabulary, with llguidance."""

import functools
import re
import subprocess
import sys
from collections.abc import Collection
from typing import Any

from qwen4exp.chat.grammar import Constraint, grammar_of
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.tokenizer import Tokenizer

MOST_BYTES, MOST_SECONDS = 2**20, 10
# llguidance allows such a slice of the vocabulary at once where all of it fits. With more lengths
# than it has by default, masks take half the time in a string that has a `maxLength`.
_LETTER = r'[^"\\\x00-\x1F\x7F]'
_LENGTHS = (2, 4, 6, 8, 10, 14, 20, 30)
_SLICES = [r"[\x20\x0A\x0D\x09]+", *(f"{_LETTER}{{1,{n}}}" for n in _LENGTHS), f"{_LETTER}+"]
# This program's stack is smaller than that of any thread of the server.
_VALIDATOR = """
import os, sys, threading
from llguidance import LLMatcher
if os.name == "posix":
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
threading.stack_size(2**20)
threading.Thread(target=LLMatcher.validate_grammar, args=[sys.stdin.buffer.read().decode()]).start()
"""


class GrammarCompiler:
    """Compiles constraints into llguidance matchers. It is thread-safe."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, eos_ids: Collection[int]) -> None:
        """This takes seconds for a large vocabulary."""
        self._tokenizer = tokenizer
        self.eos_ids = frozenset(token for token in eos_ids if token < vocabulary)
        """The tokens that can end a reply once its grammar is complete."""
        self._unavailable = None
        try:
            if not self.eos_ids:
                raise Qwen4ExpError("the model has no eos_token_id to end a reply with.")
            self._vocabulary = tokenizer.for_grammars(vocabulary, sorted(self.eos_ids), _SLICES)
        except ValueError as error:  # Requests that need no grammar can still be served.
            self._unavailable = f"grammars are not available, since {error}"

    def matcher(self, constraint: Constraint, starts_in_thought: bool) -> Any:
        """Return an `LLMatcher` at the start of a reply.

        Each is built anew, because copies of a matcher share a lock, and could not mask in
        parallel.
        """
        if self._unavailable:
            raise Qwen4ExpError(self._unavailable)
        write = functools.partial(grammar_of, constraint, starts_in_thought, self._tokenizer.added)
        try:
            matcher = self._compile(write(self.eos_ids))
        except Qwen4ExpError:
            if all(tool.is_strict for tool in constraint.tools):
                raise
            matcher = self._compile(write(self.eos_ids, is_loose=True))
        if constraint.start and not starts_in_thought:
            ids = self._tokenizer.encode(constraint.start, adds_special=False)
            if not matcher.consume_tokens(ids):
                raise Qwen4ExpError(
                    "the message that is to be continued is not the start of an answer in this "
                    "format. Mend it, or leave out continue_final_message."
                )
        return matcher

    def _compile(self, grammar: str) -> Any:
        from llguidance import LLMatcher, LLParserLimits

        if len(source := grammar.encode(errors="replace")) > MOST_BYTES:
            cause = f"its grammar has {len(source):,} bytes, and the limit is {MOST_BYTES:,}"
        elif not (cause := _try_in_subprocess(source)):
            # An object takes four items for each optional property.
            limits = LLParserLimits(max_items_in_row=20_000, verbose_errors=False)
            matcher = LLMatcher(self._vocabulary, source.decode(), log_level=0, limits=limits)
            matcher.compute_bitmask()
            if not matcher.is_error():
                return matcher
            cause = _cause(matcher.get_error())
        raise Qwen4ExpError(f"the schema cannot be compiled: {cause}. Simplify or mend it.")


@functools.lru_cache(256)
def _try_in_subprocess(grammar: bytes) -> str:
    """Return why a grammar is not safe to compile, or "" if it is.

    llguidance cannot be interrupted, and a long chain of references overflows its stack. Either
    would take the server with it, so another process tries first.
    """
    command = [sys.executable, "-P", "-c", _VALIDATOR]
    try:
        tried = subprocess.run(command, input=grammar, capture_output=True, timeout=MOST_SECONDS)
    except subprocess.TimeoutExpired:
        return f"it takes more than {MOST_SECONDS} seconds"
    if tried.returncode == 1:
        raise RuntimeError(f"a trial of a grammar failed: {tried.stderr.decode(errors='replace')}")
    return "it is too large, or nested too deeply" if tried.returncode else ""


def _cause(error: str) -> str:
    """Put an error on one line, without its position in the grammar, which the user never sees."""
    return " ".join(re.sub(r"(?m)^at \d+\(\d+\): |^ *\d* \|.*|^ *\^+$", "", error).split())[:400]
