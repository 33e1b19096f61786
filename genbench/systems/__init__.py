"""Systems are where samples execute: this process, several ranks, or a server."""

from pkgutil import resolve_name

from genbench.models.base import Family
from genbench.systems.base import System


def create(family: Family) -> System:
    settings = family.settings
    if settings.endpoint:
        return resolve_name("genbench.systems.endpoint:EndpointSystem")(family)
    if settings.workers * settings.ranks > 1:
        return resolve_name("genbench.systems.ranks.system:RankSystem")(family)
    return resolve_name("genbench.systems.local:LocalSystem")(family)
