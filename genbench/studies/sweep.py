"""Runs a grid of settings against one baseline, and names the fastest point, or the highest load, that passes."""

import re
import shlex
from collections import defaultdict
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any, get_args

from genbench.core import options
from genbench.core.errors import InputError
from genbench.core.limits import ERROR_RATE, written
from genbench.core.masking import mask
from genbench.core.names import BUILT_IN_ENGINES
from genbench.core.quantities import items
from genbench.core.records import Profile
from genbench.core.result import Result
from genbench.core.store import RunFolder, new_path
from genbench.hardware import machine
from genbench.models import profiles as shipped
from genbench.report import pages, summaries
from genbench.report.blocks import Block, Command, Sentence, Span
from genbench.run import model_choice, parsing, resolve
from genbench.run.execution import exit_code
from genbench.run.parsing import Given
from genbench.studies import load_curve
from genbench.studies.comparison.compare import compare_sweep
from genbench.studies.series import OF_THE_PARENT, PASSED_ON, Ended, Member, Series, StudyResult, without

MAX_POINTS = 64
EXAMPLE = '--sweep "dtype=fp32,bf16 engine=reference,fast"'
MAX_NAME = 200  # characters of a folder's name
FAST_ONLY = ("optimise", "step_cache")
NOT_SWEEPABLE = (*OF_THE_PARENT, "quiet", "require_pass", "mode", "weights", "score_later")
NOT_IN_A_BASELINE = ("dtype", "steps", *FAST_ONLY, "tolerance", "max_memory", "require_pass", "fail_fast")
# Points that differ in one of these cannot share a baseline.
INPUTS_AND_SCORING = (
    *("prompts", "dataset", "pack", "repeats", "samples"),
    *("language", "alignment_model", "variant"),
)
OF_A_REPLAY = ("traffic", "busiest", "rate_scale", "workload")
LEFT_OUT = "none"
VALUE = r""""[^"]+"|'[^']+'|[^\s,;"'][^\s,;]*"""
TERM = re.compile(rf"-*([\w-]+)\s*=\s*((?:{VALUE})(?:\s*,\s*(?:{VALUE}))*)(?:[;\s]+|$)")


def run(task: str, given: Given, own_process: bool = True) -> Ended:
    """Run each point of `given["sweep"]` that its folder lacks, and compare them."""
    chosen = parsing.parse(given, task)
    with summaries.expected(chosen.summary, chosen.output):
        if chosen.mode != "both" or chosen.random_weights or chosen.score_later:
            raise InputError(
                "A sweep times and gates each point. Leave out --mode, --weights and --score-later."
            )
        grid = points(task, without(given, *OF_THE_PARENT), given["sweep"])
        members = [Member(name, task, dict(typed)) for name, (_, typed) in grid.items()]
        profiles = _settle_profiles(members)
        root = chosen.output or new_path(f"{task}-{profiles[members[0].name].name}-sweep")
        baselines = _add_baselines(members, profiles, root, given.get("batch_size"))
        _check_folder(root, [*baselines, *members])
        series = Series(root, members, chosen)
        series.run("Point", own_process, baselines)
        for one in members:
            if not grid[one.name][1].get("baseline") and (result := series.results[one.name]):
                series.results[one.name] = _with_own_baseline(result)
        return _conclude(series, {name: own for name, (own, _) in grid.items()})


def points(task: str, given: Given, sweep: str) -> dict[str, tuple[Given, Given]]:
    """Return each point's own values and all its options, by a name that is fit for a folder."""
    axes = _axes(task, sweep)
    grid = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    if len(grid) > MAX_POINTS:
        raise InputError(
            f"That sweep has {len(grid)} points, and the limit is {MAX_POINTS}. Sweep fewer values."
        )
    named: dict[str, tuple[Given, Given]] = {}
    for point in grid:
        chosen = without(given, *point) | {name: one for name, one in point.items() if one is not None}
        if "engine" in axes and (engine := chosen.get("engine", "reference")) != "fast":
            if engine == "reference" and chosen.get("dtype") == "fp8":
                continue
            point, chosen = without(point, *FAST_ONLY), without(chosen, *FAST_ONLY)
        if (point, chosen) not in named.values():
            words = (f"{axis.replace('_', '-')}-{_word(one)}" for axis, one in point.items())
            name = "_".join(words)[:MAX_NAME]
            named[f"{name}-{len(named) + 1}" if name in named else name] = point, chosen
    if not named:
        raise InputError("The reference engine has no fp8, so that sweep has no point. Add engine=fast.")
    return named


