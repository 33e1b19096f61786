"""Which samples a run times and scores, and what it compares them with."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from genbench import assets, derive
from genbench.errors import InputError
from genbench.inputs import InputSet
from genbench.metrics.base import Checker
from genbench.records import Inputs, Profile, Sample, Scores
from genbench.store import RunFolder, read_record


def describe(found: InputSet, source: str, pack: bool) -> Inputs:
    content: list[object] = [
        [sample.text, sorted(sample.dimensions), sample.style, sample.scene] for sample in found.samples
    ]
    if any(sample.audio for sample in found.samples):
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
    """A fixed shuffle, any beginning of which has the groups in the set's own proportions."""
    groups = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: hashlib.sha256(b"%d" % sample.index).digest()):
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
    """Whether these are the inputs that the profile's target was set for."""
    return profile.inputs == inputs.official or (profile.inputs == inputs.source and not inputs.pack)


def identity(checkers: Sequence[Checker]) -> dict[str, str]:
    return {key: value for checker in checkers for key, value in checker.identity.items()}


def difference(baseline: Scores, inputs: Inputs, judges: dict[str, str]) -> str | None:
    """Why scores on these inputs by these judges could not be compared with the baseline's."""
    if baseline.inputs != inputs.digest:
        return f"was scored on other inputs than {inputs.name}"
    for key in sorted((baseline.judges.keys() | judges.keys()) - {"scorer"}):  # the two scorers agree
        if baseline.judges.get(key) != judges.get(key):
            return f"was scored with {key} {baseline.judges.get(key)}, and this run with {judges.get(key)}"
    return None


def baseline(
    named: Path | None, profile: Profile | None, inputs: Inputs, checkers: Sequence[Checker]
) -> Scores | None:
    """The one that the user named, else the profile's if it fits. Pass no profile if the model is not its own."""
    if named:
        return _named(named, inputs, identity(checkers))
    return _shipped(profile, inputs, identity(checkers)) if profile else None


def _named(path: Path, inputs: Inputs, judges: dict[str, str]) -> Scores:
    folder = RunFolder(path)
    if (scores := folder.scores()) is None or not scores.tallies:
        raise InputError(f"The baseline {path} has no scores. Run `genbench score {path}` first.")
    if derive.result(folder).verdict == "fail":
        raise InputError(f"The baseline {path} failed its own gate. Use a run that did not.")
    if reason := difference(scores, inputs, judges):
        raise InputError(f"The baseline {path} {reason}. Make one with the same inputs and judges.")
    return scores.model_copy(update={"baseline": None})


def _shipped(profile: Profile, inputs: Inputs, judges: dict[str, str]) -> Scores | None:
    if not profile.baseline:
        return None
    if not (path := assets.bundled(f"results/baselines/{profile.baseline}.json")).is_file():
        raise InputError(f"genbench ships no baseline {profile.baseline!r}. Take it out of the profile.")
    scores = read_record(path, Scores)
    return None if difference(scores, inputs, judges) else scores
