"""Decides every row from what is cached, for a run and for `jori tune`, and writes the tables."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from jori.infra import cache
from jori.infra.exchange import Inbox, gather, stash
from jori.infra.hashing import fingerprint
from jori.infra.runner import Runner
from jori.schemas.clean import CleanSettings
from jori.schemas.tables import IMAGE, PERMUTATIONS, REJECTED, VERDICT, extended
from jori.tasks.data.pii.record import EXCERPT_CHARS
from jori.tasks.engine.dedup import DedupInput, find_duplicates, fixed_width, partitions_factor, send_to_partitions
from jori.tasks.engine.earlier import Signed, send_earlier, signature_column
from jori.tasks.engine.exclude import BenchmarkImages, checked_uses, overlaps_in, reject_overlaps
from jori.tasks.engine.fingerprints import Fingerprinted
from jori.tasks.engine.images import load_image_facts
from jori.tasks.engine.near_copies import IMAGES, find_near_copies
from jori.tasks.engine.privacy import with_masked_references
from jori.tasks.engine.report.fetch import shortened
from jori.tasks.engine.row_groups import RowGroup
from jori.tasks.engine.row_images import image_verdict, load_rows_with_images
from jori.tasks.engine.rules import Rule, apply_rules, with_verdicts
from jori.tasks.engine.samples import text_of_row
from jori.tasks.engine.shards import first_keys, partition_count, with_columns
from jori.tasks.engine.source_tables import Decided
from jori.tasks.engine.tables import FileSlot, Written, write_tables
from jori.tasks.recipes.clean.earlier import stash_images
from jori.tasks.recipes.clean.measure import TEXT_SIGNALS
from jori.tasks.recipes.clean.rows import Layout

_IMAGE_SIGNALS = ("shorter_side", "aspect", "contrast")
SIGNALS = extended(VERDICT, images=pa.list_(IMAGE), **dict.fromkeys((*_IMAGE_SIGNALS, *TEXT_SIGNALS), pa.float64()))
_COPIES = "copies"
_MIX = np.uint64(0x9E3779B97F4A7C15)
_SALT_FACTORS = np.random.default_rng(0).integers(0, 2**63, PERMUTATIONS, np.uint64) * np.uint64(2) + np.uint64(1)


class Group(NamedTuple):
    rows: RowGroup
    copies: str | None = None  # the cache entry with the `hash` and `original` of its images that are near copies
    store: str = ""  # whose cache has that entry


def exclude_benchmarks(runner: Runner, benchmarks: BenchmarkImages, groups: Sequence[RowGroup]) -> list[RowGroup]:
    space = benchmarks.space
    parts = runner.map("exclude: images", partial(_stash_uses, space.output, space.scratch), range(len(groups)), groups)
    overlaps = overlaps_in(runner, benchmarks, parts, len(groups))
    return [group._replace(overlaps=found) for group, found in zip(groups, overlaps, strict=True)]


def _stash_uses(output: str, scratch: str, number: int, group: RowGroup) -> Fingerprinted:
    found = checked_uses(output, group)
    uses = with_columns(found.select(["key", "number", "hash"]), group=np.full(len(found), number))
    return Fingerprinted(stash(scratch, found.select(IMAGES.names)), stash(scratch, uses))


def find_copies(
    runner: Runner,
    output: str,
    scratch: str,
    groups: Sequence[RowGroup],
    earlier: Sequence[Signed],
    revision: int,
    store: str,
) -> tuple[list[Group], list[Signed]]:
    """Among all images, the earlier rows' too, whatever the thresholds, so that moving one decodes nothing again.

    What the cache of `output` lacks goes into that of `store`.
    """
    rows = [([shard.looks for shard in group.shards], group.seed, str(group.highest_draw)) for group in groups]
    key, entries = fingerprint(revision, rows, [file.entry.name for file in earlier]), cache.finished(output, _COPIES)
    keys = [f"{key}-{number}" for number in range(len(groups) + len(earlier))]
    if entries.keys() >= set(keys):
        store, stored = output, [entries[key] for key in keys]
    else:
        images = runner.map("copies: images", partial(_stash_images, output, scratch), groups)
        images += runner.map("copies: earlier images", partial(stash_images, scratch), earlier)
        stored = runner.map("copies: store", partial(_store, store), keys, find_near_copies(runner, scratch, images))
    return (
        [Group(group, entry.name, store) for group, entry in zip(groups, stored, strict=False)],
        [file._replace(copies=(store, entry.name)) for file, entry in zip(earlier, stored[len(groups) :], strict=True)],
    )


def _image_facts(output: str, group: RowGroup, keys: np.ndarray) -> pa.Table:
    facts = load_image_facts(output, group.shards)
    return facts.filter(np.isin(facts["key"].to_numpy(), keys))


def _stash_images(output: str, scratch: str, group: RowGroup) -> Inbox:
    return stash(scratch, checked_uses(output, group).select(IMAGES.names))


def _store(output: str, key: str, copies: Inbox) -> cache.Entry:
    return cache.put(output, _COPIES, key, "0", gather(copies))


def decide(
    runner: Runner,
    output: str,
    scratch: str,
    groups: Sequence[Group],
    earlier: Sequence[Signed],
    settings: CleanSettings,
    rules: Sequence[Rule],
) -> list[Decided]:
    threshold, shards = settings.dedup.threshold, [group.rows.shards for group in groups]
    partitions = partition_count([shard for some in shards for shard in some], runner.workers)
    apply = partial(_apply_rules, output, scratch, settings, rules, partitions * partitions_factor(threshold or 1))
    tables, dedup_input = zip(*runner.map("filters", apply, groups), strict=True)
    staying = send_earlier(runner, scratch, earlier, threshold or 1, _salted_earlier)
    duplicates = find_duplicates(runner, scratch, dedup_input, threshold or 1, first_keys(shards), staying)
    return [Decided(*fields, threshold) for fields in zip(shards, tables, duplicates, strict=True)]


def _apply_rules(
    output: str, scratch: str, settings: CleanSettings, rules: Sequence[Rule], partitions: int, group: Group
) -> tuple[Inbox, DedupInput]:
    table = load_rows_with_images(output, group.rows).drop_columns("columns")
    facts = _image_facts(output, group.rows, table["key"].to_numpy())
    rows = np.searchsorted(table["key"].to_numpy(), facts["key"].to_numpy())
    no_number = pa.nulls(len(table), pa.float64())
    verdicts = {"stage": pc.if_else(table["problem"].is_valid(), "read", None), "reason": table["problem"]}
    table = with_columns(
        table, **verdicts, value=no_number, threshold=no_number, **_image_signals(facts, rows, len(table))
    )
    table = apply_rules(_with_unusable_images(table, np.unique(rows[facts["problem"].is_valid().to_numpy()])), rules)
    table = reject_overlaps(table, table["benchmark_overlap"])

    compared = table["stage"].is_null().to_numpy() & np.bool_(group.copies is not None)
    copies = cache.get(group.store, group.copies) if group.copies else None
    dedup_input = send_to_partitions(scratch, _dedup_rows(table, facts, rows, copies).filter(compared), partitions)
    table = table.select(["key", *(name for name in SIGNALS.names if name != "duplicate_of")])
    return stash(scratch, with_masked_references(table, settings.pii.chosen_tokens)), dedup_input


def _image_signals(facts: pa.Table, rows: np.ndarray, count: int) -> dict[str, pa.Array]:
    """Those of each row's worst image. `rows` gives the row of each image."""
    width, height, contrast = (facts[name].to_numpy().astype(float) for name in ("width", "height", "contrast"))
    shorter = np.where(width * height > 0, np.minimum(width, height), np.nan)  # a broken image has no size
    measured = (np.fmin, shorter), (np.fmax, np.maximum(width, height) / np.maximum(shorter, 1)), (np.fmin, contrast)
    signals = {}
    for name, (worst, values) in zip(_IMAGE_SIGNALS, measured, strict=True):
        worst.at(per_row := np.full(count, np.nan), rows, values)
        signals[name] = pa.array(per_row, from_pandas=True)
    return signals


