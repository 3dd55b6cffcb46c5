import contextlib
import io
import json
import os
import shutil
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.escaping import as_text
from jori.infra.runner import InProcess
from jori.schemas.conversations import CONVERSATIONS
from jori.schemas.manifest import Manifest, Stage, Table, Work
from jori.schemas.tables import DOCUMENTS
from jori.tasks.export import write
from jori.tasks.export.formats import FORMATS
from jori.tasks.export.write import prepare_export
from tests.helpers import TEXT_ONLY, article, curate, document, photo, write_jsonl

WITH_PROVENANCE = CONVERSATIONS.append(pa.field("source", pa.struct({"pages": pa.list_(pa.int32())})))


@pytest.fixture
def datasets(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hf")))
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))
    return datasets


def export(output, format, to, table="kept", runner=None):
    return write.write_export(runner or InProcess(), prepare_export(str(output), format, str(to), table))


def version(output, schema, *files, settings=None, images=None, flow="made-up"):
    """Commits a table `kept` with one file for each list of rows."""
    names = [f"versions/0123456789abcdef/kept/{number:05}.parquet" for number in range(len(files))]
    for name, rows in zip(names, files, strict=True):
        sink = io.BytesIO()
        pq.write_table(pa.Table.from_pylist(rows, schema), sink, row_group_size=70)
        storage.write(f"{output}/{name}", sink.getvalue())
    for name, content in ({"a.jpg": photo(40, 30), "b.png": photo(50, 30, "PNG")} | (images or {})).items():
        storage.write(f"{output}/{name}", content)
    rows = sum(map(len, files))
    manifest = Manifest(
        flow=flow,
        version="0123456789abcdef",
        created="2000-01-01T00:00:00+00:00",
        source=f"{output}-source",
        settings=settings or {},
        stages=[Stage(name="read", unit="rows", entered=rows + 7, rejected=7, reasons={"not_json": 7})],
        tables={"kept": Table(rows=rows, files=names)},
        work=Work(),
        report="",
    )
    storage.write(f"{output}/manifest.json", manifest.model_dump_json().encode())
    return output


def blocks(id, *places):
    images = [place if place.endswith((".jpg", ".png", ".gif")) else None for place in places]
    texts = [None if image else place for place, image in zip(places, images, strict=True)]
    return {"id": id, "texts": texts, "images": images, "image_info": [image and {"alt": image} for image in images]}


def conversation(id, *contents, images=(), **columns):
    messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(contents)]
    return {"id": id, "messages": messages, "images": list(images), **columns}


def read_jsonl(folder):
    return [json.loads(line) for file in sorted(folder.glob("data/*.jsonl")) for line in file.read_bytes().splitlines()]


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def sizes(images):
    return [image and image.size for image in images]


@pytest.fixture
def small(tmp_path):
    return version(tmp_path / "out", DOCUMENTS, [blocks("one", "before", "a.jpg", "after", "b.png")])


@pytest.fixture
def curated(tmp_path):
    """A sideways photograph, a transparent PNG, a document without images, and a rejected one."""
    source = tmp_path / "source"
    rows = [
        document("plain", article(0)),
        document("www.a/b.html", f"{article(1)} 전화는 010-2345-6789 입니다.", ["sideways.jpg", "clear.png"]),
        document("short", "짧다"),
    ]
    write_jsonl(source / "posts.jsonl", rows)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(io.BytesIO(photo(200, 100))).save(source / "sideways.jpg", exif=exif)
    Image.new("RGBA", (60, 40)).save(source / "clear.png")
    curate(source, tmp_path / "out", TEXT_ONLY, f"images.root={source}")
    return tmp_path / "out"


def export_alone(output, format, table="kept"):
    """Exports, then moves the export and deletes what it was made from."""
    export(output, format, output.parent / "to", table)
    shutil.rmtree(output)
    shutil.rmtree(output.parent / "source", ignore_errors=True)
    moved = (output.parent / "to").rename(output.parent / "moved")
    assert not [name for name, content in contents(moved).items() if os.fsencode(output.parent) in content]
    return moved


@pytest.mark.parametrize("streaming", [False, True])
def test_huggingface_loads_with_decoded_images(curated, datasets, streaming):
    plain, pictured = datasets.load_dataset(str(export_alone(curated, "huggingface")), streaming=streaming)["train"]
    assert (plain["texts"], plain["images"]) == ([article(0)], [None])
    assert sizes(pictured["images"]) == [None, (100, 200), (60, 40)]
    assert pictured["images"][2].convert("RGB").getpixel((0, 0)) == (255, 255, 255)
    assert "[PHONE]" in pictured["texts"][0]


