"""From options to a run record. All that the run will need at its end is fetched and checked first."""

import logging
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from genbench import assets, machine, profiles, store
from genbench import models as workloads
from genbench.errors import InputError
from genbench.mlperf import deviations
from genbench.models import files as models
from genbench.models.base import Workload
from genbench.names import WorkloadName
from genbench.options import Options
from genbench.records import Judging, Machine, Profile, Run, Sample, Scores, Settings, Traffic
from genbench.run import fit, remote, resolve, selection

log = logging.getLogger(__name__)

FIDELITY_SAMPLES = 4
AUDIO_BYTES_PER_S = 32_000


@dataclass(frozen=True)
class Plan:
    run: Run
    workload: Workload
    path: Path


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def new_folder(options: Options, name: str) -> Path:
    store.check_unused(path := options.output or store.new_path(name))
    return path


def create_workload(settings: Settings, profile: Profile) -> Workload:
    workload = workloads.create(settings)
    if missing := [name for name in workload.required if getattr(settings.generation, name) is None]:
        raise InputError(
            f'The profile {profile.name} must set generation.{missing[0]}, or start from base = "mini".'
        )
    return workload


def judging_of(profile: Profile, options: Options) -> Judging:
    return Judging(
        judges=profile.judges,
        **{key: vars(options)[key] for key in ("variant", "scorer") & vars(options).keys()},
    )


def input_source(profile: Profile, options: Options) -> tuple[str, bool]:
    given = vars(options)
    return given.get("prompts") or given.get("dataset") or profile.inputs, given.get("pack", False)


def make(name: WorkloadName, options: Options, command: str) -> Plan:
    resolve.check_options(name, options)
    here = machine.describe()
    device = machine.choose_device(options.device, here)
    local, seeded = not options.endpoint, options.weights == "seeded"
    if local and options.request_timeout:
        raise InputError("--request-timeout needs --endpoint. For this machine, use --sample-timeout.")
    profile = (
        fit.choose_profile(name, options.profile, here, device)
        if local
        else remote.choose_profile(name, options)
    )
    path = new_folder(options, f"{name}-{profile.name}")
    traffic, wanted = resolve.traffic(profile, options), resolve.settings(profile, options, device)
    server = None if local else remote.examine(wanted, profile, traffic, options)
    wanted = server.settings if server else wanted
    named_model = wanted.model not in (profile.model, None)
    settings = wanted
    if local and not named_model:
        settings = resolve.fitted(wanted, profile.needs, f"The {profile.name} profile", options, here)
    workload = create_workload(settings, profile)

    if local:
        workload.check()
    source, pack = input_source(profile, options)
    found = workload.inputs(source, pack)
    inputs = selection.describe(found, source, pack)
    judging = judging_of(profile, options)
    checkers = workload.checkers(judging)
    records = dict(found.assets)
    same_architecture = not named_model
    own_model = not named_model and not seeded
    if local and named_model:  # only its files can say how large it is, and whether it is the profile's own
        needs = profile.needs.model_copy(update={"parameters": workload.model.parameters()})
        settings = resolve.fitted(wanted, needs, str(wanted.model), options, here)
        workload = create_workload(settings, profile)
        same_architecture = _alike(needs.parameters, profile.needs.parameters)
        own_model = same_architecture and profile.model is not None and Path(str(wanted.model)).is_dir()

    baseline = selection.baseline(options.baseline, profile if own_model else None, inputs, checkers)
    target = profile.target if own_model and selection.are_own(profile, inputs) else {}
    order = selection.order(found.samples)
    timed, scored = _counts(order, profile, options, traffic, bool(target), baseline)
    samples = [found.samples[index] for index in sorted({*timed, *scored})]
    _announce(profile, settings, traffic, here, timed, scored, inputs.name, path)

    _check_room(workload, profile, here, samples, timed, path)
    if scored and not options.score_later:
        for checker in checkers:
            records |= checker.prepare([found.samples[index] for index in scored])
    warnings = list(server.warnings) if server else []
    if local:
        records |= workload.prepare()
        warnings = workload.remarks(samples)
    if named_model and target:
        warnings.append(f"{wanted.model} has the size of {profile.model}, and is taken to be a copy of it.")
    for warning in warnings:
        log.warning("%s", warning)

    reference = profiles.load(name, "reference")
    is_reference_model = own_model and profile.model == reference.model
    faithful = profile.fidelity_db is not None and same_architecture and not seeded
    run = Run(
        created=now(),
        command=command,
        profile=profile,
        settings=settings,
        traffic=traffic,
        judging=judging,
        seeded=seeded,
        score_later=options.score_later,
        machine=here,
        system=server.system if server else None,
        assets=records,
        deviations=deviations.of_task(settings, is_reference_model, inputs, judging, samples)
        + (server.deviations if server else [])
        + deviations.of_method(workload, traffic, len(timed)),
        warnings=warnings,
        target=target,
        fidelity=(scored or timed)[:FIDELITY_SAMPLES] if faithful else [],
        inputs=inputs,
        timed=timed,
        scored=scored,
        samples=samples,
        baseline=baseline,
    )
    return Plan(run, workload, path)


