"""Compile grammars for a model's vocabulary, with llguidance."""

import functools
import subprocess
import sys
from collections.abc import Collection
from typing import Any

from qwen4exp.chat.grammar import Format, grammar_of
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.tokenizer import Tokenizer

MOST_BYTES, MOST_SECONDS = 2**20, 10
# Its stack is smaller than that of any thread of ours.
_TRIAL = """
import os, sys, threading
from llguidance import LLMatcher
if os.name == "posix":
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
threading.stack_size(2**20)
threading.Thread(target=LLMatcher.validate_grammar, args=[sys.stdin.buffer.read().decode()]).start()
"""


class Matchers:
    """Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, eos_ids: Collection[int]) -> None:
        """This takes seconds for a large vocabulary."""
        self._added = tokenizer.added
        self.eos_ids = frozenset(token for token in eos_ids if token < vocabulary)
        """Once its grammar is complete, a reply ends with one of these."""
        self._compiled = functools.lru_cache(64)(self._compile)
        self._obstacle = None
        try:
            if not self.eos_ids:
                raise Qwen4ExpError("the model has no eos_token_id to end a reply with.")
            self._vocabulary = tokenizer.for_grammars(vocabulary, sorted(self.eos_ids))
        except ValueError as error:  # Requests that need no grammar can still be served.
            self._obstacle = f"grammars are not available, since {error}"

    def matcher(self, form: Format, starts_in_thought: bool) -> Any:
        """An `LLMatcher` at the start of a reply. It is shared, so use a `deep_copy`."""
        if self._obstacle:
            raise Qwen4ExpError(self._obstacle)
        grammar = grammar_of(form, starts_in_thought, self._added, self.eos_ids)
        if isinstance(compiled := self._compiled(grammar), str):
            raise Qwen4ExpError(f"the schema cannot be compiled: {compiled}. Simplify or mend it.")
        return compiled

    def _compile(self, grammar: str) -> Any:
        """A matcher, or else why there is none."""
        from llguidance import LLMatcher

        if len(source := grammar.encode(errors="replace")) > MOST_BYTES:
            return f"its grammar has {len(source):,} bytes, and the limit is {MOST_BYTES:,}"
        # llguidance cannot be interrupted, and a long chain of references overflows its stack.
        # Either would take the server with it, so another process tries first.
        trial = [sys.executable, "-P", "-c", _TRIAL]
        try:
            tried = subprocess.run(trial, input=source, capture_output=True, timeout=MOST_SECONDS)
        except subprocess.TimeoutExpired:
            return f"it takes more than {MOST_SECONDS} seconds"
        if tried.returncode:
            return "it is nested too deeply"
        matcher = LLMatcher(self._vocabulary, source.decode(), log_level=0)
        matcher.compute_bitmask()
        return _cause(matcher.get_error()) if matcher.is_error() else matcher


def _cause(error: str) -> str:
    """Without the place in the grammar, which the user has never seen."""
    return error.partition("\n")[0].split("): ", error.startswith("at "))[-1][:300]
