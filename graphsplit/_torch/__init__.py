"""Every private name of torch that graphsplit uses, in one place to check against each release.

This file is an index, so that a use reads `_torch.name`. The few users of `frames`, `traces` and
`inductor` import from those modules. Dynamo and Inductor take seconds to load, so they are imported
on first use. By either route, a name that torch lacks raises a GraphsplitError: see `releases`.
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
    from graphsplit._torch.backends import (
        attention_bias,
        attention_choices,
        attention_without_cudnn,
        enabled_attention_backends,
        left_padded_attention,
        precision_choices,
        settle_attention_order,
    )
    from graphsplit._torch.cuda import (
        allocating_in_pool,
        current_stream_id,
        free_blas_workspaces,
        is_stream_capturing,
        keep_gpu_busy,
        stop_allocating_in_pool,
    )
    from graphsplit._torch.dispatch import (
        CHECK_LINALG_ERRORS,
        READ_SCALAR,
        UnguardedDispatchMode,
        active_modes,
        call_composite,
        call_past_function_modes,
        custom_op_run_by,
        decomposition,
        default_device_of,
        fake_function,
        is_composite,
        is_opaque,
        kernel_tables,
        overload_of,
        packet_name,
        python_kernel,
        registered_op_names,
        schema_of,
        thread_state,
        without_function_modes,
        without_modes,
    )
    from graphsplit._torch.dynamo import (
        backend_fake_mode,
        break_graph,
        code_being_compiled,
        compiled_version_count,
        enclosing_call,
        ends_in_graph_break,
        forget_compiled,
        frame_compiler,
        function_compiled_by,
        is_assumed_constant,
        is_compiled_call,
        is_module_state,
        is_rewritten,
        is_subclass_input,
        is_wrapped_float,
        leave_frame_uncompiled,
        mark_dynamic,
        misses_new_classes,
        never_compile,
        no_recompile_limit,
        origin_of,
        separate_symbols,
        sets_seeds,
        state_change,
        triton_constants,
        triton_writes,
        uncompiled,
    )
    from graphsplit._torch.fakes import (
        below_autograd,
        copy_with_fake_tensors,
        fake_execution,
        fake_has_dynamic_size,
        fake_view,
        guard_count,
        is_plain_fake,
        let_attention_ask,
        new_fake,
        new_size,
        new_unbacked_size,
        refusing_guards,
        running_node,
        size_guards,
        sizes_from_data,
        symbolic_mode,
        unguarded_sizes,
        with_known_sizes,
        without_guards,
        without_logs,
    )
    from graphsplit._torch.inlining import (
        ObjectInput,
        TracedCall,
        Tracer,
        dynamo_would_inline,
        intercept_calls,
    )
    from graphsplit._torch.tensors import (
        MODULE_BOOKKEEPING,
        alias_of,
        base_of,
        copy_together,
        dict_version,
        global_hook_tables,
        has_forward_hooks,
        hollow_like,
        hook_tables,
        is_buffer_table,
        is_hook_table,
        is_marked_static,
        is_tensor_mark,
        layout_check,
        module_tables,
        storage_id,
        storage_use_count,
        turn_into,
        unowned_storage,
        with_bits_of,
        write_count,
    )
    from graphsplit._torch.trace_reads import TraceReads, follow_reads, restart_trace, was_size_read

for _namespace in (globals(), vars(frames), vars(inductor), vars(traces)):
    releases.report_missing_names_in(_namespace)
