"""Fills the templates, which escape all that they are given."""

import json
from functools import cache
from typing import Any

import jinja2
from starlette.responses import HTMLResponse

from jori.infra.overrides import ABSENT
from jori.infra.plurals import count_of


def number(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:,.0f}" if abs(value) < 1e15 and (value == round(value) or abs(value) >= 1000) else f"{value:.4g}"


def setting_value(value: Any) -> str:
    return "not set" if value is ABSENT else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@cache
def _environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader(__package__)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(
        number=number, count_of=count_of, setting_value=setting_value, words=lambda name: name.replace("_", " ")
    )
    return environment


def render(template: str, status: int = 200, /, **values: Any) -> HTMLResponse:
    page = _environment().get_template(f"{template}.html.jinja").render(values)
    return HTMLResponse(page.encode(errors="replace"), status)
