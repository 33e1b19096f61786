"""Text generation with any causal language model of transformers.

torch and transformers are imported only to run a model, as a client of a server needs neither.
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from genbench.core.errors import InputError, first_line
from genbench.core.records import AssetRecord, Needs, Profile, Sample
from genbench.models import listing, profiles
from genbench.models.base import Engine, Family, Placement, Request
from genbench.models.listing import Files, Listing

if TYPE_CHECKING:
    from genbench.models.llm.engine import Prompter

SMALL_PATTERNS = ("*config.json", "*token*.json", "vocab.json", "chat_template.*", "merges.txt", "*.model")
UNREAD = ("*/*",)  # such as original/ and onnx/
SMALL = Files("config.json", SMALL_PATTERNS, (), unread=UNREAD)
WHOLE = Files("config.json", (*SMALL_PATTERNS, "model*.safetensors*"), ("",), unread=UNREAD)
USUAL_PROMPT_TOKENS = 2048  # for which memory is planned. If the warm-up then runs out, the batch shrinks
ACTIVATIONS = 20  # values for each token while a prompt is read, in units of the model's width


class LanguageModel(Family):
    @classmethod
    def recognise(cls, model: Listing, engine: str) -> Profile | None:
        config = model.config("config.json")
        if not network_class(config):
            return None
        if "quantization_config" in config:
            raise InputError(
                f"{model.name} is quantised, which needs kernels that genbench does not load. Serve it with vLLM or "
                "SGLang and give --endpoint, or load it in an --engine of your own."
            )
        sizes = model.parameters(model.chosen(WHOLE))
        return profiles.load("text", "mini").replace(
            description=f"{model.label}, through transformers",
            needs=Needs(parameters=sizes, download_gb=model.download_gb(WHOLE)),
            dtype="fp16" if config.get("dtype", config.get("torch_dtype")) == "float16" else "bf16",
        )

    def model_files(self) -> Files:
        return WHOLE

    @cached_property
    def configuration(self) -> Path:
        return self.small_files(SMALL)

    @cached_property
    def kind(self) -> Any:
        if kind := network_class(listing.read_config(self.configuration / "config.json")):
            return kind
        raise InputError(f"{self.settings.model_name} is no causal language model of transformers. Name one.")

    @cached_property
    def config(self) -> Any:
        return self.kind.config_class.from_pretrained(self.configuration, local_files_only=True)

    @cached_property
    def prompter(self) -> "Prompter":
        from genbench.models.kernels import networks
        from genbench.models.llm.engine import Prompter

        tokenizer = networks.load_tokenizer(self.configuration)
        if self.generation.template == "chat" and not tokenizer.chat_template:
            raise InputError(f"{self.settings.model_name} has no chat template. Leave out --template chat.")
        return Prompter(tokenizer, bool(tokenizer.chat_template) and self.generation.template != "none")

    def check(self) -> None:
        if self.settings.engine != "reference":
            raise InputError(
                "genbench has no fast engine for text. Serve the model with vLLM, SGLang or llama.cpp, and give "
                "--endpoint."
            )
        if self.settings.tokenizer:
            raise InputError("--tokenizer is for a server or your own engine. Leave it out.")
        _ = self.configuration  # a model that needs a login says so before any set of inputs is downloaded

    def check_samples(self, samples: Sequence[Sample]) -> None:
        name, config = self.settings.model_name, self.config.get_text_config(decoder=True)
        context, limit = getattr(config, "max_position_embeddings", None), self.generation.max_tokens or 0
        for sample in samples:
            if not self.prompter.chat and sample.inputs.keys() & {"messages", "tools"}:
                raise InputError(
                    f"Sample {sample.index} is a chat, and {name} is run with no chat template. Use an "
                    "instruction-tuned model without --template none, or give plain prompts."
                )
            try:
                tokens = self.prompter(sample)
            except Exception as error:  # a template can raise anything
                raise InputError(
                    f"The chat template of {name} refuses sample {sample.index} ({first_line(error)}). Change that "
                    "sample, or the model."
                ) from error
            if max(tokens, default=0) >= config.vocab_size:
                raise InputError(
                    f"The token ids of sample {sample.index} are not {name}'s. Give prompts as text."
                )
            if context and len(tokens) + limit > context:
                raise InputError(
                    f"Sample {sample.index} has {len(tokens):,} tokens and may get {limit:,} more, but {name} holds "
                    f"{context:,}. Shorten it, or lower --max-tokens."
                )

    def remarks(self, samples: Sequence[Sample]) -> list[str]:
        if any("tools" in one.inputs for one in samples) and "tool" not in str(
            self.prompter.tokenizer.chat_template
        ):
            return [
                f"The chat template of {self.settings.model_name} has no tools, so the model is not shown them."
            ]
        return []

    def parameters(self) -> dict[str, int]:
        if not self.settings.model:
            return super().parameters()
        model = listing.read(self.settings.model, self.settings.revision)
        return model.parameters(model.chosen(WHOLE))

    def working_gb(self) -> float:
        """Return the size of one request's cache of keys and values, and of its activations."""
        config = self.config.get_text_config(decoder=True)
        width, heads = getattr(config, "hidden_size", 0), getattr(config, "num_attention_heads", 0) or 1
        head = getattr(config, "head_dim", None) or width // heads
        cached = (
            2
            * getattr(config, "num_hidden_layers", 0)
            * (getattr(config, "num_key_value_heads", 0) or heads)
            * head
        )
        tokens = USUAL_PROMPT_TOKENS + (self.generation.max_tokens or 0)
        return 2 * (cached * tokens + ACTIVATIONS * width * USUAL_PROMPT_TOKENS) / 1e9

    def prepare(self) -> dict[str, AssetRecord]:
        self.check()
        return super().prepare()

    def request(self, sample: Sample) -> Request:
        """A prompt with no chat template is tokenised before the clock starts, as in MLPerf."""
        if not self.settings.endpoint and not self.prompter.chat:
            sample = sample.with_inputs(token_ids=self.prompter(sample))
        return super().request(sample)

    def load(self, placement: Placement) -> Engine:
        from genbench.models.dtypes import TORCH_DTYPES
        from genbench.models.kernels import networks
        from genbench.models.llm.engine import TextEngine

        dtype, variant = TORCH_DTYPES[self.settings.dtype], self.model.variant("")
        network = networks.load(self.kind, self.model.folder, dtype=dtype, variant=variant)
        network.to(placement.device).eval()
        return TextEngine(network, self.prompter, self.generation.max_tokens or 1, not self.settings.model)


def network_class(config: dict[str, Any]) -> Any:
    """Return the class that continues a text with this model, or None if it was saved for another purpose."""
    import transformers
    from transformers.models.auto import modeling_auto

    name = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(str(config.get("model_type")))
    saved = str(next(iter(config.get("architectures") or ()), name))
    # A model that also sees images, such as Gemma 3, is saved under the name of the whole.
    sees = saved in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values()
    return (
        getattr(transformers, name)
        if name and (saved == name or sees or not hasattr(transformers, saved))
        else None
    )
