"""A user's own engine: a function that loads a model, and returns the function to time."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial, reduce
from pathlib import Path
from typing import Any

from PIL import Image

from genbench.core import assets, cold_start
from genbench.core.engine_use import EngineUse
from genbench.core.errors import BrokenOutput, EngineError, InputError, summarise
from genbench.core.plugin import EngineRequest, EngineSettings, watched
from genbench.core.records import AssetRecord, Sample, Settings
from genbench.models.base import Chunk, Engine, Family, Ingested, Output, Placement, Request, Stopwatch, Take
from genbench.models.llm.tokens import Counter
from genbench.models.user_imports import Imports


@dataclass(frozen=True)
class UserCode:
    name: str  # FILE.py:NAME or package.module:NAME
    load: Callable[[EngineSettings], Any]
    sha256: str  # of its source file
    imports: Imports
    importable: bool = True  # whether another process can find it by that name


def from_name(name: str) -> UserCode:
    """Import what --engine names, or raise InputError with the user's own traceback."""
    source, _, attribute = name.rpartition(":")
    path = Path(source).expanduser() if source.endswith(".py") else None
    if path and not path.is_file():
        raise InputError(f"--engine {name}: there is no file {source}. Check its path.")
    # As under `python FILE.py` and `python -m MODULE`, it can import its neighbours.
    if (home := str(path.resolve().parent if path else Path.cwd())) not in sys.path:
        sys.path.insert(0, home)
    imports = Imports(full_name := f"{path.resolve()}:{attribute}" if path else name)
    try:
        with imports.watching(), cold_start.counted():  # the file may load its model as it runs
            module = _run_file(path.resolve()) if path else importlib.import_module(source)
        load = reduce(getattr, attribute.split("."), module)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"Cannot import --engine {name}. Mend its {type(error).__name__}.\n{_own_traceback(error)}"
        ) from error
    if not callable(load):
        raise InputError(f"--engine {name} is not a function. Name the one that takes the settings.")
    imports.module = module.__name__
    return UserCode(full_name, load, _source_sha256(module), imports)


def from_function(load: Callable[[EngineSettings], Any]) -> UserCode:
    """Describe a function that was passed to `genbench.benchmark`."""
    module, attribute = inspect.getmodule(load), getattr(load, "__qualname__", type(load).__name__)
    # A script or a notebook would run from its top if another process imported it.
    named = module is not None and module.__name__ != "__main__" and getattr(module, attribute, None) is load
    imports = Imports(name := f"{module.__name__ if module else '__main__'}:{attribute}")
    imports.module = getattr(_definition(load), "__module__", None) or ""
    return UserCode(name, load, _source_sha256(load), imports, named)


def _run_file(path: Path) -> Any:
    """Import a file under a name of its own, so that a file called whisper.py does not replace that library."""
    name = f"genbench_engine_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Not through the loader, whose cached bytecode can be older than the source that is hashed.
    exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    return module


def _definition(code: Any) -> Any:
    """Return the module, function or class that a callable comes from."""
    code = inspect.unwrap(code.func if isinstance(code, partial) else code)
    return code if inspect.ismodule(code) or inspect.isroutine(code) or inspect.isclass(code) else type(code)


def _source_sha256(code: Any) -> str:
    """Return the hash of the file that defines it, or of its own source where that is a notebook's cell."""
    code = _definition(code)
    try:
        path = Path(inspect.getfile(code))
        return (
            assets.digest(path)
            if path.is_file()
            else hashlib.sha256(inspect.getsource(code).encode()).hexdigest()
        )
    except (OSError, TypeError):
        return "unknown"


def _own_traceback(error: BaseException) -> str:
    """Return the traceback without the frames of genbench and of Python's importer."""
    trace = traceback.TracebackException.from_exception(error)
    hidden = (__file__, "<frozen importlib", str(Path(importlib.__file__).parent))
    trace.stack[:] = [frame for frame in trace.stack if not frame.filename.startswith(hidden)]
    return "".join(trace.format()).rstrip()


class UserModel(Family):
    """The family of a user's engine. genbench fetches no weights for it."""

    def __init__(self, settings: Settings, code: UserCode) -> None:
        super().__init__(settings.model_copy(update={"engine": code.name}))
        self.code = code
        self.read: set[str] = set()  # the fields of the settings and the requests
        self.elsewhere = EngineUse()  # what the workers' engines have used

    def use(self) -> EngineUse:
        """Return what the engine has read and imported so far."""
        read = self.read.copy()
        if "seed" in read and (self.settings.latent or "").startswith("seed:"):
            read.add("latent")
        return self.code.imports.found() | EngineUse(read=list(read)) | self.elsewhere

    def check(self) -> None:
        if self.settings.workers > 1 and not self.code.importable:
            raise InputError(
                f"Other processes cannot import {self.code.name}. For several workers, define it at the top level "
                "of a module, or pass engine='FILE.py:NAME'."
            )

    def prepare(self) -> dict[str, AssetRecord]:
        return {"engine": AssetRecord(sha256=self.code.sha256, pinned=False)}

    def load(self, placement: Placement) -> Engine:
        generation = self.generation.model_dump(include=set(EngineSettings.__dataclass_fields__))
        settings = EngineSettings(
            model=self.settings.model,
            device=str(placement.name),
            dtype=self.settings.dtype,
            batch_size=self.settings.batch_size,
            **generation,
        )
        with self.code.imports.watching():
            generate = _call(partial(self.code.load, watched(settings, self.read)), "while loading")
        if not callable(generate):
            raise EngineError(
                f"{self.code.name} returned {type(generate).__name__}. It must return the function that takes requests."
            )
        return UserEngine(generate, self, Stopwatch(placement.name))


