"""Piper's voices, which are VITS networks in ONNX. Piper is under the GPL, so it is an optional extra."""

import importlib.util
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from genbench.core import assets
from genbench.core.errors import InputError, first_line
from genbench.core.records import AssetRecord
from genbench.models import hub, listing
from genbench.models.base import Chunk, Engine, Family, Output, Placement, Request, Take
from genbench.tasks.base import Task, json_digest
from genbench.tasks.tts_sound import Sound

REPOSITORY = "rhasspy/piper-voices"
NAME = re.compile(r"(([a-z]{2,3})_[A-Z]{2})-(\w+)-(x_low|low|medium|high)")
PARAMETERS = 30_000_000  # of the largest voices


class Piper(Family):
    @classmethod
    def knows(cls, model: str) -> bool:
        return model.endswith(".onnx") or bool(NAME.fullmatch(model))

    @cached_property
    def file(self) -> Path:
        """The voice's network, which is downloaded if need be. Its configuration lies beside it."""
        if not (match := NAME.fullmatch(model := str(self.settings.model))):
            return Path(model)
        name = f"{match[2]}/{match[1]}/{match[3]}/{match[4]}/{model}.onnx"
        if known := hub.downloaded(REPOSITORY, self.settings.revision, model):
            return known.folder / name
        commit, sizes = hub.list_files(REPOSITORY, self.settings.revision)
        if name not in sizes:
            alike = [
                Path(one).stem for one in sizes if one.startswith(f"{match[2]}/") and one.endswith(".onnx")
            ]
            raise InputError(
                f"{REPOSITORY} has no voice {model}. Name an .onnx file, or one that it has"
                f"{': ' * bool(alike)}{', '.join(alike)}."
            )
        wanted = {one: sizes[one] for one in (name, f"{name}.json")}
        return hub.download(REPOSITORY, self.settings.revision, model, commit, wanted) / name

    @cached_property
    def config(self) -> dict[str, Any]:
        for path in (self.file, Path(f"{self.file}.json")):
            if not path.is_file():
                raise InputError(f"There is no {path}. A Piper voice is an .onnx file beside its .onnx.json.")
        return listing.read_config(path)

    def parameters(self) -> dict[str, int]:
        return {"voice": PARAMETERS}

    def missing_bytes(self, whole: float) -> float:
        model = str(self.settings.model)
        here = not NAME.fullmatch(model) or hub.downloaded(REPOSITORY, self.settings.revision, model)
        return 0 if here else 4 * PARAMETERS

    def check(self) -> None:
        settings = self.settings
        if not importlib.util.find_spec("piper"):
            raise InputError(
                "Piper is under the GPL, so genbench does not bring it. Run `pip install 'genbench[piper]'`, or "
                "name another --model, an --endpoint or an --engine."
            )
        if settings.engine != "reference" or settings.dtype != "fp32" or not self.knows(settings.model or ""):
            raise InputError(
                "Piper runs a voice's .onnx file as it is. Leave out --engine, --dtype and --weights, and name "
                "the voice with --model."
            )
        self._provider(settings.device)

    def prepare(self) -> dict[str, AssetRecord]:
        self._speaker()
        spoken, scored = self.config.get("language", {}).get("family"), self.generation.language
        if spoken and scored != "auto" and re.split("[-_]", scored or "en")[0].lower() != spoken:
            raise InputError(
                f"{self.file.stem} speaks {spoken}, and the run's language is {scored}. Give --language {spoken} "
                "with --prompts in that language, or name another voice with --model."
            )
        hashes = [assets.remembered_sha256(Path(f"{self.file}{end}")) for end in ("", ".json")]
        return {"model": AssetRecord(sha256=json_digest(hashes), pinned=False)}

    def _speaker(self) -> int | None:
        speakers, voice = self.config.get("speaker_id_map") or {}, self.generation.voice
        if voice is not None and voice not in speakers:
            raise InputError(
                f"{self.file.stem} has no speaker {voice!r}, only {', '.join(list(speakers)[:10]) or 'its own'}. "
                "Name a Piper voice with --model, and one of its speakers with --voice."
            )
        return speakers.get(voice)

    @staticmethod
    def _provider(device: str) -> tuple[str, dict[str, str]]:
        import onnxruntime

        kind, _, number = device.partition(":")
        if kind == "cpu":
            return "CPUExecutionProvider", {}
        if kind != "cuda" or "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            raise InputError(
                f"Piper cannot run on {device} here. Leave out --device, or for CUDA replace onnxruntime with "
                "onnxruntime-gpu."
            )
        return "CUDAExecutionProvider", {"device_id": number or "0", "cudnn_conv_algo_search": "HEURISTIC"}

    def load(self, placement: Placement) -> Engine:
        self.check()
        import onnxruntime
        import piper

        # PiperVoice.load can set neither the threads nor the device's number.
        options, provider = onnxruntime.SessionOptions(), self._provider(str(placement.name))
        options.intra_op_num_threads = self.settings.threads or 0
        try:
            session = onnxruntime.InferenceSession(self.file, options, [provider])
            config = piper.PiperConfig.from_dict(self.config)
        except Exception as error:  # onnxruntime's errors have no base of their own
            raise InputError(
                f"{self.file} is not a Piper voice ({first_line(error)}). Fetch it again."
            ) from error
        if provider[0] not in session.get_providers():  # it falls back to the CPU with only a warning
            raise InputError(f"onnxruntime could not start on {placement.name}. Use --device cpu.")
        voice = piper.PiperVoice(session, config, download_dir=assets.cache_dir())
        return Speaker(voice, piper.SynthesisConfig(speaker_id=self._speaker()), self.task)


class Speaker:
    """Speaks one text at a time, in a chunk for each sentence."""

    def __init__(self, voice: Any, options: Any, task: Task) -> None:
        self.voice, self.options, self.task = voice, options, task
        self.optimisations: list[str] = []
        self.left_out: list[str] = []
        self.failed: list[str] = []

    def run(self, take: Take) -> Iterator[tuple[Request, Output | Chunk]]:
        while batch := take(0):
            for request in batch:
                parts = []
                for part in self.voice.synthesize(request.sample.prompt, self.options):
                    parts.append(Sound.of_channels(part.audio_float_array, part.sample_rate).wav())
                    yield request, Chunk(part.audio_float_array.size)
                yield request, Output(self.task.join(parts)) if parts else Output(None, "has no audio")
