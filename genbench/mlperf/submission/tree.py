"""Writes a submission tree: LoadGen's logs as they are, and the files that MLCommons' scripts would add."""

import json
import logging
import shutil
import tempfile
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from genbench.core import loadgen_log
from genbench.core.assets import digest
from genbench.core.errors import InputError
from genbench.core.masking import mask, masked
from genbench.core.names import LOADGEN_SCENARIOS
from genbench.core.result import Audit
from genbench.mlperf.benchmarks import reduced_dtypes, with_wer
from genbench.mlperf.submission import system
from genbench.mlperf.submission.entries import Division, Entry, admit, safe_name
from genbench.mlperf.submission.system import DRY_RUN
from genbench.tasks import embedded

log = logging.getLogger(__name__)

VIEWABLE_BYTES = 4096  # of each end of an accuracy log
TEST06_LABELS = {"first_token": "First token", "eos": "EOS", "length": "Sample length"}
SOURCE_NOTE = "These results were made with genbench. The README.md beside each gives its command.\n"
DIGEST_NOTE = (
    "Each response is the whole output in host memory. The accuracy logs hold its SHA-256, which is computed "
    "after the sample's clock has stopped. The outputs are in the run folder, where `genbench verify` checks "
    "them against those digests."
)


@dataclass(frozen=True)
class Placed:
    """An entry with its system's description, which decides its place in the tree."""

    entry: Entry
    fields: system.Fields

    @property
    def submitter(self) -> Path:
        return Path(self.entry.division, self.fields["submitter"])

    @property
    def system(self) -> str:
        return f"{safe_name(self.fields['system_name'])}_{safe_name(self.fields['system_type'])}"

    @property
    def path(self) -> Path:
        return self.submitter / "results" / self.system / self.entry.model / self.entry.scenario


def export(
    runs: Sequence[Path], output: Path, answers: Path | None, division: Division | None
) -> list[Placed]:
    """Write the runs as a tree, which appears whole or not at all. `answers` is the user's --system file."""
    if not runs:
        raise InputError("Name the run folders to export.")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{output} exists already. Remove it, or name another --output.")
    given = system.read(answers) if answers else {}
    entries = [admit(path, division) for path in runs]
    placed = [Placed(entry, system.describe(entry, given, entries)) for entry in entries]
    _check_apart(placed)
    output = output.resolve()
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=output.parent) as scratch:
        _write(placed, root := Path(scratch, "tree"))
        output.mkdir(exist_ok=True)
        for part in root.iterdir():
            shutil.move(part, output)
    for caveat in _caveats(placed):
        log.warning("%s", caveat)
    unanswered = {
        name: example
        for entry in entries
        for name, example in system.questions(entry).items()
        if name not in system.answers(entry, given)
    }
    if unanswered:
        form = answers or output.with_name(f"{output.name}-system.toml")
        if not form.exists():
            _write_text(form, system.template(unanswered))
        log.warning(
            "The system description lacks %s. Add them to %s, remove the tree, and export again with --system.",
            ", ".join(unanswered),
            form,
        )
    return placed


def _check_apart(placed: Sequence[Placed]) -> None:
    for place, one in enumerate(placed):
        for other in placed[:place]:
            names = f"{other.entry.folder.path} and {one.entry.folder.path}"
            if one.path == other.path:
                raise InputError(
                    f"{names} are both {one.entry.model} in {one.entry.scenario} on one system. Export one of them."
                )
            if (one.submitter, one.system) == (other.submitter, other.system) and one.fields != other.fields:
                field = next(name for name in one.fields if one.fields[name] != other.fields.get(name))
                raise InputError(f"{names} have one system name but differ in {field}. Export them apart.")


def _write(placed: Sequence[Placed], root: Path) -> None:
    mapping = {one.entry.model: one.entry.benchmark.name for one in placed if one.entry.division == "open"}
    for one in placed:
        entry, submitter = one.entry, root / one.submitter
        _write_run(entry, root / one.path)
        _write_json(submitter / "systems" / f"{one.system}.json", one.fields)
        _write_text(submitter / "src" / entry.model / "README.md", SOURCE_NOTE)
        if entry.dry_run:
            _write_text(submitter / "DRY-RUN.md", f"{DRY_RUN} That holds for every model named *-dry-run.\n")
        if entry.division == "open":
            _write_json(submitter / "model_mapping.json", mapping)


def _caveats(placed: Sequence[Placed]) -> Iterator[str]:
    for one in placed:
        entry = one.entry
        if caveats := list(entry.caveats()):
            yield f"{entry.folder.path} {'. It '.join(caveats)}."
        needed = entry.benchmark.system_types.get(one.fields["system_type"], ())
        ran = {other.entry.result.scenario for other in placed if other.path.parent == one.path.parent}
        missing = [LOADGEN_SCENARIOS[scenario] for scenario in needed if scenario not in ran]
        if entry.division == "closed" and missing:
            yield (
                f"The closed division takes {entry.folder.path} only beside a run in {' and one in '.join(missing)}. "
                "Export them together."
            )


def _write_run(entry: Entry, place: Path) -> None:
    folder, run = entry.folder, entry.folder.run
    _copy_logs(folder.logs("performance"), place / "performance" / "run_1")
    shutil.copyfile(folder.logs("performance") / loadgen_log.USER_CONF, place / loadgen_log.USER_CONF)
    _write_json(place / "measurements.json", _measurements(entry))
    _write_text(place / "README.md", _readme(entry))
    if run.scored:
        _copy_logs(folder.logs("accuracy"), place / "accuracy")
        scores = _score_line(entry, entry.result.accuracy.scores or {})
        _accuracy(folder.logs("accuracy"), place / "accuracy", scores)
        if entry.benchmark.reviewed_samples:
            _videos(entry, place / "accuracy" / "videos")
    for test, audit in folder.audits().items():
        if entry.division == "closed" and test in entry.benchmark.audits:
            _compliance(entry, audit, place / test)


