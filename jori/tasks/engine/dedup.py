"""Near-duplicate removal across all shards, in steps that each hold one partition.

Rows take precedence by signature hash, then content hash, then id. Partitions are ranges of that order, so the result
does not depend on their number. Rows with one signature collapse into a set; only its first row takes part in the
search, and a signature leaves its partition only when some bucket asks for it. The rows of earlier OUTPUTs fill
partitions of their own, which come first.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jori.infra.exchange import Inbox, Outbox, gather, route, scatter, stash
from jori.infra.runner import Runner
from jori.schemas.tables import PERMUTATIONS
from jori.tasks.data.dedup import lsh
from jori.tasks.engine.shards import group_of

_BANDS_THAT_FIT = 20


class DedupInput(NamedTuple):
    rows: Outbox
    signatures: Outbox


class _Partition(NamedTuple):
    sets: Inbox  # id of the first row, and signature, in order of rank
    members: Inbox  # key of every row, its set, and whether it is the first there
    first_rank: int


def partitions_factor(threshold: float) -> int:
    """A lower threshold means more bands per row, and so fewer rows per partition."""
    return -(-(PERMUTATIONS // lsh.band_width(threshold)) // _BANDS_THAT_FIT)


def send_to_partitions(scratch: str, rows: pa.Table, partitions: int) -> DedupInput:
    """Send rows (key, id, content_hash, signature_hash, signature) to their partitions."""
    rows = rows.sort_by("signature_hash")
    hashes = fixed_width(rows["signature_hash"], ">u4", 4)
    receivers = hashes[:, 0].astype(np.uint64) * np.uint64(partitions) >> lsh.HALF
    first = _set_starts(rows)  # a million copies send one signature
    return DedupInput(
        scatter(scratch, rows.select(["key", "id", "content_hash", "signature_hash"]), receivers, partitions),
        scatter(scratch, rows.select(["signature_hash", "signature"]).filter(first), receivers[first], partitions),
    )


def find_duplicates(
    runner: Runner,
    scratch: str,
    dedup_input: Sequence[DedupInput],
    threshold: float,
    first_keys: np.ndarray,
    earlier: Sequence[DedupInput] = (),
) -> list[Inbox]:
    """For each group of shards, the `key`, `duplicate_of` and `similarity` of its rows that go. All `earlier` stay."""
    staying = _received(earlier)
    rows, signatures = zip(*staying, *_received(dedup_input), strict=True)
    numbers = range(len(rows))
    collapse = partial(_collapse, scratch, len(rows), lsh.band_width(threshold))
    sets, members, counts, bands = zip(*runner.map("dedup: collapse", collapse, numbers, rows, signatures), strict=True)
    bounds = np.cumsum([0, *counts])
    parts = [_Partition(*fields) for fields in zip(sets, members, bounds.tolist(), strict=False)]

    pairs = route(runner.map("dedup: buckets", partial(_pair, scratch, bounds, bounds[len(staying)]), route(bands)))
    requests = route(runner.map("dedup: request", partial(request_earlier, scratch, bounds), numbers, pairs))
    reply = partial(reply_by_rank, scratch, len(parts))
    replies = route(runner.map("dedup: reply", reply, sets, bounds[:-1].tolist(), requests))
    edges = runner.map("dedup: verify", partial(_verify, scratch, threshold), parts, pairs, replies)
    (chosen,) = runner.map("dedup: choose", partial(_choose, scratch, int(bounds[-1])), [edges])
    judged = (inputs[len(staying) :] for inputs in (parts, chosen, replies))
    return route(runner.map("dedup: expand", partial(_expand, scratch, first_keys), *judged))


def _received(sent: Sequence[DedupInput]) -> list[tuple[Inbox, ...]]:
    """The rows and the signatures of each partition."""
    return list(zip(*map(route, zip(*sent, strict=True)), strict=True))


def fixed_width(column: pa.ChunkedArray, dtype: str, width: int) -> np.ndarray:
    values = column.combine_chunks()
    flat = np.frombuffer(values.buffers()[1] or b"", dtype, (values.offset + len(values)) * width)
    return flat.reshape(-1, width)[values.offset :]


def _signatures(table: pa.Table) -> np.ndarray:
    return fixed_width(table["signature"], "<u4", PERMUTATIONS)


def _set_starts(ordered: pa.Table) -> np.ndarray:
    halves = fixed_width(ordered["signature_hash"], "<u8", 2)
    return lsh.run_starts(halves[:, 0]) | lsh.run_starts(halves[:, 1])


def _collapse(
    scratch: str, partitions: int, width: int, number: int, sent_rows: Inbox, sent_signatures: Inbox
) -> tuple[Inbox, Inbox, int, Outbox]:
    rows = gather(sent_rows).sort_by([(name, "ascending") for name in ("signature_hash", "content_hash", "id")])
    first = _set_starts(rows)
    members = pa.table({"key": rows["key"], "set": np.cumsum(first) - 1, "first": first})
    signatures = gather(sent_signatures).sort_by("signature_hash")
    signatures = signatures.filter(_set_starts(signatures))
    sets = pa.table({"id": rows["id"].filter(first), "signature": signatures["signature"]})

    keys = lsh.band_keys(_signatures(sets), width)
    # Ranks are known only when every partition has been counted.
    places = np.repeat(np.arange(len(sets), dtype=np.uint64) | np.uint64(number << 32), keys.shape[1])
    receivers = (keys.ravel() % np.uint64(partitions)).astype(np.uint16)
    bands = scatter(scratch, pa.table({"bucket": keys.ravel(), "place": places}), receivers, partitions)
    return stash(scratch, sets), stash(scratch, members), len(sets), bands


def _pair(scratch: str, bounds: np.ndarray, staying: int, sent: Inbox) -> Outbox:
    bands = gather(sent)
    partition, place = lsh.split_pairs(bands["place"].to_numpy())
    pairs = lsh.candidate_pairs(bands["bucket"].to_numpy(), (bounds[partition] + place).astype(np.uint64))
    pairs = pairs[lsh.split_pairs(pairs)[0] >= staying]
    return scatter(scratch, pa.table({"pair": pairs}), lsh.owners(lsh.split_pairs(pairs)[0], bounds), len(bounds) - 1)


def request_earlier(scratch: str, bounds: np.ndarray, number: int, pairs: Inbox) -> Outbox:
    """Partition `number` asks the others for the earlier row of each of its pairs."""
    ranks = lsh.distinct(lsh.split_pairs(gather(pairs)["pair"].to_numpy())[1])
    requests = pa.table({"rank": ranks, "asker": np.full(len(ranks), number)})
    return scatter(scratch, requests, lsh.owners(ranks, bounds), len(bounds) - 1)


def reply_by_rank(scratch: str, partitions: int, rows: Inbox, first_rank: int, sent: Inbox) -> Outbox:
    requests = gather(sent)
    replies = gather(rows).take(requests["rank"].to_numpy() - first_rank)
    return scatter(scratch, replies.append_column("rank", requests["rank"]), requests["asker"].to_numpy(), partitions)


def _verify(scratch: str, threshold: float, part: _Partition, sent_pairs: Inbox, sent_replies: Inbox) -> Inbox:
    pairs = lsh.distinct(gather(sent_pairs)["pair"].to_numpy())
    later, earlier = lsh.split_pairs(pairs)
    replies = gather(sent_replies)  # in order of rank, as partitions are
    reply = np.searchsorted(replies["rank"].to_numpy(), earlier)
    similarity = lsh.similarities(_signatures(gather(part.sets)), later - part.first_rank, _signatures(replies), reply)
    edges = pa.table({"pair": pairs, "reply": reply, "similarity": similarity})
    return stash(scratch, edges.filter(similarity >= threshold))


def _choose(scratch: str, ranks: int, partitions: Sequence[Inbox]) -> list[Inbox]:
    """The one step in sequence. It holds one byte per row, and one partition's edges at a time."""
    gone = bytearray(ranks)
    chosen = []
    for edges in map(gather, partitions):
        indices = np.array(lsh.choose_edges(edges["pair"].to_numpy(), gone), np.int64)
        chosen.append(stash(scratch, edges.take(indices)))
    return chosen


def _expand(scratch: str, first_keys: np.ndarray, part: _Partition, sent_edges: Inbox, replies: Inbox) -> Outbox:
    edges, members, first_ids = gather(sent_edges), gather(part.members), gather(part.sets)["id"]
    edge_of_set = np.full(len(first_ids), -1)
    edge_of_set[lsh.split_pairs(edges["pair"].to_numpy())[0] - part.first_rank] = np.arange(len(edges))
    edge_of_member = edge_of_set[members["set"].to_numpy()]
    edge = pa.array(edge_of_member, mask=edge_of_member < 0)
    # A set that goes takes all its rows along; in one that stays, the first row stands for the rest.
    survivors = gather(replies)["id"].take(edges["reply"]).take(edge)
    duplicates = pa.table(
        {
            "key": members["key"],
            "duplicate_of": pc.coalesce(survivors, first_ids.take(members["set"])),
            "similarity": edges["similarity"].take(edge).fill_null(1.0),
        }
    ).filter((edge_of_member >= 0) | ~members["first"].to_numpy())
    return scatter(scratch, duplicates, group_of(duplicates["key"].to_numpy(), first_keys), len(first_keys))
