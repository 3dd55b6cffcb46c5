"""Decides every document from stored signals, for a run and for `jori tune`. Nothing here opens a source file."""

from collections.abc import Sequence
from functools import partial
from operator import attrgetter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jori.infra.exchange import Inbox, gather, stash
from jori.infra.runner import Runner
from jori.schemas.interleaved import InterleavedImageSettings, InterleavedSettings
from jori.schemas.lineage import Shard
from jori.schemas.tables import IMAGE
from jori.tasks.engine.dedup import DedupInput, find_duplicates, partitions_factor, send_to_partitions
from jori.tasks.engine.earlier import Signed, send_earlier
from jori.tasks.engine.exclude import BenchmarkImages, find_overlaps, reject_overlaps, uses_in_shards
from jori.tasks.engine.images import find_repeated, load_image_facts
from jori.tasks.engine.originals import find_originals
from jori.tasks.engine.privacy import with_masked_references
from jori.tasks.engine.row_groups import make_ids_unique, overlap_details
from jori.tasks.engine.rules import Rule, apply_rules, passing
from jori.tasks.engine.run import Workspace
from jori.tasks.engine.shards import (
    first_keys,
    group_shards,
    load_signals,
    partition_count,
    values_at,
    with_columns,
)
from jori.tasks.engine.source_tables import Decided

# A rule's signal is named like its setting, and where no reason is given, the reason is too.
_TEXT_RULES = {
    "language.min_score": "other_language",
    "blocklist.max_blocked_url": None,
    "blocklist.max_blocked_words": None,
    "repetition.max_duplicate_paragraphs": None,
    "repetition.max_duplicate_paragraph_chars": None,
    "repetition.max_duplicate_lines": None,
    "repetition.max_duplicate_line_chars": None,
    **{f"repetition.max_top_{n}gram": None for n in (2, 3, 4)},
    **{f"repetition.max_duplicate_{n}grams": None for n in range(5, 11)},
    "quality.min_words": "too_few_words",
    "quality.max_words": "too_many_words",
    "quality.min_mean_word_length": "short_words",
    "quality.max_mean_word_length": "long_words",
    "quality.max_hash_marks": None,
    "quality.max_ellipses": None,
    "quality.min_alphabetic_share": "too_few_letters",
    "quality.min_stop_words": "too_few_stop_words",
    "sentences.max_lorem_ipsum": None,
    "sentences.min_sentences": "too_few_sentences",
    "lines.max_bullet_lines": None,
    "lines.max_ellipsis_lines": None,
    "lines.min_stopped_lines": "too_few_full_stops",
    "lines.max_short_lines": None,
    "lines.max_repeated_chars": None,
    "lines.max_line_breaks": None,
}


def text_rules(settings: InterleavedSettings) -> list[Rule]:
    rules = []
    for setting, reason in _TEXT_RULES.items():
        signal = "language_score" if setting == "language.min_score" else setting.partition("_")[2]
        rules.append(Rule(setting, signal, reason or signal, attrgetter(setting)(settings)))
    listed = {"blocked_url": settings.blocklist.urls, "blocked_words": settings.blocklist.words}
    return [rule for rule in rules if listed.get(rule.signal, True)]


def all_rules(settings: InterleavedSettings) -> list[Rule]:
    images = Rule("images.min_images", "usable_images", "too_few_images", settings.images.min_images)
    return [*text_rules(settings), images]


