"""Pipelines, on steps that import no torch."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from genbench import benchmark
from genbench.core.result import StageResult
from genbench.core.store import RunFolder
from genbench.gate import stages as of_stages
from genbench.hardware import machine
from tests import voices

NAMES = ("first", "second", "third")


def stage(name, **keys):
    keys = {"name": name, "engine": f"tests.steps:{name}"} | keys
    return "[[stage]]\n" + "".join(
        f"{key} = {json.dumps(value)}\n" for key, value in keys.items() if value is not None
    )


@pytest.fixture
def chain(genbench, tmp_path, monkeypatch):
    """Runs a command on three steps, or on `stages`. The other keyword arguments are each step's behaviour."""
    monkeypatch.setattr("genbench.run.retiming.MAX_PROCESSES", 2)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")
    (tmp_path / "words.txt").write_text("".join(f"word {n} of many\n" for n in range(12)))

    def run(*arguments, stages=None, **behaviour):
        if stages or not (tmp_path / "chain.toml").exists():
            (tmp_path / "chain.toml").write_text(
                'prompts = "words.txt"\n' + "".join(stages or map(stage, NAMES))
            )
        log = {"log": str(tmp_path / "events.jsonl")}
        (tmp_path / "events.jsonl").unlink(missing_ok=True)
        monkeypatch.setenv("STEPS", json.dumps({name: log | behaviour.get(name, {}) for name in NAMES}))
        is_command = arguments and not str(arguments[0]).startswith("--")
        return genbench(*(arguments if is_command else ("pipeline", "chain.toml", *arguments)))

    run.events = lambda: [json.loads(line) for line in (tmp_path / "events.jsonl").read_text().splitlines()]
    return run


def missed(ended):
    return [(one["name"], one["stage"]) for one in ended.result["checks"] if one["status"] == "missed"]


def test_a_pipeline_passes_against_its_own_baseline_and_verifies(chain):
    first = chain()
    assert (first.code, first.result["verdict"]) == (0, "ungated")
    assert (first.folder / "outputs/00002.txt").read_text() == "word 2 of many first second third"
    assert [one["name"] for one in first.result["stages"]] == list(NAMES)
    assert all(one["latency_s"]["mean"] > 0 and one["wait_s"]["mean"] >= 0 for one in first.result["stages"])
    assert first.result["pipeline"]["timed_inputs"] == "live"
    second = chain("--baseline", first.folder, "--require-pass")
    assert (second.code, second.result["verdict"]) == (0, "pass")
    assert second.result["pipeline"]["timed_inputs"] == "recorded"
    assert len(second.lines) == 12  # the outputs were the recorded ones, so no second pass was needed
    assert [chain("verify", one.folder).code for one in (first, second)] == [0, 0]
    assert chain("compare", first.folder, second.folder, "--json").code == 0
    assert chain("score", second.folder).result["verdict"] == "pass"
    (second.folder / "stages/second/outputs/00001.txt").write_text("edited")
    assert chain("verify", second.folder).code == 1


@pytest.mark.parametrize(
    "load",
    [
        ["--scenario", "offline"],
        ["--scenario", "multi-stream", "--samples-per-query", 4],
        ["--scenario", "server", "--limit", "latency.p95=30s", "--target-qps", 200],
        ["--scenario", "server", "--limit", "latency.p95=30s"],
        ["--concurrency", 3],
    ],
)
def test_every_scenario_runs(chain, load):
    ended = chain(*load, second={"sleep_s": 0.002})
    assert (ended.code, ended.result["accuracy"]["samples"]) == (0, 12)
    assert chain("verify", ended.folder).code == 0


@pytest.mark.parametrize("name", NAMES)
def test_a_worse_stage_is_named_and_no_other(chain, name):
    baseline = chain().folder
    worse = chain("--baseline", baseline, **{name: {"junk": 2}})
    assert (worse.code, worse.result["pipeline"]["first_worse"]) == (1, name)
    assert missed(worse) == [("stage", name), ("baseline", None)]  # and the final output, of the live pass
    assert chain("verify", worse.folder).code == 0


