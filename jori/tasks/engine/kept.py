"""Takes rows out of `kept` after a recipe has written its tables."""

import itertools
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jori.infra import storage
from jori.infra.exchange import Inbox
from jori.tasks.data.image_hashes import recorded_hash
from jori.tasks.data.pii.record import default_excerpt
from jori.tasks.engine.exclude import find_overlaps, reject_overlaps
from jori.tasks.engine.fingerprints import USES, file_name
from jori.tasks.engine.lookup import read_columns, read_rows, row_count
from jori.tasks.engine.recipe import Recipe
from jori.tasks.engine.row_groups import overlap_details
from jori.tasks.engine.rules import EXCLUDE_STAGE, count_reasons
from jori.tasks.engine.run import Run
from jori.tasks.engine.samples import text_of_row
from jori.tasks.engine.shards import with_columns
from jori.tasks.engine.tables import FileSlot, Written, file_slots, join_written, write_tables

TableFiles = Mapping[str, tuple[str, str]]  # by table, the file of one group of records, and its digest


def slots_of(run: Run, version: str, digests: Mapping[str, str]) -> tuple[list[FileSlot], list[TableFiles]]:
    """For each group of records among these files, its slot in `version`, and its files."""
    files: dict[int, dict[str, tuple[str, str]]] = {}
    for digest, file in digests.items():
        *_, table, name = file.split("/")
        files.setdefault(int(name.partition(".")[0]), {})[table] = file, digest
    names = [next(iter(files[n].values()))[1].partition("-")[0] if n in files else "" for n in range(max(files) + 1)]
    slots = [slot for slot in file_slots(run, version, names) if slot.number in files]
    return slots, [files[slot.number] for slot in slots]


def read_table(recipe: Recipe, output: str, files: TableFiles, table: str) -> pa.Table:
    return read_columns(f"{output}/{files[table][0]}") if table in files else recipe.tables[table].schema.empty_table()


def without_rejected(
    recipe: Recipe, output: str, files: TableFiles, tables: dict[str, pa.Table], stages: Sequence[str]
) -> dict[str, pa.Table]:
    """`tables` are those that have changed, `signals` among them. Moves the rows that it rejects at these stages."""
    read, signals = partial(read_table, recipe, output, files), tables["signals"]
    if not len(verdicts := signals.filter(pc.is_in(signals["stage"], pa.array(stages)))):
        return tables
    kept = tables["kept"] if "kept" in tables else read("kept")
    is_rejected = pc.is_in(kept["id"], verdicts["id"].combine_chunks())
    gone = kept.filter(is_rejected)
    tables = tables | {
        "kept": kept.filter(pc.invert(is_rejected)),
        "rejected": _rejected(read("rejected"), signals, gone),
    }
    if type(recipe).drop_dependents is not Recipe.drop_dependents:
        tables = recipe.drop_dependents({name: read(name) for name in files.keys() - tables.keys()} | tables, gone)
    order = pc.sort_indices(pc.index_in(tables["rejected"]["id"], signals["id"].combine_chunks()))
    return tables | {"rejected": tables["rejected"].take(order)}


def _rejected(earlier: pa.Table, signals: pa.Table, gone: pa.Table) -> pa.Table:
    """The earlier rejected rows and those that have just left `kept`."""
    all_ids = signals["id"].combine_chunks()
    rows = itertools.chain.from_iterable(batch.to_pylist() for batch in gone.to_batches(1024))
    excerpts = pa.array([default_excerpt([text_of_row(row)]) for row in rows], pa.string())
    new = with_columns(signals.take(pc.index_in(gone["id"], all_ids)), excerpt=excerpts)
    new = new.select([name for name in earlier.column_names if name in new.column_names])
    return pa.concat_tables([earlier, new], promote_options="default")


def exclude_from_kept(run: Run, version: str, written: Written) -> Written:
    """For steps that leave `exclude.benchmarks` to the engine. Replaces files of the version before it is sealed."""
    assert run.benchmarks
    slots, files = slots_of(run, version, written.files)
    overlaps = find_overlaps(run.runner, run.benchmarks, partial(_uses, run.output), files)
    parts = run.runner.map("write", partial(_exclude, run.recipe), slots, files, overlaps)
    result = join_written(run.output, version, parts, run.recipe.tables)
    before, after = ({name for table in each.tables.values() for name in table.files} for each in (written, result))
    storage.delete([f"{run.output}/{name}" for name in before - after])
    for unit, excluded in result.reasons.items():
        written.reasons[unit].update(excluded)
        written.reasons[unit][None, None] -= excluded.total()
    return Written(result.tables, result.files, written.reasons, written.bill, written.entries)


def _uses(output: str, files: TableFiles) -> pa.Table:
    path = f"{output}/{files['kept'][0]}" if "kept" in files else ""

    def name_of(image: str) -> str:
        if recorded := recorded_hash(path, image):
            return recorded
        return file_name(file) if (file := storage.stat(storage.resolve(output, image))) else image

    uses = [
        {"key": key, "number": number, "name": name_of(image), "path": storage.resolve(output, image)}
        for key, row in enumerate(read_rows(path, ["images"]) if path else ())
        for number, image in enumerate(filter(None, row.get("images") or ()), 1)
    ]
    return pa.Table.from_pylist(uses, USES)


def _exclude(recipe: Recipe, slot: FileSlot, files: TableFiles, overlaps: Inbox) -> Written:
    """Its `reasons` count only the rows that it excludes."""
    ids, signals = (
        read_table(recipe, slot.output, files, "kept")["id"],
        read_table(recipe, slot.output, files, "signals"),
    )
    details = overlap_details(np.arange(len(ids), dtype=np.uint64), overlaps)
    signals = reject_overlaps(signals, details.take(pc.index_in(signals["id"], ids.combine_chunks())))
    changed = {"signals": signals} if details.null_count < len(details) else {}
    tables = changed and without_rejected(recipe, slot.output, files, changed, [EXCLUDE_STAGE])
    written = write_tables(slot._replace(earlier={}), tables)
    written.reasons = count_reasons(signals.filter(pc.equal(signals["stage"], EXCLUDE_STAGE)))
    for table in files.keys() - tables.keys():
        file, digest = files[table]
        slot.record(written, table, row_count(f"{slot.output}/{file}"), digest.rpartition("-")[2])
    return written
