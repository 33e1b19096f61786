"""A comparison on a terminal."""

from collections.abc import Iterator

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from genbench.cli.console import plain
from genbench.cli.summary import STYLES
from genbench.report import buying, comparison, wording
from genbench.report.cost import money

PIPE_WIDTH = 160
NARROWEST_NAME = 12


def show(made: comparison.Comparison, screen: Console) -> None:
    if not screen.is_terminal:  # a file or a pipe has no edge to fold at
        screen = Console(file=screen.file, width=PIPE_WIDTH)
    for table in made.tables:
        screen.print(plain(f"\n{wording.title(table)}", "bold"))
        screen.print(plain(wording.task(table), "dim"))
        screen.print(_grid(table, screen.width))
        for group in table.groups:
            if group.apart:
                lead = plain(f"The group of {group.entries[0].row.name}", "yellow")
                screen.print(lead + plain(f" is ranked apart, being {group.apart}."))
            for answer in wording.answers(table, group) if group.ranked else ():
                lead = plain(f"{answer.question}: {answer.name}", "bold")
                screen.print(lead + plain(f", {answer.figure}. {answer.detail}"))
        remarks: dict[str, list[str]] = {}
        for entry in table.entries:
            for text in (*wording.remarks(entry), *_buying(entry, made.daily_volume)):
                remarks.setdefault(text, []).append(entry.row.name)
        for text, names in remarks.items():
            screen.print(plain(f"- {', '.join(names)}: ", "yellow") + plain(text))
        for text in wording.footnotes(table):
            screen.print(plain(text, "dim"))


def _grid(table: comparison.Table, width: int) -> Table:
    """A column that no row fills is left out, to save width."""
    lines = [[_cells(entry, table) for entry in group.entries] for group in table.groups]
    headers = [name for name in lines[0][0] if any(cells[name] for group in lines for cells in group)]
    widths = {
        name: max(
            len(part)
            for text in (name, *(cells[name].plain for group in lines for cells in group))
            for part in text.split("\n")
        )
        for name in headers
    }
    # Only names fold, until that would leave them no room. A figure is never cut short.
    roomy = sum(widths.values()) - widths["System"] + 2 * len(headers) + NARROWEST_NAME <= width
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for name in headers:
        justify: JustifyMethod = "left" if name in ("System", "Verdict") else "right"
        grid.add_column(name, justify=justify, overflow="fold", no_wrap=roomy and name != "System")
    for place, group in enumerate(lines):
        if place:
            grid.add_row()
        for cells in group:
            grid.add_row(*(cells[name] for name in headers))
    grid.add_row()
    return grid


def _cells(entry: comparison.Entry, table: comparison.Table) -> dict[str, Text]:
    row, standing = entry.row, entry.standing

    def stacked(first: str, second: str = "") -> Text:
        return plain(first) + plain(f"\n{second}" if second else "", "dim")

    gap, star = standing.time_against_best, "*" if row.score_note else ""
    system = row.result_id or ", ".join(
        filter(None, (row.hardware if row.accelerator else "", row.precision))
    )
    return {
        "#": plain(standing.rank or "-"),
        "System": stacked(row.name, "" if row.result_id else system),
        "Verdict": plain(row.verdict, STYLES[row.verdict]),
        table.metric.label: stacked(wording.speed(entry), wording.speed_interval(entry)),
        "Time against\nthe fastest": stacked(wording.ratio(gap.value), wording.certainty(gap))
        if gap
        else plain(""),
        "Quality": plain(
            "\n".join(text.replace("Word accuracy ", "") + star for text in wording.quality(row))
        ),
        "Energy": plain(wording.energy(row)),
        f"Cost per\n{buying.PRICED_UNITS[row.workload]}": plain(
            wording.price(standing.costs[0]) if standing.costs else ""
        ),
        "Machines": plain(standing.machines_needed or ""),
        "MLPerf ID": plain(row.result_id or ""),
    }


def _buying(entry: comparison.Entry, daily_volume: float | None) -> Iterator[str]:
    row, standing = entry.row, entry.standing
    if row.joules_per_sample:
        watts = f", {wording.figure(row.mean_watts)} W," if row.mean_watts else ""
        yield f"Energy{watts} is of {row.energy_scope}."
    if standing.costs and (per_day := standing.costs[0].per_day):
        volume = f"{daily_volume:,.10g} {buying.VOLUME_UNITS[row.workload]}"
        yield f"{volume} a day cost {money(per_day)} {standing.costs[0].currency} in rent."
    if standing.break_even:
        yield f"Buy or rent: {wording.buy_or_rent(standing.break_even)}."
