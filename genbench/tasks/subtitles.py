"""The spoken words of subtitles and transcripts: once each, and without times, markup or speakers' names."""

import html
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from genbench.core.errors import BrokenOutput
from genbench.core.text import tidy

SUFFIXES = (".srt", ".vtt")
CLOCK = r"\d+(?::\d\d){1,2}(?:[.,]\d+)?"
SECONDS = r"\d+\.\d+s?"
CUE_TIMING = re.compile(rf"({CLOCK}) *--> *({CLOCK})(?: +\w+:\S+)*")
# Only the known tags, so that a transcriber's <inaudible> stays.
CUE_MARKUP = re.compile(
    rf"</?(?:[biucv]|font|lang|ruby)\b[^<>]*>|<rt>[^<]*(?:</rt>)?|<{CLOCK}>|\{{\\[^{{}}]*\}}", re.I
)
# [00:01.500 --> 00:03.000], [1.50s -> 3.00s], [00:01:30] and Whisper's <|1.50|>
TIMESTAMP = re.compile(
    rf"\[ *(?:(?:{CLOCK}|{SECONDS}) *-+>? *(?:{CLOCK}|{SECONDS})|{CLOCK}) *\]|<\|{SECONDS}\|>"
)
LABEL = re.compile(rf"(?:{TIMESTAMP.pattern})?[-> ]*(\w[^:\uff1a!?\[]{{0,50}})(?::(?!\S)|\uff1a)\s*")
NUMBERED_SPEAKER = re.compile(r"(?i)(speaker|spk)[ _]?(\d+|[a-z]|one|two|three|four|five)")
MAX_NAME_WORDS = 5
LABELLED_SHARE = 0.8  # of the cues: a meeting tool names the speaker of each
FLASH_S = 0.05  # video sites put a cue that is too brief to read between two rolling ones


class Cue(NamedTuple):
    lines: list[str]  # without markup
    marked: str  # its text with the markup, if that sets a part of it off
    seconds: float


def plain_text(text: str) -> str:
    """Return the words on one line, or raise BrokenOutput. `text` must still have its line ends."""
    return " ".join(TIMESTAMP.sub(" ", spoken(text)).split())


def spoken(text: str) -> str:
    """Return the text without speakers' names and, if it is SRT or WebVTT, without all that those add."""
    return " ".join(_without_names(turns(text)))


def turns(text: str) -> list[list[str]]:
    """Return the new lines of each cue, or else each line of a plain text, with any speakers' names."""
    text = "\n".join(tidy(text).splitlines())
    # YouTube begins its cues with a line of one space, which would end them once it is stripped.
    lines = [line.strip() for line in re.sub(r"(?m)^(?=.*-->)(.*\n) +\n", r"\1", text).splitlines()]
    is_vtt = bool(lines) and lines[0].startswith("WEBVTT")
    if is_vtt or any(map(CUE_TIMING.fullmatch, lines)):
        return [turn for turn in _unrolled(list(_without_repaints(_cues(lines, is_vtt)))) if any(turn)]
    return [[line] for line in lines if line]


def _cues(lines: list[str], is_vtt: bool) -> Iterator[Cue]:
    import webvtt

    remedy = "Give each cue its timing, and no blank line inside it"
    try:
        parsed = webvtt.from_buffer(lines if is_vtt else _as_srt(lines), format="vtt" if is_vtt else "srt")
    except (webvtt.errors.MalformedFileError, webvtt.errors.MalformedCaptionError) as error:
        raise BrokenOutput(f"The subtitles are neither SRT nor WebVTT. {remedy}") from error
    # The parser skips what it does not understand, which would lose words without notice.
    text = " ".join(line for line in lines if not CUE_TIMING.match(line) and not line.isdecimal())
    if lost := Counter(text.split()) - Counter(parsed.content.split()):
        raise BrokenOutput(f"The subtitles have {' '.join(lost)[:60]!r} outside any cue. {remedy}")
    for caption in parsed.captions:
        # A dash is a new speaker.
        undashed = (re.sub(r"^((?:<[^<>]*>)*)-+(?!\d)", r"\1", line) for line in caption.lines)
        shown = (" ".join(html.unescape(CUE_MARKUP.sub("", line)).split()) for line in undashed)
        whole = " ".join(caption.lines)
        is_marked = sum(bool(piece.strip()) for piece in CUE_MARKUP.split(whole)) > 1
        seconds = _seconds(caption.end) - _seconds(caption.start)
        yield Cue(list(filter(None, shown)), whole if is_marked else "", seconds)


