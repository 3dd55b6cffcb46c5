"""A post's YAML or TOML front matter."""

import json
import math
import re
import tomllib
from contextlib import suppress
from typing import Any

import yaml

from jori.infra.lenient_json import exact_integer

_FRONT_MATTER = re.compile(r"\s*(---|\+\+\+)[ \t]*\n(.*?)^(?:\1|\.\.\.)[ \t]*$", re.DOTALL | re.MULTILINE)
_FIELD = re.compile(r"\s*[\w-]+ *[:=]")
# YAML 1.2's, so that `no` and `on` stay words.
_CONSTANTS = {"": None, "~": None} | {
    spelling: value
    for name, value in (("null", None), ("true", True), ("false", False))
    for spelling in (name, name.title(), name.upper())
}
_MAX_DEPTH = 100


def split_front_matter(text: str) -> tuple[dict[str, Any], str]:
    if not (found := _FRONT_MATTER.match(text)):
        return {}, text
    try:
        fields = _load_toml(found[2]) if found[1] == "+++" else _load_yaml(found[2])
    except (yaml.YAMLError, ValueError, TypeError, RecursionError):
        fields = found[2]
    if isinstance(fields, dict | None):
        return fields or {}, text[found.end() :]
    # Fields that do not parse are still not prose. Anything else stood between two rules.
    return ({"front_matter": found[2].strip()}, text[found.end() :]) if _FIELD.match(found[2]) else ({}, text)


def _load_toml(text: str) -> Any:
    return json.loads(json.dumps(tomllib.loads(text, parse_float=_number), default=str), parse_int=exact_integer)


def _load_yaml(text: str) -> Any:
    """From libyaml's events, since its loaders change numbers and dates, and a few aliases can stand for gigabytes."""
    open_values: list[list[Any]] = [[]]
    for event in yaml.parse(text, yaml.CBaseLoader):
        if isinstance(event, yaml.ScalarEvent):
            is_plain = event.implicit[0]
            open_values[-1].append(_plain(event.value) if is_plain else event.value)
        elif isinstance(event, yaml.AliasEvent) or len(open_values) > _MAX_DEPTH:
            raise ValueError
        elif isinstance(event, yaml.CollectionStartEvent):
            open_values.append([])
        elif isinstance(event, yaml.CollectionEndEvent):
            values = open_values.pop()
            is_mapping = isinstance(event, yaml.MappingEndEvent)
            open_values[-1].append(
                dict(zip(map(_key, values[::2]), values[1::2], strict=True)) if is_mapping else values
            )
    (document,) = open_values[0] or [None]
    return document


def _key(value: Any) -> str:
    if isinstance(value, dict | list):  # as in a template's {{ title }}
        raise ValueError
    return value if isinstance(value, str) else json.dumps(value)


def _plain(written: str) -> Any:
    if written in _CONSTANTS:
        return _CONSTANTS[written]
    number = _number(written) if written[-1].isdigit() else written
    return exact_integer(written) if isinstance(number, int) else number


def _number(written: str) -> int | float | str:
    """01234 and 1.10 are a postcode and a version, which would change as numbers."""
    for kind in (int, float):
        with suppress(ValueError, OverflowError):
            if str(number := kind(written)) == written and math.isfinite(number):
                return number
    return written
