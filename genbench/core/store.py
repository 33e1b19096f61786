"""The run folder. A file appears whole or not at all, and a journal line only after what it describes."""

import hashlib
import io
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar, get_args

from filelock import FileLock, Timeout
from pydantic import ValidationError

from genbench.core import migrations
from genbench.core.assets import digest
from genbench.core.engine_use import EngineUse
from genbench.core.errors import BrokenOutput, InputError, explain
from genbench.core.history import Finished, History, Measured
from genbench.core.masking import masked
from genbench.core.names import LIVE, RECORDED, STAGES, Fed
from genbench.core.records import FORMAT_VERSION, BaselineRun, Record, Run, Sample, Scores, Stage
from genbench.core.result import Audit, AuditName

R = TypeVar("R", bound=Record)

LOCK = ".lock"
SCRATCH = ".partial"
RESERVE = ".reserve"
SIGNATURES = (
    "samples.sha256"  # beside LoadGen's logs: a digest of each timed line, written when the timing ends
)
RESERVE_BYTES = 1 << 20  # given up on a full disk, so that the reason for stopping can still be written


def write_whole(path: Path, write: Callable[[Path], object], sync: bool = True) -> None:
    """Write a file that a kill leaves whole or absent. With `sync`, so does a power cut."""
    scratch = path.with_name(f".{path.name}{SCRATCH}")
    try:
        write(scratch)
        if sync:
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
        scratch.replace(path)
    except BaseException:
        scratch.unlink(missing_ok=True)
        raise
    if sync:
        with suppress(OSError):  # Windows and some network file systems cannot sync a folder
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)


def read_record(path: Path, kind: type[R], data: bytes | None = None) -> R:
    """Read a record of any format, or raise InputError. `data` is the file's content, if it has been read."""
    try:
        fields = json.loads(data or path.read_bytes())
        if (version := fields.get("format_version", FORMAT_VERSION)) not in range(1, FORMAT_VERSION + 1):
            raise InputError(f"{path} is in format {version}. Upgrade genbench to read it.")
        return kind.model_validate(migrations.upgrade(fields, kind))
    except ValidationError as error:
        raise InputError(f"{path} is damaged ({explain(error)}). Restore it from a copy.") from None
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"Cannot read {path} ({error}). Restore it from a copy.") from error


def content_sha256(text: str | bytes) -> str:
    """A digest of what a JSON text says, however it is laid out."""
    return hashlib.sha256(json.dumps(json.loads(text), sort_keys=True).encode()).hexdigest()


class Journal(Generic[R]):
    """Records, one to a line. A torn or damaged line counts as never written."""

    def __init__(self, path: Path, kind: type[R]) -> None:
        self.path = path
        self.kind = kind
        self._parsed: tuple[bytes, list[R]] = b"", []  # the whole lines last read, and their records

    def entries(self) -> Iterator[tuple[int, R]]:
        """Yield each record with its offset, and hold none of them."""
        if self.path.exists():
            with self.path.open("rb") as file:
                yield from self._parse(file)

    def records(self) -> list[R]:
        """Return every record, parsing only the lines that are new.

        The file's bytes decide what is new, and not its size or time, so no edit can go unnoticed.
        """
        data = self.path.read_bytes() if self.path.exists() else b""
        known, records = self._parsed if data.startswith(self._parsed[0]) else (b"", [])
        end = data.rfind(b"\n") + 1
        records = records + [record for _, record in self._parse(io.BytesIO(data[len(known) : end]))]
        self._parsed = data[:end], records
        return records + [record for _, record in self._parse([data[end:]])]

    def _parse(self, lines: Iterable[bytes]) -> Iterator[tuple[int, R]]:
        offset = 0
        for line in lines:
            with suppress(ValidationError):
                yield offset, self.kind.model_validate_json(line)
            offset += len(line)

    @contextmanager
    def appending(self) -> Iterator[Callable[..., int]]:
        """Yield a function that adds a record and returns its offset.

        A record outlasts a kill at once. It outlasts a power cut when the block ends, or if `sync` is passed.
        """
        with self.path.open("ab+") as file:
            if file.seek(0, os.SEEK_END):
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":
                    file.write(b"\n")

            def append(record: R, sync: bool = False) -> int:
                file.write(line := masked(record, False).model_dump_json().encode() + b"\n")
                file.flush()
                if sync:
                    os.fsync(file.fileno())
                return file.tell() - len(line)

            yield append
            os.fsync(file.fileno())

    def append(self, record: R) -> int:
        with self.appending() as append:
            return append(record)


