"""A split graph, as a function that the runner can record.

A `program` is a list of `steps`, whose results are held to `expectations`. `merged` is its form for
a full graph, and `padded` its form for a capture size.
"""
