"""Beam search that picks the sequences which transformers 4.51.3, or 4.33.2, would.

The two differ, and MLCommons uses both, so the installed version's search cannot serve.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

BEAMS = 3
SHORTEST = 10  # tokens before the end token, the prompt's included
LONGEST = 30  # tokens in all

# Given each row's new tokens, [rows, count], and the row of the previous call that each one continues,
# the logits of the next token, [rows, vocabulary]. An item's beams are BEAMS rows in a run.
Step = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class _Beam:
    tokens: list[int]
    log_probability: float
    parent: int  # a row


@dataclass
class _Item:
    running: list[_Beam]
    finished: list[tuple[float, list[int]]] = field(default_factory=list)  # the best first
    settled: bool = False  # no running beam looks likely to beat the finished ones

    def finish(self, beam: _Beam, length: int) -> None:
        self.finished.append((beam.log_probability / length, beam.tokens))
        self.finished.sort(key=lambda entry: -entry[0])
        del self.finished[BEAMS:]

    def settle(self, hope: float) -> None:
        self.settled = len(self.finished) == BEAMS and self.finished[-1][0] >= hope


def search(step: Step, items: int, prompt: Sequence[int], end: int, legacy: bool) -> list[list[int]]:
    """The best sequence of each item, prompt included.

    4.33.2 (`legacy`) divides a score by the tokens before the end token, and leaves an item alone once it
    has settled. 4.51.3 divides by the tokens after the prompt, and goes on until all are settled at once.
    """
    # The beams start alike, so only the first may be continued.
    batch = [
        _Item([_Beam(list(prompt), -1e9 if beam else 0, item * BEAMS + beam) for beam in range(BEAMS)])
        for item in range(items)
    ]
    for length in range(len(prompt) + 1, LONGEST + 1):  # with the token that is about to be chosen
        beams = [beam for item in batch for beam in item.running]
        fresh = [beam.tokens if length == len(prompt) + 1 else beam.tokens[-1:] for beam in beams]
        scores = step(torch.tensor(fresh), torch.tensor([beam.parent for beam in beams])).log_softmax(dim=1)
        if length <= SHORTEST:
            scores[:, end] = -math.inf
        scores += scores.new_tensor([beam.log_probability for beam in beams])[:, None]
        best = scores.view(items, -1).topk(2 * BEAMS)  # so that BEAMS are left even if each beam ends
        for number, item in enumerate(batch):
            if legacy and item.settled:
                continue
            candidates = []
            for score, place in zip(best.values[number].tolist(), best.indices[number].tolist(), strict=True):
                row, token = divmod(number * BEAMS * scores.shape[1] + place, scores.shape[1])
                candidates.append(_Beam([*beams[row].tokens, token], score, row))
            item.running = [beam for beam in candidates if beam.tokens[-1] != end][:BEAMS]
            if legacy:
                _conclude_as_4_33(item, candidates, end, length)
            else:
                _conclude_as_4_51(item, candidates, end, length, len(prompt))
        if all(item.settled for item in batch):
            break
    return [item.finished[0][1] for item in batch]


def _conclude_as_4_33(item: _Item, candidates: Sequence[_Beam], end: int, length: int) -> None:
    for beam in candidates[:BEAMS]:
        if beam.tokens[-1] == end:
            item.finish(beam, length - 1)
    item.settle(candidates[0].log_probability / length)
    if length == LONGEST and not item.settled:
        for beam in item.running:
            item.finish(beam, length)


def _conclude_as_4_51(item: _Item, candidates: Sequence[_Beam], end: int, length: int, prompt: int) -> None:
    for beam in candidates[:BEAMS]:
        if beam.tokens[-1] == end or length == LONGEST:
            item.finish(beam, length - prompt)
    item.settle(item.running[0].log_probability / (length - prompt))
