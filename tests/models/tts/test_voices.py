"""Piper's refusals, and tiny random-weight voices of transformers."""

import json
import string
import sys

import numpy as np
import pytest
import torch
import transformers

from genbench.core.options import Options
from genbench.core.records import Sample
from genbench.models import profiles
from genbench.models.base import Placement
from genbench.models.tts import family
from genbench.run import model_choice, resolve
from genbench.tasks.tts_sound import Sound

VOCODER = {"upsample_initial_channel": 8, "upsample_rates": [2, 2], "upsample_kernel_sizes": [4, 4]}


@pytest.fixture(scope="module")
def vits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vits")
    letters = {
        letter: number for number, letter in enumerate(["<pad>", "<unk>", *string.ascii_lowercase, " "])
    }
    (folder / "vocab.json").write_text(json.dumps(letters))
    transformers.VitsTokenizer(folder / "vocab.json", phonemize=False).save_pretrained(folder)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "ffn_dim": 8, "flow_size": 8, "spectrogram_bins": 8}
    speakers = {"num_speakers": 2, "speaker_embedding_size": 4, "sampling_rate": 22_050}
    transformers.VitsModel(transformers.VitsConfig(**sizes, **speakers, **VOCODER)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def speecht5(tmp_path_factory):
    import sentencepiece

    folder = tmp_path_factory.mktemp("speecht5")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([string.ascii_letters]),
        model_prefix=folder / "spm",
        model_type="char",
        minloglevel=2,
    )
    transformers.SpeechT5Tokenizer(str(folder / "spm.model")).save_pretrained(folder)
    layers = {
        f"{part}_{name}": 2 for part in ("encoder", "decoder") for name in ("layers", "attention_heads")
    }
    config = transformers.SpeechT5Config(hidden_size=8, speaker_embedding_dim=4, encoder_ffn_dim=8, **layers)
    transformers.SpeechT5ForTextToSpeech(config).save_pretrained(folder)
    vocoder = transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig(**VOCODER))
    vocoder.save_pretrained(folder / "vocoder")
    np.save(folder / "voice.npy", np.ones(4))
    return folder


def spoken(model, **options):
    chosen = model_choice.for_serving("tts", Options(model=str(model), **options))
    request = chosen.request(Sample(index=0, inputs={"prompt": "hello"}))
    (output,) = chosen.load(Placement("cpu")).generate([request])
    return Sound.of_wav(output.data)


def test_vits_gives_the_networks_own_samples(vits):
    sounds = []
    for voice in ("0", "1"):
        engine = model_choice.for_serving("tts", Options(model=str(vits), voice=voice)).load(Placement("cpu"))
        torch.manual_seed(0)
        sounds.append(Sound.of_wav(engine._speak("hello").data))
    network = transformers.VitsModel.from_pretrained(vits)
    tokens = transformers.AutoTokenizer.from_pretrained(vits)("hello", return_tensors="pt")
    torch.manual_seed(0)
    expected = network(**tokens, speaker_id=1).waveform[0].detach().numpy()
    assert sounds[1].rate == 22_050 and np.allclose(sounds[1].samples, expected, atol=1e-6)
    assert not np.array_equal(sounds[0].samples, sounds[1].samples)


def test_a_spectrogram_goes_through_its_vocoder(speecht5):
    sound = spoken(speecht5, voice=str(speecht5 / "voice.npy"))
    assert sound.rate == 16_000 and len(sound.samples) >= 8


def test_the_limit_on_tokens_grows_with_the_text():
    asked = []

    def pipeline(text, forward_params):
        asked.append(forward_params["max_new_tokens"])
        return {"audio": np.zeros((1, 100), np.float32), "sampling_rate": 24_000}

    for text in ("Hello there.", "Hello there. " * 40):
        family.Voice(pipeline, {}, limited=True)._speak(text)
    assert asked[0] > 256 and asked[1] > 86 * 40  # Dia writes 86 a second


def test_a_voice_that_cannot_be_used_is_refused(genbench, vits, speecht5, tmp_path):
    (tmp_path / "voice.onnx").write_text("no network")
    untimed = ("--mode", "performance", "--samples", 1)
    for arguments in ((vits, "--voice", "2"), (speecht5,), ("gone.onnx",), ("voice.onnx",)):
        assert genbench("tts", *untimed, "--model", *arguments).code == 2
    (tmp_path / "voice.onnx.json").write_text('{"language": {"family": "de"}}')
    for arguments in ((), ("--language", "de", "--voice", "anna")):
        assert genbench("tts", *untimed, "--model", "voice.onnx", *arguments).code == 2
    assert genbench("tts", *untimed, "--model", "voice.onnx", "--language", "de").code == 3
    assert genbench("speech", "--model", vits).code == genbench("estimate", "tts").code == 2


def test_without_piper_the_install_is_named(genbench, monkeypatch):
    monkeypatch.setitem(sys.modules, "piper", None)
    run = genbench("tts")
    assert run.code == 2 and "genbench[piper]" in run.said


def test_piper_keeps_to_the_cpu_unless_asked():
    profile = profiles.default("tts")
    assert resolve.settings(profile, Options(), "cuda:0").device == "cpu"
    assert resolve.settings(profile, Options(device="cuda"), "cuda:0").device == "cuda:0"
    assert resolve.settings(profile, Options(engine="ours.py:load"), "cuda:0").device == "cuda:0"
