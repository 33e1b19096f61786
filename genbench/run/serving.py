"""Chooses the models of `genbench serve` as a run would, and starts its server."""

import logging
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

from genbench.core.errors import InputError
from genbench.core.names import BUILT_IN_ENGINES
from genbench.core.options import DECLARED, Options, flag
from genbench.run import model_choice, parsing, remote
from genbench.run.parsing import Given
from genbench.systems.endpoint.client import KEY_VARIABLE, api_key

log = logging.getLogger(__name__)

EXTRA = ("fastapi", "uvicorn", "python_multipart")


@contextmanager
def listening(
    task: str | None, given: Given, host: str, port: int, queue: int, upload_mb: float
) -> Iterator[tuple[str, Callable[[], None]]]:
    """Load the models, and yield the server's address with the function that serves until a signal comes."""
    if missing := [name for name in EXTRA if find_spec(name) is None]:
        raise InputError(f"genbench serve needs {missing[0]}. Install it with: pip install 'genbench[serve]'")
    from genbench.systems.serve import routes, server

    if not 0 <= port < 1 << 16:
        raise InputError(f"--port must be from 0 to 65535, not {port}.")
    if queue < 1 or not 0 < upload_mb < math.inf:
        raise InputError("--queue and --upload-mb must be more than 0.")
    chosen, key = _options(task, given, routes.ROUTES if task else routes.USUAL), api_key()
    with server.bind(host, port) as listener:
        if not key and not remote.is_loopback(listener.getsockname()[0]):
            log.warning("Anyone who can reach this machine can use the server. Set %s.", KEY_VARIABLE)
        families = [model_choice.for_serving(name, own) for name, own in chosen.items()]
        with server.loaded(families, key, queue, round(upload_mb * (1 << 20))) as running:
            listener.listen()
            log.info("Serving %s%s. Ctrl-C stops it.", ", ".join(chosen), ", with a key" if key else "")
            yield server.url(listener), partial(running.run, [listener])


def _options(task: str | None, given: Given, served: Collection[str]) -> dict[str, Options]:
    """Return the options of the task, or with none named those of each that is `served`."""
    if task is None:
        chosen = parsing.parse(given, command="serve")
        of_one_task = [name for name in given if DECLARED[name].metadata["by_task"] or name == "model"]
        of_one_task += ["profile"] * (chosen.profile not in ("auto", "mini"))
        of_one_task += ["engine"] * (chosen.engine not in BUILT_IN_ENGINES)
        if of_one_task:
            raise InputError(f"{flag(of_one_task[0])} needs a task, as in `genbench serve video`.")
        given = given | {"profile": "mini"}
    elif task not in served:
        raise InputError(f"genbench serve has no route for {task!r}. Use one of {', '.join(served)}.")
    names = [task] if task else served
    return {name: replace(parsing.parse(given, name, "serve"), scenario="offline") for name in names}
