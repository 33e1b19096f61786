"""Linear layers for a CPU: weights laid out once for oneDNN, which also applies the activation.

These are the operators that Inductor's freezing emits. Calling them directly needs no compiler.
"""

import torch
from diffusers.models.activations import GEGLU, GELU
from torch import Tensor, nn

USUAL_ROWS = 256  # a hint for the layout; any number works


def lay_out(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, USUAL_ROWS)


def linear(
    states: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none", variant: str = ""
) -> Tensor:
    """The weight may be laid out or plain."""
    return torch.ops.mkldnn._linear_pointwise(states, weight, bias, activation, (), variant)


class Linear(nn.Module):
    def __init__(
        self, weight: Tensor, bias: Tensor | None, activation: str = "none", variant: str = ""
    ) -> None:
        super().__init__()
        self.packed = lay_out(weight.detach())
        self.bias = None if bias is None else bias.detach().clone()
        self.activation = (activation, variant)

    def forward(self, states: Tensor) -> Tensor:
        return linear(states, self.packed, self.bias, *self.activation)


class Gated(nn.Module):
    def __init__(self, both: nn.Linear) -> None:
        super().__init__()
        weights, biases = both.weight.chunk(2), [None, None] if both.bias is None else both.bias.chunk(2)
        self.value, self.gate = Linear(weights[0], biases[0]), Linear(weights[1], biases[1], "gelu", "none")

    def forward(self, states: Tensor) -> Tensor:
        return self.value(states).mul_(self.gate(states))


def install(module: nn.Module) -> None:
    for name, child in list(module.named_children()):
        if isinstance(child, GELU):
            setattr(module, name, Linear(child.proj.weight, child.proj.bias, "gelu", child.approximate))
        elif isinstance(child, GEGLU):
            setattr(module, name, Gated(child.proj))
        elif isinstance(child, nn.Linear):
            setattr(module, name, Linear(child.weight, child.bias))
        else:
            install(child)
