"""What an export leaves out: its makers' paths and servers, and what an earlier jori left unmasked."""

import functools
import hmac
import re
from collections.abc import Callable
from typing import Any

from jori.infra import storage
from jori.tasks.data.pii.mask import Tokens
from jori.tasks.data.pii.record import DEFAULT_TOKENS, mask_record
from jori.tasks.data.pii.references import Reference, mask_reference
from jori.tasks.export.table import Kind, Row, Table

_LEFT_OUT = "(location left out)"
_LOCATION = re.compile(r"^(/|~|\.\.?/)|://")
_LOCATION_SETTING = re.compile(
    r"(^|_)(root|path|file|folder|dir|source|prediction|prompt|benchmark|scorer|plugin)s?$|^edu\.labels$|^against$"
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
    return _last_part(path) if path and path.startswith(("/", *storage.SCHEMES)) else path


def row_scrubber(output: str, table: Table) -> Callable[[Row], Row]:
    """The function that makes a stored row fit to leave. It changes the row in place."""
    # The first release masked the text of documents, but left their ids, URLs and carried fields as they were.
    has_documents = any(traits.kind == "documents" for traits in table.manifest.traits.values())
    if not (has_documents and table.traits.pii_masked) or table.has_masked_references:
        return functools.partial(_without_locations, table.kind)
    # The lineage holds the times of the source's files and the hashes of its rows, which no export gives away.
    lineage = f"{output}/versions/{table.manifest.version}/lineage.json"
    secret = storage.read(lineage if storage.stat(lineage) else table.files[0].path)
    tokens = DEFAULT_TOKENS | table.manifest.settings.get("pii", {}).get("tokens", {})
    return functools.partial(_masked_again, table.kind, tokens, hmac.digest(secret, b"ids", "sha256"))


def _masked_again(kind: Kind, tokens: Tokens, key: bytes, row: Row) -> Row:
    """Changes nothing in a row that this jori has masked."""
    for column in ("id", "duplicate_of"):
        if (id := row.get(column)) and (masked := mask_reference(id, DEFAULT_TOKENS)) != id:
            row[column] = f"{masked}~{hmac.digest(key, id.encode(), 'sha256').hex()[:16]}"
    if kind == "documents":
        return _masked_document(tokens, row)
    if row.get("excerpt"):
        row["excerpt"] = mask_record([row["excerpt"]], None, tokens)[0][0].decode()
    for holder in (row, *(row.get("images") or ())):
        for column in holder.keys() & {"source_file", "detail", "reference"}:
            holder[column] = holder[column] and mask_reference(holder[column], tokens)
    return _without_locations(kind, row)


def _masked_document(tokens: Tokens, row: Row) -> Row:
    fields = [row["url"] and Reference(row["url"]), row["metadata"]]
    fields += [info and [info["alt"], info["metadata"]] for info in row["image_info"]]
    texts, (url, metadata, *about) = mask_record(list(filter(None, row["texts"])), fields, tokens)
    for info, masked in zip(row["image_info"], about, strict=True):
        if info:
            info["alt"], info["metadata"] = masked
    remaining = iter(texts)
    row.update(texts=[text and next(remaining).decode() for text in row["texts"]], url=url, metadata=metadata)
    return row


def _without_locations(kind: Kind, row: Row) -> Row:
    """The images of documents and conversations are renamed when they are copied."""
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
