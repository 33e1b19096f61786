"""The reference engine: a diffusers pipeline that is watched as it runs."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from types import MethodType
from typing import Any, Protocol

import torch

from genbench.core.history import Work
from genbench.core.records import Settings
from genbench.models.base import WARM_UP_INDEX, BatchEngine, Output, Placement, Request, Stopwatch
from genbench.models.kernels.tensors import layouts

MIN_PASSES = 2  # of each network: the first builds the kernels, and the second shows how long a pass takes


class PipelineFamily(Protocol):
    """What the engines ask of a Diffusion family."""

    settings: Settings

    @property
    def latent(self) -> torch.Tensor: ...
    def denoisers_of(self, pipeline: Any) -> dict[str, Any]: ...
    def shape(self, request: Request) -> Hashable: ...
    def call_key(self, request: Request) -> Hashable: ...
    def arguments(
        self, pipeline: Any, requests: Sequence[Request], latent: torch.Tensor
    ) -> dict[str, Any]: ...
    def quantise(self, pixels: torch.Tensor) -> torch.Tensor: ...


class PipelineEngine(BatchEngine):
    """Calls the pipeline, and records what its scheduler and networks really do."""

    def __init__(self, family: PipelineFamily, pipeline: Any, placement: Placement) -> None:
        super().__init__()
        self.family = family
        self.pipeline = pipeline
        self.latent = family.latent.to(placement.device)
        self.watch = Stopwatch(placement.device)
        self.timesteps: list[Any] = []
        self.rows: Counter[str] = Counter()
        vae = getattr(pipeline, "vae", None)
        for stage, owner, method in (
            ("text_encoder", pipeline, "encode_prompt"),
            ("image_encoder", pipeline, "encode_image"),
            ("vae_encoder", vae, "encode"),
            ("vae", vae, "decode"),
        ):
            if hasattr(owner, method):
                setattr(owner, method, self.watch.stage(stage)(getattr(owner, method)))
        if scheduler := getattr(pipeline, "scheduler", None):
            self._note_timesteps(scheduler)
        self.networks = family.denoisers_of(pipeline)
        self.overrides: dict[str, Any] = {}  # of the family's arguments to the pipeline
        for name, network in self.networks.items():
            network.register_forward_pre_hook(partial(self._count, name), with_kwargs=True)

    def _note_timesteps(self, scheduler: Any) -> None:
        step = type(scheduler).step

        @wraps(step)  # pipelines read its signature
        def noted(own: Any, *args: Any, **kwargs: Any) -> Any:
            if own is scheduler:  # left on the device: reading it now would stall the step
                self.timesteps.append(args[1] if args[1:] else kwargs["timestep"])
            return step(own, *args, **kwargs)

        # As a method, it follows a copy of the scheduler, such as LTX-2 makes for its audio.
        scheduler.step = MethodType(noted, scheduler)

    def _count(self, name: str, network: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.rows[name] += len(kwargs.get("hidden_states", (*args, *kwargs.values())[0]))

    def start(self) -> None:
        """Finish loading, once the networks are where they will run."""

    def passes(self, samples: int) -> dict[str, int]:
        return {name: rows // samples for name, rows in self.rows.items()}

    def call(self, requests: Sequence[Request], output_type: str = "pt") -> torch.Tensor:
        """Return pixels from 0 to 1 on the device, with channels before height and width."""
        given = self.family.arguments(self.pipeline, requests, self.latent) | self.overrides
        return self.pipeline(**given, output_type=output_type, return_dict=False)[0]

    def generate(self, batch: Sequence[Request]) -> list[Output]:
        calls: dict[object, list[int]] = {}
        for place, request in enumerate(batch):
            calls.setdefault(self.family.call_key(request), []).append(place)
        outputs: dict[int, Output] = {}
        for places in calls.values():
            outputs |= zip(places, self._generate([batch[place] for place in places]), strict=True)
        return [outputs[place] for place in range(len(batch))]

    def _generate(self, batch: Sequence[Request]) -> list[Output]:
        self.timesteps.clear()
        self.rows.clear()
        shortened = self.networks.values() if batch[0].sample.index == WARM_UP_INDEX else ()
        with self.watch.stage("denoising"), abridged(shortened, self.watch.now) as networks:
            pixels = self.call(batch)
        stages = self.watch.collect(len(batch))
        stages["denoising"] += sum(network.saved_s() for network in networks) / len(batch)
        skipped_s = sum(network.skipped_s() for network in networks) / len(batch)
        timesteps = [torch.as_tensor(timestep).flatten()[0] for timestep in self.timesteps]
        work = Work(
            timesteps=[round(one) for one in torch.stack(timesteps).tolist()] if timesteps else None,
            passes=self.passes(len(batch)),
        )
        outputs = []
        for one in pixels:
            # The cast would turn NaN into black without a word. One NaN makes the maximum NaN.
            problem = None if one.max().isfinite() else "holds NaN: try a wider --dtype"
            data = self.family.quantise(one.float()).movedim(-3, -1).contiguous().cpu().numpy()
            outputs.append(Output(data, problem, stages_s=stages, work=work, skipped_s=skipped_s))
        return outputs


class Abridged:
    """Leaves most of a network's passes out of a warm-up, which still builds every kernel that a sample needs.

    The schedule is the real one, so each expert is reached, and the scheduler takes every kind of step. But the
    network computes only its first passes, and any whose inputs are laid out anew. The others repeat its last output.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.passes = 0
        self.seconds: list[float] = []
        self.outputs: dict[Hashable, Any] = {}

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.passes += 1
        kind = layouts((args, kwargs))
        if kind not in self.outputs or len(self.seconds) < MIN_PASSES:
            began = self.clock()
            self.outputs[kind] = forward(*args, **kwargs)
            self.seconds.append(self.clock() - began)
        return self.outputs[kind]

    def skipped_s(self) -> float:
        """Return how long the passes that were left out would have taken."""
        return (self.passes - len(self.seconds)) * min(self.seconds, default=0)

    def saved_s(self) -> float:
        """Return how much longer all the passes would have taken, at the speed of the quickest."""
        return self.passes * min(self.seconds, default=0) - sum(self.seconds)


@contextmanager
def abridged(networks: Iterable[Any], clock: Callable[[], float]) -> Iterator[list[Abridged]]:
    with ExitStack() as stack:
        wrappers = {network: Abridged(clock) for network in networks}
        for network, wrapper in wrappers.items():
            stack.enter_context(around_forward(network, wrapper))
        yield list(wrappers.values())


@contextmanager
def around_forward(module: Any, wrapper: Callable[..., Any]) -> Iterator[None]:
    """For a while, call `wrapper` with the module's forward function and its arguments. Its hooks still run."""
    forward, replaced = module.forward, "forward" in module.__dict__
    module.forward = wraps(forward)(lambda *args, **kwargs: wrapper(forward, *args, **kwargs))
    try:
        yield
    finally:
        if replaced:
            module.forward = forward
        else:
            del module.forward
