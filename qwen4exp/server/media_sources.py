"""Get the bytes behind a URL. Only the hosts and the folder that the flags allow are reached."""

import asyncio
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import httpx

from qwen4exp.errors import Qwen4ExpError

FETCH_SECONDS = 120
_QUIET_SECONDS, _MOST_REDIRECTS = 20, 10
# A compressed answer could be far larger than the bytes that are counted.
_HEADERS = {"user-agent": "qwen4exp", "accept-encoding": "identity"}
_PORTS = {"http": 80, "https": 443}

Counter = Callable[[int], None]
"""Is told of bytes before they are kept, and raises if they are too many."""


class MediaSources:
    def __init__(self, domains: Sequence[str] = (), folder: str | None = None) -> None:
        self._hosts = {*map(_host_and_port, domains)}
        self._folder = None if folder is None else _allowed_folder(folder)
        self._ssl = httpx.create_ssl_context() if domains else None

    async def read(self, url: object, count: Counter) -> bytes:
        """Read any URL but a `data:` one."""
        scheme = url.partition(":")[0].lower() if isinstance(url, str) else None
        if scheme in _PORTS:
            return await self._fetch(str(url), count)
        if scheme == "file":
            path, size = await asyncio.to_thread(self._allowed_file, str(url))
            count(size)
            return await asyncio.to_thread(_read, path, size)
        raise Qwen4ExpError(
            f"{url!r:.80} is not a URL. Send the file as data:image/png;base64,... A server with "
            "--allowed-media-domains also takes http(s) URLs, and one with "
            "--allowed-local-media-path takes file:// URLs."
        )

    async def _fetch(self, text: str, count: Counter) -> bytes:
        try:
            url = self._allowed(httpx.URL(text), "it is on")
            assert self._ssl
            # A client for each fetch, so that no cookie passes from one caller to another.
            client = httpx.AsyncClient(verify=self._ssl, headers=_HEADERS, timeout=_QUIET_SECONDS)
            async with asyncio.timeout(FETCH_SECONDS), client:
                for _ in range(1 + _MOST_REDIRECTS):
                    async with client.stream("GET", url, follow_redirects=False) as response:
                        if response.next_request is None:
                            return await _content(response, count)
                        url = self._allowed(response.next_request.url, "it redirects to")
            cause = f"over {_MOST_REDIRECTS} redirects"
        except (TimeoutError, httpx.TimeoutException):
            cause = "it takes too long"
        except Qwen4ExpError:
            raise
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, OverflowError) as error:
            cause = f"{error!s:.200}" or type(error).__name__
        raise _not_fetched(cause)

    def _allowed(self, url: httpx.URL, subject: str) -> httpx.URL:
        """Check the very object that is connected to, so that no two parsers can disagree."""
        port = url.port or _PORTS.get(url.scheme)
        if url.scheme not in _PORTS or not self._hosts & {(url.host, None), (url.host, port)}:
            raise Qwen4ExpError(
                f"{subject} {url.netloc.decode()!r:.200}, which the server may not fetch from. "
                "Send the file as a data: URL, or name that host in --allowed-media-domains."
            )
        return url

    def _allowed_file(self, url: str) -> tuple[Path, int]:
        try:
            parts = urlsplit(url)
            is_local = parts.netloc in ("", "localhost") and self._folder
            # Links and ".." are resolved first. Outside the folder, no answer says what exists.
            path = Path(os.path.realpath(url2pathname(parts.path))) if is_local else None
        except ValueError:
            path = None
        if not (path and self._folder and path.is_relative_to(self._folder)):
            raise Qwen4ExpError(
                "the server may not read that file. Send it as a data: URL, or name a folder that "
                "holds it in --allowed-local-media-path."
            )
        if not os.path.isfile(path):  # Reading a pipe would never end.
            raise Qwen4ExpError(f"there is no file {url!r:.200}.")
        return path, os.path.getsize(path)


async def _content(response: httpx.Response, count: Counter) -> bytes:
    if response.status_code != 200:
        raise _not_fetched(f"its host answers with status {response.status_code}")
    parts = []
    async for part in response.aiter_raw():
        count(len(part))
        parts.append(part)
    return await asyncio.to_thread(b"".join, parts)  # A long join lets go of the GIL.


def _read(path: Path, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise Qwen4ExpError(f"the file cannot be read: {error.strerror}.") from None


def _not_fetched(cause: str) -> Qwen4ExpError:
    return Qwen4ExpError(f"it cannot be fetched ({cause}). Check the URL, or send a data: URL.")


def _host_and_port(given: str) -> tuple[str, int | None]:
    try:
        if found := re.fullmatch(r"([\w.-]+|\[[\da-fA-F:.]+\])(?::(\d{1,5}))?", given):
            return httpx.URL(f"http://{found[1]}").host, int(found[2]) if found[2] else None
    except (httpx.InvalidURL, ValueError):
        pass
    raise Qwen4ExpError(
        f"--allowed-media-domains takes hosts like example.com or example.com:8080, with spaces "
        f"between, and no scheme, path or wildcard. It was given {given!r:.80}."
    )


def _allowed_folder(given: str) -> Path:
    # An empty text, as from a variable that is not set, would allow the working directory.
    if not os.path.isdir(folder := os.path.expanduser(given)):
        raise Qwen4ExpError(f"--allowed-local-media-path must be a folder, not {given!r:.200}.")
    return Path(os.path.realpath(folder))
