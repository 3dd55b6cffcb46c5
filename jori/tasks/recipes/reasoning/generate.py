"""Takes each image from its file to its traces, and writes the tables of a batch as soon as its images are done."""

import io
import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from pydantic import BaseModel

from jori.infra import cache, storage
from jori.infra.concurrency import in_store, together
from jori.infra.exchange import Inbox, gather, route, scatter
from jori.infra.hashing import fingerprint
from jori.infra.models.client import Client
from jori.infra.models.requests import Picture, Request
from jori.infra.models.roles import choose_roles
from jori.infra.models.service import BadReply
from jori.schemas.reasoning import ReasoningSettings
from jori.tasks.data.images.check import check_image
from jori.tasks.data.images.find import locate_rows
from jori.tasks.data.images.load import load_image
from jori.tasks.data.text.normal import nfc
from jori.tasks.data.text.prompt_language import language_of
from jori.tasks.engine.models import ModelStep, ask_groups
from jori.tasks.engine.recipe import Recipe
from jori.tasks.engine.row_groups import RowGroup, load_rows
from jori.tasks.engine.rules import OVERLAP_VERDICT, Verdict
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import with_columns
from jori.tasks.engine.tables import FileSlot, Written, file_slots, join_written, tables_from_rows, write_tables
from jori.tasks.recipes.reasoning import problems, traces
from jori.tasks.recipes.reasoning.checks import check_problem
from jori.tasks.recipes.reasoning.context import (
    ImageContext,
    ImageResult,
    Object,
    Problem,
    detector_model,
    embedder_model,
    needs_embedder,
)
from jori.tasks.recipes.reasoning.options import shuffle_options
from jori.tasks.recipes.reasoning.tables import TABLES, image_rows

STEP = "studies"  # the folder of the step cache, with an ImageResult per image
_IMAGES_PER_BATCH = 200
_SHORTEST_SIDE, _MAX_ASPECT = 28, 50
_MAX_NAMES, _MAX_NAME_CHARS = 30, 40
_SETTINGS_WITHOUT_EFFECT_ON_AN_IMAGE: dict[str, Any] = {
    **dict.fromkeys(("limit", "prompts", "shard_mb", "measures", "plugins", "signals", "exclude"), True),
    "images": {"root"},
    "dedup": {"near_copies"},
    "detector": {"actors"},
    "embedder": {"actors"},
}


class Batch(NamedTuple):
    """The images that make one file of each table."""

    rows: Inbox
    name: str
    images: int
    digest: int  # of the files found
    lacks_objects: bool


class Names(BaseModel):
    objects: list[str]


class _Photo(NamedTuple):
    cache_key: str
    path: str
    caption: str | None
    objects: list[dict[str, Any]] | None
    in_pixels: bool
    is_measured: bool  # for the report


def locate_photos(run: Run[ReasoningSettings], groups: Sequence[RowGroup]) -> list[Batch]:
    settings, recipe = run.settings, run.recipe
    total = min(sum(shard.rows for group in groups for shard in group.shards), settings.limit or math.inf)
    # A power of two, so that a growing source seldom changes which images are measured.
    share = 2.0 ** round(math.log2(settings.measures.images / total)) if settings.measures.images else 0
    measured_below = min(share, 1) * (groups[0].highest_draw + 1)
    relevant = settings.model_dump(mode="json", exclude=settings.OPERATIONAL | _SETTINGS_WITHOUT_EFFECT_ON_AN_IMAGE)
    step_key = fingerprint(recipe.revisions["signals"], recipe.revisions[STEP], recipe.model_key, relevant)
    located = run.runner.map("images", partial(_locate, run.output, run.scratch, step_key, measured_below), groups)
    return [batch for batches in located for batch in batches]


