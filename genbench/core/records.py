"""The records of what a run is to do, and of its scores. docs/reference.md describes the files that hold them."""

from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from genbench.core.limits import SERVER_LIMIT, Limits, parse
from genbench.core.names import (
    BUILT_IN_ENGINES,
    LOADGEN_SCENARIOS,
    OUTPUT_NAME,
    STAGE_NAME,
    STAGES,
    Dtype,
    Offload,
    Scenario,
)
from genbench.core.options import GenerationOptions, ScoringOptions, SystemOptions, TrafficOptions

FORMAT_VERSION = 3
DEFAULT_SEED = 42  # where the latent is a file; mlcommons/endpoints sends the same


class Record(BaseModel):
    """Frozen through its configuration, which mypy does not see where a record inherits frozen options."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="forbid", defer_build=True)

    def replace(self, **fields: Any) -> Self:
        """Return a copy with these fields, which are not validated."""
        return self.model_copy(update=fields)


class Media(Record):
    """An input that lies in files, such as a recording or a video's first frame."""

    files: tuple[str, ...]  # in the order in which they are joined
    sha256: tuple[str, ...] = ()  # of each file, when the run was planned
    seconds: float | None = None
    start_s: float | None = None  # of the part of the file that is used
    end_s: float | None = None
    channels: tuple[int, ...] = ()  # those that are used, counted from 0, if not all are


class Sample(Record):
    """One set of named inputs. Its index in the set names its output."""

    index: int
    inputs: dict[str, Any] = {}  # such as prompt, or the row's own seed, negative_prompt, width and height
    media: dict[str, Media] = {}  # the inputs that lie in files, such as audio or image
    # What the output is scored against, such as the true `text`. No engine sees it.
    reference: dict[str, Any] = {}
    group: str = ""  # subsets and resamples keep each group's share
    repeat_of: int | None = None  # under --repeats, its prompt's place in the file

    @property
    def prompt(self) -> str:
        return self.inputs.get("prompt", "")

    @property
    def conversation(self) -> str | None:
        """The name of the recorded conversation that it is a turn of."""
        return self.inputs.get("conversation")

    @property
    def seconds(self) -> float | None:
        """The length of its recordings."""
        return sum(one.seconds or 0 for one in self.media.values()) or None

    @property
    def digests(self) -> dict[str, str]:
        """The sha256 that each of its files had when the run was planned."""
        return {
            path: sha256
            for one in self.media.values()
            for path, sha256 in zip(one.files, one.sha256, strict=False)
        }

    def file(self, name: str) -> str | None:
        """Return the first file of the input of that name, if the sample has that input."""
        return self.media[name].files[0] if name in self.media else None

    def with_inputs(self, **inputs: Any) -> "Sample":
        return self.replace(inputs=self.inputs | inputs)

    def for_engine(self) -> "Sample":
        return self.replace(reference={}) if self.reference else self


class AssetRecord(Record):
    sha256: str
    pinned: bool  # whether it was checked against a checksum or revision that its publisher gives


# What a checker found in one output, as JSON values.
Measurement = dict[str, Any]

# One score, sample by sample: index -> (amount, weight). The score is sum(amounts) / sum(weights).
SampleScores = dict[int, tuple[float, float]]


class Generation(Record, GenerationOptions):  # type: ignore[misc]
    """What decides an output, besides the model, the input and the latent. A family uses its own part."""

    guidance_2: float | None = Field(default=None, ge=0)  # of the low-noise expert
    boundary_ratio: float | None = Field(default=None, gt=0, lt=1)
    flow_shift: PositiveFloat | None = None
    text_tokens: PositiveInt | None = None
    # openai-whisper's default filters (suppress_tokens="-1", suppress_blank), which MLPerf's reference lacks
    suppress_non_speech: bool | None = None
    documents_sha256: str | None = None  # of their names and texts, when the run was planned

    def size(self, sample: Sample | None = None) -> tuple[int, int]:
        """The width and height of a sample's output."""
        own = sample.inputs if sample else {}
        return own.get("width") or self.width or 0, own.get("height") or self.height or 0


