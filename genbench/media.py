"""Reading and writing video, images and audio, with no system ffmpeg."""

from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

from genbench.errors import BrokenOutput

VIDEO_CRF = 25
MAX_PIXELS = 2_000_000_000  # of one video, which is held whole: a minute of 1080p at 16 fps


@dataclass(frozen=True)
class Video:
    frames: list[av.VideoFrame]  # as decoded, in the file's own pixel format
    fps: Fraction

    def rgb(self) -> np.ndarray:
        """uint8, [frames, height, width, 3]."""
        return np.stack([frame.to_ndarray(format="rgb24") for frame in self.frames])


def write_video(path: Path, frames: np.ndarray, fps: int) -> None:
    """Encode uint8 RGB frames as MLPerf's reference does. Other encoder settings change the scores.

    The reference runs ffmpeg, which unlike PyAV defaults to bicubic chroma and to threads by frame.
    """
    # x264's AVX-512 rate control encodes equal small frames differently each time, unless told not to.
    options = {"crf": str(VIDEO_CRF), "x264-params": "cpu-independent=1"}
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=fps, options=options)
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuv420p"
        stream.thread_type = "FRAME"
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            container.mux(stream.encode(frame.reformat(format="yuv420p", interpolation="BICUBIC")))
        container.mux(stream.encode())


def read_video(path: Path) -> Video:
    """Decode a whole file, or raise BrokenOutput."""
    try:
        with path.open("rb") as file, av.open(file, "r", format="mp4") as container:
            if not container.streams.video:
                raise BrokenOutput(f"{path.name} holds no video")
            stream = container.streams.video[0]
            frames, pixels = [], 0
            for frame in container.decode(stream):
                frames.append(frame)
                if (pixels := pixels + frame.width * frame.height) > MAX_PIXELS:
                    raise BrokenOutput(f"{path.name} is too long: it holds over {MAX_PIXELS:,} pixels")
            declared, fps = stream.frames, stream.average_rate
    except FileNotFoundError:
        raise BrokenOutput(f"{path.name} is missing") from None
    except (av.FFmpegError, OSError) as error:
        raise BrokenOutput(f"{path.name} is truncated or not an MP4 ({error.strerror})") from error
    if not frames or not fps or len(frames) < declared:
        raise BrokenOutput(f"{path.name} is truncated: {len(frames)} of its {declared} frames decode")
    return Video(frames, fps)


def write_image(path: Path, pixels: np.ndarray) -> None:
    Image.fromarray(pixels).save(path, format="PNG", compress_level=1)


def read_image(path: Path) -> Image.Image:
    """Decode a whole file to RGB, or raise BrokenOutput."""
    try:
        with Image.open(path, formats=["PNG", "JPEG", "WEBP"]) as image:
            return image.convert("RGB")
    except FileNotFoundError:
        raise BrokenOutput(f"{path.name} is missing") from None
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise BrokenOutput(f"{path.name} is truncated or not an image ({error})") from error
