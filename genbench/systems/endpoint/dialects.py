"""How each server's API spells a task's settings."""

from dataclasses import dataclass, field, replace
from typing import Any

from genbench.errors import InputError
from genbench.names import TaskName
from genbench.records import Settings
from genbench.tasks import TASKS

# The fields of Generation, as the servers name them. Width and height go together, as `size`.
WIRE_NAMES = {
    "frames": "num_frames",
    "fps": "fps",
    "steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "guidance_2": "guidance_scale_2",
    "boundary_ratio": "boundary_ratio",
    "flow_shift": "flow_shift",
    "text_tokens": "max_sequence_length",
    "negative_prompt": "negative_prompt",
    "language": "language",
    "max_tokens": "max_completion_tokens",
    "suppress_non_speech": "suppress_non_speech",
}


def wire_settings(settings: Settings) -> dict[str, Any]:
    """All that decides an output, besides the model and the input."""
    generation = settings.generation
    found = {
        wire: value for name, wire in WIRE_NAMES.items() if (value := getattr(generation, name)) is not None
    }
    if TASKS[settings.workload].takes_audio:
        return found | {"temperature": 0.0}
    return found | {"size": f"{generation.width}x{generation.height}", "seed": settings.seed}


@dataclass(frozen=True)
class Route:
    path: str
    multipart: bool = False
    job: bool = False  # the reply is a job to poll, not the output
    fixed: dict[str, Any] = field(default_factory=dict)  # sent with every request
    lacks: tuple[str, ...] = ()  # the settings that it has no field for
    nested: tuple[str, ...] = ()  # those that go inside extra_params

    def fields(self, settings: Settings) -> dict[str, Any]:
        found = {name: value for name, value in wire_settings(settings).items() if name not in self.lacks}
        extra = {name: found.pop(name) for name in self.nested if name in found}
        return found | self.fixed | ({"extra_params": extra} if extra else {})


_VIDEO = Route("videos", job=True)
_IMAGE = Route("images/generations", fixed={"n": 1, "response_format": "b64_json"})
_SPEECH = Route("audio/transcriptions", multipart=True, fixed={"response_format": "json"})
_PLAIN_SPEECH = replace(_SPEECH, lacks=("max_completion_tokens", "suppress_non_speech"))
_OMNI_VIDEO = replace(_VIDEO, multipart=True, lacks=("max_sequence_length",))
_TRTLLM_VIDEO = replace(
    _VIDEO, fixed={"format": "mp4"}, lacks=("flow_shift",), nested=("guidance_scale_2", "boundary_ratio")
)
# SGLang's noise would otherwise depend on its GPU; its cache and frame interpolation would change the output.
_SGLANG = {"n": 1, "generator_device": "cpu", "enable_teacache": False}

DIALECTS: dict[str, dict[TaskName, Route]] = {
    "genbench": {"video": _VIDEO, "image": _IMAGE, "speech": _SPEECH},
    "genbench-blocking": {"video": Route("videos/sync")},
    "vllm": {"speech": replace(_SPEECH, lacks=("suppress_non_speech",))},
    "vllm-omni": {"video": _OMNI_VIDEO, "image": _IMAGE},
    "vllm-omni-blocking": {"video": replace(_OMNI_VIDEO, path="videos/sync", job=False)},
    "sglang": {
        "video": replace(
            _VIDEO, fixed=_SGLANG | {"enable_frame_interpolation": False}, lacks=("boundary_ratio",)
        ),
        "image": replace(_IMAGE, fixed=_IMAGE.fixed | _SGLANG | {"output_format": "png"}),
        "speech": _PLAIN_SPEECH,
    },
    "trtllm": {
        "video": _TRTLLM_VIDEO,
        "image": replace(_IMAGE, fixed=_IMAGE.fixed | {"format": "png"}),
        "speech": _PLAIN_SPEECH,
    },
    "trtllm-blocking": {"video": replace(_TRTLLM_VIDEO, path="videos/generations", job=False)},
    "openai": {"speech": _PLAIN_SPEECH},
}

# By the `owned_by` of a server's model list. vLLM-Omni's is vLLM's.
OWNERS = {
    "genbench": ("genbench",),
    "vllm": ("vllm", "vllm-omni"),
    "sglang": ("sglang",),
    "tensorrt_llm": ("trtllm",),
}


def choices(task: TaskName) -> str:
    return ", ".join(name for name, routes in DIALECTS.items() if task in routes)


def route(dialect: str | None, task: TaskName) -> Route:
    if task not in DIALECTS.get(dialect or "", {}):
        raise InputError(f"There is no {task} dialect {dialect!r}. Use one of {choices(task)}.")
    return DIALECTS[dialect or ""][task]


def recognise(owner: str, task: TaskName) -> str:
    for dialect in OWNERS.get(owner, ()):
        if task in DIALECTS[dialect]:
            return dialect
    raise InputError(f"The server does not say which API it speaks. Name it with --dialect: {choices(task)}.")
