"""Energy counters."""

from collections.abc import Sequence

from genbench.records import Energy


class Meter:
    def __init__(self, devices: Sequence[str], cpu: bool = True) -> None:
        self.devices = devices

    def start(self) -> None:
        pass

    def stop(self) -> Energy | None:
        return None
