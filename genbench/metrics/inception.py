"""The Inception network of pytorch-fid: torchvision's, pooling as TensorFlow's 2015 graph does."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from genbench.metrics import weights

Pool = Callable[[torch.Tensor], torch.Tensor]

_AVERAGE: Pool = partial(functional.avg_pool2d, kernel_size=3, stride=1, padding=1, count_include_pad=False)
_MAXIMUM: Pool = partial(functional.max_pool2d, kernel_size=3, stride=1, padding=1)
POOLS = {f"Mixed_{block}": _AVERAGE for block in ("5b", "5c", "5d", "6b", "6c", "6d", "6e", "7b")}
POOLS["Mixed_7c"] = _MAXIMUM


def load(path: Path) -> torch.nn.Module:
    """From [images, 3, 299, 299] in -1 to 1, to the 2,048 features before the classifier."""
    from torchvision.models import Inception3

    network = Inception3(aux_logits=False, init_weights=False)
    network.fc = torch.nn.Identity()
    for name, pool in POOLS.items():
        network.get_submodule(name).register_forward_hook(partial(_repool, pool))
    return weights.load_into(network, weights.load_state(path), path)


def _repool(pool: Pool, block: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
    """torchvision's blocks fix their pooling in `forward`, so that branch, the last channels, is redone."""
    branch = block.branch_pool(pool(inputs[0]))
    output[:, -branch.shape[1] :] = branch
