"""Runs a pipeline whose networks have been rewritten."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from itertools import cycle, islice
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
from genbench.models.diffusion.fast import choice, generic, rewrite
from genbench.models.diffusion.fast.replay import Replays
from genbench.models.diffusion.rehearsal import abridged

log = logging.getLogger(__name__)

# Of several lengths, as some pipelines mask the shorter prompts of a batch, or do not pad at all.
PROMPTS = ("A red fox runs through deep snow at dawn.", "A kite.", "Two otters on a raft.")


class FastEngine(PipelineEngine):
    def __init__(self, family: Diffusion, pipeline: Any, placement: Placement) -> None:
        settings, device = family.settings, placement.device
        networks = list(family.denoisers_of(pipeline).values())
        blocks = resolve_name(family.blocks)(settings)
        traits = rewrite.traits(blocks, networks, family.latent.shape, pipeline.config)
        self.switches = switches = choice.choose(blocks, device, traits)
        self.runner = rewrite.denoisers(blocks, networks, device, switches)
        rewrite.decoder(pipeline.vae, switches.active)
        self.rewritten = "fused-blocks" in switches.active
        self.whole_blocks = None
        if self.runner.compiles and not self.rewritten:
            self.whole_blocks = generic.Compiled(networks, self.runner)
        self.replays = None
        if "cuda-graphs" in switches.active:
            self.replays = Replays(networks, device, self.runner.trials)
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
        """Try, compile and record the kernels, for every size of batch. The warm-up is only a full one."""
        began, active, runner = self.watch.now(), self.switches.active, self.runner
        tries_attention = runner.backend_name in active or "fp8-attention" in active
        if tries_attention and not self.rewritten:
            with generic.trying_backend(list(self.networks.values()), runner):
                self._rehearse()
        if runner.compiles:
            self._compile()
        if tries_attention and self.rewritten and not runner.compiles:
            self._rehearse()
        if self.replays:  # last, so that no graph holds a kernel that is then left out
            with self.replays.recording():
                self._rehearse()
        if "fp8-attention" in active and runner.backend_name in active:
            self.switches.replace(runner.backend_name, "fp8-attention")
        if runner.compiles:
            log.info("Compiling took %.0f s, which counts as loading.", self.watch.now() - began)
        self.watch.collect(1)

    def _compile(self) -> None:
        try:
            with compiler.compiling():
                if self.whole_blocks:
                    self.whole_blocks.started = True
                self._rehearse()
        except compiler.CompileError as error:
            self.switches.withdraw("compile", str(error))
            self._forget()
            self.pipeline.maybe_free_model_hooks()

    def _rehearse(self) -> None:
        for size in range(self.family.settings.batch_size, 0, -1):
            for first in range(
                1 if self.rewritten else 2
            ):  # no prompt's length enters a rewritten block's graph
                texts = list(islice(cycle(PROMPTS), first, first + size))
                with abridged(self.networks.values(), self.watch.now):
                    self.pipeline(**self.arguments(texts), output_type="latent")
                self._forget()

    def _without_compiling(self) -> AbstractContextManager[Any]:
        """Compiling now would put minutes into a latency. For rewritten blocks, the need to is a bug."""
        if not self.runner.compiles:
            return nullcontext()
        return torch.compiler.set_stance("fail_on_recompile" if self.rewritten else "eager_on_recompile")

    def call(self, texts: list[str]) -> Tensor:
        self.whole_rows.clear()
        try:
            with self._without_compiling():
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