def for_serving(name: WorkloadName, options: Options) -> Workload:
    """A workload that is ready to load on this machine, for inputs that are not known yet."""
    resolve.check_options(name, options)
    here = machine.describe()
    device = machine.choose_device(options.device, here)
    profile = fit.choose_profile(name, options.profile, here, device)
    wanted, needs = resolve.settings(profile, options, device), profile.needs
    (workload := create_workload(wanted, profile)).check()
    subject = f"The {profile.name} profile"
    if wanted.model != profile.model:
        subject, needs = (
            str(wanted.model),
            needs.model_copy(update={"parameters": workload.model.parameters()}),
        )
    workload = create_workload(resolve.fitted(wanted, needs, subject, options, here), profile)
    fit.check_disks([room_for_model(workload, profile)])
    workload.prepare()
    return workload


def _alike(found: dict[str, int], expected: dict[str, int]) -> bool:
    """Files may hold a few values that are not parameters, such as position tables."""
    return abs(sum(found.values()) / sum(expected.values()) - 1) < 0.02


def _counts(
    order: list[int],
    profile: Profile,
    options: Options,
    traffic: Traffic,
    target: bool,
    baseline: Scores | None,
) -> tuple[list[int], list[int]]:
    """The samples to time and those to score."""
    chosen = selection.first(order, options.samples)
    if options.mode == "accuracy":
        return [], chosen
    count = len(order) if traffic.rules == "mlperf" else options.samples or min(profile.samples, len(order))
    if traffic.scenario == "multi-stream" and traffic.rules != "mlperf":
        each = traffic.samples_per_query
        if count < each or (options.samples and count % each):
            raise InputError(
                f"{count} samples do not fill queries of {each}. Change --samples or --samples-per-query."
            )
        count -= count % each
    timed = order[:count]
    if options.mode == "performance" or options.weights == "seeded":
        return timed, []
    wanted = set(order) if target else {*timed, *(baseline.samples if baseline else ())}
    return timed, [index for index in order if index in wanted]


def _announce(
    profile: Profile,
    settings: Settings,
    traffic: Traffic,
    here: Machine,
    timed: list[int],
    scored: list[int],
    inputs: str,
    path: Path,
) -> None:
    cards = {card.device: card.name for card in here.accelerators}
    used = settings.workers * settings.ranks if settings.device in cards else 0
    where = (
        f"{cards.get(settings.device, here.cpu)} ({settings.device}), {settings.dtype}, {settings.engine} engine, "
        f"batch {settings.batch_size}; {used} of {len(cards)} accelerators here"
    )
    if settings.endpoint:
        where = f"the server at {settings.endpoint}, in the {settings.dialect} dialect"
    if settings.offload != "none":
        where += f"; {settings.offload} offload to host memory, which is slower"
    official = traffic.rules == "mlperf" and timed
    timing = (
        f"600 s or more of {traffic.scenario}" if official else f"{len(timed)} timed in {traffic.scenario}"
    )
    model = (
        ""
        if settings.model == profile.model
        else f", with {settings.model or 'seeded weights'} for the model"
    )
    log.info("  Profile  %s: %s%s", profile.name, profile.description, model)
    log.info("  System   %s", where)
    log.info("  Samples  %s, %d scored, from %s", timing if timed else "none timed", len(scored), inputs)
    log.info("  Folder   %s", path)
    if traffic.scenario == "single-stream" and 0 < len(timed) < 64 and not official:
        log.info("  Note     LoadGen's early-stopping p90, MLPerf's figure, needs 64 or more timed samples.")


def room_for_model(workload: Workload, profile: Profile) -> tuple[Path, float, str]:
    """Where its weights will go, the bytes that they will take, and what to do if there is no room."""
    from huggingface_hub import constants

    settings = workload.settings
    lacking = not settings.endpoint and not models.is_present(settings, workload.model_files())
    if settings.model is None:
        size = 2.0 * sum(profile.needs.parameters.values())
        return assets.cache_dir(), lacking * size, "set GENBENCH_CACHE to another disk"
    size = profile.needs.download_gb * fit.GB if settings.model == profile.model else 0
    return Path(constants.HF_HUB_CACHE), lacking * size, "set HF_HOME to another disk"


def _check_room(
    workload: Workload, profile: Profile, here: Machine, samples: list[Sample], timed: list[int], path: Path
) -> None:
    outputs, model = len(samples) * workload.output_bytes(), room_for_model(workload, profile)
    more = f", and {fit.in_words(model[1])} for the model" if model[1] else ""
    log.info("  Disk     about %s for outputs%s", fit.in_words(outputs), more)
    fit.check_disks([model, (path, outputs, "name another --output")])
    chosen = set(timed)
    audio = AUDIO_BYTES_PER_S * sum(sample.seconds or 0 for sample in samples if sample.index in chosen)
    if audio > here.memory_bytes / 2:
        raise InputError(
            f"The timed audio is held in memory, and would take {fit.in_words(audio)}. Time fewer --samples."
        )
