"""Speech to text with any CTC, transducer or sequence-to-sequence model of transformers."""

import inspect
import math
import statistics
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from babel.core import get_global
from torch import Tensor

from genbench.core.errors import InputError
from genbench.core.records import AssetRecord, Needs, Profile, Sample
from genbench.models import listing, profiles, speech
from genbench.models.asr.engine import Processor, Recogniser, audio_encoder
from genbench.models.base import Engine, Placement
from genbench.models.dtypes import TORCH_DTYPES
from genbench.models.kernels import networks
from genbench.models.kernels.tracing import Call, Tracer
from genbench.models.listing import Files, Listing
from genbench.models.speech import MLPERF_CLIP_S, SAMPLE_RATE, WINDOW_S, SpeechFamily

SMALL_PATTERNS = (
    *("*config.json", "*token*.json", "vocab.json", "tekken.json", "chat_template.*"),
    *("merges.txt", "*.model"),
)
SMALL = Files("config.json", SMALL_PATTERNS, ())
WHOLE = Files("config.json", (*SMALL_PATTERNS, "model*.safetensors*"), ("",))
MAX_TOKENS = 1024  # for a window, where the decoder has room for more: the wordiest scripts take about 900
PROMPT_ROOM = 16  # positions that a decoder's start tokens may take
WORKING_GB = 0.5  # for 30 s of audio; wav2vec2's first convolution alone writes 0.1 GB

TOKENS_PER_AUDIO_S = 3.3  # of English, in a vocabulary of word pieces


class Transformers(SpeechFamily):
    @classmethod
    def recognise(cls, model: Listing, engine: str) -> Profile | None:
        config = model.config("config.json")
        if not networks.recogniser(str(config.get("model_type"))):
            return None
        network_class(config, model.name)
        sizes = model.parameters(model.chosen(WHOLE))
        changes = {
            "description": f"{model.label}, through transformers",
            "needs": Needs(parameters=sizes, working_gb=WORKING_GB, download_gb=model.download_gb(WHOLE)),
            "licence": None,
            # A model that was trained in bf16 may overflow in fp16.
            "dtype": "bf16" if config.get("dtype", config.get("torch_dtype")) == "bfloat16" else "fp16",
        }
        return profiles.load("speech", "wav2vec2-base").model_copy(update=changes)

    def model_files(self) -> Files:
        return WHOLE

    @cached_property
    def configuration(self) -> Path:
        return self.small_files(SMALL)

    @cached_property
    def network(self) -> tuple[Any, networks.Recognition]:
        """Its class and its kind."""
        return network_class(
            listing.read_config(self.configuration / "config.json"), self.settings.model_name
        )

    @cached_property
    def config(self) -> Any:
        return self.network[0].config_class.from_pretrained(self.configuration, local_files_only=True)

    @cached_property
    def processor(self) -> Processor:
        name, language = self.settings.model_name, str(self.generation.language)
        return Processor(self.configuration, self.network[1], name, language)

    def check(self) -> None:
        if self.settings.engine != "reference":
            raise InputError(f"The {self.settings.engine} engine is for Whisper. Leave out --engine.")
        self.generate_options()

    def prepare(self) -> dict[str, AssetRecord]:
        self.check()
        return super().prepare()

    def generate_options(self) -> dict[str, Any]:
        """Return the arguments of `generate`, or raise InputError for a setting that the model would drop."""
        name, generation, kind = self.settings.model_name, self.generation, self.network[1]
        if generation.suppress_non_speech:
            raise InputError("Only Whisper has generation.suppress_non_speech. Take it out of the profile.")
        if kind == "seq2seq":
            search = {"do_sample": False, "num_beams": generation.beam_size or 1}
            return search | {"max_new_tokens": self.token_limit()} | self._language()
        if (generation.beam_size or 1) > 1 or generation.max_tokens:
            raise InputError(
                f"{name} is a {'CTC' if kind == 'ctc' else kind} model, with no beam search and no limit on tokens. "
                "Leave out --beam-size and --max-tokens."
            )
        return self._language()

    def token_limit(self) -> int:
        decoder = self.config.get_text_config(decoder=True)
        names = ("max_target_positions", "max_text_positions", "max_position_embeddings")
        positions = next(filter(None, (getattr(decoder, name, None) for name in names)), None)
        room = speech.token_limit(self.generation, positions - PROMPT_ROOM) if positions else MAX_TOKENS
        return self.generation.max_tokens or min(room, MAX_TOKENS)

    def _language(self) -> dict[str, str]:
        """Most models take the language through their processor, and some take none: it is then the scorer's."""
        name, language = self.settings.model_name, self.generation.language
        if self.processor.takes_language:
            return {}
        if language == "auto":
            raise InputError(f"{name} cannot detect a language. Give the audio's code in place of auto.")
        if getattr(self.config, "adapter_attn_dim", None) and language != "en":
            raise InputError(
                f"{name} needs an adapter for --language {language}, and genbench loads none. "
                "Save a copy with that adapter loaded and no adapter_attn_dim, or use an --engine of your own."
            )
        if "tgt_lang" not in inspect.signature(getattr(self.network[0], "generate", print)).parameters:
            return {}
        known = listing.read_config(self.configuration / "generation_config.json")
        for code in known.get("text_decoder_lang_to_code_id", ()):  # Seamless has codes of three letters
            if language in (code, get_global("language_aliases").get(code)):
                return {"tgt_lang": code}
        raise InputError(f"{name} does not know that --language. Use another --model.")

    def load(self, placement: Placement) -> Engine:
        dtype, variant = TORCH_DTYPES[self.settings.dtype], self.model.variant("")
        network = networks.load(self.network[0], self.model.folder, dtype=dtype, variant=variant)
        network.to(placement.device).eval()
        return Recogniser(network, self.processor, self.generate_options(), self.settings.batch_size)

    def trace(self, samples: Sequence[Sample]) -> tuple[list[Call], list[str]]:
        """Return the calls for one batch of windows of the mean length, and notes on what they assume."""
        lengths = [clip.seconds or 0 for clip in samples] or [MLPERF_CLIP_S]
        windows = statistics.mean(max(1, math.ceil(length / WINDOW_S)) for length in lengths)
        seconds, dtype = statistics.mean(lengths) / windows, TORCH_DTYPES[self.settings.dtype]
        kind, tracer = self.network[1], Tracer()
        network = networks.empty(self.network[0], self.config).to(dtype).eval()
        inputs = self.processor([np.zeros(round(seconds * SAMPLE_RATE), np.int16)] * self.settings.batch_size)
        audio = next(tensor for tensor in inputs.values() if tensor.is_floating_point()).to("meta", dtype)
        notes = [f"Every window is taken to last {seconds:.1f} s. Preparing its features is not counted."]
        with torch.no_grad(), tracer:
            if kind == "ctc":
                tracer.call("encoder", windows, network, network, audio)
            elif kind == "transducer":
                tracer.call("encoder", windows, encoder := audio_encoder(network), encoder, audio)
                notes.append("The transducer's steps through the frames are not counted.")
            elif network.config.is_encoder_decoder:
                tokens = min(self.token_limit(), math.ceil(seconds * TOKENS_PER_AUDIO_S) + 1)
                encoded = tracer.call("encoder", windows, encoder := audio_encoder(network), encoder, audio)
                _trace_decoder(tracer, network, encoded, windows, tokens)
                notes.append(f"The decoder is taken to write {tokens} tokens for each window.")
            else:
                raise ValueError("where the audio goes in a language model's prompt depends on its values")
        return tracer.finish("encoder"), notes


