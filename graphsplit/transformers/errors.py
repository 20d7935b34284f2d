"""The exceptions that the adapter raises and catches itself."""

from graphsplit.adapters import Reason

OWN_ATTENTION = "it has its own attention, and does not use `AttentionInterface`."
_DEFAULT_FIX = "pass one `StaticCache` to every call, so that the model can be captured as it is."


class UnsupportedError(Exception):
    """The adapter cannot run this model or call, so it falls back to the model's own code.

    With `quietly`, there is no warning.
    """

    def __init__(self, cause: str, fix: str = _DEFAULT_FIX, *, quietly: bool = False) -> None:
        super().__init__(cause)
        self.reason, self.quietly = Reason(cause, fix), quietly


class ExplainedError(Exception):
    """Ends a call of `explain` after the decoder, whose result `explain` does not return."""
