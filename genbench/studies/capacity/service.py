"""How long one machine takes for the requests of one workload, by their size and by how many it works on at once."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from statistics import fmean
from typing import NamedTuple

import numpy as np

from genbench.core import limits
from genbench.core.history import Finished
from genbench.core.queueing import Queue
from genbench.core.store import RunFolder
from genbench.gate import derive
from genbench.tasks import TASKS

Columns = dict[str, np.ndarray]

# The sizes that multiply the work of a picture or a video, and those that each add their own time.
FACTORS = ("pixels", "frames", "steps", "images")
TERMS = ("audio_seconds", "prompt_tokens", "output_tokens", "characters")
# The measures that run from a request's arrival, and so include its wait, with the sizes that they follow.
FOLLOWS = {"ttft": ("prompt_tokens",), "first_audio": ("characters",)}
MIN_LEVEL = 4  # samples, for a load that a run reached by chance to count as measured
NEIGHBOURS = 8  # the measured samples of the nearest sizes that stand for a request, at least
SAME_END = 0.03  # of their time: outputs that end this close together were one batch
KNEE = 0.95  # of a server's best throughput. Requests beyond the load that reaches it wait their turn
VARIED = 1.2  # the largest size over the smallest, from which the time's growth with it is fitted
UNLIKE = 0.02  # the share of the traffic that may lie outside the measured sizes without a note


class Draw(NamedTuple):
    """The times of a stream of requests."""

    costs_s: np.ndarray  # each one's time alone
    chance: np.ndarray  # from 0 to 1: which of the measured samples it takes after
    expected: Columns  # by measure, what each one's size would lead to expect
    ratios: dict[str, dict[int, np.ndarray]]  # by measure and level, each measured time over the expected one

    def measure(self, name: str, levels: np.ndarray) -> np.ndarray:
        """Return each request's time without any wait, as at the next measured level from its own."""
        steps, tables = list(self.ratios[name]), list(self.ratios[name].values())
        counts = np.array([len(table) for table in tables])
        place = np.searchsorted(steps[:-1], np.arange(levels.max() + 1))
        first, count = (counts.cumsum() - counts)[place][levels], counts[place][levels]
        return self.expected[name] * np.concatenate(tables)[first + (self.chance * count).astype(int)]


@dataclass(frozen=True, eq=False)
class Service:
    """The measured samples, each with the number that the machine was working on at the time: its level."""

    times_s: (
        Columns  # by measure, without any wait; NaN where a sample has none. Latency is as if it were alone
    )
    levels: np.ndarray
    sizes: Columns = field(default_factory=dict)
    queue: Queue = field(default_factory=Queue)
    workers: int = 1  # which can each hold a model of their own
    error_rate: float = 0
    volume_per_request: float = 1  # in the task's volume_unit
    cold_start_s: float | None = None  # until a new process serves at its usual speed; None: not measured
    caveats: tuple[str, ...] = ()  # what the runs do not show

    def slowed(self, factor: float) -> "Service":
        return replace(self, times_s={name: factor * values for name, values in self.times_s.items()})

    def predicts(self, limit: str) -> bool:
        times = self.times_s.get(limits.split(limit)[0], np.array([]))
        return limit == limits.ERROR_RATE or bool(np.isfinite(times).any())

    def draw(self, sizes: Columns, count: int, measures: Iterable[str], random: np.random.Generator) -> Draw:
        """Give each request the times of a measured sample, adjusted for the difference in size."""
        chance = (
            random.permutation(count) + random.random()
        ) / count  # so that each sample has its due share
        own = {name: values for name, values in self.sizes.items() if name in sizes}
        draw = Draw(_near(own, self.times_s["latency"], sizes, chance), chance, {}, {})
        if (logged := sizes.get("service_s")) is not None and (mean_s := np.nanmean(logged)):
            np.copyto(draw.costs_s, logged * (draw.costs_s.mean() / mean_s), where=~np.isnan(logged))
        for name in measures:
            known = np.isfinite(self.times_s[name])
            times, levels = self.times_s[name][known], self.levels[known]
            followed = {size: own[size][known] for size in FOLLOWS.get(name, ()) if size in own}
            lowest = levels == levels.min()
            trend = _trend({size: values[lowest] for size, values in followed.items()}, times[lowest])
            ratios, draw.expected[name] = times / trend(followed), trend(sizes)
            draw.ratios[name] = {int(level): ratios[levels == level] for level in np.unique(levels)}
        return draw

    def doubts(self, names: Sequence[str], sizes: Columns) -> Iterator[str]:
        """Say why the runs may not speak for traffic of these sizes, under the limits of these names."""
        yield from self.caveats
        count = len(self.levels)
        needs = {name: _samples_needed(name) for name in names if name != limits.ERROR_RATE}
        if needs and count < needs[name := max(needs, key=needs.__getitem__)]:
            yield (
                f"The run is too short to speak for the {limits.subject(name)}: it timed {count:,} samples, and "
                f"may have missed the slow ones. Time {needs[name]:,} or more."
            )
        for name, values in sizes.items():
            label = name.replace("_", " ")
            if name == "service_s":
                yield "The log's own service times were used, scaled to the mean that the run measured."
            elif name not in self.sizes:
                yield f"The run did not measure the time by {label}, so the log's {label} were not used."
            else:
                low, high = self.sizes[name].min(), self.sizes[name].max()
                if (share := np.mean((values < low / VARIED) | (values > high * VARIED))) > UNLIKE:
                    span = f"{low:,.7g}" if low == high else f"{low:,.7g} to {high:,.7g}"
                    yield (
                        f"The run is unlike the traffic: it measured {span} {label}, and {share:.0%} of the "
                        f"requests lie outside that ({np.nanmin(values):,.7g} to {np.nanmax(values):,.7g}). Their "
                        "times are extrapolated. Time samples of those sizes."
                    )


