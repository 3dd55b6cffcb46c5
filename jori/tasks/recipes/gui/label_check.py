"""Checks every file's coordinate convention against all its labels, once the screenshots' sizes are known."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jori.infra.exchange import Inbox, gather
from jori.tasks.data.coordinates import evidence as coordinates
from jori.tasks.data.coordinates.evidence import SCALES, STATED_SIZE, Contradiction, Labels
from jori.tasks.engine.row_groups import RowGroup, load_rows
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import Measured, values_at, with_columns
from jori.tasks.recipes.gui import verdicts
from jori.tasks.recipes.gui.layouts.opening import unclear_coordinates
from jori.tasks.recipes.gui.sources import Claim, claim_of

_PATCH_PIXELS = 32
_COLUMNS = ["key", "source_file", "source_row", "written", "written_space", "written_box", "stated_size"]


def check_labels(run: Run, measured: Measured, groups: Sequence[RowGroup], decisions: Sequence[Inbox]) -> None:
    """A verifier's replies do not depend on the labels, so a run that stops here has lost none."""
    claims = [{shard.part: claim_of(measured.parts[shard.part]) for shard in group.shards} for group in groups]
    run.runner.map("coordinates", partial(_check_group, run.output), groups, claims, decisions)


def _check_group(output: str, group: RowGroup, claims: Mapping[str, Claim], decisions: Inbox) -> None:
    rows, decided = load_rows(output, group).select(_COLUMNS), gather(decisions)
    keys = rows["key"].to_numpy()
    rows = with_columns(rows, **{side: values_at(keys, decided, side) for side in ("width", "height")})
    rows = rows.filter(pc.greater(pc.list_value_length(rows["written"]), 0)).combine_chunks()
    first_shards = {shard.part: shard.number for shard in reversed(group.shards)}
    parts = sorted(first_shards, key=first_shards.__getitem__)
    starts = np.searchsorted(rows["key"].to_numpy() >> np.uint64(32), [first_shards[part] for part in parts]).tolist()
    for part, start, end in zip(parts, starts, [*starts[1:], len(rows)], strict=True):
        of_part = rows.slice(start, end - start)
        for space in pc.unique(of_part["written_space"]).drop_null().to_pylist():  # ScaleCUA has two
            _check_rows(claims[part], space, of_part.filter(pc.equal(of_part["written_space"], space)))


def _check_rows(claim: Claim, space: str, rows: pa.Table) -> None:
    written = rows["written"].combine_chunks()
    numbers, lengths = written.flatten().to_numpy(), pc.list_value_length(written).to_numpy()
    ends = np.cumsum(lengths)
    places = numbers[np.stack([ends - lengths, ends - lengths + 1, ends - 2, ends - 1], 1)]
    sizes = np.stack([rows[side].cast(pa.float64()).to_numpy() for side in ("width", "height")], 1)
    sizes[sizes == 0] = np.nan
    stated = sizes.copy()
    stated[rows["stated_size"].is_valid().to_numpy()] = pc.list_flatten(rows["stated_size"]).to_numpy().reshape(-1, 2)
    extents = stated if space == STATED_SIZE else _extents(space, claim.max_pixels, sizes)
    labels = Labels(places, lengths == 4, extents, sizes, space, rows["written_box"][0].as_py())
    if found := _contradiction(claim, labels, stated):
        (row,) = rows.slice(found.label, 1).to_pylist()
        raise unclear_coordinates(row["source_file"], row["source_row"], row["written"], found)


def _extents(space: str, max_pixels: int, sizes: np.ndarray) -> np.ndarray:
    if space in SCALES:
        return np.full_like(sizes, SCALES[space])
    if space == "pixels":
        return sizes
    kinds, inverse = np.unique(np.nan_to_num(sizes).astype(int), axis=0, return_inverse=True)
    resized = [verdicts.extent(space, max_pixels, *size) if all(size) else (np.nan, np.nan) for size in kinds.tolist()]
    return np.array(resized, float)[inverse.ravel()]


def _contradiction(claim: Claim, labels: Labels, stated: np.ndarray) -> Contradiction | None:
    """A few labels off the screen are only bad labels, and are rejected one by one."""
    least = 2 + math.sqrt(len(stated)) / 2
    if labels.space == "pixels" and (differing := np.flatnonzero(coordinates.other_size(stated, labels.sizes))).size:
        found = coordinates.size_contradiction(stated, labels.sizes, int(differing[0]))
        return found._replace(why=f"{found.why}; if it counts the real ones, remove that size")
    if labels.space == STATED_SIZE and not claim.space and (misfits := _of_other_shape(stated, labels.sizes)).size:
        return coordinates.size_contradiction(stated, labels.sizes, int(misfits[0]))
    return (
        coordinates.against_fractions(labels, least)
        or (None if claim.box else coordinates.against_box(labels, as_a_whole=False))
        or coordinates.against_extent(labels, least, bool(claim.space), bool(claim.box))
        or (None if claim.space or labels.space in ("0-1", STATED_SIZE) else coordinates.against_larger_space(labels))
    )


def _of_other_shape(stated: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The rows whose stated size is neither their screenshot scaled and rounded to patches, nor thousandths."""
    smallest, largest = ((stated + slack) / sizes for slack in (-_PATCH_PIXELS, _PATCH_PIXELS))
    return np.flatnonzero((smallest.max(1) > largest.min(1)) & ~np.isin(stated, (999, 1000)).all(1))
