"""Text files in whatever encoding an editor or a spreadsheet saved them."""

import json
import logging
import re
import unicodedata
from pathlib import Path

from genbench.errors import InputError

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 64 << 20


def read_text(path: Path) -> str:
    """The file's text, composed (NFC), with \\n line ends and no byte order marks."""
    try:
        if path.exists() and not path.is_file():  # a pipe could be read only once, or never end
            raise InputError(f"{path} is not a regular file. Give the path of a text file.")
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its path and permissions.") from error
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB. Give a part of it.")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"%PDF", b"{\\rtf", b"\x1f\x8b")):
        raise InputError(
            f"{path} is a workbook, document or archive, not plain text. Save it as UTF-8 CSV or text."
        )
    text = _decode(path, data).rstrip("\0\x1a").replace("\ufeff", "")
    if "\0" in text:
        raise InputError(f"{path} is not plain text: it holds zero bytes. Save it as UTF-8 CSV or text.")
    return unicodedata.normalize("NFC", re.sub(r"\r{0,2}\n|\r", "\n", text))


def tidy(text: str) -> str:
    """Without what pasting brings along unseen: outer space, no-break spaces and terminal colour codes."""
    text = re.sub(r"\x1b\[[0-9;]*m|\x00", "", text).replace("\xa0", " ")
    return unicodedata.normalize("NFC", text).strip()


def _decode(path: Path, data: bytes) -> str:
    encoding = json.detect_encoding(data)  # UTF-8, -16 or -32, with or without a mark
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
    if encoding != "utf-8" or not _looks_western(data):
        raise InputError(
            f"{path}, line {line}: the encoding is not UTF-8, UTF-16 or Windows-1252 throughout. "
            "Save the file as UTF-8."
        )
    text = data.decode("cp1252")
    log.warning(
        "%s is not UTF-8, so it is read as Windows-1252. If line %d is not %r, save it as UTF-8.",
        *(path, line, text.split("\n", line)[line - 1].strip()[:120]),
    )
    return text


def _looks_western(data: bytes) -> bool:
    """Windows-1252 decodes nearly anything. Other scripts come in long runs of high bytes; accents do not."""
    if re.search(
        rb"[\x81\x8d\x8f\x90\x9d]|\xc3[\x80-\xbf]|\xe2\x80[\x80-\xbf]", data
    ):  # unassigned, or UTF-8
        return False
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", data.replace(b"\xa0", b" "))]
    return 3 * sum(length for length in runs if length >= 4) <= sum(runs)
