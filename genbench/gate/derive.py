"""A run folder's raw records to its result. Nothing here writes, so a result can always be rebuilt."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any

from genbench import metrics
from genbench.core import loadgen_log, stats
from genbench.core.assets import digest
from genbench.core.history import Attempt, Finished, History, Startup, Usage, Work
from genbench.core.records import Deviation, Run, Sample, SampleTimes, Scores
from genbench.core.result import (
    STANDING,
    Accuracy,
    Baseline,
    Check,
    Latency,
    Performance,
    Result,
    Setup,
    Verdict,
)
from genbench.core.store import SIGNATURES, RunFolder
from genbench.core.telemetry import gpu_summary, gpu_warnings
from genbench.gate import changes, checks, failures, limits, quality, replay, speed, stages, streams
from genbench.gate.scores import ScoreTable
from genbench.tasks import TASKS

SAMPLES_NAMED = 5
MAX_REMADE = 0.05  # of the timed outputs
LONG_SERVER_RUN = 662  # queries, which is LoadGen's least
OFFICIAL_DURATION_S = 600
# A client's lag matters past both. The share is of a time that it measures.
MAX_LAG_S, MAX_LAG_SHARE = (0.01, 0.05)
AUDIBLE_STALL_S = 0.1  # a player's own buffer hides a shorter one
NO_CONTENT = (
    "No real scoring model has compared what the outputs show. For a pass, run `genbench score RUN` with "
    "--alignment-model, or where the default scoring models can be downloaded."
)


def timed_lines(folder: RunFolder, history: History) -> list[Finished]:
    """Return the lines of the last timing. Earlier ones were interrupted, and are never mixed in."""
    return [line for line in folder.lines() if line.timing == len(history.timings) - 1]


def timing_log(folder: RunFolder) -> Path:
    """Return the file that is whole only once a timing has ended: LoadGen's log, or else the lines' digests."""
    return folder.logs("performance") / (loadgen_log.DETAIL if folder.run.traffic.by_loadgen else SIGNATURES)


def timing_is_complete(folder: RunFolder, history: History) -> bool:
    if not history.timings or history.timings[-1].samples != len(timed_lines(folder, history)):
        return False
    log = timing_log(folder)
    return log.is_file() and digest(log) == history.timings[-1].loadgen_sha256


def outputs_are_made(folder: RunFolder, history: History) -> bool:
    timed = not folder.run.timed or timing_is_complete(folder, history)
    return timed and (set(failures.scorable(folder).scored) <= folder.kept().keys() or is_decided(folder))


def stops_when_decided(run: Run) -> bool:
    """Say whether the run may pass before it has made every sample: only the user's baseline gates it."""
    return bool(run.timed and run.baseline and not run.links and not run.target and not run.shipped_baseline)


def is_decided(folder: RunFolder) -> bool:
    """Say whether an early check, of the timed samples at least, met the baseline, so that no more are needed."""
    run, scores = failures.scorable(folder), folder.scores() if stops_when_decided(folder.run) else None
    if not (scores and scores.early and (named := quality.baselines(run, scores).get("named"))):
        return False
    found = checks.baseline(scores, named, quality.context(run, scores.tolerances))
    met = {check.status for check in found if check.score} == {"met"}
    return met and timing_is_complete(folder, folder.history())


def query_latencies(lines: Sequence[Finished]) -> list[float]:
    """Return each query's latency. A query lasts until its last sample is done."""
    queries: dict[int | None, float] = defaultdict(float)
    for line in lines:
        queries[line.query] = max(queries[line.query], line.latency_s or 0)
    return list(queries.values())


def unlike(line: Finished, expected: Mapping[int, Finished]) -> bool:
    """Say whether the same sample gave another output there."""
    if line.varied or line.fed == "recorded" or (other := expected.get(line.index)) is None:
        return False
    if line.decoded_sha256 and other.decoded_sha256:  # a server's files may differ in their metadata alone
        return line.decoded_sha256 != other.decoded_sha256
    return other.raw_sha256 != line.raw_sha256


