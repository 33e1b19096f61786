"""Chunks, embeds and indexes documents, and then searches and reranks."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import faiss
import numpy as np
import torch
from torch import Tensor

from genbench.core import progress
from genbench.core.errors import InputError
from genbench.core.names import Dtype
from genbench.core.records import Generation
from genbench.models import files
from genbench.models.base import BatchEngine, Ingested, Output, Request, Stopwatch
from genbench.models.dtypes import TORCH_DTYPES
from genbench.models.kernels import networks
from genbench.tasks import retrieve

# Where a passage may end, the best first: at a paragraph, a line, a sentence or a word.
BREAKS = [re.compile(pattern) for pattern in (r"\n\n", r"\n", r"[.!?]\s|[\u3002\uff01\uff1f]", r"\s")]
BATCH_TEXTS = 32
CANDIDATES = 4  # that the reranker reads for each passage that is returned
HNSW_LINKS, HNSW_BUILD_DEPTH, HNSW_SEARCH_DEPTH = 32, 200, 100  # those of MLPerf's e2e-rag
USUAL_TOKENS = 512  # for a model that states no limit


def chunks(text: str, size: int) -> Iterator[str]:
    """Yield passages of at most `size` characters, each ended at the best break in its second half."""
    start = 0
    while start < len(text):
        end = start + size
        if end < len(text):
            found = (
                [one.end() for one in pattern.finditer(text, start + size // 2, end)] for pattern in BREAKS
            )
            end = next(filter(None, found), [end])[-1]
        if passage := text[start:end].strip():
            yield passage
        start = end


class Network:
    """A network with its tokenizer, which reads any number of texts, or of pairs of them."""

    def __init__(
        self,
        kind: Any,
        model: files.Model,
        dtype: Dtype,
        device: torch.device,
        max_tokens: int | None = None,
        lower: bool = False,
    ) -> None:
        # BERT's own pooler is not used, and embedding models are often saved without it.
        unused = (
            {"add_pooling_layer": False} if "add_pooling_layer" in inspect.signature(kind).parameters else {}
        )
        self.network = networks.load(
            kind, model.folder, dtype=TORCH_DTYPES[dtype], variant=model.variant(""), **unused
        )
        self.network.to(device).eval()
        self.tokenizer, self.device, self.lower = networks.load_tokenizer(model.folder), device, lower
        positions = getattr(self.network.config, "max_position_embeddings", USUAL_TOKENS)
        self.max_tokens = max_tokens or min(self.tokenizer.model_max_length, positions)
        self.truncated = 0  # of the texts so far, those that filled the limit

    @torch.inference_mode()
    def __call__(
        self,
        texts: Sequence[Any],
        reduce: Callable[[Any, Tensor], Tensor],
        advance: progress.Advance = lambda amount: None,
    ) -> np.ndarray:
        """Return what `reduce` makes of each text's output and mask. Texts of like length share a batch."""
        order = sorted(range(len(texts)), key=lambda place: -len("".join(texts[place])))
        rows = []
        for start in range(0, len(order), BATCH_TEXTS):
            batch = [
                texts[place].lower() if self.lower else texts[place]
                for place in order[start : start + BATCH_TEXTS]
            ]
            inputs = self.tokenizer(
                batch, padding=True, truncation=True, max_length=self.max_tokens, return_tensors="pt"
            )
            self.truncated += int((inputs["attention_mask"].sum(1) == self.max_tokens).sum())
            inputs = inputs.to(self.device)
            rows.append(reduce(self.network(**inputs), inputs["attention_mask"]).float().cpu().numpy())
            advance(len(batch))
        if not np.isfinite(values := np.concatenate(rows)).all():
            raise InputError(f"The model's outputs are not finite in {self.network.dtype}. Use --dtype fp32.")
        return values[np.argsort(order)]