def _samples_needed(limit: str) -> int:
    """Return the fewest samples of which, with 95% confidence, one lies beyond the percentile."""
    statistic = limits.split(limit)[1]
    share = {"mean": 0.8, "max": 0.99}.get(statistic) or max(0.8, float(statistic[1:]) / 100)
    return math.ceil(math.log(0.05) / math.log(share))


def _near(own: Columns, times: np.ndarray, sizes: Columns, chance: np.ndarray) -> np.ndarray:
    """Return times for these sizes, whose departures from the trend are those of the samples nearest in size."""
    if not own:
        return np.sort(times)[(chance * len(times)).astype(int)]
    trend = _trend(own, times)
    order = np.argsort(fitted := trend(own), kind="stable")
    ratios = (times / fitted)[order]
    steps, first, counts = np.unique(fitted[order], return_index=True, return_counts=True)
    width = np.maximum(counts, min(len(times), max(NEIGHBOURS, len(times) // 5)))
    first = np.clip(first - (width - counts) // 2, 0, len(times) - width)
    place = np.searchsorted((steps[1:] + steps[:-1]) / 2, expected := trend(sizes))
    expected *= ratios[first[place] + (chance * width[place]).astype(int)]
    return expected


def _trend(own: Columns, times: np.ndarray) -> Callable[[Columns], np.ndarray]:
    """Fit the times to the samples' sizes, and return the function that gives the times of other sizes.

    Above the largest measured size, the time grows in proportion to it. A factor that was not varied scales the time.
    """
    constant = [name for name in own if name in FACTORS and not _varies(own[name])]
    product = [name for name in own if name in FACTORS and name not in constant]
    groups = [[name] for name in own if name in TERMS] + [product] * bool(product)
    terms = [np.prod([own[name] for name in group], axis=0) for group in groups]
    table = np.column_stack([np.ones(len(times)), *(term / term.max() for term in terms)])
    used = np.array([True, *map(_varies, terms)])
    while (weights := np.linalg.lstsq(table * used, times)[0] * used).min() < 0:
        used[weights.argmin()] = False  # no size saves time

    def expect(sizes: Columns) -> np.ndarray:
        def filled(name: str) -> np.ndarray:
            return np.where(np.isnan(sizes[name]), own[name].mean(), sizes[name])

        varying, growth = np.array(1e-9), np.array(1.0)
        for group, term, weight in zip(groups, terms, weights[1:], strict=True):
            share = reduce(np.multiply, map(filled, group)) / term.max()
            varying, growth = varying + weight * share, np.maximum(growth, share)
        scales = (filled(name) / own[name].mean() for name in constant)
        return reduce(np.multiply, scales, varying + weights[0] * growth)

    return expect


def _varies(sizes: np.ndarray) -> bool:
    return bool(sizes.max() > VARIED * sizes.min())


class _Served(NamedTuple):
    """One timed sample, with its wait taken off."""

    times_s: dict[str, float]
    level: int
    sizes: dict[str, float]
    volume: float
    batched: bool  # it ended together with the others of its level


def measure(folders: Sequence[RunFolder]) -> Service | None:
    """Return the model of what these runs of one workload on one machine timed, or None if they timed nothing."""
    runs = {folder: lines for folder in folders if (lines := derive.timed_lines(folder, folder.history()))}
    if not (served := [one for folder, lines in runs.items() for one in _served(folder, lines)]):
        return None
    names = {name for one in served for name in one.times_s}
    times = {name: np.array([one.times_s.get(name, math.nan) for one in served]) for name in names}
    known = [name for name in (*FACTORS, *TERMS) if all(one.sizes.get(name) for one in served)]
    sizes = {name: np.array([one.sizes[name] for one in served], float) for name in known}
    levels = np.array([one.level for one in served])
    workers, is_opaque = max(one.run.settings.workers for one in runs), any(map(_is_opaque, runs))

    # The levels may have had samples of different sizes, so each is held against what its sizes would lead to expect.
    fitted = np.broadcast_to(_trend(sizes, times["latency"])(sizes), len(levels))
    steps, places = np.unique(levels, return_inverse=True)
    slow = np.bincount(places, times["latency"]) / np.bincount(places, fitted)
    times["latency"] /= (slow / slow[0])[places]
    slow, top = np.maximum.accumulate(slow / slow[0]), int(steps[-1])
    if any(one.batched for one in served):
        queue = Queue(workers, top, float(slow[-1] - 1) / max(top - 1, 1))
    else:
        top = int(steps[np.argmax(steps / slow >= KNEE * (steps / slow).max())]) if is_opaque else top
        by_level = np.interp(np.arange(1, max(top, workers) + 1), steps, slow)
        queue = Queue(len(by_level), slowdown=tuple(by_level.tolist()))
    kept = levels <= top
    loads = [
        _loading_s(one, float(np.median(times["latency"]))) for one in runs if not one.run.settings.endpoint
    ]
    return Service(
        times_s={name: values[kept] for name, values in times.items()},
        levels=levels[kept],
        sizes={name: values[kept] for name, values in sizes.items()},
        queue=replace(queue, swap_s=max((swap_s for _, swap_s in loads), default=0)),
        workers=workers,
        error_rate=fmean(bool(line.problem) for lines in runs.values() for line in lines),
        volume_per_request=fmean(one.volume for one in served),
        cold_start_s=max((start_s for start_s, _ in loads), default=None),
        caveats=tuple(_caveats(runs, steps, queue)),
    )


def _is_opaque(folder: RunFolder) -> bool:
    """Say whether the system queues in its own way, which only its times can show."""
    return bool(folder.run.settings.endpoint) or len(folder.run.stages) > 1


def _loading_s(folder: RunFolder, usual_s: float) -> tuple[float, float]:
    """Return how long a new process takes until it serves at its usual speed, and a live one to change models."""
    if cold := folder.history().cold_start:
        swap_s = cold.load_s + max(0, cold.first_output_s - usual_s)
        return cold.imports_s + swap_s, swap_s
    startup, warm_up_s = derive.timed_startup(folder.history())
    return (startup.load_s or 0) + (warm_up_s or 0), startup.load_s or 0


def _caveats(runs: Mapping[RunFolder, list[Finished]], levels: np.ndarray, queue: Queue) -> Iterator[str]:
    if levels[0] > 1:
        yield (
            f"No run timed fewer than {levels[0]} requests at once, so a request on an idle machine is taken to be "
            "as slow as one of those. A single-stream run may show that fewer machines will do."
        )
    if levels[-1] == 1 < queue.servers and queue.batch == 1:
        yield f"No run kept the {queue.servers} workers busy at once, so they are taken not to slow each other."
    if levels[-1] == 1 and any(map(_is_opaque, runs)):
        yield (
            "Only one request at a time was timed, so a machine is taken to work on one at a time. A sweep of "
            "--concurrency may show that fewer machines will do."
        )
    unordered = (
        one.run.traffic.scenario == "offline" and lines[0].turn is None for one, lines in runs.items()
    )
    if queue.servers > 1 and all(unordered):
        yield "The run did not record when each sample began, so it hides the slowest ones. Run it again."


def _served(folder: RunFolder, lines: Sequence[Finished]) -> Iterator[_Served]:
    """Yield the samples that were made, each with the time from when the machine took it up."""
    settings, traffic = folder.run.settings, folder.run.traffic
    task = TASKS[settings.workload](settings.generation)
    lines = sorted(lines, key=lambda line: (line.issued_s or 0, line.turn or 0, line.latency_s or 0))
    issued = np.array([line.issued_s or 0 for line in lines])
    ends = issued + [line.latency_s or 0 for line in lines]
    places = settings.workers * settings.batch_size
    # An endpoint is sent the samples of one query a batch at a time, and everything else at once.
    if _is_opaque(folder) and not (settings.endpoint and traffic.scenario in ("offline", "multi-stream")):
        places = max(len(lines), traffic.concurrency or 0)
    starts = _starts(issued, ends, places)
    batches = None
    if not _is_opaque(folder) and settings.batch_size > 1:
        batches = _batches(issued, starts, ends, settings.workers, settings.batch_size)
    if batches:
        starts, levels = batches
    elif traffic.concurrency:
        levels = np.full(len(lines), min(traffic.concurrency, places))
    else:
        levels = _levels(starts, ends, traffic.scenario in ("server", "replay"))
    if (traffic.concurrency or 0) > (1 if batches else places) and len(lines) > places:
        levels[:places] = 0  # they waited for requests that the journal leaves out
    for line, wait_s, level in zip(lines, starts - issued, levels, strict=True):
        if level and not line.problem:
            times = {name: max(one - wait_s * (name in FOLLOWS), 0) for name, one in line.times_s.items()}
            times["latency"] = max((line.latency_s or 0) - wait_s, 1e-9)
            sample = folder.samples[line.index]
            if traffic.arrivals:
                sample = sample.with_inputs(**traffic.arrivals[line.query or 0].inputs)
            sizes = task.sizes(sample) | line.counts | {"output_tokens": line.tokens or 0}
            if line.produced and task.work_unit == "audio seconds":
                sizes["audio_seconds"] = line.produced
            volume = (line.produced or task.work(sample)) / task.work_per_volume
            yield _Served(times, int(level), sizes, volume, bool(batches))


def _starts(issued: np.ndarray, ends: np.ndarray, places: int) -> np.ndarray:
    """Return when each job began, if they took their turns for this many places."""
    freed = np.concatenate([np.zeros(places), np.sort(ends)])[: len(ends)]
    return np.minimum(np.maximum(issued, freed), ends)


def _batches(
    issued: np.ndarray, starts: np.ndarray, ends: np.ndarray, workers: int, most: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return each job's start and the size of its batch, unless the engine takes up jobs one by one."""
    groups: list[list[int]] = []
    for job in np.argsort(ends, kind="stable"):
        last = groups[-1] if groups else []
        if 0 < len(last) < most and ends[job] - ends[last[-1]] < SAME_END * (ends[job] - starts[job]):
            last.append(job)
        else:
            groups.append([job])
    # Of the jobs that had company, most end with it.
    if sum(len(group) for group in groups if len(group) > 1) <= (_levels(starts, ends, True) > 1).sum() / 2:
        return None
    groups.sort(key=lambda group: issued[group].max())
    filled, ended = np.transpose([(issued[group].max(), ends[group].max()) for group in groups])
    begun = _starts(filled, ended, workers)
    starts, sizes = starts.copy(), np.zeros(len(ends), int)
    for group, start in zip(groups, begun, strict=True):
        starts[group], sizes[group] = start, len(group)
    return starts, sizes


def _levels(starts: np.ndarray, ends: np.ndarray, is_open: bool) -> np.ndarray:
    """Return how many jobs were in work during each. It is 0 where too few had such a level to go by."""
    order = np.argsort(moments := np.concatenate([starts, ends]), kind="stable")
    moments, working = moments[order], np.where(order < len(starts), 1, -1).cumsum()[:-1]
    area = np.concatenate([[0], (working * np.diff(moments)).cumsum()])
    if not is_open:  # the scenario held one level, and its mean keeps the throughput true
        return np.full(len(starts), max(1, int(area[-1] / np.diff(moments)[working > 0].sum() + 0.25)))
    means = (np.interp(ends, moments, area) - np.interp(starts, moments, area)) / np.maximum(
        ends - starts, 1e-9
    )
    _, groups, counts = np.unique(
        np.log2(np.maximum(means, 1)).round(), return_inverse=True, return_counts=True
    )
    levels = np.maximum(1, (np.bincount(groups, means) / counts + 0.25).astype(int))
    return np.where(counts >= min(MIN_LEVEL, counts.max()), levels, 0)[groups]
