"""Speech to text with Whisper, through openai-whisper."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch
import whisper
from whisper.audio import N_SAMPLES, SAMPLE_RATE
from whisper.decoding import DecodingTask
from whisper.tokenizer import LANGUAGES

from genbench.errors import InputError
from genbench.inputs import audio
from genbench.models import files
from genbench.models.base import (
    TORCH_DTYPES,
    BatchEngine,
    Engine,
    Family,
    Output,
    Placement,
    Request,
    Stopwatch,
)
from genbench.models.whisper import network
from genbench.models.whisper.fast import choice
from genbench.models.whisper.fast.engine import FastWhisper
from genbench.records import AssetRecord, Sample, Settings

PAUSE_SEARCH = 5 * SAMPLE_RATE  # a long clip is cut at the quietest moment of a window's last five seconds
PAUSE_LENGTH = SAMPLE_RATE // 10


class Whisper(Family):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if self.generation.language not in (*LANGUAGES, "auto"):
            raise InputError(f"Whisper has no language {self.generation.language!r}. Give a code such as de.")

    def model_files(self) -> files.Files:
        return files.Files("config.json", ("config.json", "model*.safetensors*"), ("",))

    def check(self) -> None:
        if self.settings.engine == "fast":
            choice.choose(self.settings, torch.device(self.settings.device))

    def prepare(self) -> dict[str, AssetRecord]:
        sizes = network.dimensions(self.model.config("config.json"))
        network.token_limit(self.generation, sizes)
        added = sizes.n_vocab - network.MULTILINGUAL_VOCABULARY
        spoken = [*list(LANGUAGES)[: 99 + added], "auto"] if added >= 0 else ["en"]
        if self.generation.language not in spoken:
            raise InputError(f"{self.settings.model} does not know that --language. Use another --model.")
        return super().prepare()

    def request(self, sample: Sample) -> Request:
        """As 16-bit samples, which is what MLPerf's files hold and halves the memory of a large set."""
        scale = network.PCM_SCALE
        wave = (audio.read_clip(sample) * scale).round().clip(-scale, scale - 1)
        return Request(sample, windows(wave.astype(np.int16)))

    def load(self, placement: Placement) -> Engine:
        dtype = TORCH_DTYPES[self.settings.dtype]
        if self.settings.engine == "fast":
            switches = choice.choose(self.settings, placement.device)
            dtype = torch.bfloat16 if "bf16" in switches.active else dtype
            return FastWhisper(network.load(self.model, placement.device, dtype), self.settings, switches)
        return WhisperEngine(network.load(self.model, placement.device, dtype), self.settings, placement)


def windows(wave: np.ndarray) -> tuple[np.ndarray, ...]:
    """All of the audio, in pieces that Whisper can take."""
    pieces = []
    while len(wave) > N_SAMPLES:
        loudness = np.abs(wave[N_SAMPLES - PAUSE_SEARCH : N_SAMPLES].astype(np.float32))
        pause = int(loudness.reshape(-1, PAUSE_LENGTH).sum(1).argmin())
        cut = N_SAMPLES - PAUSE_SEARCH + pause * PAUSE_LENGTH + PAUSE_LENGTH // 2
        pieces.append(wave[:cut])
        wave = wave[cut:]
    return (*pieces, wave)


class _Decoding(DecodingTask):
    def _get_audio_features(self, mel: torch.Tensor) -> torch.Tensor:
        """They are encoded already. The base class would refuse bf16, and a batch with several beams."""
        return mel.repeat_interleave(self.n_group, 0) if self.n_group > 1 else mel

    def _detect_language(
        self, audio_features: torch.Tensor, tokens: torch.Tensor
    ) -> tuple[list, list | None]:
        return super()._detect_language(audio_features[:: self.n_group], tokens)


class WhisperEngine(BatchEngine):
    def __init__(self, model: whisper.Whisper, settings: Settings, placement: Placement) -> None:
        super().__init__()
        self.model = model
        self.device = placement.device
        self.dtype = TORCH_DTYPES[settings.dtype]
        self.batch_size = settings.batch_size
        self.watch = Stopwatch(placement.device)
        self.options = network.decoding(settings.generation, model.dims)

    @torch.inference_mode()
    def generate(self, batch: Sequence[Request]) -> list[Output]:
        waves = [wave for request in batch for wave in request.audio]
        groups = (waves[start : start + self.batch_size] for start in range(0, len(waves), self.batch_size))
        results = iter([result for group in groups for result in self._transcribe(group)])
        stages = self.watch.collect(len(batch))
        return [network.output(list(islice(results, len(request.audio))), stages) for request in batch]

    def _transcribe(self, waves: list[np.ndarray]) -> list[network.Transcript]:
        with self.watch.stage("log_mel"):
            mel = torch.stack([network.log_mel(wave, self.model.dims.n_mels, self.device) for wave in waves])
        with self.watch.stage("encoder"):
            features = self.model.encoder(mel.to(self.dtype))
        with self.watch.stage("decoder"):
            task = _Decoding(self.model, self.options)
            results = task.run(features)
        return [
            network.Transcript(
                task.tokenizer.decode(
                    [token for token in result.tokens if token < task.tokenizer.eot]
                ).strip(),
                min(len(result.tokens) + 1, task.sample_len),
                bool(np.isfinite(result.avg_logprob)),
                len(result.tokens) == task.sample_len,
            )
            for result in results
        ]
