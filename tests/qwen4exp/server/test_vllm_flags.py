"""Commands that were written for `vllm serve` give the settings that they mean."""

import logging
import shlex

import pytest
import torch

from qwen4exp import cli
from qwen4exp.engine.startup import start
from qwen4exp.server import lifetime
from tests.qwen4exp.support import tiny, tokens

PORT = (
    "--enable-expert-parallel --trust-remote-code --max-model-len 4096 --max-num-seqs 1 "
    "--max-num-batched-tokens 4096 --no-enable-prefix-caching --attention-backend FLASH_ATTN "
    "--mamba-ssm-cache-dtype float32 --gpu-memory-utilization 0.90 -cc.mode=NONE "
    "-cc.cudagraph_mode=FULL_DECODE_ONLY --cudagraph-capture-sizes 1"
)
MTP = """--speculative-config '{"method":"qwen3_next_mtp","num_speculative_tokens":2}'"""
YARN = {"text_config": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}}
COMMANDS = [
    (
        f"--tensor-parallel-size 8 {PORT}",
        {"tensor_parallel_size": 8, "mode": "breakable", "graphs": "full", "capture_sizes": [1]},
        ["--trust-remote-code", "--attention-backend", "--compilation-config.cudagraph_mode"],
    ),
    (f"--language-model-only {MTP}", {"draft_tokens": 2, "language_model_only": True}, []),
    (
        """--limit-mm-per-prompt '{"image": 4, "audio": 0}' --mm-processor-kwargs.fps 1 """
        """--media-io-kwargs '{"video": {"num_frames": -1}}'""",
        {"limit_mm_per_prompt": {"image": 4, "video": 64}, "mm_processor_kwargs": {"fps": 1}},
        [],
    ),
    ("""--attention-config '{"indexer_kv_dtype":"fp8"}'""", {"indexer_dtype": "fp8"}, []),
    ("--attention-config.indexer_kv_dtype fp8", {"indexer_dtype": "fp8"}, []),
    (
        "--tensor-parallel-size 4 --max-model-len 262144 --reasoning-parser qwen3 "
        "--enable-auto-tool-choice --tool-call-parser qwen3_coder",
        {"tensor_parallel_size": 4, "max_model_len": 262_144},
        [],
    ),
    (
        "--moe-backend triton --max-num-seqs 256 --enable-prefix-caching "
        "--no-enable-flashinfer-autotune --tool-call-parser qwen3_xml --hf-overrides "
        """'{"text_config": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}}'""",
        {"max_num_seqs": 256, "hf_overrides": YARN},
        ["--moe-backend", "--no-enable-flashinfer-autotune"],
    ),
    ("-tp 2 --dtype auto", {"tensor_parallel_size": 2, "dtype": torch.bfloat16}, []),
    ("--dtype half --enforce-eager", {"dtype": torch.float16, "mode": "eager"}, []),
    ("--max-model-len auto", {"max_model_len": None}, []),
    ("--max-model-len -1 --max_num_seqs=3", {"max_model_len": None, "max_num_seqs": 3}, []),
    ("--max-model-len 32k", {"max_model_len": 32_000}, []),
    (
        "--max_model_len=1.5K --enforce-eager --mode breakable",
        {"max_model_len": 1536, "mode": "breakable"},
        [],
    ),
    ("""-cc '{"cudagraph_capture_sizes": [2, 4]}' -O3""", {"capture_sizes": [2, 4]}, ["-O"]),
    ("--speculative-config.method ngram", {"draft_tokens": 0}, ["--speculative-config"]),
]


@pytest.fixture
def served(monkeypatch):
    """Returns the arguments that the server would start with."""

    def run(flags):
        monkeypatch.setattr(lifetime, "serve", lambda *args: given.extend(args))
        given, words = [], ["tiny", "--random-weights", "--device", "cpu", *shlex.split(flags)]
        assert cli.main(["serve", *words]) == 0
        return given

    return run


@pytest.mark.parametrize(("flags", "wanted", "noted"), COMMANDS, ids=range(len(COMMANDS)))
def test_published_commands(served, monkeypatch, flags, wanted, noted):
    notices = []
    monkeypatch.setattr(logging.getLogger("qwen4exp"), "handle", notices.append)
    _, _, settings, *_ = served(flags)
    got = vars(settings) | settings.wrap_options
    assert {name: got[name] for name in wanted} == wanted
    assert [notice.getMessage().split()[0].rstrip(":") for notice in notices] == noted


def test_graphs_for_one_token_alone(served):
    find, _, settings, *_ = served(f"{PORT} --dtype float --simulate")
    llm, wanted = tiny(), tokens(tiny(), [[5, 6, 7]])
    llm._engine = start(find(), settings)
    assert tokens(llm, [[5, 6, 7]]) == wanted


def test_the_model_may_come_last(monkeypatch):
    monkeypatch.setattr(lifetime, "serve", lambda *args: names.extend(args[3].names))
    names = []
    assert cli.main(["serve", "--served-model-name", "a", "b", "--enforce-eager", "folder"]) == 0
    assert names == ["a", "b"]


def test_a_key_and_defaults(served, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    flags = "--default-chat-template-kwargs.enable_thinking false --generation-config vllm"
    find, defaults_for, _, terms, *_ = served(f"{flags} --override-generation-config.top_k 5")
    defaults = defaults_for(find())
    assert (terms.api_key, defaults.sampling) == ("sesame", {"top_k": 5})
    assert defaults.template_variables == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--kv-cache-dtype fp8", "--kv-cache-dtype 'fp8' is not supported"),
        ("--quantization=awq", "--quantization 'awq' is not supported"),
        ("--tool-call-parser hermes", "use qwen3_coder"),
        ("--attention-config.indexer_kv_dtype mxfp4", "indexer_kv_dtype 'mxfp4'"),
        ("--speculative-config {method:mtp}", "must be a JSON object"),
        ("--dtype", "needs a value"),
        ("--enforce-eager=false", "takes no value"),
    ],
)
def test_refusals(capsys, flags, message):
    assert cli.main(["serve", "absent", *flags.split()]) == 1
    assert message in capsys.readouterr().err
