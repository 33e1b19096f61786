"""MLPerf's llama3.1-8b: LoadGen's token API, TEST06 and the export, on a double."""

import json
from pathlib import Path

import numpy as np
import pytest

from genbench.core import loadgen_log
from genbench.core.store import RunFolder
from genbench.models import profiles
from genbench.run import loadgen
from genbench.run.driver import Driver
from tests.mlperf import llama

SIZE = 40
SERVER = ("--scenario", "server", "--target-qps", 1000)
INTERACTIVE = ("--limit", "ttft.p99=500ms", "--limit", "tpot.p99=30ms")


@pytest.fixture
def text(genbench, brief_rules, monkeypatch):
    llama.install(monkeypatch, SIZE)
    monkeypatch.setattr(Driver, "calibrate", lambda *given: 16 / 0.01)  # which no run can beat

    def run(*arguments, **behaviour):
        monkeypatch.setenv("DOUBLE", json.dumps({"sleep_s": 0.01} | behaviour))
        if arguments[0] == "text":
            arguments = (*arguments, "--profile", "reference")
        return genbench(*arguments)

    return run


def log_of(run):
    return loadgen_log.read(RunFolder(run.folder).logs("performance"))


def test_gated_weights_are_never_the_default():
    assert (profiles.default("text").name, profiles.default("speech").name) == ("mini", "reference")


def test_loadgen_times_first_tokens_and_holds_mlperfs_limits(text):
    run = text("text", *SERVER, first_s=0.02)
    log, figures = log_of(run), run.result["performance"]
    assert (run.result["verdict"], run.result["division"]) == ("pass", "closed")
    assert (log["requested_server_ttft_latency"], log["requested_server_tpot_latency"]) == (2e9, 1e8)
    # The empty chunk is no first token, and neither is the end of the reply.
    assert 0.02 <= log["result_first_token_min_latency_ns"] / 1e9 <= log["result_min_latency_ns"] / 1e9 - 0.01
    assert figures["ttft_s"]["mean"] <= log["result_first_token_mean_latency_ns"] / 1e9
    assert not loadgen_log.errors(RunFolder(run.folder).logs("performance"))


@pytest.mark.parametrize(
    ("options", "division"),
    [
        ((), "closed"),
        (INTERACTIVE, "closed"),
        (("--limit", "ttft.p99=3s"), "open"),
        (("--max-tokens", 64), "open"),
    ],
)
def test_other_limits_and_settings_are_deviations(text, options, division):
    assert text("text", *SERVER, *options).result["division"] == division


def test_short_replies_miss_the_length_gate(text):
    run = text("text", "--scenario", "offline", fault="short")
    missed = [check["score"] for check in run.result["checks"] if check["status"] == "missed"]
    assert (run.code, missed) == (1, ["gen_len"])


def test_a_failure_before_any_first_token_ends_the_run_cleanly(text):
    assert text("text", *SERVER, fault="error").result["verdict"] == "incomplete"
    assert text("text", *SERVER).result["verdict"] == "pass"


@pytest.mark.parametrize(
    ("fault", "missed"),
    [
        (None, []),
        ("unstreamed", []),
        ("padded", ["eos"]),
        ("miscounted", ["length"]),
        ("false-first", ["first_token"]),
    ],
)
def test_test06_catches_each_false_report(text, fault, missed):
    run = text("text", *SERVER)
    audited = text("audit", run.folder, "--json", fault=fault)
    (test, audit), *others = json.loads(audited.out).items()
    assert (test, others, len(audit["findings"])) == ("TEST06", [], 3)
    assert [one["name"] for one in audit["findings"] if not one["met"]] == missed
    assert (audited.code, text("verify", run.folder).code) == (len(missed), 0)


def test_test06_takes_any_scenario_but_needs_token_ids(text, double):
    assert text("audit", text("text", "--samples", 4, "--only-samples").folder).code == 0
    assert text("audit", text("text", *SERVER, fault="no-ids").folder).code == 2
    assert text("audit", double("speech").folder, "--test", "TEST06").code == 2


def test_an_official_run_logs_token_ids_and_is_exported_after_its_audit(text, monkeypatch):
    monkeypatch.setitem(loadgen.MIN_QUERIES, "server", 480)
    runs = [
        text("text", "--rules", "mlperf", *options, sleep_s=sleep_s)
        for options, sleep_s in (((), 0.01), (SERVER, 0))
    ]
    assert text("export", runs[0].folder).code == 2
    for run, key in zip(
        runs, ("result_tokens_per_second", "result_completed_tokens_per_second"), strict=True
    ):
        assert run.result["performance"]["tokens_per_s"] == log_of(run)[key]
        for place, data in loadgen_log.responses(logs := RunFolder(run.folder).logs("accuracy")):
            expected = [*llama.ids_of(llama.article(place).split()), llama.EOS]
            assert np.frombuffer(bytes.fromhex(data), np.int32).tolist() == expected
        assert text("audit", run.folder).code == 0
    assert text("export", *(run.folder for run in runs)).code == 0
    places = sorted(Path("submission").glob("closed/*/results/*/llama3.1-8b/*"))
    assert [place.name for place in places] == ["Offline", "Server"]
    for place, first in zip(places, ("Skipped", "True"), strict=True):
        assert (
            f"'gen_len': {SIZE * len(llama.article(0))}, 'gen_num': {SIZE}"
            in (place / "accuracy/accuracy.txt").read_text()
        )
        assert f"First token check pass: {first}\n" in (place / "TEST06/verify_accuracy.txt").read_text()
    (path := logs / loadgen_log.ACCURACY).write_text(path.read_text().replace(data.upper(), "00" * 4))
    assert text("verify", run.folder).code == 1
