"""`exclude.benchmarks`: finds the rows that have a near copy of a benchmark's image.

The flow reads the benchmarks, with the readers of `evaluate`, and gives the run their images as `run.benchmarks`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jori.infra import storage
from jori.infra.exchange import Inbox, Outbox, gather, route, scatter
from jori.infra.runner import Runner
from jori.schemas.lineage import Shard
from jori.tasks.data.dedup import simhash
from jori.tasks.data.images.find import locate_rows
from jori.tasks.engine.fingerprints import Fingerprinted, Group, fingerprint_uses
from jori.tasks.engine.images import load_image_facts
from jori.tasks.engine.near_copies import find_matches
from jori.tasks.engine.row_groups import RowGroup, load_rows
from jori.tasks.engine.rules import OVERLAP_VERDICT, with_verdicts
from jori.tasks.engine.run import Run, Workspace
from jori.tasks.engine.shards import with_columns


@dataclass
class BenchmarkImages:
    space: Workspace
    images: list[Inbox]  # as `find_matches` takes them
    pages: list[Inbox]  # likewise, those of PDFs
    origins: Inbox  # each `hash` once, and the item that it is `of`, in words
    digest: str  # of those two columns
    is_searched_for: bool = False


def find_overlaps(
    runner: Runner,
    benchmarks: BenchmarkImages,
    uses_of: Callable[[Group], pa.Table],
    groups: Sequence[Group],
    noun: str = "Image",
    min_range: float = 0,
) -> list[Inbox]:
    """For each group, its uses of a benchmark's image: their `key`, `number`, the `match`'s hash, and a `detail`.

    A worker calls `uses_of`, which gives a table with the columns of `fingerprints.USES`. An image is passed over if
    its thumbnail spans fewer grey levels than `min_range`.
    """
    parts = fingerprint_uses(runner, benchmarks.space, "rows", uses_of, groups)
    return overlaps_in(runner, benchmarks, parts, len(groups), noun, min_range)


def overlaps_in(
    runner: Runner,
    benchmarks: BenchmarkImages,
    parts: Sequence[Fingerprinted],
    groups: int,
    noun: str = "Image",
    min_range: float = 0,
) -> list[Inbox]:
    """The same, for a recipe that has fingerprinted its images itself."""
    benchmarks.is_searched_for = True
    search = partial(find_matches, runner, benchmarks.space.scratch, [part.images for part in parts])
    found = [search(benchmarks.images), *([search(benchmarks.pages, of_pages=True)] if benchmarks.pages else [])]
    matches = list(zip(*found, strict=True))
    send = partial(_send_overlaps, benchmarks.space.scratch, benchmarks.origins, noun, min_range, groups)
    return route(runner.map("exclude", send, parts, matches)) if parts else []


def _send_overlaps(
    scratch: str, origins: Inbox, noun: str, min_range: float, groups: int, part: Fingerprinted, sent: Sequence[Inbox]
) -> Outbox:
    uses, matches = gather(part.uses), pa.concat_tables(map(gather, sent))
    if min_range and len(matches):
        images = gather(part.images)
        thumbnails = simhash.unpack(images["fingerprint"].take(pc.index_in(matches["hash"], images["hash"])))
        matches = matches.filter(thumbnails["high"] - thumbnails["low"] >= min_range)
    uses = uses.append_column("match", matches["match"].take(pc.index_in(uses["hash"], matches["hash"])))
    uses = uses.filter(uses["match"].is_valid())
    known = gather(origins) if len(uses) else origins.schema.empty_table()
    items = known["of"].take(pc.index_in(uses["match"], known["hash"])).to_pylist()
    details = [
        f"{noun} {n} is a near copy of {item}." for n, item in zip(uses["number"].to_pylist(), items, strict=True)
    ]
    found = uses.select(["key", "number", "match"]).append_column("detail", pa.array(details, pa.string()))
    return scatter(scratch, found, uses["group"].to_numpy(), groups)


def reject_overlaps(signals: pa.Table, details: pa.ChunkedArray) -> pa.Table:
    """Gives the verdict to each row that has a detail and no stage yet."""
    where = pc.and_(details.is_valid(), signals["stage"].is_null()).to_numpy()
    return with_verdicts(signals, where, OVERLAP_VERDICT | {"detail": details})


def exclude_rows(run: Run, groups: Sequence[RowGroup], uses_of: Callable[[str, RowGroup], pa.Table]) -> list[RowGroup]:
    """`load_rows` gives the rows of the groups that this returns their `benchmark_overlap`."""
    if run.benchmarks is None:
        return list(groups)
    overlaps = find_overlaps(run.runner, run.benchmarks, partial(uses_of, run.output), groups)
    return [group._replace(overlaps=found) for group, found in zip(groups, overlaps, strict=True)]


def checked_uses(output: str, group: RowGroup) -> pa.Table:
    """For a recipe that has called `check_row_images`."""
    return uses_in_shards(output, group.shards, load_rows(output, group)["key"].to_numpy())


def uses_in_shards(output: str, shards: Sequence[Shard], keys: np.ndarray) -> pa.Table:
    """The usable images that `check_images` has found for the rows with these keys, with all that it knows of them."""
    facts = load_image_facts(output, shards)
    all_keys = facts["key"].to_numpy()
    facts = facts.append_column("number", pa.array(np.arange(len(facts)) - np.searchsorted(all_keys, all_keys) + 1))
    facts = facts.filter(np.isin(all_keys, keys) & facts["problem"].is_null().to_numpy())
    paths = pa.array([storage.resolve(output, location) for location in facts["location"].to_pylist()], pa.string())
    return with_columns(facts, name=facts["hash"], path=paths)


def located_uses(output: str, group: RowGroup) -> pa.Table:
    """For a recipe whose rows have one image each, under their `image_root`."""
    rows = load_rows(output, group)
    rows = locate_rows(rows.filter(pc.and_(rows["problem"].is_null(), rows["benchmark_overlap"].is_null())))
    rows = rows.filter(rows["image_problem"].is_null())
    return pa.table({"key": rows["key"], "number": np.ones(len(rows), int), "name": rows["file"], "path": rows["path"]})
