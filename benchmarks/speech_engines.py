"""The fast speech engine against CTranslate2, on the same weights, clips, log-mel and greedy decoding.

    pip install --target /tmp/ct2 --no-deps ctranslate2
    PYTHONPATH=/tmp/ct2 python benchmarks/speech_engines.py ../shared/data/librispeech
    python benchmarks/speech_engines.py ../shared/data/librispeech --accuracy

The first round tries CTranslate2 in int8 and fp32 at each batch size. Later rounds alternate its best with
the fast engine. A ratio is CTranslate2's time over the fast engine's in one round, so above 1 is a lead.
Each library has a process to itself, as their thread pools would slow each other, and only one runs at a time.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec

import numpy as np
import torch
from whisper.tokenizer import get_tokenizer

from genbench import machine
from genbench.checkers.wer import WerChecker
from genbench.records import Generation, Settings
from genbench.workloads import whisper_model
from genbench.workloads.base import Placement, Request
from genbench.workloads.speech import Speech

CPU = torch.device("cpu")
MAX_TOKENS = 200
RIVALS = ("int8", "float32")  # CTranslate2's compute types

Transcribe = Callable[[Sequence[Request], int], tuple[list[str], dict[str, float]]]


@dataclass(frozen=True)
class Contender:
    engine: str  # fast, reference, or one of RIVALS
    batch_size: int
    model: str
    threads: int

    def __str__(self) -> str:
        return f"{'CTranslate2 ' * (self.engine in RIVALS)}{self.engine}, batch {self.batch_size}"


@dataclass(frozen=True)
class Lap:
    wall_s: float
    cpu_s: float
    texts: list[str]
    stages_s: dict[str, float]


def speech(model: str, **settings: object) -> Speech:
    generation = Generation(language="en", max_tokens=MAX_TOKENS)
    return Speech(Settings(workload="speech", model=model, generation=generation, **settings))


def load_ours(contender: Contender) -> Transcribe:
    torch.set_num_threads(contender.threads)
    workload = speech(contender.model, engine=contender.engine, batch_size=contender.batch_size)
    engine = workload.load(Placement(CPU))
    print(f"  {contender}: {', '.join(engine.optimisations) or 'no optimisations'}", flush=True)

    def transcribe(requests: Sequence[Request], batch_size: int) -> tuple[list[str], dict[str, float]]:
        queue = deque(requests)
        done = dict(
            engine.run(lambda busy: [queue.popleft() for _ in range(min(batch_size - busy, len(queue)))])
        )
        outputs = [done[request] for request in requests]
        stages = {name: sum(output.stages_s[name] for output in outputs) for name in outputs[0].stages_s}
        return [str(output.data) for output in outputs], stages

    return transcribe


@cache
def converted(model: str) -> tempfile.TemporaryDirectory:
    import ctranslate2
    import transformers

    transformers.logging.disable_progress_bar()
    folder = tempfile.TemporaryDirectory()
    ctranslate2.converters.TransformersConverter(model).convert(folder.name, force=True)
    return folder


def load_rival(contender: Contender) -> Transcribe:
    import ctranslate2

    torch.set_num_threads(1)  # for log-mel alone
    network = ctranslate2.models.Whisper(
        converted(contender.model).name, compute_type=contender.engine, intra_threads=contender.threads
    )
    tokenizer = get_tokenizer(
        network.is_multilingual, num_languages=network.num_languages or 99, language="en", task="transcribe"
    )

    def transcribe(requests: Sequence[Request], batch_size: int) -> tuple[list[str], dict[str, float]]:
        texts, marks = [], []
        for start in range(0, len(requests), batch_size):
            batch = requests[start : start + batch_size]
            began = time.perf_counter()
            mel = np.stack(
                [whisper_model.log_mel(request.audio[0], network.n_mels, CPU) for request in batch]
            )
            ready = time.perf_counter()
            features = network.encode(ctranslate2.StorageView.from_array(mel))
            encoded = time.perf_counter()
            results = network.generate(
                features,
                [list(tokenizer.sot_sequence_including_notimestamps)] * len(batch),
                beam_size=1,
                max_length=2 * MAX_TOKENS,  # it samples at most half of this
                suppress_blank=False,
                suppress_tokens=[],
            )
            for result in results:
                tokens = [token for token in result.sequences_ids[0] if token < tokenizer.eot]
                texts.append(tokenizer.decode(tokens).strip())
            marks.append((began, ready, encoded, time.perf_counter()))
        return texts, dict(zip(("log_mel", "encoder", "decoder"), np.diff(marks).sum(0), strict=True))

    return transcribe


_loaded: dict[object, Transcribe] = {}


def lap(contender: Contender, requests: Sequence[Request]) -> Lap:
    """In a worker process. Loading and one clip's warm-up are not timed."""
    rival = contender.engine in RIVALS
    key = contender.engine if rival else contender  # CTranslate2 takes any batch size
    if key not in _loaded:
        _loaded[key] = (load_rival if rival else load_ours)(contender)
        _loaded[key]([min(requests, key=lambda request: len(request.audio[0]))], 1)
    wall, cpu = time.perf_counter(), time.process_time()
    texts, stages = _loaded[key](requests, contender.batch_size)
    return Lap(time.perf_counter() - wall, time.process_time() - cpu, texts, stages)


