"""A run's inputs, and which of them it times and scores."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from genbench.core.errors import InputError
from genbench.core.options import Options
from genbench.core.records import Inputs, Media, Profile, Sample
from genbench.tasks.base import InputSet, Task


def describe(task: Task, found: InputSet, source: str, pack: bool) -> Inputs:
    content = task.content(found.samples)
    if any(sample.media for sample in found.samples):
        content.append(sorted(record.sha256 for record in found.assets.values()))
    known = found.name == source and not Path(source).exists()
    return Inputs(
        name=found.name,
        source=source if known else str(Path(source).absolute()),
        pack=pack,
        size=len(found.samples),
        digest=hashlib.sha256(json.dumps(content).encode()).hexdigest(),
        official=found.official,
    )


def order(samples: Sequence[Sample]) -> list[int]:
    """Return a fixed shuffle, any beginning of which has the groups in the set's own proportions.

    The turns of a conversation keep their order.
    """
    groups = defaultdict(list)
    for sample in sorted(
        samples, key=lambda one: hashlib.sha256(str(one.conversation or one.index).encode()).digest()
    ):
        groups[sample.group].append(sample.index)
    places = {
        index: (rank + 0.5) / len(group) for group in groups.values() for rank, index in enumerate(group)
    }
    return sorted(places, key=lambda index: places[index])


def first(order: list[int], count: int | None) -> list[int]:
    if count and count > len(order):
        raise InputError(f"--samples {count} is more than the set's {len(order)}. Ask for fewer.")
    return order[:count]


def are_own(profile: Profile, inputs: Inputs) -> bool:
    """Say whether these are the inputs that the profile's target was set for."""
    as_given = profile.inputs == inputs.source and not inputs.pack and inputs.repeats == 1
    return profile.inputs == inputs.official or as_given


def load(task: Task, profile: Profile, options: Options, seed: int) -> tuple[InputSet, Inputs]:
    """Read the run's inputs, and give each prompt its repeats. `seed` is that of a first repeat."""
    source = options.prompts or options.dataset or profile.inputs
    inputs = describe(task, given := read(task, source, options.pack), source, options.pack)
    if options.seed is not None:
        rows = (one.with_inputs(seed=one.inputs.get("seed", seed)) for one in given.samples)
        given = replace(given, samples=tuple(rows))
    if (count := options.repeats) == 1:
        return given, inputs
    samples = tuple(
        sample.with_inputs(seed=sample.inputs.get("seed", seed) + repeat).replace(
            index=sample.index * count + repeat, repeat_of=sample.index
        )
        for sample in given.samples
        for repeat in range(count)
    )
    digest = repeated_digest(inputs.digest, count)
    return replace(given, samples=samples), inputs.replace(
        size=len(samples), digest=digest, repeats=count, official=None
    )


def repeated_digest(digest: str, repeats: int) -> str:
    return hashlib.sha256(f"{digest} x {repeats}".encode()).hexdigest()


def read(task: Task, source: str, pack: bool) -> InputSet:
    """Read a set, and note in each sample the hashes that its files have now."""
    given = task.inputs(source, pack)

    def hashed(media: Media) -> Media:
        return media.replace(sha256=tuple(given.digests[path] for path in media.files))

    samples = (
        one.replace(media={name: hashed(media) for name, media in one.media.items()}) for one in given.samples
    )
    return replace(given, samples=tuple(samples))
