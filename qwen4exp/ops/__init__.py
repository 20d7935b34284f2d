"""The model's ops. Each has a plain torch reference, then Triton kernels, then their launcher.

A reference and its launcher share a signature. Launchers take any strides and never wait for the
device. No launch may depend on a token count in a way that makes Triton compile anew, except
through a table whose bounds are powers of two: those are the counts that the warm-up tries.
"""