def _call(function: Callable[[], Any], when: str) -> Any:
    try:
        return function()
    except (Exception, SystemExit) as error:
        raise EngineError(f"The engine raised {summarise(error, when)}") from error


class UserEngine:
    def __init__(self, function: Callable[[Any], Any], family: UserModel, watch: Stopwatch) -> None:
        self.function, self.family, self.task, self.watch = function, family, family.task, watch
        self.counter = Counter(family.settings) if "tokenizer" in self.task.options else None
        self.optimisations: list[str] = []
        self.left_out: list[str] = []
        self.failed: list[str] = []

    def ingest(self, documents: Mapping[str, str]) -> Ingested:
        """For such a task, `load` returns the function that indexes, and that returns the one for requests."""
        with self.family.code.imports.watching():
            self.function = _call(partial(self.function, dict(documents)), "while ingesting")
        if not callable(self.function):
            raise EngineError(
                f"Given the documents, {self.family.code.name} returned {type(self.function).__name__}. It must "
                "return the function that takes requests: see docs/retrieve.md."
            )
        return Ingested()

    def run(self, take: Take) -> Iterator[tuple[Request, Output | Chunk]]:
        while batch := take(0):
            names = [self._name(request.sample) for request in batch if request.sample.index >= 0]
            when = f"on sample{'s' * (len(names) > 1)} {', '.join(names)}" if names else "in the warm-up"
            # While outputs are saved, other threads import too.
            watching = nullcontext if names else self.family.code.imports.watching
            requests = [watched(self._request(request), self.family.read) for request in batch]
            with watching():
                values = _call(partial(self._values, requests), when)
            self.watch.now()  # the clock is read only once the device has finished
            streams = {}
            for request, value in zip(batch, values, strict=True):
                if isinstance(value, Output):
                    yield request, value
                else:
                    streams[request] = self._chunks(value, when)
            while streams:  # a chunk from each in turn, as a batch is decoded
                for request, stream in list(streams.items()):
                    with watching():
                        event = next(stream)
                    if isinstance(event, Output):
                        del streams[request]
                    yield request, event

    def _name(self, sample: Sample) -> str:
        """A clip also goes by its file's name. A prompt is too long for that."""
        return f"{sample.index} ({self.task.label(sample)})" if sample.seconds else str(sample.index)

    def _request(self, request: Request) -> EngineRequest:
        inputs = self.task.parameters(request.sample, self.family.settings.seed)
        return EngineRequest(
            index=request.sample.index,
            video=request.video,
            audio=request.audio[0] if request.audio else None,
            image=None if request.image is None else Image.fromarray(request.image),
            **{name: value for name, value in inputs.items() if name in EngineRequest.__dataclass_fields__},
        )

    def _values(self, requests: list[EngineRequest]) -> list[Output | Iterator[object]]:
        """Call the user's function, and return each request's output or its stream of chunks."""
        count, returned = len(requests), self.function(requests)
        if isinstance(returned, str | bytes | dict) or not hasattr(returned, "__iter__"):
            fault = f"{type(returned).__name__}, not a list"
        elif len(values := list(returned)) != count:
            fault = f"{len(values)} outputs for {count} requests"
        else:
            streams = self.task.streams
            return [one if streams and isinstance(one, Iterator) else self._output(one) for one in values]
        return [Output(None, f"is missing: the engine returned {fault}")] * count

    def _chunks(self, stream: Iterator[object], when: str) -> Iterator[Output | Chunk]:
        """Yield a notice of each chunk, and then the whole output."""
        chunks, end = [], object()
        while (value := _call(lambda: next(stream, end), when)) is not end:
            self.watch.now()
            if (chunk := _converted(lambda: self.task.receive(value)())).data is None:
                yield chunk
                return
            chunks.append(chunk.data)
            yield Chunk(self.task.size(chunk.data))
        whole = _converted(partial(self.task.join, chunks))
        yield self.counter.counted(whole) if self.counter else whole

    def _output(self, value: object) -> Output:
        try:
            output = Output(None, pending=cache(partial(_converted, self.task.receive(value))))
        except BrokenOutput as fault:
            return Output(None, str(fault))
        # LoadGen must be told the tokens when it stops the clock.
        return self.counter.counted(output.resolved()) if self.counter else output


def _converted(convert: Callable[[], Any]) -> Output:
    try:
        return Output(convert())
    except BrokenOutput as fault:
        return Output(None, str(fault))
