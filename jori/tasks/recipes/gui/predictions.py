"""A verifier's predictions from files, joined to the samples by id."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jori.infra.errors import UserError
from jori.infra.exchange import Inbox, Outbox, gather, route, scatter
from jori.infra.plurals import agreeing, count_of
from jori.infra.runner import batches
from jori.schemas.gui import Profile
from jori.tasks.data.readers.records import BadRow, Record
from jori.tasks.data.readers.sources import Source
from jori.tasks.engine.reading import ChunkRange, all_chunks, plan_reads
from jori.tasks.engine.row_groups import RowGroup, draws, load_rows
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import ROWS_PER_TASK, first_keys, group_of, partition_count
from jori.tasks.recipes.gui.tables import PLACE

_GIVEN = pa.schema({"id": pa.string(), "point": PLACE, "reply": pa.string()})
_SUFFIX = "(~[0-9a-f]{8})+$"  # of an id that repeats
_FIELDS = "an id, and a point [x, y] or a box from 0 to 1, or the model's reply"


def join_predictions(
    run: Run, profiles: Mapping[str, Profile | None], sources: Mapping[str, Source], groups: Sequence[RowGroup]
) -> list[dict[str, Inbox]]:
    """For each group and verifier, the `key`, `point` and `reply` of the samples that have a prediction."""
    joined: list[dict[str, Inbox]] = [{} for _ in groups]
    if sources:
        partitions = partition_count([shard for group in groups for shard in group.shards], run.runner.workers)
        ids = route(run.runner.map("predictions", partial(_send_ids, run.output, run.scratch, partitions), groups))
    for name, source in sources.items():
        wanted = {str(index): (part, all_chunks(part, run.chunk_bytes)) for index, part in enumerate(source.parts)}
        send = partial(_send, run.scratch, run.chunk_bytes, partitions, name, bool(profiles[name]))
        sent = run.runner.map("predictions", send, plan_reads(wanted, run.chunk_bytes, run.runner.workers))
        join = partial(_join, run.scratch, first_keys([group.shards for group in groups]), name)
        inboxes = route([outbox for outboxes in sent for outbox in outboxes])
        outboxes, found, lacking = zip(*run.runner.map("predictions", join, ids, inboxes), strict=True)
        if sum(lacking) and not sum(found):
            raise UserError(f"No id in {source.given} is a sample's. A row needs {_FIELDS}.")
        if count := sum(lacking):
            run.warnings.append(
                f"{count_of(count, 'samples')} {agreeing(count, 'has', 'have')} no prediction in {source.given}, "
                "which counts as no point."
            )
        for by_verifier, inbox in zip(joined, route(outboxes), strict=True):
            by_verifier[name] = inbox
    return joined


def _by_id(scratch: str, table: pa.Table, partitions: int) -> Outbox:
    stems = pc.replace_substring_regex(table["id"], _SUFFIX, "")
    return scatter(scratch, table, (draws(stems, 0) % np.uint64(partitions)).astype(np.int64), partitions)


def _send_ids(output: str, scratch: str, partitions: int, group: RowGroup) -> Outbox:
    rows = load_rows(output, group)
    checked = pc.and_(rows["problem"].is_null(), rows["unchecked"].is_null())
    return _by_id(scratch, rows.select(["key", "id"]).filter(checked), partitions)


def _send(
    scratch: str, chunk_bytes: int, partitions: int, name: str, has_profile: bool, reads: list[ChunkRange]
) -> list[Outbox]:
    records = (record for read in reads for chunk in read.chunks(chunk_bytes) for record in chunk.records)
    sent = [_by_id(scratch, _GIVEN.empty_table(), partitions)]
    for rows in batches(_rows(records, name, has_profile), lambda _: 1, ROWS_PER_TASK):
        points = [row["point"] for row in rows if row["point"]]
        if 2 * sum(max(point) > 2 for point in points) > len(points):
            raise UserError(f"The points in models.{name}.predictions must run from 0 to 1, but one is {max(points)}.")
        sent.append(_by_id(scratch, pa.Table.from_pylist(rows, _GIVEN), partitions))
    return sent


def _rows(records: Iterator[Record], name: str, has_profile: bool) -> Iterator[dict[str, Any]]:
    """A row that cannot be read gives its sample no point."""
    for file, _, fields in records:
        if isinstance(fields, BadRow):
            continue
        if "id" not in fields or not fields.keys() & {"point", "box", "reply"}:
            raise UserError(f"A row of {file} has the fields {', '.join(list(fields)[:20])}. It needs {_FIELDS}.")
        place, reply = fields.get("point") or fields.get("box"), fields.get("reply")
        reply = reply if isinstance(reply, str) and not place else None
        if place and not isinstance(place, list):
            raise UserError(f"A row of {file} has the place {str(place)[:60]!r}, which is not a list of numbers.")
        if reply and not has_profile:
            raise UserError(f"{file} holds replies, so say how to read them: --set models.{name}.profile=NAME.")
        yield {"id": str(fields["id"]), "point": _centre(place), "reply": reply}


def _centre(place: Any) -> list[float]:
    if not isinstance(place, list) or not all(type(n) in (int, float) and math.isfinite(n) for n in place):
        return []
    return [(place[0] + place[2]) / 2, (place[1] + place[3]) / 2] if len(place) == 4 else place * (len(place) == 2)


def _join(scratch: str, first: np.ndarray, name: str, ids: Inbox, sent: Inbox) -> tuple[Outbox, int, int]:
    samples, given = gather(ids), gather(sent)
    # Of two rows for one sample, the later may be a correction or another dataset's; only the user knows.
    earliest = pc.index_in(given["id"], given["id"].combine_chunks()).to_numpy()
    for repeat in np.flatnonzero(earliest != np.arange(len(given))).tolist():
        if (row := given.slice(repeat, 1).to_pylist()) != given.slice(earliest[repeat], 1).to_pylist():
            raise UserError(f"models.{name}.predictions has two different rows for the id {row[0]['id']!r}.")
    indices = pc.index_in(samples["id"], given["id"].combine_chunks())
    stems = pc.replace_substring_regex(samples["id"].filter(indices.is_null()), _SUFFIX, "")
    if len(shared := stems.filter(pc.is_in(stems, given["id"].combine_chunks()))):
        raise UserError(
            f"Several samples have the id {shared[0].as_py()!r}, so models.{name}.predictions cannot say which it "
            "means. Make the ids unique, or use those in the signals of a run with cross_check.enabled=false."
        )
    keys = samples["key"].filter(indices.is_valid())
    joined = given.drop_columns("id").take(indices.drop_null()).append_column("key", keys)
    return scatter(scratch, joined, group_of(keys.to_numpy(), first), len(first)), len(joined), indices.null_count
