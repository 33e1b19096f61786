"""The shapes of the networks, for seeded weights. Real weights bring their own configuration."""

from dataclasses import dataclass, field
from typing import Any

from genbench.errors import InputError

BYTE_VOCABULARY = 259  # 256 bytes, and the padding, start and end tokens
PAD_TOKEN, START_TOKEN, END_TOKEN = 256, 257, 258


@dataclass(frozen=True)
class Network:
    kind: str  # its class, as "library:Name"
    config: dict[str, Any]
    gains: dict[str, float] = field(default_factory=dict)  # factors for the seeded parameters, by pattern


@dataclass(frozen=True)
class Architecture:
    networks: dict[str, Network]  # by subfolder; "" is the folder itself
    index: dict[str, Any] | None = None  # the rest of a diffusers pipeline's model_index.json
    scheduler: dict[str, Any] | None = None
    tokenizers: dict[str, int] = field(default_factory=dict)  # subfolder -> most tokens
    storage: str = "bfloat16"


def _umt5(vocabulary: int, width: int, heads: int, head: int, layers: int, ffn: int) -> Network:
    config = {
        "vocab_size": vocabulary,
        "d_model": width,
        "num_heads": heads,
        "d_kv": head,
        "num_layers": layers,
        "d_ff": ffn,
        "feed_forward_proj": "gated-gelu",
        "tie_word_embeddings": False,
    }
    # T5 does not scale its attention scores, and expects embeddings of unit variance.
    return Network(
        "transformers:UMT5EncoderModel", config, {"*.q.weight": head**-0.5, "shared.*": width**0.5}
    )


def _wan_transformer(layers: int, heads: int, ffn: int, channels: int = 16, **other: Any) -> Network:
    config = {"num_layers": layers, "num_attention_heads": heads, "ffn_dim": ffn}
    config |= {"in_channels": channels, "out_channels": channels}
    return Network("diffusers:WanTransformer3DModel", config | other)


def _wan(networks: dict[str, Network], shift: float, storage: str = "bfloat16", **index: Any) -> Architecture:
    scheduler = {
        "_class_name": "UniPCMultistepScheduler",
        "prediction_type": "flow_prediction",
        "use_flow_sigmas": True,
        "flow_shift": shift,
    }
    return Architecture(
        networks, {"_class_name": "WanPipeline", **index}, scheduler, {"tokenizer": 512}, storage
    )


def _clip(kind: str, vocabulary: int, width: int, heads: int, layers: int, activation: str) -> Network:
    config = {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "projection_dim": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": heads,
        "num_hidden_layers": layers,
        "hidden_act": activation,
        "pad_token_id": PAD_TOKEN,
        "bos_token_id": START_TOKEN,
        "eos_token_id": END_TOKEN,
    }
    return Network(f"transformers:{kind}", config)


def _unet(channels: list[int], heads: list[int], layers: list[int], **other: Any) -> dict[str, Any]:
    attention = len(channels) - 1
    return {
        "block_out_channels": channels,
        "attention_head_dim": heads,
        "transformer_layers_per_block": layers,
        "down_block_types": ["DownBlock2D"] + ["CrossAttnDownBlock2D"] * attention,
        "up_block_types": ["CrossAttnUpBlock2D"] * attention + ["UpBlock2D"],
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        **other,
    }


def _sdxl_vae(channels: list[int], **other: Any) -> dict[str, Any]:
    return {
        "block_out_channels": channels,
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
        "scaling_factor": 0.13025,
        **other,
    }


def _sdxl(networks: dict[str, Network], storage: str = "bfloat16") -> Architecture:
    scheduler = {
        "_class_name": "EulerDiscreteScheduler",
        "beta_schedule": "scaled_linear",
        "beta_start": 0.00085,
        "beta_end": 0.012,
        "timestep_spacing": "leading",
        "steps_offset": 1,
    }
    index = {"_class_name": "StableDiffusionXLPipeline", "force_zeros_for_empty_prompt": True}
    return Architecture(networks, index, scheduler, {"tokenizer": 77, "tokenizer_2": 77}, storage)


def _whisper(width: int, layers: int, mels: int = 80, vocabulary: int = 51865) -> Architecture:
    config = {"d_model": width, "num_mel_bins": mels, "vocab_size": vocabulary}
    for side in ("encoder", "decoder"):
        config |= {
            f"{side}_layers": layers,
            f"{side}_attention_heads": width // 64,
            f"{side}_ffn_dim": 4 * width,
        }
    return Architecture({"": Network("transformers:WhisperForConditionalGeneration", config)})


