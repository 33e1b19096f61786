"""Finds the files and the packages that a user's engine has imported."""

import ast
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from importlib.util import resolve_name
from pathlib import Path

from genbench.core import assets
from genbench.core.engine_use import EngineUse, SourceFile
from genbench.core.errors import is_users_file

# The modules that each engine has brought in. They outlive a run, as Python imports nothing a second time.
_LOADED: dict[str, set[str]] = defaultdict(set)
_distributions = cache(metadata.packages_distributions)


class Imports:
    """The modules that appeared while the engine ran, and those that its source names, which may have come earlier."""

    def __init__(self, engine: str) -> None:
        self.module = ""  # the name of the one that defines the engine
        self._loaded = _LOADED[engine]
        self._found: tuple[int, EngineUse] = -1, EngineUse()
        self._modules = frozenset[str]()

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = self._present()
        try:
            yield
        finally:
            if (after := self._present()) is not before:
                self._loaded.update(after - before)

    def _present(self) -> frozenset[str]:
        """List the modules only if their number has changed. There are thousands, and every chunk asks."""
        if len(self._modules) != len(sys.modules):
            self._modules = frozenset(sys.modules)
        return self._modules

    def found(self) -> EngineUse:
        if self._found[0] != (count := len(self._loaded)):
            self._found = count, self._find()
        return self._found[1]

    def changes(self, then: EngineUse) -> Iterator[str]:
        """Name each file and package that is not as it was. Nothing is imported for that."""
        for name, source in then.files.items():
            if not (path := self._home() / source.path).is_file():
                yield f"the engine's {name} is no longer at {path}"
            elif (now := assets.digest(path)) != source.sha256:
                yield f"the engine's {name} had the sha256 {source.sha256[:12]} and now has {now[:12]}"
        for name, version in then.packages.items():
            if (now := _version(name) or "absent") != version:
                yield f"{name} was {version} and is now {now}"

    def _home(self) -> Path:
        return _root(self.module) or Path.cwd()

    def _find(self) -> EngineUse:
        home, own, seen = self._home(), {}, {self.module}
        roots = {
            home,
            Path.cwd(),
            *(Path(one).resolve() for one in os.getenv("PYTHONPATH", "").split(os.pathsep)),
        }

        def follow(name: str) -> None:
            if (path := _file(name)) and (root := _root(name)) and is_users_file(path):
                roots.add(root)
                own[name] = path.relative_to(root).as_posix(), path
                follow_all(name)

        def follow_all(name: str) -> None:
            for other in _named_in(name):
                if other not in seen:
                    seen.add(other)
                    follow(other)

        follow_all(self.module)
        for name in sorted(self._loaded - seen):
            seen.add(name)
            if _root(name) in roots:  # and not a file that a library has generated, as torch's compiler does
                follow(name)
        files = {
            name: SourceFile(
                path=str(path.relative_to(home) if path.is_relative_to(home) else path),
                sha256=assets.digest(path),
            )
            for name, path in sorted(own.values())
        }
        return EngineUse(
            files=files, packages=_packages({name.partition(".")[0] for name in seen if _file(name)})
        )


def _file(name: str) -> Path | None:
    # Not through getattr, to which lazy modules answer by importing.
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return Path(file) if isinstance(file, str) and Path(file).is_absolute() and Path(file).is_file() else None


def _root(name: str) -> Path | None:
    """Return the folder from which the module's dotted name leads to its file."""
    if not (path := _file(name)):
        return None
    return path.parents[min(name.count(".") + (path.stem == "__init__"), len(path.parents) - 1)]


def _named_in(name: str) -> Iterator[str]:
    """Yield the modules that a module's import statements may mean, with its own packages and theirs."""
    named = [name]
    if (path := _file(name)) and path.suffix == ".py":
        with suppress(SyntaxError, ValueError):  # it was edited after its import
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Import):
                    named += [one.name for one in node.names]
                elif isinstance(node, ast.ImportFrom):
                    with suppress(ImportError):
                        base = resolve_name(
                            "." * node.level + (node.module or ""), sys.modules[name].__package__
                        )
                        named += [f"{base}.{one.name}" for one in node.names]
    for parts in (one.split(".") for one in named):
        yield from (".".join(parts[:end]) for end in range(1, len(parts) + 1))


def _packages(modules: set[str]) -> dict[str, str]:
    """Return the versions of the distributions that hold these top-level modules."""
    names = set()
    for module in modules - sys.stdlib_module_names - {"genbench"}:
        if _version(module):
            names.add(module)
        elif not is_users_file(_file(module) or ""):
            names.update(_distributions().get(module, ()))
    spelt = sorted(name.lower().replace("_", "-") for name in names if name)
    return {name: version for name in spelt if (version := _version(name))}


def _version(distribution: str) -> str | None:
    with suppress(metadata.PackageNotFoundError, ValueError):
        return metadata.version(distribution)
    return None
