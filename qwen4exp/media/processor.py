"""Size, sample and cut media into patches, with transformers' processors for the checkpoint.

An item is *opened* first, which checks its header and counts its tokens, and decoded only then.
Pillow, PyAV and transformers are optional, so each is imported when it is first needed.
"""

import copy
import functools
import itertools
import logging
import math
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qwen4exp.config import Config
from qwen4exp.engine.prompts import ImagePatches
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.media.items import DecodedMedia, MediaItem, OpenedMedia
from qwen4exp.settings import Settings
from qwen4exp.vision_config import CHANNELS, MOST_IMAGE_TOKENS, VisionConfig

_AS_GIVEN = {"do_sample_frames": False, "input_data_format": "channels_first"}
_log = logging.getLogger("qwen4exp")


class MediaProcessor:
    """Any thread may call its methods."""

    def __init__(self, config: Config, folder: Path | None, settings: Settings) -> None:
        """With no `folder` for the processors' files, it has settings like those of Qwen's."""
        self._config, self._folder, self._settings = config, folder, settings
        self._loading = threading.Lock()

    def check_counts(self, items: Sequence[MediaItem]) -> None:
        for kind, count in Counter(item.kind for item in items).items():
            if not self._config.vision:
                raise Qwen4ExpError(
                    f"the model takes no {kind}s, since {self._config.why_no_vision}."
                )
            if count > (most := self._settings.limit_mm_per_prompt[kind]):
                raise Qwen4ExpError(
                    f"the limit on a prompt's {kind}s is {most:,}, but this has {count:,}. Give "
                    "fewer, or raise limit_mm_per_prompt (--limit-mm-per-prompt)."
                )

    def bytes_for(self, tokens: int) -> int:
        """Return the host memory that so many tokens' patches take."""
        return tokens * math.prod(self._vision.token_shape) * self._settings.dtype.itemsize

    def load_early(self) -> None:
        """Load the processors now, since their imports would hold the GIL for seconds later."""
        for kind, most in self._settings.limit_mm_per_prompt.items():
            try:
                if most and self._config.vision:
                    self._processor(kind)
            except Qwen4ExpError as error:
                _log.warning("Calls with %ss will be refused: %s", kind, error)

    def open(self, item: MediaItem, kwargs: Mapping[str, Any]) -> OpenedMedia:
        """`kwargs` are checked `mm_processor_kwargs`, which overrule those of the settings."""
        processor = copy.copy(self._processor(item.kind))
        kwargs = {**self._settings.mm_processor_kwargs, **kwargs}
        opening = self._open_image if item.kind == "image" else self._open_video
        return opening(item.source, processor, kwargs)

    def _open_image(self, source: Any, processor: Any, kwargs: Mapping[str, Any]) -> OpenedMedia:
        from qwen4exp.media import images

        _bound_pixels(processor, kwargs, None)
        width, height = images.size_of(source)
        tokens = self._checked_tokens(processor.get_number_of_image_patches(height, width, {}))

        def decode() -> DecodedMedia:
            out = processor(images.decode(source), return_tensors="pt")
            return DecodedMedia("image", [self._patches(out.pixel_values, out.image_grid_thw)])

        return OpenedMedia(tokens, decode)

    def _open_video(self, source: Any, processor: Any, kwargs: Mapping[str, Any]) -> OpenedMedia:
        from transformers.video_utils import VideoMetadata

        from qwen4exp.media import videos

        video, step = videos.open_video(source), self._vision.temporal_patch_size
        processor.fps = kwargs.get("fps", processor.fps)
        processor.max_frames = kwargs.get("max_frames", processor.max_frames)
        metadata = VideoMetadata(total_num_frames=video.count, fps=video.fps)
        indices = processor.sample_frames(metadata).tolist()
        pairs = math.ceil(len(indices) / step)
        _bound_pixels(processor, kwargs, pairs * step)

        def resized(height: int, width: int) -> list[int]:
            """Return the size of a frame, which depends on their count. This computes no pixels."""
            clip = torch.empty(
                len(indices), CHANNELS, height, width, dtype=torch.uint8, device="meta"
            )
            grid = processor(videos=[clip], **_AS_GIVEN).video_grid_thw[0, 1:]
            return (grid * self._vision.patch_size).tolist()

        def decode() -> DecodedMedia:
            from torchvision.transforms.v2.functional import resize

            # The processor would hold all frames at their full size, which can be gigabytes.
            frames, size, patches, seconds = video.frames(indices), None, [], []
            for start in range(0, len(indices), step):
                pair = []
                for array in itertools.islice(frames, step):
                    frame = torch.from_numpy(array.copy()).permute(2, 0, 1)
                    size = size or resized(*frame.shape[1:])
                    pair.append(resize(frame, size, int(processor.resample), antialias=True))
                out = processor(videos=[torch.stack(pair)], do_resize=False, **_AS_GIVEN)
                patches.append(self._patches(out.pixel_values_videos, out.video_grid_thw))
                own = indices[start : start + step]
                seconds.append((own[0] / video.fps + own[-1] / video.fps) / 2)
            return DecodedMedia("video", patches, seconds)

        area = math.prod(resized(*reversed(video.size)))
        tokens = self._checked_tokens(area // self._vision.patch_size**2)
        return OpenedMedia(tokens * pairs, decode)

    def _checked_tokens(self, patches: int) -> int:
        if (tokens := patches // self._vision.token_shape[0]) > MOST_IMAGE_TOKENS:
            raise Qwen4ExpError(
                f"an image or a frame would take {tokens:,} tokens, but the limit is "
                f"{MOST_IMAGE_TOKENS:,}. Lower max_pixels in mm_processor_kwargs."
            )
        return tokens

    def _patches(self, pixels: Tensor, grids: Tensor) -> ImagePatches:
        _, height, width = (grids[0] // self._vision.spatial_merge_size).tolist()
        pixels = pixels.to("cpu", self._settings.dtype).reshape(-1, *self._vision.token_shape)
        return ImagePatches(pixels, (height, width))

    def _processor(self, kind: str) -> Any:
        with self._loading:  # transformers' lazy imports fail if two threads make them at once.
            return self._images if kind == "image" else self._videos

    @property
    def _vision(self) -> VisionConfig:
        assert self._config.vision
        return self._config.vision

    @functools.cached_property
    def _images(self) -> Any:
        with _needing("vision"):
            import PIL  # noqa: F401
            from transformers import Qwen2VLImageProcessorPil
        return self._loaded(Qwen2VLImageProcessorPil, "preprocessor_config.json", 64, 1)

    @functools.cached_property
    def _videos(self) -> Any:
        with _needing("video"):
            import av  # noqa: F401
            import torchvision  # noqa: F401
            from transformers import Qwen3VLVideoProcessor
        processor = self._loaded(Qwen3VLVideoProcessor, "video_preprocessor_config.json", 4, 1.5)
        # Unset, this means False, and a warning that names an argument which users cannot pass.
        processor.cap_pixels_per_frame = bool(getattr(processor, "cap_pixels_per_frame", None))
        return processor

    def _loaded(self, kind: Any, file: str, least_tokens: int, most_images: float) -> Any:
        vision = self._vision
        cuts = {
            "patch_size": vision.patch_size,
            "temporal_patch_size": vision.temporal_patch_size,
            "merge_size": vision.spatial_merge_size,
        }
        if self._folder is None:
            area = (vision.patch_size * vision.spatial_merge_size) ** 2
            most = min(MOST_IMAGE_TOKENS, self._config.max_position_embeddings // 8) * most_images
            size = {"shortest_edge": least_tokens * area, "longest_edge": int(most * area)}
            return kind(size=size, image_mean=[0.5] * 3, image_std=[0.5] * 3, **cuts)
        fix = f"Copy or download the checkpoint's {file}."
        try:
            processor = kind.from_pretrained(self._folder)
        except Exception as error:  # A missing file is an OSError, but a bad value may be anything.
            raise Qwen4ExpError(
                f"the processor cannot be loaded ({type(error).__name__}). {fix}"
            ) from error
        for name, wanted in (cuts | {"do_resize": True}).items():
            if (found := getattr(processor, name)) != wanted:
                raise Qwen4ExpError(f"the processor's {name} is {found!r:.80}, not {wanted}. {fix}")
        return processor


def _bound_pixels(processor: Any, kwargs: Mapping[str, Any], frames: int | None) -> None:
    """Apply `min_pixels` and `max_pixels`. A video processor's bounds are for all its `frames`."""
    least, most = processor.size["shortest_edge"], processor.size["longest_edge"]
    if "max_pixels" in kwargs:
        most = min(most, kwargs["max_pixels"] * frames) if frames else kwargs["max_pixels"]
    if "min_pixels" in kwargs:
        least = kwargs["min_pixels"] * (frames or 1)
    processor.size = type(processor.size)(shortest_edge=min(least, most), longest_edge=most)


@contextmanager
def _needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise Qwen4ExpError(
            f"this needs {error.name or error}. Run `pip install 'graphsplit[{extra}]'`."
        ) from None
