"""Run in the official environment: write the names and shapes that VBench's own networks save."""

import importlib
import json
import sys
from pathlib import Path

from official_runner import hide_host_packages

hide_host_packages()
import timm  # noqa: E402
from easydict import EasyDict  # noqa: E402
from vbench.third_party.RAFT.core.raft import RAFT  # noqa: E402
from vbench.third_party.tag2Text.tag2text import tag2text_caption  # noqa: E402

networks = {
    "dino": timm.create_model("vit_base_patch16_224", num_classes=0),  # DINO's ViT is a copy of timm's
    "amt": importlib.import_module("vbench.third_party.amt.networks.AMT-S").Model(),
    "raft": RAFT(EasyDict(small=False, mixed_precision=False, alternate_corr=False)),
    "tag2text": tag2text_caption(image_size=384, vit="swin_b"),
}
listing = {}
for name, network in networks.items():
    first_names = {}  # a tensor that layers share is saved under each of their names
    listing[name] = {
        key: {
            "shape": list(tensor.shape),
            "same_as": first_names.setdefault(tensor.data_ptr(), key),
            "integers": None if tensor.is_floating_point() else tensor.tolist(),
        }
        for key, tensor in network.state_dict().items()
    }
Path(sys.argv[1]).write_text(json.dumps(listing))
