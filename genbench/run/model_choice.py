"""Chooses a run's profile and model, and how that model is held on this machine."""

from dataclasses import dataclass, field
from pathlib import Path

from genbench import assets, machine, models, profiles
from genbench.errors import InputError
from genbench.models import files, recognition, user
from genbench.models.base import Family
from genbench.models.user import UserCode
from genbench.names import BUILT_IN_ENGINES, TaskName
from genbench.options import Options
from genbench.records import Machine, Profile, Settings
from genbench.run import fit, remote, resolve


@dataclass(frozen=True)
class Choice:
    family: Family
    own_model: bool  # whether it is the profile's, so that the profile's threshold applies
    same_architecture: bool
    warnings: list[str] = field(default_factory=list)


def user_code(options: Options) -> UserCode | None:
    """Import the engine that the user has named, unless it is one of genbench's."""
    return None if options.engine in BUILT_IN_ENGINES else user.from_name(options.engine)


def choose_profile(task: TaskName, options: Options, here: Machine, device: str) -> Profile:
    if options.endpoint:
        return remote.choose_profile(task, options)
    if not options.model or options.engine not in BUILT_IN_ENGINES:  # to a user's engine it is only a name
        return fit.choose_profile(task, options.profile, here, device)
    auto = options.profile == "auto"
    base = profiles.load(task, fit.automatic(task, here, device)[0] if auto else options.profile)
    shipped = recognition.shipped_profile(task, options.model, base.family) if auto else None
    if options.model == base.model:
        return fit.choose_profile(task, options.profile, here, device)
    if (profile := shipped or recognition.profile_for(options.model, base, options.engine)) is base:
        return fit.choose_profile(task, options.profile, here, device)
    if not shipped and "model" in (options.declare or ()):
        raise InputError(
            f"{options.model} is not of the same kind as the {base.name} profile's model. Leave out --declare model."
        )
    return profile


def create_family(settings: Settings, profile: Profile, code: UserCode | None = None) -> Family:
    family = models.create(settings, code)
    for name in (*family.task.required, *family.required):
        if getattr(settings.generation, name) is None and name != "max_tokens":
            raise InputError(
                f'The profile {profile.name} must set generation.{name}, or start from base = "mini".'
            )
    return family


def choose(
    wanted: Settings, profile: Profile, options: Options, here: Machine, code: UserCode | None
) -> Choice:
    """Check that the model can run here. Only one that --model names is downloaded for that."""
    named, declared = wanted.model not in (profile.model, None), "model" in (options.declare or ())
    loads = not wanted.endpoint and not code  # whether genbench itself loads the weights
    settings = wanted
    if loads and not named:
        settings = resolve.fitted(wanted, profile.needs, f"The {profile.name} profile", options, here)
    family = create_family(settings, profile, code)
    if not wanted.endpoint:
        machine.check_processes(wanted.device, wanted.workers * wanted.ranks)
        family.check()
    if not named:
        return Choice(family, own_model=not options.random_weights, same_architecture=True)
    same_architecture = False
    if loads:  # only its files can say how large it is, and whether it is the profile's own
        needs = profile.needs.model_copy(update={"parameters": family.model.parameters()})
        family = create_family(resolve.fitted(wanted, needs, str(wanted.model), options, here), profile)
        # Files may hold a few values that are not parameters, such as position tables.
        same_architecture = (
            abs(sum(needs.parameters.values()) / sum(profile.needs.parameters.values()) - 1) < 0.02
        )
    if declared:
        remark = f"{wanted.model} is declared to be {profile.model or profile.architecture}. That was not verified."
    elif same_architecture and profile.model and Path(str(wanted.model)).is_dir():
        remark = f"{wanted.model} has the size of {profile.model}, and is taken to be a copy of it."
    else:
        return Choice(family, False, same_architecture)
    return Choice(family, True, same_architecture, [remark])


def for_serving(task: TaskName, options: Options) -> Family:
    """A family that is ready to load on this machine, for inputs that are not known yet."""
    resolve.check_options(task, options)
    code, here = user_code(options), machine.describe()
    profile = choose_profile(task, options, here, device := machine.choose_device(options.device, here))
    family = choose(resolve.settings(profile, options, device), profile, options, here, code).family
    fit.check_disks([room_for_model(family, profile)])
    family.prepare()
    return family


def room_for_model(family: Family, profile: Profile) -> tuple[Path, float, str]:
    """Where its weights will go, the bytes that they will take, and what to do if there is no room."""
    from huggingface_hub import constants

    settings = family.settings
    lacking = (
        not settings.endpoint
        and not settings.user_engine
        and not files.is_present(settings, family.model_files())
    )
    if settings.model is None:
        size = 2.0 * sum(profile.needs.parameters.values())
        return assets.cache_dir(), lacking * size, "set GENBENCH_CACHE to another disk"
    size = profile.needs.download_gb * fit.GB if settings.model == profile.model else 0
    return Path(constants.HF_HUB_CACHE), lacking * size, "set HF_HOME to another disk"
