"""The outputs that a run's page shows: the worst of its own, and those that lost most beside the baseline's.

Posters and the baseline's outputs are attached: they lie in a subfolder of the run, so that the page stays whole
wherever that is copied. A name says what its file was made from, so one that is there already is kept, even when its
source is gone. The user's recordings are attached only under --copy-inputs, and else played from where they lie.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import fmean

import soundfile
from rapidfuzz.distance import Levenshtein

from genbench import metrics
from genbench.core import assets
from genbench.core.errors import BrokenOutput, InputError
from genbench.core.history import Finished
from genbench.core.records import Measurement, Sample, Scores
from genbench.core.store import BaselineOutputs, RunFolder, write_whole
from genbench.gate.scores import worst
from genbench.metrics.wer import forgive_compounds
from genbench.report import baseline
from genbench.report.blocks import Block, Gallery, Heading, Output, Sentence, Span, Text
from genbench.report.explanation import RunView
from genbench.report.numbers import named_score
from genbench.report.pages import kind_of
from genbench.tasks import audio, embedded, media

FOLDER = "report"
OWN_NAME = re.compile(r"(poster|clip|baseline)-[0-9a-f-]+\.\w+")
POSTER_PX = 640
MAX_AUDIO_S = 120  # more than the words that the page shows of one transcript
MAX_TEXT = 600  # characters
MAX_TRANSCRIPT = 200  # words
DIGEST_CHARACTERS = 16
MARKS = {"same": Span(""), "missed": Span("", "pass", "ins"), "wrong": Span("", "fail", "del")}
KEY = (
    " Marked: ",
    Span("wrongly transcribed", "fail", "del"),
    " and ",
    Span("really said", "pass", "ins"),
    ".",
)

Words = Sequence[tuple[str, str]]  # each after its key in MARKS


def worst_first(view: RunView) -> Iterator[Block]:
    """Yield the gallery of the run's own outputs, with the broken ones first."""
    if not (lines := _latest(view)):
        return
    scores, places = view.scores, defaultdict(list)
    for name, sample_scores in scores.per_sample.items() if scores else ():
        if metrics.find(name).by_sample and metrics.find(name).module:
            for place, index in enumerate(worst(name, sample_scores)):
                places[index].append(place / len(sample_scores))
    unmeasured = set(scores.samples) - set(places) if scores and scores.problems else set()

    def rank(index: int) -> tuple[float, ...]:
        line = lines[index]
        return (
            not line.problem,
            index not in unmeasured,
            not _faults(line),
            fmean(places.get(index, [1])),
            index,
        )

    shown = sorted(lines, key=rank)[: view.task.gallery_size[0]]
    marks, outputs = _marks(view.folder, scores, set(shown)), []
    for index in shown:
        output, line = _output(view, lines[index], marks.get(index)), lines[index]
        number = Span(f"Sample {index}", link=f"outputs/{line.file}" if line.file else "")
        own = [*_own_scores(scores, index), *_own_scores(scores, index, moved=True)]
        details = [*output.details, (number, "".join(f" · {one}" for one in own))]
        files = [*output.files, *recording(view, index, marks.get(index))]
        outputs.append(replace(output, title=cut(view.label(index)), files=files, details=details))
    count = f"{'All' if len(shown) == len(lines) else f'{len(shown)} of'} {len(lines):,}"
    yield Heading("Outputs")
    yield Sentence((count, ", worst first." if scores else ".", *(KEY if marks else ())), "soft")
    if view.run.settings.model is None and not view.run.imported and not view.run.settings.user_engine:
        yield Sentence("The model has random weights, so these outputs mean nothing.", "ungated")
    yield Gallery(outputs)


