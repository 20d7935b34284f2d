"""Videos: which frames are read from a file, and what the model makes of them."""

import io
import subprocess
import sys
from fractions import Fraction

import numpy
import pytest
from PIL import Image

from qwen4exp import MediaPrompt, Qwen4ExpError
from tests.qwen4exp.media.support import (
    IMAGE,
    VIDEO,
    assert_as_in_transformers,
    data_url,
    film,
    needs_torchvision,
    oracle_inputs,
    picture,
    saved_as,
    seeing,
    video_file,
)
from tests.qwen4exp.server.support import ROOT, serving

av = pytest.importorskip("av")
from qwen4exp.media import videos  # noqa: E402

FILM = film(30)


def shown(data, indices, among=FILM):
    """The frame that each one read is nearest to. All must be near."""
    errors = [
        numpy.abs(numpy.stack(among).astype(int) - frame).mean((1, 2, 3))
        for frame in videos.open_video(data).frames(indices)
    ]
    assert max(map(min, errors)) < 8
    return [int(each.argmin()) for each in errors]


@pytest.mark.parametrize("kind", ["mp4", "mov", "webm", "matroska"])
@pytest.mark.parametrize("fps", [10, Fraction(30_000, 1001)])
def test_formats(kind, fps):
    """The indices are next to each other, on keyframes, and several keyframes apart."""
    video = videos.open_video(data := video_file(FILM, kind, fps))
    assert (video.count, video.size) == (30, (96, 64))
    assert video.fps == pytest.approx(float(fps), rel=1e-6)
    for indices in [0, 1, 6, 7, 8, 22, 29], [13, 29], [*range(30)]:
        assert shown(data, indices) == indices


def test_an_animated_gif():
    first, *others = map(Image.fromarray, FILM[:9])
    data = saved_as(first, "GIF", save_all=True, append_images=others, duration=200)
    assert videos.open_video(data).fps == 5
    assert shown(data, [0, 3, 8]) == [0, 3, 8]


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, -90, 180])
def test_a_phones_rotation(degrees, is_mirrored):
    mirrored = (frame[:, ::-1] if is_mirrored else frame for frame in FILM)
    stored = [numpy.rot90(frame, -degrees // 90).copy() for frame in mirrored]
    assert shown(video_file(stored, rotation=(degrees, is_mirrored)), [0, 29]) == [0, 29]


def test_what_is_transparent_is_white():
    frames = [Image.new("RGBA", (8, 8)) for _ in range(2)]
    for index, frame in enumerate(frames):
        frame.putpixel((index, 0), (0, 0, 0, 255))
    data = saved_as(frames[0], "GIF", save_all=True, append_images=frames[1:], duration=100)
    (first,) = videos.open_video(data).frames([0])
    assert (first[0, 0].tolist(), first[1:].min()) == ([0, 0, 0], 255)


@pytest.mark.parametrize("kind", ["mp4", "webm"])
def test_a_rate_that_varies(kind):
    """A screen recording: nothing changes from 0.4 to 9 seconds."""
    data = video_file(FILM[:7], kind, times=[0, 100, 200, 300, 400, 9000, 12_000])
    assert videos.open_video(data).fps == 0.5
    assert shown(data, range(7)) == [0, 4, 4, 4, 4, 5, 6]


def test_tags_that_are_not_utf8():
    data = video_file(FILM)
    assert b"VideoHandler" in data
    assert shown(data.replace(b"VideoHandler", b"Vid\xe9oHandler"), [3]) == [3]


def test_a_recording_without_an_index():
    """Browsers write WebM as a live stream."""
    assert shown(video_file(FILM, "webm", live="1"), [0, 15, 29]) == [0, 15, 29]


@pytest.mark.parametrize(
    ("kind", "options"), [("mp4", {}), ("mp4", {"movflags": "faststart"}), ("webm", {})]
)
def test_a_file_that_is_cut_short(tmp_path, kind, options):
    video_file(FILM, kind, file=str(path := tmp_path / "clip"), **options)
    assert shown(path, [29]) == [29]
    with pytest.raises(Qwen4ExpError, match="damaged"):
        shown(path.read_bytes()[: path.stat().st_size // 2], [0, 1])


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    (tmp_path / "secret.mp4").write_bytes(video_file(FILM))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Qwen4ExpError, match="none of the formats"):
        videos.open_video(b"ffconcat version 1.0\nfile secret.mp4\n")


@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [
        ("PIXELS", 6000, "96 x 64 pixels"),
        ("FRAMES", 29, "more than 29 frames"),
        ("SECONDS", 0, "to decode"),
    ],
)
def test_limits(monkeypatch, limit, value, cause):
    monkeypatch.setattr(videos, f"MOST_{limit}", value)
    with pytest.raises(Qwen4ExpError, match=cause):
        shown(video_file(FILM), [0])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (FILM, r"\(frames, fps\)"),
        ((FILM[:1], 2), "fewer than 2"),
        ((FILM, 0), "its fps"),
        (b"", "damaged"),
    ],
    ids=range(4),
)
def test_bad_videos(source, cause):
    with pytest.raises(Qwen4ExpError, match=cause):
        videos.open_video(source)


