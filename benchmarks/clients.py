"""Streaming clients, for a process of their own. Each sends its next call when one has ended."""

import asyncio
import json
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple


class Times(NamedTuple):
    """Of one request, in seconds."""

    sent: float
    first_token: float
    last_token: float


def run(port: int, calls: Sequence[dict[str, Any]], concurrency: int) -> list[Times]:
    bodies = iter([(json.dumps(call).encode(), call["max_tokens"]) for call in calls])

    async def everyone() -> list[list[Times]]:
        return await asyncio.gather(*(_client(port, bodies) for _ in range(concurrency)))

    return [times for own in asyncio.run(everyone()) for times in own]


async def _client(port: int, bodies: Iterator[tuple[bytes, int]]) -> list[Times]:
    results = []
    for body, wanted in bodies:
        sent, arrivals = time.perf_counter(), []
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        async for line in reader:
            if line.startswith(b"data: {") and json.loads(line[6:])["choices"]:
                arrivals.append(time.perf_counter())
        writer.close()
        if len(arrivals) != wanted:
            raise RuntimeError(f"a call for {wanted} tokens got {len(arrivals)}")
        results.append(Times(sent, arrivals[0], arrivals[-1]))
    return results
