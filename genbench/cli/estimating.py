"""The command that projects a run's time, memory and cost."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from genbench.cli import console
from genbench.errors import InputError
from genbench.names import WorkloadName
from genbench.options import ImageOptions

if TYPE_CHECKING:
    from genbench.run.estimate.project import Estimate

HEADING = (
    "A projection for the reference engine, from seeded weights. It is not a result, and cannot be ranked."
)


def estimate(
    workload: WorkloadName,
    /,
    *,
    profile: str = "auto",
    dtype: Literal["fp32", "bf16", "fp16"] | None = None,
    device: str | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    samples: int | None = None,
    scenario: str | None = None,
    threads: int | None = None,
    price_per_hour: float | None = None,
    currency: str = "USD",
    budget: str = "60s",
    token_share: float | None = None,
    json: Annotated[bool, Parameter(name="--json")] = False,
) -> int:
    """Project a run's memory, time and cost on this machine, with no download.

    Parameters
    ----------
    workload
        video, image or speech.
    profile
        A profile's name or a TOML file. It need not fit in memory. auto: reference if it fits, else mini.
    dtype
        Default: fp32 on a CPU; on an accelerator bf16 for video, else fp16.
    device
        cpu, cuda, cuda:1, xpu or mps. Default: the first accelerator.
    steps
        Denoising steps.
    batch_size
        The most samples that the run would work on at once.
    samples
        How many samples the run would time.
    scenario
        single-stream or offline. Default: single-stream; for speech, offline.
    threads
        CPU threads. Default: the profile's, else every core.
    price_per_hour
        Of the whole system.
    currency
        Of that price.
    budget
        About how long to spend timing, such as 20s or 5m. With longer, less is extrapolated.
    token_share
        Time large operations on at most this share of their tokens, such as 0.25, whatever the budget allows.
    json
        Print the estimate as JSON, and nothing else, on stdout.
    """
    from genbench.report import cost
    from genbench.run import resolve

    options = ImageOptions(
        profile=profile,
        dtype=dtype,
        device=device,
        steps=steps,
        batch_size=batch_size,
        samples=samples,
        scenario=scenario,
        threads=threads,
    )
    resolve.check_options(workload, options)
    if resolve.scenario(workload, options) not in ("single-stream", "offline"):
        raise InputError("An estimate does not model queueing. Use --scenario single-stream or offline.")
    if workload == "speech" and steps:
        raise InputError("Speech has no denoising steps. Leave out --steps.")
    if token_share is not None and not 0 < token_share <= 1:
        raise InputError(f"--token-share must be more than 0 and at most 1, not {token_share:g}.")
    budget_s = resolve.duration_s(budget, "--budget") or 0
    offer = None if price_per_hour is None else cost.whole_system(price_per_hour, currency)

    from genbench.run.estimate import project

    found = project.estimate(workload, options, budget_s, token_share)
    if offer:
        bill = cost.of_seconds(offer, found.run_hours * cost.HOUR_S)
        found = found.model_copy(update={"cost": bill.amount, "currency": bill.currency})
    if json:
        print(found.model_dump_json(indent=2))
    _show(found, json)
    return 0


def _show(found: "Estimate", json: bool) -> None:
    from rich.table import Table

    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True, style="bold")
    grid.add_column(overflow="fold")
    grid.add_row("", "")
    grid.add_row(console.plain("ESTIMATE", "bold yellow"), HEADING)
    grid.add_row("", "")
    for label, text in _rows(found):
        grid.add_row(console.plain(label), console.plain(text))
    (console.errors if json else console.output).print(grid)


def _rows(found: "Estimate") -> Iterator[tuple[str, str]]:
    from genbench.cli.summary import UNITS
    from genbench.report.wording import roughly
    from genbench.run.fit import in_words

    cards = {card.device: card.name for card in found.machine.accelerators}
    system = cards.get(
        found.device, f"{found.machine.cpu}, {found.threads} thread{'s' * (found.threads > 1)}"
    )
    memory, unit = found.memory, UNITS[found.workload]
    yield "Profile", f"{found.workload} {found.profile}, {found.scenario}, batch {found.batch_size}"
    yield "System", f"{system} ({found.device}), {found.dtype}"
    needed = f"about {in_words(memory.needed_bytes)} of {in_words(memory.device_bytes)}"
    yield "Memory", f"{'fits' if memory.fits else 'DOES NOT FIT'}: {needed}"
    yield "Each sample", f"about {_duration(found.seconds_per_sample)}"
    for name, stage in found.stages.items():
        how = {
            "whole": "timed whole",
            "operations": "summed from its operations",
            "extrapolated": f"extrapolated from as few as 1/{1 / stage.token_share:,.0f} of the tokens",
        }
        yield f"  {name}", f"{_duration(stage.seconds)}, {how[stage.method]}"
    yield "Timed phase", f"about {_duration(found.timed_hours * 3600)} for {found.timed_samples:,} {unit}"
    whole = f"about {_duration(found.run_hours * 3600)} for {found.made_samples:,} {unit}"
    yield (
        "Whole run",
        f"{whole}, with the warm-up and the scored set; downloading, loading and scoring are extra",
    )
    download = f"{in_words(found.download_bytes)} of downloads, and " if found.download_bytes else ""
    yield "Disk", f"{download}up to {in_words(found.output_bytes)} of outputs"
    if found.cost is not None:
        each = roughly(found.cost / found.made_samples)
        yield (
            "Cost",
            f"about {roughly(found.cost)} {found.currency} for the whole run, {each} for each sample",
        )
    rates = f"{found.flops_per_s / 1e12:.3g} TFLOP/s, {found.flops_per_s / found.matmul_flops_per_s:.0%}"
    yield "Arithmetic", f"{rates} of the {found.matmul_flops_per_s / 1e12:.3g} that a matrix multiply reaches"
    for note in found.notes:
        yield "Note", note


def _duration(seconds: float) -> str:
    from genbench.report.wording import roughly

    size, unit = (3600, "h") if seconds >= 3600 else (60, "min") if seconds >= 600 else (1, "s")
    return f"{roughly(seconds / size)} {unit}"


COMMANDS = (estimate,)
