"""Transcripts: reading them, normalising them to words, and finding loops in them."""

import importlib.util
import re
import sys
import unicodedata
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from types import ModuleType

import numpy as np

from genbench.core.errors import BrokenOutput, first_line
from genbench.core.text import decode
from genbench.tasks import spelling, subtitles

MAX_TRANSCRIPT_BYTES = 4 << 20  # six hours of speech make about a tenth of this
# Lengths are in bytes of UTF-8 without spaces, which follow the number of tokens in any script.
MIN_REPEATS = 4
MIN_REDUNDANT_BYTES = 60  # "no, no, no" and a stutter are far shorter
MAX_PERIOD_BYTES = 1000

# Written without spaces between words, so errors are counted by character.
BY_CHARACTER = frozenset({"zh", "yue", "ja", "th", "lo", "my", "km", "bo"})
# Marks that writers may leave out: Hebrew points, and Arabic vowels with the stretching stroke.
OPTIONAL_MARKS = re.compile("[\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7\u064b-\u0652\u0670\u0640]")
CHINESE = frozenset({"zh", "yue"})
TYPOGRAPHIC_APOSTROPHE = re.compile(r"(?<=\w)[\u2018\u2019\u02bc\u00b4`](?=\w)")
NOT_SCORED = re.compile("(?i)ignore_time_segment_in_scoring")  # the mark of Kaldi's and NIST's tools
FILLERS = re.compile(r"h*m+|mhm|u+[hm]+|huh|a+h+|eh|erm?")  # more than Whisper's normaliser drops
AUTO = "auto"
# For AUTO: a pattern that shows how a reference must be scored, with a language that is scored in that way.
SIGNS = {
    "[\u3040-\u30ff\u0e00-\u0eff\u0f00-\u109f\u1780-\u17ff]": "ja",  # scripts without spaces, other than Chinese
    "[\u3400-\u9fff]": "zh",
    r"(?i)\b(the|and|you|that|with|this|have|his|she|they|were|are|our|your|not|from|would|there|which|it's)\b": "en",
    "[\u0600-\u06ff]": "ar",
    "[\u0590-\u05ff\u0900-\u0dff\uac00-\ud7af]": "hi",  # other scripts whose languages have a decimal point
}


class Normaliser:
    """`language` is one of Whisper's codes, or AUTO. `own_transcripts` is for every set but MLPerf's."""

    # Its part of a checker's identity. Count it up whenever a user's transcripts may give other words.
    OWN_RULES = "own transcripts (rules 2)"

    def __init__(self, language: str = "en", own_transcripts: bool = False) -> None:
        self.own_transcripts = own_transcripts
        language = re.split("[-_]", language.strip().lower())[0]
        self.language = "en" if language == "english" else language

    def expects_words(self, reference: str | None) -> bool:
        """Return whether a blank output is a fault. It is not for a reference of fillers and tags alone."""
        if not reference:
            return False
        if self.language == AUTO:
            return Normaliser(scored_as(reference), self.own_transcripts).expects_words(reference)
        try:
            words = self._own_words(reference)
        except BrokenOutput:
            return True
        return not all(self.language == "en" and FILLERS.fullmatch(word) for word in words)

    def words(self, text: str) -> list[str]:
        if self.own_transcripts:
            return self._own_words(text)
        if self.language == "en":
            # MLPerf deletes other characters rather than spacing them: "3.5" is 35, and "café" is "caf".
            return _english_words(re.sub(r"[^a-z0-9 '$%+-]", "", text.lower()))
        return self._other_words(text)

    def _own_words(self, text: str) -> list[str]:
        text = NOT_SCORED.sub(" ", subtitles.plain_text(text))
        if self.language == "en":
            visible = "".join(character for character in text if unicodedata.category(character) != "Cf")
            return _english_words(TYPOGRAPHIC_APOSTROPHE.sub("'", visible))
        words = self._other_words(text)
        return list(_simplified("".join(words))) if self.language in CHINESE else words

    def _other_words(self, text: str) -> list[str]:
        text = text.replace("I", "\u0131") if self.language in ("tr", "az") else text
        words = _basic_words(text, self.language if self.own_transcripts else None)
        return list("".join(words)) if self.language in BY_CHARACTER else words

    def is_scored(self, reference: str | None) -> bool:
        if reference is None:
            return False
        return not (self.own_transcripts and NOT_SCORED.search(reference) and not self.words(reference))


