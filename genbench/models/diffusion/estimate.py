"""Finds what a diffusers pipeline computes for one batch by running it, from its configuration files alone."""

from collections.abc import Sequence
from functools import partial
from pkgutil import resolve_name

import torch
from accelerate import init_empty_weights
from diffusers import ModelMixin

from genbench.kernels import networks
from genbench.kernels.tracing import Call, Tracer
from genbench.models.base import TORCH_DTYPES
from genbench.models.diffusion.family import Diffusion
from genbench.records import Sample


def trace(family: Diffusion, samples: Sequence[Sample]) -> tuple[list[Call], list[str]]:
    """Return the reference engine's calls for one batch, and notes on what they assume."""
    tracer, folder, batch = Tracer(), family.model.folder, family.settings.batch_size
    parts = {name: networks.load_tokenizer(folder / name) for name in family.tokenizers}
    for name in filter(lambda name: (folder / name).is_dir(), family.networks):
        kind, config = resolve_name(family.networks[name]), family.model.config(f"{name}/config.json")
        dtype = family.network_dtype(name, TORCH_DTYPES[family.settings.dtype])
        diffusers = issubclass(kind, ModelMixin)
        with init_empty_weights():
            parts[name] = network = (
                kind.from_config(config) if diffusers else kind(kind.config_class(**config))
            )
        wide = networks.fp32_modules(network) if diffusers or dtype == torch.float16 else set()
        for path, parameter in network.eval().named_parameters():  # as from_pretrained casts them
            parameter.data = parameter.to(torch.float32 if wide & set(path.split(".")) else dtype)
        stage = "denoising" if name in family.denoisers else "vae" if name == "vae" else "text_encoder"
        method = "decode" if name == "vae" else "forward"
        setattr(network, method, partial(tracer.call, stage, 1, network, getattr(network, method)))
    pipeline = family.assemble(parts)
    pipeline.set_progress_bar_config(disable=True)
    prompt = next((sample.text for sample in samples if sample.text), "A red fox runs through snow.")
    latent = torch.empty(batch, *family.latent_shape()[1:], device="meta")
    arguments = family.arguments(pipeline, [prompt] * batch, latent)
    with tracer:
        pixels = pipeline(**arguments, output_type="pt", return_dict=False)[0]
        family.quantise(pixels.float()).movedim(-3, -1).contiguous()
    return tracer.finish("denoising"), []
