"""Profiles: the TOML files in each model family's folder, and users' own."""

from difflib import get_close_matches
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from genbench import tasks
from genbench.core import text
from genbench.core.errors import InputError, explain
from genbench.core.records import Profile

PATH_KEYS = ("model", "inputs", "latent", "documents", "reranker")
# What a profile says of its own model alone, with the values that another model gets.
OF_ITS_MODEL: dict[str, Any] = {
    "revision": None,
    "target": {},
    "baseline": None,
    "fidelity_db": None,
    "licence": None,
}


def _shipped(task: str) -> dict[str, Path]:
    return {path.stem: path for path in Path(__file__).parent.glob(f"*/profiles/{task}/*.toml")}


def names(task: str) -> list[str]:
    return sorted(_shipped(task))


def benchmark(task: str) -> Profile | None:
    """Return the profile that defines MLPerf's benchmark of a task, if MLPerf has one."""
    reference = load(task, "reference") if "reference" in _shipped(task) else None
    return reference if reference and reference.mlperf else None


def default(task: str) -> Profile:
    """Return `reference` if anyone can fetch it, else `mini`, else the profile that the task itself declares."""
    if "reference" in (shipped := names(task)) and not (reference := load(task, "reference")).needs.login:
        return reference
    if shipped:
        return load(task, "mini")
    return Profile.model_validate({"name": "default", "workload": task, **tasks.find(task).default_profile})


def load(task: str, source: str) -> Profile:
    """Return a shipped profile by name, or a file. A file's `base` names the shipped profile that it amends."""
    if source in names(task):
        path = _shipped(task)[source]
    elif not (path := Path(source)).is_file():
        choices = ", ".join(names(task))
        raise InputError(f"There is no {task} profile {source!r}. Use one of {choices}, or a TOML file.")
    fields = text.read_settings(path)
    if fields.setdefault("workload", task) != task:
        raise InputError(f"{path} is a profile for {fields['workload']}. Run it with that command.")
    if source not in names(task):
        for table, key in product((fields, fields.get("generation")), PATH_KEYS):
            value = table.get(key) if isinstance(table, dict) else None
            if isinstance(value, str) and value and (path.parent / value).exists():
                table[key] = str((path.parent / value).resolve())
    if isinstance(target := fields.get("target"), dict) and {} in target.values():
        raise InputError(
            f"The profile {path} has a target with no limit. Give it a min or a max, or take it out."
        )
    if (base := fields.pop("base", None)) is not None:
        if base not in names(task):
            raise InputError(f"{path}: base must be one of {', '.join(names(task))}, not {base!r}.")
        fields = _amend(load(task, base).model_dump(exclude={"mlperf"}), fields)
    for key in sorted(fields.keys() - Profile.model_fields.keys()):
        nearest = get_close_matches(key, Profile.model_fields, n=1)
        remedy = f"Write `{nearest[0]}`" if nearest else "Take it out"
        raise InputError(f"The profile {path} has the unknown key `{key}`. {remedy}: see docs/running.md.")
    try:
        return Profile.model_validate(fields | {"name": path.stem})
    except ValidationError as error:
        raise InputError(f"The profile {path} is not valid: {explain(error)}. See docs/running.md.") from None


def _amend(base: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    if fields.get("model", base["model"]) != base["model"]:
        base |= OF_ITS_MODEL
    if any(fields.get(key, base[key]) != base[key] for key in ("inputs", "judges")):
        base["target"] = {}
    if fields.keys() & {"model", "generation", "inputs"}:
        base["description"] = f"{base['name']}, amended"
    return _merged(base, fields)


def _merged(base: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Tables are amended key by key. The sizes of the networks describe one model, so they are replaced whole."""
    merged = base | fields
    for key in base.keys() & fields.keys() - {"parameters"}:
        if isinstance(base[key], dict) and isinstance(fields[key], dict):
            merged[key] = _merged(base[key], fields[key])
    return merged
