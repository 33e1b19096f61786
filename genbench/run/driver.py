"""Drives a system: loads it, warms it up, and runs a scenario's tests on it."""

import logging
import math
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean

from genbench import systems
from genbench.core import cold_start, progress
from genbench.core.history import ColdStart, Startup
from genbench.core.records import Sample, Settings, Traffic
from genbench.core.store import RunFolder
from genbench.gate import derive, failures
from genbench.hardware import machine
from genbench.models.base import WARM_UP_INDEX, Family, Output, Request
from genbench.models.variation import vary
from genbench.run import deviations, memory, pacing
from genbench.run.conversations import Conversations
from genbench.run.exchange import Library, Sink, Test
from genbench.run.loadgen import LoadGen, expected_samples
from genbench.systems.base import System, complete
from genbench.tasks.audio import SAMPLE_RATE_HZ

log = logging.getLogger(__name__)

WARM_UP_TIMEOUT_S = 6 * 3600  # nothing is known yet of how long a sample takes
MIN_TIMEOUT_S = 600
TIMEOUT_WARM_UPS = 10
CALIBRATION_S = 10
BRIEF_S = 30
MAX_SHAPES = 8  # of output that are warmed up; compiling for each takes minutes


def windows_of(sample: Sample) -> int:
    """Return how many brief requests the sample is worth."""
    return math.ceil((sample.seconds or 1) / BRIEF_S)


class Driver:
    """A system that has started, and the tests that can be run on it."""

    def __init__(self, family: Family, system: System, startup: Startup, timeout_s: float | None) -> None:
        self.family, self.system, self.startup = family, system, startup
        self.chosen_timeout_s = timeout_s
        self.timeout_s = timeout_s or WARM_UP_TIMEOUT_S
        self.warm_up_s = 0.0
        self.first_output_s = 0.0  # of the warm-up's first batch, with none of its work left out
        self.abridges = family.abridges_warm_up and not family.settings.endpoint
        self._batch_s = 0.0  # of one full batch on every replica, with none of its work left out
        self._windows = 1.0  # of BRIEF_S, in the mean sample
        self.counts_tokens = False
        rules = deviations.rules(family.settings.workload)
        self.loadgen_name = rules.name if rules else family.settings.workload
        self._spares = 0

    def spare(self, sample: Sample) -> Sample:
        """Return the sample under a new, negative index, which tells an engine that its output is not kept."""
        self._spares += 1
        return sample.for_engine().replace(index=WARM_UP_INDEX - self._spares)

    def _requests(self, samples: Sequence[Sample], brief: bool = False) -> list[Request]:
        """Return varied requests, from which a cache learns nothing about the true ones or about each other."""
        loaded: dict[int, Request] = {}
        requests = []
        for sample in samples:
            spare = sample.for_engine().replace(index=WARM_UP_INDEX) if brief and self.abridges else None
            spare = spare or self.spare(sample)
            if sample.index not in loaded:
                request = self.family.request(spare)
                first = tuple(window[: BRIEF_S * SAMPLE_RATE_HZ].copy() for window in request.audio[:1])
                loaded[sample.index] = replace(request, audio=first) if brief else request
            requests.append(vary(replace(loaded[sample.index], sample=spare), self.family.task))
        return requests

    def seconds(self, samples: Sequence[Sample], brief: bool = False) -> float:
        """Return how long the system takes for varied copies of these samples, when they arrive at once."""
        requests, began = self._requests(samples, brief), time.perf_counter()
        complete(self.system, requests, self.timeout_s)
        return time.perf_counter() - began

    def warm_up(self, samples: Sequence[Sample]) -> None:
        """Run one full batch on every replica, cut to what builds the kernels.

        Of a long clip, the first 30 s use the same kernels as all of it. A diffusion engine leaves out most of its
        passes, and gets a batch for each shape of output.
        """
        shapes = [(self.family.size(sample), *sample.media) if self.abridges else () for sample in samples]
        common, seconds = dict(Counter(shapes).most_common(MAX_SHAPES)), {}
        with progress.task("Warming up"):
            began = time.perf_counter()
            for shape in common:
                alike = [sample for sample, own in zip(samples, shapes, strict=True) if own == shape]
                outputs, took_s = self._brief_batch(alike), time.perf_counter() - began
                stages_s = sum(sum(output.stages_s.values()) for output in outputs) * self.abridges
                seconds[shape] = stages_s / self.family.settings.workers or took_s
                skipped_s = sum(output.skipped_s for output in outputs) / self.family.settings.workers
                self.first_output_s = self.first_output_s or took_s + skipped_s
            self.warm_up_s = time.perf_counter() - began
        self.counts_tokens = all(output.tokens for output in outputs)
        windows = [windows_of(sample) for sample in samples]
        self._batch_s, self._windows = fmean(seconds.values(), list(common.values())), fmean(windows)
        longest_s = max(seconds.values()) * max(windows)
        self.timeout_s = self.chosen_timeout_s or max(MIN_TIMEOUT_S, TIMEOUT_WARM_UPS * longest_s)

    def _brief_batch(self, samples: Sequence[Sample]) -> list[Output]:
        """A batch that failed under an error rate has warmed nothing up, so the next samples are tried."""
        turns = cycle(reversed(samples))
        for _ in range(failures.TRIES if self.family.settings.survives_errors else 1):
            batch = self._requests(list(islice(turns, self.system.capacity)), brief=True)
            outputs = complete(self.system, batch, self.timeout_s)
            if made := [output for output in outputs if not output.failed]:
                break
        return made or outputs

    def sample_s(self, traffic: Traffic) -> float:
        """Return the seconds that each sample adds to a run, roughly, going by the warm-up."""
        at_once = 1 if traffic.scenario == "single-stream" else traffic.concurrency or math.inf
        return self._batch_s * self._windows / min(at_once, self.system.capacity)

    def calibrate(self, samples: Sequence[Sample], at_once: int) -> float:
        """Return the samples per second, roughly, when they arrive `at_once` at a time."""
        with progress.task("Calibrating"):
            began, took, turns = time.perf_counter(), list[float](), cycle(samples)
            while not took or time.perf_counter() - began < min(CALIBRATION_S, 20 * self._batch_s):
                took.append(self.seconds(list(islice(turns, at_once))))
        return at_once / fmean(took)

    def expected_samples(self, count: int, traffic: Traffic, rate: float) -> int:
        """Return how many samples a timed test will issue from a pool of `count`."""
        if not traffic.by_loadgen:
            return count if traffic.in_turns else pacing.expected_samples(traffic, count)
        return expected_samples(Test(traffic, self.loadgen_name, Path(), rate=rate), count)

    def test(
        self,
        samples: Sequence[Sample],
        traffic: Traffic,
        logs: Path,
        sink: Sink,
        accuracy: bool = False,
        rate: float = 1.0,
        audit: Mapping[str, int] | None = None,
        varied: bool = False,
    ) -> None:
        """Run one test of a scenario. With `varied`, the system is sent varied copies of the samples."""
        # In a closed loop, LoadGen would report the time to the first token in place of the latency.
        first_tokens = traffic.scenario == "server" and "ttft" in self.family.output_task.measures
        test = Test(traffic, self.loadgen_name, logs, accuracy, self.counts_tokens, rate, audit, first_tokens)
        exchange = Conversations if traffic.in_turns else pacing.SCENARIOS.get(traffic.scenario, LoadGen)
        exchange(self.system, Library(self.family, samples, test, varied), sink, self.timeout_s).drive()


