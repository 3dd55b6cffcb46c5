"""The store of verdicts."""

import hashlib
import json
import unicodedata

import pytest

from jori.infra import storage
from jori.infra.errors import UserError
from jori.tasks.recipes.benchmark.reviews import (
    ChangedElsewhere,
    Review,
    Seen,
    read_reviews,
    save_review,
    standing,
    withdraw_review,
)

KEY, NEIGHBOUR, FAR = "ab" + "0" * 30, "ab" + "1" * 30, "c" * 32
KIM, LEE = Review("kim", True, ""), Review("lee", True, "")


def test_verdicts_come_back_by_key_and_sorted_by_reviewer(folder):
    assert read_reviews(folder) == {}
    others = [Review(name, False, "표가 틀림") for name in ("박", "zed", "amy")]
    for key, review in [(KEY, LEE), (KEY, KIM), (NEIGHBOUR, KIM), *((FAR, other) for other in others)]:
        save_review(folder, key, review)
    assert read_reviews(folder) == {KEY: [KIM, LEE], NEIGHBOUR: [KIM], FAR: others[::-1]}


def test_a_reviewer_changes_and_withdraws_only_their_own(folder):
    for key, review in [(KEY, KIM), (KEY, LEE), (NEIGHBOUR, KIM), (KEY, Review("kim", False, "no"))]:
        save_review(folder, key, review)
    assert read_reviews(folder) == {KEY: [Review("kim", False, "no"), LEE], NEIGHBOUR: [KIM]}
    withdraw_review(folder, KEY, "Kim")
    withdraw_review(folder, FAR, "kim")
    assert read_reviews(folder) == {KEY: [LEE], NEIGHBOUR: [KIM]}


@pytest.mark.parametrize(
    "spellings",
    [
        ["kim", "Kim", " kim ", "ＫＩＭ", "k\u200bim", "kim.", "K. im"],
        ["김 민수", unicodedata.normalize("NFD", "김 민수"), "김\u3000 민수"],
    ],
)
def test_spellings_of_a_name_are_one_reviewer(tmp_path, spellings):
    reviews = [Review(spelling, True, "") for spelling in spellings]
    for review in reviews:
        save_review(str(tmp_path), KEY, review)
    assert read_reviews(str(tmp_path)) == {KEY: reviews[:1]}
    assert standing(reviews) == "pending"


@pytest.mark.parametrize("name", ["", " \t", "\u200b", "a\0b", "k" * 81])
def test_a_name_must_be_one(tmp_path, name):
    with pytest.raises(UserError, match="name must be"):
        save_review(str(tmp_path), KEY, Review(name, True, ""))


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        ([], "pending"),
        ([True], "pending"),
        ([True, True], "accepted"),
        ([False], "rejected"),
        ([True, True, False], "rejected"),
    ],
)
def test_standing(verdicts, expected):
    assert standing([Review(f"person {n}", accepted, "") for n, accepted in enumerate(verdicts)]) == expected


def test_a_verdict_saved_in_the_middle_of_another_is_not_lost(folder, monkeypatch):
    swap = storage.swap

    def swap_after_a_rival(*arguments):
        monkeypatch.setattr(storage, "swap", swap)
        save_review(folder, NEIGHBOUR, KIM)
        return swap(*arguments)

    monkeypatch.setattr(storage, "swap", swap_after_a_rival)
    save_review(folder, KEY, KIM)
    assert read_reviews(folder) == {KEY: [KIM], NEIGHBOUR: [KIM]}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:40], "is damaged"),
        (lambda content: b"[]", "is damaged"),
        (lambda content: content.replace(b"true", b'"yes"'), "is damaged"),
        (lambda content: content.replace(b"kim", b"lee"), "belong in another file"),
        (lambda content: content.replace(b'"format": 1', b'"format": 2'), "newer jori"),
    ],
)
def test_a_bad_file_is_named_and_never_overwritten(folder, damage, message):
    save_review(folder, KEY, KIM)
    [file] = storage.list_files(folder)
    storage.write(file.path, damaged := damage(storage.read(file.path)))
    for use in (lambda: read_reviews(folder), lambda: save_review(folder, NEIGHBOUR, KIM)):
        with pytest.raises(UserError, match=message) as raised:
            use()
        assert file.path in str(raised.value)
    assert storage.read(file.path) == damaged


def test_other_files_among_the_reviews_are_left_alone(tmp_path):
    save_review(str(tmp_path), KEY, KIM)
    [file] = tmp_path.glob("reviews/*/*.json")
    file.with_name(f"_{FAR}.partial").write_text("{")
    file.with_name("ab copy.json").write_bytes(file.read_bytes())
    assert read_reviews(str(tmp_path)) == {KEY: [KIM]}


def test_two_spellings_that_an_earlier_release_stored_are_one_reviewer(tmp_path):
    for name, accepted in (("kim", True), ("kim.", True), ("lee", True), ("lee-", False)):
        file = {
            "format": 1,
            "reviewer": name,
            "verdicts": {KEY if "kim" in name else FAR: {"accepted": accepted, "note": ""}},
        }
        folder = hashlib.sha256(name.encode()).hexdigest()[:16]
        storage.write(f"{tmp_path}/reviews/{folder}/{next(iter(file['verdicts']))[:2]}.json", json.dumps(file).encode())
    reviews = read_reviews(str(tmp_path))
    assert [(len(reviews[key]), standing(reviews[key])) for key in (KEY, FAR)] == [(1, "pending"), (1, "rejected")]
    save_review(str(tmp_path), FAR, LEE, Seen(False, ""))
    withdraw_review(str(tmp_path), KEY, "KIM", Seen(True, ""))
    assert read_reviews(str(tmp_path)) == {FAR: [Review("lee-", True, "")]}


def test_a_verdict_replaces_only_the_one_that_was_seen(folder):
    save_review(folder, KEY, rejection := Review("kim", False, "wrong"), Seen())
    save_review(folder, KEY, rejection, Seen())  # as when an answer was lost on its way
    for change in (lambda: save_review(folder, KEY, KIM, Seen()), lambda: withdraw_review(folder, KEY, "kim.", Seen())):
        with pytest.raises(ChangedElsewhere) as refused:
            change()
        assert refused.value.stored == Seen(False, "wrong")
    assert read_reviews(folder) == {KEY: [rejection]}
