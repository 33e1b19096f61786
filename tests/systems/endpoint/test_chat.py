"""Streamed text, against a server that sends what each test scripts."""

import asyncio
import inspect
import json
import time
from itertools import pairwise

import pytest
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from tokenizers import Tokenizer, models, pre_tokenizers

from genbench.core.records import Generation, Sample
from genbench.models import base
from genbench.run import prefixes
from genbench.systems.base import complete
from genbench.systems.endpoint import chat, discovery, system
from tests.systems.endpoint.conftest import KEY

MINI = "SmolLM2-135M-Instruct"
DONE = b"data: [DONE]\n\n"
WORDS = ["One", " two", " three", " four"]


def event(**fields):
    return f"data: {json.dumps(fields, ensure_ascii=False)}\n\n".encode()


def delta(finish=None, **fields):
    return event(choices=[{"index": 0, "delta": fields, "finish_reason": finish}], usage=None)


def usage(tokens, **more):
    return event(choices=[], usage={"completion_tokens": tokens, "prompt_tokens": 40} | more)


def call(index, name=None, arguments=None):
    return delta(tool_calls=[{"index": index, "function": {"name": name, "arguments": arguments}}])


def said(words=WORDS, finish="stop"):
    return [delta(role="assistant", content=None), *(delta(content=word) for word in words), delta(finish)]


class Scripted:
    """`script` is a reply, or gives one for a request's body. A reply is a Response, or bytes and pauses."""

    def __init__(self, script=None, owner="someone", listed=(MINI,)):
        self.script, self.asked, self.app = script or [*said(), usage(5), DONE], [], FastAPI()
        self.app.get("/v1/models")(lambda: {"data": [{"id": name, "owned_by": owner} for name in listed]})
        self.app.post("/v1/chat/completions")(self.reply)
        self.app.post("/v1/completions")(self.reply)

    async def reply(self, request: Request):
        if not (body := await request.json()):
            return Response(status_code=400)
        self.asked.append(body | {"path": request.url.path})
        script = self.script(body) if inspect.isfunction(self.script) else self.script

        async def pieces():
            for step in script:
                if isinstance(step, bytes):
                    yield step
                else:
                    await asyncio.sleep(step)

        return (
            script
            if isinstance(script, Response)
            else StreamingResponse(pieces(), 200, None, "text/event-stream")
        )


@pytest.fixture
def tokenizer(tmp_path):
    """Each word is a token."""
    made = Tokenizer(models.WordLevel({"?": 0}, "?"))
    made.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    made.save(path := str(tmp_path / "tokenizer.json"))
    return path


@pytest.fixture
def ask(host, connect, tokenizer):
    """Returns the last of some samples' outputs, and all their chunks."""

    def send(mock, *inputs, model=MINI, **generation):
        mock = mock if isinstance(mock, Scripted) else Scripted(mock)
        wanted, chunks = Generation(**{"max_tokens": 48} | generation), []
        started = connect("text", host(mock), tokenizer=tokenizer, model=model, generation=wanted)
        for own in inputs or [{}]:
            sample = Sample(index=own.get("turn", 0), inputs={"prompt": "Count."} | own)
            (output,) = complete(started, [base.Request(sample)], 60, chunks.append)
        return output, chunks

    return send


@pytest.fixture
def run(genbench, host, tokenizer, tmp_path):
    def start(mock, *more, name="run"):
        url = mock if isinstance(mock, str) else host(mock)
        given = (
            "--tokenizer",
            tokenizer,
            "--samples",
            4,
            "--mode",
            "performance",
            "--output",
            tmp_path / name,
        )
        ended = genbench("text", "--endpoint", url, *given, *more)
        ended.folder = tmp_path / name
        return ended

    return start


def sizes(chunks):
    return [chunk.size for chunk in chunks]


def test_only_text_and_the_end_token_are_chunks(ask):
    early = [b": ping\n\n", event(choices=[]), delta(content=""), delta(content=" \u200b\n")]
    output, chunks = ask([*early, *said(), usage(5, prompt_tokens_details={"cached_tokens": 7}), DONE])
    assert sizes(chunks) == [3 + 3, 4, 6, 5, 0]
    assert (output.data, output.tokens, output.problem) == (" \u200b\nOne two three four", 5, None)
    assert output.counts == {"prompt_tokens": 40, "cached_tokens": 7}


