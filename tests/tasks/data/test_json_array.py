import codecs
import gzip
import itertools
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jori.infra import storage
from jori.infra.errors import UserError
from jori.tasks.data.readers import json_array as json_elements
from jori.tasks.data.readers.formats import read_chunks
from jori.tasks.data.readers.records import BadRow, Part
from jori.tasks.data.readers.sources import find_tables

TEXTS = ["", "a", '"', "\\", '\\"', "]", "},{", '{"id": ', "[[", "\n", "한글", "😀", ":", ","]
STYLES = [{}, {"indent": 2}, {"indent": "\t"}, {"indent": 0}, {"separators": (",", ":")}, {"ensure_ascii": False}]
ROWS = [{"id": number, "turns": [{"from": "human", "value": f"say {number}"}], "end": "x"} for number in range(5)]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(json_elements, "_BLOCK_BYTES", 37)


def random_value(rng, depth=0):
    kind = rng.randrange(5 if depth < 4 else 3)
    if kind == 3:
        return [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    if kind == 4:
        return {rng.choice(TEXTS): random_value(rng, depth + 1) for _ in range(rng.randrange(4))}
    return "".join(rng.choices(TEXTS, k=3)) if kind else rng.choice([None, True, -1.5e-7, 12])


def save(tmp_path, content, name="a.json"):
    (tmp_path / name).write_bytes(content)
    return Part("json_array", (name,), (storage.stat(str(tmp_path / name)),))


def read(part, chunk_bytes=1 << 20, lanes=1):
    """Each element or the reason against it, and whether the file is cut."""
    chunks = [
        chunk._replace(records=list(chunk.records))
        for lane in range(lanes)
        for chunk in read_chunks(part, itertools.count(lane, lanes), chunk_bytes)
    ]
    chunks.sort(key=lambda chunk: chunk.number)
    assert [(chunk.number, chunk.last) for chunk in chunks] == [(n, n == len(chunks) - 1) for n in range(len(chunks))]
    assert all([record.row for record in chunk.records] == list(range(1, chunk.span + 1)) for chunk in chunks)
    fields = [record.fields for chunk in chunks for record in chunk.records]
    return [found.reason if isinstance(found, BadRow) else found for found in fields], chunks[-1].cut_short


@pytest.mark.parametrize("seed", range(60))
def test_reads_what_json_loads_does_however_it_is_shared(tmp_path, seed):
    rng = random.Random(seed)
    values = [rng.choice([{"id": random_value(rng)}, random_value(rng)]) for _ in range(rng.choice([0, 1, 30]))]
    text = json.dumps(values, **rng.choice(STYLES)).replace("\n", rng.choice(["\n", "\r\n"]))
    content = rng.choice([b"", codecs.BOM_UTF8, b" \n"]) + text.encode() + rng.choice([b"", b"\n"])
    part = save(tmp_path, gzip.compress(content), "a.json.gz") if seed % 2 else save(tmp_path, content)
    expected = [value if isinstance(value, dict) else "not_an_object" for value in json.loads(text)]
    for chunk_bytes in (1, rng.randrange(2, 200), len(content), 1 << 20):
        assert read(part, chunk_bytes, rng.randrange(1, 4)) == (expected, False)


@pytest.mark.parametrize("style", [{}, {"indent": 2}])
def test_a_cut_at_any_byte_gives_the_whole_rows_and_one_reject(tmp_path, style):
    text = json.dumps(ROWS, **style)
    decoder = json.JSONDecoder()
    starts = [text.rindex("{", 0, text.index(f'"id": {number}')) for number in range(len(ROWS))]
    ends = [decoder.raw_decode(text, start)[1] for start in starts]
    for size in range(ends[0], len(text)):
        whole = ROWS[: sum(end <= size for end in ends)]
        assert read(save(tmp_path, text[:size].encode()), 50, 2) == ([*whole, "file_cut_short"], True)
    with pytest.raises(UserError, match="cut short before its first whole element"):
        read(save(tmp_path, text[: ends[0] - 1].encode()))


def test_compression_that_ends_early_is_a_cut(tmp_path):
    part = save(tmp_path, gzip.compress(json.dumps(ROWS).encode())[:-4], "a.json.gz")
    assert read(part) == ([*ROWS, "file_cut_short"], True)


@pytest.mark.parametrize("separator", [", ", ",\n", ",\n  "])
@pytest.mark.parametrize("place", [0, 2, 5])
@pytest.mark.parametrize(
    "bad",
    [
        '{"id": 9, "value": nope}',
        '{"id": 9, "value": "a "quoted" word"}',
        '{"id": 9, "value": "5" wide"}',
        '{"id": 9, "value": "never closed}',
        '{"id": 9, "turns": [{"from": "human"}}',
        '{"id": 9, "turns": [{"from": "human"}]',
        '{"id": 9, "deep": ' + "[" * 2000 + "]" * 2000 + "}",
    ],
    ids=lambda bad: bad[10:40],
)
def test_a_bad_element_costs_only_its_row(tmp_path, bad, place, separator):
    elements = [*map(json.dumps, ROWS[:place]), bad, *map(json.dumps, ROWS[place:])]
    found, _ = read(save(tmp_path, f"[{separator[1:]}{separator.join(elements)}]".encode()), 64, 2)
    # A last string that is never closed looks like a cut.
    reason = "file_cut_short" if place == 5 and "never" in bad else "invalid_json"
    assert found == [*ROWS[:place], reason, *ROWS[place:]]


def test_an_open_list_does_not_swallow_the_rest(tmp_path):
    content = f'[{json.dumps(ROWS[0])}, {{"id": 9, "turns": [{{"from": "human"}}, {json.dumps(ROWS[1:])[1:]}'
    assert read(save(tmp_path, content.encode())) == ([ROWS[0], "invalid_json", *ROWS[1:]], False)


def test_damage_that_cannot_be_bounded_stops_the_run(tmp_path):
    with pytest.raises(UserError, match=r"a\.json is not valid JSON in the element at byte 20"):
        read(save(tmp_path, b'[{"id": {"id": 1}}, {"id": {"id": 2]}, {"id": {"id": 3}}]'))


def test_an_element_over_the_limit_is_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(json_elements, "MAX_RECORD_BYTES", 200)
    content = json.dumps([ROWS[0], {"id": "x" * 1000}, ROWS[1]]).encode()
    assert read(save(tmp_path, content)) == ([ROWS[0], "too_large", ROWS[1]], False)


def test_joined_arrays_and_a_trailing_comma(tmp_path):
    content = f"{json.dumps(ROWS[:2])}\n{json.dumps(ROWS[2:])[:-1]},]"
    assert read(save(tmp_path, content.encode())) == (ROWS, False)


def test_another_encoding_is_named(tmp_path):
    rows = [{"text": "설정 화면에서 저장 단추를 누르고 다음 화면으로 넘어가세요"}] * 3
    with pytest.raises(UserError, match=r"a\.json is not UTF-8"):
        read(save(tmp_path, json.dumps(rows, ensure_ascii=False).encode("cp949")))


def test_tables_are_told_by_their_content(folder, tmp_path):
    parquet = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(ROWS), parquet)
    array, lines = json.dumps(ROWS).encode(), "\n".join(map(json.dumps, ROWS)).encode()
    files = {"a.jsonl": codecs.BOM_UTF8 + b"\n" + array, "b.json": lines, "c.json.gz": gzip.compress(array)}
    files |= {"d.parquet": parquet.getvalue().to_pybytes(), "dataset_info.json": b"{}", "README.md": b"#"}
    for name, content in files.items():
        storage.write(f"{folder}/{name}", content)
    source = find_tables(folder, str(tmp_path / "out"))
    assert [part.kind for part in source.parts] == ["json_array", "jsonl", "json_array", "parquet"]
    assert [read(part) for part in source.parts] == [(ROWS, False)] * 4
    assert not source.warnings
