"""Caption sets as they are published: which files are found, and what is read from them."""

import csv
import gzip
import io
import itertools
import json
import random
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jori.infra.errors import UserError
from jori.schemas.captions import CaptionColumns
from jori.tasks.data.captions import check_columns, read_caption
from jori.tasks.data.conversations.reader import read_conversation
from jori.tasks.data.readers.formats import read_chunks
from jori.tasks.data.readers.records import BadRow, Record
from jori.tasks.data.readers.samples import find_samples

USUAL = CaptionColumns()
URL = "https://example.com/a"
JPEG = b"\xff\xd8\xff\xe0 not opened here"


def write(folder: Path, files: dict) -> Path:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(content), folder / name)
        else:
            content = json.dumps(content) if isinstance(content, dict | list) else content
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def records(source: Path, chunk_bytes: int = 1 << 20, tasks: int = 1) -> list[Record]:
    """As that many tasks would read them, with each row's number in its file."""
    found = []
    for part in find_samples(str(source), "/nowhere").parts:
        read = (read_chunks(part, itertools.count(first, tasks), chunk_bytes) for first in range(tasks))
        chunks = sorted((chunk.number, chunk.span, chunk.last, list(chunk.records)) for task in read for chunk in task)
        assert [(number, last) for number, _, last, _ in chunks] == [
            (n, n == len(chunks) - 1) for n in range(len(chunks))
        ]
        before = itertools.accumulate((span for _, span, _, _ in chunks), initial=0)
        for rows, (*_, some) in zip(before, chunks, strict=False):
            found += [record._replace(row=record.row + rows) for record in some]
    return found


def pairs(source: Path, columns: CaptionColumns = USUAL) -> list:
    """Each record's first image and its captions, or why it is bad."""
    found = []
    for record in records(source):
        if isinstance(record.fields, BadRow):
            found.append(record.fields.reason)
        else:
            caption = read_caption(record.fields, columns)
            image = caption.pictures[0].source
            found.append((image.removeprefix(f"{source}/") if isinstance(image, str) else image, *caption.texts))
    return found


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'image,caption\na.jpg,"A dog, ""Rex"""\nb.jpg,고양이\n'),
        ("a.csv", '\ufeffFile_Name;Text;\r\na.jpg;"A dog, ""Rex""";\r\n;;\r\nb.jpg;고양이;\r\n'),
        ("a.csv", 'sep=;\nimage;caption\na.jpg;"A dog, ""Rex"""\nb.jpg;고양이'),
        ("a.csv", 'My captions,\n\nimage,caption\ra.jpg,"A dog, ""Rex"""\rb.jpg,고양이\r'.replace("\n", "\r")),
        ("a.csv", 'a.jpg,A dog, "Rex"\nb.jpg,고양이\n'),
        ("a.tsv", 'A dog, "Rex"\ta.jpg\n고양이\tb.jpg\n'),
        ("a.tsv", '"filepath"\t"caption"\n"a.jpg"\t"A dog, ""Rex"""\n"b.jpg"\t"고양이"\n'),
        ("results.csv", 'image_name| comment_number| comment\na.jpg| 0| A dog, "Rex"\nb.jpg| 0| 고양이\n'),
        ("captions.txt", 'image,caption\na.jpg,"A dog, ""Rex"""\nb.jpg,고양이\n'),
        ("Flickr8k.token.txt", 'a.jpg#0\tA dog, "Rex"\nb.jpg#0\t고양이\n'),
        ("a.tsv.gz", gzip.compress('a.jpg\tA dog, "Rex"\nb.jpg\t고양이\n'.encode(), mtime=0)),
        ("a.json", [{"image": "a.jpg", "caption": 'A dog, "Rex"'}, {"image": "b.jpg", "caption": "고양이"}]),
    ],
)
def test_tables_of_any_dialect_give_the_same_captions(tmp_path, name, content):
    expected = [("a.jpg", 'A dog, "Rex"'), ("b.jpg", "고양이")]
    assert pairs(write(tmp_path, {name: content, "a.jpg": JPEG, "b.jpg": JPEG})) == expected


