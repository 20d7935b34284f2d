"""The kernels together: in the model, and in a compiler for sm_90.

On a GPU they are the default, so all of the model's tests run on them there.
"""

import ast
import json
import logging
import os
import pkgutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

from graphsplit_passes.decode import projection
from graphsplit_passes.kernels import launch as kernel
from qwen4exp import Prompt, Qwen4ExpError, ops
from qwen4exp.config import parse_config
from qwen4exp.engine import warmup
from qwen4exp.engine.requests import SamplingParams
from qwen4exp.ops import bodies
from qwen4exp.settings import Settings
from tests.qwen4exp.scripted import generated, run, scripted
from tests.qwen4exp.support import (
    FP8_CONFIG,
    ODD_SIZES,
    TINY,
    assert_rows_close,
    ids_of,
    load,
    make_oracle,
    oracle_logits,
    runs_kernels,
    tiny,
    tokens,
)

ROOT = Path(__file__).parents[3]
HOPPER_SHARED_BYTES = 227 * 1024


def python(*words, **variables):
    environment = {n: value for n, value in os.environ.items() if n != "TRITON_INTERPRET"}
    command = [sys.executable, *words]
    done = subprocess.run(
        command, cwd=ROOT, env=environment | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def wide_tiles(monkeypatch):
    """The interpreter takes its time for each program. Each kernel's test has the shipped tiles."""
    fitted = kernel.Tiles.fitted
    monkeypatch.setattr(
        kernel.Tiles, "fitted", lambda t, x: fitted(t, x)._replace(cols=max(t.cols, 64))
    )


@runs_kernels("cpu")
@pytest.mark.usefixtures("wide_tiles")
@pytest.mark.parametrize("changes", [{}, ODD_SIZES], ids=["tiny", "odd sizes"])
@pytest.mark.slow
def test_parity_in_the_interpreter(tmp_path, monkeypatch, changes):
    """Two chunks of a prefill, one of them beside another request's decode, and then decodes."""
    oracle, launched, launch = make_oracle(**changes), set(), kernel.Kernel.launch
    oracle.save_pretrained(tmp_path)
    monkeypatch.setattr(
        kernel.Kernel, "launch", lambda k, *a, **c: launched.add(k.name) or launch(k, *a, **c)
    )
    engine = load(tmp_path, kernels=True, max_num_batched_tokens=19)._engine
    requests = [engine.add(Prompt(ids_of(n)), SamplingParams(max_tokens=3), True) for n in (5, 23)]
    while not requests[-1].finish_reason:
        engine.step()
    assert {"_gdn_step", "_delta_scan", "_attend_sweep", "_ple_conv", "_sample_listed"} <= launched
    for request in requests:
        wanted = oracle_logits(oracle, request.tokens[:-1])
        assert_rows_close(torch.cat(request.logits), wanted)
        assert request.generated == wanted[-3:].argmax(1).tolist()


@pytest.mark.skipif(not kernel.HAS_TRITON, reason="needs Triton")
@pytest.mark.slow
def test_warm_up_compiles_all_that_traffic_needs_for_sm_90():
    lines = python("-m", "tests.qwen4exp.kernels.dry_run", CUDA_VISIBLE_DEVICES="").splitlines()
    compiled = [*map(json.loads, lines)]
    modules = [
        import_module(f"{ops.__name__}.{m.name}") for m in pkgutil.iter_modules(ops.__path__)
    ]
    defined = {v.name for m in modules for v in vars(m).values() if isinstance(v, kernel.Kernel)}
    assert {kernel["name"] for kernel in compiled} == defined | {"_linear"}
    assert [kernel for kernel in compiled if kernel["phase"] != "warm-up"] == []
    assert all(k["cubin"] and k["waits"] and k["shared"] <= HOPPER_SHARED_BYTES for k in compiled)


@pytest.mark.skipif(not kernel.HAS_TRITON, reason="needs Triton")
def test_constants_out_of_order_are_refused():
    x = torch.ones(1, 8)
    with pytest.raises(TypeError, match=r"_linear takes \['INPUTS', 'TOP_K'\]"):
        projection._linear.launch((1,), kernel.Tiles(), x, x, x, x, 1, TOP_K=1, INPUTS=8)


def test_every_masked_access_goes_through_as_mask():
    """Any other would fail in the interpreter, but only on the paths where its mask is a scalar."""
    mask_positions, found = {"tl.load": 1, "tl.store": 2, "tl.atomic": 2}, {}
    for path in [*(ROOT / "qwen4exp/ops").glob("*.py"), *(ROOT / "passes").rglob("*.py")]:
        for call in (n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.Call)):
            if position := mask_positions.get(ast.unparse(call.func).partition("_")[0]):
                named = [keyword.value for keyword in call.keywords if keyword.arg == "mask"]
                for mask in call.args[position : position + 1] + named:
                    found[f"{path.name}:{call.lineno}"] = ast.unparse(mask).partition("(")[0]
    assert set(found.values()) == {"as_mask"}, found


