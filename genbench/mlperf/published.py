"""MLPerf's results: the table that ships here, a summary_results.json, and a submission's folders."""

import csv
import json
import logging
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from genbench import gate, loadgen_log, profiles, stats
from genbench.errors import InputError, explain
from genbench.inputs.text import read_text
from genbench.names import LOADGEN_SCENARIOS, Scenario, TaskName
from genbench.records import Profile
from genbench.report.rows import UNVERIFIED, Row, generation_fields, printable
from genbench.result import Latency

log = logging.getLogger(__name__)

TABLE = Path(__file__).with_name("published.csv")
MODELS: dict[str, TaskName] = {
    "wan-2.2-t2v-a14b": "video",
    "stable-diffusion-xl": "image",
    "whisper": "speech",
}
SCENARIOS = {theirs.lower(): ours for ours, theirs in LOADGEN_SCENARIOS.items()}
SCORE_LABELS: dict[TaskName, dict[str, str]] = {
    "video": {"vbench": "vbench_score"} | {name: name for name in stats.VBENCH_DIMENSIONS},
    "image": {"clip": "clip_score", "fid": "fid_score"},
    "speech": {"word_accuracy": "accuracy"},
}
LATENCY_UNITS_S = {"Latency (s)": 1, "Latency (ms)": 1e-3}
CLIP_S = 10.91 * 3600 / 1633  # the mean length of MLPerf's packed LibriSpeech clips
WALL_POWER = "the whole system at the wall, as MLPerf measures it"

_reference = cache(lambda workload: profiles.load(workload, "reference"))


def shipped() -> list[Row]:
    def figure(cells: dict[str, str], name: str) -> Any:
        return float(cells[name]) if cells[name] else None

    with TABLE.open(encoding="utf-8", newline="") as file:
        return [
            _row(
                cells["workload"],  # type: ignore[arg-type]
                cells["scenario"],  # type: ignore[arg-type]
                {
                    name: float(cells[name])
                    for name in ("vbench", "clip", "fid", "word_accuracy")
                    if cells[name]
                },
                cells["submitter"],
                **_listing(cells["id"]),
                **{name: cells[name] or None for name in ("division", "system", "accelerator", "precision")},
                **{name: figure(cells, name) for name in ("samples_per_s", "tokens_per_s", "mean_watts")},
                accelerators=int(cells["accelerators"]),
                software=cells["software"],
                latency_s=Latency(p90_early_stopping=figure(cells, "p90_latency_s")),
            )
            for cells in csv.DictReader(file)
        ]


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


