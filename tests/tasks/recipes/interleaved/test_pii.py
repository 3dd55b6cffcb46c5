import base64
import gzip
import json
import random
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

from jori.tasks.data.images.load import load_image
from jori.tasks.data.pii import references
from jori.tasks.engine import privacy
from jori.tasks.recipes.interleaved import write
from tests.helpers import TEXT_ONLY, article, curate, document, photo, write_jsonl
from tests.tasks.data.test_image_metadata import SECRET, encoded, noise, private_exif
from tests.tasks.export.test_export import export, read_jsonl

PHONE, EMAIL, RESIDENT, ACCOUNT = "010-4821-7730", "someone@example.org", "900101-1234567", "110482771039"


def all_text_under(folder):
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        yield path.read_bytes().decode(errors="ignore")
        if path.suffix == ".parquet":
            yield str(pq.read_table(path).to_pylist())
        elif path.suffix == ".arrow":
            yield str(pa.ipc.open_stream(path.read_bytes()).read_all().to_pylist())


def test_no_masked_value_is_anywhere_under_the_output(tmp_path):
    private = f"연락처는 {PHONE}, 메일은 {EMAIL}, 주민번호는 {RESIDENT}입니다."
    nested = {
        "author": {"contact": [EMAIL], "phone": 1048217730},
        EMAIL: 1,
        "raw": json.dumps({"note": f"전화\n{PHONE}"}),
    }
    rows = [
        document("kept", f"{private} {article(0)}", ["a.jpg"], alts=[None, private], **nested),
        document("copy", f"{private} {article(0)}", ["a.jpg"]),
        document("short", private),
        document("cut-by-the-excerpt", "가" * 290 + f" {PHONE}"),
        document("labelled-far-below", f"{ACCOUNT} {'가 ' * 2000} 국민은행 계좌 {ACCOUNT}"),
        document("labelled-by-its-field", article(1), ["a.jpg"], 계좌번호=ACCOUNT, resident=9001011234567),
        {"id": "unequal", "texts": [private], "images": [None, "a.jpg"], PHONE: 1},
    ]
    source = write_jsonl(tmp_path / "in/a.jsonl", rows)
    source.write_text(source.read_text() + json.dumps(document("broken", private))[:-20] + "\n")
    (tmp_path / "in/a.jpg").write_bytes(photo())
    result = curate(source, tmp_path / "out")

    everything = "\n".join(all_text_under(tmp_path / "out"))
    assert [value for value in ("4821-7", "48217730", EMAIL, "1234567", ACCOUNT) if value in everything] == []
    assert len(result.kept) == 2 and len(result.rejected) == 6
    assert result.kept[0]["texts"][0].startswith(
        "연락처는 [PHONE], 메일은 [EMAIL], 주민번호는 [RESIDENT_NUMBER]입니다."
    )


def published(output, result):
    """Tables, report and warnings. The cache and the lineage must know the source's file names."""
    version = output / "versions" / result.manifest.version
    return "\n".join([str(result[1:]), (version / "report.html").read_text(), *result.manifest.warnings])


@pytest.fixture
def revealing(tmp_path):
    """A source with personal data in everything that names a record or a file."""
    url = f"https://example.com/apply?phone={PHONE}&rrn={RESIDENT}&page=2"
    fields = {"url": url, "author_url": f"https://example.com/u/{EMAIL}", "time": 1700000000, "size": 1048217731}
    about = [None, {"src": f"https://cdn.example.com/{PHONE}.jpg"}, None]
    rows = [
        document(EMAIL, article(0), [f"{PHONE}.jpg", f"lost/{RESIDENT}.jpg"], image_info=about, **fields),
        document(f"copy-of-{PHONE}", article(0), ["a.jpg"], url=url),
        document(f"other.{EMAIL}", article(1), ["a.jpg"], alts=[None, f"명함 {PHONE}"]),
        document(None, article(2), ["a.jpg"]),
        document(None, "짧다"),
        {"id": RESIDENT, "texts": ["가"], "images": [None, "a.jpg"]},
    ]
    lines = write_jsonl(tmp_path / "rows.jsonl", rows).read_bytes()
    (tmp_path / "in").mkdir()
    (tmp_path / f"in/{EMAIL}.jsonl.gz").write_bytes(gzip.compress(lines + b"{\n" + b" " * 99)[:-6])
    (tmp_path / "in/a.jpg").write_bytes(photo())
    (tmp_path / f"in/{PHONE}.jpg").write_bytes(photo(seed=1))
    return tmp_path / "in"


