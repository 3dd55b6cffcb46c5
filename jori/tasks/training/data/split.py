"""Seeded choices of rows: which are held out, and which are in a dataset's `fraction`."""

from contextlib import suppress
from typing import Any, Literal, NamedTuple

import xxhash

from jori.tasks.data.conversations.reader import read_conversation, read_prompt
from jori.tasks.data.fields import first_of
from jori.tasks.data.readers.records import BadRow
from jori.tasks.training.data.content import Content, group_key
from jori.tasks.training.data.datasets import Dataset, Entry


class Split(NamedTuple):
    share: float
    seed: int
    by: Literal["content", "path"] = "content"  # checkpoints of output format 1 went by ids and image paths
    always_trained: frozenset[int] = frozenset()  # drawn groups that are most of a small dataset

    def draw(self, group: int) -> float:
        return _draw(group.to_bytes(8, "little"), self.seed)

    def holds_out(self, dataset: Dataset, entry: Entry, content: Content | None) -> bool:
        if not self.share or not isinstance(entry.row, dict):
            return False
        if self.by == "path":
            subject = _subject_by_path(dataset, entry.row)
            return subject is not None and _draw(subject, self.seed) < self.share
        if content is None:
            return False
        group = group_key(dataset, entry, content)
        return self.draw(group) < self.share and group not in self.always_trained


def _draw(key: str | bytes, seed: int) -> float:
    return xxhash.xxh3_64_intdigest(key if isinstance(key, bytes) else key.encode(errors="replace"), seed) / 2**64


def is_in_fraction(entry: Entry, fraction: float, seed: int) -> bool:
    return fraction == 1 or _draw(entry.name, seed) < fraction


def _subject_by_path(dataset: Dataset, row: dict[str, Any]) -> str | bytes | None:
    """None for a row that such a run read otherwise than today, and so may have trained on."""
    if counterpart := row.get("counterpart"):
        return min(str(row.get("id")), str(counterpart))
    if dataset.is_table and row.keys() & {"target", "problem", "image_id"}:  # about a screenshot or a photo
        return row["images"][0]
    if dataset.is_table:
        return row.get("document") or row["id"]
    if document := row.get("document"):
        return str(document)
    with suppress(BadRow):
        whole = read_conversation(row)
        if whole.images:
            return whole.images[0].source
        if whole.special_fields or any("<think>" in message.text for message in whole.messages):
            return None
        is_pair = first_of(row, "rejected", "rejected_response", "rejected_messages") is not None
        if not is_pair and whole.messages and whole.messages[-1].role == "assistant":
            return repr([message.parts for message in whole.messages])
        return repr([*(message.parts for message in read_prompt(row).messages), ["?"]])
    return None
