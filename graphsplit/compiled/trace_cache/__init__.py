"""Store Dynamo's trace of a frame and its split program, so that the next process skips both.

This part is optional. Only `backend` calls it, it turns itself off on an untested release of torch,
and without it a process still reuses Inductor's code from the piece cache.

`frames` loads and saves entries. `portable_guards` decides whether an entry is valid in this
process, and `pickling` refuses to store what could mean something else there.
"""
