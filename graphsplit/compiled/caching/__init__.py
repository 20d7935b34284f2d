"""Keep compiled code on disk, for the next process.

There are two kinds of entry. `pieces` saves Inductor's work, by the fingerprint of a piece.
`frames` saves Dynamo's and the splitter's too, by the `facts` that the trace has relied on. Both go
by `keys`, which are made of `naming`'s names, and are files of the `store`.
"""


class NotStorableError(Exception):
    """With what no other process could be sure to have the same, as a phrase."""
