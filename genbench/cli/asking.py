"""The question that a command asks on a terminal before a large download or a long run."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from genbench.cli import console
from genbench.core import children, progress
from genbench.core.errors import Interrupted
from genbench.core.options import DECLARED
from genbench.run import parsing
from genbench.studies import relay

IS_CHILD = children.PARENT in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
# What a command that only times two samples leaves out.
NOT_IN_A_GLANCE = (
    *("output", "summary", "baseline", "tolerance", "max_slowdown", "require_pass", "fail_fast"),
    *("score_later", "only_samples", "rules", "scenario", "latency_bound", "target_qps", "samples_per_query"),
    *("limit", "concurrency", "traffic", "workload", "busiest", "rate_scale"),
)


def on_terminal() -> bool:
    """Say whether someone can answer. A job in the background would be suspended if it read."""
    if IS_CHILD or not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return False
    try:
        return os.name == "nt" or os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except OSError:  # the terminal is not this process's own
        return False


@contextmanager
def asked(command: str, arguments: Mapping[str, Any], may_ask: bool) -> Iterator[None]:
    """Have the block ask its question here, or through the sweep or suite that started this process."""
    question = Question(command, arguments)
    progress.ask_with(question if may_ask and on_terminal() else relay.to_parent())
    try:
        yield
    finally:
        progress.ask_with(None)
        if question.declined:  # last, under the report of a run that had begun
            _say(question.declined)


@dataclass
class Question:
    command: str
    arguments: Mapping[str, Any]
    declined: str = ""  # the shorter choices, once the answer was no

    def __call__(self, download_bytes: float, seconds: float, runs: int) -> None:
        from genbench.run.driver import duration_in_words
        from genbench.run.memory import size_in_words

        limit_s = parsing.parse({"time_limit": self.arguments.get("time_limit")}).time_limit
        whole_s = min(seconds * runs, limit_s or seconds * runs)
        large, long = download_bytes > progress.LARGE_BYTES, whole_s > progress.LONG_S
        if not (large or long):
            return
        needs = [f"download {size_in_words(download_bytes)}"] * large
        needs += [f"take about {duration_in_words(whole_s)}"] * bool(whole_s)
        basis = f", if the {runs} runs that are left are like this one" * bool(runs > 1 and whole_s)
        shorter = "\n".join(f"  {line}" for line in self._shorter(large, long))
        _say(f"\nThis will {' and '.join(needs)}{basis}.\n{shorter}")
        _say("Go ahead? --yes skips this question. [y/N] ", end="")
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            self.declined = f"\n{shorter}"
            raise Interrupted("You chose not to go on.", 3)
        progress.ask_with(None)

    def _shorter(self, large: bool, long: bool) -> Iterator[str]:
        given = {name: one for name, one in self.arguments.items() if name in DECLARED}

        def typed(changes: Mapping[str, Any], *left_out: str) -> str:
            paths = [str(path) for name in ("plan", "run") if (path := self.arguments.get(name))]
            kept = {name: one for name, one in given.items() if name not in left_out}
            return parsing.as_command([self.command, *paths, *parsing.as_flags(kept | dict(changes))])

        if large and self.command == "suite":
            yield 'For small models: give the plan\'s workloads profile = "mini".'
        elif large:
            yield f"For a small model: genbench {self.command} --profile mini"
        if self.command in ("suite", "resume"):
            yield f"For an hour at most: {typed({'time_limit': '1h'}, 'output')}"
        elif long and given.get("sweep"):
            yield f"For fewer samples: {typed({'samples': 8, 'only_samples': True}, 'output', 'rules')}"
        elif long:
            yield f"For the speed alone: {typed({'mode': 'performance', 'samples': 2}, *NOT_IN_A_GLANCE)}"


def _say(text: str, end: str = "\n") -> None:
    console.errors.print(console.plain(text), soft_wrap=True, end=end)
