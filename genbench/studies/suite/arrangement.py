"""Checks a suite's plan, fetches what it needs, and fits it to this machine and to its budget of time."""

import logging
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from genbench.core import children, progress
from genbench.core.errors import InputError
from genbench.core.limits import ERROR_RATE, on_times, written
from genbench.core.names import BUILT_IN_ENGINES
from genbench.core.options import Options
from genbench.core.records import Generation, Run
from genbench.core.store import RunFolder
from genbench.gate import derive
from genbench.hardware import machine
from genbench.models import profiles
from genbench.models.base import Family
from genbench.run import driver, forecast, gate_plan, model_choice, parsing, plan, resolve
from genbench.studies.series import without
from genbench.studies.suite.plan import Entry, Workload
from genbench.tasks import TASKS

log = logging.getLogger(__name__)

RANK_EFFICIENCY = 0.8  # an assumption: the share of the ideal speed-up that ranks give one sample
SCORING_SHARE = 0.15  # of a sample's time: an allowance for saving and scoring it
ROUND_TURNS = 2  # an allowance: timing workloads together takes as long as so many of them do alone
SPARE_SHARE = 0.1  # of the budget
# What a trial leaves out, as it only times a few samples.
NOT_IN_A_TRIAL = (
    *("baseline", "tolerance", "max_slowdown", "max_memory", "require_pass", "fail_fast", "score_later"),
    *("limit", "latency_bound", "target_qps", "samples_per_query", "rules", "concurrency", "traffic"),
)


@dataclass(frozen=True)
class Cost:
    """What a brief trial of a workload showed."""

    fixed_s: float  # starting, loading and warming up
    sample_s: float  # on the whole machine
    latency_s: float


def arrange(
    entries: Sequence[Entry], root: Path, deadline: float | None, quiet: bool, rounds: int = 0
) -> list[Workload]:
    """Return the workloads with every option that they will run with.

    `deadline` is on time.monotonic's clock. It is also for the `rounds` in which they are timed together.
    """
    accelerators = len(machine.accelerators())
    placed = [on_whole_machine(entry.workload, accelerators) for entry in entries]
    for entry, workload in zip(entries, placed, strict=True):
        _check(entry, workload)
    if progress.may_ask():
        forecast.confirm_download([_unfetched(*pair, root) for pair in zip(entries, placed, strict=True)])
    runs = [_planned(entry, workload, root) for entry, workload in zip(entries, placed, strict=True)]
    costs: dict[int, Cost] = {}
    for place, entry in enumerate(entries):
        if may_take_ranks(entry.workload, accelerators):
            costs[place] = cost = _trial(placed[place], runs[place], root, quiet)
            for ranks in ranks_to_try(cost.latency_s, entry.workload.latency_bound_s or 0, accelerators):
                with suppress(InputError):  # this model cannot be shared among that many
                    candidate = on_whole_machine(entry.workload, accelerators, ranks)
                    runs[place], placed[place] = _planned(entry, candidate, root), candidate
                    costs[place] = replace(cost, sample_s=cost.sample_s / RANK_EFFICIENCY)
                    log.info("%s: %d ranks share each sample, for its latency limit.", candidate.name, ranks)
                    break
    if deadline is not None:
        every = [
            costs.get(place) or _trial(placed[place], runs[place], root, quiet)
            for place in range(len(placed))
        ]
        budget_s = (deadline - time.monotonic()) * len(every) / (len(every) + ROUND_TURNS * rounds)
        counts = sample_counts(every, [len(run.samples) for run in runs], budget_s)
        for place, count in enumerate(counts):
            if count < len(runs[place].samples):
                placed[place] = _shortened(placed[place], runs[place], count, every[place])
                runs[place] = _planned(entries[place], placed[place], root)
    for workload, run in zip(placed, runs, strict=True):
        log.info("%s: %d samples timed and %d scored.", workload.name, len(run.timed), len(run.scored))
        if reason := gate_plan.why_no_pass(run):
            log.warning("The gate of %s will be left undecided. %s", workload.name, reason)
    return placed


def _check(entry: Entry, workload: Workload) -> None:
    """Refuse all that can be seen to be wrong without a download."""
    chosen = parsing.parse(workload.options, workload.task)
    with entry.blamed():
        resolve.check_options(workload.task, chosen)
    with entry.blamed("profile"):
        if chosen.profile != "auto":
            profiles.load(workload.task, chosen.profile)
    source = chosen.prompts or chosen.dataset
    with entry.blamed("prompts" if chosen.prompts else "dataset"):
        if source and source not in TASKS[workload.task].known_sets:
            TASKS[workload.task](Generation()).inputs(source, chosen.pack)
    with entry.blamed("engine"):
        model_choice.user_code(chosen)


def _unfetched(entry: Entry, workload: Workload, root: Path) -> tuple[Run, Family, Options]:
    with entry.blamed():
        chosen = parsing.parse(workload.options | {"output": root / workload.name}, workload.task)
        made = plan.make(workload.task, chosen, "", fetch=False)
    return made.run, made.family, chosen


