"""Each way in which a run differs from MLPerf's benchmark of its task."""

from collections.abc import Collection, Sequence

from genbench.core import limits
from genbench.core.records import Deviation, Inputs, Profile, Rules, Sample, Scoring, Settings, Traffic
from genbench.models import profiles

WINDOW_S = 30


def rules(task: str) -> Rules | None:
    reference = profiles.benchmark(task)
    return reference.mlperf if reference else None


def is_benchmark_model(profile: Profile) -> bool:
    reference = profiles.benchmark(profile.workload)
    return reference is not None and profile.model == reference.model


def of_task(
    settings: Settings, mlperf_model: bool, inputs: Inputs, scoring: Scoring, samples: Sequence[Sample]
) -> list[Deviation]:
    """Return the deviations in what is computed. Each of these puts a run in the open division."""
    if (reference := profiles.benchmark(settings.workload)) is None:
        return [Deviation(text=f"task: MLPerf has no benchmark of {settings.workload}")]
    found = []
    if not mlperf_model:
        found.append(f"model: {settings.model_name}, not {reference.model}")
    if inputs.official != reference.inputs:
        found.append(f"inputs: {inputs.name} ({inputs.size} samples), not MLPerf's {reference.inputs} set")
    if scoring.judges != reference.judges:
        found.append(f"scoring models: {scoring.judges}, with random weights, not MLPerf's")
    ours, theirs, stated = settings.generation.model_dump(), reference.generation.model_dump(), {}
    for name, value in ours.items():
        if value != theirs[name]:
            plain = name == "negative_prompt"
            found.append(f"{name}: not MLPerf's" if plain else f"{name}: {value}, not {theirs[name]}")
            stated[found[-1]] = name
    if settings.latent != reference.latent:
        found.append(f"latent: {settings.latent}, not MLPerf's")
        stated[found[-1]] = "latent"
    if settings.step_cache:
        found.append(f"step caching: threshold {settings.step_cache:g}")
    if long := sum((sample.seconds or 0) > WINDOW_S for sample in samples):
        found.append(f"long audio: {long} clips of over {WINDOW_S} s are transcribed in windows")
    return [Deviation(text=text, setting=stated.get(text)) for text in found]


def of_method(settings: Settings, traffic: Traffic, timed: int) -> list[Deviation]:
    """Return the deviations in how it is computed and timed."""
    if (benchmark := rules(settings.workload)) is None:
        return []
    allowed, barred = [], []
    if not settings.endpoint and settings.dtype not in benchmark.dtypes:
        allowed.append(f"dtype: {settings.dtype}, not {' or '.join(benchmark.dtypes)}")
    if settings.engine != "reference":
        allowed.append(f"engine: {settings.engine}")
    if settings.user_engine:
        barred.append("your own engine: its model, settings and noise cannot be checked")
    if settings.offload != "none":
        allowed.append(f"offload: {settings.offload}, to host memory")
    if settings.park_text_encoder:
        allowed.append("offload: the text encoder, to host memory")
    if settings.tile_vae:
        barred.append("VAE: decodes in tiles, and blends them")
    if settings.ranks > 1:
        allowed.append(f"ranks: {settings.ranks} share each sample")
    if timed and traffic.rules != "mlperf" and traffic.by_loadgen:
        allowed.append(f"timing: {timed} distinct samples, not LoadGen's official 600 s (--rules mlperf)")
    if timed and traffic.scenario not in benchmark.scenarios:
        barred.append(f"scenario: MLPerf has no {traffic.scenario} for {settings.workload}")
    is_interactive = (
        benchmark.interactive and limits.parse(benchmark.interactive).items() <= traffic.limits.items()
    )
    bounded = traffic.scenario == "server" and not is_interactive
    for name, official_s in benchmark.server_limits.items() if bounded else ():
        if (bound_s := traffic.limits.get(name)) != official_s:
            ours = "none" if bound_s is None else f"{bound_s:g} s"
            barred.append(f"{limits.subject(name)} bound: {ours}, not {official_s:g} s")
    if traffic.limits.get(limits.ERROR_RATE):
        barred.append("error rate: MLPerf lets no request fail")
    return [Deviation(text=text) for text in barred] + [Deviation(text=text, closed=True) for text in allowed]


def of_declared(settings: Settings, profile: Profile, declared: Collection[str]) -> list[Deviation]:
    """Return what --declare has taken on the user's word. The division is the one that follows if it is true."""
    texts = {
        "model": f"model: {settings.model_name} is declared to be {profile.model or profile.architecture}",
        "latent": f"latent: the server is declared to hold {settings.latent}",
    }
    return [
        Deviation(text=f"{text}, not verified", closed=True)
        for name, text in texts.items()
        if name in declared
    ]
