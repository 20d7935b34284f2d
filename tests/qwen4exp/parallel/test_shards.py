"""What each rank holds. These need no other process."""

import json
import math

import pytest
import torch

import graphsplit
from qwen4exp import LLM, Qwen4ExpError, cli, memory
from qwen4exp.checkpoint import loader, validation, weights
from qwen4exp.checkpoint.names import destinations
from qwen4exp.config import Shard, parse_config, read_config
from qwen4exp.model.model import Qwen4Exp
from qwen4exp.model.state import StateLayout, StatePool
from qwen4exp.parallel.shards import shard_config
from qwen4exp.settings import Settings
from tests.qwen4exp.parallel.support import CONFIG
from tests.qwen4exp.support import FP8_CONFIG, OFFICIAL_CONFIG, write

OFFICIAL = read_config(OFFICIAL_CONFIG)


def allocated(config, shard):
    model = Qwen4Exp(shard_config(config, shard), with_mtp=True)
    weights.allocate(model, torch.device("cpu"), torch.float32)
    return model


def test_the_official_model_on_eight_ranks():
    for rank in range(8):
        model = Qwen4Exp(shard_config(OFFICIAL, Shard(rank, 8, True)), with_mtp=True)
        for layer in [*model.layers, *model.mtp.layers]:
            experts = layer.mlp.experts
            assert (experts.first, experts.gate_up_proj.shape) == (64 * rank, (64, 1280, 2560))
            assert experts.down_proj.is_meta
        assert (model.config.num_attention_heads, model.config.num_key_value_heads) == (3, 1)


def test_memory_of_each_rank(capsys):
    """By hand: 120.8B of experts and 51.2B of table divide, and 0.75B of the other 4.9B do not.

    Nor does the tower's 0.45B.
    """
    assert cli.main(["memory", str(OFFICIAL_CONFIG), "--enable-expert-parallel"]) == 0
    printed = capsys.readouterr().out
    rows = [line.split("│")[1:-1] for line in printed.splitlines() if " of 512" in line]
    assert [int(row[0]) for row in rows] == [1, 2, 4, 8]
    for ranks, experts, held, table, _, token in rows:
        count = int(ranks)
        assert experts.strip() == f"{512 // count} of 512"
        assert float(held) == pytest.approx(2 * ((120.8 + 4.15) / count + 0.75 + 0.45), abs=0.3)
        assert float(table) == pytest.approx(102.4 / count, abs=0.1)
        assert float(token) == pytest.approx(25.3 if count == 1 else 13.1, abs=0.1)
    print(printed)


@pytest.mark.parametrize("mode", ["compiled", "breakable"])
def test_collectives_add_no_split_point(mode):
    meta, found = torch.device("meta"), []
    for shard in (Shard(), Shard(1, 4, True)):
        config = shard_config(parse_config(CONFIG), shard)
        state = StatePool(StateLayout(config, torch.float32, torch.float32), 1, 1, meta).layers
        ids = torch.zeros(5, dtype=torch.int32, device=meta)
        model = graphsplit.wrap(Qwen4Exp(config).to(meta), mode)
        report = graphsplit.explain(model, ids, ids[:, None].repeat(1, 3), state)
        found.append(([point.op for point in report.split_points], len(report.fusions)))
    assert found[0] == found[1]
    assert len(found[0][0]) == 3


@pytest.mark.parametrize("splits_experts", [False, True])
@pytest.mark.parametrize("changes", [{}, FP8_CONFIG | {"moe_intermediate_size": 512}])
def test_each_rank_reads_its_part_alone(tmp_path, monkeypatch, splits_experts, changes):
    """Which is also the part that it keeps of random weights."""
    monkeypatch.setattr(memory, "ELEMENTS", 3000)
    whole = allocated(config := parse_config(CONFIG | changes), Shard())
    weights.randomize(whole, 0)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes))
    write(tmp_path, {name: view.contiguous() for name, view in destinations(whole).items()})
    _, stored = validation.inspect(tmp_path, Settings(draft_tokens=1))
    for rank in (0, 2, 3):
        loaded, drawn = (allocated(config, Shard(rank, 4, splits_experts)) for _ in range(2))
        loader.load(loaded, stored, progress_bar=False)
        weights.randomize(drawn, 0)
        held = destinations(loaded)
        for name, view in destinations(drawn).items():
            assert torch.equal(held[name].float(), view.float()), name
        boxes = [read.box for _, reads in loader._reads(loaded, stored) for read in reads]
        read = sum(math.prod(each.stop - each.start for each in box) for box in boxes)
        assert read == sum(view.numel() for view in held.values())
        name = "model.language_model.layers.1.self_attn.k_proj.weight"
        assert torch.equal(held[name], destinations(whole)[name].chunk(2)[rank // 2])


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"tensor_parallel_size": 3}, r"3, .* num_attention_heads \(4\).*Use 1 or 2 or 4\."),
        ({"linear_num_value_heads": 6, "linear_num_key_heads": 2}, {}, r"key_heads \(2\)"),
        ({"num_attention_heads": 12, "num_key_value_heads": 6}, {}, r"num_key_value_heads \(6\)"),
        ({"vocab_size": 26}, {}, r"vocab_size \(26\)"),
        ({"num_experts": 6}, {"enable_expert_parallel": True}, r"num_experts \(6\)"),
        ({"moe_intermediate_size": 30}, {}, r"\(30\).*or set enable_expert_parallel"),
        (FP8_CONFIG, {}, "FP8 blocks.*or set enable_expert_parallel"),
        ({}, {"tensor_parallel_size": 0}, "tensor_parallel_size must be"),
        ({}, {"split_ops": [lambda x: x]}, "cannot be sent to the other ranks"),
    ],
)
def test_refusals_come_before_any_process(monkeypatch, changes, options, message):
    monkeypatch.delattr("subprocess.Popen")
    with pytest.raises(Qwen4ExpError, match=message):
        LLM.random(CONFIG | changes, device="cpu", **{"tensor_parallel_size": 4} | options)


def test_devices(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    settings = Settings(device="cuda:2", tensor_parallel_size=2).as_rank(1)
    assert (str(settings.device), settings.shard) == ("cuda:3", Shard(1, 2))
    with pytest.raises(Qwen4ExpError, match="from cuda:2 on, torch sees 2 GPUs"):
        Settings(device="cuda:2", tensor_parallel_size=4)

    given = {"RANK": 6, "WORLD_SIZE": 8, "LOCAL_RANK": 2, "MASTER_ADDR": "-", "MASTER_PORT": 1}
    for name, value in given.items():
        monkeypatch.setenv(name, str(value))
    settings, alone = Settings(device="cuda"), Settings(device="cuda", tensor_parallel_size=1)
    assert (str(settings.device), settings.shard) == ("cuda:2", Shard(6, 8))
    assert (str(alone.device), alone.shard) == ("cuda:2", Shard())
    with pytest.raises(Qwen4ExpError, match="is 4, but torchrun started 8"):
        Settings(device="cuda", tensor_parallel_size=4)
