"""Measures a source shard by shard, once, and loads what was measured."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jori.infra import cache, storage
from jori.infra.errors import UserError
from jori.infra.hashing import code_version, fingerprint
from jori.infra.runner import shares
from jori.schemas.lineage import Shard
from jori.tasks.lanes import ENDLESS, Lane, all_chunks, plan_lanes
from jori.tasks.readers.formats import read_chunks
from jori.tasks.readers.records import Part, Record
from jori.tasks.run import Run

# Takes a shard's records, and whether they open their file. Gives a row for each, with at least: id (or null),
# source_file, source_row, problem and detail (why it could not be read), content_hash and images.
Measure = Callable[[Iterator[Record], bool], pa.Table]
ROWS_A_TASK = 250_000
_PEEKED_FILES, _PEEKED_BYTES = 16, 1 << 20
_SHARD_ROWS = 200  # what opening a shard costs, in rows


class Measured(NamedTuple):
    shards: list[Shard]
    parts: dict[str, Part]
    fresh: set[int]  # the numbers of the shards that this run measured
    cut_short: list[str]


class _Note(NamedTuple):
    span: int
    rows: int
    images: int
    last: int
    cut_short: int


def _notes(entries: dict[str, cache.Entry]) -> dict[str, dict[int, tuple[str, _Note]]]:
    by_part: dict[str, dict[int, tuple[str, _Note]]] = defaultdict(dict)
    for key, entry in entries.items():
        part, number = key.split("-")
        by_part[part][int(number)] = entry.name, _Note(*map(int, entry.note.split("-")))
    return by_part


def peek_at_source(run: Run) -> Iterator[Iterator[Record]]:
    """The first records of a few new or changed files, so that a wrong input is refused before any engine starts."""
    before = run.previous.inputs if run.previous else {}
    new = (part for part in run.source.parts if before.get(part.names[0]) != part.files[0].stamp)
    for part in itertools.islice(new, _PEEKED_FILES):
        yield from (chunk.records for chunk in read_chunks(part, [0], min(run.chunk_bytes, _PEEKED_BYTES)))


def measure_source(run: Run, measure: Measure, measuring_settings: Any) -> Measured:
    salt = fingerprint(code_version(), run.flow, run.chunk_bytes, measuring_settings)
    parts = {
        fingerprint(salt, part.names, [(file.path, file.stamp) for file in part.files]): part
        for part in run.source.parts
    }
    entries = cache.finished(run.output, "signals")
    known = _notes(entries)
    wanted = {}
    for key, part in parts.items():
        # The last chunk tells how many there are; until it is measured, the reader has to find out.
        count = next((number + 1 for number, (_, note) in known[key].items() if note.last), None)
        numbers: Sequence[int] = all_chunks(part, run.chunk_bytes)[:count]
        if numbers != ENDLESS:
            numbers = [number for number in numbers if number not in known[key]]
        if numbers:
            wanted[key] = part, numbers
    tasks = plan_lanes(wanted, run.chunk_bytes, run.runner.workers)
    done = [{lane.key: set(known[lane.key]) if len(lane.numbers) > 1 else set() for lane in task} for task in tasks]
    new: dict[str, cache.Entry] = {}
    for result in run.runner.map("measure", partial(_measure, measure, run.output, run.chunk_bytes), tasks, done):
        new |= result

    known = _notes(entries | new)
    shards: list[Shard] = []
    for key in parts:
        rows_before = 0
        for index, (name, note) in sorted(known[key].items()):
            cut = bool(note.cut_short)
            shards.append(Shard(len(shards), key, index, rows_before, note.rows, note.images, name, cut))
            rows_before += note.span
    fresh = {shard.number for shard in shards if f"{shard.part}-{shard.index}" in new}
    run.work.measured += sum(shards[number].rows for number in fresh)
    if not any(shard.rows for shard in shards):
        raise UserError(f"The source {run.source.given} holds no records: its files are empty.")
    cut_short = [parts[shard.part].names[0] for shard in shards if shard.cut_short]
    _report_cut_files(run, cut_short)
    return Measured(shards, parts, fresh, cut_short)


def _measure(
    measure: Measure, output: str, chunk_bytes: int, lanes: list[Lane], done: dict[str, set[int]]
) -> dict[str, cache.Entry]:
    entries = {}
    for lane in lanes:
        for chunk in lane.chunks(chunk_bytes, skip=done[lane.key]):
            table = measure(chunk.records, chunk.number == 0)
            images = pc.sum(pc.list_value_length(table["images"])).as_py() or 0
            note = "-".join(map(str, _Note(chunk.span, len(table), images, int(chunk.last), int(chunk.cut_short))))
            key = f"{lane.key}-{chunk.number}"
            entries[key] = cache.put(output, "signals", key, note, table)
    return entries


def _report_cut_files(run: Run, names: list[str]) -> None:
    for name in names:
        was_whole = run.previous and name in run.previous.inputs and name not in run.previous.cut_short
        if was_whole and not run.settings.allow_shrink:
            raise UserError(
                f"{run.source.root}/{name} is cut short, but was whole in the current version. Restore it, or add "
                "--set allow_shrink=true to use what is left."
            )
        run.warnings.append(f"{name} is cut short. Its whole rows were read; whatever followed them is lost.")


def group_shards(shards: Sequence[Shard], workers: int) -> list[list[Shard]]:
    """Consecutive shards whose signals fit one task."""
    return shares(shards, lambda shard: shard.rows + shard.images + _SHARD_ROWS, ROWS_A_TASK, workers)


def partition_count(shards: Sequence[Shard], workers: int) -> int:
    """How many tasks share a global step."""
    rows = sum(shard.rows for shard in shards)
    return max(-(-rows // ROWS_A_TASK), min(workers, 1 + rows // 20_000))


def first_keys(groups: Sequence[Sequence[Shard]]) -> np.ndarray:
    return np.array([group[0].number << 32 for group in groups], np.uint64)


def group_of(keys: np.ndarray, first: np.ndarray) -> np.ndarray:
    return np.searchsorted(first, keys, side="right") - 1


def load_signals(output: str, shards: Sequence[Shard]) -> pa.Table:
    """The rows of these shards, with their rising `key`, their row in the file, and an id where they had none."""
    tables = storage.overlapped(output, lambda shard: cache.get(output, shard.signals), shards)
    table = pa.concat_tables(tables).combine_chunks()
    counts = [shard.rows for shard in shards]
    starts = itertools.accumulate(counts, initial=0)
    shifts = np.array([(shard.number << 32) - start for shard, start in zip(shards, starts, strict=False)])
    keys = (np.arange(len(table)) + np.repeat(shifts, counts)).astype(np.uint64)
    rows = pc.add(table["source_row"], np.repeat([shard.rows_before for shard in shards], counts))
    made_ids = pc.binary_join_element_wise(table["source_file"], pc.cast(rows, pa.string()), ":")
    return with_columns(table, key=keys, source_row=rows, id=pc.coalesce(table["id"], made_ids))


def with_columns(table: pa.Table, **columns: Any) -> pa.Table:
    """Add columns, or replace them where they stand."""
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns)


def values_at(keys: np.ndarray, found: pa.Table, column: str) -> pa.ChunkedArray:
    """For each of the rising `keys`, the value in the row of `found` that has it, or null."""
    rows = np.full(len(keys), -1)
    rows[np.searchsorted(keys, found["key"].to_numpy())] = np.arange(len(found))
    return found[column].take(pa.array(rows, mask=rows < 0))
