"""What can be measured in written replies with no scoring model, alone and against the baseline's replies."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

import regex

from genbench.core.records import Generation, Measurement, Sample, SampleScores, Scoring
from genbench.metrics.base import Found, MeanChecker, Outputs, Results, Shares, one_by_one
from genbench.tasks import text, transcripts

SHORT_ANSWER = 5  # words. Nobody gives a longer answer word for word, so only ROUGE scores it
LOOPED_SHARE = 0.2  # of a reply that only repeats itself
CANNED_CHARACTERS = 30  # a shorter reply may be the honest label of many prompts
ARTICLES = ("a", "an", "the")
SHARED_WEIGHT = 0.1  # in the overlap, of a word in the opening that two replies share

# Scripts that put no spaces between words are compared character by character.
_SINGLY = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_PIECE = regex.compile(rf"(?V1)[[\p{{L}}\p{{N}}\p{{M}}]--[{_SINGLY}]]+|\S")
_XML_CALL = re.compile(r"<function=([^>\s]+)>(?:\s*<parameter=(\w+)>([^<]*))?")  # as Qwen3-Coder writes one
_JSON_CALL = re.compile(r'\{\s*"(?:name|arguments|parameters)"\s*:')
SHELL_OPERATORS = ("&&", "||", ";", "|", "&", "(", "\n")
SHELL_WRAPPERS = ("sudo", "env", "time", "nohup")


class ReplyChecker(MeanChecker):
    name = "replies"

    def measure(self, outputs: Outputs, device: str) -> Results:
        return one_by_one(outputs, self._read)

    def _read(self, sample: Sample, path: Path) -> Measurement:
        return {"text": (reply := transcripts.read_lines(path)), "loop": transcripts.loop(reply)}

    def shares(self, sample: Sample, measurement: Measurement) -> Shares:
        reply, right = measurement["text"], sample.reference.get("text", "")
        answer = text.answer(reply)
        shares: Shares = {
            "reply_length": (len(_flat(reply)), 1),
            "loops": (100 * (measurement["loop"] > LOOPED_SHARE), 1),
        }
        if 0 < len(_bare(right)) <= SHORT_ANSWER:
            every = [right, *sample.reference.get("other_texts", ())]
            shares["exact_match"] = (100 * (_bare(answer) in map(_bare, every)), 1)
        if recorded := sample.reference.get("tool_calls"):
            theirs = Counter(one for call in recorded for one in _actions(**call["function"]))
            ours = Counter(one for call in calls(answer) for one in _actions(*call))
            shares["tool_call_match"] = (100 * (ours & theirs).total() / (ours | theirs).total(), 1)
        return shares

    def summarise(self, measured: Sequence[Sample], found: Found) -> dict[str, SampleScores]:
        first: dict[str, Sample] = {}
        canned: SampleScores = {}
        for sample in measured:
            other = first.setdefault(reply := _flat(found[sample.index]["text"]), sample)
            differ = text.messages(other) != text.messages(sample) and not (
                sample.reference and other.reference == sample.reference
            )
            canned[sample.index] = (100 * (differ and len(reply) >= CANNED_CHARACTERS), 1)
        return super().summarise(measured, found) | {"canned": canned}

    def texts(self, measured: Sequence[Sample], found: Found) -> dict[int, str]:
        """Return the replies that only a baseline's can check, as they have no right answer."""
        return {one.index: found[one.index]["text"] for one in measured if not one.reference.get("text")}


@lru_cache(maxsize=1 << 15)
def against_baseline(one: str, other: str) -> Shares:
    """Compare two greedy replies, which have little to do with each other once they have parted.

    Until then, each word is a choice that both made from the same context. The share of equal choices does not
    depend on the replies' length. The overlap is ROUGE-1, mostly of the rest, which shows whether that is on topic.
    """
    ours, theirs = _PIECE.findall(one), _PIECE.findall(other)
    same = next((place for place, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), None)
    same = min(len(ours), len(theirs)) if same is None else same
    rest, their_rest = (Counter(map(str.casefold, words[same:])) for words in (ours, theirs))
    opening = 2 * SHARED_WEIGHT * same
    return {
        "agreement": (100 * same, same + (ours != theirs)),
        "overlap": (
            100 * (opening + 2 * (rest & their_rest).total()),
            opening + rest.total() + their_rest.total(),
        ),
    }


def _flat(reply: str) -> str:
    return " ".join(reply.split())


def _bare(answer: str) -> list[str]:
    """Return an answer's words without case, articles or punctuation. A number keeps its sign and its point."""
    folded = regex.sub(r"(?<=\d),(?=\d{3})", "", answer.casefold())
    words = regex.findall(r"-?\d+(?:\.\d+)?|[\p{L}\p{M}]+|[\p{Sm}\p{So}#]", folded)
    return [word for word in words if word not in ARTICLES] or words


def calls(reply: str) -> Iterator[tuple[str, Any]]:
    """Yield the name and the arguments of each tool call in a reply, in the forms that chat templates use."""
    for name, parameter, value in _XML_CALL.findall(reply):
        yield name, {parameter: value.strip()}
    end = 0
    for start in _JSON_CALL.finditer(reply):
        with suppress(ValueError, RecursionError):
            if start.start() >= end:
                call, end = json.JSONDecoder().raw_decode(reply, start.start())
                if isinstance(call.get("name"), str) and call.keys() & {"arguments", "parameters"}:
                    yield call["name"], call.get("arguments", call.get("parameters"))


def _actions(name: str, arguments: Any) -> list[str]:
    """Return the tool's name, or the executables that a shell command runs, which MLPerf's edge agent compares."""
    with suppress(ValueError, RecursionError):
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    command = arguments.get("command", arguments.get("cmd")) if isinstance(arguments, dict) else None
    if not isinstance(command, str):
        return [name]
    lexer = shlex.shlex(command.partition("<<")[0], posix=True, punctuation_chars="();<>|&\n")
    lexer.whitespace, lexer.whitespace_split = " \t\r", True
    found, awaited = [], True
    with suppress(ValueError):  # a quote that is never closed
        for word in lexer:
            if word in SHELL_OPERATORS or not word.strip("&|;\n"):
                awaited = True
            elif awaited and word not in SHELL_WRAPPERS and "=" not in word:
                found.append(f"{name} {PurePosixPath(word).name.rstrip('0123456789.')}")
                awaited = False
    return found or [name]


def checker(generation: Generation, scoring: Scoring) -> ReplyChecker:
    return ReplyChecker()
