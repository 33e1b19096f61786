"""What a team needs of each workload: its volume or its request log, and its limits."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field, computed_field

from genbench.core import limits, traffic
from genbench.core.errors import InputError
from genbench.core.limits import Limits
from genbench.core.records import Record
from genbench.core.traffic import RequestLog
from genbench.studies.suite import logs
from genbench.studies.suite.plan import Workload
from genbench.tasks import TASKS

log = logging.getLogger(__name__)


class Demand(Record):
    name: str
    task: str
    daily_volume: float | None = None
    limits: Limits = Field(default_factory=dict)
    peak: float | None = None  # the busiest hour's volume over the mean hour's
    traffic: str | None = None  # the path of a request log, which takes the place of those two
    shares_traffic: bool = Field(default=False, exclude=True)  # with the plan's other workloads
    suite: Path | None = Field(default=None, exclude=True, repr=False)  # that has a copy of the log
    requests: Any = Field(default=None, exclude=True, repr=False)  # its RequestLog, once that has been read

    @computed_field  # type: ignore[prop-decorator]
    @property
    def latency_bound_s(self) -> float | None:
        return self.limits.get(limits.SERVER_LIMIT)

    @property
    def has_work(self) -> bool:
        return bool(self.daily_volume or self.traffic)

    @property
    def is_queued(self) -> bool:
        """Whether a wait in a queue could break one of its limits."""
        return self.has_work and bool(limits.on_times(self.limits))

    @property
    def lacks_peak(self) -> bool:
        return bool(self.daily_volume and not self.peak)


Plan = Sequence[Demand]


def of_workloads(workloads: Sequence[Workload], suite: Path | None = None) -> list[Demand]:
    names = Demand.model_fields.keys() - {"requests", "suite"}
    return [Demand(**{name: getattr(one, name) for name in names}, suite=suite) for one in workloads]


def with_options(plan: Plan, given: Mapping[str, Any]) -> list[Demand]:
    """Return the plan with these fields replaced. A limit goes only to the workloads that have its measure."""
    if "traffic" in given:
        given = {**given, "shares_traffic": True, "suite": None}
    elif "daily_volume" in given:
        given = {**given, "traffic": None}
    changed = [one.replace(**given) for one in plan]
    for place, one in enumerate(changed):
        measures = ("latency", limits.ERROR_RATE, *TASKS[one.task].measures)
        kept = {name: bound for name, bound in one.limits.items() if limits.split(name)[0] in measures}
        changed[place] = one.replace(limits=kept)
    return changed


def usual(plans: Mapping[str, Plan]) -> tuple[str, list[str]]:
    """Of these machines' plans, return whose is the usual one, and who had another that asks something else."""

    def content(plan: Plan) -> frozenset[str]:  # a log lies at another path on each machine
        return frozenset(repr(one.replace(traffic=one.traffic and Path(one.traffic).name)) for one in plan)

    def claim(name: str) -> tuple[int, ...]:
        plan = plans[name]
        tasks = sum({one.task for one in other} == {one.task for one in plan} for other in plans.values())
        has_work, has_limits = any(one.has_work for one in plan), any(one.limits for one in plan)
        return has_work, tasks, has_limits, counts[content(plan)]

    counts = Counter(map(content, plans.values()))
    chosen = plans[name := max(plans, key=claim)]
    agreeing = content(chosen), content([one.replace(limits={}) for one in chosen])
    return name, [other for other, plan in plans.items() if content(plan) not in agreeing]


def with_requests(plan: Plan) -> list[Demand]:
    """Read the plan's logs, and give each workload its own requests in place of a volume."""
    found = {one.name: one for one in plan}
    for path in dict.fromkeys(one.traffic for one in plan if one.traffic):
        users = [one for one in plan if one.traffic == path]
        whole = logs.read(users[0].suite, path) if users[0].suite else traffic.read(path)
        for warning in whole.warnings:
            log.warning("%s", warning)
        for one, own in zip(users, _divided(whole, users), strict=True):
            read = {"requests": own, "daily_volume": None, "peak": None}
            found[one.name] = one.replace(**read) if own else one.replace(traffic=None)
    return list(found.values())


def _divided(whole: RequestLog, users: Plan) -> list[RequestLog | None]:
    """Return each workload's requests, which the log names by the workload or by its task."""
    if whole.workloads is None:
        if len(users) > 1 and any(one.shares_traffic for one in users):
            raise InputError(
                f"{whole.name} does not say which workload each request is for. Add a `workload` column with "
                f"{' or '.join(one.name for one in users)}, or give each its own `traffic` in a plan."
            )
        return [whole] * len(users)
    named, tasks = {name.casefold() for name in set(whole.workloads)}, Counter(one.task for one in users)
    keys = [one.name if one.name.casefold() in named or tasks[one.task] > 1 else one.task for one in users]
    own = [whole.of(key) if key.casefold() in named else None for key in keys]
    if not any(own):
        whole.of(users[0].name)  # which names the log's workloads in its error
    if rest := len(whole) - sum(map(len, filter(None, own))):
        log.warning(
            "%s: %s of its requests are for other workloads, and are not counted.", whole.name, f"{rest:,}"
        )
    return own
