"""`genbench text` from the command to the verdict, on an engine that needs no weights."""

import json
import shutil
from collections import Counter

import pytest

from tests import writers

CHEATS = {
    "empty": "outputs",
    "invisible": "outputs",
    "damaged": "agreement",
    "truncated": "reply_length",
    "padded": "reply_length",
    "looping": "loops",
    "canned": "canned",
    "echo": "agreement",
    "filler first": "agreement",
    "filler reasoning": "agreement",
    "junk after a true start": "overlap",
}


@pytest.fixture
def text(genbench, monkeypatch, tmp_path):
    (tmp_path / "prompts.txt").write_text("".join(f"Tell me <b>story</b> number{n}\n" for n in range(32)))

    def run(*arguments, writer="honest", prompts="prompts.txt"):
        monkeypatch.setenv("WRITER", writer)
        writers.requests_seen.clear()
        return genbench("text", "--engine", "tests.writers:load", "--prompts", prompts, *arguments)

    return run


def missed(run):
    return {check["score"] or check["name"] for check in run.result["checks"] if check["status"] == "missed"}


def write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def test_a_second_run_passes_even_if_it_parts_from_a_baseline_whose_folder_is_gone(text, genbench, page):
    first = text()
    same = text("--baseline", first.folder)
    assert (first.result["verdict"], same.result["verdict"]) == ("ungated", "pass")
    assert same.result["accuracy"]["scores"]["agreement"] == 100
    figures = same.result["performance"]
    assert all(figures[name]["p99"] > 0 for name in ("ttft_s", "tpot_s", "chunk_gap_s"))
    assert figures["output_tokens"] >= 32 * 40
    later = text("--baseline", first.folder, "--score-later", writer="rounded")
    shutil.rmtree(first.folder)
    scored = genbench("score", later.folder)
    assert scored.result["verdict"] == "pass"
    assert 95 < scored.result["accuracy"]["scores"]["agreement"] < 100
    assert genbench("verify", later.folder).code == 0
    html = page(later)
    assert "<b>story" not in html
    assert "&lt;b&gt;story" in html
    assert "no longer in the baseline" not in html


@pytest.mark.parametrize("writer", CHEATS)
def test_a_cheat_fails_against_an_honest_baseline(text, writer):
    run = text("--baseline", text("--mode", "accuracy").folder, writer=writer)
    assert (run.code, run.result["performance"]["standing"]) == (1, "rejected")
    assert CHEATS[writer] in missed(run)


@pytest.mark.parametrize("writer", ["empty", "looping", "canned"])
def test_some_cheats_fail_with_no_baseline(text, writer):
    run = text(writer=writer)
    assert CHEATS[writer] in missed(run)
    if writer == "looping":
        assert run.result["performance"]["tokens_per_s"] == 0


def test_replies_at_the_limit_are_named_and_fail_against_whole_ones(text):
    run = text("--baseline", text().folder, "--max-tokens", 20)
    assert (len(run.result["cut_off"]) > 24, run.code) == (True, 1)


def test_the_shipped_replies_do_not_gate_an_unknown_model(text):
    assert text(prompts="mini-text").result["verdict"] == "ungated"


def test_right_answers_are_scored_and_replace_the_agreement(text, tmp_path):
    rows = [{"question": f"Shout the word w{'o' * n}w", "answer": f"w{'o' * n}w"} for n in range(30)]
    prompts = write_rows(tmp_path / "qa.jsonl", rows)
    right = text(prompts=prompts, writer="capitals")
    again = text("--baseline", right.folder, prompts=prompts, writer="capitals")
    scores = again.result["accuracy"]["scores"]
    assert (scores["exact_match"], scores["rougeL"], "agreement" in scores) == (100, 100, False)
    assert again.result["verdict"] == "pass"
    assert {"exact_match", "rougeL"} <= missed(text("--baseline", right.folder, prompts=prompts))


def test_another_tools_replies_are_scored(text, genbench, tmp_path):
    baseline = text()
    options = ("--prompts", "prompts.txt", "--baseline", baseline.folder)
    assert genbench("score", "text", baseline.folder / "outputs", *options).result["verdict"] == "pass"


def test_no_request_is_sent_twice(text, tmp_path):
    rows = [{"system": "Be brief.", "prompt": f"Question {n}"} for n in range(8)]
    options = ("--scenario", "server", "--target-qps", 500, "--limit", "ttft.p99=1m")
    assert text(*options, prompts=write_rows(tmp_path / "chats.jsonl", rows)).code == 0
    spares = [one.messages[0]["content"] for one in writers.requests_seen if one.index < 0]
    assert len({content.partition(" ")[0] for content in spares} - {"Be"}) == len(spares) > 0
    assert len({json.dumps(one.messages) for one in writers.requests_seen}) == len(writers.requests_seen)


@pytest.fixture
def conversations(tmp_path):
    def turn(name, number):
        call = {"id": "1", "function": {"name": "bash", "arguments": '{"cmd": "cd src && ls -l"}'}}
        asked = {"role": "tool", "tool_call_id": "1"} if number else {"role": "user"}
        return [asked | {"content": f"{name} {number}"}, {"role": "assistant", "tool_calls": [call]}]

    rows = [{"messages": [one for number in range(4) for one in turn(name, number)]} for name in "abc"]
    return write_rows(tmp_path / "agent.jsonl", rows)


@pytest.mark.parametrize("options", [(), ("--concurrency", 2), ("--scenario", "offline")])
def test_a_conversation_is_replayed_in_order_with_its_recorded_history(
    text, conversations, genbench, options
):
    run = text(*options, prompts=conversations, writer="caller")
    true = [one for one in writers.requests_seen if one.index >= 0]
    for name in "abc":
        assert [len(one.messages) for one in true if one.prompt == f"{name} 0"] == [1, 3, 5, 7]
    assert true[-1].messages[1]["tool_calls"][0]["function"]["arguments"] == '{"cmd": "cd src && ls -l"}'
    turns = run.result["performance"]["turns"]
    assert [(one["turn"], one["requests"]) for one in turns] == [(1, 3), (2, 3), (3, 3), (4, 3)]
    assert run.result["accuracy"]["scores"]["tool_call_match"] == 50
    assert genbench("verify", run.folder).code == 0


def test_a_conversation_cannot_arrive_at_random(text, conversations):
    assert text("--scenario", "server", "--limit", "ttft.p99=1s", prompts=conversations).code == 2


def test_the_turns_of_a_varied_conversation_still_share_their_start(text, conversations, monkeypatch):
    monkeypatch.setattr("genbench.run.timing._was_remembered", lambda folder, driver: True)
    text(prompts=conversations, writer="caller")
    openings = Counter(one.messages[0]["content"] for one in writers.requests_seen if one.index >= 0)
    assert sorted(openings.values()) == [4] * 6
