"""The files that --summary names: Markdown for a pull request, or JUnit XML with one test for each check."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from xml.etree import ElementTree

from genbench.core.errors import InputError, Interrupted, shareable
from genbench.core.masking import mask, masked
from genbench.core.result import Result
from genbench.core.store import RunFolder, nearest_existing
from genbench.report import explanation, markdown
from genbench.report.blocks import Block, Group, Sentence, Span, Verdict
from genbench.report.markdown import CONTROL

Outcomes = Mapping[str, Result | str]  # by the run's name: its result, or why it has none

UNFINISHED = "genbench has not finished: it is still running, or was killed."
OTHER_FORMATS = (".json", ".jsonl", ".html", ".csv", ".toml", ".py")  # a run's records, and its inputs


@contextmanager
def expected(paths: Sequence[Path] | None, output: Path | None = None) -> Iterator[None]:
    """Refuse a place that cannot be written, and leave no earlier summary in any whatever becomes of the work."""
    marked: list[Path] = []
    refusals: list[InputError] = []
    try:
        for path in paths or ():
            try:
                marked += _mark(path, output)
            except InputError as refusal:
                refusals.append(refusal)
        if refusals:
            raise refusals[0]
        yield
    except (Exception, Interrupted) as error:
        with suppress(OSError):
            write(marked, {"genbench": shareable(error)})
        raise


def _mark(path: Path, output: Path | None) -> list[Path]:
    """Say in the file that the work is not finished, and return the file if that was done."""
    try:
        _check_place(path, output)
        if not path.exists() and output and path.resolve().is_relative_to(output.resolve()):
            return []  # a new run's folder must stay empty until the run begins
        write([path], {"genbench": UNFINISHED})
    except OSError as error:
        raise InputError(f"Cannot write --summary {path}: {error.strerror}. Name another file.") from None
    return [path]


def _check_place(path: Path, output: Path | None) -> None:
    if path.suffix.lower() in OTHER_FORMATS:
        raise InputError(
            f"--summary writes Markdown or JUnit, not {path.suffix}. Name a .md or an .xml file."
        )
    holds_the_run = output and output.resolve().is_relative_to(path.resolve())
    if holds_the_run or (path.exists() and not path.is_file()):
        raise InputError(f"--summary {path} is not a file. Name one, such as summary.md.")
    if not (base := nearest_existing(path.parent)).is_dir() or not os.access(base, os.W_OK | os.X_OK):
        raise InputError(
            f"Cannot write --summary {path}: {base} is not a writable folder. Name another file."
        )


def write(
    paths: Sequence[Path] | None,
    outcomes: Outcomes,
    require_pass: bool = False,
    lead: str = "",
    more: Sequence[Block] = (),
) -> None:
    """Write each file in the form that its name asks for. Markdown begins with `lead` and `more`, on all the runs."""
    outcomes = {mask(name): masked(one, isinstance(one, str)) for name, one in outcomes.items()}
    lead = mask(lead)
    for path in paths or ():
        text = (
            junit(outcomes, require_pass)
            if path.suffix.lower() == ".xml"
            else as_markdown(outcomes, lead, more)
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")  # in place: a CI system may have made the file, and be watching it


def as_markdown(outcomes: Outcomes, lead: str = "", more: Sequence[Block] = ()) -> str:
    """Return each run's verdict and its report, which is folded away if there are several."""
    from genbench.report import run_page  # whose gallery imports the decoders of media

    report: list[Block] = [Sentence(Span(lead, style="bold")), *more]
    for name, outcome in outcomes.items():
        if isinstance(outcome, str):
            report.append(Verdict("NO RESULT", "fail", name, [outcome]))
            continue
        names = [name, *(f"{key}={value}" for key, value in outcome.labels.items())]
        verdict, *details = (
            run_page.report(explanation.RunView(RunFolder(outcome.folder), outcome), "markdown")
            if outcome.folder
            else [explanation.verdict(outcome, *outcome.reasons)]
        )
        report += [verdict, Sentence(tuple(Span(one, style="code") for one in names))]
        report.append(Group(details, folded="Details", open=len(outcomes) == 1))
    return markdown.render(report) + "\n"


def junit(outcomes: Outcomes, require_pass: bool = False) -> str:
    root = ElementTree.Element("testsuites", name="genbench")
    for name, outcome in outcomes.items():
        suite = ElementTree.SubElement(root, "testsuite", name=(name := CONTROL.sub(" ", name)))
        if isinstance(outcome, Result) and outcome.labels:
            properties = ElementTree.SubElement(suite, "properties")
            for pair in outcome.labels.items():
                key, value = (CONTROL.sub(" ", text) for text in pair)
                ElementTree.SubElement(properties, "property", name=key, value=value)
        for test, tag, detail in _tests(outcome, require_pass):
            case = ElementTree.SubElement(suite, "testcase", classname=name, name=test)
            detail = CONTROL.sub(" ", detail)
            ElementTree.SubElement(
                case, tag, {} if tag == "system-out" else {"message": detail}
            ).text = detail
    counted = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    for element in (root, *root):
        element.attrib |= {total: str(len(element.findall(f".//{tag}"))) for total, tag in counted.items()}
    del root.attrib["skipped"]  # the schema of Jenkins' xUnit plug-in allows it only on a suite
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _tests(outcome: Result | str, require_pass: bool) -> Iterator[tuple[str, str, str]]:
    """Yield each test's name, the tag that says how it ended, and its detail."""
    if isinstance(outcome, str):
        yield "Run", "error", outcome
        return
    tags = {"met": "system-out", "missed": "failure", "undecided": "failure" if require_pass else "skipped"}
    for check in outcome.checks:
        tag = "failure" if check in outcome.undecided else tags[check.status]
        yield explanation.check_name(check), tag, check.detail
    statuses = {check.status for check in outcome.checks if check.name in explanation.QUALITY_CHECKS}
    if outcome.verdict == "incomplete":
        yield "Run", "error", " ".join(outcome.reasons)
    elif outcome.verdict == "fail" and not statuses:
        yield "Quality", tags["undecided"], "Quality was not checked."
    elif (
        outcome.verdict == "ungated"
        and "undecided" not in statuses
        and not explanation.quality_passed(outcome)
    ):
        yield "Quality", tags["undecided"], " ".join(["Quality was not checked.", *outcome.reasons])
