"""The user's options, a profile and the machine, resolved into settings. Nothing is fetched here."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from genbench.core import limits, quantities
from genbench.core.errors import InputError, explain
from genbench.core.names import BUILT_IN_ENGINES, LOADGEN_SCENARIOS, Scenario
from genbench.core.options import GenerationOptions, Options, SystemOptions, TrafficOptions
from genbench.core.records import Generation, Inputs, Profile, Settings, Traffic
from genbench.core.text import read_settings
from genbench.gate.changes import UNSEEN_WORK
from genbench.models import profiles
from genbench.run import deviations, memory
from genbench.tasks import TASKS

T = TypeVar("T")

# What --set may name that Generation has a field for.
SET_FIELDS = {
    "guidance_scale_2": "guidance_2",
    "max_sequence_length": "text_tokens",
    "flow_shift": "flow_shift",
    "boundary_ratio": "boundary_ratio",
}


def scenario(task: str, options: Options) -> Scenario:
    usual, rules = TASKS[task].default_scenario, deviations.rules(task) if options.rules == "mlperf" else None
    if options.traffic or options.concurrency:
        return options.scenario or ("replay" if options.traffic else "concurrency")
    return options.scenario or ("offline" if rules and usual not in rules.scenarios else usual)


def check_options(task: str, options: Options) -> None:
    """Refuse options that contradict each other."""
    kind, random, ranks = scenario(task, options), options.random_weights, options.ranks
    fast, own = options.engine == "fast", options.engine not in BUILT_IN_ENGINES
    local = options.dtype or options.latent or random or options.engine != "reference"
    speed_gated = options.max_slowdown is not None
    conflicts = (
        (options.seed is not None and options.latent, "--seed and --latent both choose the noise. Give one."),
        (
            (own or options.endpoint) and (options.lora or options.set),
            "--lora and --set change a pipeline that genbench loads. Leave them out for a server or your own engine.",
        ),
        (
            random and options.mode == "accuracy",
            "Random weights have no accuracy. Leave out --mode accuracy.",
        ),
        (
            random and options.baseline and not speed_gated,
            "Random weights have no quality to check. Leave out --baseline.",
        ),
        (
            options.mode == "performance" and options.baseline and not speed_gated,
            "--mode performance scores nothing: drop --baseline, or add --max-slowdown.",
        ),
        (
            options.rules == "mlperf" and options.samples,
            "--rules mlperf decides the counts. Leave out --samples.",
        ),
        (
            options.traffic and options.concurrency,
            "--traffic and --concurrency each decide when requests are sent. Give one.",
        ),
        (
            options.scenario in LOADGEN_SCENARIOS and (options.traffic or options.concurrency),
            "--traffic and --concurrency are scenarios of their own. Leave out --scenario.",
        ),
        (kind == "replay" and not options.traffic, "--scenario replay needs --traffic FILE."),
        (kind == "concurrency" and not options.concurrency, "--scenario concurrency needs --concurrency N."),
        (
            not options.traffic and (options.busiest or options.rate_scale or options.workload),
            "--busiest, --rate-scale and --workload need --traffic.",
        ),
        (
            options.traffic and options.mode == "accuracy",
            "A replay is timed, and its outputs are scored too. Leave out --mode accuracy or --traffic.",
        ),
        (
            options.rules == "mlperf" and kind not in LOADGEN_SCENARIOS,
            f"MLPerf has no {kind} scenario. Leave out --rules mlperf, or use --scenario server.",
        ),
        (
            options.endpoint and options.batch_size and kind not in LOADGEN_SCENARIOS,
            "With --traffic or --concurrency, the server forms its own batches. Leave out --batch-size.",
        ),
        (kind != "server" and options.target_qps, "--target-qps needs --scenario server."),
        (
            kind == "offline" and limits.on_times(options.limits),
            "Offline has no latency. --latency-bound and a --limit on a time need another --scenario.",
        ),
        (
            options.latency_bound and limits.SERVER_LIMIT in (options.limit or ()),
            "--latency-bound is --limit latency.p99. Give one.",
        ),
        (speed_gated and not options.baseline, "--max-slowdown needs --baseline, the run to compare with."),
        (
            options.mode == "accuracy" and (speed_gated or options.max_memory),
            "--mode accuracy times nothing. Leave out --max-slowdown and --max-memory.",
        ),
        (
            options.endpoint and options.max_memory,
            "A server's memory cannot be measured. Leave out --max-memory.",
        ),
        (
            options.fail_fast
            and (options.rules == "mlperf" or options.mode == "performance" or options.score_later),
            "--fail-fast scores between the phases. Leave out --rules mlperf, --mode performance and --score-later.",
        ),
        (
            not options.endpoint
            and (options.workflow or options.node or "latent" in (options.declare or ())),
            "--workflow, --node and --declare latent need --endpoint.",
        ),
        (kind == "single-stream" and (options.batch_size or 1) > 1, "--batch-size needs --scenario offline."),
        (ranks > 1 and options.step_cache, "--step-cache works on one rank. Use --workers, not --ranks."),
        (ranks == 1 and options.parallel != "auto", "--parallel needs --ranks 2 or more."),
        (not fast and options.optimise, "--optimise needs --engine fast."),
        (not fast and not own and options.dtype == "fp8", "--dtype fp8 needs --engine fast."),
        (not fast and options.step_cache, "--step-cache needs --engine fast."),
        (
            own and (random or ranks > 1 or options.offload != "auto"),
            "Your engine loads and places its own model. Leave out --weights, --ranks and --offload.",
        ),
        (
            own and not (options.latent or "seed:").startswith("seed:"),
            "Your engine is given a seed, and no latent. Write --latent seed:N.",
        ),
        (
            not options.endpoint and (options.dialect or options.system),
            "--dialect and --system need --endpoint.",
        ),
        (
            not options.endpoint and options.request_timeout,
            "--request-timeout needs --endpoint. For this machine, use --sample-timeout.",
        ),
        (
            options.endpoint and (local or options.workers * ranks > 1),
            "The server decides its engine, weights, dtype, latent and devices. Leave them out with --endpoint.",
        ),
    )
    for conflict, message in conflicts:
        if conflict:
            raise InputError(message)


def from_profile(profile: Profile, key: str, parse: Callable[[object], T]) -> T | None:
    """Read a limit that the profile gives as its option would be typed."""
    try:
        return None if (value := getattr(profile, key)) is None else parse(value)
    except ValueError as error:
        raise InputError(f"In the profile {profile.name}, {key} {value} {error}.") from None


def traffic(profile: Profile, options: Options) -> Traffic:
    kind = scenario(profile.workload, options)
    bounds = options.limits
    if options.mode != "accuracy" or kind == "server":  # else the profile's could not be checked
        if bound := from_profile(profile, "latency_bound", quantities.seconds):
            bounds = {limits.SERVER_LIMIT: bound} | bounds
        bounds = (from_profile(profile, "limit", limits.parse) or {}) | bounds
    measures = ("latency", *TASKS[profile.workload].measures)
    for name in limits.on_times(bounds):
        if (measure := limits.split(name)[0]) not in measures:
            raise InputError(
                f"{profile.workload} has no {measure}. Set the limit on {' or '.join(measures)}."
            )
        if kind == "offline":
            del bounds[name]  # the profile's
    rules = deviations.rules(profile.workload)
    if options.rules == "mlperf" and not rules:
        raise InputError(f"MLPerf has no benchmark of {profile.workload}. Leave out --rules mlperf.")
    if options.rules == "mlperf" and limits.ERROR_RATE in bounds:
        raise InputError("MLPerf's rules let no request fail. Leave out error_rate, or --rules mlperf.")
    if kind == "server" and rules and (options.rules == "mlperf" or not limits.on_times(bounds)):
        bounds = rules.server_limits | bounds
    if kind == "server" and not limits.on_times(bounds):
        raise InputError(
            f"MLPerf has no Server bound for {profile.workload}. Use --scenario offline, or give your own bound "
            "with --latency-bound SECONDS or --limit."
        )
    return Traffic(**options.values(TrafficOptions), scenario=kind, limits=bounds)


def same_shape(one: Generation, other: Generation) -> bool:
    return (one.size(), one.frames) == (other.size(), other.frames)


def _generation(profile: Profile, options: Options) -> Generation:
    own, changes = profile.generation, options.values(GenerationOptions)
    if options.guidance is not None and own.guidance_2 is not None:
        changes["guidance_2"] = options.guidance
    arguments = (own.set or {}) | (options.set or {})
    changes |= {field: arguments.pop(name) for name, field in SET_FIELDS.items() if name in arguments}
    try:
        generation = Generation.model_validate(own.model_dump() | changes | {"set": arguments or None})
    except ValidationError as error:
        raise InputError(f"--set is not valid: {explain(error)}.") from None
    return generation.replace(**TASKS[profile.workload](generation).pinned())


def _picks_batch(task: str, options: Options, device: str) -> bool:
    """Whether the batch is the fast engine's to choose, as large as is of use and fits."""
    free = options.engine == "fast" and not options.batch_size and not memory.shares_host_memory(device)
    return free and scenario(task, options) in ("offline", "concurrency")


