"""No input is timed that the system has seen."""

import time

import numpy as np
import pytest

from genbench.core.records import Generation, Sample
from genbench.models.base import Request
from genbench.models.variation import vary
from genbench.run import timing
from genbench.systems.endpoint.system import EndpointSystem
from tests.systems.endpoint.conftest import hosting
from tests.systems.endpoint.vendors import Plain
from tests.toy import Reverse


@pytest.mark.parametrize(("dtype", "scale"), [(np.float32, 2**15), (np.int16, 1)])
def test_every_window_of_audio_differs_as_16_bit_samples_and_by_no_more(dtype, scale):
    tone = (np.sin(np.arange(800)) * 32_767).round()
    windows = tuple((one / scale).astype(dtype) for one in (tone, tone * 0, tone * 0 + 32_767))
    request = Request(Sample(index=0), windows, np.zeros((8, 8, 3), np.uint8))
    copies = [request, *(vary(request, Reverse(Generation())) for _ in range(20))]
    for place, window in enumerate(windows):
        pcm = [(one.audio[place].astype(float) * scale).round() for one in copies]
        assert len({one.tobytes() for one in pcm}) == 21 and np.abs(pcm - pcm[0]).max() <= 2
        assert copies[1].audio[place].dtype == window.dtype
    assert len({one.image.tobytes() for one in copies}) == 21 and copies[1].image.max() == 1


def kept_words(run):
    return sorted(path.read_text()[::-1] for path in (run.folder / "outputs").iterdir())


def test_the_search_and_a_retried_timing_send_nothing_twice(toy, spy, words, monkeypatch):
    sent, rates = [], iter([100.0, None])
    spy.before = lambda requests: sent.extend(one.prompt for one in requests)
    monkeypatch.setattr(timing, "_better_rate", lambda *_: next(rates))
    run = toy("toy", *words(6), "--scenario", "server", "--latency-bound", "1m")
    assert len(sent) == len(set(sent)) > 60
    assert [line["varied"] for line in run.lines] == [False] * 6 + [True] * 6
    assert kept_words(run) == [f"word-{n:05}" for n in range(6)]
    assert (run.result["accuracy"]["scores"]["letters"], toy("verify", run.folder).code) == (100, 0)


def test_a_cache_that_an_earlier_run_filled_is_not_timed(toy, spy, words):
    known = {"word-00000", "word-00001"}
    spy.before = lambda requests: time.sleep(0.25 * (requests[0].prompt not in known))
    run = toy("toy", *words(2))
    assert run.result["performance"]["latency_s"]["mean"] >= 0.25
    assert kept_words(run) == sorted(known)


def test_a_cache_is_noticed_in_a_batch_that_took_longer_than_one_new_sample(toy, spy, words):
    def work(requests):
        time.sleep(sum(0.001 if one.prompt.startswith("word-") else 0.02 for one in requests))

    spy.before = work
    run = toy("toy", *words(16), "--scenario", "offline", "--batch-size", 16)
    assert run.result["performance"]["samples_per_s"] <= 50


def test_a_timing_that_is_resumed_against_a_server_is_varied(double, tmp_path, monkeypatch):
    (tmp_path / "prompts.txt").write_text("a kite\na boat")
    mock, end = Plain("image", "ours"), EndpointSystem.end_timing
    with hosting(mock.app, wait=False) as url:
        options = ("--model", "ours", "--prompts", "prompts.txt", "--width", 64, "--height", 64)
        monkeypatch.setattr(EndpointSystem, "end_timing", lambda system: 1 / 0)
        run = double("image", "--endpoint", url, *options, "--mode", "performance")
        monkeypatch.setattr(EndpointSystem, "end_timing", end)
        assert (run.code, double("resume", run.folder).code) == (3, 0)
    sent = [asked["prompt"] for asked in mock.understood]
    assert len(sent) == len(set(sent))
    assert [(line["varied"], bool(line["file"])) for line in run.lines] == [(False, True)] * 2 + [
        (True, False)
    ] * 2
