"""Takes the images past the models in batches, and writes each batch's tables as soon as it is done."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from jori.infra import cache, storage
from jori.infra.concurrency import Limiter, in_store, together
from jori.infra.exchange import Inbox, gather, route, scatter
from jori.infra.hashing import fingerprint
from jori.infra.models.client import Client
from jori.infra.progress import progress
from jori.schemas.manifest import released_traits
from jori.schemas.tables import REJECTED
from jori.tasks.data.images.find import locate_rows
from jori.tasks.engine.models import with_client
from jori.tasks.engine.row_groups import RowGroup, load_rows
from jori.tasks.engine.rules import Verdict
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import with_columns
from jori.tasks.engine.tables import FileSlot, TableSpec, Written, file_slots, join_written, write_tables
from jori.tasks.recipes.reasoning.desk import DETECTOR, EMBEDDER
from jori.tasks.recipes.reasoning.records import Object, Study
from jori.tasks.recipes.reasoning.rows import study_rows
from jori.tasks.recipes.reasoning.setup import Setup
from jori.tasks.recipes.reasoning.study import Photo, study_photo
from jori.tasks.recipes.reasoning.tables import PREFERENCES, PROBLEMS, REASONING_SIGNALS, TRACES

STEP = "studies"
_SCHEMAS = {
    "kept": TRACES,
    "rejected": REJECTED,
    "signals": REASONING_SIGNALS,
    "problems": PROBLEMS,
    "preferences": PREFERENCES,
}
TABLES = {name: TableSpec(schema, released_traits("reasoning", name)) for name, schema in _SCHEMAS.items()}
_IMAGES_A_BATCH = 200
_NOT_OF_AN_IMAGE = {"limit": True, "prompts": True, "shard_mb": True, "measures": True, "images": {"root"}}
_BATCHES_AT_ONCE = 64


class Batch(NamedTuple):
    rows: Inbox
    name: str
    images: int
    digest: int  # of the files found
    lacks_objects: bool


def find_photos(run: Run, setup: Setup, groups: Sequence[RowGroup]) -> list[Batch]:
    settings = setup.settings
    total = min(sum(shard.rows for group in groups for shard in group.shards), settings.limit or math.inf)
    # A power of two, so that a growing source seldom changes which images are measured.
    share = 2.0 ** round(math.log2(settings.measures.images / total)) if settings.measures.images else 0
    measured_below = min(share, 1) * (groups[0].highest_draw + 1)
    left_out: dict[str, Any] = (
        settings.OPERATIONAL | _NOT_OF_AN_IMAGE | {"detector": {"actors"}, "embedder": {"actors"}}
    )
    how = fingerprint(run.recipe.revisions[STEP], setup.depends_on, settings.model_dump(mode="json", exclude=left_out))
    found = run.runner.map("images", partial(_find, run.output, run.scratch, how, measured_below), groups)
    return [batch for own in found for batch in own]


def _find(output: str, scratch: str, how: str, measured_below: float, group: RowGroup) -> list[Batch]:
    table = locate_rows(load_rows(output, group))
    is_measured = table["draw"].to_numpy().astype(float) <= measured_below - 1
    given = zip(
        *table.select(["file", "caption", "objects", "in_pixels"]).to_pydict().values(),
        is_measured.tolist(),
        strict=True,
    )
    table = with_columns(
        table, is_measured=is_measured, entry=pa.array([fingerprint(how, one) for one in given], pa.string())
    )
    count = -(-len(table) // _IMAGES_A_BATCH)
    inboxes = route([scatter(scratch, table, np.arange(len(table)) // _IMAGES_A_BATCH, count)]) if count else []
    batches = []
    for number, inbox in enumerate(inboxes):
        own = table.slice(number * _IMAGES_A_BATCH, _IMAGES_A_BATCH)
        digest = sum(xxhash.xxh3_64_intdigest(file.encode()) for file in own["file"].drop_null().to_pylist())
        lacks_objects = own.filter(own["path"].is_valid())["objects"].null_count > 0
        batches.append(Batch(inbox, fingerprint(own["id"][0].as_py()), len(own), digest, lacks_objects))
    return batches


def study_photos(run: Run, setup: Setup, version: str, batches: Sequence[Batch]) -> Written:
    settings = setup.settings

    async def study_all(client: Client) -> list[Written]:
        # An image soon has dozens of requests open, so fewer are under way than in other flows.
        studying = Limiter(max(client.window // 2, 2))

        async def get_ready(batch: Batch) -> None:
            """The local models load before the first request, or the servers would wait for them."""
            detector, embedder = settings.detector, settings.embedder
            loading: list[Any] = [client.ready(*setup.roles)]
            if batch.lacks_objects:
                loading.append(
                    client.local(detector.actors, DETECTOR, detector.name, detector.revision, tuple(detector.labels))
                )
            if settings.dedup.max_similarity is not None or settings.measures.images:
                loading.append(client.local(embedder.actors, EMBEDDER, embedder.name, embedder.revision))
            await together(loading)

        async def study(photo: Photo) -> None:
            await in_store(
                run.output, cache.put_record, run.output, STEP, photo.key, "0", await study_photo(client, setup, photo)
            )
            advance()

        async def finish(job: tuple[Batch, FileSlot]) -> Written:
            photos = await client.compute(_unstudied, run.output, job[0])
            advance(job[0].images - len(photos))
            if photos and run.head is None:  # later runs may get by on what is stored
                await get_ready(job[0])
            await studying.map(study, photos)
            return await client.compute(_write, setup, *job)

        jobs = zip(batches, file_slots(run, version, [batch.name for batch in batches]), strict=True)
        with progress("reasoning", sum(batch.images for batch in batches), "images") as advance:
            return await Limiter(min(client.window, _BATCHES_AT_ONCE)).map(finish, jobs)

    return join_written(run.output, version, with_client(run, setup.roles, study_all), TABLES)


def _entry(row: dict[str, Any]) -> str | None:
    return None if row["problem"] or row["image_problem"] else cache.entry_name(STEP, row["entry"], "0")


def _unstudied(output: str, batch: Batch) -> list[Photo]:
    rows = list({entry: row for row in gather(batch.rows).to_pylist() if (entry := _entry(row))}.values())
    found = storage.overlapped(output, lambda row: storage.stat(f"{output}/{_entry(row)}"), rows)
    return [
        Photo(
            row["entry"],
            row["path"],
            row["caption"],
            row["objects"] and [Object(**one) for one in row["objects"]],
            row["in_pixels"],
            row["is_measured"],
        )
        for row, file in zip(rows, found, strict=True)
        if file is None
    ]


def _write(setup: Setup, batch: Batch, place: FileSlot) -> Written:
    def load(row: dict[str, Any]) -> Study:
        if entry := _entry(row):
            return cache.get_record(place.output, entry, Study)
        stage, reason = ("read", row["problem"]) if row["problem"] else ("image", row["image_problem"])
        return Study(verdict=Verdict(stage=stage, reason=reason, detail=row["detail"]))

    sources = gather(batch.rows).to_pylist()
    rows: dict[str, list[dict[str, Any]]] = {name: [] for name in TABLES}
    bill: Counter[str] = Counter()
    for source, study in zip(sources, storage.overlapped(place.output, load, sources), strict=True):
        bill.update(study.bill)
        for table, row in study_rows(setup, source, study):
            rows[table].append(row)
    tables = {name: pa.Table.from_pylist(rows[name], schema) for name, schema in _SCHEMAS.items()}
    return write_tables(place, tables, bill, filter(None, map(_entry, sources)))
