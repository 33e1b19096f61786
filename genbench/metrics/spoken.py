"""What Whisper hears in spoken outputs, with their pace and their bandwidth. Importing this does not import torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rapidfuzz.distance import Levenshtein

from genbench.core.errors import BrokenOutput, InputError, first_line
from genbench.core.records import AssetRecord, Generation, Measurement, Sample, Scoring
from genbench.metrics import snapshots
from genbench.metrics.base import MeanChecker, Outputs, Results, Shares, one_by_one
from genbench.metrics.wer import WerChecker
from genbench.tasks.audio import SAMPLE_RATE_HZ
from genbench.tasks.transcripts import AUTO
from genbench.tasks.tts import letters
from genbench.tasks.tts_sound import FRAME_S, Sound

# They do not depend on the machine, as two runs compare only if the same one has scored both.
ENGLISH_WHISPER, OTHER_WHISPER = "openai/whisper-base", "openai/whisper-small"
ROLE = "transcription"
WINDOW_S = 20  # Whisper takes 30 s, but often leaves out the end of so much
TOKENS_PER_S, SPARE_TOKENS = 20, 20  # more than any script needs
PACE_LETTERS = 20  # a shorter text is said at any pace
CUT_WORDS = 2
HURRIED = 21  # letters a second
BANDWIDTH_DB = 50  # below the strongest band


class Whisper:
    """It decodes greedily in fp32, so that a score does not depend on the device."""

    def __init__(self, name: str, language: str, device: str) -> None:
        import torch
        from transformers import AutoConfig, WhisperForConditionalGeneration, WhisperProcessor

        from genbench.core import pretrained

        folder, local = snapshots.folder(name, ROLE), {"local_files_only": True, "trust_remote_code": False}
        try:
            config = AutoConfig.from_pretrained(folder, **local)
            if config.model_type != "whisper" or getattr(config, "quantization_config", None):
                raise ValueError("it is not a plain Whisper")
            self.processor = WhisperProcessor.from_pretrained(folder, **local)
            network, missing = pretrained.load(WhisperForConditionalGeneration, folder, dtype=torch.float32)
            if missing:
                raise ValueError(f"its weights have no {missing[0]}")
            self.network, self.device = network.eval().to(device), device
            multilingual = getattr(network.generation_config, "is_multilingual", False)
            if language != AUTO and f"<|{language}|>" not in (
                network.generation_config.lang_to_id if multilingual else ["<|en|>"]
            ):
                raise ValueError(f"it does not know the language {language}")
        except Exception as error:  # transformers has no one class for a model that it cannot load
            raise InputError(
                f"Cannot use {name} as the --transcriber ({first_line(error)}). Name one such as {OTHER_WHISPER}."
            ) from error
        self.task = {"task": "transcribe", "language": None if language == AUTO else language}
        self.task = self.task if multilingual else {}

    def hear(self, sound: Sound) -> str:
        return " ".join(self._hear(window) for window in _windows(sound))

    def _hear(self, window: np.ndarray) -> str:
        import torch

        features = self.processor(window, sampling_rate=SAMPLE_RATE_HZ, return_tensors="pt").input_features
        limit = SPARE_TOKENS + TOKENS_PER_S * len(window) // SAMPLE_RATE_HZ
        with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            tokens = self.network.generate(
                features.to(self.device), max_length=limit, num_beams=1, return_timestamps=False, **self.task
            )
        return self.processor.decode(
            tokens[0], skip_special_tokens=True, clean_up_tokenization_spaces=False
        ).strip()


def _windows(sound: Sound) -> Iterator[np.ndarray]:
    """Cut the sound at the quietest place in the second half of each window."""
    size, width, start = round(FRAME_S * SAMPLE_RATE_HZ), round(WINDOW_S / FRAME_S), 0
    levels = np.convolve(sound.levels_db.max(axis=0), np.ones(10), "same")
    while len(levels) - start > width:
        low, high = start + width // 2, min(start + width, len(levels) - width // 4)
        stop = low + int(levels[low:high].argmin())
        yield sound.at_16_khz[start * size : stop * size]
        start = stop
    yield sound.at_16_khz[start * size :]


def bandwidth_khz(sound: Sound) -> float:
    """Return the highest frequency that has a real share of the sound's power."""
    from scipy.signal import welch

    frequencies, power = welch(sound.samples, sound.rate, nperseg=min(sound.rate // 100, len(sound.samples)))
    return float(frequencies[power >= power.max() * 10 ** (-BANDWIDTH_DB / 10)].max()) / 1000


@dataclass(frozen=True)
class SpokenChecker(MeanChecker):
    name = "speech"
    model: str
    wer: WerChecker

    @property
    def identity(self) -> dict[str, str]:
        return self.wer.identity | {"transcriber": self.model}

    def prepare(self, samples: Sequence[Sample]) -> dict[str, AssetRecord]:
        self.wer.prepare([one.replace(reference={"text": one.prompt}) for one in samples[:1000]])
        if self.model not in (ENGLISH_WHISPER, OTHER_WHISPER):
            Whisper(self.model, self.wer.language, "cpu")
        return snapshots.records(self.model, ROLE)

    def measure(self, outputs: Outputs, device: str) -> Results:
        whisper = Whisper(self.model, self.wer.language, device)

        def measure(sample: Sample, path: Path) -> Measurement:
            sound = Sound.of_file(path)
            found = self.wer.compare(sample.prompt, whisper.hear(sound))
            unheard = _unheard(found["reference"].split(), found["hypothesis"].split())
            # Whisper itself drops an ending now and then, so the sound must agree.
            if unheard >= CUT_WORDS and _is_cut(sound, sample.prompt) and unheard < found["words"]:
                raise BrokenOutput(f"sample {sample.index} is cut off, {unheard} words before its end")
            return found | {"unheard": unheard, "speech_s": sound.speech_s, "bandwidth": bandwidth_khz(sound)}

        return one_by_one(outputs, measure)

    def shares(self, sample: Sample, measurement: Measurement) -> Shares:
        words, (least, most) = measurement["words"], letters(sample.prompt)
        # When Whisper falls into a loop, that one clip must not outweigh the others.
        right = max(0, words - measurement["errors"])
        shares = {
            "spoken_word_accuracy": (100.0 * right, words),
            "endings": (100.0 * (not measurement["unheard"]), 1),
            "bandwidth": (measurement["bandwidth"], 1),
        }
        plain = least >= PACE_LETTERS and most == least
        return shares | ({"pace": (least, measurement["speech_s"])} if plain else {})


def _unheard(said: list[str], heard: list[str]) -> int:
    """Return how many words at the end of the text the transcript has nothing for.

    It is set against beginnings of the text letter by letter, as a word that is misspelt was still heard.
    """
    counts = {*range(min(len(said), 20)), *(len(said) * step // 50 for step in range(51))}
    transcript = "".join(heard)
    return min(
        sorted(counts), key=lambda count: Levenshtein.distance("".join(said[: len(said) - count]), transcript)
    )


def _is_cut(sound: Sound, text: str) -> bool:
    """Say whether the speech ends at full voice, or is too short to hold the text."""
    last = sound.samples[-round(FRAME_S * sound.rate) :]
    return last.std() > sound.samples.std() / 3 or letters(text)[0] > HURRIED * sound.speech_s


def checker(generation: Generation, scoring: Scoring) -> SpokenChecker:
    wer = WerChecker(generation.language or "en", own_transcripts=True)
    usual = ENGLISH_WHISPER if wer.language == "en" else OTHER_WHISPER
    return SpokenChecker(scoring.transcriber or usual, wer)