def test_the_timed_pass_gets_the_recorded_outputs_and_the_final_one_is_live(chain):
    baseline = chain().folder
    wordier = chain("--baseline", baseline, "--tolerance", "60%", first={"junk": 3})
    given = [
        prompt
        for name, event, index, prompt in chain.events()
        if (name, event, index) == ("second", "begin", 5)
    ]
    assert given == ["word 5 of many first", "word 5 of many first junk junk junk"]
    assert "junk" in (wordier.folder / "outputs/00005.txt").read_text()
    assert (wordier.result["verdict"], wordier.result["pipeline"]["final_scores_inputs"]) == ("pass", "live")
    shutil.rmtree(baseline)  # a run that was fed recorded outputs hands on those, and not its own
    chain("--baseline", wordier.folder, first={"junk": 3})
    assert ["second", "begin", 5, "word 5 of many first"] in chain.events()


def test_a_baseline_that_lost_an_output_is_refused(chain):
    baseline = chain().folder
    (baseline / "stages/first/outputs/00001.txt").unlink()
    assert chain("--baseline", baseline).code == 2


def test_a_slower_stage_is_named_though_the_whole_is_within_the_limit(chain):
    steady = {"first": {"sleep_s": 0.03}}
    baseline = chain("--samples", 6, **steady).folder
    slower = chain(
        "--samples", 6, "--baseline", baseline, "--max-slowdown", "300%", **steady, third={"sleep_s": 0.03}
    )
    assert (slower.code, missed(slower)) == (1, [("speed", "third")])


def test_stages_overlap_and_the_queues_are_bounded(chain, tmp_path):
    (tmp_path / "words.txt").write_text("".join(f"word {n}\n" for n in range(40)))
    ended = chain("--scenario", "offline", third={"sleep_s": 0.01})
    inside, most = 0, 0
    for name, event, index, _ in chain.events():
        if index is not None and index >= 0:
            inside += {("first", "begin"): 1, ("third", "end"): -1}.get((name, event), 0)
            most = max(most, inside)
    assert 2 < most <= 8
    assert ended.result["pipeline"]["bottleneck"] == "third"


def test_models_that_do_not_fit_together_are_swapped_and_take_turns(chain):
    size = f"{0.6 * machine.memory_bytes() / 1e9}GB"
    ended = chain("--scenario", "offline", stages=[stage("first", memory=size), stage("second", memory=size)])
    events, loaded = chain.events(), None
    for name, event, *_ in events:
        loaded = name if event == "load" else loaded
        assert name == loaded
    swaps = [one["swaps"] for one in ended.result["stages"]]
    assert swaps == [2, 2]  # 12 requests go through in groups of 8
    assert all(one["swap_s"] > 0 for one in ended.result["stages"])


def test_running_out_of_memory_beside_another_model_makes_it_a_swap(chain, monkeypatch):
    from tests import steps

    held = []

    def load(name, settings):
        if held and held[-1]() is not None:
            raise RuntimeError("CUDA out of memory")
        held.append(__import__("weakref").ref(generate := steps._load(name, settings)))
        return generate

    for name in ("first", "second"):
        monkeypatch.setattr(steps, name, lambda settings, name=name: load(name, settings))
    monkeypatch.setattr("genbench.run.pipeline.plan._devices", lambda settings: ["card"])
    ended = chain("--samples", 2, stages=[stage("first"), stage("second")])
    assert (ended.code, [one["swaps"] for one in ended.result["stages"]]) == (0, [2, 2])


