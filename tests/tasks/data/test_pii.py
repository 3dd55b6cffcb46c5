"""What holds for any text: span offsets, idempotence, repeats, linear work, and recall on the shared data."""

import gzip
import ipaddress
import json
import random
import re
import unicodedata
from collections import Counter
from itertools import pairwise

import pytest

from jori.tasks.data.pii import mask as masking
from jori.tasks.data.pii.mask import KINDS, Span, find_spans, mask

TOKENS = {kind: f"[{kind.upper()}]" for kind in KINDS}
FRAGMENTS = (
    *("010-2345-6789", "02-345-6789", "０１０－２３４５－６７８９", "공일공 이삼사오 육칠팔구", "1588-1234"),
    *("850315-1234567", "900101-5******", "gil@example.com", "5310 2847 9921 3304", "110234567891", "M23456789"),
    *("11-23-456789-01", "211.45.67.89", "1.2.3.4", "서울 중구 가람로 12", "301호", "한빛아파트", "1700000000"),
    *("계좌", "카드", "여권", "전화", "버전", "주소:", "IP", "입니다", "7", "2024", "a", "@", "😀"),
)
JOINERS = ("", " ", " ", " ", ", ", "\n", "-", ".", "–", "\u00a0", "\u200b", "/", "(", ")", "*")


def masked(text, tokens=TOKENS):
    return mask(text.encode(), tokens)[0].decode()


def jumbles(count):
    chance = random.Random(0)
    for _ in range(count):
        size = chance.randint(1, 8)
        yield "".join(chance.choice(FRAGMENTS) + chance.choice(JOINERS) for _ in range(size)).encode()


def test_spans_are_byte_offsets_in_the_original_text():
    text = "폰　０１０–2345–6789, 메일 gil@example.com".encode()
    assert find_spans(text) == [Span(6, 29, "phone"), Span(38, 53, "email")]


def test_spans_are_sorted_apart_and_on_character_boundaries():
    seen = set()
    for text in jumbles(2000):
        spans = find_spans(text)
        assert all(left.end <= right.start for left, right in pairwise(spans)), text.decode()
        assert all(text[start:end].decode() for start, end, _ in spans)
        seen.update(span.kind for span in spans)
    assert seen == set(KINDS)


@pytest.mark.parametrize("tokens", [TOKENS, dict.fromkeys(KINDS, ""), dict.fromkeys(KINDS, "<계좌번호>")])
def test_masking_twice_changes_nothing(tokens):
    for text in jumbles(2000):
        once, _ = mask(text, tokens)
        assert mask(once, tokens) == (once, []), text.decode()


@pytest.mark.parametrize("token", [r"\1\g<0>", "가림", "010-0000-0000", ""])
def test_a_token_is_inserted_literally(token):
    assert mask(b"call 010-2345-6789 now", {"phone": token}) == (f"call {token} now".encode(), ["phone"])


@pytest.mark.parametrize(
    ("labelled", "elsewhere", "expected"),
    [
        ("계좌 110234567891", "ref_110234567891x", "ref_[ACCOUNT]x"),
        ("계좌 123-45-67890", "1234567890", "[ACCOUNT]"),
        ("계좌 110234567891", "7 110 234 567891 8", "7 [ACCOUNT] 8"),
        ("여권 EH2345678", "EH2345678", "[PASSPORT]"),
        ("여권 EH2345678", "scan_EH2345678.png", "scan_[PASSPORT].png"),
        ("IP 1.2.3.4", "1.2.3.4", "[IP]"),
        ("gil@example.com", "ssh gil@example.com", "ssh [EMAIL]"),
        ("주소: 가람로 12", "가람로 12에서", "[ADDRESS]에서"),
        ("주소: 가람로 12, 한빛빌라", "가람로 12에서", "[ADDRESS]에서"),
        ("서울 중구 가람로 12", "가람로 12에서, 가람로 123에서", "[ADDRESS]에서, 가람로 123에서"),
    ],
)
def test_a_value_masked_once_is_masked_everywhere(labelled, elsewhere, expected):
    assert masked(elsewhere) == elsewhere
    first, _, last = masked(f"{elsewhere}\n\n{labelled}\n\n{elsewhere}").split("\n\n")
    assert first == last == expected