def _planned(entry: Entry, workload: Workload, root: Path) -> Run:
    """Plan a workload's run, which fetches all that it needs. Nothing is written in its folder."""
    with entry.blamed():
        chosen = parsing.parse(workload.options | {"output": root / workload.name}, workload.task)
        return plan.make(workload.task, chosen, "", announce=False).run


def _trial(workload: Workload, run: Run, root: Path, quiet: bool) -> Cost:
    """Time one batch on every replica."""
    log.info("\nA brief trial of %s, to learn its speed", workload.name)
    count = min(run.settings.batch_size * run.settings.workers, run.inputs.size)
    given = without(workload.options, *NOT_IN_A_TRIAL) | {
        "batch_size": run.settings.batch_size,
        "quiet": quiet,
    }
    if ERROR_RATE in workload.limits:
        given["limit"] = [written(ERROR_RATE, workload.limits[ERROR_RATE])]
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".trial-", dir=root) as scratch:
        given |= {"mode": "performance", "scenario": "offline", "samples": count, "output": scratch}
        began = time.monotonic()
        children.launch([workload.task, *parsing.as_flags(given)])
        made = Path(scratch, "run.json").exists()
        took_s = derive.performance(RunFolder(Path(scratch))).duration_s if made else None
    if not took_s:  # its own run will fail as quickly, and must not stop the others
        return Cost(time.monotonic() - began, 1e-6, 0)
    return Cost(time.monotonic() - began - took_s, took_s / count, took_s)


def _shortened(workload: Workload, run: Run, count: int, cost: Cost) -> Workload:
    step = run.traffic.samples_per_query if run.traffic.scenario == "multi-stream" else 1
    if count < step or run.traffic.rules == "mlperf":
        fewest = len(run.samples) if run.traffic.rules == "mlperf" else step
        raise InputError(
            f"--time-limit is too short: {workload.name} alone needs at least "
            f"{driver.duration_in_words(cost.fixed_s + fewest * cost.sample_s)}. "
            "Allow more time, or plan fewer workloads."
        )
    return workload.with_options(samples=count - count % step, only_samples=True)


def on_whole_machine(workload: Workload, accelerators: int, ranks: int = 1) -> Workload:
    """Use every accelerator, in a scenario that keeps them all busy. The workload's own options stand."""
    own, chosen = workload.options, dict[str, Any]()
    if not {"endpoint", "device", "workers"} & own.keys() and accelerators > 1:
        ranks = parsing.parse(own, workload.task).ranks if "ranks" in own else ranks
        chosen = {"workers": max(1, accelerators // ranks)} | ({"ranks": ranks} if ranks > 1 else {})
    workers = parsing.parse(chosen | own, workload.task).workers
    if {"scenario", "concurrency"} & own.keys():
        return workload.with_options(**chosen | own)
    if (has_latency := bool(on_times(workload.limits))) and workers > 1:
        # Each replica gets one sample of a query, so that one run shows both the latency and the throughput.
        chosen |= {"scenario": "multi-stream", "samples_per_query": workers, "batch_size": 1}
    elif has_latency:
        chosen |= {"scenario": "single-stream"}
    elif workers > 1 or (accelerators and not {"endpoint", "device"} & own.keys()):
        chosen |= {"scenario": "offline"}
    return workload.with_options(**chosen | own)


def may_take_ranks(workload: Workload, accelerators: int) -> bool:
    """Return whether its latency limit could call for ranks, and the suite is free to choose them."""
    own = workload.options
    return (
        accelerators > 1
        and workload.latency_bound_s is not None
        and "ranks" in parsing.accepted("run", workload.task)
        and own.get("engine", "reference") in BUILT_IN_ENGINES
        and not {"endpoint", "device", "workers", "ranks", "step_cache"} & own.keys()
    )


def ranks_to_try(latency_s: float, bound_s: float, accelerators: int) -> list[int]:
    """Return the counts of ranks that leave no accelerator idle, first the fewest that should hold the bound."""
    if latency_s <= bound_s:
        return []
    counts = [count for count in range(2, accelerators + 1) if accelerators % count == 0]
    enough = [count for count in counts if latency_s / (count * RANK_EFFICIENCY) <= bound_s]
    return enough + [count for count in reversed(counts) if count not in enough]


def sample_counts(costs: Sequence[Cost], wanted: Sequence[int], budget_s: float) -> list[int]:
    """Return how many samples each can make. They get equal time, and what one does not need goes to the others."""
    left_s = budget_s * (1 - SPARE_SHARE) - sum(cost.fixed_s for cost in costs)
    each_s = [cost.sample_s * (1 + SCORING_SHARE) for cost in costs]
    counts: dict[int, int] = {}
    for place in sorted(range(len(costs)), key=lambda place: wanted[place] * each_s[place]):
        share_s = max(left_s, 0) / (len(costs) - len(counts))
        counts[place] = min(wanted[place], int(share_s / each_s[place]))
        left_s -= counts[place] * each_s[place]
    return [counts[place] for place in range(len(costs))]
