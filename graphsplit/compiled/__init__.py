"""Graphs of what Dynamo has traced. `graphsplit.backend` takes each graph through these in order.

`planning` has `splitting` cut it into one of the `programs`, and `codegen` compiles its pieces,
unless `caching` has them. Dynamo gets a `runnable`, which hands each of its `calls` to the runner.
"""
