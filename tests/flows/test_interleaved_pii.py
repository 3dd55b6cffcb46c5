import json

import pyarrow as pa
import pyarrow.parquet as pq

from tests.helpers import TEXT_ONLY, article, curate, document, photo, write_jsonl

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


def test_alt_text_and_carried_fields_are_masked_while_ids_and_references_stay(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / f"in/{PHONE}.jpg").write_bytes(photo())
    url = f"https://example.com/{PHONE}"
    fields = {"url": url, "thumbnail_url": url, "title": f"문의 {PHONE}", "time": 1700000000, "size": 1048217731}
    row = document(PHONE, article(0), [f"{PHONE}.jpg"], alts=[None, f"명함 {PHONE}"], **fields)
    (kept,) = curate(write_jsonl(tmp_path / "in/a.jsonl", [row]), tmp_path / "out").kept
    assert (kept["id"], kept["url"], kept["images"][1]) == (PHONE, url, str(tmp_path / f"in/{PHONE}.jpg"))
    assert kept["image_info"][1]["alt"] == "명함 [PHONE]"
    assert json.loads(kept["metadata"]) | {"url": url} == fields | {"title": "문의 [PHONE]"}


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
