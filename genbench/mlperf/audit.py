"""Runs MLPerf's compliance tests with a finished run's own settings. docs/mlperf.md gives the rules."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import closing, suppress

from genbench.core import progress
from genbench.core.errors import InputError, RunError
from genbench.core.options import Options
from genbench.core.records import Sample, Traffic
from genbench.core.result import Audit, AuditName, Finding
from genbench.core.stopping import stoppable
from genbench.core.store import SCRATCH, RunFolder, content_sha256
from genbench.gate import checks as gate
from genbench.gate import derive
from genbench.hardware import machine
from genbench.mlperf import benchmarks, findings
from genbench.models.base import Family
from genbench.report import run_page
from genbench.run import attempts, driver, model_choice, resume, timing
from genbench.run.drafts import now
from genbench.run.driver import Driver
from genbench.run.loadgen import HEADROOM, OFFLINE_SLACK, Completed
from genbench.run.writer import TooManyBroken, Writer

log = logging.getLogger(__name__)

# The values of MLCommons' audit.config files.
SAMPLING_SEED = 720381539243781796
REPEATED_PLACE = 3
PERFORMANCE_MODE = 2
TEST06_SAMPLES = 100

UNTIMED_SAMPLES = 32


class _Sampler(Writer):
    """Saves all that the run saved while it was timed, so that the load is the same; and what LoadGen logs."""

    def _save(self, completed: Completed) -> None:
        self.keep = completed.logged or self.folder.run.traffic.rules != "mlperf"
        super()._save(completed)


def audit(folder: RunFolder, tests: Sequence[AuditName], options: Options) -> list[Audit]:
    """Run the tests, or else the benchmark's usual ones. Add their outcomes to the result, and return them."""
    benchmark = benchmarks.find(folder.run.settings.workload)
    tests = tests or benchmark.default_audits
    with stoppable() as shield, folder.writing():
        _check_run(folder)
        if "TEST06" in tests:
            _check_tokens(folder, benchmark)
        family = resume.prepare(folder, model_choice.user_code(options), "audit", options.workflow)
        try:
            _execute(folder, family, tests, options.sample_timeout)
        except InputError:
            raise
        except Exception as error:
            raise RunError(attempts.explain(error, folder)) from error
        finally:
            shield()
            _save_result(folder)
    return [one for name, one in folder.audits().items() if name in tests]


def _save_result(folder: RunFolder) -> None:
    """Replace the result, in an order in which a kill leaves no file that the history does not vouch for."""
    result = derive.result(folder)
    sha256 = content_sha256(result.model_dump_json())
    folder.amend_history(interim_sha256=folder.digest_of("result.json"), result_sha256=sha256)
    folder.save("result.json", result)
    folder.amend_history(interim_sha256=[])
    run_page.write(folder, result)


def _check_run(folder: RunFolder) -> None:
    """Raise InputError if an audit could say nothing about this run."""
    run, path = folder.run, folder.path
    if not run.timed:
        raise InputError(f"{path} timed nothing, so there is nothing to audit. Name a run that has timings.")
    if not run.traffic.by_loadgen:
        raise InputError(
            f"MLPerf has no {run.traffic.scenario} scenario, and no audit of one. "
            "Audit a run that was made without --traffic and --concurrency."
        )
    if len(run.timed) <= REPEATED_PLACE:
        raise InputError(f"{path} timed too few samples to audit. Time {REPEATED_PLACE + 1} or more.")
    if derive.problems(folder):
        raise InputError(
            f"{path} has failed already: some outputs are not valid. Mend that, and run it again."
        )
    lost = any(folder.damage(line) for line in folder.kept().values())
    if lost or not derive.outputs_are_made(folder, folder.history()):
        raise InputError(f"{path} is unfinished or has lost outputs. Run `genbench resume` on it first.")
    then, here = run.machine, machine.describe()
    cards = [", ".join(card.name for card in one.accelerators) or "no accelerator" for one in (then, here)]
    if not run.settings.endpoint and (then.cpu, cards[0]) != (here.cpu, cards[1]):
        raise InputError(
            f"{path} was timed on {then.cpu} with {cards[0]}, and this is {here.cpu} with {cards[1]}. "
            "Audit it on the machine that ran it."
        )


