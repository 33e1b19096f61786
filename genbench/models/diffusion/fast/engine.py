"""Runs a pipeline whose networks have been rewritten."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from typing import Any

import torch
from diffusers.hooks import FirstBlockCacheConfig
from torch import Tensor

from genbench.errors import InputError
from genbench.models.base import Placement
from genbench.models.diffusion.engine import PipelineEngine
from genbench.models.diffusion.family import Diffusion
from genbench.models.diffusion.fast import choice, devices, rewrite

log = logging.getLogger(__name__)

REHEARSAL_STEPS = 2  # a later step's latents may be laid out otherwise than the first's
MAX_GRAPHS = 128  # of one function: the UNet has a dozen shapes of residual block


class FastEngine(PipelineEngine):
    def __init__(self, family: Diffusion, pipeline: Any, placement: Placement) -> None:
        settings, device = family.settings, placement.device
        networks = list(family.denoisers_of(pipeline).values())
        per_token = pipeline.config.get("expand_timesteps", False)
        traits = rewrite.traits(settings, networks, family.latent.shape, per_token)
        switches = choice.choose(settings, device, traits)
        self.kernels = rewrite.denoisers(networks, settings, device, switches.active)
        rewrite.decoder(pipeline.vae, switches.active)
        super().__init__(family, pipeline, placement)
        self.optimisations, self.left_out = switches.active, switches.left_out
        self.whole_rows: Counter[str] = Counter()
        self.current: Any = None
        for network in networks:
            network.register_forward_pre_hook(self._enter)
        pipeline.vae.decode = self._after_forgetting(pipeline.vae.decode)
        if "one-timestep" in self.optimisations:  # without a first frame to hold still, all tokens' are equal
            pipeline.register_to_config(expand_timesteps=False)
        if "batched-guidance" in self.optimisations:
            self._batch_guidance()
        if settings.dtype == "fp8":
            self.optimisations.append("fp8")
        if settings.step_cache:
            self._cache_steps(settings.step_cache)

    def start(self) -> None:
        """Compile for every size of batch. The warm-up is only a full one."""
        if not self.kernels.compiles:
            return
        began = self.watch.now()
        try:
            with torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS):
                for size in range(self.family.settings.batch_size, 0, -1):
                    arguments = self.arguments([""] * size) | {"num_inference_steps": REHEARSAL_STEPS}
                    self.pipeline(**arguments, output_type="latent")
                    self._forget()
            log.info("Compiling took %.0f s, which counts as loading.", self.watch.now() - began)
        except torch._dynamo.exc.TorchDynamoException as error:
            reason = f"it fails here: {devices.first_line(error)}"
            if self.family.settings.optimisations.get("compile"):
                raise InputError(f"--optimise compile is not available: {reason}. Leave it out.") from error
            self.kernels.compiles = False
            self.optimisations.remove("compile")
            self.left_out.append(f"compile ({reason})")
            self._forget()
            self.pipeline.maybe_free_model_hooks()
        self.watch.collect(1)

    def call(self, texts: list[str]) -> Tensor:
        self.whole_rows.clear()
        try:  # compiling now would put minutes into a latency, so it is an error
            with torch.compiler.set_stance("fail_on_recompile") if self.kernels.compiles else nullcontext():
                return super().call(texts)
        finally:
            self._forget()

    def passes(self, samples: int) -> dict[str, int]:
        passes = super().passes(samples)
        for name, rows in self.whole_rows.items():
            if cut_short := passes[name] - rows // samples:
                passes |= {name: rows // samples, f"{name}_first_block_only": cut_short}
        return passes

    def _enter(self, network: Any, arguments: Any) -> None:
        if network is not self.current:
            self._forget()
            self.current = network

    def _forget(self) -> None:
        """What a network kept from step to step goes as soon as it is done: the next one needs the memory."""
        self.kernels.forget()
        if getattr(self.current, "is_cache_enabled", False):
            self.current._reset_stateful_cache()
        self.current = None

    def _after_forgetting(self, decode: Callable[..., Any]) -> Callable[..., Any]:
        def forgetting(*arguments: Any, **options: Any) -> Any:
            self._forget()
            return decode(*arguments, **options)

        return forgetting

    def _batch_guidance(self) -> None:
        """Each of Wan's passes does both the prompt and the negative one."""

        def double(network: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            doubled = {name: torch.cat([keywords[name]] * 2) for name in ("hidden_states", "timestep")}
            return arguments, keywords | doubled

        for network in self.networks.values():
            network.register_forward_pre_hook(double, with_kwargs=True, prepend=True)  # before the count
        self.take_over_guidance(lambda both: torch.cat(tuple(both)), lambda name, output: output.chunk(2))

    def _cache_steps(self, threshold: float) -> None:
        for name, network in self.networks.items():
            if len(network.blocks) < 2:
                raise InputError("--step-cache skips all blocks but the first, and this model has no others.")
            last = network.blocks[-1]
            last.forward = self._counting(name, last.forward)  # inside the hook, which may skip it
            network.enable_cache(FirstBlockCacheConfig(threshold))
        self.optimisations.append("step-cache")

    def _counting(self, name: str, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @wraps(forward)
        def counted(states: Tensor, *rest: Any) -> Tensor:
            self.whole_rows[name] += len(states)
            return forward(states, *rest)

        return counted
