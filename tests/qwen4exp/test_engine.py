from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import graphsplit
from qwen4exp import Prompt, Qwen4ExpError
from qwen4exp.engine.requests import SamplingParams
from qwen4exp.settings import Settings
from tests.qwen4exp.support import (
    EOS,
    TINY,
    assert_rows_close,
    ids_of,
    is_idle,
    load,
    oracle_logits,
    tiny,
    tokens,
)

PROMPTS = [ids_of(length) for length in (70, 1, 33, 2, 131, 8)]
SAMPLED = {"temperature": 0.9, "top_k": 40, "top_p": 0.95, "seed": 11}


@pytest.mark.parametrize("sampling", [{}, SAMPLED], ids=["greedy", "sampled"])
def test_same_tokens_alone_in_a_batch_and_at_any_chunk_size(device, sampling):
    llm = tiny(device)
    alone = [tokens(llm, [prompt], **sampling)[0] for prompt in PROMPTS]
    for chunk in (1, 2, 3, 5, 8, 63, 64, 65, 256):
        assert tokens(tiny(device, max_num_batched_tokens=chunk), PROMPTS, **sampling) == alone


def test_tied_index_scores_do_not_depend_on_the_batch(device):
    config = TINY | {"indexer_n_heads": 1}  # Half of all blocks score exactly 0.
    alone = [tokens(tiny(device, config), [prompt])[0] for prompt in PROMPTS]
    assert tokens(tiny(device, config, max_num_batched_tokens=7), PROMPTS) == alone


def test_more_requests_than_slots():
    assert tokens(tiny(max_num_seqs=2), PROMPTS) == tokens(tiny(), PROMPTS)


def test_stop_tokens():
    llm = tiny()
    (whole,) = tokens(llm, [[5, 6, 7]], 20)
    (stopped,) = llm.generate([[5, 6, 7]], 20, stop_token_ids={whole[6]}, ignore_eos=True)
    assert stopped.token_ids == whole[: whole.index(whole[6]) + 1]
    assert stopped.finish_reason == "stop"
    assert stopped.text == bytes(stopped.token_ids[:-1]).decode(errors="replace")


def test_row_computed_past_a_stop_token_harms_nobody(device):
    """The next request takes over the slot and the pages while that row is still queued."""
    llm, roomy = tiny(device, max_num_seqs=2), tiny(device)
    wholes = tokens(roomy, PROMPTS)
    stops = {whole[index] for index, whole in enumerate(wholes)}
    completions = llm.generate(PROMPTS, 12, stop_token_ids=stops, ignore_eos=True)
    for whole, completion in zip(wholes, completions, strict=True):
        end = min(index for index, token in enumerate(whole) if token in stops) + 1
        assert (completion.token_ids, len(completion.logprobs)) == (whole[:end], end)
    assert tokens(llm, PROMPTS) == wholes


def test_step_is_queued_before_the_last_one_is_read():
    engine = tiny()._engine
    request, progress = engine.add(Prompt([5, 6, 7]), SamplingParams(max_tokens=3)), []
    while request.finish_reason is None:
        engine.step()
        progress.append((request.steps_in_flight, len(request.generated)))
    assert progress == [(1, 0), (1, 1), (1, 2), (0, 3)]


def test_eos():
    llm, prompts = tiny(), [[token] for token in range(128)]
    wholes = tokens(llm, prompts, 32)
    assert any(EOS in whole[:-1] for whole in wholes)
    for whole, completion in zip(wholes, llm.generate(prompts), strict=True):
        assert completion.token_ids == (whole[: whole.index(EOS) + 1] if EOS in whole else whole)
        assert completion.finish_reason == ("stop" if EOS in whole else "length")


def test_completion_ends_at_the_length_limit():
    llm = tiny(max_model_len=64)
    short, last = llm.generate([ids_of(60), ids_of(63)], max_tokens=10**9, ignore_eos=True)
    assert (len(short.token_ids), len(last.token_ids), last.finish_reason) == (4, 1, "length")
    assert llm.logits(ids_of(llm.max_model_len)).shape == (64, 256)