class Bounds(Record):
    min: float | None = None
    max: float | None = None

    @model_validator(mode="after")
    def _can_be_met_and_missed(self) -> "Bounds":
        if self.min is None and self.max is None:
            raise ValueError("a limit needs a min or a max")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("its min is over its max")
        return self


class Needs(Record):
    """Enough to refuse a machine before anything is downloaded."""

    parameters: dict[str, int] = {}  # by network; empty: read from the model
    working_gb: float = 0  # activations for one sample in a 16-bit dtype; an estimate. 0: from its size
    vae_gb: float = 0  # to decode one sample in fp32, where that is more. The VAE may then be tiled
    max_batch_size: PositiveInt | None = None  # beyond which the fast engine gains little on an accelerator
    download_gb: float = 0
    login: bool = False  # whether the weights are gated, so that the profile is run only when it is named


class Rules(Record):
    """What MLPerf demands of a run of the benchmark that a profile defines."""

    name: str  # in LoadGen's mlperf.conf and in a submission
    dtypes: tuple[Dtype, ...]  # those that MLPerf's reference implementation runs in
    scenarios: tuple[Scenario, ...]
    server_latency_s: PositiveFloat | None = None  # the p99 that its Server scenario must hold
    limit: tuple[str, ...] = ()  # its other limits in Server, as --limit takes them
    interactive: tuple[str, ...] = ()  # the tighter ones of its Interactive scenario

    @property
    def server_limits(self) -> Limits:
        return ({SERVER_LIMIT: self.server_latency_s} if self.server_latency_s else {}) | parse(self.limit)


class Profile(Record):
    name: str
    workload: str  # the task
    family: str | None = None  # a key of models.FAMILIES; None: it needs a user's engine or a server
    description: str = ""
    model: str | None = None  # a Hub id or a folder; None: the architecture with random weights
    revision: str | None = None
    architecture: str | None = None
    pipeline: str | None = None  # the diffusers class that `generation` is for, where a family has several
    licence: str | None = None  # of the model
    inputs: str
    latent: str | None = None  # an official one's name, "seed:N" or a file
    judges: str = "mlperf"  # or the name of a set of small scoring models with random weights
    metrics: tuple[str, ...] = ()  # to score besides the task's own
    dtype: Dtype = "fp32"  # on an accelerator; a CPU defaults to fp32
    samples: PositiveInt  # timed by default
    batch_size: PositiveInt = 1
    threads: PositiveInt | None = None  # of the CPU; None: torch's choice
    device: Literal["cpu"] | None = None  # where genbench's engines run it unless --device says
    generation: Generation = Generation()
    needs: Needs = Needs()
    target: dict[str, Bounds] = {}  # for the profile's own model, inputs and judges, on the whole set
    baseline: str | None = None  # a shipped one's name
    fidelity_db: float | None = None  # the least PSNR against the stock pipeline
    mlperf: Rules | None = None  # set in the profile that defines one of MLPerf's benchmarks
    # As the options of these names, which replace them.
    limit: tuple[str, ...] | str | None = None
    latency_bound: str | float | None = None
    max_slowdown: str | None = None
    max_memory: str | None = None

    def dtype_on(self, device: str) -> Dtype:
        return "fp32" if device == "cpu" else self.dtype


class Scoring(Record, ScoringOptions):  # type: ignore[misc]
    judges: str
    metrics: tuple[str, ...] = ()  # besides the task's own
    own_transcripts: bool = False  # they are not MLPerf's, and are scored without its character filter
    left_out: tuple[str, ...] = ()  # the checkers whose scoring models could not be used


