"""Networks and inputs of the real shapes, on the meta device or on a real one, in little memory."""

import math
from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from functools import cache
from typing import Any

import torch
from accelerate import init_empty_weights

from genbench import seeded

POOL_BYTES = 500e6  # more than any cache holds, so that shared weights are still read from memory
BLOCK_VALUES = 262_139  # a prime, so that rows differ however wide they are


@cache
def _block(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return seeded.uniform("estimate", [BLOCK_VALUES]).to(device, dtype)


def values(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Noise, because a chip that multiplies zeros runs cooler and faster. Integers are 0, a valid index."""
    if device.type == "meta":
        return torch.empty(count, dtype=dtype, device=device)
    if not dtype.is_floating_point:
        return torch.full([count], dtype == torch.bool, dtype=dtype, device=device)
    block = _block(dtype, device)
    return block[:count].clone() if count <= len(block) else block.repeat(-(-count // len(block)))[:count]


class StandIns:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def tensor(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return values(math.prod(shape), dtype, self.device).view(tuple(shape))

    def network(
        self,
        construct: Callable[[], Any],
        dtype: Callable[[str], torch.dtype],
        gains: dict[str, float] | None = None,
    ) -> Any:
        """With every layer. Past POOL_BYTES, parameters of one shape take turns with those already made."""
        with init_empty_weights():
            network = construct()
        pool: dict[Any, list[torch.nn.Parameter]] = {}
        held = 0
        for name, empty in list(network.named_parameters(remove_duplicate=False)):
            gain = math.prod(factor for pattern, factor in (gains or {}).items() if fnmatch(name, pattern))
            matrix = empty.ndim > 1 and not name.endswith("gamma")
            alike = pool.setdefault((empty.shape, dtype(name), gain), []) if matrix else []
            if alike and held > POOL_BYTES:
                parameter = alike.pop(0)
            else:
                tensor = self.tensor(empty.shape, dtype(name))
                if self.device.type != "meta" and matrix:  # as in seeded.weight, which is slower
                    tensor.mul_(gain / math.sqrt(math.prod(empty.shape[1:])))
                elif self.device.type != "meta":
                    tensor.fill_(0 if name.endswith("bias") else 1)
                parameter = torch.nn.Parameter(tensor, requires_grad=False)
                held += tensor.nbytes
            alike.append(parameter)
            owner, _, attribute = name.rpartition(".")
            setattr(network.get_submodule(owner), attribute, parameter)
        return torch.nn.Module.to(network, self.device).eval()
