"""See what code does while it runs, for real or on fake tensors.

There are two ways in: `intercepting` for torch's functions and ops, and `diverting` for Python
functions. On them, `watcher` follows real code into a graph, where `checks` reports its `hazards`
and `sightings` notes what it touches. `effects` asks the same of an FX node.
"""
