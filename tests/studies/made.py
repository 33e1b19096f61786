"""Rows and MLPerf folders with chosen figures, so that no test depends on a clock."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
from rich.console import Console

from genbench.core import stats
from genbench.core.records import SampleTimes
from genbench.core.result import Latency
from genbench.report import terminal
from genbench.studies.comparison import decision, exports
from genbench.studies.comparison.demand import Demand
from genbench.studies.comparison.machines import Machine
from genbench.studies.comparison.ranking import Comparison
from genbench.studies.comparison.rows import Raw, Row
from genbench.studies.cost.cost import Offer
from genbench.studies.suite.plan import Suite

HOSTILE = "<script>document.title = 'ran'</script><img src=x onerror=alert(1)> & [red]a fox[/red]"
ODD = "=1+1 <b>"
RELEASED_RUNS = Path(__file__).parents[1] / "data" / "runs"
SPEECH_ACCURACY = "Word Error Rate: 2.1%, accuracy=97.9%"


def row(name, latencies=(10.0,) * 8, **changes):
    """A SingleStream video run that passed."""
    latencies = [float(value) for value in latencies]
    fields = {
        "name": name,
        "kind": "run",
        "source": f"results/{name}",
        "provenance": "your run",
        "workload": "video",
        "model": "wan",
        "inputs": "vbench",
        "generation": {"steps": 20, "width": 1280},
        "scenario": "single-stream",
        "division": "closed",
        "mlperf_comparable": False,
        "verdict": "pass",
        "reason": "It met the threshold.",
        "system": "a box",
        "accelerator": "H200",
        "accelerators": 8,
        "samples": len(latencies),
        "duration_s": sum(latencies),
        "samples_per_s": len(latencies) / sum(latencies),
        "latency_s": Latency(mean=np.mean(latencies), p90=stats.percentile(latencies, 0.9)),
        "raw": Raw(
            times=SampleTimes(
                scenario="single-stream",
                load={},
                indices=list(range(len(latencies))),
                seconds=latencies,
                work=[1] * len(latencies),
                together=1,
            )
        ),
    }
    return Row(**fields | changes)


def offer(system="a", price=12.0, **changes):
    stated = {"price_per_hour": price, "unit": "system-hour", "currency": "USD", "date": "2026-03-01"}
    return Offer(system=system, **stated | changes)


def standings(*rows, **options):
    return {entry.row.name: entry for entry in Comparison(rows, **options).entries}


def as_csv(comparison):
    return exports.Findings("", [], {}, list(map(exports.line, comparison.entries))).as_csv()


def on_screen(blocks, width=200):
    """What a terminal of that width shows, with single spaces."""
    screen = Console(file=io.StringIO(), width=width, force_terminal=True, color_system=None)
    terminal.show(blocks, screen)
    return " ".join(screen.file.getvalue().split())


def workload(suite, name, seconds, wobble=0.0, **changes):
    """A suite's run whose samples take that long on average, give or take that share."""
    made = row(f"{suite}/{name}", [seconds * (1 + wobble * (-1) ** n) for n in range(8)], suite=suite)
    latency = made.latency_s.model_copy(update={"p99": seconds * (1 + wobble)})
    return made.model_copy(update={"latency_s": latency} | changes)


def decided(rows, offers, plan, others=(), **options):
    """The decision between the suites of these rows. `plan` has the fields of each workload."""
    demands = [Demand(**{"task": "video"} | fields) for fields in plan]
    suites = [
        Machine(
            name,
            f"results/{name}",
            {one.name.split("/")[1]: one for one in rows if one.suite == name},
            demands,
        )
        for name in dict.fromkeys(one.suite for one in rows)
    ]
    return decision.decide(suites, [*rows, *others], demands, offers, **options)


def suite_folder(folder, plan, **runs):
    """A suite of copies of these runs. A workload of the plan that has none was never begun."""
    folder.mkdir(parents=True)
    record = Suite(created="2026-03-01T12:00:00", command="genbench suite", planned=plan, workloads=plan)
    (folder / "suite.json").write_text(record.model_dump_json())
    for name, source in runs.items():
        shutil.copytree(source, folder / name)
    return folder


def mlperf_folder(folder, samples, seconds, accuracy="{'vbench_score': 70.5}", **logged):
    """An Offline result."""
    values = {
        "effective_scenario": "Offline",
        "effective_test_mode": "PerformanceOnly",
        "result_validity": "VALID",
        "generated_samples_per_query": samples,
        "result_samples_per_second": samples / seconds,
    }
    lines = [
        f":::MLLOG {json.dumps({'key': key, 'value': value})}" for key, value in (values | logged).items()
    ]
    (logs := folder / "performance" / "run_1").mkdir(parents=True)
    (logs / "mlperf_log_detail.txt").write_text("\n".join(lines))
    (folder / "accuracy").mkdir()
    (folder / "accuracy" / "accuracy.txt").write_text(accuracy)
    return folder


def history(source, root, score="vbench"):
    """Twenty daily copies of a run, named against their order. Speed, quality and memory each step once."""
    random = np.random.RandomState(0)
    for day in range(20):
        folder = shutil.copytree(source, root / str(100 - day))
        run, result = (json.loads((folder / name).read_text()) for name in ("run.json", "result.json"))
        run["created"] = f"2026-03-{day + 1:02}T12:00:00"
        if day >= 10:
            run["machine"]["libraries"]["torch"] = "99.0"
        result["labels"] = {"commit": f"<c{day}>"}
        result["performance"]["latency_s"]["mean"] = random.lognormal(0, 0.02) * (
            90 if day == 4 else 15 if day >= 10 else 10
        )
        result["accuracy"]["scores"] = {score: 60 if day >= 13 else 70}
        result["setup"] |= {"peak_host_bytes": 10**9 * (1 if day >= 15 else 2), "peak_device_bytes": None}
        (folder / "run.json").write_text(json.dumps(run))
        (folder / "result.json").write_text(json.dumps(result))
    return root