def word_accuracy(requests: Sequence[Request], texts: Sequence[str]) -> tuple[float, int, int]:
    checker = WerChecker()
    found = [
        checker.compare(request.sample.text, text) for request, text in zip(requests, texts, strict=True)
    ]
    errors, words = (sum(one[name] for one in found) for name in ("errors", "words"))
    return 100 - 100 * errors / words, errors, words


class Track:
    def __init__(self) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.ours, self.theirs = ProcessPoolExecutor(1, spawn), ProcessPoolExecutor(1, spawn)

    def close(self) -> None:
        self.ours.shutdown()
        self.theirs.shutdown()

    def run(self, contender: Contender, requests: Sequence[Request]) -> Lap:
        worker = self.theirs if contender.engine in RIVALS else self.ours
        result = worker.submit(lap, contender, requests).result()
        stages = ", ".join(f"{name} {seconds:.2f}" for name, seconds in result.stages_s.items())
        accuracy, errors, words = word_accuracy(requests, result.texts)
        print(
            f"  {contender!s:30} wall {result.wall_s:6.2f} s  CPU {result.cpu_s:6.2f} s  ({stages})  "
            f"word accuracy {accuracy:.2f}% ({errors} errors in {words})",
            flush=True,
        )
        return result

    def race(
        self, fast: Contender, rivals: list[Contender], requests: Sequence[Request], rounds: int
    ) -> None:
        tried = {rival: self.run(rival, requests) for rival in rivals}
        best = min(tried, key=lambda rival: tried[rival].wall_s)
        pairs = [(tried[best], self.run(fast, requests))]
        pairs += [(self.run(best, requests), self.run(fast, requests)) for _ in range(rounds - 1)]
        for clock, name in (("wall_s", "wall"), ("cpu_s", "CPU")):
            ratios = [getattr(theirs, clock) / getattr(ours, clock) for theirs, ours in pairs]
            each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
            print(f"  => {statistics.median(ratios):.2f}x {best} by {name} time (rounds: {each})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="of LibriSpeech's layout; its utterances are packed as MLPerf's are")
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--clips", type=int, default=12, help="timed in Offline; SingleStream takes a third")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[4, 12], help="to try for CTranslate2")
    parser.add_argument("--batch-size", type=int, default=16, help="of genbench's engines in Offline")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument(
        "--accuracy", action="store_true", help="instead: against the reference, on all clips"
    )
    options = parser.parse_args()
    if not options.accuracy and not find_spec("ctranslate2"):
        parser.error("CTranslate2 is not installed. --help shows how to install it beside genbench.")
    with closing(Track()) as track:
        compare(options, track)


def compare(options: argparse.Namespace, track: Track) -> None:
    def contender(engine: str, batch_size: int) -> Contender:
        return Contender(engine, batch_size, options.model, options.threads)

    workload = speech(options.model)
    requests = [workload.request(sample) for sample in workload.inputs(options.folder, pack=True).samples]
    print(
        f"{options.model} on {machine.describe().cpu}, {options.threads} threads, torch {torch.__version__}"
    )
    if options.accuracy:
        print(f"Word accuracy on {len(requests)} clips")
        entries = [("reference", options.batch_size), ("fast", options.batch_size), ("fast", 1)]
        reference, *others = [
            word_accuracy(requests, track.run(contender(*entry), requests).texts)[0] for entry in entries
        ]
        for entry, accuracy in zip(entries[1:], others, strict=True):
            print(f"  => {contender(*entry)}: {100 * accuracy / reference:.2f}% of the reference engine's")
        return
    print(f"CTranslate2 {version('ctranslate2')}")
    clips = requests[: options.clips]
    print(f"Offline: {len(clips)} clips")
    rivals = [contender(kind, size) for kind in reversed(RIVALS) for size in options.batch_sizes]
    track.race(contender("fast", options.batch_size), rivals, clips, options.rounds)
    clips = clips[: max(1, len(clips) // 3)]
    print(f"SingleStream: {len(clips)} clips")
    track.race(contender("fast", 1), [contender(kind, 1) for kind in reversed(RIVALS)], clips, options.rounds)


if __name__ == "__main__":
    main()