@pytest.mark.parametrize("sampling", [{}, SAMPLED], ids=["greedy", "sampled"])
def test_logprobs(oracle, saved, device, sampling):
    prompt = ids_of(25)
    _, got = load(saved, device).generate([[3], prompt], 6, logprobs=3, **sampling)
    wanted = oracle_logits(oracle, prompt + got.token_ids)[24:-1].log_softmax(-1)
    torch.testing.assert_close(torch.tensor(got.logprobs), wanted[range(6), got.token_ids])
    assert [list(top) for top in got.top_logprobs] == wanted.topk(3).indices.tolist()
    values = torch.tensor([list(top.values()) for top in got.top_logprobs])
    torch.testing.assert_close(values, wanted.topk(3).values)


def test_forms_of_a_prompt():
    llm, ids = tiny(), list("né".encode())
    tensor = torch.tensor(ids)
    forms = ["né", tuple(ids), tensor, [*tensor], tensor.numpy(), Prompt(ids)]
    assert tokens(llm, iter(forms)) == tokens(llm, [ids]) * 6
    assert tokens(llm, "né") == tokens(llm, torch.tensor([ids]))
    assert llm.generate([]) == []


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        (transformers.BatchEncoding({"input_ids": [[2]]}), "pass the input_ids"),
        ({"a", "b"}, "not a set"),
        (torch.tensor([2, 3]), "ids in a list"),
        (torch.tensor(3), "ids in a list"),
    ],
)
def test_what_is_no_list_of_prompts(prompts, message):
    with pytest.raises(Qwen4ExpError, match=message):
        tiny().generate(prompts)


def test_callers_autocast_changes_nothing(device):
    with torch.autocast(device, torch.bfloat16):
        got = tiny(device, mode="breakable", capture_sizes=[256]).logits(PROMPTS[0])
    assert_rows_close(got, tiny(device).logits(PROMPTS[0]))


BAD_PROMPTS = [
    ([], "empty"),
    ("", "empty"),
    ([2] * 512, "too long: it has 512 tokens, and there is room for 511"),
    ([2, 256], "token 1 is 256, outside the vocabulary"),
    ([-1], "token 0 is -1, outside the vocabulary"),
    ([2.0], "token 0 is 2.0, not an integer"),
    ([[2]], r"token 0 is \[2\]"),
    (5, r"\[\[1, 2, 3\]\]"),
    (None, "must be a list of integers"),
    ("\udc80", "not valid Unicode"),
    (Prompt([2], embeddings=torch.zeros(2, 64)), r"shape \[1, 64\]"),
    (Prompt([2], embeddings=torch.full((1, 64), torch.nan)), "finite"),
    (Prompt([2], positions=torch.zeros(3, 1)), "tensor of integers"),
    (Prompt([2], positions=torch.full((3, 1), 2**40)), "positions must be from 0 to 4,095"),
    (Prompt([2], positions=torch.full((3, 1), -1)), "positions must be from 0"),
    (Prompt([2], cache_salt=""), "cache_salt is empty"),
]


@pytest.mark.parametrize(("prompt", "message"), BAD_PROMPTS, ids=range(len(BAD_PROMPTS)))
def test_bad_prompt_harms_no_other_request(prompt, message):
    llm = tiny()
    running = llm._engine.add(Prompt(PROMPTS[0]), SamplingParams(max_tokens=12))
    llm._engine.step()
    with pytest.raises(Qwen4ExpError, match=f"prompt 1: .*{message}"):
        llm.generate([[2, 3], prompt])
    assert tokens(llm, PROMPTS[:1]) == [running.generated] == tokens(tiny(), PROMPTS[:1])
    assert is_idle(llm)


