"""The inputs of retrieval: a folder of documents, and questions that may name their documents and answers."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePosixPath

from genbench.core import assets
from genbench.core.errors import BrokenOutput, InputError
from genbench.core.records import AssetRecord, Sample
from genbench.core.tables import Row, choose_column, read_rows, suffix, unused_columns
from genbench.core.text import read_text, tidy
from genbench.tasks import files, subtitles
from genbench.tasks.base import InputSet, json_digest

MEETINGS = "mini-meetings"  # the name of the bundled documents, and of their questions
SUFFIXES = (".txt", ".md", ".markdown", *subtitles.SUFFIXES)
MAX_CORPUS_BYTES = 1 << 30
MAX_QUESTION_CHARACTERS = 20_000

QUESTIONS = (("question", "questions", "query"), ("prompt", "prompts", "text"))
ANSWERS = ("answer", "reference", "expected")
SOURCES = ("document", "documents", "source", "sources", "file", "files", "file_name", "filename")


@dataclass(frozen=True)
class Corpus:
    documents: dict[str, str]  # by path in the folder
    warnings: list[str] = field(default_factory=list)

    @property
    def sha256(self) -> str:
        return json_digest(sorted((name, json_digest(text)) for name, text in self.documents.items()))


def corpus_path(source: str) -> Path:
    if source == MEETINGS:
        return assets.bundled("prompts/meetings/transcripts")
    return files.given_path(source, "folder of documents", [MEETINGS])


def read_corpus(source: str) -> Corpus:
    """Read the known set, a folder at any depth, or one file."""
    path = corpus_path(source)
    root, listed = (path, files.list_folder(path)) if path.is_dir() else (path.parent, [path])
    readable = [file for file in listed if suffix(file) in SUFFIXES]
    if sum(file.stat().st_size for file in readable if file.is_file()) > MAX_CORPUS_BYTES:
        raise InputError(f"{path} has over 1 GiB of documents. Give a subfolder.")
    documents, empty = {}, []
    for file in readable:
        files.check_name(file)
        name = " ".join(unicodedata.normalize("NFC", file.relative_to(root).as_posix()).split())
        if name in documents:
            raise InputError(
                f"{file} has the name of another document, apart from spaces or accents. Rename it."
            )
        if text := _read_document(file):
            documents[name] = text
        else:
            empty.append(file)
    if not documents:
        raise InputError(
            f"{path} holds no text in a {', '.join(SUFFIXES)} file. Convert your documents to one."
        )
    others = [file for file in listed if suffix(file) not in SUFFIXES]
    skipped = {f"are not {', '.join(SUFFIXES)}": others, "hold no text": empty}
    warnings = [
        f"Not indexed: {len(found)} file(s) that {reason}, such as {str(found[0]).encode(errors='replace').decode()}."
        for reason, found in skipped.items()
        if found
    ]
    return Corpus(documents, warnings)


def _read_document(file: Path) -> str:
    """Return its text. Subtitles lose their times and markup, and keep their speakers' names."""
    text = read_text(file)
    if suffix(file) in subtitles.SUFFIXES:
        try:
            turns = subtitles.turns(re.sub(r"<v(?:\.[\w.-]+)? ([^<>]+)>", r"\1: ", text))
        except BrokenOutput as error:
            raise InputError(f"Cannot read {file}. {error}.") from None
        text = "\n".join(" ".join(turn) for turn in turns)
    return re.sub(r"\n{3,}", "\n\n", "\n".join(line.rstrip() for line in tidy(text).splitlines()))


def comparable(text: str) -> str:
    """Return a text without case or punctuation, in which an answer is found only as whole words.

    Scripts without spaces have no edges of words to go by, so each of their characters counts as one.
    """
    folded = re.sub(r"(?<=\d),(?=\d{3})", "", unicodedata.normalize("NFKC", text).casefold())
    words = re.findall(r"[\u0e00-\u0eff\u3040-\u9fff]|[^\W_\u0e00-\u0eff\u3040-\u9fff]+", folded)
    return f" {' '.join(words)} "


