"""Real processes, which this one starts, give what one process does. They run on gloo."""

import gc
import itertools
import os
import signal
import threading

import pytest
import torch

import graphsplit
from graphsplit.testing import assert_steady
from qwen4exp import Prompt, Qwen4ExpError
from qwen4exp.engine.model_runner import ModelRunner
from qwen4exp.engine.requests import SamplingParams
from qwen4exp.parallel import torch_settings
from tests.conftest import needs_gpu
from tests.qwen4exp.parallel.support import CONFIG, ENGINE, PROMPTS, SIZES, OnOneGpu
from tests.qwen4exp.support import (
    PENALTIES,
    assert_rows_close,
    held_to,
    is_idle,
    load,
    make_oracle,
    oracle_logits,
    quantized,
    read,
    tiny,
    tokens,
    write,
)

SAMPLED = {"temperature": 1.0, "top_k": 10, "seed": 2}
# The mode, the ranks, expert parallelism, and the drafts.
CASES = [
    ("eager", 4, False, 1),
    ("breakable", 4, True, 2),
    ("compiled", 2, False, 1),
]
if int(os.environ.get("GRAPHSPLIT_TEST_EFFORT", "1")) > 1:  # Each rank imports and compiles.
    CASES = [*itertools.product(["eager", "breakable", "compiled"], [2, 4], [False, True], [0, 2])]

WATCHER = """
import torch

def watch(*_):
    with open({1!r}, "w") as file:
        print({0}, file=file)

torch.nn.modules.module.register_module_forward_pre_hook(watch)
"""


def workers_of(llm):
    return llm._engine.ranks.workers.processes


@pytest.mark.parametrize(("mode", "ranks", "by_experts", "drafts"), CASES)
@pytest.mark.slow
def test_same_tokens(mode, ranks, by_experts, drafts):
    options = {"config": CONFIG, "draft_tokens": drafts, **ENGINE}
    one = tiny(**options)
    several = tiny(
        mode=mode, tensor_parallel_size=ranks, enable_expert_parallel=by_experts, **options
    )
    with assert_steady(replays=mode != "eager"):
        assert tokens(several, PROMPTS[:1], 2) == tokens(one, PROMPTS[:1], 2)
        # Wrong drafts would change no token. Both engines start out drafting.
        newest = [each._engine.decode_state.tokens[1].tolist() for each in (several, one)]
        assert newest[0] == newest[1]
        assert any(newest[0][1:]) == bool(drafts)
        assert tokens(several, PROMPTS) == tokens(one, PROMPTS)
        assert tokens(several, PROMPTS[:1], 24, **SAMPLED) == tokens(
            one, PROMPTS[:1], 24, **SAMPLED
        )
        assert_rows_close(several.logits(PROMPTS[3]), one.logits(PROMPTS[3]))

    workers = workers_of(several)
    del several
    gc.collect()
    assert [worker.poll() for worker in workers.values()] == [0] * (ranks - 1)


def test_hits_and_preemptions_are_the_same_on_all_ranks():
    options = {"config": CONFIG, "draft_tokens": 1, **ENGINE, "max_num_batched_tokens": 64}
    one = tiny(enable_prefix_caching=False, **options)
    several = tiny(tensor_parallel_size=2, pool_bytes=760_000, max_model_len=None, **options)
    system = (PROMPTS[1] * 3)[:130]

    def checked(prompts):
        got = several.generate(prompts, 70, ignore_eos=True, **SAMPLED)
        assert [each.token_ids for each in got] == tokens(one, prompts, 70, **SAMPLED)
        return got

    assert checked([system + each for each in PROMPTS])[1].cached_tokens == 131 - 32
    (first,) = checked([system])  # Alone, so that no other request evicts its snapshots.
    (second,) = checked([system + first.token_ids + [3]])
    assert second.cached_tokens > len(system)
    assert several._engine.scheduler.preemptions
    assert is_idle(several)


def test_an_fp8_checkpoint_against_transformers(tmp_path):
    oracle = make_oracle(**SIZES, tie_word_embeddings=True)
    oracle.save_pretrained(tmp_path)
    stored, plain = quantized(read(tmp_path))
    write(tmp_path, plain)
    oracle = type(oracle).from_pretrained(tmp_path)
    write(tmp_path, stored)
    llm = load(tmp_path, tensor_parallel_size=2, enable_expert_parallel=True)
    assert_rows_close(llm.logits(PROMPTS[1]), oracle_logits(oracle, PROMPTS[1]))


