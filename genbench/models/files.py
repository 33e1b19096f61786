"""Getting a model's folder: the user's own, a download from the Hub, or a build with random weights."""

import hashlib
import io
import json
import math
import re
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from genbench import assets, progress
from genbench.errors import InputError, first_line
from genbench.models import random_weights
from genbench.records import AssetRecord, Settings

CHECK_BYTES = 1_000_000_000  # hashing less than this is too quick to deserve a progress bar


@dataclass(frozen=True)
class Files:
    """The part of a repository that a family loads."""

    marker: str  # the file that shows which folder is the model's
    patterns: tuple[str, ...]
    networks: tuple[str, ...]  # the subfolders that must hold weights; "" is the folder itself
    variant: str | None = None  # preferred where the repository has it, such as "fp16"


@dataclass(frozen=True)
class Model:
    folder: Path
    files: tuple[str, ...]  # those that are used, relative to the folder
    record: AssetRecord

    def weights(self, network: str) -> list[Path]:
        paths = [self.folder / name for name in self.files if name.endswith(".safetensors")]
        return [path for path in paths if path.parent == self.folder / network]

    def variant(self, network: str) -> str | None:
        return _variant(self.weights(network)[0].name)

    def config(self, name: str) -> dict[str, Any]:
        try:
            return json.loads((self.folder / name).read_text("utf-8"))
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {self.folder / name}: {error}. Fetch the model again.") from error

    def parameters(self) -> dict[str, int]:
        """The number of stored values, by network. Reading the headers also finds truncated files."""
        counts: dict[str, int] = {}
        for name in self.files:
            if not name.endswith(".safetensors"):
                continue
            try:
                with safe_open(self.folder / name, "np") as file:
                    count = sum(math.prod(file.get_slice(key).get_shape()) for key in list(file.keys()))
            except (SafetensorError, OSError) as error:
                raise InputError(f"{self.folder / name} is damaged ({error}). Fetch it again.") from error
            network = name.rpartition("/")[0]
            counts[network] = counts.get(network, 0) + count
        return counts


def obtain(settings: Settings, files: Files) -> Model:
    if settings.model is None:
        return _describe(random_weights.build(settings.architecture), files, pinned=True)
    if Path(settings.model).is_dir():
        return _describe(_find(Path(settings.model), files.marker), files, pinned=False)
    if Path(settings.model).exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", settings.model):
        raise InputError(f"--model {settings.model} is neither a folder nor a Hub id such as owner/name.")
    folder = _download(settings.model, settings.revision, files)
    return _describe(folder, files, pinned=settings.revision is not None)


def is_present(settings: Settings, files: Files) -> bool:
    """Whether `obtain` would need no more disk."""
    if settings.model is None:
        return random_weights.folder(settings.architecture).exists()
    return Path(settings.model).is_dir() or _downloaded(settings.model, settings.revision, files) is not None


def _find(root: Path, marker: str) -> Path:
    """MLCommons' downloads keep the model a few levels down, as in stable_diffusion_fp16/checkpoint_pipe."""
    for depth in range(4):
        markers = sorted(root.glob("*/" * depth + marker))
        if len(markers) == 1:
            return markers[0].parent
        if markers:
            choices = ", ".join(str(path.parent) for path in markers[:4])
            raise InputError(f"{root} holds several models. Name one with --model: {choices}")
    raise InputError(f"{root} holds no {marker}. --model needs a folder in Hugging Face's layout.")


def _variant(name: str) -> str | None:
    match = re.search(r"\.(fp16|fp32|bf16)[.-]", name)
    return match[1] if match else None


def _select(names: list[str], files: Files) -> list[str]:
    """The matching files, with one variant of each network's weights."""
    names = sorted(name for name in names if any(fnmatch(name, pattern) for pattern in files.patterns))
    chosen = [name for name in names if ".safetensors" not in name]
    for network in sorted({name.rpartition("/")[0] for name in names}):
        weights = [name for name in names if ".safetensors" in name and name.rpartition("/")[0] == network]
        variants = [_variant(Path(name).name) for name in weights]
        best = next((variant for variant in (files.variant, None, *variants) if variant in variants), None)
        chosen += [name for name, variant in zip(weights, variants, strict=True) if variant == best]
    return chosen


