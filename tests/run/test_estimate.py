"""The estimate's counting and arithmetic. benchmarks/estimate_accuracy.py compares its times with real runs."""

import json
import socket

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from torch.nn import functional

from genbench import models, profiles
from genbench.models.base import Placement, Request
from genbench.options import Options
from genbench.records import Sample
from genbench.result import Result
from genbench.run import resolve
from genbench.run.estimate import operations, passes, project, stand_ins
from genbench.run.estimate.operations import META
from genbench.run.estimate.stand_ins import StandIns
from genbench.run.estimate.timing import Timed, Timer

CPU = torch.device("cpu")
TOKENS, WIDTH, HEADS = 8192, 1024, 8


def flops(trace):
    return sum(operation.flops * count for operation, count in trace.items())


def settings_of(workload, profile="mini", **options):
    return resolve.settings(profiles.load(workload, profile), Options(weights="seeded", **options), "cpu")


def projected_flops(calls):
    return sum(one.count * flops(operations.record(one.build(StandIns(META)))) for one in calls)


def engine_flops(workload, requests):
    engine = workload.load(Placement(CPU))
    return flops(operations.record(lambda: engine.generate(requests)))


@pytest.mark.parametrize(
    ("name", "guidance"), [("video", 4), ("image", 8), pytest.param("image", 1, marks=pytest.mark.slow)]
)
def test_the_passes_hold_the_arithmetic_that_the_engine_does(name, guidance):
    settings = settings_of(name, steps=2, guidance=guidance, batch_size=2)
    workload = models.create(settings)
    calls = getattr(passes, name)(settings, (2, *workload.latent_shape()[1:]))
    assert projected_flops(calls) == engine_flops(workload, [Request(Sample(index=0, text="a fox"))] * 2)


@pytest.mark.slow
def test_the_speech_passes_hold_the_arithmetic_that_the_engine_does():
    settings = settings_of("speech", batch_size=1)
    generation = settings.generation.model_copy(update={"max_tokens": 10})
    workload = models.create(settings.model_copy(update={"generation": generation}))
    clip = Request(Sample(index=0, text=None), (np.ones(16_000, np.int16),))
    assert projected_flops(passes.speech(settings, 1, 10)) == pytest.approx(
        engine_flops(workload, [clip]), 1e-5
    )


@pytest.mark.slow
def test_a_full_size_wan_pass_has_the_arithmetic_of_its_formula():
    calls = passes.video(settings_of("video", "reference", dtype="bf16"), (1, 16, 21, 90, 160))
    tokens, text, width, ffn = 75_600, 512, 5120, 13_824
    linear = tokens * width * (6 * width + 2 * ffn) + 2 * text * width**2
    block = 2 * linear + 4 * tokens * (tokens + text) * width
    assert projected_flops(calls[-2:-1]) == pytest.approx(40 * 40 * block, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "profile"), [("video", "wan2.2-5b"), ("image", "reference"), ("speech", "reference")]
)
def test_the_large_architectures_can_be_traced_and_cut_in_16_bits(name, profile):
    settings = settings_of(name, profile, dtype=profiles.load(name, profile).dtype, steps=1)
    sizes = [1, 90] if name == "speech" else [project._latent_shape(models.create(settings))]
    for one in getattr(passes, name)(settings, *sizes):
        for operation in operations.record(one.build(StandIns(META))):
            *_, (_, least) = operation.sizes()
            assert least.bytes < 1e9


def block(make, tokens=TOKENS):
    x = make.tensor((1, tokens, WIDTH), torch.float32)
    weight = torch.nn.Parameter(make.tensor((WIDTH, WIDTH), torch.float32))

    def call():
        for _ in range(3):
            heads = functional.linear(x, weight).unflatten(2, (HEADS, -1)).transpose(1, 2)
            functional.scaled_dot_product_attention(heads, heads, heads)

    return call


