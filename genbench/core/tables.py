"""Rows from CSV, TSV, JSON, JSON Lines, plain lines, spreadsheets or Parquet: the one reader of users' tables."""

import csv
import json
import logging
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from genbench.core import workbooks
from genbench.core.errors import InputError
from genbench.core.text import MAX_FILE_BYTES, parse_json, read_text, tidy

log = logging.getLogger(__name__)

MAX_ROWS = 250_000
MAX_TITLE_ROWS = 30
MAX_HEADER_LINES = 1000  # with the title rows and blank ones
DELIMITERS = "\t,;|"
TABLE_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
BINARY_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".parquet")
# Names that also begin the lines of a title block, as in "Description: spring campaign".
TITLE_WORDS = {"description", "file"}
FAILED_FORMULA = re.compile(r"#(?:N/A|NAME\?|(?:DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC|ERROR)!)|Err:\d{3}")
QUOTED = re.compile(r'"((?:[^"]|"")*+)"')

Records = Iterator[tuple[int, list[Any], bool]]  # each non-blank one: its line, cells, and any open quote

csv.field_size_limit(MAX_FILE_BYTES)  # one cell may hold the transcript of hours of speech


@dataclass(frozen=True, slots=True)
class Row:
    where: str  # the file and its line or entry, for messages
    cells: dict[str, Any]  # by column name, in lower case with underscores

    def text(self, column: str | None) -> str:
        """Return the cell without the space around it, or "" if it is absent or null."""
        if (value := self.cells.get(column or "")) is None:
            return ""
        if isinstance(value, list | dict | bool):
            raise InputError(f"{self.where}: `{column}` is {json.dumps(value)[:60]}. Make it one string.")
        text = tidy(str(value))
        if FAILED_FORMULA.fullmatch(text):
            raise InputError(
                f"{self.where}: `{column}` is {text}, from a formula that failed. Mend or clear it."
            )
        if not text.isascii() and re.search("[\ud800-\udfff]", text):
            raise InputError(f"{self.where}: `{column}` holds half of a \\u escape pair. Remove it.")
        return text


class Header(NamedTuple):
    line: int
    delimiter: str
    columns: list[str]


def read_rows(path: Path, names: Sequence[str], optional: Collection[str] = ()) -> list[Row]:
    """Return all of `iter_rows`, of which there must be between 1 and MAX_ROWS."""
    rows = list(islice(iter_rows(path, names, optional), MAX_ROWS + 1))
    if len(rows) > MAX_ROWS:
        raise InputError(f"{path} is over the limit of {MAX_ROWS:,} rows. Give a part of it.")
    if not rows:
        raise InputError(f"{path} is empty. Give a file with one `{names[0]}` in each row.")
    return rows


def iter_rows(
    path: Path, names: Sequence[str], optional: Collection[str] = (), max_bytes: int = MAX_FILE_BYTES
) -> Iterator[Row]:
    """Yield the rows of a file whose main column has one of `names`. Bare lines go under the first name.

    The `optional` columns tell a header from a sentence that happens to hold one of the names.
    """
    if (mark := _first_bytes(path)) in workbooks.WORKBOOK_MARKS:
        return _sheet_rows(path, workbooks.sheets(path, max_bytes), names, optional)
    if mark == workbooks.PARQUET_MARK:
        numbered = enumerate(workbooks.parquet_rows(path), 1)
        return _named_rows(((f"{path}, row {number}", row) for number, row in numbered), names)
    text = read_text(path, max_bytes)
    if re.match(r"\s*```", text):  # copied from a chat or a README
        text = re.sub(r"(?m)^ *```\w* *$", "", text)
    if suffix(path) in JSON_SUFFIXES or re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"', text):
        return _json_rows(path, text, names)
    lines, is_table = text.split("\n"), suffix(path) in TABLE_SUFFIXES
    if header := _find_header(lines[:MAX_HEADER_LINES], names, optional, is_table):
        return _text_rows(path, lines, header, names)
    if not is_table:
        return _plain_lines(path, lines, names)
    return _single_column(str(path), _records(lines, "\t" if "\t" in text else ","), names)