def all_frames(data):
    with av.open(io.BytesIO(data)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


@needs_torchvision
@pytest.mark.parametrize("mode", ["eager", "breakable", "compiled"])
def test_as_in_transformers(vision_checkpoint, device, mode):
    """An odd count of frames that are scaled down, an image, and frames that are scaled up."""
    folder, oracle = vision_checkpoint
    data, small, image = video_file(film(37, 250, 130)), (film(3, 20, 30), 1.5), picture(99, 60)
    options = {"max_num_batched_tokens": 37, "capture_sizes": [37], "max_model_len": 256}
    llm = seeing(folder, device, mode=mode, **options)
    prompt = MediaPrompt(f"cat:{VIDEO} {IMAGE}{VIDEO} sat", [image], [data, small])
    inputs = oracle_inputs(folder, prompt.text, [image], [(all_frames(data), 10), small])
    assert inputs["video_grid_thw"][:, 0].tolist() == [4, 2]
    assert_as_in_transformers(llm, oracle, prompt, inputs)


@needs_torchvision
def test_max_pixels_bounds_each_frame(vision_checkpoint, tmp_path):
    llm, paths = seeing(vision_checkpoint[0]), [str(tmp_path / f"{n}.png") for n in range(3)]
    for seed, path in enumerate(paths):
        picture(256, 128, seed).save(path)
    llm.generate(MediaPrompt("", videos=[(paths, 1)]), 1, mm_processor_kwargs={"max_pixels": 8192})
    assert llm._engine.encoder.encoded_tokens == 2 * 8


@needs_torchvision
def test_an_image_and_a_video_in_a_first_call(tmp_path):
    """Both threads would import transformers."""
    picture(64, 64).save(image := tmp_path / "a.png")
    video_file(FILM, file=str(video := tmp_path / "a.mp4"))
    words = [sys.executable, "-m", "qwen4exp", "generate", "tiny", "--random-weights"]
    words += ["--mode", "eager", "--device", "cpu", "--prompt", "Hi", "--max-tokens", "1"]
    subprocess.run([*words, "--image", image, "--video", video], cwd=ROOT, check=True)


@needs_torchvision
def test_over_http(vision_checkpoint, tmp_path):
    folder, data = vision_checkpoint[0], video_file(FILM, "webm")

    def chat(data, **kwargs):
        part = {"type": "video_url", "video_url": {"url": data_url(data, "video/webm")}}
        return {"messages": [{"role": "user", "content": [part]}], "mm_processor_kwargs": kwargs}

    with serving(tmp_path / "log", folder, "--device", "cpu") as server:
        for kwargs, pairs in ({}, 3), ({"fps": 4}, 6), ({"fps": 4, "max_frames": 4}, 2):
            asked = chat(data, **kwargs) | {"max_tokens": 5, "temperature": 0}
            answer = server.client.post(
                "/chat/completions", body=asked | {"return_token_ids": True}, cast_to=object
            )
            llm = seeing(folder, mm_processor_kwargs=kwargs)
            (wanted,) = llm.chat(asked["messages"], 5)
            assert answer["choices"][0]["token_ids"] == wanted.token_ids
            assert llm._engine.encoder.encoded_tokens == pairs * 6
        status, text = server.call("/v1/chat/completions", chat(data[:900]))
        assert (status, "video 0: it is damaged" in text) == (400, True)
