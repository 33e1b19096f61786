"""The part of planning and resuming that concerns an endpoint."""

import ipaddress
import json
import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import ValidationError

from genbench.core.errors import InputError, explain
from genbench.core.options import Options, flag
from genbench.core.records import Deviation, Generation, Profile, Sample, Settings, Traffic
from genbench.core.text import read_settings
from genbench.gate.changes import UNSEEN_WORK
from genbench.models import profiles
from genbench.run import deviations
from genbench.systems.endpoint import comfyui, dialects, discovery, exchanges, workflow
from genbench.systems.endpoint.discovery import Server
from genbench.tasks import TASKS

log = logging.getLogger(__name__)

SYSTEM_BYTES = 100_000
GENERAL_FAMILY = "diffusers"  # it demands no setting
WHISPER_MAX_TOKENS = 444  # its decoder's 448 positions, less the prompt's
MAX_SEED = 10**18 - 1  # of a seed:N latent
SEEN_IN_FILE = ("size", "num_frames", "fps")  # the settings that an output shows
ESTIMATED_FIDELITY = "fidelity: estimated through the server's MP4 encoding"


@dataclass(frozen=True)
class Remote:
    settings: Settings
    system: dict[str, Any] | None
    deviations: list[Deviation]
    warnings: list[str]


def choose_profile(name: str, options: Options) -> Profile:
    """Return the run's profile. `auto` looks at what the server runs, as this machine's hardware says nothing."""
    dialects.choices(name)  # refuses a task that no server has a route for
    auto, is_copy = options.profile == "auto", "model" in (options.declare or ())
    profile = profiles.default(name) if auto else profiles.load(name, options.profile)
    if options.workflow:
        return _for_workflow(profile, options.workflow, options)
    if options.node or options.dialect == comfyui.DIALECT:
        raise InputError(f"--node and --dialect {comfyui.DIALECT} need --workflow.")
    if not auto:
        return profile
    candidates = [profiles.load(name, known) for known in profiles.names(name)]
    general = next((one for one in candidates if one.name == TASKS[name].general_profile), None)
    if own := discovery.choose_profile(options.endpoint or "", candidates, options.model, is_copy, general):
        log.info(
            "Profile %s, because the server runs %s.", own.name, options.model or discovery.model_of(own)
        )
        return own.replace(target=profile.target) if TASKS[name].target_suits_any_model else own
    if is_copy or "steps" not in TASKS[name].options:
        return profile
    # Steps and guidance that suit the reference's model would spoil another's outputs.
    shape = profile.generation.model_dump(include=set(TASKS[name].required))
    return _for_another_model(profile, "a server's model, with its own default settings", shape)


def _for_another_model(profile: Profile, description: str, generation: dict[str, Any]) -> Profile:
    """Return the profile's inputs and scoring models, with none of its model's settings."""
    changes = {"description": description, "generation": Generation(**generation), "fidelity_db": None}
    return profile.model_copy(update=changes | {"family": GENERAL_FAMILY})


def _for_workflow(profile: Profile, path: Path, options: Options) -> Profile:
    if options.dialect not in (None, comfyui.DIALECT):
        raise InputError("--workflow is for ComfyUI. Leave out --dialect.")
    task = TASKS[profile.workload]
    nodes = workflow.Workflow(workflow.read(path), options.node or {}, "frames" in task.options)
    own = {name: nodes.setting(name) for name in comfyui.SETTINGS if getattr(options, name) is None}
    if unknown := [name for name in task.required if not (own.get(name) or getattr(options, name))]:
        raise InputError(
            f"{path} does not state the {' or '.join(unknown)} of its outputs. Give {' and '.join(map(flag, unknown))}."
        )
    try:
        profile = _for_another_model(profile, f"the ComfyUI workflow {path.name}", own)
    except ValidationError as error:
        raise InputError(
            f"{path} has a setting that genbench cannot take ({explain(error)}). Change it."
        ) from None
    seed = nodes.setting("seed")
    if seed is not None and 0 <= seed <= MAX_SEED and "latent" not in (options.declare or ()):
        return profile.model_copy(update={"latent": f"seed:{seed}"})
    return profile


def examine(
    wanted: Settings, profile: Profile, traffic: Traffic, options: Options, samples: Sequence[Sample] = ()
) -> Remote:
    """Reach the server, refuse what it cannot be sent, and return what the run has to record about it."""
    system = read_system(options.system) if options.system else None
    task, declared = TASKS[wanted.workload], options.declare or []
    in_flight = comfyui.REQUESTS_AT_ONCE if options.workflow else task.requests_at_once
    at_once = {"single-stream": 1, "multi-stream": traffic.samples_per_query}.get(
        traffic.scenario, min(in_flight, options.samples or profile.samples)
    )
    settings = wanted.model_copy(update={"batch_size": options.batch_size or traffic.concurrency or at_once})
    if options.workflow:
        settings = _with_workflow(settings, options.workflow, options)
        comfyui.check_sendable(settings, samples)
    server = discovery.reach(settings)
    found: dict[str, Any] = {"endpoint": server.client.base, "dialect": server.dialect}
    if server.card and server.card.is_named(discovery.model_of(profile)):  # --model may be an alias for it
        found |= {"model": profile.model, "revision": profile.revision}
    names = [settings.model, profile.pipeline, server.card.root if server.card else None]
    if server.route.has_true_cfg and dialects.TRUE_CFG_MODELS.search(" ".join(filter(None, names))):
        found["true_cfg"] = True
    settings = settings.model_copy(update=found)
    if not settings.workflow:
        unsent = (name for name in UNSEEN_WORK if exchanges.WIRE_NAMES[name] in server.route.lacks)
        settings = settings.replace(unknown=tuple(unsent))
        discovery.check_sendable(settings, server, samples)
    if "latent" in declared:
        _check_latent(settings, server.card)
    warnings = list(_warnings(settings, server, traffic))
    if options.system and "system_name" not in (system or {}):
        warnings.append(f"{options.system.name} has no system_name for reports to show.")
    differences = deviations.of_declared(settings, profile, declared)
    differences += of_server(settings, server, traffic, declared)
    if not task.lossless and profile.fidelity_db is not None:
        differences.append(Deviation(text=ESTIMATED_FIDELITY, closed=True))
    return Remote(settings, system or server.system, differences, warnings)