def run_card(folder):
    """The variables that the card's code leaves."""
    with contextlib.chdir(folder):
        exec((folder / "README.md").read_text().split("```")[1], variables := {})
    return variables


@pytest.mark.parametrize("format", ["jsonl", "huggingface"])
def test_datasets_does_not_answer_with_the_previous_export_from_its_cache(tmp_path, datasets, format):
    for id in ("old", "new"):
        export(version(tmp_path / "out", DOCUMENTS, [blocks(id, "text")]), format, tmp_path / "to")
        assert run_card(tmp_path / "to")["rows"][0]["id"] == id


def test_webdataset_loads_as_its_card_says(curated):
    last = run_card(export_alone(curated, "webdataset"))
    assert (last["row"]["id"], last["row"]["images"]) == ("www.a/b.html", [None, "0.jpg", "1.png"])
    assert sizes(last["images"]) == [None, (100, 200), (60, 40)]


def test_jsonl_is_input_for_another_run_which_cannot_export_over_it(curated, tmp_path):
    folder = export_alone(curated, "jsonl")
    again = curate(folder, tmp_path / "again", TEXT_ONLY)
    assert [row["texts"] for row in again.kept] == [row["texts"] for row in read_jsonl(folder)]
    assert [info and info["width"] for info in again.kept[1]["image_info"]] == [None, 100, 60]
    with pytest.raises(UserError, match="source"):
        export(tmp_path / "again", "jsonl", folder)


@pytest.mark.parametrize("format", ["jsonl", "huggingface"])
@pytest.mark.parametrize(("table", "rows"), [("rejected", 1), ("signals", 3)])
def test_other_tables_are_plain_rows(curated, tmp_path, datasets, format, table, rows):
    assert export(curated, format, tmp_path / "to", table) == (rows, 0, 1, [])
    assert datasets.load_dataset(str(tmp_path / "to"))["train"][-1]["id"] == "short"
    with pytest.raises(UserError, match="jsonl or huggingface"):
        prepare_export(str(curated), "ms-swift", str(tmp_path / "to"), table)


@pytest.mark.parametrize("format", ["jsonl", "huggingface", "ms-swift"])
def test_conversations_keep_columns_that_start_empty(tmp_path, datasets, monkeypatch, format):
    monkeypatch.setattr(write, "SHARD_BYTES", 1000)
    pictured = conversation("2", "<image><image>?", "둘", images=["a.jpg", "b.png"], source={"pages": [3]})
    output = version(tmp_path / "out", WITH_PROVENANCE, [conversation("1", "안녕", "네")], [pictured])
    folder = export_alone(output, format)
    first, second = datasets.load_dataset(str(folder))["train"]
    assert len(list(folder.glob("data/*"))) == 2
    assert (first["images"], second["messages"], second["source"]) == ([], pictured["messages"], {"pages": [3]})
    images = second["images"] if format == "huggingface" else [Image.open(folder / name) for name in second["images"]]
    assert sizes(images) == [(40, 30), (50, 30)]


def test_documents_for_trainers(tmp_path):
    output = version(tmp_path / "out", DOCUMENTS, [blocks("1", "a <image>", "a.jpg", "b.png", "<video>", "a.jpg")])
    turns = {}
    for format in ("ms-swift", "llama-factory"):
        export(output, format, tmp_path / format)
        (row,) = read_jsonl(tmp_path / format)
        assert [Image.open(tmp_path / format / name).width for name in row["images"]] == [40, 50, 40]
        turns[format] = [(message["role"], message["content"]) for message in row["messages"]]
    assert turns["ms-swift"] == [("assistant", "a < image>\n<image><image>\n<video>\n<image>")]
    assert turns["llama-factory"] == [
        *[("user", ""), ("assistant", "a < image>")],
        *[("user", "<image><image>"), ("assistant", "< video>")],
        *[("user", "<image>"), ("assistant", "")],
    ]


def test_placeholders_stay_text():
    for mark in "<image> <audio> <img> </img> <|image_pad|> <|vision_start|> <|im_end|> {{image}} [IMG]".split():
        assert mark not in as_text(f"가{mark[0]}{mark}{mark}나")
    ordinary = '<think>a < b</think> <img src="x"> <division> <|box_start|>(1,2)<|box_end|>'
    assert as_text(ordinary) == ordinary


