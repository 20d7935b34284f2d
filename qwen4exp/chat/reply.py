"""Parse a reply as its tokens come: the reasoning, the answer up to a stop string, and calls."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from qwen4exp.chat.reasoning import END_OF_THINK, ReasoningParser
from qwen4exp.chat.text import Detokenizer, StringScanner
from qwen4exp.chat.tools import CALL, END_OF_CALL, Tool, ToolCall, ToolCallParser
from qwen4exp.tokenizer import Tokenizer

# A surrogate stands for a token that must be seen but not shown. Decoded text never has one.
_FIRST_MARK, _END_MARK = 0xD800, "\udfff"
_MARK = re.compile("[\ud800-\udfff]")


@dataclass
class ReplyParts:
    """An increment of a reply. The increments add up to the whole reply."""

    thought: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    def extend(self, later: "ReplyParts") -> None:
        self.thought += later.thought
        self.text += later.text
        self.calls += later.calls


@dataclass(frozen=True, kw_only=True)
class ReplyOptions:
    """How to parse the replies to one prompt."""

    stops: Sequence[str] = ()
    stop_ids: frozenset[int] = frozenset()
    min_tokens: int = 0
    includes_stop: bool = False
    skips_special: bool = True
    starts_in_thought: bool = False
    tools: Mapping[str, Tool] = field(default_factory=dict)
    has_parallel_calls: bool = True


class ReplyParser:
    def __init__(self, tokenizer: Tokenizer, options: ReplyOptions) -> None:
        self._options, added = options, tokenizer.added
        unseen = tokenizer.special if options.skips_special else ()
        marked = [token for token in unseen if any(token in stop for stop in options.stops)]
        marks = {token: chr(_FIRST_MARK + index) for index, token in enumerate(marked)}
        if options.tools:  # A tokenizer may count these as special.
            marks |= {tag: tag for tag in (CALL, END_OF_CALL) if tag in added}
        # A stop string matches a special token, and also the plain tokens that spell it.
        self._stops = StringScanner(
            *{*options.stops, *(_marked(stop, marks) for stop in options.stops)}
        )
        self._marks = {added[token]: mark for token, mark in marks.items()}
        self._reasoning, self._end = None, added.get(END_OF_THINK)
        if options.starts_in_thought:
            # Where the end is a token, a thought that merely spells it out goes on.
            self._reasoning = ReasoningParser(END_OF_THINK if self._end is None else _END_MARK)
        self._detokenizer = Detokenizer(tokenizer, options.skips_special, self._marks)
        self._calls = ToolCallParser(options.tools, options.has_parallel_calls)
        self.tokens = self.thought_tokens = 0
        self.length = 0
        """The length of all text so far, including what is held back."""
        self.has_stopped = False
        """Whether a stop string or the only call has ended the reply, and all parts are returned.
        """

    @property
    def has_calls(self) -> bool:
        return self._calls.count > 0

    def add(self, token: int) -> ReplyParts:
        is_thought = self._reasoning is not None and self._reasoning.is_open
        self.tokens += 1
        self.thought_tokens += is_thought
        if is_thought and token == self._end:
            return self._read(self._detokenizer.finish() + _END_MARK)
        is_shown = self._options.includes_stop or token in self._marks
        if token in self._options.stop_ids and not is_shown:
            return ReplyParts()
        return self._read(self._detokenizer.add(token))

    def finish(self) -> ReplyParts:
        return (
            ReplyParts()
            if self.has_stopped
            else self._read(self._detokenizer.finish(), is_last=True)
        )

    def _read(self, text: str, is_last: bool = False) -> ReplyParts:
        self.length += len(_MARK.sub("", text))
        thought, text = self._reasoning.split(text, is_last) if self._reasoning else ("", text)
        text, stop, _ = self._stops.partition(text, self.tokens > self._options.min_tokens)
        text += stop if self._options.includes_stop else ""
        text += self._stops.finish() if is_last else ""
        text, calls = _MARK.sub("", text), list[ToolCall]()
        if self._options.tools:
            text, calls = self._calls.split(text, is_last or bool(stop))
        self.has_stopped = bool(stop) or self._calls.is_done
        return ReplyParts(_MARK.sub("", thought), text, calls)


def _marked(stop: str, marks: Mapping[str, str]) -> str:
    for token in sorted(marks, key=len, reverse=True):
        stop = stop.replace(token, marks[token])
    return stop
