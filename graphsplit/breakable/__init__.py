"""Breakable mode: the forward pass is captured as it runs, and split points break the graph.

`model` flattens each call and hands it to the driver. In a warm-up run or a recording, the model's
Python runs under the `splitter`, which ends a graph at each of the `split_points`. `breaks` makes
the calls between graphs, and `outputs` rebuilds the model's output on each replay.

A `survey` of each warm-up run shows where automatic `cuts` are needed. If one later returns
something new, the call can `resume` without graphs.

`padding_check` makes the padding `plans` on fake tensors, and `lazy` runs the passes on functions
that are marked as fusible.
"""
