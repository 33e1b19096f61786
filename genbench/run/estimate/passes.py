"""The calls that each family's reference engine makes for one batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch

from genbench.models import architectures, random_weights
from genbench.models.base import TORCH_DTYPES
from genbench.records import Settings
from genbench.run.estimate.stand_ins import StandIns

Call = Callable[[], Any]
FP32 = torch.float32
WHISPER_PROMPT_TOKENS = 4  # start, language, task and no-timestamps


@dataclass(frozen=True)
class Pass:
    stage: str  # as a run's stages_s names it
    count: float  # for each batch
    build: Callable[[StandIns], Call]


def _network(settings: Settings, name: str, dtype: torch.dtype, make: StandIns) -> Any:
    network = architectures.find(settings.architecture).networks[name]
    if "vocab_size" in network.config:  # looking a token up costs the same in a small table
        network = replace(network, config=network.config | {"vocab_size": architectures.BYTE_VOCABULARY})
    wide = set(resolve_name(network.kind)._keep_in_fp32_modules or ())
    if network.kind.startswith("transformers:") and dtype != torch.float16:
        wide = set()
    return make.network(
        partial(random_weights.construct, network),
        lambda name: FP32 if wide & set(name.split(".")) else dtype,
        network.gains,
    )


def _diffusion(
    settings: Settings,
    text_tokens: int,
    latent: tuple[int, ...],
    latent_dtype: torch.dtype,
    vae_dtype: torch.dtype,
) -> list[Pass]:
    """All but the denoiser."""
    architecture, steps = architectures.find(settings.architecture), settings.generation.steps or 0
    dtype, guided = TORCH_DTYPES[settings.dtype], (settings.generation.guidance or 0) > 1

    def encoder(name: str, make: StandIns) -> Call:
        tokens = make.tensor((settings.batch_size, text_tokens), torch.long)
        return partial(_network(settings, name, dtype, make), tokens)

    def schedule(make: StandIns) -> Call:
        """All of its steps, because the first ones do less than the rest."""
        config = architecture.scheduler or {}
        scheduler = resolve_name(f"diffusers:{config['_class_name']}").from_config(config)
        start, prediction = make.tensor(latent, latent_dtype), make.tensor(latent, dtype)

        def call() -> None:
            scheduler.set_timesteps(steps)
            scheduler.set_begin_index(0)
            for timestep in scheduler.timesteps:
                scaled = scheduler.scale_model_input(start, timestep)
                noise = prediction + 2 * (prediction - prediction) if guided else prediction
                scheduler.step(noise, timestep, scaled, return_dict=False)

        return call

    def decoder(make: StandIns) -> Call:
        vae, latents = _network(settings, "vae", vae_dtype, make), make.tensor(latent, vae_dtype)

        def call() -> None:
            pixels = (vae.decode(latents, return_dict=False)[0] * 0.5 + 0.5).clamp(0, 1)
            (pixels.float() * 255).to(torch.uint8).movedim(1, -1).contiguous()

        return call

    encoders = [name for name in architecture.networks if name.startswith("text_encoder")]
    return [
        *(Pass("text_encoder", 1 + guided, partial(encoder, name)) for name in encoders),
        Pass("denoising", 1, schedule),
        Pass("vae", 1, decoder),
    ]


def video(settings: Settings, latent: tuple[int, ...]) -> list[Pass]:
    wanted, dtype, batch = settings.generation, TORCH_DTYPES[settings.dtype], settings.batch_size
    index = architectures.find(settings.architecture).index or {}

    def denoiser(make: StandIns) -> Call:
        """The two experts have one shape."""
        network = _network(settings, "transformer", dtype, make)
        per_token = [latent[2] * (latent[3] // 2) * (latent[4] // 2)] if index.get("expand_timesteps") else []
        text = make.tensor((batch, wanted.text_tokens or 0, network.config.text_dim), dtype)
        return partial(network, make.tensor(latent, dtype), make.tensor((batch, *per_token), FP32), text)

    passes = (wanted.steps or 0) * (2 if (wanted.guidance or 0) > 1 else 1)
    rest = _diffusion(settings, wanted.text_tokens or 0, latent, FP32, FP32)
    return [*rest[:-1], Pass("denoising", passes, denoiser), rest[-1]]


def image(settings: Settings, latent: tuple[int, ...]) -> list[Pass]:
    wanted, dtype = settings.generation, TORCH_DTYPES[settings.dtype]
    architecture = architectures.find(settings.architecture)
    rows = settings.batch_size * (2 if (wanted.guidance or 0) > 1 else 1)  # guidance doubles the batch
    tokens = architecture.tokenizers["tokenizer"]

    def denoiser(make: StandIns) -> Call:
        network = _network(settings, "unet", dtype, make)
        pooled = architecture.networks["text_encoder_2"].config["projection_dim"]
        added = {"text_embeds": make.tensor((rows, pooled), dtype), "time_ids": make.tensor((rows, 6), dtype)}
        text = make.tensor((rows, tokens, network.config.cross_attention_dim), dtype)
        sample = make.tensor((rows, *latent[1:]), dtype)
        return partial(network, sample, make.tensor((), FP32), text, added_cond_kwargs=added)

    rest = _diffusion(settings, tokens, latent, dtype, FP32 if dtype == torch.float16 else dtype)
    return [*rest[:-1], Pass("denoising", wanted.steps or 0, denoiser), rest[-1]]


def speech(settings: Settings, windows: float, tokens: float) -> list[Pass]:
    """For `windows` of 30 s in each clip, and `tokens` in the longest transcript of each batch."""
    from whisper.audio import N_FRAMES, N_SAMPLES, log_mel_spectrogram
    from whisper.decoding import GreedyDecoder
    from whisper.model import Whisper

    from genbench.models.whisper.network import dimensions

    config = architectures.find(settings.architecture).networks[""].config
    sizes = dimensions(config | {"model_type": "whisper"})
    dtype, batch = TORCH_DTYPES[settings.dtype], settings.batch_size

    def network(make: StandIns, **unused: int) -> Any:
        def construct() -> Whisper:
            whole = Whisper(replace(sizes, **unused))
            del whole.alignment_heads
            return whole

        norms = ("attn_ln", "cross_attn_ln", "mlp_ln", "ln_post", "ln")
        return make.network(construct, lambda name: FP32 if name.split(".")[-2] in norms else dtype)

    def log_mel(make: StandIns) -> Call:
        return partial(log_mel_spectrogram, make.tensor([N_SAMPLES], FP32), sizes.n_mels)

    def encoder(make: StandIns) -> Call:
        mel = make.tensor((batch, sizes.n_mels, N_FRAMES), dtype)
        return partial(network(make, n_text_layer=0, n_vocab=1).encoder, mel)

    def decoder(earlier: int, make: StandIns) -> Call:
        """One token after `earlier` ones. The first also projects the audio, and the rest find that cached."""
        whisper, greedy = network(make, n_audio_layer=0), GreedyDecoder(0, sizes.n_vocab - 1)
        audio = make.tensor((batch, sizes.n_audio_ctx, sizes.n_audio_state), dtype)
        new = make.tensor((batch, 1 if earlier else WHISPER_PROMPT_TOKENS), torch.long)
        cache, _ = whisper.install_kv_cache_hooks()
        cached = {
            projection: make.tensor((batch, length, sizes.n_text_state), dtype)
            for block in (whisper.decoder.blocks if earlier else ())
            for attention, length in ((block.attn, earlier), (block.cross_attn, sizes.n_audio_ctx))
            for projection in (attention.key, attention.value)
        }

        def call() -> None:
            cache.clear()
            cache.update(cached)
            logits = whisper.decoder(new, audio, kv_cache=cache)
            greedy.update(new, logits[:, -1], torch.zeros(batch, device=make.device))

        return call

    halfway = WHISPER_PROMPT_TOKENS + round(tokens / 2) - 1
    return [
        Pass("log_mel", windows * batch, log_mel),
        Pass("encoder", windows, encoder),
        Pass("decoder", windows, partial(decoder, 0)),
        Pass("decoder", windows * (tokens - 1), partial(decoder, halfway)),
    ]
