"""Measures a source shard by shard, once, and loads what was measured."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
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

ROWS_A_SHARD, ROWS_A_TASK = 100_000, 250_000
_OPENING_ROWS, _FIRST_OBJECTS = 1000, 100
_PEEKED_FILES, _PEEKED_BYTES = 16, 1 << 20
_GARBLED = ("invalid_json", "not_an_object", "not_utf8")
_SHARD_ROWS = 200  # what opening a shard costs, in rows


class Recipe(NamedTuple):
    # Gives a row for each record, or several that differ in `id_suffix`, with at least: id (or null), source_file,
    # source_row, problem and detail (why it could not be read), content_hash and images.
    measure: Callable[[Iterator[Record]], pa.Table]
    # Takes the first records of a file, and raises if they show that it is wrong as a whole.
    check_opening: Callable[[Iterator[Record]], None]
    settings: Any  # all that these two depend on
    # If so, `settings` maps each part's first name to its own, and a change leaves the other parts cached.
    settings_by_part: bool = False


class Measured(NamedTuple):
    shards: list[Shard]
    parts: dict[str, Part]
    fresh: set[int]  # the numbers of the shards that this run measured
    cut_short: list[str]


class _Note(NamedTuple):
    rows: int
    garbled: int
    images: int
    span: int
    ends_chunk: int
    ends_file: int
    cut_short: int


Pieces = list[tuple[str, _Note]]  # the cache entries of one chunk


def _whole_chunks(entries: dict[str, cache.Entry]) -> dict[str, dict[int, Pieces]]:
    found: dict[tuple[str, int], dict[int, tuple[str, _Note]]] = defaultdict(dict)
    for key, entry in entries.items():
        part, chunk, piece = key.split("-")
        found[part, int(chunk)][int(piece)] = entry.name, _Note(*map(int, entry.note.split("-")))
    by_part: dict[str, dict[int, Pieces]] = defaultdict(dict)
    for (part, number), pieces in found.items():
        if max(pieces) == len(pieces) - 1 and pieces[max(pieces)][1].ends_chunk:
            by_part[part][number] = [pieces[place] for place in range(len(pieces))]
    return by_part


def opening_records(part: Part) -> Iterator[Record]:
    def records() -> Iterator[Record]:
        rows_before = 0
        for chunk in read_chunks(part, itertools.count(), _PEEKED_BYTES):
            yield from (record._replace(row=rows_before + record.row) for record in chunk.records)
            rows_before += chunk.span

    return itertools.islice(records(), _OPENING_ROWS)


def first_records(records: Iterable[Record]) -> list[Record]:
    """Enough to judge a file by: every file is looked at before a run starts."""
    first: list[Record] = []
    objects = 0
    for record in records:
        first.append(record)
        objects += isinstance(record.fields, dict)
        if objects == _FIRST_OBJECTS:
            break
    return first


def peek_at_source(run: Run, recipe: Recipe, even_unchanged: bool) -> None:
    """Check a few new or changed files, so that a wrong input is refused before any engine starts."""
    before = run.previous.inputs if run.previous and not even_unchanged else {}
    new = (part for part in run.source.parts if before.get(part.names[0]) != part.files[0].stamp)
    for part in itertools.islice(new, _PEEKED_FILES):
        recipe.check_opening(opening_records(part))


def measure_source(run: Run, recipe: Recipe) -> Measured:
    parts = {}
    for part in run.source.parts:
        settings = recipe.settings[part.names[0]] if recipe.settings_by_part else recipe.settings
        files = [(file.path, file.stamp) for file in part.files]
        parts[fingerprint(code_version(), run.flow, run.chunk_bytes, settings, part.names, files)] = part
    entries = {key: entry for key, entry in cache.finished(run.output, "signals").items() if key[:32] in parts}
    new = _measure_the_rest(run, recipe, parts, _whole_chunks(entries))

    known = _whole_chunks(entries | new)
    shards: list[Shard] = []
    for key in parts:
        rows_before = 0
        for chunk, pieces in sorted(known[key].items()):
            for piece, (name, note) in enumerate(pieces):
                cut = bool(note.cut_short and note.ends_chunk)
                shards.append(Shard(len(shards), key, chunk, piece, rows_before, note.rows, note.images, name, cut))
            rows_before += note.span
    fresh = {shard.number for shard in shards if cache.key_of(shard.signals) in new}
    run.work.measured += sum(shards[number].rows for number in fresh)
    notes = [note for key in parts for pieces in known[key].values() for _, note in pieces]
    if all(note.garbled == note.rows for note in notes):
        cause = "no row is a JSON object in UTF-8" if any(note.rows for note in notes) else "its files are empty"
        raise UserError(f"The source {run.source.given} holds no records: {cause}.")
    cut_short = [parts[shard.part].names[0] for shard in shards if shard.cut_short]
    _report_cut_files(run, cut_short)
    return Measured(shards, parts, fresh, cut_short)


def _measure_the_rest(
    run: Run, recipe: Recipe, parts: dict[str, Part], known: dict[str, dict[int, Pieces]]
) -> dict[str, cache.Entry]:
    wanted = {}
    for key, part in parts.items():
        # The last chunk tells how many there are; until it is measured, the reader has to find out.
        count = next((number + 1 for number, pieces in known[key].items() if pieces[0][1].ends_file), None)
        numbers: Sequence[int] = all_chunks(part, run.chunk_bytes)[:count]
        if numbers != ENDLESS:
            numbers = [number for number in numbers if number not in known[key]]
        if numbers:
            wanted[key] = part, numbers
    tasks = plan_lanes(wanted, run.chunk_bytes, run.runner.workers)
    done = [{lane.key: set(known[lane.key]) if len(lane.numbers) > 1 else set() for lane in task} for task in tasks]
    results = run.runner.map("measure", partial(_measure, recipe, run.output, run.chunk_bytes), tasks, done)
    return {key: entry for entries in results for key, entry in entries.items()}


def _measure(
    recipe: Recipe, output: str, chunk_bytes: int, lanes: list[Lane], done: dict[str, set[int]]
) -> dict[str, cache.Entry]:
    entries = {}
    for lane in lanes:
        for chunk in lane.chunks(chunk_bytes, skip=done[lane.key]):
            following: list[Record] = []
            for piece in itertools.count():
                table = recipe.measure(itertools.islice(itertools.chain(following, chunk.records), ROWS_A_SHARD))
                if chunk.number == piece == 0 and not table["problem"][:_OPENING_ROWS].null_count:
                    recipe.check_opening(opening_records(lane.part))
                following = list(itertools.islice(chunk.records, 1))
                images = pc.sum(pc.list_value_length(table["images"])).as_py() or 0
                garbled = len(table["problem"].filter(pc.is_in(table["problem"], pa.array(_GARBLED))))
                note = _Note(len(table), garbled, images, chunk.span, not following, chunk.last, chunk.cut_short)
                key = f"{lane.key}-{chunk.number}-{piece}"
                entries[key] = cache.put(output, "signals", key, "-".join(str(int(field)) for field in note), table)
                if not following:
                    break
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


def load_signals_again(output: str, scratch: str, shards: Sequence[Shard]) -> pa.Table:
    """For groups that several steps load. On S3, the first leaves many small shards to the others as one file."""
    if not storage.is_remote(output) or sum(shard.rows for shard in shards) > _SHARD_ROWS * (len(shards) - 1):
        return load_signals(output, shards)
    key = fingerprint([(shard.number, shard.signals) for shard in shards])
    with suppress(FileNotFoundError):
        return cache.get(scratch, cache.entry_name("signals", key, "0"))
    cache.put(scratch, "signals", key, "0", table := load_signals(output, shards))
    return table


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
    ids = pc.coalesce(table["id"], made_ids)
    if "id_suffix" in table.column_names:  # for a record that gives several rows
        ids = pc.binary_join_element_wise(ids, table["id_suffix"].fill_null(""), "")
    return with_columns(table, key=keys, source_row=rows, id=ids)


def with_columns(table: pa.Table, **columns: Any) -> pa.Table:
    """Add columns, or replace them where they stand."""
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns)


def values_at(keys: np.ndarray, found: pa.Table, column: str) -> pa.ChunkedArray:
    """For each of the rising `keys`, the value in the row of `found` that has it, or null."""
    rows = np.full(len(keys), -1)
    rows[np.searchsorted(keys, found["key"].to_numpy())] = np.arange(len(found))
    return found[column].take(pa.array(rows, mask=rows < 0))
