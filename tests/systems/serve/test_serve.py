"""genbench serve: with genbench's client, with OpenAI's, and with bad requests."""

import base64
import io
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest
import soundfile
from PIL import Image

from genbench.core import assets
from genbench.run import serving
from genbench.systems.serve import routes, server
from genbench.tasks import media
from tests import doubles, engines, processes
from tests.processes import until
from tests.systems.endpoint.conftest import KEY

pytestmark = pytest.mark.filterwarnings("ignore:The Sora API:DeprecationWarning")


@pytest.fixture
def http(stack):
    return lambda url: stack.enter_context(httpx.Client(base_url=url, timeout=60, trust_env=False))


@pytest.fixture
def gate(monkeypatch):
    """The doubles make nothing until it is set."""
    opened, generate = threading.Event(), doubles.Engine.generate
    monkeypatch.setattr(doubles.Engine, "generate", lambda *given: opened.wait(60) and generate(*given))
    yield opened
    opened.set()


def error_of(reply):
    error = reply.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return reply.status_code, error["param"] or error["code"]


@pytest.mark.parametrize("name", ["video", "image"])
def test_the_real_engines_pass(genbench, serve, plain_profile, monkeypatch, name):
    monkeypatch.setenv("GENBENCH_API_KEY", KEY)
    run = genbench(name, "--endpoint", serve(name, key=KEY), "--profile", plain_profile, "--samples", 1)
    assert (run.code, run.result["verdict"]) == (0, "pass"), run.said
    assert not any("cannot be sent" in text or "not sent" in text for text in run.result["deviations"])
    stages, latency = run.result["performance"]["stages_s"], run.lines[0]["latency_s"]
    assert stages.keys() == {"client_queue", "inference", "encoding", "transport"}
    assert min(stages.values()) > 0 and sum(stages.values()) <= latency


@pytest.mark.slow
def test_real_speech_is_the_same_as_without_a_server(genbench, serve, tmp_path):
    (folder := tmp_path / "one").mkdir()
    (folder / "000.ogg").write_bytes(assets.bundled("prompts/speech/000.ogg").read_bytes())
    (folder / "metadata.csv").write_text("file_name,text\n000.ogg,The baker opened her shop.\n")
    common = ("speech", "--profile", "mini", "--dataset", folder, "--mode", "accuracy")
    runs = genbench(*common), genbench(*common, "--endpoint", serve("speech"))
    assert [run.code for run in runs] == [0, 0], [run.said for run in runs]
    (local,), (served,) = (run.lines for run in runs)
    assert served["sha256"] == local["sha256"] and served["tokens"] == local["tokens"] > 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["video", "image", "speech"])
def test_a_whole_mini_run_meets_the_shipped_baseline(genbench, serve, name):
    result = genbench(name, "--endpoint", serve(name, queue=256), "--scenario", "offline").result
    assert result["verdict"] == "pass"
    assert {check["status"] for check in result["checks"] if check["name"] == "baseline"} == {"met"}


@pytest.mark.parametrize(
    ("served", "asked", "verdict"),
    [({"dtype": "bf16"}, [], "pass"), ({"steps": 10}, ["--steps", 10], "fail")],
)
def test_fidelity_sees_through_the_mp4(genbench, serve, plain_profile, served, asked, verdict):
    more = (
        "--profile",
        plain_profile,
        "--mode",
        "accuracy",
        "--samples",
        1,
        "--dialect",
        "genbench-blocking",
    )
    result = genbench("video", "--endpoint", serve("video", **served), *more, *asked).result
    assert result["verdict"] == verdict and 20 < result["accuracy"]["fidelity_db"] <= 50


def test_a_run_with_other_settings_is_refused(double, serve_doubles):
    run = double("image", "--endpoint", serve_doubles("image", steps=10))
    assert (run.code, "num_inference_steps 10, and this run needs 20" in run.said) == (2, True)
    assert not run.folder.exists()


