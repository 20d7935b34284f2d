"""What only a GPU can show: bfloat16 at real widths, pinned memory, a large pool, no stalls."""

import gc
import random

import pytest
import torch
import transformers

from qwen4exp import Prompt
from qwen4exp.bench.timers import triton_compilations
from qwen4exp.engine.requests import SamplingParams
from qwen4exp.model.presets import PRESETS
from tests.qwen4exp.support import (
    FP8_CONFIG,
    PENALTIES,
    TINY,
    assert_rows_close,
    decoded,
    held_to,
    ids_of,
    is_idle,
    load,
    oracle_config,
    oracle_logits,
    randomized,
    tiny,
    tokens,
)
from tests.support import counting

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("mode", ["eager", "compiled", "breakable"])
def test_bfloat16_at_real_widths(tmp_path, mode):
    """Three GDN layers, PLE and a QSA layer. `pytest -s` shows the errors."""
    config = oracle_config(PRESETS["bench"], num_hidden_layers=4, vocab_size=8192, eos_token_id=1)
    with torch.device("cuda"):
        made = randomized(transformers.Qwen4ExpForCausalLM(config))
    made.bfloat16().save_pretrained(tmp_path)
    del made
    full, half = (
        transformers.Qwen4ExpForCausalLM.from_pretrained(tmp_path, dtype=dtype).cuda()
        for dtype in (torch.float32, torch.bfloat16)
    )
    sizes = {"max_model_len": 4096, "max_num_batched_tokens": 1024, "capture_sizes": [512, 1024]}
    llm = load(tmp_path, "cuda", mode=mode, dtype=torch.bfloat16, **sizes)

    steps = 256
    for length in (300, 3000):
        prompt = torch.randint(8192, (length,)).index_fill(0, torch.tensor(100), 1)
        ids, ours = decoded(llm, Prompt(prompt), steps)
        exact, theirs = oracle_logits(full, ids), oracle_logits(half, ids).float()
        for phase, rows in {"prefill": slice(length), "decode": slice(length, None)}.items():
            errors = [(x[rows] - exact[rows]).norm() / exact[rows].norm() for x in (ours, theirs)]
            print(f"{mode}, {length}, {phase}: ours {errors[0]:.4f}, transformers {errors[1]:.4f}")
            assert errors[0] <= 1.5 * errors[1]


@pytest.mark.parametrize("mode", ["eager", "compiled", "breakable"])
def test_table_in_host_memory(saved, mode):
    prompts = [ids_of(length) for length in (70, 1, 9)]
    llm = load(saved, "cuda", mode=mode, ple_on_host=True, capture_sizes=[8, 256])
    with counting() as grown:
        assert tokens(llm, prompts) == tokens(load(saved, "cuda"), prompts)
    assert (grown.recordings, grown.fallbacks) == (0, 0)


def test_fp8_table_in_host_memory():
    on_host, plain = (tiny("cuda", TINY | FP8_CONFIG, ple_on_host=flag) for flag in (True, False))
    assert torch.equal(on_host.logits(ids_of(50)), plain.logits(ids_of(50)))


def test_table_in_host_memory_takes_no_device_memory():
    config, table_bytes = TINY | {"ngram_vocab_size_base": 1_000_000}, 16 * 1_000_000 * 4 * 4
    grown, logits = {}, {}
    for on_host in (False, True):
        gc.collect()
        before = torch.cuda.memory_allocated()
        llm = tiny("cuda", config, ple_on_host=on_host)
        grown[on_host] = torch.cuda.memory_allocated() - before
        logits[on_host] = llm.logits(ids_of(50))
        del llm
    assert grown[True] < table_bytes / 10 < table_bytes < grown[False]
    assert torch.equal(logits[True], logits[False])


def test_pages_past_32_bit_offsets():
    llm = tiny("cuda", dtype="bfloat16", max_model_len=4096, max_num_seqs=2500)
    assert llm._engine.pool.layers[3]["kv_cache"][-1].storage_offset() > 2**31
    scheduler, small = llm._engine.scheduler, tiny("cuda", dtype="bfloat16")
    for _ in range(llm._engine.pool.pages - 100):
        scheduler.allocator.take("page")
    scheduler.free_slots.reverse()
    assert_rows_close(llm.logits(ids_of(200)), small.logits(ids_of(200)))
    (hit,), (wanted,) = (each.generate([ids_of(200)], 4) for each in (llm, small))
    assert hit.token_ids == wanted.token_ids
    assert hit.cached_tokens