@dataclass(frozen=True)
class Embedder:
    network: Network
    pooling: str
    normalised: bool
    query_prefix: str
    passage_prefix: str

    def __call__(self, prefix: str, texts: Sequence[str], *advance: progress.Advance) -> np.ndarray:
        return self.network([prefix + text for text in texts], self._pooled, *advance)

    def _pooled(self, output: Any, mask: Tensor) -> Tensor:
        states, padding = output.last_hidden_state.float(), mask[..., None] == 0
        if self.pooling == "mean":
            vectors = states.masked_fill(padding, 0).sum(1) / mask.sum(1, keepdim=True)
        elif self.pooling == "max":
            vectors = states.masked_fill(padding, -torch.inf).amax(1)
        else:  # the first or the last true token, on whichever side the padding is
            places = (mask if self.pooling == "cls" else mask.cumsum(1)).argmax(1)
            vectors = states[torch.arange(len(states), device=states.device), places]
        return torch.nn.functional.normalize(vectors) if self.normalised else vectors


class SearchEngine(BatchEngine):
    def __init__(
        self, embed: Embedder, reranker: Network | None, generation: Generation, device: torch.device
    ) -> None:
        super().__init__()
        self.embed, self.reranker, self.generation, self.watch = (
            embed,
            reranker,
            generation,
            Stopwatch(device),
        )
        self.passages: list[retrieve.Passage] = []
        faiss.omp_set_num_threads(torch.get_num_threads())
        width = embed(
            "", ["The first call builds the kernels, which ingestion should not be timed with."]
        ).shape[1]
        if generation.index == "hnsw":
            graph = faiss.IndexHNSWFlat(width, HNSW_LINKS, faiss.METRIC_INNER_PRODUCT)
            graph.hnsw.efConstruction, graph.hnsw.efSearch = HNSW_BUILD_DEPTH, HNSW_SEARCH_DEPTH
            self.index: faiss.Index = graph
        else:
            self.index = faiss.IndexFlatIP(width)

    def ingest(self, documents: Mapping[str, str]) -> Ingested:
        size, network = self.generation.chunk_size or 0, self.embed.network
        with self.watch.stage("chunk"):
            self.passages = [(name, one) for name, text in documents.items() for one in chunks(text, size)]
        network.truncated = 0
        with (
            progress.task("Embedding the documents", len(self.passages)) as advance,
            self.watch.stage("embed"),
        ):
            vectors = self.embed(self.embed.passage_prefix, [text for _, text in self.passages], advance)
        with self.watch.stage("index"):
            self.index.add(vectors)
        warning = (
            f"{network.truncated:,} of {len(self.passages):,} passages fill the model's {network.max_tokens} tokens, "
            "and what follows those cannot be found. Lower --chunk-size."
        )
        return Ingested(len(self.passages), self.watch.collect(1), [warning] * bool(network.truncated))

    def generate(self, batch: Sequence[Request]) -> list[Output]:
        questions, count = [request.sample.prompt for request in batch], self.generation.top_k or 1
        with self.watch.stage("embed"):
            vectors = self.embed(self.embed.query_prefix, questions)
        with self.watch.stage("search"):
            _, places = self.index.search(vectors, count * (CANDIDATES if self.reranker else 1))
            found = [[self.passages[place] for place in row if place >= 0] for row in places]
        if self.reranker:
            with self.watch.stage("rerank"):
                pairs = [
                    (asked, text) for asked, row in zip(questions, found, strict=True) for _, text in row
                ]
                scores = self.reranker(pairs, lambda output, mask: output.logits[:, 0])
                each = np.split(scores, np.cumsum([len(row) for row in found])[:-1])
                found = [
                    [row[place] for place in np.argsort(-own, kind="stable")[:count]]
                    for row, own in zip(found, each, strict=True)
                ]
        stages_s = self.watch.collect(len(batch))
        return [Output(retrieve.as_text(row), stages_s=stages_s) for row in found]
