"""POST /v1/audio/speech: a text is sent, and its speech is timed as it streams back."""

import io
import re
import struct
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from genbench.core.errors import BrokenOutput
from genbench.models.base import Chunk, Output
from genbench.systems.base import Job
from genbench.systems.endpoint.client import Failure
from genbench.systems.endpoint.exchanges import Exchange, Route, Tidying
from genbench.tasks.tts_sound import HEADER, MAX_CHANNELS, RATES_HZ, Sound

# Room for a minute of stereo floats at 48 kHz, and for a fifth of a second for each character.
SPARE_BYTES, BYTES_PER_CHARACTER = 24_000_000, 80_000
ENCODINGS = {(1, 8): "PCM_U8", (1, 16): "PCM_16", (1, 24): "PCM_24", (1, 32): "PCM_32", (3, 32): "FLOAT"}
EXTENSIBLE = 0xFFFE  # a WAV format whose real one follows
AFTER_SAMPLES = (b"RIFF", b"LIST", b"id3 ", b"ID3 ")  # some servers send a whole file for each sentence
COMPRESSED = re.compile(rb"ID3|fLaC|OggS|\xff[\xf1\xf2\xf3\xf9\xfa\xfb\xe3]")


class Layout(NamedTuple):
    encoding: str
    channels: int
    rate: int
    frame_bytes: int
    start: int  # of the samples
    size: int  # as the header states it, which a server that streams cannot know


def layout_of(body: bytes | bytearray) -> Layout | None:
    """Return what a WAV file's header says. None: it is no WAV file, or its header has not all arrived."""
    at, stated = 12, b""
    while body.startswith(b"RIFF") and at + 8 <= len(body):
        name, size = struct.unpack_from("<4sI", body, at)
        if name == b"data":
            kind, channels, rate, bits, real_kind = struct.unpack_from("<HHI6xH8xH", stated + bytes(26))
            encoding = ENCODINGS.get((real_kind if kind == EXTENSIBLE else kind, bits))
            if not (encoding and 0 < channels <= MAX_CHANNELS and RATES_HZ[0] <= rate <= RATES_HZ[1]):
                raise Failure(
                    f"sent a WAV file that is not plain audio ({bits} bits, {channels} channels, {rate} Hz)"
                )
            return Layout(encoding, channels, rate, channels * bits // 8, at + 8, size)
        if name == b"fmt ":
            stated = bytes(body[at + 8 : at + 8 + size])
        at += 8 + size + size % 2
    return None


class VoiceExchange(Exchange):
    async def make(self, job: Job, tidying: Tidying) -> Output:
        text, body, layout, frames = job.request.sample.prompt, bytearray(), None, 0
        fields = {"model": self.model, "input": text} | self.route.fields(self.settings, job.request.sample)
        limit = SPARE_BYTES + BYTES_PER_CHARACTER * len(text)
        async with self.client.stream("POST", self.route.path, limit, json=fields) as reply:
            rate = _stated_rate(reply.headers)
            async for piece in reply.pieces:
                body += piece
                if not layout and rate and len(body) >= 4 and not _is_file(body, reply.headers):
                    body[:0] = HEADER.pack(b"RIFF", 0, b"WAVE", b"fmt ", 16, 1, 1, rate, 0, 2, 16, b"data", 0)
                layout = layout or layout_of(body)
                if layout and (new := (len(body) - layout.start) // layout.frame_bytes - frames):
                    job.chunk(Chunk(new))
                    frames += new
        if not (frames or _is_file(body, reply.headers)):
            kind = self.client.quote(reply.headers.get("content-type", "of no stated type"))
            raise Failure("sent no audio that states its sample rate", said=f"{len(body):,} bytes, {kind}")
        if layout and rate not in (None, layout.rate):
            raise Failure(f"states two sample rates, {rate} and {layout.rate} Hz")
        cut = reply.headers.get("x-audio-truncated", "").lower() not in ("", "0", "false")
        return Output(bytes(body), "is cut off, as the server's x-audio-truncated says" if cut else None)

    def for_keeping(self, output: Output) -> Output:
        assert isinstance(output.data, bytes)
        try:
            return replace(output, data=_decoded(output.data).wav())
        except (BrokenOutput, Failure) as fault:
            return replace(output, data=None, problem=f"is unusable: {fault}")


def _stated_rate(headers: Mapping[str, str]) -> int | None:
    stated = re.fullmatch(r"\s*([0-9]{1,6})\s*", headers.get("x-audio-sample-rate", ""))
    stated = stated or re.match(r"audio/pcm.*rate=([0-9]{1,6})\b", headers.get("content-type", ""))
    return int(stated[1]) if stated else None


def _is_file(body: bytearray, headers: Mapping[str, str]) -> bool:
    """Say whether the body is a file, and not bare samples, whose first bytes can look like an MP3 frame."""
    bare = "pcm" in headers.get("content-type", "")
    return body.startswith(b"RIFF") or (not bare and COMPRESSED.match(body) is not None)


def _decoded(body: bytes) -> Sound:
    if not body.startswith(b"RIFF"):
        with tempfile.TemporaryDirectory(prefix="genbench-") as scratch:
            (path := Path(scratch, "reply")).write_bytes(body)
            try:
                return Sound.of_file(path)
            except BrokenOutput as fault:
                raise BrokenOutput(str(fault).replace(str(path), "the reply")) from None
    parts, rates = [], set()
    while layout := layout_of(body):
        stop = layout.start + layout.size + layout.size % 2
        stop = stop if body.startswith(AFTER_SAMPLES, stop) else len(body)
        form = {"samplerate": layout.rate, "channels": layout.channels, "subtype": layout.encoding}
        raw = io.BytesIO(body[layout.start : stop])
        samples, _ = soundfile.read(
            raw, dtype="float32", always_2d=True, format="RAW", endian="LITTLE", **form
        )
        parts.append(samples.mean(axis=1))
        rates.add(layout.rate)
        body = body[stop:]
    if len(rates) != 1:
        raise BrokenOutput("the reply changes its sample rate" if rates else "the reply ends in its header")
    return Sound.of_channels(np.concatenate(parts), *rates)


# WAV streams on the common servers, and unlike pcm it states its own rate. A server tells the language from the text.
ROUTE = Route(
    "audio/speech",
    VoiceExchange,
    fixed={"response_format": "wav", "stream_format": "audio"},
    lacks=("language",),
)
