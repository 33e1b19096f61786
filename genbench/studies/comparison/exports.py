"""Findings as a page, JSON and CSV, and the files that hold them."""

import csv
import io
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from genbench.core.errors import InputError
from genbench.core.records import FORMAT_VERSION
from genbench.core.store import nearest_existing
from genbench.metrics import METRICS
from genbench.report import pages
from genbench.report.blocks import Block
from genbench.studies.comparison import report
from genbench.studies.comparison.decision import Decision
from genbench.studies.comparison.machines import PRIVATE
from genbench.studies.comparison.ranking import Comparison, Entry
from genbench.studies.suite.plan import RECORD

FORMATS = (".html", ".csv", ".json")
FORMULA_SIGNS = ("=", "+", "-", "@")
# Spreadsheets refer to columns by position, so a new one goes at the end.
FIRST_SCORES = ("vbench", "clip", "fid", "wer", "word_accuracy")
LATENCIES = ("mean", "p90", "p90_early_stopping")
EVIDENCE = (
    *("workload", "model", "inputs", "scenario", "division", "precision", "engine", "system", "accelerator"),
    *("accelerators", "software", "source", "result_id", "provenance", "date"),
)


@dataclass(frozen=True)
class Findings:
    """What a comparison or a trend found, for people, for scripts and for spreadsheets."""

    title: str
    blocks: Sequence[Block]
    fields: Mapping[str, Any]
    lines: Sequence[Mapping[str, Any]]

    def as_json(self) -> str:
        return json.dumps(
            {"format_version": FORMAT_VERSION, **self.fields}, indent=2, default=to_jsonable_python
        )

    def as_csv(self) -> str:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(dict.fromkeys(name for line in self.lines for name in line)))
        writer.writeheader()
        writer.writerows({name: _inert(cell) for name, cell in line.items()} for line in self.lines)
        return text.getvalue()

    def save(self, target: Path) -> None:
        """Write the form that the file's suffix names."""
        export = {".csv": self.as_csv, ".json": self.as_json}.get(target.suffix.lower())
        pages.save(target, export() if export else pages.document(self.title, self.blocks))


def targets(output: Path, read: Sequence[Path]) -> list[Path]:
    """Return the files that --output names. Refuse any that cannot be written, or that is evidence or is `read`."""
    one_file = output.suffix.lower() in FORMATS and not output.is_dir()
    files = [output] if one_file else [output / f"comparison{suffix}" for suffix in FORMATS]
    for file in files:
        is_evidence = file.name == RECORD or (
            (file.parent / "run.json").exists() and file.stem != "comparison"
        )
        if file.exists() and (is_evidence or file.is_dir() or file.resolve() in map(Path.resolve, read)):
            raise InputError(f"--output would overwrite {file}. Name another file or folder.")
        if not (base := nearest_existing(file.parent)).is_dir() or not os.access(base, os.W_OK | os.X_OK):
            raise InputError(f"Cannot write {file}: {base} is not a writable folder. Name another --output.")
    return files


def fields(
    comparison: Comparison, decision: Decision | None, daily_volume: float | None = None
) -> dict[str, Any]:
    """Return the fields of a comparison's JSON."""
    named: dict[str, Any] = {"daily_volume": daily_volume}
    if decision:
        machines = [
            {key: one for key, one in vars(each).items() if key not in PRIVATE} for each in decision.machines
        ]
        named["decision"] = vars(decision) | {"machines": machines}
    rows = [entry.row.model_dump() | vars(entry) for entry in comparison.entries]
    return named | {"rows": [{key: one for key, one in row.items() if key != "row"} for row in rows]}


def _inert(cell: Any) -> Any:
    """Mark text that begins like a formula with an apostrophe, so that a spreadsheet does not run it."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(FORMULA_SIGNS) else cell


def line(entry: Entry) -> dict[str, Any]:
    """Return a row's cells in the CSV."""
    row, gap, quote = entry.row, entry.time_against_best, entry.costs[0] if entry.costs else None

    def ends(name: str, interval: tuple[float, float] | None) -> dict[str, float | None]:
        return dict(zip((f"{name}_low", f"{name}_high"), interval or (None, None), strict=True))

    def named(record: object, *names: str) -> dict[str, Any]:
        return {name: getattr(record, name) for name in names}

    return {
        "name": row.name,
        **named(entry, "group", "rank"),
        "verdict": row.verdict,
        **named(entry, "metric", "value", "unit"),
        **ends("value", entry.interval),
        "time_against_best": gap and gap.value,
        **ends("time_against_best", gap.interval if gap else None),
        "is_noise": gap and gap.is_noise,
        **named(row, "samples", "samples_per_s", "tokens_per_s", "audio_s_per_s"),
        **{f"{name}_latency_s": getattr(row.latency_s, name) for name in LATENCIES},
        **named(entry, "derived_samples_per_s_per_accelerator"),
        **{name: row.scores.get(name) for name in FIRST_SCORES},
        "score_note": row.score_note,
        "cost": quote and ("incomplete" if quote.amount is None else quote.amount),
        "currency": quote and quote.currency,
        "cost_per": quote and quote.per,
        "cost_of_timed_phase": quote and quote.timed_phase,
        "offer": quote and quote.offer and report.terms(quote.offer),
        "machines_needed": entry.machines_needed,
        "cost_per_day": quote and quote.per_day,
        "buy_or_rent": report.buy_or_rent(entry.break_even),
        **named(row, "joules_per_sample", "mean_watts", "energy_scope", *EVIDENCE),
        "remarks": " ".join(report.remarks(entry)),
        "checkable": row.checkable,
        "tolerances": report.tolerances(row),
        "unbeaten_on": " ".join(entry.unbeaten_on),
        "suite": row.suite,
        **{name: row.scores.get(name) for name in METRICS if name not in FIRST_SCORES},
        "unknown_settings": " ".join(row.unknown_settings),
        **{
            f"{statistic}_{name}_s": getattr(times, statistic)
            for name, times in row.times_s.items()
            for statistic in ("p50", "p99")
        },
    }
