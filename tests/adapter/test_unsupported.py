"""What does not fit runs right, with one warning; and the user's model is followed, not changed."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama.modeling_llama import LlamaMLP

import graphsplit
from qwen4exp.bench.peer import cache_keyword
from tests.adapter.models import TOKENS, assert_close, check_generate, make, prompts
from tests.support import counting, warned, wave


def check_fallback(machine, model, cause, **settings):
    fast = machine.compile(model)
    with warned(cause) as messages, counting() as grown:
        for lengths in [(7, 4), (5,), (6, 9)]:
            check_generate(model, fast, prompts(model, *lengths), tokens=15, **settings)
    assert (len(messages), grown.compiles, grown.recordings) == (1, 0, 0)
    assert grown.fallbacks == grown.calls > 0
    return fast


def with_mlps(model, forward):
    kind = type("MLP", (LlamaMLP,), {"forward": lambda self, x: forward(LlamaMLP.forward(self, x))})
    for layer in model.model.layers:
        layer.mlp.__class__ = kind
    return model


def test_its_own_attention(wrapped):
    model = make("BloomForCausalLM", wrapped.device, **TOKENS, hidden_size=32, n_head=4)
    check_fallback(wrapped, model, "attention")


def test_an_attention_function_of_the_users(wrapped):
    def halved(*args, **kwargs):
        return sdpa_attention_forward(*args, **kwargs)[0] / 2, None

    transformers.AttentionInterface.register("halved", halved)
    model = make("Llama", wrapped.device, attn_implementation="halved")
    check_fallback(wrapped, model, "own attention function, 'halved'")


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x + x.mean(1, keepdim=True),
        lambda x: x + torch.arange(x.shape[1], device=x.device)[:, None],
    ],
)
def test_layers_that_mix_or_count_tokens(wrapped, change):
    check_fallback(wrapped, with_mlps(make("Llama", wrapped.device), change), "mixes tokens")


@pytest.mark.filterwarnings("ignore:not padding")
def test_a_layer_that_acts_otherwise_past_some_length(breakable):
    model = with_mlps(make("Llama", breakable.device), lambda x: x * 9 if x.shape[1] > 30 else x)
    fast = breakable.compile(model)
    assert check_generate(model, fast, prompts(model, 7, 4)).replays
    with warned("mixes tokens"):
        check_generate(model, fast, prompts(model, 12, 9, 11))


def test_a_split_op_of_the_users(wrapped):
    check_fallback(wrapped, with_mlps(make("Llama", wrapped.device), wave), "test::wave")


def test_dropout_in_training_mode(wrapped):
    model = make("GPT-2", wrapped.device).train()
    fast = check_fallback(wrapped, model, r"model\.eval\(\)")
    assert check_generate(model.eval(), fast, prompts(model, 5)).replays == 5


def test_an_unknown_argument_is_not_dropped(wrapped):
    model = make("Llama", wrapped.device)
    fast, inputs = wrapped.compile(model), prompts(model, 6)
    with warned("`is_causal`") as messages:
        got = [fast(**inputs, is_causal=False).logits for _ in range(3)]
    assert_close(got, [model(**inputs, is_causal=False).logits] * 3)
    assert not torch.allclose(got[0], fast(**inputs).logits, atol=0.1)
    assert len(messages) == 1


def test_a_cache_of_the_users_own_class(wrapped):
    class Doubling(transformers.DynamicCache):
        def update(self, keys, values, *args, **kwargs):
            return super().update(keys, 2 * values, *args, **kwargs)

    model = make("Llama", wrapped.device)
    fast, inputs = wrapped.compile(model), prompts(model, 6) | {"max_new_tokens": 5}
    with warned("Doubling"):
        got = fast.generate(**inputs, **{cache_keyword(model): Doubling()})
    assert got.equal(model.generate(**inputs, **{cache_keyword(model): Doubling()}))


def test_a_hook_sees_every_call_until_it_is_removed(wrapped):
    model, shapes = make("Llama", wrapped.device), []
    fast, inputs = wrapped.compile(model), prompts(model, 6, 4)
    for _ in range(3):
        check_generate(model, fast, inputs)
    hook = model.model.layers[1].mlp.register_forward_hook(lambda m, x, y: shapes.append(y.shape))
    with warned("layers.1.mlp` has a forward hook"):
        fast.generate(**inputs, max_new_tokens=3)
    assert shapes == [(2, 6, 32), (2, 1, 32), (2, 1, 32)]
    hook.remove()
    assert check_generate(model, fast, inputs).replays == 8


def test_a_replaced_forward(wrapped):
    model = make("Llama", wrapped.device)
    model.forward = model.forward
    check_fallback(wrapped, model, "`forward` has been replaced")


def test_the_wrapper_follows_changes_to_the_model(wrapped):
    model = make("Mistral", wrapped.device)
    fast, inputs, layers = wrapped.compile(model), prompts(model, 9, 4), model.model.layers
    other = make("Mistral", wrapped.device)
    for change in [
        lambda: None,
        lambda: setattr(layers[0].self_attn, "scaling", 1.0),
        lambda: setattr(model.config, "sliding_window", 3),
        lambda: setattr(layers[1], "mlp", other.model.layers[1].mlp),
        lambda: model.load_state_dict(make("Mistral", wrapped.device).state_dict(), assign=True),
        lambda: setattr(model, "model", other.model),
    ]:
        change()
        assert check_generate(model, fast, inputs).replays >= 5


def test_the_model_stays_as_it_was(wrapped):
    def state():
        attributes = [{*vars(module)} for module in model.modules()]
        return attributes, copy.deepcopy(vars(model.config)), [*map(type, model.modules())]

    model = make("Qwen3-Next", wrapped.device)
    inputs = prompts(model, 5, 3) | {"max_new_tokens": 5}
    wanted, before, seed = model.generate(**inputs), state(), torch.get_rng_state()
    fast = wrapped.compile(model)
    assert fast.generate(**inputs).equal(wanted)
    assert state() == before
    assert torch.get_rng_state().equal(seed)
    with counting() as grown:
        model.generate(**inputs)
    assert grown.calls == 0
    assert pickle.loads(pickle.dumps(fast)).generate(**inputs).equal(wanted)


def test_explain_shows_the_cuts(wrapped):
    model = make("Qwen3.5", wrapped.device)
    report = graphsplit.explain(wrapped.compile(model), **prompts(model, 5, 3))
    cuts = [point.op.removeprefix("graphsplit::") for point in report.split_points]
    assert (cuts, report.uncaptured) == (["causal_conv1d", "gated_delta_rule", "attention"], [])


def test_other_models_do_not_import_the_adapter():
    code = (
        "import sys, torch, graphsplit; graphsplit.wrap(torch.nn.Linear(2, 2), 'breakable');"
        "assert not {'transformers', 'graphsplit.transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


class Steering(torch.nn.Module):
    """Once it has a strength, it acts on each row's last token."""

    def __init__(self, inner, strength):
        super().__init__()
        self.inner, self.strength = inner, strength

    def forward(self, x):
        x = self.inner(x)
        if self.strength:
            x[:, -1] += self.strength
        return x


