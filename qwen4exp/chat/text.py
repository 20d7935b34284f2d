"""Incremental detokenization and string search. Text that was returned is never taken back."""

from collections.abc import Mapping, Sequence

from qwen4exp.tokenizer import REPLACEMENT, Tokenizer

_WINDOW = 12
# Some decoders replace each byte of an unfinished character.
_UNFINISHED = 3


class Detokenizer:
    """Decodes token by token, in pieces that add up to the whole text.

    A token in `marks` decodes to the text that is given there.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        skips_special: bool = True,
        marks: Mapping[int, str] | None = None,
    ) -> None:
        self._tokenizer, self._skips_special, self._marks = tokenizer, skips_special, marks or {}
        self._window: list[int] = []
        """The last tokens. A token's text can depend on those before it."""
        self._settled = 0
        """How much of the window's text can no longer change."""
        self._unsettled = ""

    def add(self, token: int) -> str:
        if token in self._marks:
            return self.finish() + self._marks[token]
        self._window.append(token)
        text = self._decode(self._window)
        end = max(len(text.rstrip(REPLACEMENT)), len(text) - _UNFINISHED, self._settled)
        new, self._unsettled, self._settled = text[self._settled : end], text[end:], end
        if not new and not self._decode([token, token]):
            self._window.pop()  # A special token. A run of them would never leave the window.
        elif len(self._window) > _WINDOW:
            self._shorten()
        return new

    def finish(self) -> str:
        """Give up on an unfinished character."""
        if rest := self._unsettled:
            self._window, self._settled, self._unsettled = [], 0, ""
        return rest

    def _decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, self._skips_special) or ""

    def _shorten(self) -> None:
        """Halve the window. That spoils only the character at the cut, which must be settled."""
        kept = self._window[len(self._window) // 2 :]
        settled = len(self._decode(kept)) - len(self._unsettled)
        if settled > _UNFINISHED:
            self._window, self._settled = kept, settled


class StringScanner:
    """Finds the first of some strings. It holds back text that may yet become one."""

    def __init__(self, *needles: str) -> None:
        self._needles, self._held = needles, ""

    def partition(self, new: str, may_match: bool = True) -> tuple[str, str, str]:
        """Like `str.partition`, return the text before a needle, it or "", and the rest."""
        if not self._needles:
            return new, "", ""
        old, text, self._held = len(self._held), self._held + new, ""
        starts = ((text.find(each, max(0, old - len(each) + 1)), each) for each in self._needles)
        if may_match and (found := [(start, each) for start, each in starts if start >= 0]):
            start, needle = min(found)
            return text[:start], needle, text[start + len(needle) :]
        for start in range(max(0, len(text) - max(map(len, self._needles))), len(text)):
            if any(needle.startswith(text[start:]) for needle in self._needles):
                self._held = text[start:]
                return text[:start], "", ""
        return text, "", ""

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held
