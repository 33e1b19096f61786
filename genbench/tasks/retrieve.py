"""Retrieval for RAG. An output is text: each passage under its document's name in brackets, the best first."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from genbench.core.errors import BrokenOutput, InputError
from genbench.core.records import Sample
from genbench.tasks import retrieve_inputs
from genbench.tasks.base import InputSet, Task

Passage = tuple[str, str]  # its document's name, and its text


class Retrieval(Task):
    title, summary = "Retrieval", "Time the indexing and searching of documents, and gate it on recall."
    options = (
        *("documents", "prompts", "top_k", "chunk_size", "index"),
        *("rerank", "reranker", "query_prefix", "passage_prefix"),
    )
    required = ("documents", "top_k", "chunk_size")
    known_sets = (retrieve_inputs.MEETINGS,)
    unit, volume_unit = "question", "questions"
    priced_unit, priced_count = "million questions", 1_000_000
    suffix, ingests = ".txt", True
    default_metrics = ("passages",)
    main_scores = ("document_recall", "answer_recall")

    @cached_property
    def _corpus(self) -> retrieve_inputs.Corpus:
        source, then = str(self.generation.documents), self.generation.documents_sha256
        corpus = retrieve_inputs.read_corpus(source)
        if then and then != corpus.sha256:
            raise InputError(
                f"The documents in {source} have changed since the run began. Restore them, or start a new run."
            )
        return corpus

    def pinned(self) -> dict[str, Any]:
        if not (source := self.generation.documents):
            return {}
        where = source if source in self.known_sets else str(retrieve_inputs.corpus_path(source))
        return {"documents": where, "documents_sha256": retrieve_inputs.read_corpus(source).sha256}

    def documents(self, afresh: bool = False) -> Mapping[str, str]:
        if afresh:
            vars(self).pop("_corpus", None)
        return self._corpus.documents

    def remarks(self) -> list[str]:
        return self._corpus.warnings

    def inputs(self, source: str, pack: bool = False) -> InputSet:
        return retrieve_inputs.load(source, str(self.generation.documents), self.documents())

    def content(self, samples: Sequence[Sample]) -> list[Any]:
        return [*super().content(samples), self.generation.documents_sha256]

    def receive(self, value: object) -> Callable[[], str]:
        pairs = isinstance(value, list | tuple) and all(
            isinstance(one, list | tuple) and [isinstance(part, str) for part in one] == [True, True]
            for one in value
        )
        if not pairs:
            raise BrokenOutput("is not a list of pairs of strings, each a document's name and a passage")
        text = as_text(value).encode(errors="replace").decode()  # type: ignore[arg-type]
        return lambda: text

    def output_bytes(self) -> int:
        return 4 * (self.generation.top_k or 1) * (self.generation.chunk_size or 1)

    def save(self, data: Any, path: Path) -> None:
        path.write_bytes(data.encode())

    def read(self, path: Path) -> str:
        return read(path)

    def inspect(self, sample: Sample, data: Any) -> str | None:
        """More text would find more answers, so an engine is held to the run's number and size of passages."""
        found, settings = passages(data), self.generation
        if not found or not all(text for _, text in found):
            return "has an empty passage" if found else "has no passage"
        if len(found) > (settings.top_k or 0):
            return f"has {len(found)} passages, where --top-k is {settings.top_k}"
        if (longest := max(len(text) for _, text in found)) > (settings.chunk_size or 0):
            return f"has a passage of {longest:,} characters, where --chunk-size is {settings.chunk_size}"
        unknown = [name for name, _ in found if name not in self.documents()]
        return f"names {unknown[0][:100]!r}, which is not one of the documents" if unknown else None


def as_text(found: Iterable[Passage]) -> str:
    """Return passages as an output. Only a blank line parts them, so they lose their own."""
    blocks = ([f"[{' '.join(name.split())}]", *filter(str.strip, text.splitlines())] for name, text in found)
    return "\n\n".join("\n".join(lines) for lines in blocks)


def passages(output: str) -> list[Passage]:
    blocks = (block.partition("\n") for block in output.strip("\n").split("\n\n") if block)
    return [(heading.removeprefix("[").removesuffix("]"), text) for heading, _, text in blocks]


def read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise BrokenOutput(f"{path.name} cannot be read as UTF-8 text") from error
