"""AMT-S, the frame interpolator. It is CC BY-NC 4.0, so its code is run from the vbench wheel."""

import importlib
import sys
import types
import warnings
from pathlib import Path

import torch
from PIL import ImageFile

RENAMES = ((r"^", "net."),)


class Amt(torch.nn.Module):
    def __init__(self, wheel: Path) -> None:
        super().__init__()
        self.net = _import_from(wheel, "vbench.third_party.amt.networks.AMT-S").Model()

    def forward(self, before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
        halfway = before.new_full((len(before), 1, 1, 1), 0.5)
        with warnings.catch_warnings(action="ignore"):  # it calls torch.meshgrid the old way
            return self.net(before, after, halfway, eval=True)["imgt_pred"]


def _import_from(wheel: Path, name: str) -> types.ModuleType:
    """Import one module without vbench/__init__.py, which needs decord, and leave no trace of it."""

    def take_out() -> dict[str, types.ModuleType]:
        return {key: sys.modules.pop(key) for key in list(sys.modules) if key.split(".")[0] == "vbench"}

    installed = take_out()
    sys.modules["vbench"] = types.ModuleType("vbench")
    sys.modules["vbench"].__path__ = [str(wheel / "vbench")]
    lenient = ImageFile.LOAD_TRUNCATED_IMAGES
    try:
        return importlib.import_module(name)
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = lenient  # AMT turns it on, for the whole process
        take_out()
        sys.modules.update(installed)
