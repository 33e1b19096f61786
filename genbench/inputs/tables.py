"""Rows from CSV, TSV, JSON, JSON Lines or plain lines: the one reader of prompt files and manifests."""

import json
import logging
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from genbench.errors import InputError
from genbench.inputs.text import read_text, tidy

log = logging.getLogger(__name__)

MAX_ROWS = 250_000
MAX_TITLE_ROWS = 30
DELIMITERS = "\t,;|"
TABLE_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# Names that also begin the lines of a title block, as in "Description: spring campaign".
TITLE_WORDS = {"description", "file"}
# A string, to be kept; or else a comment or a trailing comma, which JSON forbids and people type.
JSON_SLIPS = re.compile(r'("(?:[^"\\]++|\\.)*+"?)|(?://|#)[^\n]*|,(?=\s*+[\]}])')


@dataclass(frozen=True)
class Row:
    where: str  # the file and its line or entry, for messages
    cells: dict[str, Any]  # by column name, in lower case with underscores

    def text(self, column: str | None) -> str:
        """The cell without the space around it; empty if it is absent or null."""
        value = self.cells.get(column or "")
        if isinstance(value, list | dict | bool):
            raise InputError(f"{self.where}: `{column}` is {json.dumps(value)[:60]}. Make it one string.")
        if value is None:
            return ""
        text = tidy(str(value))
        if re.search("[\ud800-\udfff]", text):
            raise InputError(f"{self.where}: `{column}` holds half of a \\u escape pair. Remove it.")
        return text


def read_rows(path: Path, names: Sequence[str]) -> list[Row]:
    """Read a file whose main column has one of `names`. Bare lines and strings go under the first name."""
    text = read_text(path)
    if text.lstrip().startswith("```"):  # copied from a chat or a README
        text = re.sub(r"(?m)^ *```\w* *$", "", text)
    if path.suffix.lower() in JSON_SUFFIXES or re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"', text):
        rows = _json_rows(path, text, names)
    else:
        rows = _delimited_rows(path, text, names)
    found = list(islice(rows, MAX_ROWS + 1))
    _check_count(path, len(found))
    if not found:
        raise InputError(f"{path} is empty. Give a file with one `{names[0]}` in each row.")
    return found


def choose_column(rows: Sequence[Row], *tiers: Sequence[str]) -> str | None:
    """The column of the first tier of names that has one. Two that disagree are an error."""
    present = set().union(*(row.cells for row in rows))
    for tier in tiers:
        if found := [name for name in tier if name in present]:
            for row in rows if len(found) > 1 else ():
                if any(row.cells.get(name) != row.cells.get(found[0]) for name in found):
                    raise InputError(
                        f"{row.where}: the columns {' and '.join(f'`{name}`' for name in found)} differ, "
                        "and either could be meant. Rename or remove all but one."
                    )
            return found[0]
    return None


@lru_cache(maxsize=1024)  # JSON repeats its keys in every row
def column_name(header: str) -> str:
    header = unicodedata.normalize("NFKC", header)
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", header).lower()).strip("_")


def _check_count(path: Path, rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"{path} is over the limit of {MAX_ROWS:,} rows. Give a part of it.")


def _json_rows(path: Path, text: str, names: Sequence[str]) -> Iterator[Row]:
    text = JSON_SLIPS.sub(lambda match: match[1] or " " * len(match[0]), text)
    # strict=False lets a string hold a typed tab or line break.
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=lambda pairs: _json_object(path, pairs))
    gap = re.compile(r"[\s,]*")
    values: list[tuple[str, Any]] = []
    position = counted = len(text) - len(text.lstrip())
    line = text.count("\n", 0, position) + 1
    while position < len(text) and len(values) <= MAX_ROWS:
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). "
                "Correct it there."
            ) from None
        except (RecursionError, ValueError):
            raise InputError(f"{path}, line {line}: too deep or too long to read. Simplify it.") from None
        values.append((f"line {line}", value))
        position = gap.match(text, position).end()  # type: ignore[union-attr]
    if len(values) == 1:
        entries = _json_entries(path, values[0][1], names)
        values = [(f"entry {number}", entry) for number, entry in enumerate(entries[: MAX_ROWS + 1], 1)]
    _check_count(path, len(values))
    for place, value in values:
        if isinstance(value, dict):
            cells = {column_name(key): cell for key, cell in value.items()}
        elif isinstance(value, str) or value is None:
            cells = {names[0]: value}
        else:
            raise InputError(f"{path}, {place}: {json.dumps(value)[:60]} must be a string or an object.")
        if any(cell is not None and str(cell).strip() for cell in cells.values()):
            yield Row(f"{path}, {place}", cells)


