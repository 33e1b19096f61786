"""Profiles: the TOML files beside this one, and users' own."""

import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from genbench.errors import InputError, explain
from genbench.names import WorkloadName
from genbench.records import Profile

SHIPPED = Path(__file__).parent
PATH_KEYS = ("model", "inputs", "latent")


def names(workload: WorkloadName) -> list[str]:
    return sorted(path.stem for path in (SHIPPED / workload).glob("*.toml"))


def load(workload: WorkloadName, source: str) -> Profile:
    """A shipped profile by name, or a file. A file's `base` names the shipped profile that it amends."""
    if source in names(workload):
        path = SHIPPED / workload / f"{source}.toml"
    elif not (path := Path(source)).is_file():
        choices = ", ".join(names(workload))
        raise InputError(f"There is no {workload} profile {source!r}. Use one of {choices}, or a TOML file.")
    try:
        fields = tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, OSError) as error:
        raise InputError(f"Cannot read the profile {path}: {error}. It must be TOML, in UTF-8.") from error
    if fields.setdefault("workload", workload) != workload:
        raise InputError(f"{path} is a profile for {fields['workload']}. Run it with that command.")
    if source not in names(workload):
        for key in PATH_KEYS:
            if isinstance(value := fields.get(key), str) and (path.parent / value).exists():
                fields[key] = str((path.parent / value).resolve())
    if (base := fields.pop("base", None)) is not None:
        if base not in names(workload):
            raise InputError(f"{path}: base must be one of {', '.join(names(workload))}, not {base!r}.")
        fields = _amend(load(workload, base).model_dump(), fields)
    try:
        return Profile.model_validate(fields | {"name": path.stem})
    except ValidationError as error:
        raise InputError(
            f"The profile {path} is not valid: {explain(error)}. See docs/workloads.md."
        ) from None


def _amend(base: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    if fields.get("model", base["model"]) != base["model"]:
        base |= {"revision": None, "target": {}, "baseline": None, "fidelity_db": None}
    if any(fields.get(key, base[key]) != base[key] for key in ("inputs", "judges")):
        base["target"] = {}
    if fields.keys() & {"model", "generation", "inputs"}:
        base["description"] = f"{base['name']}, amended"
    tables = [key for key in ("generation", "needs") if isinstance(fields.get(key), dict)]
    return base | fields | {key: base[key] | fields[key] for key in tables}
