"""Record a function once as a tape of graph replays and eager calls, and replay it.

Nothing here knows about Dynamo, FX or Inductor.
"""
