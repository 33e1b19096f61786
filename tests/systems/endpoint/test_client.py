"""Runs against servers that are wrong, broken or slow."""

import asyncio
import gzip
import json
from concurrent.futures import Future

import httpx
import pytest
from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse, RedirectResponse, StreamingResponse

from genbench.core.errors import InputError
from genbench.core.records import Sample
from genbench.models.base import Request
from genbench.run import remote
from genbench.systems.base import Job, complete
from genbench.systems.endpoint import system
from genbench.systems.endpoint.client import base_url
from genbench.systems.serve import server
from tests.processes import until
from tests.systems.endpoint.conftest import KEY, hosting, running, uvicorn_for
from tests.systems.endpoint.vendors import Faulty, Mock, Sglang, VllmOmni

TIMING = ("--mode", "performance", "--samples")
REQUEST = Request(Sample(index=0, inputs={"prompt": "a cat"}))


def always(reply):
    async def fault(request):
        return reply

    return fault


def refused(run, words):
    assert (run.code, words in run.said, run.folder.exists()) == (2, True, False), run.said


def nowhere(run):
    files = [path for path in run.folder.rglob("*") if path.is_file()]
    return KEY not in run.said and not any(KEY.encode() in path.read_bytes() for path in files)


@pytest.mark.parametrize("end", ["", "/", "/v1", "/v1/", "/v1/videos/sync", "/v1/images/generations"])
def test_an_address_may_be_written_in_several_ways(end):
    assert base_url(f"https://[::1]:81/team/v1x{end}") == "https://[::1]:81/team/v1x/v1"


@pytest.mark.parametrize(
    "address", ["localhost:8000", "ftp://localhost", "http://", "http://localhost:99999", "http://["]
)
def test_a_bad_address_is_refused(address):
    with pytest.raises(InputError, match="not an HTTP address"):
        base_url(address)


@pytest.mark.parametrize("form", ["http://me:{key}@{place}", "http://{place}?key={key}", "{key}@{place}"])
def test_credentials_in_the_address_are_refused(double, host, form):
    mock = Faulty(Sglang("image"), always(None))
    run = double("image", "--endpoint", form.format(key=KEY, place=host(mock).removeprefix("http://")))
    refused(run, "GENBENCH_API_KEY")
    assert KEY not in run.said and not mock.headers


def test_a_wrong_server_is_refused_before_a_folder_is_made(double, genbench, host):
    with server.bind("127.0.0.1", 0) as silent:
        refused(double("image", "--endpoint", server.url(silent)), "Connection refused")
    url = host(Sglang("image"))
    refused(double("video", "--endpoint", url), "offers sdxl-mini, not wan-mini")
    refused(genbench("video", "--endpoint", url), "No video profile is for")
    refused(double("video", "--endpoint", url, "--model", "sdxl-mini"), "has no route videos")
    refused(double("image", "--endpoint", url, "--dialect", "vllm"), "There is no image dialect")
    refused(double("image", "--endpoint", url, "--request-timeout", "soon"), "not a length of time")
    refused(double("image", "--endpoint", url, "--system", "absent.json"), "absent.json")
    refused(double("image", "--request-timeout", "1s"), "needs --endpoint")
    page = Sglang("image")
    page.app = FastAPI()
    refused(double("image", "--endpoint", host(page)), "has no route")
    refused(double("image", "--endpoint", host(page), "--dialect", "sglang"), "has no route")
    page.app.get("/v1/models")(lambda: Response("<html>"))
    refused(double("image", "--endpoint", host(page)), "malformed reply")


def test_a_refused_key_is_refused(double, serve_doubles, monkeypatch):
    url = serve_doubles("image", key="another")
    refused(double("image", "--endpoint", url), "needs a key")
    for key, words in ((KEY, "refuses the key"), (f"{KEY}\nHost: a", "holds a space")):
        monkeypatch.setenv("GENBENCH_API_KEY", key)
        refused(run := double("image", "--endpoint", url), words)
        assert KEY not in run.said


@pytest.mark.parametrize(
    "text", [None, "", "[1]", "{}", '{"a": NaN}', '{"a": "\\ud800"}', "[" * 9999, " " * 200_000]
)
def test_a_bad_system_file_is_refused(tmp_path, text):
    if text is not None:
        (tmp_path / "system.json").write_text(text)
    with pytest.raises(InputError, match=r"system\.json"):
        remote.read_system(tmp_path / "system.json")


def test_a_task_with_no_route_is_refused(toy, genbench, host):
    mock = Faulty(Sglang("image"), always(None))
    refused(genbench("toy", "--endpoint", host(mock)), "route for toy")
    assert not mock.headers


