"""Intercept Dynamo's compilation of each frame, to observe it or to supply a stored trace."""

import dataclasses
import functools
import inspect
import itertools
import re
from collections.abc import Callable
from contextlib import nullcontext, suppress
from types import CodeType
from typing import Any

from graphsplit._torch.dynamo import backend_and_options
from graphsplit._torch.module_state import following_module_state
from graphsplit._torch.releases import is_newer_than_tested
from graphsplit._torch.traces import (
    Trace,
    TraceLoader,
    collecting_unguarded,
    earlier_entries,
    export_trace,
)
from graphsplit.errors import GraphsplitError

# Every compilation needs these. The trace cache reads more, and just misses if they are gone.
_FRAME_PARAMETERS = {"code", "globals", "locals", "frame", "compiler_fn"}
_FRAME_PARAMETERS |= {"cache_entry", "hooks", "one_graph"}


class Frame:
    """A call for which Dynamo has no compiled code yet. Either `compile` or `adopt` provides it."""

    def __init__(self, compile_frame: Callable[..., Any], arguments: dict[str, Any]) -> None:
        self._compile, self._arguments = compile_frame, arguments
        self._output: Any = None
        self.loader = TraceLoader(arguments)
        self.code: CodeType = arguments["code"]
        self.locals: dict[str, Any] = arguments["locals"]
        self.globals: dict[str, Any] = arguments["globals"]
        self.backend, self.options = backend_and_options(arguments["compiler_fn"])
        self.breaks: list[tuple[str, Any]] = []
        """The reason and the stack of each graph break."""
        self.is_skipped = False
        """Whether `compile` raised an error after which Dynamo runs the frame uncompiled."""
        self.is_resumed = "torch_dynamo_resume_in" in self.code.co_name
        self.bytecode: CodeType | None = None
        self.trace: Trace | None = None
        """The portable trace. It is None after a graph break, or if it could not be exported."""
        self.unguarded: list[Any] = []
        """The traced code, and the classes and modules that were read with no source."""
        self._traced: set[tuple[str, int, str]] = set()

    def has_traced(self, code: CodeType) -> bool:
        return (code.co_filename, code.co_firstlineno, code.co_name) in self._traced

    @property
    def traced_names(self) -> set[str]:
        return {name for _, _, name in self._traced}

    @property
    def draws_python_randoms(self) -> bool:
        names = self.bytecode.co_names if self.bytecode else ()
        return any(name.startswith("__gen_rand_values") for name in names)

    def add_guard(self, result: Any, check: Callable[[Any], bool], failure: str) -> None:
        """Add `check`, which takes the frame's locals, to the result of `compile` or `adopt`."""
        result.guarded_code.guard_manager.root.add_lambda_guard(check, [failure], None)

    def skip(self) -> Any:
        """Return the result that makes Dynamo run the frame uncompiled, or None if `fullgraph`."""
        from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

        strategy = FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT)
        return None if self._arguments["one_graph"] else ConvertFrameReturn(strategy)

    @property
    def subject(self) -> Any:
        """The model that this frame calls if `in_own_frame` made it, or else the frame's code."""
        return self.locals["model"] if self.code.co_filename == __file__ else self.code

    @property
    def can_adopt(self) -> bool:
        """Whether `adopt` is allowed. The last try under the recompile limit is a real trace."""
        from torch._dynamo import config

        used = self._arguments["cache_size"].num_cache_entries_with_same_id_matched_objs
        return not used or (used + 1 < config.recompile_limit and not config.error_on_recompile)

    def recompile_reasons(self) -> list[str]:
        from torch._dynamo.guards import get_and_maybe_log_recompilation_reasons as reasons

        earlier, backend = earlier_entries(self._arguments), self._arguments["compiler_fn"]
        found = reasons(earlier, self._arguments["frame"], backend, True) if earlier else []
        return [re.sub(r"^\d+/\d+(_\d+)?: |(?s:  # .*)", "", reason) for reason in found]

    def note_backend_call(self) -> None:
        """Keep Dynamo's output graph, which can be reached only during the backend call."""
        from torch._dynamo.symbolic_convert import InstructionTranslator

        self._output = InstructionTranslator.current_tx().output

    def compile(self) -> Any:
        """Have Dynamo trace and compile the frame, and return its result."""
        from torch._dynamo.exc import Unsupported
        from torch._dynamo.utils import graph_break_reasons

        hooks, guards, known = self._arguments["hooks"], [], len(graph_break_reasons)
        self.bytecode, self._traced, self.breaks, self.is_skipped = None, set(), [], False
        # With the trace cache off, a name that only it needs must not stop a compilation.
        exports_trace = not is_newer_than_tested()

        def export(found: Any) -> None:
            guards.extend(found)
            if hooks.guard_export_fn is not None:
                hooks.guard_export_fn(found)

        try:
            exporting = dataclasses.replace(hooks, guard_export_fn=export)
            with (
                collecting_unguarded(self.unguarded) if exports_trace else nullcontext(),
                following_module_state(self.loader.value),
            ):
                result = self._compile(**self._arguments | {"hooks": exporting})
        except Unsupported as error:
            self.breaks = [(error.msg, error.real_stack or [])]
            self.is_skipped = not self._arguments["one_graph"]
            raise
        finally:
            output, self._output = self._output, None
            self.breaks += [(x.reason, x.user_stack) for x in graph_break_reasons[known:]]
        if output is not None:
            codes = output.tracing_context.traced_code
            self._traced = {(x.co_filename, x.co_firstlineno, x.co_name) for x in codes}
        if result.guarded_code is not None:
            self.bytecode = result.guarded_code.code
        elif reason := getattr(result, "skip_reason", None):
            self.breaks = self.breaks or [(reason, [])] * ("graph break" in reason.lower())
        is_whole = not (self.breaks or self.is_resumed)
        if exports_trace and is_whole and self.bytecode and guards and output:
            self.unguarded += output.tracing_context.traced_code
            # If this torch keeps its results elsewhere, the next process only starts cold.
            with suppress(GraphsplitError, AttributeError, KeyError, TypeError):
                self.trace = export_trace(self.code, self.bytecode, output, guards, self._traced)
        return result

    def compile_statically(self) -> Any:
        """Compile the frame with no symbolic sizes but those that the user has marked."""
        from torch._dynamo import config

        with config.patch(automatic_dynamic_shapes=False):
            return self.compile()

    def assume_traced(self, trace: Trace) -> None:
        """Describe the frame as if it had produced `trace`. Call `adopt` or `compile` next."""
        self.bytecode, self._traced = trace.bytecode, trace.traced

    def adopt(self, trace: Trace, guards: Any, function: Callable[..., Any]) -> Any:
        """Return what `compile` would, had it made `trace` and the backend returned `function`."""
        result = self.loader.cache_entry(trace, guards, function)
        self.bytecode = result.guarded_code.code
        return result


