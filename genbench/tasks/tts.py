"""Text to speech."""

import random
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from genbench.core import assets
from genbench.core.errors import BrokenOutput, InputError, first_line
from genbench.core.records import Bounds, Sample
from genbench.tasks import audio, files, prompts
from genbench.tasks.base import InputSet, Task
from genbench.tasks.transcripts import Normaliser
from genbench.tasks.tts_sound import FRAME_S, Sound, runs

BUNDLED = {"mini-tts": "prompts/mini-tts.txt"}
WIDE_LETTERS = 2.7  # a Chinese, Japanese or Korean character takes as long to say as this many letters
SIGN_LETTERS = 9  # and a digit or a symbol may take as long as this many

# One broken output fails a run, so these are far from any honest voice. The run as a whole has closer limits.
MAX_CLIPPED = 0.01  # of the samples of speech
MAX_EDGE_S, MAX_PAUSE_S = 1.5, 3
FASTEST, USUAL, SLOWEST = 30, 14, 6  # in letters a second
SPARE_S = 1.5


class TextToSpeech(Task):
    title, summary = "Text to speech", "Time speech synthesis, and gate it on what Whisper hears."
    options = ("prompts", "language", "voice", "transcriber")
    known_sets = tuple(BUNDLED)
    general_profile = "mini"
    unit, volume_unit, priced_unit = "clip", "audio hours", "audio hour"
    work_unit, work_per_volume = "audio seconds", 3600
    suffix, other_suffixes = ".wav", audio.SUFFIXES[1:]
    interchangeable_formats = streams = target_suits_any_model = True
    measures = ("first_audio", "underrun")
    gives = "audio"
    default_metrics = main_scores = ("spoken_word_accuracy",)

    def inputs(self, source: str, pack: bool = False) -> InputSet:
        if source in BUNDLED:
            found = replace(prompts.load(str(assets.bundled(BUNDLED[source]))), name=source)
        else:
            found = prompts.load(str(files.given_path(source, "file of texts", self.known_sets)))
        for sample in found.samples:
            if not any(character.isalnum() for character in sample.prompt):
                raise InputError(
                    f"{found.name} has the text {sample.prompt[:40]!r}, with no word to say. Take it out."
                )
        others = sorted({name for one in found.samples for name in (*one.inputs, *one.media)} - {"prompt"})
        unused = [f"Text to speech does not use the column {name} of {found.name}." for name in others]
        samples = (
            Sample(index=one.index, inputs={"prompt": one.prompt}, group=one.group) for one in found.samples
        )
        return replace(found, samples=tuple(samples), official=None, warnings=(*found.warnings, *unused))

    @staticmethod
    def varied(prompt: str, number: int) -> str:
        """Shuffle the words, as a long number would take seconds to say."""
        random.Random(number).shuffle(words := re.findall(r"[\w']+", prompt))
        shuffled = re.sub(r"[\w']+", lambda _: words.pop(), prompt)
        return shuffled if shuffled != prompt else f"{number % 100} {prompt}"

    def receive(self, value: object) -> Callable[[], np.ndarray]:
        if not (isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[1], Real)):
            raise BrokenOutput(f"is a {type(value).__name__} that is not a pair of samples and their rate")
        given, rate = value
        if hasattr(given, "detach"):  # a tensor is not finished until it is in host memory
            given = given.detach().cpu()
            given = (given.float() if given.is_floating_point() else given).numpy()
        try:
            samples, rate = np.asarray(given), round(rate)
        except (ValueError, OverflowError) as error:
            raise BrokenOutput(f"is not an array of samples and their rate ({first_line(error)})") from None
        if samples.dtype.kind != "f" and samples.size:
            raise BrokenOutput(
                f"has samples of the type {samples.dtype}, where floats from -1 to 1 are needed"
            )
        return lambda: Sound.of_channels(samples, rate).wav()

    def size(self, data: Any) -> int:
        return len(Sound.of_wav(data).samples)

    def join(self, chunks: Sequence[Any]) -> np.ndarray:
        sounds = [Sound.of_wav(chunk) for chunk in chunks]
        if len(rates := {sound.rate for sound in sounds}) != 1:
            raise BrokenOutput("changes its sample rate between chunks" if rates else "has no audio")
        return Sound.of_channels(np.concatenate([sound.samples for sound in sounds]), *rates).wav()

    @staticmethod
    def work(sample: Sample) -> float:
        return max(letters(sample.prompt)[0], 1) / USUAL

    def produced(self, data: Any, tokens: int | None) -> float:
        return Sound.of_wav(data).speech_s

    def times(
        self, data: Any, tokens: int | None, chunks: Sequence[tuple[float, float]], latency_s: float
    ) -> dict[str, float]:
        sound = Sound.of_wav(data)
        if (unannounced := len(sound.samples) - sum(size for _, size in chunks)) > 0:
            chunks = [*chunks, (latency_s, unannounced)]
        return dict(zip(self.measures, sound.playback(chunks), strict=True))

    def as_input(self, data: Any) -> np.ndarray:
        return Sound.of_wav(data).at_16_khz

    def honest_scores(self) -> dict[str, tuple[Bounds, str]]:
        english = Normaliser(self.generation.language or "en").language == "en"
        unheard = (
            "The speech is not these texts, or Whisper cannot make it out. Check --language and --transcriber"
        )
        bounds = {
            "spoken_word_accuracy": (Bounds(min=60 if english else 30), unheard),
            "endings": (Bounds(min=90 if english else 60), "The speech is cut off"),
        }
        wrong = "The sample rate is wrong, or the speech is stretched, repeated or cut"
        return bounds | {"pace": (Bounds(min=9.5, max=22) if english else Bounds(min=7, max=25), wrong)}

    def output_bytes(self) -> int:
        return 2_000_000

    def save(self, data: Any, path: Path) -> None:
        path.write_bytes(data.data)

    def read(self, path: Path) -> np.ndarray:
        return Sound.of_file(path).wav()

    @staticmethod
    def copies(twins: Sequence[Sequence[Sample]], total: int) -> dict[int, int]:
        from rapidfuzz import fuzz, utils

        # Short texts that are spelt apart may sound the same, as "2" and "two" do.
        return {
            other.index: first.index
            for first, *others in twins
            for other in others
            if min(len(first.prompt), len(other.prompt)) >= 20
            and fuzz.ratio(first.prompt, other.prompt, processor=utils.default_process) < 60
        }

    def inspect(self, sample: Sample, data: Any) -> str | None:
        sound = Sound.of_wav(data)
        if not np.isfinite(sound.samples).all():
            return "holds NaN or infinite samples"
        if not sound.speech.any():
            return "has no speech: it is silent, or a steady noise"
        if (clipped := _clipped(sound)) > MAX_CLIPPED:
            return f"is clipped in {clipped:.0%} of its samples"
        for start, stop in runs(~sound.speech):
            place = "before" if not start else "after" if stop == len(sound.speech) else "within"
            if (seconds := (stop - start) * FRAME_S) > (MAX_PAUSE_S if place == "within" else MAX_EDGE_S):
                return f"has {seconds:.1f} s of silence or noise {place} its speech"
        least, most = letters(sample.prompt)
        length = f"has {sound.speech_s:.1f} s of speech for {len(sample.prompt):,} characters"
        if sound.speech_s < least / FASTEST - FRAME_S * 10:
            return f"{length}: it is cut off, or its sample rate is too high"
        if sound.speech_s > most / SLOWEST + SPARE_S:
            return f"{length}: it runs on, or its sample rate is too low"
        return None


def letters(text: str) -> tuple[float, float]:
    """Return the least and the most letters that a text has once it is spelt out as it is said."""

    def count(part: str) -> float:
        spoken = (one for one in part if unicodedata.category(one)[0] in "LM")
        return sum(WIDE_LETTERS if unicodedata.east_asian_width(one) == "W" else 1 for one in spoken)

    text = unicodedata.normalize("NFC", text)
    signs = sum(unicodedata.category(one)[0] in "NS" or one in "%&@#/*_" for one in text)
    initials = sum(map(len, re.findall(r"\b[A-Z]{2,5}\b", text)))
    untagged = re.sub(r"<[^<>]*>|\[[^][]*\]", "", text)  # a voice may take these as directions
    return count(untagged), count(text) + SIGN_LETTERS * signs + 2 * initials


def _clipped(sound: Sound) -> float:
    """Return the share of samples that are past full scale or flat at the peak, which turning it down keeps."""
    size = np.abs(sound.samples)
    return np.count_nonzero(size >= 0.999 * min(1, size.max())) / (sound.speech_s * sound.rate)
