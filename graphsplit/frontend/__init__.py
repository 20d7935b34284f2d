"""The public functions that take a whole model, in any mode: `wrap`, `warm_up` and `explain`."""
