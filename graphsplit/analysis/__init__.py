"""See what code does while it runs, on real or fake tensors.

There are three ways in: `intercept` for torch's functions and ops, `patching` for Python functions,
and `attribute_traps` for attributes. The `tracker` uses the first two on code that is meant for a
graph. It asks `capturability` about each op, reports `hazards`, and notes the run's storage
`accesses`. `effects` finds out the same about an FX node.

`call_paths` compares a run on fake tensors with a real one, and `frozen_bodies` makes simulated
graphs freeze op bodies as CUDA graphs do.
"""
