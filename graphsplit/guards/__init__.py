"""Guard the Python state that a graph would freeze: turn it into a key, and notice changes.

`flatten` walks a value for a key and a list of tensors. A `guard_set` is the same walk with one
guard for each item, so that it can be checked, diffed or restored. `rebuild` makes copies.

The model and its arguments are walked before a call. Other state is found in a warm-up run: the
`tracer` sees each frame, a `read_set` follows the names in its `bytecode`, and `outside_state`
guards what they lead to. `mutations` decides whether a change during that run rules out a replay.
"""
