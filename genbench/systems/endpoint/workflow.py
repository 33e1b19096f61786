"""A ComfyUI workflow in API format: where its prompt, seed, size and output are, and how to fill them in."""

import copy
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple, NoReturn

from genbench.core.errors import InputError
from genbench.core.text import read_text

Graph = dict[str, Any]

EXPORT = "In ComfyUI, choose Export (API) in the File or Workflow menu, and give that file."
ROLES = ("prompt", "negative", "seed", "image", "output")
SLOT_NAMES = {"negative_prompt": "negative"}  # where a request's name for a setting is not its role's
TEXT_INPUTS = (
    *("text", "prompt", "positive_prompt", "user_prompt", "text_g", "text_l"),
    *("clip_g", "clip_l", "t5xxl", "llama", "bert", "mt5xl"),
)
PRIMITIVE_INPUTS = ("value", "string")
SEED_INPUTS = ("seed", "noise_seed")
PICTURE_INPUTS = (
    *("video", "images", "image", "frames", "pixels"),
    *("samples", "latent_image", "latent", "image_embeds"),
)
MODEL_INPUTS = ("ckpt_name", "unet_name", "model_name", "model", "lora_name")
# Nodes of these classes change the size or the frame count by an amount that the workflow does not state.
RESIZES, RETIMES = re.compile("scale|resize|pad|stitch", re.I), re.compile("VFI|interpolat|repeat|trim", re.I)
# ComfyUI's cache is keyed on all of a node's inputs, and a node is passed only those that it declares.
UNUSED_INPUT = "genbench_request"
SWITCH_INPUTS = {"switch", "on_true", "on_false"}


class Slot(NamedTuple):
    """An input that holds a value, and not a link."""

    node: str
    name: str


def read(path: Path) -> Graph:
    """Return the nodes of a workflow file by their ids, or raise InputError."""
    try:
        graph = json.loads(read_text(path), parse_constant=str)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}). {EXPORT}") from None
    if isinstance(graph, dict) and isinstance(graph.get("nodes"), list):
        raise InputError(f"{path} is in the editor's format, which ComfyUI's server does not take. {EXPORT}")
    if isinstance(graph, dict) and isinstance(graph.get("prompt"), dict):  # a whole request to /prompt
        graph = graph["prompt"]
    if not isinstance(graph, dict) or not graph:
        raise InputError(f"{path} holds no nodes. {EXPORT}")
    for key, node in graph.items():
        if not (isinstance(node, dict) and isinstance(node.get("inputs"), dict)):
            raise InputError(f"{path}: {key!r} is not a node with inputs. {EXPORT}")
        if not isinstance(node.get("class_type"), str):
            raise InputError(f"{path}: node {key} has no class_type. Install its custom node. {EXPORT}")
        for source in filter(None, map(_source, node["inputs"].values())):
            if source not in graph:
                raise InputError(f"{path}: node {key} is linked to node {source}, which is absent. {EXPORT}")
    return graph


def _source(value: object) -> str | None:
    """Return the id of the node that an input is linked to."""
    is_link = isinstance(value, list) and len(value) == 2 and isinstance(value[0], str)
    return value[0] if is_link and isinstance(value[1], int) else None  # type: ignore[index]


def _constant(graph: Graph, slot: Slot) -> Slot:
    """Return the slot of the primitive node that feeds this one, however many lie between, or else this one."""
    for _ in graph:  # a damaged file may have a circle
        source = _source(graph[slot.node]["inputs"][slot.name])
        names = list(graph[source]["inputs"]) if source else []
        if not source or len(names) != 1 or names[0] not in PRIMITIVE_INPUTS:
            break
        slot = Slot(source, names[0])
    return slot


def _past_switches(graph: Graph) -> Graph:
    """Return a copy in which what follows a switch is linked to the branch that it takes, if that is known."""
    graph = copy.deepcopy(graph)
    for _ in range(len(graph)):  # one switch may feed another
        taken = {}
        for key, node in graph.items():
            if node["inputs"].keys() == SWITCH_INPUTS:
                slot = _constant(graph, Slot(key, "switch"))
                if isinstance(is_on := graph[slot.node]["inputs"][slot.name], bool):
                    taken[key] = node["inputs"]["on_true" if is_on else "on_false"]
        links = [
            (node["inputs"], name, taken[source])
            for node in graph.values()
            for name, value in node["inputs"].items()
            if (source := _source(value)) in taken
        ]
        if not links:
            break
        for inputs, name, value in links:
            inputs[name] = value
    return graph


