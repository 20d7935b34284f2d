"""The names that a pass is written against. See docs/passes.md."""

from graphsplit.declarations.registry import declared_epilogues
from graphsplit.fusing.epilogues import Epilogue
from graphsplit.fusing.rewriting import OpCall, Rewriting
from graphsplit.fusing.spellings import usual_name

__all__ = ["Epilogue", "OpCall", "Rewriting", "declared_epilogues", "usual_name"]
