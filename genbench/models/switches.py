"""Which of a fast engine's optimisations run, and the record of why the others do not."""

from collections.abc import Collection

from genbench.errors import InputError
from genbench.records import Settings


class Switches:
    def __init__(self, settings: Settings, known: Collection[str]) -> None:
        if unknown := sorted(settings.optimisations.keys() - set(known)):
            raise InputError(
                f"There is no optimisation {unknown[0]!r} for {settings.workload}. "
                f"--optimise takes: {', '.join(known)}."
            )
        self.asked = settings.optimisations
        self.active: list[str] = []
        self.left_out: list[str] = []

    def use(self, name: str, unavailable: str | None = None, unhelpful: str | None = None) -> bool:
        """Whether to apply it. The user can demand one that is unhelpful here, but not one that is unavailable."""
        asked = self.asked.get(name)
        if asked and unavailable:
            raise InputError(f"--optimise {name} is not available: {unavailable}. Leave it out.")
        reason = "turned off" if asked is False else unavailable or (None if asked else unhelpful)
        if reason:
            self.left_out.append(f"{name} ({reason})")
        else:
            self.active.append(name)
        return not reason

    def withdraw(self, name: str, reason: str) -> None:
        """Leave out one that was chosen and then failed, or raise InputError if the user demanded it."""
        self.active.remove(name)
        self.use(name, reason)


def unless(condition: object, reason: str) -> str | None:
    return None if condition else reason