UMT5_XXL = _umt5(256_384, 4096, 64, 64, 24, 10240)
WAN_14B = _wan_transformer(40, 40, 13824)
WAN_VAE = Network("diffusers:AutoencoderKLWan", {})
WAN_5B_VAE = {
    "base_dim": 160,
    "decoder_base_dim": 256,
    "z_dim": 48,
    "is_residual": True,
    "in_channels": 12,
    "out_channels": 12,
    "patch_size": 2,
    "scale_factor_spatial": 16,
    "latents_mean": [0.0] * 48,
    "latents_std": [1.0] * 48,
}

# The gains make a small seeded model heed its prompt, so that a gate can tell a wrong run from a right one.
WAN_MINI = Network(
    WAN_14B.kind,
    _wan_transformer(2, 2, 64, attention_head_dim=24, text_dim=32, freq_dim=32).config,
    {"*text_embedder*weight": 2, "*attn2.to_v.weight": 2, "*attn2.norm_q.weight": 2},
)
WAN_MINI_VAE = Network(
    WAN_VAE.kind,
    {"base_dim": 4, "dim_mult": [1, 2, 4, 4], "num_res_blocks": 0},
    {"decoder.conv_out.weight": 0.6},
)
SDXL_MINI_UNET = Network(
    "diffusers:UNet2DConditionModel",
    _unet(
        [16, 32],
        [2, 2],
        [1, 1],
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=48,
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=32 + 6 * 4,
        sample_size=8,
    ),
    {"conv_out.weight": 1.0},
)

ARCHITECTURES = {
    "wan2.2-t2v-a14b": _wan(
        {"text_encoder": UMT5_XXL, "transformer": WAN_14B, "transformer_2": WAN_14B, "vae": WAN_VAE},
        shift=3.0,
        boundary_ratio=0.875,
    ),
    "wan2.2-ti2v-5b": _wan(
        {
            "text_encoder": UMT5_XXL,
            "transformer": _wan_transformer(30, 24, 14336, channels=48),
            "vae": Network(WAN_VAE.kind, WAN_5B_VAE),
        },
        shift=5.0,
        expand_timesteps=True,
    ),
    "wan2.1-t2v-1.3b": _wan(
        {"text_encoder": UMT5_XXL, "transformer": _wan_transformer(30, 12, 8960), "vae": WAN_VAE}, shift=3.0
    ),
    "wan-mini": _wan(
        {
            "text_encoder": _umt5(BYTE_VOCABULARY, 32, 2, 16, 1, 64),
            "transformer": WAN_MINI,
            "transformer_2": WAN_MINI,
            "vae": WAN_MINI_VAE,
        },
        shift=3.0,
        storage="float32",
        boundary_ratio=0.875,
    ),
    "sdxl-base-1.0": _sdxl(
        {
            "text_encoder": _clip("CLIPTextModel", 49408, 768, 12, 12, "quick_gelu"),
            "text_encoder_2": _clip("CLIPTextModelWithProjection", 49408, 1280, 20, 32, "gelu"),
            "unet": Network(
                SDXL_MINI_UNET.kind,
                _unet(
                    [320, 640, 1280],
                    [5, 10, 20],
                    [1, 2, 10],
                    cross_attention_dim=2048,
                    addition_time_embed_dim=256,
                    projection_class_embeddings_input_dim=2816,
                    sample_size=128,
                ),
            ),
            "vae": Network(
                "diffusers:AutoencoderKL",
                _sdxl_vae([128, 256, 512, 512], layers_per_block=2, sample_size=1024),
            ),
        }
    ),
    "sdxl-mini": _sdxl(
        {
            "text_encoder": _clip("CLIPTextModel", BYTE_VOCABULARY, 16, 2, 2, "quick_gelu"),
            "text_encoder_2": _clip("CLIPTextModelWithProjection", BYTE_VOCABULARY, 32, 2, 2, "gelu"),
            "unet": SDXL_MINI_UNET,
            "vae": Network(
                "diffusers:AutoencoderKL",
                _sdxl_vae([8, 8, 16, 16], layers_per_block=1, norm_num_groups=4, sample_size=64),
                {"decoder.conv_out.weight": 0.6},
            ),
        },
        storage="float32",
    ),
    "whisper-large-v3": _whisper(1280, 32, mels=128, vocabulary=51866),
    "whisper-small": _whisper(768, 12),
    "whisper-base": _whisper(512, 6),
    "whisper-tiny": _whisper(384, 4),
}


def find(name: str | None) -> Architecture:
    if name not in ARCHITECTURES:
        raise InputError(
            f"Seeded weights need the profile's `architecture` to be one of {', '.join(ARCHITECTURES)}. "
            "Set it, or name a model."
        )
    return ARCHITECTURES[name]
