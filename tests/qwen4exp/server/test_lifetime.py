"""Starting, stopping and failing, on one process and on two."""

import asyncio
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import openai
import pytest
import torch

from qwen4exp import Qwen4ExpError, cli
from qwen4exp.engine.startup import TokenizerInfo
from qwen4exp.server.app import Api, ServerOptions
from qwen4exp.server.defaults import Defaults
from qwen4exp.server.errors import ApiError
from qwen4exp.server.input_processor import InputProcessor
from qwen4exp.server.protocol import CompletionRequest, parse
from qwen4exp.server.service import EngineService
from qwen4exp.tokenizer import ByteTokenizer
from tests.qwen4exp.server.support import ROOT, eventually, serving
from tests.qwen4exp.support import read, tiny, tokens, write

ENDLESS = {"ignore_eos": True, "return_token_ids": True}
SMALL = "--max-model-len", 4096, "--max-num-seqs", 2, "--max-num-batched-tokens", 8
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"


def started(server, max_tokens, n=1):
    """A stream, and the ids of its first chunk."""
    asked = {"model": "tiny", "prompt": [5, 6], "temperature": 0, "extra_body": ENDLESS}
    stream = server.client.completions.create(max_tokens=max_tokens, n=n, stream=True, **asked)
    return stream, next(stream).choices[0].token_ids


def children(process):
    return [*map(int, Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split())]


@pytest.mark.slow
def test_ready_only_after_the_warm_up_and_sigterm_finishes_requests(tmp_path, device):
    """With graphs and drafts. The third completion still waits for a slot when the signal comes."""
    flags = ["--mode", "breakable", "--draft-tokens", 2, "--device", device, *SMALL]
    flags += ["--simulate"] * (device == "cpu")
    with serving(tmp_path / "log", "tiny", "--random-weights", *flags, waits=False) as server:
        early = [server.call(*call)[0] for call in (["/health"], ["/v1/completions", {}])]
        assert early == [503, 503]
        eventually(lambda: server.call("/health")[0] == 200)
        assert "Recording" in server.log
        stream, ids = started(server, 40, n=3)
        server.process.terminate()
        server.wait_for("Finishing")
        got = [ids, [], []]
        for (choice,) in (chunk.choices for chunk in stream):
            got[choice.index] += choice.token_ids
        assert got == tokens(tiny(device), [[5, 6]], 40) * 3
        assert server.process.wait(60) == 0


def test_torchrun_serves_from_rank_0_and_all_finish_requests(tmp_path):
    launcher, flags = (*TORCHRUN, "--nproc-per-node", "2"), ("--device", "cpu", *SMALL)
    with serving(tmp_path / "log", "tiny", "--random-weights", *flags, launcher=launcher) as server:
        started(server, 4000)[0].close()
        eventually(server.is_empty)
        stream, ids = started(server, 20)
        server.process.terminate()
        ids += [token for chunk in stream for token in chunk.choices[0].token_ids]
        assert [ids] == tokens(tiny(), [[5, 6]], 20)
        server.process.wait(60)
        assert (server.log.count("Ready on"), "is stopping" in server.log) == (1, False)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_dead_rank_fails_the_requests_and_ends_the_server(tmp_path):
    flags = "--device", "cpu", "--tensor-parallel-size", 2, *SMALL
    with serving(tmp_path / "log", "tiny", "--random-weights", *flags) as server:
        (stream, _), (worker,) = started(server, 4000), children(server.process)
        os.kill(worker, signal.SIGKILL)
        with pytest.raises(openai.APIError, match="rank 1 was killed by SIGKILL"):
            list(stream)
        assert server.process.wait(60) == 1
        assert server.log.splitlines()[-1].startswith("qwen4exp: rank 1 was killed by SIGKILL")


