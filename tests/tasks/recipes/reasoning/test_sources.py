import base64
import gzip
import io
import json
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jori.flows.checks import prepare
from jori.infra import storage
from jori.infra.errors import UserError
from jori.schemas.reasoning import ReasoningSettings
from jori.tasks.data.images.find import locate_rows
from jori.tasks.data.readers import coco
from jori.tasks.engine.shards import load_signals, measure_source
from jori.tasks.recipes.reasoning.sources import photo_reader
from jori.tasks.recipes.reasoning.tables import PHOTOS
from tests.helpers import photo, write_jsonl

JPEG = photo(200, 100)
CUP = {"tag": "cup", "box": [0.1, 0.2, 0.4, 0.7]}
IMAGES = [{"id": number, "file_name": f"{number}.jpg"} for number in (1, 2)]
INSTANCES = {
    "info": {"year": 2017},
    "images": IMAGES,
    "annotations": [
        {"image_id": 1, "category_id": 7, "bbox": [10, 20, 30, 40], "iscrowd": 0},
        {"image_id": 1, "category_id": 7, "bbox": [0, 0, 200, 100], "iscrowd": 1},
    ],
    "categories": [{"id": 7, "name": "cup"}],
}
CAPTIONS = {"images": IMAGES, "annotations": [{"image_id": 2, "caption": text} for text in ("A desk. \n", "Wood")]}
CUP_IN_PIXELS = {"tag": "cup", "box": [10, 20, 40, 60]}


