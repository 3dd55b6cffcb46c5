"""However a file is cut into chunks and shared among lanes, each row is read once, under its own number."""

import bz2
import gzip
import io
import json
import lzma
import random
import tarfile
import tracemalloc
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jori.infra.zstandard import zstd
from jori.tasks.data.readers.formats import read_chunks
from jori.tasks.data.readers.records import BadRow
from jori.tasks.data.readers.sources import find_source
from jori.tasks.engine.reading import all_chunks


def in_members(compress, padding=b""):
    def pack(content):
        cuts = sorted(random.Random(len(content)).choices(range(len(content) + 1), k=9))
        return b"".join(compress(content[a:b]) + padding for a, b in zip([0, *cuts], [*cuts, None], strict=True))

    return pack


PACKINGS = {
    "plain": ("", bytes),
    "gzip": (".gz", gzip.compress),
    "gzip members": (".gz", in_members(gzip.compress)),
    "padded gzip members": (".gz", in_members(gzip.compress, b"\0" * 8)),
    "zstd": (".zst", zstd.compress),
    "zstd frames": (".zst", in_members(zstd.compress)),
    "bzip2": (".bz2", in_members(bz2.compress)),
    "xz": (".xz", lzma.compress),
}


def read_in_lanes(path, rng, sizes=(7, 64, 500, 4096, 1 << 20)):
    """Each row's number, and its id or why it is bad."""
    (part,) = find_source(str(path), "/elsewhere").parts
    chunk_bytes, lanes = rng.choice(sizes), rng.randint(1, 4)
    owners = [rng.randrange(lanes) for _ in range(101)]
    chunks = []
    for lane in set(owners):
        numbers = (number for number in all_chunks(part, chunk_bytes) if owners[number % 101] == lane)
        chunks += [chunk._replace(records=list(chunk.records)) for chunk in read_chunks(part, numbers, chunk_bytes)]
    chunks.sort(key=lambda chunk: chunk.number)
    assert [chunk.number for chunk in chunks] == list(range(len(chunks)))
    assert [chunk.last for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    rows, before = [], 0
    for chunk in chunks:
        for _, row, fields in chunk.records:
            rows.append((before + row, fields.reason if isinstance(fields, BadRow) else fields["id"]))
        before += chunk.span
    assert chunks[-1].cut_short == (bool(rows) and rows[-1][1] == "file_cut_short")
    return rows


def random_lines(rng, count):
    texts = (rng.randbytes(rng.choice([0, 5, 40, 700])).hex() for _ in range(count))
    return [json.dumps({"id": row, "text": text}).encode() if text else b"" for row, text in enumerate(texts, 1)]


@pytest.mark.parametrize("packing", PACKINGS)
def test_each_line_is_read_once(tmp_path, monkeypatch, packing):
    suffix, pack = PACKINGS[packing]
    for seed in range(25):
        rng = random.Random(seed)
        monkeypatch.setattr("jori.tasks.data.readers.streams._BUFFER_BYTES", rng.choice([3, 50, 1 << 18]))
        lines = random_lines(rng, rng.randrange(20))
        ending = rng.choice([b"\n", b"\r\n"])
        path = tmp_path / f"{seed}.jsonl{suffix}"
        path.write_bytes(pack(ending.join(lines) + rng.choice([b"", ending])))
        assert read_in_lanes(path, rng) == [(row, row) for row, line in enumerate(lines, 1) if line], seed


def test_lines_over_the_limit_keep_their_number(tmp_path, monkeypatch):
    monkeypatch.setattr("jori.tasks.data.readers.jsonl.MAX_RECORD_BYTES", 200)
    for seed in range(25):
        rng = random.Random(seed)
        lines = random_lines(rng, 20)
        (path := tmp_path / f"{seed}.jsonl").write_bytes(b"\n".join(lines))
        expected = [(row, row if len(line) <= 200 else "too_large") for row, line in enumerate(lines, 1) if line]
        assert read_in_lanes(path, rng) == expected, seed


@pytest.mark.parametrize("suffix", [".gz", ".zst"])
def test_a_cut_stream_gives_its_whole_lines_and_one_reject(tmp_path, suffix):
    for seed in range(25):
        rng = random.Random(seed)
        content = b"\n".join(random_lines(rng, 40)) + b"\n"
        if suffix == ".gz":
            packed, inflate = gzip.compress(content), zlib.decompressobj(31).decompress
        else:
            packer, inflate = zstd.ZstdCompressor(), zstd.ZstdDecompressor().decompress
            packed = b"".join(packer.compress(line, packer.FLUSH_BLOCK) for line in content.splitlines(True))
        packed = packed[: rng.randrange(len(packed) // 2, len(packed))]
        (path := tmp_path / f"{seed}.jsonl{suffix}").write_bytes(packed)
        whole = inflate(packed).split(b"\n")[:-1]
        expected = [(row, row) for row, line in enumerate(whole, 1) if line]
        assert read_in_lanes(path, rng) == [*expected, (len(whole) + 1, "file_cut_short")], seed


def test_a_file_of_many_members_is_not_held_in_memory(tmp_path):
    member = gzip.compress(json.dumps({"id": 1, "text": random.Random(0).randbytes(20_000).hex()}).encode() + b"\n")
    (path := tmp_path / "a.jsonl.gz").write_bytes(member * 400)
    (part,) = find_source(str(path), "/elsewhere").parts
    tracemalloc.start()
    try:
        assert sum(chunk.span for chunk in read_chunks(part, range(1000), 100_000)) == 400
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 3
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("group_rows", [1, 7, 10_000])
def test_each_parquet_row_is_read_once(tmp_path, group_rows):
    for seed in range(12):
        rng = random.Random(seed)
        ids = list(range(1, rng.choice([1, 2, 50, 600])))
        table = pa.table({"id": pa.array(ids, pa.int64()), "text": [rng.randbytes(30).hex() for _ in ids]})
        with pq.ParquetWriter(path := tmp_path / f"{seed}.parquet", table.schema) as writer:
            for piece in (table[:20], table[:0], table[20:]):
                writer.write_table(piece, group_rows)
        assert read_in_lanes(path, rng) == [(row, row) for row in ids], seed


def random_tar(rng, count):
    """The archive, and where the header of each sample's first member ends."""
    file, starts = io.BytesIO(), []
    with tarfile.open(fileobj=file, mode="w", format=rng.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])) as archive:
        for row in range(1, count + 1):
            folder = rng.choice(["", "폴더" * 60 + "/"])
            for field, content in {"json": b'{"id": %d}' % row, "jpg": rng.randbytes(rng.randrange(3000))}.items():
                header = tarfile.TarInfo(f"{folder}{row}.{field}")
                header.size = len(content)
                archive.addfile(header, io.BytesIO(content))
                starts += [file.tell() - 512] * (field == "json")
        end = file.tell()
    return file.getvalue(), starts, end


@pytest.mark.parametrize("packing", ["plain", "gzip members", "zstd"])
def test_each_sample_of_a_whole_or_cut_tar_is_read_once(tmp_path, packing):
    suffix, pack = PACKINGS[packing]
    for seed in range(25):
        rng = random.Random(seed)
        content, starts, end = random_tar(rng, 12)
        (path := tmp_path / f"{seed}.tar{suffix}").write_bytes(pack(content))
        assert read_in_lanes(path, rng, (1, 5000, 1 << 20)) == [(row, row) for row in range(1, 13)], seed

        size = rng.randrange(starts[2], end) // (step := rng.choice([1, 512])) * step
        path.write_bytes(pack(content[:size]))
        begun = sum(start <= size for start in starts)
        expected = [*((row, row) for row in range(1, begun)), (begun, "file_cut_short")]
        assert read_in_lanes(path, rng, (1, 5000, 1 << 20)) == expected, seed
