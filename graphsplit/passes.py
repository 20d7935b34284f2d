"""The names that a pass is written against. See docs/passes.md."""

from graphsplit.declarations.registry import declared_epilogues
from graphsplit.fusing.epilogues import Epilogue
from graphsplit.fusing.naming import usual_name
from graphsplit.fusing.rewriting import OpCall, Rewriting

__all__ = ["Epilogue", "OpCall", "Rewriting", "declared_epilogues", "usual_name"]
