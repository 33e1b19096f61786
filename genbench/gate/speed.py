"""The speed statistic: a run's figure with its interval, and the ratio of two runs with theirs.

A run's own interval covers the variation inside it. That of a ratio also covers what varies between processes.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Protocol

import numpy as np

from genbench.core import stats
from genbench.core.history import Finished
from genbench.core.limits import SERVER_LIMIT
from genbench.core.names import Scenario
from genbench.core.records import Run, SampleTimes, Traffic
from genbench.core.result import Check, Interval, Latency, Performance
from genbench.tasks import TASKS
from genbench.tasks.base import Task

MIN_BLOCKS, MAX_BLOCKS = 4, 20
MIN_TAIL_QUERIES = 20
MIN_GAP_S = 0.001  # between two samples that did not finish in one batch
RISK = (1 - stats.CONFIDENCE) / 2  # on each side
SEARCH_ERROR = 0.02  # of the ratio of two rates that Server's search found
# The standard deviation of a whole process's speed that is assumed, and for how many measured processes that counts.
PROCESS_SPREAD, ASSUMED_PROCESSES = 0.03, 2
MANY_PROCESSES = 4
CACHE_SPEED_UP = 3  # far beyond noise, and far short of what a cache gains
MIN_CACHE_GAIN_S = 0.01
DRIFT, MIN_DRIFT_S = 0.1, 0.001
MIN_DRIFT_PAIRS, MAX_DRIFT_PAIRS = 4, 200
ALIKE = 1.5  # the most by which the sizes of two samples differ if their latencies are compared
# By a task's unit of work: the field of Performance that counts it each second, and that field's unit.
WORK_RATES = {"audio seconds": ("audio_s_per_s", "audio s/s"), "tokens": ("tokens_per_s", "tokens/s")}


class Timed(Protocol):
    @property
    def latency_s(self) -> Latency: ...


@dataclass(frozen=True)
class Figure:
    """The figure by which speeds are ranked."""

    name: str
    label: str
    unit: str
    percentile: int | None = None  # None: a mean or a rate

    @property
    def is_latency(self) -> bool:
        return self.unit == "s"

    def of(self, timed: Timed) -> float | None:
        """Return its value in a Performance, or in a record with the same fields."""
        if not self.is_latency:
            return getattr(timed, self.name)
        tails = (f"p{self.percentile}_early_stopping", f"p{self.percentile}") if self.percentile else ()
        # Of some results, MLPerf lists only the mean.
        return next(filter(None, (getattr(timed.latency_s, name) for name in (*tails, "mean"))), None)

    def time(self, timed: Timed) -> float:
        """Return the seconds that its value stands for, so that less is faster. Infinite if there is none."""
        value = self.of(timed)
        return math.inf if not value else value if self.is_latency else 1 / value


def throughput(task: type[Task]) -> Figure:
    """Return the figure that counts a task's work each second."""
    name, unit = WORK_RATES.get(task.work_unit or "", ("samples_per_s", f"{task.unit}s/s"))
    return Figure(name, "Throughput", unit)


def figure(task: type[Task], scenario: Scenario, official: bool = False) -> Figure:
    """Return the figure that ranks a scenario. Of latencies, the `official` results list only a percentile."""
    if scenario in ("offline", "server", "concurrency"):
        return throughput(task)
    if not official:
        return Figure("mean_latency_s", "Mean latency", "s")
    percentile = 90 if scenario == "single-stream" else 99
    return Figure(f"p{percentile}_latency_s", f"p{percentile} latency", "s", percentile)


def load_of(traffic: Traffic) -> dict[str, float | str | None]:
    """Return the scenario's settings that change what its figure means."""
    if traffic.scenario == "multi-stream":
        return {"--samples-per-query": traffic.samples_per_query}
    if traffic.scenario == "server":
        held = {} if traffic.target_qps else dict(traffic.limits)  # they decide the rate that is searched for
        load: dict[str, float | str | None] = {
            "--target-qps": traffic.target_qps,
            "--latency-bound": held.pop(SERVER_LIMIT, None),
        }
        return load | {f"--limit {name}": bound for name, bound in held.items()}
    own = {"--concurrency": traffic.concurrency, "--traffic": traffic.replayed}
    return {flag: value for flag, value in own.items() if value}


