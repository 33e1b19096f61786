"""Remake the clips of prompts/speech/ from the sentences in its metadata.csv.

    pip install piper-tts soundfile soxr huggingface-hub
    python benchmarks/make_mini_speech.py [FOLDER]

Other versions of Piper, ONNX Runtime or libopus give other bytes, and so call for a new speech baseline.
"""

import csv
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import soundfile
import soxr
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig

SPEECH = Path(__file__).parents[1] / "prompts" / "speech"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RATE_HZ = 16_000
MIN_S, MAX_S = 3, 4
LEAD_S = 0.1
PEAK = 0.7  # leaves room for the overshoot of resampling and coding


def speak(voice: PiperVoice, sentence: str) -> np.ndarray:
    """The sentence at the slowest pace that fits, with silence around it up to the least length."""
    for length_scale in (1.0, 0.95, 0.9, 0.85, 0.8):
        chunks = voice.synthesize(sentence, SynthesisConfig(length_scale=length_scale))
        speech = np.concatenate([chunk.audio_float_array for chunk in chunks])
        speech = soxr.resample(PEAK * speech, voice.config.sample_rate, RATE_HZ)
        lead = round(LEAD_S * RATE_HZ)
        clip = np.pad(speech, (lead, max(lead, MIN_S * RATE_HZ - lead - len(speech))))
        if len(clip) <= MAX_S * RATE_HZ:
            return clip
    raise SystemExit(f"Too long for {MAX_S} s: {sentence}")


def main(folder: Path) -> None:
    onnxruntime.set_seed(0)  # the voice draws its noise inside the ONNX graph
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", VOICE + end) for end in ("", ".json")))
    with (SPEECH / "metadata.csv").open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            soundfile.write(folder / row["file_name"], speak(voice, row["text"]), RATE_HZ, "OPUS")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else SPEECH)
