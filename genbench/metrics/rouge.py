"""ROUGE: exactly MLPerf's for its own set, and in any script and with no download for other texts."""

import io
import unicodedata
import zipfile
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import regex
from rapidfuzz.distance import Indel

from genbench.core import assets
from genbench.core.errors import BrokenOutput
from genbench.core.records import AssetRecord, Generation, Measurement, Sample, Scoring
from genbench.metrics.base import MeanChecker, Outputs, Results, Shares, one_by_one, records
from genbench.tasks.text import answer

KINDS = ("rouge1", "rouge2", "rougeL", "rougeLsum")
# Scripts that put no spaces between words are compared character by character, and so are emoji.
_SINGLY = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{So}"
_WORD = regex.compile(rf"(?V1)[{_SINGLY}]\p{{M}}*|[[\p{{L}}\p{{N}}\p{{M}}]--[{_SINGLY}]]+")


def words(text: str) -> list[str]:
    """Return a text's words in any script. Those of an ASCII text are rouge-score's, stemmed."""
    return [_stem(word) for word in _WORD.findall(unicodedata.normalize("NFKC", text).casefold())]


def agreement(one: str, other: str) -> float:
    """Return the ROUGE-L F-measure of two texts, from 0 to 1. Texts without words agree only if they are equal."""
    numbers: dict[str, int] = {}  # rapidfuzz would compare the words by their hashes
    pair = [[numbers.setdefault(word, len(numbers)) for word in words(text)] for text in (one, other)]
    return Indel.normalized_similarity(*pair) if numbers else float(one.strip() == other.strip())


class RougeChecker(MeanChecker):
    """`official`: as MLPerf's evaluation.py, which drops every letter outside ASCII and needs NLTK's Punkt model."""

    name = "ROUGE"

    def __init__(self, official: bool, with_length: bool = True) -> None:
        self.official, self.with_length = official, with_length

    @property
    def identity(self) -> dict[str, str]:
        rules = "MLPerf's" if self.official else "any script"
        return {"rouge": f"{rules}, rouge-score {version('rouge-score')}"}

    def prepare(self, samples: Sequence[Sample]) -> dict[str, AssetRecord]:
        needed = self.official and any(sample.reference.get("text") for sample in samples)
        return records([assets.fetch(assets.official("punkt"))] if needed else [])

    def measure(self, outputs: Outputs, device: str) -> Results:
        return one_by_one(
            outputs, lambda sample, path: self.compare(sample.reference.get("text"), _read(path))
        )

    def shares(self, sample: Sample, measurement: Measurement) -> Shares:
        return {name: (value, 1) for name, value in measurement.items() if name in KINDS or self.with_length}

    def compare(self, reference: str | None, reply: str) -> Measurement:
        """Return each ROUGE out of 100, and MLPerf's length of the reply. With no reference there are no scores."""
        if not reference:
            return {}
        split = _sentence_splitter(self.official)
        reply = reply if self.official else answer(reply)
        reference, reply = ("\n".join(split(text.strip())) for text in (reference, reply))
        scores = _scorer(self.official).score(reference, reply)
        return {kind: 100.0 * scores[kind].fmeasure for kind in KINDS} | {"gen_len": len(reply)}


def _read(path: Path) -> str:
    try:
        return path.read_bytes().decode("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise BrokenOutput(f"{path.name} cannot be read as UTF-8 text") from error


@lru_cache(maxsize=1 << 16)
def _stem(word: str) -> str:
    return _stemmer().stem(word) if len(word) > 3 and word.isascii() else word


@cache
def _stemmer() -> Any:
    from nltk.stem.porter import PorterStemmer

    return PorterStemmer()


@cache
def _scorer(official: bool) -> Any:
    from rouge_score import rouge_scorer, tokenizers

    # Given no tokenizer, RougeScorer logs through absl, which adds a handler to Python's root logger.
    tokenizer = tokenizers.DefaultTokenizer(use_stemmer=True) if official else SimpleNamespace(tokenize=words)
    return rouge_scorer.RougeScorer(KINDS, tokenizer=tokenizer)


@cache
def _sentence_splitter(trained: bool) -> Callable[[str], list[str]]:
    """Return `nltk.sent_tokenize`, or the same algorithm without its English abbreviations."""
    from nltk.tabdata import PunktDecoder
    from nltk.tokenize.punkt import PunktParameters, PunktSentenceTokenizer

    parameters, decoder = PunktParameters(), PunktDecoder()
    if trained:  # NLTK's own loader reads only from its data folders
        with zipfile.ZipFile(assets.fetch(assets.official("punkt")).path) as archive:

            def table(name: str) -> io.StringIO:
                return io.StringIO(archive.read(f"punkt_tab/english/{name}").decode())

            parameters.collocations = set(decoder.tab2tups(table("collocations.tab")))
            parameters.sent_starters = decoder.txt2set(table("sent_starters.txt"))
            parameters.abbrev_types = decoder.txt2set(table("abbrev_types.txt"))
            parameters.ortho_context = decoder.tab2intdict(table("ortho_context.tab"))
    return PunktSentenceTokenizer(parameters).tokenize


def checker(generation: Generation, scoring: Scoring) -> RougeChecker:
    official = not scoring.own_transcripts
    return RougeChecker(official, with_length=official or "gen_len" in scoring.metrics)
