"""The CLIP models that score images and videos.

They are OpenAI's ViT-B/32, a small one with random weights, and any CLIP-like model of transformers that the user
names, such as SigLIP. All run in fp32, and give embeddings of unit length on their own device.
"""

import gzip
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from genbench.core import assets, seeded
from genbench.core.checkpoint_keys import rename
from genbench.core.errors import InputError, first_line
from genbench.core.records import AssetRecord
from genbench.metrics import snapshots, weights
from genbench.metrics.base import choose, records

HEAD_WIDTH = 64
EXAMPLE = "google/siglip-base-patch16-224"

_SHA256 = "40d365715913c9da98579312b702a82c18be219cc2a73407c4526f58eba950af"
VIT_B_32 = assets.Asset(
    file="judges/ViT-B-32.pt",
    source=f"https://openaipublic.azureedge.net/clip/models/{_SHA256}/ViT-B-32.pt",
    licence="MIT",
    checksum=f"sha256:{_SHA256}",
)


@dataclass(frozen=True)
class Spec:
    input_size: int  # pixels on a side
    patch_size: int
    image_width: int
    text_width: int
    layers: int
    embedding_width: int
    checkpoint: assets.Asset | None = None  # None: random weights
    byte_tokens: bool = False  # one token for each byte, in place of OpenAI's vocabulary


SPECS = {
    "mlperf": Spec(224, 32, 768, 512, 12, 512, VIT_B_32),
    "mini": Spec(32, 8, 64, 64, 1, 512, byte_tokens=True),
}

# A random weight depends on its name, and the shipped baselines were scored with transformers' names.
SEED_NAMES = (
    (r"^visual\.conv1", "vision_model.embeddings.patch_embedding"),
    (r"^visual\.positional_embedding", "vision_model.embeddings.position_embedding.weight"),
    (r"^visual\.transformer\.resblocks", "vision_model.encoder.layers"),
    (r"^token_embedding", "text_model.embeddings.token_embedding"),
    (r"^positional_embedding", "text_model.embeddings.position_embedding.weight"),
    (r"^transformer\.resblocks", "text_model.encoder.layers"),
    (r"^(visual|text).proj.*", r"\1_projection.weight"),
    (r"\.attn\.", ".self_attn."),
    (r"\.c_fc", ".fc1"),
    (r"\.c_proj", ".fc2"),
)


class OpenClip:
    """The CLIP of a set of scoring models, on open_clip's network."""

    def __init__(self, models: str, device: str) -> None:
        import open_clip  # takes seconds, which `prepare` need not spend

        spec = choose(SPECS, models)
        no_merges = io.BytesIO(gzip.compress(b""))
        self.tokenize = (
            open_clip.SimpleTokenizer(no_merges) if spec.byte_tokens else open_clip.SimpleTokenizer()
        )
        self.preprocess = open_clip.image_transform(spec.input_size, is_train=False)
        self.normalise = self.preprocess.transforms[-1]  # from RGB in 0 to 1
        network = open_clip.CLIP(
            spec.embedding_width,
            open_clip.CLIPVisionCfg(
                layers=spec.layers,
                width=spec.image_width,
                patch_size=spec.patch_size,
                image_size=spec.input_size,
            ),
            open_clip.CLIPTextCfg(
                layers=spec.layers,
                width=spec.text_width,
                heads=spec.text_width // HEAD_WIDTH,
                vocab_size=self.tokenize.vocab_size,
            ),
            quick_gelu=True,
        )
        if spec.checkpoint:
            weights.load_into(network, weights.fetch(spec.checkpoint).path)
        else:
            _fill_randomly(network)
        self._network = network.eval().requires_grad_(False).to(device)
        self.device, self.input_size = device, spec.input_size
        self.logit_scale = float(network.logit_scale.exp())

    @torch.inference_mode()
    def embed_images(self, pixels: torch.Tensor) -> torch.Tensor:
        """Embed normalised pixels, [images, 3, size, size]."""
        return _unit_length(self._network.encode_image(pixels.to(self.device)))

    @torch.inference_mode()
    def embed_texts(self, texts: Sequence[str]) -> torch.Tensor:
        return _unit_length(self._network.encode_text(self.tokenize(list(texts)).to(self.device)))


def prepare(models: str) -> dict[str, AssetRecord]:
    """Fetch and verify the file that OpenClip will read."""
    checkpoint = choose(SPECS, models).checkpoint
    return records([weights.fetch(checkpoint)] if checkpoint else [])


def _unit_length(embeddings: torch.Tensor) -> torch.Tensor:
    """Scale each row to length 1. A row of zeros gives NaN, not a plausible cosine of 0."""
    return embeddings / embeddings.norm(dim=-1, keepdim=True)


