"""The BERT layers of Tag2Text. transformers' own cannot attend to features of another width."""

import torch
from torch import nn
from torch.nn import functional

WIDTH = 768
POSITIONS = 512
EPSILON = 1e-12

KeysValues = tuple[torch.Tensor, torch.Tensor]  # each [rows, heads, tokens, WIDTH / heads]


class Embeddings(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Embedding(POSITIONS, WIDTH)
        self.norm = nn.LayerNorm(WIDTH, EPSILON)

    def forward(self, tokens: torch.Tensor, start: int = 0) -> torch.Tensor:
        return self.norm(self.words(tokens) + self.positions.weight[start : start + tokens.shape[1]])


class Attention(nn.Module):
    """Keys and values are projected apart from the rest, so that the caller can keep them."""

    def __init__(self, source_width: int) -> None:
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH)
        self.key = nn.Linear(source_width, WIDTH)
        self.value = nn.Linear(source_width, WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH, EPSILON)

    def project(self, source: torch.Tensor, heads: int) -> KeysValues:
        return _split(self.key(source), heads), _split(self.value(source), heads)

    def forward(
        self, states: torch.Tensor, memory: KeysValues, visible: torch.Tensor | None = None
    ) -> torch.Tensor:
        queries = _split(self.query(states), memory[0].shape[1])
        mixed = functional.scaled_dot_product_attention(queries, *memory, attn_mask=visible)
        return self.norm(self.out(mixed.transpose(1, 2).flatten(2)) + states)


class Layer(nn.Module):
    def __init__(self, source_width: int) -> None:
        super().__init__()
        self.own = Attention(WIDTH)
        self.cross = Attention(source_width)
        self.widen = nn.Linear(WIDTH, 4 * WIDTH)
        self.narrow = nn.Linear(4 * WIDTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH, EPSILON)

    def forward(self, states: torch.Tensor, source: KeysValues) -> torch.Tensor:
        """All of the layer that comes after `own`, the attention of the tokens to each other."""
        states = self.cross(states, source)
        return self.norm(self.narrow(functional.gelu(self.widen(states))) + states)


def _split(states: torch.Tensor, heads: int) -> torch.Tensor:
    return states.unflatten(2, (heads, -1)).transpose(1, 2)