def sample_times(run: Run, timed: Sequence[Finished], figures: Performance) -> SampleTimes:
    """Return what each timed sample cost."""
    scenario, task = run.traffic.scenario, TASKS[run.settings.workload]
    sizes = {one.index: task.work(one) for one in run.samples}
    timed = [line for line in timed if not line.failed] or timed
    if scenario == "offline":
        timed = sorted(timed, key=lambda line: line.latency_s or 0)
        seconds = np.diff([0, *(line.latency_s or 0 for line in timed)]).tolist()
    else:
        timed = sorted(timed, key=lambda line: line.issued_s or 0)
        longest: dict[int | None, float] = defaultdict(float)  # a query lasts until its last sample is done
        for line in timed:
            longest[line.query] = max(longest[line.query], line.latency_s or 0)
        seconds = [longest[line.query] for line in timed]
    together = {
        "offline": run.settings.batch_size * run.settings.workers,
        "multi-stream": run.traffic.samples_per_query,
    }
    return SampleTimes(
        scenario=scenario,
        load=load_of(run.traffic),
        indices=[line.index for line in timed],
        seconds=seconds,
        work=[line.produced or sizes[line.index] for line in timed],
        together=together.get(scenario, run.traffic.concurrency or 1),
        searched_qps=None if run.traffic.target_qps else figures.target_qps,
        stages_s=figures.stages_s or {},
        stages={name: _of_stage(timed, name) for name in (timed[0].stages if timed else ())},
    )


def stage_spans(timed: Sequence[Finished], name: str) -> np.ndarray:
    """Return when a pipeline's stage began and ended each request."""
    starts = np.array([(line.issued_s or 0) + (line.stages[name].issued_s or 0) for line in timed])
    return np.stack([starts, starts + [line.stages[name].latency_s for line in timed]], 1)


def _of_stage(timed: Sequence[Finished], name: str) -> SampleTimes:
    """Return a stage's own latencies, which hold no waiting whatever the scenario."""
    timed = [line for line in timed if line.stages]
    return SampleTimes(
        scenario="single-stream",
        load={},
        indices=[line.index for line in timed],
        seconds=[line.stages[name].latency_s or 0 for line in timed],
        work=[1] * len(timed),
        together=1,
        stages_s={"busy": stats.covered(stage_spans(timed, name).tolist()) / len(timed)},
    )


def interval(figure: Figure, timed: Timed, times: SampleTimes | None) -> Interval | None:
    """Return the 95% interval of a run's figure. Too few samples give none, nor do requests that queue at random."""
    if not (value := figure.of(timed)) or not times or times.scenario in ("server", "replay"):
        return None
    if figure.percentile:
        return _around(value, _tail_reach(value, times.seconds[:: times.together]))
    times = _as_finished(times)
    return _around(value, _own_reach(times)) if len(times.seconds) >= MIN_BLOCKS * times.together else None


def time_against(
    figure: Figure, ours: tuple[Timed, SampleTimes | None], theirs: tuple[Timed, SampleTimes | None]
) -> tuple[float, Interval | None]:
    """Return the time that one run's figure stands for as a multiple of another's, with its 95% interval."""
    ratio = figure.time(ours[0]) / figure.time(theirs[0])
    own = [interval(figure, *run) for run in (ours, theirs)]
    if not (own[0] and own[1] and ours[1] and theirs[1]):
        return ratio, None
    if figure.percentile:
        return ratio, _around(
            ratio,
            math.hypot(*(math.log(high / low) / 2 for low, high in filter(None, own)), _between(0, 1, 1)),
        )
    like_for_like, reach = _pooled_ratio([ours[1]], [theirs[1]])
    # Where the runs timed other samples, those make a part of the ratio, and that part may be chance.
    return ratio, _around(ratio, reach + abs(math.log(ratio / like_for_like)))


def slowdown(ours: Sequence[SampleTimes], theirs: Sequence[SampleTimes]) -> tuple[float, Interval | None]:
    """Return the share by which the same work takes longer than in `theirs`, with its 95% interval."""
    ratio, reach = _pooled_ratio(ours, theirs)
    ends = _around(ratio, reach)
    return ratio - 1, (ends[0] - 1, ends[1] - 1) if ends else None


def processes(timings: Sequence[SampleTimes]) -> int:
    return sum(not one.same_process for one in timings)


def check(ours: Sequence[SampleTimes], theirs: Sequence[SampleTimes], limit: float) -> Check:
    """Return the check of --max-slowdown."""
    slower, ends = slowdown(ours, theirs)
    low, high = ends or (-math.inf, math.inf)
    counts = processes(ours), processes(theirs)
    # No timing of ours takes away the doubt about the baseline's own process, so after many, less has to do.
    missed = low > limit or (counts[0] >= MANY_PROCESSES and slower > limit and low > limit / 2)
    decided = missed or high <= limit
    spread = f" (95%: {low:+.1%} to {high:+.1%}; processes: {counts[0]} against {counts[1]})" if ends else ""
    doubt = (
        ""
        if decided
        else " That is too uncertain to tell: time more samples, or give --baseline several runs."
    )
    if missed and low <= limit:
        doubt = " After so many processes the estimate decides. For a narrower interval, give --baseline several runs."
    return Check(
        name="speed",
        status="missed" if missed else "met" if decided else "undecided",
        detail=f"The same work takes {abs(slower):.1%} {'more' if slower > 0 else 'less'} time than in the "
        f"baseline{spread}, and {100 * limit:g}% more is allowed.{doubt}",
        target=f"at most {100 * limit:g}% slower",
        margin=limit - slower,
        within_noise=low <= limit < high,
    )


