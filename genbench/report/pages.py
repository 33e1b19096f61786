"""Templates to files. Every value is escaped, and a page runs no script."""

from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from genbench import __version__
from genbench.report import charts
from genbench.store import write_whole


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("genbench.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(version=__version__, frame=charts)
    return environment


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def save(target: Path, text: str, encoding: str = "utf-8") -> None:
    write_whole(target, lambda scratch: scratch.write_bytes(text.encode(encoding, "replace")))