def test_the_openai_client_works(serve_doubles, clips, tmp_path):
    url = serve_doubles("video", "image", "speech", key=KEY)
    client = openai.OpenAI(base_url=url, api_key=KEY, max_retries=0)
    assert [model.id for model in client.models.list()] == ["wan-mini", "sdxl-mini", "openai/whisper-tiny"]

    reply = client.images.generate(prompt="a cat", model="sdxl-mini", size="64x64", extra_body={"seed": 0})
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(reply.data[0].b64_json))))
    assert np.array_equal(pixels, doubles.picture("a cat", (64, 64, 3)))

    heard = {"file": clips / "1.wav", "model": "openai/whisper-tiny", "language": "en", "temperature": 0}
    assert client.audio.transcriptions.create(**heard).text == "words"
    assert client.audio.transcriptions.create(**heard, response_format="text") == "words"

    video = client.videos.create_and_poll(prompt="a cat", size="64x48", seconds="1", poll_interval_ms=10)
    assert (video.status, [one.id for one in client.videos.list()]) == ("completed", [video.id])
    client.videos.download_content(video.id).write_to_file(tmp_path / "cat.mp4")
    assert media.read_video(tmp_path / "cat.mp4").rgb().shape == (17, 48, 64, 3)
    assert client.videos.delete(video.id).deleted

    with pytest.raises(openai.NotFoundError):
        client.videos.retrieve(video.id)
    with pytest.raises(openai.BadRequestError, match="64x64") as refusal:
        client.images.generate(prompt="a cat", size="1024x1024")
    assert refusal.value.param == "size"
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="another").models.list()
    client.close()


def test_bad_requests_get_openai_errors(serve_doubles, http):
    client, route = http(serve_doubles("image")), "images/generations"
    for fields, expected in [
        ({"prompt": None}, (400, "prompt")),
        ({"prompt": " "}, (400, "prompt")),
        ({"prompt": "a" * 40_000}, (400, "prompt")),
        ({"prompt": "a" * 300_000}, (413, "request_too_large")),
        ({"n": 2}, (400, "n")),
        ({"num_inference_steps": 19}, (400, "num_inference_steps")),
        ({"seed": [0]}, (400, "seed")),
        ({"latent_path": "a.pt"}, (400, "unknown_parameter")),
        ({"model": "another"}, (404, "model")),
    ]:
        assert error_of(client.post(route, json={"prompt": "a cat"} | fields)) == expected
    for body in (b"", b"[]", b"\xff", b"[" * 99999):
        assert error_of(client.post(route, content=body)) == (400, "invalid_body")
    for kind in ("multipart/form-data", "multipart/form-data; boundary=a"):
        assert error_of(client.post(route, content=b"junk", headers={"Content-Type": kind}))[0] == 400
    assert error_of(client.post("videos", json={"prompt": "a cat"}))[0] == 404
    assert error_of(client.get("models", headers={"Origin": "null"})) == (403, "origin_refused")
    assert client.post(route, content=rb'{"prompt": "a \ud800"}').status_code == 200


def test_every_route_needs_the_key(serve_doubles, http):
    client = http(serve_doubles("video", key=KEY))
    for headers in ({}, {"Authorization": KEY}, {"Authorization": b"Bearer \xe9"}):
        for route in ("models", "videos", "videos/a/content", "nothing"):
            assert error_of(client.get(route, headers=headers)) == (401, "invalid_api_key")


def test_uploads_are_bounded(serve_doubles, http, monkeypatch):
    client, route = http(serve_doubles("speech", upload_bytes=100_000)), "audio/transcriptions"
    request = client.build_request("POST", route, files={"file": bytes(200_000)})
    assert error_of(client.send(request)) == (413, "request_too_large")
    chunked = {
        "content": iter([request.read()]),
        "headers": {"Content-Type": request.headers["Content-Type"]},
    }
    assert error_of(client.post(route, **chunked)) == (413, "request_too_large")

    reply = client.post(route, files={"file": b"no audio"})
    assert error_of(reply) == (400, "file") and "genbench-" not in reply.text
    assert error_of(client.post(route, data={"file": "a.wav"})) == (400, "file")
    monkeypatch.setattr(routes, "AUDIO_MINUTES", 1)
    soundfile.write(silence := io.BytesIO(), np.zeros(16000 * 61), 16000, format="FLAC")
    assert "over the limit" in client.post(route, files={"file": silence.getvalue()}).text


def test_the_queue_is_bounded_and_a_deleted_job_is_not_made(serve_doubles, http, gate, tmp_path):
    client = http(serve_doubles("video", queue=4, behaviour={"log": tmp_path / "made"}))
    names = [client.post("videos", json={"prompt": "a cat"}).json()["id"] for _ in range(4)]
    for route in ("videos", "videos/sync"):
        assert error_of(client.post(route, json={"prompt": "a cat"})) == (429, "queue_full")
    assert error_of(client.get(f"videos/{names[0]}/content")) == (400, "video_not_ready")
    assert client.get(f"videos/{names[2]}").json()["status"] == "queued"
    client.delete(f"videos/{names[2]}")
    gate.set()
    until(lambda: client.get(f"videos/{names[3]}").json()["status"] == "completed", 60)
    assert len((tmp_path / "made").read_text().split()) == 3
    assert client.post("videos/sync", json={"prompt": "a cat"}).headers["content-type"] == "video/mp4"


