"""What every system that runs an engine does, with the toy task."""

import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from genbench import models, systems
from genbench.core.records import Generation, Sample, Settings
from genbench.core.telemetry import Arithmetic
from genbench.models import user
from genbench.models.base import Chunk, Output, Request
from genbench.systems import local
from genbench.systems.base import Job, complete
from tests.processes import until
from tests.toy import Reverse

ENGINE = f"{Path(__file__).parent / 'ranks' / 'engine.py'}:load"
WITHOUT_TORCH = """
import sys
import genbench.run.remote, genbench.systems.endpoint.system, genbench.systems.ranks.rank
from tests.systems import test_systems

with test_systems.started() as system:
    system.begin_timing()
    print(test_systems.complete(system, [test_systems.request("abc")], 60)[0].resolved().data)
    system.end_timing()
print(*{"torch", "aiohttp"} & sys.modules.keys())
"""


def toy_settings(**changes):
    return Settings(
        workload="toy", family=None, model=None, generation=Generation(), engine=ENGINE, **changes
    )


def request(word, index=0):
    return Request(Sample(index=index, inputs={"prompt": word}))


@contextmanager
def started(**changes):
    with closing(systems.create(models.create(toy_settings(**changes), user.from_name(ENGINE)))) as system:
        system.start()
        yield system


def submit(system, words):
    """Return a list for each word, which gets the chunks and the end of its job as they come."""
    events = [[] for _ in words]
    system.submit(
        [Job(request(word), own.append, own.append) for word, own in zip(words, events, strict=True)]
    )
    return events


@pytest.mark.parametrize("spread", [{}, {"workers": 2}], ids=["local", "ranks"])
def test_each_job_gets_its_own_chunks_and_then_its_output(toy, monkeypatch, spread):
    monkeypatch.setenv("TOY", '{"stream": true}')
    words = ["a", "bc", "def", "ghij", "klmno"]
    with started(batch_size=2, **spread) as system:
        events = submit(system, words)
        until(lambda: all(own and not isinstance(own[-1], Chunk) for own in events), 60)
    assert events == [[Chunk(0), *[Chunk(1)] * len(word), Output(word[::-1])] for word in words]


def test_a_users_engine_on_the_cpu_needs_neither_torch_nor_aiohttp():
    command = [sys.executable, "-c", WITHOUT_TORCH]
    ran = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ran.stdout.split() == ["cba"], ran.stderr


@pytest.mark.parametrize("on_accelerator", [True, False])
def test_the_flops_of_timed_samples_follow_what_the_model_wrote(toy, monkeypatch, on_accelerator):
    traced = []

    def flops_per_sample(family, samples=()):
        traced.append([sample.reference["text"] for sample in samples])
        return 1 + sum(map(len, traced[-1]))

    monkeypatch.setenv("TOY", '{"stream": true}')
    monkeypatch.setattr(Reverse, "work_unit", "letters")
    monkeypatch.setattr(local, "flops_per_sample", flops_per_sample)
    if on_accelerator:
        monkeypatch.setattr(local, "_matmul_rate", lambda *_: Arithmetic(dtype="fp32", matmul_flops_per_s=1))
    with started() as system:
        complete(system, [request("untimed")], 60)
        system.begin_timing()
        complete(system, [request("ab", 1), request("cde", 2), request("ab", 1)], 60)
        telemetry = system.end_timing().telemetry
    assert traced == ([[], ["ba", "edc"]] if on_accelerator else [])
    assert (telemetry and telemetry.arithmetic.flops_per_sample) == (6 if on_accelerator else None)
