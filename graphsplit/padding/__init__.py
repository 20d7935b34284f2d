"""Run a call at its bucket, the next capture size up, so that one tape serves many token counts.

Padding rows follow the real ones. `rules` shows, op by op on symbolic shapes, that they stay
apart. The result is a `plan`, which says how to take them off for op bodies and for the caller.
"""
