"""Stages for the tests of pipelines. The variable STEPS holds each one's behaviour as JSON, by its name."""

import json
import os
import time
from functools import partial
from pathlib import Path

import numpy as np


def _load(name, settings):
    """It appends its name to the prompt, after `sleep_s`. `junk` words spoil that, and `fault` befalls sample `at`."""
    usual = {"sleep_s": 0, "load_s": 0, "junk": 0, "fault": None, "at": 3, "log": None, "output": "text"}
    own = usual | json.loads(os.environ.get("STEPS", "{}")).get(name, {})
    time.sleep(own["load_s"])

    def note(*event):
        if own["log"]:
            with Path(own["log"]).open("a") as file:
                file.write(json.dumps([name, *event]) + "\n")

    def step(request):
        note("begin", request.index, request.prompt)
        fault = own["fault"] if request.index == own["at"] else None
        time.sleep(60 if fault == "hang" else own["sleep_s"])
        if fault == "error":
            raise RuntimeError("the device fell off the bus")
        note("end", request.index, request.prompt)
        if own["output"] == "image":
            return np.random.default_rng(abs(request.index)).integers(256, size=(16, 16, 3), dtype=np.uint8)
        return 7 if fault == "type" else f"{request.prompt} {name}" + " junk" * own["junk"]

    note("load", None, None)
    return lambda requests: [step(request) for request in requests]


first, second, third = (partial(_load, name) for name in ("first", "second", "third"))


def upscale(settings):
    return lambda requests: [
        one.image.resize((2 * one.image.width, 2 * one.image.height)) for one in requests
    ]
