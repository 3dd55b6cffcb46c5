"""Finds logos and banners: images that appear in many different documents."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jori.infra.exchange import Inbox, Outbox, gather, route, scatter, stash
from jori.infra.runner import Runner
from jori.schemas.lineage import Shard
from jori.tasks.images.survey import load_looks
from jori.tasks.rules import Rule, passing
from jori.tasks.shards import load_signals


def find_repeated(
    runner: Runner, output: str, scratch: str, groups: list[list[Shard]], rules: Sequence[Rule], most: int
) -> list[Inbox]:
    """The `hash` of each image found in more than `most` documents that pass the rules."""
    sent = runner.map("repeated images", partial(_send_uses, output, scratch, rules, len(groups)), groups)
    return runner.map("repeated images", partial(_count_uses, scratch, most), route(sent))


def _send_uses(output: str, scratch: str, rules: Sequence[Rule], partitions: int, shards: list[Shard]) -> Outbox:
    signals, looks = load_signals(output, shards), load_looks(output, shards)
    rows = np.searchsorted(signals["key"].to_numpy(), looks["key"].to_numpy())
    # Copies of one post count once, or a popular post would lose its own photos.
    uses = pa.table({"hash": looks["hash"], "text": signals["signature_hash"].take(rows)})
    uses = uses.filter(passing(signals, rules)[rows]).drop_null()
    receivers = np.array([int(digest[:8], 16) % partitions for digest in uses["hash"].to_pylist()], np.int64)
    return scatter(scratch, uses, receivers, partitions)


def _count_uses(scratch: str, most: int, inbox: Inbox) -> Inbox:
    counts = gather(inbox).group_by("hash", use_threads=False).aggregate([("text", "count_distinct")])
    return stash(scratch, counts.filter(pc.greater(counts["text_count_distinct"], most)).select(["hash"]))