def problems(folder: RunFolder) -> list[str]:
    """Say what is wrong with the outputs, each alone and all together."""
    lines = [line for line in folder.lines() if not failures.is_excused(folder.run, line)]
    alike: dict[str, dict[int, Sample]] = defaultdict(dict)
    for line in lines:
        if (content := line.decoded_sha256 or line.raw_sha256 or line.sha256) and not line.problem:
            alike[content][line.index] = folder.samples[line.index]
    twins = [list(samples.values()) for samples in alike.values() if len(samples) > 1]
    copies = TASKS[folder.run.settings.workload].copies(twins, len(folder.samples))
    faults = [f"sample {line.index} {line.problem}" for line in lines if line.problem]
    faults += [
        f"sample {copy} is a duplicate of sample {first}'s output" for copy, first in sorted(copies.items())
    ]
    return list(dict.fromkeys(faults))


def is_lost(folder: RunFolder) -> bool:
    """Say whether broken outputs or too many errors have failed the run, so that no more work could help it."""
    return bool(problems(folder)) or any(check.status == "missed" for check in failures.checks(folder))


def result(folder: RunFolder) -> Result:
    run, history, scores, kept = folder.run, folder.history(), folder.scores(), folder.kept()
    timed, figures = timed_lines(folder, history), performance(folder)
    accuracy = quality.accuracy(run, scores) if scores else Accuracy()
    setup, baseline = _setup(run, history), _against_baseline(folder, history, scores)
    all_checks, decided = [_outputs_check(folder, timed, scores)], is_decided(folder)
    gated, unanswered = failures.scorable(folder), sorted(failures.given_up(folder))
    if scores and not scores.problems:
        # Once the baseline is met, no timing waits on the samples that were left unmade.
        all_checks += quality.all_checks(
            gated.replace(timed=[]) if decided else gated.final, scores, accuracy
        )
        named = [check for check in all_checks if check.against == "named"]
        if {check.status for check in named} == {"met"} and not checks.quality_is_vouched_for(all_checks):
            all_checks.append(Check(name="baseline", status="undecided", detail=NO_CONTENT, against="named"))
    all_checks += failures.checks(folder)
    if timing_is_complete(folder, history):
        all_checks += limits.measured(run, figures, setup)
        all_checks += _speed_checks(folder, scores)
    judged = (
        not run.scored or run.score_later or (scores is not None and set(gated.scored) <= set(scores.samples))
    )
    complete = bool(judged or decided) and outputs_are_made(folder, history)
    all_checks = limits.with_asked(all_checks, run, scores, complete)
    # After that of the outputs, so that the first stage that got worse is the first reason.
    all_checks[1:1] = stages.quality_checks(gated, scores) if scores else ()
    of_stages = stages.results(
        gated, timed, timed_startup(history)[0], scores, _comparable_times(folder, scores)
    )
    verdict = checks.verdict(all_checks, complete)
    rules = quality.context(run, scores.tolerances if scores else {})
    compared = [check.score for check in all_checks if check.name == "baseline" and check.score]
    latest = [*timed, *kept.values()]
    looped = sorted({line.index for line in latest if line.loop})
    cut_off = sorted({line.index for line in latest if line.cut_off})
    differences = deviations(run, scores)
    closed = all(deviation.closed for deviation in differences)
    long_enough = bool(figures.loadgen_valid) and (figures.duration_s or 0) >= OFFICIAL_DURATION_S
    audits = folder.audits()
    objections = [
        f"The audit {test} failed. {finding.detail}"
        for test, audit in audits.items()
        for finding in audit.findings
        if not finding.met
    ]
    if timed:
        figures = figures.replace(standing=STANDING[verdict])
    return Result(
        workload=run.settings.workload,
        profile=run.profile.name,
        scenario=run.traffic.scenario,
        mode=run.traffic.mode,
        verdict=verdict,
        reasons=_reasons(verdict, all_checks, run, history, scores),
        checks=all_checks,
        warnings=_warnings(run, history, timed, kept, figures, all_checks)
        + list(replay.warnings(timed, figures, timing_is_complete(folder, history)))
        + [f"Left out of the scores, since every try failed: {_named(unanswered)}."] * bool(unanswered)
        + list(limits.too_few(run, timed, all_checks))
        + _length_warnings(TASKS[run.settings.workload].outputs_name, looped, cut_off)
        + list(streams.warnings(run, history, timed))
        + [check.detail for check in all_checks if check.status == "undecided" and verdict == "pass"]
        + objections,
        mlperf_comparable=verdict == "pass" and closed and long_enough and not objections,
        division="closed" if closed else "open",
        deviations=[one.text for one in differences if one.setting not in changes.unconfirmed(run, history)],
        performance=figures,
        accuracy=accuracy,
        work=next((line.work for line in latest), Work()),
        setup=setup,
        audits={test: "pass" if audit.passed else "fail" for test, audit in audits.items()},
        tolerances={name: share for name in compared if (share := rules.tolerance(name)) is not None},
        baseline=baseline,
        stages=of_stages,
        pipeline=stages.whole(run, timed, of_stages, all_checks) if run.links else None,
        looped=looped,
        cut_off=cut_off,
        unanswered=unanswered,
        labels=run.labels,
        folder=folder.path.absolute(),
    )