def load(source: str, folder: str, documents: Mapping[str, str]) -> InputSet:
    """Read the questions on the documents of a folder."""
    if (known := source == MEETINGS) and folder != MEETINGS:
        raise InputError(
            "The bundled questions are on the bundled documents. Give yours with --prompts FILE."
        )
    path = (
        assets.bundled("prompts/meetings/questions.csv")
        if known
        else files.given_path(source, "questions file", [MEETINGS])
    )
    if suffix(path) in SUFFIXES and path.resolve().is_relative_to(corpus_path(folder).resolve()):
        raise InputError(f"{path} would be indexed with the documents. Move it out of their folder.")
    rows = read_rows(
        path, [name for tier in QUESTIONS for name in tier], ["id", "index", "group", *ANSWERS, *SOURCES]
    )
    asked, answers, sources = (
        choose_column(rows, *QUESTIONS),
        choose_column(rows, ANSWERS),
        choose_column(rows, SOURCES),
    )
    names, words = _names(documents), cache(lambda name: comparable(documents[name]))
    samples, unquoted = list[Sample](), []
    for row in rows:
        if not 0 < len(question := row.text(asked)) <= MAX_QUESTION_CHARACTERS:
            raise InputError(
                f"{row.where} has no `{asked or 'question'}` of 1 to {MAX_QUESTION_CHARACTERS:,} characters. "
                "Correct it or delete the row."
            )
        answer, named = row.text(answers), _named_documents(row, sources, names)
        quoted = bool(answer) and any(comparable(answer) in words(name) for name in named or documents)
        unquoted += [row] if answer and not quoted else []
        reference = {"text": answer, "documents": named, "quoted": quoted}
        reference = {key: value for key, value in reference.items() if value}
        samples.append(
            Sample(
                index=len(samples), inputs={"prompt": question}, reference=reference, group=row.text("group")
            )
        )
    warnings = unused_columns(path, rows, [asked, answers, sources, "group"])
    if unquoted:
        warnings.append(
            f"{len(unquoted)} answer(s) are not in their documents word for word, so answer recall leaves them out. "
            f"The first is {unquoted[0].where}."
        )
    if folder == MEETINGS and not known:
        warnings.append(
            "These questions are put to the bundled meetings. Name your own folder with --documents."
        )
    record = AssetRecord(sha256=assets.digest(path), pinned=known)
    return InputSet(
        source if known else path.name, tuple(samples), None, {"prompts": record}, tuple(warnings)
    )


def _names(documents: Mapping[str, str]) -> dict[str, set[str]]:
    """Return the documents that each way of writing a name could mean: its path or its name, with or without suffix."""
    names = defaultdict(set)
    for name in documents:
        path = PurePosixPath(name.casefold())
        for written in (path, path.with_suffix(""), path.name, path.stem):
            names[str(written)].add(name)
    return dict(names)


def _named_documents(row: Row, column: str | None, names: Mapping[str, set[str]]) -> list[str]:
    cell = row.cells.get(column or "")
    if isinstance(cell, list):
        given = [tidy(str(one)) for one in cell]
    else:
        text = row.text(column)
        given = [text] if text.casefold() in names else re.split(r"[;|\n]", text)
    found: list[str] = []
    for name in filter(None, (" ".join(one.replace("\\", "/").split()) for one in given)):
        parts = PurePosixPath(name.casefold()).parts
        # A path may begin with the folder itself, or with those above it.
        meant = next(filter(None, (names.get("/".join(parts[start:])) for start in range(len(parts)))), set())
        if len(meant := meant & {name} or meant) != 1:
            fault = f"could be {' or '.join(sorted(meant)[:3])}" if meant else "is not among the --documents"
            raise InputError(
                f"{row.where}: {name[:200]!r} {fault}. Give its path in their folder, with ; between several."
            )
        found += meant
    return sorted(set(found))