@pytest.mark.parametrize("end", [b"\n", b"\r\n"])
def test_a_stream_may_be_cut_anywhere(end):
    stream = b"".join(
        [b"event: message\nid: 1\n", delta(content="né 猫 \u2028🐈"), b"data: {\ndata:}\n\n", DONE]
    )

    async def single_bytes():
        for byte in stream.replace(b"\n", end):
            yield bytes([byte]), 0

    found = []
    assert asyncio.run(chat._events(single_bytes(), lambda data, at: found.append(data)))
    assert [json.loads(data) for data in found] == [json.loads(delta(content="né 猫 \u2028🐈")[5:]), {}]


@pytest.mark.parametrize("end", [[], [usage(5)], [DONE, 60]])
def test_tokens_are_counted_and_not_chunks_however_the_stream_ends(ask, end):
    output, chunks = ask([*said(["One two three", " four"]), *end])
    assert (output.tokens, sizes(chunks), output.problem) == (4 + (usage(5) in end), [13, 5, 0], None)


@pytest.mark.parametrize("names", [["reasoning"], ["reasoning_content"], ["reasoning", "reasoning_content"]])
def test_reasoning_starts_the_output(ask, names):
    output, chunks = ask([delta(**dict.fromkeys(names, "Let me see")), *said(["Four"]), DONE])
    assert (output.data, sizes(chunks)) == ("<think>Let me see</think>Four", [17, 12, 0])


def test_reasoning_that_is_never_sent_is_not_counted(ask):
    output, _ = ask(
        [*said(), usage(405, completion_tokens_details={"reasoning_tokens": 400}), DONE], max_tokens=500
    )
    assert (output.tokens, output.problem) == (5, None)


@pytest.mark.parametrize(
    "parts",
    [
        [call(0, "find", ""), call(1, "stop"), call(0, None, '{"a":'), call(0, None, " 1}")],
        [call(0, "find", '{"a":'), call(0, "find", " 1}"), call(1, "stop", "{}")],
        [call(0, "find", '{"a": 1}'), call(0, "stop", "{}")],
        [call(None, "find", '{"a": 1}'), call(None, "stop", "{}")],
    ],
)
def test_tool_calls_are_put_together(ask, parts):
    output, chunks = ask([*parts, delta("tool_calls"), DONE])
    calls = [
        json.loads(line.removeprefix("<tool_call>").removesuffix("</tool_call>"))
        for line in output.data.split("\n")
    ]
    assert calls == [{"name": "find", "arguments": {"a": 1}}, {"name": "stop", "arguments": {}}]
    assert len(chunks) == len(parts) + 1


@pytest.mark.parametrize(("claim", "passes"), [(5, True), (9, True), (40, False)])
def test_a_false_usage_adds_no_tokens(ask, claim, passes):
    output, _ = ask([*said(), usage(claim), DONE])
    assert (output.tokens, output.problem is None) == (5, passes)


@pytest.mark.parametrize(
    ("limit", "more", "passes"),
    [(4, [usage(4)], True), (4, [], True), (9, [usage(4)], False), (48, [], False)],
)
def test_a_server_may_cut_a_reply_only_at_the_runs_limit(ask, limit, more, passes):
    output, chunks = ask([*said(finish="length"), *more, DONE], max_tokens=limit)
    assert (output.cut_off, output.problem is None, len(chunks)) == (True, passes, 4)


