"""Compiled mode: graphs of what Dynamo has traced. `graphsplit.backend` is the entry.

`partition` cuts a graph into a `program`, and `codegen` compiles its pieces, unless `piece_cache`
or `trace_cache` has them. Dynamo then calls the program through `graph`, which hands each call to
the driver.
"""
