"""Spreads one sample over the ranks of a process group: its two guidance passes, its tokens, or both.

Every rank runs the whole pipeline in step, and holds the same latents after each denoising step.
"""

from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from genbench.models.diffusion.engine import PipelineEngine


def share(engine: PipelineEngine, group: Any) -> None:
    settings, pipeline = engine.family.settings, engine.pipeline
    guidance, ulysses = settings.split()
    mesh = init_device_mesh(
        engine.latent.device.type, (guidance, 1, ulysses), mesh_dim_names=("guidance", "ring", "ulysses")
    )
    if ulysses > 1:
        for network in engine.networks.values():
            _split_tokens(network, mesh)
    if guidance > 1:
        (_split_rows if "unet" in engine.networks else _split_passes)(engine, mesh.get_group("guidance"))
    if dist.get_rank(group):  # only the first rank's pixels are used
        pipeline.vae.decode = lambda latents, **options: (latents[:, :3],)


def _split_tokens(network: Any, mesh: DeviceMesh) -> None:
    config = ContextParallelConfig(ulysses_degree=mesh["ulysses"].size(), mesh=mesh)
    # diffusers divides by the number of accelerators, to name a device that Ulysses never uses.
    with patch("torch.accelerator.device_count", return_value=max(torch.accelerator.device_count(), 1)):
        network.enable_parallelism(config=config)


def _both(engine: PipelineEngine, name: str, own: Tensor, group: Any) -> list[Tensor]:
    halves = [torch.empty(own.shape, dtype=own.dtype, device=own.device) for _ in range(2)]
    dist.all_gather(halves, own.contiguous(), group)
    engine.rows[name] += len(own)  # the other rank's passes
    return halves


def _split_passes(engine: PipelineEngine, group: Any) -> None:
    """One of Wan's ranks gets the prompt, the other the negative one."""
    engine.take_over_guidance(
        lambda both: both[dist.get_rank(group)], lambda name, own: _both(engine, name, own, group)
    )


def _split_rows(engine: PipelineEngine, group: Any) -> None:
    """SDXL's pipeline stacks both passes in one batch. Each rank takes its half of the rows."""

    def half(rows: Tensor) -> Tensor:
        return rows.chunk(2)[dist.get_rank(group)]

    def take(network: Any, inputs: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return (half(inputs[0]), *inputs[1:]), options | {
            "encoder_hidden_states": half(options["encoder_hidden_states"]),
            "added_cond_kwargs": {name: half(rows) for name, rows in options["added_cond_kwargs"].items()},
        }

    def join(network: Any, inputs: Any, output: tuple[Tensor]) -> tuple[Tensor]:
        return (torch.cat(_both(engine, "unet", output[0], group)),)

    engine.networks["unet"].register_forward_pre_hook(
        take, with_kwargs=True, prepend=True
    )  # before the count
    engine.networks["unet"].register_forward_hook(join)