@pytest.mark.usefixtures("ctrl_c")
def test_ranks_stay_in_step(monkeypatch):
    """Through Ctrl-C, a seed from torch, tensors in a prompt, one rank losing its graphs, and
    penalties and a grammar, whose matcher only rank 0 has."""
    one, several = (
        tiny(config=CONFIG, mode="breakable", tensor_parallel_size=n, **ENGINE) for n in (1, 2)
    )
    run, steps = ModelRunner.forward, itertools.count()

    def interrupted(runner, chunks):
        if next(steps) == 3:
            signal.raise_signal(signal.SIGINT)
        return run(runner, chunks)

    with monkeypatch.context() as patch:
        patch.setattr(ModelRunner, "forward", interrupted)
        with pytest.raises(KeyboardInterrupt):
            tokens(several, PROMPTS)
    assert is_idle(several)
    graphsplit.drop_recordings()  # So its next call, of 9 tokens, is not padded.
    prompts = [Prompt([5, 6, 7], torch.randn(3, 64), torch.randint(9, (3, 3))), PROMPTS[4]]
    results = []
    for llm in (several, one):
        torch.manual_seed(1)
        results.append(tokens(llm, prompts, temperature=1))
    assert results[0] == results[1]
    held = [
        held_to(llm, "start: /[\\x02-\\x09]{7}/", PROMPTS[:2], **PENALTIES)
        for llm in (several, one)
    ]
    assert held[0] == held[1]
    assert [[2 <= token <= 9 for token in ids] for ids in held[0]] == [[True] * 7 + [False]] * 2


def test_a_rank_that_dies_ends_the_others():
    llm = tiny(config=CONFIG, tensor_parallel_size=4, **ENGINE)
    workers = workers_of(llm)
    threading.Timer(0.5, workers[2].kill).start()
    for _ in range(2):
        with pytest.raises(Qwen4ExpError, match=r"^rank 2 was killed by SIGKILL.*Start the model"):
            tokens(llm, PROMPTS * 20, 400)
    assert all(worker.poll() for worker in workers.values())


@pytest.fixture
def restored_settings():
    before = torch_settings.current()
    yield
    torch_settings.adopt(before)


@pytest.mark.usefixtures("restored_settings")
def test_workers_take_torchs_settings_and_a_rank_with_other_tokens_ends_all(monkeypatch, tmp_path):
    """In each step, the worker writes down a setting from before its start, and one from after."""
    watched = "torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.benchmark"
    (tmp_path / "sitecustomize.py").write_text(WATCHER.format(watched, str(tmp_path / "seen")))
    monkeypatch.syspath_prepend(tmp_path)
    torch.backends.cuda.matmul.allow_tf32 = True
    llm = tiny(config=CONFIG, tensor_parallel_size=2, **ENGINE)
    torch.backends.cudnn.benchmark = True
    request = llm._engine.add(Prompt([5, 6]), SamplingParams(max_tokens=9))
    while not request.generated:
        llm._engine.step()
    request.tokens[-1] ^= 1
    with pytest.raises(Qwen4ExpError, match=r"rank 1 failed .*other tokens than rank 0"):
        llm._engine.step()
    assert (tmp_path / "seen").read_text() == "True True\n"


def test_a_fork_harms_nothing_and_a_worker_that_fails_shows_where(capfd):
    llm = tiny(config=CONFIG, tensor_parallel_size=2, **ENGINE)
    if not (child := os.fork()):
        llm._engine.ranks.close()
        os._exit(0)
    os.waitpid(child, 0)
    assert tokens(llm, PROMPTS[:1], 2) == tokens(tiny(config=CONFIG), PROMPTS[:1], 2)
    llm._engine.ranks.send("no step message")
    with pytest.raises(Qwen4ExpError, match=r"rank 1 failed \(AttributeError"):
        tokens(llm, PROMPTS[:1])
    assert 'lockstep.py", line' in capfd.readouterr().err


def test_a_rank_that_cannot_start(monkeypatch):
    monkeypatch.setattr("sys.executable", "false")
    with pytest.raises(Qwen4ExpError, match="rank 1 exited with status 1"):
        tiny(config=CONFIG, tensor_parallel_size=2)


@needs_gpu
@pytest.mark.parametrize("mode", ["breakable", "compiled"])
def test_on_nccl_and_cuda_one_model_ends_well_and_the_next_loses_an_idle_rank(monkeypatch, mode):
    wanted = tokens(tiny("cuda", CONFIG), PROMPTS)
    monkeypatch.setattr("qwen4exp.llm.Settings", OnOneGpu)
    for dies in (False, True):
        llm = tiny("cuda", CONFIG, mode=mode, tensor_parallel_size=2, **ENGINE)
        assert tokens(llm, PROMPTS) == wanted
        worker = workers_of(llm)[1]
        if dies:
            worker.kill()
            llm._engine.ranks._has_ended.wait()
            with pytest.raises(Qwen4ExpError, match=r"^rank 1 was killed"):
                tokens(llm, PROMPTS)
        del llm
        gc.collect()
        assert worker.poll() == -signal.SIGKILL * dies
