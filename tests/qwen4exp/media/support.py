"""A tiny checkpoint with a tower, files as people save them, and transformers as the oracle."""

import base64
import copy
import importlib.util
import io
import json
from fractions import Fraction

import numpy
import pytest
import torch
import transformers
from PIL import Image

from qwen4exp.engine.requests import SamplingParams
from qwen4exp.model.presets import TOWERS
from tests.qwen4exp.server.support import VOCABULARY, byte_level_tokenizer
from tests.qwen4exp.support import TWO_LAYERS, load, oracle_config, randomized

TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
IMAGE, VIDEO = (TOKENS[0] + pad + TOKENS[1] for pad in TOKENS[2:])
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if 'text' in part %}{{ part.text }}"
    "{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CUTS = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}
# No default of transformers' is among these, so none can stand in for the files unnoticed.
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.3, 0.4]}
SIZES = {
    "preprocessor_config.json": {"shortest_edge": 4 * 1024, "longest_edge": 160 * 1024},
    "video_preprocessor_config.json": {"shortest_edge": 4 * 1024, "longest_edge": 100 * 1024},
}
needs_torchvision = pytest.mark.skipif(
    not importlib.util.find_spec("torchvision"), reason="transformers' videos need torchvision"
)


def vision_tokenizer():
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(TOKENS, special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def save_checkpoint(folder):
    """Returns the oracle."""
    tokenizer = vision_tokenizer()
    names = [f"{name}_token_id" for name in ("vision_start", "vision_end", "image", "video")]
    config = transformers.Qwen4ExpConfig(
        text_config=oracle_config(TWO_LAYERS, vocab_size=VOCABULARY),
        vision_config=copy.deepcopy(TOWERS["tiny"]),
        **dict(zip(names, tokenizer.convert_tokens_to_ids(TOKENS), strict=True)),
    )
    oracle = randomized(transformers.Qwen4ExpForConditionalGeneration(config))
    oracle.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for name, size in SIZES.items():
        (folder / name).write_text(json.dumps(CUTS | COLOURS | {"size": size}))
    return oracle


def seeing(folder, device="cpu", **options):
    return load(folder, device, **{"language_model_only": False} | options)


def picture(width, height, seed=0):
    """Smooth, so that it survives a lossy format, and with no symmetry."""
    coarse = numpy.random.default_rng(seed).integers(256, size=(3, 4, 3), dtype=numpy.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def saved_as(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def film(count, width=96, height=64):
    return [numpy.array(picture(width, height, seed)) for seed in range(count)]


def video_file(frames, kind="mp4", fps=10, times=None, rotation=(), keyframes=7, **options):
    """`times` are in milliseconds. `rotation` is degrees, and whether to mirror after that."""
    av = pytest.importorskip("av")
    codec = {"webm": "libvpx-vp9"}.get(kind, "libx264")
    file = options.pop("file", None) or io.BytesIO()
    with av.open(file, "w", kind, options=options) as container:
        stream = container.add_stream(codec, fps, {"g": str(keyframes)})
        stream.height, stream.width = frames[0].shape[:2]
        stream.bit_rate = 10**6
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(*rotation)
        for index, array in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(array, "rgb24")
            frame.pts = times[index] if times else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue() if isinstance(file, io.BytesIO) else None


def oracle_inputs(folder, text, images=(), videos=()):
    """A video is its frames and their rate."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for_images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    if videos:
        for_videos = transformers.Qwen3VLVideoProcessor.from_pretrained(folder)
        return transformers.Qwen3VLProcessor(for_images, tokenizer, for_videos)(
            # transformers 5.17 would keep the marker's start and end around the clip.
            text=[text.replace(VIDEO, TOKENS[3])],
            images=[*images] or None,
            videos=[numpy.stack(frames) for frames, _ in videos],
            video_metadata=[{"total_num_frames": len(x), "fps": fps} for x, fps in videos],
            return_tensors="pt",
        )
    inputs, (first, *others) = for_images([*images], return_tensors="pt"), text.split(TOKENS[2])
    pads = [TOKENS[2] * (int(grid.prod()) // 4) for grid in inputs.image_grid_thw]
    text = first + "".join(map(str.__add__, pads, others))
    ids = tokenizer(text, return_tensors="pt").input_ids
    is_image = ids == tokenizer.convert_tokens_to_ids(TOKENS[2])
    return {**inputs, "input_ids": ids, "mm_token_type_ids": is_image.int()}


def assert_as_in_transformers(llm, oracle, prompt, inputs, steps=8):
    """The logits of the prompt and of each decode, and the greedy tokens."""
    (request,) = llm._run([prompt], SamplingParams(max_tokens=steps + 1), keeps_logits=True)
    inputs = {name: value for name, value in inputs.items() if name != "attention_mask"}
    length = inputs["input_ids"].shape[1]
    assert request.tokens[:length] == inputs["input_ids"][0].tolist()
    inputs["input_ids"] = torch.tensor([request.tokens[:-1]])
    inputs["mm_token_type_ids"] = torch.nn.functional.pad(inputs["mm_token_type_ids"], (0, steps))
    wanted = oracle(**inputs, use_cache=False).logits[0]
    torch.testing.assert_close(torch.cat(request.logits), wanted, rtol=0, atol=1e-4)
    assert request.generated == wanted[length - 1 :].argmax(1).tolist()
