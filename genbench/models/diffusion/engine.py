"""The reference engine: a diffusers pipeline that is watched as it runs."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import torch

from genbench.models.base import (
    BatchEngine,
    Output,
    Placement,
    Request,
    Stopwatch,
)
from genbench.records import Work

if TYPE_CHECKING:
    from genbench.models.diffusion.family import Diffusion


class PipelineEngine(BatchEngine):
    """Calls the pipeline, and records what its scheduler and networks really do."""

    def __init__(self, family: "Diffusion", pipeline: Any, placement: Placement) -> None:
        super().__init__()
        self.family = family
        self.pipeline = pipeline
        self.latent = family.latent.to(placement.device)
        self.watch = Stopwatch(placement.device)
        self.timesteps: list[Any] = []
        self.rows: Counter[str] = Counter()
        pipeline.encode_prompt = self._timed("text_encoder", pipeline.encode_prompt)
        pipeline.vae.decode = self._timed("vae", pipeline.vae.decode)
        pipeline.scheduler.step = self._noting_timesteps(pipeline.scheduler.step)
        self.networks = family.denoisers_of(pipeline)
        self.overrides: dict[str, Any] = {}  # of the family's arguments to the pipeline
        for name, network in self.networks.items():
            network.register_forward_pre_hook(partial(self._count, name), with_kwargs=True)

    def _timed(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            with self.watch.stage(stage):
                return function(*args, **kwargs)

        return timed

    def _noting_timesteps(self, step: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(step)  # pipelines read its signature
        def noted(prediction: torch.Tensor, timestep: Any, *args: Any, **kwargs: Any) -> Any:
            self.timesteps.append(timestep)  # left on the device: reading it now would stall the step
            return step(prediction, timestep, *args, **kwargs)

        return noted

    def _count(self, name: str, network: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.rows[name] += len(args[0] if args else kwargs["hidden_states"])

    def start(self) -> None:
        """The last of loading, once the networks are where they will run."""

    def arguments(self, texts: list[str]) -> dict[str, Any]:
        latents = self.latent.repeat_interleave(len(texts), dim=0)
        return self.family.arguments(self.pipeline, texts, latents) | self.overrides

    def passes(self, samples: int) -> dict[str, int]:
        return {name: rows // samples for name, rows in self.rows.items()}

    def call(self, texts: list[str]) -> torch.Tensor:
        """Pixels from 0 to 1 on the device, with channels before height and width."""
        return self.pipeline(**self.arguments(texts), output_type="pt", return_dict=False)[0]

    def generate(self, batch: Sequence[Request]) -> list[Output]:
        self.timesteps.clear()
        self.rows.clear()
        with self.watch.stage("denoising"):
            pixels = self.call([request.sample.text or "" for request in batch])
        stages = self.watch.collect(len(batch))
        stages["denoising"] -= sum(seconds for stage, seconds in stages.items() if stage != "denoising")
        work = Work(
            timesteps=[round(timestep) for timestep in torch.stack(self.timesteps).tolist()],
            passes=self.passes(len(batch)),
        )
        outputs = []
        for one in pixels:
            # The cast would turn NaN into black without a word. One NaN makes the maximum NaN.
            problem = None if one.max().isfinite() else "holds NaN: try a wider --dtype"
            data = self.family.quantise(one.float()).movedim(-3, -1).contiguous().cpu().numpy()
            outputs.append(Output(data, problem, stages_s=stages, work=work))
        return outputs
