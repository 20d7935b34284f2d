import json
import re
import sys
from types import SimpleNamespace

import pytest
import torch
from rich.console import Console

from qwen4exp import cli
from qwen4exp.bench.floor import decode_work, prefill_work
from qwen4exp.bench.report import profile_table, report
from qwen4exp.config import parse_config
from qwen4exp.model.model import Qwen4Exp
from qwen4exp.model.presets import PRESETS
from qwen4exp.model.state import StateLayout, StatePool


def decode_bytes(*args, **kwargs):
    return sum(work.bytes for work in decode_work(*args, **kwargs).values())


def test_bench(capsys):
    assert cli.main(["bench", "tiny", "--skip", "compiled", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert [*figures["modes"]] == ["eager", "breakable"]
    one, sixteen, _, long = figures["modes"]["eager"]["decodes"]
    sizes = [sum(size for size, _ in step["work"].values()) for step in (one, long, sixteen)]
    assert (one["experts"], sizes[0] < sizes[1] < sizes[2]) == (2, True)
    assert sixteen["experts"] > 0.9 * figures["even_experts"]

    console = Console(width=200)
    console.print(*report(figures, profiles=True))
    (row,) = re.findall(r"1 at 16 +│ transformers +│ ([\d.]+) +│ ([\d.]+)", capsys.readouterr().out)
    wanted = figures["transformers"]["decode_ms"], 1e3 * sizes[0] / figures["bandwidth"]
    assert [*map(float, row)] == pytest.approx(wanted, abs=0.006)


def test_transformers_without_the_model_is_refused_at_once(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(__spec__=json.__spec__))
    assert cli.main(["bench", "tiny"]) == 1
    assert capsys.readouterr().err.startswith("qwen4exp: transformers 5.17 or later")


def test_floor_at_real_widths():
    """13.23 GB of weights, 226 MB of recurrent state, and 25 MB of keys and values."""
    config, meta = parse_config(PRESETS["bench"]), torch.device("meta")
    pool = StatePool(StateLayout(config, torch.bfloat16, torch.float32), 1, 1, meta)
    engine = SimpleNamespace(model=Qwen4Exp(config).bfloat16(), pool=pool)
    wanted = 13_232_500_480 + 226_492_416 + 1024 * 24_576
    assert decode_bytes(engine, 1, 1024, experts=10) == pytest.approx(wanted, rel=1e-5)
    wanted += 1024 * 24_576 + 131_072 * 768
    assert decode_bytes(engine, 1, 131_072, experts=10) == pytest.approx(wanted, rel=1e-5)


def test_each_kernel_has_its_own_floor():
    config, meta = parse_config(PRESETS["bench"]), torch.device("meta")
    pool = StatePool(StateLayout(config, torch.bfloat16, torch.float32), 1, 1, meta)
    settings = SimpleNamespace(dtype=torch.bfloat16)
    engine = SimpleNamespace(model=Qwen4Exp(config).bfloat16(), pool=pool, settings=settings)
    decode, prefill = decode_work(engine, 1, 1024, experts=10), prefill_work(engine, 4096)
    expert, up = 3 * 2560 * 640, 97 * 10_240 * 320
    wanted = {"_moe_gate_up": 48 * 20 * expert // 3, "_moe_down": 48 * 11 * expert // 3}
    wanted["_route_one"] = 48 * (2 * 640 + 64 + 1) * 2560
    for kernel, weights in wanted.items():
        assert decode[kernel].bytes == 2 * weights
    few, many = (decode_work(engine, batch, 1024, experts=10) for batch in (16, 64))
    assert few["_hyper_mix"].bytes == many["_hyper_up"].bytes == 2 * up
    assert prefill["_expert_products"] == (2 * 48 * 64 * expert, 2 * 4096 * 48 * 10 * expert)
    assert prefill["_hyper_up"] == (2 * up, 2 * 4096 * up)

    packages = "qwen4exp.ops.", "graphsplit_passes."
    ops = [module for name, module in sys.modules.items() if name.startswith(packages)]
    assert {*decode, *few, *prefill} - {name for module in ops for name in vars(module)} == {
        "cuBLAS"
    }


def test_profile_puts_the_largest_gap_first():
    profile = {"(idle)": (0, 9), "slow": (2, 5), "wasteful": (1, 3)}
    console = Console(width=200, record=True)
    console.print(profile_table("step", profile, {"slow": 4.5, "wasteful": 1}))
    rows = re.findall(r"│ (\S+) +│ \d+ +│ \S+ +│ (\S+) +│ (\S+)", console.export_text())
    assert rows == [("wasteful", "1.000", "2.000"), ("slow", "4.500", "0.500")]
