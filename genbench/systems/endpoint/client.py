"""HTTP to one server. It never retries, and never goes to an address that the server or a proxy names.

aiohttp reads a streamed token in a third of httpx's time. It is imported on first use, so that a run with no
endpoint does not wait for it.
"""

import asyncio
import copy
import io
import json
import os
import re
import socket
import ssl
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from http.client import responses
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from genbench.core.errors import InputError, explain
from genbench.core.masking import MASK, mask
from genbench.core.version import __version__

T = TypeVar("T")

KEY_VARIABLE = "GENBENCH_API_KEY"
CONNECT_S = 10
# Under the 5 s after which uvicorn drops an idle connection: a request that met the drop would fail.
KEEP_ALIVE_S = 2
HEADER_BYTES = 1 << 16
SMALL_REPLY_BYTES = 1 << 20
QUOTED_CHARACTERS = 200
HELD_READS = 32
ROUTES = re.compile(r"(/v1(/(videos|images|audio|models|chat|completions)(/.*)?)?)?/*$")

_adapter = cache(TypeAdapter)


class Failure(Exception):
    """A request did not give what it should. The text reads on from "the server", and has none of its words."""

    def __init__(self, text: str, status: int | None = None, said: str = "") -> None:
        super().__init__(text)
        self.status = status
        self.said = said  # for the terminal alone, as it may hold anything

    def explained(self, sentences: str) -> str:
        """Return an error's message, in which the server's words follow the line that may be shared."""
        return f"{sentences}\nThe server said: {self.said}" if self.said else sentences


class Unserved(Failure):
    """The server refused the request or gave up on it, which a limit on the error rate may allow."""


class Disconnected(Unserved):
    """No connection could be made, or it broke."""


def api_key() -> str | None:
    """Return the key in the environment, or raise InputError if a header cannot hold it."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if key and not re.fullmatch(r"[!-~]+", key):
        raise InputError(f"{KEY_VARIABLE} holds a space or a character that is not ASCII. Set it again.")
    return key or None


def base_url(address: str, prefix: str = "/v1") -> str:
    """Return the address up to its routes' prefix. One that is refused is not repeated: it may hold a secret."""
    from yarl import URL

    if re.search("[@?#]", address):
        raise InputError(
            f"--endpoint takes no user name, password or query. Put the server's key in {KEY_VARIABLE}."
        )
    with suppress(ValueError):
        url = URL(address)
        if url.scheme in ("http", "https") and re.fullmatch(r"[\w.:-]+", url.host or "") and url.port:
            return ROUTES.sub("", str(url), count=1) + prefix
    raise InputError("--endpoint is not an HTTP address. Write it as http://localhost:8000.")


@dataclass(frozen=True)
class Reply:
    body: bytes
    headers: Mapping[str, str]

    def parse(self, kind: type[T]) -> T:
        """Return the body as a value of that type, or raise Failure."""
        try:
            return _adapter(kind).validate_json(self.body)  # type: ignore[arg-type]
        except ValidationError as error:
            said = f"what genbench cannot read ({_tidied(explain(error).lstrip(': '))})"
            raise Failure("sent a malformed reply", said=said) from None


class _TimedReads(asyncio.Protocol):
    """Stands between a connection and aiohttp until a reply ends, and notes when each read arrived.

    Reads that can wait are passed on several at a time. That takes less CPU than waking a task and the parsers
    for each token.
    """

    def __init__(self, response: Any, can_wait: Callable[[bytes], bool]) -> None:
        self.body, self.can_wait, self.held = response.content, can_wait, list[tuple[bytes, float]]()
        self.arrivals = deque([(self.body.total_bytes, time.perf_counter())])  # the body's length, and when
        # Only a chunked body has an end that cannot be taken for one more read.
        chunked = response.headers.get("transfer-encoding", "").lower() == "chunked"
        if chunked and response.connection and (transport := response.connection.transport):
            self.protocol = transport.get_protocol()
            transport.set_protocol(self)
            self.body.on_eof(lambda: transport.set_protocol(self.protocol))

    def data_received(self, data: bytes) -> None:
        self.held.append((data, time.perf_counter()))
        if not self.can_wait(data) or len(self.held) >= HELD_READS:
            self._pass_on()

    def _pass_on(self) -> None:
        held, self.held = self.held, []
        for data, at in held:
            self.protocol.data_received(data)
            self.arrivals.append((self.body.total_bytes, at))

    def connection_lost(self, error: Exception | None) -> None:
        self._pass_on()
        self.protocol.connection_lost(error)

    def pause_writing(self) -> None:
        self.protocol.pause_writing()

    def resume_writing(self) -> None:
        self.protocol.resume_writing()


class Stream:
    def __init__(self, response: Any, limit: int) -> None:
        self._response = response
        self.headers: Mapping[str, str] = response.headers
        self.pieces = _pieces(response, limit)  # the body, cut wherever the network cut it

    async def timed(self, can_wait: Callable[[bytes], bool]) -> AsyncIterator[tuple[bytes, float]]:
        """Yield the pieces, each with the time at which it arrived. `can_wait` is asked about each raw read."""
        arrivals, given = _TimedReads(self._response, can_wait).arrivals, 0
        async for block in self.pieces:
            start, end = given, given + len(block)
            while given < end:
                upto, at = arrivals.popleft() if arrivals else (end, time.perf_counter())
                if upto > given:
                    yield block[given - start : upto - start], at
                    given = min(upto, end)