def _batch_size(profile: Profile, options: Options, device: str) -> int:
    picks = _picks_batch(profile.workload, options, device)
    largest = (picks and profile.needs.max_batch_size) or profile.batch_size
    if in_flight := 1 if scenario(profile.workload, options) == "single-stream" else options.concurrency:
        return options.batch_size or min(largest, math.ceil(in_flight / options.workers))
    if not picks:
        return options.batch_size or largest
    if not options.samples and (options.rules == "mlperf" or options.mode == "accuracy"):
        return largest
    return min(largest, math.ceil((options.samples or profile.samples) / options.workers))


def _stated(task: str, options: Options) -> set[str]:
    """Return the names of the settings that the user gave, as options or in a profile of their own."""
    stated = {name for name, value in vars(options).items() if value is not None}
    if options.profile not in ("auto", *profiles.names(task)):
        own = read_settings(Path(options.profile))
        stated |= {*own, *own.get("generation", ())} - {"dtype"}  # which is only an accelerator's
    return stated


def _unstated(profile: Profile, generation: Generation, options: Options) -> tuple[str, ...]:
    """Return the settings that a user's engine may ignore, and that neither the user nor its outputs vouch for."""
    task = TASKS[profile.workload]
    stated = {*task.required, *_stated(profile.workload, options)}
    if options.profile != "auto":
        stated.add("model")
    names = [
        name
        for name, value in generation
        if value is not None or (name in UNSEEN_WORK and name in task.options)
    ]
    return tuple(
        name
        for name in (*names, "model", "revision", "architecture", "dtype", "latent")
        if name not in stated
    )


