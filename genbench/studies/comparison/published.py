"""MLPerf's results: the table that ships here, a round's summary, and a submission's folders."""

import csv
import io
import json
import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from genbench.core import loadgen_log
from genbench.core.errors import InputError, explain, printable
from genbench.core.names import LOADGEN_SCENARIOS, Scenario
from genbench.core.result import Latency
from genbench.core.text import read_text
from genbench.gate import checks as gate
from genbench.mlperf.benchmarks import BENCHMARKS, Benchmark, with_wer
from genbench.studies.comparison.rows import UNVERIFIED, Row, score_limits

log = logging.getLogger(__name__)

TABLE = Path(__file__).with_name("published.csv")  # in the columns of a summary_results.json
LOGS = Path("performance", "run_1")
MODELS = {b.name: b for b in BENCHMARKS.values() if b.score_labels}
LISTED_MODELS = MODELS | {name: benchmark for benchmark in MODELS.values() for name in benchmark.other_names}
# The columns of summary.csv and summary.json, by their names in summary_results.json.
NEW_COLUMNS = {
    "Submitter": "Organization",
    "Category": "Division",
    "System": "SystemName",
    "Model": "MlperfModel",
    "Performance_Result": "Result",
    "Performance_Units": "Units",
    "Accelerator": "accelerator_model_name",
    "Total Accelerators": "total_accelerators",
    "Software": "framework",
}
SCENARIOS = {theirs.lower(): ours for ours, theirs in LOADGEN_SCENARIOS.items()}
LATENCY_UNITS_S = {"Latency (s)": 1, "Latency (ms)": 1e-3}
# By round, model and platform: their configurations say FP8.
MISLABELLED_FP8 = re.compile(r"^v6\.0 wan.*_TRT$")
WALL_POWER = "the whole system at the wall, as MLPerf measures it"


def shipped() -> list[Row]:
    with TABLE.open(encoding="utf-8", newline="") as file:
        return [_from_entry(entry) for entry in csv.DictReader(file)]


def is_summary(path: Path) -> bool:
    """Return whether to read a file as a round's summary. A wildcard may also name a CSV of prices."""
    if path.suffix.lower() == ".csv":
        with suppress(InputError):
            return NEW_COLUMNS["Model"] in read_text(path).partition("\n")[0]
    return path.suffix.lower() == ".json"


def _entries(path: Path) -> list[dict[str, Any]]:
    text = read_text(path)
    try:
        entries = (
            list(csv.DictReader(io.StringIO(text))) if path.suffix.lower() == ".csv" else json.loads(text)
        )
    except (ValueError, RecursionError, csv.Error) as error:
        kind = path.suffix[1:].upper()
        raise InputError(f"{path} is not {kind} ({error}). Give a run folder or a round's summary.") from None
    if isinstance(entries, dict) and all(map(str.isdecimal, entries)):  # summary.json, by row number
        entries = list(entries.values())
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(
            f"{path} is not the summary of an MLPerf round. Give that, or a run folder: an estimate or a "
            "result.json without its folder is not evidence, and is never ranked."
        )
    return [
        entry | {old: entry[new] for old, new in NEW_COLUMNS.items() if new in entry} for entry in entries
    ]


def from_summary(path: Path) -> list[Row]:
    entries, rows = _entries(path), []
    for number, entry in enumerate(entries, 1):
        if str(entry.get("Model")) in LISTED_MODELS:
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


def _listed_figures(entry: dict[str, Any], benchmark: Benchmark, scenario: Scenario) -> dict[str, Any]:
    value, unit = float(entry["Performance_Result"]), entry["Performance_Units"]
    if not value > 0:
        raise ValueError("Performance_Result")
    figures: dict[str, Any]
    if scenario in ("single-stream", "multi-stream"):
        tail = "p90_early_stopping" if scenario == "single-stream" else "p99_early_stopping"
        which = "mean" if _endpoints_score(entry) else tail
        figures = {"latency_s": Latency(**{which: value * LATENCY_UNITS_S[unit]})}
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
    return figures


def _endpoints_score(entry: dict[str, Any]) -> float | None:
    """Return the score of a result made with mlcommons/endpoints, which lists a bare fraction."""
    text = str(entry.get("Accuracy")).strip()
    return 100 * float(text) if re.fullmatch(r"0\.\d+", text) else None


def _from_entry(entry: dict[str, Any], path: Path | None = None) -> Row:
    benchmark, scenario = LISTED_MODELS[entry["Model"]], SCENARIOS[str(entry["Scenario"]).lower()]
    result_id = str(entry["ID"]) if entry.get("ID") else None  # v6.1 lists none
    version = "v" + str(result_id or entry["version"]).removeprefix("v").partition("-")[0]
    accuracy = str(entry.get("Accuracy") or "")
    if score := _endpoints_score(entry):
        accuracy = f"{next(iter(benchmark.score_labels.values()))}: {score:.10g}"
    precision = re.sub(r"[{}']", "", str(entry.get("weight_data_types") or ""))
    if precision == "fp32" and MISLABELLED_FP8.search(f"{version} {benchmark.name} {entry.get('Platform')}"):
        precision = "fp8 (listed as fp32)"
    count = int(entry.get("Total Accelerators") or int(entry.get("a#") or 0) * int(entry.get("Nodes") or 1))
    provenance = [
        f"MLPerf Inference {version}",
        result_id and f"result {result_id}",
        path and "as this file lists it",
    ]
    return _row(
        benchmark,
        scenario,
        accuracy,
        str(entry["Submitter"]),
        fault="The summary lists errors in this submission." if int(entry.get("errors") or 0) else None,
        kind="published",
        result_id=result_id,
        mlperf_round=version,
        source=printable(path or f"mlcommons/inference_results_{version}"),
        provenance=", ".join(part for part in provenance if part),
        date=f"round {version}",
        division=entry["Category"],
        system=entry["System"],
        accelerator=None if entry.get("Accelerator") in ("", "N/A") else entry.get("Accelerator"),
        accelerators=count,
        precision=precision or None,
        software=entry.get("Software"),
        **_listed_figures(entry, benchmark, scenario),
    )


def is_result(folder: Path) -> bool:
    """Return whether this is a scenario's folder with a performance log. A compliance test's folder is not."""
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
    """Return a gated row. The closed division fixes its model, inputs and settings as the reference profile's."""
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
    listed = fields["kind"] == "published"
    if listed and latency.mean:
        notes.append(
            "MLPerf lists its mean latency, which tends to be lower than the percentile of other rows."
        )
    if listed and verdict == "fail" and not fault:
        notes.append("MLPerf lists it, though its score is outside the threshold.")
    marks = ["open"] if fields["division"] == "open" else []
    marks += [fields["mlperf_round"]] if listed and not fields["result_id"] else []
    accelerator = re.sub(
        r"NVIDIA |AMD Instinct |\((R|TM)\)|[- ](SXM|PCIe|Blackwell|\d+GB).*", "", fields["accelerator"] or ""
    )
    hardware = (
        f"{fields['accelerators']} x {accelerator}" if accelerator else "CPU" * (fields["accelerators"] == 0)
    )
    return Row(
        name=f"{submitter.replace('_', ' ')} {hardware}".strip() + "".join(f" ({mark})" for mark in marks),
        workload=benchmark.task,
        model=str(reference.model),
        inputs=reference.inputs,
        generation=reference.generation.model_dump(exclude_none=True) if closed else {},
        scenario=scenario,
        traffic={"latency_bound_s": benchmark.rules.server_latency_s} if scenario == "server" else {},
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
