"""What differs between two runs: hardware, driver, libraries, model files and settings."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from genbench.core.history import Attempt, History, Startup
from genbench.core.masking import masked
from genbench.core.records import Run
from genbench.core.result import Change
from genbench.core.store import RunFolder

Facts = dict[str, dict[str, str]]

MODEL_SETTINGS = ("model", "revision", "architecture")
UNREMARKABLE = {
    "workload",
    "family",
    "dtype_given",
    "given",
    "survives_errors",
    "poll_s",
    "request_timeout_s",
    "mode",
    "workflow",
    "workflow_sha256",
    "unknown",
}
# These decide how much work an output takes, and no check of the output can see them.
UNSEEN_WORK = ("steps", "guidance")
UNKNOWN = "unknown"


def unconfirmed(run: Run, history: History) -> list[str]:
    """Return every setting whose recorded value may not be the one that was used."""
    read = history.engine.read if history.engine else ()
    return [name for name in run.settings.unknown if name not in read]


def unknown_settings(run: Run, history: History) -> list[str]:
    """Return the settings that decide a sample's work and are not known, so that the run is like no other.

    A user's engine did not read them, a workflow does not show them, or a server cannot be sent them.
    """
    unknown = unconfirmed(run, history)
    return [name for name in unknown if name in UNSEEN_WORK or (name == "model" and run.settings.endpoint)]


def facts(run: Run, history: History) -> Facts:
    """Return all that may bear on a run's speed or quality, by kind."""
    startup = next((one.startup for one in reversed(history.attempts) if one.startup), Startup())
    machine, settings = run.machine, masked(run.flat_settings())
    settings |= dict.fromkeys(unconfirmed(run, history), UNKNOWN)
    cards = Counter(card.name for node in startup.nodes or [machine] for card in node.accelerators)
    here: dict[str, dict[str, Any]] = {
        "hardware": {
            "accelerators": " and ".join(f"{count} x {name}" for name, count in cards.items()),
            "CPU": machine.cpu,
            "cores": machine.cores,
            "memory": f"{machine.memory_bytes / 1e9:.0f} GB",
        },
        "driver": {"driver": machine.driver, "backend": machine.backend, "operating system": machine.os},
        "library": machine.libraries,
    }
    server = {
        "hardware": masked(run.system or {}),
        "library": {f"server's {key}": one for key, one in masked(startup.server).items()},
    }
    everything = (server if run.settings.endpoint else here) | {
        "model": {name: settings.pop(name) for name in MODEL_SETTINGS}
        | {
            f"{name} sha256": record.sha256[:12]
            for name, record in run.assets.items()
            if _makes_outputs(name)
        },
        "setting": {name: value for name, value in settings.items() if name not in UNREMARKABLE}
        | {"optimisations": ", ".join(startup.optimisations)},
    }
    for stage in run.links:
        own = History(
            attempts=[Attempt(started="", startup=startup.stages.get(stage.name))], engine=history.engine
        )
        theirs = facts(run.of_stage(stage), own)
        theirs["setting"] = {
            name: one
            for name, one in theirs["setting"].items()
            if name not in type(run.traffic).model_fields | run.traffic.limits
        }
        theirs["setting"] |= stage.link.inputs if stage.link else {}
        for kind in ("model", "setting", *(("hardware", "library") if stage.settings.endpoint else ())):
            everything[kind] = everything[kind] | {
                f"{name} of {stage.name}": one for name, one in theirs[kind].items()
            }
    if used := history.engine:
        everything["imports"] = {f"{name} sha256": one.sha256[:12] for name, one in used.files.items()} | {
            name: version for name, version in used.packages.items() if name not in machine.libraries
        }
    return {
        kind: {name: str(value) for name, value in values.items() if value not in (None, "", {}, [], ())}
        for kind, values in everything.items()
    }


def _makes_outputs(asset: str) -> bool:
    """Say whether an asset makes outputs. The others are inputs and scoring models."""
    return asset.split()[0] in ("model", "engine", "latent", "lora", "workflow", "kernel")


def differences(before: Facts, after: Facts) -> list[Change]:
    """Return the differences in the order of their kinds, hardware first. What is unknown on a side is left out."""
    changes = []
    for kind in ("hardware", "imports", "driver", "library", "model", "setting"):
        if kind == "imports" and not (kind in before and kind in after):
            continue
        shown_as = "library" if kind == "imports" else kind
        old: Mapping[str, str] = before.get(kind, {})
        new: Mapping[str, str] = after.get(kind, {})
        changes += [
            Change.model_validate(
                {"kind": shown_as, "name": name, "before": old.get(name), "after": new.get(name)}
            )
            for name in {**old, **new}
            if old.get(name) != new.get(name) and UNKNOWN not in (old.get(name), new.get(name))
        ]
    return changes


def between(before: RunFolder, after: RunFolder) -> list[Change]:
    return differences(*(facts(folder.run, folder.history()) for folder in (before, after)))
