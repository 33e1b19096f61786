"""The paths that a user names, read into rows."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from genbench.core.errors import InputError, printable
from genbench.core.store import RunFolder
from genbench.studies.comparison import peers, published
from genbench.studies.comparison.rows import Row, from_run, tidy
from genbench.studies.suite.plan import RECORD, is_suite, read_suite

log = logging.getLogger(__name__)

MAX_DEPTH = 8  # from above the rounds' repositories down to a scenario's folder


def read(paths: Sequence[Path], published_filter: Sequence[str] | None = None) -> list[Row]:
    """Read each path. A filter, even an empty one, adds the shipped results that it selects."""
    rows: list[Row] = []
    seen: set[Path] = set()
    empty: list[Path] = []
    for path in paths:
        places = _runs_and_results(path)
        fresh = [place for place in places if place.resolve() not in seen]
        seen.update(place.resolve() for place in places)
        new_rows = [row for place in fresh for row in _read(place)]
        if not new_rows and fresh == places and not is_suite(path):
            empty.append(path)
        rows += new_rows
    if empty and not rows:
        raise InputError(
            f"{empty[0]} holds no run (a run.json) and no MLPerf result for {', '.join(published.MODELS)} "
            "(a performance/run_1/mlperf_log_detail.txt, or a round's summary). Name a folder that does."
        )
    # `compare results/*` also names the baselines, and the folder that the last comparison was written to.
    if passed_over := [str(path) for path in empty if not (path / "comparison.json").is_file()]:
        log.warning("Passed over, for holding no result: %s.", ", ".join(passed_over))
    rows = _with_sweeps(_named_by_suite(rows, suite_folders(paths)))
    if published_filter is not None:
        rows += _published_beside(rows, _select(published.shipped(), published_filter))
    if not rows:
        raise InputError("There is nothing to compare. Name run folders, or pass --published.")
    return peers.with_assumed_settings(_named_apart(_one_name_for_equal_content(rows)))


def run_folders(paths: Sequence[Path]) -> list[Path]:
    """Return the run folders at or under these paths, each once."""
    places = {place.resolve(): place for path in paths for place in _runs_and_results(path)}
    return [place for place in places.values() if (place / "run.json").is_file()]


def suite_folders(paths: Sequence[Path]) -> dict[str, Path]:
    """Return the suites at or under these paths, by their folders' names, or their paths where two are equal."""
    places = {place.resolve(): place for path in paths for place in _places(path) if is_suite(place)}
    counts = Counter(tidy(real.name) for real in places)
    return {
        printable(real.name if counts[tidy(real.name)] == 1 else place): place
        for real, place in places.items()
    }


def _workload_folders(suite: Path) -> list[Path]:
    folders = (suite / workload.name for workload in read_suite(suite).workloads)
    return [folder for folder in folders if (folder / "run.json").is_file()]


def _runs_and_results(path: Path) -> list[Path]:
    return [
        one for place in _places(path) for one in (_workload_folders(place) if is_suite(place) else [place])
    ]


def _named_by_suite(rows: Sequence[Row], suites: Mapping[str, Path]) -> list[Row]:
    owners = {
        one.resolve(): (name, one) for name, suite in suites.items() for one in _workload_folders(suite)
    }
    named = []
    for row in rows:
        if row.raw.folder and row.raw.folder.resolve() in owners:
            name, folder = owners[row.raw.folder.resolve()]
            raw = row.raw.model_copy(update={"folder": folder})
            row = row.model_copy(update={"name": f"{name}/{folder.name}", "suite": name, "raw": raw})
        named.append(row)
    return named


def _with_sweeps(rows: Sequence[Row]) -> list[Row]:
    """Give each point of a sweep the name of the sweep's folder, or its path where two are equal."""
    parents = [row.raw.folder.resolve().parent if row.raw.folder else None for row in rows]
    sweeps = {parent for parent in parents if parent and (parent / "sweep.html").is_file()}
    counts = Counter(tidy(sweep.name) for sweep in sweeps)
    names = {sweep: printable(sweep.name if counts[tidy(sweep.name)] == 1 else sweep) for sweep in sweeps}
    return [
        row.replace(sweep=names[parent]) if parent in names else row
        for row, parent in zip(rows, parents, strict=True)
    ]


def _places(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path} does not exist. Name a run folder, as a run prints it when it ends.")
    if path.is_file() and ((path.parent / "run.json").is_file() or path.name == RECORD):
        return [path.parent]
    return list(_results_under(path)) if path.is_dir() else [path] * published.is_summary(path)


