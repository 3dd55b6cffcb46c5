"""Near copies among the images of a run's rows, for the recipes that do not fingerprint images as they check them."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from jori.infra.exchange import Inbox, Outbox, gather, route, scatter
from jori.infra.runner import Runner
from jori.tasks.data.dedup import simhash
from jori.tasks.engine.exclude import located_uses
from jori.tasks.engine.fingerprints import Fingerprinted, Group, fingerprint_uses
from jori.tasks.engine.near_copies import find_near_copies
from jori.tasks.engine.row_groups import RowGroup, load_rows
from jori.tasks.engine.run import Run, Workspace
from jori.tasks.engine.shards import first_keys, group_of, with_columns

# Takes rows with the `width` and `height` of their image, and gives for each what else must be equal in a duplicate.
Content = Callable[[pa.Table], Sequence[str]]


def find_originals(
    runner: Runner, space: Workspace, uses_of: Callable[[Group], pa.Table], groups: Sequence[Group]
) -> list[Inbox]:
    """For each group and use: its `key` and `number`, its image's `hash`, `width` and `height`, and the `original`.

    That is the hash of the largest among its near copies, which may be the image itself.
    """
    parts = fingerprint_uses(runner, space, "rows", uses_of, groups)
    copies = find_near_copies(runner, space.scratch, [part.images for part in parts])
    return route(runner.map("copies: uses", partial(_send_originals, space.scratch, len(groups)), parts, copies))


def _send_originals(scratch: str, groups: int, part: Fingerprinted, sent: Inbox) -> Outbox:
    uses, images, copies = gather(part.uses).drop_null(), gather(part.images), gather(sent)
    sizes = simhash.unpack(images["fingerprint"])[["width", "height"]]
    image = pc.index_in(uses["hash"], images["hash"]).to_numpy()
    original = pc.coalesce(copies["original"].take(pc.index_in(uses["hash"], copies["hash"])), uses["hash"])
    found = with_columns(uses, original=original, width=sizes["width"][image], height=sizes["height"][image])
    return scatter(scratch, found.drop_columns("group"), uses["group"].to_numpy(), groups)


def drop_copies(run: Run, groups: Sequence[RowGroup], content_of: Content | None = None) -> list[RowGroup]:
    """For rows with one image each. `load_rows` gives the rows of the groups that this returns their `near_copy`.

    Of the rows with one picture and the same content, that with the largest image stays, and then the lowest id.
    """
    originals = find_originals(run.runner, run.workspace, partial(located_uses, run.output), groups)
    send = partial(_send_rows, run.output, run.scratch, content_of, len(groups))
    choose = partial(_choose_rows, run.scratch, first_keys([group.shards for group in groups]))
    sent = route(run.runner.map("copies: rows", send, groups, originals))
    copies = route(run.runner.map("copies: choose rows", choose, sent))
    return [group._replace(copies=found) for group, found in zip(groups, copies, strict=True)]


def _send_rows(
    output: str, scratch: str, content_of: Content | None, partitions: int, group: RowGroup, sent: Inbox
) -> Outbox:
    rows, uses = load_rows(output, group), gather(sent)
    uses = uses.filter(uses["width"].to_numpy() > 0)  # An image that cannot be decoded is rejected as such.
    rows = rows.take(np.searchsorted(rows["key"].to_numpy(), uses["key"].to_numpy()))
    rows = with_columns(rows, width=uses["width"], height=uses["height"])
    contents = content_of(rows) if content_of else [""] * len(rows)
    pairs = zip(uses["original"].to_pylist(), contents, strict=True)
    identities = [xxhash.xxh3_128_digest(f"{original}{content}".encode()) for original, content in pairs]
    pixels = uses["width"].to_numpy().astype(np.int64) * uses["height"].to_numpy()
    table = with_columns(rows.select(["key", "id"]), identity=pa.array(identities, pa.binary()), pixels=pixels)
    receivers = np.array([int.from_bytes(identity[:4]) % partitions for identity in identities], np.int64)
    return scatter(scratch, table, receivers, partitions)


def _choose_rows(scratch: str, group_keys: np.ndarray, sent: Inbox) -> Outbox:
    rows = gather(sent).sort_by([("pixels", "descending"), ("id", "ascending")])
    first = pc.index_in(rows["identity"], rows["identity"]).to_numpy()
    details = [f"It repeats {id}, with a near copy of its image." for id in rows["id"].take(first).to_pylist()]
    copies = pa.table({"key": rows["key"], "detail": pa.array(details, pa.string())})
    copies = copies.filter(first != np.arange(len(rows)))
    return scatter(scratch, copies, group_of(copies["key"].to_numpy(), group_keys), len(group_keys))
