"""Qwen4Exp (Qwen3.8-Flash-Next) on graphsplit. Only the names listed here are public."""

from qwen4exp.engine.prompts import Prompt
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.llm import LLM, Completion
from qwen4exp.media.local import MediaPrompt

__all__ = ["LLM", "Completion", "MediaPrompt", "Prompt", "Qwen4ExpError"]
