"""Near-copy images across all shards, in steps that each hold one partition.

Images take precedence by size, then by hash. Partitions are ranges of that order, so the result does not depend on
their number. An image is paired with the first few in each of its buckets. Of those whose thumbnails agree with its
own, the nearest few are decoded and compared, until one matches. So the work per image is bounded.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from PIL import Image

from jori.infra import storage
from jori.infra.exchange import Inbox, Outbox, gather, route, scatter, stash
from jori.infra.runner import Runner
from jori.tasks.data.dedup import lsh, simhash
from jori.tasks.data.images.formats import MAX_PIXELS
from jori.tasks.data.images.near_copies import is_near_copy, is_same_page, load_for_comparison
from jori.tasks.engine.dedup import reply_by_rank, request_earlier

# What each input holds. Hashes may repeat. An image without a path or a fingerprint matches only by its hash.
IMAGES = pa.schema({"hash": pa.string(), "path": pa.string(), "fingerprint": pa.binary()})
_MOST_PER_PARTITION, _FEWEST_PER_PARTITION = 50_000, 200
_SAMPLE_STEP = 50
_COMPARISONS = 4  # per image
_HASH_BITS = 64 - MAX_PIXELS.bit_length()
_REFERENCE = -1  # in place of an input's number


class _Partition(NamedTuple):
    images: Inbox  # IMAGES, each once, in order of rank
    uses: Inbox  # the `place` of an image in `images`, and an `input` that has it
    first_rank: int


class _Search(NamedTuple):
    runner: Runner
    scratch: str
    parts: list[_Partition]
    bounds: np.ndarray  # the first rank of each partition, and the number of images


def find_near_copies(runner: Runner, scratch: str, images: Sequence[Inbox]) -> list[Inbox]:
    """For each input, the `hash` and `original` of its images that are near copies of another.

    An original is the largest of its copies, is no copy itself, and was compared with each of them directly.
    """
    if not images:
        return []
    search, pairs = _candidates(runner, scratch, images, None)
    edges = _verified(search, pairs)
    (to_roots,) = runner.map("copies: roots", partial(_pair_with_roots, scratch, search.bounds), [edges])
    both = list(zip(edges, _verified(search, to_roots), strict=True))
    (chosen,) = runner.map("copies: choose", partial(_choose, scratch, int(search.bounds[-1])), [both])
    return route(runner.map("copies: expand", partial(_expand, scratch, len(images), "original"), search.parts, chosen))


def find_matches(
    runner: Runner, scratch: str, images: Sequence[Inbox], references: Sequence[Inbox], of_pages: bool = False
) -> list[Inbox]:
    """For each input, the `hash` and `match` of its images that equal a reference or are near copies of one.

    With `of_pages`, the references are rendered pages, and other renderings of them match too.
    """
    if not images:
        return []
    search, pairs = _candidates(runner, scratch, images, references)
    edges = _verified(search, pairs, of_pages)
    return route(runner.map("copies: expand", partial(_expand, scratch, len(images), "match"), search.parts, edges))


def _candidates(
    runner: Runner, scratch: str, images: Sequence[Inbox], references: Sequence[Inbox] | None
) -> tuple[_Search, list[Inbox]]:
    """Partitions the images, and gives each partition the pairs that its images are in."""
    by_size = references is None
    inputs, numbers = [*images, *(references or ())], [*range(len(images)), *[_REFERENCE] * len(references or ())]
    sample = np.sort(np.concatenate(runner.map("copies: sample", partial(_sample, by_size), inputs)))
    total = len(sample) * _SAMPLE_STEP
    count = max(-(-total // _MOST_PER_PARTITION), min(2 * runner.workers, 1 + total // _FEWEST_PER_PARTITION))
    splits = sample[np.arange(1, count) * len(sample) // count]
    sent = route(runner.map("copies: send", partial(_send, scratch, by_size, splits), numbers, inputs))
    collapsed = runner.map("copies: collapse", partial(_collapse, scratch, count), range(count), sent)
    distinct, uses, sizes, bands = zip(*collapsed, strict=True)
    bounds = np.cumsum([0, *sizes])
    parts = [_Partition(*fields) for fields in zip(distinct, uses, bounds.tolist(), strict=False)]
    pairs = runner.map("copies: buckets", partial(_pair, scratch, bounds, references is not None), route(bands))
    return _Search(runner, scratch, parts, bounds), route(pairs)


def _load(inbox: Inbox, by_size: bool) -> pa.Table:
    """Each image once, in the rising `order` of precedence."""
    table = gather(inbox).select(IMAGES.names).cast(IMAGES)
    table = _each_once(table.filter(table["hash"].is_valid()))
    hashes = table["hash"].cast(pa.binary()).to_pylist()
    order = np.fromiter(map(xxhash.xxh3_64_intdigest, hashes), np.uint64, len(hashes))
    if by_size:
        fingerprints = simhash.unpack(table["fingerprint"])
        smallness = MAX_PIXELS - fingerprints["width"].astype(np.uint64) * fingerprints["height"]
        order = smallness << np.uint64(_HASH_BITS) | order >> np.uint64(64 - _HASH_BITS)
    return table.append_column("order", pa.array(order))


def _each_once(table: pa.Table) -> pa.Table:
    """Of the rows with one hash, one that has a fingerprint and a path, if any does."""
    keys = pa.table({"hash": table["hash"], "lacking": table["fingerprint"].is_null(), "path": table["path"]})
    order = pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names])
    codes = table["hash"].combine_chunks().dictionary_encode().indices.take(order).to_numpy()
    return table.take(order.filter(lsh.run_starts(codes)))


def _sample(by_size: bool, inbox: Inbox) -> np.ndarray:
    return np.sort(_load(inbox, by_size)["order"].to_numpy())[::_SAMPLE_STEP]


def _send(scratch: str, by_size: bool, splits: np.ndarray, number: int, inbox: Inbox) -> Outbox:
    table = _load(inbox, by_size)
    table = table.append_column("input", pa.array(np.full(len(table), number, np.int32)))
    return scatter(scratch, table, np.searchsorted(splits, table["order"].to_numpy()), len(splits) + 1)


def _collapse(scratch: str, partitions: int, number: int, sent: Inbox) -> tuple[Inbox, Inbox, int, Outbox]:
    rows = gather(sent)
    images = _each_once(rows).sort_by([("order", "ascending"), ("hash", "ascending")]).select(IMAGES.names)
    uses = pa.table({"place": pc.index_in(rows["hash"], images["hash"].combine_chunks()), "input": rows["input"]})

    fingerprints = simhash.unpack(images["fingerprint"])
    places = np.flatnonzero(~simhash.is_flat(fingerprints) & images["path"].is_valid().to_numpy())
    keys = simhash.band_keys(fingerprints[places])
    bands = {
        "bucket": keys.ravel(),
        # Ranks are known only when every partition has been counted.
        "place": np.repeat(places.astype(np.uint64) | np.uint64(number << 32), keys.shape[1]),
        "is_reference": np.repeat(np.isin(places, _reference_places(uses)), keys.shape[1]),
    }
    receivers = (bands["bucket"] % np.uint64(partitions)).astype(np.uint16)
    sent_bands = scatter(scratch, pa.table(bands), receivers, partitions)
    return stash(scratch, images), stash(scratch, uses), len(images), sent_bands


def _reference_places(uses: pa.Table) -> np.ndarray:
    return lsh.distinct(uses["place"].to_numpy()[uses["input"].to_numpy() == _REFERENCE])


def _pair(scratch: str, bounds: np.ndarray, with_references: bool, sent: Inbox) -> Outbox:
    bands = gather(sent)
    partition, place = lsh.split_pairs(bands["place"].to_numpy())
    buckets, ranks = bands["bucket"].to_numpy(), (bounds[partition] + place).astype(np.uint64)
    if not with_references:
        return _send_pairs(scratch, bounds, lsh.candidate_pairs(buckets, ranks))
    # Shifted ranks put the references first in each bucket.
    is_reference, shift = bands["is_reference"].to_numpy(), np.uint64(bounds[-1])
    near = np.isin(buckets, buckets[is_reference])
    pairs = lsh.candidate_pairs(buckets[near], (ranks + ~is_reference * shift)[near])
    later, earlier = lsh.split_pairs(pairs)
    return _send_pairs(scratch, bounds, pairs[(later >= bounds[-1]) & (earlier < bounds[-1])] - (shift << lsh.HALF))


def _send_pairs(scratch: str, bounds: np.ndarray, pairs: np.ndarray) -> Outbox:
    return scatter(scratch, pa.table({"pair": pairs}), lsh.owners(lsh.split_pairs(pairs)[0], bounds), len(bounds) - 1)


def _verified(search: _Search, pairs: list[Inbox], of_pages: bool = False) -> list[Inbox]:
    """For each partition, at most one `pair` per image, rising, with the `hash` of the image that it copies."""
    runner, scratch, parts, bounds = search
    ranks = runner.map("copies: request", partial(request_earlier, scratch, bounds), range(len(parts)), pairs)
    images, first_ranks = [part.images for part in parts], [part.first_rank for part in parts]
    replies = runner.map(
        "copies: reply", partial(reply_by_rank, scratch, len(parts)), images, first_ranks, route(ranks)
    )
    return runner.map("copies: verify", partial(_verify, scratch, of_pages), parts, pairs, route(replies))


def _verify(scratch: str, of_pages: bool, part: _Partition, sent_pairs: Inbox, sent_replies: Inbox) -> Inbox:
    pairs = lsh.distinct(gather(sent_pairs)["pair"].to_numpy())
    later, earlier = lsh.split_pairs(pairs)
    images, replies = gather(part.images), gather(sent_replies)  # both in order of rank
    place, reply = later - part.first_rank, np.searchsorted(replies["rank"].to_numpy(), earlier)
    fingerprints = simhash.unpack(images["fingerprint"]), simhash.unpack(replies["fingerprint"])
    distances = simhash.distances(fingerprints[0], place, fingerprints[1], reply)
    is_copy, max_distance = (is_same_page, np.inf) if of_pages else (is_near_copy, 1)
    close = np.flatnonzero(distances <= max_distance)
    close = close[np.lexsort((distances[close], place[close]))]
    starts = np.flatnonzero(lsh.run_starts(place[close]))
    ends = np.minimum(np.append(starts[1:], len(close)), starts + _COMPARISONS)

    @lru_cache(_COMPARISONS + 1)
    def pixels(path: str) -> Image.Image | None:
        return load_for_comparison(storage.read(path))

    matched = []
    # Images with the same nearest candidate follow one another, so that it is decoded once.
    for turn in np.argsort(reply[close[starts]], kind="stable"):
        for pair in close[starts[turn] : ends[turn]]:
            first, second = pixels(images["path"][place[pair]].as_py()), pixels(replies["path"][reply[pair]].as_py())
            if first and second and is_copy(first, second):
                matched.append(pair)
                break
    rows = np.sort(np.array(matched, np.int64))
    return stash(scratch, pa.table({"pair": pairs[rows], "hash": replies["hash"].take(reply[rows])}))


def _pair_with_roots(scratch: str, bounds: np.ndarray, partitions: Sequence[Inbox]) -> list[Inbox]:
    """Pairs each copy of a copy with the start of its chain. Holds four bytes per image."""
    roots, paired = np.arange(bounds[-1], dtype=np.uint32), []
    for edges in map(gather, partitions):
        later, earlier = lsh.split_pairs(edges["pair"].to_numpy())
        roots[later] = earlier
        while ((above := roots[roots[later]]) != roots[later]).any():
            roots[later] = above
        later = later[roots[later] != earlier]
        paired.append(stash(scratch, pa.table({"pair": later.astype(np.uint64) << lsh.HALF | roots[later]})))
    return paired


def _choose(scratch: str, ranks: int, partitions: Sequence[Sequence[Inbox]]) -> list[Inbox]:
    gone, chosen = bytearray(ranks), []
    for inboxes in partitions:
        edges = pa.concat_tables(map(gather, inboxes)).sort_by("pair")
        chosen.append(stash(scratch, edges.take(np.array(lsh.choose_edges(edges["pair"].to_numpy(), gone), np.int64))))
    return chosen


def _expand(scratch: str, inputs: int, column: str, part: _Partition, sent_edges: Inbox) -> Outbox:
    edges, uses, hashes = gather(sent_edges), gather(part.uses), gather(part.images)["hash"]
    # An image that is itself a reference is its own match.
    answers, equal = pa.chunked_array([*hashes.chunks, *edges["hash"].chunks], pa.string()), _reference_places(uses)
    answer_of = np.full(len(hashes), -1)
    answer_of[equal] = equal
    answer_of[lsh.split_pairs(edges["pair"].to_numpy())[0] - part.first_rank] = len(hashes) + np.arange(len(edges))
    uses = uses.filter((answer_of[uses["place"].to_numpy()] >= 0) & (uses["input"].to_numpy() != _REFERENCE))
    places = uses["place"].to_numpy()
    found = pa.table({"hash": hashes.take(places), column: answers.take(answer_of[places])})
    return scatter(scratch, found, uses["input"].to_numpy(), inputs)
