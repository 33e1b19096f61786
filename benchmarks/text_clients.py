"""genbench, guidellm and aiperf as commands that send the same chats to one server. Two benchmarks use this."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEERS = ("guidellm", "aiperf")


@dataclass(frozen=True)
class Load:
    url: str  # without /v1
    model: str
    prompts: Sequence[str]
    streams: int
    max_tokens: int


def add_peers(parser: argparse.ArgumentParser) -> None:
    for peer in PEERS:
        parser.add_argument(f"--{peer}", metavar="PROGRAM", help="installed in an environment of its own")


def programs(args: argparse.Namespace) -> dict[str, list[str]]:
    peers = {peer: [getattr(args, peer)] for peer in PEERS if getattr(args, peer)}
    return {"genbench": [sys.executable, "-m", "genbench"]} | peers


def arguments(client: str, load: Load, folder: Path) -> list[str]:
    """Write the prompts into a new folder, and return the arguments that put the client's results there too."""
    folder.mkdir()
    prompts, count = folder / "prompts.jsonl", len(load.prompts)
    column = "text" if client == "aiperf" else "prompt"
    prompts.write_text("".join(json.dumps({column: prompt}) + "\n" for prompt in load.prompts))
    # What genbench sends to llama.cpp unasked.
    body = {"temperature": 0, "cache_prompt": False, "max_tokens": load.max_tokens}
    backend = {"kind": "openai_http", "target": load.url, "model": load.model, "extras": {"body": body}}
    given = {
        "genbench": [
            *(
                "text",
                "--endpoint",
                load.url,
                "--prompts",
                prompts,
                "--samples",
                count,
                "--mode",
                "performance",
            ),
            *("--concurrency", load.streams, "--max-tokens", load.max_tokens, "--output", folder / "run"),
        ],
        "guidellm": [
            *("run", "--backend", json.dumps(backend), "--data", f"kind=json_file,path={prompts}"),
            *("--profile", f"kind=concurrent,streams={load.streams}", "--disable-console-interactive"),
            *(
                "--constraint",
                f"kind=max_requests,count={count}",
                "--output",
                f"kind=json,path={folder}/run.json",
            ),
            *("--tokenizer", f"kind=hf_auto,model={TOKENIZER}"),
        ],
        "aiperf": [
            *("profile", "--url", load.url, "--model", load.model, "--endpoint-type", "chat", "--streaming"),
            *("--input-file", prompts, "--custom-dataset-type", "single_turn", "--request-count", count),
            *("--concurrency", load.streams, "--extra-inputs", json.dumps(body), "--tokenizer", TOKENIZER),
            *("--use-server-token-count", "--no-gpu-telemetry", "--no-server-metrics", "--ui", "none"),
            *("--artifact-dir", folder),
        ],
    }
    return [str(argument) for argument in given[client]]


def medians_ms(client: str, folder: Path) -> tuple[float, float]:
    """Return the median TTFT and TPOT. Both peers call MLPerf's TPOT the inter-token latency."""
    if client == "genbench":
        times = [line["times_s"] for line in genbench_lines(folder)]
        ttft, tpot = (1000 * median(own[name] for own in times if name in own) for name in ("ttft", "tpot"))
        return ttft, tpot
    if client == "guidellm":
        requests = json.loads((folder / "run.json").read_text())["benchmarks"][0]["requests"]["successful"]
        names = ("time_to_first_token_ms", "inter_token_latency_ms")
        ttft, tpot = (median(one[name] for one in requests if one[name]) for name in names)
        return ttft, tpot
    found = json.loads((folder / "profile_export_aiperf.json").read_text())
    return found["time_to_first_token"]["p50"], found["inter_token_latency"]["p50"]


def genbench_lines(folder: Path) -> list[dict]:
    return [json.loads(line) for line in (folder / "run/samples.jsonl").read_text().splitlines()]