def _with_images(
    signals: pa.Table,
    needed: np.ndarray,
    facts: pa.Table,
    repeated: Sequence[pa.Table],
    settings: InterleavedImageSettings,
) -> pa.Table:
    """Give the `needed` rows their judged `images` and a count of `usable_images`. Rows never looked at get nulls."""
    rows = np.searchsorted(signals["key"].to_numpy(), facts["key"].to_numpy())
    facts, rows = facts.filter(needed[rows]), rows[needed[rows]]
    short, long = (pick(facts["width"], facts["height"]) for pick in (pc.min_element_wise, pc.max_element_wise))
    aspect = pc.divide(long, pc.cast(short, pa.float64()))
    logos = pa.concat_tables(repeated)["hash"].combine_chunks() if repeated else pa.array([], pa.string())
    problem = facts["problem"]
    for name, fails in {
        "too_small": pc.less(short, settings.min_side),
        "extreme_aspect": pc.greater_equal(aspect, settings.max_aspect or np.inf),
        "repeated": pc.is_in(facts["hash"], logos),
    }.items():
        problem = pc.coalesce(problem, pc.if_else(fails, name, None))

    images = with_columns(facts, problem=problem).select(IMAGE.names).to_struct_array().cast(IMAGE).combine_chunks()
    offsets = np.searchsorted(rows, np.arange(len(signals) + 1)).astype(np.int32)
    unknown = ~needed | (np.diff(offsets) != pc.list_value_length(signals["images"]).to_numpy())
    usable = np.bincount(rows[problem.is_null().to_numpy()], minlength=len(signals)).astype(float)
    return with_columns(
        signals,
        images=pa.ListArray.from_arrays(offsets, images, mask=pa.array(unknown)),
        usable_images=pa.array(usable, mask=unknown),
    )


def decide(
    runner: Runner,
    space: Workspace,
    shards: list[Shard],
    settings: InterleavedSettings,
    earlier: Sequence[Signed],
    benchmarks: BenchmarkImages | None,
) -> list[Decided]:
    output, scratch, threshold, images = space.output, space.scratch, settings.dedup.threshold, settings.images
    groups = group_shards(shards, runner.workers)
    partitions = partition_count(shards, runner.workers) * partitions_factor(threshold or 1)
    renamed = make_ids_unique(runner, output, scratch, groups, partitions)
    uses, none, repeated = partial(_uses, output, text_rules(settings)), [None] * len(groups), []
    if images.max_repeats:
        originals = find_originals(runner, space, uses, groups) if images.near_copies else none
        repeated = find_repeated(runner, output, scratch, groups, text_rules(settings), images.max_repeats, originals)
    overlaps = find_overlaps(runner, benchmarks, uses, groups) if benchmarks else none
    apply = partial(_apply_rules, output, scratch, settings, repeated, partitions)
    tables, dedup_input = zip(*runner.map("filters", apply, groups, renamed, overlaps), strict=True)

    staying = send_earlier(runner, scratch, earlier, threshold or 1)
    duplicates = find_duplicates(runner, scratch, dedup_input, threshold or 1, first_keys(groups), staying)
    return [Decided(*fields, threshold) for fields in zip(groups, tables, duplicates, strict=True)]


def _uses(output: str, rules: Sequence[Rule], shards: list[Shard]) -> pa.Table:
    table = load_signals(output, shards)
    return uses_in_shards(output, shards, table["key"].to_numpy()[passing(table, rules)])


def _apply_rules(
    output: str,
    scratch: str,
    settings: InterleavedSettings,
    repeated: Sequence[Inbox],
    partitions: int,
    shards: list[Shard],
    renamed: Inbox,
    overlaps: Inbox | None,
) -> tuple[Inbox, DedupInput]:
    table = load_signals(output, shards)
    table = with_columns(table, id=pc.coalesce(values_at(table["key"].to_numpy(), gather(renamed), "id"), table["id"]))
    needed = passing(table, text_rules(settings))
    logos = [gather(inbox) for inbox in repeated]
    table = _with_images(table, needed, load_image_facts(output, shards), logos, settings.images)
    unread, no_number = table["problem"].is_valid(), pa.nulls(len(table), pa.float64())
    stage = pc.if_else(unread, "read", None)
    table = with_columns(table, stage=stage, reason=table["problem"], value=no_number, threshold=no_number)
    table = apply_rules(table, all_rules(settings))
    table = reject_overlaps(table, overlap_details(table["key"].to_numpy(), overlaps))

    # Texts without a word all have one signature, but are not alike.
    compared = table["stage"].is_null().to_numpy() & (table["words"].to_numpy() > 0)
    compared &= np.bool_(settings.dedup.threshold is not None)
    hashes = ["content_hash", "signature_hash", "signature"]
    dedup_input = send_to_partitions(scratch, table.select(["key", "id", *hashes]).filter(compared), partitions)
    table = with_masked_references(table.drop_columns([*hashes, "problem"]), settings.pii.tokens.model_dump())
    return stash(scratch, table), dedup_input
