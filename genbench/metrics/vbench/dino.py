"""DINO's ViT-B/16, on transformers' ViT."""

import torch
from transformers import ViTConfig, ViTModel

from genbench.metrics.vbench import onednn
from genbench.metrics.vbench.checkpoints import renamed
from genbench.metrics.weights import State

PATCH = 16  # pixels on a side
TRAINED_GRID = 14  # patches on a side

RENAMES = (
    (r"^cls_token", "vit.embeddings.cls_token"),
    (r"^pos_embed", "vit.embeddings.position_embeddings"),
    (r"^patch_embed\.proj", "vit.embeddings.patch_embeddings.projection"),
    (r"^norm", "vit.layernorm"),
    (r"^blocks", "vit.layers"),
    (r"\.norm1", ".layernorm_before"),
    (r"\.norm2", ".layernorm_after"),
    (r"\.attn\.proj", ".attention.o_proj"),
)


class Dino(torch.nn.Module):
    input_size = PATCH * TRAINED_GRID

    def __init__(self) -> None:
        super().__init__()
        self.vit = ViTModel(ViTConfig(layer_norm_eps=1e-6), add_pooling_layer=False)

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        embeddings = self.vit.embeddings
        classes = embeddings.cls_token.expand(len(frames), -1, -1)
        tokens = torch.cat([classes, embeddings.patch_embeddings(frames)], dim=1)
        tokens = tokens + self._positions(*frames.shape[2:])
        with onednn.linears(frames.device):
            for layer in self.vit.layers:
                tokens = layer(tokens)
        return self.vit.layernorm(tokens[:, 0])

    def _positions(self, height: int, width: int) -> torch.Tensor:
        """DINO scales by a tenth of a patch too much, which moves every position. transformers does not."""
        trained = self.vit.embeddings.position_embeddings
        if height == width == self.input_size:
            return trained
        grid = trained[:, 1:].unflatten(1, (TRAINED_GRID, TRAINED_GRID)).permute(0, 3, 1, 2)
        factors = [(side // PATCH + 0.1) / TRAINED_GRID for side in (height, width)]
        grid = torch.nn.functional.interpolate(grid, scale_factor=factors, mode="bicubic")
        return torch.cat([trained[:, :1], grid.flatten(2).transpose(1, 2)], dim=1)


def convert(checkpoint: State) -> State:
    state = renamed(checkpoint, RENAMES)
    for key in [key for key in state if ".attn.qkv." in key]:
        for letter, third in zip("qkv", state.pop(key).chunk(3), strict=False):
            state[key.replace("attn.qkv", f"attention.{letter}_proj")] = third
    return state
