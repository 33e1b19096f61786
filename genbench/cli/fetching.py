"""The command that fills the cache for a machine that will be offline."""

import logging

from genbench import tasks
from genbench.cli import console
from genbench.cli.arguments import with_options
from genbench.core.errors import InputError
from genbench.run import parsing
from genbench.run.parsing import Given

log = logging.getLogger(__name__)


@with_options("fetch")
def fetch(task: str | None = None, /, *, given: Given) -> int:
    """Download and verify a profile's weights, inputs and scoring models, so that it runs with no network.

    The profile need not fit this machine. The default dtype is the profile's on an accelerator.

    Parameters
    ----------
    task
        video, image, speech, text, tts or retrieve. Default: the first three.
    """
    from huggingface_hub import constants

    from genbench.core import assets
    from genbench.run import plan

    chosen = parsing.parse(given, command="fetch")
    if task is not None and task not in tasks.alone():
        raise InputError(f"There is no task {task!r} to fetch for. Use one of {', '.join(tasks.alone())}.")
    if task is None and (chosen.model or chosen.lora or chosen.prompts or chosen.dataset):
        raise InputError(
            "--model, --lora, --prompts and --dataset need a task, as in `genbench fetch video`."
        )
    for name in [task] if task else tasks.DEFAULT:
        for asset, record in plan.fetch(name, chosen).items():
            line = f"{name:7}{record.sha256[:12]}  {'pinned' if record.pinned else 'unpinned':10}{asset}"
            console.output.print(console.plain(line), soft_wrap=True)
    log.info(
        "For another machine, copy %s (GENBENCH_CACHE) and %s (HF_HUB_CACHE).",
        assets.cache_dir(),
        constants.HF_HUB_CACHE,
    )
    return 0
