"""Measures a source shard by shard, once, and loads what was measured."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jori.infra import cache, storage
from jori.infra.encrypted import EncryptedFolder
from jori.infra.errors import UserError
from jori.infra.hashing import fingerprint
from jori.infra.runner import batches, shares
from jori.schemas.lineage import Shard
from jori.tasks.data.readers.formats import MARKUP_KINDS, WARC_KINDS, read_chunks, reader_revisions
from jori.tasks.data.readers.records import Chunk, Part, Record
from jori.tasks.engine import reading
from jori.tasks.engine.reading import ENDLESS, ChunkRange, all_chunks, plan_reads
from jori.tasks.engine.run import Run

ROWS_PER_SHARD, ROWS_PER_TASK = 100_000, 250_000
_OPENING_ROWS, _FIRST_OBJECTS = 1000, 100
_PEEKED_FILES, _PEEKED_BYTES = 16, 1 << 20
_GARBLED = ("invalid_json", "not_an_object", "not_utf8")
_SET_ASIDE_PER_TASK = 8
_SHARD_ROWS = 200  # what opening a shard costs, in rows


class Reader(NamedTuple):
    """How a recipe turns records into rows of the step cache."""

    # Gives a row for each record, or several that differ in `id_suffix`, with at least: id (or null), source_file,
    # source_row, problem and detail (why it could not be read), content_hash and images. It may be given several files.
    measure: Callable[[Iterator[Record]], pa.Table]
    # Takes the first records of a file, and raises if they show that it is wrong as a whole.
    check_opening: Callable[[Iterator[Record]], None]
    depends_on: Any  # the settings that the rows depend on
    # If so, `depends_on` maps each part's first name to its own, and a change leaves the other parts cached.
    by_part: bool = False
    rereads: bool = False  # whether the same run will want the records again, from `reread_shards`


class Measured(NamedTuple):
    shards: list[Shard]
    parts: dict[str, Part]
    fresh: set[int]  # the numbers of the shards that this run measured
    cut_short: list[str]
    parsed: EncryptedFolder | None = None  # the records of the fresh shards of MARKUP_KINDS


class _Note(NamedTuple):
    rows: int
    garbled: int
    images: int
    span: int
    ends_chunk: int
    ends_file: int
    cut_short: int


Job = TypeVar("Job")
ShardJobs = list[tuple[list[Shard], Job]]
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


def peek_at_source(run: Run, reader: Reader, even_unchanged: bool) -> None:
    """Check a few new or changed files, so that a wrong input is refused before any engine starts."""
    before = run.previous.inputs if run.previous and not even_unchanged else {}
    new = (part for part in run.source.parts if before.get(part.names[0]) != part.files[0].stamp)
    # Markup would be parsed twice. A shard of it that has no readable row is still refused, once it is measured.
    new = (part for part in new if even_unchanged or not (reader.rereads and part.kind in MARKUP_KINDS))
    for part in itertools.islice(new, _PEEKED_FILES):
        reader.check_opening(opening_records(part))


def measure_source(run: Run, reader: Reader) -> Measured:
    parts, revision = {}, run.recipe.revisions["signals"]
    for part in run.source.parts:
        depends_on = reader.depends_on[part.names[0]] if reader.by_part else reader.depends_on
        files = [(storage.unpinned(file.path), file.stamp) for file in part.files]
        files += [part.images] if part.images else []
        depends_on = (depends_on, part.language) if part.language else depends_on
        inputs = part.names, files, *reader_revisions([part])
        parts[fingerprint(run.flow, revision, run.chunk_bytes, depends_on, *inputs)] = part
    entries = {key: entry for key, entry in cache.finished(run.output, "signals").items() if key[:32] in parts}
    small = reading.tiny_parts(parts)
    parsed = EncryptedFolder(f"{run.scratch}/parsed") if reader.rereads else None
    new = _measure_the_rest(run, reader, parsed, parts, small, _whole_chunks(entries))

    known = _whole_chunks(entries | new)
    single = {key: pieces[0][1] for key in small for number, pieces in known[key].items() if number == 0}
    bundled = {
        key
        for key, note in single.items()
        if note.ends_chunk and note.ends_file and note.span <= reading.MOST_TINY_ROWS
    }
    joining = reading.joining_next(parts, bundled)
    shards: list[Shard] = []
    for key in parts:
        rows_before = 0
        for chunk, pieces in sorted(known[key].items()):
            for piece, (name, note) in enumerate(pieces):
                place = len(shards), key, chunk, piece, rows_before
                cut = bool(note.cut_short and note.ends_chunk)
                shards.append(Shard(*place, note.rows, note.images, name, cut, joins_next=key in joining))
            rows_before += note.span
    fresh = {shard.number for shard in shards if cache.key_of(shard.signals) in new}
    run.work.measured += sum(shards[number].rows for number in fresh)
    notes = [note for key in parts for pieces in known[key].values() for _, note in pieces]
    if all(note.garbled == note.rows for note in notes):
        cause = "no row is a JSON object in UTF-8" if any(note.rows for note in notes) else "its files are empty"
        cause = "it has no HTML page" if any(part.kind in WARC_KINDS for part in parts.values()) else cause
        raise UserError(f"The source {run.source.given} holds no records: {cause}.")
    cut_short = [parts[shard.part].names[0] for shard in shards if shard.cut_short]
    _report_cut_files(run, cut_short)
    return Measured(shards, parts, fresh, cut_short, parsed)


def _measure_the_rest(
    run: Run,
    reader: Reader,
    parsed: EncryptedFolder | None,
    parts: dict[str, Part],
    small: set[str],
    known: dict[str, dict[int, Pieces]],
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
    tasks = plan_reads(wanted, run.chunk_bytes, run.runner.workers)
    done = [{read.key: set(known[read.key]) if len(read.numbers) > 1 else set() for read in task} for task in tasks]
    small_per_task = [{read.key for read in task} & small for task in tasks]
    results = run.runner.map(
        "measure", partial(_measure, reader, parsed, run.output, run.chunk_bytes), tasks, done, small_per_task
    )
    return {key: entry for entries in results for key, entry in entries.items()}


def _measure(
    reader: Reader,
    parsed: EncryptedFolder | None,
    output: str,
    chunk_bytes: int,
    reads: list[ChunkRange],
    done: dict[str, set[int]],
    small: set[str],
) -> dict[str, cache.Entry]:
    entries = {}
    together = [read for read in reads if read.key in small and 0 in read.numbers[:1] and not done[read.key]]
    for some in batches(together, lambda read: reading.weight(read.part), reading.MOST_BUNDLE_BYTES):
        entries.update(_measure_together(reader, output, chunk_bytes, {read.key: read.part for read in some}))
    for read in [read for read in reads if f"{read.key}-0-0" not in entries]:
        for chunk in read.chunks(chunk_bytes, skip=done[read.key]):
            following: list[Record] = []
            for piece in itertools.count():
                key = f"{read.key}-{chunk.number}-{piece}"
                records: Iterator[Record] = itertools.islice(itertools.chain(following, chunk.records), ROWS_PER_SHARD)
                if parsed and read.part.kind in MARKUP_KINDS:
                    parsed.put(key, held := list(records))
                    records = iter(held)
                table = reader.measure(records)
                if chunk.number == piece == 0:
                    _check_if_unread(reader, read.part, table)
                following = list(itertools.islice(chunk.records, 1))
                # A WARC's reader knows that the file is cut only once it gets there.
                if "file_cut_short" in pc.unique(table["problem"]).to_pylist():
                    chunk = chunk._replace(cut_short=True)
                note = _note(_counts(table), chunk, not following)
                entries[key] = cache.put(
                    output, "signals", key, note, table, b"" if following else bytes(chunk.attachment)
                )
                if not following:
                    break
    return entries


def _measure_together(reader: Reader, output: str, chunk_bytes: int, parts: dict[str, Part]) -> dict[str, cache.Entry]:
    """Tiny files, in one pass and into one pack. Those that turn out to be long are left out."""
    taken: list[tuple[str, Part, Chunk]] = []

    def records() -> Iterator[Record]:
        for key, part in zip(parts, reading.preloaded(list(parts.values())), strict=True):
            for chunk in read_chunks(part, [0], chunk_bytes):
                if chunk.last and chunk.span <= reading.MOST_TINY_ROWS:
                    taken.append((key, part, chunk._replace(records=iter(()))))
                    yield from chunk.records

    table = reader.measure(records())
    counts, rows_by_file = _counts(table), Counter(table["source_file"].to_pylist())
    contents, start = [], 0
    for key, part, chunk in taken:
        rows = rows_by_file[part.names[0]]
        _check_if_unread(reader, part, table.slice(start, rows))
        contents.append((f"{key}-0-0", _note(counts[start : start + rows], chunk, True), rows))
        start += rows
    return cache.put_all(output, "signals", contents, table)


def _check_if_unread(reader: Reader, part: Part, first_shard: pa.Table) -> None:
    if not first_shard["problem"][:_OPENING_ROWS].null_count:
        reader.check_opening(opening_records(part))


def _counts(table: pa.Table) -> np.ndarray:
    """For each row, whether it is garbled, and its images."""
    garbled = pc.is_in(table["problem"], pa.array(_GARBLED))
    return np.column_stack([garbled.to_numpy(), pc.list_value_length(table["images"]).fill_null(0).to_numpy()])


def _note(counts: np.ndarray, chunk: Chunk, ends_chunk: bool) -> str:
    garbled, images = counts.sum(axis=0)
    note = _Note(len(counts), garbled, images, chunk.span, ends_chunk, chunk.last, chunk.cut_short)
    return "-".join(str(int(field)) for field in note)


def _report_cut_files(run: Run, names: list[str]) -> None:
    for name in names:
        was_whole = run.previous and name in run.previous.inputs and name not in run.previous.cut_short
        if was_whole and not run.settings.allow_shrink:
            raise UserError(
                f"{run.source.root}/{name} is cut short, but was whole in the current version. Restore it, or add "
                "--set allow_shrink=true to use what is left."
            )
        run.warnings.append(f"{name} is cut short. Its whole rows were read; whatever followed them is lost.")


def reread_shards(
    run: Run, label: str, measured: Measured, function: Callable[[Iterator[Record], Job], None], jobs: ShardJobs[Job]
) -> None:
    """Calls `function` with each job and the records of its shard, or of its bundle of tiny ones."""
    by_chunk: dict[str, dict[int, ShardJobs[Job]]] = defaultdict(lambda: defaultdict(list))
    bundles, set_aside = [], []
    for shards, job in jobs:
        first = shards[0]
        if measured.parsed and first.number in measured.fresh and measured.parts[first.part].kind in MARKUP_KINDS:
            set_aside.append((cache.key_of(first.signals), job))
        elif len(shards) == 1:
            by_chunk[shards[0].part][shards[0].chunk].append((shards, job))
        else:
            bundles.append(([measured.parts[shard.part] for shard in shards], job))
    wanted = {key: (measured.parts[key], list(chunks)) for key, chunks in by_chunk.items()}
    tasks = plan_reads(wanted, run.chunk_bytes, run.runner.workers)
    work = [[(read, [by_chunk[read.key][number] for number in read.numbers]) for read in task] for task in tasks]
    run.runner.map(label, partial(_reread_chunks, function, run.chunk_bytes), work)
    bundled = shares(bundles, lambda bundle: sum(map(reading.weight, bundle[0])), run.chunk_bytes, run.runner.workers)
    run.runner.map(label, partial(_reread_bundles, function, run.chunk_bytes), bundled)
    if measured.parsed and set_aside:
        tasks_aside = shares(set_aside, lambda _: 1, _SET_ASIDE_PER_TASK, run.runner.workers)
        run.runner.map(label, partial(_reread_set_aside, function, measured.parsed), tasks_aside)


def _reread_set_aside(
    function: Callable[[Iterator[Record], Job], None], parsed: EncryptedFolder, jobs: list[tuple[str, Job]]
) -> None:
    for key, job in jobs:
        function(iter(parsed.get(key)), job)


def _reread_chunks(
    function: Callable[[Iterator[Record], Job], None],
    chunk_bytes: int,
    reads: list[tuple[ChunkRange, list[ShardJobs[Job]]]],
) -> None:
    for read, jobs_per_chunk in reads:
        for chunk, jobs in zip(read.chunks(chunk_bytes), jobs_per_chunk, strict=True):
            numbered = enumerate(chunk.records)
            for (shard,), job in jobs:
                following = (record for index, record in numbered if index >= shard.piece * ROWS_PER_SHARD)
                function(itertools.islice(following, ROWS_PER_SHARD), job)


def _reread_bundles(
    function: Callable[[Iterator[Record], Job], None], chunk_bytes: int, bundles: list[tuple[list[Part], Job]]
) -> None:
    for parts, job in bundles:
        chunks = (chunk for part in reading.preloaded(parts) for chunk in read_chunks(part, [0], chunk_bytes))
        function((record for chunk in chunks for record in chunk.records), job)


def group_shards(shards: Sequence[Shard], workers: int) -> list[list[Shard]]:
    """Consecutive shards whose signals fit one task, in whole bundles."""

    def weight(bundle: list[Shard]) -> int:
        return sum(shard.rows + shard.images for shard in bundle) + _SHARD_ROWS

    groups = shares(list(reading.bundles_of(shards)), weight, ROWS_PER_TASK, workers)
    return [list(itertools.chain.from_iterable(group)) for group in groups]


def partition_count(shards: Sequence[Shard], workers: int) -> int:
    """How many tasks share a global step."""
    rows = sum(shard.rows for shard in shards)
    return max(-(-rows // ROWS_PER_TASK), min(workers, 1 + rows // 20_000))


def first_keys(groups: Sequence[Sequence[Shard]]) -> np.ndarray:
    return np.array([group[0].number << 32 for group in groups], np.uint64)


def group_of(keys: np.ndarray, first: np.ndarray) -> np.ndarray:
    return np.searchsorted(first, keys, side="right") - 1


def load_signals(output: str, shards: Sequence[Shard]) -> pa.Table:
    """The rows of these shards, with their rising `key`, their row in the file, and an id where they had none."""
    table = pa.concat_tables(cache.get_each(output, [shard.signals for shard in shards])).combine_chunks()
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
