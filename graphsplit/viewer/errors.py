"""What the command reports in place of a traceback."""


class ViewError(Exception):
    """Not a `GraphsplitError`: that module imports torch, and this never leaves the command."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause)
        self.cause, self.fix = cause, fix


class DamageError(Exception):
    """A part of a file breaks the format. The reader adds which file and line."""