def _locate(output: str, scratch: str, step_key: str, measured_below: float, group: RowGroup) -> list[Batch]:
    table = locate_rows(load_rows(output, group))
    table = with_columns(table, is_measured=table["draw"].to_numpy().astype(float) <= measured_below - 1)
    inputs = table.select(["file", "caption", "objects", "in_pixels", "is_measured"]).to_pydict().values()
    keys = [fingerprint(step_key, row) for row in zip(*inputs, strict=True)]
    table = with_columns(table, cache_key=pa.array(keys, pa.string()))
    count = -(-len(table) // _IMAGES_PER_BATCH)
    inboxes = route([scatter(scratch, table, np.arange(len(table)) // _IMAGES_PER_BATCH, count)]) if count else []
    batches = []
    for number, inbox in enumerate(inboxes):
        rows = table.slice(number * _IMAGES_PER_BATCH, _IMAGES_PER_BATCH)
        digest = sum(xxhash.xxh3_64_intdigest(file.encode()) for file in rows["file"].drop_null().to_pylist())
        lacks_objects = rows.filter(rows["path"].is_valid())["objects"].null_count > 0
        batches.append(Batch(inbox, fingerprint(rows["id"][0].as_py()), len(rows), digest, lacks_objects))
    return batches


def generate_and_write(run: Run[ReasoningSettings], version: str, batches: Sequence[Batch]) -> Written:
    recipe = run.recipe

    async def load_models(client: Client) -> None:
        """The local models load before the first request, or the servers would wait for them."""
        local = [detector_model(run.settings)] if any(batch.lacks_objects for batch in batches) else []
        local += [embedder_model(run.settings)] if needs_embedder(run.settings) else []
        await together([client.ready(*recipe.models), *(client.local(*model) for model in local)])

    async def generate(client: Client, photo: _Photo) -> None:
        result = await _process_photo(client, recipe, photo)
        await in_store(run.output, cache.put_record, run.output, STEP, photo.cache_key, "0", result)

    step = ModelStep[tuple[Batch, FileSlot], _Photo, None, Written](
        "reasoning",
        "images",
        size=lambda job: job[0].images,
        pending=_uncached_photos,
        ask=generate,
        finish=partial(_write_batch, recipe),
        prepare=None if run.head else load_models,  # later runs may get by on what is stored
        requests_per_item=2,
    )
    jobs = list(zip(batches, file_slots(run, version, [batch.name for batch in batches]), strict=True))
    return join_written(run.output, version, ask_groups(run, recipe.models, step, jobs), TABLES)


def _entry(row: dict[str, Any]) -> str | None:
    is_rejected = row["problem"] or row["image_problem"] or row["benchmark_overlap"] or row["near_copy"]
    return None if is_rejected else cache.entry_name(STEP, row["cache_key"], "0")


def _uncached_photos(job: tuple[Batch, FileSlot]) -> list[_Photo]:
    batch, output = job[0], job[1].output
    by_entry = {entry: row for row in gather(batch.rows).to_pylist() if (entry := _entry(row))}
    files = storage.overlapped(output, lambda entry: storage.stat(f"{output}/{entry}"), list(by_entry))
    uncached = [row for row, file in zip(by_entry.values(), files, strict=True) if file is None]
    return [_Photo._make(row[name] for name in _Photo._fields) for row in uncached]


def _write_batch(recipe: Recipe[ReasoningSettings], job: tuple[Batch, FileSlot], _: list[None]) -> Written:
    batch, slot = job

    def load(row: dict[str, Any]) -> ImageResult:
        if entry := _entry(row):
            return cache.get_record(slot.output, entry, ImageResult)
        if detail := row["benchmark_overlap"]:
            return ImageResult(verdict=Verdict.model_validate(OVERLAP_VERDICT | {"detail": detail}))
        if detail := row["near_copy"]:
            return ImageResult(verdict=Verdict(stage="image", reason="near_copy", detail=detail))
        stage, reason = ("read", row["problem"]) if row["problem"] else ("image", row["image_problem"])
        return ImageResult(verdict=Verdict(stage=stage, reason=reason, detail=row["detail"]))

    sources, rows = gather(batch.rows).to_pylist(), []
    bill: Counter[str] = Counter()
    for source, result in zip(sources, storage.overlapped(slot.output, load, sources), strict=True):
        bill.update(result.bill)
        rows += list(image_rows(recipe, source, result))
    return write_tables(slot, tables_from_rows(rows, TABLES), bill, filter(None, map(_entry, sources)))


async def _process_photo(client: Client, recipe: Recipe[ReasoningSettings], photo: _Photo) -> ImageResult:
    """All stages for one image. None of them waits for another image."""
    settings = recipe.settings
    result, jpeg = await client.compute(_open_photo, photo.path, settings.images.longest_side)
    if result.verdict:
        return result
    result.language = language_of(photo.caption or "") if settings.language == "auto" else settings.language
    picture = Picture.of(fingerprint(result.hash, settings.images.longest_side), jpeg)
    context = ImageContext(client, recipe, recipe.rules(), result, picture)
    result.verdict = await _find_objects(context, photo, jpeg) or await _caption(context, photo.caption or "")
    if not result.verdict:
        await _make_problems(context, photo.is_measured)
    return result


def _open_photo(path: str, longest_side: int) -> tuple[ImageResult, bytes]:
    content = storage.read(path)
    width, height, _, problem = check_image(content)
    result = ImageResult(hash=xxhash.xxh3_128_hexdigest(content), width=width, height=height, bill=Counter())
    file = io.BytesIO()
    if not problem:
        try:
            image = load_image(content)
            image.thumbnail((longest_side, longest_side))
            image.save(file, "JPEG", quality=92)
            if min(width or 0, height or 0) < _SHORTEST_SIDE or max(image.size) > _MAX_ASPECT * min(image.size):
                problem = "too_small"
        except Exception:  # Pillow raises a dozen unrelated types on damage in mid-file.
            problem = "broken"
    result.verdict = Verdict(stage="image", reason=problem) if problem else None
    return result, file.getvalue()


async def _find_objects(context: ImageContext, photo: _Photo, jpeg: bytes) -> Verdict | None:
    result, settings, found = context.result, context.settings, photo.objects
    extent = (result.width or 1, result.height or 1) if found and photo.in_pixels else (1, 1)
    if found is None:
        try:
            detections = await _detect(context, jpeg)
        except BadReply as bad:
            return Verdict(stage="objects", reason=bad.reason, detail=bad.detail)
        min_score = settings.detector.min_score
        found = [object for object in detections if (object["score"] >= min_score if min_score else object["sure"])]
    result.objects = problems.usable_objects([Object(**object) for object in found], extent, settings.objects.min_area)
    if not result.objects:
        detail = "Its objects are all too small, or outside it." if found else "No object is given or found in it."
        return Verdict(stage="objects", reason="no_objects", detail=detail)
    return None


async def _detect(context: ImageContext, jpeg: bytes) -> list[dict[str, Any]]:
    """An open-vocabulary detector without `detector.labels` looks for what the captioner names."""
    if not await context.detector_needs_labels():
        return await context.detect(jpeg, ())
    request = _captioner_request(context, "objects")
    named = await context.client.ask_for(context.result.bill, "captioner", request, Names)
    names = dict.fromkeys(" ".join(name.casefold().replace(".", " ").split()) for name in named.objects)
    labels = [name for name in names if 0 < len(name) <= _MAX_NAME_CHARS][:_MAX_NAMES]
    return await context.detect(jpeg, labels) if labels else []


def _captioner_request(context: ImageContext, prompt: str) -> Request:
    if "captioner" not in context.recipe.models:
        choose_roles(context.settings.models, ["captioner"])  # which says what to set
    return context.request(prompt, [context.picture, context.prompt(prompt)], context.settings.caption.max_tokens)


async def _caption(context: ImageContext, given: str) -> Verdict | None:
    settings, result = context.settings, context.result
    result.caption = given
    if len(given) < settings.caption.min_chars:
        request = _captioner_request(context, "caption")
        try:
            result.caption = await context.client.ask(result.bill, "captioner", request, _parse_caption)
        except BadReply as bad:
            return Verdict(stage="caption", reason=bad.reason, detail=bad.detail)
    return None


def _parse_caption(reply: str) -> str:
    if not reply:
        raise BadReply("empty_reply", "The captioner said nothing.")
    return nfc(reply)


async def _make_problems(context: ImageContext, is_measured: bool) -> None:
    async def solve(problem: Problem) -> None:
        await traces.roll_out(context, problem)
        await traces.expand(context, problem)

    async def checked(drafts: list[Problem], level: str, settled: Sequence[Problem] = ()) -> list[Problem]:
        context.result.problems += drafts
        await problems.drop_near_duplicates(context, [*settled, *problems.passing(drafts)], len(settled))
        shuffle_options(problems.passing(drafts), context.rng("places", level))
        await together(check_problem(context, problem) for problem in problems.passing(drafts))
        return problems.passing(drafts)

    async def compose_and_solve() -> None:
        await together(map(solve, await checked(await problems.compose(context, singles), "composed", singles)))

    drafts = await problems.write_questions(context)
    written = problems.passing(drafts)
    singles = await checked(drafts, "single")  # only answers that the image bears out may become steps
    measures = [problems.measure_spread(context, written)] if is_measured else []
    # The longest chain of requests starts first.
    await together([compose_and_solve(), *measures, *map(solve, singles)])
    if is_measured:
        await traces.measure_behaviours(context)