@torch.no_grad()
def _fill_randomly(network: Any) -> None:
    for key, parameter in network.named_parameters():
        name = rename(key, SEED_NAMES)
        parts = {name: parameter.T if "_projection" in name else parameter}
        if "in_proj_" in name:
            names = (name.replace("in_proj_", f"{letter}_proj.") for letter in "qkv")
            parts = dict(zip(names, parameter.chunk(3), strict=True))
        for name, part in parts.items():
            part.copy_(seeded.weight("clip", name, part.shape))
    visual = network.visual
    network.logit_scale.fill_(100).log_()
    visual.class_embedding.zero_()  # one as large as a patch would drown what the image adds to it
    visual.transformer.resblocks[0].attn.out_proj.weight.mul_(4)
    # Unrelated towers give cosines around 0, where a relative tolerance means nothing. One constant
    # coordinate in both embeddings moves them to about 0.3, where trained towers put them.
    for norm, projection in ((visual.ln_post, visual.proj), (network.ln_final, network.text_projection)):
        norm.weight[0], norm.bias[0] = 0, 1
        projection[0], projection[:, 0] = 0, 0
        projection[0, 0] = 0.65 * projection.shape[1] ** 0.5


class NamedClip:
    """The user's --alignment-model, which is a Hub id or a folder."""

    def __init__(self, name: str, device: str) -> None:
        from transformers import MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING as CLIP_LIKE
        from transformers import AutoConfig, AutoProcessor

        from genbench.core import pretrained

        folder = snapshots.folder(name, "alignment")
        local = {"local_files_only": True, "trust_remote_code": False}
        try:
            config = AutoConfig.from_pretrained(folder, **local)
            if type(config) not in CLIP_LIKE:
                raise ValueError(f"it is a {config.model_type} model")
            if getattr(config, "quantization_config", None):  # which can fetch kernels from the Hub
                raise ValueError("it is quantized")
            processor = AutoProcessor.from_pretrained(folder, **local)
            self._tokenizer, self._image_processor = processor.tokenizer, processor.image_processor
            network, missing = pretrained.load(CLIP_LIKE[type(config)], folder, dtype=torch.float32)
            # Some tokenizers state no limit, and SigLIP 2 was trained with all 64 positions filled.
            self._length = min(self._tokenizer.model_max_length, config.text_config.max_position_embeddings)
        except Exception as error:  # transformers has no one class for a model that it cannot load
            raise _unusable(name, first_line(error)) from error
        if missing:  # they would be left random
            raise _unusable(name, f"its weights have no {missing[0]}")
        if self.tokenize(["cat"]).equal(self.tokenize(["dog"])):  # as transformers' empty default does
            raise _unusable(name, "its tokenizer has no vocabulary")
        self._network, self._device = network.eval().to(device), device

    def preprocess(self, image: Image.Image) -> dict[str, torch.Tensor]:
        return {key: rows[0] for key, rows in self._image_processor([image], return_tensors="pt").items()}

    def tokenize(self, texts: Sequence[str]) -> torch.Tensor:
        return self._encode(texts)["input_ids"]

    @torch.inference_mode()
    def embed_images(self, inputs: Any) -> torch.Tensor:
        inputs = {key: tensor.to(self._device) for key, tensor in inputs.items()}
        return _unit_length(self._network.get_image_features(**inputs).pooler_output)

    @torch.inference_mode()
    def embed_texts(self, texts: Sequence[str]) -> torch.Tensor:
        inputs = self._encode(texts).to(self._device)
        return _unit_length(self._network.get_text_features(**inputs).pooler_output)

    def _encode(self, texts: Sequence[str]) -> Any:
        # SigLIP reads its last position, so less padding would change its embedding.
        return self._tokenizer(
            list(texts), padding="max_length", truncation=True, max_length=self._length, return_tensors="pt"
        )


def prepare_named(name: str) -> dict[str, AssetRecord]:
    """Fetch the model, see that it embeds an image and a text, and return the hash of its files."""
    clip = NamedClip(name, "cpu")
    try:
        pixels = torch.utils.data.default_collate([clip.preprocess(Image.new("RGB", (64, 64), "grey"))])
        float(clip.embed_images(pixels) @ clip.embed_texts(["grey"]).T)
    except Exception as error:  # models that are not like CLIP fail in ways of their own
        raise _unusable(name, first_line(error)) from error
    return snapshots.records(name, "alignment")


def _unusable(name: str, reason: str) -> InputError:
    return InputError(
        f"Cannot use {name} as the alignment model ({reason}). "
        f"Name a CLIP-like model of transformers that is saved as safetensors, such as {EXAMPLE}."
    )
