"""Writes a version's tables, linking the files that did not change, and makes it the current one."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from jori.infra import storage, versions
from jori.infra.exchange import gather
from jori.infra.hashing import code_version, fingerprint
from jori.infra.overrides import settings_fields
from jori.infra.runner import batches, shares
from jori.schemas.lineage import Lineage, Shard
from jori.schemas.manifest import Manifest, Stage, Table
from jori.tasks.data.readers.formats import read_chunks
from jori.tasks.data.readers.records import Part, Record
from jori.tasks.engine import lanes as tiny
from jori.tasks.engine.lanes import Lane, plan_lanes
from jori.tasks.engine.ledger import Judged, Ledger, Reasons, funnel, settle
from jori.tasks.engine.rules import Rule
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import ROWS_A_SHARD, Measured
from jori.tasks.engine.shrinking import refuse_unexplained_loss
from jori.tasks.recipes.interleaved.report import write_report

TABLES = ("kept", "rejected", "signals")
TEXT_ROW_GROUP = 1024  # one record can be fetched without reading its whole file
_LINKS_A_TASK = 1000

# Takes records, their ledger and the names of the wanted tables, out of kept and rejected.
Build = Callable[[Iterator[Record], pa.Table, Collection[str]], dict[str, pa.Table]]


class Written(NamedTuple):
    shards: list[Shard]
    tables: dict[str, Table]
    files: dict[str, str]  # by digest
    reasons: Reasons


class _Job(NamedTuple):
    ledger: Ledger
    paths: dict[str, str]  # of the tables to build

    @property
    def needs_source(self) -> bool:
        """The signals table holds no text, so it alone is no reason to read the source."""
        return self.paths.keys() != {"signals"}


def version_id(run: Run, *other_inputs: Any) -> str:
    settings = run.settings.model_dump(mode="json", exclude=run.settings.OPERATIONAL)
    inputs = run.source.root, run.source.stamps, other_inputs
    return fingerprint(run.flow, code_version(), settings, inputs)[: versions.ID_LENGTH]


def reusable_files(run: Run) -> dict[str, str]:
    """The current version's table files that are still there, by digest."""
    if not (run.head and run.previous):
        return {}
    present = versions.files_of(run.output, run.head.manifest.version)
    return {digest: name for digest, name in run.previous.files.items() if name in present}


def write_tables(
    run: Run, version: str, measured: Measured, judged: list[Judged], build: Build, writing_settings: Any
) -> Written:
    settled = run.runner.map("verdicts", partial(settle, run.output, run.scratch, writing_settings), judged)
    ledgers = [ledger for group, _ in settled for ledger in group]
    done = versions.files_of(run.output, version)  # by a run that was stopped
    reusable = reusable_files(run)

    tables, files, links = {}, {}, []
    unbuilt: dict[int, _Job] = {}
    for table in TABLES:
        # Empty files trip some readers, so only a table without any rows has one, for its schema.
        filled = [ledger for ledger in ledgers if ledger.rows[table]] or ledgers[:1]
        names = [f"versions/{version}/{table}/{ledger.shards[0].number:05}.parquet" for ledger in filled]
        tables[table] = Table(rows=sum(ledger.rows[table] for ledger in filled), files=names)
        for ledger, name in zip(filled, names, strict=True):
            files[digest := ledger.digests[table]] = name
            at_hand = name in done or digest in reusable
            if not at_hand or (table == "kept" and not ledger.images_stored):
                unbuilt.setdefault(ledger.shards[0].number, _Job(ledger, {})).paths[table] = f"{run.output}/{name}"
            elif name not in done:
                links.append((f"{run.output}/{reusable[digest]}", f"{run.output}/{name}"))

    run.runner.map("link", storage.link_all, list(batches(links, lambda _: 1, _LINKS_A_TASK)))
    jobs = [unbuilt[number] for number in sorted(unbuilt)]
    _build_shards(run, measured, build, [job for job in jobs if len(job.ledger.shards) == 1])
    _build_bundles(run, measured, build, [job for job in jobs if len(job.ledger.shards) > 1])
    shards = [shard for ledger in ledgers for shard in ledger.shards]
    return Written(shards, tables, files, sum((reasons for _, reasons in settled), Counter()))


def _build_shards(run: Run, measured: Measured, build: Build, jobs: list[_Job]) -> None:
    by_chunk: dict[str, dict[int, list[_Job]]] = defaultdict(lambda: defaultdict(list))
    for job in jobs:
        (shard,) = job.ledger.shards
        by_chunk[shard.part][shard.chunk].append(job)
    wanted = {key: (measured.parts[key], list(own)) for key, own in by_chunk.items()}
    tasks = plan_lanes(wanted, run.chunk_bytes, run.runner.workers)
    work = [[(lane, {n: by_chunk[lane.key][n] for n in lane.numbers}) for lane in task] for task in tasks]
    run.runner.map("write", partial(_build_from_lanes, build, run.chunk_bytes), work)


