"""Writes a version piece by piece, as each group of records is decided."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import xxhash

from jori.infra import storage
from jori.schemas.manifest import Manifest, Stage, Table
from jori.tasks.engine.ledger import Reasons, funnel
from jori.tasks.engine.publish import TEXT_ROW_GROUP, parquet_bytes, reusable_files, seal
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import Measured


class Place(NamedTuple):
    output: str
    version: str
    number: int
    name: str  # which its group keeps from one version to the next
    earlier: dict[str, str]  # the current version's files of that name, by digest


class Piece(NamedTuple):
    tables: dict[str, Table]
    files: dict[str, str]  # by digest
    reasons: dict[str, Reasons]  # by unit
    bill: Counter[str]
    entries: list[str]  # of the cache, which it was made from


def places(run: Run, version: str, names: Sequence[str]) -> list[Place]:
    earlier: dict[str, dict[str, str]] = defaultdict(dict)
    for digest, file in reusable_files(run).items():
        earlier[digest.partition("-")[0]][digest] = file
    return [Place(run.output, version, number, name, earlier[name]) for number, name in enumerate(names)]


def write_files(place: Place, tables: Mapping[str, pa.Table]) -> tuple[dict[str, Table], dict[str, str]]:
    written, files = {}, {}
    for name, table in tables.items():
        if len(table):
            content = parquet_bytes(table, TEXT_ROW_GROUP)
            digest = f"{place.name}-{name}-{xxhash.xxh3_128_hexdigest(content)}"
            files[digest] = file = f"versions/{place.version}/{name}/{place.number:05}.parquet"
            if digest in place.earlier:
                storage.link(f"{place.output}/{place.earlier[digest]}", f"{place.output}/{file}")
            else:
                storage.write(f"{place.output}/{file}", content)
            written[name] = Table(rows=len(table), files=[file])
    return written, files


def join_pieces(output: str, version: str, pieces: Sequence[Piece], schemas: Mapping[str, pa.Schema]) -> Piece:
    whole = Piece({name: Table(rows=0, files=[]) for name in schemas}, {}, defaultdict(Counter), Counter(), [])
    for piece in pieces:
        for name, table in piece.tables.items():
            whole.tables[name].rows += table.rows
            whole.tables[name].files += table.files
        for unit, reasons in piece.reasons.items():
            whole.reasons[unit].update(reasons)
        whole.files.update(piece.files)
        whole.bill.update(piece.bill)
        whole.entries.extend(piece.entries)
    # Empty files trip some readers, so only a table without any rows has one, for its schema.
    for name, table in whole.tables.items():
        if not table.files:
            table.files.append(f"versions/{version}/{name}/00000.parquet")
            storage.write(f"{output}/{table.files[0]}", parquet_bytes(schemas[name].empty_table(), None))
    return whole


def mixed_funnel(units: Mapping[str, str], reasons: Mapping[str, Reasons]) -> list[Stage]:
    """`units` gives what each stage counts, in the order of the stages."""
    stages = {
        stage.name: stage
        for unit in set(units.values())
        for stage in funnel([name for name in units if units[name] == unit], unit, reasons.get(unit, Counter()))
    }
    return [stages[name] for name in units]


def seal_pieces(run: Run, manifest: Manifest, measured: Measured, written: Piece) -> Manifest:
    return seal(
        run,
        manifest,
        cut_short=measured.cut_short,
        shards=measured.shards,
        files=written.files,
        entries=written.entries,
    )
