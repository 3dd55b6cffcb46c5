"""The files and folders that a run's tasks read by path. The driver reads all others, and sends what they hold."""

from collections.abc import Iterator
from typing import Any

from jori.infra import storage
from jori.schemas.base import FlowSettings
from jori.tasks.sources import Source

_READ_BY_TASKS = {"root", "image_root", "predictions", "ko", "en"}


def places_of(source: Source, settings: FlowSettings) -> list[str]:
    """A few of the source's files stand for all."""
    sample = source.parts[:: max(len(source.parts) // 4, 1)]
    return [*(part.files[0].path for part in sample), *_named(settings.model_dump(mode="json"))]


def _named(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _named(inner, key)
    elif isinstance(value, list):
        for inner in value:
            yield from _named(inner, name)
    elif name in _READ_BY_TASKS and isinstance(value, str) and value and "://" not in value:
        yield storage.absolute(value)