def beside_the_baseline(view: RunView) -> Iterator[Block]:
    """Yield the samples that lost most, or else moved most, each beside the baseline's."""
    if not (lost := baseline.losses(view)) or not (origin := lost.ours.origin or view.run.origin):
        return
    shown = (lost.indices or baseline.moved_most(lost.ours))[: view.task.gallery_size[1]]
    unit, lines, source = view.task.unit, _latest(view), BaselineOutputs(origin, lost.theirs)
    marks = _marks(view.folder, lost.ours, shown)
    their_marks = _marks(source.folder, lost.theirs, shown) if source.lines else {}
    which = "lost" if lost.indices else "moved"
    yield Heading(f"The {unit}s that {which} most" if shown else f"No {unit} got worse")
    fell = f"{metrics.find(lost.score).label} fell in {len(lost.indices):,} of {lost.compared:,} {unit}s"
    note = view.result.accuracy.note or ""
    yield Sentence((f"{fell}, and rose in {lost.gained:,}. {note}", *(KEY if marks else ())), "soft")
    for index in shown:
        sides = [
            (
                "Baseline",
                _their_output(view, source, lost.theirs, index, their_marks.get(index)),
                lost.theirs,
            ),
            ("This run", _output(view, lines[index], marks.get(index)), lost.ours),
        ]
        outputs = [
            replace(output, title=side, details=[*output.details, " · ".join(_own_scores(scores, index))])
            for side, output, scores in sides
        ]
        title = (
            Span(cut(view.label(index)), style="bold"),
            Span(f"\u2003{lost.change(index)}" if lost.indices else "", "fail", "bold"),
            Span("\u2003" + " · ".join(_own_scores(lost.ours, index, moved=True)), "soft"),
        )
        yield Gallery(outputs, title, recording(view, index, marks.get(index)))


def _latest(view: RunView) -> dict[int, Finished]:
    """Return the line of each output that was kept or broken, with the problem that any of its lines had."""
    kept = {line.index: line for line in view.lines if line.file}
    broken = {
        line.index: line for line in view.lines if line.problem and not (line.failed and line.index in kept)
    }
    return kept | {
        index: kept.get(index, line).model_copy(update={"problem": line.problem})
        for index, line in broken.items()
    }


def _faults(line: Finished) -> list[str]:
    found = [line.problem, line.loop and "repeats itself in a loop", line.cut_off and "was cut off"]
    return [fault for fault in found if isinstance(fault, str)]


def _output(view: RunView, line: Finished, marks: Words | None) -> Output:
    path, faults = view.folder.output(line), _faults(line)
    if not line.file or not path.is_file():
        return Output(details=_said(faults or ["is no longer in outputs/"]))
    if view.kind != "text":
        shown = _played(view, f"outputs/{line.file}", str(line.sha256)[:DIGEST_CHARACTERS])
        return replace(shown, text=_marked(marks or ()), details=_said(faults))
    right = not marks and view.folder.samples[line.index].reference.get("text")
    details = [*_said(faults), *([f"Right answer: {cut(right)}"] if right else [])]
    try:
        return Output(text=_marked(marks or [("same", cut(view.task.read(path)))]), details=details)
    except BrokenOutput as broken:
        return Output(details=_said(faults or [str(broken)]))


def _their_output(
    view: RunView, source: BaselineOutputs, theirs: Scores, index: int, marks: Words | None
) -> Output:
    def copy(target: Path) -> None:
        path = source.path(index)
        if view.kind == "text":
            target.write_text(json.dumps(marks or [("same", cut(view.task.read(path)))]), "ascii")
        else:
            embedded.copy(path, target)

    if view.kind == "text" and not marks and index in theirs.texts:
        return Output(text=cut(theirs.texts[index]))
    suffix = ".json" if view.kind == "text" else view.suffix
    content = f"{theirs.outputs[:DIGEST_CHARACTERS]}-{index:05}"
    if not (link := attach(view, f"baseline-{content}{suffix}", copy)):
        return Output(details=_said(["is no longer in the baseline's folder"]))
    if view.kind == "text":
        return Output(text=_marked(json.loads((view.folder.path / link).read_bytes())))
    return _played(view, link, content)


def _played(view: RunView, link: str, content: str) -> Output:
    """Return a media file, with a poster if it is a video. `content` is a digest that stands for it."""
    draw = partial(_write_poster, view.folder.path / link)
    return Output(
        files=[link], poster=attach(view, f"poster-{content}.jpg", draw) if kind_of(link) == "video" else ""
    )


def recording(view: RunView, index: int, marks: Words | None = None) -> list[str]:
    """A sample's recording is offered only where there is a reason to listen: its output is not known to be right."""
    sample = view.folder.samples[index]
    is_right = marks and all(kind == "same" for kind, _ in marks) and len(marks) <= MAX_TRANSCRIPT
    if is_right or "audio" not in sample.media:
        return []
    name = f"clip-{index:05}.mp3"
    if view.run.copy_inputs or (view.folder.path / FOLDER / name).is_file():
        return [link] if (link := attach(view, name, partial(write_clip, sample))) else []
    clip = sample.media["audio"]
    part = f"#t={clip.start_s or 0:.3f}" + (f",{clip.end_s:.3f}" if clip.end_s else "")
    part = part if clip.start_s or clip.end_s else ""
    return [Path(file).absolute().as_uri() + part for file in clip.files] if _is_at_hand(sample) else []


