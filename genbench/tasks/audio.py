"""Audio of any common format, rate and channel count, as the 16 kHz mono that Whisper hears."""

import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import soundfile
import soxr

from genbench.core import assets
from genbench.core.errors import InputError
from genbench.core.records import Sample

if TYPE_CHECKING:  # it is imported where it is used, so that --help and WAV files do not wait for it
    import av
SAMPLE_RATE_HZ = 16_000
GAP_S = 0.5  # the silence between the parts of a packed clip
MAX_FILE_HOURS = 6
SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".mp4"),
    *(".aac", ".aif", ".aiff", ".webm", ".wma", ".sph"),
    *(".aifc", ".amr", ".au", ".caf", ".m4b", ".mka", ".w64"),
)

MAX_SHORTFALL_S = 0.25  # a header's length may count a codec's padding
MIN_SUM_POWER = 0.25  # of the channels' own: unrelated ones keep all of it, and opposite ones none
BLOCK_FRAMES = 1 << 18
# FFmpeg also knows playlists, which would let a file name other files or addresses to read.
FFMPEG_OPTIONS = {"format_whitelist": "wav,flac,mp3,ogg,mov,aac,aiff,matroska,asf,nistsphere,amr,au,caf,w64"}

Blocks = Iterator[tuple[np.ndarray, int]]  # float32, with its rate; [frames, channels] until they are mixed
Channels = tuple[int, ...]  # counted from 0; none means all
Span = tuple[int, int, Channels]  # the first frame, and the one after the last


@dataclass
class Survey:
    """What decoding a file has shown."""

    frames: int = 0  # at 16 kHz
    channels: int = 1
    power: np.ndarray = field(default_factory=lambda: np.zeros(1))  # of each channel that was mixed
    sum_power: float = 0

    @property
    def instead_of_mix(self) -> Channels:
        """The loudest channel, if the channels cancel each other out, as they do when one is inverted."""
        return (int(self.power.argmax()),) if self.sum_power < MIN_SUM_POWER * self.power.sum() else ()


def read_clip(sample: Sample) -> np.ndarray:
    """Return the clip as float32 mono at 16 kHz: its files joined by silence, or its part of one file."""
    clip = sample.media["audio"]
    paths, channels = [Path(name) for name in clip.files], clip.channels
    if clip.start_s is not None or clip.end_s is not None:
        (path,) = paths
        stop = survey(path).frames if clip.end_s is None else round(clip.end_s * SAMPLE_RATE_HZ)
        paths, channels = segments(path, [(round((clip.start_s or 0) * SAMPLE_RATE_HZ), stop, channels)]), ()
    gap = np.zeros(round(GAP_S * SAMPLE_RATE_HZ), np.float32)
    pieces = [piece for path in paths for piece in (gap, *_audible(path, channels))]
    return np.concatenate(pieces[1:])


def _audible(path: Path, channels: Channels) -> list[np.ndarray]:
    blocks = list(decode(path, channels, found := Survey()))
    return list(decode(path, found.instead_of_mix)) if found.instead_of_mix and not channels else blocks