def test_the_server_is_described_and_the_client_is_not(genbench, host, tmp_path):
    (path := tmp_path / "a.toml").write_text('system_name = "Rented <8>"\nbooked = 2026-01-02\n')
    run = genbench("image", "--endpoint", host(Sglang("image")), "--system", path, *TIMING, 2)
    record, result = json.loads((run.folder / "run.json").read_text()), run.result
    assert "Profile mini, because the server runs sdxl-mini" in run.said
    assert record["system"] == {"system_name": "Rented <8>", "booked": "2026-01-02"}
    assert result["performance"]["energy"] is None
    assert [name for name, value in result["setup"].items() if value] == [
        "warm_up_s",
        "batch_size",
        "attempts",
    ]
    assert result["performance"]["stages_s"].keys() == {"client_queue", "inference", "transport"}
    page = (run.folder / "report.html").read_text()
    assert "Rented &lt;8&gt;" in page and "num_gpus 4" in page and record["machine"]["cpu"] not in page


def test_a_server_with_no_model_list_is_a_deviation(double, host):
    mock = Sglang("image")
    mock.app.router.routes = [route for route in mock.app.routes if route.path != "/v1/models"]
    run = double("image", "--endpoint", host(mock), "--dialect", "sglang", *TIMING, 1)
    assert run.code == 0 and "served model: unknown, as the server lists none" in run.result["deviations"]


@pytest.mark.parametrize("model", ["/models/SDXL-mini/", "/hub/models--someone--sdxl-mini/snapshots/0a1b"])
def test_a_model_is_known_in_a_folder(host, connect, model):
    complete(connect("image", host(mock := VllmOmni("image", model))), [REQUEST], 60)
    assert mock.understood[0]["model"] == model


@pytest.fixture
def warned(monkeypatch):
    """An output's problem, and what the terminal was told of it."""
    texts = []
    monkeypatch.setattr(system.log, "warning", lambda form, *values: texts.append(form % values))
    return lambda output: " ".join(" ".join([output.problem, *texts]).split())


async def endless():
    while True:
        yield b"0" * 65536
        await asyncio.sleep(0)


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (
            JSONResponse({"error": {"message": "Slow down"}}, 429, {"Retry-After": "0"}),
            "429 (Too Many Requests). The server said: Slow down",
        ),
        (JSONResponse({"detail": "No\x1b[2J\nmemory"}, 503), "said: No [2J memory"),
        (JSONResponse({"detail": [{"loc": ["body", "n"], "msg": "bad"}]}, 422), "said: body.n: bad"),
        (Response("<h1>Gateway</h1>", 502), "said: <h1>Gateway</h1>"),
        (Response("{"), "malformed"),
        (Response("[" * 99999), "malformed"),
        (JSONResponse({"data": []}), "malformed"),
        (JSONResponse({"data": [{"b64_json": "*"}]}), "not base64"),
        (Response(gzip.compress(b"0" * 10**7), headers={"Content-Encoding": "gzip"}), "malformed"),
        (Response("{", headers={"Content-Length": "99"}), "no whole reply"),
        (StreamingResponse(endless()), "oversized"),
    ],
)
def test_a_bad_reply_is_a_failed_sample_and_is_not_retried(host, connect, warned, reply, words):
    mock = Faulty(Sglang("image"), always(reply))
    (output,) = complete(connect("image", host(mock)), [REQUEST], 60)
    assert (output.data, words in warned(output), mock.requests) == (None, True, 1), output.problem
    assert "said" not in words or words.partition("said: ")[2] not in output.problem


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"status": "failed", "error": {"code": 500, "message": "Out of memory"}}, "said: Out of memory"),
        ({"status": "failed", "error": "Out of memory"}, "said: Out of memory"),
        ({"status": "deleted"}, "as deleted"),
        ({"status": "completed", "id": "../models"}, "malformed"),
        ({"status": "queued"}, "did not finish it in 0.2 s"),
    ],
)
def test_a_job_that_ends_badly_is_a_failed_sample_and_is_deleted(host, connect, warned, job, words):
    mock = Faulty(Sglang("video"), always(JSONResponse({"id": "video_0"} | job)), method="GET")
    system = connect("video", host(mock), request_timeout_s=0.2 if job["status"] == "queued" else None)
    assert words in warned(complete(system, [REQUEST], 60)[0])
    until(lambda: mock.mock.deleted == ["video_0"], 30)


def test_closing_deletes_the_jobs_that_still_run(host, connect):
    mock = Faulty(Sglang("video"), always(JSONResponse({"id": "video_0", "status": "queued"})), method="GET")
    system = connect("video", host(mock))
    system.submit([Job(REQUEST, print)])
    until(lambda: mock.requests, 30)
    system.close()
    until(lambda: mock.mock.deleted == ["video_0"], 30)


