"""From options to a run record. All that the run will need at its end is fetched and checked first."""

import logging
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from genbench import assets, machine, models, store
from genbench.errors import InputError
from genbench.mlperf import deviations
from genbench.mlperf.benchmarks import BENCHMARKS
from genbench.models import files, user
from genbench.models.base import Family
from genbench.models.user import UserCode
from genbench.names import BUILT_IN_ENGINES, TaskName
from genbench.options import Options
from genbench.records import Machine, Profile, Run, Sample, Scores, Settings, Traffic
from genbench.run import fit, remote, resolve, selection

log = logging.getLogger(__name__)

FIDELITY_SAMPLES = 4
AUDIO_BYTES_PER_S = 64_000  # as float32


@dataclass(frozen=True)
class Plan:
    run: Run
    family: Family
    path: Path


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def new_folder(options: Options, name: str) -> Path:
    store.check_unused(path := options.output or store.new_path(name))
    return path


def create_family(settings: Settings, profile: Profile, code: UserCode | None = None) -> Family:
    family = models.create(settings, code)
    for name in (*family.task.required, *family.required):
        if getattr(settings.generation, name) is None:
            raise InputError(
                f'The profile {profile.name} must set generation.{name}, or start from base = "mini".'
            )
    return family


def input_source(profile: Profile, options: Options) -> tuple[str, bool]:
    return options.prompts or options.dataset or profile.inputs, options.pack


def user_code(options: Options) -> UserCode | None:
    """Import the engine that the user has named, unless it is one of genbench's."""
    return None if options.engine in BUILT_IN_ENGINES else user.from_name(options.engine)


def make(name: TaskName, options: Options, command: str, code: UserCode | None = None) -> Plan:
    """`code` is the engine where it was given as a function, and not by its name."""
    resolve.check_options(name, options)
    code = code or user_code(options)
    here = machine.describe()
    device = machine.choose_device(options.device, here)
    local, seeded = not options.endpoint, options.random_weights
    loads = local and not code  # whether genbench itself loads the weights
    profile = (
        fit.choose_profile(name, options.profile, here, device)
        if local
        else remote.choose_profile(name, options)
    )
    path = new_folder(options, f"{name}-{profile.name}")
    traffic, wanted = resolve.traffic(profile, options), resolve.settings(profile, options, device)
    judging = resolve.judging(profile, options)
    server = None if local else remote.examine(wanted, profile, traffic, options)
    wanted = server.settings if server else wanted
    named_model = wanted.model not in (profile.model, None)
    settings = wanted
    if loads and not named_model:
        settings = resolve.fitted(wanted, profile.needs, f"The {profile.name} profile", options, here)
    family = create_family(settings, profile, code)
    settings = family.settings

    if local:
        machine.check_processes(device, settings.workers * settings.ranks)
        family.check()
    source, pack = input_source(profile, options)
    found = family.task.inputs(source, pack)
    inputs = selection.describe(found, source, pack)
    checkers = family.task.checkers(judging)
    records = dict(found.assets)
    same_architecture = not named_model
    own_model = not named_model and not seeded
    if loads and named_model:  # only its files can say how large it is, and whether it is the profile's own
        needs = profile.needs.model_copy(update={"parameters": family.model.parameters()})
        settings = resolve.fitted(wanted, needs, str(wanted.model), options, here)
        family = create_family(settings, profile)
        same_architecture = _alike(needs.parameters, profile.needs.parameters)
        own_model = same_architecture and profile.model is not None and Path(str(wanted.model)).is_dir()

    # A user's engine cannot be the random-weight model that a shipped baseline was made with.
    shipped = own_model and not (code and profile.model is None)
    baseline = selection.baseline(options.baseline, profile if shipped else None, inputs, checkers)
    target = profile.target if own_model and selection.are_own(profile, inputs) else {}
    order = selection.order(found.samples)
    timed, scored = _counts(order, profile, options, traffic, bool(target), baseline)
    samples = [found.samples[index] for index in sorted({*timed, *scored})]
    _announce(profile, settings, traffic, here, timed, scored, inputs.name, path)

    _check_room(family, profile, here, samples, timed, path)
    if scored and not options.score_later:
        for checker in checkers:
            records |= checker.prepare([found.samples[index] for index in scored])
    warnings = list(server.warnings) if server else []
    if local:
        records |= family.prepare()
        warnings = family.remarks(samples)
    if named_model and target:
        warnings.append(f"{wanted.model} has the size of {profile.model}, and is taken to be a copy of it.")
    for warning in warnings:
        log.warning("%s", warning)

    mlperf_model = own_model and profile.model == BENCHMARKS[name].profile.model
    faithful = profile.fidelity_db is not None and same_architecture and not seeded and not code
    run = Run(
        created=now(),
        command=command,
        profile=profile,
        settings=settings,
        traffic=traffic,
        judging=judging,
        seeded=seeded,
        mlperf_model=mlperf_model,
        score_later=options.score_later,
        machine=here,
        system=server.system if server else None,
        assets=records,
        deviations=deviations.of_task(settings, mlperf_model, inputs, judging, samples)
        + (server.deviations if server else [])
        + deviations.of_method(settings, traffic, len(timed)),
        warnings=warnings,
        target=target,
        fidelity=(scored or timed)[:FIDELITY_SAMPLES] if faithful else [],
        inputs=inputs,
        timed=timed,
        scored=scored,
        samples=samples,
        baseline=baseline,
    )
    return Plan(run, family, path)


