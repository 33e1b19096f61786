"""The times of a stream's pieces, against a server in the same event loop, which sends one after each is read."""

import asyncio
import ssl
import time
from contextlib import nullcontext

import pytest
import trustme

from genbench.systems.endpoint import client, system

PIECES = [b"<%d>" % number for number in range(client.HELD_READS + 5)]
CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n"


@pytest.fixture(params=["http", "https"])
def tls(request, tmp_path, monkeypatch):
    if request.param == "http":
        return None
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    return context


@pytest.fixture(params=[system._new_loop, asyncio.new_event_loop], ids=["own", "asyncio"])
def talk(request, tls, caplog):
    """Runs `ask(client)` against a server that answers each connection with `answer(reader, writer)`."""

    async def both(answer, ask):
        async with await asyncio.start_server(answer, "127.0.0.1", 0, ssl=tls) as server:
            port = server.sockets[0].getsockname()[1]
            own = client.Client(f"{'https' if tls else 'http'}://127.0.0.1:{port}")
            try:
                await asyncio.wait_for(ask(own), 60)
            finally:
                await own.close()

    with asyncio.Runner(loop_factory=request.param) as runner:
        yield lambda answer, ask: runner.run(both(answer, ask))
    assert not caplog.get_records("call")


@pytest.mark.parametrize("ending", ["keep-alive", "close", "broken"])
def test_reads_that_wait_keep_the_times_at_which_they_arrived(talk, ending):
    written, found, connections, reads = [], [], [], asyncio.Queue()

    async def answer(reader, writer):
        connections.append(writer)
        for _ in range(2 if ending == "keep-alive" else 1):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(CHUNKED + (b"connection: close\r\n\r\n" if ending == "close" else b"\r\n"))
            await reads.get()
            for piece in PIECES:
                written.append(time.perf_counter())
                writer.write(b"%x\r\n%s\r\n" % (len(piece), piece))
                await reads.get()
            writer.write(b"" if ending == "broken" else b"0\r\n\r\n")
        writer.close()

    def can_wait(read):
        if is_piece := read.endswith(b">\r\n"):
            reads.put_nowait(read)
        return is_piece

    async def ask(own):
        for _ in range(2):
            with pytest.raises(client.Disconnected) if ending == "broken" else nullcontext():
                async with own.stream("GET", "stream", 1000) as reply:
                    reads.put_nowait("listening")
                    async for piece, at in reply.timed(can_wait):
                        found.append((piece, at, time.perf_counter()))

    talk(answer, ask)
    assert len(connections) == (1 if ending == "keep-alive" else 2)
    count = client.HELD_READS if ending == "broken" else len(PIECES)
    pieces, arrived, given = zip(*found[:count], strict=True)
    assert list(pieces) == PIECES[:count] == [piece for piece, *_ in found[len(found) // 2 :][:count]]
    bounds = [*written, float("inf")]
    assert all(bounds[place] < at < bounds[place + 1] for place, at in enumerate(arrived))
    assert written[client.HELD_READS - 1] < given[0] < written[client.HELD_READS + 1]


def test_a_body_of_a_stated_length_never_waits(talk):
    listening, found = asyncio.Event(), []

    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\n")
        await listening.wait()
        writer.write(b"body")
        await reader.read()
        writer.close()

    async def ask(own):
        async with own.stream("GET", "stream", 1000) as reply:
            listening.set()
            found.extend([piece async for piece, _ in reply.timed(lambda read: True)])

    talk(answer, ask)
    assert found == [b"body"]
