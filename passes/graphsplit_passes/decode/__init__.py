"""The passes for steps of a few tokens, which are bound by reading weights and by launches.

`projection` and `experts` make each matrix product a launch of one kernel. `shared_input`, `norm`
and `pointwise` then give those launches more to do, and `rope` does the same for attention. Each
file has a pass's pattern, its reference and its part of the kernel. See docs/passes.md.
"""
