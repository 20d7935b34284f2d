"""A completion's text, token by token. What has been given out is never taken back."""

from collections.abc import Sequence

from qwen4exp.tokenizer import REPLACEMENT, Tokenizer

_WINDOW = 12
# Some decoders replace each byte of an unfinished character.
_UNFINISHED = 3


class TextStream:
    """The pieces add up to the text of all tokens, up to the first stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = ()) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._window: list[int] = []
        """The last tokens. A token's text can depend on those before it."""
        self._settled = 0
        """How much of the window's text can no longer change."""
        self._unsettled = self._held = ""
        self.length = 0
        """Of the text so far, with what is held back as the possible start of a stop string."""
        self.has_stopped = False

    def add(self, token: int) -> str:
        self._window.append(token)
        text = self._tokenizer.decode(self._window) or ""
        end = max(len(text.rstrip(REPLACEMENT)), len(text) - _UNFINISHED, self._settled)
        new, self._unsettled, self._settled = text[self._settled : end], text[end:], end
        if not new and not self._tokenizer.decode([token, token]):
            self._window.pop()  # A special token. A run of them would never leave the window.
        elif len(self._window) > _WINDOW:
            self._shorten()
        return self._up_to_a_stop(new)

    def finish(self) -> str:
        rest = "" if self.has_stopped else self._up_to_a_stop(self._unsettled)
        return rest + self._held

    def _shorten(self) -> None:
        """A cut spoils only the character that it falls in, which must then be settled."""
        kept = self._window[len(self._window) // 2 :]
        settled = len(self._tokenizer.decode(kept) or "") - len(self._unsettled)
        if settled > _UNFINISHED:
            self._window, self._settled = kept, settled

    def _up_to_a_stop(self, new: str) -> str:
        self.length += len(new)
        if not self._stops:
            return new
        text, self._held = self._held + new, ""
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.has_stopped = True
            return text[: min(found)]
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                self._held = text[start:]
                return text[:start]
        return text
