"""The user's options, a profile and the machine, resolved into settings. Nothing is fetched here."""

import logging
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from genbench.errors import InputError, explain
from genbench.machine import check_processes
from genbench.names import LOADGEN_SCENARIOS, Scenario, WorkloadName
from genbench.options import Options
from genbench.records import Generation, Machine, Needs, Profile, Settings, Traffic
from genbench.run import fit

log = logging.getLogger(__name__)

SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
POSITIVE = (
    "samples",
    "batch_size",
    "threads",
    "workers",
    "ranks",
    "steps",
    "samples_per_query",
    "target_qps",
    "latency_bound",
    "poll_interval",
    "step_cache",
)


def duration_s(text: str | None, flag: str) -> float | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd]?)", text.strip().lower())
    if not match or not float(match[1]):
        raise InputError(f"{flag} {text} is not a length of time. Write it as 90s, 45m or 8h.")
    return float(match[1]) * SECONDS[match[2]]


def scenario(workload: WorkloadName, options: Options) -> Scenario:
    if options.scenario is None:
        return "offline" if workload == "speech" else "single-stream"
    for name, official in LOADGEN_SCENARIOS.items():
        if re.sub("[-_ ]", "", options.scenario).lower() == official.lower():
            return name
    raise InputError(f"There is no scenario {options.scenario!r}. Use one of {', '.join(LOADGEN_SCENARIOS)}.")


def check_options(workload: WorkloadName, options: Options) -> None:
    """All that can be refused without looking at anything else."""
    given = vars(options)
    for name in POSITIVE:
        if given.get(name) is not None and not 0 < given[name] < float("inf"):
            raise InputError(f"--{name.replace('_', '-')} must be more than 0, not {given[name]}.")
    kind = scenario(workload, options)
    seeded, fast, ranks = options.weights == "seeded", options.engine == "fast", given.get("ranks", 1)
    local = [name for name in ("dtype", "latent", "optimise", "step_cache") if given.get(name)]
    conflicts = (
        (seeded and options.model, "--weights seeded builds the profile's architecture. Leave out --model."),
        (
            seeded and options.mode == "accuracy",
            "Seeded weights have no accuracy. Leave out --mode accuracy.",
        ),
        (seeded and options.baseline, "Seeded weights are never gated. Leave out --baseline."),
        (
            options.mode == "performance" and options.baseline,
            "--mode performance scores nothing: drop --baseline.",
        ),
        (
            options.rules == "mlperf" and options.samples,
            "--rules mlperf decides the counts. Leave out --samples.",
        ),
        (kind != "server" and options.target_qps, "--target-qps needs --scenario server."),
        (kind != "server" and options.latency_bound, "--latency-bound needs --scenario server."),
        (kind == "single-stream" and (options.batch_size or 1) > 1, "--batch-size needs --scenario offline."),
        (
            ranks > 1 and given.get("step_cache"),
            "--step-cache works on one rank. Use --workers, not --ranks.",
        ),
        (ranks == 1 and given.get("parallel", "auto") != "auto", "--parallel needs --ranks 2 or more."),
        (not fast and options.optimise, "--optimise needs --engine fast."),
        (not fast and options.dtype == "fp8", "--dtype fp8 needs --engine fast."),
        (not fast and given.get("step_cache"), "--step-cache needs --engine fast."),
        (
            not options.endpoint and (options.dialect or options.system),
            "--dialect and --system need --endpoint.",
        ),
        (
            options.endpoint and (local or fast or seeded or options.workers * ranks > 1),
            "The server decides its engine, weights, dtype, latent and devices. Leave them out with --endpoint.",
        ),
    )
    for found, message in conflicts:
        if found:
            raise InputError(message)


def traffic(profile: Profile, options: Options) -> Traffic:
    kind = scenario(profile.workload, options)
    bound = (options.latency_bound or profile.latency_bound_s) if kind == "server" else None
    if kind == "server" and bound is None:
        why = (
            "A video takes so long that queueing would swamp the measurement, so MLPerf has no Server bound for it"
            if profile.workload == "video"
            else f"MLPerf has no Server bound for {profile.workload}"
        )
        raise InputError(
            f"{why}. Use --scenario offline, or give your own bound with --latency-bound SECONDS."
        )
    return Traffic(
        scenario=kind,
        mode=options.mode,
        rules=options.rules,
        target_qps=options.target_qps,
        latency_bound_s=bound,
        samples_per_query=options.samples_per_query,
    )


