"""Finds the fields that the column settings name."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from jori.infra.errors import UserError
from jori.schemas.interleaved import ColumnSettings
from jori.tasks.data.readers.jsonl import parse_json
from jori.tasks.data.readers.records import BadRow, Record

_LISTED_FIELDS = 30


def pop_field(fields: dict[str, Any], name: str) -> Any:
    """Take a field out, without changing the objects inside `fields`."""
    if name in fields or "." not in name:
        return fields.pop(name, None)
    outer, _, inner = name.partition(".")
    if not isinstance(nested := parsed(fields.get(outer)), dict):
        return None
    fields[outer] = nested = dict(nested)
    return pop_field(nested, inner)


def has_field(fields: Any, name: str) -> bool:
    outer, _, inner = name.partition(".")
    return isinstance(fields, dict) and (
        name in fields or (bool(inner) and has_field(parsed(fields.get(outer)), inner))
    )


def parsed(value: Any) -> Any:
    """OBELICS keeps its metadata as JSON inside a string."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        inner = parse_json(value.encode())
        return value if isinstance(inner, BadRow) else inner
    return value


def check_mapping(records: Iterator[Record], columns: ColumnSettings) -> Iterator[Record]:
    """Passes on a file's opening records. Any row may lack a mapped field, but one that none has is misspelt."""
    missing = {setting: name for setting, name in columns if name != setting}
    opening: list[Record] = []
    seen: dict[str, None] = {}
    for record in records if missing else ():
        opening.append(record)
        if isinstance(record.fields, dict):
            seen |= dict.fromkeys(record.fields)
            missing = {setting: name for setting, name in missing.items() if not has_field(record.fields, name)}
            if not missing:
                break
    if missing and seen:
        setting, name = next(iter(missing.items()))
        raise UserError(
            f"{opening[0].file} has no field {name}, which columns.{setting} names. "
            f"Its fields are: {', '.join(list(seen)[:_LISTED_FIELDS])}. A dot reaches into an object, as in meta.key."
        )
    return itertools.chain(opening, records)


_MONGO_IDS = ("$oid", "$uuid", "$numberLong", "$numberInt")


def as_id(value: Any) -> str | None:
    if isinstance(value, dict) and len(value) == 1:
        value = next((value[name] for name in _MONGO_IDS if name in value), value)
    if isinstance(value, float):  # pandas turns a column of integers with a gap into floats and NaN
        value = int(value) if value.is_integer() else None if math.isnan(value) else value
    if isinstance(value, dict | list):
        return None
    return None if value is None or value == "" else value.hex() if isinstance(value, bytes) else str(value)


Fields = Mapping[str, Any]


def first_of(fields: Fields, *names: str) -> Any:
    """Parquet gives every row every column, so a null must mean the same as no field."""
    for name in names:
        if (value := fields.get(name)) is not None:
            return value
    return None


def first_filled(fields: Fields, *names: str) -> Any:
    """An empty text or list under one name must not hide a value under another."""
    for name in names:
        if (value := fields.get(name)) and not is_blank(value):
            return value
    return None


def is_blank(value: Any) -> bool:
    """An empty cell, as JSON, pandas or a spreadsheet leave it."""
    if isinstance(value, str):
        return value.strip() in ("", "nan")
    return value is None or (isinstance(value, float) and math.isnan(value))
