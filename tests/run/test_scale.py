"""What keeps time in proportion to the set and memory flat, without trusting anything stale."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from genbench.core.history import Attempt, Finished
from genbench.core.records import Sample, Traffic
from genbench.core.store import Journal, RunFolder
from genbench.models.base import Request
from genbench.run import exchange, writer


@settings(max_examples=20)
@given(st.lists(st.text(), max_size=4), st.integers(0, 2000))
def test_a_journal_cut_anywhere_keeps_its_whole_lines_and_takes_more(tmp_path_factory, texts, cut):
    journal = Journal(tmp_path_factory.mktemp("journal") / "lines.jsonl", Finished)
    records = [Finished(index=index, problem=text) for index, text in enumerate(texts)]
    with journal.appending() as append:
        ends = [append(record) + len(record.model_dump_json().encode()) for record in records]
    assert journal.records() == records
    os.truncate(journal.path, min(cut, journal.path.stat().st_size))
    whole = [record for record, end in zip(records, ends, strict=True) if end <= cut]
    assert journal.records() == whole
    offset = journal.append(last := Finished(index=99))
    assert journal.records() == [record for _, record in journal.entries()] == [*whole, last]
    assert dict(journal.entries())[offset] == last


def edit_unseen(path, old, new):
    """Changes a file, but neither its size nor its time."""
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_records_are_parsed_once_and_yet_no_edit_goes_unnoticed(toy):
    folder = RunFolder(toy("toy", "--samples", 2).folder)
    first, history = folder.lines()[0], folder.history()
    folder.finished.append(Finished(index=first.index, problem="is bad"))
    assert (folder.lines()[0] is first, folder.history() is history) == (True, True)
    folder.amend_history(attempts=[Attempt(started="noon")])
    assert (folder.lines()[-1].problem, folder.history().attempts[0].started) == ("is bad", "noon")
    edit_unseen(folder.finished.path, b"is bad", b"is sad")
    edit_unseen(folder.path / "history.json", b"noon", b"moon")
    assert (folder.lines()[-1].problem, folder.history().attempts[0].started) == ("is sad", "moon")


def test_quick_outputs_are_not_each_synced_and_slow_ones_are(toy, monkeypatch):
    def syncs(samples, sync_s):
        calls = []
        monkeypatch.setattr(os, "fsync", calls.append)
        monkeypatch.setattr(writer, "SYNC_S", sync_s)
        assert toy("toy", "--samples", samples).code == 0
        return len(calls)

    assert syncs(4, 3600) == syncs(20, 3600) <= syncs(20, 0) - 2 * 20


@pytest.mark.parametrize(("rules", "mapped"), [("genbench", 4), ("mlperf", 0)])
def test_audio_beyond_the_budget_is_mapped_unchanged_unless_mlperfs_rules_hold(
    tmp_path, monkeypatch, rules, mapped
):
    def request(sample):
        wave = np.arange(5000 + sample.index)
        return Request(sample, (wave.astype(np.float32), wave[:333].astype(np.int16)))

    monkeypatch.setattr(exchange, "AUDIO_BUDGET_BYTES", 30_000)
    samples, test = (
        [Sample(index=index) for index in range(5)],
        exchange.Test(Traffic(scenario="offline", rules=rules), "", tmp_path),
    )
    library = exchange.Library(SimpleNamespace(request=request), samples, test)
    library.load([3, 1, 4, 0, 2])
    assert sum(not one.audio[0].flags.owndata for one in library.requests.values()) == mapped
    assert not list(tmp_path.iterdir())
    library.requests[1].audio[0][:] = 7  # an engine may work in place, while its neighbours finish
    for place in (3, 4):
        library.release(place)
    assert (library.requests[1].audio[0] == 7).all()
    for place in (0, 2, 3, 4):
        for ours, expected in zip(library.requests[place].audio, request(samples[place]).audio, strict=True):
            np.testing.assert_array_equal(ours, expected, strict=True)
