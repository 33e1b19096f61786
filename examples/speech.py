"""A speech engine on transformers' Whisper.

genbench speech --engine examples/speech.py:load --model openai/whisper-small --dataset calls/
"""

from collections.abc import Callable

import torch
from transformers import AutoProcessor, WhisperForConditionalGeneration

from genbench import EngineRequest, EngineSettings

SAMPLE_RATE = 16_000


def load(settings: EngineSettings) -> Callable[[list[EngineRequest]], list[str]]:
    processor = AutoProcessor.from_pretrained(settings.model)
    model = WhisperForConditionalGeneration.from_pretrained(
        settings.model, dtype=settings.torch_dtype, use_kernels=False
    ).to(settings.device)

    @torch.inference_mode()
    def generate(requests: list[EngineRequest]) -> list[str]:
        clips = [request.audio for request in requests]
        long = max(map(len, clips)) > 30 * SAMPLE_RATE  # Whisper then needs timestamps to find its way
        features = processor(
            clips,
            sampling_rate=SAMPLE_RATE,
            truncation=not long,
            padding="longest" if long else "max_length",
            return_attention_mask=True,
            return_tensors="pt",
        ).to(settings.device, settings.torch_dtype)
        tokens = model.generate(**features, language=settings.language, return_timestamps=long)
        return processor.batch_decode(tokens, skip_special_tokens=True)

    return generate
