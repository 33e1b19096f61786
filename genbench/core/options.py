"""Every option of a run, declared once.

The command line, the Python API and sweeps all read these declarations. An option in one of the first four classes
is also a field of the record that inherits from that class, which is how it reaches its user and run.json.
`--help` imports this module, so it imports nothing heavy.
"""

import ast
import json
import re
from collections.abc import Callable
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from annotated_types import Ge, Gt, Le

from genbench.core import limits
from genbench.core.names import BUILT_IN_ENGINES, Dtype, Mode, Scenario
from genbench.core.quantities import items, pairs, seconds, share, size, tolerances

Count = Annotated[int, Gt(0)]
Positive = Annotated[float, Gt(0)]


def option(
    default: Any,
    text: str,
    *,
    by_task: bool = False,
    commands: str = "run",
    parse: Callable[[Any], Any] | None = None,
    repeatable: bool = False,
) -> Any:
    """Declare an option, with its help text and the commands that take it.

    With `by_task`, only the tasks that list it in their `options` have it.
    `parse` turns what the user typed into the option's value, and raises ValueError with the remedy.
    """
    metadata = {
        "help": text,
        "by_task": by_task,
        "commands": commands.split(),
        "parse": parse,
        "repeatable": repeatable,
    }
    return field(default=default, metadata=metadata)


def _scenario(text: object) -> Scenario:
    for name in get_args(Scenario):
        if re.sub("[-_ ]", "", str(text)).lower() == name.replace("-", ""):
            return name
    raise ValueError(f"is not a scenario. Use one of {', '.join(get_args(Scenario))}")


def _engine(text: object) -> object:
    if text not in BUILT_IN_ENGINES and not re.fullmatch(r".+:[^:/\\]+", str(text)):
        raise ValueError(
            f"is not an engine. Use {', '.join(BUILT_IN_ENGINES)}, FILE.py:NAME or package.module:NAME"
        )
    return text


def _literal(text: str) -> Any:
    """A number, a list, true or None as JSON or Python writes it. Anything else is text."""
    for read in (json.loads, ast.literal_eval):
        try:
            return json.loads(json.dumps(read(text), allow_nan=False))
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    return text


def _arguments(given: object) -> dict[str, Any]:
    return {name: _literal(value) for name, value in pairs(given).items()}


def split_lora(text: str) -> tuple[str, str | None, str | None]:
    """The source, the scale and the expert in SOURCE[:SCALE][@EXPERT]."""
    match = re.fullmatch(r"(.*?)(?::(-?(?:\d+\.?\d*|\.\d+)))?(?:@(transformer(?:_2)?))?", text, re.DOTALL)
    assert match
    return match[1], match[2], match[3]


def _model(given: object) -> str:
    """A folder gets its absolute path, which other processes and `resume` can still find."""
    return str(path.resolve() if given and (path := Path(str(given)).expanduser()).exists() else given)


