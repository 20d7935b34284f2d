"""Record a call once as a tape of graph replays and eager calls, and replay it.

Both modes give each call to a `driver`, which picks its bucket and its kind of graphs. The `runner`
then warms it up, records it or replays it. Nothing here knows about Dynamo, FX or Inductor.
"""
