import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import qwen4exp
from qwen4exp import Qwen4ExpError, memory
from qwen4exp.checkpoint import weights
from qwen4exp.checkpoint.names import destinations
from qwen4exp.config import parse_config, read_config
from qwen4exp.model.model import Qwen4Exp
from qwen4exp.tokenizer import tokenizer_in
from tests.qwen4exp.support import (
    FP8_CONFIG,
    INDEX,
    OFFICIAL_CONFIG,
    TINY,
    assert_rows_close,
    ids_of,
    load,
    oracle_config,
    oracle_logits,
    randomized,
    read,
    small,
    tokens,
    write,
)

IDS = ids_of(40)
PLE = "model.layers.1.ple.ple_embedding."


def official_shapes():
    """The published model and its draft layer, written apart from the code that builds them."""

    def weights(prefix, **shapes):
        return {f"{prefix}{name.replace('__', '.')}.weight": s for name, s in shapes.items()}

    mixer = {
        "hc_norm": (10240,),
        "input_mix_weight_down": (320, 10240),
        "input_mix_weight_up": (10240, 320),
    }
    text = weights("", embed_tokens=(248320, 2560)) | weights("hyper_connection_mixer.", **mixer)
    for index in range(48):
        layer = {
            **weights("attn_hyper_connection.", **mixer, block_inject_weight=(4, 10240)),
            **weights("mlp_hyper_connection.", **mixer, block_inject_weight=(4, 10240)),
            **weights("mlp.", gate=(512, 2560), shared_expert_gate=(1, 2560)),
            **weights("mlp.shared_expert.", gate_proj=(640, 2560), up_proj=(640, 2560)),
            **weights("mlp.shared_expert.", down_proj=(2560, 640)),
            "mlp.experts.gate_up_proj": (512, 1280, 2560),
            "mlp.experts.down_proj": (512, 2560, 640),
        }
        if index % 4 == 3:
            layer |= weights("self_attn.", q_proj=(12288, 2560), o_proj=(2560, 6144))
            layer |= weights("self_attn.", k_proj=(512, 2560), v_proj=(512, 2560))
            layer |= weights("self_attn.", q_norm=(256,), k_norm=(256,))
            layer |= weights("self_attn.indexer.", index_qk_proj=(640, 2560))
            layer |= weights("self_attn.indexer.", q_layernorm=(128,), k_layernorm=(128,))
        else:
            layer |= weights("linear_attn.", in_proj_qkv=(10240, 2560), in_proj_z=(6144, 2560))
            layer |= weights("linear_attn.", in_proj_a=(48, 2560), in_proj_b=(48, 2560))
            layer |= weights("linear_attn.", conv1d=(10240, 1, 4), norm=(128,))
            layer |= weights("linear_attn.", out_proj=(2560, 6144))
            layer |= {"linear_attn.A_log": (48,), "linear_attn.dt_bias": (48,)}
        text |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    ple, table = "layers.1.ple.", "layers.1.ple.ple_embedding."
    text |= weights(ple, key_proj=(10240, 2560), value_proj=(2560, 2560), conv1d=(10240, 1, 4))
    text |= weights(ple, norm_key=(10240,), norm_query=(10240,), norm_conv=(10240,))
    text |= {f"{table}ngram_embedding.shard_{n}.weight": (2500012, 160) for n in range(128)}
    text |= {f"{table}ngram_heads_{name}": (16,) for name in ("vocab_sizes", "offsets")}
    text[f"{table}layer_multipliers"] = (3,)
    named = {f"model.language_model.{name}": shape for name, shape in text.items()}
    draft = {n.replace(".47.", ".0."): s for n, s in text.items() if n.startswith("layers.47.")}
    draft |= weights("", fc_embedding=(2560, 2560), fc_hidden=(2560, 2560))
    draft |= weights("", pre_fc_norm_embedding=(2560,), pre_fc_norm_hidden=(10240,))
    draft |= weights("hyper_connection_mixer.", **mixer)
    named |= {f"mtp.{name}": shape for name, shape in draft.items()}
    tower = weights("", patch_embed__proj=(1152, 3, 2, 16, 16))
    tower |= weights("merger.", norm=(1152,), linear_fc1=(4608, 4608), linear_fc2=(2560, 4608))
    for index in range(27):
        block = f"blocks.{index}."
        tower |= weights(block, norm1=(1152,), norm2=(1152,))
        tower |= weights(block, attn__qkv=(3456, 1152), attn__proj=(1152, 1152))
        tower |= weights(block, mlp__linear_fc1=(4304, 1152), mlp__linear_fc2=(1152, 4304))
    tower |= {name.replace(".weight", ".bias"): shape[:1] for name, shape in tower.items()}
    tower |= weights("", pos_embed=(2304, 1152))
    named |= {f"model.visual.{name}": shape for name, shape in tower.items()}
    return named | {"lm_head.weight": (248320, 2560)}


