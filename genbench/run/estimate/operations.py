"""The tensor operations of a pass: recorded at full size on the meta device, and cut to fewer tokens."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

META = torch.device("meta")
ATTENTION = "scaled_dot_product_attention"
CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
PRODUCTS = ("linear", "matmul", "__matmul__", "mm", "bmm")
RESHAPES = ("reshape", "flatten")  # they copy when they cannot make a view
FLOPS_PER_BYTE = 30  # a rough exchange rate, so that arithmetic and copying can share one time budget
MIN_VALUES = 2**19  # on fewer, the call itself and the caches decide the time
MIN_LENGTH = 16
MIN_ROWS = 256  # of a matrix product: on fewer, reading the weights decides the time


@dataclass(frozen=True)
class Operand:
    """A tensor without its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    weight: bool
    on_host: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Operand":
        weight = isinstance(tensor, torch.nn.Parameter)
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, weight, not tensor.is_meta)

    @property
    def values(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """The values of the memory that it views."""
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return reach + 1 if self.values else 0

    def cut(self, axis: int, old: int, new: int) -> "Operand":
        """With a shorter axis, counted from the end, in the same memory layout."""
        if self.weight or len(self.shape) < -axis or self.shape[axis] != old:
            return self
        shape, step = list(self.shape), self.strides[axis]
        shape[axis] = new
        strides = tuple(-(-stride * new // old) if stride > step > 0 else stride for stride in self.strides)
        return replace(self, shape=tuple(shape), strides=strides)


Values = Callable[[int, torch.dtype, torch.device], torch.Tensor]  # that many, in a flat tensor


def _no_values(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty(count, dtype=dtype, device=device)


@dataclass(frozen=True, eq=False)
class Operation:
    function: Callable[..., Any]
    arguments: Any  # args and kwargs, with Operands for tensors
    result: Operand

    @property
    def name(self) -> str:
        return self.function.__name__

    @cached_property
    def operands(self) -> list[Operand]:
        return [leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, Operand)]

    @property
    def flops(self) -> int:
        """Of matrix arithmetic, a multiply and an add counted as two."""
        shapes = [operand.shape for operand in self.operands]
        if self.name == ATTENTION:
            query, key, value = shapes[:3]
            return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
        if self.name in CONVOLUTIONS:
            return 2 * self.result.values * math.prod(shapes[1][1:])
        return 2 * self.result.values * shapes[0][-1] if self.name in PRODUCTS else 0

    @property
    def bytes(self) -> int:
        return sum(operand.values * operand.dtype.itemsize for operand in (*self.operands, self.result))

    @property
    def work(self) -> int:
        """What its time is in proportion to: the square of the tokens for self-attention, else the tokens."""
        return self.flops or FLOPS_PER_BYTE * self.bytes

    def bind(self, device: torch.device, values: Values = _no_values) -> Callable[[], Any]:
        def make(leaf: Any) -> Any:
            if isinstance(leaf, Operand):
                flat = values(leaf.span, leaf.dtype, torch.device("cpu") if leaf.on_host else device)
                return flat.as_strided(leaf.shape, leaf.strides)
            return device if isinstance(leaf, torch.device) and leaf == META else leaf

        args, kwargs = tree_map(make, self.arguments)
        return lambda: self.function(*args, **kwargs)

    def sizes(self) -> Iterator[tuple[float, "Operation"]]:
        """Itself, then on half as many tokens again and again. Each with its share of the tokens."""
        yield 1.0, self
        inputs = [operand for operand in self.operands if not operand.weight]
        if not inputs:
            return
        lead = max(inputs, key=lambda operand: operand.values)
        least = MIN_ROWS if self.name in (*PRODUCTS, ATTENTION) else MIN_LENGTH
        # The tokens lie along the longest axis that the operation lets us shorten. A convolution is made
        # narrower, because torch picks its CPU kernel by the other axes.
        by_length = sorted(range(-len(lead.shape), -1), key=lambda axis: -lead.shape[axis])
        for axis in [-1] if self.name in CONVOLUTIONS else [-2] if self.name == ATTENTION else by_length:
            old, values = lead.shape[axis], max(lead.values, self.result.values)
            new = old // 2
            while new >= least and values * new / old >= MIN_VALUES:
                if not (smaller := self._cut(axis, old, new)):
                    break
                yield new / old, smaller
                new //= 2
            if new != old // 2:
                return

    def _cut(self, axis: int, old: int, new: int) -> "Operation | None":
        arguments = tree_map_only(Operand, lambda operand: operand.cut(axis, old, new), self.arguments)
        smaller = replace(self, arguments=arguments)
        try:
            result = smaller.bind(META)()
        except (RuntimeError, ValueError, AssertionError):  # the weights fix that axis
            return None
        return replace(smaller, result=smaller.operands[0] if result is None else Operand.of(result))


class Recorder(TorchFunctionMode):
    """Counts the distinct operations that compute or copy something. Views cost nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: dict[Operation, int] = {}
        self._known: dict[tuple[Any, str], Operation] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        written = args[0] if name == "__setitem__" else result
        if not isinstance(written, torch.Tensor) or "empty" in name:
            return result
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if not any(tensor.device == written.device for tensor in tensors):
            return result
        in_place = name in ("__setitem__", "__iadd__", "__imul__") or (name[-1:] == "_" != name[0])
        if not in_place and any(written.untyped_storage() is tensor.untyped_storage() for tensor in tensors):
            return result
        if name in RESHAPES:  # without the sizes that they name, they can be cut
            function, args, kwargs = torch.clone, args[:1], {"memory_format": torch.contiguous_format}
        arguments = tree_map_only(torch.Tensor, Operand.of, (args, kwargs))
        new = Operation(function, arguments, Operand.of(written))
        operation = self._known.setdefault((function, repr(arguments)), new)
        self.counts[operation] = self.counts.get(operation, 0) + 1
        return result


def record(call: Callable[[], Any]) -> dict[Operation, int]:
    with torch.no_grad(), Recorder() as recorder:
        call()
    return recorder.counts
