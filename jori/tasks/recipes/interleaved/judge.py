"""Decides every document from stored signals. Nothing here opens a source file or an image."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow.compute as pc

from jori.infra.exchange import Inbox, gather, stash
from jori.infra.runner import Runner
from jori.schemas.interleaved import InterleavedSettings
from jori.schemas.lineage import Shard
from jori.tasks.engine.dedup import Entrants, enter, find_duplicates, partitions_factor
from jori.tasks.engine.images import find_repeated, load_looks
from jori.tasks.engine.ledger import Judged
from jori.tasks.engine.row_groups import make_ids_unique
from jori.tasks.engine.rules import passing, verdicts
from jori.tasks.engine.shards import first_keys, group_shards, load_signals, partition_count, values_at, with_columns
from jori.tasks.recipes.interleaved.images import with_images
from jori.tasks.recipes.interleaved.privacy import with_masked_references
from jori.tasks.recipes.interleaved.rules import all_rules, text_rules


def judge(
    runner: Runner, output: str, scratch: str, shards: list[Shard], settings: InterleavedSettings
) -> list[Judged]:
    threshold = settings.dedup.threshold
    groups = group_shards(shards, runner.workers)
    partitions = partition_count(shards, runner.workers) * partitions_factor(threshold or 1)
    renamed = make_ids_unique(runner, output, scratch, groups, partitions)
    repeated = []
    if settings.images.max_repeats:
        repeated = find_repeated(runner, output, scratch, groups, text_rules(settings), settings.images.max_repeats)
    apply = partial(_apply_rules, output, scratch, settings, repeated, partitions)
    tables, entrants = zip(*runner.map("filters", apply, groups, renamed), strict=True)

    duplicates = find_duplicates(runner, scratch, entrants, threshold or 1, first_keys(groups))
    return [Judged(*fields, threshold) for fields in zip(groups, tables, duplicates, strict=True)]


def _apply_rules(
    output: str,
    scratch: str,
    settings: InterleavedSettings,
    repeated: Sequence[Inbox],
    partitions: int,
    shards: list[Shard],
    renamed: Inbox,
) -> tuple[Inbox, Entrants]:
    table = load_signals(output, shards)
    table = with_columns(table, id=pc.coalesce(values_at(table["key"].to_numpy(), gather(renamed), "id"), table["id"]))
    needed = passing(table, text_rules(settings))
    logos = [gather(inbox) for inbox in repeated]
    table = with_images(table, needed, load_looks(output, shards), logos, settings.images)
    table = with_columns(table, **verdicts(table, all_rules(settings)))

    # Texts without a word all have one signature, but are not alike.
    compared = table["stage"].is_null().to_numpy() & (table["words"].to_numpy() > 0)
    compared &= np.bool_(settings.dedup.threshold is not None)
    hashes = ["content_hash", "signature_hash", "signature"]
    entrants = enter(scratch, table.select(["key", "id", *hashes]).filter(compared), partitions)
    table = with_masked_references(table.drop_columns([*hashes, "problem"]), settings.pii.tokens.model_dump())
    return stash(scratch, table), entrants
