"""Whole runs of retrieval, with the example's engine."""

import shutil
from pathlib import Path

import pytest

from genbench.tasks.retrieve_inputs import MEETINGS, corpus_path

EXAMPLE = f"{Path(__file__).parents[2] / 'examples' / 'retrieve.py'}:load"
FIRST_LINES = """
def load(settings):
    def ingest(documents):
        found = [(name, text.splitlines()[0]) for name, text in documents.items()][: settings.top_k]
        return lambda requests: [found for request in requests]

    return ingest
"""


@pytest.fixture
def own(genbench, tmp_path):
    """Runs on a copy of the bundled set, which has no threshold."""
    shutil.copytree(corpus_path(MEETINGS).parent, tmp_path, dirs_exist_ok=True)
    (tmp_path / "worse.py").write_text(FIRST_LINES)
    rows = (tmp_path / "questions.csv").read_text().splitlines()[1:]
    (tmp_path / "bare.txt").write_text("".join(f"{row.partition('?')[0]}?\n" for row in rows))

    def run(*arguments, prompts="questions.csv", engine=EXAMPLE):
        return genbench(
            "retrieve", "--documents", "transcripts", "--prompts", prompts, "--engine", engine, *arguments
        )

    return run


@pytest.mark.parametrize(
    ("prompts", "gated"),
    [("questions.csv", {"document_recall", "answer_recall"}), ("bare.txt", {"passage_recall"})],
)
def test_a_second_run_passes_and_a_worse_retriever_fails(own, genbench, prompts, gated):
    first = own(prompts=prompts)
    same, worse = (
        own("--baseline", first.folder, prompts=prompts, engine=one) for one in (EXAMPLE, "worse.py:load")
    )
    assert [run.result["verdict"] for run in (first, same, worse)] == ["ungated", "pass", "fail"]
    assert {check["score"] for check in worse.result["checks"] if check["status"] == "missed"} == gated
    assert genbench("verify", same.folder).code == 0


def test_ingestion_is_reported_apart(own, page):
    run = own("--samples", 4)
    ingestion = run.result["performance"]["ingestion"]
    assert ingestion["documents_per_s"] == pytest.approx(16 / ingestion["duration_s"])
    assert "documents/s" in run.said and "documents/s" in page(run)


def test_a_changed_corpus_is_not_the_same_inputs(own, genbench, tmp_path):
    first = own("--samples", 4)
    next((first.folder / "outputs").iterdir()).unlink()
    (extra := tmp_path / "transcripts" / "new.txt").write_text("Another meeting.")
    assert own("--baseline", first.folder).code == 2
    assert genbench("resume", first.folder, "--engine", EXAMPLE).code == 2
    extra.unlink()
    assert genbench("resume", first.folder, "--engine", EXAMPLE).code == 0
