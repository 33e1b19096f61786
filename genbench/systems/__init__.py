"""Systems are where samples execute: this process, several ranks, or a server."""

from pkgutil import resolve_name

from genbench.models.base import Workload
from genbench.systems.base import System


def create(workload: Workload) -> System:
    settings = workload.settings
    if settings.endpoint:
        return resolve_name("genbench.systems.endpoint:EndpointSystem")(workload)
    if settings.workers * settings.ranks > 1:
        return resolve_name("genbench.systems.ranks.system:RankSystem")(workload)
    return resolve_name("genbench.systems.local:LocalSystem")(workload)