def test_ids_references_and_file_names_are_masked(revealing, tmp_path):
    result = curate(revealing, tmp_path / "out", "dedup.threshold=null")
    assert not [value for value in (PHONE, EMAIL, RESIDENT) if value in published(tmp_path / "out", result)]
    assert result.manifest.warnings[0].startswith("[EMAIL].jsonl.gz is cut short")
    first = result.kept[0]
    assert first["url"] == "https://example.com/apply?phone=[PHONE]&rrn=[RESIDENT_NUMBER]&page=2"
    carried = {"author_url": "https://example.com/u/[EMAIL]", "time": 1700000000, "size": 1048217731}
    assert json.loads(first["metadata"]) == carried and result.kept[2]["image_info"][1]["alt"] == "명함 [PHONE]"
    assert (tmp_path / "out" / first["images"][1]).read_bytes() == photo(seed=1)
    ids = [row["id"] for row in result.signals]
    assert len(set(ids)) == len(ids) >= 7 and re.fullmatch(r"copy-of-\[PHONE\]~[0-9a-f]{16}", ids[1])

    (tmp_path / "out" / first["images"][1]).unlink()
    again = curate(revealing, tmp_path / "out", "pii.tokens.email=메일", "shard_mb=0.001")
    assert [row["id"] for row in again.signals] == ids and (tmp_path / "out" / first["images"][1]).exists()
    (duplicate,) = (row for row in again.rejected if row["duplicate_of"])
    assert duplicate["duplicate_of"] in again.kept_ids
    assert curate(revealing, tmp_path / "out", "pii.tokens.email=메일", "shard_mb=0.001").manifest.work.measured == 0


def test_a_masked_id_says_nothing_about_the_value(tmp_path):
    def ids(*phones):
        rows = [document(phone, f"전화 {phone} {article(0)}", url=f"https://example.com/{phone}") for phone in phones]
        source = write_jsonl(tmp_path / f"{len(phones)}/a.jsonl", rows)
        return [row["id"] for row in curate(source, tmp_path / "-".join(phones), TEXT_ONLY).signals]

    assert ids("01048217730") == ids("01099998888")
    assert ids("01048217730", "01011112222") == ids("01099998888", "01033334444")
    assert len(set(ids("01048217730", "01011112222"))) == 2


def test_a_bare_id_is_masked_only_if_the_record_gives_it_away(tmp_path):
    rows = [
        document("8503151234567", f"{article(0)} 850315-1234567"),
        document(ACCOUNT, f"{article(1)} 계좌 {ACCOUNT}"),
        document("8503151234568", article(2)),
        document("223456789012", f"{article(3)} 글 223456789012"),
    ]
    result = curate(write_jsonl(tmp_path / "in/a.jsonl", rows), tmp_path / "out", TEXT_ONLY)
    stems = [row["id"].partition("~")[0] for row in result.kept]
    assert stems == ["[RESIDENT_NUMBER]", "[ACCOUNT]", "8503151234568", "223456789012"]


def test_an_id_that_spells_a_masked_value_another_way(tmp_path):
    texts = {
        "110234567891": ("[ACCOUNT]", "국민은행 계좌 110-234-567891"),
        "0223456789": ("[PHONE]", "전화 02-2345-6789"),
        "82223456780": ("[PHONE]", "전화 ０２-２３４５-６７８０"),
        "user_8503151234567": ("user_[RESIDENT_NUMBER]", "주민번호 850315-1234567"),
        "scan-M23456789-2": ("scan-M[PASSPORT]-2", "여권 M23456789"),
        "post_110234567892": ("post_110234567892", "계좌 110-234-567891, 주문 번호 110-234-567892"),
    }
    rows = [document(id, f"{article(n)} {text} 입니다.") for n, (id, (_, text)) in enumerate(texts.items())]
    rows.append(document("a_110234567893_7", article(8), account_no="110-234-567893"))
    result = curate(write_jsonl(tmp_path / "in/a.jsonl", rows), tmp_path / "out", TEXT_ONLY)
    stems = [row["id"].partition("~")[0] for row in result.kept]
    assert stems == [*(masked for masked, _ in texts.values()), "a_[ACCOUNT]_7"]


