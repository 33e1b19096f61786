"""Which profile, offload and batch size a machine gets. The accelerators are described, not present."""

from types import SimpleNamespace

import pytest
import torch

from genbench import machine, profiles
from genbench.errors import InputError
from genbench.options import Options
from genbench.records import Accelerator
from genbench.run import fit, resolve


def host(card_gb=None, memory_gb=256, device="cuda:0"):
    cards = [Accelerator(device=device, name="Card", memory_bytes=int(card_gb * 1e9))] if card_gb else []
    return machine.describe().model_copy(update={"accelerators": cards, "memory_bytes": int(memory_gb * 1e9)})


def settings(workload, here, **given):
    profile, options = profiles.load(workload, "reference"), Options(**given)
    wanted = resolve.settings(profile, options, machine.choose_device(None, here))
    return resolve.fitted(wanted, profile.needs, "It", options, here)


@pytest.mark.parametrize(("card_gb", "offload"), [(150, "none"), (85, "model"), (32, "layers")])
def test_the_reference_video_is_offloaded_only_as_far_as_it_must_be(card_gb, offload):
    found = settings("video", host(card_gb))
    assert (found.offload, found.dtype) == (offload, "bf16")


def test_a_default_batch_shrinks_to_fit_and_a_stated_one_is_refused():
    assert settings("image", host(85), scenario="offline").batch_size == 4
    assert settings("image", host(16), scenario="offline").batch_size == 1
    with pytest.raises(InputError, match="smaller --batch-size"):
        settings("image", host(16), scenario="offline", batch_size=8)


@pytest.mark.parametrize(
    ("here", "name", "why"),
    [
        ((None,), "mini", "there is no accelerator"),
        ((150,), "reference", "Card can run it"),
        ((85, 32), "mini", "wan2.1-1.3b, wan2.2-5b"),  # nowhere to offload to
        ((48, 64, "mps"), "mini", "cannot hold reference"),
    ],
)
def test_auto_looks_at_the_hardware_and_says_why(monkeypatch, here, name, why):
    said, here = [], host(*here)
    monkeypatch.setattr(fit.log, "info", lambda text, *parts: said.append(text % parts))
    assert fit.choose_profile("video", "auto", here, machine.choose_device(None, here)).name == name
    assert why in said[0]


def test_the_reference_profile_says_what_it_needs_before_fetching_anything(
    genbench, monkeypatch, empty_cache
):
    small = host(memory_gb=24)
    monkeypatch.setattr(machine, "describe", lambda: small)
    run = genbench("video", "--profile", "reference")
    assert (run.code, empty_cache.exists()) == (2, False)
    assert all(words in run.said for words in ("GB of memory", "126 GB of downloads", "mini"))


@pytest.mark.parametrize(
    ("kind", "hip", "backend"), [("cuda", None, "CUDA"), ("cuda", "7.0", "ROCm 7.0"), ("xpu", None, "XPU")]
)
def test_each_kind_of_accelerator_is_recorded(monkeypatch, kind, hip, backend):
    card = SimpleNamespace(name="Card", total_memory=8, driver_version="1.2")
    for api in ("cuda", "xpu"):
        monkeypatch.setattr(getattr(torch, api), "is_available", lambda api=api: api == kind)
    monkeypatch.setattr(getattr(torch, kind), "device_count", lambda: 2)
    monkeypatch.setattr(getattr(torch, kind), "get_device_properties", lambda number: card)
    monkeypatch.setattr(torch.version, "hip", hip)
    here = machine.describe()
    assert here.backend.startswith(backend)
    assert [machine.choose_device(name, here) for name in (None, kind, f"{kind}:1", "cpu")] == [
        f"{kind}:0",
        f"{kind}:0",
        f"{kind}:1",
        "cpu",
    ]


@pytest.mark.parametrize(("free_gb", "warned"), [(79.4, False), (50, True)])
def test_another_process_on_the_accelerator_is_noticed(monkeypatch, free_gb, warned):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_gb * 1e9, 80e9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    assert ("Stop that process" in (machine.other_users(torch.device("cuda:0")) or "")) == warned
