"""Separate a reply's reasoning, its *thought*, from its answer.

The template opens the think block, so a reply reads `THOUGHT\\n</think>\\n\\nANSWER`.
"""

from qwen4exp.chat.text import StringScanner
from qwen4exp.tokenizer import Tokenizer

THINK, END_OF_THINK = "<think>", "</think>"


def ends_in_thought(prompt: str, tokenizer: Tokenizer) -> bool:
    """Whether the last turn of a rendered chat has a think block that is still open."""
    _, opening, rest = prompt.rpartition(THINK)
    return bool(opening) and not any(end in rest for end in (END_OF_THINK, *tokenizer.special))


class ReasoningParser:
    """Splits a reply that starts inside a think block. `end` is how its text marks the end."""

    def __init__(self, end: str) -> None:
        self._scanner = StringScanner(f"\n{end}", end)
        self.is_open, self._has_answer = True, False

    def split(self, text: str, is_last: bool) -> tuple[str, str]:
        """Return the new text of the thought, and that of the answer."""
        thought = ""
        if self.is_open:
            thought, end, text = self._scanner.partition(text)
            thought += self._scanner.finish() if is_last else ""
            self.is_open = not end
        if not self._has_answer:
            text = text.lstrip("\n")
            self._has_answer = bool(text)
        return thought, text
