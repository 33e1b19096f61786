"""Which audio files a folder or manifest names, and what is said in each."""

import logging
import math
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from genbench.errors import InputError
from genbench.inputs import audio
from genbench.inputs.tables import JSON_SUFFIXES, MAX_ROWS, TABLE_SUFFIXES, Row, choose_column, read_rows
from genbench.inputs.text import read_text

log = logging.getLogger(__name__)

MAX_FOLDER_ENTRIES = 4 * MAX_ROWS

# Column names, from the surest to the least sure. `files` is MLPerf's list of versions of one clip.
AUDIO_COLUMNS = (
    ("audio_filepath", "audio_file_path", "audio_path", "audio_file", "wav_filename", "files"),
    ("file_name", "filename"),
    ("path", "file_path", "filepath"),
    ("audio", "wav", "file"),
)
TEXT_COLUMNS = (
    ("text", "transcript", "transcription", "sentence"),
    ("normalized_text", "raw_transcription", "raw_text", "reference", "caption"),
)
SPEAKER_COLUMNS = (("client_id",), ("speaker_id",), ("speaker",))


@dataclass(frozen=True)
class Utterance:
    path: Path  # absolute
    text: str | None
    speaker: str = ""
    offset_s: float = 0
    duration_s: float | None = None  # None: to the end of the file


def read(path: Path) -> list[Utterance]:
    """List a folder, a manifest or one audio file. `path` is absolute."""
    if path.is_dir():
        return _folder(path)
    if path.suffix.lower() in audio.SUFFIXES:
        return _beside([path], [file for file in path.parent.iterdir() if file.name.startswith(path.stem)])
    if path.name.lower().endswith(".trans.txt"):
        return _librispeech([path], list(path.parent.iterdir()))
    return _manifest(path, _manifest_rows(path))


def _transcript(text: str) -> str | None:
    """MLPerf's scorer deletes line breaks and typographic marks, which would join or spoil words."""
    return " ".join(text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").split()) or None


def _natural(name: object) -> list[str | int]:
    """Orders clip2 before clip10."""
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"([0-9]+)", str(name)))]


