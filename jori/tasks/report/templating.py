"""The templates, and the filters that they use."""

import functools
import json
from pathlib import Path
from typing import Any

import jinja2

from jori.infra import storage
from jori.schemas.manifest import Manifest
from jori.tasks.report import histogram


def write_page(output: str, manifest: Manifest, template: str, **values: Any) -> None:
    page = _environment().get_template(template).render(manifest=manifest, **values)
    storage.write(f"{output}/{manifest.report}", page.encode(errors="replace"))


def _number(value: float, unlike: float | None = None) -> str:
    """Short, but with enough digits to tell it from the threshold that it is `unlike`."""
    if value == round(value):
        return f"{value:,.0f}"
    digits = next((n for n in range(3, 17) if value == unlike or round(value, n) != unlike), 17)
    return f"{value:,.{digits}f}".rstrip("0").rstrip(".")


def _percent(part: int, whole: int) -> str:
    share = part / whole if whole else 0
    return "<0.1%" if 0 < share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def _as_typed(value: Any) -> str:
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, ensure_ascii=False)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=_number, percent=_percent, as_typed=_as_typed)
    environment.globals.update(WIDTH=histogram.WIDTH, HEIGHT=histogram.HEIGHT)
    return environment