def _axes(task: str, sweep: str) -> dict[str, list[Any]]:
    axes: dict[str, list[Any]] = {}
    rest = sweep.strip().strip("; ")
    while rest or not axes:
        if not (term := TERM.match(rest)):
            raise InputError(
                f"Cannot sweep {rest!r}. Write it as in {EXAMPLE}, with quotes around a value that has a space or "
                "a comma."
            )
        name, rest = term[1].replace("-", "_"), rest[term.end() :]
        try:
            if name in axes:
                raise InputError("Give each option at most once.")
            if name in NOT_SWEEPABLE:
                raise InputError(f"{options.flag(name)} must be the same for every point. Leave it out.")
            texts = (text[1:-1] if text[0] in "\"'" else text for text in re.findall(VALUE, term[2]))
            axes[name] = [_value(task, name, text) for text in dict.fromkeys(texts)]
        except InputError as error:
            raise InputError(f"Cannot sweep {term[0].strip('; ')!r}. {error}") from None
    return axes


def _value(task: str, name: str, text: str) -> Any:
    """Check a value, and return it as the command line would give it. None leaves the option out."""
    declared = options.DECLARED[name] if name in parsing.accepted("run", task) else None
    if declared and text == LEFT_OUT and LEFT_OUT not in get_args(declared.type):
        return None
    text = str(Path.home()) + text[1:] if text.startswith("~/") else text  # the shell did not see it
    typed = [text] if declared and declared.metadata["repeatable"] else text
    value = getattr(parsing.parse({name: typed}, task), name)
    return value if isinstance(value, bool) else typed


def _word(value: Any) -> str:
    """Return the end of a value, which may be a path, without secrets and as any file system takes it."""
    text = LEFT_OUT if value is None else mask(items(value)[0])
    text = text.lower() if isinstance(value, bool) else text
    return re.sub(r"[^\w.]+", "-", re.split(r"[/\\]", text.rstrip("/\\"))[-1], flags=re.ASCII)[-40:]


def as_typed(point: Given) -> list[str]:
    """Return the arguments that give a point's own values."""
    words = []
    for name, value in point.items():
        if value:
            words += [options.flag(name), *([] if value is True else items(value))]
    return words


def _settle_profiles(members: list[Member]) -> dict[str, Profile]:
    """Check each point's options and return its profile. `auto` is fixed now, so that the baseline has the same."""
    here, profiles = machine.describe(), {}
    for one in members:
        resolve.check_options(one.task, point := parsing.parse(one.given, one.task))
        device = machine.choose_device(point.device, here)
        profiles[one.name] = model_choice.choose_profile(one.task, point, here, device)
        is_users = point.model or point.engine not in BUILT_IN_ENGINES
        if point.profile == "auto" and not is_users and shipped.names(one.task):
            one.given["profile"] = profiles[one.name].name
    return profiles


def _add_baselines(
    members: list[Member], profiles: Mapping[str, Profile], root: Path, batch_size: int | None
) -> list[Member]:
    """Give one baseline to all the points that share their inputs and scoring, and return the runs that make them.

    Each is its first point on the reference engine, with the profile's own dtype and steps. The batch size bears
    only on speed, so a swept one is not the baseline's.
    """
    groups: dict[tuple[object, ...], list[Member]] = defaultdict(list)
    for one in members:
        profile = profiles[one.name]
        inputs = None if one.given.get("prompts") or one.given.get("dataset") else profile.inputs
        if not one.given.get("baseline"):
            groups[inputs, profile.judges, *map(one.given.get, INPUTS_AND_SCORING)].append(one)
    baselines = []
    for number, group in enumerate(groups.values(), 1):
        if all(_gated_already(one, profiles[one.name]) for one in group):
            continue
        name, first = "baseline" if number == 1 else f"baseline-{number}", group[0]
        engine = (
            "reference"
            if first.given.get("engine", "reference") in BUILT_IN_ENGINES
            else first.given["engine"]
        )
        changes = {"mode": "accuracy", "engine": engine, "batch_size": batch_size}
        given = _unloaded(without(first.given, *NOT_IN_A_BASELINE), first.task)
        baselines.append(Member(name, first.task, given | changes))
        for one in group:
            one.given["baseline"] = root / name
    return baselines


