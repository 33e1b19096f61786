"""Runs, resumes and verifies a suite."""

import shlex
import shutil
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from genbench.core import store, traffic
from genbench.core.errors import InputError
from genbench.core.masking import mask, masked
from genbench.core.names import BUILT_IN_ENGINES
from genbench.core.options import Options
from genbench.core.result import Result
from genbench.core.stopping import stoppable
from genbench.core.text import read_text
from genbench.core.traffic import RequestLog
from genbench.mlperf import verify as runs
from genbench.mlperf.verify import Verification
from genbench.report import explanation, summaries
from genbench.report.blocks import Block, Command, Facts, Span, Text
from genbench.run import parsing
from genbench.run.parsing import Given
from genbench.studies.series import Ended, Member, Series, StudyResult, without
from genbench.studies.suite import logs, neighbours
from genbench.studies.suite.plan import PLAN, RECORD, Entry, Suite, Workload, is_suite, read_plan, read_suite
from genbench.tasks import TASKS

OPTIONS = ("output", "time_limit", "baseline", "require_pass", "summary", "quiet")
BEST_TO_WORST = (0, 4, 1, 2, 3)  # exit codes


def run(plan: Path | None, given: Given, command: str, own_process: bool = True) -> Ended:
    """Run each workload of a plan, or each task where there is none. A suite that was begun is taken up."""
    together, given = bool(given.get("together")), without(given, "together")
    for name in given.keys() - OPTIONS:
        raise InputError(f"A suite has no option {name!r}. Put a workload's own options in the plan.")
    chosen, began = parsing.parse(given), time.monotonic()
    root, deadline = chosen.output or store.new_path("suite"), chosen.time_limit and began + chosen.time_limit
    with summaries.expected(chosen.summary, root):
        entries = read_plan(plan) if plan else [Entry(Workload(name=task, task=task)) for task in TASKS]
        entries = [_gated(entry, chosen.baseline) for entry in entries] if chosen.baseline else entries
        entries = [_without_secrets(entry) for entry in entries]
        planned = [entry.workload for entry in entries]
        if together:
            neighbours.check(entries)
        if not is_suite(root):
            with stoppable(own_process=own_process):
                _begin(entries, plan, root, deadline, command, chosen.quiet, together)
        elif read_suite(root).planned != planned:
            raise InputError(f"{root} holds a suite of another plan. Name a new folder with --output.")
        if together:
            neighbours.ask_for(root, [one.name for one in planned])
        chosen = replace(chosen, time_limit=deadline and max(deadline - time.monotonic(), 1))
        return _carry_out(root, chosen, {_engine(one) for one in planned}, own_process)


def resume(root: Path, chosen: Options) -> Ended:
    """Finish each workload whose engine is built in, or whose engine or pipeline `chosen` names."""
    source, _, name = chosen.engine.rpartition(":")
    named = {chosen.engine, f"{Path(source).resolve()}:{name}"}
    named |= {chosen.pipeline, str(Path(chosen.pipeline).resolve())} if chosen.pipeline else set()
    with summaries.expected(chosen.summary):
        if chosen.workflow:
            raise InputError(
                "A suite reads each workflow from where its plan named it. Leave out --workflow."
            )
        return _carry_out(root, chosen, named, own_process=True)


def _gated(entry: Entry, baselines: Sequence[Path]) -> Entry:
    namesakes = []
    for baseline in baselines:
        if not ((namesake := baseline / entry.workload.name) / "run.json").is_file():
            with entry.blamed("name"):
                raise InputError(
                    f"The baseline {baseline} has no run named {namesake.name}. Name a suite of the same plan."
                )
        namesakes.append(str(namesake.resolve()))
    named = namesakes if len(namesakes) > 1 else namesakes[0]
    return replace(entry, workload=entry.workload.with_options(baseline=named))


def _without_secrets(entry: Entry) -> Entry:
    """Mask the labels. Any other option is needed as it is, and the suite's record would hold it."""
    workload = masked(entry.workload, False)
    for key in workload.options.keys() - {"label"}:
        if workload.options[key] != entry.workload.options[key]:
            with entry.blamed(key):
                raise InputError(
                    f"{key} holds a secret, which a suite's folder would keep. Put it in the environment."
                )
    return replace(entry, workload=workload)


