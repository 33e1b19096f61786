"""The command that sets runs side by side."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from genbench.cli import console
from genbench.cli.arguments import Json
from genbench.core.errors import InputError

DEFAULT_OUTPUT = Path("results/comparison")


def compare(
    *runs: Path,
    published: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    across: Literal["models"] | None = None,
    trend: bool = False,
    price_per_hour: Annotated[list[str] | None, Parameter(allow_leading_hyphen=True)] = None,
    currency: str = "USD",
    prices: Path | None = None,
    plan: Path | None = None,
    utilisation: Annotated[str | None, Parameter(alias="--utilization")] = None,
    daily_volume: float | None = None,
    traffic: Path | None = None,
    limit: list[str] | None = None,
    peak: float | None = None,
    boot_time: str | None = None,
    wall_meter: list[str] | None = None,
    output: Path | None = None,
    json: Json = False,
) -> int:
    """Set runs side by side, with cost and energy, and write a one-file report.

    Given suites, --traffic or --daily-volume, it begins with how many machines are needed, and which to take.

    Parameters
    ----------
    runs
        Suites, run folders, MLPerf result folders, folders of those, or a round's summary (JSON or CSV).
    published
        Add MLPerf's published results for the same workload and scenario. To take only some, add
        result IDs, rounds or accelerators: --published v6.1,B300.
    across
        Put runs of the same inputs and scoring together, whatever their model, steps or size.
    trend
        Chart speed, quality and memory by date, and name what changed at each lasting step.
    price_per_hour
        The whole system's price: 12 for every run named, or RUN=12 for one run or suite. May be repeated.
    currency
        Of --price-per-hour.
    prices
        A CSV or JSON file of offers, to rent or to buy. See docs/comparing.md.
    plan
        A plan whose volumes, traffic and limits replace those that the suites or runs were given.
    utilisation
        The most of each day that a machine may be busy where there is no limit, as 80% or 0.8. Default: 80%.
    daily_volume
        The work of a day, in the task's unit, such as images or audio hours.
    traffic
        Your request log, or `example`. The fleet is sized for its requests. See docs/traffic.md.
    limit
        A limit that the fleet must hold, such as latency.p95=90s. May be repeated. Default: the runs' own.
    peak
        With a volume and a limit: the busiest hour's volume over the mean hour's. Default: both 1 and 3.
    boot_time
        From asking for a machine until it can start your process. Default: 90s.
    wall_meter
        A power meter's CSV log: FILE for every run, or RUN=FILE for one. May be repeated.
    output
        A folder for comparison.html, .csv and .json, or one such file. Default: results/comparison.
    """
    from genbench.report import blocks, terminal
    from genbench.studies import trend as trends
    from genbench.studies.comparison import compare as comparison
    from genbench.studies.comparison import exports

    paths, terms = _paths_and_filter(runs, published)
    options: dict[str, Any] = {
        "across": across,
        "price_per_hour": price_per_hour,
        "prices": prices,
        "plan": plan,
    }
    options |= {"utilisation": utilisation, "daily_volume": daily_volume, "wall_meter": wall_meter}
    options |= {"traffic": traffic, "limit": limit, "peak": peak, "boot_time": boot_time}
    if trend and any(value is not None for value in (published, *options.values())):
        raise InputError("--trend takes only run folders, --output and --json. Leave out the other options.")
    meters = [Path(one.rpartition("=")[2]) for one in wall_meter or ()]
    targets = exports.targets(
        output or DEFAULT_OUTPUT, [*paths, *filter(None, (prices, plan, traffic)), *meters]
    )
    findings = (
        trends.trend(paths) if trend else comparison.compare(paths, terms, currency=currency, **options)
    )
    for target in targets:
        findings.save(target)
    if json:
        print(findings.as_json())
    written = blocks.Command("\nWritten", ", ".join(map(str, targets)))
    terminal.show([*findings.blocks, written], console.errors if json else console.output)
    return 0


def _paths_and_filter(runs: Sequence[Path], words: list[str] | None) -> tuple[list[Path], list[str] | None]:
    """Tell the filter of --published from the run folders that follow the bare flag."""
    if words is None:
        return list(runs), None
    paths, terms, typed = list(runs), [], shlex.split(console.command)
    for word in words:
        if (attached := f"--published={word}") in typed:
            typed.remove(attached)
        elif Path(word).exists():
            paths.append(Path(word))
            continue
        terms += [term.strip() for term in word.split(",") if term.strip()]
    return paths, terms


COMMANDS = (compare,)