class Settings(Record, SystemOptions):  # type: ignore[misc]
    """A profile with the user's overrides applied: all that a process needs to make the outputs."""

    workload: str
    family: str | None
    model: str | None  # None: random weights
    revision: str | None = None
    architecture: str | None = None
    generation: Generation
    latent: str | None = None
    optimisations: dict[str, bool] = {}  # of the fast engine: those that the user demanded or forbade
    dtype: Dtype = "fp32"
    dtype_given: bool = False  # by the user; a fast engine then keeps to it
    device: str = "cpu"
    offload: Offload = "none"
    # None where they are off, so that an earlier run's settings compare as equal.
    park_text_encoder: Literal[True] | None = None  # on the host between prompts, with nothing else offloaded
    tile_vae: Literal[True] | None = None
    batch_size: PositiveInt = 1
    given: tuple[str, ...] = ()  # of offload and batch_size, those that the user set, which no retry changes
    survives_errors: Literal[True] | None = None  # an engine's exception fails its requests, and not the run
    poll_s: PositiveFloat = 0.1
    request_timeout_s: PositiveFloat | None = None  # of an endpoint; None: set by the warm-up
    workflow: dict[str, Any] | None = Field(default=None, exclude=True)  # ComfyUI's, which may hold keys
    workflow_sha256: str | None = None
    nodes: dict[str, str] = {}  # the workflow's, by their role
    true_cfg: Literal[True] | None = None  # the server takes this model's guidance as true_cfg_scale
    # The settings that may not hold, unless a user's engine is seen to read them.
    unknown: tuple[str, ...] = ()

    @property
    def user_engine(self) -> bool:
        """Whether the engine is the user's own code."""
        return self.engine not in BUILT_IN_ENGINES

    @property
    def model_name(self) -> str:
        return self.model or (
            "an unnamed model" if self.user_engine else f"{self.architecture} with random weights"
        )

    @property
    def seed(self) -> int:
        """The seed for a system that makes its own noise."""
        if self.generation.seed is not None:
            return self.generation.seed
        kind, _, number = (self.latent or "seed:0").partition(":")
        return int(number) if kind == "seed" and number.isdecimal() else DEFAULT_SEED

    def moves(self, network: str) -> bool:
        """Whether the network of this name lives on the host, and visits the device to run."""
        if self.offload == "none":
            return bool(self.park_text_encoder) and network.startswith("text_encoder")
        return "vae" not in network  # its weights are small beside its work, and pipelines cast them in place

    def split(self) -> tuple[int, int]:
        """Over how many ranks a sample's guidance passes are spread, and over how many its tokens."""
        by_guidance = (
            self.parallel != "ulysses" and (self.generation.guidance or 0) > 1 and self.ranks % 2 == 0
        )
        return (2, self.ranks // 2) if by_guidance else (1, self.ranks)


class SizeMatch(Record):
    """One size of a log's requests, such as audio_seconds, against that of the samples which stand for them."""

    logged: float  # the mean
    replayed: float | None = None  # None: the task's samples have no such size
    gap: float | None = None  # the mean difference between a request and its sample, as a share of `logged`


class Replay(Record):
    """The stretch of a request log that a run replays."""

    name: str
    start: str | None  # when the stretch began, if the log has dates
    span_s: float  # at the replay's rate
    rate_scale: float
    requests: int
    sha256: str  # of the arrivals
    sizes: dict[str, SizeMatch] = {}

    @property
    def label(self) -> str:
        return f"{self.name} ({self.requests:,} requests in {self.span_s:,.0f} s, {self.sha256[:6]})"


class Arrival(Record):
    """One request of a replay."""

    due_s: float
    sample: int  # its index
    inputs: dict[str, Any] = {}  # those that replace the sample's own, to give it the logged size


class Traffic(Record, TrafficOptions):  # type: ignore[misc]
    """How the samples are issued."""

    scenario: Scenario
    limits: dict[str, NonNegativeFloat] = {}  # see core/limits.py
    replay: Replay | None = None
    arrivals: list[Arrival] = []  # of the replay
    # The samples are turns, and `concurrency` counts their conversations.
    in_turns: Literal[True] | None = None

    @property
    def by_loadgen(self) -> bool:
        """Whether it is one of MLPerf's scenarios. genbench issues the requests of the others itself."""
        return self.scenario in LOADGEN_SCENARIOS

    @property
    def replayed(self) -> str | None:
        """What two runs have in common if they replay the same requests at the same times."""
        return self.replay.label if self.replay else None

    @property
    def latency_bound_s(self) -> float | None:
        """The limit that LoadGen's Server scenario holds."""
        return self.limits.get(SERVER_LIMIT)

    @property
    def closed_loop(self) -> bool:
        """Whether a query is issued only when the one before it is done."""
        return self.scenario in ("single-stream", "multi-stream")


class Accelerator(Record):
    device: str
    name: str
    memory_bytes: int


class Machine(Record):
    host: str
    os: str
    cpu: str
    cores: int | None
    threads: int
    memory_bytes: int
    accelerators: list[Accelerator]
    backend: str | None  # such as "CUDA 13.0" or "ROCm 7.0"
    driver: str | None
    libraries: dict[str, str]


class Deviation(Record):
    text: str
    closed: bool = False  # whether MLPerf's closed division allows it
    setting: str | None = None  # the one whose value it states


class Inputs(Record):
    name: str
    source: str  # as it was given: a known set's name or a path
    pack: bool = False
    size: int
    digest: str  # of the content: equal for equal sets, whatever file they came in
    official: str | None
    repeats: int = 1


class SampleTimes(Record):
    """What each timed sample cost, for comparing the speed of two runs."""

    scenario: Scenario
    load: dict[str, float | str | None]  # the settings that must be equal for two figures to compare
    indices: list[int]  # in the order of the timed phase
    seconds: list[float]  # each one's latency; in Offline, the time since the one before finished
    work: list[float]  # in the task's unit of work, else 1
    together: int  # how many finish at once
    searched_qps: float | None = None  # Server's figure, where it was found by search
    same_process: bool = False  # as the timing before it
    stages_s: dict[str, float] = {}
    stages: dict[str, "SampleTimes"] = {}  # of a pipeline: each stage's own latencies


class BaselineRun(Record):
    """What is kept of the run that --baseline names, besides its scores."""

    folder: str
    facts: dict[str, dict[str, str]]  # by kind: see changes.facts
    sample_times: SampleTimes | None
    more_times: list[SampleTimes] = []  # of its further timings, and of the other runs that were named


class Gate(Record):
    """The limits that a run was given, besides its target and its latency bound."""

    tolerances: dict[str, float] = {}  # those that replace the metrics' own
    max_slowdown: float | None = None
    max_memory_bytes: int | None = None
    similarity: dict[str, Bounds] = {}  # on how far the outputs may move from the baseline's


class Scores(Record):
    """scores.json, and a baseline: every score, sample by sample."""

    format_version: int = FORMAT_VERSION
    command: str  # that made the outputs
    judges: dict[str, str]
    inputs: str  # the set's digest
    outputs: str  # a digest of the files that were scored
    samples: list[int]
    per_sample: dict[str, SampleScores]
    texts: dict[int, str] = {}  # the outputs that have no right answer, for a later run to be compared with
    fidelity_db: dict[int, float] = {}
    problems: list[str] = []  # outputs that could not be measured
    assets: dict[str, AssetRecord] = {}
    early: bool = False  # of the samples made so far, at a check before the last
    # What these are gated with. `genbench score` may have replaced the run's own.
    baseline: "Scores | None" = None  # the named one, else the shipped one
    origin: BaselineRun | None = None
    tolerances: dict[str, float] = {}
    stages: dict[str, "Scores"] = {}  # of a pipeline, whose own scores are those of its final outputs


class Recorded(Record):
    """An output of a baseline's stage."""

    file: str = Field(pattern=OUTPUT_NAME)
    sha256: str


class Link(Record):
    """A stage's place in a pipeline."""

    inputs: dict[str, str]  # by name: the prompt's template, or the stage or column that gives it
    reference: str | None = None  # the column that holds its right answer
    after: tuple[str, ...] = ()  # the stages that it reads
    turns_on: tuple[str, ...] = ()  # the devices on which it takes turns with other stages
    memory_bytes: int | None = None  # that its model holds on each
    room_bytes: int = 0  # for all the models there
    system: dict[str, Any] | None = None  # the user's description of its server
    recorded: dict[int, Recorded] = {}  # the baseline's outputs, which later stages get in place of its own


class Stage(Record):
    """One model of a run, with how it is run and scored."""

    name: str = Field(pattern=f"^{STAGE_NAME}$")
    profile: Profile
    settings: Settings
    scoring: Scoring
    target: dict[str, Bounds] = {}  # empty where the profile's does not apply
    link: Link | None = None  # in a pipeline


class Run(Record):
    """run.json: written first. Only a smaller memory plan changes it, before any output is made."""

    format_version: int = FORMAT_VERSION
    created: str
    command: str
    stages: list[Stage] = Field(min_length=1)  # one; or a pipeline's, and then the pipeline as a whole
    pipeline: str | None = None  # its file
    traffic: Traffic
    imported: bool = False  # another tool made the outputs
    random_weights: bool = False  # --weights random: timing alone
    mlperf_model: bool  # whether the model is that of the task's MLPerf benchmark, wherever its copy lay
    score_later: bool = False
    machine: Machine  # where genbench itself ran
    system: dict[str, Any] | None = None  # the user's description of an endpoint's server
    assets: dict[str, AssetRecord]
    deviations: list[Deviation]
    warnings: list[str] = []
    fidelity: list[int]  # the samples whose raw pixels are kept and compared
    inputs: Inputs
    timed: list[int]
    scored: list[int]
    samples: list[Sample]  # those that are timed or scored
    baseline: Scores | None  # the one that --baseline names
    origin: BaselineRun | None = None
    shipped_baseline: Scores | None = None  # the profile's
    gate: Gate = Gate()
    labels: dict[str, str] = {}
    declared: list[str] = []  # what is taken on the user's word
    copy_inputs: bool = False  # whether the page's recordings are copied into the folder

    @property
    def profile(self) -> Profile:
        return self.stages[-1].profile

    @property
    def settings(self) -> Settings:
        return self.stages[-1].settings

    @property
    def scoring(self) -> Scoring:
        return self.stages[-1].scoring

    @property
    def target(self) -> dict[str, Bounds]:
        return self.stages[-1].target

    @property
    def baselines(self) -> list[Scores]:
        """The named baseline and the shipped one, as far as the run has them."""
        return [one for one in (self.baseline, self.shipped_baseline) if one]

    def resized_samples(self) -> list[Sample]:
        """Return the samples to which a replay gives other sizes, once for each such request."""
        own = {sample.index: sample for sample in self.samples}
        return [own[one.sample].with_inputs(**one.inputs) for one in self.traffic.arrivals if one.inputs]

    @property
    def links(self) -> list[Stage]:
        """The stages of a pipeline. Any other run has none."""
        return self.stages[:-1]

    @property
    def parts(self) -> list["Run"]:
        """Each stage of a pipeline as a run of its own, or else the run itself."""
        return [self.of_stage(stage) for stage in self.links] or [self]

    @property
    def final(self) -> "Run":
        """The run as its outputs are scored: for a pipeline, as if it had only its last stage."""
        return self.replace(stages=self.links[-1:]) if self.links else self

    @property
    def has_server(self) -> bool:
        return any(stage.settings.endpoint for stage in self.stages)

    @property
    def needs_its_file(self) -> bool:
        """Whether it is a pipeline that runs what a run folder alone may not name."""
        return any(one.settings.user_engine or one.settings.workflow_sha256 for one in self.links)

    def has_recorded(self, index: int) -> bool:
        return bool(self.links) and all(one.link and index in one.link.recorded for one in self.links)

    def of_stage(self, stage: Stage) -> "Run":
        """Return a pipeline's stage as a run of its own, against that stage of the baseline. It keeps the samples."""
        folder = self.origin and f"{self.origin.folder}/{STAGES}/{stage.name}"
        return self.replace(
            stages=[stage],
            system=stage.link and stage.link.system,
            baseline=self.baseline and self.baseline.stages.get(stage.name),
            origin=folder and BaselineRun(folder=folder, facts={}, sample_times=None),
            assets={},
            warnings=[],
        )

    def flat_settings(self) -> dict[str, Any]:
        """Return the settings of the model and of the scenario, by name."""
        settings, traffic = self.settings.model_dump(), self.traffic.model_dump(exclude={"arrivals"})
        traffic["replay"] = self.traffic.replayed
        return settings.pop("generation") | traffic.pop("limits") | settings | traffic

    def with_stage(self, **fields: Any) -> "Run":
        """Return a copy whose last stage has these fields."""
        return self.replace(stages=[*self.stages[:-1], self.stages[-1].replace(**fields)])
