import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jori.infra import storage
from jori.tasks.engine.lookup import rows_with_ids


def parquet(ids, **options):
    file = io.BytesIO()
    table = pa.table({"id": pa.array(ids, pa.string()), "text": pa.array([f"about {id}" for id in ids], pa.string())})
    pq.write_table(table, file, row_group_size=200, **options)
    return file.getvalue()


@pytest.mark.parametrize("statistics", [True, False])
def test_rows_come_in_the_order_of_the_file(folder, statistics):
    storage.write(f"{folder}/t.parquet", parquet([f"글{n}" for n in range(500)], write_statistics=statistics))
    ids = ["글0", "글63", "글64", "글199", "글200", "글499"]
    rows = rows_with_ids(f"{folder}/t.parquet", {*ids, "글1a", "absent"})
    assert rows == [{"id": id, "text": f"about {id}"} for id in ids]


def test_only_the_row_groups_with_a_wanted_row_are_unpacked(tmp_path):
    content = bytearray(parquet([f"{n:03}" for n in range(600)]))
    metadata = pq.read_metadata(io.BytesIO(content))
    # Statistics rule out the first group, and its ids rule out the second.
    for chunk in (metadata.row_group(0).column(0), metadata.row_group(1).column(1)):
        content[chunk.data_page_offset : chunk.data_page_offset + 16] = b"\xff" * 16
    (path := tmp_path / "t.parquet").write_bytes(content)
    assert rows_with_ids(str(path), ["300a", "450"]) == [{"id": "450", "text": "about 450"}]
    with pytest.raises(OSError):
        rows_with_ids(str(path), ["300"])


def test_an_empty_file_has_no_rows_and_an_absent_one_is_an_error(tmp_path):
    (path := tmp_path / "t.parquet").write_bytes(parquet([]))
    assert rows_with_ids(str(path), ["a"]) == []
    with pytest.raises(FileNotFoundError):
        rows_with_ids(str(tmp_path / "absent.parquet"), ["a"])