def for_serving(name: TaskName, options: Options) -> Family:
    """A family that is ready to load on this machine, for inputs that are not known yet."""
    resolve.check_options(name, options)
    here = machine.describe()
    device = machine.choose_device(options.device, here)
    profile = fit.choose_profile(name, options.profile, here, device)
    wanted, needs = resolve.settings(profile, options, device), profile.needs
    (family := create_family(wanted, profile, user_code(options))).check()
    if wanted.user_engine:
        return family
    subject = f"The {profile.name} profile"
    if wanted.model != profile.model:
        subject, needs = (
            str(wanted.model),
            needs.model_copy(update={"parameters": family.model.parameters()}),
        )
    family = create_family(resolve.fitted(wanted, needs, subject, options, here), profile)
    fit.check_disks([room_for_model(family, profile)])
    family.prepare()
    return family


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
    if options.mode == "performance" or options.random_weights:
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
        else f", with {settings.model or 'random weights'} for the model"
    )
    log.info("  Profile  %s: %s%s", profile.name, profile.description, model)
    log.info("  System   %s", where)
    log.info("  Samples  %s, %d scored, from %s", timing if timed else "none timed", len(scored), inputs)
    log.info("  Folder   %s", path)
    if traffic.scenario == "single-stream" and 0 < len(timed) < 64 and not official:
        log.info("  Note     LoadGen's early-stopping p90, MLPerf's figure, needs 64 or more timed samples.")


def room_for_model(family: Family, profile: Profile) -> tuple[Path, float, str]:
    """Where its weights will go, the bytes that they will take, and what to do if there is no room."""
    from huggingface_hub import constants

    settings = family.settings
    lacking = (
        not settings.endpoint
        and not settings.user_engine
        and not files.is_present(settings, family.model_files())
    )
    if settings.model is None:
        size = 2.0 * sum(profile.needs.parameters.values())
        return assets.cache_dir(), lacking * size, "set GENBENCH_CACHE to another disk"
    size = profile.needs.download_gb * fit.GB if settings.model == profile.model else 0
    return Path(constants.HF_HUB_CACHE), lacking * size, "set HF_HOME to another disk"


def _check_room(
    family: Family, profile: Profile, here: Machine, samples: list[Sample], timed: list[int], path: Path
) -> None:
    outputs, model = len(samples) * family.task.output_bytes(), room_for_model(family, profile)
    more = f", and {fit.in_words(model[1])} for the model" if model[1] else ""
    log.info("  Disk     about %s for outputs%s", fit.in_words(outputs), more)
    fit.check_disks([model, (path, outputs, "name another --output")])
    chosen = set(timed)
    audio = AUDIO_BYTES_PER_S * sum(sample.seconds or 0 for sample in samples if sample.index in chosen)
    if audio > here.memory_bytes / 2:
        raise InputError(
            f"The timed audio is held in memory, and would take {fit.in_words(audio)}. Time fewer --samples."
        )