def network_class(config: dict[str, Any], model: str) -> tuple[Any, networks.Recognition]:
    """Return the class that transcribes with a model and its kind, unless it was saved for another purpose."""
    if not (entry := networks.recogniser(model_type := str(config.get("model_type")))):
        raise InputError(f"{model} is a {model_type} model, which transformers cannot transcribe with.")
    name, kind = entry
    saved = str(next(iter(config.get("architectures") or ()), name))
    whole = kind != "ctc" and saved.endswith("Model")  # Seamless is published with the parts of all its tasks
    if saved != name and hasattr(transformers, saved) and not whole:
        raise InputError(f"{model} is a {saved}, which does not transcribe. Name a {name}.")
    return getattr(transformers, name), kind


def _trace_decoder(tracer: Tracer, network: Any, output: Any, windows: float, tokens: int) -> None:
    def step(new: Tensor, audio: Tensor, cached: list[tuple[Tensor, Tensor]] | None = None) -> Any:
        for layer, (keys, values) in zip(layers, cached or (), strict=False):
            layer.keys, layer.values = keys, values
        return network(
            encoder_outputs=type(output)(last_hidden_state=audio),
            decoder_input_ids=new,
            past_key_values=cache if cached else None,
            use_cache=True,
        )

    layers: list[Any] = []
    encoded = output.last_hidden_state
    new = encoded.new_empty((len(encoded), 1), dtype=torch.long)
    cache = tracer.call("decoder", windows, network, step, new, encoded).past_key_values
    text, audio = cache.self_attention_cache.layers, cache.cross_attention_cache.layers
    layers += [*text, *audio]
    # A later token finds the audio's keys and values cached, and on average half of the transcript's.
    halfway = [
        one.keys.new_empty(*one.keys.shape[:2], max(1, tokens // 2), one.keys.shape[3]) for one in text
    ]
    cached = [(one, one) for one in halfway] + [(one.keys, one.values) for one in audio]
    tracer.call("decoder", windows * (tokens - 1), network, step, new, encoded, cached)
