"""The names that a pass is written against. See docs/passes.md."""

from graphsplit.declarations.registry import declared_epilogues
from graphsplit.fusion.epilogue import Epilogue
from graphsplit.fusion.rewrite import OpCall, Rewriting, usual_name

__all__ = ["Epilogue", "OpCall", "Rewriting", "declared_epilogues", "usual_name"]