def put(folder, files):
    for name, content in files.items():
        storage.write(f"{folder}/{name}", content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


@pytest.fixture
def data(tmp_path):
    return put(tmp_path / "set", {"1.jpg": JPEG, "2.jpg": JPEG})


@pytest.fixture
def read(tmp_path):
    """Gives the rows by id. The run is left in `read.run`."""

    def read(source, root=None):
        settings = ReasoningSettings(images={"root": root and str(root)})
        run = read.run = prepare("reasoning", str(source), str(tmp_path / "out"), settings)
        table = load_signals(run.output, measure_source(run, photo_reader(run)).shards)
        assert table.drop_columns("key").schema == PHOTOS
        rows = {row["id"]: row for row in locate_rows(table).to_pylist()}
        assert len(rows) == len(table)
        return rows

    return read


def column(rows, name):
    return {id: row[name] for id, row in rows.items()}


def test_a_folder_or_glob_of_images(folder, read):
    put(
        folder, {"a/1.JPG": JPEG, "a/1.json": {"image": "x"}, "b/2.png": JPEG, "album.json": b'{\n "a": 1,\n "b": 2\n}'}
    )
    rows = read(folder)
    assert column(rows, "path") == {name: f"{folder}/{name}" for name in ("a/1.JPG", "b/2.png")}
    assert all(row["objects"] is row["caption"] is None for row in rows.values())
    assert "Left out 2 files (a/1.json, album.json)" in read.run.warnings[0]
    assert list(read(f"{folder}/*/*.png")) == ["b/2.png"]


def test_a_new_image_leaves_the_other_bundles_cached(tmp_path, read):
    folder = put(tmp_path / "set", {f"{number}.jpg": b"x" for number in range(600)})
    read(folder)
    assert len(read(put(folder, {"0a.jpg": b"x"}))) == 601
    assert 0 < read.run.work.measured < 300


def test_coco_files_of_a_split_are_joined_and_no_image_is_doubled(folder, read):
    files = {"instances_val": INSTANCES, "captions_val": CAPTIONS, "person_keypoints_val": INSTANCES}
    files["instances_train"] = INSTANCES | {"images": [{"id": 3, "file_name": "3.jpg"}]}
    put(folder, {f"annotations/{name}.json": content for name, content in files.items()})
    rows = read(put(folder, {"val/1.jpg": JPEG, "val/2.jpg": JPEG}))
    assert column(rows, "objects") == {"1": [CUP_IN_PIXELS], "2": []}
    assert column(rows, "caption") == {"1": None, "2": "A desk."}
    assert rows["1"]["in_pixels"] and rows["1"]["path"] == f"{folder}/val/1.jpg"
    assert ["keypoints" in read.run.warnings[0], "instances_train" in read.run.warnings[1]] == [True, True]

    assert column(read(f"{folder}/annotations/captions_val.json"), "objects") == {"1": None, "2": None}
    assert read(f"{folder}/annotations/person_keypoints_val.json")["1"]["objects"] == [CUP_IN_PIXELS]


def test_a_changed_captions_file_is_read_again(data, read):
    read(put(data, {"instances_a.json": INSTANCES, "captions_a.json": CAPTIONS}))
    put(data, {"captions_a.json": CAPTIONS | {"annotations": [{"image_id": "2", "caption": "컵 \ud83d"}]}})
    assert read(data)["2"]["caption"] == "컵 \ufffd"


def test_lvis_names_images_by_url_after_its_annotations(tmp_path, read):
    lvis = {name: INSTANCES[name] for name in ("categories", "annotations")}
    lvis["images"] = [{"id": 1, "coco_url": "http://images.example/val2017/1.jpg"}]
    packed = gzip.compress(json.dumps(lvis, indent=1).encode("utf-8-sig"))
    (row,) = read(put(tmp_path / "set", {"lvis_v1_val.json.gz": packed, "val2017/1.jpg": JPEG})).values()
    assert row["path"].endswith("val2017/1.jpg") and row["objects"] == [CUP_IN_PIXELS]


@pytest.mark.parametrize(("change", "reason"), [({"bbox": [1, 2]}, "invalid_box"), ({"category_id": 8}, "no_tag")])
def test_a_bad_annotation_costs_only_its_image(data, read, change, reason):
    annotations = [INSTANCES["annotations"][0] | change]
    assert column(read(put(data, {"a.json": INSTANCES | {"annotations": annotations}})), "problem") == {
        "1": reason,
        "2": None,
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(INSTANCES).encode()[:-20], "a.json is cut short"),
        (json.dumps(INSTANCES).replace("cup", "찻잔과 받침").encode("cp949"), "a.json is not UTF-8"),
        (json.dumps(INSTANCES, indent=1).encode("utf-16"), "a.json is not UTF-8"),
    ],
)
def test_a_damaged_coco_file_is_named(data, read, content, message):
    with pytest.raises(UserError, match=message):
        read(put(data, {"a.json": content}))


def test_lists_are_read_alike_wherever_blocks_end(monkeypatch):
    whole = {"n": 12345.678, "a": [1e-5, "]", {"b": [1, "\\"]}, 10**80], "empty": [], "c": [None]}
    for block in range(1, 40):
        monkeypatch.setattr(coco, "_BLOCK_CHARS", block)
        found = list(coco.list_elements(io.StringIO(json.dumps(whole, indent=1))))
        assert found == [("a", value) for value in whole["a"]] + [("c", None)]


def test_the_shared_coco_photos(shared, read):
    rows = read(shared / "data/coco").values()
    assert len(rows) == 20 and all(row["path"] and row["caption"] for row in rows)
    assert sum(len(row["objects"]) for row in rows) == 139


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json", "rows.parquet"])
def test_rows_in_each_format(data, read, name):
    rows = [
        {"id": 1, "image": "1.jpg", "caption": unicodedata.normalize("NFD", "빨간 컵"), "objects": [CUP]},
        {"id": 2, "image": "2.jpg", "caption": None, "objects": []},
        {"id": 3, "image": "absent.jpg", "caption": "", "objects": None},
    ]
    if name == "rows.parquet":
        pq.write_table(pa.Table.from_pylist(rows), data / name)
    else:
        put(data, {name: rows}) if name == "rows.json" else write_jsonl(data / name, rows)
    found = [(row["caption"], row["objects"], row["in_pixels"], row["image_problem"]) for row in read(data).values()]
    assert found == [("빨간 컵", [CUP], False, None), (None, [], False, None), (None, None, False, "missing")]


