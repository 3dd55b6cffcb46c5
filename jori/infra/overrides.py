"""Overrides: the settings of a version that were not at their defaults when it was made."""

import functools
import os
from collections.abc import Iterator, Mapping
from importlib.resources import files
from typing import Any

import orjson

from jori.infra import storage
from jori.infra.dotted import texts_named
from jori.schemas.base import FlowSettings
from jori.schemas.manifest import Manifest

Path = tuple[str, ...]  # of keys, which may themselves hold dots
ABSENT = object()
_READ_FROM = ("source", "root", "image_root", "benchmarks", "against", "predictions", "labels", "prompts")
# These are meant for one run, and are never carried over to the next.
_OF_ONE_RUN = ("limit", "workers")
_OF_ONE_RUN_OR_PART = ("allow_shrink", "unnamed_settings", "download_timeout")


def leaves(settings: Mapping[str, Any], prefix: Path = ()) -> Iterator[tuple[Path, Any]]:
    """A list, or an empty mapping, is one value."""
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, (*prefix, str(key)))
        else:
            yield (*prefix, str(key)), value


def nested(values: Mapping[Path, Any]) -> dict[str, Any]:
    """The reverse of `leaves`."""
    result: dict[str, Any] = {}
    for path, value in values.items():
        functools.reduce(lambda section, key: section.setdefault(key, {}), path[:-1], result)[path[-1]] = value
    return result


def value_at(settings: Any, path: Path) -> Any:
    for key in path:
        settings = settings.get(key, ABSENT) if isinstance(settings, Mapping) else ABSENT
    return settings


def overrides_of(settings: FlowSettings) -> dict[str, Any]:
    """A preset counts as one override, and what it decides as defaults."""
    schema, values = type(settings), settings.model_dump(mode="json")
    defaults = schema().model_dump(mode="json")
    if values.get("preset") in schema.PRESETS:
        with_preset = schema.model_validate({"preset": values["preset"]}).model_dump(mode="json")
        defaults = with_preset | {"preset": defaults["preset"]}
    return _differences(values, defaults)


def settings_fields(settings: FlowSettings) -> dict[str, Any]:
    """What a manifest records about its run's settings."""
    values = settings.model_dump(mode="json")
    return {
        "settings": values,
        "commits": storage.commits_of(texts_named(_READ_FROM, values)),
        "overrides": overrides_of(settings),
        "working_directory": os.getcwd(),  # noqa: PTH109
    }


def recorded_overrides(manifest: Manifest) -> dict[str, Any]:
    """Release 0.1.0 recorded none, so its manifests are compared with its own defaults, whatever today's are."""
    if manifest.overrides is not None:
        return manifest.overrides
    by_flow = orjson.loads(files("jori.schemas").joinpath("defaults_0.1.0.json").read_bytes())
    defaults = by_flow.get(f"{manifest.flow}/{manifest.settings.get('preset')}") or by_flow[manifest.flow]
    return _differences(manifest.settings, defaults)


def _differences(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    different: dict[Path, Any] = {}
    for path, value in leaves(values):
        default = value_at(defaults, path)
        if default is ABSENT and path[0] in ("curate", "models") and len(path) == 3 and value in (None, {}, []):
            different.setdefault(path[:2], {})  # an empty field of a pipeline's step or role, which itself does count
        elif value != default and path[0] not in _OF_ONE_RUN and path[-1] not in _OF_ONE_RUN_OR_PART:
            different[path] = value
    return nested(dict(sorted(different.items(), key=lambda item: item[1] != {})))
