"""A spoken output: how it is held, where its speech lies, and when a listener would have heard that."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from genbench.core.errors import BrokenOutput, InputError
from genbench.tasks import audio
from genbench.tasks.audio import SAMPLE_RATE_HZ

HEADER = struct.Struct("<4sI4s4sIHHIIHH4sI")
RATES_HZ = (4000, 192_000)
MAX_SECONDS = 3600
MAX_CHANNELS = 8

FRAME_S = 0.02
SILENT_DB = -75  # of full scale
AUDIBLE_DB = 32  # below the loudest frames
# The level of speech never rests. That of a hiss, a hum or a tone stays within this range for this long.
STEADY_DB, STEADY_S = 3.5, 0.3
BEEP_DB = 1  # and that of a shorter sound that is no syllable within this
PAUSE_S = 0.25  # of each pause, this much counts as speech
ONSET_S = 0.25  # speech has begun when this much of it can be played without a break


@dataclass(frozen=True)
class Sound:
    samples: np.ndarray  # mono float32
    rate: int

    @classmethod
    def of_wav(cls, wav: np.ndarray) -> "Sound":
        """Return the sound that `wav()` packed, without copying it."""
        return cls(wav[HEADER.size :].view("<f4"), HEADER.unpack(wav[: HEADER.size].tobytes())[7])

    @classmethod
    def of_channels(cls, samples: np.ndarray, rate: int) -> "Sound":
        """Return the mean of the channels, on whichever axis they lie, or raise BrokenOutput."""
        if not RATES_HZ[0] <= rate <= RATES_HZ[1]:
            raise BrokenOutput(f"has the sample rate {rate}, outside {RATES_HZ[0]} to {RATES_HZ[1]} Hz")
        shape, samples = samples.shape, np.atleast_1d(samples.squeeze()) if samples.size else np.zeros(0)
        if samples.ndim == 2 and min(samples.shape) <= MAX_CHANNELS:
            samples = samples.mean(axis=int(np.argmin(samples.shape)))
        if samples.ndim > 1:
            raise BrokenOutput(f"has the shape {shape}, where one clip of samples is needed")
        if len(samples) > MAX_SECONDS * rate:
            raise BrokenOutput(f"is over the limit of {MAX_SECONDS // 60} minutes")
        return cls(samples.astype("<f4"), rate)

    @classmethod
    def of_file(cls, path: Path) -> "Sound":
        """Decode a file of any common format at its own rate, or raise BrokenOutput."""
        try:
            return cls.of_channels(*audio.read_whole(path, MAX_SECONDS))
        except InputError as error:
            raise BrokenOutput(str(error).rstrip(".")) from error

    def wav(self) -> np.ndarray:
        """Return the bytes of a WAV file of floats. An output is held so, as one array can cross between processes."""
        size, layout = self.samples.nbytes, (16, 3, 1, self.rate, 4 * self.rate, 4, 32)
        header = HEADER.pack(b"RIFF", HEADER.size - 8 + size, b"WAVE", b"fmt ", *layout, b"data", size)
        return np.concatenate([np.frombuffer(header, np.uint8), self.samples.view(np.uint8)])

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    @cached_property
    def at_16_khz(self) -> np.ndarray:
        return soxr.resample(self.samples, self.rate, SAMPLE_RATE_HZ)

    @cached_property
    def levels_db(self) -> np.ndarray:
        """Each frame's level in two rows: as it is, and with the highs raised, where consonants show and no rumble."""
        size = round(FRAME_S * SAMPLE_RATE_HZ)
        frames = self.at_16_khz[: len(self.at_16_khz) // size * size].reshape(-1, size)
        return 10 * np.log10(np.array([frames.var(axis=1), np.diff(frames).var(axis=1)], float) + 1e-12)

    @cached_property
    def speech(self) -> np.ndarray:
        """Whether each frame holds speech: it is audible, and neither a click nor a steady sound."""
        levels, width = self.levels_db, _frames(STEADY_S)
        steady = np.zeros(levels.shape[1], bool)
        if len(steady) >= width:
            resting = np.ptp(sliding_window_view(levels[1], width), axis=1) < STEADY_DB
            steady = np.convolve(resting, np.ones(width)) > 0
        if steady.all():
            return ~steady
        loudest = np.percentile(levels[:, ~steady], 98, axis=1, keepdims=True)
        found = ~steady & (levels > np.maximum(SILENT_DB, loudest - AUDIBLE_DB)).any(axis=0)
        for start, stop in runs(found):
            inside = levels[1, start + 1 : stop - 1]
            found[start:stop] = len(inside) >= 2 and np.ptp(inside) > BEEP_DB
        return found

    @cached_property
    def counted(self) -> np.ndarray:
        """Whether each frame counts in the figures: the speech, and the start of each pause within it."""
        found = self.speech.copy()
        for start, stop in runs(~self.speech):
            if start and stop < len(found):
                found[start : min(stop, start + _frames(PAUSE_S))] = True
        return found

    @property
    def speech_s(self) -> float:
        return float(self.counted.sum()) * FRAME_S

    def playback(self, chunks: Sequence[tuple[float, float]]) -> tuple[float, float]:
        """Return when the speech is first heard, and how far its playback then falls behind.

        Each chunk is the time at which it arrived, and its number of samples.
        """
        arrived, sizes = np.array(chunks, float).T
        ends = np.cumsum(sizes) / self.rate
        starts = np.concatenate([[0], ends[:-1]])
        edges = FRAME_S * np.arange(len(self.counted) + 1)
        before, after = np.interp([starts, ends], edges, FRAME_S * np.cumsum([0, *self.counted]))
        onset, speaking = edges[self.speech.argmax()], after > before + 1e-9
        # Silence is played too, and a sliver of sound that comes early only waits for what follows it.
        opening = (starts <= onset) | (speaking & (before < ONSET_S))
        first = (arrived + np.where(starts <= onset, onset - starts, -before))[opening].max()
        return float(first), float((arrived - arrived[speaking][0] - before)[speaking].max())


def runs(mask: np.ndarray) -> list[list[int]]:
    """Return the start and the stop of each stretch that is true."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()


def _frames(seconds: float) -> int:
    return round(seconds / FRAME_S)
