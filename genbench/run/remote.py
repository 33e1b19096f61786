"""The part of planning and resuming that concerns an endpoint."""

import ipaddress
import json
import logging
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from genbench import profiles
from genbench.errors import InputError
from genbench.mlperf import deviations
from genbench.names import TaskName
from genbench.options import Options
from genbench.records import Deviation, Profile, Settings, Traffic
from genbench.systems.endpoint import client, discovery
from genbench.tasks import TASKS

log = logging.getLogger(__name__)

SYSTEM_BYTES = 100_000


@dataclass(frozen=True)
class Remote:
    settings: Settings
    system: dict[str, Any] | None
    deviations: list[Deviation]
    warnings: list[str]


def choose_profile(name: TaskName, options: Options) -> Profile:
    """`auto` looks at what the server runs: this machine's hardware says nothing."""
    if options.profile != "auto":
        return profiles.load(name, options.profile)
    candidates = [profiles.load(name, known) for known in profiles.names(name)]
    profile = discovery.choose_profile(options.endpoint or "", candidates)
    log.info("Profile %s, because the server runs %s.", profile.name, profile.model or profile.architecture)
    return profile


def examine(wanted: Settings, profile: Profile, traffic: Traffic, options: Options) -> Remote:
    system = read_system(options.system) if options.system else None
    task = TASKS[wanted.workload]
    at_once = {"single-stream": 1, "multi-stream": traffic.samples_per_query}.get(
        traffic.scenario, min(task.requests_at_once, options.samples or profile.samples)
    )
    changes = {
        "endpoint": (base := client.base_url(wanted.endpoint or "")),
        "batch_size": options.batch_size or at_once,
    }
    server = discovery.reach(settings := wanted.model_copy(update=changes))
    own = server.card and server.card.is_of(profile)  # --model may give the server's own name for it
    model = {"model": profile.model, "revision": profile.revision} if own else {}
    settings = settings.model_copy(update={"dialect": server.dialect} | model)
    warnings = []
    if client.api_key() and base.startswith("http:") and not is_loopback(httpx.URL(base).host):
        warnings.append("The key goes to the server unencrypted. Use https, or a tunnel.")
    if traffic.scenario == "multi-stream" and settings.batch_size < traffic.samples_per_query:
        warnings.append("--batch-size is less than a query, so its latency includes waiting in this client.")
    if system is not None and "system_name" not in system:
        warnings.append(
            f"{options.system.name if options.system else ''} has no system_name for reports to show."
        )
    found = deviations.of_server(settings, server.card, traffic)
    if not task.lossless and profile.fidelity_db is not None:
        found.append(Deviation(text="fidelity: estimated through the server's MP4 encoding", closed=True))
    return Remote(settings, system, found, warnings)


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def read_system(path: Path) -> dict[str, Any]:
    remedy = 'Give a JSON or TOML file such as {"system_name": "8 x H100"}; see docs/endpoints.md.'
    try:
        with path.open("rb") as file:
            if len(data := file.read(SYSTEM_BYTES + 1)) > SYSTEM_BYTES:
                raise ValueError(f"it is over {SYSTEM_BYTES:,} bytes")
        text = data.decode("utf-8-sig")
        found = tomllib.loads(text) if path.suffix.lower() == ".toml" else json.loads(text)
        if not isinstance(found, dict) or not found:
            raise ValueError("it holds no named values")
        # As run.json will hold it: TOML's dates become text, and NaN and broken characters are refused.
        return json.loads(json.dumps(found, default=str, allow_nan=False, ensure_ascii=False).encode())
    except (OSError, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read --system {path}: {cause}. {remedy}") from None
