"""Read an image as a viewer would show it: upright, in 8-bit RGB, and on white."""

import io
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy
from PIL import Image, UnidentifiedImageError
from torch import Tensor

from qwen4exp.errors import Qwen4ExpError
from qwen4exp.media.items import check_pixels

MOST_PIXELS = 2**27
# Pillow knows dozens more, some of which start other programs.
_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP"
_ORIENTATION = 0x0112
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_reading_given_image = threading.Lock()
"""A caller's PIL image reads its file when it is first used, which several threads may do."""


def size_of(source: Any) -> tuple[int, int]:
    """Return the width and height as they are stored, from a file's header alone."""
    with _opened(source) as image:
        return image.size


def decode(source: Any) -> Image.Image:
    """Return the image. Of an animation, that is its first frame."""
    with _opened(source) as image, _reading_given_image if image is source else nullcontext():
        image.load()
        # `ImageOps.exif_transpose` would refuse a photo for any other tag that is malformed.
        with suppress(SyntaxError, KeyError, struct.error):
            image = image.transpose(_TO_UPRIGHT[image.getexif()[_ORIENTATION]])
    if image.mode.startswith("I;16"):  # `convert` would clip these, and not scale them.
        levels = numpy.array(image)
        levels[levels == image.info.get("transparency")] = 2**16 - 1
        image = Image.fromarray((levels >> 8).astype(numpy.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _opened(source: Any) -> Iterator[Image.Image]:
    """Errors in the block count as damage, so it should only read."""
    try:
        if isinstance(source, bytes | os.PathLike):
            file = io.BytesIO(source) if isinstance(source, bytes) else source
            with Image.open(file, formats=_FORMATS) as image:
                yield _checked(image)
        else:
            yield _checked(source if isinstance(source, Image.Image) else _from_array(source))
    except (Qwen4ExpError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise Qwen4ExpError(
            f"it is damaged, or in none of the formats {', '.join(_FORMATS)}. Convert it to one, "
            "or if it is a video, give it as one."
        ) from None
    except Image.DecompressionBombError:
        raise Qwen4ExpError(f"it has more than {MOST_PIXELS:,} pixels. Resize it.") from None
    except Exception as error:  # Pillow's decoders raise many kinds, down to SyntaxError.
        if isinstance(source, Image.Image):
            fault = f"its file is closed or damaged ({error!r:.200}). Give the path instead."
        else:
            fault = f"it is damaged ({error!s:.200}). Save or copy it again."
        raise Qwen4ExpError(fault) from None


def _checked(image: Image.Image) -> Image.Image:
    check_pixels(*image.size, MOST_PIXELS)
    if image.mode in ("I", "F"):
        raise Qwen4ExpError(f"its mode {image.mode} has no known range. Scale it to 8 bits.")
    return image


def _from_array(given: Any) -> Image.Image:
    if not isinstance(given, numpy.ndarray | Tensor):
        raise Qwen4ExpError(
            f"its type is {type(given).__name__}. Give a path, a file's bytes, a PIL image or an "
            "array."
        )
    if not str(given.dtype).endswith("uint8"):
        raise Qwen4ExpError(f"its dtype is {given.dtype}. Give uint8, with values from 0 to 255.")
    array = given.numpy(force=True) if isinstance(given, Tensor) else given
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim != 2 and (array.ndim != 3 or array.shape[2] not in (1, 3, 4)):
        raise Qwen4ExpError(
            f"its shape is {[*given.shape]}. Give [height, width], or that with 1, 3 or 4 channels "
            "first or last."
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
