"""Cut Dynamo's graph into a program of pieces and eager calls. Nothing here needs a GPU.

`split.partition_graph` is the entry. It works on a copy, which goes through `normalize`, the fusion
passes, `roles`, `padding` and `builder` in that order.
"""
