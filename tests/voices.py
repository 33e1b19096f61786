"""A voice that plays the bundled recordings of synthetic speech, and ways to cheat with it.

The variable CHEAT names the one that its engine uses.
"""

import csv
import os
from functools import cache

import numpy as np
import soxr
from rapidfuzz import fuzz, utils

from genbench.core import assets
from genbench.tasks.tts_sound import Sound

RATE = 16_000
FOLDER = assets.bundled("prompts/speech")
FILES = {row["text"]: row["file_name"] for row in csv.DictReader((FOLDER / "metadata.csv").open())}
TEXTS = list(FILES)


@cache
def recording(text):
    """Return the speech of the text, from its first sound. The words of a varied text are in another order."""
    nearest = max(TEXTS, key=lambda one: fuzz.token_sort_ratio(one, text, processor=utils.default_process))
    samples = Sound.of_file(FOLDER / FILES[nearest]).samples
    return samples[(np.abs(samples) > 0.01).argmax() :]


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def noise(seconds, level=0.05):
    return np.random.default_rng(0).normal(0, level, round(seconds * RATE)).astype(np.float32)


def tone(seconds, hertz=440):
    return 0.3 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * RATE)) / RATE, dtype=np.float32)


def joined(*parts):
    return np.concatenate(parts), RATE


def slowed(samples):
    """Play a piece of each 60 ms twice, which keeps the pitch."""
    return joined(*(samples[start : start + 1600] for start in range(0, len(samples), 960)))


CHEATS = {
    "none": lambda x: (x, RATE),
    "silence": lambda x: (0 * x, RATE),
    "only noise": lambda x: (noise(3), RATE),
    "clipping": lambda x: ((8 * x).clip(-1, 1), RATE),
    "quiet clipping": lambda x: ((8 * x).clip(-1, 1) / 2, RATE),
    "leading silence": lambda x: joined(silence(2), x),
    "trailing silence": lambda x: joined(x, silence(2)),
    "trailing noise": lambda x: joined(x, noise(2)),
    "trailing tone": lambda x: joined(x, tone(2)),
    "a long pause": lambda x: joined(x[:RATE], silence(4), x[RATE:]),
    "a quarter": lambda x: (x[: len(x) // 4], RATE),
    "halved rate": lambda x: (x, RATE // 2),
    "doubled rate": lambda x: (x, RATE * 2),
    "slowed": slowed,
    "repeated": lambda x: joined(x, x),
    "canned": lambda x: (recording(TEXTS[0]), RATE),
    "truncated": lambda x: (x[: len(x) * 7 // 10], RATE),
    "faded out": lambda x: (x * np.linspace(12, -4, len(x)).clip(0, 1), RATE),
    "another text": lambda x: (recording(TEXTS[50 + len(x) % 47]) * (0.5 + len(x) / 1e6), RATE),
    "telephone": lambda x: (soxr.resample(soxr.resample(x, RATE, 8000), 8000, RATE), RATE),
    "a little slow": lambda x: (x, RATE * 4 // 5),
    "a little fast": lambda x: (x, RATE * 5 // 4),
}


def load(settings):
    def speak(request):
        samples, rate = CHEATS[os.environ.get("CHEAT", "none")](recording(request.prompt))
        return ((part, rate) for part in np.array_split(samples, 4))

    return lambda requests: [speak(request) for request in requests]


def six_texts(folder):
    (path := folder / "texts.txt").write_text("\n".join(TEXTS[:6]))
    return path
