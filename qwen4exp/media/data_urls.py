"""Decode `data:` URLs, in pieces that never keep the GIL from the engine's thread for long."""

import binascii
import io
import itertools
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import unquote

from qwen4exp.errors import Qwen4ExpError

_PIECE = 2**16
# This takes line breaks and the URL-safe alphabet too.
_STANDARD = bytes.maketrans(b"-_", b"+/"), b" \t\r\n="


@dataclass(frozen=True)
class UnparsedUrl:
    """A `data:` URL as it lies in a JSON text, between its quotes."""

    text: memoryview


def is_data_url(source: object) -> bool:
    is_text = isinstance(source, str) and source[:5].lower() == "data:"
    return is_text or isinstance(source, UnparsedUrl)


def bytes_of(url: str | UnparsedUrl) -> bytes:
    """Return the file's bytes. The media type is not read, since clients often get it wrong."""
    out, rest = io.BytesIO(), b""
    try:
        pieces = _pieces(url)
        header, comma, first = next(pieces).partition(",")
        if not comma or not header.lower().endswith(";base64"):
            raise ValueError("it must start like data:image/png;base64,")
        for piece in itertools.chain([first], pieces):
            data = rest + unquote(piece).encode("ascii").translate(*_STANDARD)
            whole = len(data) - len(data) % 4
            out.write(binascii.a2b_base64(data[:whole], strict_mode=True))
            rest = data[whole:]
            time.sleep(0)
        out.write(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    except ValueError as error:
        raise Qwen4ExpError(f"its data: URL is not base64 ({error!s:.200}).") from None
    return out.getvalue()


def _pieces(url: str | UnparsedUrl) -> Iterator[str]:
    text, start = url if isinstance(url, str) else url.text, 0
    while start < len(text):
        piece = text[start : start + _PIECE]
        piece = piece if isinstance(piece, str) else str(piece, "ascii")
        # An escape, such as JSON's \u002B or a URL's %2B, must stay in one piece.
        escape = max(piece.rfind(mark, _PIECE - 6) for mark in "\\%")
        piece = piece[:escape] if escape > 0 else piece
        start += len(piece)
        yield piece if isinstance(url, str) else json.loads(f'"{piece}"')
