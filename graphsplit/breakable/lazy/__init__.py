"""Give the passes a graph without a compiler, by putting off the calls of marked functions.

A `fuser` serves one call of the model. It opens a `deferral` for each marked function that is
reached. `traces` remembers the work on fake tensors from call to call, by `keys`, and `scripts`
make the calls.
"""
