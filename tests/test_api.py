"""genbench.benchmark and genbench.load_result."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import genbench
from tests import engines


def test_two_runs_in_one_process_and_one_gated_by_the_other(tmp_path):
    handler, threads = signal.getsignal(signal.SIGINT), torch.get_num_threads()
    common = {"profile": "mini", "model": "ours", "samples": 40}
    first = genbench.benchmark("speech", engine=engines.load, output=tmp_path / "a", threads=3, **common)

    async def cell():  # a notebook has a running event loop, and defines its engine on the spot
        def load(settings):
            return engines.load(settings)

        return genbench.benchmark(
            "speech", engine=load, output=str(tmp_path / "b"), baseline=first.folder, **common
        )

    second = asyncio.run(cell())
    assert (first.verdict, second.verdict) == ("ungated", "pass")
    assert second.performance.samples_per_s > 0
    assert genbench.load_result(tmp_path / "b") == second
    assert (signal.getsignal(signal.SIGINT), torch.get_num_threads()) == (handler, threads)


def test_it_works_outside_the_main_thread(tmp_path):
    options = {
        "engine": engines.load,
        "profile": "mini",
        "samples": 2,
        "mode": "performance",
        "output": tmp_path,
    }
    with ThreadPoolExecutor() as pool:
        assert pool.submit(genbench.benchmark, "image", **options).result().performance.samples == 2


@pytest.mark.parametrize(
    ("task", "options", "words"),
    [
        ("music", {}, "no task"),
        ("image", {"smaples": 3}, "smaples"),
        ("image", {"samples": 0}, "more than 0"),
        ("image", {"samples": "many"}, "integer"),
        ("image", {"dtype": "int4"}, "bf16"),
        ("speech", {"steps": 3}, "does not apply"),
        ("image", {"engine": "absent.py:load"}, "no file"),
        ("image", {"engine": lambda settings: None, "workers": 2}, "cannot import"),
    ],
)
def test_bad_input_raises(tmp_path, task, options, words):
    with pytest.raises(genbench.InputError, match=words):
        genbench.benchmark(task, profile="mini", output=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_stopped_run_returns_as_incomplete(tmp_path):
    options = {"profile": "mini", "mode": "performance"}
    for name, change, more in (("exits", "sys.exit(0)", {}), ("slow", "time.sleep(0.2)", {"time_limit": 3})):
        engine = engines.write(tmp_path, change, name)
        result = genbench.benchmark("image", engine=engine, output=tmp_path / name, **options, **more)
        assert result.verdict == "incomplete"


def test_a_folder_without_a_run_raises(tmp_path):
    with pytest.raises(genbench.InputError, match="not a run folder"):
        genbench.load_result(tmp_path)