class Client:
    """For one event loop. Each request in flight has a connection of its own, so none waits for a pool."""

    def __init__(self, address: str, prefix: str = "/v1") -> None:
        import certifi

        self.base, self.key = base_url(address, prefix), api_key()
        self._session: Any = None
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self.base.startswith("https:"):  # loading the certificates takes a while
            authorities = os.environ.get("SSL_CERT_FILE") or certifi.where()
            self._tls.load_verify_locations(authorities, os.environ.get("SSL_CERT_DIR") or None)

    def _open(self) -> Any:
        import aiohttp

        headers = {"User-Agent": f"genbench/{__version__}", "Accept-Encoding": "identity"}
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S, ssl=self._tls),
            headers=headers | ({"Authorization": f"Bearer {self.key}"} if self.key else {}),
            timeout=aiohttp.ClientTimeout(connect=CONNECT_S),
            cookie_jar=aiohttp.DummyCookieJar(),  # a balancer's cookie would send every request to one replica
            auto_decompress=False,  # a compressed body could be of any size
            max_field_size=HEADER_BYTES,
            middlewares=[_once],
            trust_env=False,
        )

    @asynccontextmanager
    async def stream(self, method: str, path: str, limit: int, **content: Any) -> AsyncIterator[Stream]:
        """Give a successful reply as it arrives. Entering and reading raise Failure, as does passing `limit` bytes.

        The content is `json`, `params`, or `files`: a form's parts, each a file name or None, a value and maybe a type.
        """
        self._session = self._session or self._open()
        if "files" in content:
            content["data"] = _form(content.pop("files"))
        url = f"{self.base}/{path}"
        with _disconnections():
            async with self._session.request(method, url, allow_redirects=False, **content) as response:
                if 200 <= (status := response.status) < 300:
                    yield Stream(response, limit)
                    return
                body = b"".join([piece async for piece in _pieces(response, SMALL_REPLY_BYTES)])
        kind = "a redirect, which is never followed" if 300 <= status < 400 else responses.get(status)
        text = f"answered {status} ({kind})" if kind else f"answered {status}"
        raise Unserved(text, status, self.quote(complaint(_decoded(body))))

    async def request(self, method: str, path: str, limit: int = SMALL_REPLY_BYTES, **content: Any) -> Reply:
        """Return the whole of a successful reply of at most `limit` bytes, or raise Failure."""
        async with self.stream(method, path, limit, **content) as reply:
            return Reply(b"".join([piece async for piece in reply.pieces]), reply.headers)

    async def probe(self, path: str) -> None:
        """GET on a new connection, as a server may be closing the one on which it reported an error."""
        fresh = copy.copy(self)
        fresh._session = None
        try:
            await fresh.request("GET", path)
        finally:
            await fresh.close()

    def redact(self, text: str) -> str:
        return text.replace(self.key, MASK) if self.key else text

    def quote(self, said: object) -> str:
        """Return what a server said, fit to be shown. Some repeat the key in an error."""
        return _tidied(self.redact(str(said)))

    async def close(self) -> None:
        if session := self._session:
            self._session = None
            await session.close()


def _form(parts: Mapping[str, tuple[Any, ...]]) -> Any:
    import aiohttp

    form = aiohttp.FormData(default_to_multipart=True)
    for name, (filename, value, *kind) in parts.items():
        value = io.BytesIO(value) if filename else value
        form.add_field(name, value, filename=filename, content_type=kind[0] if kind else None)
    return form


@contextmanager
def _disconnections() -> Iterator[None]:
    import aiohttp

    try:
        yield
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
        raise Disconnected(f"gave no whole reply ({_cause(error)})") from None


async def _once(request: Any, send: Any) -> Any:
    """aiohttp sends a GET again if it sees the connection break, so it is not left to see that."""
    with _disconnections():
        return await send(request)


def _tidied(text: str) -> str:
    text = "".join(sign if sign.isprintable() else " " for sign in mask(text[: 100 * QUOTED_CHARACTERS]))
    return " ".join(text.split())[:QUOTED_CHARACTERS]


async def _pieces(response: Any, limit: int) -> AsyncIterator[bytes]:
    size, status = 0, response.status
    with _disconnections():
        while piece := await response.content.readany():
            if (size := size + len(piece)) > limit:
                raise Failure(f"sent an oversized reply (status {status}, over {limit:,} bytes)", status)
            yield piece


def _cause(error: BaseException) -> str:
    """Return the system's own words, such as "Connection refused". Those of aiohttp may quote the server."""
    text, cause = type(error).__name__, error.__cause__
    while cause:
        if isinstance(cause, ssl.SSLError | socket.gaierror):
            text = str(cause)
        elif type(cause) is OSError or isinstance(cause, ConnectionError):
            text = os.strerror(cause.errno) if cause.errno else text
        inner = cause.exceptions[0] if isinstance(cause, ExceptionGroup) else None
        cause = inner or cause.__cause__ or cause.__context__
    return text


def _decoded(body: bytes) -> object:
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return body.decode(errors="replace")


def complaint(said: object) -> str:
    """Return the message in an error of OpenAI's, FastAPI's, ComfyUI's or a job's shape."""
    if isinstance(said, dict) and isinstance(nodes := said.get("node_errors"), dict) and nodes:
        said = list(nodes.values())
    for _ in range(5):
        if isinstance(said, list) and said:
            said = said[0]
        elif isinstance(said, dict):
            if isinstance(said.get("loc"), list):
                return f"{'.'.join(map(str, said['loc']))}: {said.get('msg')}"
            if said.get("details") and said.get("message"):
                return f"{said['message']}: {said['details']}"
            said = said.get("message") or said.get("error") or said.get("errors") or said.get("detail")
    return said if isinstance(said, str) else ""