def test_a_request_whose_client_has_gone_is_not_made(serve_doubles, http, gate, tmp_path):
    client = http(serve_doubles("video", behaviour={"log": tmp_path / "made"}))
    for _ in range(2):
        client.post("videos", json={"prompt": "a cat"})
    with pytest.raises(httpx.ReadTimeout):
        client.post("videos/sync", json={"prompt": "a cat"}, timeout=httpx.Timeout(60, read=0.1))
    client.get("models")
    with ThreadPoolExecutor() as pool:
        last = pool.submit(client.post, "videos/sync", json={"prompt": "a cat"})
        gate.set()
    assert last.result().status_code == 200 and len((tmp_path / "made").read_text().split()) == 3


@pytest.mark.parametrize(("stored_bytes", "kept"), [(routes.STORED_BYTES, 2), (1, 1)])
def test_stored_jobs_are_bounded(serve_doubles, http, monkeypatch, stored_bytes, kept):
    monkeypatch.setattr(routes, "STORED_BYTES", stored_bytes)
    client, names = http(serve_doubles("video", queue=2)), []
    for _ in range(4):
        names.insert(0, client.post("videos", json={"prompt": "a cat"}).json()["id"])
        until(lambda: client.get(f"videos/{names[0]}").json()["status"] == "completed", 60)
    assert [job["id"] for job in client.get("videos").json()["data"]] == names[:kept]


@pytest.mark.parametrize(("fault", "words"), [("error", "RuntimeError"), ("nan", "holds NaN")])
def test_an_engine_fault_is_a_500_or_a_failed_job(serve_doubles, http, fault, words):
    client = http(serve_doubles("video", queue=1, behaviour={"fault": fault}))
    reply = client.post("videos/sync", json={"prompt": "a cat"})
    assert error_of(reply) == (500, "engine_error") and words in reply.text
    name = client.post("videos", json={"prompt": "a cat"}).json()["id"]
    until(lambda: client.get(f"videos/{name}").json()["status"] == "failed", 60)
    assert words in client.get(f"videos/{name}").json()["error"]["message"]


def test_the_command_refuses_bad_options(toy, genbench, monkeypatch):
    with server.bind("127.0.0.1", 0) as taken:
        taken.listen()
        for arguments, words in [
            (["image", "--port", taken.getsockname()[1]], "Name another --host or --port"),
            (["toy"], "no route for 'toy'"),
            (["--port", 70000], "--port must be"),
            (["--queue", 0], "must be more than 0"),
            (["--steps", 3], "--steps needs a task"),
            (["speech", "--steps", 3], "does not apply to speech"),
            (["image", "--port", 0, "--profile", "none"], "There is no image profile"),
        ]:
            run = genbench("serve", *arguments)
            assert (run.code, words in run.said) == (2, True), run.said
    monkeypatch.setattr(serving, "find_spec", lambda name: None)
    assert "pip install 'genbench[serve]'" in genbench("serve").said


@pytest.mark.parametrize("every_task", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_command_listens_on_loopback_until_it_is_stopped(http, tmp_path, every_task):
    (said := tmp_path / "said").touch()
    hanging = engines.write(tmp_path, "time.sleep(60 * (first.index >= 0))")
    served = [] if every_task else ["image", "--profile", "mini", "--engine", hanging]
    process = processes.start(
        ["serve", *served, "--port", 0, "--device", "cpu", "--queue", 1], said, fault="hang"
    )
    try:
        until(lambda: "/v1" in said.read_text() or not process.is_alive())
        client = http(re.search(r"http://127\.0\.0\.1:\d+/v1", said.read_text())[0])
        # The toy task has no route.
        assert len(client.get("models").json()["data"]) == (3 if every_task else 1)
        with ThreadPoolExecutor() as pool:
            both = [
                pool.submit(client.post, "images/generations", json={"prompt": "a cat"}) for _ in range(2)
            ]
            until(lambda: any(reply.done() for reply in both))  # refused, so the other is in the engine
            process.terminate()
        assert sorted(reply.result().status_code for reply in both) == [429, 503]
        assert (processes.wait(process), "Traceback" in said.read_text()) == (143, False)
    finally:
        process.kill()
