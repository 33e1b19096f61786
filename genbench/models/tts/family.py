"""Text to speech with the models of transformers, through its pipeline."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from genbench.core.errors import BrokenOutput, InputError, first_line
from genbench.core.records import AssetRecord, Needs, Profile
from genbench.models import files, profiles
from genbench.models.base import BatchEngine, Engine, Family, Output, Placement, Request
from genbench.models.listing import Files, Listing
from genbench.tasks.tts import SLOWEST, SPARE_S, letters
from genbench.tasks.tts_sound import Sound

WHOLE = Files(
    "config.json",
    ("*.json", "*.txt", "*.model", "chat_template.*", "model*.safetensors*"),
    ("",),
    unread=("*/*",),
)
WORKING_GB = 1
VOCODER = "microsoft/speecht5_hifigan"  # SpeechT5 writes only a spectrogram
# The pipeline does not make them read a text aloud.
NOT_VOICES = re.compile("Musicgen|Omni|Seamless|FastSpeech")
OWN_LIMITS = ("bark", "speecht5")  # a limit on tokens means another thing to them
TOKENS_PER_S = 100  # more than any of the codecs writes


class SpeechModel(Family):
    @classmethod
    def recognise(cls, model: Listing, engine: str) -> Profile | None:
        if not network_class(config := model.config("config.json")):
            return None
        sizes = model.parameters(model.chosen(WHOLE))
        return profiles.load("tts", "mini").replace(
            family="transformers-tts",
            description=f"{model.label}, through transformers",
            needs=Needs(parameters=sizes, working_gb=WORKING_GB, download_gb=model.download_gb(WHOLE)),
            dtype="bf16" if config.get("dtype", config.get("torch_dtype")) == "bfloat16" else "fp32",
            device=None,
        )

    def model_files(self) -> Files:
        return WHOLE

    def check(self) -> None:
        if self.settings.engine != "reference" or not self.settings.model:
            raise InputError(
                "A voice runs in the reference engine, on its own weights. Leave out --engine and --weights."
            )

    def prepare(self) -> dict[str, AssetRecord]:
        self.options()
        vocoder = self.vocoder()
        return super().prepare() | ({"vocoder": vocoder.record} if vocoder else {})

    @property
    def kind(self) -> str:
        return str(self.model.config("config.json").get("model_type"))

    def vocoder(self) -> files.Model | None:
        """Return the one in the model's subfolder `vocoder`, else the usual one, if the model needs any."""
        if self.kind != "speecht5":
            return None
        own = self.model.folder / "vocoder"
        name = str(own) if own.is_dir() else VOCODER
        try:
            return files.obtain(self.settings.replace(model=name, revision=None), WHOLE)
        except InputError as error:
            raise InputError(
                f"{self.settings.model} needs a vocoder: save one as safetensors in the subfolder `vocoder` of a "
                f"copy of the model. {error}"
            ) from error

    def options(self) -> dict[str, Any]:
        """Return the arguments that choose the voice, or raise InputError for one that the model would drop."""
        name, voice, config = self.settings.model, self.generation.voice, self.model.config("config.json")
        if self.kind == "speecht5":
            return {"speaker_embeddings": _embedding(voice, config.get("speaker_embedding_dim", 512))}
        if voice is None:
            return {}
        if self.kind != "vits" or voice not in map(str, range(config.get("num_speakers", 1))):
            raise InputError(
                f"{name} has no --voice {voice}. Give the number of a speaker, from 0, if it has several. Else "
                "leave it out, or choose the voice in an --engine of your own."
            )
        return {"speaker_id": int(voice)}

    def load(self, placement: Placement) -> Engine:
        import torch
        import transformers

        from genbench.models.dtypes import TORCH_DTYPES
        from genbench.models.kernels import networks

        folder, dtype = self.model.folder, TORCH_DTYPES[self.settings.dtype]
        kind = network_class(self.model.config("config.json"))
        network = networks.load(kind, folder, dtype=dtype, variant=self.model.variant("")).eval()
        parts = {"tokenizer": networks.load_tokenizer(folder)}
        if vocoder := self.vocoder():
            loaded = networks.load(transformers.SpeechT5HifiGan, vocoder.folder, dtype=dtype)
            parts["vocoder"] = loaded.to(placement.device).eval()
        elif self.kind != "vits":  # which has only a tokenizer
            parts["processor"] = networks.load_processor(transformers.AutoProcessor, folder)
        pipeline = transformers.TextToAudioPipeline(model=network, device=placement.device, **parts)
        options = {
            name: torch.from_numpy(one).to(dtype) if isinstance(one, np.ndarray) else one
            for name, one in self.options().items()
        }
        return Voice(pipeline, options, limited=network.can_generate() and self.kind not in OWN_LIMITS)


class Voice(BatchEngine):
    """Speaks one text at a time, as the pipeline would pad a batch's clips to one length."""

    def __init__(self, pipeline: Any, options: dict[str, Any], limited: bool) -> None:
        super().__init__()
        self.pipeline, self.options, self.limited = pipeline, options, limited

    def generate(self, batch: Sequence[Request]) -> list[Output]:
        return [self._speak(request.sample.prompt) for request in batch]

    def _speak(self, text: str) -> Output:
        # The pipeline's own limit is 256 tokens, which can be 3 s. This one is past any length that is valid.
        limit = {"max_new_tokens": round(TOKENS_PER_S * (letters(text)[1] / SLOWEST + SPARE_S))}
        made = self.pipeline(text, forward_params=self.options | (limit if self.limited else {}))
        try:
            return Output(Sound.of_channels(made["audio"], made["sampling_rate"] or 0).wav())
        except BrokenOutput as fault:
            return Output(None, str(fault))


def network_class(config: dict[str, Any]) -> Any:
    """Return the class that speaks with this model, or None if it has none or was saved for another purpose."""
    import transformers
    from transformers.models.auto import modeling_auto as auto

    names = auto.MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING_NAMES | auto.MODEL_FOR_TEXT_TO_SPECTROGRAM_MAPPING_NAMES
    name = (names | {"dia": "DiaForConditionalGeneration"}).get(str(config.get("model_type")))
    saved = next(iter(config.get("architectures") or ()), name)
    return getattr(transformers, name) if name and saved == name and not NOT_VOICES.search(name) else None


def _embedding(voice: str | None, size: int) -> np.ndarray:
    try:
        return (
            np.load(Path(voice or ""), mmap_mode="r", allow_pickle=False).reshape(1, size).astype(np.float32)
        )
    except (OSError, ValueError, EOFError, AttributeError) as error:
        cause = f" ({first_line(error)})" if voice else ""
        raise InputError(
            f"SpeechT5 needs --voice FILE.npy, a speaker's x-vector of {size} values{cause}."
        ) from None
