"""Retrieval with any embedding model that is saved for sentence-transformers."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from genbench.core.errors import InputError
from genbench.core.records import AssetRecord, Profile, Sample
from genbench.models import files, profiles
from genbench.models.base import Engine, Family, Placement
from genbench.models.listing import Files, Listing

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
RERANKER_REVISION = "233902d25c440f23af6f7d6e94d2946bac0bee0a"
PATTERNS = (
    "*config*.json",
    "modules.json",
    "*token*.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "model*.safetensors*",
)
FILES = Files("config.json", PATTERNS, ("",), unread=("onnx/*", "openvino/*"))
PROMPTS = "config_sentence_transformers.json"
# Each way of pooling, by its flag in the older form of the configuration.
POOLINGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "lasttoken": "lasttoken"}
OWN_ENGINE = "Load it in an --engine of your own: see docs/retrieve.md."


class Retriever(Family):
    @classmethod
    def recognise(cls, model: Listing, engine: str) -> Profile | None:
        if "modules.json" not in model.sizes:
            return None
        _pooling(model)
        return profiles.load("retrieve", "mini")

    def model_files(self) -> Files:
        return FILES

    @cached_property
    def reranker(self) -> files.Model | None:
        if not (name := self.generation.reranker or (self.generation.rerank and RERANKER)):
            return None
        try:
            revision = RERANKER_REVISION if name == RERANKER else None
            model = files.obtain(self.settings.replace(model=name, revision=revision), FILES)
        except InputError as error:
            raise InputError(str(error).replace("--model", "--reranker")) from error
        config = model.config("config.json")
        saved = str(config.get("architectures"))
        if "ForSequenceClassification" not in saved or len(config.get("id2label", ())) != 1:
            raise InputError(f"{name} is no cross-encoder that gives one score. Name one such as {RERANKER}.")
        _network_class(config, name, "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING")
        return model

    @cached_property
    def prefixes(self) -> tuple[str | None, str | None]:
        """Those of a question and of a passage: the user's, else the model's own. None: it states none."""
        prompts = Listing.of_folder(self.model.folder).config(PROMPTS).get("prompts") or {}
        passage = next(filter(None, map(prompts.get, ("document", "passage", "corpus"))), None)
        own = prompts.get("query") or None, passage
        # E5 was trained with these, and only its model card says so.
        if not any(own) and re.search(r"(?i)\be5-(small|base|large)(?!-instruct)", self.settings.model_name):
            own = "query: ", "passage: "
        given = self.generation.query_prefix, self.generation.passage_prefix
        return (own[0] if given[0] is None else given[0]), (own[1] if given[1] is None else given[1])

    def check(self) -> None:
        if self.settings.engine != "reference" or not self.settings.model:
            raise InputError(
                "Retrieval has no other built-in engine, and no random weights. Leave that option out."
            )

    def prepare(self) -> dict[str, AssetRecord]:
        self.check()
        return super().prepare() | ({"model reranker": self.reranker.record} if self.reranker else {})

    def remarks(self, samples: Sequence[Sample]) -> list[str]:
        unstated = (
            f"{self.settings.model_name} states no prefixes, so none are used. If its model card names any, give "
            "--query-prefix and --passage-prefix."
        )
        return super().remarks(samples) + [unstated] * (self.prefixes == (None, None))

    def load(self, placement: Placement) -> Engine:
        from genbench.models.retrieval.engine import Embedder, Network, SearchEngine

        def network(model: files.Model, mapping: str, **options: Any) -> Network:
            kind = _network_class(model.config("config.json"), str(model.folder), mapping)
            return Network(kind, model, self.settings.dtype, placement.device, **options)

        model = Listing.of_folder(self.model.folder)
        own = model.config("sentence_bert_config.json")
        encoder = network(
            self.model,
            "MODEL_MAPPING",
            max_tokens=own.get("max_seq_length"),
            lower=own.get("do_lower_case", False),
        )
        normalised = model.config(PROMPTS).get("similarity_fn_name") != "dot" or "Normalize" in _modules(
            model
        )
        embedder = Embedder(encoder, _pooling(model), normalised, *(prefix or "" for prefix in self.prefixes))
        reranker = (
            network(self.reranker, "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING") if self.reranker else None
        )
        return SearchEngine(embedder, reranker, self.generation, placement.device)


def _modules(model: Listing) -> dict[str, str]:
    """Return the folder of each of the model's steps, by its class in sentence-transformers."""
    model.fetch(["modules.json"])
    try:
        steps = json.loads((model.folder / "modules.json").read_bytes())
        return {step["type"].rpartition(".")[2]: step["path"] for step in steps}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"The modules.json of {model.name} is damaged. Fetch the model again.") from error


def _pooling(model: Listing) -> str:
    """Return how the model makes one vector of its tokens', or raise InputError if genbench cannot do the same."""
    steps = _modules(model)
    if steps.keys() - {"Normalize"} != {"Transformer", "Pooling"} or steps["Transformer"]:
        raise InputError(
            f"{model.name} is made of {', '.join(steps)}, which genbench cannot run. {OWN_ENGINE}"
        )
    _network_class(model.config("config.json"), model.name, "MODEL_MAPPING")
    config = model.config(f"{steps['Pooling']}/config.json")
    flags = [
        name.removeprefix("pooling_mode_") for name, on in config.items() if on is True and "mode_" in name
    ]
    stated = config.get("pooling_mode") or [POOLINGS.get(name, name) for name in flags]
    pooling = stated if isinstance(stated, str) else " and ".join(stated)
    if pooling not in POOLINGS.values() or not config.get("include_prompt", True):
        raise InputError(
            f"{model.name} pools its tokens in a way that genbench does not ({pooling}). {OWN_ENGINE}"
        )
    return pooling


def _network_class(config: dict[str, Any], name: str, mapping: str) -> Any:
    import transformers

    kind, table = config.get("model_type"), getattr(transformers, mapping)
    # With code of its own, a model may differ from the library's class of the same name.
    is_stock = (
        kind in transformers.CONFIG_MAPPING
        and "auto_map" not in config
        and not config.get("is_encoder_decoder")
    )
    if not is_stock or transformers.CONFIG_MAPPING[kind] not in table:
        raise InputError(f"{name} needs code or an architecture that genbench does not run. {OWN_ENGINE}")
    return table[transformers.CONFIG_MAPPING[kind]]
