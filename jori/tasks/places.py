"""The files and folders that a run's tasks read by path. The driver reads all others, and sends what they hold."""

from jori.infra import storage
from jori.infra.dotted import texts_named
from jori.schemas.base import FlowSettings
from jori.tasks.sources import Source

_READ_BY_TASKS = {"root", "image_root", "predictions", "ko", "en"}


def places_of(source: Source, settings: FlowSettings) -> list[str]:
    """A few of the source's files stand for all."""
    sample = source.parts[:: max(len(source.parts) // 4, 1)]
    named = texts_named(_READ_BY_TASKS, settings.model_dump(mode="json"))
    local = [storage.absolute(path) for path in named if path and "://" not in path]
    return [*(part.files[0].path for part in sample), *local]
