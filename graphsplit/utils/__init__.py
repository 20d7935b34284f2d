"""Helpers for tensors, Python values, ops and FX nodes. Nothing here knows of capture.

`tensors` deals with memory, `nesting` with nested arguments, and `nodes` with FX nodes. `targets`
identifies an op, and `op_bodies` finds its Python body. `global_modes` describes the grad and
autocast state, and `source` finds the user's line.
"""
