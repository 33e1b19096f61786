"""The command that offers the engines over HTTP."""

import logging
from collections.abc import Callable

from genbench.cli import console
from genbench.cli.arguments import with_options
from genbench.core.errors import Interrupted
from genbench.core.stopping import stoppable
from genbench.run.parsing import Given

log = logging.getLogger(__name__)


@with_options("serve")
def serve(
    task: str | None = None,
    /,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    queue: int = 256,
    upload_mb: float = 25,
    given: Given,
) -> int:
    """Offer the engines over OpenAI-style HTTP routes. If GENBENCH_API_KEY is set, clients must send it.

    Parameters
    ----------
    task
        Such as video. Default: video, image and speech, in the mini profile.
    host
        The address to listen on. 0.0.0.0 lets other machines in.
    port
        0 takes any that is free. The address is printed on stdout once the server is ready.
    queue
        The most requests that a task holds, waiting or running. More are refused with 429.
    upload_mb
        The largest audio upload.
    """
    with stoppable() as shield:
        from genbench.run import serving

        with serving.listening(task, given, host, port, queue, upload_mb) as (url, run):
            console.output.print(url, soft_wrap=True)
            try:
                run()
            except Interrupted as stop:  # uvicorn passes the signal on when it has shut down
                log.info("%s", stop)
                return stop.exit_code
            finally:
                shield()
    return 0


COMMANDS: tuple[Callable[..., int], ...] = (serve,)
