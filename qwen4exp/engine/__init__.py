"""Continuous batching: just enough of a serving engine to drive the model."""
