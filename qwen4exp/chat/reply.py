"""Read a reply as its tokens come: the thought, the answer up to a stop string, and tool calls."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from qwen4exp.chat.reasoning import END_OF_THINK, Thinking
from qwen4exp.chat.text import Detokenizer, Scanner
from qwen4exp.chat.tools import CALL, END_OF_CALL, Call, CallParser, Tool
from qwen4exp.tokenizer import Tokenizer

# A surrogate stands for a token that must be seen but not shown. Decoded text never has one.
_FIRST_MARK, _END_MARK = 0xD800, "\udfff"
_MARK = re.compile("[\ud800-\udfff]")


@dataclass
class Parts:
    """More of a reply. They add up to the whole."""

    thought: str = ""
    text: str = ""
    calls: list[Call] = field(default_factory=list)

    def extend(self, later: "Parts") -> None:
        self.thought += later.thought
        self.text += later.text
        self.calls += later.calls


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How the replies to one prompt are to be read."""

    stops: Sequence[str] = ()
    stop_ids: frozenset[int] = frozenset()
    min_tokens: int = 0
    includes_stop: bool = False
    skips_special: bool = True
    starts_in_thought: bool = False
    tools: Mapping[str, Tool] = field(default_factory=dict)
    has_parallel_calls: bool = True


class Reply:
    def __init__(self, tokenizer: Tokenizer, reading: Reading) -> None:
        self._reading, added = reading, tokenizer.added
        unseen = tokenizer.special if reading.skips_special else ()
        marked = [token for token in unseen if any(token in stop for stop in reading.stops)]
        marks = {token: chr(_FIRST_MARK + index) for index, token in enumerate(marked)}
        if reading.tools:  # A tokenizer may count these as special.
            marks |= {tag: tag for tag in (CALL, END_OF_CALL) if tag in added}
        # A stop string matches a special token, and also the plain tokens that spell it.
        self._stops = Scanner(*{*reading.stops, *(_marked(stop, marks) for stop in reading.stops)})
        self._marks = {added[token]: mark for token, mark in marks.items()}
        self._thinking, self._end = None, added.get(END_OF_THINK)
        if reading.starts_in_thought:
            # Where the end is a token, a thought that merely spells it out goes on.
            self._thinking = Thinking(END_OF_THINK if self._end is None else _END_MARK)
        self._detokenizer = Detokenizer(tokenizer, reading.skips_special, self._marks)
        self._calls = CallParser(reading.tools, reading.has_parallel_calls)
        self.tokens = self.thought_tokens = 0
        self.length = 0
        """Of all text so far, with what is held back."""
        self.has_stopped = False
        """A stop string or the only call has ended it, and the last parts have been returned."""

    @property
    def has_calls(self) -> bool:
        return self._calls.count > 0

    def add(self, token: int) -> Parts:
        is_thought = self._thinking is not None and self._thinking.is_open
        self.tokens += 1
        self.thought_tokens += is_thought
        if is_thought and token == self._end:
            return self._read(self._detokenizer.finish() + _END_MARK)
        is_shown = self._reading.includes_stop or token in self._marks
        if token in self._reading.stop_ids and not is_shown:
            return Parts()
        return self._read(self._detokenizer.add(token))

    def finish(self) -> Parts:
        return Parts() if self.has_stopped else self._read(self._detokenizer.finish(), is_last=True)

    def _read(self, text: str, is_last: bool = False) -> Parts:
        self.length += len(_MARK.sub("", text))
        thought, text = self._thinking.split(text, is_last) if self._thinking else ("", text)
        text, stop, _ = self._stops.partition(text, self.tokens > self._reading.min_tokens)
        text += stop if self._reading.includes_stop else ""
        text += self._stops.finish() if is_last else ""
        text, calls = _MARK.sub("", text), list[Call]()
        if self._reading.tools:
            text, calls = self._calls.split(text, is_last or bool(stop))
        self.has_stopped = bool(stop) or self._calls.is_done
        return Parts(_MARK.sub("", thought), text, calls)


def _marked(stop: str, marks: Mapping[str, str]) -> str:
    for token in sorted(marks, key=len, reverse=True):
        stop = stop.replace(token, marks[token])
    return stop
