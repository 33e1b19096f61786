"""Records each attempt at a run, and why it stopped."""

import errno
import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from genbench.core.errors import EngineError, GenbenchError, Interrupted, frames, shareable
from genbench.core.history import Attempt
from genbench.core.masking import mask
from genbench.core.store import RunFolder, content_sha256
from genbench.gate import derive
from genbench.hardware import machine
from genbench.models.base import Family
from genbench.run.drafts import now

log = logging.getLogger(__name__)


def _begin_attempt(folder: RunFolder) -> None:
    """Write a result now, so that a kill leaves a verdict too, and note that it may fall behind the records."""
    before = folder.digest_of("result.json")
    folder.amend_history(attempts=[*folder.history().attempts, Attempt(started=now())], interim_sha256=before)
    result = derive.result(folder)
    folder.amend_history(interim_sha256=[*before, content_sha256(result.model_dump_json())])
    folder.save("result.json", result)


def attempt(folder: RunFolder, work: Callable[[], None], shield: Callable[[], None]) -> int | None:
    """Do some work on a locked folder. What stops it is recorded as the reason, and its exit code returned."""
    try:
        try:
            _begin_attempt(folder)
            folder.hold_reserve()
            work()
        finally:
            shield()
            folder.free_reserve()
    except (Exception, Interrupted) as error:
        reason = explain(error, folder)
        try:
            folder.amend_last("attempts", stopped=reason)
        except (OSError, ValueError):
            log.warning("%s", reason)
        return error.exit_code if isinstance(error, Interrupted) else 3
    return None


@contextmanager
def noting_use(folder: RunFolder, family: Family) -> Iterator[None]:
    """Have the history say what a user's engine has read and imported, each time that it is written."""
    if not family.use():
        yield
        return
    folder.engine_use = family.use
    try:
        yield
    finally:
        with suppress(OSError):
            folder.amend_history()
        folder.engine_use = None


def explain(error: BaseException, folder: RunFolder) -> str:
    """Say why a run stopped, in words that may be shared. The rest of the error goes to the terminal."""
    if isinstance(error, GenbenchError | Interrupted) and not isinstance(error, EngineError):
        if more := str(error).strip().partition("\n")[2]:
            log.warning("%s", mask(more))
        return shareable(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"The disk that holds {folder.path} is full. Free some space."
    if not isinstance(error, EngineError) and machine.is_out_of_memory(error):
        return (
            f"Out of memory on {folder.run.settings.device}. Free some and resume, or start a new run with a "
            "smaller --batch-size or with --offload model."
        )
    cause = error.__cause__ if isinstance(error, EngineError) else None
    log.error("%s", mask("".join(traceback.format_exception(cause or error)).rstrip()))
    with suppress(OSError):
        (folder.path / "error.log").write_text(mask(frames(error)), "utf-8", errors="replace")
    return f"{shareable(error)}. Its message went to the terminal, and its frames to {folder.path / 'error.log'}."
