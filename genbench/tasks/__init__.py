"""Tasks: what goes in, what comes out, and what makes an output valid. A task knows no model, and imports no torch.

`pixels` reads its inputs with `prompts` and `media`, and `speech` with
`datasets`, `listings`, `corpora`, `audio`, `transcripts`, `subtitles` and `spelling`.
"""

from genbench.core.errors import InputError
from genbench.core.names import PIPELINE, STEP
from genbench.core.records import Settings
from genbench.tasks.base import Task
from genbench.tasks.pipeline import Pipeline
from genbench.tasks.pixels import TextToImage, TextToVideo
from genbench.tasks.retrieve import Retrieval
from genbench.tasks.speech import SpeechToText
from genbench.tasks.step import Step
from genbench.tasks.text import TextGeneration
from genbench.tasks.tts import TextToSpeech

TASKS: dict[str, type[Task]] = {
    "video": TextToVideo,
    "image": TextToImage,
    "speech": SpeechToText,
    "text": TextGeneration,
    "tts": TextToSpeech,
    "retrieve": Retrieval,
    PIPELINE: Pipeline,
    STEP: Step,
}
DEFAULT = ("video", "image", "speech")  # those that `suite`, `fetch` and `doctor` take when none is named


def commands() -> list[str]:
    """Return the tasks that have a command. A step runs only in a pipeline."""
    return [name for name in TASKS if name != STEP]


def alone() -> list[str]:
    """Return the tasks of one model."""
    return [name for name in commands() if name != PIPELINE]


def find(name: object) -> type[Task]:
    if not isinstance(name, str) or name not in TASKS:
        raise InputError(f"There is no task {name!r}. Use one of {', '.join(commands())}.")
    return TASKS[name]


def create(settings: Settings) -> Task:
    return find(settings.workload)(settings.generation)
