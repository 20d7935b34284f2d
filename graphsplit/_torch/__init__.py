"""Every private name of torch's that graphsplit uses is in this package, to check each release by.

This file is an index, so that a use reads `_torch.name`. The few users of `frames` and `inductor`
import from those. Dynamo and Inductor are imported on first use: they take seconds to load.
Whatever is used by either route raises a GraphsplitError if torch lacks a name: see `releases`.
"""

# ruff: noqa: F401

from graphsplit._torch import releases
from graphsplit._torch.releases import advice_on_releases, is_newer_than_tested

with releases.reporting_missing_names():
    from torch._library.custom_ops import CustomOpDef
    from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
    from torch.utils._python_dispatch import TorchDispatchMode

    from graphsplit._torch import frames, inductor, traces
    from graphsplit._torch.attention import attention_without_cudnn, left_padded_attention
    from graphsplit._torch.cuda import (
        allocating_in_pool,
        current_stream_id,
        free_blas_workspaces,
        is_stream_capturing,
        keep_gpu_busy,
        stop_allocating_in_pool,
    )
    from graphsplit._torch.dynamo import (
        backend_fake_mode,
        break_graph,
        code_being_compiled,
        compiled_version_count,
        enclosing_call,
        forget_compiled,
        frame_compiler,
        function_compiled_by,
        is_assumed_constant,
        is_compiled_call,
        is_rewritten,
        leave_frame_uncompiled,
        mark_dynamic,
        misses_new_classes,
        never_compile,
        no_recompile_limit,
        sets_seeds,
        uncompiled,
    )
    from graphsplit._torch.fakes import (
        below_autograd,
        copy_with_fake_tensors,
        fake_execution,
        fake_has_dynamic_size,
        fake_view,
        is_plain_fake,
        new_fake,
    )
    from graphsplit._torch.graphs import (
        ends_in_graph_break,
        is_module_state,
        is_subclass_input,
        is_wrapped_float,
        origin_of,
        state_change,
        triton_constants,
        triton_writes,
    )
    from graphsplit._torch.inlining import TracedCall, Tracer, dynamo_would_inline, intercept_calls
    from graphsplit._torch.mode_stacks import (
        UnguardedDispatchMode,
        active_modes,
        default_device_of,
        thread_state,
        without_function_modes,
        without_modes,
    )
    from graphsplit._torch.modules import (
        MODULE_BOOKKEEPING,
        dict_version,
        global_hook_tables,
        has_forward_hooks,
        hook_tables,
        is_hook_table,
        module_tables,
    )
    from graphsplit._torch.ops import (
        CHECK_LINALG_ERRORS,
        READ_SCALAR,
        call_composite,
        call_past_function_modes,
        custom_op_run_by,
        decomposition,
        fake_function,
        is_composite,
        is_opaque,
        kernel_tables,
        overload_of,
        packet_name,
        python_kernel,
        registered_op_names,
        schema_of,
    )
    from graphsplit._torch.settings import (
        attention_choices,
        enabled_attention_backends,
        precision_choices,
        settle_attention_order,
    )
    from graphsplit._torch.sizes import (
        guard_count,
        new_size,
        refusing_guards,
        size_guards,
        symbolic_mode,
        with_known_sizes,
    )
    from graphsplit._torch.tensors import (
        alias_of,
        base_of,
        copy_together,
        hollow_like,
        is_marked_static,
        is_tensor_mark,
        layout_check,
        storage_id,
        storage_use_count,
        turn_into,
        unowned_storage,
        with_bits_of,
        write_count,
    )

for _namespace in (globals(), vars(frames), vars(inductor), vars(traces)):
    releases.report_missing_names_in(_namespace)