@pytest.mark.parametrize("way", ["child", "attribute", "forward", "class", "global hook"])
def test_a_late_change_is_tried_again(wrapped, way, request):
    model = make("Llama", wrapped.device)
    mlp = model.model.layers[0].mlp
    mlp.up_proj = Steering(mlp.up_proj, 0)
    fast, steer = wrapped.compile(model), Steering(torch.nn.Identity(), 3)
    assert check_generate(model, fast, prompts(model, 7, 4)).replays
    if way == "child":
        mlp.down_proj = Steering(mlp.down_proj, 3)
    elif way == "attribute":
        mlp.up_proj.strength = 3
    elif way == "forward":
        mlp.forward = lambda x: steer(LlamaMLP.forward(mlp, x))
    elif way == "class":
        with_mlps(model, steer)
    else:
        register = torch.nn.modules.module.register_module_forward_hook
        request.addfinalizer(register(lambda m, x, y: steer(y) if m is mlp else None).remove)
    with warned("mixes tokens|forward hook"):
        check_generate(model, fast, prompts(model, 7, 4))


def test_a_layer_that_keeps_its_input(wrapped):
    class Keeping(LlamaMLP):
        def forward(self, x):
            self.kept = x
            return super().forward(x)

    model = make("Llama", wrapped.device)
    (mlp := model.model.layers[0].mlp).__class__ = Keeping
    check_fallback(wrapped, model, "change their own attributes")
    assert mlp.kept.shape == (2, 1, 32)


def test_a_cache_of_another_batch_size_is_refused(breakable):
    model = make("Llama", breakable.device)
    inputs = prompts(model, 6, 6)
    cache = model(inputs["input_ids"][:1, :5])[cache_keyword(model)]
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        breakable.compile(model).generate(
            **inputs, **{cache_keyword(model): cache}, max_new_tokens=3
        )