def scored_as(reference: str) -> str:
    """Return a language whose normaliser suits the reference. German stands for all that share the basic one."""
    return next((language for pattern, language in SIGNS.items() if re.search(pattern, reference)), "de")


def read_transcript(path: Path) -> str:
    """Return the text on one line, as other tools write a line for each segment."""
    text = read_lines(path)
    return (
        subtitles.plain_text(text)
        if path.suffix.lower() in subtitles.SUFFIXES
        else re.sub(r"[\r\n\t]+", " ", text)
    )


def read_lines(path: Path) -> str:
    """Return a saved output's text exactly, or raise BrokenOutput."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TRANSCRIPT_BYTES + 1)
        if len(data) > MAX_TRANSCRIPT_BYTES:
            raise BrokenOutput(
                f"{path.name} is over {MAX_TRANSCRIPT_BYTES >> 20} MiB, too long for a transcript"
            )
        return decode(data, path)
    except FileNotFoundError:
        raise BrokenOutput(f"{path.name} is missing") from None
    except OSError as error:
        raise BrokenOutput(f"{path.name} cannot be read ({error.strerror})") from error
    except ValueError as error:
        raise BrokenOutput(f"{path.name} is not text ({first_line(error)}). Save it as UTF-8") from error


def _english_words(text: str) -> list[str]:
    try:
        return _english_normaliser()(text).split()
    except (AssertionError, ValueError) as error:  # a number past Python's limit of 4,300 digits
        raise BrokenOutput(f"Whisper's normaliser fails on {text[:40]!r}...") from error


def _simplified(chinese: str) -> str:
    # OpenCC leaves Taiwan's form of the particle zhe, as Simplified text has that character in other words.
    return _to_simplified()(chinese).replace("\u8457", "\u7740")


@cache
def _to_simplified() -> Callable[[str], str]:
    import opencc

    return opencc.OpenCC("t2s").convert


@cache
def _english_normaliser() -> Callable[[str], str]:
    # An output may equal its reference.
    return lru_cache(2)(whisper_module("normalizers").EnglishTextNormalizer())


@cache
def whisper_module(name: str) -> ModuleType:
    """Import one module of openai-whisper without the package, which takes seconds as it imports torch."""
    package = importlib.util.find_spec("whisper")
    assert package and package.origin
    base = Path(package.origin).with_name(name)
    source = base / "__init__.py" if base.is_dir() else base.with_suffix(".py")
    spec = importlib.util.spec_from_file_location(f"genbench_whisper_{name}", source)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _basic_words(text: str, language: str | None) -> list[str]:
    """Apply Whisper's basic normaliser, but keep marks: it would cut Hindi or Thai words at every vowel sign.

    With a `language`, numbers and letters also get one spelling.
    """

    def spaced(character: str) -> str:
        category = unicodedata.category(character)
        return " " if category[0] in "SP" else "" if category == "Cf" else character

    def clean(lowered: str) -> str:
        lowered = spelling.numbers(lowered, language) if language else lowered
        composed = unicodedata.normalize("NFKC", lowered).replace("i\u0307", "i")  # a lowered Turkish capital
        bare = OPTIONAL_MARKS.sub("", composed)
        bare = spelling.letters(bare.lower(), language) if language else bare
        return "".join(map(spaced, bare)).replace(spelling.POINT, ".")

    normaliser = whisper_module("normalizers").BasicTextNormalizer()
    normaliser.clean = clean
    return normaliser(text).split()


def loop(text: str) -> float:
    """Return the share of a transcript that only repeats the start of a loop; 0.0 if there is no loop."""
    raw = "".join(text.casefold().split()).encode(errors="replace")
    # Any loop holds a whole piece of half its least length, which comes again within one period.
    half = MIN_REDUNDANT_BYTES // 2
    starts = range(0, len(raw) - half, half)
    if all(raw.find(raw[at : at + half], at + 1, at + half + MAX_PERIOD_BYTES) < 0 for at in starts):
        return 0.0
    data = np.frombuffer(raw, np.uint8)
    redundant = np.zeros(len(data), bool)
    for period in range(1, min(MAX_PERIOD_BYTES, len(data) // MIN_REPEATS) + 1):
        repeats = (data[period:] == data[:-period]).tobytes() + b"\0"
        shortest_run = b"\1" * max(MIN_REDUNDANT_BYTES, (MIN_REPEATS - 1) * period)
        end = 0
        while (start := repeats.find(shortest_run, end)) >= 0:
            end = repeats.index(0, start)
            redundant[start + period : end + period] = True
    return float(redundant.mean())