def _write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(errors="replace"))


def _write_json(path: Path, fields: Mapping[str, object]) -> None:
    _write_text(path, json.dumps(masked(dict(fields)), indent=4) + "\n")


def _copy_logs(logs: Path, place: Path) -> None:
    place.mkdir(parents=True)
    for name in (loadgen_log.SUMMARY, loadgen_log.DETAIL):
        shutil.copyfile(logs / name, place / name)


def _score_line(entry: Entry, scores: Mapping[str, float]) -> str:
    """Format the scores without rounding, so that a score at its limit stays on its side."""
    count = entry.result.accuracy.samples or 0
    sums = {f"{name}_sum": score * count for name, score in scores.items()}
    return entry.benchmark.accuracy_line.format_map(with_wer(scores) | sums | {"samples": count}) + "\n"


def _accuracy(logs: Path, place: Path, scores: str) -> None:
    """Write the scores, the digest of the whole accuracy log, and only the two ends of that log."""
    _write_text(place / "accuracy.txt", f"{scores}\nhash={digest(logs / loadgen_log.ACCURACY)}\n")
    whole = (logs / loadgen_log.ACCURACY).read_bytes()
    ends = b"\n\n...\n\n".join((whole[:VIEWABLE_BYTES], whole[-VIEWABLE_BYTES:]))
    (place / loadgen_log.ACCURACY).write_bytes(min(whole, ends, key=len))


def _videos(entry: Entry, place: Path) -> None:
    folder, kept = entry.folder, entry.folder.kept()
    indices = [index for index in entry.benchmark.reviewed_samples if index in kept]
    captions = (f"{index}  {' '.join(folder.samples[index].prompt.split())}\n" for index in indices)
    _write_text(place / "captions.txt", "".join(captions))
    for index in indices:
        embedded.copy(folder.output(kept[index]), place / f"{index}.mp4")


def _compliance(entry: Entry, audit: Audit, place: Path) -> None:
    logs = entry.folder.part("audit", audit.test).logs("performance")
    findings = {finding.name: finding for finding in audit.findings}
    if audit.test == "TEST06":
        lines = [
            f"{label} check pass: {findings[name].met if name in findings else 'Skipped'}\n"
            for name, label in TEST06_LABELS.items()
        ]
        _write_text(place / "verify_accuracy.txt", "".join([*lines, "TEST06 verification complete\n"]))
        _accuracy(logs, place / "accuracy", "")
        return
    _copy_logs(logs, place / "performance" / "run_1")
    _write_text(place / "verify_performance.txt", _outcome(findings["speed"].detail, findings["speed"].met))
    if audit.test == "TEST04":
        return
    outputs = findings["scored"]
    _write_text(place / "verify_accuracy.txt", _outcome(outputs.detail, outputs.differing == 0))
    _accuracy(logs, place / "accuracy", "")
    if outputs.differing:  # MLPerf then compares the scores of the two sets
        for side, name in enumerate(("baseline", "compliance")):
            scores = {score: pair[side] for score, pair in outputs.scores.items()}
            _write_text(place / "accuracy" / f"{name}_accuracy.txt", _score_line(entry, scores))


def _outcome(detail: str, met: bool) -> str:
    return f"Checked by genbench audit.\n{detail}\nTEST {'PASS' if met else 'FAIL'}\n"


def _measurements(entry: Entry) -> dict[str, str]:
    settings, optimisations = entry.folder.run.settings, entry.result.setup.optimisations
    model = settings.model_name
    # A folder's path would give away the layout of the user's disk.
    weights = (
        Path(model).name if Path(model).is_absolute() else "@".join(filter(None, (model, settings.revision)))
    )
    unknown = "decided by the server" if settings.endpoint else "decided by the engine" * settings.user_engine
    return {
        "input_data_types": entry.benchmark.input_type,
        "retraining": "no" if entry.model == entry.benchmark.name or entry.dry_run else "not by genbench",
        "starting_weights_filename": DRY_RUN if entry.dry_run else weights,
        "weight_data_types": unknown
        or " ".join(dict.fromkeys([*reduced_dtypes(optimisations), settings.dtype])),
        "weight_transformations": unknown or ", ".join(optimisations) or "none",
    }


def _verbatim(lines: Iterable[str]) -> str:
    """Return an indented block, in which Markdown leaves the user's words alone."""
    return textwrap.indent("\n".join(" ".join(line.split()) for line in lines), "    ")


def _readme(entry: Entry) -> str:
    run, result = entry.folder.run, entry.result
    parts = [
        f"# {entry.model}, {entry.scenario}",
        *([f"**{DRY_RUN}**"] if entry.dry_run else []),
        "Made with genbench, by this command:",
        _verbatim([mask(run.command)]),
        f"genbench's verdict is `{result.verdict}`:",
        _verbatim(result.reasons),
        "How the run differs from the reference implementation:",
        _verbatim(result.deviations or ["in no way"]),
        "The accuracy logs hold each reply's token ids as int32. Give evaluation.py `--dtype int32`."
        if entry.logs_token_ids
        else DIGEST_NOTE,
    ]
    return "\n\n".join(parts) + "\n"
