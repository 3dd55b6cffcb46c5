"""Writes `kept` and `rejected` from the source itself, for a recipe whose cache holds signals and no text.

Only the shards whose verdicts changed are read again.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jori.infra import cache, storage, versions
from jori.infra.exchange import Inbox, gather, route, scatter
from jori.infra.hashing import fingerprint
from jori.infra.runner import batches
from jori.schemas.lineage import Shard
from jori.schemas.tables import VERDICT
from jori.tasks.data.readers.records import Record
from jori.tasks.engine.reading import bundles_of
from jori.tasks.engine.rules import Reasons, count_reasons, with_verdicts
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import Measured, reread_shards, values_at
from jori.tasks.engine.tables import TableSpec, Written, file_slots, join_written, parquet_bytes

_LINKS_PER_TASK = 1000

# Takes records, their rows of the signals table, and the names of the wanted tables, out of kept and rejected.
Build = Callable[[Iterator[Record], pa.Table, Collection[str]], dict[str, pa.Table]]


class Decided(NamedTuple):
    """A group of shards, with its verdicts before dedup and its duplicates."""

    shards: list[Shard]
    table: Inbox
    duplicates: Inbox
    dedup_threshold: float | None

    def signals(self) -> pa.Table:
        table, duplicates = gather(self.table), gather(self.duplicates)
        keys = table["key"].to_numpy()
        similarity = values_at(keys, duplicates, "similarity")
        verdicts = {"stage": "dedup", "reason": "duplicate", "value": similarity, "threshold": self.dedup_threshold}
        table = with_verdicts(table, similarity.is_valid().to_numpy(), verdicts)
        table = table.drop_columns("key").append_column("duplicate_of", values_at(keys, duplicates, "duplicate_of"))
        return table.select([*VERDICT.names, *(name for name in table.column_names if name not in VERDICT.names)])


class _FilePlan(NamedTuple):
    """The verdicts that go into one file of each table."""

    shards: list[Shard]  # one, or a bundle of tiny ones
    signals: Inbox
    rows: dict[str, int]  # by table
    content_hashes: dict[str, str]  # equal hashes mean equal files
    images_stored: bool  # whether OUTPUT has the embedded images of its kept rows


def write_from_source(
    run: Run,
    version: str,
    measured: Measured,
    decided: list[Decided],
    specs: Mapping[str, TableSpec],
    build: Build,
    depends_on: Any,
) -> Written:
    """`depends_on` is all that `build` depends on, besides the records and their verdicts."""
    planned = run.runner.map("verdicts", partial(_plan_files, run.output, run.scratch, depends_on), decided)
    plans = [plan for group, _ in planned for plan in group]
    names = [fingerprint(cache.key_of(plan.shards[0].signals)) for plan in plans]
    done = versions.files_of(run.output, version)  # by a run that was stopped

    parts, links, with_text, signals_only = [Written(reasons=reasons) for _, reasons in planned], [], [], []
    for plan, slot in zip(plans, file_slots(run, version, names), strict=True):
        parts.append(Written())
        paths = {}
        for table in filter(plan.rows.get, specs):
            same, file = slot.record(parts[-1], table, plan.rows[table], plan.content_hashes[table]), slot.file(table)
            if not (same or file in done) or (table == "kept" and not plan.images_stored):
                paths[table] = f"{run.output}/{file}"
            elif file not in done:
                links.append((f"{run.output}/{same}", f"{run.output}/{file}"))
        if paths.keys() - {"signals"}:
            with_text.append((plan.shards, (plan.signals, paths)))
        elif paths:
            signals_only.append((plan.signals, paths))

    run.runner.map("link", storage.link_all, list(batches(links, lambda _: 1, _LINKS_PER_TASK)))
    run.runner.map("write signals", partial(_write_files, build, iter(())), signals_only)
    reread_shards(run, "write", measured, partial(_write_files, build), with_text)
    return join_written(run.output, version, parts, specs)


def _plan_files(
    output: str, scratch: str, depends_on: Any, decided: Decided
) -> tuple[list[_FilePlan], dict[str, Reasons]]:
    table = decided.signals()
    bundles = list(bundles_of(decided.shards))
    counts = [sum(shard.rows for shard in shards) for shards in bundles]
    inboxes = route([scatter(scratch, table, np.repeat(np.arange(len(counts)), counts), len(counts))])
    all_rows = zip(*table.select([*VERDICT.names, "images"]).to_pydict().values(), strict=True)
    stage = VERDICT.names.index("stage")
    plans = []
    for shards, count, inbox in zip(bundles, counts, inboxes, strict=True):
        rows = list(itertools.islice(all_rows, count))
        kept, rejected = [row for row in rows if not row[stage]], [row[:-1] for row in rows if row[stage]]
        contents = {"kept": (kept, depends_on), "rejected": (rejected, depends_on), "signals": (rows, None)}
        entries = [cache.key_of(shard.signals) for shard in shards]
        hashes = {name: fingerprint(entries, content) for name, content in contents.items()}
        images = [image for row in kept for image in row[-1] if not image["reference"] and not image["problem"]]
        sizes = {name: len(content[0]) for name, content in contents.items()}
        plans.append(_FilePlan(shards, inbox, sizes, hashes, _all_stored(output, images)))
    return plans, count_reasons(table)


def _all_stored(output: str, images: list[dict[str, Any]]) -> bool:
    paths = {f"{output}/{image['location']}" for image in images}
    batched = batches(paths, lambda _: 1, storage.REQUESTS_AT_ONCE)
    return all(all(storage.overlapped(output, storage.stat, batch)) for batch in batched)


def _write_files(build: Build, records: Iterator[Record], job: tuple[Inbox, dict[str, str]]) -> None:
    signals, paths = gather(job[0]), job[1]
    if with_text := paths.keys() - {"signals"}:
        for name, table in build(records, signals, with_text).items():
            storage.write(paths[name], parquet_bytes(table))
    if "signals" in paths:
        storage.write(paths["signals"], parquet_bytes(signals, None))
