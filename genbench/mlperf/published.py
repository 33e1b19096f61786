"""MLPerf's results: the table that ships here, a summary_results.json, and a submission's folders."""

import csv
import json
import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from genbench import gate, loadgen_log
from genbench.errors import InputError, explain
from genbench.inputs.text import read_text
from genbench.mlperf.benchmarks import BENCHMARKS, Benchmark, with_wer
from genbench.names import LOADGEN_SCENARIOS, Scenario
from genbench.report.rows import UNVERIFIED, Row, printable, score_limits
from genbench.result import Latency

log = logging.getLogger(__name__)

TABLE = Path(__file__).with_name("published.csv")  # in the columns of a summary_results.json
LOGS = Path("performance", "run_1")
MODELS = {benchmark.name: benchmark for benchmark in BENCHMARKS.values()}
SCENARIOS = {theirs.lower(): ours for ours, theirs in LOADGEN_SCENARIOS.items()}
LATENCY_UNITS_S = {"Latency (s)": 1, "Latency (ms)": 1e-3}
MISLABELLED_FP8 = re.compile("^wan.*_TRT$")  # by model and platform: their configurations say FP8
LISTED = ", as this file lists it"
WALL_POWER = "the whole system at the wall, as MLPerf measures it"


def shipped() -> list[Row]:
    with TABLE.open(encoding="utf-8", newline="") as file:
        return [_from_entry(entry) for entry in csv.DictReader(file)]


def from_summary(path: Path) -> list[Row]:
    try:
        entries = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not JSON ({error}). Give a run folder or a summary_results.json."
        ) from None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(
            f"{path} is not MLPerf's summary_results.json. Give that, or a run folder: an estimate or a "
            "result.json without its folder is not evidence, and is never ranked."
        )
    rows = []
    for number, entry in enumerate(entries, 1):
        if str(entry.get("Model")) in MODELS:
            try:
                rows.append(_from_entry(entry, path))
            except (KeyError, TypeError, ValueError) as error:
                fault = explain(error) if isinstance(error, ValidationError) else f"check {error}"
                raise InputError(f"{path}, entry {number} cannot be read ({fault}). Correct it.") from None
    if not rows:
        raise InputError(f"{path} has no result for {', '.join(MODELS)}. Give another round's summary.")
    if len(rows) < len(entries):
        log.info("%s: passed over %d results of other models.", path, len(entries) - len(rows))
    return rows


def _from_entry(entry: dict[str, Any], path: Path | None = None) -> Row:
    benchmark, scenario = MODELS[entry["Model"]], SCENARIOS[str(entry["Scenario"]).lower()]
    value, unit = float(entry["Performance_Result"]), entry["Performance_Units"]
    if not value > 0:
        raise ValueError("Performance_Result")
    figures: dict[str, Any]
    if scenario in ("single-stream", "multi-stream"):
        which = "p90" if scenario == "single-stream" else "p99"
        figures = {"latency_s": Latency(**{f"{which}_early_stopping": value * LATENCY_UNITS_S[unit]})}
    elif unit not in ("Samples/s", "Queries/s", "Tokens/s"):
        raise ValueError("Performance_Units")
    elif benchmark.mean_clip_s:  # tokens, whatever the label; only the shipped table has the clips too
        figures = {"tokens_per_s": value, "samples_per_s": float(entry.get("Clips/s") or 0) or None}
    else:
        figures = {"samples_per_s": value}
    if power := entry.get("Power_Result"):
        if entry.get("Power_Units") == "Watts":
            figures["mean_watts"] = float(power)
        elif entry.get("Power_Units") == "millijoules" and scenario == "single-stream":
            figures["joules_per_sample"] = float(power) / 1000
    precision = re.sub(r"[{}']", "", str(entry.get("weight_data_types") or ""))
    if precision == "fp32" and MISLABELLED_FP8.search(f"{benchmark.name} {entry.get('Platform')}"):
        precision = "fp8 (listed as fp32)"
    version = f"v{str(entry['ID']).partition('-')[0]}"
    return _row(
        benchmark,
        scenario,
        str(entry.get("Accuracy") or ""),
        str(entry["Submitter"]),
        fault="The summary lists errors in this submission." if entry.get("errors") else None,
        kind="published",
        result_id=str(entry["ID"]),
        source=printable(path or f"mlcommons/inference_results_{version}"),
        provenance=f"MLPerf Inference {version}, result {entry['ID']}" + (LISTED if path else ""),
        date=f"round {version}",
        division=entry["Category"],
        system=entry["System"],
        accelerator=entry.get("Accelerator") or None,
        accelerators=int(
            entry.get("Total Accelerators") or int(entry.get("a#") or 0) * int(entry.get("Nodes") or 1)
        ),
        precision=precision or None,
        software=entry.get("Software"),
        **figures,
    )