def suffix(path: Path) -> str:
    """Return the suffix in lower case, without any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _first_bytes(path: Path) -> bytes:
    with suppress(OSError):  # read_text explains it
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4)
    return b""


def choose_column(rows: Sequence[Row], *tiers: Sequence[str]) -> str | None:
    """Return the column of the first tier of names that has one. Two that disagree are an error."""
    present = {name for row in rows for name in row.cells}
    for tier in tiers:
        if matches := [name for name in tier if name in present]:
            for row in rows if len(matches) > 1 else ():
                if any(row.cells.get(name) != row.cells.get(matches[0]) for name in matches):
                    raise InputError(
                        f"{row.where}: the columns {' and '.join(f'`{name}`' for name in matches)} differ, "
                        "and either could be meant. Rename or remove all but one."
                    )
            return matches[0]
    return None


def unused_columns(path: Path, rows: Sequence[Row], used: Collection[str | None]) -> list[str]:
    """Return a warning that names the other columns, if any of them holds a value. Row numbers do not count."""
    known = {*used, "id", "index"}
    filled = (name for row in rows for name, cell in row.cells.items() if cell not in ("", None))
    if unused := ", ".join(f"`{name}`" for name in dict.fromkeys(filled) if name not in known):
        return [f"{path}: not using the column(s) {unused}. Check the spelling if one should apply."]
    return []


def now_used(warnings: Iterable[str], used: Collection[str]) -> tuple[str, ...]:
    """Return the warnings, without these columns in those of `unused_columns`."""

    def amended(warning: str) -> str | None:
        if not (found := re.search(r"(?<=not using the column\(s\) ).*`", warning)):
            return warning
        rest = ", ".join(name for name in found[0].split(", ") if name.strip("`") not in used)
        return rest and warning.replace(found[0], rest)

    return tuple(filter(None, map(amended, warnings)))


@lru_cache(maxsize=1024)  # JSON repeats its keys in every row
def column_name(header: str) -> str:
    """Return a header in lower case with underscores: "Negative Prompt" is negative_prompt."""
    header = unicodedata.normalize("NFKC", header)
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", header).lower()).strip("_")


def _json_rows(path: Path, text: str, names: Sequence[str]) -> Iterator[Row]:
    # The content has a say, as NeMo's manifests are JSON Lines in a .json file.
    has_lines = suffix(path) in (".jsonl", ".ndjson") or re.match(r"\s*(\{.*\} *\n\s*\{|$)", text)
    if has_lines and not re.match(r"\s*\[", text):
        values = _json_lines(path, text)
    else:
        entries = _json_entries(path, parse_json(text, path), names)
        values = ((f"{path}, entry {number}", entry) for number, entry in enumerate(entries, 1))
    return _named_rows(values, names)


def _named_rows(values: Iterable[tuple[str, Any]], names: Sequence[str]) -> Iterator[Row]:
    for where, value in values:
        if isinstance(value, dict):
            cells = {column_name(key): cell for key, cell in value.items()}
        elif isinstance(value, str) or value is None:
            cells = {names[0]: value}
        else:
            raise InputError(f"{where}: {json.dumps(value)[:60]} must be a string or an object.")
        if any(cell is not None and str(cell).strip() for cell in cells.values()):
            yield Row(where, cells)


def _json_lines(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip() and not line.startswith("//"):
            yield f"{path}, line {number}", parse_json(line, path, number)


def _json_entries(path: Path, value: Any, names: Sequence[str]) -> list[Any]:
    """Return the rows of a single JSON value: a list, one row, columns, a wrapped list, or rows by id."""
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


def _records(lines: Sequence[str], delimiter: str) -> Records:
    start = 0
    while start < len(lines):
        cells, length, is_open = lines[start].split(delimiter), 1, False
        if '"' in lines[start]:
            rest = (lines[number] + "\n" for number in range(start, len(lines)))
            reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
            try:
                read = next(reader)
                if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in read):
                    raise csv.Error("two stray quotes, rows apart")
                cells, length = read, reader.line_num
            except csv.Error:  # the quotes are part of the text, as in Common Voice's sentences
                cells = [cell.strip() for cell in cells]
                is_open = delimiter != "\t" and any(cell[:1] == '"' and cell.count('"') % 2 for cell in cells)
                cells = [cell[1:-1].replace('""', '"') if QUOTED.fullmatch(cell) else cell for cell in cells]
        if any(cells := list(map(str.strip, cells))):
            yield start + 1, cells, is_open
        start += length


def _find_header(
    lines: Sequence[str], names: Sequence[str], optional: Collection[str], is_table: bool
) -> Header | None:
    """Return the first row that names the main column, with the delimiter that gives it the most columns."""
    candidates = [
        Header(line, delimiter, columns)
        for delimiter in DELIMITERS
        for line, cells, _ in islice(_records(lines, delimiter), MAX_TITLE_ROWS + 1)
        if set(columns := [column_name(cell) for cell in cells]) & set(names)
    ]

    def is_lone(row: Header) -> bool:
        return sum(map(bool, row.columns)) == 1

    def is_title(row: Header) -> bool:
        named = (name for name in row.columns if name in names)
        return all(name in TITLE_WORDS or (is_lone(row) and name.endswith("s")) for name in named)

    def is_certain(row: Header) -> bool:
        """Return whether the row cannot be a sentence, such as "a poster, text, red" or "prompt, wide shot"."""
        spaced = optional and re.search("[,;] ", lines[row.line - 1]) and not set(row.columns) & set(optional)
        return not spaced and any(name == names[0] or "_" in name for name in row.columns if name in names)

    if not candidates:
        return None
    candidates.sort(key=lambda row: (is_title(row), row.line, -len(row.columns)))
    header = candidates[0]
    at_top = not "".join(lines[: header.line - 1]).strip()
    if is_lone(header):  # a lone "Prompt" is a title if a wider header follows
        header = next((row for row in candidates if not is_lone(row) and is_certain(row)), header)
    if is_table or (header.delimiter == "\t" and len(header.columns) > 1):
        return header
    return header if at_top and (len(header.columns) == 1 or is_certain(header)) else None


def _sheet_rows(
    path: Path, sheets: dict[str, list[list[Any]]], names: Sequence[str], optional: Collection[str]
) -> Iterator[Row]:
    """Return the rows of the one sheet that has the main column, by the rules for a CSV file."""

    def as_lines(rows: Sequence[list[Any]]) -> list[str]:
        return ["\t".join(" ".join(str(cell).split()) for cell in row) for row in rows]

    headers = {
        name: header
        for name, rows in sheets.items()
        if (header := _find_header(as_lines(rows[:MAX_HEADER_LINES]), names, optional, is_table=True))
    }
    if len(candidates := list(headers or sheets)) > 1:
        raise InputError(
            f"{path}: cannot tell which of the sheets {', '.join(map(repr, candidates))} holds the rows. "
            f"Leave one with a `{names[0]}` column, and hide or delete the others."
        )
    if not candidates:
        return iter(())
    place, rows, header = (
        f"{path}, sheet {candidates[0]!r}",
        sheets[candidates[0]],
        headers.get(candidates[0]),
    )
    if len(sheets) > 1:
        log.warning("Reading %s alone, as no other sheet has a `%s` column.", place, names[0])
    if header and header.delimiter != "\t":  # a CSV file that was opened into a single column
        return _text_rows(path, as_lines(rows), header, names)
    records = ((line, row, False) for line, row in enumerate(rows, 1) if any(cell != "" for cell in row))
    return _table_rows(place, records, header, names) if header else _single_column(place, records, names)


def _text_rows(path: Path, lines: Sequence[str], header: Header, names: Sequence[str]) -> Iterator[Row]:
    delimiter = header.delimiter if len(header.columns) > 1 else "\0"  # in a single column, a comma is text
    return _table_rows(str(path), _records(lines, delimiter), header, names)


def _table_rows(place: str, records: Records, header: Header, names: Sequence[str]) -> Iterator[Row]:
    columns, delimiter = header.columns, header.delimiter
    if twice := [name for name in columns if name in names and columns.count(name) > 1]:
        raise InputError(f"{place}, line {header.line}: two columns are named `{twice[0]}`. Rename one.")
    width = max(number for number, name in enumerate(columns, 1) if name)
    heads: list[str] = []  # files that were joined end to end have their header more than once
    for line, cells, open_quote in records:
        where, texts = f"{place}, line {line}", list(map(str, cells))
        if line == header.line:
            heads = [text.lower() for text in texts]
        if line < header.line:
            log.warning("%s is above the header, and is skipped: %s", where, " ".join(texts).strip()[:80])
        elif open_quote:
            raise InputError(f"{where}: a quote is never closed. Close it, or double it inside quotes.")
        elif any(texts[width:]):
            raise InputError(
                f"{where} has more cells than the header has names ({width}). "
                f"Put double quotes around text that holds {delimiter!r}, or name every column."
            )
        elif line == header.line + 1 and delimiter == "|" and not "".join(texts).strip("-:"):
            continue  # the rule under a Markdown table's header
        elif any(map(str.__ne__, map(str.lower, texts), heads)):
            yield Row(where, {name: cell for name, cell in zip(columns, cells, strict=False) if name})


def _single_column(place: str, records: Records, names: Sequence[str]) -> Iterator[Row]:
    for count, (line, written, open_quote) in enumerate(records):
        cells = list(map(str, written))
        might_be_header = count == 0 and (len(cells[0].split()) < 3 or ";" in cells[0])
        if any(cells[1:]) or open_quote or might_be_header:
            raise InputError(
                f"{place} has no header that names a column `{names[0]}` (or {', '.join(names[1:4])}); "
                f"line {line} is {', '.join(cells)[:80]!r}. Add or rename the header."
            )
        if count == 0:
            log.warning("%s has no header, so its first row is a %s: %r", place, names[0], cells[0][:80])
        yield Row(f"{place}, line {line}", {names[0]: cells[0]})


def _plain_lines(path: Path, lines: Sequence[str], names: Sequence[str]) -> Iterator[Row]:
    if {"\t" in line.strip() for line in lines if line.strip()} == {True}:
        raise InputError(f"{path} has tab-separated columns but no header. Add one that names `{names[0]}`.")
    if hashed := next((number for number, line in enumerate(lines, 1) if line.lstrip()[:1] == "#"), None):
        log.warning(
            "%s, line %d begins with # and is not skipped. Delete it if it is a comment.", path, hashed
        )
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield Row(f"{path}, line {number}", {names[0]: line.strip()})
