"""Graphs without a compiler: the forward pass is captured as it runs, and split points break it.

`calls.Breakable` is the entry. It hands the runner a `forward.Forward` for each call of a `model`.
That runs under the `splitter`, which makes the `breaks`. With capture sizes, `padding_check` goes
first.
"""
