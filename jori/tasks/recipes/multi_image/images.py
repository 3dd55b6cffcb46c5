"""Finds and checks the rows' images, and copies embedded ones under OUTPUT."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.exchange import Inbox, gather, stash
from jori.schemas.lineage import Shard
from jori.schemas.multi_image import MultiImageSettings
from jori.tasks.data.images.find import store_image
from jori.tasks.data.questions.reader import read_sample
from jori.tasks.engine.images import Survey, explain, survey_images
from jori.tasks.engine.lanes import Lane, plan_lanes
from jori.tasks.engine.row_groups import RowGroup, group_rows, load_rows
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import ROWS_A_SHARD, Measured
from jori.tasks.recipes.multi_image.rows import load_table

_ROWS_A_GROUP = 4000


class Surveyed(NamedTuple):
    survey: Survey
    groups: list[RowGroup]


def look_at_images(run: Run[MultiImageSettings], measured: Measured) -> Surveyed:
    """A trial opens only the images of its own rows."""
    groups, only = group_rows(run, measured, _ROWS_A_GROUP), None
    if run.settings.limit:
        keys = np.concatenate(run.runner.map("sample", partial(_keys, run.output), groups))
        only = {int(number): _places(keys[keys >> 32 == number]) for number in np.unique(keys >> 32)}
    survey = survey_images(run, measured, (), run.settings.images, only)
    causes = [cause for cause, _ in survey.unfound.most_common()]
    if causes and not survey.found:
        raise UserError(f"No image was found: {explain(causes[0], survey)} One is {survey.examples[causes[0]]!r}.")
    if not any(shard.images for shard in measured.shards):
        raise UserError(
            f"No readable row in {run.source.given} has an image. A row gives them in image, images, image_list or "
            f"image_1, image_2 and so on, as bytes or as paths under images.root.{_first_problem(run.output, groups)}"
        )
    run.warnings += [explain(cause, survey) for cause in causes]
    return Surveyed(survey, [one._replace(shards=[survey.shards[own.number] for own in one.shards]) for one in groups])


def _keys(output: str, group: RowGroup) -> np.ndarray:
    return load_rows(output, group)["key"].to_numpy().astype(np.uint64)


def _places(keys: np.ndarray) -> np.ndarray:
    """Of rows within their shard."""
    return (keys % 2**32).astype(np.int64)


def _first_problem(output: str, groups: Sequence[RowGroup]) -> str:
    table = load_rows(output, groups[0])
    bad = table.filter(table["problem"].is_valid())[:1].to_pylist()
    return "".join(f" Row {row['source_row']} of {row['source_file']}: {row['detail']}" for row in bad)


def store_embedded(run: Run[MultiImageSettings], measured: Measured, groups: Sequence[RowGroup]) -> None:
    """Rereads only the chunks with an image that OUTPUT lacks, so a rerun also restores any that has gone."""
    lacking: dict[str, dict[int, list[Inbox]]] = defaultdict(lambda: defaultdict(list))
    for found in run.runner.map("stored images", partial(_lacking, run.output, run.scratch), groups):
        for shard, inbox in found:
            lacking[shard.part][shard.chunk].append(inbox)
    wanted = {key: (measured.parts[key], sorted(chunks)) for key, chunks in lacking.items()}
    tasks = plan_lanes(wanted, run.chunk_bytes, run.runner.workers)
    work = [[(lane, {n: lacking[lane.key][n] for n in lane.numbers}) for lane in task] for task in tasks]
    run.runner.map("store images", partial(_store, run.output, run.chunk_bytes), work)


def _lacking(output: str, scratch: str, group: RowGroup) -> list[tuple[Shard, Inbox]]:
    """For each shard, the `record` in its chunk and the `images` of the rows concerned."""
    table = load_table(output, group)
    lists = table["images"].combine_chunks()
    images, parents = lists.flatten(), lists.value_parent_indices().to_numpy()
    embedded = pc.and_(images.field("reference").is_null(), images.field("location").is_valid())
    paths = [f"{output}/{location}" for location in images.field("location").filter(embedded).to_pylist()]
    gone = np.array([file is None for file in storage.overlapped(output, storage.stat, paths)], bool)
    table = table.take(np.unique(parents[embedded.to_numpy(zero_copy_only=False)][gone]))
    keys, found = table["key"].to_numpy(), []
    for shard in group.shards:
        if (own := keys >> 32 == shard.number).any():
            records = _places(keys[own]) + shard.piece * ROWS_A_SHARD
            found.append((shard, stash(scratch, pa.table({"record": records, "images": table["images"].filter(own)}))))
    return found


def _store(output: str, chunk_bytes: int, lanes: list[tuple[Lane, Mapping[int, list[Inbox]]]]) -> None:
    for lane, inboxes in lanes:
        for chunk in lane.chunks(chunk_bytes):
            rows = itertools.chain.from_iterable(gather(inbox).to_pylist() for inbox in inboxes[chunk.number])
            wanted, contents = {row["record"]: row["images"] for row in rows}, {}
            for place, record in enumerate(chunk.records):
                if place in wanted and isinstance(record.fields, dict):
                    for image, picture in zip(wanted[place], read_sample(record.fields)[1], strict=True):
                        if isinstance(picture.source, bytes) and image["location"]:
                            contents[image["location"]] = picture.source
            storage.overlapped(output, lambda pair: store_image(output, *pair), contents.items())
