"""Small speech recognition models with random weights, saved as the published ones are."""

import json
import string

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase]
LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
CHAT = (
    "{% for message in messages %}{% for part in message.content %}{% if part.type == 'audio' %}"
    "<|audio_start|><|audio_pad|><|audio_end|>{% else %}{{ part.text }}{% endif %}{% endfor %}{% endfor %}"
)


def tokenizer(kind=hf.PreTrainedTokenizerFast, **more):
    inner = Tokenizer(
        models.BPE({letter: number for number, letter in enumerate(LETTERS)}, [], unk_token="<unk>")
    )
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Whitespace(), decoders.Fuse()
    return kind(tokenizer_object=inner, pad_token="<pad>", bos_token="<s>", eos_token="</s>", **more)


def wav2vec2(folder, norm):
    (folder / "vocab.json").write_text(json.dumps({letter: number for number, letter in enumerate(LETTERS)}))
    extractor = hf.Wav2Vec2FeatureExtractor(return_attention_mask=norm == "layer")
    config = hf.Wav2Vec2Config(
        **LAYERS,
        vocab_size=len(LETTERS),
        conv_dim=(16,) * 7,
        num_conv_pos_embeddings=16,
        feat_extract_norm=norm,
        do_stable_layer_norm=norm == "layer",
    )
    processor = hf.Wav2Vec2Processor(extractor, hf.Wav2Vec2CTCTokenizer(folder / "vocab.json"))
    return hf.Wav2Vec2ForCTC(config), processor


def moonshine(folder):
    sides = {"num_hidden_layers": 1, "num_attention_heads": 2}
    sizes = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in sides.items()}
    config = hf.MoonshineConfig(
        **sizes,
        hidden_size=32,
        intermediate_size=64,
        vocab_size=len(LETTERS),
        max_position_embeddings=40,
        initializer_range=0.5,
        tie_word_embeddings=False,
    )
    extractor = hf.Wav2Vec2FeatureExtractor(do_normalize=False, return_attention_mask=True)
    return hf.MoonshineForConditionalGeneration(config), hf.Wav2Vec2Processor(extractor, tokenizer())


def parakeet(folder, head):
    encoder = LAYERS | {"subsampling_conv_channels": 8, "initializer_range": 0.2}
    if head == "ctc":
        config = hf.ParakeetCTCConfig(encoder_config=encoder, vocab_size=len(LETTERS), pad_token_id=0)
        network = hf.ParakeetForCTC(config)
    else:
        ids = {"vocab_size": len(LETTERS), "pad_token_id": 0, "blank_token_id": 1}
        config = hf.ParakeetTDTConfig(encoder_config=encoder, decoder_hidden_size=16, durations=(0, 1), **ids)
        network = hf.ParakeetForTDT(config)
        network.joint.head.bias.data[-1] = 100  # every step moves on by a frame
        network.generation_config.decoder_start_token_id = 1
        network.generation_config.suppress_tokens = [len(LETTERS), len(LETTERS) + 1]
    words = tokenizer(hf.ParakeetTokenizer)
    return network, hf.ParakeetProcessor(hf.ParakeetFeatureExtractor(), words, decoder_type=head)


def qwen(folder):
    marks = {"audio_token": "<|audio_pad|>", "audio_bos_token": "<|audio_start|>"}
    words = tokenizer(extra_special_tokens=marks | {"audio_eos_token": "<|audio_end|>"})
    text = LAYERS | {
        "vocab_size": len(words),
        "num_key_value_heads": 2,
        "head_dim": 16,
        "initializer_range": 0.5,
    }
    audio = {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 64}
    config = hf.Qwen3ASRConfig(
        text_config=text,
        audio_config=audio | {"downsample_hidden_size": 8, "output_dim": 32},
        audio_token_id=words.audio_token_id,
        pad_token_id=0,
        eos_token_id=2,
    )
    processor = hf.Qwen3ASRProcessor(hf.Qwen3ASRFeatureExtractor(), words, chat_template=CHAT)
    return hf.Qwen3ASRForConditionalGeneration(config), processor


BUILDERS = {
    "wav2vec2-group": lambda folder: wav2vec2(folder, "group"),
    "wav2vec2-layer": lambda folder: wav2vec2(folder, "layer"),
    "moonshine": moonshine,
    "parakeet-ctc": lambda folder: parakeet(folder, "ctc"),
    "parakeet-tdt": lambda folder: parakeet(folder, "tdt"),
    "qwen": qwen,
}


def save(name, folder):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        for part in BUILDERS[name](folder):
            part.save_pretrained(folder)
    return folder