def _check_tokens(folder: RunFolder, benchmark: benchmarks.Benchmark) -> None:
    if not benchmark.eos_token_ids:
        raise InputError(f"TEST06 is for language models, not for {benchmark.task}. Leave out --test.")
    if not any(line.token_ids_sha256 for line in folder.lines()):
        raise InputError(
            f"TEST06 reads the token ids of replies, and the system of {folder.path} gave none. Time one that "
            "does, such as the reference engine or vLLM, or choose TEST01 or TEST04 with --test."
        )


def _execute(folder: RunFolder, family: Family, tests: Sequence[AuditName], timeout_s: float | None) -> None:
    """Run each test in a scratch folder, which replaces that of an earlier audit only when it is whole."""
    _announce(folder, tests)
    trials = {test: folder.part("audit", f".{test}{SCRATCH}") for test in tests}
    for trial in trials.values():
        shutil.rmtree(trial.path, ignore_errors=True)
    made: list[AuditName] = []
    try:
        with driver.started(family, timeout_s) as loaded:
            _check_server(folder, loaded)
            loaded.warm_up(list(folder.samples.values()))
            for test, trial in trials.items():
                trial.path.mkdir(parents=True)
                with suppress(TooManyBroken):
                    {"TEST01": _test01, "TEST04": _test04, "TEST06": _test06}[test](folder, trial, loaded)
                made.append(test)
    finally:  # scoring may need the model's memory, and a finished test is kept if the next is stopped
        for test in made:
            _conclude(test, folder, trials[test])
        for trial in trials.values():
            shutil.rmtree(trial.path, ignore_errors=True)


def _check_server(folder: RunFolder, loaded: Driver) -> None:
    then, current = derive.timed_startup(folder.history())[0].server, loaded.startup.server
    for name in sorted(then.keys() | current.keys()):
        if then.get(name) != current.get(name):
            raise InputError(
                f"Cannot audit {folder.path}: the server's {name} was {then.get(name, 'absent')} and is now "
                f"{current.get(name, 'absent')}. Start it as it was."
            )


def _min_samples(test: AuditName, folder: RunFolder) -> int | None:
    """Return the count that TEST04 puts in place of the whole set, in an official Offline run."""
    traffic = folder.run.traffic
    applies = (test, traffic.rules, traffic.scenario) == ("TEST04", "mlperf", "offline")
    return benchmarks.find(folder.run.settings.workload).test04_offline_samples if applies else None


def _expected_samples(test: AuditName, folder: RunFolder) -> int:
    if test == "TEST06":
        return min(TEST06_SAMPLES, len(folder.run.timed))
    if minimum := _min_samples(test, folder):
        return max(
            minimum, int(OFFLINE_SLACK * HEADROOM * derive.OFFICIAL_DURATION_S * driver.timed_rate(folder))
        )
    return derive.performance(folder).samples or 0


def _announce(folder: RunFolder, tests: Sequence[AuditName]) -> None:
    figures = derive.performance(folder)
    seconds = sum(_expected_samples(test, folder) for test in tests) / (figures.samples_per_s or 1)
    if "TEST01" in tests and not findings.has_accuracy_run(folder):
        seconds += min(UNTIMED_SAMPLES, len(folder.run.timed)) / (figures.samples_per_s or 1)
    log.info(
        "%s will take about %s once the model is loaded.",
        " and ".join(tests),
        driver.duration_in_words(seconds),
    )


