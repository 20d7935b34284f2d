"""Breakable mode: the forward pass is captured as it runs, and split points break the graph.

`model` flattens each call and hands it to the driver. In a warm-up run or a recording, the model's
Python runs under the `splitter`, which ends a graph at each of its `breaks`.
"""
