"""The accelerators' paths, on fakes: each is used when it agrees with the plain path, and left out when not."""

import sys
from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from diffusers.models import attention_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from genbench import models
from genbench.core import seeded
from genbench.core.errors import InputError
from genbench.core.records import Sample
from genbench.models import architectures, random_weights
from genbench.models.diffusion.family import Diffusion
from genbench.models.diffusion.fast import choice, rewrite
from genbench.models.kernels import attention, fp8
from genbench.models.kernels.tensors import tensors
from genbench.models.sdxl.blocks import SdxlBlocks
from genbench.models.switches import relative_error
from tests.models.diffusion.test_fast import (  # noqa: F401
    BOTH,
    CPU,
    PROMPTS,
    SAME_DB,
    closeness_db,
    load,
    make,
    quick_compiler,
    settings,
)


def equal(outputs, others):
    return all(np.array_equal(one.data, other.data) for one, other in zip(outputs, others, strict=True))


def reason(engine, name):
    assert name not in engine.optimisations
    return next(line for line in engine.left_out if line.startswith(f"{name} ("))


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it replays operators on the same tensors, and none of the Python around them."""

    def __init__(self):
        super().__init__()
        self.steps, self.replays = [], 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        self.steps.append((operator, arguments, options or {}, result))
        return result

    def replay(self):
        self.replays += 1
        for operator, arguments, options, result in self.steps:
            if not operator.is_view:
                for old, new in zip(tensors(result), tensors(operator(*arguments, **options)), strict=True):
                    old.copy_(new)


@pytest.fixture
def tapes(monkeypatch):
    made = []

    def record(self, function):
        function()
        with Tape() as tape:
            result = function()
        made.append(tape)
        return tape.replay, result

    monkeypatch.setattr(choice, "has_graphs", lambda device: True)
    monkeypatch.setattr(rewrite.Replays, "record", record)
    return made


@BOTH
def test_graphs_make_the_same_pixels_for_new_prompts_and_partial_batches(name, tapes):
    forbidden = "no-short-text," * (name == "video")  # it is for a CPU, and reads the prompt on the host
    plain, engine = load(name, optimise=forbidden + "no-cuda-graphs"), load(name, optimise=forbidden)
    assert "cuda-graphs" in engine.optimisations and "replay" in reason(engine, "text-cache")
    assert len(tapes) == 2 * len(engine.networks)
    for texts in (PROMPTS, ["an elk"]):
        before = sum(tape.replays for tape in tapes)
        outputs, expected = make(engine, texts), make(plain, texts)
        assert equal(outputs, expected) and outputs[0].work == expected[0].work
        assert sum(tape.replays for tape in tapes) - before == 3
    assert len(tapes) == 2 * len(engine.networks)


def test_a_graph_that_replays_a_stale_cache_is_left_out(tapes, monkeypatch):
    real = rewrite.denoisers

    def with_text_cache(*arguments):
        runner = real(*arguments)
        runner.switches.active.append("text-cache")
        return runner

    expected = make(load("image", optimise="no-cuda-graphs"))
    monkeypatch.setattr(rewrite, "denoisers", with_text_cache)
    engine = load("image")
    assert "differs from the plain path" in reason(engine, "cuda-graphs")
    assert equal(make(engine), expected)


def test_a_capture_that_raises_is_left_out_even_if_it_was_demanded(monkeypatch):
    def record(self, function):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(choice, "has_graphs", lambda device: True)
    monkeypatch.setattr(rewrite.Replays, "record", record)
    engine = load("image", optimise="cuda-graphs")
    assert "stream is capturing" in reason(engine, "cuda-graphs") and engine.failed == ["cuda-graphs"]
    assert equal(make(engine), make(load("image", optimise="no-cuda-graphs")))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"offload": "model"}, "offloaded"),
        ({"step_cache": 0.1}, "step caching"),
        ({"ranks": 2, "parallel": "ulysses"}, "share the sequence"),
        ({"optimise": "cuda-graphs,text-cache"}, "would replay"),
    ],
)
def test_what_a_graph_cannot_hold_rules_it_out(given, words, tapes):
    with pytest.raises(InputError, match=f"cuda-graphs is not available: .*{words}"):
        models.create(settings("video", **{"optimise": "cuda-graphs"} | given)).check()


def emulated_cudnn(query, key, value, for_query, for_key, for_value, _, for_weights, for_output):
    parts = [
        part.float() * factor for part, factor in ((query, for_query), (key, for_key), (value, for_value))
    ]
    return (attention.attend(*parts, attention.NATIVE) * for_output).to(fp8.FP8)


def raising(*arguments, **options):
    raise RuntimeError("no engine supports this graph")


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(choice, "nvidia_capability", lambda device: choice.HOPPER)
    monkeypatch.setattr(fp8, "no_cudnn", lambda: None)
    monkeypatch.setattr(fp8, "execute", emulated_cudnn)
    monkeypatch.setattr(attention, "no_hub_kernels", lambda: None)


def test_fp8_attention_survives_a_large_mean_in_the_keys(hopper):
    query, key, value = seeded.normal("heads", (3, 1, 200, 2, 32)).unbind()
    key[..., 0] += 300
    actual = fp8.attend(fp8.quantize_heads(query, key, value), torch.float32)
    expected = attention.attend(query, key, value, attention.NATIVE)
    assert 0.01 < relative_error(actual, expected) < 0.08
    rounded = (key / 0.7).to(fp8.FP8).float() * 0.7
    assert relative_error(attention.attend(query, rounded, value, attention.NATIVE), expected) > 0.25


@pytest.fixture(scope="module")
def in_bf16():
    return make(load("video", dtype="bf16", batch_size=1), PROMPTS[:1])


def test_fp8_attention_is_used_only_when_asked_for_and_with_a_warning(hopper, in_bf16):
    assert "asked for" in reason(load("video", dtype="bf16"), "fp8-attention")
    engine = load("video", dtype="bf16", batch_size=1, optimise="fp8-attention")
    outputs = make(engine, PROMPTS[:1])
    assert "fp8-attention" in engine.optimisations
    assert closeness_db(outputs, in_bf16) > 30 and not equal(outputs, in_bf16)
    assert "is unknown" in engine.family.remarks([Sample(index=0, inputs={"prompt": "a kite"})])[0]
    assert not SdxlBlocks(settings("image")).remarks()


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (raising, "no engine supports"),
        (lambda query, key, value, *scales: value, "differs"),
        (lambda query, *rest: torch.full_like(query, torch.nan), "differs"),
    ],
)
def test_fp8_attention_that_goes_wrong_is_left_out(kernel, words, hopper, in_bf16, monkeypatch):
    monkeypatch.setattr(fp8, "execute", kernel)
    engine = load("video", dtype="bf16", batch_size=1, optimise="fp8-attention")
    assert words in reason(engine, "fp8-attention")
    assert equal(make(engine, PROMPTS[:1]), in_bf16)


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """A fake of the `kernels` package, whose one kernel is in the cache once it has been downloaded."""
    folder = tmp_path / "snapshots" / ("ab" * 20) / "build" / "torch-cuda"
    state = SimpleNamespace(downloads=0, calls=0, wrong=False)

    def install_kernel(repo_id, *, version, local_files_only=False, trust_remote_code=False):
        if local_files_only and not folder.exists():
            raise ValueError("not in the cache")
        if not local_files_only:
            assert not trust_remote_code
            state.downloads += 1
            folder.mkdir(parents=True)
            (folder / "kernel.so").write_text("code")
        return folder

    def sageattn(q, k, v, **options):
        state.calls += 1
        return -v[:, :1].expand_as(q) if state.wrong else attention.attend(q, k, v, attention.NATIVE)

    fake = SimpleNamespace(
        install_kernel=install_kernel, get_local_kernel=lambda path: SimpleNamespace(sageattn=sageattn)
    )
    monkeypatch.setitem(sys.modules, "kernels", fake)
    monkeypatch.setattr(attention_dispatch._HUB_KERNELS_REGISTRY["sage_hub"], "kernel_fn", None)
    return state


def kernels_fetched(optimise):
    records = models.create(settings("video", optimise=optimise)).prepare()
    return {name: record for name, record in records.items() if name.startswith("kernel ")}


def test_a_hub_kernel_is_fetched_once_when_named_and_its_revision_recorded(hopper, hub_cache):
    assert kernels_fetched("no-sage-attention") == {}
    load("video", dtype="bf16")
    assert not hub_cache.downloads
    records = kernels_fetched("sage-attention")
    assert list(records) == [f"kernel SageAttention/sage-attention@{'ab' * 20}"]
    assert kernels_fetched("sage-attention") == records
    assert hub_cache.downloads == 1
    with pytest.raises(InputError, match="no optimisation 'sage'"):
        kernels_fetched("sage")


def test_a_hub_kernel_that_cannot_be_fetched_names_the_remedy(hopper, hub_cache):
    def offline(*arguments, **options):
        raise ConnectionError("no route")

    sys.modules["kernels"].install_kernel = offline
    with pytest.raises(InputError, match=r"no route.*genbench fetch"):
        kernels_fetched("sage-attention")


@pytest.mark.parametrize("blocks", ["", ",no-fused-blocks"])
@pytest.mark.parametrize("wrong", [False, True])
def test_a_hub_kernel_runs_in_any_blocks_unless_it_disagrees(blocks, wrong, hopper, hub_cache, in_bf16):
    hub_cache.wrong = wrong
    engine = load("video", dtype="bf16", batch_size=1, optimise="sage-attention" + blocks)
    hub_cache.calls = 0
    assert closeness_db(make(engine, PROMPTS[:1]), in_bf16) > 35
    assert bool(hub_cache.calls) == ("sage-attention" in engine.optimisations) == (not wrong)
    assert not wrong or "differs" in reason(engine, "sage-attention")


@pytest.fixture
def no_blocks_of_its_own(monkeypatch):
    monkeypatch.setattr(type(models.create(settings("video"))), "blocks", Diffusion.blocks)


@pytest.mark.slow
def test_any_pipelines_blocks_are_compiled_at_loading(no_blocks_of_its_own, quick_compiler, caplog):  # noqa: F811
    engine = load("video", optimise="compile", batch_size=1)
    compiled = len(quick_compiler)
    assert 0 < compiled <= 2 and "compile" in engine.optimisations
    assert (
        closeness_db(make(engine, ["an elk"]), make(load("video", engine="reference"), ["an elk"])) > SAME_DB
    )
    assert "uncompiled" not in caplog.text
    make(engine)  # a larger batch than it was loaded for
    assert len(quick_compiler) == compiled and "uncompiled" in caplog.text


def test_compiled_blocks_that_disagree_are_left_out(no_blocks_of_its_own, monkeypatch):
    monkeypatch.setattr(choice.compiler, "unavailable", lambda device: None)
    monkeypatch.setattr(torch, "compile", lambda function: lambda *arguments: -function(*arguments))
    engine = load("video", optimise="compile")
    assert "differs" in reason(engine, "compile")
    assert closeness_db(make(engine), make(load("video", engine="reference"))) > SAME_DB


class Copies(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.count += operator is torch.ops.aten.clone.default
        return operator(*arguments, **options or {})


def test_the_unet_copies_nothing_to_another_layout(monkeypatch):
    """At SDXL's depth, with the CPU's attention kernel for cuDNN's: both read any strides."""
    real = torch.nn.attention.sdpa_kernel
    for owner in (attention, torch.nn.attention):
        monkeypatch.setattr(owner, "sdpa_kernel", lambda backend: real(attention.SDPBackend.FLASH_ATTENTION))
    whole = architectures.find("sdxl-base-1.0").networks["unet"]
    narrow = {"block_out_channels": [32] * 3, "attention_head_dim": [2] * 3, "cross_attention_dim": 8}
    stock = random_weights.construct(replace(whole, config=whole.config | narrow)).eval()
    latent, text = seeded.normal("latent", (2, 4, 8, 8)), seeded.normal("text", (2, 77, 8))
    added = {"text_embeds": torch.zeros(2, 1280), "time_ids": torch.zeros(2, 6)}

    def copies():
        unet, blocks = deepcopy(stock), SdxlBlocks(settings("image"))
        switches = choice.choose(blocks, CPU, rewrite.traits(blocks, [unet], latent.shape, {}))
        switches.active.append("cudnn-attention")
        rewrite.denoisers(blocks, [unet], CPU, switches)
        for _ in range(2):  # the first is the kernel's trial
            with torch.no_grad(), Copies() as counter:
                output = unet(latent, 1, text, added_cond_kwargs=added)[0]
        assert "cudnn-attention" in switches.active
        return counter.count, output

    after, actual = copies()
    # Diffusers' own, and then its wrapper.
    monkeypatch.setattr(SdxlBlocks, "stacks", lambda self, network: [])
    monkeypatch.setattr(
        attention,
        "attend",
        lambda *parts, module: attention.dispatch_attention_fn(*parts[:3], backend=parts[3]),
    )
    before, expected = copies()
    assert (before, after) == (294, 0)
    assert relative_error(actual, expected) < 1e-5
