"""What the user has asked for: of every model, of one model, and of one call.

`marks` fills the `registry`, which holds for the process. `options` are a model's, and `context` is
a call's. For both modes, `infer_outputs` learns what a split point returns if it is a plain
function.
"""
