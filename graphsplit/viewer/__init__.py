"""`graphsplit view`. Nothing here imports torch, which takes seconds to load."""