def journal_figures(run: Run, timed: Sequence[Finished]) -> tuple[float, Latency]:
    """Return the samples per second and the latencies, by genbench's own clock. LoadGen's differs by microseconds."""
    scenario = run.traffic.scenario
    closed_loop = run.traffic.closed_loop
    counted = failures.as_slowest(timed)
    values = query_latencies(counted) if closed_loop else [line.latency_s or 0 for line in counted]
    busy_s = (
        sum(values) if closed_loop else max((line.issued_s or 0) + (line.latency_s or 0) for line in timed)
    )
    if run.traffic.concurrency and not run.traffic.in_turns:
        # Little's law, as that many were in flight, or about to be sent, all the while.
        busy_s = sum((line.latency_s or 0) + (line.late_s or 0) for line in timed) / run.traffic.concurrency
    latency = stats.distribution(values).replace(
        p90_early_stopping=stats.early_stopping(values) if scenario == "single-stream" else None,
        p99_early_stopping=stats.early_stopping(values, 0.99) if scenario == "multi-stream" else None,
    )
    return sum(not line.failed for line in timed) / busy_s, latency


def _loadgen_figures(run: Run, log: dict[str, Any]) -> tuple[float, Latency]:
    def seconds(key: str) -> float | None:
        return log[key] / 1e9 if log.get(key) else None

    scenario = run.traffic.scenario
    multi = scenario == "multi-stream"
    plain, ranked = ("query_latency_ns", "per_query_latency_ns") if multi else ("latency_ns", "latency_ns")
    latency = Latency(
        mean=seconds(f"result_mean_{plain}"),
        max=seconds(f"result_max_{plain}"),
        **{f"p{share}": seconds(f"result_{share}.00_percentile_{ranked}") for share in (50, 90, 95, 99)},
        p90_early_stopping=seconds("early_stopping_latency_ss") if scenario == "single-stream" else None,
        p99_early_stopping=seconds("early_stopping_latency_ms") if multi else None,
    )
    if multi:
        return run.traffic.samples_per_query / (latency.mean or 0), latency
    rates = {
        "single-stream": "result_qps_without_loadgen_overhead",  # without the saving between queries
        "offline": "result_samples_per_second",
        "server": "result_completed_samples_per_sec",
    }
    return log[rates[scenario]], latency


def _useful_tokens(line: Finished) -> float | None:
    """A loop's share is one of characters, and its tokens may be shorter than the others, so it is taken off twice."""
    return line.tokens and line.tokens * max(0, 1 - 2 * line.loop)


