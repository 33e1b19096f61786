"""--concurrency and --traffic."""

import json
import threading
from collections import Counter

import pytest

import genbench as api
from genbench.core.history import Finished
from genbench.core.options import Options
from genbench.core.records import Generation, Media, Sample
from genbench.core.store import RunFolder
from genbench.gate import derive, replay
from genbench.run import exchange, writer
from genbench.run.replay import plan
from genbench.systems.local import LocalSystem
from genbench.tasks.pixels import TextToImage
from genbench.tasks.speech import SpeechToText

DUE_S = [round(0.0015 + 0.002 * step + 0.05 * (step // 8), 4) for step in range(24)]  # three bursts


@pytest.fixture
def log(tmp_path):
    def write(header="time_s", rows=DUE_S):
        (path := tmp_path / "log.csv").write_text("\n".join([header, *map(str, rows)]))
        return path

    return write


@pytest.fixture
def sent(spy):
    """The prompts of each batch that the toy's engine gets, warm-up aside."""
    batches = []
    spy.before = lambda requests: batches.append([one.prompt for one in requests if one.index >= 0])
    return lambda: list(filter(None, batches))


def test_every_counted_request_runs_in_a_full_batch_and_no_input_comes_twice(toy, sent):
    run = toy("toy", "--concurrency", 4, "--samples", 10)
    assert (run.code, run.result["scenario"], run.result["performance"]["samples"]) == (0, "concurrency", 10)
    true = {f"word-{line['index']:05}" for line in run.lines}
    assert {len(batch) for batch in sent() if true & set(batch)} == {4} and not true & set(sent()[0])
    assert set(Counter(prompt for batch in sent() for prompt in batch).values()) == {1}
    assert all(line["timing"] == 0 and line["file"] for line in run.lines)
    assert run.result["accuracy"]["scores"] == {"letters": 100}
    assert toy("verify", run.folder).code == 0


def test_no_more_than_the_concurrency_is_in_flight(toy, monkeypatch):
    counts, expect = [], exchange.Exchange.expect
    monkeypatch.setattr(
        exchange.Exchange,
        "expect",
        lambda self, *given: (expect(self, *given), counts.append(len(self.open))),
    )
    run = toy("toy", "--concurrency", 6, "--samples", 2, "--batch-size", 4)
    assert counts[:5] == [1, 2, 3, 4, 5] and set(counts[5:]) == {6}
    assert [line["varied"] for line in run.lines] == [False] * 2 + [True] * 10


def test_the_rate_under_concurrency_is_that_of_the_full_system(toy):
    run = RunFolder(toy("toy", "--concurrency", 4, "--samples", 8).folder).run
    # One worker that takes 1 s: each request waits for the three before it, and the last ends at 11 s.
    lines = [Finished(index=0, issued_s=number, latency_s=4) for number in range(8)]
    assert derive.journal_figures(run, lines)[0] == 1
    rate, latency = derive.journal_figures(run, [line.replace(late_s=4) for line in lines])
    assert (rate, latency.mean) == (0.5, 4)


def test_outputs_beyond_the_timed_ones_are_made_under_the_same_load(toy, gated, sent):
    run = toy("toy", *gated, "--concurrency", 3, "--samples", 6, "--batch-size", 3)
    assert (run.result["verdict"], run.result["accuracy"]["samples"]) == ("pass", 16)
    assert {len(batch) for batch in sent() if any(one.startswith("word") for one in batch)} == {3}
    assert toy("verify", run.folder).code == 0
    assert toy("toy", *gated, "--concurrency", 3, wrong=2).result["verdict"] == "fail"


def test_a_replay_keeps_the_logged_times_and_scores_what_it_made(toy, log, sent, page):
    run = toy("toy", "--traffic", log(), "--samples", 5, "--rate-scale", 2, "--limit", "latency.p95=1h")
    lines, figures = sorted(run.lines, key=lambda line: line["query"]), run.result["performance"]
    assert [line["issued_s"] for line in lines] == pytest.approx([(at - DUE_S[0]) / 2 for at in DUE_S])
    assert all(0 <= line["late_s"] <= line["latency_s"] for line in lines)
    assert [bool(line["file"]) for line in lines] == [True] * 5 + [False] * 19
    assert len({prompt for batch in sent() for prompt in batch}) == figures["replay"]["requests"] == 24
    assert figures["lateness_s"]["max"] == max(line["late_s"] for line in lines)
    assert (run.code, run.result["accuracy"]["scores"]) == (0, {"letters": 100})
    assert "log.csv" in page(run) and toy("verify", run.folder).code == 0

    journal = run.folder / "samples.jsonl"
    journal.write_text("".join(json.dumps(line | {"late_s": 0.0}) + "\n" for line in run.lines))
    assert toy("verify", run.folder).code == 1


def test_a_burst_misses_a_limit_that_one_request_holds(toy, log):
    limit = "--limit", "latency.max=50ms", "--batch-size", 1
    assert toy("toy", "--traffic", log(rows=DUE_S[:8]), *limit, sleep_s=0.01).result["verdict"] == "fail"


def test_arrivals_go_on_while_the_writer_holds_the_system_back(toy, log, monkeypatch):
    jobs, all_sent, submit, put = [], threading.Event(), LocalSystem.submit, writer.Writer.put

    def counting(self, given):
        jobs.extend(job for job in given if job.request.sample.index >= 0)
        if len(jobs) == len(DUE_S):
            all_sent.set()
        submit(self, given)

    monkeypatch.setattr(LocalSystem, "submit", counting)
    monkeypatch.setattr(writer.Writer, "put", lambda *given: all_sent.wait(20) and put(*given))
    assert len(toy("toy", "--traffic", log()).lines) == len(DUE_S)


@pytest.mark.parametrize(("late_s", "latency_s", "warned"), [(0.004, 0.005, 0), (0.02, 0.1, 1), (0.02, 9, 0)])
def test_lateness_gets_a_warning_where_it_spoils_the_figures(late_s, latency_s, warned):
    figures = derive.Performance(lateness_s=derive.Latency(p99=late_s))
    assert len(list(replay.warnings([Finished(index=0, latency_s=latency_s)], figures, True))) == warned


def test_speed_is_gated_only_against_the_same_load(toy, log):
    path = log(rows=DUE_S[:8])
    for load, other in [
        (("--concurrency", 2, "--samples", 8), ("--concurrency", 3)),
        (("--traffic", path), ("--traffic", path, "--rate-scale", 2)),
    ]:
        gate = "--baseline", toy("toy", *load).folder, "--max-slowdown", "10%"
        assert toy("toy", *other, *gate).code == 2
        assert api.load_result(toy("toy", *load, *gate[:2], sleep_s=0.02).folder).baseline.slowdown > 0


@pytest.mark.parametrize(
    "arguments",
    [
        "--concurrency 0",
        "--concurrency 2 --traffic example",
        "--concurrency 2 --scenario offline",
        "--concurrency 2 --rules mlperf",
        "--traffic example --rules mlperf",
        "--traffic example --mode accuracy",
        "--traffic example --time-limit 1h",
        "--traffic absent.csv",
        "--scenario replay",
        "--busiest 10m",
    ],
)
def test_what_cannot_be_done_is_refused_before_the_run(toy, arguments):
    run = toy("toy", *arguments.split())
    assert run.code == 2 and not run.folder.exists()


def test_each_request_gets_a_clip_of_about_its_length(log):
    lengths = [2, 5, 5.1, 30]
    clips = [
        Sample(index=index, media={"audio": Media(files=("",), seconds=seconds)})
        for index, seconds in enumerate(lengths)
    ]

    def planned(*seconds):
        path = log("time_s,audio_seconds,workload", [f"{at}.5,{one},calls" for at, one in enumerate(seconds)])
        return plan(SpeechToText(Generation()), "speech", clips, Options(traffic=path, workload="calls"))

    stretch, arrivals, _ = planned(29, 2.1, 5, 5, 31)
    assert [one.sample for one in arrivals] in ([3, 0, 1, 2, 3], [3, 0, 2, 1, 3])
    assert not list(replay.unlike(stretch))
    stretch, *_ = planned(300, 300)
    assert stretch.sizes["audio_seconds"].model_dump() == {"logged": 300, "replayed": 30, "gap": 0.9}
    assert len(list(replay.unlike(stretch))) == 1


def test_images_take_the_logged_size_but_for_those_that_are_scored(log):
    task = TextToImage(Generation(width=512, height=512, steps=20))
    prompts = [Sample(index=index, inputs={"prompt": "a"}) for index in range(30)]
    path = log(
        "time_s,size,steps", [f"{at}.5,{'640x640' if at in (3, 4) else '1024x1024'},40" for at in range(20)]
    )
    stretch, arrivals, _ = plan(task, "image", prompts, Options(traffic=path))
    assert [row for row, one in enumerate(arrivals) if not one.inputs] == [3, 4]
    assert arrivals[0].inputs == {"width": 1024, "height": 1024}
    assert len({one.sample for one in arrivals}) == 2
    assert stretch.sizes["pixels"].gap < 0.05 and stretch.sizes["steps"].gap == 0.5
