"""result.json, and an audit's audit.json. What was not measured is None."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from genbench.core.history import Energy, Ingestion, Work
from genbench.core.names import Mode, Scenario
from genbench.core.records import FORMAT_VERSION, Record, Replay
from genbench.core.telemetry import GpuSummary

Verdict = Literal["pass", "ungated", "fail", "incomplete"]
Interval = tuple[float, float]
AuditName = Literal["TEST01", "TEST04", "TEST06"]

# What a verdict makes of the timings.
STANDING: dict[Verdict, str] = {
    "pass": "accepted",
    "ungated": "unverified",
    "fail": "rejected",
    "incomplete": "incomplete",
}
RANDOM_SCORING_NOTE = "The scoring models have random weights, so these scores say nothing about quality."


class Check(Record):
    name: Literal[
        "outputs",
        "threshold",
        "baseline",
        "fidelity",
        "alignment",
        "latency",
        "speed",
        "memory",
        "repeats",
        "errors",
        "stage",
    ]
    status: Literal["met", "missed", "undecided"]
    detail: str
    score: str | None = None
    limit: str | None = None  # the name of the limit that it checks, such as latency.p95
    target: str | None = None  # in words
    margin: float | None = None  # to the nearest limit, in the score's unit; negative when it is missed
    within_noise: bool = False  # whether the 95% interval holds both outcomes
    against: Literal["named", "shipped"] | None = None  # which baseline
    stage: str | None = None  # of a pipeline, if the check is of that one alone
    asked: bool = False  # by the user, in a command, a profile or a plan


class Latency(Record):
    mean: float | None = None
    p50: float | None = None
    p90: float | None = None
    p95: float | None = None
    p99: float | None = None
    max: float | None = None
    p90_early_stopping: float | None = None
    p99_early_stopping: float | None = None


class Turn(Record):
    """The requests that were the first turn of their conversations, or the second, and so on."""

    turn: int
    requests: int
    latency_s: Latency
    ttft_s: Latency
    prompt_tokens: int | None = None  # in all of them
    cached_tokens: int | None = None


class Performance(Record):
    standing: str | None = None
    samples: int | None = None
    duration_s: float | None = None
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    audio_s_per_s: float | None = None
    latency_s: Latency = Latency()
    ttft_s: Latency | None = None
    tpot_s: Latency | None = None
    chunk_gap_s: Latency | None = None  # between the chunks of a reply, of all replies together
    output_tokens: int | None = None  # of all the timed requests
    prompt_tokens: int | None = None
    cached_tokens: int | None = None  # of the prompts, where the system reports them
    turns: list[Turn] | None = None
    first_audio_s: Latency | None = None
    underrun_s: Latency | None = None
    underruns: int | None = None  # the clips whose playback would have stalled
    real_time_factor: float | None = None  # the seconds taken for each second of speech that was made
    # The figure that each of the run's limits on times is set on. None: it falls on a request that failed.
    limited: dict[str, float | None] | None = None
    within_limits: float | None = None  # the share of the requests that succeeded within every limit's time
    failed: int | None = None  # of the samples
    error_rate: float | None = None
    stages_s: dict[str, float] | None = None  # mean per sample
    ingestion: Ingestion | None = None  # of the index that the timed requests searched
    stall_s: float | None = None
    client_lag_s: float | None = None
    target_qps: float | None = None
    concurrency: int | None = None
    replay: Replay | None = None
    lateness_s: Latency | None = None  # with which genbench issued the requests, where LoadGen did not
    rate_is_upper_bound: bool | None = None  # in Server: whether a long run may fail to hold it
    loadgen_valid: bool | None = None  # LoadGen's own opinion, which knows nothing of the outputs
    energy: Energy | None = None
    joules_per_sample: float | None = None
    mean_watts: float | None = None
    gpus: GpuSummary | None = None


class Accuracy(Record):
    samples: int | None = None
    scores: dict[str, int | float] | None = None
    intervals: dict[str, Interval] | None = None
    worst: dict[str, list[int]] | None = None
    fidelity_db: float | None = None  # the lowest
    judges: dict[str, str] | None = None
    note: str | None = None


class Setup(Record):
    load_s: float | None = None
    warm_up_s: float | None = None
    imports_s: float | None = None
    cold_start_s: float | None = None  # from a new process to its first output
    cold_start_is_lower_bound: bool | None = None  # it was measured in a process that was not new
    peak_host_bytes: int | None = None
    peak_device_bytes: int | None = None
    batch_size: int | None = None
    accelerators_used: int | None = None
    accelerators_present: int | None = None
    optimisations: list[str] = []
    left_out: list[str] = []
    failed: list[str] = []
    attempts: int = 0
    unknown_settings: list[str] = []  # those whose values in run.json may not be the ones that were used


class Change(Record):
    kind: Literal["hardware", "driver", "library", "model", "setting"]
    name: str
    before: str | None
    after: str | None


class Baseline(Record):
    """The run against the one that --baseline names."""

    folder: str
    changes: list[Change]  # other hardware first
    slowdown: float | None = None  # 0.25: the same work takes 25% longer
    slowdown_interval: Interval | None = None
    stages_s: dict[str, float] | None = None  # the baseline's
    scores: dict[str, float] = {}  # the baseline's, on the samples that both scored


class StageResult(Record):
    """One stage of a pipeline."""

    name: str
    task: str
    device: str  # or its server's address
    latency_s: Latency = Latency()  # from when it took a request until its output
    wait_s: Latency = Latency()  # from when the request was ready for it, with any swap
    swaps: int = 0
    swap_s: float = 0  # in all
    busy_s: float | None = None  # for which it had any request
    seconds_per_request: float | None = None  # at the fullest load that it was seen under
    cost_share: float | None = None  # its share of the time of this machine's devices
    load_s: float | None = None
    ingestion: Ingestion | None = None
    memory_bytes: int | None = None  # that loading it took
    slowdown: float | None = None  # against that stage of the baseline
    scores: dict[str, int | float] | None = None
    checks: list[Check] = []


StageInputs = Literal["recorded", "live", "both"]


class PipelineResult(Record):
    first_worse: str | None = None  # the first stage that missed a check on its quality or its speed
    bottleneck: str | None = None
    worker_gain: float | None = None  # in throughput, from one more worker there
    remainder_s: float | None = None  # of the mean latency, in no stage and no queue
    # What the stages were given for each kind of figure: the baseline's recorded outputs, or their own run's.
    timed_inputs: StageInputs | None = None
    stage_scores_inputs: StageInputs | None = None
    final_scores_inputs: StageInputs | None = None


class Finding(Record):
    name: Literal["sound", "speed", "repeats", "scored", "untimed", "run", "first_token", "eos", "length"]
    met: bool
    detail: str
    differing: int | None = None  # of the outputs that were compared, those that are not equal bit for bit
    scores: dict[
        str, tuple[float, float]
    ] = {}  # where some are not: the expected outputs', then the timed ones'


class Audit(Record):
    format_version: int = FORMAT_VERSION
    test: AuditName
    created: str
    timing_sha256: str  # of the detail log of the run that was audited
    findings: list[Finding]

    @property
    def passed(self) -> bool:
        return all(finding.met for finding in self.findings)


class Result(Record):
    format_version: int = FORMAT_VERSION
    workload: str
    profile: str
    scenario: Scenario
    mode: Mode
    verdict: Verdict
    reasons: list[str]
    checks: list[Check]
    warnings: list[str]
    mlperf_comparable: bool
    division: Literal["closed", "open"]
    deviations: list[str]
    performance: Performance
    accuracy: Accuracy
    work: Work
    setup: Setup
    audits: dict[AuditName, Literal["pass", "fail"]] = {}
    tolerances: dict[str, float] = {}  # the shares of a baseline's scores that were allowed to be lost
    baseline: Baseline | None = None
    stages: list[StageResult] = []
    pipeline: PipelineResult | None = None
    looped: list[int] = []  # the samples whose transcripts repeat themselves
    cut_off: list[int] = []  # those that reached the limit on tokens
    unanswered: list[int] = []  # those that failed on every try, and so are not in the scores
    labels: dict[str, str] = {}
    folder: Path | None = Field(default=None, exclude=True)  # for callers in Python; not in result.json

    @property
    def undecided(self) -> list[Check]:
        """The checks that the user asked for and that were not decided. Each makes a finished run exit 4."""
        return [check for check in self.checks if check.asked and check.status == "undecided"]
