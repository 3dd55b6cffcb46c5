"""The table writer. Each group of records becomes one file per table, and unchanged files are linked."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from jori.infra import storage, versions
from jori.schemas.manifest import Table, TableTraits
from jori.tasks.engine.rules import Reasons, count_reasons
from jori.tasks.engine.run import Run

ROWS_PER_ROW_GROUP = 1024  # one record can be fetched without reading its whole file


class TableSpec(NamedTuple):
    """A table as a recipe declares it."""

    schema: pa.Schema
    traits: TableTraits = TableTraits()


@dataclass
class Written:
    """What one group of records, or all of them, added to a version."""

    tables: dict[str, Table] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # by digest
    reasons: dict[str, Reasons] = field(default_factory=lambda: defaultdict(Counter))  # by unit
    bill: Counter[str] = field(default_factory=Counter)
    entries: list[str] = field(default_factory=list)  # of the step cache, which the tables were made from


class FileSlot(NamedTuple):
    """Where the files of one group of records go."""

    output: str
    version: str
    number: int
    name: str  # which the group keeps from one version to the next
    earlier: dict[str, str]  # the group's files in the current version, by digest

    def file(self, table: str) -> str:
        return f"versions/{self.version}/{table}/{self.number:05}.parquet"

    def record(self, written: Written, table: str, rows: int, content_hash: str) -> str | None:
        """Lists this slot's file in `written`. Returns an earlier file with the same content, if there is one."""
        digest = f"{self.name}-{table}-{content_hash}"
        written.files[digest] = self.file(table)
        written.tables[table] = Table(rows=rows, files=[self.file(table)])
        return self.earlier.get(digest)


def file_slots(run: Run, version: str, names: Sequence[str]) -> list[FileSlot]:
    earlier: dict[str, dict[str, str]] = defaultdict(dict)
    if run.head and run.previous:
        lineages = {run.head.manifest.version: run.previous}
        if run.previous.base and (base := versions.read_lineage(run.output, run.previous.base)):
            lineages[run.previous.base] = base
        for made, lineage in lineages.items():
            present = versions.files_of(run.output, made)
            for digest, file in lineage.files.items():
                if file in present:
                    earlier[digest.partition("-")[0]][digest] = file
    return [FileSlot(run.output, version, number, name, earlier[name]) for number, name in enumerate(names)]


def tables_from_rows(rows: Iterable[tuple[str, dict[str, Any]]], specs: Mapping[str, TableSpec]) -> dict[str, pa.Table]:
    """Takes each row after the name of its table."""
    by_table = defaultdict(list)
    for table, row in rows:
        by_table[table].append(row)
    return {name: pa.Table.from_pylist(by_table[name], spec.schema) for name, spec in specs.items()}


def write_tables(
    slot: FileSlot, tables: Mapping[str, pa.Table], bill: Counter[str] | None = None, entries: Iterable[str] = ()
) -> Written:
    """The funnel is counted from the table `signals`."""
    written = Written(bill=bill or Counter(), entries=list(entries))
    for name, table in tables.items():
        if len(table):
            content, path = parquet_bytes(table), f"{slot.output}/{slot.file(name)}"
            if same := slot.record(written, name, len(table), xxhash.xxh3_128_hexdigest(content)):
                storage.link(f"{slot.output}/{same}", path)
            else:
                storage.write(path, content)
    if "signals" in tables:
        written.reasons = count_reasons(tables["signals"])
    return written


def join_written(output: str, version: str, groups: Iterable[Written], specs: Mapping[str, TableSpec]) -> Written:
    whole = Written({name: Table(rows=0, files=[], traits=spec.traits) for name, spec in specs.items()})
    for written in groups:
        for name, table in written.tables.items():
            whole.tables[name].rows += table.rows
            whole.tables[name].files += table.files
        for unit, reasons in written.reasons.items():
            whole.reasons[unit].update(reasons)
        whole.files.update(written.files)
        whole.bill.update(written.bill)
        whole.entries.extend(written.entries)
    # Empty files trip some readers, so only a table without any rows has one, for its schema.
    for name, table in whole.tables.items():
        if not table.files:
            table.files.append(f"versions/{version}/{name}/00000.parquet")
            storage.write(f"{output}/{table.files[0]}", parquet_bytes(specs[name].schema.empty_table()))
    return whole


def parquet_bytes(table: pa.Table, rows_per_row_group: int | None = ROWS_PER_ROW_GROUP) -> memoryview:
    sink = pa.BufferOutputStream()
    repeating = ["source_file", "stage", "reason"]
    pq.write_table(
        table,
        sink,
        rows_per_row_group,
        compression="zstd",
        use_dictionary=repeating,
        write_statistics=["id", "source_row", *repeating],
    )
    return memoryview(sink.getvalue())
