"""One line, with default options, on each kind of model."""

import pytest
import torch
import transformers

import graphsplit
from tests.adapter.models import MODELS, check_generate, make, prompts


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_generate_replays_and_gives_eagers_results(wrapped, name):
    model = make(name, wrapped.device)
    fast = wrapped.compile(model)
    for lengths in [(7, 4), (5, 8), (6, 7)]:
        check_generate(model, fast, prompts(model, *lengths))
    with graphsplit.testing.assert_steady():
        grown = check_generate(model, fast, prompts(model, 6, 2), tokens=12)
    assert grown.replays == grown.calls >= 12
    check_generate(model, fast, prompts(model, 3, 5), num_beams=2, tokens=5)


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_rope_that_follows_the_length(wrapped, kind):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0}
    if kind == "longrope":
        factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
        rope |= factors | {"original_max_position_embeddings": 10}
    model = make("Llama", wrapped.device, rope_parameters=rope, max_position_embeddings=10)
    fast = wrapped.compile(model)
    grown = [check_generate(model, fast, prompts(model, n, 3)) for n in (6, 7, 5, 8)][-1]
    assert grown.replays == grown.calls


@pytest.mark.parametrize("family", ["Qwen3_5", "Gemma3"])
def test_a_model_that_also_takes_images(wrapped, family):
    model_class = getattr(transformers, f"{family}ForConditionalGeneration")
    vision = {"hidden_size": 16, "intermediate_size": 16}
    if family == "Gemma3":
        vision |= {
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 8,
            "patch_size": 4,
        }
        own = {"mm_tokens_per_image": 4, "image_token_index": 2}
        image = {"pixel_values": torch.randn(1, 3, 8, 8)}
    else:
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "patch_size": 2}
        own = {"image_token_id": 2}
        image = {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    text = MODELS[family.replace("_", ".")][1]
    config = model_class.config_class(text_config=text, vision_config=vision, **own)
    model = model_class(config).to(wrapped.device).eval()
    fast, inputs = wrapped.compile(model), prompts(model, 9)
    inputs["input_ids"][0, 2:6] = 2
    image["token_type_ids" if family == "Gemma3" else "mm_token_type_ids"] = (
        inputs["input_ids"] == 2
    ).long()
    inputs |= {name: tensor.to(wrapped.device) for name, tensor in image.items()}
    grown = [check_generate(model, fast, inputs) for _ in range(4)][-1]
    assert grown.replays == grown.calls == 8
