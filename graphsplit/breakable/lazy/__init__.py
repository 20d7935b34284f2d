"""Give the passes a graph without a compiler, by deferring the torch calls of marked functions.

A marked function is one with `@graphsplit.fusible`. In `region`, a `LazyFuser` serves one call of
the model, and opens a `LazyRegion` for each marked function that is reached. `traces` caches the
work on fake tensors from call to call, and turns deferred calls into a `LazySchedule` that makes
them.
"""
