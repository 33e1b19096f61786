"""The files of a scoring model of transformers that is named by its Hub id or its folder."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from genbench.core import assets
from genbench.core.errors import InputError, first_line
from genbench.core.records import AssetRecord

SETTINGS = ("*.json", "*.txt", "*.model")
WEIGHTS = ("model.safetensors", "model-*.safetensors")


def folder(name: str, role: str) -> Path:
    """Return the model's folder, downloaded if need be. `role` is what it scores, such as "alignment"."""
    if Path(name).is_dir():
        found = Path(name)
    elif re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        found = _download(name, role)
    else:
        raise InputError(
            f"Cannot use {name} as the {role} model: it is neither a folder nor a Hub id. Name another."
        )
    if not _files(found, WEIGHTS):
        raise InputError(
            f"Cannot use {name} as the {role} model: it has no model.safetensors, and genbench does not load "
            "pickled weights. Name a copy that is saved as safetensors."
        )
    return found


def records(name: str, role: str) -> dict[str, AssetRecord]:
    files = _files(folder(name, role), SETTINGS + WEIGHTS)
    listing = "".join(f"{path.name}:{assets.remembered_sha256(path)}\n" for path in files)
    return {f"{role} model": AssetRecord(sha256=hashlib.sha256(listing.encode()).hexdigest(), pinned=False)}


def _download(repository: str, role: str) -> Path:
    """Return the snapshot in the Hub's cache. It stays at the revision first used, and then needs no network."""
    from huggingface_hub import constants, snapshot_download

    name = repository.replace("/", "--")
    receipt = assets.cache_dir() / "hub" / f"{name}.{role}"
    revision, *files = receipt.read_text().splitlines() if receipt.exists() else ["main"]
    folder = Path(constants.HF_HUB_CACHE, f"models--{name}", "snapshots", revision)
    if files and all((folder / file).exists() for file in files):
        return folder
    try:
        with assets.download_progress(repository) as bar:
            patterns = {"allow_patterns": [*SETTINGS, *WEIGHTS], "ignore_patterns": ["*/*"]}
            folder = Path(snapshot_download(repository, revision=revision, tqdm_class=bar, **patterns))  # type: ignore[call-overload]
    except Exception as error:  # the client raises errors of its own, of its HTTP library and of the disk
        raise InputError(
            f"Cannot download the {role} model {repository} ({first_line(error)}). Check the name and "
            "HF_TOKEN, or download it on another machine and name its folder."
        ) from error
    if _files(folder, WEIGHTS):
        names = [path.name for path in _files(folder, SETTINGS + WEIGHTS)]
        with assets.building(receipt) as scratch:
            if scratch:
                scratch.write_text("\n".join([folder.name, *names]))
    return folder


def _files(folder: Path, patterns: Sequence[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern)})
