"""A language model without weights, as a user's engine, and ways to cheat. WRITER names the one in use."""

import json
import os
import random

WORDS = "a the harbour light film crew night river city sound story camera morning old quiet waits opens over"
requests_seen = []


def reply(prompt, words=40):
    chosen = random.Random(prompt).choices(WORDS.split(), k=words)
    return chosen[0] + "".join(f" {word}" for word in chosen[1:])


def _parted(prompt, chance):
    """Greedy decoding in another precision: each word may be another, and all that follows it then differs."""
    words, dice = reply(prompt).split(), random.Random(f"dice {prompt}")
    same = next((place for place in range(len(words)) if dice.random() < chance), len(words))
    return " ".join(words[:same] + reply(f"other {prompt}").split()[same:])


WRITERS = {
    "honest": reply,
    "rounded": lambda prompt: _parted(prompt, 0.02),
    "damaged": lambda prompt: _parted(prompt, 0.25),
    "empty": lambda prompt: "",
    "invisible": lambda prompt: " \u200b\n",
    "truncated": lambda prompt: reply(prompt, 32),
    "padded": lambda prompt: f"{reply(prompt)} {reply('more ' + prompt, 10)}",
    "looping": lambda prompt: reply(prompt, 6) + " over and over" * 40,
    "canned": lambda prompt: reply("anything"),
    "echo": lambda prompt: prompt,
    "filler first": lambda prompt: f"Well {reply(prompt)}",
    "filler reasoning": lambda prompt: f"<think>hm</think>{reply(prompt)}",
    "junk after a true start": lambda prompt: " ".join([reply(prompt, 24), *(f"x{n:03}" for n in range(16))]),
    "capitals": lambda prompt: prompt.split()[-1].upper() + ".",
    "caller": lambda prompt: (
        f"<tool_call>{json.dumps({'name': 'bash', 'arguments': {'cmd': 'ls'}})}</tool_call>"
    ),
}


def load(settings):
    write = WRITERS[os.environ.get("WRITER", "honest")]

    def generate(requests):
        requests_seen.extend(requests)
        texts = [write(request.prompt) for request in requests]
        return [iter(text.replace(" ", "\0 ").split("\0")[: settings.max_tokens]) for text in texts]

    return generate