def test_official_names_and_shapes():
    with torch.device("meta"):
        model = Qwen4Exp(read_config(OFFICIAL_CONFIG), with_mtp=True)
    assert all(parameter.is_meta for parameter in model.parameters())
    shapes = {name: view.shape for name, view in destinations(model).items()}
    assert shapes == official_shapes()
    assert len(shapes) == 1658, "all published tensors"


def test_official_fp8_names_and_shapes():
    config = json.loads(OFFICIAL_CONFIG.read_text()) | FP8_CONFIG
    model = Qwen4Exp(parse_config(config), with_mtp=True)
    views = destinations(model)
    assert len(views) == 152_089
    for owner in ("model.language_model.layers.47", "mtp.layers.0"):
        for kind, shape in {"gate": (5, 20), "up": (5, 20), "down": (20, 5)}.items():
            name = f"{owner}.mlp.experts.511.{kind}_proj.weight"
            assert views[name].dtype == torch.float8_e4m3fn
            assert views[f"{name}_scale_inv"].shape == shape
    size = sum(p.numel() * min(p.itemsize, 2) for p in model.parameters())
    assert size / 1e9 == pytest.approx(185.5, abs=0.1)


@pytest.mark.parametrize("cut", [torch.chunk, torch.tensor_split])
def test_official_layout(oracle, tmp_path, device, capsys, cut):
    """With over ten table shards, whose order as text is not their order."""
    tensors = {
        "model.visual.pos_embed.weight": torch.ones(2),
        "mtp.fc_hidden.weight": torch.ones(2),
    }
    for name, tensor in oracle.state_dict().items():
        name = name.replace("model.", "model.language_model.")
        if name.endswith("ngram_embedding.weight"):
            shards = enumerate(cut(tensor, 13))
            tensors |= {name.replace(".weight", f".shard_{n}.weight"): rows for n, rows in shards}
        else:
            tensors[name] = tensor
    write(tmp_path, tensors)
    config = {"model_type": "qwen4_exp", "text_config": TINY | {"split_ngram_parts": 13}}
    (tmp_path / "config.json").write_text(json.dumps(config))

    llm = load(tmp_path, device, progress_bar=True)
    assert_rows_close(llm.logits(IDS), oracle_logits(oracle, IDS))
    notices = capsys.readouterr().err
    assert all(word in notices for word in ("1 vision tensor", "1 MTP draft tensor", "Loading"))


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("with_vision", [True, False])
def test_save_pretrained(tmp_path, with_vision, original_format):
    config = oracle_config(split_ngram_parts=500)  # More than this table yields.
    if with_vision:
        vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16}
        whole = transformers.Qwen4ExpConfig(text_config=config, vision_config=vision)
        oracle = randomized(transformers.Qwen4ExpForConditionalGeneration(whole))
    else:
        oracle = randomized(transformers.Qwen4ExpForCausalLM(config))
    oracle.save_pretrained(tmp_path, save_original_format=original_format)
    assert_rows_close(load(tmp_path).logits(IDS), oracle_logits(oracle, IDS))


