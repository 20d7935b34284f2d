"""Tell of what was split, compiled and recorded: in `explain`'s `report`, or in a dump.

A dump is for `graphsplit view`; see docs/debugging.md. `files` has the format, and `sections` the
lines that both modes write. Each mode's `dump` adds its own. A dump never changes what a call does,
and no failure to write one reaches the caller.
"""
