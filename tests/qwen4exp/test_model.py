"""The model against transformers, in float32, with every parameter random."""

import pytest
import torch

import graphsplit
from qwen4exp import Prompt
from qwen4exp.model.model import Qwen4Exp
from qwen4exp.model.presets import config_from
from qwen4exp.model.state import StateLayout, StatePool
from qwen4exp.ops.batch import Batch
from qwen4exp.ops.mailbox import new_mailbox
from qwen4exp.ops.router import route
from tests.qwen4exp.support import (
    ODD_SIZES,
    OFFICIAL_CONFIG,
    TINY,
    assert_rows_close,
    decoded,
    ids_of,
    load,
    make_oracle,
    oracle_logits,
    tiny,
)

STEPS = 32


def check_parity(oracle, llm, length):
    ids, logits = decoded(llm, Prompt(ids_of(length)), STEPS)
    assert len(ids) == length + STEPS
    assert_rows_close(logits, oracle_logits(oracle, ids))


@pytest.mark.parametrize("length", [1, 9, 64, 203])
def test_prefill_and_decode(oracle, saved, device, length):
    """The budget is 16 tokens."""
    check_parity(oracle, load(saved, device), length)


VARIANTS = {
    "below the budget throughout": {"indexer_budget": 128},
    "other gates": {"output_gate_type": None, "norm_topk_prob": False, "rms_norm_eps": 1e-2},
    "tied head": {"tie_word_embeddings": True},
    "two PLE layers": {"ple_layer_ids": [1, 3], "seed": 5, "eos_token_id": [1, 9]},
    "no PLE, mostly QSA": {
        "ple_layer_ids": [],
        "layer_types": ["full_attention"] * 3 + ["linear_attention"],
    },
    "odd sizes": ODD_SIZES,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize("more", [{}, {"attention_factor": 1.5, "beta_fast": 2, "beta_slow": 0.1}])
def test_yarn_past_the_original_length(saved, device, more):
    oracle = make_oracle(rope_parameters=TINY["rope_parameters"] | YARN | more)
    overrides = {"text_config": {"rope_parameters": YARN | more}}
    check_parity(oracle, load(saved, device, hf_overrides=overrides), 70)


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_configs(tmp_path, device, variant):
    oracle = make_oracle(**VARIANTS[variant])
    oracle.save_pretrained(tmp_path)
    check_parity(oracle, load(tmp_path, device, max_num_batched_tokens=37), 70)


@pytest.mark.parametrize("sections", [[3, 3, 2], [6, 1, 1]])
@pytest.mark.parametrize("chunk", [7, 256])
def test_embeddings_at_three_axis_positions(tmp_path, device, chunk, sections):
    oracle = make_oracle(rope_parameters=TINY["rope_parameters"] | {"mrope_section": sections})
    oracle.save_pretrained(tmp_path)
    length = 90
    embeddings, positions = torch.randn(length, 64), torch.randint(500, (3, length))
    llm = load(tmp_path, device, max_num_batched_tokens=chunk)
    ids, logits = decoded(llm, Prompt(ids_of(length), embeddings, positions), STEPS)

    ids = torch.tensor(ids)
    later = positions.max() + 1 + torch.arange(STEPS).expand(3, -1)
    wanted = oracle(
        inputs_embeds=torch.cat([embeddings, oracle.get_input_embeddings()(ids[length:])])[None],
        position_ids=torch.cat([positions, later], 1)[:, None],
        ple_input_ids=ids[None],
        use_cache=False,
    )
    assert_rows_close(logits, wanted.logits[0])


def test_ids_alone(oracle, saved):
    """The engine always passes embeddings."""
    engine, ids = load(saved)._engine, ids_of(40)
    indices = torch.arange(40, dtype=torch.int32)
    starts = indices.new_tensor([0, 40])
    batch = Batch(torch.ones_like(indices), indices, indices[:2, None], starts, 40, 40)
    with graphsplit.metadata(**batch.as_metadata()):
        positions = indices[:, None].expand(-1, 3)
        _, hidden = engine.model(torch.tensor(ids), positions, engine.pool.layers)
    assert_rows_close(engine.model.logits(hidden), oracle_logits(oracle, ids))


@pytest.mark.parametrize("mode", ["compiled", "breakable"])
@pytest.mark.parametrize("name", ["tiny", "official"])
def test_split_points_and_fusions(graphsplit_pin, name, mode):
    config = config_from(OFFICIAL_CONFIG if name == "official" else name)
    meta = torch.device("meta")
    state = StatePool(StateLayout(config, torch.float32, torch.float32), 1, 1, meta).layers
    ids = torch.zeros(5, dtype=torch.int32, device=meta)
    model = graphsplit.wrap(Qwen4Exp(config).to(meta), mode)
    graphsplit_pin(model, (ids, ids[:, None].repeat(1, 3), state), name=name)


def test_random_weights_follow_the_seed(device):
    def weights(**options):
        return dict(tiny(device, **options)._engine.model.named_parameters())

    first, again, other = weights(seed=3), weights(seed=3, dtype="bfloat16"), weights(seed=4)
    for name, weight in first.items():
        assert torch.equal(weight.bfloat16(), again[name])
        assert (weight != other[name]).all()


def test_router_ranks_in_float32():
    """In bfloat16, the probabilities of these eight logits would be equal."""
    logits = torch.tensor([[2, 0, 7, 1, 3, 6, 4, 5]]).bfloat16() / 2**14
    assert route(logits, torch.eye(8).bfloat16(), new_mailbox(8), 8, 2, True, 0, 8)[2].tolist() == [
        [2, 5]
    ]


def test_rotary_frequencies_stay_float32():
    full, half = (tiny(dtype=dtype)._engine.model.rotary for dtype in ("float32", "bfloat16"))
    positions = torch.full((1, 3), 200_000)
    assert torch.equal(half(positions, torch.float32), full(positions, torch.float32))
