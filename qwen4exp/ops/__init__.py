"""The model's ops. Each has a plain torch reference, then Triton kernels, then their launcher.

A reference and its launcher share a signature. Launchers take any strides and never wait for the
device. A token count may make Triton recompile only through a table whose bounds are powers of two,
since those are the counts that the warm-up runs. docs/kernels.md has the other rules.
"""