def _timed(
    test: AuditName, folder: RunFolder, trial: RunFolder, loaded: Driver, pool: list[Sample], **config: int
) -> None:
    traffic, rate, logs = folder.run.traffic, driver.timed_rate(folder), trial.logs("performance")
    if minimum := _min_samples(test, folder):
        config["min_query_count"] = minimum
    if test == "TEST06" and traffic.scenario != "server":  # LoadGen logs token counts in these two alone
        traffic = Traffic(scenario="offline", rules=traffic.rules)
    with (
        progress.task(test, _expected_samples(test, folder)) as advance,
        closing(_Sampler(trial, loaded.family.task, advance, 0, begin=loaded.system.begin_timing)) as writer,
    ):
        try:
            loaded.test(pool, traffic, logs, writer, rate=rate, audit={"mode": PERFORMANCE_MODE} | config)
        except TooManyBroken:
            loaded.system.end_timing()
            raise
        loaded.system.end_timing()
    writer.check()


def _test01(folder: RunFolder, trial: RunFolder, loaded: Driver) -> None:
    pool, target = timing.timed_pool(folder), benchmarks.find(folder.run.settings.workload).sampling_target
    sampling = {"accuracy_log_rng_seed": SAMPLING_SEED, "accuracy_log_sampling_target": target}
    _timed("TEST01", folder, trial, loaded, pool, **sampling)
    if findings.has_accuracy_run(folder):
        return
    # This run scored its timed outputs, so nothing yet shows what the system makes when it is not timed.
    kept, untimed = trial.kept(), trial.part("untimed")
    samples = [sample for sample in pool if sample.index in kept][:UNTIMED_SAMPLES]
    untimed.path.mkdir()
    with (
        progress.task("Making outputs untimed", len(samples)) as advance,
        closing(Writer(untimed, loaded.family.task, advance)) as writer,
    ):
        loaded.test(
            samples, Traffic(scenario="single-stream"), untimed.logs("accuracy"), writer, accuracy=True
        )
    writer.check()


def _test04(folder: RunFolder, trial: RunFolder, loaded: Driver) -> None:
    pool = timing.timed_pool(folder)
    if "TEST04" not in benchmarks.find(folder.run.settings.workload).audits:
        # MLPerf exempts work that varies with the sample. Only a cache can make the longest one quicker.
        lines = derive.timed_lines(folder, folder.history())
        longest = max(lines, key=lambda line: (line.tokens or 0, folder.samples[line.index].seconds or 0))
        pool = [folder.samples[longest.index]] * len(pool)
    same = {
        "performance_issue_unique": 0,
        "performance_issue_same": 1,
        "performance_issue_same_index": REPEATED_PLACE,
    }
    _timed("TEST04", folder, trial, loaded, pool, **same)


def _test06(folder: RunFolder, trial: RunFolder, loaded: Driver) -> None:
    count, pool = _expected_samples("TEST06", folder), timing.timed_pool(folder)
    config = {
        "accuracy_log_rng_seed": SAMPLING_SEED,
        "accuracy_log_sampling_target": TEST06_SAMPLES,
        "min_query_count": count,
        "min_duration": 0,
        "sample_concatenate_permutation": 0,
    }
    _timed(
        "TEST06",
        folder,
        trial,
        loaded,
        pool if folder.run.traffic.rules == "mlperf" else pool[:count],
        **config,
    )


def _conclude(test: AuditName, folder: RunFolder, trial: RunFolder) -> None:
    untimed = trial.part("untimed")
    if broken := derive.problems(trial) + derive.problems(untimed):
        found = [Finding(name="sound", met=False, detail=gate.outputs(broken).detail)]
    else:
        found = findings.on_outputs(folder, trial) if test == "TEST01" else []
        found += findings.on_logs(test, folder, trial)
        if not any(finding.differing for finding in found):  # copies of what the run folder has
            for part in (trial, untimed):
                shutil.rmtree(part.outputs, ignore_errors=True)
    timing_sha256 = str(folder.history().timings[-1].loadgen_sha256)
    trial.save("audit.json", Audit(test=test, created=now(), timing_sha256=timing_sha256, findings=found))
    shutil.rmtree(place := folder.part("audit", test).path, ignore_errors=True)
    trial.path.rename(place)
