"""Seeded choices of rows, which depend on nothing but the row and the seed."""

from typing import Any

import xxhash

from jori.tasks.training.data.files import Dataset
from jori.tasks.training.data.layouts import Unfit
from jori.tasks.training.data.lessons import users_subject
from jori.tasks.training.data.order import Entry


def _draw(key: str | bytes, seed: int) -> float:
    return xxhash.xxh3_64_intdigest(key if isinstance(key, bytes) else key.encode(errors="replace"), seed) / 2**64


def is_in_fraction(entry: Entry, fraction: float, seed: int) -> bool:
    return fraction == 1 or _draw(entry.name, seed) < fraction


def is_held_out(dataset: Dataset, entry: Entry, share: float, seed: int) -> bool:
    return bool(share) and isinstance(entry.row, dict) and _draw(_subject(dataset, entry.row), seed) < share


def _subject(dataset: Dataset, row: dict[str, Any]) -> str | bytes:
    """What the rows that must stay together have in common."""
    if counterpart := row.get("counterpart"):
        return min(str(row.get("id")), str(counterpart))
    if dataset.flow in ("gui", "reasoning"):
        return row["images"][0]
    if dataset.flow:
        return row.get("document") or row["id"]
    if document := row.get("document"):
        return str(document)
    try:
        return users_subject(row)
    except Unfit:
        return ""
