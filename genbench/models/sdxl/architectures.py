"""The shapes of SDXL's networks, for random weights. Real weights bring their own configuration."""

from typing import Any

from genbench.models.architectures import (
    BYTE_VOCABULARY,
    END_TOKEN,
    PAD_TOKEN,
    START_TOKEN,
    Architecture,
    Network,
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
}
