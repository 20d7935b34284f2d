"""Images as people save and send them give what a clean one gives."""

import base64
import io
import json
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile

from qwen4exp import Qwen4ExpError
from qwen4exp.media import data_urls, images
from tests.qwen4exp.media.support import picture, saved_as

CLEAN = picture(60, 40)
PIXELS = numpy.array(CLEAN)
GREY = numpy.array(CLEAN.convert("L"))


def error_of(source, wanted):
    got = images.decode(source)
    assert (got.mode, got.size) == ("RGB", wanted.shape[1::-1])
    return numpy.abs(numpy.array(got).astype(int) - wanted).mean()


@pytest.mark.parametrize(
    ("data", "most"),
    [
        (saved_as(CLEAN), 0),
        (saved_as(CLEAN, "BMP"), 0),
        (saved_as(CLEAN, "WEBP", lossless=True), 0),
        (saved_as(CLEAN, "WEBP", quality=95), 3),
        (saved_as(CLEAN, "JPEG", quality=95, progressive=True), 3),
        (saved_as(CLEAN.convert("CMYK"), "JPEG", quality=95), 3),
        (saved_as(CLEAN, "MPO", quality=95, save_all=True, append_images=[picture(9, 9)]), 3),
        (saved_as(CLEAN.quantize()), 5),
        (saved_as(CLEAN, "GIF", save_all=True, append_images=[picture(60, 40, 1)]), 5),
        (saved_as(CLEAN.convert("RGBA")), 0),
    ],
    ids=range(10),
)
def test_formats(data, most):
    assert error_of(data, PIXELS) <= most


@pytest.mark.parametrize("array", [GREY, GREY.astype(numpy.uint16) * 257], ids=["8", "16"])
def test_greyscale(array):
    assert error_of(saved_as(Image.fromarray(array)), GREY[..., None]) == 0


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (2, PIXELS[:, ::-1]),
        (3, PIXELS[::-1, ::-1]),
        (4, PIXELS[::-1]),
        (5, PIXELS.transpose(1, 0, 2)),
        (6, numpy.rot90(PIXELS)),
        (7, PIXELS[::-1, ::-1].transpose(1, 0, 2)),
        (8, numpy.rot90(PIXELS, -1)),
    ],
    ids=range(7),
)
def test_exif_rotation(tmp_path, kind, orientation, stored):
    (exif := Image.Exif())[0x0112] = orientation
    Image.fromarray(stored).save(path := tmp_path / "photo", kind, exif=exif, quality=95)
    assert error_of(path, PIXELS) <= 3
    with Image.open(path) as opened:
        assert error_of(opened, PIXELS) <= 3


@pytest.mark.parametrize(
    ("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP"), ("RGBA", "GIF")]
)
def test_what_is_transparent_is_white(mode, kind):
    """Black text on a transparent black ground would otherwise vanish."""
    text = numpy.zeros((40, 60, 4), numpy.uint8)
    text[10:20, 5:50, 3] = 255
    data = saved_as(Image.fromarray(text).convert(mode), kind, lossless=True)
    assert error_of(data, 255 - text[..., 3:]) == 0


def test_transparency_in_16_bits():
    data = saved_as(Image.fromarray(numpy.array([[0, 257 * 9]], numpy.uint16)), transparency=0)
    assert error_of(data, numpy.array([[[255], [9]]])) == 0


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_malformed_exif(kind):
    """The second has an orientation, and a resolution that is stored as text."""
    tags = struct.pack(">HHHIHH", 2, 0x0112, 3, 1, 3, 0) + struct.pack(
        ">HHI4sI", 282, 2, 3, b"72", 0
    )
    for exif, wanted in (
        (b"no TIFF header", PIXELS),
        (b"MM\0*\0\0\0\x08" + tags, PIXELS[::-1, ::-1]),
    ):
        assert error_of(saved_as(CLEAN, kind, exif=b"Exif\0\0" + exif, quality=95), wanted) <= 3


def test_threads_share_an_image_that_is_not_loaded():
    data = saved_as(picture(900, 900), "JPEG")
    with Image.open(io.BytesIO(data)) as lazy, ThreadPoolExecutor(4) as threads:
        got = {each.tobytes() for each in threads.map(images.decode, [lazy] * 4)}
    assert got == {images.decode(data).tobytes()}


def test_arrays():
    for array in PIXELS, torch.tensor(PIXELS), torch.tensor(PIXELS).permute(2, 0, 1):
        assert error_of(array, PIXELS) == 0
    for array in GREY, GREY[..., None], GREY[None]:
        assert error_of(array, GREY[..., None]) == 0


def png_header(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + bytes([8, 2, 0, 0, 0])
    clean = saved_as(CLEAN)
    return clean[:12] + header + struct.pack(">I", zlib.crc32(header)) + clean[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (png_header(12_000, 12_000), "12,000 x 12,000 pixels.*134,217,728"),
        (png_header(60_000, 60_000), "more than 134,217,728 pixels"),
        (png_header(2010, 10), "200 times"),
        (b"", "none of the formats"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "none of the formats"),
        (PIXELS / 255, "float64. Give uint8"),
        (PIXELS[None], r"shape is \[1, 40, 60, 3\]"),
        (CLEAN.convert("F"), "no known range"),
        (7, "its type is int"),
    ],
    ids=range(9),
)
def test_refusals_need_no_decoding(monkeypatch, source, cause):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(Qwen4ExpError, match=cause):
        images.size_of(source)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_file_that_is_cut_short(kind):
    data = saved_as(picture(300, 200), kind)
    with pytest.raises(Qwen4ExpError, match="damaged"):
        images.decode(data[: len(data) * 2 // 3])


SPELLINGS = [
    lambda data: base64.b64encode(data).decode(),
    lambda data: base64.encodebytes(data).decode(),
    lambda data: base64.urlsafe_b64encode(data).decode().rstrip("="),
    lambda data: quote(base64.b64encode(data), safe=""),
]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.binary(max_size=400), st.sampled_from(SPELLINGS), st.integers(40, 50))
def test_data_urls(data, spell, piece):
    """PHP escapes a slash, and .NET a plus."""
    url = "data:image/png;base64," + spell(data)
    in_json = json.dumps(url)[1:-1].replace("/", "\\/").replace("+", "\\u002B").encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(data_urls, "_PIECE", piece)
        assert data_urls.bytes_of(url) == data
        assert data_urls.bytes_of(data_urls.UnparsedUrl(memoryview(in_json))) == data


@pytest.mark.parametrize("rest", ["", ",abcd", ";base64,b'abcd'", ";base64,abcde", ";base64,é"])
def test_bad_data_urls(rest):
    with pytest.raises(Qwen4ExpError, match="not base64"):
        data_urls.bytes_of("data:image/png" + rest)
