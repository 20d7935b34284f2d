"""Bound the host memory of all calls' files and patches, since a small file can decode to much."""

from qwen4exp.server.errors import ApiError


class MediaMemory:
    """Only the event loop may change this."""

    def __init__(self, size: int) -> None:
        self.size, self.used = size, 0

    def lease(self) -> "Lease":
        return Lease(self)


class Lease:
    """What one call holds, until it is answered."""

    def __init__(self, memory: MediaMemory) -> None:
        self._memory, self.size, self.has_ended = memory, 0, False

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._memory.used -= self.size
        self.has_ended = True

    def check(self) -> None:
        """Stop the work for a call that is over. Any thread may call this."""
        if self.has_ended:
            raise ApiError(400, "the client has left.")

    def add(self, size: int) -> None:
        self.check()
        memory = self._memory
        if self.size + size > memory.size:
            fault = f"the media need more than the server's {memory.size / 1e9:.1f} GB for them"
            raise ApiError(
                400, f"{fault}. Send fewer or smaller ones.", "messages", "invalid_value"
            )
        if memory.used + size > memory.size:
            fault = "the memory for images and videos is full. Try again shortly."
            raise ApiError(429, fault, code="queue_full")
        self.size += size
        memory.used += size