@contextmanager
def started(family: Family, timeout_s: float | None) -> Iterator[Driver]:
    system = systems.create(family)
    try:
        with progress.task("Reaching the server" if family.settings.endpoint else "Loading the model"):
            startup = system.start()
        for warning in startup.warnings:
            log.warning("%s", warning)
        for remark in startup.left_out:
            log.info("Left out: %s", remark)
        yield Driver(family, system, startup, timeout_s)
    finally:
        system.close()


@contextmanager
def warmed_up(folder: RunFolder, family: Family, timeout_s: float | None) -> Iterator[Driver]:
    """Load and warm up a run's system, with a smaller memory plan each time that memory runs out."""
    while True:
        with ExitStack() as stack:
            try:
                driver = stack.enter_context(started(family, timeout_s))
                folder.amend_last("attempts", startup=driver.startup)
                driver.warm_up([*folder.samples.values(), *folder.run.resized_samples()])
            except Exception as error:
                if not machine.is_out_of_memory(error) or not (plan := _smaller(folder, family)):
                    raise
                traceback.clear_frames(error.__traceback__)  # they hold the model's weights
            else:
                folder.amend_last("attempts", warm_up_s=driver.warm_up_s)
                folder.amend_history(cold_start=folder.history().cold_start or _cold_start(driver))
                yield driver
                return
        machine.release(plan.device)
        _adopt(folder, plan)
        family.settings = plan


def _cold_start(driver: Driver) -> ColdStart | None:
    """Return None for an endpoint, which loaded its model before the run."""
    startup, (imports_s, is_new) = driver.startup, cold_start.take()
    if startup.load_s is None:
        return None
    if startup.imports_s is not None:  # its workers are new processes, whatever this one is
        imports_s, is_new = startup.imports_s, True
    return ColdStart(
        imports_s=imports_s, load_s=startup.load_s, first_output_s=driver.first_output_s, new_process=is_new
    )


def _smaller(folder: RunFolder, family: Family) -> Settings | None:
    """Return the next plan to try. Once a run has an output or a timing, another plan would make it two experiments."""
    run, settings = folder.run, folder.run.settings
    if run.links or settings.endpoint or settings.user_engine or folder.lines() or folder.history().timings:
        return None
    processes = machine.check_processes(settings.device, settings.workers * settings.ranks)
    needs = memory.needs_of(family, run.profile)
    return memory.smaller(settings, needs, run.machine, processes, exact=run.traffic.rules == "mlperf")


def _adopt(folder: RunFolder, plan: Settings) -> None:
    """Make the plan the run's own, so that the result, `resume` and the audits all go by it."""
    run = folder.run
    old, new = (deviations.of_method(one, run.traffic, len(run.timed)) for one in (run.settings, plan))
    retried = (
        f"Memory ran out on {plan.device} with {memory.in_words(run.settings)}, so the run goes on with "
        f"{memory.in_words(plan)}."
    )
    warnings = [retried, *(remark for remark in memory.remarks(plan) if remark not in run.warnings)]
    for warning in warnings:
        log.warning("%s", warning)
    outdated = set(memory.remarks(run.settings)) - set(memory.remarks(plan))
    folder.run = run.with_stage(settings=plan).replace(
        deviations=[deviation for deviation in run.deviations if deviation not in old] + new,
        warnings=[warning for warning in run.warnings if warning not in outdated] + warnings,
    )
    folder.save("run.json", folder.run)
    folder.amend_history(run_sha256=folder.identity(), settings=folder.flat_settings())


def timed_rate(folder: RunFolder) -> float:
    """Return the rate for a test that follows the timed one: what Server was offered, else what was measured."""
    figures = derive.performance(folder)
    return figures.target_qps or figures.samples_per_s or folder.run.traffic.target_qps or 1.0


def duration_in_words(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{minutes} min" if minutes < 90 else f"{minutes // 60} h {minutes % 60} min"
