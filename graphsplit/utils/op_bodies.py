"""Call a custom op's Python body directly. The dispatcher costs more than a graph replay."""

from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from graphsplit import _torch
from graphsplit.utils.nesting import tensors_in
from graphsplit.utils.targets import sole_overload

Converter = Callable[[Any], Any]

unchecked_bodies: "WeakKeyDictionary[Any, Callable[..., Any]]" = WeakKeyDictionary()
"""The user's function inside each split op's body, without the check for captured callers."""


def direct_body(function: Callable[..., Any], args: Any, kwargs: Any) -> Callable[..., Any]:
    """Return the body that `function` runs for arguments of these types, or else `function`."""
    op = sole_overload(function)
    devices = [tensor.device for tensor in tensors_in((args, kwargs))]
    if op is None or not devices:
        return function
    body = _torch.python_kernel(op, max(devices, key=lambda device: device.type != "cpu"))
    if body is None:
        return function

    # The dispatcher also converts arguments to the declared types: 1 to 1.0, a tuple to a list.
    declared = _torch.schema_of(op).arguments
    types: dict[Any, Any] = dict(enumerate(argument.real_type for argument in declared))
    types |= {argument.name: argument.real_type for argument in declared}
    converters: dict[Any, Converter] = {}
    for position, value in [*enumerate(args), *kwargs.items()]:
        try:
            if converter := _converter(types[position], value):
                converters[position] = converter
        except TypeError:
            return function
    if not converters:
        return body

    def converting(*args: Any, **kwargs: Any) -> Any:
        positional = list(args)
        for position, convert in converters.items():
            holder: Any = positional if isinstance(position, int) else kwargs
            holder[position] = convert(holder[position])
        return body(*positional, **kwargs)

    return converting


class DirectBodies:
    """A cache of `direct_body` for one run of a model, whose layers call the same ops."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Callable[..., Any]] = {}

    def of(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Callable[..., Any]:
        if sole_overload(function) is None:
            return function
        key: tuple[Any, ...] = function, *kwargs
        for value in (*args, *kwargs.values()):
            if isinstance(value, Tensor):
                key += (value.device,)
            elif isinstance(value, list | tuple):  # Its items count too.
                return direct_body(function, args, kwargs)
            else:
                key += (type(value),)
        if (body := self._known.get(key)) is None:
            body = self._known[key] = direct_body(function, args, kwargs)
        return body


_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "Tensor": (Tensor,),
    "int": (int,),
    "float": (float,),
    "bool": (bool,),
    "str": (str,),
    "number": (int, float),
    "Device": (torch.device,),
    "ScalarType": (torch.dtype,),
}


def _converter(declared: Any, value: Any) -> Converter | None:
    """Return a function that converts `value` to its declared type, or None if it has that type.

    Raise TypeError for the rarer conversions.
    """
    if isinstance(declared, torch.OptionalType):
        return None if value is None else _converter(declared.getElementType(), value)
    if isinstance(declared, torch.ListType) and isinstance(value, list | tuple):
        if any([_converter(declared.getElementType(), item) for item in value]):  # noqa: C419
            return lambda items: [float(item) for item in items]
        return None if isinstance(value, list) else list
    if isinstance(value, _PYTHON_TYPES.get(str(declared), ())):
        return None
    if isinstance(declared, torch.FloatType) and isinstance(value, int):
        return float
    raise TypeError(declared)
