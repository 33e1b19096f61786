"""A double that passes for MLPerf's llama3.1-8b: it streams each article back as its summary, a word for a token.

`python -m tests.mlperf.llama ARGS` is the genbench command with it. The variable DOUBLE holds its behaviour as JSON.
"""

import json
import os
import time
import zlib
from dataclasses import replace
from types import SimpleNamespace

import pytest

from genbench import cli, models
from genbench.core.records import AssetRecord
from genbench.metrics import rouge
from genbench.models.base import Chunk, Family, Output
from genbench.run import memory
from genbench.tasks import cnn_dailymail
from genbench.tasks.base import InputSet
from tests.mlperf.doubles import Clock

EOS = 128009
WORDS, LETTERS = 12, 50  # which makes a reply as long as MLPerf's


def article(index):
    return " ".join(f"{index}x{place}".ljust(LETTERS, "x") for place in range(WORDS))


def ids_of(words):
    return [zlib.crc32(word.encode()) % 128_000 for word in words]


class Engine:
    """`fault` is padded, miscounted, false-first, no-ids, unstreamed, short or error."""

    optimisations = left_out = failed = ()

    def __init__(self):
        usual = {"sleep_s": 0, "first_s": 0, "fault": None}
        self.behaviour = SimpleNamespace(**usual | json.loads(os.environ.get("DOUBLE", "{}")))

    def run(self, take):
        while batch := take(0):
            paced = Clock.timed or batch[0].sample.index < 0  # an accuracy run need not take its time
            time.sleep(paced * self.behaviour.first_s)
            if self.behaviour.fault == "error" and batch[0].sample.index >= 0:
                raise RuntimeError("the device fell off the bus")
            outputs = [self.output(request.sample) for request in batch]
            for request, output in zip(batch, outputs, strict=True):
                yield request, Chunk(0)
                if self.behaviour.fault != "unstreamed":
                    yield (
                        request,
                        Chunk(1, [7] if self.behaviour.fault == "false-first" else output.token_ids[:1]),
                    )
            time.sleep(paced * self.behaviour.sleep_s)
            for request, output in zip(batch, outputs, strict=True):
                yield request, Chunk(WORDS * (self.behaviour.fault != "unstreamed"))
                yield request, output

    def output(self, sample):
        fault, words = self.behaviour.fault, sample.prompt.split("\n")[-3].split()
        words = words[: WORDS * 3 // 4] if fault == "short" else words
        ids = [*ids_of(words), *[EOS] * (3 if fault == "padded" else 1)]
        output = Output(" ".join(words), tokens=len(ids) + (fault == "miscounted"), token_ids=ids)
        return replace(output, token_ids=()) if fault == "no-ids" else output


class Llama(Family):
    def prepare(self):
        return {"model": AssetRecord(sha256="0" * 64, pinned=True)}

    def load(self, placement):
        return Engine()


def install(patch, size=cnn_dailymail.ARTICLES):
    def load(source):
        entries = ((cnn_dailymail.PROMPT, article(index), article(index)) for index in range(size))
        return InputSet(source, cnn_dailymail._samples(entries), source)

    Clock.install(patch)
    patch.setattr(cnn_dailymail, "load", load)
    patch.setattr(rouge, "checker", lambda generation, scoring: rouge.RougeChecker(official=False))
    patch.setattr(memory, "fitted", lambda wanted, *others: wanted)
    patch.setattr(memory, "check_disks", lambda wanted: None)
    patch.setattr("genbench.run.model_choice.room_for_model", lambda *run: (None, 0, ""))
    patch.setitem(models.FAMILIES, "llm", "tests.mlperf.llama:Llama")


if __name__ == "__main__":
    from tests.mlperf import llama

    llama.install(pytest.MonkeyPatch())
    cli.main()
