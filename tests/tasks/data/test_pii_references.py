"""Personal data in ids, URLs and file names, and the numbers there that only look like it."""

import random
import re
import uuid
from urllib.parse import quote, quote_plus

import pytest

from jori.tasks.data.pii.record import excerpt, mask_record
from jori.tasks.data.pii.references import mask_reference
from tests.tasks.data.test_pii import TOKENS

MARKED = f"""
    ⟦email:gildong@example.com⟧
    posts/⟦email:gil_dong77@naver.com⟧.html
    https://x.example/u/⟦email:gildong%40example.com⟧/posts
    https://x.example/?to=⟦email:gildong@mail.example⟧&page=2
    ⟦phone:01023456789⟧
    user_⟦phone:01023456789⟧.jpg
    img_⟦phone:010_2345_6789⟧.png
    tel:⟦phone:+82-10-2345-6789⟧
    https://x.example/?q=⟦phone:010%2D2345%2D6789⟧
    https://x.example/?to=⟦phone:%2B821023456789⟧
    shop-⟦phone:02-345-6789⟧
    https://x.example/?tel=⟦phone:0234567890⟧
    ⟦phone:０１０-２３４５-６７８９⟧
    scans/⟦resident:850315-1234567⟧.jpg
    scan_⟦resident:8503151234566⟧.jpg
    https://x.example/?rrn=⟦resident:8503151234567⟧&post=2234567890123
    https://x.example/?{quote("계좌번호")}=⟦account:110234567891⟧
    https://x.example/pay?account_no=⟦account:110234567891⟧#top
    계좌_⟦account:110-234-567891⟧.png
    여권_⟦passport:M23456789⟧.png
    https://x.example/files/주민등록증_⟦resident:8503151234567⟧.pdf
    https://x.example/{quote("주민등록등본_홍길동")}_⟦resident:8503151234567⟧.pdf
    외국인등록증_⟦foreigner:8503155234567⟧.jpg
    rrn_⟦resident:8503151234567⟧.jpg
    passport_⟦passport:M23456789⟧.jpg
    통장사본_⟦account:110234567891⟧.jpg
    https://x.example/apply?jumin1=⟦resident:850315⟧&jumin2=⟦resident:1234567⟧
    https://x.example/apply?rrn_back=⟦resident:1234567⟧&page=1234567
    https://x.example/apply?tel1=⟦phone:010⟧&tel2=⟦phone:2345⟧&tel3=⟦phone:6789⟧&page=2345
    https://x.example/u/⟦resident:850315_1234567⟧
    https://x.example/s?q=⟦resident:850315+1234567⟧
    https://x.example/s?q=⟦phone:010+2345+6789⟧
    https://x.example/s?phone=⟦phone:02+2345+6789⟧
    https://wa.me/⟦phone:821023456789⟧
    https://wa.me/⟦phone:14155550123⟧?text=hello
    https://x.example/chat/⟦phone:821023456789⟧
    tel:⟦phone:0223456789⟧
    ⟦card:4532-0151-1283-0366⟧
    ⟦ip:211.45.67.89⟧
    https://x.example/log?client_ip=⟦ip:211.45.67.89⟧
    https://map.example/?q=⟦address:{quote("서울 마포구 월드컵로 123")}⟧
    https://map.example/?q=⟦address:{quote_plus("서울 마포구 월드컵로 123")}⟧
""".split()
ORDINARY = """
    https://blog.naver.com/gildong/223456789012 https://x.example/PostView?blogId=gil&logNo=223456789012
    https://x.example/phone/1234567890 https://x.example/bank/2023123456789 https://x.example/card/4532015112830366
    http://211.45.67.89/a.jpg https://x.example/v8/4.5.103.35/notes https://medium.com/@gil.dong/a-post-1a2b3c4d5e6f
    https://unpkg.com/react@18.2.0/index.js logo@2x.png https://maps.example/@37.5665,126.978,15z
    post-1588-1234 123-45-678901 M23456789 S12345678 0212345678 000000010234 20230101-1234567 8801011234567
    frames/010/2345/6789.jpg frame_010_0001_0002.jpg 2020-02-123-4567 https://x.example/?phone_id=1234567890
    IMG_240315_1430221.jpg 850315_1234567_987654321_n.jpg 주민등록_안내_1701011234560.pdf ?q=2020+2021+2022
    https://x.example/?tel=1&fax=0 https://x.example/hotel:1234567890 ?card=12&card=34
    arxiv-2401.12345v2 10.1016/j.cell.2020.01.001 978-89-6626-123-4 CC-MAIN-20231128083443-20231128113443-00000
""".split()


@pytest.mark.parametrize("marked", MARKED)
def test_what_is_masked(marked):
    expected = re.sub(r"⟦(\w+):.*?⟧", lambda value: TOKENS[value[1]], marked)
    assert mask_reference(re.sub(r"⟦\w+:|⟧", "", marked), TOKENS) == expected == mask_reference(expected, TOKENS)


@pytest.mark.parametrize("reference", ORDINARY)
def test_what_stays(reference):
    assert mask_reference(reference, TOKENS) == reference


def test_post_ids_timestamps_and_hashes_stay():
    rng = random.Random(0)
    for _ in range(500):
        seconds = rng.randrange(10**9, 2 * 10**9)
        names = [seconds, seconds * 1000 + 7, f"{seconds}.{rng.randrange(10**6)}", f"{rng.getrandbits(160):040x}"]
        names += [uuid.UUID(int=rng.getrandbits(128)), *(rng.randrange(10**size) for size in (9, 11, 12, 16, 19))]
        for name in names:
            for reference in (str(name), f"https://x.example/blob/{name}/a_{name}.jpg?id={name}"):
                assert mask_reference(reference, TOKENS) == reference


def test_a_value_masked_in_the_text_goes_from_references():
    fields = {"page_url": "https://x.example/110234567891", "mirror_url": "https://gildong@example.com/a"}
    assert mask_record([""], fields, TOKENS)[1] == fields
    masked = mask_record(["계좌 110-234-567891, gildong@example.com"], fields, TOKENS)[1]
    assert masked == {"page_url": "https://x.example/[ACCOUNT]", "mirror_url": "https://[EMAIL]/a"}


def test_the_halves_of_a_resident_number_in_two_fields():
    fields = {"jumin1": "850315", "jumin2": 1234567, "views": 7654321}
    masked = {"jumin1": TOKENS["resident"], "jumin2": TOKENS["resident"], "views": 7654321}
    assert mask_record([""], fields, TOKENS)[1] == masked


def test_the_excerpt_of_a_short_record_is_its_masked_text():
    rng = random.Random(0)
    pieces = [
        "사진",
        "주문 123456",
        "010-2345-6789",
        "a@example.com",
        "８５０３１５-１２３４５６７",
        "1.2.3.4",
        "\n",
        "",
        "7",
    ]
    changed = 0
    for _ in range(500):
        text = rng.choice(["", " "]).join(rng.choices(pieces, k=rng.randint(1, 4)))
        masked = mask_record([text], None, TOKENS)[0][0].decode()
        assert excerpt([text], [{}, [], None], TOKENS) == masked
        changed += masked != text
    assert 100 < changed < 450
