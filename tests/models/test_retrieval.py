import json

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from genbench import models
from genbench.core.errors import InputError
from genbench.core.records import Generation, Sample, Settings
from genbench.models import listing
from genbench.models.base import Placement, Request
from genbench.models.retrieval.engine import chunks
from genbench.models.retrieval.family import Retriever
from genbench.tasks import retrieve

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "query", "passage", ":", *"abcdefgh"]
DOCUMENTS = {"short": "a b", "long": "c d e f g h c d", "other": "h g"}


def save(folder, kind=transformers.BertModel, pooling=None, steps=("Transformer", "Pooling"), prompts=None):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(
        vocab_size=len(WORDS), max_position_embeddings=32, num_labels=1, initializer_range=0.5, **sizes
    )
    (network := kind(config).eval()).save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(WORDS)}).save_pretrained(folder)
    (folder / "1_Pooling").mkdir()
    contents = {
        "modules.json": [{"type": f"st.{one}", "path": "1_Pooling" * (one == "Pooling")} for one in steps],
        "1_Pooling/config.json": pooling or {"pooling_mode_mean_tokens": True},
        "config_sentence_transformers.json": {"prompts": prompts or {}},
    }
    for name, content in contents.items():
        (folder / name).write_text(json.dumps(content))
    return network


def family(folder, **generation):
    generation = Generation(**{"top_k": 2, "chunk_size": 100} | generation)
    return models.create(
        Settings(workload="retrieve", family="retrieval", model=str(folder), generation=generation)
    )


def search(engine, *questions):
    outputs = engine.generate([Request(Sample(index=0, inputs={"prompt": one})) for one in questions])
    return [[name for name, _ in retrieve.passages(output.data)] for output in outputs]


@given(st.text("ab .\n\u3002", max_size=300), st.integers(4, 60))
def test_chunks_fit_and_lose_nothing(text, size):
    found = list(chunks(text, size))
    assert all(0 < len(one) <= size for one in found)
    assert "".join("".join(found).split()) == "".join(text.split())


def test_a_chunk_ends_at_the_best_break():
    assert list(chunks("One two three.\nFour five. Six seven eight nine", 28)) == [
        "One two three.",
        "Four five. Six seven eight",
        "nine",
    ]


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, lambda states: states.mean(0)),
        ({"pooling_mode_cls_token": True}, lambda states: states[0]),
        ({"pooling_mode_max_tokens": True}, lambda states: states.amax(0)),
        ({"pooling_mode": "lasttoken"}, lambda states: states[-1]),
    ],
)
def test_a_padded_batch_is_pooled_as_the_model_says(tmp_path, pooling, pool):
    network = save(tmp_path, pooling=pooling)
    texts = list(DOCUMENTS.values())
    alone = [torch.tensor([[2, *map(WORDS.index, text.split()), 3]]) for text in texts]
    with torch.no_grad():
        expected = torch.stack([pool(network(ids).last_hidden_state[0]) for ids in alone])
    found = family(tmp_path).load(Placement("cpu")).embed("", texts)
    np.testing.assert_allclose(found, torch.nn.functional.normalize(expected), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "prompts", "given", "prefixes"),
    [
        ("multilingual-e5-base", None, {}, ("query: ", "passage: ")),
        ("e5-large-instruct", None, {}, (None, None)),
        ("other", {"query": "Q ", "document": "D "}, {"query_prefix": ""}, ("", "D ")),
    ],
)
def test_prefixes_are_the_users_or_the_models_own(tmp_path, name, prompts, given, prefixes):
    save(tmp_path / name, prompts=prompts)
    assert family(tmp_path / name, **given).prefixes == prefixes


@pytest.mark.parametrize(
    "model",
    [{"steps": ("Transformer", "Pooling", "Dense")}, {"pooling": {"pooling_mode_weightedmean_tokens": True}}],
)
def test_a_model_that_would_be_computed_wrongly_is_refused(tmp_path, model):
    save(tmp_path, **model)
    with pytest.raises(InputError):
        Retriever.recognise(listing.read(str(tmp_path)), "reference")


@pytest.mark.parametrize("index", ["flat", "hnsw"])
def test_a_text_finds_itself_and_a_passage_that_is_cut_short_is_reported(tmp_path, index):
    save(tmp_path)
    engine = family(tmp_path, index=index, top_k=9).load(Placement("cpu"))
    ingested = engine.ingest(DOCUMENTS | {"endless": "a " * 40})
    assert (ingested.passages, len(ingested.warnings)) == (4, 1)
    found = search(engine, *DOCUMENTS.values())
    assert [(row[0], len(row)) for row in found] == [(name, 4) for name in DOCUMENTS]


def test_the_reranker_decides_the_order(tmp_path):
    save(tmp_path / "embedder")
    judge = save(tmp_path / "judge", transformers.BertForSequenceClassification)
    engine = family(tmp_path / "embedder", reranker=str(tmp_path / "judge")).load(Placement("cpu"))
    engine.ingest(DOCUMENTS)

    def best(question):
        inputs = {
            name: engine.reranker.tokenizer(question, text, return_tensors="pt")
            for name, text in DOCUMENTS.items()
        }
        return sorted(inputs, key=lambda name: -judge(**inputs[name]).logits.item())[:2]

    assert search(engine, "a", "h g") == [best("a"), best("h g")]
    with pytest.raises(InputError):
        family(tmp_path / "embedder", reranker=str(tmp_path / "embedder")).prepare()