def _walk(folder: Path) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        raise error

    seen, entries = set(), 0
    for parent, folders, files in os.walk(folder, onerror=unreadable, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        entries += len(folders) + len(files)
        if entries > MAX_FOLDER_ENTRIES:
            raise InputError(f"{folder} is over the limit of {MAX_FOLDER_ENTRIES:,} files. Give a subfolder.")
        yield from (Path(parent, name) for name in files if not name.startswith("."))


def _folder(folder: Path) -> list[Utterance]:
    files = sorted(_walk(folder), key=lambda file: (_natural(file.as_posix()), file))
    sounds = [file for file in files if file.suffix.lower() in audio.SUFFIXES]
    if chapters := [file for file in files if file.name.lower().endswith(".trans.txt")]:
        # By name alone, as if the subsets were merged into one folder, which is what MLPerf does.
        utterances = _librispeech(sorted(chapters, key=lambda file: _natural(file.name)), sounds)
    elif manifests := _manifests_in(folder, files):
        utterances = [utterance for path, rows in manifests.items() for utterance in _manifest(path, rows)]
    elif sounds:
        return _beside(sounds, files)
    else:
        raise InputError(
            f"{folder} holds no audio ({', '.join(audio.SUFFIXES)}). "
            "Give the folder of the recordings, unpacked, or a manifest."
        )
    if unlisted := sorted(set(sounds) - {utterance.path for utterance in utterances}):
        log.warning("Skipped %d audio file(s) that are not listed, such as %s.", len(unlisted), unlisted[0])
    return utterances


def _manifests_in(folder: Path, files: Sequence[Path]) -> dict[Path, list[Row]]:
    """Hugging Face's metadata files, one for each split, or else the one manifest at the top."""
    chosen = [file for file in files if file.name.lower() in ("metadata.csv", "metadata.jsonl")]
    rivals = len({file.parent for file in chosen}) < len(chosen)
    if not chosen:
        faults = []
        stems = {file.with_suffix("") for file in files if file.suffix.lower() in audio.SUFFIXES}
        for file in files:
            table = file.suffix.lower() in TABLE_SUFFIXES + JSON_SUFFIXES
            if table and file.parent == folder and file.with_suffix("") not in stems and len(chosen) < 12:
                try:
                    _manifest_rows(file)
                    chosen.append(file)
                except InputError as error:
                    faults.append(error)
        for fault in () if chosen else faults[:3]:
            log.warning("Not used as a manifest: %s", fault)
        rivals = len(chosen) > 1
    if rivals:
        names = ", ".join(str(file.relative_to(folder)) for file in chosen)
        raise InputError(f"{folder} holds several manifests: {names}. Give the path of one.")
    return {file: _manifest_rows(file) for file in chosen}


def _librispeech(chapters: Sequence[Path], files: Sequence[Path]) -> list[Utterance]:
    # Where a chapter was converted in place, the original FLAC wins.
    sounds = sorted(files, key=lambda file: file.suffix.lower() == ".flac")
    by_stem = {(file.parent, file.stem): file for file in sounds if file.suffix.lower() in audio.SUFFIXES}
    utterances = []
    for chapter in chapters:
        for number, line in enumerate(read_text(chapter).split("\n"), 1):
            if not line.strip():
                continue
            name, *words = line.split()
            if (chapter.parent, name) not in by_stem:
                raise InputError(
                    f"{chapter}, line {number}: there is no {name}.flac beside it. "
                    "Restore the audio or delete the line."
                )
            utterances.append(Utterance(by_stem[chapter.parent, name], _transcript(" ".join(words))))
    return utterances


def _beside(sounds: Sequence[Path], files: Sequence[Path]) -> list[Utterance]:
    texts = {file.with_suffix(""): file for file in files if file.suffix.lower() == ".txt"}
    utterances = []
    for sound in sounds:
        file = texts.get(sound.with_suffix("")) or texts.get(sound)  # talk.txt or talk.wav.txt
        utterances.append(Utterance(sound, _transcript(read_text(file)) if file else None))
    return utterances


def _manifest_rows(path: Path) -> list[Row]:
    rows = read_rows(path, [name for tier in AUDIO_COLUMNS for name in tier])
    if choose_column(rows, *AUDIO_COLUMNS) is None:
        raise InputError(
            f"{rows[0].where} names no audio file: it has only {', '.join(rows[0].cells)}. "
            "Name the field of the paths `audio_filepath`, `file_name` or `path`."
        )
    return rows


def _manifest(path: Path, rows: Sequence[Row]) -> list[Utterance]:
    audio_column = choose_column(rows, *AUDIO_COLUMNS)
    text_column = choose_column(rows, *TEXT_COLUMNS)
    speaker_column = choose_column(rows, *SPEAKER_COLUMNS)
    if text_column is None and "text_filepath" not in rows[0].cells and len(rows[0].cells) > 1:
        log.warning(
            "%s has no `text` column, only %s. Rename the transcripts' one.", path, ", ".join(rows[0].cells)
        )
    files = _locate(path.parent, rows, [_file_name(row, audio_column) for row in rows])
    utterances = []
    said: dict[tuple[Path, float, float | None], str | None] = {}
    for row, file in zip(rows, files, strict=True):
        text = row.text(text_column)
        if not text and row.text("text_filepath"):
            text = read_text(_locate(path.parent, [row], [row.text("text_filepath")])[0])
        # `duration` selects audio only in NeMo's format; elsewhere it describes the file, in any unit.
        segment = audio_column == "audio_filepath" or "offset" in row.cells
        offset_s, duration_s = (
            (_seconds(row, "offset"), _seconds(row, "duration")) if segment else (None, None)
        )
        utterance = Utterance(file, _transcript(text), row.text(speaker_column), offset_s or 0, duration_s)
        if said.setdefault((file, utterance.offset_s, duration_s), utterance.text) != utterance.text:
            raise InputError(
                f"{row.where}: {file.name} is listed again with another transcript. "
                "Delete one row, or mark the parts with `offset` and `duration` in seconds."
            )
        utterances.append(utterance)
    return utterances


def _file_name(row: Row, column: str | None) -> str:
    value = row.cells.get(column or "")
    if column == "files" and isinstance(value, list):
        natural = [
            file for file in value if isinstance(file, dict) and file.get("speed", 1) in (1, "1", "1.0")
        ]
        value = natural[0].get("fname") if natural else None
    elif isinstance(value, dict):  # Hugging Face's audio feature
        value = value.get("path")
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{row.where}: `{column}` does not name one audio file. Correct or delete the row.")
    return value.strip()


def _seconds(row: Row, column: str) -> float | None:
    """None for an empty cell, and for 0, which NeMo takes to mean the whole file."""
    text = row.text(column)
    try:
        # Programs write these numbers, with no thousands separator; a spreadsheet may add a decimal comma.
        seconds = float(unicodedata.normalize("NFKC", text).replace(",", ".") or 0)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise InputError(f"{row.where}: `{column}` is {text!r}. Give it in seconds, such as 12.5.")
    return seconds or None


def _existing(path: Path) -> Path | None:
    # os.path's tests, unlike pathlib's, take a name that is too long to be just another missing file.
    forms = (str(path), unicodedata.normalize("NFD", str(path)))
    return next((Path(form) for form in forms if os.path.isfile(form)), None)  # noqa: PTH113


def _locate(folder: Path, rows: Sequence[Row], names: Sequence[str]) -> list[Path]:
    """Find the files by one rule for the whole manifest, so that a missing file never gets a namesake.

    Paths are relative to the manifest, to Common Voice's clips/ or to where the manifest was made;
    or the data has moved with its manifest, and the leading folders of each path are stale.
    """
    paths = [Path(os.path.expanduser(name.replace("\\", "/"))) for name in names]  # noqa: PTH111
    rules = [(base, 0) for base in (folder, folder / "clips", Path.cwd(), folder.parent)]
    rules += [(folder, stale) for stale in range(1, len(paths[0].parts))]

    def find(path: Path, base: Path, stale: int) -> Path | None:
        return _existing(base.joinpath(*path.parts[stale:]))

    base, stale = max(rules, key=lambda rule: sum(find(path, *rule) is not None for path in paths[:20]))
    files = []
    for row, name, path in zip(rows, names, paths, strict=True):
        if (file := find(path, base, stale)) is None:
            raise InputError(
                f"{row.where}: there is no file {name[:200]!r} (looked from {base}). "
                "Correct the path or delete the row."
            )
        files.append(file)
    return files