@pytest.mark.parametrize("url_first", [False, True])
def test_quotes_in_a_bare_tsv_are_text(tmp_path, url_first):
    captions = ['"opens only', "between", 'closes only"', '"all of it"', '"part" of it', '5" nails, 3" screws', ""]
    rows = [(f"{URL}{number}?size=1,2", caption) for number, caption in enumerate(captions)]
    write(tmp_path, {"cc.tsv": "".join("\t".join(row if url_first else row[::-1]) + "\n" for row in rows)})
    assert pairs(tmp_path) == rows


@pytest.mark.parametrize("seed", range(30))
def test_what_the_csv_module_writes_is_read_back_by_any_number_of_tasks(tmp_path, seed):
    rng = random.Random(seed)
    pieces = ["a", "가", " b", '"', ",", ";", "\t", "|", "\n", "\r\n"]
    rows = [
        {"image": f"{n}.jpg", "caption": "x" + "".join(rng.choices(pieces, k=rng.randrange(8))), "note": f'"{n}'}
        for n in range(40)
    ]
    text, names = io.StringIO(newline=""), rng.sample(list(rows[0]), 3)
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.DictWriter(text, names, delimiter=rng.choice(",;\t"), quoting=quoting)
    writer.writeheader()
    lines = []
    for row in rows:
        lines.append(text.getvalue().count("\n") + 1)
        writer.writerow(row)
    read = records(write(tmp_path, {"a.csv": text.getvalue()}), rng.choice([7, 100, 5000]), rng.randint(1, 3))
    assert [record.fields for record in read] == rows
    assert [record.row for record in read] == lines


def test_a_bad_row_costs_only_itself(tmp_path):
    content = b'image,n,caption\na.jpg,1,"never closed\nb.jpg,2\nc.jpg,3,caf\xe9\nd.jpg,4,"caf\xc3\xa9"\n'
    expected = [("a.jpg", '"never closed'), "wrong_cell_count", "not_utf8", ("d.jpg", "café")]
    assert pairs(write(tmp_path, {"a.csv": content})) == expected