def is_result(folder: Path) -> bool:
    """Whether this is a scenario's folder with a performance log. A compliance test's folder is not."""
    return (folder / LOGS / loadgen_log.DETAIL).is_file() and not folder.name.startswith("TEST")


def from_folder(folder: Path) -> Row | None:
    """Read DIVISION/SUBMITTER/results/SYSTEM/MODEL/SCENARIO. None if it is another model's."""
    accuracy = folder / "accuracy" / "accuracy.txt"
    text = accuracy.read_text("utf-8", "replace") if accuracy.is_file() else ""
    place = folder.resolve()
    *_, division, submitter, results, platform, model, _ = map(printable, ("",) * 5 + place.parts)
    in_tree = results == "results" and division in ("closed", "open", "network")
    # Other models also report an "accuracy", so a folder outside a tree is known by its scorer's own words.
    benchmark = MODELS.get(model) or next((one for one in MODELS.values() if one.accuracy_mark in text), None)
    if benchmark is None or (in_tree and division != "open" and model not in MODELS):
        return None
    logged = loadgen_log.read(folder / LOGS)
    system: dict[str, Any] = {}
    if in_tree:
        with suppress(InputError, ValueError, TypeError):
            system = dict(json.loads(read_text(place.parents[3] / "systems" / f"{platform}.json")))
    try:
        scenario = SCENARIOS[str(logged["effective_scenario"]).lower()]
        valid = logged["result_validity"] == "VALID" and logged["effective_test_mode"] == "PerformanceOnly"
        per_node, nodes = system.get("accelerators_per_node"), int(system.get("number_of_nodes") or 1)
        return _row(
            benchmark,
            scenario,
            text,
            submitter if in_tree else printable(place.name),
            fault=None if valid else "LoadGen did not find the performance run valid.",
            kind="mlperf-folder",
            source=printable(folder),
            provenance=f"an MLPerf result folder, taken as {UNVERIFIED}",
            date=str(logged.get("test_datetime", ""))[:10] or None,
            division=division if in_tree else "unknown",
            system=system.get("system_name") or (platform if in_tree else "a system that was not described"),
            accelerator=system.get("accelerator_model_name") if per_node else None,
            accelerators=None if per_node is None else int(per_node or 0) * nodes,
            software=system.get("framework"),
            **_logged_figures(scenario, logged),
        )
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        fault = explain(error) if isinstance(error, ValidationError) else f"check {error}"
        raise InputError(f"The MLPerf result in {folder} is incomplete ({fault}). Copy it again.") from None


