"""How a client is told that its call has failed."""

from collections.abc import Iterator
from contextlib import contextmanager

from qwen4exp.errors import Qwen4ExpError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


@contextmanager
def as_bad_request(param: str, prefix: str = "", code: str = "invalid_value") -> Iterator[None]:
    """Turn bad input inside the block into a 400 that names `param`."""
    try:
        yield
    except Qwen4ExpError as error:
        raise ApiError(400, f"{prefix}{error}", param, code) from None
    except RecursionError:
        raise ApiError(400, f"{param} is nested too deeply.", param, "invalid_value") from None
