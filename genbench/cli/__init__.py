"""The command line. Commands import what they need when they run, so that `--help` stays quick."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

from cyclopts import App, CycloptsError, Parameter

from genbench import tasks
from genbench.cli import (
    asking,
    comparing,
    console,
    doctor,
    estimating,
    evidence,
    fetching,
    running,
    serving,
    suite,
)
from genbench.core import children, cold_start
from genbench.core.errors import GenbenchError, InputError, Interrupted
from genbench.core.masking import mask
from genbench.core.version import __version__

log = logging.getLogger(__name__)

COMMANDS: tuple[Callable[..., int], ...] = (
    suite.suite,
    running.resume,
    running.score,
    *comparing.COMMANDS,
    *estimating.COMMANDS,
    fetching.fetch,
    doctor.doctor,
    *evidence.COMMANDS,
    *serving.COMMANDS,
)


@cache
def _application(names: tuple[str, ...]) -> App:
    app = App(
        name="genbench",
        help="Quality-gated benchmarks of generative media, text and pipelines, on MLPerf's definitions.",
        version=__version__,
        default_parameter=Parameter(negative=()),
        help_format="plaintext",
    )
    for place, command in enumerate([*map(running.task_command, names), *COMMANDS]):
        app.command(command, sort_key=place)
    app.command(running.time_again, show=False)
    app.command(suite.time_beside, show=False)
    return app


def invoke(arguments: Sequence[str]) -> int:
    """Run one command and return its exit code."""
    console.begin(arguments)
    own = partial(_explained, partial(_call, arguments), arguments)
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return own()
    from genbench.systems.ranks import launch

    return _explained(partial(launch.take_part, own), arguments)


def _call(arguments: Sequence[str]) -> int | None:
    app = _application(tuple(tasks.commands()))
    command, bound, _ = app.parse_args(list(arguments), exit_on_error=False, print_error=False)
    if bound.arguments.get("quiet"):
        console.be_quiet()
    may_ask = "yes" in bound.signature.parameters and not bound.arguments.get("yes")
    with asking.asked(command.__name__, bound.arguments, may_ask):
        return command(*bound.args, **bound.kwargs)


def _explained(command: Callable[[], int | None], arguments: Sequence[str]) -> int:
    try:
        return command() or 0
    except CycloptsError as error:
        log.error("%s See `genbench %s--help`.", str(error).strip(), _command(arguments))
        _replace_summary(arguments, str(error).strip())
        return 2
    except (GenbenchError, Interrupted) as error:
        log.error("%s", mask(str(error)))
        return (
            error.exit_code if isinstance(error, Interrupted) else 2 if isinstance(error, InputError) else 3
        )
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        log.error("%s. Check that path, and the space on its disk.", error)
        return 3
    except Exception:
        log.exception("genbench met an error that it did not expect.")
        return 3  # not Python's 1, which means a failed gate


def _replace_summary(arguments: Sequence[str], reason: str) -> None:
    """A command line that cannot be read must not leave an earlier run's --summary looking current."""
    words = [word for argument in arguments for word in argument.split("=", 1)]
    named = [Path(word) for flag, word in pairwise(words) if flag == "--summary"]
    if paths := [path for path in named if path.is_file()]:
        from genbench.report import summaries

        with suppress(GenbenchError), summaries.expected(paths):
            raise InputError(reason)


def _command(arguments: Sequence[str]) -> str:
    return f"{arguments[0]} " if arguments and arguments[0] in _application(tuple(tasks.commands())) else ""


def main() -> None:
    cold_start.process_began()
    children.end_with_parent()
    code = invoke(sys.argv[1:])
    if code > 1 and threading.active_count() > 1:
        # A thread may be inside a kernel or LoadGen, where Python's own shutdown would hang or crash.
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)
    sys.exit(code)
