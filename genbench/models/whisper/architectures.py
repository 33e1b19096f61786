"""The shapes of Whisper's networks, for random weights. Real weights bring their own configuration."""

from genbench.models.architectures import Architecture, Network


def _whisper(
    width: int, layers: int, mels: int = 80, vocabulary: int = 51865, **changes: int
) -> Architecture:
    config = {"d_model": width, "num_mel_bins": mels, "vocab_size": vocabulary}
    for side in ("encoder", "decoder"):
        config |= {
            f"{side}_layers": layers,
            f"{side}_attention_heads": width // 64,
            f"{side}_ffn_dim": 4 * width,
        }
    return Architecture({"": Network("transformers:WhisperForConditionalGeneration", config | changes)})


ARCHITECTURES = {
    "whisper-large-v3": _whisper(1280, 32, mels=128, vocabulary=51866),
    "whisper-large-v3-turbo": _whisper(1280, 32, mels=128, vocabulary=51866, decoder_layers=4),
    "whisper-small": _whisper(768, 12),
    "whisper-base": _whisper(512, 6),
    "whisper-tiny": _whisper(384, 4),
}