def _as_srt(lines: Sequence[str]) -> list[str]:
    """Give each cue the number and the full times that the parser needs, and that tools often leave out."""

    def full(clock: str) -> str:
        whole, _, fraction = clock.replace(",", ".").partition(".")
        return f"{'0:' * (2 - whole.count(':'))}{whole},{fraction:0<3.3}"

    srt = ["1", "0:00:00,000 --> 0:00:01,000"]  # for any words before the first timing
    for line, following in pairwise([*lines, ""]):
        if timing := CUE_TIMING.fullmatch(line):
            srt += ["", "1", f"{full(timing[1])} --> {full(timing[2])}"]
        elif not (line.isdecimal() and CUE_TIMING.fullmatch(following)):
            srt.append(line)
    return srt


def _seconds(clock: str) -> float:
    return sum(float(field) * 60**place for place, field in enumerate(reversed(clock.split(":"))))


def _without_repaints(cues: Iterator[Cue]) -> Iterator[list[str]]:
    """Drop the cues that only move a highlight along. One that comes back to a word begins a true repeat."""
    shown: list[str] = []
    marks: set[str] = set()
    for cue in cues:
        is_repaint = cue.lines == shown and (cue.marked not in marks if cue.marked else bool(marks))
        is_flash = cue.seconds < FLASH_S and not cue.marked and not _new_lines(shown, cue.lines)
        if cue.lines and not is_repaint and not is_flash:
            shown, marks = cue.lines, set()
            yield shown
        marks |= {cue.marked} - {""}


def _unrolled(cues: list[list[str]]) -> list[list[str]]:
    """Return each cue's new lines, if most cues carry old ones on. Elsewhere a repeat was spoken twice."""
    fresh = [_new_lines(before, lines) for before, lines in pairwise(cues)]
    carrying = [lines for lines, new in zip(cues[1:], fresh, strict=True) if new and new != lines]
    rolls = 2 * sum(len(lines) > 1 for lines in carrying) >= max(1, sum(len(lines) > 1 for lines in cues[1:]))
    grows = 2 * len(carrying) >= max(4, len(fresh))
    return [cues[0], *fresh] if rolls or grows else cues


def _new_lines(before: list[str], lines: list[str]) -> list[str]:
    """Return the lines without the last lines of the cue before, if they begin with those."""
    text = "\n".join(lines)
    kept = (" ".join(before[first:]) for first in range(max(0, len(before) - 4), len(before)))
    rests = [text[len(old) + 1 :] for old in kept if f"{' '.join(lines)} ".startswith(f"{old} ")]
    return min(filter(None, rests), key=len, default="").splitlines() if rests else lines


def _without_names(turns: Sequence[list[str]]) -> Iterator[str]:
    """Yield the lines without "Ann Lee:". Spoken words may end in a colon too, so the whole text decides."""

    def label(line: str) -> str:
        found = LABEL.match(line)
        name = re.sub(r"\(.*\)", "", found[1]).strip() if found else ""
        return name if len(name.split()) <= MAX_NAME_WORDS else ""

    def is_name(name: str) -> bool:
        return name[:1].isupper() and not name.split()[-1][0].islower()

    openings = [label(turn[0]) for turn in turns]
    names = [name for turn in turns for name in map(label, turn) if is_name(name)]
    labels_all = len(turns) > 1 and sum(map(bool, openings)) >= LABELLED_SHARE * len(turns)
    # "Chapter One" and "Chapter Two" neither recur nor begin differently, as speakers' names do.
    take_turns = len(set(names)) < len(names) or len({name.split()[0] for name in names}) > 1
    labels_changes = take_turns and is_name(openings[0])
    for turn in turns:
        for number, line in enumerate(turn):
            name = label(line)
            is_speaker = (
                (labels_all and not number)
                or (is_name(name) and (labels_all or labels_changes))
                or (name.isupper() and len(turns) > 1 and not line.isupper())  # as captions for the deaf do
                or NUMBERED_SPEAKER.fullmatch(name)
            )
            yield LABEL.sub("", line, count=1) if name and is_speaker else line
