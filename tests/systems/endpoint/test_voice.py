"""/v1/audio/speech, as servers really send it."""

import asyncio
import io
import struct

import numpy as np
import openai
import pytest
import soundfile
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse

from genbench.systems.endpoint.voice import layout_of
from genbench.tasks.tts_sound import Sound
from tests.systems.endpoint.conftest import hosting
from tests.voices import RATE, TEXTS, recording, six_texts


def encoded(samples, kind="WAV", subtype="PCM_16", channels=1):
    soundfile.write(file := io.BytesIO(), np.stack([samples] * channels, 1), RATE, subtype, format=kind)
    return file.getvalue()


def sized(samples, size):
    wav, stated = encoded(samples), struct.pack("<I", size)
    return wav[:4] + stated + wav[8:40] + stated + wav[44:]


def bare(samples):
    return b"\xff\xfb" + encoded(samples)[46:]  # it begins as an MP3 frame does


@pytest.fixture
def texts(tmp_path):
    return six_texts(tmp_path)


@pytest.fixture
def measure(genbench, stack, texts):
    def run(body, *arguments, **headers):
        app, sent = FastAPI(), []
        app.get("/v1/models")(lambda: {"data": [{"id": "kokoro"}]})

        @app.post("/v1/audio/speech")
        async def speech(request: Request):
            if not (fields := await request.json()):
                return JSONResponse({"error": "input is missing"}, 400)
            sent.append(fields)
            data = body(0.9 * recording(fields["input"]))

            async def pieces():
                for start, stop in ((0, 3), (3, 44), (44, 1001), (1001, None)):
                    yield data[start:stop]
                    await asyncio.sleep(0.002)

            named = {name.replace("_", "-"): value for name, value in headers.items()}
            return StreamingResponse(pieces(), headers=named)

        url = stack.enter_context(hosting(app, wait=False))
        options = ("--prompts", texts, "--samples", 1, "--mode", "performance")
        return genbench("tts", "--endpoint", url, *options, *arguments), sent

    return run


GOOD = {
    "open sizes": (lambda x: sized(x, 0xFFFFFFFF), {}),
    "zero sizes": (lambda x: sized(x, 0), {}),
    "the first chunk's size": (lambda x: sized(x, 4000), {}),
    "stereo floats": (lambda x: encoded(x, "WAVEX", "FLOAT", 2), {}),
    "a file for each part": (lambda x: encoded(x[:9000]) + encoded(x[9000:]), {}),
    "a tag at the end": (lambda x: encoded(x) + b"LIST\4\0\0\0INFO", {}),
    "flac": (lambda x: encoded(x, "FLAC"), {}),
    "pcm with its rate": (bare, {"x_audio_sample_rate": "16000", "content_type": "audio/pcm"}),
}


@pytest.mark.parametrize("name", GOOD)
def test_the_samples_are_kept_and_a_header_is_not_audio(measure, name):
    run, sent = measure(GOOD[name][0], "--voice", "af_heart", **GOOD[name][1])
    (line,) = run.lines
    sound, true = Sound.of_file(run.folder / "outputs" / line["file"]), 0.9 * recording(TEXTS[line["index"]])
    assert run.code == 0 and sound.rate == RATE and np.abs(sound.samples - true)[1:].max() < 1e-4
    assert name == "flac" or 0 <= sum(size for _, size in line["chunks"]) - len(true) <= 22
    assert line["times_s"]["first_audio"] > 0
    asked = {"model": "kokoro", "voice": "af_heart", "response_format": "wav", "stream_format": "audio"}
    assert sent[-1] == asked | {"input": TEXTS[line["index"]]}


BAD = {
    "pcm with no rate": (bare, {"content_type": "audio/pcm"}),
    "two rates": (encoded, {"x_audio_sample_rate": "24000"}),
    "truncated": (encoded, {"x_audio_truncated": "true"}),
    "only a header": (lambda x: sized(x, 0xFFFFFFFF)[:44], {}),
    "half a header": (lambda x: encoded(x)[:30], {}),
    "no rate": (lambda x: encoded(x)[:24] + bytes(4) + encoded(x)[28:], {}),
    "json": (lambda x: b'{"error": "busy"}', {"content_type": "application/json"}),
}


@pytest.mark.parametrize("name", BAD)
def test_a_reply_that_cannot_be_trusted_gives_no_figure(measure, name):
    run, _ = measure(BAD[name][0], **BAD[name][1])
    assert run.code != 0 and run.result["verdict"] != "ungated"
    assert run.result["performance"]["audio_s_per_s"] is None


def test_a_header_is_read_only_once_it_is_whole():
    wav = encoded(recording(TEXTS[0]))
    assert [size for size in range(46) if layout_of(wav[:size])] == [44, 45]


def test_genbench_serves_it(genbench, serve, texts):
    url = serve("tts", engine="tests.voices:load", voice="anna")
    run = genbench("tts", "--endpoint", url, "--prompts", texts, "--mode", "performance", "--voice", "anna")
    assert run.code == 0 and run.result["performance"]["audio_s_per_s"]
    with openai.OpenAI(base_url=url, api_key="none") as client:
        asked = {"model": "en_US-ljspeech-medium", "input": TEXTS[1], "voice": "anna"}
        assert soundfile.info(io.BytesIO(client.audio.speech.create(**asked).content)).samplerate == RATE
        with pytest.raises(openai.BadRequestError):
            client.audio.speech.create(**asked, response_format="mp3")
