"""One line of a comparison, with its evidence, and how a run folder becomes one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_serializer

from genbench.core import limits
from genbench.core.errors import printable
from genbench.core.history import History
from genbench.core.names import Scenario
from genbench.core.records import Bounds, Generation, Record, Run, SampleTimes, Scores
from genbench.core.result import Check, Interval, Latency, Verdict
from genbench.core.store import RunFolder
from genbench.gate import changes, checks, derive, speed
from genbench.mlperf import verify
from genbench.mlperf.benchmarks import BENCHMARKS
from genbench.report import equipment, explanation
from genbench.report.run_page import headline_scores
from genbench.studies.cost.cost import HOUR_S
from genbench.studies.cost.hardware import is_same_hardware
from genbench.tasks import TASKS
from genbench.tasks.base import Task

UNVERIFIED = "not verified by MLCommons"
REJECTED = ("fail", "incomplete")
COPIED_FIGURES = {
    *("samples", "duration_s", "samples_per_s", "tokens_per_s", "audio_s_per_s"),
    *("mean_watts", "joules_per_sample", "error_rate"),
}
TRAFFIC_FIELDS = {
    "server": {"latency_bound_s"},
    "multi-stream": {"samples_per_query"},
    "concurrency": {"concurrency"},
    "replay": {"replayed"},
}


class Raw(Record):
    """What intervals and pairings are computed from. Only a run has it."""

    folder: Path | None = None
    times: SampleTimes | None = None
    window: tuple[float, float] | None = None  # the timed phase, in Unix seconds
    scores: Scores | None = None
    groups: dict[int, str] = Field(default_factory=dict)  # of the samples
    checks: list[Check] = Field(default_factory=list)
    limited: dict[str, float | None] = Field(default_factory=dict)  # the figures of its own limits
    hashes: dict[str, str] = Field(default_factory=dict)  # of the model and the inputs, whatever their names
    host: str = ""
    unnamed: bool = False  # its model is only the one that a user's engine was offered
    unchecked: str = "not checked"  # what screens call the verdict `ungated`
    unknown_work: list[str] = Field(default_factory=list)  # the unknown settings that decide a sample's work
    code: str | None = None  # a digest of the engine or the workflow that chose their values
    assumed: dict[str, Any] = Field(default_factory=dict)  # the values by which it is ranked, for those

    @property
    def missed_checks(self) -> set[str]:
        return {check.name for check in self.checks if check.status == "missed"}


class Row(Record):
    name: str
    kind: Literal["run", "published", "mlperf-folder"]
    source: str
    suite: str | None = None  # the name of the suite that it is a workload of
    sweep: str | None = None  # the name of the sweep that it is a point of
    provenance: str
    result_id: str | None = None
    mlperf_round: str | None = None  # of a published row, such as "v6.1"
    date: str | None = None
    workload: str
    model: str
    inputs: str
    generation: dict[str, Any]
    unknown_settings: list[str] = Field(default_factory=list)  # whose values may not be the profile's
    scenario: Scenario
    traffic: dict[str, Any] = Field(default_factory=dict)  # the settings that change what its figure means
    limits: dict[str, float] = Field(default_factory=dict)  # that it was run with
    division: str
    mlperf_comparable: bool
    verdict: Verdict
    reason: str
    system: str
    accelerator: str | None = None
    accelerators: int | None = None  # in use
    precision: str | None = None
    engine: str | None = None
    software: str | None = None
    server: dict[str, str] = Field(default_factory=dict)
    timesteps: list[int] | None = None
    passes: dict[str, int] | None = None
    scores: dict[str, int | float] = Field(default_factory=dict)
    score_intervals: dict[str, Interval] = Field(default_factory=dict)
    score_note: str | None = None
    score_limits: dict[str, list[float]] = Field(default_factory=dict)
    tolerances: dict[str, float] = Field(default_factory=dict)  # shares of the baseline's scores
    samples: int | None = None
    duration_s: float | None = None
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    audio_s_per_s: float | None = None
    latency_s: Latency = Latency()  # empty in Offline, where it would only tell a sample's place in the queue
    times_s: dict[str, Latency] = Field(default_factory=dict)  # its task's other measures, such as ttft
    error_rate: float | None = None
    mean_watts: float | None = None
    joules_per_sample: float | None = None
    energy_scope: str | None = None
    energy_is_whole_system: bool = False
    checkable: bool = True  # whether the files that its verdict rests on are still there, unchanged
    barred: str | None = None  # why it cannot be ranked, whatever its verdict
    notes: list[str] = Field(default_factory=list)
    raw: Raw = Field(Raw(), exclude=True)

    @field_serializer("generation")
    def _known(self, generation: dict[str, Any]) -> dict[str, Any]:
        unknown = (name for name in self.unknown_settings if name in Generation.model_fields)
        return generation | dict.fromkeys(unknown, "unknown")

    @property
    def work(self) -> dict[str, Any]:
        """The settings by which it is like or unlike another row."""
        return {name: one for name, one in (self.generation | self.raw.assumed).items() if one is not None}

    @property
    def task(self) -> type[Task]:
        return TASKS[self.workload]

    @property
    def main_score(self) -> str:
        return (headline_scores(self.task, self.scores) or self.task.main_scores)[0]

    @property
    def hardware(self) -> str:
        if self.accelerator and self.accelerators:
            return f"{self.accelerators} x {self.accelerator}"
        return self.system

    @property
    def per_hour(self) -> float | None:
        """Its volume in an hour, such as videos or audio hours. A rejected or unfinished run made none that counts."""
        if self.verdict in REJECTED:
            return None
        rate = speed.throughput(self.task).of(self)
        # For SingleStream, MLPerf's table gives only a latency.
        if not rate and not self.task.work_unit:
            rate = 1 / speed.figure(self.task, "single-stream", official=True).time(self)
        return rate * HOUR_S / self.task.work_per_volume if rate else None

    @property
    def shows_capacity(self) -> bool:
        """Whether its rate is what the system can do. That of a replay is only what the log asked for."""
        return self.scenario != "replay"

    @property
    def listed_latency_s(self) -> float | None:
        """The one latency that MLPerf lists for a result, if any."""
        return self.traffic.get("latency_bound_s") or self.latency_s.p90_early_stopping or self.latency_s.mean

    @property
    def but_for_limits(self) -> "Row":
        """The row as if it had been given no limit on a time, which more machines may hold."""
        if self.verdict != "fail" or "latency" not in self.raw.missed_checks:
            return self
        others = [check for check in self.raw.checks if check.name != "latency"]
        verdict = checks.verdict(others, complete=True)
        status = "missed" if verdict == "fail" else "undecided"
        return self.replace(
            verdict=verdict, reason=" ".join(one.detail for one in others if one.status == status)
        )

    def measured(self, limit: str) -> float | None:
        """Return the run's own figure for a limit, if its result states that one."""
        if limit == limits.ERROR_RATE:
            return self.error_rate or 0
        measure, statistic = limits.split(limit)
        return self.raw.limited.get(limit) or getattr(
            self.times_s.get(measure, self.latency_s), statistic, None
        )

    def interval(self, figure: speed.Figure) -> Interval | None:
        return speed.interval(figure, self, self.raw.times)

    def has_hardware(self, name: str) -> bool:
        """Return whether `name` is its hardware, in any of the ways in which that is written."""
        known = self.accelerator and self.accelerators
        if known and is_same_hardware(name, self.accelerator or "", self.accelerators or 0):
            return True
        return tidy(name) == tidy(self.hardware)

    def answers_to(self, name: str) -> bool:
        """Return whether `name` is the row's own name, folder, suite, sweep, result ID or hardware."""
        parent = printable(self.raw.folder.parent) if (self.suite or self.sweep) and self.raw.folder else None
        names = (self.name, self.source, self.suite, self.sweep, parent, self.result_id)
        return tidy(name) in [tidy(own) for own in names if own] or self.has_hardware(name)


