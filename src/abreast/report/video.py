"""Writing frames as a video that browsers, phones and desktop players open: H.264 in MP4."""

import contextlib
import errno
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from abreast.data.video import FrameTime
from abreast.runs.files import atomic_write

if TYPE_CHECKING:
    import av

# Without B-frames, packets are in the order of their times, so the length is right at a variable rate too.
_ENCODER_OPTIONS = {"crf": "20", "preset": "veryfast", "bf": "0"}
_BT709 = 1  # in FFmpeg's tables of colour spaces, primaries and transfer functions alike

AddFrame = Callable[[Image.Image, FrameTime], None]


@contextlib.contextmanager
def video_file(path: Path, size: tuple[int, int], first: FrameTime) -> Iterator[AddFrame]:
    """Yields a function that adds a frame at its own time. The file appears only if the block succeeds.

    Players need even sides, so an odd side gets its last row or column twice. Any failure is an `OSError`.
    """
    import av

    width, height = size
    options = {"movflags": "faststart"}  # so that a browser can play it while it loads
    with atomic_write(path) as partial:
        with _as_os_errors():
            container = av.open(str(partial.absolute()), "w", "mp4", container_options=options)
        try:
            with _as_os_errors():
                stream = container.add_stream("h264", first.rate.limit_denominator(1001), _ENCODER_OPTIONS)
                stream.width, stream.height = width + width % 2, height + height % 2
                stream.pix_fmt, codec = "yuv420p", stream.codec_context
                stream.time_base = codec.time_base = first.time_base
                codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
            yield functools.partial(_add_frame, stream, first)
            with _as_os_errors():
                _encode(stream, None, first)
                container.close()
        finally:
            with contextlib.suppress(av.FFmpegError):  # after a failure, which is the one to report
                container.close()


def _add_frame(stream: "av.VideoStream", first: FrameTime, image: Image.Image, time: FrameTime) -> None:
    import av
    from av.video.reformatter import Colorspace

    pixels = np.pad(np.asarray(image), ((0, image.height % 2), (0, image.width % 2), (0, 0)), "edge")
    with _as_os_errors():
        frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
        frame = frame.reformat(format="yuv420p", dst_colorspace=Colorspace.ITU709)
        frame.pts, frame.time_base = time.ticks, time.time_base
        _encode(stream, frame, first)


def _encode(stream: Any, frame: "av.VideoFrame | None", first: FrameTime) -> None:
    for packet in stream.encode(frame):
        packet.duration = first.usual_ticks  # which counts only for the last frame
        stream.container.mux(packet)


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    """PyAV raises FFmpeg's errors as all kinds of exceptions, and only a file's as `OSError`."""
    import av
    from av.codec.codec import UnknownCodecError

    try:
        yield
    except OSError:
        raise
    except UnknownCodecError:
        raise OSError(errno.ENOSYS, "this build of FFmpeg has no H.264 encoder") from None
    except av.FFmpegError as error:
        reason = f"FFmpeg cannot encode it; its frames may be too large for H.264 ({error.strerror})"
        raise OSError(errno.EINVAL, reason) from None
