"""How a family describes the shapes of its networks, so that they can be built with random weights."""

from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from genbench.errors import InputError

BYTE_VOCABULARY = 259  # 256 bytes, and the padding, start and end tokens
PAD_TOKEN, START_TOKEN, END_TOKEN = 256, 257, 258


@dataclass(frozen=True)
class Network:
    kind: str  # its class, as "library:Name"
    config: dict[str, Any]
    gains: dict[str, float] = field(default_factory=dict)  # factors for the random parameters, by pattern


@dataclass(frozen=True)
class Architecture:
    networks: dict[str, Network]  # by subfolder; "" is the folder itself
    index: dict[str, Any] | None = None  # the rest of a diffusers pipeline's model_index.json
    scheduler: dict[str, Any] | None = None
    tokenizers: dict[str, int] = field(default_factory=dict)  # subfolder -> most tokens
    storage: str = "bfloat16"


def known(family: str = "*") -> dict[str, Architecture]:
    """The architectures of one family, or of all, by name."""
    modules = sorted(Path(__file__).parent.glob(f"{family}/architectures.py"))
    tables = (
        resolve_name(f"genbench.models.{path.parent.name}.architectures:ARCHITECTURES") for path in modules
    )
    return {name: architecture for table in tables for name, architecture in table.items()}


def find(name: str | None) -> Architecture:
    if name not in (architectures := known()):
        raise InputError(
            f"Random weights need the profile's `architecture` to be one of {', '.join(architectures)}. "
            "Set it, or name a model."
        )
    return architectures[name]
