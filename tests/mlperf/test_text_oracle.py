"""Against the scripts of MLPerf's llama3.1-8b, and MLCommons' checker. See test_checker_oracle.py for the settings."""

# ruff: noqa: F811  (the fixtures are imported)
import json
import os
import re
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

from genbench import models
from genbench.core import assets, limits, loadgen_log
from genbench.core.store import RunFolder
from genbench.gate import derive
from genbench.mlperf.benchmarks import BENCHMARKS
from genbench.models import profiles
from genbench.tasks import cnn_dailymail
from genbench.tasks.retrieve_inputs import MEETINGS, read_corpus
from tests.mlperf import llama, official_runs
from tests.mlperf.test_checker_oracle import TREE, accepted, checker, checkout, export, upstream  # noqa: F401
from tests.mlperf.test_text import SERVER, text  # noqa: F401

pytestmark = pytest.mark.oracle

# Where the sentences, the letters outside ASCII or the braces would set another implementation apart.
TRICKY = (
    'Mr. Müller of the U.S. Navy said {so} on Jan. 5 .\nDr. J. Lee left... Why?  "Go!" he said. 会議 ok. '
)


def test_the_prompts_tokens_and_scores_are_those_of_their_scripts(genbench, checkout, tmp_path, monkeypatch):
    """SmolLM2 stands in for Llama, and the bundled meetings for the articles."""
    meetings = list(read_corpus(MEETINGS).documents.values())[:8]
    rows = [
        {"article": TRICKY + one[:300], "highlights": one[100:250] + TRICKY + one[:80]} for one in meetings
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), articles := tmp_path / "articles.parquet")
    with zipfile.ZipFile(assets.fetch(assets.official("punkt")).path) as archive:
        archive.extractall(tmp_path / "nltk_data" / "tokenizers")
    places = {"ARTICLES": articles, "NLTK_DATA": tmp_path / "nltk_data", "DATASET_CNNDM_PATH": tmp_path}

    def theirs(script, *arguments):
        runner, path = (
            Path(__file__).with_name("upstream_llama.py"),
            checkout / "language/llama3.1-8b" / script,
        )
        done = subprocess.run(
            [sys.executable, "-B", runner, path, *arguments],
            env=os.environ | places,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    model, source = profiles.load("text", "mini").model, tmp_path / "cnn_eval.json"
    theirs("download_cnndm.py", "--model-id", model)
    monkeypatch.setattr(cnn_dailymail, "ARTICLES", len(rows))
    run = genbench(
        "text",
        "--profile",
        "reference",
        "--model",
        model,
        "--prompts",
        source,
        "--mode",
        "accuracy",
        "--scenario",
        "offline",
    )
    folder = RunFolder(run.folder)
    assert (run.code, folder.run.inputs.official) == (0, cnn_dailymail.NAME), run.said

    family = models.create(folder.run.settings)
    sent = [family.request(sample).sample.inputs["token_ids"] for sample in folder.run.samples]
    assert sent == [row["tok_input"] for row in json.loads(source.read_text())]
    fetch = assets.fetch
    monkeypatch.setattr(
        assets,
        "fetch",
        lambda asset: assets.Fetched(articles, "", True) if "cnn" in asset.file else fetch(asset),
    )
    assert list(cnn_dailymail.load(cnn_dailymail.NAME).samples) == folder.run.samples

    log = folder.logs("accuracy") / loadgen_log.ACCURACY
    said = theirs(
        "evaluation.py",
        "--mlperf-accuracy-file",
        log,
        "--dataset-file",
        source,
        "--model-name",
        model,
        "--dtype",
        "int32",
    )
    expected = {
        name: float(value) for name, value in re.findall(r"'(\w+)': (?:np\.int64\(|')?([\d.]+)", said)
    }
    scores = run.result["accuracy"]["scores"]
    ours = {name: round(scores[name], 4) for name in ("rouge1", "rouge2", "rougeL", "rougeLsum")}
    assert ours | {"gen_len": scores["gen_len"] * len(rows), "gen_num": len(rows)} == expected
    assert ours["rouge2"] > 0 and ours["rougeLsum"] != ours["rougeL"]


def test_the_thresholds_and_limits_are_theirs(checkout):
    constants = runpy.run_path(str(checkout / "tools/submission/submission_checker/constants.py"))
    benchmark, config = BENCHMARKS["text"], constants["MODEL_CONFIG"]["v6.1"]
    *lowest, characters = config["accuracy-target"][benchmark.name][1::2]
    *rouges, length = benchmark.profile.target.values()
    assert [one.min for one in rouges] == pytest.approx(lowest, rel=1e-12)
    totals = [characters, config["accuracy-upper-limit"][benchmark.name][1]]
    assert np.multiply([length.min, length.max], cnn_dailymail.ARTICLES) == pytest.approx(totals, abs=0.1)
    for scenario, written in (
        ("Server", benchmark.rules.limit),
        ("Interactive", benchmark.rules.interactive),
    ):
        bounds = constants["LLM_LATENCY_LIMITS"][benchmark.name][scenario]
        assert limits.parse(written) == {f"{name}.p99": ns / 1e9 for name, ns in bounds.items()}


@pytest.mark.parametrize("fault", [None, "padded", "miscounted", "false-first"])
def test_their_test06_finds_what_audit_does(text, checkout, fault):
    script = runpy.run_path(str(checkout / "compliance/TEST06/run_verification.py"))
    folder = RunFolder(text("text", *SERVER).folder)
    text("audit", folder.path, fault=fault)
    logged = loadgen_log.logged(folder.part("audit", "TEST06").logs("performance"))
    assert {one.name: one.met for one in folder.audits()["TEST06"].findings} == {
        "first_token": script["first_token_check"](logged, np.int32),
        "eos": script["eos_check"](logged, np.int32, llama.EOS),
        "length": script["sample_len_check"](logged, np.int32),
    }


def test_official_runs_are_accepted_until_the_replies_are_too_short(genbench, checker, tmp_path, monkeypatch):
    runs = official_runs.make_all(Path(os.environ.get("GENBENCH_TEST_RUNS") or tmp_path).resolve(), text=True)
    llama.install(monkeypatch)  # `export` verifies a run with the checkers that scored it
    export(genbench, runs, "closed")
    ours = {
        ("llama3.1-8b", name.rpartition("-")[2].title()): derive.performance(RunFolder(path)).tokens_per_s
        for name, path in runs.items()
    }
    assert accepted(checker()) == pytest.approx(ours)
    (path,) = TREE.glob("closed/*/results/*/llama3.1-8b/Offline/accuracy/accuracy.txt")
    path.write_text(re.sub(r"'gen_len': \d+", "'gen_len': 7350879", path.read_text()))
    assert checker().returncode == 1