def performance(folder: RunFolder) -> Performance:
    """Return the last timing's figures alone."""
    if not (timed := timed_lines(folder, history := folder.history())):
        return Performance()
    timing, complete = history.timings[-1], timing_is_complete(folder, history)
    log = loadgen_log.read(folder.logs("performance")) if complete and folder.run.traffic.by_loadgen else {}
    made, limited = [line for line in timed if not line.failed], limits.figures(folder.run, timed)
    logged = log and len(made) == len(timed)  # LoadGen takes a failure for an answer
    rate, latency = _loadgen_figures(folder.run, log) if logged else journal_figures(folder.run, timed)
    rate = rate or journal_figures(folder.run, timed)[0]  # LoadGen's Server rate leaves out the first query
    traffic, upper_bound = folder.run.traffic, None
    if traffic.scenario == "server":
        held = complete and not limits.missed(folder.run, limited)
        upper_bound = not (held and (timing.sustained or len(timed) >= LONG_SERVER_RUN))
        if held and timing.sustained is not None and traffic.rules != "mlperf":
            # A short pass's own rate is the luck of its few arrivals.
            rate = timing.target_qps * (len(made) / len(timed)) if timing.target_qps else rate

    def per_second(amounts: list[Any]) -> float | None:
        return None if None in amounts or not amounts else rate * fmean(amounts)

    official_server = (traffic.rules, traffic.scenario) == ("mlperf", "server")
    tokens_key = "result_completed_tokens_per_second" if official_server else "result_tokens_per_second"
    logged_tokens = None if any(line.last.loop or line.failed for line in timed) else log.get(tokens_key)
    stages = {
        stage: fmean(line.stages_s.get(stage, 0) for line in made) for stage in (made or timed)[0].stages_s
    }
    energy, telemetry = timing.usage.energy, timing.usage.telemetry
    samples = [folder.samples[line.index] for line in made]
    inputs = [one.inputs for one in samples] + [one.inputs for one in traffic.arrivals]
    resized = any(one.keys() & {"width", "height"} for one in inputs)
    clips = any(one.seconds for one in samples)
    task = TASKS[folder.run.settings.workload]
    times = {name: limits.times(folder.run, failures.as_slowest(timed), name) for name in task.measures}
    late = [line.late_s for line in timed if line.late_s is not None]
    # The energy also covers the requests that only keep up a concurrency.
    metered = rate * energy.seconds if energy and traffic.concurrency else len(made)
    figures = Performance(
        samples=len(timed),
        duration_s=max((line.issued_s or 0) + (line.latency_s or 0) for line in timed),
        samples_per_s=rate,
        tokens_per_s=logged_tokens or per_second([_useful_tokens(line.last) for line in made]),
        audio_s_per_s=per_second(
            [line.produced or one.seconds for line, one in zip(made, samples, strict=True)]
        )
        if task.work_unit == "audio seconds"
        else None,
        latency_s=latency,
        **_playback(folder.run, made),
        within_limits=limits.share_within(folder.run, timed),
        failed=len(timed) - len(made),
        error_rate=(len(timed) - len(made)) / len(timed),
        **streams.figures(folder.samples, timed),
        stages_s=stages or None,
        ingestion=timed_startup(history)[0].ingestion,
        stall_s=timing.stall_s,
        client_lag_s=timing.usage.client_lag_s,
        target_qps=timing.target_qps,
        concurrency=traffic.concurrency,
        replay=replay.summary(folder.run, timed),
        lateness_s=stats.distribution(late) if late else None,
        rate_is_upper_bound=upper_bound,
        loadgen_valid=log["result_validity"] == "VALID" if log else None,
        energy=energy,
        joules_per_sample=energy.joules / metered if energy and metered else None,
        mean_watts=energy.joules / energy.seconds if energy else None,
        gpus=gpu_summary(telemetry, None if resized else rate, clips) if telemetry else None,
    ).replace(**{f"{name}_s": stats.distribution(values) for name, values in times.items() if values})
    return figures.replace(limited=limits.figures(folder.run, timed, figures) or None)


def _first_reply_s(timed: Sequence[Finished]) -> float:
    """Return the median time from sending a request to the first part of its output."""
    return median(
        (line.chunks[0][0] if line.chunks else line.latency_s or 0) - line.stages_s.get("client_queue", 0)
        for line in timed
    )


def _playback(run: Run, made: Sequence[Finished]) -> dict[str, Any]:
    """Return the figures of audio that is made. In Offline a latency is mostly the queue's, so only the last counts."""
    if not made or not all("underrun" in line.times_s for line in made):
        return {}
    taken = (max if run.traffic.scenario == "offline" else sum)(line.latency_s or 0 for line in made)
    return {
        "real_time_factor": taken / sum(line.last.produced or 0 for line in made),
        "underruns": sum(line.times_s["underrun"] > AUDIBLE_STALL_S for line in made),
    }


def _working_share(run: Run, timed: Sequence[Finished], duration_s: float | None) -> float | None:
    """Return the share of the timed phase in which the system had work. In Server, the offered load decides that."""
    if run.traffic.scenario in ("server", "replay") or not duration_s:
        return None
    return sum(query_latencies(timed)) / duration_s if run.traffic.closed_loop else 1.0


def sample_times(folder: RunFolder) -> SampleTimes | None:
    """Return what each timed sample cost, or None unless the timing is complete."""
    if not timing_is_complete(folder, history := folder.history()):
        return None
    return speed.sample_times(folder.run, timed_lines(folder, history), performance(folder))


def all_sample_times(folder: RunFolder) -> list[SampleTimes]:
    """Return the times of the timing that counts, and of those that were added for the speed check."""
    first = sample_times(folder)
    return [first, *(folder.history().timings[-1].again or ())] if first else []