def segments(path: Path, spans: Sequence[Span]) -> list[Path]:
    """Return a file in the cache for each span, so that a long recording is decoded once for each channel."""
    try:
        sha256 = assets.remembered_sha256(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its path and permissions.") from error
    names = ("-".join(map(str, (sha256, start, stop, *channels))) for start, stop, channels in spans)
    files = [assets.cache_dir() / "segments" / f"{name}.wav" for name in names]
    missing = {file: span for file, span in zip(files, spans, strict=True) if not file.exists()}
    for channels in {span[2] for span in missing.values()}:
        whole = np.concatenate(_audible(path, channels))
        for file, (start, stop, own) in missing.items():
            if own == channels:
                _write_segment(file, whole[start:stop])
    return files


def _write_segment(file: Path, sound: np.ndarray) -> None:
    """Write the file whole or not at all. It takes no lock, as a set may have thousands of segments."""
    scratch = file.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(scratch, sound, SAMPLE_RATE_HZ, "FLOAT", format="WAV")
        if not file.exists():  # another run has hashed its own copy, whose header holds another time
            scratch.replace(file)
    except (OSError, soundfile.SoundFileError) as error:
        raise assets.cannot_write(file, error) from error
    finally:
        with suppress(OSError):
            scratch.unlink()


def read_whole(path: Path, max_s: float) -> tuple[np.ndarray, int]:
    """Return the mean of a file's channels at its own rate, with that rate, or raise InputError."""
    blocks, rates, seconds = [], set(), 0.0
    with _decoding(path):
        for block, rate in _mixed(_blocks(path), (), Survey()):
            blocks.append(block)
            rates.add(rate)
            if (seconds := seconds + len(block) / rate) > max_s:
                raise InputError(f"{path} is over the limit of {max_s / 60:g} minutes.")
    if len(rates) != 1:
        raise InputError(f"{path} {'changes its sample rate' if rates else 'holds no audio'}.")
    return np.concatenate(blocks), rate


def survey(path: Path) -> Survey:
    """Decode the whole file, since headers lie and damage can lie anywhere."""
    for _ in decode(path, (), found := Survey()):
        pass
    return found


def decode(path: Path, channels: Channels = (), found: Survey | None = None) -> Iterator[np.ndarray]:
    """Yield the mean of the channels in blocks of float32 at 16 kHz, or raise InputError. It fills in `found`."""
    found = found or Survey()
    with _decoding(path):
        for block in _resampled(_mixed(_blocks(path), channels, found)):
            if not np.isfinite(block).all():
                raise InputError(f"{path} holds NaN or infinite samples. Replace it or leave it out.")
            found.frames += len(block)
            _check_length(path, found.frames / SAMPLE_RATE_HZ)
            yield block
    if not found.frames:
        raise InputError(f"{path} holds no audio. Replace it or leave it out.")


@contextmanager
def _decoding(path: Path) -> Iterator[None]:
    try:
        yield
    except (soundfile.SoundFileError, OSError, ValueError) as error:
        cause = getattr(error, "error_string", None) or getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot decode {path} ({cause}). Replace it with a whole WAV, FLAC, MP3, OGG or M4A file."
        ) from error


def _check_length(path: Path, seconds: float) -> None:
    if seconds > MAX_FILE_HOURS * 3600:
        raise InputError(f"{path} is over the limit of {MAX_FILE_HOURS} hours for one file. Split it.")


def _mixed(blocks: Blocks, channels: Channels, found: Survey) -> Blocks:
    for block, rate in blocks:
        found.channels = block.shape[1]
        if channels:
            if max(channels) >= found.channels:
                raise ValueError(f"it has no channel {max(channels)}")
            block = block[:, channels]
        if block.shape[1] == 1:
            yield np.ascontiguousarray(block[:, 0]), rate
            continue
        mix, power = block.mean(axis=1), np.einsum("ij,ij->j", block, block).astype(float)
        found.power = power + (found.power if found.power.shape == power.shape else 0)
        found.sum_power += float(np.einsum("i,i", mix, mix)) * len(power) ** 2
        yield mix, rate


def _resampled(blocks: Blocks) -> Iterator[np.ndarray]:
    nothing = np.zeros(0, np.float32)
    stream, stream_rate = None, SAMPLE_RATE_HZ
    for block, rate in blocks:
        if rate != stream_rate:
            if stream:
                yield stream.resample_chunk(nothing, last=True)
            stream, stream_rate = soxr.ResampleStream(rate, SAMPLE_RATE_HZ, 1), rate
        yield stream.resample_chunk(block) if stream else block
    if stream:
        yield stream.resample_chunk(nothing, last=True)


