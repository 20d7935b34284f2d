"""Our GDN op beside flash-linear-attention's kernels for the same conv, delta rule and gated norm.

Both replay as CUDA graphs over the states of 36 layers, which no cache holds. The peer gets each
stage's inputs contiguous and its states in order, so it pays for no copy and no gather. The faster
of its two state layouts counts.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import graphsplit
from benchmarks.cases import Alone
from qwen4exp.bench.timers import median_ms
from qwen4exp.ops.batch import Batch
from qwen4exp.ops.delta import delta_prefills
from qwen4exp.ops.gdn import gdn_triton

LAYERS, HEADS, KEY_HEADS, DIM, TAPS = 36, 48, 16, 128, 4
WIDTHS = KEY_HEADS * DIM, KEY_HEADS * DIM, HEADS * DIM
CASES = {
    "decode of 1": (1, 1),
    "decode of 16": (16, 1),
    "prefill of 1,024": (1, 1024),
    "prefill of 4,096": (1, 4096),
}
MAX_RELATIVE_ERROR = 0.02
CUDA = torch.device("cuda")


def compare(alone: Alone, requests: int, length: int) -> dict[str, float]:
    """In microseconds for one layer."""
    from fla.modules.causal_conv1d.ops import causal_conv1d, causal_conv1d_update
    from fla.modules.norm.fused_norm_gate import rms_norm_gated
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.gated_delta_rule.fused_recurrent import fused_recurrent_gated_delta_rule_fwd

    torch.manual_seed(0)
    tokens = requests * length
    qkv, z, (a, b) = (
        _random(tokens, sum(WIDTHS)),
        _random(tokens, HEADS, DIM),
        _random(2, tokens, HEADS),
    )
    conv, (a_log, dt_bias), norm = _random(TAPS, sum(WIDTHS)).T / 2, _random(2, HEADS), _random(DIM)
    states = torch.randn(LAYERS, requests, HEADS, DIM, DIM, device=CUDA)
    rings = _random(LAYERS, requests, TAPS, sum(WIDTHS)).zero_()
    caches, peer_conv = rings.mT.contiguous(), conv.contiguous()

    def ours(layer: int) -> Tensor:
        weights = conv[:, None], a_log, dt_bias, norm
        kept, out = (rings[layer], states[layer], None), z.new_empty(z.shape)
        gdn_triton(qkv, z, a, b, *weights, *kept, out, "sigmoid", 1e-6)
        return out

    def convolve(layer: int) -> Tensor:
        if length == 1:
            return causal_conv1d_update(qkv, caches[layer], weight=peer_conv, activation="silu")[0]
        return causal_conv1d(qkv[None], peer_conv, output_final_state=True, activation="silu")[0]

    parts = convolve(0).view(requests, length, -1).split(WIDTHS, -1)
    q, k, v = (part.unflatten(2, (-1, DIM)).contiguous() for part in parts)
    rule = functools.partial(
        chunk_gated_delta_rule if length > 1 else fused_recurrent_gated_delta_rule_fwd,
        q=q,
        k=k,
        v=v,
        g=a.view(v.shape[:3]),
        beta=b.view(v.shape[:3]),
        A_log=a_log.float(),
        dt_bias=dt_bias.float(),
        output_final_state=True,
        scale=DIM**-0.5,
        use_qk_l2norm_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        **{"use_gate_in_kernel" if length > 1 else "inplace_final_state": True},
    )
    peer_states = {False: states.clone(), True: states.mT.contiguous()}

    def delta_rule(transposed: bool, layer: int) -> Tensor:
        return rule(initial_state=peer_states[transposed][layer], state_v_first=transposed)[0]

    def theirs(transposed: bool, layer: int) -> Tensor:
        convolve(layer)
        return rms_norm_gated(delta_rule(transposed, layer).view(z.shape), z, norm, None, "sigmoid")

    with graphsplit.metadata(**_batch(requests, length).as_metadata()):
        got = ours(0).float()
        for transposed in peer_states:
            error = float((theirs(transposed, 0) - got).norm() / got.norm())
            if not error <= MAX_RELATIVE_ERROR:
                raise RuntimeError(f"the two differ by {error:.3f}")
        graphs = {"ours": [_captured(ours)]}
        for name, step in {"peer": theirs, "peer's delta rule alone": delta_rule}.items():
            graphs[name] = [_captured(functools.partial(step, each)) for each in peer_states]
    with alone():
        return {
            name: 1e3 * min(median_ms(graph.replay, CUDA, calls=10) for graph in each) / LAYERS
            for name, each in graphs.items()
        }


def delta_rule(alone: Alone, length: int) -> dict[str, float]:
    """Our solve and scan alone, for one layer. This needs no peer."""
    qkv, (a, b) = _random(length, sum(WIDTHS)) * DIM**-0.5, _random(2, length, HEADS)
    a_log, dt_bias = _random(2, HEADS)
    states, out = _random(LAYERS, 1, HEADS, DIM, DIM).float(), _random(length, HEADS, DIM)
    gates, batch = (a, b, a_log, dt_bias), _batch(1, length)
    graph = _captured(
        lambda layer: delta_prefills(qkv, KEY_HEADS, gates, states[layer], out, batch)
    )
    with alone():
        return {"µs": 1e3 * median_ms(graph.replay, CUDA, calls=10) / LAYERS}


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, device=CUDA, dtype=torch.bfloat16)


def _batch(requests: int, length: int) -> Batch:
    """No request starts here, so each reads its state."""
    rows = torch.arange(requests * length, dtype=torch.int32, device=CUDA)
    starts = rows.new_tensor([requests] if length == 1 else [0, length])
    return Batch(rows // length, rows % length + 8, rows[None], starts, length * (length > 1))


def _captured(step: Callable[[int], Any]) -> torch.cuda.CUDAGraph:
    step(0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for layer in range(LAYERS):
            step(layer)
    return graph
