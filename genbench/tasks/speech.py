"""Speech to text."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from genbench.errors import BrokenOutput
from genbench.inputs import InputSet, datasets
from genbench.metrics.wer import read_transcript
from genbench.records import Sample
from genbench.tasks.base import Task


class SpeechToText(Task):
    title = "Speech to text"
    unit, volume_unit, priced_unit = "clip", "audio hours", "audio hour"
    takes_audio = True
    media_type = "text"
    suffix = ".txt"
    default_scenario = "offline"
    requests_at_once = 64
    default_metrics, main_scores = ("wer",), ("word_accuracy",)
    required = ("language",)

    def inputs(self, source: str, pack: bool = False) -> InputSet:
        return datasets.load(source, pack)

    def receive(self, value: object) -> Callable[[], str]:
        if not isinstance(value, str):
            raise BrokenOutput(f"is of the type {type(value).__name__}, where a string is needed")
        return lambda: value.encode(errors="replace").decode()  # a string can hold half a surrogate pair

    def output_bytes(self) -> int:
        return 8192

    def save(self, data: Any, path: Path) -> None:
        path.write_bytes(data.encode())

    def read(self, path: Path) -> str:
        return read_transcript(path)

    def inspect(self, sample: Sample, data: Any) -> str | None:
        return "is blank, but its clip has words" if sample.text and not data.strip() else None
