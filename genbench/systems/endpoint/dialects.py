"""The route that each vendor's server has for each task. A task with no row here cannot use an endpoint."""

import re
from dataclasses import replace
from typing import Any

from genbench.core.errors import InputError
from genbench.core.records import Settings
from genbench.systems.endpoint import chat, voice
from genbench.systems.endpoint.exchanges import (
    WIRE_NAMES,
    FileExchange,
    ImageExchange,
    JobExchange,
    Route,
    TranscriptExchange,
)

_VIDEO = Route("videos", JobExchange)
_IMAGE = Route("images/generations", ImageExchange, fixed={"n": 1, "response_format": "b64_json"})
_SPEECH = Route(
    "audio/transcriptions",
    TranscriptExchange,
    constants={"temperature": 0.0},
    fixed={"response_format": "json"},
)
_VLLM_SPEECH = replace(_SPEECH, lacks=("suppress_non_speech", "beam_size"), implied={"language": "auto"})
_PLAIN_SPEECH = replace(_VLLM_SPEECH, lacks=("max_completion_tokens", *_VLLM_SPEECH.lacks))
_OMNI_VIDEO = replace(_VIDEO, multipart=True, lacks=("max_sequence_length",), takes_image=True)
# The open-source servers agree on seed, steps, guidance and the negative prompt, and on little else.
_UNCOMMON = ("guidance_scale_2", "boundary_ratio", "flow_shift", "max_sequence_length")
_TRTLLM_VIDEO = replace(
    _VIDEO, fixed={"format": "mp4"}, lacks=("flow_shift",), nested=("guidance_scale_2", "boundary_ratio")
)
# SGLang's noise would otherwise depend on its GPU; its cache and frame interpolation would change the output.
_SGLANG = {"n": 1, "generator_device": "cpu", "enable_teacache": False}
_NOT_OPENAIS = (*WIRE_NAMES.values(), "seed")  # for pixels it takes a size, and refuses a field that it lacks
# Both take a repetition penalty from the model's generation_config.json, and apply it at temperature 0 too.
_SALTED_TEXT = chat.route({"repetition_penalty": 1.0}, cache_field="cache_salt", tells_ids=True)


def _whole_seconds(settings: Settings) -> dict[str, Any]:
    frames, fps = settings.generation.frames or 0, settings.generation.fps or 1
    if frames % fps:
        raise InputError(
            f"OpenAI's API takes a video's length in whole seconds, and {frames} frames at {fps} fps are not that. "
            "Give the --frames and --fps of its videos. For a server of your own, use --dialect generic."
        )
    return {"seconds": str(frames // fps)}


def _base64_if_optional(settings: Settings) -> dict[str, Any]:
    """DALL-E answers with an address unless it is asked not to, and the later models refuse to be asked."""
    return {"response_format": "b64_json"} if "dall-e" in (settings.model or "") else {}


DIALECTS: dict[str, dict[str, Route]] = {
    "genbench": {"video": _VIDEO, "image": _IMAGE, "speech": _SPEECH, "tts": voice.ROUTE},
    "genbench-blocking": {"video": Route("videos/sync", FileExchange)},
    "vllm": {"speech": _VLLM_SPEECH, "text": _SALTED_TEXT},
    "llamacpp": {"text": chat.route({"repeat_penalty": 1.0}, cache_field="cache_prompt")},
    "vllm-omni": {"video": _OMNI_VIDEO, "image": replace(_IMAGE, has_true_cfg=True), "tts": voice.ROUTE},
    "vllm-omni-blocking": {"video": replace(_OMNI_VIDEO, path="videos/sync", exchange=FileExchange)},
    "sglang": {
        "video": replace(
            _VIDEO,
            fixed=_SGLANG | {"enable_frame_interpolation": False},
            lacks=("boundary_ratio", "flow_shift"),
            flags={"flow_shift": "--flow-shift"},
            takes_image=True,
        ),
        "image": replace(_IMAGE, fixed=_IMAGE.fixed | _SGLANG | {"output_format": "png"}),
        "speech": _PLAIN_SPEECH,
        "text": _SALTED_TEXT,
    },
    "trtllm": {
        "video": _TRTLLM_VIDEO,
        "image": replace(_IMAGE, fixed=_IMAGE.fixed | {"format": "png"}),
        "speech": _PLAIN_SPEECH,
        "text": chat.route({"top_k": 1}),
    },
    "trtllm-blocking": {"video": replace(_TRTLLM_VIDEO, path="videos/generations", exchange=FileExchange)},
    "trtllm-legacy": {
        "video": replace(_VIDEO, fixed={"output_format": "mp4"}, lacks=("boundary_ratio", "flow_shift"))
    },
    "generic": {
        "video": replace(_VIDEO, multipart=True, lacks=_UNCOMMON, takes_image=True),
        "image": replace(_IMAGE, lacks=_UNCOMMON),
        "text": chat.route(),
        "tts": voice.ROUTE,
    },
    "openai": {
        "video": replace(
            _VIDEO, multipart=True, lacks=_NOT_OPENAIS, takes_image=True, derived=_whole_seconds
        ),
        "image": replace(_IMAGE, fixed={"n": 1}, lacks=_NOT_OPENAIS, derived=_base64_if_optional),
        "speech": _PLAIN_SPEECH,
        "text": chat.route(limit_name="max_completion_tokens", cache_field="prompt_cache_key"),
        "tts": voice.ROUTE,
    },
    "openai-blocking": {
        "video": Route("videos/generations", FileExchange, lacks=_UNCOMMON, takes_image=True)
    },
}

# By the `owned_by` of a server's model list. vLLM-Omni gives its own name or vLLM's.
OWNERS = {
    "genbench": ("genbench",),
    "vllm": ("vllm", "vllm-omni"),
    "vllm-omni": ("vllm-omni", "vllm"),
    "sglang": ("sglang",),
    "llamacpp": ("llamacpp",),
    "tensorrt_llm": ("trtllm",),
}
# Other servers copy the owners in OpenAI's list, so it is known by the names of its models.
OPENAIS_MODELS = re.compile(r"((chat)?gpt-image|dall-e|sora)-|gpt-\d|o\d\b")
TRUE_CFG_MODELS = re.compile(r"qwen.?image", re.I)  # by the name of the model or of its pipeline


def choices(task: str) -> str:
    """Return the dialects that have a route for the task, in words. Raise InputError if none has."""
    if not (names := [name for name, routes in DIALECTS.items() if task in routes]):
        raise InputError(
            f"genbench knows no server's route for {task}. Leave out --endpoint, and use --engine."
        )
    return ", ".join(names)


def route(dialect: str, task: str) -> Route:
    if task not in DIALECTS.get(dialect, {}):
        raise InputError(f"There is no {task} dialect {dialect!r}. Use one of {choices(task)}.")
    return DIALECTS[dialect][task]


def recognise(owner: str | None, model: str, task: str) -> str:
    """Return the dialect of a server whose model list names that owner for the model."""
    others = ["openai"] if OPENAIS_MODELS.match(model) else ["generic", "openai"]
    return next(dialect for dialect in (*OWNERS.get(owner or "", ()), *others) if task in DIALECTS[dialect])
