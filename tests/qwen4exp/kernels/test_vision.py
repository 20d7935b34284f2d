"""The vision tower's attention."""

import pytest
import torch

import graphsplit
from qwen4exp.model.vision import places_of
from qwen4exp.ops.vision_attention import vision_attention_reference, vision_attention_triton


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize(("patches", "dim"), [(4, 72), (1, 12), (9, 64)])
def test_vision_attention(case, patches, dim, is_padded, monkeypatch):
    """Tiles lie inside an image, and across several. Padding rows hold NaN and wild bounds."""
    grids = case.pick([(1, 1), (3, 50 // patches), (1, 3)], [(1, 1), (34, 60), (3, 5), (14, 14)])
    bounds, heads = places_of(grids)[:, 4:].to(case.device), case.pick(3, 16)
    real = len(bounds)
    qkv = case.random(real + 3 * is_padded, patches, 3, heads, dim, scale=1.5)
    angles = torch.rand(len(qkv), patches, dim // 2, device=case.device) * 9
    cos_sin = torch.cat([angles.cos(), angles.sin()], 2)
    if is_padded:
        qkv[real:], bounds = torch.nan, torch.cat([bounds, bounds.new_full((3, 2), 10**8)])
        monkeypatch.setattr(graphsplit, "token_count", lambda: bounds.new_tensor(real))

    def reference(qkv, cos_sin, bounds):
        return vision_attention_reference(qkv[:real], cos_sin[:real], bounds[:real])

    case.check(reference, vision_attention_triton, qkv, cos_sin, bounds, rows=slice(real))