@pytest.mark.parametrize(
    ("name", "scenario"), [("video", "offline"), ("image", "single-stream"), ("speech", "offline")]
)
def test_failed_samples_fail_the_run_and_the_key_is_in_no_file(
    double, host, clips, monkeypatch, name, scenario
):
    async def echo(request):
        return JSONResponse({"detail": f"{'x' * 180} {request.headers['authorization']}"}, 500)

    monkeypatch.setenv("GENBENCH_API_KEY", KEY)
    mock = Faulty(Sglang(name), echo, after=3)
    more = ["--dataset", clips] if name == "speech" else []
    run = double(name, "--endpoint", host(mock), *TIMING, 3, "--scenario", scenario, *more)
    assert (run.code, run.result["performance"]["standing"]) == (1, "rejected")
    assert "answered 500" in run.result["reasons"][0] and "Bearer [masked]" in run.said
    assert nowhere(run) and all(sent["authorization"] == f"Bearer {KEY}" for sent in mock.headers)


def test_a_file_that_is_no_video_fails_the_run(double, host):
    mock = Faulty(VllmOmni("video"), always(Response(b"RIFF....AVI ", media_type="video/x-msvideo")))
    run = double("video", "--endpoint", host(mock), "--dialect", "vllm-omni-blocking", *TIMING, 1)
    assert (run.code, "not an MP4" in run.result["reasons"][0]) == (1, True)


def test_no_other_host_is_ever_asked(host, connect, monkeypatch):
    other = Faulty(Sglang("image"), always(None))
    elsewhere = host(other)
    monkeypatch.setenv("GENBENCH_API_KEY", KEY)
    for name in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(name, elsewhere.removesuffix("/v1"))
    for reply in (
        RedirectResponse(f"{elsewhere}/images/generations"),
        JSONResponse({"data": [{"url": elsewhere}]}),
    ):
        system = connect("image", host(Faulty(Sglang("image"), always(reply))))
        assert complete(system, [REQUEST], 60)[0].problem
    assert not other.headers


class Holding:
    """Keeps each request until it is let go."""

    def __init__(self):
        self.now, self.open = 0, False

    async def __call__(self, request):
        self.now += 1
        while not self.open:
            await asyncio.sleep(0.01)


def test_separate_queries_never_wait_in_the_client(host, connect):
    system = connect("image", host(Faulty(Sglang("image"), held := Holding())), batch_size=1)
    ends = [Future() for _ in range(120)]  # more than aiohttp's own pool lets through
    for end in ends:
        system.submit([Job(REQUEST, end.set_result)])
    until(lambda: held.now == len(ends), 60)
    held.open = True
    assert not any(end.result(60).problem for end in ends)


def test_one_query_goes_a_batch_at_a_time_and_its_wait_is_recorded(host, connect):
    system = connect("image", host(Faulty(Sglang("image"), held := Holding())), batch_size=2)
    ends = [Future() for _ in range(3)]
    system.submit([Job(REQUEST, end.set_result) for end in ends])
    until(lambda: held.now == 2, 60)
    held.open = True
    *first, last = (end.result(60).stages_s for end in ends)
    assert last["client_queue"] >= min(sum(stages.values()) for stages in first)


@pytest.mark.parametrize("scenario", ["server", "multi-stream"])
def test_the_other_scenarios_run(double, host, scenario):
    more = ["--target-qps", 50] if scenario == "server" else []
    run = double("image", "--endpoint", host(Sglang("image")), "--scenario", scenario, *TIMING, 8, *more)
    assert (run.code, run.result["performance"]["samples"]) == (0, 8)


def test_a_run_whose_server_went_away_is_resumed_on_the_same_one(double):
    async def die(request):
        for listener in made.servers:
            listener.close()
        return Response("{", headers={"Content-Length": "99"})

    with running(made := uvicorn_for(Faulty(Sglang("image"), die, after=3).app)) as url:
        run = double("image", "--endpoint", url, "--samples", 4)
    assert (run.code, len(run.lines), "has gone" in run.result["reasons"][0]) == (3, 2, True)
    assert double("resume", run.folder).code == 2

    changed, port = Sglang("image"), httpx.URL(url).port
    changed.card = lambda: Mock.card(changed) | {"num_gpus": 8, "dit_precision": "bf16"}
    with hosting(changed.app, port):
        again = double("resume", run.folder)
    assert (again.code, "the server's num_gpus was 4 and is now 8" in again.said) == (2, True)
    with hosting(Sglang("image").app, port):
        again = double("resume", run.folder)
    assert (again.code, again.result["verdict"], again.result["performance"]["samples"]) == (0, "pass", 4)

    (run.folder / "scores.json").unlink()  # scoring needs no server
    assert double("resume", run.folder).result["verdict"] == "pass"


def test_a_key_that_expires_leaves_the_run_incomplete(double, host):
    mock = Faulty(Sglang("image"), always(Response(status_code=401)), after=2)
    run = double("image", "--endpoint", host(mock), *TIMING, 3)
    assert (run.code, "GENBENCH_API_KEY" in run.result["reasons"][0]) == (3, True)