def _begin(
    entries: Sequence[Entry],
    plan: Path | None,
    root: Path,
    deadline: float | None,
    command: str,
    quiet: bool,
    together: bool,
) -> None:
    """Fit the plan to this machine, and write the suite's record."""
    from genbench.run.drafts import now
    from genbench.studies.suite.arrangement import arrange

    for trial in root.glob(".trial-*"):  # which a kill has left
        shutil.rmtree(trial)
    store.check_unused(root)
    demand: dict[str, RequestLog] = {}
    for entry in entries:
        if (source := entry.workload.traffic) and source not in demand:
            with entry.blamed("traffic"):
                demand[source] = traffic.read(source)
    planned = [entry.workload for entry in entries]
    rounds = len(neighbours.groups([one.name for one in planned])) if together else 0
    workloads = arrange(entries, root, deadline, quiet, rounds)
    text = Suite(created=now(), command=command, planned=planned, workloads=workloads).model_dump_json(
        indent=2
    )
    root.mkdir(parents=True, exist_ok=True)
    store.write_whole(root / RECORD, lambda file: file.write_bytes(text.encode()))
    for source, log in demand.items():
        logs.keep(root, source, log)
    if plan:
        (root / PLAN).write_bytes(mask(read_text(plan)).encode())


def _engine(workload: Workload) -> str:
    """Return what names the workload's code: its engine, or the file of its pipeline, which may name engines."""
    return workload.options.get("pipeline") or workload.options.get("engine", "reference")


def _member(workload: Workload, named: Collection[str]) -> Member:
    """Return the workload's run. It is refused if its engine is the user's code and was not `named` just now."""
    option = "--pipeline" if "pipeline" in workload.options else "--engine"
    refusal = (
        f"{workload.name} runs {_engine(workload)}, and `resume` does not import your engine unless you pass "
        f"{option}. Pass it, or run the `genbench suite` command again with the same plan and --output."
    )
    allowed = _engine(workload) in (*BUILT_IN_ENGINES, *named)
    return Member(workload.name, workload.task, workload.options, "" if allowed else refusal)


def _carry_out(root: Path, chosen: Options, engines: Collection[str], own_process: bool) -> Ended:
    workloads, folder = read_suite(root).workloads, shlex.quote(str(root))
    series = Series(root, [_member(one, engines) for one in workloads], chosen)
    series.run("Workload", own_process, then=lambda: neighbours.carry_out(series))
    found = neighbours.Findings(root)
    for path in chosen.summary or ():  # JUnit has no place for the table, and gets its faults as tests
        outcomes = {**series.outcomes(), **(found.faults() if path.suffix.lower() == ".xml" else {})}
        summaries.write([path], outcomes, chosen.require_pass, more=list(found.report()))
    verdicts: Block = Facts([(name, _lines(outcome)) for name, outcome in series.outcomes().items()])
    if all(one and one.verdict != "incomplete" for one in series.results.values()) and not found.unfinished:
        advice = Command(
            "To choose between machines", f"genbench compare {folder} OTHER-MACHINE --prices prices.csv"
        )
    elif all(_engine(one) in BUILT_IN_ENGINES for one in workloads):
        advice = Command("To finish it", f"genbench resume {folder}")
    else:
        advice = Command("To finish it, run the same command with", f"--output {folder}")
    worst = max([*series.exit_codes.values(), found.exit_code], key=_rank)
    fields = {"folder": str(root), "workloads": series.rows("name"), "neighbours": found.fields()}
    result = StudyResult(root.absolute(), series.results, neighbours=found.fields())
    answer = [verdicts, *found.report()]
    return Ended(result, series.stop_code or worst, fields, [*answer, advice], answer)


def _rank(code: int) -> int:
    """Return how bad an exit code is. That of a signal is worse than any other."""
    return BEST_TO_WORST.index(code) if code in BEST_TO_WORST else code


def _lines(outcome: Result | str) -> list[Text]:
    if isinstance(outcome, str):
        return [Span("NOT RUN", "fail", "bold"), outcome]
    verdict = Span(explanation.heading(outcome).upper(), outcome.verdict, "bold")
    why = "" if outcome.verdict == "pass" else outcome.reasons[0]
    return [(verdict, f"  {explanation.headline(outcome)}".rstrip()), why]


def verify(path: Path) -> Verification:
    """Verify a run, or each workload of a suite. A suite's verdict is the worst of theirs."""
    if not is_suite(path):
        return runs.verify(path)
    if strange := runs.not_plain(path):
        return Verification(mismatches=strange)
    missing = Verification(mismatches=["its run folder is missing."])
    each = {
        one.name: runs.verify(path / one.name) if (path / one.name / "run.json").exists() else missing
        for one in read_suite(path).workloads
    }
    mismatches = [f"{name}: {text}" for name, one in each.items() for text in one.mismatches]
    verdicts = {one.verdict for one in each.values()}
    worst = next((verdict for verdict in ("incomplete", "fail", "ungated") if verdict in verdicts), "pass")
    checked = [name for name, one in each.items() if not one.mismatches]
    return Verification(verdict=None if mismatches else worst, checked=checked, mismatches=mismatches)
