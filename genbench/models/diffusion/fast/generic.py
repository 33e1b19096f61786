"""What any denoiser gets with diffusers' own blocks left in place: an attention backend, and compiling."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from genbench.kernels import attention
from genbench.kernels.graphs import layouts
from genbench.kernels.networks import repeated_blocks
from genbench.models.diffusion.fast.runner import Runner, replace_forward
from genbench.models.diffusion.rehearsal import around_forward

log = logging.getLogger(__name__)

MAX_COMPILED_ERROR = 0.1  # of one block: fused kernels round less often, which fp8 magnifies


def blocks_of(network: Any) -> list[Any]:
    """Return the blocks that a network declares to be repeated, or else those of its largest list of modules."""
    lists = [module for module in network.children() if isinstance(module, nn.ModuleList)]
    largest = max(lists, key=lambda blocks: sum(map(torch.numel, blocks.parameters())), default=[])
    return repeated_blocks(network) or list(largest)


@contextmanager
def trying_backend(networks: Sequence[Any], runner: Runner) -> Iterator[None]:
    """Try the backend in each attention module that runs meanwhile. If all pass, the networks keep it."""

    def tried(module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def by(backend: str) -> Any:
            attention.use(module, backend)
            return forward(*args, **kwargs)

        kind = (module, layouts((args, kwargs)))
        return runner.try_attention(
            runner.backend_name, kind, partial(by, runner.backend), partial(by, attention.NATIVE)
        )

    with ExitStack() as stack:
        for network in networks:
            for module in attention.switchable(network):
                stack.enter_context(around_forward(module, partial(tried, module)))
        yield
    passed = runner.backend_name in runner.trials.switches.active
    for network in networks:
        attention.use(network, runner.backend if passed else attention.NATIVE)


class Compiled:
    """Runs whole blocks through torch.compile. Like blocks share one graph.

    A prompt's length may enter it, so an axis becomes dynamic once it has had two lengths.
    """

    def __init__(self, networks: Sequence[Any], runner: Runner) -> None:
        self.trials, self.started = runner.trials, False
        self.compiled = torch.compile(_run_block)
        _warn_of_uncompiled.cache_clear()
        for network in networks:
            for block in blocks_of(network):
                replace_forward(block, self._forward)

    def _forward(self, block: Any, /, *args: Any, **kwargs: Any) -> Any:
        plain = partial(type(block).forward, block, *args, **kwargs)
        if not self.started:
            return plain()
        fast = partial(self.compiled, block, args, kwargs)
        return self.trials.run("compile", type(block), fast, plain, MAX_COMPILED_ERROR)


def _run_block(block: Any, args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        _warn_of_uncompiled()
    return type(block).forward(block, *args, **kwargs)


@cache
def _warn_of_uncompiled() -> None:
    log.warning(
        "A sample has inputs that the blocks were not compiled for. Such samples run uncompiled, and slower."
    )
