"""What a machine's queue is taken to be, from runs whose times are set here."""

import pytest

from genbench.core.store import RunFolder
from genbench.gate import derive
from genbench.studies.capacity import service


@pytest.fixture
def measured(toy, monkeypatch):
    """Return the model of a toy run whose samples were issued and ended at these times."""

    def measure(spans, *options, failed=()):
        folder = RunFolder(toy("toy", "--mode", "performance", "--samples", len(spans), *options).folder)
        lines = [
            line.replace(
                issued_s=issued,
                latency_s=ended - issued,
                turn=turn,
                problem="failed" * (turn in failed) or None,
            )
            for turn, (line, (issued, ended)) in enumerate(
                zip(derive.timed_lines(folder, folder.history()), spans, strict=False)
            )
        ]
        with monkeypatch.context() as patch:
            patch.setattr(derive, "timed_lines", lambda *given: lines)
            return service.measure([folder])

    return measure


def test_one_request_at_a_time_gives_its_own_times_and_its_failures(measured):
    model = measured([(0, 1), (1, 3), (3, 6), (6, 7)], "--scenario", "single-stream", failed=[3])
    assert model.times_s["latency"].tolist() == [1, 2, 3]
    assert (model.queue.capacity(2), model.error_rate) == (0.5, 0.25)
    assert model.cold_start_s > 0


def test_the_wait_in_offlines_queue_is_no_service_time(measured):
    model = measured([(0, 2 * place) for place in range(1, 9)], "--scenario", "offline", "--batch-size", 1)
    assert model.times_s["latency"].tolist() == [2] * 8


def test_batches_keep_their_throughput_and_say_that_no_lone_request_was_timed(measured):
    spans = [(0, 3 * (1 + place // 4)) for place in range(12)]
    model = measured(spans, "--scenario", "offline", "--batch-size", 4)
    assert (model.queue.batch, len(model.caveats)) == (4, 1)
    assert model.queue.capacity(model.times_s["latency"].mean()) == pytest.approx(4 / 3)