def _json_object(path: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise InputError(f"{path}: an object has the key `{key}` twice. Give each entry its own object.")
        found[key] = value
    return found


def _json_entries(path: Path, value: Any, names: Sequence[str]) -> list[Any]:
    """The rows of a single JSON value: a list, one row, columns, a wrapped list, or rows by id."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    main = [cell for key, cell in value.items() if column_name(key) in names]
    lists = {key: cell for key, cell in value.items() if isinstance(cell, list)}

    def holds_rows(entries: Sequence[Any]) -> bool:
        return any(isinstance(row, dict) and set(map(column_name, row)) & set(names) for row in entries[:10])

    if any(isinstance(cell, str) for cell in main) or "transcript" in value:
        return [value]
    wrapped = [key for key, cell in lists.items() if holds_rows(cell)]
    if len(wrapped) == 1:
        return lists[wrapped[0]]
    if not wrapped and main and isinstance(main[0], list):
        columns = {key: cell for key, cell in lists.items() if len(cell) == len(main[0])}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if main and isinstance(main[0], dict) and not holds_rows(list(main[0].values())):  # pandas' default
        columns_by_id = {key: cell for key, cell in value.items() if isinstance(cell, dict)}
        return [{key: column.get(row) for key, column in columns_by_id.items()} for row in main[0]]
    if holds_rows(list(value.values())) or all(key.isdigit() for key in value):
        return list(value.values())
    raise InputError(
        f"{path}: cannot tell which of {', '.join(islice(value, 8))} holds the rows. "
        f"Make the file one list of objects, each with a `{names[0]}`."
    )


def _records(text: str, delimiter: str) -> Iterator[tuple[int, list[str], bool]]:
    """Each non-blank record's line, its cells, and whether a quote was left open.

    The csv module will not do: given a cell that only begins with a quotation, as Common Voice's
    do, it drops the marks or swallows the rows that follow.
    """
    stop = re.escape(delimiter)
    cell = re.compile(rf'(?:[ \xa0]*+"((?:[^"]++|"")*+)"[ \xa0]*|([^{stop}\n]*))([{stop}\n]|\Z)')
    bare = re.compile(rf"(){{0}}([^{stop}\n]*)([{stop}\n]|\Z)")  # the same groups, but never quoted
    position, line = 0, 1
    while position < len(text):
        cells: list[str] = []
        start, open_quote, end = position, False, ""
        while not cells or end not in ("\n", ""):
            match = cell.match(text, position)
            assert match
            if delimiter == "\t" and match[1] and "\t" in match[1] and "\n" in match[1]:
                match = bare.match(text, position)  # two stray quotes, rows apart
                assert match
            quoted, plain, end = match.groups()
            cells.append((plain if quoted is None else quoted.replace('""', '"')).strip())
            open_quote |= quoted is None and cells[-1].startswith('"') and plain.count('"') % 2 == 1
            position = match.end()
        if any(cells):
            yield line, cells, open_quote and delimiter != "\t"
        line += text.count("\n", start, position)


def _find_header(text: str, names: Sequence[str], delimiters: str) -> tuple[int, str, list[str]] | None:
    """The line, delimiter and columns of the header: the first row that names the main column."""
    found: list[tuple[bool, int, int, str, list[str]]] = []
    for delimiter in delimiters:
        for line, cells, _ in islice(_records(text[: 1 << 18], delimiter), MAX_TITLE_ROWS + 1):
            columns = [column_name(cell) for cell in cells]
            if hits := set(columns) & set(names):
                # What may be a title, such as a lone "Prompts", yields to a better header below it.
                lone = sum(map(bool, columns)) == 1
                title = all(hit in TITLE_WORDS or (lone and hit.endswith("s")) for hit in hits)
                if found and title:
                    continue
                found.append((title, line, -len(columns), delimiter, columns))
                if not title:
                    break
    if not found:
        return None
    _, line, _, delimiter, columns = min(found, key=lambda header: header[:3])
    return line, delimiter, columns


def _delimited_rows(path: Path, text: str, names: Sequence[str]) -> Iterator[Row]:
    table = path.suffix.lower() in TABLE_SUFFIXES
    header = _find_header(text, names, DELIMITERS)
    if header and not table:
        # Among plain lines, "a poster, text, red" is a prompt, and so is "text" below the first line.
        line, delimiter, columns = header
        first = not "".join(text.split("\n", line)[: line - 1]).strip()
        strong = bool({names[0], *(name for name in names if "_" in name)} & set(columns))
        if not ((delimiter == "\t" and len(columns) > 1) or (first and (len(columns) == 1 or strong))):
            header = None
    if header is None:
        yield from _single_column(path, text, names) if table else _lines(path, text, names)
        return
    header_line, delimiter, columns = header
    if twice := [name for name in columns if name in names and columns.count(name) > 1]:
        raise InputError(f"{path}, line {header_line}: two columns are named `{twice[0]}`. Rename one.")
    if len(columns) == 1:
        delimiter = "\n"  # nothing to separate, so a comma is part of the text
    width = max(number for number, name in enumerate(columns, 1) if name)
    for line, cells, open_quote in _records(text, delimiter):
        where = f"{path}, line {line}"
        if line < header_line:
            log.warning("%s is above the header, and is skipped: %s", where, " ".join(cells).strip()[:80])
        elif open_quote:
            raise InputError(f"{where}: a quote is never closed. Close it, or double it inside quotes.")
        elif any(cells[width:]):
            raise InputError(
                f"{where} has more cells than the header has names ({width}). "
                f"Put double quotes around text that holds {delimiter!r}, or name every column."
            )
        elif line > header_line and not _repeats(cells, columns):
            yield Row(where, {name: cell for name, cell in zip(columns, cells, strict=False) if name})


def _repeats(cells: list[str], columns: list[str]) -> bool:
    """Files that were joined end to end have their header more than once."""
    return all(column_name(cell) == name for cell, name in zip(cells, columns, strict=False))


def _single_column(path: Path, text: str, names: Sequence[str]) -> Iterator[Row]:
    for count, (line, cells, open_quote) in enumerate(_records(text, "\t" if "\t" in text else ",")):
        might_be_header = count == 0 and (len(cells[0].split()) < 3 or ";" in cells[0])
        if any(cells[1:]) or open_quote or might_be_header:
            raise InputError(
                f"{path} has no header that names a column `{names[0]}` (or {', '.join(names[1:4])}); "
                f"line {line} is {', '.join(cells)[:80]!r}. Add or rename the header."
            )
        if count == 0:
            log.warning(
                "%s has no header, so its first row counts as a %s: %r", path, names[0], cells[0][:80]
            )
        yield Row(f"{path}, line {line}", {names[0]: cells[0]})


def _lines(path: Path, text: str, names: Sequence[str]) -> Iterator[Row]:
    found = ((number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    lines = list(islice(found, MAX_ROWS + 1))
    if lines and all("\t" in line for _, line in lines):
        raise InputError(
            f"{path} has tab-separated columns but no header. Add one that names a column `{names[0]}`."
        )
    if hashed := [number for number, line in lines if line.startswith("#")]:
        log.warning(
            "%s, line %d begins with # and is not skipped. Delete it if it is a comment.", path, hashed[0]
        )
    for number, line in lines:
        yield Row(f"{path}, line {number}", {names[0]: line})
