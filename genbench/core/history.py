"""The records of what happened in a run: the lines of its journals, and history.json."""

from typing import Any

from pydantic import Field

from genbench.core.engine_use import EngineUse
from genbench.core.names import OUTPUT_NAME, Fed
from genbench.core.records import Machine, Measurement, Record, Sample, SampleTimes
from genbench.core.telemetry import Telemetry


class Work(Record):
    timesteps: list[int] | None = None
    passes: dict[str, int] | None = None  # by network


class Finished(Record):
    """A line of samples.jsonl."""

    index: int
    timing: int | None = None  # the number of the timing that it belongs to; None: untimed
    varied: bool = False  # the system had seen the input, so this is the output of a varied one
    query: int | None = None
    turn: int | None = None  # its place in that query, which is the order in which the system takes them up
    # When it was due, or at a fixed concurrency sent, since the first query. Its latency counts from then.
    issued_s: float | None = None
    late_s: float | None = None  # how long after it was due genbench issued it, where LoadGen did not
    latency_s: float | None = None
    chunks: list[tuple[float, float]] = []  # of a streamed output: the seconds since its issue, and its size
    file: str | None = Field(default=None, pattern=OUTPUT_NAME)  # in outputs/; None: it was not kept
    sha256: str | None = None
    raw_sha256: str | None = None  # of the output before it was encoded
    token_ids_sha256: str | None = None  # of a reply's ids, which are then its response in LoadGen's log
    decoded_sha256: str | None = None  # of what a file holds, where something else encoded it
    problem: str | None = None
    failed: bool = False  # the problem is that the request got no output: an error or a timeout
    tokens: int | None = None
    counts: dict[str, int] = {}  # what else the system counted, such as prompt_tokens and cached_tokens
    produced: float | None = None  # its work, where the output's size is the task's unit of work
    times_s: dict[str, float] = {}  # the task's measures besides latency, such as ttft
    loop: float = 0  # the share of a transcript that only repeats itself
    cut_off: bool = False  # by the limit on tokens
    stages_s: dict[str, float] = {}
    work: Work = Work()
    # Of a pipeline: each stage's own line, whose issued_s counts from this one's, and how the stages were fed.
    stages: dict[str, "Finished"] = {}
    fed: Fed | None = None
    # Of such a stage: what it was given, how long that waited for it, and the part of the wait that was a swap.
    sample: Sample | None = None
    wait_s: float = 0
    swap_s: float = 0

    @property
    def last(self) -> "Finished":
        """The line that counts the output's tokens, chunks and length: in a pipeline, that of the last stage."""
        return next(reversed(self.stages.values()), self)

    @property
    def first_output_s(self) -> float | None:
        """The seconds until the first chunk that held anything, or else until the whole output."""
        return next((seconds for seconds, size in self.chunks if size), self.latency_s)

    def seconds(self, measure: str) -> float | None:
        """Return one of the times that a limit can be set on."""
        return self.latency_s if measure == "latency" else self.times_s.get(measure)


class Measured(Record):
    """A line of measurements.jsonl."""

    key: str  # a digest of the checker's name and identity, the sample's index and the output
    index: int
    found: Measurement


class Energy(Record):
    joules: float
    seconds: float
    scope: str  # what was measured, in words
    sources: dict[str, float]  # joules by counter


class Usage(Record):
    peak_host_bytes: int | None = None
    peak_device_bytes: int | None = None  # of the fullest accelerator
    energy: Energy | None = None
    telemetry: Telemetry | None = None
    client_lag_s: float | None = None  # the p90 of how long an endpoint's client left a reply unread


class Ingestion(Record):
    """The reading and indexing of a task's documents, which is timed apart from its requests."""

    documents: int
    characters: int
    passages: int | None  # None: a user's engine does not say
    duration_s: float
    documents_per_s: float
    stages_s: dict[str, float]


class Startup(Record):
    load_s: float | None = None
    ingestion: Ingestion | None = None
    imports_s: float | None = None  # of the processes that the system itself started, before they loaded
    optimisations: list[str] = []  # those that are really active
    left_out: list[str] = []  # those that are not, each with its reason
    failed: list[str] = []  # the names of those that were left out because they went wrong here
    warnings: list[str] = []
    accelerators: int | None = None  # in use
    nodes: list[Machine] = []  # every machine, when there are several
    stages: dict[str, "Startup"] = {}  # of a pipeline
    held_bytes: int | None = None  # of such a stage: the memory that loading it took
    server: dict[str, str] = {}  # what an endpoint says of itself

    def with_indexes_of(self, later: "Startup") -> "Startup":
        """Return this with the ingestion of a later load of the same models."""
        stages = {name: one.with_indexes_of(later.stages[name]) for name, one in self.stages.items()}
        return self.replace(ingestion=later.ingestion, stages=stages)


class ColdStart(Record):
    """The time from a new process to its first output, in its parts."""

    imports_s: float
    load_s: float
    first_output_s: float  # of the first batch, which compiles and warms up
    new_process: bool  # else it may have had its libraries and kernels already


class Attempt(Record):
    """One process's work on the run. There are several if it was resumed."""

    started: str
    startup: Startup | None = None
    warm_up_s: float | None = None
    stopped: str | None = None  # why it ended early


class Timing(Record):
    """One pass of the timed phase. Only the last counts, and only if it is complete."""

    attempt: int
    target_qps: float | None = None
    sustained: bool | None = None  # of a rate that was searched for: whether a long run holds it
    again: list[SampleTimes] | None = None  # further timings, for the speed check alone; None: it gets none
    started_unix_s: float | None = None
    ended_unix_s: float | None = None
    stall_s: float | None = None  # for which the system waited for the writer
    usage: Usage = Usage()
    expected: int | None = None  # how many samples it set out to time
    samples: int | None = None
    loadgen_sha256: str | None = None  # of derive.timing_log; set when the timing is complete
    summary_sha256: str | None = None


class History(Record):
    """history.json."""

    run_sha256: str | None = None  # of run.json when the run began
    settings: dict[str, Any] = {}  # as they were then, so that an edit can be named
    attempts: list[Attempt] = []
    timings: list[Timing] = []
    cold_start: ColdStart | None = None  # of the first load; a later one finds its files and kernels cached
    engine: EngineUse | None = None  # of a user's engine, once it has been loaded
    # Each digest is noted before its file is written, so that a kill leaves no file that is not vouched for.
    scores_sha256: list[str] = []  # of the last versions of scores.json
    interim_sha256: list[str] = []  # of the result.json that stands while a process is at work
    result_sha256: str | None = None  # of the result.json that the last process ended with