def _build_from_lanes(build: Build, chunk_bytes: int, lanes: list[tuple[Lane, dict[int, list[_Job]]]]) -> None:
    for lane, jobs in lanes:
        unread = {number for number, own in jobs.items() if not any(job.needs_source for job in own)}
        for number in unread:
            _build_chunk(build, iter(()), jobs[number])
        for chunk in lane.chunks(chunk_bytes, skip=unread) if len(unread) < len(jobs) else ():
            _build_chunk(build, chunk.records, jobs[chunk.number])


def _build_bundles(run: Run, measured: Measured, build: Build, jobs: list[_Job]) -> None:
    work = [(job, [measured.parts[shard.part] for shard in job.ledger.shards]) for job in jobs]
    tasks = shares(work, lambda one: sum(map(tiny.weight, one[1])), run.chunk_bytes, run.runner.workers)
    run.runner.map("write", partial(_build_from_tiny_files, build, run.chunk_bytes), tasks)


def _build_from_tiny_files(build: Build, chunk_bytes: int, bundles: list[tuple[_Job, list[Part]]]) -> None:
    for job, parts in bundles:
        loaded = tiny.preloaded(parts) if job.needs_source else []
        chunks = (chunk for part in loaded for chunk in read_chunks(part, [0], chunk_bytes))
        _build_chunk(build, (record for chunk in chunks for record in chunk.records), [job])


def _build_chunk(build: Build, records: Iterator[Record], jobs: list[_Job]) -> None:
    passed = 0
    for ledger, paths in jobs:
        signals = gather(ledger.table)
        if with_text := paths.keys() - {"signals"}:
            skipped = ledger.shards[0].piece * ROWS_A_SHARD - passed
            own = itertools.islice(records, skipped, skipped + len(signals))
            passed += skipped + len(signals)
            for name, table in build(own, signals, with_text).items():
                storage.write(paths[name], parquet_bytes(table, TEXT_ROW_GROUP))
        if "signals" in paths:
            storage.write(paths["signals"], parquet_bytes(signals, None))


def parquet_bytes(table: pa.Table, row_group_size: int | None) -> memoryview:
    sink = pa.BufferOutputStream()
    repeating = ["source_file", "stage", "reason"]
    pq.write_table(
        table,
        sink,
        row_group_size,
        compression="zstd",
        use_dictionary=repeating,
        write_statistics=["id", "source_row", *repeating],
    )
    return memoryview(sink.getvalue())


def seal_version(
    run: Run,
    version: str,
    measured: Measured,
    written: Written,
    stages: Sequence[str],
    unit: str,
    rules: Sequence[Rule],
) -> Manifest:
    manifest = new_manifest(run, version, funnel(stages, unit, written.reasons), written.tables)
    write_report(run.runner, run.output, manifest, rules)
    return seal(run, manifest, cut_short=measured.cut_short, shards=written.shards, files=written.files)


def new_manifest(run: Run, version: str, stages: list[Stage], tables: dict[str, Table]) -> Manifest:
    return Manifest(
        flow=run.flow,
        version=version,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        source=run.source.given,
        **settings_fields(run.settings),
        stages=stages,
        tables=tables,
        work=run.work,
        report=f"versions/{version}/report.html",
        warnings=run.warnings,
    )


def seal(run: Run, manifest: Manifest, **made_from: Any) -> Manifest:
    versions.seal(run.output, manifest, Lineage(code=code_version(), inputs=run.source.stamps, **made_from))
    return manifest


def commit(run: Run, version: Manifest) -> Manifest:
    """Returns this run's manifest, which for a version made earlier differs in the work done."""
    manifest = version.model_copy(update={"work": run.work, "warnings": run.warnings, **settings_fields(run.settings)})
    if not run.head or run.head.manifest.version != manifest.version:
        versions.mark_used(run.output, manifest.version)  # even if it does not become current
    if run.head and not run.settings.allow_shrink:
        refuse_unexplained_loss(run.output, run.head.manifest, manifest)
    if manifest.is_trial and run.head and not run.head.manifest.is_trial:
        manifest.warnings.append(f"This was a trial with limit, so version {run.head.manifest.version} stays current.")
    else:
        versions.commit(run.output, manifest, run.head)
    return manifest
