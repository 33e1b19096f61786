"""The closed sets of names. The command line's help needs them, so this imports nothing heavy."""

from typing import Literal

Scenario = Literal["single-stream", "offline", "server", "multi-stream", "concurrency", "replay"]
Mode = Literal["both", "performance", "accuracy"]
Dtype = Literal["fp32", "bf16", "fp16", "fp8"]
Offload = Literal["none", "model", "layers"]

# How a pipeline's stages were fed, for a sample of which its baseline has recorded outputs.
Fed = Literal["recorded", "live"]

# The tasks of a pipeline as a whole, and of a stage that is only an engine.
PIPELINE, STEP = ("pipeline", "step")
STAGE_NAME = r"\w[\w-]{0,63}"  # it names a folder, and stands in a prompt's braces
# In a pipeline's run folder: each stage's own run folder, its outputs of a live pass, and the baseline's.
STAGES, LIVE, RECORDED = "stages", "live", "recorded"
OUTPUT_NAME = r"^\d+\.[a-z0-9]+$"
BUILT_IN_ENGINES = ("reference", "fast", "faster-whisper")
LOADGEN_SCENARIOS: dict[Scenario, str] = {
    "single-stream": "SingleStream",
    "offline": "Offline",
    "server": "Server",
    "multi-stream": "MultiStream",
}