def tidy(name: str) -> str:
    """Return a name or a path without the differences that people make in typing it."""
    return " ".join(name.casefold().replace("\xd7", "x").split()).removeprefix("./").rstrip("/\\")


def score_limits(target: Mapping[str, Bounds]) -> dict[str, list[float]]:
    return {name: list(bounds.model_dump(exclude_none=True).values()) for name, bounds in target.items()}


def from_run(folder: RunFolder) -> Row:
    """Return a run's row, from its raw records and not from its result.json."""
    run, history, result = folder.run, folder.history(), derive.result(folder)
    figures, accuracy = result.performance, result.accuracy
    startup, _ = derive.timed_startup(history)
    timed = derive.timed_lines(folder, history)
    timing = history.timings[-1] if history.timings else None
    notes = list(result.warnings)
    if result.scenario == "server" and run.traffic.target_qps:
        notes.append("The offered rate was fixed, so the system may hold a higher one.")
    if unknown := changes.unknown_settings(run, history):
        notes.append(
            f"Unknown: {', '.join(unknown)}. It stands only with runs of the same engine or workflow, and with those "
            "that share its baseline."
        )
    held = limits.on_times(run.traffic.limits) if result.scenario == "server" else {}  # which set its rate
    held.pop(limits.SERVER_LIMIT, None)
    rejection = _rejection(folder)
    weights = run.assets.get("model")
    return Row(
        name=printable(folder.path.resolve().name),
        kind="run",
        source=printable(folder.path),
        provenance=f"your run, {UNVERIFIED}",
        date=run.created[:10],
        workload=result.workload,
        model=_model(run),
        inputs=run.inputs.official or f"{run.inputs.name} ({run.inputs.digest[:6]})",
        generation=run.settings.generation.model_dump(exclude_none=True),
        unknown_settings=changes.unconfirmed(run, history),
        scenario=result.scenario,
        traffic={name: getattr(run.traffic, name) for name in TRAFFIC_FIELDS.get(result.scenario, ())} | held,
        limits=run.traffic.limits,
        division=result.division,
        mlperf_comparable=result.mlperf_comparable,
        verdict=result.verdict,
        reason=" ".join(result.reasons),
        **equipment.describe(run, startup, result),
        server=startup.server,
        timesteps=result.work.timesteps,
        passes=None if TASKS[result.workload].work_unit else result.work.passes,  # they follow the size
        scores=accuracy.scores or {},
        score_intervals=accuracy.intervals or {},
        score_note=accuracy.note,
        score_limits=score_limits(run.target),
        tolerances=result.tolerances,
        **figures.model_dump(include=COPIED_FIGURES),
        latency_s=Latency() if result.scenario == "offline" else figures.latency_s,
        times_s={
            name: times
            for name in TASKS[result.workload].measures
            if result.scenario != "offline" and (times := getattr(figures, f"{name}_s"))
        },
        energy_scope=figures.energy.scope if figures.energy else None,
        checkable=not rejection,
        barred=rejection,
        notes=notes,
        raw=Raw(
            times=speed.sample_times(run, timed, figures) if timed else None,
            window=(timing.started_unix_s, timing.ended_unix_s)
            if timed and timing and timing.started_unix_s and timing.ended_unix_s
            else None,
            scores=folder.scores(),
            groups={index: sample.group for index, sample in folder.samples.items()},
            hashes={"inputs": run.inputs.digest} | ({"model": weights.sha256} if weights else {}),
            unnamed=equipment.model_name(run) == equipment.UNNAMED,
            host=run.settings.endpoint or run.machine.host,
            unknown_work=unknown,
            code=_code(run, history) if unknown else None,
            folder=folder.path,
            checks=result.checks,
            limited=figures.limited or {},
            unchecked=explanation.heading(result) if result.verdict == "ungated" else "undecided",
        ),
    )


def _rejection(folder: RunFolder) -> str | None:
    """Say why `verify` would reject the run, if it would."""
    kept = folder.kept()
    if missing := sum(not folder.output(line).is_file() for line in kept.values()):
        return f"not checkable: {missing:,} of its {len(kept):,} outputs are missing"
    mismatches = verify.verify(folder.path, quick=True).mismatches
    return f"not checkable: `genbench verify` finds that {mismatches[0].rstrip('.')}" if mismatches else None


def _code(run: Run, history: History) -> str | None:
    """A server has none: its address says nothing of how it was started."""
    if engine := run.assets.get("engine"):
        imported = sorted(one.sha256 for one in history.engine.files.values()) if history.engine else []
        return " ".join([run.settings.engine.rpartition(":")[2], engine.sha256, *imported])
    return run.settings.workflow_sha256


def _model(run: Run) -> str:
    """Return the model that the run was asked for, by which it is ranked even if its engine is a user's."""
    if run.mlperf_model and not run.random_weights:
        return str(BENCHMARKS[run.settings.workload].profile.model)  # wherever its copy lay
    return run.settings.model_name
