"""What the speech families share: a clip is cut into windows, and its transcript is joined from theirs."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from genbench.core.errors import InputError
from genbench.core.history import Work
from genbench.core.records import Generation, Sample
from genbench.models.base import BatchEngine, Family, Output, Request, Stopwatch
from genbench.tasks import audio
from genbench.tasks.datasets import MLPERF_CLIPS, MLPERF_HOURS

SAMPLE_RATE = 16_000
PCM_SCALE = 32768
WINDOW_S = 30
WINDOW = WINDOW_S * SAMPLE_RATE
PAUSE_SEARCH = 5 * SAMPLE_RATE  # a long clip is cut at the quietest moment of a window's last five seconds
PAUSE_LENGTH = SAMPLE_RATE // 10
MLPERF_CLIP_S = MLPERF_HOURS * 3600 / MLPERF_CLIPS


class Transcript(NamedTuple):
    """What was decoded from one window."""

    text: str
    tokens: int | None  # the end token counts, as it does in vLLM; None: the model labels frames instead
    finite: bool  # whether the scores were numbers
    cut_off: bool = False  # it reached the limit without its end token


class SpeechFamily(Family):
    def request(self, sample: Sample) -> Request:
        return self.request_from(sample, {"audio": audio.read_clip(sample)})

    def request_from(self, sample: Sample, decoded: Mapping[str, np.ndarray]) -> Request:
        """Hold the clip as 16-bit samples, which is what MLPerf's files hold and halves the memory of a large set."""
        wave = (decoded["audio"] * PCM_SCALE).round().clip(-PCM_SCALE, PCM_SCALE - 1)
        return Request(sample.for_engine(), windows(wave.astype(np.int16)))


class WindowEngine(BatchEngine):
    """Transcribes a batch's windows, at most `batch_size` at once."""

    def __init__(self, device: torch.device, batch_size: int) -> None:
        super().__init__()
        self.device, self.batch_size = device, batch_size
        self.watch = Stopwatch(device)

    @abstractmethod
    def transcribe(self, waves: list[np.ndarray]) -> list[Transcript]: ...

    @torch.inference_mode()
    def generate(self, batch: Sequence[Request]) -> list[Output]:
        waves = [wave for request in batch for wave in request.audio]
        groups = (waves[start : start + self.batch_size] for start in range(0, len(waves), self.batch_size))
        results = iter([result for group in groups for result in self.transcribe(group)])
        stages = self.watch.collect(len(batch))
        return [output(list(islice(results, len(request.audio))), stages) for request in batch]


def token_limit(generation: Generation, room: int) -> int:
    """Return the most tokens for a window: the user's limit, or else the `room` that the decoder has."""
    if (generation.max_tokens or 0) > room:
        raise InputError(
            f"This model can write at most {room} tokens for 30 s of audio. Lower --max-tokens, or leave it out."
        )
    return generation.max_tokens or room


def windows(wave: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return all of the audio, in pieces of at most 30 s."""
    pieces = []
    while len(wave) > WINDOW:
        loudness = np.abs(wave[WINDOW - PAUSE_SEARCH : WINDOW].astype(np.float32))
        pause = int(loudness.reshape(-1, PAUSE_LENGTH).sum(1).argmin())
        cut = WINDOW - PAUSE_SEARCH + pause * PAUSE_LENGTH + PAUSE_LENGTH // 2
        pieces.append(wave[:cut])
        wave = wave[cut:]
    return (*pieces, wave)


def output(transcripts: Sequence[Transcript], stages_s: dict[str, float]) -> Output:
    """Return a clip's result, from those of its windows."""
    texts, counts, finite, cut_off = zip(*transcripts, strict=True)
    tokens = None if None in counts else sum(counts)
    return Output(
        " ".join(text for text in texts if text),
        None if all(finite) else "came from NaN scores: try a wider --dtype",
        tokens,
        stages_s=stages_s,
        work=Work(passes={"encoder": len(texts)} | ({} if tokens is None else {"decoder": tokens})),
        cut_off=any(cut_off),
    )