@pytest.mark.parametrize(
    ("script", "words", "is_error"),
    [
        ([*said()[:3], event(error={"message": "No memory"}), DONE], "error in its stream", True),
        ([*said(), event(object="error", message="No memory"), DONE], "error in its stream", True),
        ([b'error: {"message": "No memory"}\n\n', DONE], "error in its stream", True),
        (said()[:3], "before the reply was finished", True),
        ([*said(finish="abort"), DONE], "with abort", True),
        (JSONResponse({"error": "Busy"}, 429), "429", True),
        (JSONResponse({"choices": [{"message": {"content": "One"}}]}), "did not stream", False),
        ([b"data: {\n\n"], "malformed", False),
        ([*said(), usage(-1)], "malformed", False),
        ([call(0, None, "{}")], "no name", False),
        ([b"data: ", b"0" * chat.EVENT_BYTES], "oversized", False),
    ],
    ids=range(11),
)
def test_a_stream_that_goes_wrong_fails_its_sample(ask, script, words, is_error):
    output, _ = ask(mock := Scripted(script))
    assert (output.data, words in output.problem, output.failed, len(mock.asked)) == (None, True, is_error, 1)


def test_a_server_that_raises_and_drops_the_connection_has_not_gone(ask):
    assert ask(lambda body: body["absent"], *[{}] * 3)[0].failed


def test_a_key_that_is_streamed_back_is_not_kept(ask, monkeypatch):
    monkeypatch.setenv("GENBENCH_API_KEY", KEY)
    assert KEY not in ask([*said([KEY[:9], KEY[9:]]), DONE])[0].data


@pytest.mark.parametrize(
    ("owner", "model", "own"),
    [
        ("library", MINI, {"temperature", "max_tokens"}),
        ("vllm", MINI, {"temperature", "max_tokens", "repetition_penalty", "cache_salt"}),
        ("sglang", MINI, {"temperature", "max_tokens", "repetition_penalty", "cache_salt"}),
        ("llamacpp", MINI, {"temperature", "max_tokens", "repeat_penalty", "cache_prompt"}),
        ("tensorrt_llm", MINI, {"temperature", "max_tokens", "top_k"}),
        ("system", "gpt-4.1", {"temperature", "max_completion_tokens", "prompt_cache_key"}),
        ("system", "o3", {"max_completion_tokens", "prompt_cache_key"}),
    ],
)
def test_each_server_gets_only_the_fields_that_it_takes(ask, owner, model, own):
    ask(mock := Scripted(None, owner, [model]), {"tools": [{"type": "function"}]}, model=model)
    (body,) = mock.asked
    assert body.keys() == own | {"path", "model", "messages", "tools", "stream", "stream_options"}
    assert not body.get("temperature") and body["stream_options"] == {"include_usage": True}


def test_without_a_template_ids_go_to_completions_and_come_back(ask):
    script = [
        event(choices=[{"text": text, "token_ids": [id]}]) for id, text in enumerate(["\n", "One", " two"])
    ]
    mock = Scripted([*script, DONE], "vllm")
    output, chunks = ask(mock, {"token_ids": [7, 8]}, template="none")
    assert (
        mock.asked[0].items()
        >= {"path": "/v1/completions", "prompt": [7, 8], "return_token_ids": True}.items()
    )
    assert (output.data, output.token_ids, chunks[0].token_ids) == ("\nOne two", (0, 1, 2), (0, 1))


def test_only_the_turns_of_one_conversation_may_share_a_cache(ask):
    turns = [{"conversation": "a", "turn": 1}, {"conversation": "a", "turn": 2}]
    vllm = Scripted(None, "vllm")
    for _ in range(2):
        ask(vllm, {}, {}, *turns, *turns)
    salts = [body["cache_salt"] for body in vllm.asked]
    assert [salts.index(salt) for salt in salts] == [0, 1, 2, 2, 4, 4, 6, 7, 8, 8, 10, 10]
    ask(llama := Scripted(None, "llamacpp"), {}, *turns)
    assert [body["cache_prompt"] for body in llama.asked] == [False, False, True]


@pytest.mark.parametrize(
    "end", ["-Q4_K_M.gguf", ".f16.gguf", "-GGUF:Q8_0", "-UD-IQ2_XS-00001-of-00002.gguf", ".gguf"]
)
def test_a_gguf_file_is_known_by_its_model(end):
    assert discovery.GGUF.sub("", MINI + end) == MINI