def test_tensors_are_read_in_parts(oracle, saved, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(memory, "ELEMENTS", 1000)
        llm = load(saved)
    assert_rows_close(llm.logits(IDS), oracle_logits(oracle, IDS))


def test_stored_dtype_is_converted(folder):
    wanted = load(folder, dtype="bfloat16").logits(IDS)
    write(
        folder, {n: t.bfloat16() if t.is_floating_point() else t for n, t in read(folder).items()}
    )
    (folder / INDEX).unlink()  # The shards are found without it.
    assert torch.equal(load(folder, dtype="bfloat16").logits(IDS), wanted)


@pytest.mark.parametrize("change", [{"seed": 1}, {"tie_word_embeddings": True}], ids=str)
def test_what_is_stored_wins_over_what_the_config_implies(oracle, folder, change):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))
    assert_rows_close(load(folder).logits(IDS), oracle_logits(oracle, IDS))


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
def test_one_shard_is_held_at_a_time(folder, monkeypatch):
    held, copy = [], torch.Tensor.copy_

    def mapped():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line.rpartition("/")[2] for line in lines if str(folder) in line}

    monkeypatch.setattr(torch.Tensor, "copy_", lambda *args: held.append(mapped()) or copy(*args))
    _alive = load(folder)
    assert max(map(len, held)) == 1
    assert len(set().union(*held)) > 3
    assert not mapped()


@pytest.fixture
def no_allocation(monkeypatch):
    monkeypatch.setattr(weights, "allocate", lambda *_: pytest.fail("the fault was found late"))


@pytest.mark.usefixtures("no_allocation")
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("lm_head.weight", None, "is missing"),
        ("model.layers.2.mlp.experts.5.up_proj.weight", None, "is missing"),
        (PLE + "ngram_embedding.shard_2.weight", None, "is missing"),
        (PLE + "ngram_embedding.shard_3.weight", None, "is missing"),
        (PLE + "ngram_embedding.shard_1.weight", torch.ones(5, 4), r"has shape \[5, 4\]"),
        ("model.layers.0.linear_attn.A_log", torch.ones(1), r"has shape \[1\], not \[6\]"),
        ("model.layers.0.linear_attn.A_log", torch.ones(6).to(torch.float8_e4m3fn), "dtype F8"),
        (PLE + "layer_multipliers", torch.ones(3), "has dtype F32, not I64"),
        ("model.layers.3.self_attn.q_proj.bias", torch.ones(512), "is no part of this model"),
    ],
)
def test_bad_tensor_is_named(folder, name, value, message):
    write(folder, {n: t for n, t in (read(folder) | {name: value}).items() if t is not None})
    with pytest.raises(Qwen4ExpError, match=f":\n  '{name}' .*{message}.*\nCheck"):
        load(folder)


@pytest.mark.usefixtures("no_allocation")
@pytest.mark.parametrize("kept", [0, 20, -1])
def test_bad_shard_is_named(folder, kept):
    shard = sorted(folder.glob("*.safetensors"))[2]
    shard.write_bytes(shard.read_bytes()[:kept])
    with pytest.raises(Qwen4ExpError, match=f"{shard.name} is truncated"):
        load(folder)


@pytest.mark.usefixtures("no_allocation")
def test_missing_shards_are_named(folder):
    first, _, third, *_ = sorted(folder.glob("*.safetensors"))
    first.unlink()
    third.unlink()
    with pytest.raises(Qwen4ExpError, match=f"lacks shards .*: {first.name}, {third.name}. Copy"):
        load(folder)


def test_two_saves_in_one_folder(oracle, folder):
    shards = [*folder.glob("*.safetensors")]
    save_file(read(folder), folder / "model.safetensors")
    with pytest.raises(Qwen4ExpError, match="Remove the older"):
        load(folder)
    for shard in shards:
        shard.unlink()
    assert_rows_close(load(folder).logits(IDS), oracle_logits(oracle, IDS))


