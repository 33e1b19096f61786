"""The shapes of Wan's networks, for random weights. Real weights bring their own configuration."""

from typing import Any

from genbench.models.architectures import BYTE_VOCABULARY, Architecture, Network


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

# The gains make a small random-weight model heed its prompt, so that a gate can tell a wrong run from a right one.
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
    # Its transformer also reads the first frame's 16 latent channels, and 4 that mark where that frame is.
    "wan-i2v-mini": _wan(
        {
            "text_encoder": _umt5(BYTE_VOCABULARY, 32, 2, 16, 1, 64),
            "transformer": Network(WAN_MINI.kind, WAN_MINI.config | {"in_channels": 36}, WAN_MINI.gains),
            # Without a block at each level, diffusers builds an encoder that cannot run.
            "vae": Network(WAN_VAE.kind, WAN_MINI_VAE.config | {"num_res_blocks": 1}, WAN_MINI_VAE.gains),
        },
        shift=3.0,
        storage="float32",
        _class_name="WanImageToVideoPipeline",
    ),
}