def _from_entry(entry: dict[str, Any], path: Path) -> Row:
    workload, scenario = MODELS[entry["Model"]], SCENARIOS[str(entry["Scenario"]).lower()]
    value, unit = float(entry["Performance_Result"]), entry["Performance_Units"]
    if not value > 0:
        raise ValueError("Performance_Result")
    figures: dict[str, Any]
    if scenario in ("single-stream", "multi-stream"):
        which = "p90" if scenario == "single-stream" else "p99"
        figures = {"latency_s": Latency(**{f"{which}_early_stopping": value * LATENCY_UNITS_S[unit]})}
    elif unit not in ("Samples/s", "Queries/s", "Tokens/s"):
        raise ValueError("Performance_Units")
    else:  # Whisper's rows are labelled Samples/s, and hold tokens per second
        figures = {"tokens_per_s" if workload == "speech" else "samples_per_s": value}
    if power := entry.get("Power_Result"):
        if entry.get("Power_Units") == "Watts":
            figures["mean_watts"] = float(power)
        elif entry.get("Power_Units") == "millijoules" and scenario == "single-stream":
            figures["joules_per_sample"] = float(power) / 1000
    precision = re.sub(r"[{}']", "", str(entry.get("weight_data_types") or ""))
    if workload == "video" and precision == "fp32" and str(entry.get("Platform")).endswith("_TRT"):
        precision = "fp8 (listed as fp32)"  # these submissions' own configurations say FP8
    listing = _listing(str(entry["ID"]))
    return _row(
        workload,
        scenario,
        _scores(workload, str(entry.get("Accuracy") or "")),
        str(entry["Submitter"]),
        fault="The summary lists errors in this submission." if entry.get("errors") else None,
        **listing
        | {"source": printable(path), "provenance": f"{listing['provenance']}, as this file lists it"},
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


def log_folder(folder: Path) -> Path | None:
    """Where a scenario's folder keeps its performance log, if it is one. A compliance test's is not."""
    logs = folder / "performance" / "run_1"
    return logs if (logs / loadgen_log.DETAIL).is_file() and not folder.name.startswith("TEST") else None


def from_folder(folder: Path) -> Row | None:
    """Read DIVISION/SUBMITTER/results/SYSTEM/MODEL/SCENARIO. None if it is another model's."""
    accuracy = folder / "accuracy" / "accuracy.txt"
    text = accuracy.read_text("utf-8", "replace") if accuracy.is_file() else ""
    place = folder.resolve()
    *_, division, submitter, results, platform, model, _ = [""] * 5 + [
        printable(part) for part in place.parts
    ]
    in_tree = results == "results" and division in ("closed", "open", "network")
    # Other models also report an "accuracy", so a folder outside a tree must say that it is of speech.
    hints = {"vbench_score": "video", "FID_SCORE": "image", "Word Error Rate": "speech"}
    workload: Any = MODELS.get(model) or next((name for hint, name in hints.items() if hint in text), None)
    if workload is None or (in_tree and division != "open" and model not in MODELS):
        return None
    found = loadgen_log.read(folder / "performance" / "run_1")
    system: dict[str, Any] = {}
    if in_tree:
        with suppress(InputError, ValueError, TypeError):
            system = dict(json.loads(read_text(place.parents[3] / "systems" / f"{platform}.json")))
    try:
        scenario = SCENARIOS[str(found["effective_scenario"]).lower()]
        valid = found["result_validity"] == "VALID" and found["effective_test_mode"] == "PerformanceOnly"
        per_node = system.get("accelerators_per_node")
        return _row(
            workload,
            scenario,
            _scores(workload, text),
            submitter if in_tree else printable(place.name),
            fault=None if valid else "LoadGen did not find the performance run valid.",
            kind="mlperf-folder",
            source=printable(folder),
            provenance=f"an MLPerf result folder, taken as {UNVERIFIED}",
            date=str(found.get("test_datetime", ""))[:10] or None,
            division=division if in_tree else "unknown",
            system=system.get("system_name") or (platform if in_tree else "a system that was not described"),
            accelerator=system.get("accelerator_model_name") if per_node else None,
            accelerators=None
            if per_node is None
            else int(per_node or 0) * int(system.get("number_of_nodes") or 1),
            software=system.get("framework"),
            **_logged_figures(scenario, found),
        )
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        fault = explain(error) if isinstance(error, ValidationError) else f"check {error}"
        raise InputError(f"The MLPerf result in {folder} is incomplete ({fault}). Copy it again.") from None


def _logged_figures(scenario: Scenario, found: dict[str, Any]) -> dict[str, Any]:
    def seconds(key: str) -> float | None:
        return found[key] / 1e9 if found.get(key) else None

    if scenario == "offline":
        count, rate = found["generated_samples_per_query"], found["result_samples_per_second"]
        latency = Latency()
    elif scenario == "multi-stream":
        count = found["result_query_count"] * found["effective_samples_per_query"]
        rate = found["effective_samples_per_query"] * 1e9 / found["result_mean_query_latency_ns"]
        latency = Latency(
            mean=seconds("result_mean_query_latency_ns"),
            p99_early_stopping=seconds("early_stopping_latency_ms"),
        )
    else:
        key = "completed_samples_per_sec" if scenario == "server" else "qps_without_loadgen_overhead"
        count, rate = found["result_query_count"], found[f"result_{key}"]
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
        "tokens_per_s": found.get("result_tokens_per_second"),
        "latency_s": latency,
    }


def _listing(result_id: str) -> dict[str, Any]:
    version = f"v{result_id.partition('-')[0]}"
    return {
        "kind": "published",
        "result_id": result_id,
        "source": f"mlcommons/inference_results_{version}",
        "provenance": f"MLPerf Inference {version}, result {result_id}",
        "date": f"round {version}",
    }


def _scores(workload: TaskName, text: str) -> dict[str, float]:
    found = {}
    for name, label in SCORE_LABELS[workload].items():
        if match := re.search(rf"""\b{label}['"]?\s*[:=]\s*['"]?(\d+(?:\.\d+)?)""", text, re.IGNORECASE):
            found[name] = float(match[1])
    return found


def _row(
    workload: TaskName,
    scenario: Scenario,
    scores: dict[str, float],
    submitter: str,
    fault: str | None = None,
    **fields: Any,
) -> Row:
    """The closed division fixes the model, the inputs and the settings: they are the reference profile's."""
    reference: Profile = _reference(workload)
    checks = [
        gate.threshold(name, scores.get(name), None, limits) for name, limits in reference.target.items()
    ]
    verdict = "fail" if fault else gate.verdict(checks, complete=True) if scores else "ungated"
    closed, rate, notes = fields["division"] == "closed", fields.get("samples_per_s"), []
    barred = None if closed else f"{fields['division']} division, so its settings may not be MLPerf's"
    if workload == "speech" and rate:
        fields["audio_s_per_s"] = rate * CLIP_S
    elif workload == "speech" and scenario == "offline":
        barred = barred or "only tokens/s is listed, and stacks count from 63 to 75 tokens in the same clip"
    if "word_accuracy" in scores:
        scores = scores | {"wer": 100 - scores["word_accuracy"]}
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
        workload=workload,
        model=str(reference.model),
        inputs=reference.inputs,
        generation=generation_fields(reference.generation) if closed else {},
        scenario=scenario,
        traffic={"latency_bound_s": reference.latency_bound_s} if scenario == "server" else {},
        mlperf_comparable=closed and verdict == "pass",
        verdict=verdict,
        reason=fault
        or (" ".join(check.detail for check in checks) if scores else "It has no accuracy result."),
        scores=scores,
        score_limits={
            name: [end for end in (limits.min, limits.max) if end is not None]
            for name, limits in reference.target.items()
        },
        barred=barred,
        notes=notes,
        **fields,
    )