def test_llama_factory_loads_when_only_later_rows_have_images(tmp_path, datasets, monkeypatch):
    monkeypatch.setattr(write, "SHARD_BYTES", 1000)
    export(
        version(tmp_path / "out", DOCUMENTS, [blocks("1", "a"), blocks("2", "a.jpg", "b")]),
        "llama-factory",
        tmp_path / "to",
    )
    entry = json.loads((tmp_path / "to/dataset_info.json").read_text())["jori"]
    # As its loader does: every file of the folder, with the builder that the extension names.
    files = sorted((tmp_path / "to" / entry["file_name"]).iterdir())
    builder = {".jsonl": "json", ".parquet": "parquet"}[files[0].suffix]
    first, second = datasets.load_dataset(builder, data_files=list(map(str, files)))["train"]
    assert (len(files), first["images"]) == (2, [])
    assert (tmp_path / "to" / second[entry["columns"]["images"]][0]).is_file()
    assert second[entry["columns"]["messages"]][0][entry["tags"]["role_tag"]] == entry["tags"]["user_tag"]


def test_rows_that_would_stop_a_trainer_are_counted(tmp_path):
    rows = [
        conversation("good", "<image> <audio>", "yes", images=["a.jpg"]),
        conversation("marks", "<image> <image>", "yes", images=["a.jpg"]),
        conversation("unanswered", "<image>", images=["a.jpg"]),
    ]
    result = export(version(tmp_path / "out", CONVERSATIONS, rows), "llama-factory", tmp_path / "to")
    assert [row["messages"][0]["content"] for row in read_jsonl(tmp_path / "to")] == ["<image> < audio>"]
    assert "'marks'" in result.warnings[0] and "'unanswered'" in result.warnings[1]
    with pytest.raises(UserError, match="No row"):
        export(version(tmp_path / "out", CONVERSATIONS, rows[1:]), "llama-factory", tmp_path / "to")


def test_an_undecodable_image_costs_its_place_or_its_conversation(tmp_path):
    cut = {"cut.jpg": photo()[:900]}
    output = version(tmp_path / "out", DOCUMENTS, [blocks("1", "a", "cut.jpg", "b", "b.png")], images=cut)
    result = export(output, "jsonl", tmp_path / "to")
    (row,) = read_jsonl(tmp_path / "to")
    assert (row["texts"][0].split(), row["texts"][1:], row["image_info"][1]["alt"]) == (["a", "b"], [None], "b.png")
    assert result == (1, 1, 1, [f"Left out images that cannot be decoded: 1, such as {output}/cut.jpg."])
    assert str(tmp_path) not in (tmp_path / "to/README.md").read_text()

    rows = [conversation(name, "<image>", "yes", images=[name]) for name in ("cut.jpg", "a.jpg")]
    assert export(version(output, CONVERSATIONS, rows), "jsonl", tmp_path / "to").rows == 1
    assert [row["id"] for row in read_jsonl(tmp_path / "to")] == ["a.jpg"]


def test_a_missing_image_fails_and_spares_the_previous_export(small, tmp_path):
    export(small, "jsonl", tmp_path / "to")
    before = contents(tmp_path / "to")
    (small / "b.png").unlink()
    with pytest.raises(UserError, match=r"out/b\.png is gone"):
        export(small, "jsonl", tmp_path / "to")
    assert contents(tmp_path / "to") == before


class Repeating(InProcess):
    def map(self, label, function, *arguments):
        super().map(label, function, *(values[::-1] for values in arguments))
        return super().map(label, function, *arguments)


@pytest.mark.parametrize("format", FORMATS)
def test_files_are_bounded_and_the_same_whatever_the_workers(tmp_path, monkeypatch, format):
    monkeypatch.setattr(write, "SHARD_BYTES", 60_000)
    rows = [blocks(str(number), "text", "a.jpg") for number in range(200)]
    output = version(tmp_path / "out", DOCUMENTS, rows[:160], *([row] for row in rows[160:]))
    result = export(output, format, tmp_path / "one")
    assert (result.rows, result.images) == (200, 200) and 4 <= result.files <= 8
    assert export(output, format, tmp_path / "many", runner=Repeating(7)) == result
    assert contents(tmp_path / "one") == contents(tmp_path / "many")
    if format == "jsonl":
        assert [row["id"] for row in read_jsonl(tmp_path / "one")] == [row["id"] for row in rows]


def test_images_that_grow_when_cleaned_do_not_swell_a_shard(tmp_path, monkeypatch):
    sideways = Image.Exif()
    sideways[0x0112] = 6
    Image.open(io.BytesIO(photo())).save(tiny := io.BytesIO(), "JPEG", quality=5, exif=sideways)
    monkeypatch.setattr(write, "SHARD_BYTES", 200_000)
    rows = [blocks(str(number), "text", "tiny.jpg") for number in range(30)]
    export(
        version(tmp_path / "out", DOCUMENTS, rows, images={"tiny.jpg": tiny.getvalue()}), "webdataset", tmp_path / "to"
    )
    keys = []
    for shard in (tmp_path / "to/data").iterdir():
        assert shard.stat().st_size < 300_000
        with tarfile.open(shard) as tar:
            keys += [name.partition(".")[0] for name in tar.getnames()]
    assert (len(keys), len(set(keys))) == (60, 30)


