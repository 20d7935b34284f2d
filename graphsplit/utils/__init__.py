"""Facts about tensors, Python values, ops and FX nodes. Nothing here knows of capture or modes.

Values: `nesting` walks tuples, lists and dicts, and `holders` any object. `contents` makes a key of
what it finds, `tracking` tells what has changed since, and `snapshots` does so quickly for modules.
Calls: `targets` identifies an op, `bodies` finds its Python, and `arguments` holds its arguments.
"""