def _loras(given: object) -> tuple[str, ...]:
    """With absolute paths, which other processes and `resume` can still find."""
    loras = []
    for text in items(given):
        if not (source := split_lora(text)[0]):
            raise ValueError("names no LoRA. Write it as PATH:SCALE")
        path = Path(source).expanduser()
        loras.append(f"{path.absolute()}{text.removeprefix(source)}" if path.exists() else text)
    return tuple(loras)


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    """What decides an output. Each replaces the profile's value of that name."""

    width: Count | None = option(None, "In pixels.", by_task=True, commands="run serve estimate")
    height: Count | None = option(None, "In pixels.", by_task=True, commands="run serve estimate")
    frames: Count | None = option(None, "Frames in each video.", by_task=True, commands="run serve estimate")
    fps: Count | None = option(
        None, "The videos' frame rate. Default: the profile's.", by_task=True, commands="run serve score"
    )
    negative_prompt: str | None = option(
        None, "For each prompt that has none of its own.", by_task=True, commands="run serve estimate"
    )
    seed: Annotated[int, Ge(0), Le(2**63 - 1)] | None = option(
        None,
        "For each prompt that has none of its own. Default: a fixed latent for Wan and SDXL, else 0.",
        by_task=True,
        commands="run serve",
    )
    lora: tuple[str, ...] | None = option(
        None,
        "A safetensors LoRA to fuse, as PATH|ID[:SCALE]. Add @transformer_2 for Wan's low-noise expert.",
        by_task=True,
        commands="run serve fetch",
        parse=_loras,
        repeatable=True,
    )
    set: dict[str, Any] | None = option(
        None,
        "NAME=VALUE for another argument of the pipeline, such as true_cfg_scale=4.",
        by_task=True,
        commands="run serve estimate",
        parse=_arguments,
        repeatable=True,
    )
    steps: Annotated[int, Gt(0), Le(999)] | None = option(
        None, "Denoising steps.", by_task=True, commands="run serve estimate"
    )
    guidance: Annotated[float, Ge(0)] | None = option(
        None, "The guidance scale. 1 turns guidance off.", by_task=True, commands="run serve estimate"
    )
    max_tokens: Annotated[int, Gt(0), Le(100_000)] | None = option(
        None,
        "The most tokens in a reply, or for 30 s of audio. Default: the profile's on its own set; on yours, "
        "1,024 for a reply and the model's own limit for audio.",
        by_task=True,
        commands="run serve",
    )
    template: Literal["chat", "none"] | None = option(
        None,
        "none sends each prompt as it is, with no chat template. Default: chat, except on MLPerf's set.",
        by_task=True,
    )
    beam_size: Annotated[int, Gt(0), Le(64)] | None = option(
        None,
        "Beams to search. Default: 1, which is greedy decoding.",
        by_task=True,
        commands="run serve",
    )
    language: str | None = option(
        None,
        "The spoken language's code, such as de, or auto to detect it. Default: en.",
        by_task=True,
        commands="run serve score",
    )
    voice: str | None = option(
        None, "The voice of a server, or a speaker of the model.", by_task=True, commands="run serve"
    )
    documents: str | None = option(
        None, "A folder of txt, Markdown, SRT or WebVTT files to search.", by_task=True, commands="run score"
    )
    top_k: Annotated[int, Gt(0), Le(1000)] | None = option(
        None, "Passages to return for each question. Default: 5.", by_task=True, commands="run score"
    )
    chunk_size: Annotated[int, Ge(32), Le(1_000_000)] | None = option(
        None, "The most characters in a passage. Default: 768.", by_task=True, commands="run score"
    )
    index: Literal["flat", "hnsw"] | None = option(
        None, "FAISS's index: flat is exact, and hnsw is approximate. Default: flat.", by_task=True
    )
    rerank: bool | None = option(
        None,
        "Rerank four times --top-k passages with ms-marco-MiniLM-L6-v2.",
        by_task=True,
        commands="run fetch",
    )
    reranker: str | None = option(
        None,
        "Rerank with this cross-encoder, a Hub id or a folder.",
        by_task=True,
        commands="run fetch",
        parse=_model,
    )
    query_prefix: str | None = option(
        None, "Goes before each question that is embedded. Default: the model's own.", by_task=True
    )
    passage_prefix: str | None = option(None, "The same for each passage.", by_task=True)


@dataclass(frozen=True, kw_only=True)
class SystemOptions:
    """What makes the outputs, and where."""

    engine: str = option(
        "reference",
        "reference computes what MLPerf's reference does, and fast gives the same quality sooner. "
        "Speech also has faster-whisper. "
        "FILE.py:NAME or package.module:NAME runs your own code.",
        commands="run serve resume audit again",
        parse=_engine,
    )
    step_cache: Positive | None = option(
        None,
        "Open division: reuse the last step's work when the first block changes by less than this share.",
        by_task=True,
    )
    threads: Count | None = option(
        None,
        "CPU threads for each process. Default: the profile's, else every core.",
        commands="run serve estimate",
    )
    workers: Count = option(1, "Replicas of the model, one on each device.", commands="run serve")
    ranks: Count = option(1, "Processes that share each sample.", by_task=True, commands="run serve")
    parallel: Literal["auto", "guidance", "ulysses"] = option(
        "auto",
        "How the ranks share it. auto: the two guidance passes first, then the sequence.",
        by_task=True,
    )
    endpoint: str | None = option(
        None,
        "The address of a server to measure, in place of this machine. Its key goes in GENBENCH_API_KEY.",
    )
    dialect: str | None = option(
        None,
        "Which server's API the endpoint speaks, such as vllm-omni or sglang. Default: the one that it names.",
    )
    tokenizer: str | None = option(
        None,
        "The Hub id, folder or tokenizer.json that counts a server's or your engine's tokens. Default: the model's.",
        by_task=True,
    )


@dataclass(frozen=True, kw_only=True)
class TrafficOptions:
    """How the samples are issued."""

    mode: Mode = option("both", "Time, score, or both.")
    rules: Literal["genbench", "mlperf"] = option(
        "genbench", "mlperf: LoadGen's official 600 s settings, and a separate accuracy run."
    )
    target_qps: Annotated[float, Ge(1e-5), Le(1e6)] | None = option(
        None, "Server: queries per second. Default: search for the highest rate that holds the bound."
    )
    samples_per_query: Count = option(8, "MultiStream: samples in each query.")
    concurrency: Annotated[int, Gt(0), Le(4096)] | None = option(
        None, "Keep this many requests in flight.", parse=str
    )