def _logged_figures(scenario: Scenario, logged: dict[str, Any]) -> dict[str, Any]:
    def seconds(key: str) -> float | None:
        return logged[key] / 1e9 if logged.get(key) else None

    if scenario == "offline":
        count, rate = logged["generated_samples_per_query"], logged["result_samples_per_second"]
        latency = Latency()
    elif scenario == "multi-stream":
        count = logged["result_query_count"] * logged["effective_samples_per_query"]
        rate = logged["effective_samples_per_query"] * 1e9 / logged["result_mean_query_latency_ns"]
        latency = Latency(
            mean=seconds("result_mean_query_latency_ns"),
            p99_early_stopping=seconds("early_stopping_latency_ms"),
        )
    else:
        key = "completed_samples_per_sec" if scenario == "server" else "qps_without_loadgen_overhead"
        count, rate = logged["result_query_count"], logged[f"result_{key}"]
        latency = Latency(
            mean=seconds("result_mean_latency_ns"),
            max=seconds("result_max_latency_ns"),
            **{f"p{share}": seconds(f"result_{share}.00_percentile_latency_ns") for share in (50, 90, 99)},
            p90_early_stopping=seconds("early_stopping_latency_ss") if scenario == "single-stream" else None,
        )
    return {
        "samples": count,
        "duration_s": count / rate,
        "samples_per_s": rate,
        "tokens_per_s": logged.get("result_tokens_per_second"),
        "latency_s": latency,
    }


def _scores(benchmark: Benchmark, text: str) -> dict[str, float]:
    scores = {}
    for name, label in benchmark.score_labels.items():
        if match := re.search(rf"""\b{label}['"]?\s*[:=]\s*['"]?(\d+(?:\.\d+)?)""", text, re.IGNORECASE):
            scores[name] = float(match[1])
    return with_wer(scores)


def _row(
    benchmark: Benchmark, scenario: Scenario, accuracy: str, submitter: str, fault: str | None, **fields: Any
) -> Row:
    """The closed division fixes the model, the inputs and the settings: they are the reference profile's."""
    reference, scores = benchmark.profile, _scores(benchmark, accuracy)
    checks = [
        gate.threshold(name, scores.get(name), None, limits) for name, limits in reference.target.items()
    ]
    verdict = "fail" if fault else gate.verdict(checks, complete=True) if scores else "ungated"
    closed, rate, notes = fields["division"] == "closed", fields.get("samples_per_s"), []
    barred = None if closed else f"{fields['division']} division, so its settings may not be MLPerf's"
    if benchmark.mean_clip_s and rate:
        fields["audio_s_per_s"] = rate * benchmark.mean_clip_s
    elif benchmark.mean_clip_s and scenario == "offline":
        barred = barred or "only tokens/s is listed, and stacks count from 63 to 75 tokens in the same clip"
    if fields.get("mean_watts") and rate:
        fields["joules_per_sample"] = fields["mean_watts"] / rate
    if fields.get("mean_watts") or fields.get("joules_per_sample"):
        fields |= {"energy_scope": WALL_POWER, "energy_is_whole_system": True}
    latency = fields.get("latency_s") or Latency()
    if latency.max and latency.p50 and latency.max > 3 * latency.p50 and scenario == "single-stream":
        notes.append(f"Its slowest query took {latency.max:.3g} s, against a median of {latency.p50:.3g} s.")
    accelerator = re.sub(
        r"NVIDIA |AMD Instinct |\(R\)|[- ](SXM|PCIe|Blackwell|\d+GB).*", "", fields["accelerator"] or ""
    )
    hardware = (
        f"{fields['accelerators']} x {accelerator}" if accelerator else "CPU" * (fields["accelerators"] == 0)
    )
    return Row(
        name=f"{submitter.replace('_', ' ')} {hardware}".strip() + " (open)" * (fields["division"] == "open"),
        workload=benchmark.task,
        model=str(reference.model),
        inputs=reference.inputs,
        generation=reference.generation.model_dump(exclude_none=True) if closed else {},
        scenario=scenario,
        traffic={"latency_bound_s": reference.latency_bound_s} if scenario == "server" else {},
        mlperf_comparable=closed and verdict == "pass",
        verdict=verdict,
        reason=fault
        or (" ".join(check.detail for check in checks) if scores else "It has no accuracy result."),
        scores=scores,
        score_limits=score_limits(reference.target),
        barred=barred,
        notes=notes,
        **fields,
    )
