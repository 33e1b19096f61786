"""genbench against a real llama-server: its TTFT and TPOT beside the server's and its peers', and its gate.

    python benchmarks/text_llamacpp.py timings Q8_0.gguf --guidellm VENV/bin/guidellm --aiperf VENV/bin/aiperf
    python benchmarks/text_llamacpp.py gate F16.gguf Q8_0.gguf Q2_K.gguf    # the first is the baseline

The files are HuggingFaceTB/SmolLM2-135M-Instruct, from llama.cpp's convert_hf_to_gguf.py and llama-quantize.
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

import text_clients
from text_clients import Load

from genbench.tasks import text_inputs


def is_ready(port: int) -> bool:
    try:
        (connection := HTTPConnection("127.0.0.1", port)).request("GET", "/health")
        return connection.getresponse().status == 200
    except ConnectionError:
        return False


@contextmanager
def served(args: argparse.Namespace, model: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --threads {args.threads} --parallel 1 --ctx-size 2048".split()
    with subprocess.Popen([args.server, "-m", model, *options], stderr=subprocess.DEVNULL) as server:
        try:
            while not is_ready(port):
                if server.poll() is not None:
                    raise SystemExit(f"{args.server} could not load {model}.")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def timings(args: argparse.Namespace, scratch: Path) -> None:
    prompts = [sample.prompt for sample in text_inputs.load("mini-text").samples[: args.requests]]
    found = {}
    with served(args, model := args.models[0]) as url:
        for client, program in text_clients.programs(args).items():
            given = text_clients.arguments(client, Load(url, model.name, prompts, 1, 48), scratch / client)
            subprocess.run(program + given, check=True, capture_output=True, cwd=scratch)
            found[client] = text_clients.medians_ms(client, scratch / client)
    # Its own times for genbench's requests. The first token comes out of the prefill.
    lines = text_clients.genbench_lines(scratch / "genbench")
    found["the server"] = (
        1000 * median(line["stages_s"]["prefill"] for line in lines),
        1000
        * median(line["stages_s"]["decode"] / (line["tokens"] - 1) for line in lines if line["tokens"] > 1),
    )
    print(f"{'median':12} {'TTFT':>10} {'genbench':>9} {'TPOT':>10} {'genbench':>9}")
    for name, times in found.items():
        cells = (
            f"{own:7.2f} ms {ours / own - 1:+9.1%}"
            for own, ours in zip(times, found["genbench"], strict=True)
        )
        print(f"{name:12}", *cells)


def gate(args: argparse.Namespace, scratch: Path) -> None:
    for number, model in enumerate(args.models):
        given = ["--output", scratch / str(number), *(["--baseline", scratch / "0"] if number else [])]
        with served(args, model) as url:
            command = [sys.executable, "-m", "genbench", "text", "--endpoint", url, "--json", *given]
            result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
        print(model.name, result["verdict"], result["accuracy"]["scores"], *result["reasons"], flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=["timings", "gate"])
    parser.add_argument("models", type=Path, nargs="+", metavar="GGUF")
    parser.add_argument("--server", default="llama-server")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--requests", type=int, default=32, help="for the timings, of at most 48")
    text_clients.add_peers(parser)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        {"timings": timings, "gate": gate}[args.check](args, Path(scratch))


if __name__ == "__main__":
    main()