@pytest.mark.parametrize(
    "spoil", ["sys.modules['triton'] = None", "triton.__version__ = '3.3.1'; del triton.knobs"]
)
@pytest.mark.skipif(not kernel.HAS_TRITON, reason="needs Triton")
def test_without_a_triton_that_will_do(spoil):
    program = f"""
import sys, triton
{spoil}
import qwen4exp
options = dict(mode="eager", dtype="float32", device="cpu", max_model_len=64)
print(qwen4exp.LLM.random("tiny", **options).generate([[5, 6]], 3, ignore_eos=True)[0].token_ids)
try:
    qwen4exp.LLM.random("tiny", kernels=True, **options)
except qwen4exp.Qwen4ExpError as error:
    print(error)
"""
    ids, error = python("-c", program).splitlines()
    assert [json.loads(ids)] == tokens(tiny(), [[5, 6]], 3)
    assert "Triton 3.6 or later is not installed" in error


@pytest.mark.skipif(not kernel.HAS_TRITON, reason="needs Triton")
def test_kernels_on_a_cpu_need_the_interpreter(monkeypatch):
    monkeypatch.setattr(bodies, "IS_INTERPRETED", False)
    with pytest.raises(Qwen4ExpError, match="need a GPU, or TRITON_INTERPRET=1"):
        tiny(kernels=True)


@runs_kernels("cpu")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dtype": "bfloat16"}, "bfloat16 comes out wrong.*use float32"),
        ({"recurrent_dtype": "bfloat16"}, "bfloat16 comes out wrong.*use float32"),
        ({"indexer_dtype": "fp8"}, "FP8 comes out wrong.*kernels=False"),
        ({"config": TINY | FP8_CONFIG}, "FP8 comes out wrong.*kernels=False"),
        ({"mode": "breakable"}, "no graph can record.*mode='eager'"),
    ],
)
def test_what_the_interpreter_gets_wrong_is_refused(options, cause):
    with pytest.raises(Qwen4ExpError, match=cause):
        tiny(kernels=True, **options)


@runs_kernels("cpu")
@pytest.mark.parametrize(
    ("triton", "numpy", "is_refused"),
    [("3.6.0", "2.4.0", True), ("3.6.0", "2.3.5", False), ("3.7.0", "2.4.0", False)],
)
def test_an_interpreter_that_fails_on_its_numpy_is_refused(monkeypatch, triton, numpy, is_refused):
    monkeypatch.setattr("triton.__version__", triton)
    monkeypatch.setattr("numpy.__version__", numpy)
    obstacle = bodies.why_no_kernels(torch.device("cpu"), [torch.float32], uses_graphs=False)
    assert "install 'numpy<2.4'" in obstacle if is_refused else obstacle is None


@pytest.mark.parametrize(
    ("capability", "options", "quantization", "runs", "needed"),
    [
        ((7, 5), {}, {}, False, "8.0"),
        ((7, 5), {"kernels": False}, {}, False, None),
        ((8, 6), {}, {}, True, None),
        ((8, 6), {"indexer_dtype": "fp8"}, {}, False, "8.9"),
        ((8, 6), {}, FP8_CONFIG, False, "8.9"),
        ((9, 0), {"indexer_dtype": "fp8"}, FP8_CONFIG, True, None),
    ],
)
def test_a_gpu_that_gets_no_kernels_is_told_why(
    monkeypatch, capability, options, quantization, runs, needed
):
    logged = []
    for module in (bodies, kernel):
        monkeypatch.setattr(module, "HAS_TRITON", True)
        monkeypatch.setattr(module, "IS_INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(logging.getLogger("qwen4exp"), "handle", logged.append)
    settings = Settings.parse(mode="eager", device="cuda:0", **options)
    settings.fit_to(parse_config(TINY | quantization))
    assert settings.kernels is runs
    notices = [f"compute capability {needed}" in each.getMessage() for each in logged]
    assert notices == [True] * bool(needed)


def test_default(device):
    assert tiny(device)._engine.settings.kernels == (device == "cuda")


@runs_kernels("cpu")
@pytest.mark.usefixtures("wide_tiles")
@pytest.mark.slow
def test_drafts_in_the_interpreter():
    config, prompts = TINY | {"num_hidden_layers": 2, "full_attention_interval": 2}, [ids_of(18)]
    wanted = tokens(tiny(config=config), prompts, 7)
    llm = tiny(config=config, draft_tokens=2, kernels=True)
    assert run(llm, scripts := scripted(llm, prompts, wanted, [1, 2, 0])) == [[1, 2, 3, 1]]
    assert generated(scripts) == wanted


def test_warmup_steps_reach_the_longest_context_and_no_further(monkeypatch):
    """One token more can take a prefill to another kernel."""
    monkeypatch.setattr(warmup, "IS_INTERPRETED", False)
    for max_len in (2, 100, 16_385):
        steps = warmup.warmup_steps(Settings(kernels=True), max_len, records=False)
        assert max(chunk.end for step in steps for chunk in step) == max_len


@pytest.mark.skipif(not kernel.HAS_TRITON, reason="needs Triton")
def test_a_second_launch_passes_what_tritons_own_did():
    assert python("-m", "tests.qwen4exp.kernels.shortcut", CUDA_VISIBLE_DEVICES="") == "same\n"


def test_warmup_steps_reach_the_smallest_sorted_tiles(monkeypatch):
    """With a quarter of the experts for each token, only 17 to 24 tokens use those."""
    monkeypatch.setattr(warmup, "IS_INTERPRETED", False)
    steps = warmup.warmup_steps(Settings(kernels=True), 100, records=False)
    assert any(17 <= sum(chunk.length for chunk in step) <= 24 for step in steps)
