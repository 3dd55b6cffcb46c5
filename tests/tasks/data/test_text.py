import random
import re
from collections import Counter

import fasttext
import numpy as np
import pytest
from datasketch import MinHash

from jori.schemas.interleaved import InterleavedSettings
from jori.tasks.data.dedup import minhash
from jori.tasks.data.text.fasttext_file import MODEL_PATH
from jori.tasks.data.text.language import score_language
from jori.tasks.data.text.tokens import pack, scan
from jori.tasks.recipes.interleaved.measure import measure_texts, measuring
from tests.helpers import article

HOW = measuring(InterleavedSettings())
ODD_PIECES = [
    *'가 합니다 했 봤자 해 봐 들 은 a Zé 1 . ... # @ :// , " 😀 ㅋ 漢 \0 - • … ß'.split(" "),
    " ",
    "\n",
    "\t",
    "\n\n",
]


def signals(text):
    return {name: values[0] for name, values in measure_texts([text], HOW).items()}


def odd_texts(seed, count=300):
    rng = random.Random(seed)
    return ["".join(rng.choices(ODD_PIECES, k=rng.randrange(60))) for _ in range(count)]


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("개발자들에게는", "개발자 들 에게 는"),
        ("사용하였다", "사용 하 였 다"),
        ("사용합니다.", "사용 합 합니다 ."),
        ("만들어보자", "만들 어 보 보자"),
        ("React를 위한", "React 를 위한 한"),
        ("그리고 모든 것이다", "그리고 모든 것 이 다"),
        ("node.js 1.2.3 2024-01-15", "node.js 1.2.3 2024-01-15"),
        ('"https://example.com/a?b=1"에서', '" https://example.com/a?b=1 " 에서'),
        ("x === f(y);", "x === f ( y ) ;"),
        ("1. (가) #12 (주식)", "1. (가) #12 ( 주식 )"),
    ],
)
def test_particles_and_endings_are_split_off(text, tokens):
    assert scan(pack([text])).lengths.tolist() == [len(token) for token in tokens.split()]


def test_a_stem_is_the_same_token_whatever_follows_it():
    scanned = scan(pack(["학교에서", "학교를", "학교", "학생"]))
    stems = scanned.hashes[scanned.token_offsets[:-1]]
    assert stems[0] == stems[1] == stems[2] != stems[3]


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("비가 왔다. 우산을 폈다! 좋았나요? 네", 4),
        ("오늘은 날씨가 좋았어요 산책을 했습니다 꽃이 피었다 내일 또 가야지", 4),
        ("어제보다 날마다 바다 위에서 3.5배 빠른 node.js 서버", 1),
        ('그가 "좋다." 하고\n말했다\n\n---', 3),
    ],
)
def test_a_sentence_may_end_without_a_full_stop(text, count):
    assert signals(text)["sentences"] == count


def repeated(items):
    seen, again = set(), []
    for item in items:
        again += [item] * (item in seen)
        seen.add(item)
    return len(again), sum(map(len, again))


def plain_gopher(text):
    """The published rules, on a text whose tokens are its space-separated words."""
    words, expected = text.split(), {}
    for name, parts in {"paragraph": re.split("\n{2,}", text), "line": re.split("\n+", text)}.items():
        count, chars = repeated(parts)
        expected |= {f"duplicate_{name}s": count / len(parts), f"duplicate_{name}_chars": chars / len(text)}
    for n in (2, 3, 4):
        grams = Counter(" ".join(words[i : i + n]) for i in range(len(words) - n + 1))
        expected[f"top_{n}gram"] = sum(len(gram) * count for gram, count in grams.most_common(1)) / len(text)
    for n in range(5, 11):
        seen, chars, place = set(), 0, 0
        while place + n <= len(words):
            gram = tuple(words[place : place + n])
            chars, place = (chars + len("".join(gram)), place + n) if gram in seen else (chars, place + 1)
            seen.add(gram)
        expected[f"duplicate_{n}grams"] = chars / len(text)
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    return expected | {
        "words": sum(word not in ("-", "...", "#") for word in words),
        "alphabetic_share": sum(word.isalpha() for word in words) / len(words),
        "hash_marks": text.count("#") / len(words),
        "ellipses": text.count("...") / len(words),
        "bullet_lines": sum(line.startswith("-") for line in lines) / len(text.split("\n")),
        "ellipsis_lines": sum(line.endswith("...") for line in lines) / len(text.split("\n")),
        "short_lines": sum(len(line) <= 15 for line in lines) / len(lines),
        "repeated_chars": repeated(lines)[1] / sum(map(len, lines)),
        "line_breaks": text.count("\n") / len(words),
    }


def test_signals_equal_a_plain_reading_of_the_published_rules():
    rng, texts = random.Random(0), []
    for _ in range(300):
        words = rng.sample(["a", "bb", "ccc", "강물", "42", "-", "...", "#"], rng.randint(1, 8))
        lines = [" " * rng.randrange(2) + " ".join(rng.choices(words, k=rng.randint(1, 9))) for _ in range(6)]
        chosen = rng.choices(lines, k=rng.randint(1, 25))
        texts.append("".join(line + "\n" * rng.randint(1, 3) for line in chosen).strip())
    measured = measure_texts(texts, HOW)
    for index, text in enumerate(texts):
        expected = plain_gopher(text)
        assert {name: measured[name][index] for name in expected} == pytest.approx(expected), text


def test_a_text_measures_the_same_in_any_batch():
    texts = ["", "lorem", "ipsum", *odd_texts(1), "Lorem  Ipsum"]
    together = measure_texts(texts, HOW)
    assert together["lorem_ipsum"].tolist() == [0] * (len(texts) - 1) + [1]
    for index, text in enumerate(texts):
        for name, value in signals(text).items():
            assert np.all(np.isfinite(value)) and np.array_equal(value, together[name][index]), (name, text)


@pytest.mark.parametrize("language", ["ko", "en", "ja", "de"])
def test_language_scores_are_those_of_fasttext(language):
    model = fasttext.load_model(str(MODEL_PATH))
    texts = [article(0), "The rice is ready.", "これは日本語です。", "Grüße aus Köln", "", *odd_texts(2)]
    predictions = (dict(zip(*model.predict(text.replace("\n", " "), k=-1), strict=True)) for text in texts)
    expected = [prediction.get(f"__label__{language}", 0) for prediction in predictions]
    assert score_language(pack(texts), language) == pytest.approx(expected, abs=2e-4)


def test_signatures_are_those_of_datasketch():
    scanned = scan(pack([article(1), "짧은 글", *odd_texts(3, 20)]))
    shingles, offsets = minhash.shingles(scanned.folded, scanned.flags, scanned.token_offsets)
    for index, signature in enumerate(minhash.sign(scanned)):
        oracle = MinHash(hashfunc=int)
        oracle.update_batch(shingles[offsets[index] : offsets[index + 1]].tolist())
        assert np.array_equal(signature, oracle.hashvalues)


def test_case_spacing_and_punctuation_do_not_change_a_signature():
    texts = [
        "The rice, 쌀을 씻는다. And so on",
        "the RICE\n쌀을  씻는다! and so on",
        "The rice, 콩을 씻는다. And so on",
    ]
    first, same, other = minhash.sign(scan(pack(texts)))
    assert np.array_equal(first, same) and not np.array_equal(first, other)