def test_another_export_leaves_nothing_stale(small, tmp_path):
    export(small, "llama-factory", tmp_path / "to")
    for folder in ("to", "fresh"):
        storage.write(f"{tmp_path}/{folder}/.gitattributes", b"mine")
        export(small, "huggingface", tmp_path / folder)
    assert contents(tmp_path / "to") == contents(tmp_path / "fresh")
    assert (tmp_path / "to/.gitattributes").read_bytes() == b"mine"


def test_s3_gets_the_same_files(small, tmp_path, bucket):
    remote = version(f"{bucket}/out", DOCUMENTS, [blocks("one", "before", "a.jpg", "after", "b.png")])
    for format in ("jsonl", "webdataset"):
        assert export(remote, format, f"{bucket}/to") == export(small, format, tmp_path / "to")
        files = {file.path.removeprefix(f"{bucket}/to/") for file in storage.list_files(f"{bucket}/to")}
        assert {name: storage.read(f"{bucket}/to/{name}") for name in {*files, ".jori-export"}} == contents(
            tmp_path / "to"
        )
    assert not storage.list_files(f"{bucket}/to/.jori-unfinished")


@pytest.mark.parametrize("exported_before", [False, True])
@pytest.mark.parametrize("name", ["notes.txt", "images/mine.jpg", "dataset_info.json", "data/train-00000-of-00001.tar"])
def test_other_files_are_never_touched(small, tmp_path, exported_before, name):
    if exported_before:
        export(small, "jsonl", tmp_path / "to")
    storage.write(f"{tmp_path}/to/{name}", b"mine")
    before = contents(tmp_path / "to")
    with pytest.raises(UserError, match=name):
        export(small, "webdataset", tmp_path / "to")
    assert contents(tmp_path / "to") == before


def test_an_export_that_holds_the_tables_images_is_not_replaced(small, tmp_path):
    export(small, "jsonl", tmp_path / "to")
    image = next((tmp_path / "to").rglob("*.jpg"))
    with pytest.raises(UserError, match="reads its image"):
        export(version(tmp_path / "other", DOCUMENTS, [blocks("1", "a", str(image))]), "jsonl", tmp_path / "to")
    assert image.exists()


@pytest.mark.parametrize(
    ("output", "format", "to", "table", "message"),
    [
        ("nothing", "jsonl", "to", "kept", "no finished jori run"),
        ("empty", "jsonl", "to", "kept", "no rows"),
        ("out", "csv", "to", "kept", "Choose one of: jsonl"),
        ("out", "jsonl", "to", "pages", "It has: kept"),
        ("out", "jsonl", "out", "kept", "run's output"),
        ("out", "jsonl", "link", "kept", "run's output"),
        ("out", "jsonl", "", "kept", "run's output"),
        ("out", "jsonl", "out/cache/new", "kept", "jori manages"),
        ("out", "jsonl", "out/a.jpg/new", "kept", "not a folder"),
    ],
)
def test_mistakes_are_refused_up_front(small, tmp_path, output, format, to, table, message):
    (tmp_path / "link").symlink_to(small)
    version(tmp_path / "empty", DOCUMENTS, [])
    with pytest.raises(UserError, match=message):
        prepare_export(str(tmp_path / output), format, str(tmp_path / to), table)


def test_check_gives_the_tables_size_and_writes_nothing(small, tmp_path):
    file = next(small.rglob("*.parquet"))
    assert prepare_export(str(small), "jsonl", f"{small}2", "kept").size == file.stat().st_size
    assert not Path(f"{small}2").exists()
    file.write_bytes(b"not parquet")
    with pytest.raises(UserError, match="damaged"):
        prepare_export(str(small), "jsonl", f"{small}2", "kept")


def test_the_card(tmp_path):
    settings = {"images": {"root": "private/photos"}, "model": "/private/model", "pii": {"phone": "\n```\n<b>"}}
    export(version(tmp_path / "out", DOCUMENTS, [blocks("1", "a")], settings=settings), "jsonl", tmp_path / "to")
    card = (tmp_path / "to/README.md").read_text()
    assert "0123456789abcdef" in card and "| read | rows | 8 | 7 | not_json 7 |" in card
    assert "private" not in card
    assert json.loads(card.split("\n```json\n")[1].split("\n```\n")[0])["pii"] == settings["pii"]
