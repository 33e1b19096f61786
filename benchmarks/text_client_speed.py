"""The timing error and CPU time of genbench's streaming client and its peers, against a server of known timings.

    python benchmarks/text_client_speed.py --guidellm VENV/bin/guidellm --aiperf VENV/bin/aiperf
    python benchmarks/text_client_speed.py --tokens-per-s 400    # more than one core can read

CPU time is that of all a client's processes while tokens flow, so it leaves out start-up and reports.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import text_clients
from text_clients import TOKENIZER, Load

TTFT_S = 0.2
LENGTHS = (100, 200)  # tokens in a reply; equal lengths would keep the streams in step
WORDS = "the of and to in is that for it as with was on be by at this have from or one had not but what all"
MODELS = json.dumps({"data": [{"id": TOKENIZER, "owned_by": "vllm"}]}).encode()


def chunk(data: str) -> bytes:
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(event), event)


def event(delta: dict[str, str] | None, finish: str | None = None, **more: Any) -> bytes:
    choices = (
        [] if delta is None else [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}]
    )
    named = {
        "id": "chatcmpl-" + "0" * 32,
        "object": "chat.completion.chunk",
        "created": 1,
        "model": TOKENIZER,
    }
    return chunk(json.dumps(named | {"choices": choices} | more))


TOKENS = [event({"content": f" {word}"}) for word in WORDS.split()]


class Connection(asyncio.Protocol):
    """Just enough of HTTP, as a framework would take more of the CPU than the client that is measured."""

    def __init__(self, gap_s: float, sent: Any) -> None:
        self.gap_s, self.sent, self.received, self.loop = gap_s, sent, b"", asyncio.get_running_loop()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def data_received(self, data: bytes) -> None:
        self.received += data
        head, whole, body = self.received.partition(b"\r\n\r\n")
        if not whole or len(body) < int(head.lower().partition(b"content-length:")[2].split(b"\r")[0] or 0):
            return
        self.received = b""
        if b"messages" not in body:
            status = b"200 OK" if head.startswith(b"GET") else b"400 Bad Request"
            self.transport.write(
                b"HTTP/1.1 %s\r\ncontent-length: %d\r\n\r\n%s" % (status, len(MODELS), MODELS)
            )
            return
        headers = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
        self.transport.write(headers + event({"role": "assistant", "content": ""}))
        self.left = random.choices(TOKENS, k=random.randint(*LENGTHS))
        self.usage = {"prompt_tokens": 40, "completion_tokens": len(self.left) + 1}
        self.due = self.loop.time() + TTFT_S
        self.loop.call_at(self.due, self.send)

    def send(self) -> None:
        self.sent.value += 1
        if self.left:
            self.transport.write(self.left.pop())
            self.due += self.gap_s
            self.loop.call_at(self.due, self.send)
        else:
            self.transport.write(
                event({}, "stop") + event(None, usage=self.usage) + chunk("[DONE]") + b"0\r\n\r\n"
            )


def serve(listener: socket.socket, gap_s: float, sent: Any) -> None:
    async def run() -> None:
        loop = asyncio.get_running_loop()
        server = await loop.create_server(lambda: Connection(gap_s, sent), sock=listener, backlog=4096)
        await server.serve_forever()

    asyncio.run(run())


def cpu_per_token_s(command: list[str], folder: Path, sent: Any) -> float:
    """Run a client, and return its CPU time for a token between the first tenth of the tokens and the last."""
    readings, spent = [], {}
    with (folder / "log").open("w") as log:
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, cwd=folder)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                spent |= {one.pid: sum(one.cpu_times()[:2]) for one in (process, *process.children(True))}
                readings.append((sent.value, sum(spent.values())))
            time.sleep(0.25)
    if process.returncode:
        raise SystemExit((folder / "log").read_text()[-3000:])
    least, count = readings[0][0], readings[-1][0] - readings[0][0]
    first, *_, last = [one for one in readings if 0.1 < (one[0] - least) / count < 0.9]
    return (last[1] - first[1]) / (last[0] - first[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens-per-s", type=float, default=50, help="of each stream")
    parser.add_argument("--requests", type=int, default=1280)
    text_clients.add_peers(parser)
    args = parser.parse_args()
    gap_s, sent, cpu_s = 1 / args.tokens_per_s, multiprocessing.RawValue("q"), {}
    with socket.create_server(("127.0.0.1", 0)) as listener, tempfile.TemporaryDirectory() as scratch:
        multiprocessing.Process(target=serve, args=(listener, gap_s, sent), daemon=True).start()
        prompts = [f"Tell story number {number}." for number in range(args.requests)]
        load = Load(f"http://127.0.0.1:{listener.getsockname()[1]}", TOKENIZER, prompts, args.streams, 256)
        print(f"{'':10} {'TTFT error':>12} {'TPOT error':>12} {'CPU a token':>12}")
        for client, program in text_clients.programs(args).items():
            command = program + text_clients.arguments(client, load, folder := Path(scratch) / client)
            cpu_s[client] = cpu_per_token_s(command, folder, sent)
            ttft, tpot = text_clients.medians_ms(client, folder)
            errors = f"{ttft - 1000 * TTFT_S:+9.1f} ms {tpot / (1000 * gap_s) - 1:+12.2%}"
            print(f"{client:10} {errors} {1e6 * cpu_s[client]:9.0f} us", flush=True)
        result = json.loads((Path(scratch) / "genbench/run/result.json").read_text())
    print(
        f"genbench's lag: {1000 * result['performance']['client_lag_s']:.1f} ms",
        *result["warnings"],
        sep="\n",
    )
    if ours := len(cpu_s) > 1 and cpu_s.pop("genbench"):
        print(f"genbench takes {ours / min(cpu_s.values()):.2f} of the better peer's CPU time.")


if __name__ == "__main__":
    main()