def test_index_stays_in_its_folder(folder):
    (folder / INDEX).write_text(json.dumps({"weight_map": {"a": "../model.safetensors"}}))
    with pytest.raises(Qwen4ExpError, match="no file beside it"):
        load(folder)


def test_shard_that_disagrees_with_the_index(folder):
    first, second, *_ = sorted(folder.glob("*.safetensors"))
    save_file(load_file(first) | load_file(second), folder / "both")
    (folder / "both").replace(first)
    with pytest.raises(Qwen4ExpError, match=f"in {first.name} is also in {second.name}"):
        load(folder)
    save_file({}, second)
    with pytest.raises(Qwen4ExpError, match=f"{second.name} lacks the tensor '"):
        load(folder)


def test_hash_that_leaves_the_table(folder):
    write(folder, read(folder) | {PLE + "ngram_heads_offsets": torch.full((16,), 10**6)})
    with pytest.raises(Qwen4ExpError, match="point outside its table"):
        load(folder)


def test_no_checkpoint(tmp_path, saved):
    for given in (tmp_path / "absent", "a" * 5000, "~no one", "tiny", saved / INDEX, None):
        with pytest.raises(Qwen4ExpError, match="is not a folder"):
            load(given)
    with pytest.raises(Qwen4ExpError, match=r"cannot read .*config.json"):
        load(tmp_path)
    shutil.copy(saved / "config.json", tmp_path)
    with pytest.raises(Qwen4ExpError, match="has no weights"):
        load(tmp_path)


def test_hub_name(oracle, saved, tmp_path, monkeypatch):
    """Through the hub's client, from its cache."""
    repository, commit = tmp_path / "models--owner--tiny", "a" * 40
    shutil.copytree(saved, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_rows_close(load("owner/tiny").logits(IDS), oracle_logits(oracle, IDS))
    with pytest.raises(Qwen4ExpError, match="owner/other is not a folder, and downloading it"):
        load("owner/other")


def test_download_takes_every_file_that_is_read(folder, tokenizer, monkeypatch):
    def snapshot(name, allow_patterns):
        names = sorted(path.name for path in folder.iterdir())
        wanted = huggingface_hub.utils.filter_repo_objects(
            [*names, "pytorch_model.bin"], allow_patterns=allow_patterns
        )
        assert [*wanted] == names
        return folder

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda name, file: folder / file)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    assert load("owner/tiny").generate("10234")[0].text


@pytest.mark.hub
def test_hub_model_of_another_kind():
    with pytest.raises(Qwen4ExpError, match="model_type must be 'qwen4_exp'"):
        qwen4exp.LLM("HuggingFaceTB/SmolLM2-135M-Instruct", **small())


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_stop_ids_outside_the_text_config(folder, file):
    (whole,) = tokens(load(folder), [IDS])
    (folder / file).write_text(json.dumps({"eos_token_id": "end", "text_config": TINY}))
    with pytest.raises(Qwen4ExpError, match=f"eos_token_id in .*/{file} must be"):
        load(folder)
    (folder / file).write_text(json.dumps({"eos_token_id": [whole[3], 1], "text_config": TINY}))
    (completion,) = load(folder).generate([IDS])
    assert completion.token_ids == whole[: whole.index(whole[3]) + 1]


def test_text(folder, tokenizer):
    text = "naïve 猫 10234"
    of_text, of_ids = load(folder).generate([text, tokenizer.encode(text)], ignore_eos=True)
    assert of_text.token_ids == of_ids.token_ids
    assert of_text.text == tokenizer.decode(of_text.token_ids, skip_special_tokens=True) != ""
    assert tokenizer_in(folder).decode([0, *tokenizer.encode(text), 1]) == text

    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(Qwen4ExpError, match="cannot load the tokenizer"):
        load(folder)


def test_no_tokenizer(saved):
    llm = load(saved)
    assert llm.generate([IDS])[0].text is None
    with pytest.raises(Qwen4ExpError, match=r"has no tokenizer.json"):
        llm.generate("text")