def settings(profile: Profile, options: Options, device: str) -> Settings:
    """Return the settings before memory is considered: `memory.fitted` may still offload, or shrink the batch."""
    generation, named = _generation(profile, options), _absolute(options.model) or profile.model
    model = None if options.random_weights else named
    architecture = profile.architecture
    if options.random_weights and (named != profile.model or not architecture):
        architecture = named
    latent = _absolute(options.latent) or profile.latent
    # MLPerf's latent has one shape, and random weights download nothing.
    resized = not same_shape(generation, profile.generation) and not options.latent
    if latent == "wan-latent" and (options.random_weights or resized):
        latent = "seed:0"
    if (latent or "").startswith("seed:") and not re.fullmatch(r"seed:[0-9]{1,18}", str(latent)):
        raise InputError("The seed of --latent must be a whole number of at most 18 digits, as in seed:7.")
    names = [name.strip() for name in (options.optimise or "").split(",") if name.strip()]
    given = {"offload": options.offload != "auto", "batch_size": options.batch_size}
    system = options.values(SystemOptions)
    if options.engine in BUILT_IN_ENGINES:
        system.setdefault("threads", profile.threads)
        device = device if options.device else profile.device or device
    resolved = Settings(
        **system,
        workload=profile.workload,
        family=profile.family,
        model=model,
        revision=profile.revision if model == profile.model else None,
        architecture=architecture,
        generation=generation,
        latent=latent,
        optimisations={name.removeprefix("no-"): not name.startswith("no-") for name in names},
        dtype=options.dtype or profile.dtype_on(device),
        dtype_given=options.dtype is not None,
        device=device,
        offload="none" if options.offload == "auto" or options.endpoint else options.offload,
        batch_size=_batch_size(profile, options, device),
        given=tuple(name for name, value in given.items() if value),
        poll_s=options.poll_interval,
        request_timeout_s=options.request_timeout,
        unknown=() if options.engine in BUILT_IN_ENGINES else _unstated(profile, generation, options),
    )
    if resolved.split()[1] > 1 and resolved.parallel == "guidance":
        raise InputError(
            "--parallel guidance can only spread a sample's two guidance passes, which takes --ranks 2 and a "
            "--guidance over 1. Use --workers for more devices."
        )
    return resolved


def for_inputs(settings: Settings, inputs: Inputs, options: Options) -> Settings:
    """Return the settings with no larger a batch than the inputs fill, and a limit on tokens that suits them."""
    if _picks_batch(settings.workload, options, settings.device) and options.rules != "mlperf":
        size = min(settings.batch_size, math.ceil(inputs.size / settings.workers))
        settings = settings.replace(batch_size=size)
    if inputs.official or not Path(inputs.source).is_absolute():
        return settings
    # A shipped profile's limit suits its own set. On the user's inputs it would cut outputs off.
    stated = _stated(settings.workload, options)
    changes = {name: one for name, one in TASKS[settings.workload].own_inputs.items() if name not in stated}
    return settings.replace(generation=settings.generation.replace(**changes))


def _absolute(value: str | None) -> str | None:
    """Return a path as it will still be found from another directory, and anything else as it is."""
    return str(Path(value).expanduser().resolve()) if value and Path(value).expanduser().exists() else value
