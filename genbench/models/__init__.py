"""Model families, one folder for each. They know nothing of LoadGen, run folders or reports."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from genbench.core.errors import InputError
from genbench.core.records import Settings

if TYPE_CHECKING:
    from genbench.models.base import Family
    from genbench.models.user import UserCode

# By import path: only the one in use is imported, and another process can find it.
# --model goes to the first that recognises it, so a general family comes after the special ones.
FAMILIES = {
    "wan": "genbench.models.wan.family:Wan",
    "sdxl": "genbench.models.sdxl.family:Sdxl",
    "diffusers": "genbench.models.diffusion.family:Diffusion",
    "whisper": "genbench.models.whisper.family:Whisper",
    "transformers-tts": "genbench.models.tts.family:SpeechModel",
    "transformers": "genbench.models.asr.family:Transformers",
    "retrieval": "genbench.models.retrieval.family:Retriever",
    "llm": "genbench.models.llm.family:LanguageModel",
    "piper": "genbench.models.tts.piper:Piper",
}
ENGINE_FAMILIES = {"faster-whisper": "whisper"}  # engines that one family alone has


def find(name: str | None) -> "type[Family]":
    """Import the family of that name, or raise InputError."""
    if name is None or name not in FAMILIES:
        raise InputError(
            f"{f'There is no model family {name!r}' if name else 'The profile names no model family'}. Set its "
            f"`family` to one of {', '.join(FAMILIES)}, give it a `base`, or run your own code with --engine."
        )
    return resolve_name(FAMILIES[name])


def create(settings: Settings, code: "UserCode | None" = None) -> "Family":
    """Return the settings' family. A user's engine needs its `code`, as `settings` may come from a run folder."""
    if ENGINE_FAMILIES.get(settings.engine, settings.family) != settings.family:
        raise InputError(
            f"--engine {settings.engine} runs only {ENGINE_FAMILIES[settings.engine]} models, and "
            f"{settings.model_name} is not one. Leave it out."
        )
    if not settings.user_engine:
        return find(settings.family)(settings)
    if code is None:
        raise InputError(
            f"This run's engine is {settings.engine}. genbench does not import an engine that only a run folder "
            "names: give it again with --engine."
        )
    return resolve_name("genbench.models.user:UserModel")(settings, code)
