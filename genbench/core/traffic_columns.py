"""The columns of a request log, which may have millions of rows, as arrays."""

import csv
import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet
from numpy.typing import NDArray

from genbench.core import cells, tables, workbooks
from genbench.core.errors import InputError, first_line
from genbench.core.text import MAX_FILE_BYTES

HEAD_BYTES = 1 << 20  # a file that is no longer is read row by row, which forgives more


@dataclass
class Table:
    path: Path
    names: list[str]  # of all the file's columns
    cells: dict[str, Any]  # the known columns, as Arrow strings
    places: Sequence[str] = ()  # each row's line, where it was read row by row
    used: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.kept = np.ones(len(self), bool)

    def __len__(self) -> int:
        return max(map(len, self.cells.values()), default=0)

    def where(self, row: Any) -> str:
        return self.places[row] if self.places else f"{self.path}, row {row + 1} of the data"

    def warn(self, text: str) -> None:
        self.warnings.append(f"{self.path.name}: {text}")

    def choose(self, names: Sequence[str]) -> str:
        """Return the first of these columns that the file has, or ""."""
        self.used.add(chosen := next((name for name in names if name in self.cells), ""))
        return chosen

    def unused(self) -> list[str]:
        others = [f"`{name}`" for name in self.names if name not in {*self.used, "", "id", "index"}]
        return [f"{self.path.name}: not using the column(s) {', '.join(others[:12])}."] if others else []

    def leave_out(self, rows: NDArray[np.bool_], fault: str, remedy: str = "") -> None:
        if count := int((rows := rows & self.kept).sum()):
            first = self.where(rows.argmax()).removeprefix(f"{self.path}, ")
            self.warn(f"left out {count:,} row(s) with {fault} (the first is {first}). {remedy}".rstrip())
            self.kept &= ~rows

    def each(
        self, column: str, convert: Callable[[str], Any], dtype: type, texts: Any = None
    ) -> NDArray[Any]:
        """Convert the column's cells, or `texts` made from them, once for each distinct one.

        A ValueError's text is the remedy.
        """
        texts = self.cells[column] if texts is None else texts
        distinct = pc.unique(texts)
        rows, values = pc.index_in(texts, distinct).to_numpy(), []
        for number, text in enumerate(distinct.to_pylist()):
            try:
                values.append(convert(cells.text(tables.Row(str(self.path), {column: text}), column)))
            except (ValueError, InputError) as error:
                row = int((rows == number).argmax())
                remedy = error if isinstance(error, ValueError) else "Mend or clear it."
                cell = str(self.cells[column][row].as_py())
                raise InputError(f"{self.where(row)}: `{column}` is {cell[:40]!r}. {remedy}") from None
        return np.array(values, dtype)[rows]

    def numbers(self, column: str, whole: bool = False) -> NDArray[np.float64]:
        """Return the column's numbers, which cannot be negative, with NaN for a blank."""
        texts = self.cells[column]
        mark = cells.decimal_mark(filter(None, pc.unique(texts[:200]).to_pylist()))
        with suppress(pa.ArrowInvalid):
            plain = pc.replace_substring(texts, ",", ".") if mark == "," else texts
            values = pc.cast(plain, pa.float64()).to_numpy(zero_copy_only=False)
            if not ((values < 0) | np.isinf(values)).any() and not (whole and (values % 1 > 0).any()):
                return values

        def number(text: str) -> float:
            row, unit = tables.Row("", {column: text}), ""
            value: float | None = None
            with suppress(InputError):
                if whole:
                    value = cells.whole_number(row, column, 0, 10**10)
                else:
                    value, unit = cells.number(row, column, mark)
            if text and (value is None or unit not in ("", "s")):
                raise ValueError(f"Write a plain {'whole ' * whole}number, 0 or more, or leave it blank.")
            return np.nan if value is None else value

        return self.each(column, number, float)


