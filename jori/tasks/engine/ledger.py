"""The verdict on every row, with its signals: a version's `signals` table, which the others are written from."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jori.infra import cache, storage
from jori.infra.exchange import Inbox, gather, route, scatter
from jori.infra.hashing import fingerprint
from jori.infra.runner import batches
from jori.schemas.lineage import Shard
from jori.schemas.manifest import Stage
from jori.schemas.tables import VERDICT
from jori.tasks.engine.lanes import bundles_of
from jori.tasks.engine.shards import values_at, with_columns

Reasons = Counter[tuple[str | None, str | None]]  # rows by stage and reason; both are None for the kept


class Judged(NamedTuple):
    """A group of shards, with its verdicts before dedup and its duplicates."""

    shards: list[Shard]
    table: Inbox
    duplicates: Inbox
    dedup_threshold: float | None


class Ledger(NamedTuple):
    """The verdicts that go into one file of each table."""

    shards: list[Shard]  # one, or a bundle of tiny ones
    table: Inbox
    rows: dict[str, int]  # of each table in the version
    digests: dict[str, str]  # equal digests mean equal files
    images_stored: bool  # whether OUTPUT has the embedded images of its kept rows


def final_table(judged: Judged) -> pa.Table:
    table, duplicates = gather(judged.table), gather(judged.duplicates)
    keys = table["key"].to_numpy()
    similarity = values_at(keys, duplicates, "similarity")
    ruling = {"stage": "dedup", "reason": "duplicate", "value": similarity, "threshold": judged.dedup_threshold}
    columns = {name: pc.if_else(similarity.is_valid(), value, table[name]) for name, value in ruling.items()}
    table = with_columns(table, **columns, duplicate_of=values_at(keys, duplicates, "duplicate_of"))
    return table.select([*VERDICT.names, *(name for name in table.column_names if name not in [*VERDICT.names, "key"])])


def count_reasons(table: pa.Table) -> Reasons:
    counts = table.group_by(["stage", "reason"], use_threads=False).aggregate([([], "count_all")])
    return Counter({(row["stage"], row["reason"]): row["count_all"] for row in counts.to_pylist()})


def settle(output: str, scratch: str, writing_settings: Any, judged: Judged) -> tuple[list[Ledger], Reasons]:
    table = final_table(judged)
    bundles = list(bundles_of(judged.shards))
    counts = [sum(shard.rows for shard in shards) for shards in bundles]
    inboxes = route([scatter(scratch, table, np.repeat(np.arange(len(counts)), counts), len(counts))])
    rows = zip(*table.select([*VERDICT.names, "images"]).to_pydict().values(), strict=True)
    stage = VERDICT.names.index("stage")
    ledgers = []
    for shards, count, inbox in zip(bundles, counts, inboxes, strict=True):
        own = list(itertools.islice(rows, count))
        kept, rejected = [row for row in own if not row[stage]], [row[:-1] for row in own if row[stage]]
        contents = {"kept": (kept, writing_settings), "rejected": (rejected, writing_settings), "signals": (own, None)}
        sizes = {name: len(content[0]) for name, content in contents.items()}
        measured = [cache.key_of(shard.signals) for shard in shards]
        digests = {name: fingerprint(name, measured, content) for name, content in contents.items()}
        images = [image for row in kept for image in row[-1] if not image["reference"] and not image["problem"]]
        ledgers.append(Ledger(shards, inbox, sizes, digests, _all_stored(output, images)))
    return ledgers, count_reasons(table)


def _all_stored(output: str, images: list[dict[str, Any]]) -> bool:
    paths = {f"{output}/{image['location']}" for image in images}
    some = batches(paths, lambda _: 1, storage.REQUESTS_AT_ONCE)
    return all(all(storage.overlapped(output, storage.stat, batch)) for batch in some)


def funnel(stages: Sequence[str], unit: str, reasons: Reasons) -> list[Stage]:
    result, entered = [], reasons.total()
    for name in stages:
        own = sorted((-count, str(reason)) for (stage, reason), count in reasons.items() if stage == name)
        counts = {reason: -negated for negated, reason in own}
        result.append(Stage(name=name, unit=unit, entered=entered, rejected=sum(counts.values()), reasons=counts))
        entered -= result[-1].rejected
    return result
