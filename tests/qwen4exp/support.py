"""transformers as the oracle, and small engines to hold against it."""

import copy
import itertools
import json
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import graphsplit
import qwen4exp
from graphsplit_passes.kernels.launch import IS_INTERPRETED
from qwen4exp.config import parse_config
from qwen4exp.engine.requests import SamplingParams
from qwen4exp.model.presets import PRESETS
from qwen4exp.ops.fp8 import FP8
from qwen4exp.settings import Settings
from qwen4exp.tokenizer import ByteTokenizer
from tests.support import Unguarded

# The config.json that the Qwen team publishes with Qwen3.8-Flash-Next, unchanged.
OFFICIAL_CONFIG = Path(__file__).with_name("official_config.json")
TINY = PRESETS["tiny"]
TWO_LAYERS = TINY | {"num_hidden_layers": 2, "full_attention_interval": 2, "ple_layer_ids": [1]}
EOS = TINY["eos_token_id"]
INDEX = "model.safetensors.index.json"
FP8_CONFIG = {
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
}
PENALTIES = {"presence_penalty": 1.5, "frequency_penalty": 0.4, "repetition_penalty": 1.3}
ODD_SIZES = {
    "hidden_size": 44,
    "hc_count": 3,
    "ngram_size": 4,
    "heads_per_ngram": 3,
    "ple_embed_dim": 63,
    "ple_conv_kernel_size": 3,
    "linear_conv_kernel_dim": 2,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
    "indexer_compress_ratio": 3,
    "indexer_budget": 15,
    "num_attention_heads": 6,
    "num_experts": 5,
    "num_experts_per_tok": 3,
    "shared_expert_intermediate_size": 24,
}


def runs_kernels(device):
    """One process either compiles Triton's kernels or interprets them."""
    can_run = IS_INTERPRETED if device == "cpu" else torch.cuda.is_available()
    return pytest.mark.skipif(not can_run, reason=f"the kernels cannot run on {device} here")


def oracle_config(base=TINY, **changes):
    return transformers.Qwen4ExpTextConfig(**copy.deepcopy(base | changes))


def randomized(model):
    """transformers starts the norms and PLE's conv at zero, which would hide faults there."""
    with torch.no_grad(), torch.random.fork_rng():
        torch.manual_seed(7)
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.normal_(-2, 2)
            elif parameter.dim() == 1:
                parameter.normal_(float("linear_attn.norm" in name), 0.3)
            else:
                is_table = name.endswith(("embed_tokens.weight", "ngram_embedding.weight"))
                parameter.normal_(0, 1 if is_table else parameter.shape[-1] ** -0.5)
    return model.eval()


def make_oracle(**changes):
    return randomized(transformers.Qwen4ExpForCausalLM(oracle_config(**changes)))


def oracle_logits(oracle, ids):
    return oracle(torch.tensor([ids], device=oracle.device), use_cache=False).logits[0].cpu()


