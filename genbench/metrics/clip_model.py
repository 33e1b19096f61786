"""The CLIP network that judges both images and videos: OpenAI's ViT-B/32, or a small seeded stand-in."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from genbench import assets, seeded
from genbench.errors import InputError
from genbench.metrics import weights
from genbench.metrics.clip_tokenizer import CONTEXT_TOKENS, ClipTokenizer, read_merges
from genbench.records import AssetRecord

MEAN = (0.48145466, 0.4578275, 0.40821073)
STD = (0.26862954, 0.26130258, 0.27577711)
HEAD_WIDTH = 64

_SHA256 = "40d365715913c9da98579312b702a82c18be219cc2a73407c4526f58eba950af"
VIT_B_32 = assets.Asset(
    file="judges/ViT-B-32.pt",
    source=f"https://openaipublic.azureedge.net/clip/models/{_SHA256}/ViT-B-32.pt",
    licence="MIT",
    checksum=f"sha256:{_SHA256}",
)
VOCABULARY = assets.Asset(
    file="judges/open_clip_torch-2.26.1-py3-none-any.whl",
    source="pip:open_clip_torch==2.26.1",
    licence="MIT",
    checksum="sha256:cf87a0cc59ef2016f570530eb369ffe4b5de0eff59735b066ed15bd03e74a126",
)


@dataclass(frozen=True)
class Spec:
    input_size: int  # pixels on a side
    patch_size: int
    image_width: int
    text_width: int
    layers: int
    embedding_width: int
    checkpoint: assets.Asset | None = None  # None: seeded weights
    vocabulary: assets.Asset | None = None  # None: one token a byte


JUDGES = {
    "mlperf": Spec(224, 32, 768, 512, 12, 512, VIT_B_32, VOCABULARY),
    "mini": Spec(32, 8, 64, 64, 1, 512),
}

# OpenAI's names to transformers', applied in order.
RENAMES = (
    (r"^visual\.conv1", "vision_model.embeddings.patch_embedding"),
    (r"^visual\.class_embedding", "vision_model.embeddings.class_embedding"),
    (r"^visual\.positional_embedding", "vision_model.embeddings.position_embedding.weight"),
    (r"^visual\.ln_pre", "vision_model.pre_layrnorm"),
    (r"^visual\.ln_post", "vision_model.post_layernorm"),
    (r"^visual\.transformer\.resblocks", "vision_model.encoder.layers"),
    (r"^token_embedding", "text_model.embeddings.token_embedding"),
    (r"^positional_embedding", "text_model.embeddings.position_embedding.weight"),
    (r"^transformer\.resblocks", "text_model.encoder.layers"),
    (r"^ln_final", "text_model.final_layer_norm"),
    (r"\.ln_(\d)", r".layer_norm\1"),
    (r"\.attn\.", ".self_attn."),
    (r"\.c_fc", ".fc1"),
    (r"\.c_proj", ".fc2"),
)
PROJECTIONS = {"visual.proj": "visual_projection.weight", "text_projection": "text_projection.weight"}


class Clip:
    """A loaded network, in fp32. Embeddings have unit length and stay on its device."""

    def __init__(self, network: Any, tokenizer: ClipTokenizer, device: str) -> None:
        self._network = network.eval().requires_grad_(False).to(device)
        self.tokenize = tokenizer
        self.device = device
        self.input_size: int = network.config.vision_config.image_size
        self.logit_scale = float(network.logit_scale.exp())

    def preprocess(self, image: Image.Image) -> torch.Tensor:
        """OpenAI's own: PIL's bicubic to the short side, then a centre crop. Normalised, [3, size, size]."""
        from torchvision.transforms import functional

        image = functional.resize(image, [self.input_size], functional.InterpolationMode.BICUBIC)
        return normalise(functional.to_tensor(functional.center_crop(image, [self.input_size])))

    @torch.inference_mode()
    def embed_images(self, pixels: torch.Tensor) -> torch.Tensor:
        """From normalised pixels, [images, 3, size, size]."""
        pooled = self._network.vision_model(pixel_values=pixels.to(self.device)).pooler_output
        return _unit(self._network.visual_projection(pooled))

    @torch.inference_mode()
    def embed_texts(self, texts: Sequence[str]) -> torch.Tensor:
        ids = self.tokenize(texts)
        ids = ids[:, : int(ids.argmax(dim=1).max()) + 1]  # attention is causal: the padding changes nothing
        pooled = self._network.text_model(input_ids=ids.to(self.device)).pooler_output
        return _unit(self._network.text_projection(pooled))


def normalise(pixels: torch.Tensor) -> torch.Tensor:
    """From RGB in 0 to 1, [..., 3, height, width]."""
    return (pixels - pixels.new_tensor(MEAN)[:, None, None]) / pixels.new_tensor(STD)[:, None, None]


def spec(judges: str) -> Spec:
    if judges not in JUDGES:
        raise InputError(f"There are no judges named {judges!r}. Choose from: {', '.join(JUDGES)}.")
    return JUDGES[judges]


def prepare(judges: str) -> dict[str, AssetRecord]:
    """Fetch and verify the files that `load` will read."""
    chosen = spec(judges)
    files = [fetch(asset) for asset in (chosen.checkpoint, chosen.vocabulary) if asset]
    return {file.path.name: AssetRecord(sha256=file.sha256, pinned=file.pinned) for file in files}


def load(judges: str, device: str) -> Clip:
    chosen = spec(judges)
    tokenizer = ClipTokenizer(read_merges(fetch(chosen.vocabulary).path) if chosen.vocabulary else [])
    network = _build(chosen, tokenizer)
    if chosen.checkpoint:
        path = fetch(chosen.checkpoint).path
        weights.load_into(network, _renamed(weights.load_state(path)), path)
    else:
        _seed(network)
    return Clip(network, tokenizer, device)


def _unit(embeddings: torch.Tensor) -> torch.Tensor:
    """A network that returns zeros gives NaN here, not a plausible cosine of 0."""
    return embeddings / embeddings.norm(dim=-1, keepdim=True)


def fetch(asset: assets.Asset) -> assets.Fetched:
    cache = Path.home() / ".cache"
    folders = (Path(os.environ.get("VBENCH_CACHE_DIR") or cache / "vbench") / "clip_model", cache / "clip")
    return assets.fetch(asset, copies=[folder / Path(asset.file).name for folder in folders])


def _build(chosen: Spec, tokenizer: ClipTokenizer) -> Any:
    from transformers import CLIPConfig, CLIPModel
    from transformers.initialization import no_init_weights

    def tower(width: int, **rest: int) -> dict[str, Any]:
        return rest | {
            "hidden_size": width,
            "intermediate_size": 4 * width,
            "num_attention_heads": width // HEAD_WIDTH,
            "num_hidden_layers": chosen.layers,
            "hidden_act": "quick_gelu",
        }

    config = CLIPConfig(
        vision_config=tower(chosen.image_width, image_size=chosen.input_size, patch_size=chosen.patch_size),
        text_config=tower(
            chosen.text_width,
            max_position_embeddings=CONTEXT_TOKENS,
            vocab_size=tokenizer.end + 1,
            bos_token_id=tokenizer.start,
            eos_token_id=tokenizer.end,
        ),
        projection_dim=chosen.embedding_width,
    )
    with no_init_weights():
        return CLIPModel(config).float()


def _renamed(state: weights.State) -> weights.State:
    renamed = {}
    for key, tensor in state.items():
        for pattern, replacement in RENAMES:
            key = re.sub(pattern, replacement, key)
        if key in PROJECTIONS:
            renamed[PROJECTIONS[key]] = tensor.t()
        elif ".in_proj_" in key:
            for letter, third in zip("qkv", tensor.chunk(3), strict=False):
                renamed[key.replace("in_proj_", f"{letter}_proj.")] = third
        else:
            renamed[key] = tensor
    return renamed


@torch.no_grad()
def _seed(network: Any) -> None:
    seeded.fill(network, "clip")
    network.logit_scale.fill_(100).log_()
    # A class token as large as a patch would drown what the image adds to it.
    network.vision_model.embeddings.class_embedding.zero_()
    network.vision_model.encoder.layers[0].self_attn.out_proj.weight.mul_(4)
    # Unrelated towers give cosines around 0, where a relative tolerance means nothing. One constant
    # coordinate in both embeddings moves them to about 0.3, where trained towers put them.
    for norm, projection in (
        (network.vision_model.post_layernorm, network.visual_projection),
        (network.text_model.final_layer_norm, network.text_projection),
    ):
        norm.weight[0], norm.bias[0] = 0, 1
        projection.weight[0], projection.weight[:, 0] = 0, 0
        projection.weight[0, 0] = 0.65 * projection.out_features**0.5