@pytest.mark.parametrize("mode", ["eager", "compiled", "breakable"])
@pytest.mark.parametrize(("drafts", "is_fp8"), [(0, False), (2, False), (2, True)])
def test_nothing_compiles_over_mixed_traffic(mode, drafts, is_fp8):
    """At real widths. Prompts of 17,000 tokens take the prefill past the sweep."""
    config = PRESETS["bench"] | {"num_hidden_layers": 4, "vocab_size": 8192, "eos_token_id": 1}
    sizes = {"max_model_len": 20_000, "max_num_seqs": 20, "max_num_batched_tokens": 700}
    config |= FP8_CONFIG if is_fp8 else {}
    with triton_compilations() as warming:
        llm = tiny(
            "cuda",
            config | {"rms_norm_eps": 1e-6 + len(mode) * 1e-9 + (drafts + is_fp8) * 1e-7},
            draft_tokens=drafts,
            indexer_dtype="fp8" if is_fp8 else "bf16",
            mode=mode,
            dtype="bfloat16",
            **sizes,
        )
    assert warming, "its eps is its own, so the counter must have seen its norms compile"
    engine, draw, requests = llm._engine, random.Random(0), []
    with triton_compilations() as compiled, counting() as grown:
        while len(requests) < 70 or not requests[-1].finish_reason or not is_idle(llm):
            if len(requests) < 70 and draw.random() < 0.4:
                length = draw.choice([1, 2, 3, 16, 17, 100, 640, 2500]) if requests else 17_000
                settings = draw.choice([{}, {"temperature": 1}, {"temperature": 1, "top_k": 20}])
                settings |= draw.choice(
                    [{}, PENALTIES, {"logit_bias": {5: 1}, "prompt_logprobs": 1}]
                )
                sampling = SamplingParams(max_tokens=draw.randint(1, 80), **settings)
                requests.append(engine.add(Prompt(ids_of(length)), sampling))
            engine.step()
    engine.step()
    assert {request.finish_reason for request in requests} == {"length"}
    assert engine.scheduler.cache.hit_tokens
    assert (compiled, grown.compiles, grown.recordings, grown.fallbacks) == ([], 0, 0, 0)


def test_no_step_outlasts_its_call():
    """The step after a stop token would race a call from another stream."""
    llm = tiny("cuda")
    ((first, *_),) = tokens(llm, [[5, 6]])
    llm._engine.model.register_forward_hook(lambda *_: torch.cuda._sleep(10**9))
    assert tokens(llm, [[5, 6]], stop_token_ids=[first]) == [[first]]
    assert torch.cuda.current_stream().query()


@pytest.mark.parametrize("mode", ["eager", "breakable"])
@pytest.mark.parametrize("drafts", [0, 2])
def test_no_step_waits_for_the_device(mode, drafts):
    """But for the tokens of the step before, which is an event's wait."""
    llm = tiny("cuda", mode=mode, draft_tokens=drafts, max_num_batched_tokens=32)
    prompts, asked = [ids_of(70), [3], ids_of(9)], {"temperature": 1, "top_k": 5, "seed": 0}
    penalties = PENALTIES | {"logit_bias": {7: 2}, "min_tokens": 5, "stop_token_ids": [9]}

    def results(llm):
        held = held_to(llm, "start: /[a-f]{9}/", prompts, prompt_logprobs=1, **asked)
        return tokens(llm, prompts, 60, **asked), tokens(llm, prompts, **asked, **penalties), held

    torch.cuda.set_sync_debug_mode("error")
    try:
        got = results(llm)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert got == results(tiny("cuda", kernels=False))


def test_gpu_memory_utilization():
    total, sizes = torch.cuda.mem_get_info()[1], {"max_num_seqs": 4096, "max_model_len": 4096}
    llm = tiny("cuda", gpu_memory_utilization=0.03, **sizes)
    assert llm._engine.pool.pages < 4096 * 64, "the share must be what bounds it"
    assert 0.025 * total < torch.cuda.memory_reserved() <= 0.03 * total
