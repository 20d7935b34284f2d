"""Replace an op and the epilogue that follows it by the op that does both.

`finding` proposes matches by the names of calls. `terms` then shows that a match computes exactly
what the epilogue does, and `safety` that doing so at the op's place changes nothing else. `editing`
makes the change, and `attempts` joins the four.
"""

from torch import fx


class NearMissError(Exception):
    """Why a proposed match is left alone."""

    def __init__(self, reason: str, culprit: fx.Node) -> None:
        super().__init__(reason)
        self.reason, self.culprit = reason, culprit
