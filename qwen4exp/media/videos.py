"""Read chosen frames of a video in 8-bit RGB: upright, on white, and at their own times."""

import bisect
import io
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import av
import numpy

from graphsplit_passes.kernels.launch import version_of
from qwen4exp.errors import Qwen4ExpError, number
from qwen4exp.media import images
from qwen4exp.media.items import check_pixels

MOST_PIXELS, MOST_FRAMES, MOST_SECONDS = 8192 * 4320, 2**20, 300
"""The limits on a frame, on a file's frames, and on the time to decode those that are chosen."""
# Other formats, such as playlists, can make FFmpeg open the files and URLs that they name. AVI
# has no times by which to tell the order of B-frames.
_FORMATS = {"format_whitelist": "mov,matroska,gif"}
# FFmpeg decodes a few frames while it opens a file, so it must know the limit itself. It counts
# a frame with its padding.
_DECODER = {"max_pixels": str(MOST_PIXELS * 9 // 8)}
# Before version 19, PyAV refuses a file whose title or other tags are not UTF-8.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if version_of("av") < (19,) else {}
_JITTER_SECONDS = 0.02
_MISSING_SECONDS = 1
"""A file is cut short if it ends so much before its header says."""


class Video(Protocol):
    """So many frames of this stored size, at a constant rate."""

    count: int
    fps: float
    size: tuple[int, int]

    def frames(self, indices: Sequence[int]) -> Iterator[numpy.ndarray]:
        """Yield uint8 [height, width, 3] for each of these indices, which rise."""


def open_video(source: Any) -> Video:
    if isinstance(source, bytes | os.PathLike):
        return VideoFile(source)
    if isinstance(source, tuple) and len(source) == 2 and hasattr(source[0], "__len__"):
        return VideoFrames(*source)
    raise Qwen4ExpError(
        f"its type is {type(source).__name__}. Give a path, a file's bytes, or the tuple "
        "(frames, fps)."
    )


class VideoFrames:
    """Frames in memory, each of which may be anything that an image may be."""

    def __init__(self, frames: Any, fps: Any) -> None:
        self._frames, self.count, self.fps = frames, len(frames), number("its fps", fps, 1e-3)
        _check_count(self.count)
        self.size = images.size_of(frames[0])

    def frames(self, indices: Sequence[int]) -> Iterator[numpy.ndarray]:
        return (numpy.asarray(images.decode(self._frames[index])) for index in indices)


class VideoFile:
    def __init__(self, source: bytes | os.PathLike[str]) -> None:
        """Read the times of the frames from their packets, since WebM's header has no count."""
        self._source = source
        with self._opened() as (container, stream):
            self.size = stream.codec_context.width, stream.codec_context.height
            check_pixels(*self.size, MOST_PIXELS)
            self._times, self._keyframes = _frame_times(container, stream)
            self.count, self._tick = len(self._times), float(stream.time_base)
            _check_count(self.count)
            length = max(self._times[-1] - self._times[0], 1) * self._tick
            # The header's rate is exact where the times are rounded, but it may be wrong.
            self.fps = float(stream.average_rate or 0)
            if abs(length * self.fps - (self.count - 1)) > 0.5:
                self.fps = (self.count - 1) / length

    def frames(self, indices: Sequence[int]) -> Iterator[numpy.ndarray]:
        deadline = time.monotonic() + MOST_SECONDS
        with self._opened() as (container, stream):
            stream.codec_context.options = dict(_DECODER)
            decoded, frame, reached = _timed_frames(container, stream), None, self._times[0]
            for wanted in map(self._shown_at, indices):
                keyframes = bisect.bisect(self._keyframes, wanted)
                if keyframes and (keyframe := self._keyframes[keyframes - 1]) > reached:
                    container.seek(keyframe, stream=stream)
                    decoded = _timed_frames(container, stream)
                while frame is None or reached < wanted:
                    if (frame := next(decoded, None)) is None or frame.is_corrupt:
                        raise _damaged("a frame cannot be decoded")
                    if time.monotonic() > deadline:
                        raise Qwen4ExpError(
                            f"it takes over {MOST_SECONDS} s to decode. Shorten or resize it."
                        )
                    reached = frame.pts
                yield _as_shown(frame)

    def _shown_at(self, index: int) -> int:
        """Return the time of the frame that shows at `index / fps`, since the rate may vary."""
        seconds = index / self.fps + min(0.5 / self.fps, _JITTER_SECONDS)
        return self._times[bisect.bisect(self._times, self._times[0] + seconds / self._tick) - 1]

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        source = self._source
        # As a name, a path could be taken for a URL.
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            try:
                container = av.open(file, "r", options=_FORMATS | _DECODER, **_ANY_TAGS)
            except (av.FFmpegError, OSError, ValueError):
                raise Qwen4ExpError(
                    "it is damaged, or in none of the formats MP4, MOV, WebM, MKV and GIF. Convert "
                    "it to one, or if it is an image, give it as one."
                ) from None
            try:
                with container:
                    stream = container.streams.best("video")
                    if stream is None or stream.codec_context is None:
                        raise Qwen4ExpError(
                            "it has no video in a known codec. Convert it to H.264."
                        )
                    yield container, stream
            except av.FFmpegError as error:
                raise _damaged(str(error.strerror)) from None


def _timed_frames(container: Any, stream: Any) -> Iterator[Any]:
    return (frame for frame in container.decode(stream) if frame.pts is not None)


def _as_shown(frame: Any) -> numpy.ndarray:
    if any(component.is_alpha for component in frame.format.components):
        array = numpy.asarray(images.decode(frame.to_ndarray(format="rgba")))
    else:
        array = frame.to_ndarray(format="rgb24")
    # `frame.rotation` would lose a mirroring. The matrix maps (x, y) to (a x + c y, b x + d y).
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return array
    a, b, _, c, d = numpy.frombuffer(matrix, numpy.int32)[:5].tolist()
    if abs(b) > abs(a):
        array, a, d = array.transpose(1, 0, 2), c, b
    return array[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def _frame_times(container: Any, stream: Any) -> tuple[list[int], list[int]]:
    """Return the times of the frames that are shown, and of the keyframes, in the stream's unit."""
    times, keyframes, end = [], [], 0.0
    for packet in container.demux():
        if packet.pts is None or not packet.size:
            continue
        end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index != stream.index:
            continue
        if packet.is_corrupt:
            raise _damaged("a frame is cut short")
        # A file that was trimmed without encoding it again keeps frames that it does not show.
        times += [packet.pts] * (not packet.is_discard)
        keyframes += [packet.pts] * packet.is_keyframe
        if len(times) > MOST_FRAMES:
            raise Qwen4ExpError(f"it has more than {MOST_FRAMES:,} frames. Shorten it.")
    if end < (declared := (container.duration or 0) / av.time_base) - _MISSING_SECONDS:
        raise _damaged(f"it ends after {end:.1f} of its {declared:.1f} seconds")
    return sorted(times), sorted(keyframes)


def _check_count(count: int) -> None:
    if count < 2:
        raise Qwen4ExpError("it has fewer than 2 frames. Give a single frame as an image.")


def _damaged(cause: str) -> Qwen4ExpError:
    return Qwen4ExpError(f"it is damaged ({cause}). Save or copy it again.")