def test_repeats_are_counted_once_and_views_not_at_all():
    trace = operations.record(block(StandIns(META)))
    assert [(operation.flops, count) for operation, count in trace.items()] == [
        (2 * TOKENS * WIDTH**2, 3),
        (4 * TOKENS**2 * WIDTH, 3),
    ]


@pytest.mark.parametrize("tokens", [TOKENS, WIDTH])  # as many tokens as channels must not cut the weight
def test_half_the_tokens_are_half_the_linear_work_and_a_quarter_of_the_attention(tokens):
    linear, attention = operations.record(block(StandIns(META), tokens))
    for operation, ratio in ((linear, 2), (attention, 4)):
        share, half = list(operation.sizes())[1]
        assert (share, half.work * ratio) == (0.5, operation.work)
    assert list(attention.sizes())[1][1].operands[0].strides[1:] == (WIDTH // HEADS, WIDTH, 1)


class Device:
    """A clock that only arithmetic moves, on which attention is five times slower per FLOP than the rest."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        bind = operations.Operation.bind
        monkeypatch.setattr(
            operations.Operation,
            "bind",
            lambda operation, device, *values: (
                bind(operation, device) if device == META else lambda: self.run(operation)
            ),
        )

    def run(self, operation):
        self.now += operation.flops / (2e9 if operation.name == operations.ATTENTION else 1e10)


@pytest.mark.parametrize(("budget_s", "forced"), [(10, None), (100, None), (1e6, 0.25)])
def test_attention_and_linear_terms_are_extrapolated_apart_within_the_budget(monkeypatch, budget_s, forced):
    device = Device(monkeypatch)
    (timed,) = Timer(CPU, 1e11, lambda: device.now).passes([passes.Pass("", 1, block)], budget_s, forced)
    assert timed.seconds == pytest.approx(3 * (2 * TOKENS * WIDTH**2 / 1e10 + 4 * TOKENS**2 * WIDTH / 2e9))
    assert not timed.whole
    assert timed.token_share == forced if forced else timed.token_share < 1
    assert device.now <= budget_s


def test_a_slow_first_call_and_a_fixed_cost_are_not_multiplied_by_the_tokens(monkeypatch):
    """As on a GPU, which loads each kernel at first use and takes a while to launch even the smallest."""
    device, loaded = Device(monkeypatch), set()

    def run(operation):
        device.now += max(operation.flops / 1e14, 5e-5) + (operation.name not in loaded)
        loaded.add(operation.name)

    device.run = run
    (timed,) = Timer(CPU, 1e11, lambda: device.now).passes([passes.Pass("", 1, block)], 0.1, None)
    assert timed.seconds == pytest.approx(timed.flops / 1e14)


def test_a_size_that_runs_out_of_memory_falls_back_on_a_smaller_one(monkeypatch):
    device = Device(monkeypatch)

    def run(operation):
        if operation.flops > 1e11:
            raise torch.OutOfMemoryError("CUDA out of memory")
        device.now += operation.flops / 1e10

    device.run = run
    (timed,) = Timer(CPU, 1e11, lambda: device.now).passes([passes.Pass("", 1, block)], 1e6, 1)
    assert timed.token_share < 1
    assert timed.seconds == pytest.approx(timed.flops / 1e10)


def test_a_device_is_drained_before_every_reading(monkeypatch):
    queued, finished = [], []
    monkeypatch.setattr(
        "genbench.machine.synchronise", lambda device: finished.extend(queued) or queued.clear()
    )
    queued.append(100)
    assert Timer(CPU, 1e9, lambda: sum(finished)).reading(lambda: queued.append(3), calls=2) == 3


def test_a_deep_network_shares_its_weights_but_keeps_its_layers(monkeypatch):
    monkeypatch.setattr(stand_ins, "POOL_BYTES", 3.5 * 64 * 64 * 4)
    network = StandIns(CPU).network(
        lambda: torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(12))), lambda name: torch.float32
    )
    assert (len(network), len({layer.weight.data_ptr() for layer in network})) == (12, 4)
    assert 0.1 < network(StandIns(CPU).tensor((8, 64), torch.float32)).std() < 10


@pytest.fixture
def offline(monkeypatch, empty_cache):
    def refuse(*arguments):
        raise AssertionError("an estimate must not use the network")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not list(empty_cache.glob("seeded/*"))


@pytest.fixture
def one_second_each(monkeypatch, offline):
    monkeypatch.setattr(
        Timer, "passes", lambda self, calls, *rest: [Timed(1, 10**9, False, 0.5)] * len(calls)
    )
    monkeypatch.setattr(Timer, "matmul_flops_per_s", lambda self, dtype: 4e9)


def test_a_profile_that_does_not_fit_is_still_projected(genbench, one_second_each, monkeypatch):
    monkeypatch.setattr("genbench.machine.memory_bytes", lambda: 16 * 10**9)
    ended = genbench(
        "estimate", "video", "--profile", "reference", "--device", "cpu", "--price-per-hour", "12", "--json"
    )
    found = json.loads(ended.out)
    seconds = {name: stage["seconds"] for name, stage in found["stages"].items()}
    assert seconds == {"text_encoder": 2, "denoising": 41, "vae": 1}
    assert (found["timed_samples"], found["made_samples"]) == (100, 248 + 1)
    assert (found["run_hours"], found["cost"]) == pytest.approx((249 * 44 / 3600, 12 * 249 * 44 / 3600))
    assert (found["memory"]["fits"], found["download_bytes"]) == (False, 126e9)
    assert all(words in ended.said for words in ("DOES NOT FIT", "25% of the", "1/2 of the tokens"))


def test_a_batch_shares_its_time_and_lasts_as_long_as_its_longest_transcript(genbench, one_second_each):
    arguments = "estimate speech --profile whisper-base --device cpu --batch-size 4 --json"
    stages = json.loads(genbench(*arguments.split()).out)["stages"]
    assert [stage["seconds"] for stage in stages.values()] == pytest.approx([1, 1 / 4, 93.55 / 4], 1e-3)
    clips = [
        Sample(index=0, text=text, seconds=9) for text in ("one", "ONE TWO THREE FOUR", "one", "one two")
    ]
    assert project._speech_lengths(settings_of("speech", batch_size=2), clips) == (1, (5 + 3) / 2)


def test_a_real_estimate_is_labelled_and_cannot_pass_for_a_result(genbench, offline, tmp_path):
    ended = genbench(
        "estimate",
        "image",
        "--profile",
        "mini",
        "--device",
        "cpu",
        "--steps",
        "2",
        "--budget",
        "1s",
        "--json",
    )
    found = json.loads(ended.out)
    assert (ended.code, found["kind"], found["cost"]) == (0, "estimate", None)
    assert all(stage["seconds"] > 0 for stage in found["stages"].values())
    assert "It is not a result" in ended.said
    assert not found.keys() & {"verdict", "performance", "accuracy"}
    with pytest.raises(ValidationError):
        Result.model_validate(found)
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("video --budget soon", "length of time"),
        ("video --token-share 2", "--token-share"),
        ("video --token-share nan", "--token-share"),
        ("video --price-per-hour 0", "--price-per-hour"),
        ("video --scenario server", "queueing"),
        ("video --batch-size 2", "--scenario offline"),
        ("video --profile reference --samples 249", "248"),
        ("video --profile other.toml", "wan-mini"),
        ("speech --steps 3", "--steps"),
    ],
)
def test_bad_input_is_refused_with_a_remedy(genbench, tmp_path, arguments, words):
    (tmp_path / "other.toml").write_text('base = "mini"\narchitecture = "whisper-tiny"\n')
    ended = genbench("estimate", *arguments.split())
    assert ended.code == 2
    assert words in ended.said
