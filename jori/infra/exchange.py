"""Moves rows between the tasks of a global step through storage, so that the driver handles only addresses.

Each sender writes one file, ordered by receiver; each receiver reads its own byte range of every file.
"""

import itertools
import uuid
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jori.infra import storage


class Outbox(NamedTuple):
    schema: pa.Schema
    path: str
    offsets: np.ndarray


class Inbox(NamedTuple):
    schema: pa.Schema
    paths: Sequence[str]
    starts: np.ndarray
    ends: np.ndarray


def scatter(scratch: str, table: pa.Table, receivers: np.ndarray, count: int) -> Outbox:
    """Address each row to one of `count` receivers. Rows keep their order."""
    order = np.argsort(receivers, kind="stable")
    bounds = np.searchsorted(receivers[order], np.arange(count + 1))
    table = table.combine_chunks()
    sink, offsets = pa.BufferOutputStream(), np.zeros(count + 1, np.int64)
    for receiver in range(count):
        if rows := bounds[receiver + 1] - bounds[receiver]:
            part = table if rows == len(table) else table.take(order[bounds[receiver] : bounds[receiver + 1]])
            (batch,) = part.to_batches()
            sink.write(batch.serialize())
        offsets[receiver + 1] = sink.tell()
    path = f"{scratch}/{uuid.uuid4().hex}"
    if len(table):
        storage.write(path, memoryview(sink.getvalue()), durable=False)
    return Outbox(table.schema, path, offsets)


def route(outboxes: Sequence[Outbox]) -> list[Inbox]:
    paths = [outbox.path for outbox in outboxes]
    offsets = np.stack([outbox.offsets for outbox in outboxes], axis=1)
    return [Inbox(outboxes[0].schema, paths, starts, ends) for starts, ends in itertools.pairwise(offsets)]


def stash(scratch: str, table: pa.Table) -> Inbox:
    """Put a table aside for one later task."""
    return route([scatter(scratch, table, np.zeros(len(table), np.int8), 1)])[0]


def gather(inbox: Inbox) -> pa.Table:
    def fetch(sender: int) -> pa.RecordBatch:
        start, end = int(inbox.starts[sender]), int(inbox.ends[sender])
        content = storage.read(inbox.paths[sender], start, end - start)
        return pa.ipc.read_record_batch(pa.py_buffer(content), inbox.schema)

    received = storage.overlapped(inbox.paths[0], fetch, np.flatnonzero(inbox.ends > inbox.starts).tolist())
    return pa.Table.from_batches(received, inbox.schema).combine_chunks()