class RunFolder:
    def __init__(self, path: Path, run: Run | None = None) -> None:
        if run is None and not (path / "run.json").is_file():
            raise InputError(
                f"{path} is not a run folder: it has no run.json. Name the folder that a run made."
            )
        self.path = path
        self.run = run or read_record(path / "run.json", Run)
        self.samples = {sample.index: sample for sample in self.run.samples}
        self.outputs = path / "outputs"
        self.finished = Journal(path / "samples.jsonl", Finished)
        self.measurements = Journal(path / "measurements.jsonl", Measured)
        self._parsed: dict[str, tuple[bytes, Any]] = {}  # by name: a file as last read, and its record
        self.engine_use: Callable[[], EngineUse | None] | None = None  # asked whenever the history is written

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Be the folder's one writer. The lock dies with the process, however that dies."""
        lock = FileLock(self.path / LOCK, timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"Another process is writing {self.path}. Wait for it, or stop it.") from None
        except OSError as error:
            raise InputError(f"Cannot write in {self.path}: {error.strerror}. Use another folder.") from error
        try:
            yield
        finally:
            self.free_reserve()
            lock.release()

    def begin(self) -> None:
        """Write run.json, while holding the lock."""
        if (self.path / "run.json").exists():
            raise InputError(f"{self.path} already holds a run. Name a new folder with --output.")
        self.run = masked(self.run, False)
        self.save("run.json", self.run)

    def identity(self) -> str:
        """A digest of what run.json says, however it is laid out."""
        return content_sha256((self.path / "run.json").read_bytes())

    def flat_settings(self) -> dict[str, object]:
        return self.run.flat_settings() | self.run.scoring.model_dump()

    def edited_settings(self) -> list[str]:
        """Name each setting in run.json that is not as it was when the run began."""
        then = self.history().settings
        return [
            f"{name} was {then[name]} and is now {value}"
            for name, value in json.loads(json.dumps(self.flat_settings())).items()
            if then.get(name, value) != value
        ]

    def hold_reserve(self) -> None:
        (self.path / RESERVE).write_bytes(os.urandom(RESERVE_BYTES))

    def free_reserve(self) -> None:
        (self.path / RESERVE).unlink(missing_ok=True)

    def save(self, name: str, record: Record) -> None:
        text = record.model_dump_json(indent=None if isinstance(record, Scores) else 2)
        write_whole(self.path / name, lambda scratch: scratch.write_bytes(text.encode() + b"\n"))

    def _record(self, name: str, kind: type[R]) -> R | None:
        """Return a file's record if the file exists. It is parsed again only when its bytes have changed."""
        if not (path := self.path / name).exists():
            return None
        try:
            data = path.read_bytes()
        except OSError:
            return read_record(path, kind)  # which explains the failure
        if name not in self._parsed or self._parsed[name][0] != data:
            self._parsed[name] = data, read_record(path, kind, data)
        return self._parsed[name][1]

    def history(self) -> History:
        stored = self._record("history.json", History)
        return stored or History(run_sha256=self.identity(), settings=self.flat_settings())

    def amend_history(self, **fields: object) -> None:
        history = self.history().replace(**fields)
        if use := self.engine_use and self.engine_use():
            history = history.replace(engine=(history.engine or EngineUse()) | use)
        self.save("history.json", masked(history, False))

    def amend_last(self, part: Literal["attempts", "timings"], **fields: object) -> None:
        """Add to the history's last attempt or timing."""
        *earlier, last = getattr(self.history(), part)
        self.amend_history(**{part: [*earlier, last.replace(**fields)]})

    def save_scores(self, scores: Scores) -> None:
        scores = masked(scores, False)
        known = self.history().scores_sha256[-1:] or self.digest_of("scores.json")
        self.amend_history(scores_sha256=[*known, content_sha256(scores.model_dump_json())])
        self.save("scores.json", scores)

    def digest_of(self, name: str) -> list[str]:
        """The content's digest of a JSON file, as a list that is empty if the file is absent or damaged."""
        with suppress(OSError, ValueError):
            return [content_sha256((self.path / name).read_bytes())]
        return []

    def scores_were_edited(self) -> bool:
        known = self.history().scores_sha256
        return bool(known) and not set(self.digest_of("scores.json")) <= set(known)

    def scores(self) -> Scores | None:
        """The scores, if they are those of the outputs that the journal now lists."""
        scores = self._record("scores.json", Scores)
        return scores if scores and self.scored_lines(scores) is not None else None

    def scored_lines(self, scores: Scores) -> dict[int, Finished] | None:
        """Return the lines of the files that these scores were made from, if the journal still lists them."""
        kept = self.kept()
        lines = {index: kept[index] for index in scores.samples if index in kept}
        return lines if outputs_digest(lines) == scores.outputs else None

    def audits(self) -> dict[AuditName, Audit]:
        """Those of the timing that counts."""
        paths = (self.path / "audit" / test / "audit.json" for test in get_args(AuditName))
        found = [read_record(path, Audit) for path in paths if path.exists()]
        current = [timing.loadgen_sha256 for timing in self.history().timings[-1:]] if found else []
        return {audit.test: audit for audit in found if audit.timing_sha256 in current}

    def part(self, *names: str) -> "RunFolder":
        """A folder inside this one, with its own journal, outputs and logs of the same samples."""
        part = RunFolder(self.path.joinpath(*names), self.run.replace(fidelity=[]))
        part.samples = self.samples
        return part

    def stage(self, stage: Stage, run: Run | None = None) -> "RunFolder":
        """A pipeline's stage, with the samples as it was given them. `run` replaces the folder's own record."""
        samples = self._as_given(stage, self.with_stages())
        return RunFolder(
            self.path / STAGES / stage.name, (run or self.run).of_stage(stage).replace(samples=samples)
        )

    def final(self, run: Run | None = None) -> "RunFolder":
        """The folder as its outputs are scored: for a pipeline, with the samples that its last stage was given."""
        if not (run := run or self.run).links:
            return self
        final = RunFolder(self.path, run.final.replace(samples=self._as_given(run.links[-1], self.kept())))
        final.finished = self.finished  # so that its lines are parsed and held once
        return final

    def _as_given(self, stage: Stage, lines: Mapping[int, Finished]) -> list[Sample]:
        samples, root = [], self.path.absolute()
        for index, whole in self.samples.items():
            sample = (index in lines and lines[index].stages[stage.name].sample) or whole
            media = {
                name: one.replace(files=tuple(str(root / file) for file in one.files))
                for name, one in sample.media.items()
            }
            recorded = stage.link and stage.link.recorded.get(index)
            theirs = {RECORDED: str(root / RECORDED / stage.name / recorded.file)} if recorded else {}
            compared = theirs if "sameness" in stage.scoring.metrics else {}
            samples.append(sample.replace(media=media, reference=sample.reference | compared))
        return samples

    def with_stages(self) -> dict[int, Finished]:
        """The line that describes each sample's files in a pipeline's stages/."""
        made = (line for line in self.lines() if line.stages and line.fed != "live")
        return {line.index: line for line in made if all(one.file for one in line.stages.values())}

    def lines(self) -> list[Finished]:
        return [line for line in self.finished.records() if line.index in self.samples]

    def kept(self) -> dict[int, Finished]:
        """The line that describes each sample's file."""
        return {line.index: line for line in self.lines() if line.file}

    def output(self, line: Finished) -> Path:
        return self.outputs / str(line.file)

    def raw(self, index: int) -> Path:
        return self.path / "raw" / f"{index:05}.npy"

    def logs(self, name: str) -> Path:
        return self.path / "loadgen" / name

    def damage(self, line: Finished) -> str | None:
        """How a kept output differs from what the journal says, if it does."""
        if not self.output(line).is_file():
            return f"outputs/{line.file} is missing"
        if digest(self.output(line)) != line.sha256:
            return f"outputs/{line.file} is not the file that the run made"
        return None