class Workflow:
    """The nodes that lead to one output. `slots` says where each setting is, by its name in a request."""

    def __init__(self, graph: Graph, named: Mapping[str, str], is_video: bool) -> None:
        if unknown := named.keys() - set(ROLES):
            raise InputError(f"--node has no role {min(unknown)!r}. Use {', '.join(ROLES)}.")
        self.graph = graph
        self.output = self._known("output", named["output"]) if "output" in named else self._saver(is_video)
        self._given = {key: graph[key] for key in self._upstream()}
        self.graph = _past_switches(self._given)
        self.graph = {key: self.graph[key] for key in self._upstream()}
        scale = "guidance" if self._having("guidance") else "cfg"
        self.slots = self._picture_slots(is_video) | {
            "steps": self._all_slots("steps", int),
            "guidance": self._all_slots(scale, float),
        }
        for role, names, kind in (
            ("prompt", TEXT_INPUTS, str),
            ("negative", ("negative_prompt", *TEXT_INPUTS), str),
            ("seed", SEED_INPUTS, int),
            ("image", ("image",), str),
        ):
            given = role in named
            self.slots[role] = self._named(role, named[role], names, kind) if given else self._find(role)
        if "prompt" not in named and len({self.value(slot) for slot in self._firsts("prompt")}) != 1:
            self._ask("prompt", self._nodes("prompt"))

    def slots_of(self, name: str) -> list[Slot]:
        return self.slots.get(SLOT_NAMES.get(name, name), [])

    def value(self, slot: Slot) -> Any:
        return self.graph[slot.node]["inputs"][slot.name]

    def setting(self, name: str) -> Any:
        """Return the workflow's value for a setting, or None if it has none or its nodes disagree."""
        values = {self.value(slot) for slot in self._firsts(name)}
        return values.pop() if len(values) == 1 else None

    def model(self) -> str | None:
        """Return the files that its loaders name, without their folders and suffixes."""
        loaders = [key for key, node in self.graph.items() if "loader" in node["class_type"].lower()]
        slots = [slot for name in MODEL_INPUTS for slot in self._slots(loaders, [name], str)]
        # It may be a URL.
        names = (PureWindowsPath(self.value(slot).partition("?")[0]).stem for slot in slots)
        return " + ".join(dict.fromkeys(names)) or None

    def unknown(self) -> list[str]:
        """Return the settings that cannot be read. A switch that cannot be followed may choose between models."""
        unknown = ["steps"] if self.setting("steps") is None else []
        if self.setting("guidance") is None and (unknown or self._having("guidance") or self._having("cfg")):
            unknown.append("guidance")
        switches = [key for key, node in self.graph.items() if "switch" in node["class_type"].lower()]
        fed = {key for switch in switches for key in self._upstream(start=switch)}
        return unknown + ["model"] * any("loader" in self.graph[key]["class_type"].lower() for key in fed)

    def roles(self) -> str:
        """Return which node is which, in words."""
        nodes = {role: self._nodes(role) for role in ROLES} | {"output": [self.output]}
        return "; ".join(
            f"{role} {', '.join(map(self._label, keys))}" for role, keys in nodes.items() if keys
        )

    def sha256(self) -> str:
        """Return the hash of what is run. Titles, the file's layout and nodes that lead nowhere do not count."""
        content = {key: [node["class_type"], node["inputs"]] for key, node in self._given.items()}
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    def must_run(self) -> set[str]:
        """Return the nodes whose work is a sample's: those of the prompt and the seed, and all that follow."""
        starts = {*self._nodes("prompt"), *self._nodes("seed"), self.output}
        return {key for key in self.graph if starts.intersection(self._upstream(start=key))}

    def filled(self, values: Mapping[str, Any], token: str) -> Graph:
        """Return a copy with the values that it has a place for. A new `token` defeats ComfyUI's cache."""
        graph = copy.deepcopy(self.graph)
        for name, value in values.items():
            if name == "prompt" or value != self.setting(name):
                for slot in self.slots_of(name):
                    graph[slot.node]["inputs"][slot.name] = value
        for key in (*self._nodes("prompt"), *self._nodes("seed")):
            graph[key]["inputs"][UNUSED_INPUT] = token
        return graph

    def check_settable(self, name: str) -> None:
        """Raise InputError unless there is one clear place for that setting."""
        nodes, name = self._nodes(name), SLOT_NAMES.get(name, name)
        if name in ROLES and (not nodes or (name == "image" and len(nodes) > 1)):
            self._ask(name, nodes)
        if name not in ROLES and len(nodes) != 1:
            raise InputError(
                f"The workflow has {len(nodes)} nodes that set the {name}, so genbench cannot set it. "
                "Change it in the workflow."
            )

    def _nodes(self, name: str) -> list[str]:
        return list(dict.fromkeys(slot.node for slot in self.slots_of(name)))

    def _firsts(self, name: str) -> list[Slot]:
        """Return one slot of each node, as an encoder may have several texts. Of seeds, return the earliest."""
        slots = list({slot.node: slot for slot in reversed(self.slots_of(name))}.values())
        return slots[:1] if name == "seed" else slots

    def _upstream(self, follows: Callable[[str], bool] = bool, start: str | None = None) -> list[str]:
        """Return the output and the nodes that feed it through inputs that `follows` accepts, nearest first."""
        keys = [start or self.output]
        for key in keys:
            for name, value in self.graph[key]["inputs"].items():
                if (source := _source(value)) and follows(name) and source not in keys:
                    keys.append(source)
        return keys

    def _slots(self, keys: Iterable[str], names: Iterable[str], kind: type) -> list[Slot]:
        """Return those nodes' inputs of those names and that type, or the primitive nodes that feed them."""
        slots = []
        for slot in (Slot(key, name) for key in keys for name in names if name in self.graph[key]["inputs"]):
            slot = _constant(self.graph, slot)
            if type(self.value(slot)) in ((int, float) if kind is float else (kind,)):
                slots.append(slot)
        return list(dict.fromkeys(slots))

    def _having(self, name: str) -> list[str]:
        return [key for key, node in self.graph.items() if name in node["inputs"]]

    def _all_slots(self, name: str, kind: type) -> list[Slot]:
        """Return the slots of every input of that name, or none if one of them is computed by the server."""
        keys = self._having(name)
        return (
            self._slots(keys, [name], kind) if all(self._slots([key], [name], kind) for key in keys) else []
        )

    def _saver(self, is_video: bool) -> str:
        savers = {
            key: node["inputs"].keys()
            for key, node in self.graph.items()
            if "filename_prefix" in node["inputs"] and node["inputs"].keys() & {"images", "video"}
        }
        keys = [
            key for key, names in savers.items() if bool(names & {"video", "fps", "frame_rate"}) == is_video
        ]
        if savers and not keys:
            kind = "image" if is_video else "video"
            raise InputError(
                f"The workflow saves only {kind}s. Run `genbench {kind}`, or give --node output=ID."
            )
        keys = keys or [key for key, node in self.graph.items() if node["class_type"] == "PreviewImage"]
        return keys[0] if len(keys) == 1 else self._ask("output", keys)

    def _find(self, role: str) -> list[Slot]:
        if role == "seed":  # the second of two samplers may go on with the first one's noise
            noisy = [key for key, node in self.graph.items() if node["inputs"].get("add_noise") != "disable"]
            return self._slots(noisy, SEED_INPUTS, int)
        if role == "image":
            return self._slots(self.graph, ["image"], str)
        positive = self._upstream(lambda name: not name.startswith("negative"))
        if role == "prompt":
            return self._slots(positive, TEXT_INPUTS, str)
        negative = self._slots([key for key in self.graph if key not in positive], TEXT_INPUTS, str)
        return negative + self._slots(self.graph, ["negative_prompt"], str)

    def _named(self, role: str, text: str, names: Iterable[str], kind: type) -> list[Slot]:
        """Return the slots of `ID` or `ID.INPUT`, or of several with + between them."""
        slots = []
        for key, _, name in (part.partition(".") for part in text.split("+")):
            wanted = [name] if name else [*names, *PRIMITIVE_INPUTS]
            if not (own := self._slots([self._known(role, key)], wanted, kind)):
                raise InputError(
                    f"Node {self._label(key)} has no input that holds a {role}. Write --node {role}={key}.INPUT "
                    f"with one of its inputs that is not linked: {', '.join(self.graph[key]['inputs'])}."
                )
            slots += own[:1] if own[0].name == "negative_prompt" else own
        return slots

    def _picture_slots(self, is_video: bool) -> dict[str, list[Slot]]:
        """Return the slots of the size, frame count and rate, in the last nodes that the pixels pass through."""
        path = self._upstream(PICTURE_INPUTS.__contains__)

        def nearest(names: list[str], hidden_by: re.Pattern[str] | None = None) -> list[Slot]:
            for key in path:
                if slots := [slot for slot in self._slots([key], names, float) if self.value(slot) > 0]:
                    return slots[:1]
                node = self.graph[key]
                if node["inputs"].keys() & set(names) or (hidden_by and hidden_by.search(node["class_type"])):
                    break
            return []

        slots = {name: nearest([name], RESIZES) for name in ("width", "height")}
        if not is_video:
            if any(self.value(slot) > 1 for slot in nearest(["batch_size"])):
                raise InputError("The workflow makes several images for a prompt. Set its batch_size to 1.")
            return slots
        frames = nearest(["length", "num_frames", "video_frames", "batch_size"], RETIMES)
        is_computed = frames and frames[0].name == "batch_size" and self.value(frames[0]) == 1
        return slots | {"frames": [] if is_computed else frames, "fps": nearest(["fps", "frame_rate"])}

    def _known(self, role: str, key: str) -> str:
        if key not in self.graph:
            raise InputError(f"--node {role}={key}: no node of that id leads to the workflow's output.")
        return key

    def _label(self, key: str) -> str:
        return f"{key} ({self.graph[key]['class_type']})"

    def _ask(self, role: str, keys: list[str]) -> NoReturn:
        problem = f"The workflow has no clear {role} node"
        if keys:
            problem = f"The workflow's {role} may be node {' or '.join(map(self._label, keys))}"
        raise InputError(f"{problem}. Name it with --node {role}=ID.")
