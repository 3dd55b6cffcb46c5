"""Prints settings.md from the schemas. `make settings` writes it, and a test fails when it is stale."""

import inspect
import json
from collections.abc import Iterator
from typing import Any, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from jori.flows.catalog import FLOWS, load
from jori.schemas.base import FlowSettings
from jori.schemas.models import Role
from jori.schemas.recipe import ModelRecipeSettings, RecipeSettings, SampleSettings

_OPENING = """<!-- Written by `make settings` from jori/schemas. Change it there. -->

# Settings

Give these with `--set` or in a `--config` file, as [Commands](commands.md#settings) describes. `jori settings FLOW`
prints them as such a file. Each flow also takes those of [every flow](#every-flow). The curation flows take
those of [every recipe](#every-recipe), and all but `interleaved` those of
[recipes that call models](#recipes-that-call-models). `null` turns a threshold off."""
_SHARED = {
    "Every flow": FlowSettings,
    "A model role": Role,
    "Every recipe": RecipeSettings,
    "Recipes that call models": ModelRecipeSettings,
    "Your own recipe": SampleSettings,
}
_KINDS = {"integer": "whole number", "string": "text", "boolean": "true, false", "object": "mapping"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def _link(title: str) -> str:
    return f"[{title.lower()}](#{title.lower().replace(' ', '-')})"


def _values(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(map(_values, schema["anyOf"]))
    if choices := schema.get("enum") or ("const" in schema and [schema["const"]]):
        return ", ".join(f"`{choice}`" for choice in choices)
    kind = schema.get("type", "object")
    if kind == "array":
        return f"list ({_values(schema['items'])})" if "items" in schema else "list"
    bounds = [f"{sign} {schema[key]:,}".removesuffix(".0") for key, sign in _BOUNDS.items() if key in schema]
    return f"{_KINDS.get(kind, kind)} {', '.join(bounds)}".strip()


def _is_section(kind: Any) -> bool:
    return inspect.isclass(kind) and issubclass(kind, BaseModel)


def _entries(kind: Any) -> tuple[str, Any]:
    """How a list's or a mapping's entries are named, and their class if they are sections."""
    for inner in get_args(kind):
        if _is_section(inner):
            return ".NAME" if get_origin(kind) is dict else "[]", inner
        if (found := _entries(inner))[1]:
            return found
    return "", None


class Page:
    """Lists each section once, and links to it from wherever else it stands."""

    def __init__(self) -> None:
        self.listed: dict[type, tuple[str, str]] = {}

    def table(self, title: str, schema: type[BaseModel]) -> str:
        rows = [f"| {' | '.join(cell.replace('|', '&#124;') for cell in row)} |" for row in self._rows(title, schema)]
        return "\n".join([f"## {title}", "", "| setting | default | takes | meaning |", "|---|---|---|---|", *rows])

    def _rows(self, title: str, schema: type[BaseModel], prefix: str = "") -> Iterator[list[str]]:
        self.listed[schema] = title, prefix.removesuffix(".")
        properties = schema.model_json_schema()["properties"]
        for name, field in schema.model_fields.items():
            if self._is_inherited(schema, name, field):
                continue
            if _is_section(field.annotation):
                yield from self._section(title, field.annotation, prefix + name)
                continue
            default = "required" if field.is_required() else f"`{json.dumps(field.default, ensure_ascii=False)}`"
            yield [f"`{prefix}{name}`", default, _values(properties[name]), field.description or ""]
            suffix, entry = _entries(field.annotation)
            if entry:
                yield from self._section(title, entry, prefix + name + suffix)

    def _is_inherited(self, schema: type[BaseModel], name: str, field: FieldInfo) -> bool:
        """From one of the tables at the top of the page."""
        shared = [base for base in schema.__mro__[1:] if self.listed.get(base, [""])[0] in _SHARED]
        return any(repr(base.model_fields.get(name)) == repr(field) for base in shared)

    def _section(self, title: str, schema: type[BaseModel], name: str) -> Iterator[list[str]]:
        if schema in self.listed:
            place, there = self.listed[schema]
            yield [f"**`{name}`**", "", "", f"As {f'`{there}` in ' if there else ''}{_link(place)}."]
            return
        also = f" Besides those of {_link('A model role')}:" if issubclass(schema, Role) else ""
        yield [f"**`{name}`**", "", "", " ".join((schema.__doc__ or "").split()) + also]
        yield from self._rows(title, schema, f"{name}.")


def settings_page() -> str:
    page, schemas = Page(), _SHARED | {flow: load(flow, "settings") for flow in FLOWS}
    contents = " · ".join(map(_link, FLOWS))
    return "\n\n".join([_OPENING, contents, *(page.table(title, schema) for title, schema in schemas.items())]) + "\n"


if __name__ == "__main__":
    print(settings_page(), end="")