def _blocks(path: Path) -> Blocks:
    with path.open("rb", buffering=0) as file:
        # libsndfile reads MP3 too, but it guesses the length and its decoder writes to stderr.
        is_plain = file.read(4) in (b"RIFF", b"RF64", b"riff", b"fLaC", b"OggS", b"FORM")
    try:
        sound = soundfile.SoundFile(path) if is_plain else None
    except soundfile.SoundFileError:  # a codec that only FFmpeg has
        sound = None
    if sound is not None:
        with sound:
            if 0 < sound.frames < 1 << 62:  # an encoder that wrote to a pipe leaves the length open
                yield from _libsndfile_blocks(path, sound)
                return
    import av

    options = FFMPEG_OPTIONS | ({"ignore_length": "1"} if sound is not None else {})
    try:
        with (
            path.open("rb") as stream,
            av.open(stream, "r", options=options, metadata_errors="ignore") as container,
        ):
            yield from _ffmpeg_blocks(path, container)
    except av.FFmpegError as error:
        raise ValueError(error.strerror) from error


def _libsndfile_blocks(path: Path, sound: soundfile.SoundFile) -> Blocks:
    _check_length(path, sound.frames / sound.samplerate)
    frames = 0
    while len(block := sound.read(BLOCK_FRAMES, dtype="float32", always_2d=True)):
        frames += len(block)
        yield block, sound.samplerate
    # libsndfile only logs that a file is cut.
    notes = sound.extra_info
    sizes = re.search(r"^ ?(?:data|SSND) : (\d+) \(should be (\d+)\)", notes, re.MULTILINE)
    rf64 = re.search(r"from 'ds64' chunk of (\d+)", notes)
    declared = int(rf64[1]) if rf64 else sound.frames
    if (
        (frames < declared - sound.samplerate // 10 and not _is_placeholder(declared))
        or (sizes and int(sizes[2]) + 64 < int(sizes[1]) and not _is_placeholder(int(sizes[1])))
        or "Junk after the last page" in notes
    ):
        raise _truncated(path)


def _is_placeholder(size: int) -> bool:
    """Whether a header's size is one that a streaming writer makes up: huge, or large and round."""
    return size >= 0x7F000000 or any(
        size > step // 2 and (size + 128) % step < 256 for step in (10**8, 1 << 28)
    )


def _truncated(path: Path) -> InputError:
    return InputError(f"{path} is truncated or damaged at its end. Copy it again.")


def _ffmpeg_blocks(path: Path, container: "av.container.InputContainer") -> Blocks:
    import av

    if not container.streams.audio:
        return
    stream = container.streams.audio[0]
    if stream.duration and stream.time_base and container.format.name not in ("wav", "aac"):  # guessed
        _check_length(path, float(stream.duration * stream.time_base))
    converters: dict[tuple[str, str, int], av.AudioResampler] = {}
    end_s = 0.0
    for frame in _frames(container):
        end_s = max(end_s, frame.time or 0) + frame.samples / frame.sample_rate
        # Only the sample format changes here, so nothing is held back.
        kind = (frame.format.name, frame.layout.name, frame.sample_rate)
        if kind not in converters:
            converters[kind] = av.AudioResampler(format="fltp")
        for planar in converters[kind].resample(frame):
            yield planar.to_ndarray().T, frame.sample_rate
    if end_s < _declared_seconds(container) - MAX_SHORTFALL_S:
        raise _truncated(path)


def _declared_seconds(container: "av.container.InputContainer") -> float:
    """Return the audio's length as a SPHERE, AIFF or WebM header gives it, or 0. FFmpeg guesses the others'."""
    stream = container.streams.audio[0]
    if container.format.name not in ("nistsphere", "aiff", "matroska,webm"):
        return 0
    if clock := re.fullmatch(r"(\d+):(\d+):(\d+\.\d+)", stream.metadata.get("DURATION", "")):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3])
    return (container.duration or 0) / 1e6 if len(container.streams) == 1 else 0


def _frames(container: "av.container.InputContainer") -> Iterator["av.AudioFrame"]:
    """Yield the decoded frames, past the tags and padding that valid MP3 files hold and the decoder rejects."""
    import av

    rejected = 0
    for count, packet in enumerate(container.demux(container.streams.audio[0])):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            rejected += 1
            if container.format.name != "mp3" or rejected > 2 + count // 100:
                raise
