"""A team's plan of workloads, and the folder that `genbench suite` makes of it. docs/running.md describes both."""

import re
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveFloat

from genbench.core.errors import InputError
from genbench.core.limits import Limits
from genbench.core.records import FORMAT_VERSION, Record
from genbench.core.store import read_record
from genbench.core.traffic import EXAMPLE
from genbench.run import option_files, parsing
from genbench.run.option_files import Table
from genbench.studies.series import OF_THE_PARENT
from genbench.tasks import TASKS

RECORD, PLAN, NEIGHBOURS = "suite.json", "plan.toml", "neighbours.json"
NAME = r"\w(?:[\w .+-]{0,62}\w)?"  # of a folder, on any file system
DEMAND = ("traffic", "peak")  # which a plan may also give once, for all its workloads
MAX_PEAK = 744  # all of a month's requests in one hour


class Workload(Record):
    name: Annotated[str, Field(pattern=f"^{NAME}$")]  # of its run folder
    task: str
    daily_volume: PositiveFloat | None = None  # in the task's volume_unit
    # Facts about its demand, for `compare`. The log is replayed only where the scenario is replay.
    traffic: str | None = None  # where the request log lay; `logs.read` returns it
    shares_traffic: bool = False  # the log is the whole plan's, and holds the other workloads' requests too
    peak: Annotated[float, Field(ge=1)] | None = None  # the busiest hour's requests over the mean hour's
    options: dict[str, Any] = Field(default_factory=dict)  # as they would be typed

    @property
    def limits(self) -> Limits:
        return parsing.parse(self.options, self.task).limits

    @property
    def latency_bound_s(self) -> float | None:
        """The tightest of its limits on latency."""
        return min((one for name, one in self.limits.items() if name.startswith("latency.")), default=None)

    def with_options(self, **options: Any) -> "Workload":
        return self.replace(options=self.options | options)


class Suite(Record):
    """suite.json: written before the first run, and never changed."""

    format_version: int = FORMAT_VERSION
    created: str
    command: str
    planned: list[Workload]  # as the plan gave them
    workloads: list[Workload]  # with the options that the suite chose for this machine and its budget


def is_suite(path: Path) -> bool:
    return (path / RECORD).is_file()


def read_suite(path: Path) -> Suite:
    return read_record(path / RECORD, Suite)


@dataclass(frozen=True)
class Entry:
    """A workload, with its place in the plan."""

    workload: Workload
    table: Table | None = None

    def blamed(self, key: str = "") -> AbstractContextManager[None]:
        """Put the line of that key, or of the entry, in front of an InputError."""
        return self.table.blamed(key) if self.table else nullcontext()


def read_plan(path: Path) -> list[Entry]:
    """Read and check a plan, or raise InputError with the line. Its paths are relative to its own folder."""
    top, tables = option_files.read(path, "workload")
    for key in top.without(*DEMAND).values:
        with top.blamed(key):
            raise InputError(
                f"{key} stands outside any workload. Put each setting under a [[workload]] line."
            )
    shared, entries = _demand(top), list[Entry]()
    for table in tables:
        entries.append(entry := Entry(_workload(table, shared), table))
        if [one.workload.name.casefold() for one in entries].count(entry.workload.name.casefold()) > 1:
            with entry.blamed("name"):
                raise InputError(
                    f"Two workloads are named {entry.workload.name}. Give each a name of its own."
                )
    return entries


def _demand(table: Table) -> dict[str, Any]:
    """Return a table's `traffic` and `peak`, as far as it has them."""
    found = {key: table.values[key] for key in DEMAND if key in table.values}
    with table.blamed("peak"):
        if type(peak := found.get("peak", 1)) not in (int, float) or not 1 <= peak <= MAX_PEAK:
            raise InputError(
                f"peak is {peak!r}. Give the busiest hour's requests over the mean hour's, as a bare number from "
                f"1 to {MAX_PEAK}."
            )
    if found.get("traffic", EXAMPLE) != EXAMPLE:
        log = table.path.resolve().parent / Path(str(found["traffic"])).expanduser()
        with table.blamed("traffic"):
            if not log.is_file():
                raise InputError(f"There is no request log {log}. Give its path from the plan's folder.")
        found["traffic"] = str(log)
    return found


def _workload(table: Table, shared: dict[str, Any]) -> Workload:
    task, volume = table.values.get("task"), table.values.get("daily_volume")
    name, own = table.values.get("name", task), _demand(table)
    with table.blamed("task"):
        if not isinstance(task, str) or task not in TASKS:
            raise InputError(f"A workload's task must be one of {', '.join(TASKS)}, not {task!r}.")
    with table.blamed("name"):
        if (
            not isinstance(name, str)
            or not re.fullmatch(NAME, name)
            or name.casefold() in (RECORD, PLAN, NEIGHBOURS)
        ):
            raise InputError(f"{name!r} cannot name a folder. Use up to 64 letters, digits, dots and dashes.")
    with table.blamed("daily_volume"):
        if volume is not None and (type(volume) not in (int, float) or not 0 < volume < 1e15):
            raise InputError(f"daily_volume is {volume!r}. Give a bare number above 0, such as 400.")
    for key in table.values.keys() & OF_THE_PARENT:
        with table.blamed(key):
            raise InputError(f"{key} is no option of a single workload. Leave it out.")
    options = table.without("task", "name", "daily_volume", *DEMAND).options(task)
    demand: dict[str, Any] = shared | own | {"shares_traffic": "traffic" in shared and "traffic" not in own}
    if options.get("scenario") == "replay" and "traffic" in demand:
        options |= {"traffic": demand["traffic"]}
        options = ({"workload": name} if demand["shares_traffic"] else {}) | options
    return Workload(name=name, task=task, daily_volume=volume, options=options, **demand)
