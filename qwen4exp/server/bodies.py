"""Read the body of a call. Only `data:` URLs may make it large, and those are not parsed here.

Parsing holds the GIL, so a video's megabytes would hold up the tokens of all other calls.
"""

import json
import re
import secrets
from typing import Any

from fastapi import Request
from starlette.requests import ClientDisconnect

from qwen4exp.media.data_urls import UnparsedUrl
from qwen4exp.server.errors import ApiError
from qwen4exp.server.media_memory import Lease

MOST_MEDIA_BYTES = 2**30
"""The limit on the files of one call, and on the body of a chat."""
_TEXT_BYTES, _BYTES_PER_TOKEN = 8 * 2**20, 32
# A quote inside a JSON string has a backslash before it, so this matches only a key and its value.
_DATA_URL = re.compile(rb'"(?:url|image_url|video_url|image|video)"\s{0,80}:\s{0,80}"(?=data:)')
_MOST_URLS = 2**16
_WITHOUT_MEDIA = "without its messages' images and videos "


def most_text_bytes(max_len: int) -> int:
    """Return the limit on a body without its media. It leaves room for the longest prompt."""
    return max(_TEXT_BYTES, _BYTES_PER_TOKEN * max_len)


async def read_object(request: Request, most_text: int, lease: Lease | None) -> dict[str, Any]:
    """Only a call that may have media has a `lease`."""
    body = await _received(request, most_text, lease)
    text, urls = (body, {}) if len(body) <= most_text else _without_urls(body, most_text)
    try:
        given = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(given, dict):
        raise ApiError(400, f"the body must be a JSON object, not a {type(given).__name__}.")
    if urls and _put_back(given, urls) < len(urls):
        raise _too_large(most_text, _WITHOUT_MEDIA)
    return given


async def _received(request: Request, most_text: int, lease: Lease | None) -> bytearray:
    body, most = bytearray(), MOST_MEDIA_BYTES if lease else most_text
    if int(request.headers.get("content-length", 0)) > most:
        raise _too_large(most)
    try:
        async for part in request.stream():
            if len(body) + len(part) > most:
                raise _too_large(most)
            if lease and len(body) > most_text:  # So media never keep a call out that has none.
                lease.add(len(part))
            body += part
    except ClientDisconnect:
        raise ApiError(400, "the body was cut short.") from None
    return body


def _without_urls(body: bytearray, most: int) -> tuple[bytearray, dict[str, UnparsedUrl]]:
    """Return the body with a random word for each `data:` URL, and the URLs by those words."""
    text, urls, view, done = bytearray(), dict[str, UnparsedUrl](), memoryview(body), 0
    nonce = secrets.token_hex(8)
    while found := _DATA_URL.search(body, done, done + most - len(text)):
        if (end := body.find(b'"', found.end())) < 0 or len(urls) == _MOST_URLS:
            break
        urls[word := f"{nonce}{len(urls)}"] = UnparsedUrl(view[found.end() : end])
        text += view[done : found.end()]
        text += word.encode()
        done = end
    if len(text) + len(body) - done > most:
        raise _too_large(most, _WITHOUT_MEDIA)
    return text + view[done:], urls


def _put_back(given: dict[str, Any], urls: dict[str, UnparsedUrl]) -> int:
    """Give the messages' parts their URLs again. Return how many that were."""

    def objects(value: Any) -> list[dict[str, Any]]:
        items = value if isinstance(value, list) else ()
        return [each for each in items if isinstance(each, dict)]

    count = 0
    for message in objects(given.get("messages")):
        for part in objects(message.get("content")):
            for holder in [part, *objects([*part.values()])]:
                for key, value in holder.items():
                    if isinstance(value, str) and value in urls:
                        holder[key], count = urls[value], count + 1
    return count


def _too_large(most: int, without: str = "") -> ApiError:
    fault = f"the body is too large: {without}the limit is {most:,} bytes. Send less at a time."
    return ApiError(413, fault, code="request_too_large")
