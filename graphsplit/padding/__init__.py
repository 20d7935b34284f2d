"""Run a call at its bucket, the next capture size up, so that one tape serves many token counts.

Padding rows follow the real ones. `analysis` shows that they stay apart, op by op on symbolic
shapes, with the `rules` for each op and the token count's `symbols`. The result is a `plan`, which
says how to unpad values for op bodies and for the caller. `arguments` picks the tensors to pad.
`attention` masks padding keys.
"""