def write(folder, tensors, shards=3):
    for old in folder.glob("model*.safetensors*"):
        old.unlink()
    files = {name: f"model-{n % shards}.safetensors" for n, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({n: t.clone() for n, t in tensors.items() if files[n] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))


def read(folder):
    shards = [load_file(shard) for shard in folder.glob("*.safetensors")]
    return {name: tensor.clone() for shard in shards for name, tensor in shard.items()}


def quantized(tensors, scale_shape=(1,)):
    """The official FP8 layout, and the same tensors dequantised. No two blocks share a scale."""
    stored, plain = dict(tensors), dict(tensors)
    table_scale = torch.tensor(0.013).bfloat16()
    for name, weight in tensors.items():
        if ".ngram_embedding." in name:
            stored[name] = (weight / table_scale).to(FP8)
            stored[name.partition(".shard_")[0] + ".weight_scale"] = table_scale.view(scale_shape)
            plain[name] = stored[name].float() * table_scale
        elif ".experts." in name:
            counts = [-(-size // 128) for size in weight.shape]
            scales = (weight.abs().max() / 400 * (1 + 3 * torch.rand(counts))).bfloat16()
            factors = torch.empty_like(weight)
            for i, j in itertools.product(*map(range, counts)):
                factors[128 * i : 128 * (i + 1), 128 * j : 128 * (j + 1)] = scales[i, j]
            stored[name], stored[f"{name}_scale_inv"] = (weight / factors).to(FP8), scales
            plain[name] = stored[name].float() * factors
    return stored, plain


def small(device="cpu", **options):
    return {
        "mode": "eager",
        "dtype": torch.float32,
        "device": device,
        "simulate": device == "cpu",
        "max_model_len": 512,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 256,
        "progress_bar": False,
        "language_model_only": True,
    } | options


def poisoned(llm):
    """Every float in the pool becomes NaN, so that a use of unwritten state shows."""
    llm._engine.pool.memory.fill_(0xFF)
    return llm


def load(folder, device="cpu", **options):
    return poisoned(qwen4exp.LLM(folder, **small(device, **options)))


def tiny(device="cpu", config="tiny", **options):
    return poisoned(qwen4exp.LLM.random(config, **small(device, **options)))


def with_pages(pages, device="cpu", config=TWO_LAYERS, **options):
    """Its pool has just so many pages. Slots may take half of a pool, so ask for few."""
    options = small(device, max_model_len=None, max_num_seqs=4) | options
    layout = Settings.parse(**options).layout(parse_config(config))
    size = layout.bytes_for(options["max_num_seqs"], pages)
    llm = tiny(config=config, pool_bytes=size, **options)
    assert (llm._engine.pool.slots, llm._engine.pool.pages) == (options["max_num_seqs"], pages)
    return llm


def ids_of(length, seed=0):
    """With EOS alone, twice in a row, and one token apart, where the length allows."""
    ids = torch.randint(2, 256, (length,), generator=torch.Generator().manual_seed(seed + length))
    ids[[index for index in (4, 20, 21, 30, 32, 63) if index < length]] = EOS
    return ids.tolist()


def tokens(llm, prompts, max_tokens=12, **sampling):
    return [c.token_ids for c in llm.generate(prompts, max_tokens, ignore_eos=True, **sampling)]


def matcher_of(llm, grammar):
    """For a model whose tokens are bytes."""
    import llguidance

    vocabulary = ByteTokenizer().for_grammars(llm._engine.model.config.vocab_size, [EOS], [])
    return llguidance.LLMatcher(vocabulary, grammar, log_level=0)


def held_to(llm, grammar, prompts, **sampling):
    """The tokens of each prompt under a grammar in Lark."""
    asked = SamplingParams(max_tokens=60, has_grammar=True, stop_ids=frozenset([EOS]), **sampling)
    requests = [llm._engine.request(qwen4exp.Prompt(prompt), asked) for prompt in prompts]
    for request in requests:
        request.matcher = matcher_of(llm, grammar)
    return [request.generated for request in llm._engine.complete(requests)]


def decoded(llm, prompt, steps):
    """The tokens that were computed, and their logits: a prefill, then so many decode steps."""
    request = llm._engine.add(prompt, SamplingParams(max_tokens=steps + 1), keeps_logits=True)
    while request.finish_reason is None:
        llm._engine.step()
    return request.tokens[:-1], torch.cat(request.logits).float()


def finish(llm, *requests):
    while not all(request.finish_reason for request in requests):
        llm._engine.step()


def assert_same_reply(got, wanted):
    """Log-probabilities show a fault in the state long before tokens do. `got` may be cut short."""
    count = len(got.generated) if got.finish_reason == "cancelled" else None
    assert got.generated == wanted.generated[:count]
    torch.testing.assert_close(got.logprobs, wanted.logprobs[:count], rtol=0, atol=1e-4)


def assert_rows_close(got, wanted, bound=1e-4):
    """By the relative error of the worst row. NaN fails."""
    assert got.shape == wanted.shape
    got, wanted = got.flatten(1).double().cpu(), wanted.flatten(1).double().cpu()
    assert ((got - wanted).norm(dim=1) / wanted.norm(dim=1)).max() <= bound


def assert_within_one_code(got, wanted):
    """Of e4m3. A step is an eighth of the power of two below, and 2**-9 among the denormals."""
    assert got.dtype == wanted.dtype == torch.float8_e4m3fn
    assert got.shape == wanted.shape
    got, wanted = got.float(), wanted.float()
    step = torch.minimum(got.abs(), wanted.abs()).clamp(min=2**-6).log2().floor().exp2() / 8
    assert ((got - wanted).abs() <= step).all(), "NaN fails too"


def is_idle(llm):
    scheduler = llm._engine.scheduler
    if scheduler.waiting or scheduler.running or scheduler.cache._trails:
        return False
    assert_accounted_for(llm._engine)
    return True


def assert_accounted_for(engine):
    """Every slot and page is free or has a holder, and no two that are held share a byte."""
    pool, scheduler = engine.pool, engine.scheduler
    running, snapshots = scheduler.running, scheduler.cache._by_last_use
    own_slots = [request.slot for request in running]
    assert sorted(own_slots + scheduler.free_slots) == [*range(1, pool.slots + 1)]
    assert dict(scheduler.held_pages) == Counter(page for each in running for page in each.pages)

    holders = Counter(page for each in (*running, *snapshots) for page in each.pages)
    assert all(scheduler.allocator._users["page"][page] == count for page, count in holders.items())
    slots = [pool.bytes_of("slot", each.slot) for each in snapshots]
    pages = [pool.bytes_of("page", page) for page in (0, *holders)]
    spans = sorted((each.start, each.stop) for each in slots + pages)
    spans = [(0, pool.starts["page"]), *spans, (len(pool.memory), None)]
    assert all(before[1] <= after[0] for before, after in itertools.pairwise(spans))

    size, first = pool.layout.page_bytes, pool.starts["page"]
    under_slots = {
        (byte - first) // size
        for each in slots
        for byte in (*range(each.start, each.stop, size), each.stop - 1)
    }
    assert scheduler.allocator.free_pages == pool.pages - len(holders) - len(under_slots)


def given_counts(monkeypatch):
    """Returns a list of the token counts that bodies see: None outside a padded full graph."""
    spy = Unguarded(counts=[], original=graphsplit.current_metadata)
    monkeypatch.setattr(
        graphsplit,
        "current_metadata",
        lambda: spy.counts.append(graphsplit.token_count()) or spy.original(),
    )
    return spy.counts
