import pytest
import torch

from qwen4exp import Qwen4ExpError
from qwen4exp.config import parse_config, read_config
from qwen4exp.engine.pool_size import step_tokens
from qwen4exp.model.state import StateLayout, StatePool
from qwen4exp.parallel import ranks
from qwen4exp.settings import Settings
from tests.qwen4exp.support import OFFICIAL_CONFIG, TINY, assert_rows_close, ids_of, tiny, tokens

ODD = {"num_hidden_layers": 8, "ple_layer_ids": [1, 2], "hidden_size": 48, "linear_key_head_dim": 7}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_two_views_overlap(device, dtype):
    pool = StatePool(
        StateLayout(parse_config(TINY | ODD), dtype, torch.float32), 3, 5, torch.device(device)
    )
    parts = [view for views in (*pool.layers, pool.sampler) for view in views.values()]
    blocks = [block.view(torch.uint8) for view in parts for block in view]
    assert len(blocks) == (6 * 2 + 2 * 1 + 2 * 2 + 2) * 4 + 2 * 2 * 6

    assert all(block.storage_offset() % 256 == 0 for block in blocks), "kernels count on it"

    pool.memory.zero_()
    for mark, block in enumerate(blocks, start=1):
        block.fill_(mark)
    # Counted in the pool's own memory, which also shows that each view lies in it.
    assert pool.memory.bincount()[1:].tolist() == [block.numel() for block in blocks]


def test_official_sizes():
    layout = StateLayout(read_config(OFFICIAL_CONFIG), torch.bfloat16, torch.float32)
    assert layout.page_bytes / layout.page_tokens == 25_344
    assert round(layout.slot_bytes / 1e6, 1) == 118.4, "115.7, spare rows, counts and biases"


def test_recurrent_state_is_float32_by_default():
    default, half = tiny(dtype="bfloat16"), tiny(recurrent_dtype="bfloat16")
    assert {name: view.dtype for name, view in default._engine.pool.layers[0].items()} == {
        "recurrent": torch.float32,
        "conv_ring": torch.bfloat16,
    }
    assert half._engine.pool.layers[0]["recurrent"].dtype == torch.bfloat16
    assert tokens(half, [ids_of(30)], 2) == tokens(tiny(), [ids_of(30)], 2)


@pytest.mark.parametrize("length", [1, 2, 50])
def test_reused_slot_starts_clean(device, length):
    used = tiny(device, max_num_seqs=1)
    tokens(used, [ids_of(200)])
    assert torch.equal(used.logits(ids_of(length)), tiny(device).logits(ids_of(length)))


@pytest.mark.parametrize("size", [250_000, 1_000_000, 3_000_000])
def test_sized_by_option(size):
    engine = tiny(pool_bytes=size, max_model_len=None)._engine
    assert size - engine.pool.layout.page_bytes < len(engine.pool.memory) <= size
    assert engine.max_len == engine.pool.pages * 64


def test_short_memory_is_shared_unless_a_length_was_asked_for():
    options = {"pool_bytes": 3_000_000, "max_num_seqs": 64}
    pool = tiny(max_model_len=None, **options)._engine.pool
    assert pool.slots == 1_500_000 // pool.layout.slot_bytes > 1
    longer = 64 * (pool.pages + 5)
    assert tiny(max_model_len=longer, **options).max_model_len == longer


def test_the_cache_fills_a_size_that_was_given_and_shortens_no_request():
    sizes = {"max_model_len": 64, "max_num_seqs": 1, "pool_bytes": 3_000_000}
    plain, caching = (tiny(enable_prefix_caching=x, **sizes)._engine.pool for x in (False, True))
    assert plain.pages == 1
    assert 3_000_000 - caching.layout.page_bytes < len(caching.memory) <= 3_000_000
    sizes["max_model_len"] = None
    assert tiny(**sizes).max_model_len == tiny(enable_prefix_caching=False, **sizes).max_model_len


def test_sized_from_free_memory(monkeypatch):
    def size(free):
        monkeypatch.setattr(ranks, "free_bytes", lambda device: free)
        return len(tiny(max_model_len=None)._engine.pool.memory)

    assert 0 < size(60_000_000) < size(80_000_000) < 80_000_000
    assert size(10**10) == size(10**11), (
        "it takes no more than its requests and their cache can use"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pool_bytes": 1000}, "has 1,000 bytes, but one request needs"),
        ({"pool_bytes": 250_000}, "max_model_len is 512, but the state pool holds 64 tokens"),
        ({"pool_bytes": 10**15, "max_num_seqs": 10**9}, "are free. Lower pool_bytes"),
        ({"max_num_batched_tokens": 10**8}, "workspace takes .* lower max_num_batched_tokens"),
    ],
)
def test_pool_that_cannot_serve(options, message):
    with pytest.raises(Qwen4ExpError, match=message):
        tiny(**options)


@pytest.mark.parametrize("kind", ["linear_attention", "full_attention"])
def test_one_kind_of_layer(kind):
    config = TINY | {"layer_types": [kind] * 4}
    whole, chunked = (tiny(config=config, max_num_batched_tokens=n) for n in (256, 5))
    assert_rows_close(chunked.logits(ids_of(80)), whole.logits(ids_of(80)))
    (hit,) = chunked.generate([ids_of(80)], 1)
    assert (hit.cached_tokens, hit.token_ids) == (48, [whole.logits(ids_of(80))[-1].argmax()])


@pytest.mark.parametrize(
    ("free_gb", "options", "tokens"),
    [
        (90, {}, 8192),
        (24, {}, 4096),
        (17, {}, 2048),
        (30, {"pool_bytes": 20 * 10**9}, 2048),
        (30, {"max_model_len": 262_144}, 4096),
    ],
)
def test_the_default_step_grows_with_the_memory_that_is_not_asked_for(free_gb, options, tokens):
    settings = Settings(device="cpu", kernels=True, **options)
    assert step_tokens(read_config(OFFICIAL_CONFIG), settings, free_gb * 10**9) == tokens


@pytest.mark.parametrize("given", [{}, {"max_num_batched_tokens": 2048}, {"capture_sizes": [8]}])
def test_the_step_grows_only_on_a_gpu_and_if_the_user_has_not_sized_it(device, given):
    settings = tiny(device, **{"max_num_batched_tokens": None} | given)._engine.settings
    tokens = 8192 if device == "cuda" and not given else 2048
    assert settings.max_num_batched_tokens == tokens
    assert settings.wrap_options["capture_sizes"][-1] == given.get("capture_sizes", [tokens])[-1]