def _describe(folder: Path, files: Files, pinned: bool) -> Model:
    paths = [path for depth in ("*", "*/*") for path in folder.glob(depth) if path.is_file()]
    names = _select([path.relative_to(folder).as_posix() for path in paths], files)
    sizes = {name: (folder / name).stat().st_size for name in names}
    large = sum(sizes.values()) > CHECK_BYTES
    whole = hashlib.sha256()
    with progress.task("Checking the weights", sum(sizes.values()), "B", shown=large) as advance:
        for name in names:
            sha256 = assets.remembered_sha256(folder / name)
            _check_blob(folder / name, sha256)
            whole.update(f"{name}:{sha256}\n".encode())
            advance(sizes[name])
    model = Model(folder, tuple(names), AssetRecord(sha256=whole.hexdigest(), pinned=pinned))
    for network in files.networks:
        if not model.weights(network):
            raise InputError(
                f"{folder / network} holds no .safetensors weights. genbench does not load pickled ones: "
                "use a copy of the model that is saved as safetensors."
            )
    for name in names:
        if ".index." in name:
            for shard in set(model.config(name).get("weight_map", {}).values()):
                if not (path := (folder / name).with_name(shard)).exists():
                    raise InputError(f"{path} is missing. Fetch the model again.")
    model.parameters()
    return model


def _check_blob(path: Path, sha256: str) -> None:
    """The Hub's cache links a large file to a blob that is named by its published sha256."""
    if path.is_symlink() and (blob := path.readlink()).parent.name == "blobs" and len(blob.name) == 64:
        if blob.name == sha256:
            return
        raise InputError(f"{path.resolve()} is damaged. Delete it, and it will be downloaded again.")


def _receipt(repository: str, revision: str | None, files: Files) -> Path:
    name = f"{repository.replace('/', '--')}@{revision or 'first-use'}.{files.variant or 'default'}.json"
    return assets.cache_dir() / "hub" / name


def _downloaded(repository: str, revision: str | None, files: Files) -> Path | None:
    from huggingface_hub import constants

    if not (receipt := _receipt(repository, revision, files)).exists():
        return None
    known = json.loads(receipt.read_text())
    models = Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
    folder = models / "snapshots" / known["revision"]
    return folder if all((folder / name).exists() for name in known["files"]) else None


def _download(repository: str, revision: str | None, files: Files) -> Path:
    """Into the Hub's own cache. A repository with no published revision stays at the one first used."""
    import huggingface_hub as hub

    if folder := _downloaded(repository, revision, files):
        return folder
    receipt = _receipt(repository, revision, files)
    if receipt.exists():
        revision = json.loads(receipt.read_text())["revision"]
    try:
        info = hub.model_info(
            repository, revision=revision, files_metadata=True, timeout=assets.NETWORK_TIMEOUT_S
        )
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
        names = _select(list(sizes), files)
        if files.marker not in names:
            raise InputError(f"{repository} has no {files.marker}. Name a model in Hugging Face's layout.")
        with progress.task(
            f"Downloading {repository}", sum(sizes[name] for name in names) or None, "B"
        ) as advance:
            folder = Path(
                hub.snapshot_download(
                    repository, revision=info.sha, allow_patterns=names, tqdm_class=_bar(advance)
                )
            )
    except InputError:
        raise
    except Exception as error:  # the client raises errors of its own, of its HTTP library and of the disk
        try:  # a copy that another tool downloaded
            return Path(
                hub.snapshot_download(
                    repository, revision=revision, allow_patterns=[files.marker], local_files_only=True
                )
            )
        except Exception:
            cause = first_line(error).partition(" (Request ID")[0]
            raise InputError(
                f"Cannot download {repository} from {hub.constants.ENDPOINT}/{repository} ({cause}). Check the "
                f"name and HF_TOKEN, or run `hf download {repository} --local-dir FOLDER` on another machine "
                "and pass --model FOLDER."
            ) from error
    receipt.unlink(missing_ok=True)
    with assets.building(receipt) as scratch:
        if scratch:
            scratch.write_text(json.dumps({"revision": folder.name, "files": names}))
    return folder


def _bar(advance: progress.Advance) -> Any:
    """A silent tqdm. The client counts the same bytes on more than one bar, so follow the furthest."""
    from tqdm import tqdm

    furthest = 0.0

    class Bar(tqdm):
        def __init__(self, *args: Any, name: str | None = None, **options: Any) -> None:
            super().__init__(*args, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *args: Any, **options: Any) -> None:
            nonlocal furthest
            if self.unit == "B" and self.n > furthest:
                advance(self.n - furthest)
                furthest = self.n

    return Bar