def _with_unusable_images(table: pa.Table, rows: np.ndarray) -> pa.Table:
    verdicts = pa.Table.from_pylist(list(map(image_verdict, table["images"].take(rows).to_pylist())), VERDICT)
    places = pc.index_in(np.arange(len(table)), pa.array(rows, pa.int64()))
    columns = {name: verdicts[name].take(places) for name in ("stage", "reason", "detail")}
    return with_verdicts(table, np.array(places.is_valid()), columns)


def _originals(hashes: pa.ChunkedArray, copies: pa.Table | None) -> pa.ChunkedArray:
    if not copies:
        return hashes
    return pc.coalesce(copies["original"].take(pc.index_in(hashes, copies["hash"].combine_chunks())), hashes)


def _salted_earlier(file: Signed) -> pa.Table:
    table = file.load()
    lists = table["images"].combine_chunks()
    hashes = _originals(pa.chunked_array([lists.flatten().field("hash")]), file.copies and cache.get(*file.copies))
    signed = salted(table["signature"], table["exact_hash"].to_numpy(), hashes, lists.value_parent_indices().to_numpy())
    return with_columns(table, signature=signature_column(signed))


def _dedup_rows(table: pa.Table, facts: pa.Table, rows: np.ndarray, copies: pa.Table | None) -> pa.Table:
    hashes = _originals(facts["hash"], copies)
    signed = salted(table["signature"], table["exact_hash"].fill_null(0).to_numpy(), hashes, rows)
    # Of rows with the same text, the one with the largest images stays, and then the earliest.
    pixels = np.bincount(rows, pc.multiply(facts["width"], facts["height"]).fill_null(0).to_numpy(), len(table))
    smallness = (2**28 - 1 - np.minimum(pixels // 16, 2**28 - 1)).astype(np.uint64)
    precedence = smallness << np.uint64(36) | table["source_row"].to_numpy().astype(np.uint64)
    digests = pa.array(map(xxhash.xxh3_128_digest, signed), pa.binary(16))
    columns = {"content_hash": precedence, "signature_hash": digests, "signature": signature_column(signed)}
    return with_columns(table.select(["key", "id"]), **columns)


def salted(signatures: pa.ChunkedArray, exact: np.ndarray, images: pa.ChunkedArray, rows: np.ndarray) -> np.ndarray:
    """MinHash signatures that keep their similarity where `exact` and the images are equal, and else share nothing.

    `images` has the hash of each image's original, and `rows` its row. So the MinHash search alone finds the rows whose
    images and text both match, and a million rows on one image or with one caption crowd no bucket.
    """
    places = (np.arange(len(rows)) - np.searchsorted(rows, rows)).tolist()
    encoded = images.fill_null("").cast(pa.binary()).to_pylist()
    salts = exact.copy()
    np.add.at(salts, rows, np.fromiter(map(xxhash.xxh3_64_intdigest, encoded, places), np.uint64, len(rows)))
    salts = (salts ^ salts >> np.uint64(32)) * _MIX
    signed = fixed_width(signatures, "<u4", PERMUTATIONS).copy()
    for column, factor in enumerate(_SALT_FACTORS):
        signed[:, column] ^= (salts * factor >> np.uint64(32)).astype(np.uint32)
    return signed


def write_group(layout: Layout, group: Group, decided: Decided, slot: FileSlot) -> Written:
    signals, table = decided.signals().select(SIGNALS.names), load_rows_with_images(slot.output, group.rows)
    is_kept = signals["stage"].is_null()
    gone = table["columns"].filter(pc.invert(is_kept))
    rows = (row for start in range(0, len(gone), 1024) for row in gone[start : start + 1024].to_pylist())
    excerpts = pa.array([row and shortened(text_of_row(row), EXCERPT_CHARS) for row in rows], pa.string())
    rejected = signals.select(VERDICT.names).filter(pc.invert(is_kept))
    tables = {
        "kept": _kept(layout, table.select(["id", "columns", "images"]).filter(is_kept)),
        "rejected": pa.table([*rejected.columns, excerpts], schema=REJECTED),
        "signals": signals,
    }
    return write_tables(slot, tables, entries=filter(None, [group.copies]))


def _kept(layout: Layout, table: pa.Table) -> pa.Table:
    stored, lists = table["columns"].combine_chunks(), table["images"].combine_chunks()
    columns = dict(zip((field.name for field in stored.type), stored.flatten(), strict=True))
    locations = lists.flatten().field("location")
    if layout.kind == "documents":  # whose images stand where their texts are null
        lists = columns["texts"]
        is_text = np.array(lists.flatten().is_valid())
        locations = locations.take(pa.array(np.cumsum(~is_text) - 1, mask=is_text))
    columns["images"] = pa.ListArray.from_arrays(pc.subtract(lists.offsets, lists.offsets[0]), locations)
    return pa.table(columns | {"id": table["id"]}).select(layout.schema.names).cast(layout.schema)
