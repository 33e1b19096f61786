"""Whether a run may be submitted, and in which division."""

import hashlib
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn

from genbench.core import limits, loadgen_log
from genbench.core.errors import InputError
from genbench.core.names import LOADGEN_SCENARIOS
from genbench.core.result import Result
from genbench.core.store import RunFolder
from genbench.gate import derive
from genbench.mlperf import benchmarks
from genbench.mlperf.benchmarks import Benchmark
from genbench.mlperf.verify import verify

Division = Literal["closed", "open"]

ROUND = "v6.1"  # the one whose seeds the pinned LoadGen has
MAX_NAME_LENGTH = 64


def safe_name(text: str) -> str:
    """Return a name that suits a file on any system, and is a plain word in a shell or a CSV file."""
    name = re.sub(r"[^A-Za-z0-9.-]+", "_", text).strip("._-")[:MAX_NAME_LENGTH].rstrip("._-")
    if not name or re.fullmatch(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", name, re.IGNORECASE):
        return f"name_{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    return name


@dataclass(frozen=True)
class Entry:
    folder: RunFolder
    result: Result
    division: Division

    @property
    def dry_run(self) -> bool:
        settings = self.folder.run.settings
        return settings.model is None and not settings.user_engine

    @property
    def benchmark(self) -> Benchmark:
        return benchmarks.find(self.result.workload)

    @property
    def scenario(self) -> str:
        """Its name in the tree. Interactive is Server with tighter limits."""
        traffic, tighter = self.folder.run.traffic, limits.parse(self.benchmark.rules.interactive)
        if traffic.scenario == "server" and tighter and tighter.items() <= traffic.limits.items():
            return "Interactive"
        return LOADGEN_SCENARIOS[traffic.scenario]

    @property
    def logs_token_ids(self) -> bool:
        return any(line.token_ids_sha256 for line in self.folder.lines())

    @property
    def model(self) -> str:
        """The name of its folder. Only MLPerf's own model goes under the benchmark's name."""
        settings = self.folder.run.settings
        if self.dry_run:
            return f"{safe_name(str(settings.architecture))}-random-dry-run"
        if self.folder.run.mlperf_model:
            return self.benchmark.name
        return f"{self.benchmark.name}-as-{safe_name(Path(settings.model_name).name)}"

    def caveats(self) -> Iterator[str]:
        """Say what MLCommons would object to, though the tree can be written."""
        run = self.folder.run
        if self.dry_run:
            yield "has random weights, so it is marked as a dry run and must not be submitted"
        if not run.scored:
            yield "has no accuracy run, without which the submission checker stops"
        if run.inputs.official is None:
            yield f"ran on {run.inputs.name}, and even the open division demands MLPerf's own set"
        if self.benchmark.eos_token_ids and not self.logs_token_ids:
            yield "has no token ids in its logs, so MLPerf's evaluation script cannot score it"
        if run.scored and run.scoring.judges != "mlperf":
            yield "was scored by models with random weights, whose scores say nothing about quality"


def admit(path: Path, wanted: Division | None) -> Entry:
    """Return the run as an entry, or raise InputError with the reason why it cannot be one."""

    def refuse(why: str) -> NoReturn:
        raise InputError(f"Cannot export {path}: {why}")

    if mismatches := verify(path).mismatches:
        refuse(f"it does not verify. {mismatches[0]} `genbench verify` lists all that does not match.")
    result = derive.result(folder := RunFolder(path))
    benchmark = benchmarks.find(result.workload)
    if why := next(_faults(folder, result, benchmark), None):
        refuse(why)
    barred = [one.text for one in derive.deviations(folder.run, folder.scores()) if not one.closed]
    if not barred and folder.run.target != benchmark.profile.target:
        barred.append("target: not MLPerf's threshold")
    if wanted == "closed" and barred:
        refuse(f"the closed division does not allow {'; '.join(barred)}. Leave out --division.")
    division = wanted or ("open" if barred else "closed")
    if division == "closed" and (lacks := list(_closed_needs(folder, result, benchmark))):
        refuse(f"the closed division needs {', and '.join(lacks)}. Or export it with --division open.")
    return Entry(folder, result, division)


def _faults(folder: RunFolder, result: Result, benchmark: Benchmark) -> Iterator[str]:
    run, attempts, name = folder.run, folder.history().attempts, shlex.quote(str(folder.path))
    again = "Run it again with --rules mlperf"
    if not run.traffic.by_loadgen:
        yield f"MLPerf has no {result.scenario} scenario. {again}, and without --traffic or --concurrency."
    if result.verdict == "fail":
        yield f"it failed. {' '.join(result.reasons)}"
    if not run.timed:
        yield f"it timed nothing. {again}."
    if run.traffic.rules != "mlperf":
        yield f"it is too short: it timed {len(run.timed)} samples, and MLPerf asks for 600 s. {again}."
    if result.verdict == "incomplete":
        yield f"it is incomplete. {' '.join(result.reasons)} {again}, without a stop."
    if sum(attempt.startup is not None for attempt in attempts) > 1:  # scoring again loads no model
        yield f"it was resumed, and MLPerf takes only the logs of an unbroken run. {again}."
    log = loadgen_log.read(folder.logs("performance"))
    if (min_s := log["effective_min_duration_ms"] / 1000) < derive.OFFICIAL_DURATION_S:
        yield f"it is too short: LoadGen was set to {min_s:g} s, and MLPerf asks for 600. {again}."
    if fault := loadgen_log.why_invalid(log):
        yield f"LoadGen calls it invalid: {fault}. {again}."
    if benchmark.eos_token_ids and result.scenario not in benchmark.rules.scenarios:
        yield f"MLPerf's {benchmark.name} has no {result.scenario}. Run it with --scenario offline or server."
    in_tokens = benchmark.eos_token_ids or (benchmark.mean_clip_s and result.scenario == "offline")
    if in_tokens and not (
        log.get("result_tokens_per_second") or log.get("result_completed_tokens_per_second")
    ):
        yield f"MLPerf's figure for {benchmark.task} is tokens per second, and this system gave no token counts."
    for part in ("performance", "accuracy") if run.scored else ("performance",):
        for error in loadgen_log.errors(folder.logs(part)):
            yield f"LoadGen logged an error in the {part} run: {error}"
    if not run.scored and not run.random_weights:
        yield f"it has no accuracy run. {again}, and without --mode performance."
    if run.scored and result.accuracy.samples is None:
        yield f"it has not been scored. Run `genbench score {name}`."
    for score in benchmark.profile.target if run.scored else ():
        if score not in (result.accuracy.scores or {}):
            yield f"its inputs gave no {score} score, which a submission must report. Use MLPerf's set."
    for test, audit in folder.audits().items():
        if not audit.passed:
            yield f"it failed {test}. {next(one.detail for one in audit.findings if not one.met)}"


def _closed_needs(folder: RunFolder, result: Result, benchmark: Benchmark) -> Iterator[str]:
    name = shlex.quote(str(folder.path))
    if benchmark.needs_official_scorer and (result.accuracy.judges or {}).get("scorer") != "official":
        yield f"the official VBench scorer (`genbench score {name} --scorer official`)"
    if tests := [test for test in benchmark.audits if test not in result.audits]:
        yield f"{' and '.join(tests)} (`genbench audit {name}`)"
