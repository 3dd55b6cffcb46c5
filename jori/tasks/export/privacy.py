"""What an export leaves out because it travels: the paths and server addresses of those who made it."""

import functools
import re
from typing import Any

from jori.tasks.export.table import Kind, Row

_LEFT_OUT = "(location left out)"
_LOCATION = re.compile(r"^(/|~|\.\.?/)|://")
_LOCATION_SETTING = re.compile(
    r"(^|_)(root|path|file|folder|dir|source|prediction|prompt|benchmark|scorer|plugin)s?$|^edu\.labels$"
)
# The others say where a model runs and how it is called, which may include a key.
_PUBLIC_ROLE_SETTINGS = ("name", "revision", "profile")
_MODEL_COLUMNS = ("reader", "writer", "verifier", "solver", "thinker", "first", "second")
_HUB_NAME = re.compile(r"[^/~.][^/]*(/[^/]+)?")
_LOCATION_IN_A_SENTENCE = re.compile(r"\b[a-z][a-z0-9]*://[^\s'\")]+|(?<![^\s'\"(=])/[^\s/][^/\n]*/[^\s'\")]*")


def public_settings(settings: dict[str, Any]) -> dict[str, Any]:
    models = {
        name: {key: role[key] for key in _PUBLIC_ROLE_SETTINGS if key in role} if isinstance(role, dict) else role
        for name, role in settings.get("models", {}).items()
    }
    return _public_setting(settings | {"models": models} if models else settings, ())


def _public_setting(value: Any, keys: tuple[str, ...]) -> Any:
    if isinstance(value, dict):
        return {_public_setting(key, ()): _public_setting(inner, (*keys, key)) for key, inner in value.items()}
    if isinstance(value, list):
        return [_public_setting(inner, keys) for inner in value]
    if not isinstance(value, str):
        return value
    if keys[-1:] == ("name",):
        return _model_name(value)
    is_location = _LOCATION.search(value) or any(map(_LOCATION_SETTING.search, (*keys, ".".join(keys))))
    return _LEFT_OUT if is_location else value


@functools.lru_cache(64)
def _model_name(name: str) -> str:
    """A model that was served from a folder goes by that folder's path."""
    return name if _HUB_NAME.fullmatch(name) else _last_part(name)


def _last_part(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]


def _unless_absolute(path: str | None) -> str | None:
    return _last_part(path) if path and path.startswith(("/", "s3://")) else path


def without_locations(kind: Kind, row: Row) -> Row:
    """Changes the row in place. The images of documents and conversations are renamed when they are copied."""
    if kind == "documents":
        return row
    for column in _MODEL_COLUMNS:
        if isinstance(row.get(column), str):
            row[column] = _model_name(row[column])
    if "source_file" in row:
        row["source_file"] = _unless_absolute(row["source_file"])
    if kind == "rows":
        if row.get("detail"):
            row["detail"] = _LOCATION_IN_A_SENTENCE.sub(_LEFT_OUT, row["detail"])
        for image in row.get("images") or ():
            if isinstance(image, dict):
                image.update(location=None, reference=_unless_absolute(image["reference"]))
    return row
