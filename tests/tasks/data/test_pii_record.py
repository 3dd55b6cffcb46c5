"""Carried fields, and what one part of a record gives away about another."""

import unicodedata

import pytest

from jori.tasks.data.pii import mask as masking
from jori.tasks.data.pii.record import mask_record

TOKENS = {kind: f"[{kind.upper()}]" for kind in masking.KINDS}


def carried(fields, text=""):
    return mask_record([text], fields, TOKENS)[1]


def nested(path, value):
    for key in reversed(path.split(".")):
        value = {key: value}
    return value


@pytest.mark.parametrize(
    ("path", "value", "expected"),
    [
        ("phone.home", 1048217733, "[PHONE]"),
        ("phone.mom", 25550182, "[PHONE]"),
        ("contact.mobile.number", 1048217733, "[PHONE]"),
        ("sellerPhoneNo", 1048217733.0, "[PHONE]"),
        ("보호자연락처", 1048217733, "[PHONE]"),
        ("account.number", "110234567890", "[ACCOUNT]"),
        ("account", "110234567890", "[ACCOUNT]"),
        ("passport.no", "548217733", "[PASSPORT]"),
        ("license_no", "111948217733", "[LICENCE]"),
        ("주민등록번호", 501103234567, "[RESIDENT]"),
        ("resident_id", 1013123456, "[RESIDENT]"),
        ("id_number", 8804121047311, "[RESIDENT]"),
        ("user_id", "010-4821-7733", "[PHONE]"),
        ("kakao_id", "01048217733", "[PHONE]"),
        ("clientIpv4", "1.2.3.4", "[IP]"),
        ("note", r"a\n010-4821-7733", r"a\n[PHONE]"),
        ("note", r"a\nminsu77@naver.com", r"a\n[EMAIL]"),
        ("raw", r'{"m":  "minsu77\u0040naver.com", "n": NaN}', '{"m":  "[EMAIL]", "n": NaN}'),
        ("raw", '{"phone": [{"id": 1}, 1048217733], "n": 1.50}', '{"phone": [{"id": 1}, "[PHONE]"], "n": 1.50}'),
        ("raw", '{"a": "a@example.com", "a": 1}', '{"a": "[EMAIL]", "a": 1}'),
        ("raw", r'["{\"tel\": 1048217733}"]', r'["{\"tel\": \"[PHONE]\"}"]'),
        ("map", [("phone", "4821-7733")], [["phone", "[PHONE]"]]),
    ],
)
def test_the_key_path_is_a_label(path, value, expected):
    assert carried(nested(path, value)) == nested(path, expected)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("hotel_id", 1048217733),
        ("hotel", 1048217733),
        ("last_contacted", 1700000001),
        ("contact_updated_at", 1712345678),
        ("phone.verifiedAt", 1712345678),
        ("post_id", 8804121047311),
        ("post_id", "01048217733"),
        ("post_id", "4532015112830366"),
        ("account.followers", 1234567891),
        ("account_id", 1234567890123),
        ("연락일시", 1712345678),
        ("file_path", "data/8804121047311.jpg"),
        ("title", unicodedata.normalize("NFD", "한글")),
        ("raw", '{ "a":"\\uac00\\n", "n": NaN, "big": 123456789012345678901234567890 }'),
        ("raw", '{"broken": '),
    ],
)
def test_other_data_stays_as_it_was(path, value):
    fields = nested(path, value)
    assert carried(fields) == carried(fields, "전화 02-345-6789") == fields


@pytest.mark.parametrize(
    ("text", "value", "expected"),
    [
        ("010-4821-7733", 1048217733, "[PHONE]"),
        ("+82-10-4821-7733", "01048217733", "[PHONE]"),
        ("880412-1047311", 1047311, "[RESIDENT]"),
        ("주민번호 앞자리 880412", 880412, "[RESIDENT]"),
        ("계좌 110234567890", "x%20110234567890", "x%20[ACCOUNT]"),
        ("IP 1.2.3.4", "1.2.3.4", "[IP]"),
    ],
)
def test_a_value_masked_in_the_text_goes_from_an_id_like_field(text, value, expected):
    assert carried({"post_id": value}) == {"post_id": value}
    assert carried({"post_id": value}, text) == {"post_id": expected}


def test_a_label_stays_within_its_field():
    fields = {"topic": "계좌", "views": "110234567890", "about": ["계좌", "110234567891"]}
    assert carried(fields, "계좌") == fields


def test_a_record_without_personal_data_is_scanned_once(monkeypatch):
    scans = []
    scan = masking.scan
    monkeypatch.setattr(masking, "scan", lambda text, is_folded: scans.append(text) or scan(text, is_folded))
    mask_record(["가나다", "a%20b &nbsp; \\n"], {"title": "글", "time": 1700000000, "tags": ["a", "b"]}, TOKENS)
    assert len(scans) == 1
