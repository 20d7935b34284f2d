"""Why a model, or one call of it, does not fit the adapter."""

from graphsplit.adapters import Reason

OWN_ATTENTION = "it has its own attention, and does not use `AttentionInterface`."
_OWN_CUTS = "pass one `StaticCache` to every call, so that the model can be captured as it is."


class MisfitError(Exception):
    """The call then runs the model's own code. With `quietly`, there is no warning."""

    def __init__(self, cause: str, fix: str = _OWN_CUTS, *, quietly: bool = False) -> None:
        super().__init__(cause)
        self.reason, self.quietly = Reason(cause, fix), quietly
