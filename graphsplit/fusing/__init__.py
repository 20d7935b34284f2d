"""What passes run on, in both modes. The passes themselves are in other packages.

`declarations` has the user's epilogues, `discovery` finds the passes, and `rewriting` is the graph
as they see it. Dynamo supplies that graph, or in breakable mode `fuser` does, for the
functions with `marks`: `deferring` puts off their calls, and `traces` remembers them.
"""
