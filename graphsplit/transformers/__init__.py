"""The adapter that `graphsplit.wrap` gives a model of transformers. See docs/architecture.md."""

from graphsplit.transformers.adapter import adapt

__all__ = ["adapt"]
