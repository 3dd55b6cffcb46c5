"""Makes ids unique across all shards.

Of the rows that share an id, the one with the lowest content hash keeps it. The others get a suffix made from their
content, which does not depend on the file or the order that they came in.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from jori.infra.exchange import Inbox, Outbox, gather, route, scatter
from jori.infra.runner import Runner
from jori.schemas.lineage import Shard
from jori.tasks.shards import first_keys, group_of, load_signals


def make_ids_unique(
    runner: Runner, output: str, scratch: str, groups: list[list[Shard]], partitions: int
) -> list[Inbox]:
    """For each group of shards, the `key` and new `id` of its rows that need one."""
    sent = runner.map("ids", partial(_send_ids, output, scratch, partitions), groups)
    return route(runner.map("ids", partial(_rename, scratch, first_keys(groups)), route(sent)))


def _send_ids(output: str, scratch: str, partitions: int, shards: Sequence[Shard]) -> Outbox:
    table = load_signals(output, shards).select(["key", "id", "content_hash"])
    # An id meets those that a suffix could turn it into, as when a run's own output is read again.
    stems = pc.replace_substring_regex(table["id"], "(~[0-9a-f]{8})+$", "").cast(pa.binary()).to_pylist()
    receivers = np.fromiter(map(xxhash.xxh32_intdigest, stems), np.int64, len(stems)) % partitions
    return scatter(scratch, table, receivers, partitions)


def _rename(scratch: str, first: np.ndarray, inbox: Inbox) -> Outbox:
    renamed = new_ids(gather(inbox))
    return scatter(scratch, renamed, group_of(renamed["key"].to_numpy(), first), len(first))


def new_ids(rows: pa.Table) -> pa.Table:
    rows = rows.sort_by([("id", "ascending"), ("content_hash", "ascending"), ("key", "ascending")])
    repeats = rows[1:].filter(pc.equal(rows["id"][1:], rows["id"][: max(len(rows) - 1, 0)]))
    taken = set(rows["id"].filter(pc.match_substring(rows["id"], "~")).to_pylist())
    tried: Counter[tuple[str, int]] = Counter()
    ids = []
    for old, content in zip(repeats["id"].to_pylist(), repeats["content_hash"].to_pylist(), strict=True):
        for attempt in itertools.count(tried[old, content]):
            new = f"{old}~{xxhash.xxh32_hexdigest(f'{content}/{attempt}'.encode())}"
            if new not in taken:
                break
        tried[old, content] = attempt + 1
        taken.add(new)
        ids.append(new)
    return pa.table({"key": repeats["key"], "id": pa.array(ids, pa.string())})
