"""What passes run on, in both modes. The passes themselves are in other packages.

`discovery` finds the passes, `rewriting` is a graph as they see it, and `notes` what they did to
it. Dynamo supplies that graph, or `breakable.deferring` does, for the functions with `marks`.
"""
