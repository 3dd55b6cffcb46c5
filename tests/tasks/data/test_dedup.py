import numpy as np
import pyarrow as pa
import pytest
import xxhash

from jori.infra.exchange import gather
from jori.infra.runner import InProcess
from jori.schemas.tables import PERMUTATIONS, SIGNATURE
from jori.tasks.data.dedup import lsh
from jori.tasks.engine.dedup import find_duplicates, send_to_partitions


def fresh(rng):
    return rng.integers(0, 2**32, PERMUTATIONS, dtype=np.uint32)


def edited(signature, changes, rng):
    copy = signature.copy()
    copy[rng.choice(PERMUTATIONS, changes, replace=False)] = fresh(rng)[:changes]
    return copy


def dedup(scratch, signatures, groups=1, partitions=1, threshold=0.8):
    """The row that each removed row names, and their similarity."""
    raw = [signature.tobytes() for signature in signatures]
    rows = pa.table(
        {
            "key": np.arange(len(raw), dtype=np.uint64),
            "id": [str(row) for row in range(len(raw))],
            "content_hash": np.zeros(len(raw), np.uint64),
            "signature_hash": pa.array(map(xxhash.xxh3_128_digest, raw), pa.binary(16)),
            "signature": pa.array(raw, SIGNATURE),
        }
    )
    size = -(-len(raw) // groups)
    starts = np.arange(0, len(raw), size, dtype=np.uint64)
    entrants = [send_to_partitions(str(scratch), rows.slice(start, size), partitions) for start in starts.tolist()]
    found = pa.concat_tables(map(gather, find_duplicates(InProcess(), str(scratch), entrants, threshold, starts)))
    return {row["key"]: (int(row["duplicate_of"]), row["similarity"]) for row in found.to_pylist()}


def families(seed):
    rng, signatures = np.random.default_rng(seed), []
    for _ in range(40):
        family = [fresh(rng)]
        for _ in range(rng.integers(8)):
            family.append(edited(family[rng.integers(len(family))], rng.choice([0, 3, 12, 24, 60]), rng))
        signatures += family
    return [signatures[row] for row in rng.permutation(len(signatures))]


@pytest.mark.parametrize("seed", range(4))
def test_the_result_is_that_of_one_plain_loop_however_it_is_partitioned(tmp_path, seed):
    signatures = families(seed)
    keys = lsh.band_keys(np.array(signatures), lsh.band_width(0.8))
    order = sorted(range(len(signatures)), key=lambda row: (xxhash.xxh3_128_digest(signatures[row]), str(row)))
    staying, expected = [], {}
    for row in order:
        similar = ((other, np.mean(signatures[row] == signatures[other])) for other in staying)
        match = next((pair for pair in similar if pair[1] >= 0.8 and any(keys[row] == keys[pair[0]])), None)
        if match:
            expected[row] = match
        else:
            staying.append(row)
    assert len(expected) > 40
    for groups, partitions in [(1, 1), (3, 7), (9, 2)]:
        assert dedup(tmp_path, signatures, groups, partitions) == expected


def test_a_chain_of_small_edits_does_not_collapse(tmp_path):
    rng = np.random.default_rng(0)
    chain = [fresh(rng)]
    for _ in range(19):
        chain.append(edited(chain[-1], 10, rng))
    removed = dedup(tmp_path, chain, 3, 3)
    assert 4 <= 20 - len(removed) <= 10
    assert all(
        other not in removed and np.mean(chain[row] == chain[other]) >= 0.8 for row, (other, _) in removed.items()
    )


def test_sharing_a_band_is_not_enough(tmp_path):
    rng = np.random.default_rng(0)
    first = fresh(rng)
    half = np.concatenate([first[:64], fresh(rng)[64:]])
    assert dedup(tmp_path, [first, half]) == {}
    assert len(dedup(tmp_path, [first, half], threshold=0.5)) == 1


@pytest.mark.parametrize(("changes", "count"), [(0, 100_000), (3, 5000)])
def test_a_crowd_of_copies_leaves_one(tmp_path, changes, count):
    rng = np.random.default_rng(0)
    original = fresh(rng)
    removed = dedup(tmp_path, [edited(original, changes, rng) if changes else original for _ in range(count)], 4, 3)
    assert len(removed) == count - 1 and len({other for other, _ in removed.values()}) == 1


def test_a_crowded_bucket_makes_a_bounded_number_of_pairs_a_row():
    pairs = lsh.candidate_pairs(np.zeros(10_000, np.uint64), np.arange(10_000, dtype=np.uint64))
    later, earlier = lsh.split_pairs(pairs)
    assert np.bincount(later).max() == lsh.BUCKET_NEIGHBOURS and set(earlier) == set(range(lsh.BUCKET_NEIGHBOURS))


@pytest.mark.parametrize("threshold", [0.5, 0.8, 0.9, 1])
def test_pairs_at_the_threshold_are_found(tmp_path, threshold):
    rng = np.random.default_rng(0)
    originals = [fresh(rng) for _ in range(300)]
    copies = [edited(original, int((1 - threshold) * PERMUTATIONS), rng) for original in originals]
    assert len(dedup(tmp_path, originals + copies, threshold=threshold)) >= 0.97 * 300
