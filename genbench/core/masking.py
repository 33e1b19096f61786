"""Takes secrets out of what is written for others to read.

Only a secret that looks like one, or that the environment holds, can be found. So the free text of engines and
servers is not written at all: see `errors.shareable`.
"""

import os
import re
from functools import lru_cache
from typing import Any, TypeVar

from pydantic import BaseModel

T = TypeVar("T")

MASK = "[masked]"
SHORTEST = 6  # a shorter value of a variable is taken to be a switch
_NAME = (
    r"(?:(?<![a-z])(?<!cache.)(?<!public.)(?:key|token|auth|authorization|cookie|sig|signature|credentials?|pat|dsn)"
    r"(?![a-z])|(?:api|access|auth|private)(?:key|token)|secret|passw(?:or)?d|passphrase"
    r"|(?<=[_-])(?:pass|pwd)(?![a-z]))[\w-]{0,40}"
)
_SWITCH = r"(?:-?[\d.]{1,5}|true|false|none|null)(?![^\s'\",;&])"
SECRET_NAME = re.compile(_NAME, re.I)
URL_PASSWORD = re.compile(r"://[^\s/:@]*:([^\s@]+)@")
# Each keeps its first group, and the rest of its match is the secret.
PATTERNS = [
    re.compile(pattern, re.I)
    for pattern in (
        r"(://)(?:[^\s/]*|[^\s/:@]*:[^\s@]*)(?=@)",
        r"(://[^\s?'\"]{1,2000}\?)[^\s'\"]+",
        r"(\bbearer\s+|\bauthorization\W{1,4}\w+ )[^\s'\"]{6,}",
        r"()\b(?:sk-|hf_|gh[pousr]_|github_pat_|xox[abps]-|eyJ)[\w.-]{16,}",
        rf"(^[\w=-]{{0,80}}?{_NAME}=)(?!{_SWITCH}).+",  # a whole argument
        rf"((['\"])[\w=-]{{0,80}}?{_NAME}=)(?!{_SWITCH})(?:(?!\2).)+",  # a quoted one
        rf"({_NAME}['\"]?\s*[=:]\s*(['\"]))(?:(?!\2).)+",
        rf"({_NAME}\s*[=:]\s*)(?!{_SWITCH}|bearer\b)[^\s'\",;&]+",
    )
]
# The fields of the records that hold what a user typed or a server said. The others hold figures, digests, genbench's
# own words, and the inputs, which a run cannot do without.
FREE_FIELDS = frozenset(
    {"command", "labels", "system", "server", "options", "description"}
    | {"model", "architecture", "endpoint", "set", "lora"}
    | {"stopped", "problem", "problems", "warnings", "deviations", "left_out"}
)


@lru_cache(1)
def _values(environment: tuple[tuple[str, str], ...]) -> list[str]:
    """Return the secrets in the environment, longest first."""
    found = {password for _, value in environment for password in URL_PASSWORD.findall(value)}
    # A variable may only say which file holds the secret.
    found |= {
        value.strip() for name, value in environment if SECRET_NAME.search(name) and not _is_path(value)
    }
    return sorted((value for value in found if len(value) >= SHORTEST), key=len, reverse=True)


def _is_path(value: str) -> bool:
    return os.sep in value and os.path.exists(value)  # noqa: PTH110  (Path.exists raises for a long value)


def mask(text: str) -> str:
    """Return the text without the environment's secrets, an address's credentials and query, or a named secret."""
    for value in _values(tuple(os.environ.items())):
        text = text.replace(value, MASK)
    for pattern in PATTERNS:
        text = pattern.sub(rf"\g<1>{MASK}", text)
    return text


def masked(value: T, free: bool = True) -> T:
    """Return a copy of JSON values with every text masked, or of a record with its free fields masked."""
    copy: Any = value
    if isinstance(value, BaseModel):
        fields = {name: masked(one, free or name in FREE_FIELDS) for name, one in value}
        copy = value.model_copy(update=fields)
    elif isinstance(value, list | tuple) and (free or any(isinstance(one, BaseModel) for one in value)):
        copy = type(value)(masked(one, free) for one in value)
    elif isinstance(value, dict) and free:
        copy = {
            mask(name): _hidden(one) if SECRET_NAME.search(name) else masked(one)
            for name, one in value.items()
        }
    elif isinstance(value, str) and free:
        copy = mask(value)
    return copy


def _hidden(value: Any) -> Any:
    """Return what stands for a value that has a secret's name. A switch or a small number is no secret."""
    return value if re.fullmatch(_SWITCH, str(value), re.I) else MASK
