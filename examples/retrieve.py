"""Your own retriever: genbench retrieve --engine examples/retrieve.py:load

This one needs no model. It ranks each document's lines by the rare words that they share with the question.
"""

import re
from collections import Counter
from collections.abc import Callable

import genbench


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))


def load(settings: genbench.EngineSettings) -> Callable:
    def ingest(documents: dict[str, str]) -> Callable:  # timed as ingestion
        lines = [(name, line) for name, text in documents.items() for line in text.splitlines() if line]
        index = {(name, line[: settings.chunk_size]): words(line) for name, line in lines}
        counts = Counter(word for own in index.values() for word in own)

        def search(question: str) -> list[tuple[str, str]]:
            asked = words(question)
            ranked = sorted(
                index, key=lambda one: -sum(1 / counts[word] for word in sorted(asked & index[one]))
            )
            return ranked[: settings.top_k]

        return lambda requests: [search(request.prompt) for request in requests]

    return ingest