def _comparable_times(
    folder: RunFolder, scores: Scores | None
) -> tuple[list[SampleTimes], list[SampleTimes]] | None:
    """Return the run's timings and its baseline's, if both were timed under the same load."""
    origin = (scores and scores.origin) or folder.run.origin
    if not (origin and (theirs := origin.sample_times) and (ours := all_sample_times(folder))):
        return None
    alike = (ours[0].scenario, ours[0].load) == (theirs.scenario, theirs.load)
    return (ours, [theirs, *origin.more_times]) if alike else None


def _against_baseline(folder: RunFolder, history: History, scores: Scores | None) -> Baseline | None:
    if not (origin := (scores and scores.origin) or folder.run.origin):
        return None
    theirs, both = origin.sample_times, _comparable_times(folder, scores)
    slowdown, interval = speed.slowdown(*both) if both else (None, None)
    earlier = quality.baselines(folder.run, scores).get("named") if scores else None
    shared = sorted(set(scores.samples) & set(earlier.samples)) if scores and earlier else []
    table = ScoreTable(metrics.paired(scores, earlier)[1].per_sample if scores and earlier else {}, shared)
    return Baseline(
        folder=origin.folder,
        changes=changes.differences(origin.facts, changes.facts(folder.run, history)),
        slowdown=slowdown,
        slowdown_interval=interval,
        stages_s=(theirs and theirs.stages_s) or None,
        scores={name: table.score(name) for name in table.columns if metrics.find(name).module},
    )


def _outputs_check(folder: RunFolder, timed: Sequence[Finished], scores: Scores | None) -> Check:
    kept = folder.kept()
    count = len({line.index for line in folder.lines() if not line.failed})
    check = checks.outputs(problems(folder) + (scores.problems if scores else []), count)
    remade = sum(unlike(line, kept) for line in timed if line.file)
    if check.status == "met" and remade > max(1, MAX_REMADE * len(timed)):
        detail = (
            f"{remade} of the {len(timed)} timed outputs were lost, and the ones made in their place differ, so the "
            "scores say too little of what was timed. Start a new run."
        )
        return Check(name="outputs", status="undecided", detail=detail)
    return check


def _speed_checks(folder: RunFolder, scores: Scores | None) -> Iterator[Check]:
    run = folder.run
    if run.gate.max_slowdown is not None and (both := _comparable_times(folder, scores)):
        yield from stages.speed_checks(both, run.gate.max_slowdown)
        yield speed.check(*both, run.gate.max_slowdown)
    if run.traffic.rules == "mlperf":
        numbers = range(len(folder.history().timings))
        each = ([line for line in folder.lines() if line.timing == number] for number in numbers)
        yield from filter(
            None, [speed.repeats([speed.sample_times(run, one, Performance()) for one in each if one])]
        )


def _reasons(
    verdict: Verdict, all_checks: Sequence[Check], run: Run, history: History, scores: Scores | None
) -> list[str]:
    if verdict == "incomplete":
        stopped = history.attempts[-1].stopped if history.attempts else None
        return [stopped or "The run has not finished: it is still going, was killed, or has lost files."]
    wanted = {"pass": "met", "fail": "missed", "ungated": "undecided"}[verdict]
    shown = [
        check for check in all_checks if check.status == wanted and (check.name, wanted) != ("outputs", "met")
    ]
    reasons = [check.detail for check in shown]
    explained = checks.quality_is_vouched_for(all_checks) or any(
        check.name in ("baseline", "fidelity") for check in shown
    )
    if verdict == "ungated" and not explained:
        reasons.append(quality.why_unchecked(run, scores))
    return list(dict.fromkeys(reasons))


def deviations(run: Run, scores: Scores | None) -> list[Deviation]:
    """Return the deviations that were planned, and those of the scoring."""
    found = list(run.deviations)
    if (count := len(scores.samples) if scores else 0) < run.inputs.size:
        found.append(Deviation(text=f"scored: {count} of the {run.inputs.size} samples"))
    if scores and (variant := scores.judges.get("variant", "reference")) != "reference":
        found.append(Deviation(text=f"VBench variant: {variant}, not the reference's", closed=True))
    return found


