"""A system is where an engine runs: in this process, in several ranks, or on a server."""

from pkgutil import resolve_name

from genbench.core.names import PIPELINE
from genbench.models.base import Family
from genbench.systems.base import System


def create(family: Family, as_stage: bool = False) -> System:
    """Return the system that the family's settings ask for. The other systems are not imported."""
    settings = family.settings
    if settings.workload == PIPELINE:
        return resolve_name("genbench.systems.chain:ChainSystem")(family)
    if settings.endpoint:
        return resolve_name("genbench.systems.endpoint.system:EndpointSystem")(family)
    if settings.workers * settings.ranks > 1:
        return resolve_name("genbench.systems.ranks.system:RankSystem")(family)
    return resolve_name("genbench.systems.local:LocalSystem")(family, as_stage)
