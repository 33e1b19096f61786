"""Prompt sets: VBench's, COCO's, the project's own, and users' files."""

import hashlib
import json
import logging
import os
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from genbench import assets
from genbench.errors import InputError
from genbench.inputs import InputSet
from genbench.inputs.tables import Row, choose_column, column_name, read_rows
from genbench.records import AssetRecord, Sample

log = logging.getLogger(__name__)

MAX_PROMPT_CHARACTERS = 20_000
BUNDLED = {"mini-video": "prompts/mini-video.tsv", "mini-image": "prompts/mini-image.txt"}
KNOWN = ("vbench", "coco", *BUNDLED)

# Names of the prompt column, from the surest to the least sure.
COLUMNS = (
    ("prompt", "prompts", "prompt_en", "prompt_text", "text_prompt", "positive_prompt"),
    ("caption", "captions", "text", "texts"),
    ("description", "sentence"),
)
OPTIONAL_COLUMNS = ("id", "index", "group", "style", "scene", "dimensions", "seed", "negative_prompt")

GROUP_DIMENSIONS = {
    "motion": ("subject_consistency", "dynamic_degree", "motion_smoothness"),
    "style": ("appearance_style",),
    "scene": ("scene", "background_consistency"),
}
DIMENSIONS = tuple(name for names in GROUP_DIMENSIONS.values() for name in names)
OTHER_VBENCH_DIMENSIONS = (
    *("temporal_flickering", "multiple_objects", "human_action", "object_class", "color"),
    *("temporal_style", "overall_consistency", "aesthetic_quality", "imaging_quality"),
    "spatial_relationship",
)

# texts_digest() of MLPerf's two sets.
OFFICIAL_DIGESTS = {
    "af17254d6b76ea1a392261c6ce9eb7f9223a9636ea42af3d149cef1b4273293f": "vbench",
    "3488e63934017aebfdefdb42218443457ff0b5fab03d21fefe8b820a98be5c57": "coco",
}


def load(source: str) -> InputSet:
    """Read a known set by its name, or else a file."""
    if source == "vbench":
        return _vbench()
    if source == "coco":
        fetched = assets.fetch(assets.official("coco"))
        return _read(fetched.path, source, pinned=fetched.pinned)
    if source in BUNDLED:
        return _read(assets.bundled(BUNDLED[source]), source, pinned=True)
    path = Path(os.path.expanduser(source))  # noqa: PTH111
    if not source or not os.path.exists(path):  # noqa: PTH110 (pathlib raises on a long name or an unknown ~)
        raise InputError(f"There is no prompts file {source!r}. Give a path, or one of {', '.join(KNOWN)}.")
    return _read(path, path.name, pinned=False)


def texts_digest(samples: Sequence[Sample]) -> str:
    return hashlib.sha256(json.dumps([sample.text for sample in samples]).encode()).hexdigest()


def _vbench() -> InputSet:
    wheel = assets.fetch(assets.official("vbench"))
    with zipfile.ZipFile(wheel.path) as archive:
        entries = json.loads(archive.read("vbench/VBench_full_info.json"))
    scored = [entry for entry in entries if set(entry["dimension"]) & set(DIMENSIONS)]
    samples = _samples([Row(str(wheel.path), entry) for entry in scored])
    record = AssetRecord(sha256=wheel.sha256, pinned=wheel.pinned)
    return InputSet("vbench", samples, OFFICIAL_DIGESTS.get(texts_digest(samples)), {"prompts": record})


def _read(path: Path, name: str, pinned: bool) -> InputSet:
    samples = _samples(read_rows(path, [column for tier in COLUMNS for column in tier], OPTIONAL_COLUMNS))
    official = OFFICIAL_DIGESTS.get(texts_digest(samples))
    records = {"prompts": AssetRecord(sha256=assets.digest(path), pinned=pinned)}
    if official == "vbench":
        vbench = _vbench()
        if not any(sample.dimensions for sample in samples):
            samples = vbench.samples
            records["annotations"] = vbench.assets["prompts"]
        elif samples != vbench.samples:
            log.warning("%s has VBench's prompts with other annotations, so it is not MLPerf's set.", path)
            official = None
    return InputSet(name, samples, official, records)