def _select(rows: Sequence[Row], terms: Sequence[str]) -> list[Row]:
    """Return the rows that match each kind of term that is given. Terms of one kind are alternatives."""
    selected: dict[str, set[int]] = {}
    for term in terms:
        matches = {place: kind for place, row in enumerate(rows) if (kind := _matches(term, row))}
        if not matches:
            rounds = sorted({str(row.mlperf_round) for row in rows})
            raise InputError(
                f"--published {term}: there is no such path, and no published result has that ID, round or "
                f"accelerator. Give an ID such as {rows[0].result_id}, a round ({', '.join(rounds)}) or an "
                "accelerator such as H200. `genbench compare --published` lists them all."
            )
        for place, kind in matches.items():
            selected.setdefault(kind, set()).add(place)
    return [row for place, row in enumerate(rows) if all(place in places for places in selected.values())]


def _matches(term: str, row: Row) -> str | None:
    """Return the field of the row that the term names, if there is one."""

    def words(text: str) -> set[str]:
        counted = re.sub(r"^(\d+) ?[x\xd7]", r"\1x ", text.casefold())
        return set(re.findall(r"[a-z0-9]+", counted))

    number = term.casefold().removeprefix("v")
    if number == row.result_id:
        return "result_id"
    if f"v{number}" == row.mlperf_round:
        return "mlperf_round"
    return "accelerator" if set() < words(term) <= words(row.hardware if row.accelerator else "CPU") else None


def _published_beside(rows: Sequence[Row], shipped: Sequence[Row]) -> list[Row]:
    """Return the shipped rows of these rows' workloads: in the same scenario, where MLPerf has any.

    A suite gets every scenario, since a row of any may stand in for a machine.
    """

    def identity(row: Row) -> tuple[object, ...]:
        return row.result_id or (row.name, row.system), row.workload, row.scenario

    wanted = {(row.workload, row.scenario) for row in rows} & {
        (row.workload, row.scenario) for row in shipped
    }
    unmatched = {row.workload for row in rows or shipped} - {workload for workload, _ in wanted}
    unmatched |= {row.workload for row in rows if row.suite}
    related = [row for row in shipped if (row.workload, row.scenario) in wanted or row.workload in unmatched]
    if not related:
        log.warning("No published result%s matches all of --published.", " of these tasks" if rows else "")
    listed = set(map(identity, rows))
    return [row for row in related if identity(row) not in listed]


def _results_under(folder: Path, depth: int = 0) -> Iterator[Path]:
    if (folder / "run.json").is_file() or is_suite(folder) or published.is_result(folder):
        yield folder
    elif depth < MAX_DEPTH and os.access(folder, os.R_OK | os.X_OK):
        for child in sorted(folder.iterdir()):
            if child.is_dir() and not child.name.startswith(".") and not (depth and child.is_symlink()):
                yield from _results_under(child, depth + 1)


def _read(place: Path) -> list[Row]:
    if not place.is_dir():
        return published.from_summary(place)
    if (place / "run.json").is_file():
        return [from_run(RunFolder(place))]
    return [row] if (row := published.from_folder(place)) else []


def _one_name_for_equal_content(rows: Sequence[Row]) -> list[Row]:
    """Give equal weights or prompts one name, since they lie at different paths on different machines."""
    names: dict[tuple[str, str], str] = {}
    for row in sorted(rows, key=lambda row: row.division):  # a closed run has MLPerf's names for them
        for field, digest in row.raw.hashes.items():
            names.setdefault((field, digest), getattr(row, field))
    return [row.model_copy(update={key[0]: names[key] for key in row.raw.hashes.items()}) for row in rows]


def _named_apart(rows: list[Row]) -> list[Row]:
    """Lengthen equal names: those of runs everywhere, since prices go by name, and others' within a table."""

    def key(row: Row) -> tuple[str, ...]:
        return (row.name,) if row.kind == "run" else (row.name, row.workload, row.scenario)

    for longer in (
        lambda row: row.source if row.kind == "run" else f"{row.name} ({row.result_id or row.system})",
        lambda row: row.name if row.kind == "run" else f"{row.name}, {row.source}",
    ):
        counts = Counter(map(key, rows))
        rows = [row.model_copy(update={"name": longer(row)}) if counts[key(row)] > 1 else row for row in rows]
    return rows