def test_bad_logits_fail_one_request_and_a_second_signal_all(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "spoilt")
    tensors = read(folder)
    tensors["model.embed_tokens.weight"][300] = torch.nan
    tensors["lm_head.weight"][300] = 0
    write(folder, tensors)
    (folder / "tokenizer.json").unlink()
    with serving(tmp_path / "log", folder, "--device", "cpu", *SMALL) as server:
        stream, _ = started(server, 4000)
        with pytest.raises(openai.InternalServerError, match="not finite"):
            server.client.completions.create(model="tiny", prompt=[300])
        with pytest.raises(openai.BadRequestError, match=r"has no tokenizer\.json"):
            server.client.completions.create(model="tiny", prompt="text")
        server.process.send_signal(signal.SIGINT)
        server.wait_for("Finishing")
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="stop at once"):
            list(stream)
        assert server.process.wait(60) == 0


def test_two_signals_end_a_process_whose_main_thread_is_stuck():
    program = """
import ctypes, os, signal, threading
from qwen4exp.server.lifetime import StopSignals
StopSignals(lambda: print("first", flush=True), 0)
for seconds in (0.2, 0.4):
    threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGTERM]).start()
mutex = ctypes.create_string_buffer(64)
for _ in range(2):
    ctypes.CDLL(None).pthread_mutex_lock(mutex)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, timeout=100
    )
    assert (done.returncode, done.stdout) == (1, b"first\n")


def test_health_tells_of_a_stuck_step():
    api, service = Api(ServerOptions(["tiny"], None, 0)), EngineService(tiny()._engine, None)
    api.open(service, None, None)
    assert asyncio.run(api._health()).status_code == 200
    service.heartbeat -= 121
    with pytest.raises(ApiError, match="a step has taken 121 s"):
        asyncio.run(api._health())


def test_a_generation_config_gives_defaults():
    config = {"do_sample": False, "min_p": 0.1, "repetition_penalty": 1.1}
    defaults = Defaults.of(config | {"num_beams": 1, "max_length": 50, "min_length": 9}, {}, {})
    assert defaults.sampling == {"temperature": 0, "min_p": 0.1, "repetition_penalty": 1.1}
    assert (defaults.max_tokens(7, True, 512), defaults.min_tokens(7)) == (43, 2)
    assert (
        Defaults.of(config | {"temperature": 3}, {"do_sample": True}, {}).sampling["temperature"]
        == 3
    )
    overrides = {"temperature": 2, "num_beams": None, "max_new_tokens": 20, "eos_token_id": 7}
    defaults = Defaults.of(config | {"num_beams": 4}, overrides, {})
    preparer = InputProcessor(tiny()._engine, TokenizerInfo(ByteTokenizer(), frozenset()), defaults)
    asked = [{}, {"max_tokens": 9}, {"max_tokens": 10**6, "min_tokens": 99}]
    jobs = [preparer.jobs(parse({"prompt": "a", **each}, CompletionRequest))[0] for each in asked]
    assert [job.request.sampling.max_tokens for job in jobs] == [20, 9, 20]
    got = jobs[0].request.sampling
    assert (got.temperature, got.repetition_penalty, got.stop_ids) == (2, 1.1, {7})
    with pytest.raises(Qwen4ExpError, match=r"num_beams=4.*--override-generation-config"):
        Defaults.of({"num_beams": 4}, {}, {})
    with pytest.raises(Qwen4ExpError, match="presence_penalty in the generation config must be"):
        Defaults.of({"presence_penalty": "1"}, {}, {})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], r"cannot listen on '127\.0\.0\.1', port \d+.*Choose another"),
        (["--port", "70000"], "--port must be"),
        (["--api-key", ""], "API key must be"),
        (["--max-queued-requests", "-1"], "at least 0"),
        (["--gpu-memory-utilization", "90"], "from 0.01 to 1"),
    ],
)
def test_refusals_come_before_the_model_is_looked_for(capsys, flags, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert cli.main(["serve", "absent", "--port", str(taken.getsockname()[1]), *flags]) == 1
    assert re.search(message, capsys.readouterr().err)


def test_without_the_extra(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "qwen4exp.server.app", raising=False)
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert cli.main(["serve", "tiny"]) == 1
    assert "needs fastapi. Run `pip install 'graphsplit[serve]'`" in capsys.readouterr().err
