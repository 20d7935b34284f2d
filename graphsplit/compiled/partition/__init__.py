"""Cut Dynamo's graph into a program of pieces and eager calls. Nothing here needs a GPU.

`split.split_graph` is the entry. It works on a copy, which passes through `regions`, `vetting`,
`rewrites`, the passes, `roles`, `tokens` and `grouping` in that order.
"""
