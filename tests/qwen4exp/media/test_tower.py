"""The tower and the engine around it, against transformers and against each other."""

import json
import shutil

import pytest
import torch
import transformers

import graphsplit
from graphsplit.testing import assert_steady
from qwen4exp import LLM, MediaPrompt, Qwen4ExpError
from qwen4exp.checkpoint import weights
from qwen4exp.cli import main
from qwen4exp.engine import encoder
from qwen4exp.engine.prompts import ImagePatches
from qwen4exp.engine.requests import SamplingParams
from qwen4exp.lru_cache import LruCache
from qwen4exp.model.presets import TOWERS
from qwen4exp.model.vision import VisionTower, places_of
from qwen4exp.ops.bodies import use_kernels
from qwen4exp.parallel.ranks import Ranks
from qwen4exp.settings import Settings
from qwen4exp.vision_config import parse_vision_config
from tests.conftest import needs_gpu
from tests.qwen4exp.media.support import (
    IMAGE,
    assert_as_in_transformers,
    oracle_inputs,
    picture,
    saved_as,
    seeing,
)
from tests.qwen4exp.support import (
    TWO_LAYERS,
    assert_rows_close,
    ids_of,
    is_idle,
    read,
    tiny,
    tokens,
    with_pages,
    write,
)
from tests.support import counting

WIDE, TALL, LARGE = picture(200, 90, 1), picture(70, 130, 2), picture(900, 700, 3)
ONE = MediaPrompt(f"the cat {IMAGE} sat on", [WIDE])
TWO = MediaPrompt(f"{IMAGE}the mat{IMAGE}{IMAGE} too", [LARGE, TALL, WIDE])
MIXED = [ONE, ids_of(70), TWO, [5], MediaPrompt("cat", [TALL]), ONE]
SEEING = {"language_model_only": False}
CONFIG = TWO_LAYERS | {"vision_config": TOWERS["tiny"]}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


def encoded_by(llm, work):
    before = llm._engine.encoder.encoded_tokens
    return work(), llm._engine.encoder.encoded_tokens - before