def _pooled_ratio(ours: Sequence[SampleTimes], theirs: Sequence[SampleTimes]) -> tuple[float, float]:
    """Return the ratio of the geometric mean times of two sets of timings, and its reach."""
    above, reaches = np.transpose([_time_ratio(one, theirs[0]) for one in ours])
    logs = np.log(above), np.log([1, *(_time_ratio(one, theirs[0])[0] for one in theirs[1:])])
    squares = sum(len(side) * float(side.var()) for side in logs)
    inside = float(np.median(reaches)) * math.sqrt((1 / len(ours) + 1 / len(theirs)) / 2)
    between = _between(squares, processes(ours), processes(theirs))
    return math.exp(logs[0].mean() - logs[1].mean()), math.hypot(inside, between)


def _between(squares: float, ours: int, theirs: int) -> float:
    """Return the reach that is due to whole processes. The assumed spread gives way as more of them are measured."""
    freedom = ASSUMED_PROCESSES + ours + theirs - 2
    assumed = ASSUMED_PROCESSES * (_student(math.inf) * PROCESS_SPREAD) ** 2
    return math.sqrt((assumed + _student(freedom) ** 2 * squares) / freedom * (1 / ours + 1 / theirs))


def _time_ratio(ours: SampleTimes, theirs: SampleTimes) -> tuple[float, float]:
    """Return the ratio of two timings for the same work, and its reach. Equal samples are paired."""
    if ours.searched_qps and theirs.searched_qps:
        return theirs.searched_qps / ours.searched_qps, SEARCH_ERROR
    if ours.scenario in ("single-stream", "server", "replay"):  # each latency is one sample's own
        mine, other = _by_sample(ours), _by_sample(theirs)
        if len(shared := [index for index in mine if index in other]) >= len(mine) / 2:
            sizes = dict(zip(ours.indices, ours.work, strict=True))
            above, below, work = ([values[index] for index in shared] for values in (mine, other, sizes))
            return sum(above) / sum(below), _reach(above, below, 1, work)
    ours, theirs = _as_finished(ours), _as_finished(theirs)
    together = math.lcm(ours.together, theirs.together)
    ratio = sum(ours.seconds) / sum(ours.work) / (sum(theirs.seconds) / sum(theirs.work))
    if sorted(ours.indices) != sorted(theirs.indices):
        return ratio, math.hypot(*(_reach(one.seconds, one.work, one.together) for one in (ours, theirs)))
    in_step = ours.work == theirs.work and len(ours.work) >= 2 * together
    paired = _reach(ours.seconds, theirs.seconds, together, ours.work) if in_step else math.inf
    if in_step and len(ours.work) >= MIN_BLOCKS * together:
        return ratio, paired
    return ratio, min(paired, math.hypot(_own_reach(ours), _own_reach(theirs)))


def _as_finished(times: SampleTimes) -> SampleTimes:
    """Count each sample alone where a few large batches came back one by one, as a server's requests do."""
    if times.scenario != "offline" or not MAX_BLOCKS <= len(times.seconds) < MIN_BLOCKS * times.together:
        return times
    apart = np.quantile(times.seconds, 1 / 3) > max(fmean(times.seconds) / 10, MIN_GAP_S)
    return times.replace(together=1) if apart else times


def _by_sample(times: SampleTimes) -> Mapping[int, float]:
    latencies = defaultdict(list)
    for index, seconds in zip(times.indices, times.seconds, strict=True):
        latencies[index].append(seconds)
    return {index: fmean(values) for index, values in latencies.items()}


def _own_reach(times: SampleTimes) -> float:
    return _reach(times.seconds, [1] * len(times.seconds), times.together, times.work)


