import datetime
import decimal
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jori.infra.errors import UserError
from tests.helpers import TEXT_ONLY, article, curate, document, photo


def run(tmp_path, table, *assignments):
    pq.write_table(table, tmp_path / "A.PARQUET")
    return curate(tmp_path / "A.PARQUET", tmp_path / "out", *assignments)


@pytest.mark.parametrize("image", [photo(), {"bytes": photo(), "path": "a.jpg"}], ids=["bytes", "struct"])
def test_embedded_images_are_stored(tmp_path, image):
    (row,) = run(tmp_path, pa.Table.from_pylist([document("a", article(1), [image])])).kept
    assert (tmp_path / "out" / row["images"][1]).read_bytes() == photo()


def test_columns_of_any_type_are_carried(tmp_path):
    columns = {
        "id": [3.0, float("nan")],
        "text": pa.array([article(1), article(2)]).dictionary_encode(),
        "day": [datetime.date(2024, 1, 15), None],
        "price": [decimal.Decimal("1.50"), None],
        "counts": pa.array([[(1, 2)], None], pa.map_(pa.int8(), pa.int8())),
    }
    first, second = run(tmp_path, pa.table(columns), TEXT_ONLY).kept
    assert (first["id"], second["id"], second["metadata"]) == ("3", "A.PARQUET:2", None)
    assert json.loads(first["metadata"]) == {"day": "2024-01-15", "price": "1.50", "counts": {"1": 2}}


def test_invalid_text_costs_only_its_row(tmp_path):
    texts = pa.array([article(1).encode(), b"\xff\xfe", article(2).encode()]).view(pa.string())
    result = run(tmp_path, pa.table({"text": texts}), TEXT_ONLY)
    assert (len(result.kept), result.reasons) == (2, {"A.PARQUET:2": ("read", "invalid_value")})


def test_a_cut_file_is_refused_by_name(tmp_path):
    pq.write_table(pa.table({"text": [article(1)]}), path := tmp_path / "a.parquet")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match=r"a\.parquet is damaged"):
        curate(path, tmp_path / "out")
