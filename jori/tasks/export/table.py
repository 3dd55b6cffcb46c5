"""The table being exported: what kind it is, and its rows."""

import itertools
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from jori.infra import storage, versions
from jori.infra.errors import UserError
from jori.schemas.conversations import CONVERSATIONS, FULL_CONVERSATIONS
from jori.schemas.manifest import Manifest, TableTraits
from jori.schemas.tables import DOCUMENTS, MASKED
from jori.tasks.data.readers.parquet import open_parquet

Kind = Literal["documents", "conversations", "rows"]
Method = Literal["sft", "dpo", "grpo"]
Row = dict[str, Any]
_BATCH_ROWS = 64


class Table(NamedTuple):
    manifest: Manifest
    name: str
    kind: Kind
    schema: pa.Schema
    files: list[storage.File]
    has_masked_references: bool = False

    @property
    def traits(self) -> TableTraits:
        return self.manifest.tables[self.name].traits

    @property
    def has_full_messages(self) -> bool:
        """Whether its rows may have weights, tools and boxes."""
        return self.kind == "conversations" and "tools" in self.schema.names

    @property
    def method(self) -> Method:
        """How it is trained on. For dpo and grpo, its `messages` are only the prompt."""
        names = set(self.schema.names) if self.kind == "conversations" else set()
        if {"chosen", "rejected"} <= names:
            return "dpo"
        is_unanswered = self.traits.kind == "problems" or "rollouts" in names
        return "grpo" if is_unanswered and {"options", "answer"} <= names else "sft"

    @property
    def split(self) -> Literal["train", "test"]:
        return "test" if self.traits.test_only else "train"


def find_table(output: str, name: str) -> Table:
    manifest = versions.current(output)
    if name not in manifest.tables:
        raise UserError(f"{output} has no table {name!r}. It has: {', '.join(manifest.tables)}.")
    if not manifest.tables[name].rows:
        raise UserError(f"The table {name} of {output} has no rows, so there is nothing to export.")

    def find(relative: str) -> storage.File:
        if file := storage.stat(f"{output}/{relative}"):
            return file
        raise UserError(f"{output}/{relative} is missing. Run the flow again to rebuild the version.")

    files = storage.overlapped(output, find, manifest.tables[name].files)
    with open_parquet(files[0]) as parquet:
        schema, metadata = parquet.schema_arrow.remove_metadata(), parquet.schema_arrow.metadata or {}
    return Table(manifest, name, _kind(schema), schema, files, MASKED.items() <= metadata.items())


def _kind(schema: pa.Schema) -> Kind:
    def has(wanted: pa.Schema) -> bool:
        return all(field.name in schema.names and schema.field(field.name).type == field.type for field in wanted)

    return (
        "documents" if has(DOCUMENTS) else "conversations" if has(CONVERSATIONS) or has(FULL_CONVERSATIONS) else "rows"
    )


def read_rows(file: storage.File, start: int = 0, end: int | None = None) -> Iterator[list[tuple[Row, float]]]:
    """Rows `start` to `end` in small batches, each row with its rough size in bytes."""
    with open_parquet(file) as parquet:
        end = parquet.metadata.num_rows if end is None else end
        sizes = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
        for group, (position, group_end) in enumerate(itertools.pairwise([0, *itertools.accumulate(sizes)])):
            if group_end <= start or position >= end:
                continue
            for batch in parquet.iter_batches(_BATCH_ROWS, row_groups=[group], use_threads=False):
                size = batch.nbytes / len(batch)
                yield [(row, size) for row in batch[max(start - position, 0) : end - position].to_pylist()]
                position += len(batch)
                if position >= end:
                    return
