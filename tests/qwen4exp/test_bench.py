import json
import re
import sys
from types import SimpleNamespace

import pytest
import torch
from rich.console import Console

from qwen4exp import cli
from qwen4exp.bench.floor import decode_bytes
from qwen4exp.bench.report import report
from qwen4exp.config import parse_config
from qwen4exp.model import Qwen4Exp
from qwen4exp.presets import PRESETS
from qwen4exp.state import Layout, Pool


def test_bench(capsys):
    assert cli.main(["bench", "tiny", "--skip", "compiled", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert [*figures["modes"]] == ["eager", "breakable"]
    one, sixteen, long = figures["modes"]["eager"]["decodes"]
    assert (one["experts"], one["bytes"] < long["bytes"] < sixteen["bytes"]) == (2, True)
    assert sixteen["experts"] > 0.9 * figures["even_experts"]

    console = Console(width=200)
    console.print(*report(figures, profiles=True))
    (row,) = re.findall(r"1 at 16 +│ transformers +│ ([\d.]+) +│ ([\d.]+)", capsys.readouterr().out)
    wanted = figures["transformers"]["decode_ms"], 1e3 * one["bytes"] / figures["bandwidth"]
    assert [*map(float, row)] == pytest.approx(wanted, abs=0.006)


def test_transformers_without_the_model_is_refused_at_once(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(__spec__=json.__spec__))
    assert cli.main(["bench", "tiny"]) == 1
    assert capsys.readouterr().err.startswith("qwen4exp: transformers 5.17 or later")


def test_floor_at_real_widths():
    """13.23 GB of weights, 226 MB of recurrent state, and 25 MB of keys and values."""
    config, meta = parse_config(PRESETS["bench"]), torch.device("meta")
    pool = Pool(Layout(config, torch.bfloat16, torch.float32), 1, 1, meta)
    engine = SimpleNamespace(model=Qwen4Exp(config).bfloat16(), pool=pool)
    wanted = 13_232_500_480 + 226_492_416 + 1024 * 24_576
    assert decode_bytes(engine, 1, 1024, experts=10) == pytest.approx(wanted, rel=1e-5)
    wanted += 1024 * 24_576 + 131_072 * 768
    assert decode_bytes(engine, 1, 131_072, experts=10) == pytest.approx(wanted, rel=1e-5)


def test_each_draft_adds_the_draft_layer_and_the_head_to_the_floor():
    config, meta = parse_config(PRESETS["bench"]), torch.device("meta")
    model = Qwen4Exp(config, with_mtp=True).bfloat16()

    def floor(drafts):
        pool = Pool(Layout(config, torch.bfloat16, torch.float32, drafts=drafts), 1, 1, meta)
        return decode_bytes(SimpleNamespace(model=model, pool=pool), 1, 1024, experts=10)

    # With all 512 experts and their router's rows, that would be the official 2.6 billion.
    weights, unchosen_experts, head = 403_994_368, 54 * 3 * 2560 * 640, 248_320 * 2560
    keys_and_values = 1024 * 2 * 2 * 256
    each = 2 * (weights - unchosen_experts + head + keys_and_values)
    assert floor(2) - floor(0) == pytest.approx(2 * each)
