import json
import os

import pytest

from genbench.core.errors import BrokenOutput, InputError
from genbench.core.records import Generation, Sample
from genbench.tasks import retrieve, retrieve_inputs
from genbench.tasks.retrieve_inputs import MEETINGS, comparable, read_corpus

DOCUMENTS = {
    "2024/call.txt": "It costs 3,200 euros.",
    "2025/call.txt": "Ninety.",
    "notes.md": "会議は金曜日です",
}
VTT = "WEBVTT\n\n00:01.000 --> 00:02.000\n<v Ann Lee>We <i>ship</i>\non Friday.\n\n00:02.000 --> 00:04.000\n<v Bo>OK\n"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def questions(tmp_path, content, name="q.csv"):
    folder = write(tmp_path / "docs", DOCUMENTS)
    return retrieve_inputs.load(str(write(tmp_path, {name: content}) / name), str(folder), DOCUMENTS)


def test_every_bundled_answer_is_in_its_transcript():
    corpus = read_corpus(MEETINGS)
    found = retrieve_inputs.load(MEETINGS, MEETINGS, corpus.documents)
    assert (len(corpus.documents), len(found.samples), corpus.warnings, found.warnings) == (16, 48, [], ())
    assert all(one.reference["quoted"] and len(one.reference["documents"]) == 1 for one in found.samples)


def test_a_folder_is_read_with_its_speakers_and_nothing_is_skipped_in_silence(tmp_path):
    files = {
        "a/b.VTT": VTT,
        "c.txt": "Caf\xe9\r\n\r\n\r\nEnd".encode("utf-16"),
        "d.pdf": "%PDF",
        "e.md": " \n",
    }
    corpus = read_corpus(str(write(tmp_path, files)))
    assert corpus.documents == {
        "a/b.VTT": "Ann Lee: We ship on Friday.\nBo: OK",
        "c.txt": "Caf\xe9\n\nEnd",
    }
    assert ["d.pdf" in corpus.warnings[0], "e.md" in corpus.warnings[1]] == [True, True]


@pytest.mark.parametrize(
    "files", [{"a.pdf": "%PDF"}, {"a.txt": "%PDF-1.7"}, {"a.vtt": VTT + "\nLost words\n"}]
)
def test_documents_that_cannot_be_read_are_refused(tmp_path, files):
    with pytest.raises(InputError):
        read_corpus(str(write(tmp_path, files)))


def test_the_digest_follows_names_and_texts_but_not_the_folder_or_line_ends(tmp_path):
    versions = [{"a.txt": "x\ny"}, {"a.txt": "x\r\ny\r\n"}, {"b.txt": "x\ny"}, {"a.txt": "x\nz"}]
    digests = [read_corpus(str(write(tmp_path / str(n), files))).sha256 for n, files in enumerate(versions)]
    assert [digest == digests[0] for digest in digests] == [True, True, False, False]


@pytest.mark.parametrize(
    ("cell", "named"),
    [
        ("Notes", ["notes.md"]),
        ("docs\\2024\\call.txt; notes.md", ["2024/call.txt", "notes.md"]),
        (["2025/call"], ["2025/call.txt"]),
        ("call.txt", None),
        ("2023/call.txt", None),
        ("other.txt", None),
    ],
)
def test_a_question_names_its_documents_without_ambiguity(tmp_path, cell, named):
    content = json.dumps({"question": "What?", "document": cell})
    if named:
        assert questions(tmp_path, content, "q.jsonl").samples[0].reference == {"documents": named}
    else:
        with pytest.raises(InputError):
            questions(tmp_path, content, "q.jsonl")


def test_only_an_answer_that_a_document_gives_word_for_word_is_looked_for(tmp_path):
    found = questions(tmp_path, "Question;Answer\nPrice?;3200 Euros\nHow many?;nine\nDay?;金曜日\nWho?;\n")
    assert [one.reference.get("quoted", False) for one in found.samples] == [True, False, True, False]
    assert len(found.warnings) == 1
    assert comparable("Nine") not in comparable("ninety")


def test_questions_that_are_blank_or_among_the_documents_are_refused(tmp_path):
    for content, name in (("question,answer\n,nine\n", "q.csv"), ("What?\n", f"docs{os.sep}q.txt")):
        with pytest.raises(InputError):
            questions(tmp_path, content, name)


@pytest.mark.parametrize(
    ("value", "valid"),
    [
        ([("notes.md", "one\n\n[x]\ntwo"), ["2025/call.txt", "three"]], True),
        ([], False),
        ([("notes.md", " ")], False),
        ([("notes.md", "word")] * 3, False),
        ([("notes.md", "w" * 33)], False),
        ([("other.md", "word")], False),
    ],
)
def test_an_engine_is_held_to_the_number_and_size_of_passages(tmp_path, value, valid):
    task = retrieve.Retrieval(Generation(documents=str(write(tmp_path, DOCUMENTS)), top_k=2, chunk_size=32))
    output = task.receive(value)()
    assert (task.inspect(Sample(index=0), output) is None) == valid
    assert [name for name, _ in retrieve.passages(task.as_input(output))] == [name for name, _ in value]
    with pytest.raises(BrokenOutput):
        task.receive(["ab"])