def intercept_frames(backend: Any, handle: Callable[[Frame], Any]) -> None:
    """From now on, let `handle` compile each frame that is meant for `backend`."""
    from torch._dynamo import convert_frame

    compile_frame = convert_frame._compile
    signature = inspect.signature(compile_frame)
    # Check before replacing it, since other backends compile through it too.
    if missing := _FRAME_PARAMETERS - signature.parameters.keys():
        raise AttributeError(f"Dynamo's `_compile` has no parameter {min(missing)!r}")

    @functools.wraps(compile_frame)
    def _compile(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        is_ours = backend_and_options(arguments["compiler_fn"])[0] is backend
        if not (is_ours and arguments.get("frame")):
            return compile_frame(*args, **kwargs)
        return handle(Frame(compile_frame, arguments))

    convert_frame._compile = _compile


def is_failure_on_fakes(error: BaseException) -> bool:
    """Whether tracing failed because an op could not run on fake tensors or symbolic sizes."""
    from torch._dynamo.exc import InternalTorchDynamoError, TorchRuntimeError

    return isinstance(error, TorchRuntimeError) or (
        isinstance(error, InternalTorchDynamoError) and "SymInt" in str(error)
    )


_frame_numbers = itertools.count()


def in_own_frame(model: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls `model` and has a code object of its own.

    Dynamo keeps its cache, its recompile limit and the sizes that it has seen per code object.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_name=f"call_{next(_frame_numbers)}")
    return call
