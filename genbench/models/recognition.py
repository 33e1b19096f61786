"""Finds the family of the model that --model names, and the profile to run it with."""

from genbench import models, tasks
from genbench.core.errors import InputError
from genbench.core.records import Profile
from genbench.models import listing, profiles
from genbench.models.listing import Listing

# A derived profile takes these from the one that would have run without --model.
INHERITED = ("inputs", "judges", "metrics", "samples", "limit", "latency_bound", "max_slowdown", "max_memory")


def shipped_profile(task: str, model: str, other_than: str | None) -> Profile | None:
    """Return the shipped profile of this model, unless it is of the family `other_than`."""
    shipped = (profiles.load(task, name) for name in profiles.names(task))
    return next((one for one in shipped if one.model == model and one.family != other_than), None)


def profile_for(model: str, base: Profile, engine: str) -> Profile:
    """Return `base` if the model is of its kind, or else a profile derived from the model, with no threshold."""
    if base.family and models.find(base.family).knows(model):
        return base
    files = listing.read(model)
    answers = (models.find(name).recognise(files, engine) for name in models.FAMILIES)
    if (own := next(filter(None, answers), None)) is None:
        raise InputError(_why_not(files, base.workload, engine))
    if (task := own.workload) != base.workload:
        raise InputError(
            f"{files.name} is a model for {task}, not for {base.workload}. Run `genbench {task}`."
        )
    if own.family == base.family and base.pipeline in (None, own.pipeline):
        return base
    inherited = {name: getattr(base, name) for name in INHERITED}
    identity = {
        "name": files.label,
        "model": files.name,
        "architecture": None,
        "latent": None,
        "mlperf": None,
    }
    kept = {"target": base.target} if tasks.find(task).target_suits_any_model else {}
    return own.model_copy(update=inherited | profiles.OF_ITS_MODEL | identity | kept)


def _why_not(model: Listing, task: str, engine: str) -> str:
    own = "Load it in an --engine of your own: see docs/models.md."
    config = model.config("config.json")
    if "model.bin" in model.sizes and "model_type" not in config:
        return f"{model.name} is a CTranslate2 model. Run it with `genbench speech --engine faster-whisper`."
    if kind := model.config("model_index.json").get("_class_name") or config.get("model_type"):
        return f"{model.name} is a {kind} model, which the {engine} engine cannot run for {task}. {own}"
    if "modular_model_index.json" in model.sizes:
        return f"{model.name} comes only as a modular pipeline. {own}"
    return (
        f"{model.name} is neither a diffusers pipeline nor a transformers model: it has no model_index.json, and no "
        f"config.json with a model_type. Name a copy in one of those layouts. Or: {own}"
    )
