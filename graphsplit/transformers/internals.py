"""The private names of transformers and `nn.Module` that the adapter reads."""

import copy
import inspect
from typing import Any

from torch import Tensor, nn
from transformers import GenerationMixin

CHILDREN = "_modules"
_ATTENTION, _EXPERTS = "_attn_implementation_internal", "_experts_implementation_internal"


def attention_name(config: Any) -> str:
    return config._attn_implementation or "eager"


def experts_name(config: Any) -> str:
    return config._experts_implementation or "eager"


def config_with(config: Any, name: str) -> Any:
    """Return a copy that selects this attention and experts implementation.

    Sub-configs keep their own.
    """
    copied = copy.copy(config)
    vars(copied).update({_ATTENTION: name, _EXPERTS: name})
    return copied


def differ_in_experts_only(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Whether two configs' attributes are equal but for the experts implementation.

    Before transformers 5.27, `generate` switches that setting back and forth.
    """
    return first | {_EXPERTS: None} == second | {_EXPERTS: None}


def names_in_forward(module: nn.Module) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code.co_names if code else ()


def selects_attention(module: nn.Module) -> bool:
    return "_attn_implementation" in names_in_forward(module)


def is_split_over_ranks(experts: nn.Module) -> bool:
    return getattr(experts, "_is_expert_parallel", False)


def activate(experts: Any, projected: Tensor) -> Tensor:
    return experts._apply_gate(projected) if experts.has_gate else experts.act_fn(projected)


def normalise(experts: Any, results: Tensor, choices: Tensor) -> Tensor:
    if getattr(experts, "has_post_expert_norm", False):
        return experts._apply_post_expert_norm(results, choices)
    return results


def prefill(model: Any, ids: Tensor, settings: Any, model_kwargs: dict[str, Any]) -> Any:
    return model._prefill(ids, settings, model_kwargs)


def kwargs_after(model: Any, outputs: Any, model_kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `generate` with the masks and positions of one more token."""
    is_seq2seq = model.config.is_encoder_decoder
    return model._update_model_kwargs_for_generation(
        outputs, model_kwargs, is_encoder_decoder=is_seq2seq
    )


def prepares_steps_as_usual(model: Any) -> bool:
    """Whether the model leaves the arguments of its decode steps to transformers' own methods."""
    names = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"
    return all(
        getattr(getattr(model, name), "__func__", None) is getattr(GenerationMixin, name)
        for name in names
    )


def pad_token_of(settings: Any) -> Tensor:
    return settings._pad_token_tensor


def is_users_cache(cache: Any) -> bool:
    return getattr(cache, "_is_user_defined", False)


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def set_children(module: nn.Module, children: dict[str, Any]) -> None:
    vars(module)[CHILDREN] = children


def global_hook_tables() -> list[dict[int, Any]]:
    return [nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks]


def has_replaced_call(module: nn.Module) -> bool:
    """Whether the module's call is replaced, as `module.compile()` and accelerate's hooks do.

    The replacement is bound to `module`.
    """
    return "forward" in vars(module) or module._compiled_call_impl is not None