@pytest.mark.parametrize(
    ("listed", "model"), [(f"{MINI}-Q8_0.gguf", f"HuggingFaceTB/{MINI}"), ("ours:8b", "ours:8b")]
)
def test_a_run_needs_no_model_and_sends_no_prompt_twice(run, listed, model):
    ended = run(
        mock := Scripted(
            [*said(), usage(5, prompt_tokens_details={"cached_tokens": 0}), DONE], listed=[listed]
        )
    )
    stage = json.loads((ended.folder / "run.json").read_text())["stages"][0]
    assert (ended.code, stage["settings"]["model"], {body["model"] for body in mock.asked}) == (
        0,
        model,
        {listed},
    )
    assert len({json.dumps(body["messages"]) for body in mock.asked}) == len(mock.asked) == 5
    assert all(line["times_s"].keys() == {"ttft", "tpot"} for line in ended.lines)


def test_what_cannot_be_sent_or_served_is_refused(run, genbench, tmp_path):
    (chats := tmp_path / "chats.jsonl").write_text(json.dumps({"system": "Be brief.", "prompt": "Count."}))
    loading = Scripted()
    loading.app = FastAPI()
    loading.app.get("/v1/models")(lambda: JSONResponse({"error": {"message": "Loading model"}}, 503))
    for ended, words in [
        (run(Scripted(listed=[f"{MINI}-Q8_0.gguf", f"{MINI}-F16.gguf"])), "--model"),
        (run(Scripted(), "--prompts", chats, "--template", "none"), "plain prompt"),
        (run(loading), "Loading model"),
        (genbench("serve", "text"), "no route"),
    ]:
        assert (ended.code, words in ended.said) == (2, True), ended.said


@pytest.mark.parametrize("reports", [True, False])
def test_prompts_that_a_cache_holds_from_an_earlier_run_are_timed_again_varied(
    run, host, monkeypatch, reports
):
    seen = set()

    def script(body):
        cached = 39 * ((prompt := body["messages"][0]["content"]) in seen)
        seen.add(prompt)
        return [*said(), usage(5, prompt_tokens_details={"cached_tokens": cached} if reports else None), DONE]

    url = host(Scripted(script))
    for name, slower_s in (("first", -60), ("second", -60 if reports else 60)):
        monkeypatch.setattr(prefixes, "SPEED_UP", 0)
        monkeypatch.setattr(prefixes, "GAIN_S", -slower_s)  # so that no real time decides
        assert run(url, name=name).lines[-1].get("varied", False) == (name == "second")


def test_a_client_that_falls_behind_says_so(run, monkeypatch):
    take = chat._Text.take
    monkeypatch.setattr(chat._Text, "take", lambda *given: (time.sleep(10 * system.TICK_S), take(*given)))
    result = run(
        Scripted([delta("stop", content="One"), usage(2, prompt_tokens_details={"cached_tokens": 0}), DONE])
    ).result
    assert result["performance"]["client_lag_s"] > 5 * system.TICK_S
    assert any("bottleneck" in text for text in result["warnings"])


def test_at_a_fixed_concurrency_the_clients_own_delay_is_lateness_and_not_latency(run, monkeypatch):
    begin = system.EndpointSystem._begin
    monkeypatch.setattr(system.EndpointSystem, "_begin", lambda *given: (time.sleep(0.02), begin(*given)))
    ended = run(Scripted(), "--concurrency", 1)
    assert all(line["late_s"] >= 0.02 and "client_queue" not in line["stages_s"] for line in ended.lines)
    for before, after in pairwise(ended.lines):
        assert after["issued_s"] - after["late_s"] == pytest.approx(before["issued_s"] + before["latency_s"])
    assert ended.result["performance"]["samples_per_s"] < 1 / 0.02


@pytest.mark.parametrize(
    "end", [[DONE], [event(error={"message": "Out of memory"})], [b"data: [DO", 0.01, b"NE]\n\n"]]
)
def test_the_end_and_an_error_are_seen_although_the_server_keeps_the_stream_open(ask, end):
    spaced = [step for piece in said() for step in (piece, 0.01)]
    output, chunks = ask([*spaced, *end, 600])
    assert (sizes(chunks), output.failed) == ([3, 4, 6, 5, 0], b"error" in end[0])