def of_server(
    settings: Settings, server: Server, traffic: Traffic, declared: Collection[str]
) -> list[Deviation]:
    """Return how an endpoint is timed, and what it cannot be shown to honour."""
    route, card = server.route, server.card
    wanted = route.wanted(settings)
    rule = "endpoint: timed through a server, from the request to the last byte"
    rule += f", polling every {settings.poll_s:g} s" if route.exchange.polls else ""
    rule += f", {settings.batch_size} requests at once" if traffic.scenario == "offline" else ""
    barred = []
    if settings.workflow:
        barred.append("workflow: its sampler, scheduler and other nodes are not compared with MLPerf's")
    elif card is None and "model" not in declared:
        barred.append("served model: unknown, as the server lists none")
    if card and card.lora:
        barred.append("served model: changed by a LoRA")
    if "seed" in wanted and "latent" not in declared and (card is None or card.latent != settings.latent):
        source = "" if "seed" in route.lacks else f" from seed {wanted['seed']}"
        barred.append(f"latent: cannot be sent, so the server makes its own{source}")
    if unsent := [name for name in route.lacks if wanted.get(name) and name not in SEEN_IN_FILE]:
        barred.append(f"not sent, as {settings.dialect} does not take it in a request: {', '.join(unsent)}")
    unseen = [name for name in wanted if name not in (*route.lacks, *SEEN_IN_FILE) and server.stated is None]
    trusted = f"taken on the server's word: {', '.join(['the weights', 'their dtype', *unseen])}"
    allowed = [rule, trusted, *route.exchange.remarks]
    return [Deviation(text=text) for text in barred] + [Deviation(text=text, closed=True) for text in allowed]


def _with_workflow(settings: Settings, path: Path, options: Options) -> Settings:
    settings = settings.model_copy(update={"workflow": workflow.read(path), "nodes": options.node or {}})
    nodes = comfyui.workflow_of(settings)
    log.info("Nodes: %s.", nodes.roles())
    model = options.model or nodes.model() or f"the workflow {path.stem}"
    unknown = tuple(name for name in nodes.unknown() if getattr(options, name) is None)
    return settings.replace(model=model, revision=None, workflow_sha256=nodes.sha256(), unknown=unknown)


def with_workflow_again(settings: Settings, path: Path | None) -> Settings:
    """Return a run's settings with its workflow, of which the folder has only the hash, or raise InputError."""
    if path and not (settings.workflow_sha256 or settings.workflow):
        raise InputError("This run has no workflow. Leave out --workflow.")
    if not path:
        if not settings.workflow and settings.workflow_sha256:
            raise InputError(
                "A run folder does not keep a ComfyUI workflow. Give the file again with --workflow."
            )
        return settings
    then = settings.workflow_sha256 or comfyui.workflow_of(settings).sha256()
    settings = settings.replace(workflow=workflow.read(path))
    if (now := comfyui.workflow_of(settings).sha256()) != then:
        raise InputError(
            f"The run's workflow had the sha256 {then[:12]}, and {path} has {now[:12]}. Give the same one, or start "
            "a new run."
        )
    return settings


def _check_latent(settings: Settings, card: discovery.Card | None) -> None:
    remedy = "Leave out --declare latent."
    if settings.latent is None:
        raise InputError(f"This profile has no latent. {remedy}")
    if card and card.latent not in (None, settings.latent):
        raise InputError(f"The server says that its latent is not {settings.latent}. {remedy}")


def _warnings(settings: Settings, server: Server, traffic: Traffic) -> Iterator[str]:
    url, wanted = urlsplit(server.client.base), server.route.wanted(settings)
    if server.client.key and url.scheme == "http" and not is_loopback(url.hostname or ""):
        yield "The key goes to the server unencrypted. Use https, or a tunnel."
    if traffic.scenario == "multi-stream" and settings.batch_size < traffic.samples_per_query:
        yield "--batch-size is less than a query, so its latency includes waiting in this client."
    for name, switch in server.route.flags.items():
        if name in wanted:
            remedy = f"Its server must be started with {switch} {wanted[name]:g}."
            yield f"{server.dialect} ignores a request's {name}. {remedy}"
    limit = (server.stated or {}).get("max_completion_tokens")
    if settings.generation.max_tokens is None and isinstance(limit, int) and limit < WHISPER_MAX_TOKENS:
        yield (
            f"The server stops at {limit} tokens for 30 s of audio, which may cut transcripts off. "
            f"Start `genbench serve` with --max-tokens {WHISPER_MAX_TOKENS}."
        )


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def read_system(path: Path) -> dict[str, Any]:
    """Return the description of a server's hardware that --system names."""
    found = read_settings(path, SYSTEM_BYTES)
    with suppress(ValueError):
        if found:
            # As run.json will hold it: TOML's dates become text, and NaN and broken characters are refused.
            return json.loads(json.dumps(found, default=str, allow_nan=False, ensure_ascii=False).encode())
    raise InputError(
        f"--system {path} is empty, or has a value that JSON cannot hold. Give a JSON or TOML file such as "
        '{"system_name": "8 x H100"}; see docs/servers.md.'
    )
