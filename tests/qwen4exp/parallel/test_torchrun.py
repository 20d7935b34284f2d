"""Ranks that each run the user's script: on gloo, and on NCCL where there is a GPU."""

import time

import pytest

from tests.conftest import needs_gpu
from tests.qwen4exp.parallel.support import CONFIG, ENGINE, PROMPTS, outputs_of, ranks_running
from tests.qwen4exp.support import small, tiny, tokens

START = f"""
import os, sys, qwen4exp
from graphsplit.testing import assert_steady
rank, prompts = int(os.environ["RANK"]), {PROMPTS}
options = eval(sys.argv[1])
llm = qwen4exp.LLM.random({CONFIG}, **options)
"""
GENERATE = f"""{START}
with assert_steady(replays=options["mode"] != "eager"):
    print([each.token_ids for each in llm.generate(prompts, 12, ignore_eos=True)])
try:
    llm.generate([[5 + rank]], 2)
except qwen4exp.Qwen4ExpError as error:
    print(error)
"""
FOREVER = f"""{START}
while True:
    llm.generate(prompts, 20)
    print("running")
"""


def options(device, **changes):
    return small(device, **ENGINE | {"dtype": "float32"} | changes)


@pytest.mark.parametrize(
    ("device", "mode", "ranks", "by_experts"),
    [
        ("cpu", "eager", 2, False),
        pytest.param("cuda", "eager", 2, False, marks=needs_gpu),
        pytest.param("cuda", "breakable", 4, True, marks=needs_gpu),
        pytest.param("cuda", "compiled", 2, True, marks=needs_gpu),
    ],
)
def test_each_rank_gets_the_tokens(device, mode, ranks, by_experts):
    given = options(device, mode=mode, enable_expert_parallel=by_experts, draft_tokens=2)
    outputs, wanted = outputs_of(GENERATE, ranks, given), tokens(tiny(device, CONFIG), PROMPTS)
    assert all(str(wanted) in output for output in outputs), outputs
    assert f"rank {ranks - 1} was given other prompts" in outputs[-1]


@pytest.mark.parametrize(
    ("device", "victim", "delay"),
    [
        ("cpu", 0, 0),
        pytest.param("cuda", 0, 0, marks=needs_gpu),
        # Rank 0 may be in a graph, in an eager collective, or between the two.
        *(pytest.param("cuda", 1, delay, marks=needs_gpu) for delay in (0, 0.02, 0.1, 0.3, 0.7)),
    ],
)
def test_a_rank_that_dies_ends_the_other(device, victim, delay):
    with ranks_running(FOREVER, 2, options(device, mode="breakable")) as processes:
        assert any(line == "running\n" for line in processes[0].stdout)
        time.sleep(delay)
        processes[victim].kill()
        output = processes[1 - victim].communicate(timeout=60)[0]
        assert f"rank {victim} died" in output
        assert processes[1 - victim].returncode == 1, output


def test_ranks_with_other_options_do_not_start():
    given = f"{options('cpu')} | dict(max_num_seqs=2 + rank)"
    with ranks_running(START, 2, given) as processes:
        for process in processes:
            assert "but another rank is not" in process.communicate(timeout=120)[0]
            assert process.returncode == 1