def load(path: Path, times: Sequence[str], others: Sequence[str], max_rows: int) -> Table:
    """Return the columns named in `times` and `others`, of which one must be among `times`."""
    known = {*times, *others}
    try:
        names, found = _with_arrow(path, known, set(times), max_rows)
        columns = {tables.column_name(name): _as_text(found[name]) for name in found.column_names}
        table = Table(path, list(map(tables.column_name, names)), columns)
    except (pa.ArrowException, OSError, ValueError) as error:
        if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(
                f"Cannot read {path} ({first_line(error)[:200]}). A log over {MAX_FILE_BYTES >> 20} MiB must "
                f"be Parquet, or CSV or JSON Lines in UTF-8 with a `{times[0]}` and nothing above its header."
            ) from None
        table = _row_by_row(path, times, others)
    if len(table) > max_rows:
        raise InputError(
            f"{path} is over the limit of {max_rows:,} rows. Give a part of it, or hourly counts."
        )
    if not len(table) or not set(times) & set(table.cells):
        raise InputError(
            f"{path} has no times of requests. Give it a column `{times[0]}`, and a row for each request."
        )
    return table


def _row_by_row(path: Path, times: Sequence[str], others: Sequence[str]) -> Table:
    rows, totals = list[tables.Row](), list[tables.Row]()
    for row in tables.iter_rows(path, times, others):
        (totals if cells.is_total(row) else rows).append(row)
    names = list(dict.fromkeys(name for row in rows for name in row.cells))
    columns = {
        name: pa.array([row.text(name) or None for row in rows], pa.string())
        for name in names
        if name in times or name in others
    }
    skipped = [f"{row.where} is a total, and is left out." for row in totals]
    return Table(path, names, columns, [row.where for row in rows], warnings=skipped)


def _with_arrow(path: Path, known: set[str], times: set[str], max_rows: int) -> tuple[list[str], Any]:
    """Return the file's column names and its known columns. A file that is small or untidy raises ValueError."""

    def wanted(names: Sequence[str]) -> list[str]:
        chosen = [name for name in names if tables.column_name(name) in known]
        plain = set(map(tables.column_name, chosen))
        if not plain & times or len(plain) < len(chosen):
            raise ValueError("its first line names no time, or a column twice")
        return chosen

    if not path.is_file():
        raise ValueError("it is not a file")
    with pa.input_stream(path) as file:
        head = file.read(HEAD_BYTES)
    if head.startswith(workbooks.PARQUET_MARK):
        parquet = pyarrow.parquet.ParquetFile(path)
        names = parquet.schema_arrow.names
        return names, _up_to(max_rows, parquet.iter_batches(columns=wanted(names)))
    if len(head) < HEAD_BYTES:
        raise ValueError("it is small")
    if head.startswith(b"{"):
        seen = pyarrow.json.read_json(io.BytesIO(head[: head.rindex(b"\n")])).schema
        is_number = {name: seen.field(name).type in (pa.int64(), pa.float64()) for name in wanted(seen.names)}
        schema = pa.schema(
            {name: pa.float64() if number else pa.string() for name, number in is_number.items()}
        )
        options = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
        return seen.names, _up_to(max_rows, pyarrow.json.open_json(path, parse_options=options))
    header = head.partition(b"\n")[0].decode("utf-8-sig")
    delimiter = max(tables.DELIMITERS, key=header.count)
    names = next(csv.reader(header.splitlines(), delimiter=delimiter), [])
    types = dict.fromkeys(wanted(names), pa.string())
    batches = pyarrow.csv.open_csv(
        path,
        parse_options=pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
        convert_options=pyarrow.csv.ConvertOptions(
            column_types=types, include_columns=list(types), strings_can_be_null=True, null_values=[""]
        ),
    )
    return names, _up_to(max_rows, batches)


def _up_to(max_rows: int, batches: Any) -> Any:
    """Join the batches, and stop at the first that is past the limit."""
    kept, rows = [], 0
    for batch in batches:
        kept.append(batch)
        if (rows := rows + len(batch)) > max_rows:
            break
    return pa.Table.from_batches(kept)


def _as_text(column: Any) -> Any:
    if pa.types.is_duration(column.type):
        column = pc.divide(
            column.cast(pa.duration("ns")).cast(pa.int64()).cast(pa.float64(), safe=False), 1e9
        )
    return column.cast(pa.string())
