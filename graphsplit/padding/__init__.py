"""Run a call at the next capture size up, so that one recording serves many token counts.

Padding rows follow the real ones. `rules` shows, op by op on symbolic shapes, that they stay
apart. `rows` takes them off again for op bodies and for the caller.
"""
