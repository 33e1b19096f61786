"""Which optimisations run, for these settings on this device."""

from dataclasses import dataclass

import torch

from genbench.errors import InputError
from genbench.models.base import TORCH_DTYPES
from genbench.models.diffusion.fast import devices, fp8
from genbench.models.switches import Switches
from genbench.records import Settings

COMMON = (
    "fused-blocks",
    "text-cache",
    "fused-qkv",
    "compile",
    "packed-weights",
    "token-pieces",
    "onednn-attention",
    "flash-attention",
    "cudnn-attention",
    "channels-last",
    "bf16-vae",
)
NAMES = {
    "video": (*COMMON, "short-text", "batched-guidance", "one-timestep"),
    "image": COMMON,
}
MIN_WIDTH = 256  # under this, a network's time goes on calling operators and not on their arithmetic
FEW_TOKENS = 2048  # in one batch; more than this keep a device busy
LONG_SEQUENCE = 16_384  # tokens of one sample, beside which a prompt's 512 cost next to nothing


@dataclass(frozen=True)
class Traits:
    """Of the loaded model. The defaults rule nothing out, for a check before it is downloaded."""

    width: int = MIN_WIDTH
    head_width: int | None = None
    tokens: int = 0
    usual_blocks: bool = True
    per_token_timesteps: bool = True


def check(settings: Settings) -> None:
    if settings.step_cache and settings.workload == "image":
        raise InputError(
            "--step-cache needs a network that is one stack of transformer blocks, and diffusers has no cache "
            "for SDXL's UNet. Leave it out; fewer --steps trade quality for speed too."
        )
    device = torch.device(settings.device)
    if settings.dtype == "fp8":
        fp8.check(settings, device)
    choose(settings, device, Traits())


def _unless(fine: object, reason: str) -> str | None:
    return None if fine else reason


def choose(settings: Settings, device: torch.device, model: Traits) -> Switches:
    switches = Switches(settings, NAMES[settings.workload])
    use, video, cpu = switches.use, settings.workload == "video", device.type == "cpu"
    dtype = TORCH_DTYPES[settings.dtype]
    small = _unless(model.width >= MIN_WIDTH, "the model is too small to gain")
    many_tokens = model.tokens * settings.batch_size > FEW_TOKENS
    not_cpu = _unless(cpu, "it is for a CPU")
    offloaded = _unless(settings.offload == "none", "the weights are offloaded")
    alone = _unless(settings.ranks == 1, "ranks share each sample")
    shares_tokens = settings.split()[1] > 1

    fused = use("fused-blocks", _unless(model.usual_blocks, "this model's blocks are of another kind"))
    stock = _unless(fused, "it needs fused-blocks")
    use(
        "text-cache",
        stock,
        _unless(model.tokens <= LONG_SEQUENCE, "it would save under 1%, and take memory"),
    )
    use("fused-qkv", stock, _unless(not (video and many_tokens), "each product fills the device already"))
    compiled = use(
        "compile",
        stock or _unless(settings.offload != "layers", "layers are offloaded") or devices.no_compiler(device),
        _unless(not cpu, "on a CPU, packed-weights and token-pieces do its work")
        or _unless(device.type != "mps", "PyTorch's compiler for MPS is a prototype")
        or small,
    )
    not_eager = stock or not_cpu or _unless(not compiled, "compile takes its place")
    use("packed-weights", not_eager or offloaded or devices.no_packing(dtype), small)
    use("token-pieces", not_eager, small)
    use(
        "onednn-attention",
        stock
        or not_cpu
        or _unless(not shares_tokens, "ranks share the sequence")
        or _unless(dtype != torch.float16, "fp16 has too small a range")
        or devices.no_packing(dtype),
        small or _unless(devices.is_amd_cpu(), "it is for AMD's CPUs"),
    )
    _choose_attention(switches, device, dtype, model, stock, small, shares_tokens)
    use("channels-last", None, _unless(device.type != "mps", "it is not known to help on MPS"))
    use(
        "bf16-vae",
        # There SDXL's pipeline would cast the VAE to the latents' fp16, in which it overflows.
        _unless(video or not torch.backends.mps.is_available(), "diffusers undoes it on a Mac"),
        _unless(settings.dtype != "fp32", "the dtype is fp32")
        or _unless(devices.has_fast_bf16(device), "it is for an accelerator with bf16"),
    )
    if video:
        use("short-text", stock or not_cpu)  # elsewhere the bias would bar the flash kernels, or be rounded
        use(
            "batched-guidance",
            alone or _unless((settings.generation.guidance or 0) > 1, "guidance is off"),
            _unless(not many_tokens, "one pass fills the device, and two would double its memory"),
        )
        use("one-timestep", _unless(model.per_token_timesteps, "this model has only one already"))
    return switches


def _choose_attention(
    switches: Switches,
    device: torch.device,
    dtype: torch.dtype,
    model: Traits,
    stock: str | None,
    small: str | None,
    shares_tokens: bool,
) -> None:
    """By a fixed order and not by a race, so that two runs on one machine make the same pixels."""
    capability, flash = devices.nvidia_capability(device), devices.flash_backend(device, shares_tokens)
    barred = stock or _unless(dtype != torch.float32, "it needs a 16-bit dtype")

    def use(name: str, backend: str, unavailable: str | None, unhelpful: str | None) -> bool:
        wanted = switches.asked.get(name, not unhelpful)
        if wanted and not unavailable and model.head_width:
            unavailable = devices.no_attention(backend, device, dtype, model.head_width)
        return switches.use(name, unavailable, unhelpful)

    took_flash = use(
        "flash-attention",
        flash or "",
        _unless(device.type == "cuda", "it is for NVIDIA and AMD cards")
        or _unless(flash, f"flash-attn{' 2' * shares_tokens} is not installed")
        or barred,
        small
        or _unless(not switches.asked.get("cudnn-attention"), "cudnn-attention takes its place")
        or _unless(flash == "_flash_3" or torch.version.hip, "PyTorch has the same kernel"),
    )
    use(
        "cudnn-attention",
        devices.CUDNN,
        _unless(capability >= (8, 0), "it is for NVIDIA cards from Ampere on")
        or barred
        or _unless(not took_flash, "flash-attention takes its place"),
        small or _unless(capability >= devices.HOPPER, "it gains only from Hopper on"),
    )