def _warnings(
    run: Run,
    history: History,
    timed: Sequence[Finished],
    kept: dict[int, Finished],
    performance: Performance,
    all_checks: Sequence[Check],
) -> list[str]:
    found = run.warnings + [
        text for attempt in history.attempts if attempt.startup for text in attempt.startup.warnings
    ]
    found += [
        f"The verdict on {metrics.find(check.score).label} is within noise of flipping: "
        "its interval reaches across the limit."
        for check in all_checks
        if check.score and check.within_noise and check.status != "undecided"
    ]
    if run.traffic.scenario == "single-stream" and (drift := speed.drift(run, timed)):
        found.append(
            f"Latency drifted by {drift:+.0%} from the first third of the run to the last. Look for thermal "
            "throttling, a power cap or another process, and time it again."
        )
    if performance.rate_is_upper_bound and not run.traffic.target_qps:
        found.append("This rate is an upper bound: the search could not show that a long run holds it.")
    if timed and all(line.varied for line in timed):
        found.append(
            "The system had already seen the inputs, so they were timed with small changes. "
            "The outputs that were kept are those of the true inputs."
        )
    if performance.gpus:
        found += gpu_warnings(performance.gpus, _working_share(run, timed, performance.duration_s))
    if (lag_s := performance.client_lag_s or 0) > MAX_LAG_S and lag_s > MAX_LAG_SHARE * _first_reply_s(timed):
        found.append(
            f"This client was the bottleneck: a tenth of the time, replies waited over {1000 * lag_s:.0f} ms to be "
            "read, so the server is faster than these figures. Give genbench a free CPU core, or send less at once."
        )
    if (performance.stall_s or 0) > 0.01 * (performance.duration_s or 0):
        found.append(
            f"The system waited {performance.stall_s:.3g} s for outputs to be saved, and its throughput is the "
            "lower for it. Put --output on a faster disk, or leave more CPU free."
        )
    if run.traffic.rules == "mlperf" and performance.loadgen_valid is False:
        found.append(
            "LoadGen calls the timed run invalid, so it cannot be exported. Its summary log says why."
        )
    if differing := sum(unlike(line, kept) for line in timed if not line.file and not line.failed):
        found.append(
            f"{differing} of {len(timed)} timed outputs are not bit for bit those of the accuracy run. "
            "`genbench audit` tells whether that is only rounding."
        )
    remade = [line for line in timed if line.file and unlike(line, kept)]
    if remade:
        found.append(
            f"{len(remade)} timed outputs were damaged on disk, and differ from the remade ones scored."
        )
    return list(dict.fromkeys(found))


def _length_warnings(outputs: str, looped: Sequence[int], cut_off: Sequence[int]) -> list[str]:
    faults = {
        "repeat themselves in a loop, and the repeats do not count in tokens per second": looped,
        "were cut off by the limit on tokens": cut_off,
    }
    return [f"{outputs} that {fault}: {_named(indices)}." for fault, indices in faults.items() if indices]


def _named(indices: Sequence[int]) -> str:
    more = " and others" if len(indices) > SAMPLES_NAMED else ""
    return f"{len(indices)} (sample {', '.join(map(str, indices[:SAMPLES_NAMED]))}{more})"


def timed_startup(history: History) -> tuple[Startup, float | None]:
    """Return the start-up and the warm-up time of the process that was timed, else of the last to load the model."""
    if history.timings:
        attempt = history.attempts[history.timings[-1].attempt]
    else:
        attempt = next((one for one in reversed(history.attempts) if one.startup), Attempt(started=""))
    return attempt.startup or Startup(), attempt.warm_up_s


def _setup(run: Run, history: History) -> Setup:
    startup, warm_up_s = timed_startup(history)
    usage = history.timings[-1].usage if history.timings else Usage()
    here, cold = not run.settings.endpoint and not run.imported, history.cold_start
    return Setup(
        load_s=startup.load_s,
        warm_up_s=warm_up_s,
        imports_s=cold.imports_s if cold else None,
        cold_start_s=cold.imports_s + cold.load_s + cold.first_output_s if cold else None,
        cold_start_is_lower_bound=not cold.new_process if cold else None,
        peak_host_bytes=usage.peak_host_bytes,
        peak_device_bytes=usage.peak_device_bytes,
        batch_size=None if run.imported else run.settings.batch_size,
        accelerators_used=startup.accelerators,
        accelerators_present=sum(len(node.accelerators) for node in startup.nodes or [run.machine])
        if here
        else None,
        optimisations=startup.optimisations,
        left_out=startup.left_out,
        failed=startup.failed,
        attempts=len(history.attempts),
        unknown_settings=changes.unconfirmed(run, history),
    )