def test_a_cut_table_gives_its_whole_rows(tmp_path):
    whole = gzip.compress("".join(f"{n}.jpg\tcaption {n * n}\n" for n in range(500)).encode())
    *read, last = pairs(write(tmp_path, {"a.tsv.gz": whole[: len(whole) // 2]}))
    assert read == [(f"{n}.jpg", f"caption {n * n}") for n in range(len(read))]
    assert len(read) > 100
    assert last == "file_cut_short"


@pytest.mark.parametrize("encoding", ["cp949", "utf-16"])
def test_a_table_in_another_encoding_is_refused(tmp_path, encoding):
    write(tmp_path, {"a.csv": "image,caption\na.jpg,잔디밭에서 뛰노는 강아지\n".encode(encoding)})
    with pytest.raises(UserError, match="is not UTF-8"):
        records(tmp_path)


def test_columns_without_a_header_are_mapped_by_number(tmp_path):
    write(tmp_path, {"a.tsv": f"7\t{URL}\tWhat is it?\tA dog.\ten\n"})
    (record,) = records(tmp_path)
    caption = read_caption(record.fields, CaptionColumns(id=1, image=2, question=3, text=4))
    assert (caption.id, caption.question, caption.texts) == ("7", "What is it?", ["A dog."])
    assert (caption.pictures[0].source, caption.metadata) == (URL, {"5": "en"})
    assert read_caption(record.fields, USUAL) is None
    with pytest.raises(UserError, match="has no field 6, which"):
        check_columns(iter([record]), CaptionColumns(text=6))


def test_a_csv_of_conversations_is_read(tmp_path):
    write(tmp_path, {"a.csv": "system,query,response,images\n,<image>Who?,A dog.,\"['a.jpg']\"\nBe brief.,Hi,Hello,\n"})
    first, second = (record.fields for record in records(tmp_path))
    assert read_caption(first, USUAL) is None
    assert [picture.source for picture in read_conversation(first).images] == ["a.jpg"]
    assert [message.text for message in read_conversation(second).messages] == ["Be brief.", "Hi", "Hello"]


def test_captions_beside_images(tmp_path):
    files = dict.fromkeys(["a.jpg", "b.png", "c.jpg", "d.jpg", "sub/e.JPG"], JPEG)
    files |= {
        "a.txt": "\ufeffA dog.\r\n",
        "b.caption": "A cat.",
        "d.txt": b"caf\xe9 au lait",
        "sub/e.JPG.txt": "An owl.",
    }
    write(tmp_path, files | {"README.txt": "About.", "config.json": {"steps": 3}})
    expected = [("a.jpg", "A dog."), ("b.png", "A cat."), ("c.jpg", ""), "not_utf8", ("sub/e.JPG", "An owl.")]
    (tmp_path / "config.json").write_text('{\n "steps": 3\n}\n')
    assert pairs(tmp_path) == expected
    source = find_samples(str(tmp_path), "/nowhere")
    assert "a.txt" in source.stamps  # so a changed caption is read again
    assert "left out 1 file (config.json)" in source.warnings[0]


def test_bare_images_stay_the_data_beside_a_table_that_names_none(tmp_path):
    write(tmp_path, {"a.jpg": JPEG, "prices.csv": "item,price\ntea,3\n", "notes.txt": "See a.jpg\n"})
    assert [record.fields for record in records(tmp_path)] == [{"id": "a.jpg", "image": "a.jpg"}]
    assert pairs(tmp_path) == [("a.jpg", "")]


@pytest.mark.parametrize("layout", ["files", "webdataset", "parquet"])
def test_img2dataset_outputs_are_read_once(tmp_path, layout):
    about = {"caption": "A dog.", "url": URL, "key": "000", "status": "success", "error_message": None}
    members = {"000.jpg": JPEG, "000.txt": b"A dog.", "000.json": json.dumps(about, indent=4).encode()}
    files = {
        "00000.parquet": [about | ({"jpg": JPEG} if layout == "parquet" else {})],
        "00000_stats.json": {"count": 1},
    }
    write(tmp_path, files | {f"00000/{name}": content for name, content in members.items() if layout == "files"})
    if layout == "files":
        write(tmp_path, {"00001.parquet": [about | {"status": "failed_to_download"}]})
    if layout == "webdataset":
        with tarfile.open(tmp_path / "00000.tar", "w") as tar:
            for name, content in members.items():
                header = tarfile.TarInfo(name)
                header.size = len(content)
                tar.addfile(header, io.BytesIO(content))
    (record,) = records(tmp_path)
    caption = read_caption(record.fields, USUAL)
    assert (caption.texts, caption.url, caption.metadata) == (["A dog."], URL, {"key": "000", "status": "success"})
    assert [picture.source for picture in caption.pictures] == ["00000/000.jpg" if layout == "files" else JPEG]
    assert not find_samples(str(tmp_path), "/nowhere").warnings


def test_metadata_files_name_images_from_their_own_folder(tmp_path):
    files = {"train/metadata.jsonl": '{"file_name": "x/a.jpg", "text": "One."}\n', "train/x/a.jpg": JPEG}
    files |= {"test/metadata.csv": "file_name,text\na.jpg,Two.\n", "test/a.jpg": JPEG}
    assert sorted(pairs(write(tmp_path, files) / "**")) == [("test/a.jpg", "Two."), ("train/x/a.jpg", "One.")]


@pytest.mark.parametrize(
    ("names", "read"),
    [
        (["data/train-00.jsonl", "data/test-00.jsonl", "data/validation-00.jsonl", "latest.jsonl"], [0, 3]),
        (["train2017/a.jpg", "val2017/a.jpg", "train2017/test.jpg"], [0, 2]),
        (["train.jpg", "test.jpg"], [0, 1]),
        (["test.jsonl", "val.jsonl", "train_val.jsonl"], [2]),
        (["test.jsonl", "val.jsonl"], [0, 1]),
    ],
)
def test_the_test_splits_beside_a_train_split_are_left_out_with_a_warning(tmp_path, names, read):
    source = find_samples(str(write(tmp_path, {name: JPEG if "jpg" in name else "{}" for name in names})), "/nowhere")
    assert set(source.stamps) == {names[place] for place in read} and bool(source.warnings) == (len(read) < len(names))


def coco(split: str, **annotation) -> dict:
    annotations = [
        {"id": id, "image_id": image} | (annotation or {"caption": f"{split} {id}"})
        for id, image in ((5, 1), (6, "1"), (7, 2))
    ]
    return {"info": {}, "annotations": annotations, "images": [{"id": 1, "file_name": f"{split}.jpg", "coco_url": URL}]}


def test_coco_gives_a_record_per_caption_and_finds_its_images(tmp_path):
    files = {f"annotations/captions_{split}2017.json": coco(split) for split in ("train", "val")}
    write(tmp_path, files | {"annotations/boxes.json": coco("val", bbox=[0, 0, 1, 1]), "val2017/val.jpg": JPEG})
    assert pairs(tmp_path) == [("val2017/val.jpg", "val 5"), ("val2017/val.jpg", "val 6"), "no_image"]
    assert [record.row for record in records(tmp_path, chunk_bytes=1, tasks=2)] == [1, 2, 3]
    caption = read_caption(records(tmp_path)[0].fields, USUAL)
    assert (caption.id, caption.pictures[0].url, caption.metadata) == ("5", URL, {"coco_url": URL, "image_id": 1})
    assert "left out 2 files" in find_samples(str(tmp_path), "/nowhere").warnings[0]


def test_karpathy_splits_give_all_of_an_images_captions(tmp_path):
    sentences = [{"raw": "One.", "sentid": 0}, {"raw": "Two.", "sentid": 1}]
    image = {"filepath": "val2014", "filename": "a.jpg", "split": "test", "sentences": sentences}
    write(tmp_path, {"dataset_coco.json": {"images": [image], "dataset": "coco"}, "coco/val2014/a.jpg": JPEG})
    assert pairs(tmp_path) == [("coco/val2014/a.jpg", "One.", "Two.")]
    metadata = read_caption(image, USUAL).metadata
    assert metadata == {"split": "test", "caption_info": [{"sentid": 0}, {"sentid": 1}]}


def test_flickr_images_are_found_in_their_folder(tmp_path):
    write(tmp_path, {"captions.txt": "image,caption\na.jpg,IMG_1.jpg\n", "Images/a.jpg": JPEG})
    assert pairs(tmp_path) == [("Images/a.jpg", "IMG_1.jpg")]


@pytest.mark.parametrize(
    ("fields", "source", "texts", "metadata"),
    [
        ({"URL": URL, "TEXT": "A dog.", "similarity": 0.3}, URL, ["A dog."], {"similarity": 0.3}),
        ({"url": URL, "jpg": None, "caption": None}, URL, [""], {}),
        (
            {"image": {"bytes": JPEG, "path": None}, "filename": "a.jpg", "caption": ["A", "B"]},
            JPEG,
            ["A", "B"],
            {"filename": "a.jpg"},
        ),
        (
            {"image_url": URL, "text": "New.", "caption": "Old.", "label": 0},
            URL,
            ["New."],
            {"caption": "Old.", "label": 0},
        ),
        ({"image": "a.jpg", "text": float("nan"), "metadata": '{"lang": "en"}'}, "a.jpg", [""], {"lang": "en"}),
        ({"image": "/9j/" + "A" * 40, "caption": 7}, b"\xff\xd8\xff" + bytes(30), ["7"], {}),
    ],
)
def test_the_usual_fields(fields, source, texts, metadata):
    caption = read_caption(fields, USUAL)
    assert ([picture.source for picture in caption.pictures], caption.texts, caption.metadata) == (
        [source],
        texts,
        metadata,
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"image": "a.jpg", "caption": "A dog.", "conversations": [{"from": "human", "value": "Hi"}]},
        {"image": "a.jpg", "caption": "A dog.", "question": "Who?", "answer": "Rex."},
        {"images": ["a.jpg", None], "texts": [None, "A dog."]},
        {"image": "a.jpg", "blurb": "A dog."},
        {"text": "No image."},
    ],
)
def test_other_layouts_are_no_captions(fields):
    assert read_caption(fields, USUAL) is None


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"image": None, "caption": "A dog."}, "no_image"),
        ({"image": "a.jpg", "caption": {"en": "A dog."}}, "wrong_type"),
        ({"image": "a.jpg", "caption": "A dog.", "video": "a.mp4"}, "unsupported_field"),
    ],
)
def test_a_bad_row_keeps_its_id(fields, reason):
    with pytest.raises(BadRow) as raised:
        read_caption({"id": 3, **fields}, USUAL)
    assert (raised.value.reason, raised.value.id) == (reason, "3")
