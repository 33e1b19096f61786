"""Chooses a run's profile and model, and how that model is held on this machine."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from genbench import models, tasks
from genbench.core import assets
from genbench.core.errors import InputError
from genbench.core.names import BUILT_IN_ENGINES
from genbench.core.options import DECLARED, Options, flag
from genbench.core.records import Machine, Profile, Sample, Settings
from genbench.hardware import machine
from genbench.models import files, profiles, recognition, user
from genbench.models.base import Family, Placement
from genbench.models.llm import tokens
from genbench.models.user import UserCode
from genbench.run import memory, remote, resolve

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    family: Family
    own_model: bool  # whether it is the profile's, so that the profile's threshold applies
    same_architecture: bool  # and outputs of the profile's shape, so that their pixels can be compared
    warnings: list[str] = field(default_factory=list)


def user_code(options: Options) -> UserCode | None:
    """Import the engine that the user has named, unless it is one of genbench's."""
    return None if options.engine in BUILT_IN_ENGINES else user.from_name(options.engine)


def choose_profile(task: str, options: Options, here: Machine, device: str) -> Profile:
    if options.endpoint:
        return remote.choose_profile(task, options)
    if options.profile != "auto":
        base, why = profiles.load(task, options.profile), None
    else:
        base, why = _automatic(task, here, device)
    # To a user's engine, --model is only a name.
    named = options.model not in (None, base.model) and options.engine in BUILT_IN_ENGINES
    profile = _for_model(base, options) if named else base
    if profile is base and why and options.engine in BUILT_IN_ENGINES:
        others = ", ".join(name for name in memory.fitting_profiles(task, here, device) if name != base.name)
        log.info("Profile %s, because %s. Others that fit in memory: %s.", base.name, why, others or "none")
    is_copy = "model" in (options.declare or ())
    if options.profile == "auto" and (options.engine not in BUILT_IN_ENGINES or (named and not is_copy)):
        profile = profile.replace(judges="mlperf")  # random weights can say nothing of a user's model
    if profile.licence and options.model in (None, profile.model):
        log.info("The licence of %s: %s.", profile.model, profile.licence)
    return profile


def _automatic(task: str, here: Machine, device: str) -> tuple[Profile, str | None]:
    """Return the profile that `auto` means, and why, if there was a choice. It looks at the hardware alone."""
    if (usual := profiles.default(task)).name != "reference":
        return usual, None
    card = next((card for card in here.accelerators if card.device == device), None)
    if card and "reference" in memory.fitting_profiles(task, here, device):
        return usual, f"{card.name} can run it"
    if card:
        why = f"{card.name} ({card.memory_bytes / memory.GB:.0f} GB) and its host cannot hold reference"
    else:
        why = "the device is the CPU" if here.accelerators else "there is no accelerator"
    return profiles.load(task, "mini"), why


def _for_model(base: Profile, options: Options) -> Profile:
    """Return the profile of the model that --model names: a shipped one, one made for it, or `base` itself."""
    model, auto = str(options.model), options.profile == "auto"
    if auto and (shipped := recognition.shipped_profile(base.workload, model, base.family)):
        return shipped
    profile = recognition.profile_for(model, base, options.engine)
    if profile is not base and "model" in (options.declare or ()):
        raise InputError(
            f"{model} is not of the same kind as the {base.name} profile's model. Leave out --declare model."
        )
    return profile


class _NoModel(Family):
    """Stands in where a task has no model family, and a server or another tool makes the outputs."""

    def load(self, placement: Placement) -> NoReturn:
        raise NotImplementedError("there is no model to load")


def create_family(
    settings: Settings, profile: Profile, code: UserCode | None = None, imported: bool = False
) -> Family:
    elsewhere = settings.family is None and (imported or settings.endpoint)
    family = _NoModel(settings) if elsewhere else models.create(settings, code)
    for name in (*family.task.required, *family.required):
        if getattr(settings.generation, name) is None:
            remedy = f"Give {flag(name)}, set it there" if name in DECLARED else "Set it there"
            raise InputError(
                f'The profile {profile.name} must set generation.{name}. {remedy}, or start from base = "mini".'
            )
    return family


def _check(family: Family, options: Options) -> None:
    if (settings := family.settings).endpoint:
        return
    machine.check_processes(settings.device, settings.workers * settings.ranks)
    family.check()
    if options.negative_prompt is not None:
        family.check_negative_prompt()


def choose(
    wanted: Settings, profile: Profile, options: Options, here: Machine, code: UserCode | None
) -> Choice:
    """Check that the model can run here. It is downloaded for that only if its family cannot size it otherwise."""
    named, declared = wanted.model not in (profile.model, None), "model" in (options.declare or ())
    uncounted: list[str] = []
    if (wanted.endpoint or code) and "tokenizer" in tasks.find(wanted.workload).options:
        wanted, uncounted = tokens.choose(wanted, profile)
    family, same_architecture = create_family(wanted, profile, code), not named
    if named:  # sizing it may download it
        _check(family, options)
    if not wanted.endpoint and not code:  # genbench itself loads the weights
        needs = memory.needs_of(family, profile)
        subject = options.model or f"The {profile.name} profile"
        family = create_family(
            memory.fitted(wanted, needs, subject, here, options.rules == "mlperf"), profile
        )
        if named and profile.needs.parameters:
            # Files may hold a few values that are not parameters, such as position tables.
            same_architecture = (
                abs(sum(needs.parameters.values()) / sum(profile.needs.parameters.values()) - 1) < 0.02
            )
    if not named:
        _check(family, options)
    comparable = same_architecture and resolve.same_shape(wanted.generation, profile.generation)
    remarks = memory.remarks(family.settings) + uncounted
    if not named:
        return Choice(family, not options.random_weights, comparable, remarks)
    if declared:
        remark = f"{wanted.model} is declared to be {profile.model or profile.architecture}. That was not verified."
    elif same_architecture and profile.model and Path(str(wanted.model)).is_dir():
        remark = f"{wanted.model} has the size of {profile.model}, and is taken to be a copy of it."
    else:
        return Choice(family, False, comparable, remarks)
    return Choice(family, True, comparable, [remark, *remarks])


def for_serving(task: str, options: Options) -> Family:
    """Return a family that is ready to load on this machine, for inputs that are not known yet."""
    resolve.check_options(task, options)
    code, here = user_code(options), machine.describe()
    profile = choose_profile(task, options, here, device := machine.choose_device(options.device, here))
    # The fast engine's large batches are Offline's: here they would add to each request's latency.
    profile = profile.replace(needs=profile.needs.replace(max_batch_size=None))
    family = choose(resolve.settings(profile, options, device), profile, options, here, code).family
    family.check_samples([Sample(index=0, inputs={"prompt": ""})])
    memory.check_disks([room_for_model(family, profile)])
    family.prepare()
    return family


def room_for_model(family: Family, profile: Profile) -> tuple[Path, float, str]:
    """Return where its weights will go, the bytes that they will take, and what to do if there is no room."""
    from huggingface_hub import constants

    settings = family.settings
    loads = not settings.endpoint and not settings.user_engine
    if settings.model is None:
        lacking = loads and not files.is_present(settings, family.model_files())
        size = 2.0 * sum(memory.needs_of(family, profile).parameters.values()) if lacking else 0
        return assets.cache_dir(), size, "set GENBENCH_CACHE to another disk"
    whole = profile.needs.download_gb * memory.GB if settings.model == profile.model else 0
    size = family.missing_bytes(whole) if loads else 0
    return Path(constants.HF_HUB_CACHE), size, "set HF_HOME to another disk"
