"""Recall of retrieved passages: of the documents and answers that questions name, or else of the baseline's."""

from collections.abc import Sequence

from genbench.core.records import Generation, Measurement, Sample, Scoring
from genbench.metrics.base import Found, MeanChecker, Outputs, Results, Shares, one_by_one
from genbench.tasks import retrieve
from genbench.tasks.retrieve_inputs import comparable

RUN_WORDS = 4  # in a row, which other passages are unlikely to share by chance


class RecallChecker(MeanChecker):
    name = "recall"

    def __init__(self, documents_sha256: str) -> None:
        self.documents_sha256 = documents_sha256

    @property
    def identity(self) -> dict[str, str]:
        return {"documents": self.documents_sha256[:16]}

    def measure(self, outputs: Outputs, device: str) -> Results:
        return one_by_one(outputs, lambda sample, path: {"passages": retrieve.read(path)})

    def shares(self, sample: Sample, measurement: Measurement) -> Shares:
        found, reference = retrieve.passages(measurement["passages"]), sample.reference
        shares: Shares = {"passages": (len(found), 1)}
        if wanted := set(reference.get("documents", ())):
            found = [(name, text) for name, text in found if name in wanted]  # elsewhere, an answer is chance
            shares["document_recall"] = (100 * len({name for name, _ in found}) / len(wanted), 1)
        if reference.get("quoted"):
            answer = comparable(reference["text"])
            shares["answer_recall"] = (100 * any(answer in comparable(text) for _, text in found), 1)
        return shares

    def texts(self, measured: Sequence[Sample], found: Found) -> dict[int, str]:
        """Return the outputs that only a baseline's can check."""
        unlabelled = (one for one in measured if not one.reference.keys() & {"documents", "quoted"})
        return {one.index: found[one.index]["passages"] for one in unlabelled}


def against_baseline(ours: str, theirs: str) -> Shares:
    """Return the share of the baseline's text that was retrieved again, however it is cut into passages."""
    again, before = _runs(ours), _runs(theirs)
    return {"passage_recall": (100 * len(again & before) / max(len(before), 1), 1)}


def _runs(output: str) -> set[tuple[str, ...]]:
    runs = set()
    for name, text in retrieve.passages(output):
        words = comparable(text).split()
        starts = range(max(1, len(words) - RUN_WORDS + 1))
        runs |= {(name, *words[start : start + RUN_WORDS]) for start in starts}
    return runs


def checker(generation: Generation, scoring: Scoring) -> RecallChecker:
    return RecallChecker(generation.documents_sha256 or "")