def _reach(
    above: Sequence[float], below: Sequence[float], together: int, sizes: Sequence[float] = ()
) -> float:
    """Return how far the logarithm of the ratio of two sums may be off, to either side.

    Neighbouring samples share a temperature and a clock speed, so blocks of them count, and not samples. A block
    ends only where the samples that finish `together` do. What the samples' `sizes` explain is not noise.
    """
    units = max(1, len(above) // together)
    count = min(MAX_BLOCKS, units)
    blocks = np.minimum(np.arange(len(above)) // together, units - 1) * count // units
    influence = np.bincount(blocks, np.divide(above, sum(above)) - np.divide(below, sum(below)))
    excess = np.bincount(blocks, np.divide(sizes, fmean(sizes)) - 1) if sizes else np.zeros(count)
    if count < MIN_BLOCKS or np.allclose(excess, 0):
        return stats.reach(influence, RISK)
    # The slope is fitted, since an engine that pads its inputs takes as long for a short one as for a long one.
    residuals = influence - excess * (influence @ excess) / (excess @ excess)
    return _student(count - 2) * math.sqrt(count / (count - 2) * (residuals @ residuals))


def _tail_reach(value: float, latencies: Sequence[float]) -> float:
    """Return the reach of the order statistic that is nearest to `value`, by the bootstrap."""
    if (count := len(latencies)) < MIN_TAIL_QUERIES:
        return math.inf
    ordered = np.sort(latencies)
    place = int(np.abs(ordered - value).argmin())
    # A resample's k-th smallest value lies at a Beta-distributed place in the sample.
    places = np.random.RandomState(0).beta(place + 1, count - place, stats.RESAMPLES) * count
    return _student(count - 1) * float(np.log(ordered[np.minimum(places.astype(int), count - 1)]).std())


def _student(freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - RISK))


def _around(value: float, reach: float) -> Interval | None:
    return (value * math.exp(-reach), value * math.exp(reach)) if reach < 10 else None


def turns(times: SampleTimes) -> list[tuple[float, list[int]]]:
    """Return the seconds and the indices of each set of samples that the system worked on at once."""
    size, count = times.together, len(times.indices)
    add = sum if times.scenario == "offline" else max
    return [
        (add(times.seconds[start : start + size]), times.indices[start : start + size])
        for start in range(0, max(count - size + 1, 1), size)
    ]


def repeats(timings: Sequence[SampleTimes]) -> Check | None:
    """Return a missed check if the repeated inputs in a run's last timing took far less time than new ones."""
    first: dict[int, float] = {}
    for times in timings:
        again = defaultdict(list)
        for seconds, indices in turns(times):
            for index in indices:
                if index in first:
                    again[index].append(seconds)
                first.setdefault(index, seconds)
    if not again:
        return None
    new = [first[index] for index in again]
    new_s = min(new) if timings[-1].scenario == "server" else median(new)  # the one that queued least
    again_s = median(map(median, again.values()))
    if new_s < CACHE_SPEED_UP * again_s + MIN_CACHE_GAIN_S:
        return None
    detail = (
        f"Repeated inputs took {again_s:.3g} s, and new ones {new_s:.3g} s, so the system remembers its results. "
        "MLPerf's rules repeat inputs: turn its cache off."
    )
    return Check(name="repeats", status="missed", detail=detail)


def drift(run: Run, timed: Sequence[Finished]) -> float | None:
    """Return the share by which the last third of a run was slower than the first, if its sizes do not explain that.

    Each late sample is set against the early one that is nearest to it in work, tokens and pixels.
    """
    timed = [line for line in timed if not line.failed]
    latencies, task = [line.latency_s or 0 for line in timed], TASKS[run.settings.workload]
    if (third := min(len(latencies) // 3, MAX_DRIFT_PAIRS)) < MIN_DRIFT_PAIRS or min(latencies) <= 0:
        return None
    own = {
        one.index: (task.work(one), math.prod(run.settings.generation.size(one)) or 1) for one in run.samples
    }
    sizes = [(*own[line.index], line.tokens or 1) for line in timed]
    seconds, logs, changes = np.log(latencies), np.log(sizes), []
    for late in range(-third, 0):
        gaps = logs[late] - logs[:third]
        # Among equals, each late sample gets an early one of its own.
        early = int((np.abs(gaps).max(axis=1) + 1e-9 * (np.arange(third) != late + third)).argmin())
        if np.abs(gaps[early]).max() <= math.log(ALIKE):
            # Size explains a part of this change, anything from none to its own ratio.
            change = seconds[late] - seconds[early]
            changes.append(change - np.clip(change, min(0, gaps[early].min()), max(0, gaps[early].max())))
    if len(changes) < MIN_DRIFT_PAIRS:
        return None
    low, share, high = np.expm1(np.quantile(changes, [0.25, 0.5, 0.75]))
    large = abs(share) > DRIFT and abs(share) * median(latencies[:third]) > MIN_DRIFT_S
    return float(share) if large and low * high > 0 else None
