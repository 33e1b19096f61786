"""genbench against a real llama-server: its TTFT and TPOT beside the server's and its peers', and its gate.

    python benchmarks/text_llamacpp.py timings Q8_0.gguf --guidellm VENV/bin/guidellm --aiperf VENV/bin/aiperf
    python benchmarks/text_llamacpp.py gate F16.gguf Q8_0.gguf Q2_K.gguf    # the first is the baseline

The files are HuggingFaceTB/SmolLM2-135M-Instruct, from llama.cpp's convert_hf_to_gguf.py and llama-quantize.
"""

import argparse
import json
import re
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
def served(args: argparse.Namespace, model: Path, log: Path, *more: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --threads {args.threads} --parallel 1 --ctx-size 2048".split()
    with (
        log.open("w") as file,
        subprocess.Popen([args.server, "-m", model, *options, *more], stderr=file) as server,
    ):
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
    found, log = {}, scratch / "server.log"
    # Every reply runs to the limit. In one that ends by itself, the peers count the end token but not its time.
    with served(args, model := args.models[0], log, "--ignore-eos") as url:
        for client, program in text_clients.programs(args).items():
            given = text_clients.arguments(client, Load(url, model.name, prompts, 1, 48), scratch / client)
            subprocess.run(program + given, check=True, capture_output=True, cwd=scratch)
            found[client] = text_clients.medians_ms(client, scratch / client), servers_ms(log, len(prompts))
    # A shared machine's speed wanders between clients, so each is held against the server's times for its own requests.
    print(f"{'median':9} {'TTFT':>10} {'server':>10} {'':6} {'TPOT':>10} {'server':>10}")
    for client, times in found.items():
        cells = (
            f"{own:7.2f} ms {true:7.2f} ms {own / true - 1:+6.1%}" for own, true in zip(*times, strict=True)
        )
        print(f"{client:9}", *cells)


def servers_ms(log: Path, count: int) -> tuple[float, float]:
    """Return the median TTFT and TPOT of the server's last requests. The first token comes out of the prefill."""
    times = re.findall(
        r"prompt eval time = +([\d.]+) ms.*\n.*eval time = +([\d.]+) ms / +(\d+)", log.read_text()
    )
    rows = [tuple(map(float, row)) for row in times[-count:]]
    return median(row[0] for row in rows), median(ms / (tokens - 1) for _, ms, tokens in rows if tokens > 1)


def gate(args: argparse.Namespace, scratch: Path) -> None:
    for number, model in enumerate(args.models):
        given = ["--output", scratch / str(number), *(["--baseline", scratch / "0"] if number else [])]
        with served(args, model, scratch / "server.log") as url:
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