def _is_at_hand(sample: Sample) -> bool:
    """Say whether the sample's files are still those that the run read."""
    with suppress(OSError):
        return all(assets.remembered_sha256(Path(name)) == sha256 for name, sha256 in sample.digests.items())
    return False


def _said(faults: Sequence[str]) -> list[Text]:
    return [Span(f"This output {fault}.", "fail", "bold") for fault in faults]


def _own_scores(scores: Scores | None, index: int, moved: bool = False) -> list[str]:
    """Return one sample's scores: either those of its quality, or those of how far it moved."""
    per_sample = scores.per_sample if scores else {}
    return [
        named_score(name, value)
        for name, metric in metrics.METRICS.items()
        if metric.by_sample and (metric.module is None) == moved
        if (value := baseline.own_score(per_sample.get(name, {}), index)) is not None
    ]


def cut(text: str) -> str:
    return text if len(text) <= MAX_TEXT else f"{text[:MAX_TEXT]}\u2026"


def _marked(words: Words) -> Text:
    return tuple(part for kind, word in words for part in (replace(MARKS[kind], text=word), " "))


def _marks(folder: RunFolder, scores: Scores | None, indices: Container[int]) -> dict[int, Words]:
    """Return the marked words of those of these samples whose words were scored."""
    if not scores:
        return {}
    found = {
        line.index: line.found
        for _, line in folder.measurements.entries()
        if line.index in indices and {"reference", "hypothesis"} <= line.found.keys()
    }
    return {index: _aligned(measurement, scores) for index, measurement in found.items()}


def _aligned(measurement: Measurement, scores: Scores) -> Words:
    """Return the words as the scorer compared them, so that what is marked is what was counted."""
    said, heard = measurement["reference"].split(), measurement["hypothesis"].split()
    if scores.judges.get("language") == "en":
        said, heard = forgive_compounds(said, heard)
    is_cut = max(len(said), len(heard)) > MAX_TRANSCRIPT
    # Aligning hours of speech would be slow; twice what is shown keeps the cut's false errors out of sight.
    said, heard = said[: 2 * MAX_TRANSCRIPT], heard[: 2 * MAX_TRANSCRIPT]
    words: list[tuple[str, str]] = []
    for equal, run in groupby(Levenshtein.opcodes(said, heard), lambda step: step.tag == "equal"):
        steps = list(run)
        first, last = steps[0], steps[-1]
        words += [
            ("same" if equal else "wrong", word[:40]) for word in heard[first.dest_start : last.dest_end]
        ]
        words += [("missed", word[:40]) for word in said[first.src_start : last.src_end] if not equal]
    return [*words[:MAX_TRANSCRIPT], ("same", "\u2026")] if is_cut else words


def attach(view: RunView, name: str, write: Callable[[Path], object]) -> str:
    """Return a link that is relative to the page, or nothing if the file cannot be had."""
    if not OWN_NAME.fullmatch(name):  # a digest in a damaged record must not lead out of the folder
        return ""
    if not (path := view.folder.path / FOLDER / name).is_file():
        path.parent.mkdir(exist_ok=True)
        try:
            write_whole(path, write)
        except (BrokenOutput, InputError, PermissionError):
            return ""
    view.attached.add(name)
    return f"{FOLDER}/{name}"


def remove_unused(view: RunView) -> None:
    for path in (view.folder.path / FOLDER).glob("*"):
        if OWN_NAME.fullmatch(path.name) and path.name not in view.attached:
            path.unlink()


def _write_poster(video: Path, target: Path) -> None:
    frames = media.read_video(video).frames
    image = frames[len(frames) // 2].to_image()
    image.thumbnail((POSTER_PX, POSTER_PX))
    image.save(target, "JPEG", quality=85)


def write_clip(sample: Sample, target: Path) -> None:
    """Write what the model heard as MP3, which every browser plays."""
    if not _is_at_hand(sample):
        raise InputError(f"The files of sample {sample.index} are not those that the run read.")
    sound = audio.read_clip(sample)[: MAX_AUDIO_S * audio.SAMPLE_RATE_HZ]
    with target.open("wb") as file:
        soundfile.write(file, sound.clip(-1, 1), audio.SAMPLE_RATE_HZ, format="MP3")