@pytest.mark.parametrize(
    "sampling",
    [
        {"max_tokens": 0},
        {"max_tokens": 2.5},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": float("inf")},
        {"temperature": 2**1024},
        {"top_k": -2},
        {"top_p": 1.5},
        {"seed": "a"},
        {"logprobs": -1},
        {"stop_token_ids": [256]},
        {"stop_token_ids": 3},
        {"cache_salt": 3},
    ],
    ids=lambda sampling: str(sampling)[:30],
)
def test_bad_sampling(sampling):
    with pytest.raises(Qwen4ExpError, match=next(iter(sampling))):
        tiny().generate([[2]], **sampling)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "breakble"}, "Did you mean 'breakable'"),
        ({"max_num_seq": 2}, "Did you mean 'max_num_seqs'"),
        ({"capture_size": [2]}, "Did you mean 'capture_sizes'"),
        ({"max_tokens": 2}, "ple_on_host, .* simulate, .* go to `generate`"),
        ({"config": "a" * 5000}, "is not a preset"),
        ({"dtype": torch.int8}, "dtype must be 'bfloat16'"),
        ({"max_num_seqs": 0}, "max_num_seqs must be an integer of at least 1"),
        ({"max_model_len": 5000}, "from 2 to 4096"),
        ({"token_dims": {"ids": 0}}, "sets token_dims itself"),
        ({"draft_tokens": 5}, "draft_tokens must be an integer from 0 to 4, not 5"),
        ({"draft_tokens": True}, "draft_tokens must be an integer"),
        ({"draft_tokens": 2, "max_num_batched_tokens": 2}, "step has 3 tokens. Raise max_num_b"),
        ({"indexer_dtype": "e5m2"}, "indexer_dtype must be 'bf16' or 'fp8'"),
        ({"enable_prefix_caching": "no"}, "enable_prefix_caching must be True or False"),
        ({"kernels": "yes"}, "kernels must be True or False"),
        ({"device": "gpu"}, "device must be like"),
        ({"device": "cuda:99"}, "there is no device cuda:99"),
        ({"config": TINY | {"num_experts": 10**9}}, "the weights need .* GB are free"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(graphsplit.GraphsplitError, match=message):
        tiny(**options)


@pytest.mark.parametrize(
    ("most", "sizes"), [(5, [2, 4, 5]), (900, [2, 4, 8, 16, 32, 64, 128, 256, 512, 768, 900])]
)
def test_default_capture_sizes(most, sizes):
    assert Settings(max_num_batched_tokens=most).wrap_options["capture_sizes"] == sizes


def test_interrupt_frees_everything():
    llm = tiny(max_num_seqs=2)
    wanted = tokens(llm, PROMPTS)

    def interrupt(*_):
        raise KeyboardInterrupt

    with llm._engine.model.layers[2].register_forward_hook(interrupt):  # noqa: SIM117
        with pytest.raises(KeyboardInterrupt):
            tokens(llm, PROMPTS)
    assert is_idle(llm)
    assert tokens(llm, PROMPTS) == wanted


@pytest.mark.parametrize("sampling", [{}, SAMPLED], ids=["greedy", "sampled"])
def test_nan_logits_give_no_token(device, sampling):
    llm = tiny(device)
    wanted = tokens(llm, [[8]], 2)
    llm._engine.model.embed_tokens.weight[9] = torch.nan
    with pytest.raises(Qwen4ExpError, match="prompt 1: the logits are not finite"):
        tokens(llm, [[8], [9]], **sampling)
    assert tokens(llm, [[8]], 2) == wanted


def test_threads(device):
    llm = tiny(device, mode="breakable", max_num_batched_tokens=32, capture_sizes=[32])
    with ThreadPoolExecutor(3) as threads:
        got = list(threads.map(lambda prompt: tokens(llm, [prompt])[0], PROMPTS))
    assert got == tokens(tiny(device), PROMPTS)
