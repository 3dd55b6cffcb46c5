import gzip
import random
import re

import numpy as np
import pytest

from jori.infra.errors import UserError
from jori.infra.settings import load_settings
from jori.schemas.interleaved import InterleavedSettings
from jori.tasks.data.text.word_list import compile_words, count_words
from jori.tasks.data.url_list import are_listed, entries_of, entry_key
from tests.helpers import TEXT_ONLY, article, curate, document, forecast, write_jsonl
from tests.plugin_runs import Pickling

URL_LIST = """# a comment
127.0.0.1 localhost
fe80::1%lo0 localhost
0.0.0.0\tads.example.com  Track.example.com # two
Casino.test
*.wild.test
||adblock.test^
10.1.2.3
도박.kr
https://www.blog.test/kim/
blog.test/도박
board.test/view.php?id=
"""
BLOCKED = """http://ads.example.com/a https://x.y.TRACK.example.com:8443 casino.test./a https://wild.test?a
https://good.test@adblock.test/ http://10.1.2.3/a http://xn--hq1bt1n.kr/ http://blog.test/kim https://m.blog.test/KIM/1
http://www.blog.test/kim?a#b http://blog.test/%EB%8F%84%EB%B0%95/1 http://board.test/view.php?id=7"""
PASSING = """http://example.com/ads.example.com http://notcasino.test http://casino.test.org http://localhost/
http://casino.test@good.test/ http://110.1.2.3 http://blog.test/kimchi http://blog.test/kim-jisoo http://blog.test/
http://board.test/view.php?page=7 http://[::1 ://"""


def test_url_lists():
    keys = np.sort(
        np.array([entry_key(entry) for line in URL_LIST.split("\n") for entry in entries_of(line)], np.uint64)
    )
    urls = [*BLOCKED.split(), *PASSING.split(), None, ""]
    assert [url for url, listed in zip(urls, are_listed(urls, keys), strict=True) if listed] == BLOCKED.split()
    assert [entries_of(line) for line in ("two words", "example.com##.ad", "@@||a.test^", "/ads/*")] == [None] * 4


@pytest.mark.parametrize(
    ("entry", "matching", "others"),
    [
        ("ass", "Ass|an ass.|ass-kicking|ass를|ＡＳＳ|a\u200bss", "class|assume|asses|ass2|éass|cl\xadass|ass\xadume"),
        ("free  money", "Free\nmoney!|free \xa0 money", "free moneybox|freemoney"),
        ("카지노", "카지노에서는|카지노였다|카지노다|VIP카지노|카지노2|카지노입니다", "카지노바|온라인카지노|카지노을"),
        (
            "도박",
            "도박을|도박하는|도박들이|도박했습니다|도박이라는|도박으로부터|도박ㅋㅋ",
            "도박장|면도박스",
        ),
        ("사", "사가|사는", "사과|사이|사람|회사|사인은"),
        ("바다이야기", "바다이야기를|바다이야기", "바다이야기꾼"),
        ("赌场", "在线赌场网站", "赌"),
        ("🖕", "a🖕b", "🖖"),
    ],
)
def test_words_match_whole(entry, matching, others):
    matching, others = matching.split("|"), others.split("|")
    counts = count_words([*matching, *others], compile_words([entry]))
    assert dict(zip([*matching, *others], counts, strict=True)) == dict.fromkeys(matching, 1) | dict.fromkeys(others, 0)


def test_words_are_counted_as_a_regular_expression_counts_them():
    rng = random.Random(0)
    for _ in range(50):
        entries = [" ".join(rng.choices(["a", "b", "ab", "ba"], k=rng.randint(1, 3))) for _ in range(4)]
        texts = ["".join(rng.choices("abAB  \n.", k=rng.randrange(60))) for _ in range(5)]
        pattern = "|".join(entry.replace(" ", r"\s+") for entry in sorted(entries, key=len, reverse=True))
        expected = [len(re.findall(rf"\b(?:{pattern})\b", text, re.IGNORECASE)) for text in texts]
        assert count_words(texts, compile_words(entries)).tolist() == expected


def test_lists_are_signals_that_are_keyed_by_their_content(tmp_path):
    rows = [
        document("plain", article(0), url="https://good.test/"),
        document("site", article(1), url="https://www.casino.test/a"),
        document("once", f"{article(2)} 카지노에 갔다."),
        document("twice", f"{article(3)} 카지노는 카지노다."),
    ]
    source, output = write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out"
    (tmp_path / "ut1/gambling").mkdir(parents=True)
    (tmp_path / "ut1/gambling/domains.gz").write_bytes(gzip.compress(b"casino.test\r\na.test\r\nnot an address\r\n"))
    (tmp_path / "ut1/gambling/usage").write_text("test")
    (words := tmp_path / "words.txt").write_text("# 도박\n카지노\n", encoding="utf-8-sig")
    settings = TEXT_ONLY, f"blocklist.urls={tmp_path / 'ut1'}", f"blocklist.words={words}"

    result = curate(source, output, *settings, runner=Pickling(2))
    by_word = ("blocklist", "blocked_words")
    assert result.reasons == {"site": ("blocklist", "blocked_url"), "once": by_word, "twice": by_word}
    assert "Left out 1 line of" in result.manifest.warnings[0]
    assert "blocklist.max_blocked_words" in (output / result.manifest.report).read_text()

    looser = *settings, "blocklist.max_blocked_words=1"
    tuned = forecast(output, result.manifest, load_settings(InterleavedSettings, None, looser))
    result = curate(source, output, *looser)
    assert (result.kept_ids, result.manifest.work.measured) == (["once", "plain"], 0)
    assert tuned.stages == result.manifest.stages
    with pytest.raises(UserError, match=r"another blocklist\.words"):
        forecast(output, result.manifest, load_settings(InterleavedSettings, None, settings[:2]))

    words.write_text("바카라\n", encoding="utf-8")
    assert curate(source, output, *looser).kept_ids == ["once", "plain", "twice"]


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "does not exist"), (b"# none\n", "0 entries"), ("도박".encode("cp949"), "UTF-8"), (b"a\0b\0", "UTF-8")],
)
def test_a_wrong_list_is_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "words.txt").write_bytes(content)
    source = write_jsonl(tmp_path / "in.jsonl", [document("a", article(0))])
    with pytest.raises(UserError, match=message):
        curate(source, tmp_path / "out", TEXT_ONLY, f"blocklist.words={tmp_path / 'words.txt'}")
