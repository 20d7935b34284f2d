"""Breakable mode: the forward pass is captured as it runs, and split points break the graph.

`model` flattens each call and hands it to the driver. In a warm-up run or a recording, the model's
Python runs under the `splitter`, which ends a graph at each of the `split_points`. `breaks` makes
the calls between graphs, and `outputs` rebuilds the model's output on each replay.

`padding_check` finds out on fake tensors whether the model can be padded, and `lazy` runs the
passes on functions that are marked as fusible.
"""
