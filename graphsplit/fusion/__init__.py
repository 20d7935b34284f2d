"""The machinery that passes run on, in both modes. The passes themselves are in other packages.

`discovery` finds the passes, `rewrite` runs them on an FX graph, and `epilogue` validates a
declared epilogue. Dynamo supplies the graph. In breakable mode, it is built from the torch calls of
each function that is marked `fusible`.
"""
