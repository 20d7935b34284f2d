"""What the user has asked for: of every model, of one model, and of one call.

`marking` fills the `registry`, which holds for the process. `options` are a model's, and `context`
is a call's. For both modes, `rehearsal` learns what a plain function that is a split point returns,
and `unmatched` warns of a split point that was never met.
"""
