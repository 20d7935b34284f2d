"""Why a model, or one call of it, does not fit the adapter."""

from graphsplit.adapters import Reason

OWN_ATTENTION = "it has its own attention, and does not use `AttentionInterface`."
_OWN_CUTS = "give `split_ops` and reuse one `StaticCache`, as the manual's transformers page shows."


class MisfitError(Exception):
    """The call then runs as the model's own. With `quietly`, it asked for that, and gets no warning."""

    def __init__(self, cause: str, fix: str = _OWN_CUTS, *, quietly: bool = False) -> None:
        super().__init__(cause)
        self.reason, self.quietly = Reason(cause, fix), quietly
