"""The adapter for sentence-transformers. It wraps each model of transformers inside.

Tokenizing, pooling and scoring stay that library's own Python. Pooling is launched while the
transformer's graph runs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

import graphsplit
from graphsplit.adapters import Adapter, AdapterHost, Report, warm_up_sizes
from graphsplit.transformers import internals
from graphsplit.transformers.errors import ExplainedError
from graphsplit.transformers.proxy import Path, proxy_of


def adapt_sentence_model(model: nn.Module, host: AdapterHost) -> Adapter | None:
    """Return an adapter if `model` is of a class of sentence-transformers, or else None."""
    packages = (kind.__module__.partition(".")[0] for kind in type(model).__mro__)
    return _SentenceAdapter(model, host) if "sentence_transformers" in packages else None


class _SentenceAdapter(Adapter):
    def __init__(self, model: Any, host: AdapterHost) -> None:
        self._model, self._host = model, host
        self._modules: list[tuple[Path, nn.Module]] = []
        self._wrappers: dict[nn.Module, Any] = {}
        self._refresh()

    def _refresh(self) -> None:
        """Rebuild the proxy if the user has added, removed or replaced a module."""
        if (modules := [*_down_to_transformers(self._model, ())]) == self._modules:
            return
        mode, options = self._host.mode, self._host.options
        inner = {path: x for path, x in modules if isinstance(x, PreTrainedModel)}
        self._wrappers = {
            x: self._wrappers[x] if x in self._wrappers else graphsplit.wrap(x, mode, **options)
            for x in inner.values()
        }
        self._paths = {path: self._wrappers[x] for path, x in inner.items()}
        self._proxy = self._proxy_with(lambda wrapper: wrapper.forward)
        self._modules = modules

    def _proxy_with(self, forward_of: Callable[[Any], Callable[..., Any]]) -> Any:
        forwards = {path: forward_of(wrapper) for path, wrapper in self._paths.items()}
        return proxy_of(self._model, forwards) if forwards else self._model

    @property
    def model(self) -> Any:
        return self._proxy

    def takes(self, args: Any, kwargs: Any) -> bool:
        self._refresh()
        return True

    @property
    def warm_up_sizes(self) -> Sequence[tuple[int, ...]]:
        self._refresh()
        sizes = warm_up_sizes(next(iter(self._wrappers.values()), None))
        # Longer texts are truncated, so one bucket past this length is the last that they meet.
        longest = self._model.max_seq_length or 0
        last = min((size[-1] for size in sizes if size[-1] >= longest > 0), default=None)
        return [size for size in sizes if last is None or len(size) == 1 or size[-1] <= last]

    def warm_up_step(self, *counts: int) -> None:
        """Run a batch with the features that `encode` makes, each a repeat of its first token."""
        shape, device = counts if len(counts) > 1 else (1, *counts), self._model.device
        with torch.inference_mode():
            features = dict(self._model.preprocess(["a"]))
            for name, value in features.items():
                if isinstance(value, Tensor) and value.dim() == 2:
                    features[name] = value[:, :1].to(device).repeat(shape)
            self._model.eval()
            self._proxy(features)

    def explain(self, args: Any, kwargs: Any) -> Report:
        """Explain the first call of a transformer. The arguments are features, or texts."""
        found: list[Report] = []

        def explaining(wrapper: Any) -> Callable[..., Any]:
            def forward(*args: Any, **kwargs: Any) -> Any:
                found.append(graphsplit.explain(wrapper, *args, **kwargs))
                raise ExplainedError

            return forward

        call = self._proxy_with(explaining)
        if args and isinstance(args[0], str | list | tuple):
            call = call.predict if hasattr(call, "predict") else call.encode
        with suppress(ExplainedError):
            call(*args, **kwargs)
        return found[0] if found else Report([], [], 0)

    def drop_recordings(self) -> None:
        for wrapper in self._wrappers.values():
            graphsplit.drop_recordings(wrapper)


def _down_to_transformers(module: nn.Module, path: Path) -> Iterator[tuple[Path, nn.Module]]:
    """Yield each module with its path, but none inside a model of transformers."""
    yield path, module
    if not isinstance(module, PreTrainedModel):
        for name, child in internals.children_of(module).items():
            if child is not None:
                yield from _down_to_transformers(child, (*path, name))
