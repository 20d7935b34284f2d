"""One name for all spellings of a call, which differ between the modes too."""

from torch import fx

from graphsplit.base.nodes import name_of

_SPELLINGS = {
    "abs": "absolute",
    "add": "iadd radd",
    "clamp": "clip",
    "div": "divide itruediv true_divide truediv",
    "matmul": "mm",
    "mul": "imul multiply rmul",
    "neg": "negative",
    "pow": "ipow",
    "sigmoid": "expit special_expit",
    "sub": "isub rsub subtract",
}
_USUAL_NAMES = {other: name for name, others in _SPELLINGS.items() for other in others.split()}


def usual_name(node: fx.Node) -> str:
    """Such as "mul", for `a * b`, `torch.multiply(a, b)` and `a.mul_(b)`. Empty for no call."""
    if not node.op.startswith("call"):
        return ""
    if node.target is getattr:
        return str(node.args[1])
    name = name_of(node).partition(".")[0].strip("_")
    return _USUAL_NAMES.get(name, name)