def _samples(rows: Sequence[Row]) -> tuple[Sample, ...]:
    column = choose_column(rows, *COLUMNS)
    if column is None:
        raise InputError(
            f"{rows[0].where} has no `prompt`, only {', '.join(rows[0].cells)}. Rename the prompts' field."
        )
    samples: list[Sample] = []
    empty, unscored = [], []
    for row in rows:
        if column not in row.cells and row.cells.keys() - {"id", "index"}:
            raise InputError(
                f"{row.where} has no `{column}`, as the other rows do. Add it or delete the row."
            )
        text = row.text(column)
        if len(text) > MAX_PROMPT_CHARACTERS:
            raise InputError(
                f"{row.where}: the prompt has {len(text):,} characters, over the limit of "
                f"{MAX_PROMPT_CHARACTERS:,}. Shorten it, or put each prompt on a line of its own."
            )
        listed = _listed_dimensions(row)
        if not text:
            empty.append(row)
        elif listed and not set(listed) & set(DIMENSIONS):
            unscored.append(text)
        else:
            samples.append(_annotated(len(samples), text, row, listed))
    if empty:
        log.warning("Skipped %d row(s) with no `%s`; the first is %s.", len(empty), column, empty[0].where)
    if samples and unscored:
        log.warning("Skipped %d prompt(s) of VBench dimensions that MLPerf does not score.", len(unscored))
    if not samples and not unscored:
        raise InputError(f"{rows[0].where}: `{column}` is empty, here and in every row. Fill it in.")
    return tuple(samples or (Sample(index=index, text=text) for index, text in enumerate(unscored)))


def _listed_dimensions(row: Row) -> list[str]:
    value = row.cells.get("dimensions") or row.cells.get("dimension")
    if not value:
        return []
    words = column_name(" ".join(map(str, value)) if isinstance(value, list) else str(value))
    known = re.compile("|".join((*DIMENSIONS, *OTHER_VBENCH_DIMENSIONS)))
    # A column of this name may as well hold "1024x1024", which is no annotation.
    if known.sub("", words).strip("_") and not re.search(r"\d", words):
        raise InputError(
            f"{row.where}: {value!r} is not a list of VBench's dimensions. "
            f"Choose from {', '.join(DIMENSIONS)}, or rename the column."
        )
    return list(dict.fromkeys(known.findall(words)))


def _annotated(index: int, text: str, row: Row, listed: list[str]) -> Sample:
    style = row.text("style") or row.text("appearance_style") or _auxiliary(row, "appearance_style")
    scene = row.text("scene") or _auxiliary(row, "scene")
    group = row.text("group")
    if column_name(group) in GROUP_DIMENSIONS:
        group = column_name(group)
    dimensions = tuple(name for name in listed if name in DIMENSIONS) or GROUP_DIMENSIONS.get(group, ())
    needs = {"appearance_style": style, "scene": scene}
    if not dimensions and (style or scene):
        dimensions = tuple(name for name in DIMENSIONS if needs.get(name, True))
    for dimension, column in (("appearance_style", "style"), ("scene", "scene")):
        if dimension in dimensions and not needs[dimension]:
            raise InputError(
                f"{row.where} is marked for VBench's {dimension} but has no `{column}` to look for. "
                "Add that column, or take the row out of that group or dimension."
            )
    if not group and dimensions:
        group = next((name for name, own in GROUP_DIMENSIONS.items() if set(dimensions) <= set(own)), "")
    return Sample(
        index=index, text=text, group=group, dimensions=dimensions, style=style or None, scene=scene or None
    )


def _auxiliary(row: Row, dimension: str) -> str:
    """VBench nests an annotation under its dimension's name, two or three times over."""
    value: Any = row.cells.get("auxiliary_info")
    if not isinstance(value, dict):
        return ""
    while isinstance(value, dict):
        value = value.get(dimension)
    return value.strip() if isinstance(value, str) else ""