def stage_outputs(name: str, fed: Fed | None = None) -> Path:
    """Return where a stage's outputs lie in a pipeline's run folder."""
    return Path(LIVE, name) if fed == "live" else Path(STAGES, name, "outputs")


def sign(line: Finished) -> str:
    """A digest of all that a timed line adds to the figures."""
    names = ("index", "query", "issued_s", "latency_s", "tokens", "raw_sha256", "problem")
    fields = [getattr(line, name) for name in names]
    fields += filter(None, [line.loop, line.chunks, line.counts, line.produced, line.times_s, line.failed])
    fields += filter(None, [line.late_s])
    fields += [[name, sign(one), one.wait_s, one.swap_s] for name, one in line.stages.items()]
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()


def outputs_digest(kept: Mapping[int, Finished]) -> str:
    return hashlib.sha256(
        " ".join(f"{index}:{kept[index].sha256}" for index in sorted(kept)).encode()
    ).hexdigest()


def new_path(name: str) -> Path:
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    paths = (Path("results") / (f"{stem}-{number}" if number > 1 else stem) for number in itertools.count(1))
    return next(path for path in paths if not path.exists())


def check_unused(path: Path) -> None:
    """Refuse a place where a new run would overwrite anything, or could not be written."""
    if (path / "run.json").exists():
        raise InputError(
            f"{path} already holds a run. Finish it with `genbench resume`, or name a new --output."
        )
    if path.is_dir() and any(item.name != LOCK and item.suffix != SCRATCH for item in path.iterdir()):
        raise InputError(f"{path} is not empty. Name a new or empty folder with --output.")
    if not (base := nearest_existing(path)).is_dir() or not os.access(base, os.W_OK | os.X_OK):
        raise InputError(
            f"Cannot make a run folder at {path}: {base} is not a writable folder. Name another."
        )


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path.absolute(), *path.absolute().parents) if place.exists())


class BaselineOutputs:
    """The files that a baseline scored, as far as its folder still holds them."""

    def __init__(self, origin: BaselineRun, scores: Scores) -> None:
        self.lines: dict[int, Finished] = {}
        with suppress(InputError, OSError):  # it may be gone, or another run may have taken its place
            self.folder = RunFolder(Path(origin.folder))
            self.lines = self.folder.scored_lines(scores) or {}

    def path(self, index: int) -> Path:
        """Return a sample's file, or raise BrokenOutput if it is lost or changed."""
        if index not in self.lines:
            raise BrokenOutput("it no longer holds the run that was named")
        if damage := self.folder.damage(self.lines[index]):
            raise BrokenOutput(damage)
        return self.folder.output(self.lines[index])
