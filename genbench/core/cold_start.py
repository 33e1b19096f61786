"""Times what a process does before it loads its model, which is mostly importing.

A run imports the model's libraries while it plans, between downloads and questions to the user. So the imports are
timed themselves, and not the stretch that holds them.
"""

import builtins
import importlib
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

Importer = Callable[..., Any]

_seconds = 0.0
_is_new = False  # whether the process was started for this run, and has loaded no model yet


def process_began() -> None:
    global _seconds, _is_new
    _seconds, _is_new = time.thread_time(), True


def take() -> tuple[float, bool]:
    """Return the seconds that were counted for the model that has just loaded, and whether its process was new."""
    global _seconds, _is_new
    found, (_seconds, _is_new) = (_seconds, _is_new), (0.0, False)
    return found


class _Timed:
    """Python's way to import, with a clock around it in one thread."""

    def __init__(self, plain: Importer) -> None:
        self.plain, self.thread = plain, threading.get_ident()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with counted() if threading.get_ident() == self.thread else nullcontext():
            return self.plain(*args, **kwargs)


@contextmanager
def _importing_with(change: Callable[[Importer], Importer]) -> Iterator[None]:
    places = (builtins, "__import__"), (importlib, "import_module")
    swaps = [(module, name, before := getattr(module, name), change(before)) for module, name in places]
    for module, name, _, ours in swaps:
        setattr(module, name, ours)
    try:
        yield
    finally:
        for module, name, before, ours in swaps:
            if getattr(module, name) is ours:  # else a library has put its own there, which stays
                setattr(module, name, before)


def uncounted() -> AbstractContextManager[None]:
    """Leave a block's imports out, as they are not the model's."""
    return _importing_with(lambda one: one.plain if isinstance(one, _Timed) else one)


@contextmanager
def counted() -> Iterator[None]:
    """Count all of a block's time."""
    global _seconds
    began = time.perf_counter()
    with uncounted():
        yield
    _seconds += time.perf_counter() - began


def counting_imports() -> AbstractContextManager[None]:
    """Count what a new process has computed so far, and the time that this thread spends importing in the block."""
    global _seconds
    _seconds = max(_seconds, time.thread_time()) if _is_new else 0.0
    return _importing_with(_Timed)
