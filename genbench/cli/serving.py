"""The command that offers the engines over HTTP."""

import ipaddress
import logging
from collections.abc import Callable
from dataclasses import fields
from importlib.util import find_spec
from typing import Any, Literal, get_args

from genbench.cli import console
from genbench.cli.stopping import stoppable
from genbench.errors import InputError, Interrupted
from genbench.names import Dtype, WorkloadName
from genbench.options import ImageOptions, Options, SpeechOptions, VideoOptions

log = logging.getLogger(__name__)

OPTIONS: dict[WorkloadName, type[Options]] = {
    "video": VideoOptions,
    "image": ImageOptions,
    "speech": SpeechOptions,
}
EXTRA = ("fastapi", "uvicorn", "python_multipart")


def serve(
    workload: WorkloadName | None = None,
    /,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    queue: int = 256,
    upload_mb: float = 25,
    profile: str = "auto",
    model: str | None = None,
    dtype: Dtype | None = None,
    device: str | None = None,
    engine: Literal["reference", "fast"] = "reference",
    optimise: str | None = None,
    batch_size: int | None = None,
    threads: int | None = None,
    workers: int = 1,
    ranks: int | None = None,
    steps: int | None = None,
    guidance: float | None = None,
    language: str | None = None,
) -> int:
    """Offer the engines over OpenAI-style HTTP routes. If GENBENCH_API_KEY is set, clients must send it.

    Parameters
    ----------
    workload
        video, image or speech. Default: all three, in the mini profile.
    host
        The address to listen on. 0.0.0.0 lets other machines in.
    port
        0 takes any that is free. The address is printed on stdout once the server is ready.
    queue
        The most requests that a workload holds, waiting or running. More are refused with 429.
    upload_mb
        The largest audio upload.
    profile
        A profile's name or a TOML file. auto: reference if it fits, else mini.
    model
        A Hub id or a folder, in place of the profile's.
    dtype
        Default: fp32 on a CPU; on an accelerator bf16 for video, else fp16.
    device
        cpu, cuda, cuda:1, xpu or mps. Default: the first accelerator.
    engine
        reference computes what MLPerf's reference does; fast gives the same quality sooner.
    optimise
        For --engine fast: optimisations to demand or forbid.
    batch_size
        The most samples that one replica works on at once.
    threads
        CPU threads for each process.
    workers
        Replicas of the model, one per device.
    ranks
        Video and image: processes that share each sample.
    steps
        Video and image: denoising steps.
    guidance
        Video and image: the guidance scale.
    language
        Speech: the spoken language's code.
    """
    if missing := [name for name in EXTRA if find_spec(name) is None]:
        raise InputError(f"genbench serve needs {missing[0]}. Install it with: pip install 'genbench[serve]'")
    if not 0 <= port < 1 << 16:
        raise InputError(f"--port must be from 0 to 65535, not {port}.")
    if queue < 1 or not 0 < upload_mb < float("inf"):
        raise InputError("--queue and --upload-mb must be more than 0.")
    common: dict[str, Any] = {"dtype": dtype, "device": device, "engine": engine, "optimise": optimise}
    common |= {"batch_size": batch_size, "threads": threads, "workers": workers}
    own = {"model": model, "ranks": ranks, "steps": steps, "guidance": guidance, "language": language}
    chosen = _options(
        workload, profile, common, {name: value for name, value in own.items() if value is not None}
    )

    with stoppable() as shield:
        from genbench.run import plan
        from genbench.serve import server
        from genbench.systems.endpoint.client import KEY_VARIABLE, api_key

        key = api_key()
        with server.bind(host, port) as listener:
            if not key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
                log.warning("Anyone who can reach this machine can use the server. Set %s.", KEY_VARIABLE)
            workloads = [plan.for_serving(name, options) for name, options in chosen.items()]
            with server.loaded(workloads, key, queue, round(upload_mb * (1 << 20))) as running:
                listener.listen()
                log.info("Serving %s%s. Ctrl-C stops it.", ", ".join(chosen), ", with a key" if key else "")
                console.output.print(server.url(listener), soft_wrap=True)
                try:
                    running.run([listener])
                except Interrupted as stop:  # uvicorn passes the signal on when it has shut down
                    log.info("%s", stop)
                    return stop.exit_code
                finally:
                    shield()
    return 0


def _options(
    workload: WorkloadName | None, profile: str, common: dict[str, Any], own: dict[str, Any]
) -> dict[WorkloadName, Options]:
    if workload is None:
        if own or profile not in ("auto", "mini"):
            flag = next(iter(own), "profile")
            raise InputError(f"--{flag} needs a workload, as in `genbench serve video`.")
        profile = "mini"
    elif foreign := own.keys() - {field.name for field in fields(OPTIONS[workload])}:
        raise InputError(f"--{min(foreign)} does not apply to {workload}. Leave it out.")
    names = [workload] if workload else get_args(WorkloadName)
    return {name: OPTIONS[name](profile=profile, scenario="offline", **common, **own) for name in names}


COMMANDS: tuple[Callable[..., int], ...] = (serve,)