def test_a_longer_number_is_not_a_repeat():
    assert masked("계좌 110234567891\n\n91102345678912") == "계좌 [ACCOUNT]\n\n91102345678912"


def test_the_nearest_label_decides():
    assert masked("계좌 안내, 주문번호 110234567891") == "계좌 안내, 주문번호 110234567891"
    assert masked("주문번호 안내, 계좌 110234567891") == "주문번호 안내, 계좌 [ACCOUNT]"


def test_invalid_utf8_is_passed_through():
    assert mask(b"\xff\xea 010-2345-6789 \xb0", TOKENS) == (b"\xff\xea [PHONE] \xb0", ["phone"])


@pytest.mark.parametrize("filler", ["a.", "1", "1.", "1-", "@a.", "가", "서울 ", "😀", "공"])
def test_long_runs_hide_nothing(filler):
    text = filler * 100_000 + " user@example.com"
    assert masked(text) == filler * 100_000 + " [EMAIL]"


@pytest.mark.parametrize("unit", ["계좌 {:012} ", "u{}@example.com ", "1234 ", "서울 중구 가람로 {} ", "１{} "])
def test_the_bytes_searched_grow_linearly(unit, monkeypatch):
    regexp = type(masking.compiled("a"))
    original = regexp._match
    searched = 0

    def counting(self, anchor, text, pos=None, endpos=None):
        nonlocal searched
        position = pos or 0
        for match in original(self, anchor, text, pos, endpos):
            searched += match.end() - position
            position = match.end()
            yield match
        searched += min(len(text), endpos or len(text)) - position

    monkeypatch.setattr(regexp, "_match", counting)
    totals = []
    for count in (200, 800):
        searched = 0
        mask("".join(unit.format(1001 + index) for index in range(count)).encode(), TOKENS)
        totals.append(searched)
    assert 0 < totals[1] < 5 * totals[0]


KIND_OF_TYPE = {
    **{"RRN": "resident", "FRN": "foreigner", "DRIVER_LICENSE": "licence"},
    **{kind.upper(): kind for kind in ("phone", "email", "card", "account", "passport", "ip", "address")},
}


def is_private(address):
    networks = ("10.0.0.0/8", "127.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16")
    return any(ipaddress.ip_address(address) in ipaddress.ip_network(network) for network in networks)


def test_recall_on_korean_documents(shared):
    labelled, covered = Counter(), Counter()
    for line in (shared / "data/pii/korean.jsonl").read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        text = row["text"].encode()
        hidden = {offset for start, end, _ in find_spans(text) for offset in range(start, end)}
        for item in row["pii"]:
            kind = KIND_OF_TYPE.get(item["type"])
            if kind is None or (kind == "ip" and is_private(item["text"])):
                continue
            # Some labels take in the bank's name, which stays.
            value = re.sub(r"^\D+", "", item["text"]) if kind == "account" else item["text"]
            places = [match.span() for match in re.finditer(re.escape(value.encode()), text)]
            labelled[kind] += 1
            covered[kind] += bool(places) and all(hidden.issuperset(range(*place)) for place in places)
    print({kind: f"{covered[kind]}/{labelled[kind]}" for kind in KINDS})
    for kind in KINDS:
        assert covered[kind] / labelled[kind] >= (0.95 if kind == "address" else 0.99), kind


def test_release_notes_keep_their_versions_and_commits(shared):
    kinds = Counter()
    with gzip.open(shared / "data/interleaved/nodejs_ko.jsonl.gz", "rt", encoding="utf-8") as lines:
        for line in lines:
            for text in filter(None, json.loads(line)["texts"]):
                kinds.update(span.kind for span in find_spans(unicodedata.normalize("NFC", text).encode()))
    # A press release gives one telephone number.
    assert kinds.keys() == {"email", "phone"}
    assert kinds["phone"] == 1
