"""Predicted latencies against queueing theory, and the fleets that follow from them."""

import math

import numpy as np
import pytest

from genbench.core.queueing import Scaling
from genbench.core.traffic import RequestLog
from genbench.studies.capacity import fleet, streams
from genbench.studies.capacity.service import Service
from genbench.studies.capacity.streams import DAY_S, Stream, Workload

EXPONENTIAL = -np.log((np.arange(20_000) + 0.5) / 20_000)


def service(times, **fields):
    return Service({"latency": np.array(times, float)}, np.ones(len(times), int), **fields)


def predicted(workload, machines):
    stream = Stream([workload], steady=True)
    return stream.figures(stream.serve(Scaling(machines, machines)))[0]


def chance_of_waiting(servers, load):
    """Erlang's C."""
    terms = [(load * servers) ** count / math.factorial(count) for count in range(servers + 1)]
    return terms[-1] / (terms[-1] + (1 - load) * sum(terms[:-1]))


@pytest.mark.parametrize(("servers", "load"), [(1, 0.5), (2, 0.7), (8, 0.8)])
def test_m_m_c(servers, load):
    workload = Workload("w", service(EXPONENTIAL), {"latency.mean": 1}, daily_volume=load * servers * DAY_S)
    wait = chance_of_waiting(servers, load) / (servers * (1 - load))
    assert predicted(workload, servers) == pytest.approx(1 + wait, rel=0.03)


@pytest.mark.parametrize("load", [0.5, 0.8])
def test_m_d_1(load):
    workload = Workload("w", service([1]), {"latency.mean": 1}, daily_volume=load * DAY_S)
    assert predicted(workload, 1) == pytest.approx(1 + load / (2 * (1 - load)), rel=0.03)


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(streams, "RANDOM_REQUESTS", 5000)
    monkeypatch.setattr(fleet, "MAX_REPEATS", 1)


@pytest.mark.usefixtures("brief")
class TestSizing:
    @pytest.mark.parametrize("seed", range(4))
    def test_the_fleet_holds_the_limit_and_one_fewer_does_not(self, seed):
        chance = np.random.default_rng(seed)
        times = chance.gamma(0.05, 10, 2000).cumsum()
        log = RequestLog("log.csv", times, None, times[-1])
        workload = Workload("w", service(chance.uniform(5, 15, 50)), {"latency.p95": 20 + 10 * seed}, log)
        machines = fleet.size([workload], brief=True).machines
        assert predicted(workload, machines) <= 20 + 10 * seed < predicted(workload, machines - 1)

    def test_a_peak_needs_a_fleet_that_keeps_up_with_it(self):
        even, peaked = (
            fleet.size(
                [Workload("w", service([10]), {"latency.p95": 600}, daily_volume=21_600, peak=peak)],
                brief=True,
            )
            for peak in (1, 5)
        )
        assert (even.machines, peaked.machines) == (
            3,
            13,
        )  # the work fills 2.5 machines, and 12.5 at the peak

    @pytest.mark.parametrize(("limit", "errors"), [({"latency.p95": 9}, 0), ({"latency.p99": 60}, 0.02)])
    def test_no_fleet_mends_a_slow_or_a_failing_machine(self, limit, errors):
        sizing = fleet.size([Workload("w", service([10], error_rate=errors), limit, daily_volume=100)])
        assert sizing.machines is None and sizing.apart[0].reason

    def test_requests_take_the_time_of_their_size(self):
        seconds = np.linspace(1, 30, 100)
        model = service(1 + seconds / 10, sizes={"audio_seconds": seconds})

        def sized(audio_s):
            log = RequestLog(
                "log.csv", np.arange(50) * 100.0, None, 5000, {"audio_seconds": np.full(50, audio_s)}
            )
            sizing = fleet.size([Workload("w", model, {"latency.p95": 90}, log)], brief=True)
            return sizing.apart[0].best["w"]["latency.p95"], len(sizing.notes["w"])

        assert [sized(5), sized(25)] == [(pytest.approx(1.5), 0), (pytest.approx(3.5), 0)]
        assert sized(300) == (pytest.approx(40), 1)  # ten times the longest that was measured, and a note

    def test_a_short_run_gets_a_note(self):
        notes = [
            fleet.size(
                [Workload("w", service([1] * count), {"latency.p99": 9}, daily_volume=9)], brief=True
            ).notes["w"]
            for count in (298, 299)
        ]
        assert list(map(len, notes)) == [1, 0]
