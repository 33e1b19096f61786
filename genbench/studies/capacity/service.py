"""How long one machine takes for the requests of one workload, by their size and by how many it works on at once."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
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
    cold_start_s: float | None = None  # from a new process to its first output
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
    timed = [(folder, derive.timed_lines(folder, folder.history())) for folder in folders]
    served = [one for folder, lines in timed if lines for one in _served(folder, lines)]
    if not served:
        return None
    settings = [folder.run.settings for folder, lines in timed if lines]
    workers, is_remote = max(one.workers for one in settings), any(one.endpoint for one in settings)
    names = {name for one in served for name in one.times_s}
    times = {name: np.array([one.times_s.get(name, math.nan) for one in served]) for name in names}
    known = [name for name in (*FACTORS, *TERMS) if all(name in one.sizes for one in served)]
    sizes = {name: np.array([one.sizes[name] for one in served], float) for name in known}
    levels = np.array([one.level for one in served])

    # The levels may have had samples of different sizes, so each is held against what its sizes would lead to expect.
    fitted = np.broadcast_to(_trend(sizes, times["latency"])(sizes), len(levels))
    steps = np.unique(levels)
    slow = np.array([times["latency"][levels == one].sum() / fitted[levels == one].sum() for one in steps])
    times["latency"] /= (slow / slow[0])[np.searchsorted(steps, levels)]
    slow, top = np.maximum.accumulate(slow / slow[0]), int(steps[-1])
    if any(one.batched for one in served):
        queue = Queue(workers, top, float(slow[-1] - 1) / (top - steps[0]) if len(steps) > 1 else 0)
        times["latency"] /= 1 + queue.marginal * (steps[0] - 1)
    else:
        top = int(steps[np.argmax(steps / slow >= KNEE * (steps / slow).max())]) if is_remote else top
        by_level = np.interp(np.arange(1, max(top, workers) + 1), steps, slow)
        queue = Queue(len(by_level), slowdown=tuple(by_level.tolist()))
    kept = levels <= top
    setups = [derive._setup(folder.run, folder.history()) for folder, lines in timed if lines]
    return Service(
        times_s={name: values[kept] for name, values in times.items()},
        levels=levels[kept],
        sizes={name: values[kept] for name, values in sizes.items()},
        queue=replace(queue, swap_s=max(one.load_s or 0 for one in setups)),
        workers=workers,
        error_rate=float(np.mean([bool(line.problem) for _, lines in timed for line in lines])),
        volume_per_request=float(np.mean([one.volume for one in served])),
        cold_start_s=None if is_remote else max((one.load_s or 0) + (one.warm_up_s or 0) for one in setups),
        caveats=tuple(_caveats(steps, queue, is_remote)),
    )


def _caveats(levels: np.ndarray, queue: Queue, is_remote: bool) -> Iterator[str]:
    if levels[0] > 1:
        yield (
            f"No run timed fewer than {levels[0]} requests at once, so a request on an idle machine is taken to be "
            "as slow as one of those. A single-stream run may show that fewer machines will do."
        )
    if levels[-1] == 1 < queue.servers and queue.batch == 1:
        yield f"No run kept the {queue.servers} workers busy at once, so they are taken not to slow each other."
    if levels[-1] == 1 and is_remote:
        yield (
            "The server was timed on one request at a time, so it is taken to work on one at a time. A sweep of "
            "--concurrency may show that fewer machines will do."
        )


def _served(folder: RunFolder, lines: Sequence[Finished]) -> Iterator[_Served]:
    """Yield the samples that were made, each with the time from when the machine took it up."""
    settings, scenario = folder.run.settings, folder.run.traffic.scenario
    task = TASKS[settings.workload]
    lines = sorted(lines, key=lambda line: (line.issued_s or 0, line.latency_s or 0))
    issued = np.array([line.issued_s or 0 for line in lines])
    ends = issued + [line.latency_s or 0 for line in lines]
    is_open = scenario in ("server", "replay")
    # The samples of one query go to an endpoint a batch at a time, and queries do not wait for each other.
    unqueued = settings.endpoint and scenario not in ("offline", "multi-stream")
    starts = _starts(issued, ends, len(lines) if unqueued else settings.workers * settings.batch_size)
    batched = not settings.endpoint and settings.batch_size > 1
    if batches := batched and _batches(issued, starts, ends, settings.workers, settings.batch_size):
        starts, levels = batches
    else:
        levels = _levels(starts, ends, is_open)
    for line, wait_s, level in zip(lines, starts - issued, levels, strict=True):
        if level and not line.problem:
            times = {name: seconds - wait_s * (name in FOLLOWS) for name, seconds in line.times_s.items()}
            times["latency"] = (line.latency_s or 0) - wait_s
            times = {name: max(seconds, 1e-9 * (name == "latency")) for name, seconds in times.items()}
            volume = (line.produced or task.work(folder.samples[line.index])) / task.work_per_volume
            yield _Served(times, int(level), _sizes(folder, line), volume, bool(batches))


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
    begun = _starts(*np.transpose([(issued[group].max(), ends[group].max()) for group in groups]), workers)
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


def _sizes(folder: RunFolder, line: Finished) -> dict[str, float]:
    """Return a sample's sizes, by the names that a request log has for them."""
    sample, generation = folder.samples[line.index], folder.run.settings.generation
    unit = TASKS[folder.run.settings.workload].work_unit
    sizes = {
        "audio_seconds": sample.seconds or (line.produced if unit == "audio seconds" else None),
        "pixels": math.prod(generation.size(sample)),
        "frames": generation.frames,
        "steps": generation.steps,
        "images": 1,
        "prompt_tokens": line.counts.get("prompt_tokens"),
        "output_tokens": line.tokens,
        "characters": len(sample.prompt) if unit else None,  # a picture's time does not follow its prompt
    }
    return {name: size for name, size in sizes.items() if size}
