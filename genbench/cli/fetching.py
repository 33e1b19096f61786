"""The command that fills the cache for a machine that will be offline."""

import logging
from typing import Literal, get_args

from genbench.cli import console
from genbench.errors import InputError
from genbench.names import Dtype, WorkloadName

log = logging.getLogger(__name__)


def fetch(
    workload: WorkloadName | None = None,
    /,
    *,
    profile: str = "auto",
    model: str | None = None,
    dtype: Dtype | None = None,
    prompts: str | None = None,
    dataset: str | None = None,
    scorer: Literal["native", "official"] = "native",
) -> int:
    """Download and verify a profile's weights, inputs and judges, so that it runs with no network.

    Parameters
    ----------
    workload
        video, image or speech. Default: all three.
    profile
        It need not fit this machine. auto: the one that a run here would choose.
    model
        A Hub id, in place of the profile's.
    dtype
        The one that the run will use, if the model has files for it. Default: the accelerator's.
    prompts
        A known set to fetch in place of the profile's.
    dataset
        The same, for speech.
    scorer
        official also builds the environment of the unmodified vbench package.
    """
    from huggingface_hub import constants

    from genbench import assets
    from genbench.run import prefetch

    if workload is None and (model or prompts or dataset):
        raise InputError("--model, --prompts and --dataset need a workload, as in `genbench fetch video`.")
    for name in [workload] if workload else get_args(WorkloadName):
        for asset, record in prefetch.fetch(name, profile, model, dtype, prompts or dataset, scorer).items():
            line = f"{name:7}{record.sha256[:12]}  {'pinned' if record.pinned else 'unpinned':10}{asset}"
            console.output.print(console.plain(line), soft_wrap=True)
    log.info(
        "For another machine, copy %s (GENBENCH_CACHE) and %s (HF_HUB_CACHE).",
        assets.cache_dir(),
        constants.HF_HUB_CACHE,
    )
    return 0
