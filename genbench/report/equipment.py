"""What made a run's outputs: the model, its precision, the engine and the machine, as far as each is known."""

import re
from collections.abc import Sequence
from typing import Any

from genbench.core.history import Startup
from genbench.core.records import Run, Settings
from genbench.core.result import Result

UNNAMED = "an unnamed model"


def concerns_mlperf(run: Run) -> bool:
    """Return whether MLPerf's figures and rules mean anything for this run."""
    return run.mlperf_model or run.traffic.rules == "mlperf"


def model_name(run: Run) -> str:
    if run.mlperf_model and not run.random_weights and run.profile.model:
        return run.profile.model  # wherever its copy lay
    settings, was_chosen = run.settings, re.search(r" --(model|profile)\b", run.command)
    if settings.user_engine and settings.model == run.profile.model and not was_chosen:
        return UNNAMED  # the default profile's was only offered to the engine
    return settings.model_name


def stage_model(run: Run) -> str:
    """Return what makes a stage's outputs, in a few words."""
    return engine_name(run.settings) if run.settings.user_engine else model_name(run)


def engine_name(settings: Settings) -> str:
    """Return the engine's name, in which a user's file stands without its folders."""
    cache = f", step cache {settings.step_cache:g}" if settings.step_cache else ""
    return re.split(r"[/\\]", settings.engine)[-1] + cache


def generation(settings: Settings, result: Result | None = None) -> str:
    """Return the settings that are known. Only a result tells which ones a user's engine has read."""
    unknown = result.setup.unknown_settings if result else settings.unknown
    hidden = {"negative_prompt", "documents_sha256", *unknown}
    values = settings.generation.model_dump(exclude_none=True, exclude=hidden)
    return ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in values.items())


def reduced_dtypes(optimisations: Sequence[str]) -> list[str]:
    """Return the dtypes in which an engine's optimisations work."""
    return list(dict.fromkeys(re.findall(r"\b(?:bf16|fp16|fp8|int8)\b", " ".join(optimisations))))


def precision(settings: Settings, startup: Startup | None) -> str | None:
    """Return the precision, or None if it is not known. Without `startup`, the engine has not been loaded."""
    if settings.endpoint:
        return None
    if settings.user_engine:  # which may ignore a dtype that it was only offered
        return settings.dtype if settings.dtype_given else None
    if not startup:  # the other engines choose theirs as they load
        return settings.dtype if settings.engine == "reference" else None
    others = " and ".join(name for name in reduced_dtypes(startup.optimisations) if name != settings.dtype)
    if others and settings.engine == "fast":
        return f"{settings.dtype} with {others} parts"
    return others or settings.dtype


def describe(run: Run, startup: Startup, result: Result) -> dict[str, Any]:
    """Return the system, its accelerators and its software. Of a server, only what it or the user said is known."""
    settings = run.settings
    if run.imported:
        return {"system": "another tool's outputs"}
    if settings.endpoint:
        told = {key: str(value) for key, value in (run.system or {}).items() if value is not None}
        counts = [told.get("accelerators_per_node", ""), told.get("number_of_nodes", "1")]
        said = ", ".join(f"{key} {value}" for key, value in startup.server.items())
        return {
            "system": told.get("system_name") or "a server that was not described",
            "accelerator": told.get("accelerator_model_name"),
            "accelerators": int(counts[0]) * int(counts[1]) if all(map(str.isdecimal, counts)) else None,
            "engine": "endpoint",
            "software": told.get("framework") or said or None,
        }
    nodes, used = startup.nodes or [run.machine], result.setup.accelerators_used
    present = [accelerator for node in nodes for accelerator in node.accelerators]
    chosen = [accelerator for accelerator in present if accelerator.device == settings.device] or present
    machine, libraries = run.machine, run.machine.libraries
    parts = [machine.cpu, f"{machine.cores} cores" if machine.cores else ""]
    parts += [f"{machine.memory_bytes / 1e9:.0f} GB", f"{len(nodes)} nodes" if len(nodes) > 1 else ""]
    parts += [f"{used} of {len(present)} accelerators used" if present and used is not None else ""]
    stack = ("genbench", "torch", *(() if settings.user_engine else ("diffusers", "transformers")))
    software = [f"{name} {libraries[name]}" for name in stack if name in libraries]
    return {
        "system": ", ".join(filter(None, parts)),
        "accelerator": " and ".join(dict.fromkeys(one.name for one in chosen)) if used and chosen else None,
        "accelerators": used,
        "precision": precision(settings, None if startup == Startup() else startup),
        "engine": engine_name(settings),
        "software": ", ".join(filter(None, [*software, machine.backend, machine.driver])),
    }