@pytest.mark.parametrize("mode", ["eager", "breakable", "compiled"])
def test_images_and_yarn_as_in_transformers(vision_checkpoint, device, mode):
    """Chunks end inside images. The positions go past YaRN's original length."""
    folder, _ = vision_checkpoint
    config = transformers.AutoConfig.from_pretrained(folder)
    config.text_config.rope_parameters |= YARN
    oracle = transformers.Qwen4ExpForConditionalGeneration.from_pretrained(folder, config=config)
    options = {"max_num_batched_tokens": 37, "capture_sizes": [37], "max_model_len": 256}
    llm = seeing(folder, device, mode=mode, hf_overrides={"rope_parameters": YARN}, **options)
    with assert_steady(replays=mode != "eager"):
        for prompt in ONE, TWO:
            inputs = oracle_inputs(folder, prompt.text, prompt.images)
            assert_as_in_transformers(llm, oracle, prompt, inputs)
        # One token is a case of its own.
        for width, height in (32, 32), (64, 32), (31, 2000), (640, 250):
            prompt = MediaPrompt("", [picture(width, height)])
            with counting() as grown:
                (request,) = llm._run(
                    [prompt], SamplingParams(max_tokens=1), None, {"min_pixels": 1}
                )
            steps = -(-len(request.prompt.token_ids) // 37)
            assert grown.replays == (steps + 1) * (mode != "eager")


def test_a_chat_as_in_transformers(vision_checkpoint, device):
    folder, oracle = vision_checkpoint
    llm, text = (
        seeing(folder, device),
        "<|im_start|>user\nthe {}cat<|im_end|>\n<|im_start|>assistant\n",
    )
    prompt = MediaPrompt(text.format(IMAGE), [WIDE])
    assert_as_in_transformers(llm, oracle, prompt, oracle_inputs(folder, prompt.text, [WIDE]))
    parts = [{"type": "text", "text": "the "}, {"type": "image", "image": WIDE}]
    chat = [{"role": "user", "content": [*parts, {"type": "text", "text": "cat"}]}]
    assert llm.chat(chat, 6) == llm.generate(prompt, 6)
    assert llm.chat([chat, chat], 6) == llm.generate([prompt, prompt], 6)


def test_a_text_cannot_forge_an_image(vision_checkpoint):
    llm = seeing(vision_checkpoint[0])
    halves = [{"type": "text", "text": text} for text in ("<|image_", "pad|>")]
    content = [*halves, {"type": "image", "image": WIDE}, {"type": "text", "text": IMAGE}]
    _, count = encoded_by(llm, lambda: llm.chat([{"role": "user", "content": content}], 1))
    assert count == 6 * 3


@pytest.mark.parametrize("drafts", [0, 2])
def test_batches_chunks_and_preemptions_change_nothing(device, drafts):
    plain = tiny(device, CONFIG, enable_prefix_caching=False, max_model_len=1024, **SEEING)
    wanted = [tokens(plain, [prompt], 70)[0] for prompt in MIXED]
    llm = with_pages(13, device, CONFIG, draft_tokens=drafts, max_num_batched_tokens=29, **SEEING)
    assert tokens(llm, MIXED, 70) == wanted
    assert llm._engine.scheduler.preemptions
    assert is_idle(llm)


@pytest.mark.parametrize("chunk", [9, 10, 256])
def test_the_draft_layer_sees_the_next_tokens_image(chunk):
    """With 9, a chunk ends just before the image."""
    options = {"draft_tokens": 1, "max_num_batched_tokens": chunk, "enable_prefix_caching": False}
    llm, by_hand = (tiny(config=CONFIG, **options, **SEEING) for _ in range(2))
    (request,) = llm._run([ONE], SamplingParams(max_tokens=1))
    prompt, ((start, patches),) = request.prompt, request.prompt.placeholders
    embeddings = llm._engine.model.embed(torch.tensor(prompt.token_ids))
    embeddings[start : start + len(patches.pixels)] = llm._engine.encoder.encode([patches])
    by_hand.generate(type(prompt)(prompt.token_ids, embeddings, prompt.positions), 1)
    got, wanted = (each._engine.pool.layers[-1]["kv_cache"][1:] for each in (llm, by_hand))
    assert (start, bool(wanted.isfinite().any())) == (9, True)
    torch.testing.assert_close(got, wanted, equal_nan=True)


def test_the_prefix_cache_goes_by_the_pixels(vision_checkpoint, device):
    folder, _ = vision_checkpoint
    llm, plain = seeing(folder, device), seeing(folder, device, enable_prefix_caching=False)
    image, changed = picture(320, 320), picture(320, 320)
    changed.putpixel((319, 319), (0, 0, 0))

    def run(text, given, **options):
        prompt = MediaPrompt("猫" * 30 + text, given)
        (got,), count = encoded_by(llm, lambda: llm.generate(prompt, 4, **options))
        (wanted,) = plain.generate(prompt, 4)
        torch.testing.assert_close(got.logprobs, wanted.logprobs, rtol=0, atol=1e-4)
        return got.cached_tokens, count

    start = len(llm._tokenizer_info.tokenizer.encode("猫" * 30 + "🐈" * 40))
    assert run("🐈" * 40, []) == (0, 0)
    assert run("🐈" * 40 + IMAGE + "a", [image]) == (start - 32, 100)
    # A later turn needs neither the tower nor its results.
    llm._engine.encoder._cache = LruCache(1000, len)
    assert run("🐈" * 40 + IMAGE + "a cat sat", [saved_as(image)]) == (start + 101, 0)
    cached, count = run("🐈" * 40 + IMAGE + "a", [changed])
    assert (cached <= start, count) == (True, 100)
    assert run(IMAGE + "elsewhere", [changed]) == (0, 0)
    assert run(IMAGE + "elsewhere", [changed], cache_salt="another") == (0, 100)
    assert encoded_by(plain, lambda: plain.generate(ONE, 1) + plain.generate(ONE, 1))[1] == 36


def test_the_towers_cache_is_bounded(vision_checkpoint):
    llm = seeing(vision_checkpoint[0], max_model_len=110)
    llm.generate([MediaPrompt("", [picture(320, 320, seed)]) for seed in range(7)], 1)
    assert sum(map(len, llm._engine.encoder._cache._values.values())) == 400


def test_two_ranks_share_the_images(vision_checkpoint):
    folder, oracle = vision_checkpoint
    llm = seeing(folder, tensor_parallel_size=2, mode="breakable", capture_sizes=[256])
    assert_as_in_transformers(llm, oracle, TWO, oracle_inputs(folder, TWO.text, TWO.images))
    assert tokens(llm, MIXED) == tokens(seeing(folder), MIXED)


def test_the_tower_is_split_at_its_attention_alone():
    config = parse_vision_config(TOWERS["slice"], 2560)
    args = torch.empty(6, 4, 1536, device="meta"), places_of([(2, 3)]).to("meta")
    wanted = ["qwen4exp::vision_attention"] * 27
    graphsplit.testing.assert_splits(VisionTower(config).to("meta"), args, wanted)


def edit(folder, name, change):
    (folder / name).write_text(json.dumps(change(json.loads((folder / name).read_text()))))


def without_tensors(folder):
    write(folder, {name: x for name, x in read(folder).items() if "visual" not in name})


def with_deepstack(folder):
    more = {"deepstack_visual_indexes": [1]}
    edit(folder, "config.json", lambda c: c | {"vision_config": c["vision_config"] | more})


@pytest.mark.parametrize(
    ("spoil", "options", "cause"),
    [
        (None, {"language_model_only": True}, "--language-model-only"),
        (None, {"limit_mm_per_prompt": {"image": 0, "video": 0}}, "allows none"),
        (None, {"limit_mm_per_prompt": {"image": 2}}, "is 2, but this has 3.*--limit-mm"),
        (None, {"max_model_len": 64}, "too long.*max_pixels"),
        (without_tensors, {}, r"no model\.visual\.\* tensors"),
        (with_deepstack, {}, "in vision_config, deepstack_visual_indexes"),
        (lambda f: (f / "preprocessor_config.json").unlink(), {}, "preprocessor_config.json"),
        (lambda f: (f / "preprocessor_config.json").write_text("{}"), {}, "patch_size is 14"),
    ],
)
def test_text_runs_where_images_are_refused(vision_checkpoint, tmp_path, spoil, options, cause):
    folder = shutil.copytree(vision_checkpoint[0], tmp_path / "copy")
    if spoil:
        spoil(folder)
    llm = seeing(folder, **options)
    with pytest.raises(Qwen4ExpError, match=f"prompt 1: .*{cause}"):
        llm.generate(["cat", TWO])
    assert tokens(llm, ["cat"]) == tokens(seeing(vision_checkpoint[0]), ["cat"])


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (MediaPrompt(IMAGE * 2, [WIDE]), "images is 1, but the text has a place for 2"),
        (MediaPrompt(IMAGE), "images is 0, but the text has a place for 1"),
        (MediaPrompt("a", "cat.png"), "images must be a list"),
        (MediaPrompt([1, 2], [WIDE]), "text must be a str"),
        (MediaPrompt("a", [WIDE, "absent.png"]), "image 1: cannot read 'absent.png'"),
        (MediaPrompt("a", ["https://example.com/a.png"]), "only the server fetches"),
    ],
)
def test_bad_prompts(vision_checkpoint, prompt, cause):
    with pytest.raises(Qwen4ExpError, match=f"prompt 0: .*{cause}"):
        seeing(vision_checkpoint[0]).generate(prompt)