def test_other_spellings(data, read):
    rows = [
        {"example_id": "docci", "image_file": "1.jpg", "description": "Dense."},
        {"id": "b", "image": "1.jpg", "captions": ["A", "B"], "objects": [{"label": "cup", "box": [10, 20, 40, 60]}]},
        {"id": "c", "file_name": "2.jpg", "objects": {"label": ["cup"], "box": [[10, 20, 40, 60]]}},
    ]
    found = read(write_jsonl(data / "rows.jsonl", rows))
    assert column(found, "caption") == {"docci": "Dense.", "b": "A", "c": None}
    assert all(found[id]["objects"] == [CUP_IN_PIXELS] and found[id]["in_pixels"] for id in "bc")


def test_embedded_images_are_stored(tmp_path, read):
    (folder := tmp_path / "set").mkdir()
    rows = [{"id": id, "image": {"bytes": content, "path": "x.jpg"}} for id, content in (("a", JPEG), ("b", b"text"))]
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")
    write_jsonl(folder / "rows.jsonl", [{"id": "c", "image": f"data:;base64,{base64.b64encode(JPEG).decode()}"}])
    found = read(folder)
    assert found["a"]["path"] == found["c"]["path"] and found["a"]["path"].startswith(f"{tmp_path}/out/images/")
    assert storage.read(found["a"]["path"]) == JPEG and found["b"]["problem"]


def test_a_bad_row_costs_only_itself(data, read):
    good = {"image": "1.jpg", "objects": [CUP]}
    faults = [
        ({"image": None}, "no_image"),
        ({"caption": 7}, "wrong_type"),
        ({"objects": [{"box": CUP["box"]}]}, "no_tag"),
        ({"objects": [CUP | {"box": [0, 0, "wide", 1]}]}, "invalid_box"),
        ({"objects": [CUP_IN_PIXELS]}, "invalid_box"),
    ]
    path = write_jsonl(data / "rows.jsonl", [*(good | change for change, _ in faults), *[good] * 10])
    path.write_text(path.read_text() + '{"id": \n')
    expected = [*(reason for _, reason in faults), *[None] * 10, "invalid_json"]
    assert [row["problem"] for row in read(path).values()] == expected


@pytest.mark.parametrize(
    ("objects", "why"),
    [
        ([CUP, CUP_IN_PIXELS], "They go beyond 1, but those of row 1 do not"),
        ([CUP | {"box": [100, 50, 20, 20]}] * 2, "ends before it starts"),
        ([CUP | {"box": [100, 200, 800, 900]}] * 2, "beyond its 200×100 pixels"),
        ([{"tag": "cup", "bbox": [1, 2, 30, 40]}], "no `box`"),
    ],
)
def test_unclear_boxes_stop_the_run(data, read, objects, why):
    with pytest.raises(UserError, match=f"boxes of rows.jsonl are unclear.*{why}.*x1, y1, x2, y2"):
        read(write_jsonl(data / "rows.jsonl", [{"image": "1.jpg", "objects": [one]} for one in objects]))


@pytest.mark.parametrize("content", [INSTANCES, [{"id": 1, "image": "1.jpg"}]])
def test_images_elsewhere_need_their_root(tmp_path, data, read, content):
    source = put(tmp_path / "apart", {"a.json": content})
    with pytest.raises(UserError, match=r"such as 1\.jpg.*Set images\.root"):
        read(source)
    for root in (data, put(tmp_path / "moved", {"1.jpg": JPEG})):
        assert read(source, root)["1"]["path"] == f"{root}/1.jpg"


def test_rows_that_name_no_image(tmp_path, read):
    with pytest.raises(UserError, match=r"names no images\. Its fields are: photo, text"):
        read(write_jsonl(tmp_path / "set/rows.jsonl", [{"photo": "1.jpg", "text": "A cup."}]))