def test_an_export_masks_what_an_earlier_jori_left(revealing, tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(references, "_find_spans", lambda text, known: [])
        earlier.setattr(privacy, "_is_personal_file", lambda name: False)
        earlier.setattr(write, "MASKED", {})
        assert EMAIL in published(tmp_path / "out", result := curate(revealing, tmp_path / "out"))
    tables = {}
    for name in ("kept", "rejected", "signals"):
        export(tmp_path / "out", "jsonl", tmp_path / name, name)
        everything = "\n".join(all_text_under(tmp_path / name))
        assert not [value for value in (PHONE, EMAIL, RESIDENT) if value in everything]
        tables[name] = read_jsonl(tmp_path / name)
    ids = {name: {row["id"] for row in rows} for name, rows in tables.items()}
    assert ids["kept"] | ids["rejected"] == ids["signals"] and len(ids["signals"]) == len(result.signals)
    assert {row["duplicate_of"] for row in tables["rejected"]} - ids["kept"] == {None}
    assert [row["texts"] for row in tables["kept"]] == [row["texts"] for row in result.kept]


def test_stored_images_and_the_report_have_no_metadata(tmp_path):
    image = noise(random.Random(0)).resize((200, 150))
    files = [encoded(image, format, exif=private_exif(6)) for format in ("JPEG", "PNG", "WEBP", "TIFF", "AVIF")]
    row = document("a", article(0), [{"bytes": base64.b64encode(file).decode()} for file in files])
    (kept,) = curate(write_jsonl(tmp_path / "in/a.jsonl", [row]), tmp_path / "out").kept
    stored = [(tmp_path / "out" / name).read_bytes() for name in kept["images"][1:]]
    assert [load_image(file).tobytes() for file in stored] == [load_image(file).tobytes() for file in files]
    assert [Path(name).stem for name in kept["images"][1:]] == [xxhash.xxh3_128_hexdigest(file) for file in stored]
    report = next((tmp_path / "out").rglob("report.html")).read_text()
    previews = [base64.b64decode(data) for data in re.findall(r"base64,([^\"]+)", report)]
    assert previews and not any(SECRET in file for file in (*stored, *previews))


def test_a_value_found_in_one_part_of_a_record_goes_from_all_of_it(tmp_path):
    def row(id, before, after, image="a.jpg", **fields):
        return {"id": id, "texts": [before, None, after], "images": [None, image, None], **fields}

    about = [None, {"caption": ACCOUNT}, None]
    rows = [
        row(
            "a", f"{article(0)} 계좌 {ACCOUNT}", ACCOUNT, alts=[None, ACCOUNT, None], image_info=about, summary=ACCOUNT
        ),
        row("b", f"{article(1)}\n\n아래 계좌로 입금해 주세요.\n\n", f"{ACCOUNT} 김민수"),
        row("c", article(2), ACCOUNT, alts=[None, f"계좌 {ACCOUNT}", None]),
        row("rejected-field", ACCOUNT, "끝", account=ACCOUNT),
        row("rejected-label", "계좌", ACCOUNT),
    ]
    source = write_jsonl(tmp_path / "in/a.jsonl", rows)
    (tmp_path / "in/a.jpg").write_bytes(photo())
    result = curate(source, tmp_path / "out")
    assert [kept["texts"][2] for kept in result.kept] == ["[ACCOUNT]", "[ACCOUNT] 김민수", "[ACCOUNT]"]
    assert result.kept[1]["texts"][0] == rows[1]["texts"][0]
    assert [rejected["excerpt"] for rejected in result.rejected] == ["[ACCOUNT]\n\n끝", "계좌\n\n[ACCOUNT]"]
    assert ACCOUNT not in "\n".join(all_text_under(tmp_path / "out"))


def test_a_token_is_inserted_as_it_is(tmp_path):
    source = write_jsonl(tmp_path / "in/a.jsonl", [document("a", f"전화 {PHONE} {article(0)}")])
    (kept,) = curate(source, tmp_path / "out", TEXT_ONLY, r"pii.tokens.phone=<\1{전화}>").kept
    assert kept["texts"] == [rf"전화 <\1{{전화}}> {article(0)}"]
