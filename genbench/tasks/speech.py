"""Speech to text."""

from collections.abc import Callable, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, ClassVar

from genbench.core.errors import BrokenOutput
from genbench.core.records import Sample
from genbench.tasks import audio, datasets, subtitles, transcripts
from genbench.tasks.base import InputSet, Task

ALIKE = 60  # of 100: true transcripts that are this similar may be the same words, written in two ways
LONG_CHARACTERS = 20
LONG_SHARE, SHORT_SHARE = 0.01, 0.25  # of the clips: fewer copies than this are left to the word error rate


class SpeechToText(Task):
    title, summary = "Speech to text", "Time transcription, and gate it on the word error rate."
    options = ("dataset", "pack", "language", "max_tokens", "beam_size")
    known_sets = datasets.KNOWN
    unit, volume_unit, priced_unit = "clip", "audio hours", "audio hour"
    work_unit, work_per_volume = "audio seconds", 3600
    suffix, other_suffixes = ".txt", subtitles.SUFFIXES
    outputs_name, interchangeable_formats = "Transcripts", True
    default_scenario = "offline"
    requests_at_once = 64
    default_metrics, main_scores = ("wer",), ("word_accuracy",)
    required = ("language",)
    own_inputs: ClassVar = {"max_tokens": None}
    takes: ClassVar = {"audio": "audio"}

    def inputs(self, source: str, pack: bool = False) -> InputSet:
        return datasets.load(source, pack)

    def content(self, samples: Sequence[Sample]) -> list[Any]:
        # In the layout of the prompts' digest, which released baselines hold.
        listed: list[Any] = [[sample.reference.get("text"), [], None, None] for sample in samples]
        spans = [
            one.media["audio"].model_dump(include={"start_s", "end_s"}, exclude_none=True) for one in samples
        ]
        return [*listed, spans] if any(spans) else listed

    def load(self, sample: Sample) -> dict[str, Any]:
        return {"audio": (audio.read_clip(sample),)}

    def label(self, sample: Sample) -> str:
        clip = sample.media["audio"]
        name = PureWindowsPath(clip.files[0]).name  # which reads both kinds of separator
        if len(clip.files) > 1:
            return f"{name} and {len(clip.files) - 1} more"
        name += "".join(f", channel {channel}" for channel in clip.channels)
        if clip.start_s is None and clip.end_s is None:
            return name
        end = "the end" if clip.end_s is None else f"{clip.end_s:g} s"
        return f"{name}, {clip.start_s or 0:g} s to {end}"

    def output_names(self, sample: Sample, repeats: int) -> set[str]:
        path, *others = map(Path, sample.media["audio"].files)
        return set() if others else {path.stem, path.name}

    @staticmethod
    def work(sample: Sample) -> float:
        return sample.seconds or 1

    def sizes(self, sample: Sample) -> dict[str, float]:
        return {"audio_seconds": self.work(sample)}

    def receive(self, value: object) -> Callable[[], str]:
        if not isinstance(value, str):
            raise BrokenOutput(f"is of the type {type(value).__name__}, where a string is needed")
        return lambda: value.encode(errors="replace").decode()  # a string can hold half a surrogate pair

    def save(self, data: Any, path: Path) -> None:
        path.write_bytes(data.encode())

    def read(self, path: Path) -> str:
        return transcripts.read_transcript(path)

    @staticmethod
    def copies(twins: Sequence[Sequence[Sample]], total: int) -> dict[int, int]:
        from rapidfuzz import fuzz, utils

        # An honest model mishears "yes" as "yeah", and gives one phrase for a few clips that it cannot make out.
        copies, long = {}, 0
        for group in twins:
            said = {
                sample.index: sample.reference["text"] for sample in group if sample.reference.get("text")
            }
            first, *rest = said or [0]
            for index in rest:
                if fuzz.ratio(said[first], said[index], processor=utils.default_process) < ALIKE:
                    copies[index] = first
                    long += min(len(said[first]), len(said[index])) >= LONG_CHARACTERS
        return copies if long >= total * LONG_SHARE or len(copies) >= max(2, total * SHORT_SHARE) else {}

    def inspect(self, sample: Sample, data: Any) -> str | None:
        normaliser = transcripts.Normaliser(self.generation.language or "en", own_transcripts=True)
        if data.strip() or not normaliser.expects_words(sample.reference.get("text")):
            return None
        return "is blank, but its clip has words"

    def loop(self, data: Any) -> float:
        return transcripts.loop(data)
