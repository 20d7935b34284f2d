"""Show what was split, compiled and recorded: in the report of `explain`, or in a dump.

Both are made from `graphsplit.events`. A dump is for `graphsplit view`; see docs/debugging.md. It
never changes what a call does, and no failure to write one reaches the caller.
"""
