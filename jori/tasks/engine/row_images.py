"""The images of a recipe whose rows need every one of them: found, checked, and copied if they are embedded."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.exchange import Inbox, gather, stash
from jori.schemas.lineage import Shard
from jori.schemas.tables import IMAGE
from jori.tasks.data.images.find import store_image
from jori.tasks.data.images.private import stripped
from jori.tasks.data.readers.records import Record
from jori.tasks.engine.images import CheckedImages, check_images, explain, load_image_facts
from jori.tasks.engine.row_groups import RowGroup, load_rows
from jori.tasks.engine.rules import OVERLAP_VERDICT
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import Measured, reread_shards, with_columns

Image = dict[str, Any]  # as IMAGE has it
ImageSources = Callable[[Record], Sequence[str | bytes]]  # a record's images, in the order in which they were parsed
_REASONS = {"missing": "missing_image", "broken": "broken_image", "not_an_image": "broken_image"}


def check_row_images(
    run: Run,
    measured: Measured,
    groups: Sequence[RowGroup],
    fingerprints: bool = False,
    private: bool = False,
    key_of: Callable[[Shard], str] | None = None,
) -> tuple[CheckedImages, list[RowGroup]]:
    """A trial opens only the images of its own rows. The groups that it returns know where the results are.

    The options are those of `check_images`.
    """
    only = None
    if run.settings.limit:
        keys = np.concatenate(run.runner.map("sample", partial(_keys, run.output), groups))
        only = {int(number): _rows_in_shard(keys[keys >> 32 == number]) for number in np.unique(keys >> 32)}
    checked = check_images(run, measured, (), run.settings.images, only, private, fingerprints, key_of)
    causes = [cause for cause, _ in checked.unfound.most_common()]
    if causes and not checked.found:
        raise UserError(f"No image was found: {explain(causes[0], checked)} One is {checked.examples[causes[0]]!r}.")
    run.warnings += [explain(cause, checked) for cause in causes]
    return checked, [group._replace(shards=[checked.shards[old.number] for old in group.shards]) for group in groups]


def _keys(output: str, group: RowGroup) -> np.ndarray:
    return load_rows(output, group)["key"].to_numpy().astype(np.uint64)


def _rows_in_shard(keys: np.ndarray) -> np.ndarray:
    return (keys % 2**32).astype(np.int64)


def load_rows_with_images(output: str, group: RowGroup) -> pa.Table:
    table, facts = load_rows(output, group), load_image_facts(output, group.shards)
    keys = table["key"].to_numpy()
    facts = facts.filter(np.isin(facts["key"].to_numpy(), keys))
    offsets = np.append(np.searchsorted(facts["key"].to_numpy(), keys), len(facts)).astype(np.int32)
    images = pa.StructArray.from_arrays([facts[name].combine_chunks() for name in IMAGE.names], fields=list(IMAGE))
    return with_columns(table, images=pa.ListArray.from_arrays(offsets, images))


def image_verdict(images: Sequence[Image], benchmark_overlap: str | None = None) -> dict[str, Any] | None:
    """The stage, reason and detail of a row with an image that cannot be used, or is a benchmark's."""
    for number, image in enumerate(images, 1):
        if problem := image["problem"]:
            detail = f"Image {number} ({(image['reference'] or 'embedded')[:200]}): {problem}."
            return {"stage": "images", "reason": _REASONS.get(problem, problem), "detail": detail}
    return OVERLAP_VERDICT | {"detail": benchmark_overlap} if benchmark_overlap else None


def store_embedded(
    run: Run, measured: Measured, groups: Sequence[RowGroup], sources: ImageSources, private: bool = False
) -> None:
    """Rereads only the shards with an image that OUTPUT lacks, so a rerun also restores any that has gone.

    `private` must be as it was for `image_source`.
    """
    lacking = run.runner.map("stored images", partial(_lacking, run.output, run.scratch), groups)
    jobs = [([shard], inbox) for found in lacking for shard, inbox in found]
    reread_shards(run, "store images", measured, partial(_store, run.output, sources, private), jobs)


def _lacking(output: str, scratch: str, group: RowGroup) -> list[tuple[Shard, Inbox]]:
    """For each shard, the `file`, the `row` in its chunk and the `images` of the records concerned."""
    table = load_rows_with_images(output, group).select(["key", "source_file", "source_row", "images"])
    lists = table["images"].combine_chunks()
    images, parents = lists.flatten(), lists.value_parent_indices().to_numpy()
    embedded = pc.and_(images.field("reference").is_null(), images.field("location").is_valid())
    paths = [f"{output}/{location}" for location in images.field("location").filter(embedded).to_pylist()]
    gone = np.array([file is None for file in storage.overlapped(output, storage.stat, paths)], bool)
    table = table.take(np.unique(parents[embedded.to_numpy(zero_copy_only=False)][gone]))
    keys, found = table["key"].to_numpy(), []
    for shard in group.shards:
        if (in_shard := keys >> 32 == shard.number).any():
            some = table.filter(in_shard)
            row = pc.subtract(some["source_row"], shard.rows_before)
            rows = pa.table({"file": some["source_file"], "row": row, "images": some["images"]})
            found.append((shard, stash(scratch, rows)))
    return found


def _store(output: str, sources: ImageSources, private: bool, records: Iterator[Record], inbox: Inbox) -> None:
    """A record may give several rows, if they all have the same images."""
    wanted, contents = {(row["file"], row["row"]): row["images"] for row in gather(inbox).to_pylist()}, {}
    for record in records:
        images = wanted.get((record.file, record.row))
        for image, source in zip(images, sources(record), strict=True) if images else ():
            if isinstance(source, bytes) and image["location"]:
                contents[image["location"]] = stripped(source) if private else source
    storage.overlapped(output, lambda pair: store_image(output, *pair), contents.items())
