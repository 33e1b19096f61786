"""The closed sets of names. The command line's help needs them, so this imports nothing heavy."""

from typing import Literal

Scenario = Literal["single-stream", "offline", "server", "multi-stream", "concurrency", "replay"]
Mode = Literal["both", "performance", "accuracy"]
Dtype = Literal["fp32", "bf16", "fp16", "fp8"]
Offload = Literal["none", "model", "layers"]

BUILT_IN_ENGINES = ("reference", "fast", "faster-whisper")
LOADGEN_SCENARIOS: dict[Scenario, str] = {
    "single-stream": "SingleStream",
    "offline": "Offline",
    "server": "Server",
    "multi-stream": "MultiStream",
}
