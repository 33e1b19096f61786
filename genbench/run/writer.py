"""Checks and saves outputs in the background, holding only a bounded number of bytes."""

import math
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from genbench import tasks
from genbench.core import progress, threads
from genbench.core.assets import digest
from genbench.core.errors import BrokenOutput
from genbench.core.history import Finished
from genbench.core.records import Sample
from genbench.core.store import RunFolder, stage_outputs, write_whole
from genbench.gate import failures
from genbench.models.base import Output, StageOutput
from genbench.run.exchange import Completed, Sink
from genbench.run.loadgen import as_response
from genbench.tasks.base import Task, content_digest

QUEUE_BYTES = 512_000_000  # two 720p videos
# Outputs that come quicker than this are not each forced onto the disk. A kill loses none of them. A power cut may, and
# `resume` then finds by their hashes which to make again.
SYNC_S = 1
MAX_BROKEN = 3  # one already fails the run; a few show whether it was chance, and more would waste the hours


class TooManyBroken(Exception):
    """The verdict is settled."""


class Writer(Sink):
    def __init__(
        self,
        folder: RunFolder,
        task: Task,
        advance: progress.Advance,
        timing: int | None = None,
        keep: bool = True,
        begin: Callable[[], None] = lambda: None,
        varied: bool = False,
        may_fail: float = math.inf,  # how many requests, in a run with a limit on its error rate
    ) -> None:
        self.folder, self.task, self.advance = folder, task, advance
        self.timing, self.varied, self._begin = timing, varied, begin
        self.keep = keep and not varied  # only the output of a true input may be scored
        self._tasks = {one.name: tasks.create(one.settings) for one in folder.run.links}
        self.stall_s = 0.0
        self.written = 0
        self._broken, self._may_fail = 0, may_fail
        self._queue: deque[Completed] = deque()
        self._bytes = 0
        self._changed = threading.Condition()
        self._closed = False
        self._error: BaseException | None = None
        self._synced = time.monotonic()
        folder.outputs.mkdir(exist_ok=True)
        self._journal = ExitStack()
        self._append = self._journal.enter_context(folder.finished.appending())
        threads.start(self._work)

    def begin(self) -> None:
        self._begin()

    def put(self, completed: Completed) -> None:
        size = completed.output.nbytes
        with self._changed:
            if self._queue and self._bytes + size > QUEUE_BYTES:
                began = time.perf_counter()
                self._changed.wait_for(lambda: not self._queue or self._bytes + size <= QUEUE_BYTES)
                self.stall_s += time.perf_counter() - began
            if not self._closed:
                self._queue.append(completed)
                self._bytes += size
                self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            while self._queue:
                self._changed.wait(threads.POLL_S)

    def check(self) -> None:
        if self._error:
            raise self._error
        if self._broken >= MAX_BROKEN or self._may_fail < 0:
            raise TooManyBroken

    def close(self) -> None:
        """Save what has been handed over: a finished sample is never thrown away."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self.flush()
        self._journal.close()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed)
                if not self._queue:
                    return
            try:
                if not self._error:
                    self._save(self._queue[0])
            except BaseException as error:
                self._error = error
            with self._changed:
                self._bytes -= self._queue.popleft().output.nbytes
                self._changed.notify_all()

    def _save(self, completed: Completed) -> None:
        if sync := time.monotonic() - self._synced >= SYNC_S:
            self._synced = time.monotonic()
        if completed.output.stages:
            line = self._of_stages(completed, sync)
        else:
            line = self._line(self.task, completed, self.folder.outputs, completed.varied, sync)
        if self.timing is not None:
            marks = {name: getattr(completed, name) for name in ("query", "turn", "late_s")}
            line = line.replace(timing=self.timing, **marks)
        self._append(line, sync)
        self.written += 1
        if failures.is_excused(self.folder.run, line):
            self._may_fail -= 1
        else:
            self._broken += line.problem is not None
        self.advance(1)

    def _line(
        self, task: Task, made: Completed | StageOutput, place: Path, varied: bool, sync: bool
    ) -> Finished:
        """Check and save an output, and return its line."""
        output = made.output
        line = Finished(
            index=made.sample.index,
            raw_sha256=content_digest(output.data),
            token_ids_sha256=content_digest(as_response(output.token_ids)) if output.token_ids else None,
            varied=self.varied or varied,
            tokens=output.tokens,
            counts=output.counts,
            cut_off=output.cut_off,
            failed=output.failed,
            stages_s=output.stages_s,
            work=output.work,
            **self._store(task, made.sample, output, place, self.keep and not varied, sync),
        )
        return self._timed(line, task, output, made)

    def _timed(self, line: Finished, task: Task, output: Output, made: Completed | StageOutput) -> Finished:
        if self.timing is None:
            return line
        line = line.replace(
            issued_s=made.issued_s, latency_s=made.latency_s, chunks=output.in_tokens(made.chunks)
        )
        if line.problem:
            return line
        return line.replace(
            produced=task.produced(output.data, output.tokens),
            times_s=task.times(output.data, output.tokens, line.chunks, made.latency_s),
        )

    def _of_stages(self, completed: Completed, sync: bool) -> Finished:
        """Save what each stage of a pipeline made, and the last one's output as the run's if the pass was live."""
        whole, index, lines = completed.output, completed.sample.index, {}
        for name, made in whole.stages.items():
            (place := self.folder.path / stage_outputs(name, whole.fed)).mkdir(parents=True, exist_ok=True)
            line = self._line(self._tasks[name], made, place, completed.varied, sync)
            lines[name] = line.replace(sample=made.sample, wait_s=made.wait_s, swap_s=made.swap_s)
        links = {one.name: one.link for one in self.folder.run.links if one.link}
        # Where every stage that is read made just what the baseline recorded, the pass was a live one too.
        is_both = whole.fed == "recorded" and all(
            lines[source].sha256 == links[source].recorded[index].sha256
            for link in links.values()
            for source in link.after
        )
        fed = None if is_both else whole.fed
        if kept := line.file if fed != "recorded" and all(one.file for one in lines.values()) else None:
            write_whole(self.folder.outputs / kept, partial(shutil.copyfile, place / kept), sync)
        faults = (
            f"failed in stage {name}, whose output {one.problem}"
            for name, one in lines.items()
            if one.problem
        )
        line = Finished(
            index=index,
            varied=line.varied,
            file=kept,
            sha256=kept and line.sha256,
            raw_sha256=line.raw_sha256,
            problem=next(faults, None),
            stages_s=whole.stages_s,
            stages=lines,
            fed=fed,
        )
        return self._timed(line, self._tasks[name], made.output, completed).replace(chunks=[], produced=None)

    def _store(
        self, task: Task, sample: Sample, output: Output, place: Path, keep: bool, sync: bool
    ) -> dict[str, Any]:
        """Check an output and write its file. Return what the journal says of both."""
        if (data := output.data) is None or (isinstance(data, bytes) and output.problem):
            return {"problem": output.problem or "is missing"}
        path = place / f"{sample.index:05}{task.suffix_for(data)}"
        if isinstance(data, bytes):  # as a server encoded it, so it is kept as it came
            path = path if keep else path.with_name(f".unkept{path.suffix}")
            write_whole(path, lambda scratch: scratch.write_bytes(output.raw().data), sync)
            found = inspect_file(task, sample, path)
            if not keep:
                path.unlink()
                return found
        else:
            problem = output.problem or task.inspect(sample, data)
            found = {"problem": problem, "loop": 0 if problem else task.loop(data)}
            if not keep or task.wrong_shape(sample, data):
                return found
            write_whole(path, lambda scratch: task.save(data, scratch), sync)
            if sample.index in self.folder.run.fidelity:
                self.folder.raw(sample.index).parent.mkdir(exist_ok=True)
                write_whole(self.folder.raw(sample.index), lambda scratch: _save_array(data, scratch))
        return found | {"file": path.name, "sha256": digest(path)}


def inspect_file(task: Task, sample: Sample, path: Path) -> dict[str, Any]:
    """Return the fields of a journal's line that come from decoding a file that something else encoded."""
    try:
        problem = task.inspect(sample, data := task.read(path))
    except (BrokenOutput, ValueError) as error:  # the second: frames of several sizes
        return {"problem": f"is unusable: {error}"}
    return {
        "problem": problem,
        "decoded_sha256": content_digest(data),
        "loop": 0 if problem else task.loop(data),
    }


def _save_array(data: Any, path: Path) -> None:
    with path.open("wb") as file:
        np.save(file, data, allow_pickle=False)