def settings(profile: Profile, options: Options, device: str) -> Settings:
    """Before memory has had its say: `fitted` may still offload, or shrink the batch."""
    given = vars(options)
    overrides: dict[str, Any] = {name: given.get(name) for name in ("steps", "guidance", "language")}
    if profile.generation.guidance_2 is not None:
        overrides["guidance_2"] = overrides["guidance"]
    changed = {name: value for name, value in overrides.items() if value is not None}
    try:
        generation = Generation.model_validate(profile.generation.model_dump() | changed)
    except ValidationError as error:
        raise InputError(f"Bad option --{explain(error)}.") from None
    seeded = options.weights == "seeded"
    model = None if seeded else _absolute(options.model) or profile.model
    latent = _absolute(given.get("latent")) or profile.latent
    names = [name.strip() for name in (options.optimise or "").split(",") if name.strip()]
    single = scenario(profile.workload, options) == "single-stream"
    resolved = Settings(
        workload=profile.workload,
        model=model,
        revision=profile.revision if model == profile.model else None,
        architecture=profile.architecture,
        generation=generation,
        latent="seed:0" if seeded and latent == "wan-latent" else latent,  # seeded runs download nothing
        engine=options.engine,
        optimisations={name.removeprefix("no-"): not name.startswith("no-") for name in names},
        step_cache=given.get("step_cache"),
        dtype=options.dtype or fit.default_dtype(profile, device),
        dtype_given=options.dtype is not None,
        device=device,
        batch_size=options.batch_size or (1 if single else profile.batch_size),
        threads=options.threads or profile.threads,
        workers=options.workers,
        ranks=given.get("ranks", 1),
        parallel=given.get("parallel", "auto"),
        endpoint=options.endpoint,
        dialect=options.dialect,
        poll_s=options.poll_interval,
    )
    _, ulysses = resolved.split()
    if ulysses > 1 and (resolved.workload == "image" or resolved.parallel == "guidance"):
        raise InputError(
            f"{'SDXL' if resolved.workload == 'image' else '--parallel guidance'} can only spread a sample's two "
            "guidance passes, which takes --ranks 2 and a --guidance over 1. Use --workers for more devices."
        )
    return resolved


def fitted(wanted: Settings, needs: Needs, subject: str, options: Options, machine: Machine) -> Settings:
    offloads = fit.offloads(wanted.workload, vars(options).get("offload", "auto"))
    if wanted.device in ("cpu", "mps") and "none" not in offloads:
        raise InputError("--offload needs an accelerator with memory of its own. Leave it out.")
    sizes = [wanted.batch_size] if options.batch_size else range(wanted.batch_size, 0, -1)
    processes = check_processes(wanted.device, wanted.workers * wanted.ranks)
    try:
        offload, size = fit.arrange(needs, machine, wanted.device, wanted.dtype, offloads, sizes, processes)
    except InputError as shortfall:
        others = ", ".join(fit.fitting_profiles(wanted.workload, machine, wanted.device)) or "none"
        card, _ = fit.memory_needed(needs, "bf16", "none", 1)
        download = f" and {needs.download_gb:g} GB of downloads" if needs.download_gb and wanted.model else ""
        raise InputError(
            f"{subject} {shortfall}. Held whole in 16 bits, it takes an accelerator with {card / fit.GB:.0f} GB"
            f"{download}. Use a larger machine, a smaller --batch-size, or a --profile that fits here: {others}."
        ) from None
    return wanted.model_copy(update={"offload": offload, "batch_size": size})


def _absolute(value: str | None) -> str | None:
    """A path as it will still be found from another directory; anything else as it is."""
    return str(Path(value).expanduser().resolve()) if value and Path(value).expanduser().exists() else value
