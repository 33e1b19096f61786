"""Runs a pipeline whose networks have been rewritten."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from genbench.errors import InputError
from genbench.kernels import compiler
from genbench.kernels.networks import cache_steps, clear_step_cache, repeated_blocks
from genbench.models.base import Placement
from genbench.models.diffusion.engine import PipelineEngine
from genbench.models.diffusion.family import Diffusion
from genbench.models.diffusion.fast import choice, rewrite

log = logging.getLogger(__name__)

REHEARSAL_STEPS = 2  # a later step's latents may be laid out otherwise than the first's


class FastEngine(PipelineEngine):
    def __init__(self, family: Diffusion, pipeline: Any, placement: Placement) -> None:
        settings, device = family.settings, placement.device
        networks = list(family.denoisers_of(pipeline).values())
        blocks = resolve_name(family.blocks)(settings)
        traits = rewrite.traits(blocks, networks, family.latent.shape, pipeline.config)
        self.switches = switches = choice.choose(blocks, device, traits)
        self.runner = rewrite.denoisers(blocks, networks, device, switches.active)
        rewrite.decoder(pipeline.vae, switches.active)
        super().__init__(family, pipeline, placement)
        self.optimisations, self.left_out = switches.active, switches.left_out
        self.whole_rows: Counter[str] = Counter()
        self.current: Any = None
        for network in networks:
            network.register_forward_pre_hook(self._enter)
        pipeline.vae.decode = self._after_forgetting(pipeline.vae.decode)
        blocks.adapt(self)
        if settings.dtype == "fp8":
            self.optimisations.append("fp8")
        if settings.step_cache:
            self._cache_steps(settings.step_cache)

    def start(self) -> None:
        """Compile for every size of batch. The warm-up is only a full one."""
        if not self.runner.compiles:
            return
        began = self.watch.now()
        try:
            with compiler.compiling():
                for size in range(self.family.settings.batch_size, 0, -1):
                    arguments = self.arguments([""] * size) | {"num_inference_steps": REHEARSAL_STEPS}
                    self.pipeline(**arguments, output_type="latent")
                    self._forget()
            log.info("Compiling took %.0f s, which counts as loading.", self.watch.now() - began)
        except compiler.CompileError as error:
            self.switches.withdraw("compile", str(error))
            self.runner.compiles = False
            self._forget()
            self.pipeline.maybe_free_model_hooks()
        self.watch.collect(1)

    def call(self, texts: list[str]) -> Tensor:
        self.whole_rows.clear()
        try:  # compiling now would put minutes into a latency, so it is an error
            with torch.compiler.set_stance("fail_on_recompile") if self.runner.compiles else nullcontext():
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
        self.runner.forget()
        clear_step_cache(self.current)
        self.current = None

    def _after_forgetting(self, decode: Callable[..., Any]) -> Callable[..., Any]:
        def forgetting(*arguments: Any, **options: Any) -> Any:
            self._forget()
            return decode(*arguments, **options)

        return forgetting

    def _cache_steps(self, threshold: float) -> None:
        for name, network in self.networks.items():
            if len(blocks := repeated_blocks(network)) < 2:
                raise InputError("--step-cache skips all blocks but the first, and this model has no others.")
            last = blocks[-1]
            last.forward = self._counting(name, last.forward)  # inside the hook, which may skip it
            cache_steps(network, threshold)
        self.optimisations.append("step-cache")

    def _counting(self, name: str, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @wraps(forward)
        def counted(states: Tensor, *rest: Any) -> Tensor:
            self.whole_rows[name] += len(states)
            return forward(states, *rest)

        return counted