def test_a_stage_reads_several_others_and_columns_and_text_is_never_a_template(chain, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,Tone,extra\n{first} {tone} {0},calm {prompt},x\n")
    template = '{first}|{second}|{tone}|{{tone}}|{"a": 1}'
    stages = [stage("first"), stage("second", prompt="{prompt}"), stage("third", prompt=template)]
    ended = chain("--prompts", "rows.csv", stages=stages)
    said = "{first} {tone} {0}"
    expected = f'{said} first|{said} second|calm {{prompt}}|{{tone}}|{{"a": 1}} third'
    assert (ended.folder / "outputs/00000.txt").read_text() == expected
    (unused,) = ended.result["warnings"]
    assert "extra" in unused and "tone" not in unused


def test_an_upscaler_is_a_step_and_is_compared_with_the_baseline(chain):
    stages = [stage("first"), stage("upscale")]
    baseline = chain(stages=stages, first={"output": "image"})
    assert (baseline.folder / "outputs/00000.png").is_file()
    assert chain("--baseline", baseline.folder, first={"output": "image"}).result["verdict"] == "pass"
    assert chain("verify", baseline.folder).code == 0


@pytest.mark.parametrize(
    ("stages", "line"),
    [
        ([stage("first"), stage("second", prompt="{frist}")], 8),
        ([stage("first", prompt="{second}"), stage("second")], 5),
        ([stage("first"), stage("second", prompt="{second}")], 8),
        ([stage("first", output="audio"), stage("second", task="text")], 6),
        ([stage("first", task="tts"), stage("second", prompt="{first}")], 9),
        ([stage("first", task="text", audio="audio")], 6),
        ([stage("first"), stage("first")], 6),
        ([stage("first", task="dance")], 5),
        ([stage("first", engine=None)], 2),
        ([stage("first", samples=3)], 5),
        ([stage("first", stpes=3)], 5),
        ([stage("../up")], 3),
        ([stage("first", memory="100000GB")], 5),
        (["mode = 1\n", stage("first")], 2),
    ],
)
def test_a_mistake_in_the_file_gives_its_line_before_anything_loads(chain, tmp_path, stages, line):
    ended = chain(stages=stages)
    assert ended.code == 2
    assert f"chain.toml, line {line}:" in ended.said
    assert not (tmp_path / "events.jsonl").exists() and not ended.folder.exists()


@pytest.mark.parametrize("fault", ["error", "hang"])
def test_a_stage_that_fails_names_itself_and_the_sample_and_the_run_resumes(chain, fault):
    ended = chain("--sample-timeout", "1s", second={"fault": fault})
    assert (ended.code, ended.result["verdict"]) == (3, "incomplete")
    assert "Stage second" in ended.result["reasons"][0] and "sample 3" in ended.result["reasons"][0]
    assert ended.lines and all((ended.folder / "outputs" / line["file"]).is_file() for line in ended.lines)
    assert chain("resume", ended.folder).code == 2  # the folder alone makes no code run
    resumed = chain("resume", ended.folder, "--pipeline", "chain.toml")
    assert (resumed.code, resumed.result["accuracy"]["samples"]) == (0, 12)
    assert chain("verify", ended.folder).code == 0


def test_a_broken_output_fails_the_run_and_names_its_stage(chain):
    ended = chain(second={"fault": "type"})
    assert (ended.code, missed(ended)) == (1, [("outputs", None)])
    assert "stage second" in ended.result["reasons"][0]


def test_an_error_rate_lets_a_stage_fail_a_request(chain):
    ended = chain("--limit", "error_rate=10%", second={"fault": "error"})
    assert (ended.code, ended.result["performance"]["failed"], ended.result["unanswered"]) == (0, 1, [3])
    assert chain("verify", ended.folder).code == 0


def test_python_and_suites_run_a_pipeline(chain, tmp_path):
    chain("--samples", 1)
    assert len(benchmark("pipeline", pipeline="chain.toml", samples=2).stages) == 3
    (tmp_path / "plan.toml").write_text('[[workload]]\ntask = "pipeline"\npipeline = "chain.toml"\n')
    assert chain("suite", "plan.toml", "--output", "suite").code == 0
    assert len(json.loads((tmp_path / "suite/pipeline/result.json").read_text())["stages"]) == 3


def test_a_suites_folder_alone_makes_no_stage_run(chain, tmp_path):
    chain("--samples", 1)
    (tmp_path / "plan.toml").write_text('[[workload]]\ntask = "pipeline"\npipeline = "chain.toml"\n')
    assert chain("suite", "plan.toml", "--output", "suite", second={"fault": "error"}).code == 3
    assert chain("resume", "suite").code != 0 and not (tmp_path / "events.jsonl").exists()
    assert chain("resume", "suite", "--pipeline", "chain.toml").code == 0


def test_a_pipeline_has_neighbours(chain, tmp_path):
    chain("--samples", 1)
    workload = '[[workload]]\nname = "{}"\ntask = "pipeline"\npipeline = "chain.toml"\nsamples = 4\n'
    (tmp_path / "plan.toml").write_text(workload.format("a") + workload.format("b"))
    ended = chain("suite", "plan.toml", "--output", "suite", "--together", "--json")
    assert (ended.code, [one["beside"] for one in json.loads(ended.out)["neighbours"]]) == (0, [["b"], ["a"]])


def test_a_log_is_replayed_and_sizes_a_fleet(chain, tmp_path):
    (tmp_path / "log.csv").write_text("time_s\n" + "".join(f"0.{step:02}5\n" for step in range(24)))
    demand = "--traffic", "log.csv", "--limit", "latency.p95=30s"
    first = chain(*demand)
    second = chain(*demand, "--baseline", first.folder)
    assert (second.result["verdict"], second.result["performance"]["samples"]) == ("pass", 24)
    decision = json.loads(chain("compare", first.folder, second.folder, *demand, "--json").out)["decision"]
    assert [one["machines_needed"] for one in decision["machines"]] == [1, 1]


def test_an_index_is_built_once_though_the_other_models_are_swapped(chain, tmp_path):
    size, engine = (
        f"{0.4 * machine.memory_bytes() / 1e9}GB",
        Path(__file__).parents[2] / "examples/retrieve.py",
    )
    search = stage("search", task="retrieve", engine=f"{engine}:load", memory=size)
    ended = chain("--samples", 2, stages=[search, stage("first", memory=size), stage("second", memory=size)])
    stages = ended.result["stages"]
    assert [one["swaps"] for one in stages] == [0, 2, 2]
    assert stages[0]["ingestion"]["documents"] == 16


def test_the_whole_has_the_figures_and_limits_of_a_last_stage_that_streams(chain, tmp_path):
    (tmp_path / "words.txt").write_text("\n".join(voices.TEXTS[:12]))
    speak = stage("speak", task="tts", engine="tests.voices:load")
    spoken = chain("--mode", "performance", stages=[stage("first"), speak], first={"sleep_s": 0.01})
    figures = spoken.result["performance"]
    assert figures["first_audio_s"]["mean"] > 0.01 and figures["real_time_factor"] > 0

    server = "--scenario", "server", "--mode", "performance", "--limit"
    written = chain(*server, "ttft.p90=30s", stages=[stage("first"), stage("second", task="text")])
    figures = written.result["performance"]
    assert written.code == 0 and figures["limited"]["ttft.p90"] and figures["output_tokens"] > 12
    assert chain("verify", written.folder).code == 0
    assert (
        chain(*server, "ttft.p90=5ms", "--samples", 4, "--target-qps", 50, first={"sleep_s": 0.01}).code == 1
    )
    assert chain(*server, "first_audio.p90=1s").code == 2


def test_a_stage_that_loses_its_server_names_itself_and_keeps_what_was_finished(chain, tmp_path):
    class Server(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(json.dumps({"data": [{"id": "ours"}]}), "application/json")

        def do_POST(self):
            if not (
                chat := json.loads(self.rfile.read(int(self.headers["content-length"])) or "{}").get(
                    "messages"
                )
            ):
                return self.send_error(400)
            said = chat[0]["content"]
            if said.startswith("word 3 "):
                threading.Thread(target=server.shutdown).start()
                return server.server_close()
            event = {"choices": [{"delta": {"content": said}, "finish_reason": "stop"}]}
            return self.reply(f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n", "text/event-stream")

        def reply(self, body, kind):
            self.send_response(200)
            self.send_header("content-type", kind)
            self.end_headers()
            self.wfile.write(body.encode())

    with HTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        remote = stage("rewrite", task="text", engine=None, endpoint=f"http://127.0.0.1:{server.server_port}")
        ended = chain(stages=[stage("first"), remote + 'model = "ours"\n'])
    assert (ended.code, ended.result["verdict"]) == (3, "incomplete")
    assert "Stage rewrite" in ended.result["reasons"][0] and "sample 3" in ended.result["reasons"][0]
    assert ended.lines and all((ended.folder / "outputs" / line["file"]).is_file() for line in ended.lines)


@pytest.mark.slow
@pytest.mark.parametrize("example", ["dub", "animate", "ask"])
def test_an_example_passes_against_its_own_baseline(genbench, example):
    first = genbench("pipeline", example)
    assert genbench("pipeline", example, "--baseline", first.folder).result["verdict"] == "pass"


@pytest.mark.parametrize(("device", "seconds", "gain"), [((), (1, 4, 3), 1 / 3), (("card",), (1, 4, 2), 1)])
def test_what_another_worker_would_gain(chain, device, seconds, gain):
    """Apart, the third stage becomes the slowest. In turns, the 7 s of work are shared evenly by two devices."""
    folder = RunFolder(chain("--samples", 1).folder)
    links = [one.replace(link=one.link.replace(turns_on=device)) for one in folder.run.links]
    run = folder.run.replace(stages=[*links, folder.run.stages[-1]])
    results = [
        StageResult(name=name, task="step", device="cpu", seconds_per_request=each)
        for name, each in zip(NAMES, seconds, strict=True)
    ]
    whole = of_stages.whole(run, folder.lines(), results, [])
    assert (whole.bottleneck, whole.worker_gain) == ("second", pytest.approx(gain))
