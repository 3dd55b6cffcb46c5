"""Nested settings by the names that --set takes."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any


def dotted(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= dotted(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def texts_named(names: Collection[str], value: Any, name: str = "") -> Iterator[str]:
    """The text values of the settings with one of these names, at any depth and also inside lists."""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from texts_named(names, inner, key)
    elif isinstance(value, list):
        for inner in value:
            yield from texts_named(names, inner, name)
    elif name in names and isinstance(value, str):
        yield value