def _unloaded(given: Given, task: str) -> Given:
    """Return a baseline's options without the point's load, since quality can fall with that."""
    point = parsing.parse(given, task)
    if point.scenario == "server":  # which needs its limits even where nothing is timed
        return given
    errors = [written(*pair) for pair in point.limits.items() if pair[0] == ERROR_RATE]
    given = without(given, "scenario", *OF_A_REPLAY) if point.traffic else given
    return given | {"limit": errors or None} | ({"concurrency": 1} if point.concurrency else {})


def _gated_already(member: Member, profile: Profile) -> bool:
    """Return whether the profile's threshold or shipped baseline applies. They hold only for its own setup."""
    point = parsing.parse(member.given, member.task)
    own = not any(map(member.given.get, ("model", "lora", "prompts", "dataset", "pack", "language")))
    baseline = profile.baseline and (profile.model or point.engine in BUILT_IN_ENGINES)
    return bool(profile.target or baseline) and own and point.variant == "reference"


def _check_folder(root: Path, members: list[Member]) -> None:
    """Refuse a folder that holds runs with other options than these."""
    free = ("--json", *map(options.flag, PASSED_ON))

    def settings(command: str) -> set[str]:
        return {word for word in shlex.split(command) if not word.startswith(free)}

    if (root / "run.json").exists():
        raise InputError(f"{root} holds a run. Name a new folder with --output.")
    for one in members:
        if ((path := root / one.name) / "run.json").exists():
            command = parsing.as_command([one.task, *parsing.as_flags(one.given | {"output": path})])
            if settings(RunFolder(path).run.command) != settings(command):
                raise InputError(f"{path} was made by another sweep. Name a new folder with --output.")


def _with_own_baseline(result: Result) -> Result:
    """Return a point's result with its checks of quality marked as the sweep's own, and not the user's."""
    checks = [
        one.replace(asked=one.asked and one.name not in ("baseline", "outputs")) for one in result.checks
    ]
    return result.replace(checks=checks)


def _conclude(series: Series, values: Mapping[str, Given]) -> Ended:
    """Compare the points, and write the page and the summaries. `values` has each point's own."""
    root, results = series.root, series.results
    folders = [root / name for name, result in results.items() if result]
    load, curve = _load_curve(series, values)
    best = load_curve.choose(curve)
    if curve:
        fastest, comparison = best.name if best else None, list(load_curve.report(curve, load))
    else:
        fastest, comparison = compare_sweep(folders) if folders else (None, [])
    answer = "No point passed."
    if fastest:
        flags = shlex.join(as_typed(values[fastest]))
        answer = f"Use: {flags or 'no ' + ' or '.join(map(options.flag, values[fastest]))}"
    series.write_summaries(answer)
    verdict = Sentence(Span(answer, style="bold"))
    report: list[Block] = [*comparison]
    if refused := [name for name in series.exit_codes if not results[name]]:
        report.append(Sentence(f"Refused, for the reasons above: {', '.join(refused)}", "ungated"))
    report.append(verdict)
    if folders:
        pages.save(root / "sweep.html", pages.document(f"genbench sweep: {root.name}", comparison))
        report.append(
            Command(
                "Throughput against latency" if curve else "Speed against quality", str(root / "sweep.html")
            )
        )
    verdicts = {result.verdict for result in results.values() if result}
    passes = [exit_code(one, False) for one in results.values() if one and one.verdict == "pass"]
    code = series.stop_code or (3 if "incomplete" in verdicts else min(passes, default=1) if verdicts else 2)
    fields: dict[str, object] = {"folder": str(root), "fastest": fastest, "points": series.rows("point")}
    fields |= {"highest_load": {load: best.load} if best else None} if load else {}
    return Ended(StudyResult(root.absolute(), results, fastest), code, fields, report, [verdict])


def _load_curve(series: Series, values: Mapping[str, Given]) -> tuple[str, list[load_curve.Point]]:
    """Return the load that every point has a value of, if there is one, and the points that have a result."""
    load = next((name for name in load_curve.LOADS if all(own.get(name) for own in values.values())), "")
    return load, [
        load_curve.Point(
            name,
            getattr(parsing.parse({load: values[name][load]}), load),
            mask(shlex.join(as_typed(without(values[name], load)))),
            result,
            RunFolder(series.root / name).run.traffic.limits,
        )
        for name, result in series.results.items()
        if load and result
    ]