@dataclass(frozen=True, kw_only=True)
class ScoringOptions:
    """How the outputs are scored."""

    alignment_model: str | None = option(
        None,
        "A CLIP-like model of transformers that judges whether outputs follow their prompts. Default: CLIP.",
        by_task=True,
        commands="run score rescore fetch",
    )
    transcriber: str | None = option(
        None,
        "The Whisper that scores the speech, as a Hub id or a folder. Default: openai/whisper-base for English, "
        "else openai/whisper-small.",
        by_task=True,
        commands="run score rescore fetch",
    )
    scorer: Literal["native", "official"] = option(
        "native",
        "official runs the unmodified vbench package, in an environment of its own.",
        by_task=True,
        commands="run score rescore fetch",
    )
    variant: Literal["reference", "endpoints"] = option(
        "reference",
        "Whose VBench to reproduce: that of mlcommons/inference or of mlcommons/endpoints.",
        by_task=True,
        commands="run score rescore",
    )


@dataclass(frozen=True, kw_only=True)
class Options(ScoringOptions, TrafficOptions, SystemOptions, GenerationOptions):
    """All the options. Those declared here are resolved against the profile and the machine before they are used."""

    samples: Count | None = option(
        None,
        "How many distinct samples to time. With --mode accuracy, how many to score.",
        commands="run score estimate",
    )
    only_samples: bool = option(
        False,
        "Make and score only the timed samples, and not the rest that a threshold or a baseline covers.",
    )
    scenario: Scenario | None = option(
        None,
        "single-stream, offline, server or multi-stream. Default: single-stream; for speech, offline.",
        commands="run estimate",
        parse=_scenario,
    )
    traffic: str | None = option(
        None,
        "Replay a log of requests at its own times: a CSV, JSON Lines, Parquet or spreadsheet file, or example.",
    )
    workload: str | None = option(
        None, "Replay only this workload's rows, where the log has a workload column. Default: the task's."
    )
    busiest: Positive | None = option(
        None, "Replay only the stretch of this length with the most requests, such as 10m.", parse=seconds
    )
    rate_scale: Annotated[float, Ge(1e-3), Le(1e6)] | None = option(
        None, "Replay at this many times the logged rate."
    )
    profile: str = option(
        "auto",
        "A named model, settings, inputs and target, or a TOML file. auto: reference if it fits, else mini.",
        commands="run serve score estimate fetch",
    )
    output: Path | None = option(
        None, "The run folder. Default: a new one under results/.", commands="run score"
    )
    baseline: list[Path] | None = option(
        None,
        "An earlier scored run to gate against. Several, or a folder of runs, give --max-slowdown more to go by.",
        commands="run score rescore",
        parse=items,
        repeatable=True,
    )
    model: str | None = option(
        None,
        "A Hub id or a folder, in place of the profile's: any diffusers pipeline, speech or language model.",
        commands="run serve score estimate fetch",
    )
    weights: Literal["real", "random"] = option(
        "real",
        "random: the model's architecture at full size, with no weights fetched and no quality check.",
    )
    pipeline: str | None = option(
        None,
        "The pipeline's TOML file. `resume` needs it again if it names code of your own.",
        by_task=True,
        commands="run resume again",
    )
    prompts: str | None = option(
        None,
        "A txt, CSV, TSV, JSON or JSON Lines file, or a known set: vbench, coco.",
        by_task=True,
        commands="run score fetch",
    )
    dataset: str | None = option(
        None,
        "A folder of audio, a manifest, or the known set librispeech.",
        by_task=True,
        commands="run score fetch",
    )
    pack: bool = option(
        False,
        "Join utterances into clips of up to 30 s, as MLPerf does.",
        by_task=True,
        commands="run score",
    )
    latent: str | None = option(
        None, "The initial noise: a .pt, .npy or .safetensors file, or seed:N.", by_task=True
    )
    dtype: Dtype | None = option(
        None,
        "Default: fp32 on a CPU, and the profile's on an accelerator.",
        commands="run serve estimate fetch",
    )
    device: str | None = option(
        None,
        "cpu, cuda, cuda:1, xpu or mps. ROCm's devices are named cuda. Default: the first accelerator.",
        commands="run serve score rescore estimate",
    )
    batch_size: Count | None = option(
        None,
        "The most samples that one replica works on at once, or that Offline sends an endpoint at once. "
        "Default: the profile's; for Offline with --engine fast on a GPU, the largest that helps and fits.",
        commands="run serve estimate",
    )
    offload: Literal["auto", "none", "model", "layers"] = option(
        "auto",
        "Keep all but one network, or all but two blocks, in host memory. auto: only if the device is too small.",
        by_task=True,
    )
    optimise: str | None = option(
        None,
        "For --engine fast: optimisations to demand or forbid, such as compile,no-fused-qkv.",
        commands="run serve fetch",
    )
    repeats: Annotated[int, Gt(0), Le(1000)] = option(
        1, "Outputs for each prompt, each from its own seed.", by_task=True, commands="run score"
    )
    tolerance: dict[str, float] | None = option(
        None,
        "The loss that is allowed against a baseline: 2% for every metric, or word_accuracy=2% for one.",
        commands="run score rescore",
        parse=tolerances,
        repeatable=True,
    )
    max_slowdown: float | None = option(
        None, "Fail if the run is more than this much slower than --baseline, such as 10%.", parse=share
    )
    max_memory: Count | None = option(
        None,
        "Fail if the peak memory of an accelerator, or else of the host, is over this, such as 40GB.",
        parse=size,
    )
    require_pass: bool = option(
        False, "Exit 4, and not 0, if the run neither passes nor fails.", commands="run resume score rescore"
    )
    fail_fast: bool = option(
        False, "Check early even where that is costly, or with --mode accuracy.", commands="run resume"
    )
    label: dict[str, str] | None = option(
        None,
        "KEY=VALUE to record with the run, such as a commit.",
        commands="run score",
        parse=pairs,
        repeatable=True,
    )
    summary: list[Path] | None = option(
        None,
        "Also write the result here: as JUnit if the name ends in .xml, else as Markdown. May be repeated.",
        commands="run resume score rescore",
        parse=items,
        repeatable=True,
    )
    quiet: bool = option(
        False, "Show only warnings, errors and the verdict.", commands="run resume score rescore again"
    )
    declare: list[Literal["model", "latent"]] | None = option(
        None,
        "Take it on your word that --model is a copy of the profile's model, or that the server holds its latent.",
        parse=items,
        repeatable=True,
    )
    copy_inputs: bool = option(
        False, "Copy the recordings that the page plays into the run folder.", commands="run score"
    )
    workflow: Path | None = option(
        None, "A ComfyUI workflow in API format, for --endpoint.", by_task=True, commands="run resume audit"
    )
    node: dict[str, str] | None = option(
        None,
        "Which node of the workflow is the prompt, seed, image or output, such as prompt=6.",
        by_task=True,
        parse=pairs,
        repeatable=True,
    )
    sweep: str | None = option(
        None,
        'Run a grid and name the fastest point that passes, such as "dtype=fp32,bf16 engine=reference,fast".',
    )
    score_later: bool = option(
        False, "Make every output but leave the scoring to `genbench score`, perhaps on another machine."
    )
    limit: dict[str, float] | None = option(
        None,
        "A limit to hold, such as latency.p95=90s, ttft.p99=2s or error_rate=1%. May be repeated.",
        parse=limits.parse,
        repeatable=True,
    )
    latency_bound: Positive | None = option(None, "Short for --limit latency.p99=TIME.", parse=seconds)
    poll_interval: Positive = option(0.1, "Seconds between asking an endpoint whether a video is ready.")
    request_timeout: Positive | None = option(
        None,
        "Fail a sample that an endpoint has not finished in this long. Default: five warm-ups, and at least 5m.",
        parse=seconds,
    )
    system: Path | None = option(None, "A JSON or TOML file that describes the endpoint's hardware.")
    time_limit: Positive | None = option(
        None,
        "Stop cleanly after this long, such as 90s, 45m or 8h. `genbench resume` goes on from there.",
        commands="run resume",
        parse=seconds,
    )
    sample_timeout: Positive | None = option(
        None,
        "Give up when no sample finishes for this long. Default: ten times a batch's time, and at least 10m.",
        commands="run resume audit again",
        parse=seconds,
    )

    @property
    def limits(self) -> dict[str, float]:
        """Those of --limit and --latency-bound."""
        return ({limits.SERVER_LIMIT: self.latency_bound} if self.latency_bound else {}) | (self.limit or {})

    @property
    def random_weights(self) -> bool:
        return self.weights != "real"

    def values(self, group: type) -> dict[str, Any]:
        """The options of one of the first four classes that have a value, by name."""
        pairs = ((one.name, getattr(self, one.name)) for one in fields(group))
        return {name: value for name, value in pairs if value is not None}


# In the order of --help, which begins with those of Options itself.
DECLARED: dict[str, Field[Any]] = {
    one.name: one for one in sorted(fields(Options), key=lambda one: one.name not in Options.__annotations__)
}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