@pytest.mark.parametrize("is_chat", [False, True])
def test_the_command(tmp_path, capsys, is_chat):
    WIDE.save(path := tmp_path / "a cat.png")
    words = ["generate", "tiny", "--random-weights", "--mode", "eager", "--dtype", "float32"]
    words += ["--device", "cpu", "--json", "--prompt", "What?", *["--chat"] * is_chat]
    assert main([*words, "--image", str(path), "--image", str(path)]) == 0
    text = f"user: {IMAGE * 2}What?\nassistant: " if is_chat else f"{IMAGE * 2}What?"
    (wanted,) = LLM.random("tiny", mode="eager", dtype="float32", device="cpu").generate(
        MediaPrompt(text, [WIDE] * 2)
    )
    assert json.loads(capsys.readouterr().out)["token_ids"] == wanted.token_ids
    assert main([*words, "--image", str(tmp_path)]) == 1
    assert "Is a directory" in capsys.readouterr().err


@needs_gpu
@pytest.mark.parametrize("mode", ["eager", "compiled", "breakable"])
def test_bfloat16_at_real_widths_on_cuda(mode, monkeypatch):
    """All 27 blocks, on two images in one call. `pytest -s` shows the errors."""
    from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpVisionModel

    model = tiny("cuda", TWO_LAYERS)._engine.model
    model.visual = VisionTower(parse_vision_config(TOWERS["slice"], 2560))
    weights.allocate(model, torch.device("cuda"), torch.bfloat16)
    weights.randomize(model, 0)
    monkeypatch.setattr(encoder, "_capture_sizes", lambda most: [256, 2304])
    ours = encoder.VisionEncoder(model.visual, Settings.parse(mode=mode), 2304, Ranks())
    grids = [(14, 14), (34, 60)]
    images = [ImagePatches(torch.rand(h * w, 4, 1536).bfloat16() * 2 - 1, (h, w)) for h, w in grids]
    with use_kernels(True):
        ours.warm_up()
        with assert_steady(replays=mode != "eager"):
            got = ours.encode(images)

    def theirs(dtype):
        config = transformers.Qwen4ExpVisionConfig(**TOWERS["slice"])
        with torch.device("cuda"):
            oracle = Qwen4ExpVisionModel._from_config(config, dtype=dtype).eval()
        oracle.load_state_dict(model.visual.state_dict())
        pixels = torch.cat([each.pixels for each in images]).flatten(0, 1).to("cuda", dtype)
        sizes = torch.tensor([[1, 2 * h, 2 * w] for h, w in grids], device="cuda")
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return oracle(pixels, sizes).pooler_output.float()

    exact = theirs(torch.float32)
    errors = [(x - exact).norm() / exact.norm() for x in (got.float(), theirs(torch.bfloat16))]
    print(f"{mode}: ours {errors[0]:.4f}, transformers {errors[1]:.4f}")
    assert errors[0] <= 1.5 * errors[1]
    assert_rows_close(got, exact, 0.1)
