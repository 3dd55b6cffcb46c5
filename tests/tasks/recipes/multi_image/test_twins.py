"""What makes a twin unanswerable and consistent, and keeps its original true."""

import ast
import json
import random
import re
from collections import Counter
from pathlib import Path

import pytest
from PIL import Image

from tests.multi_image_runs import (
    ANIMALS,
    METHODS,
    NONE,
    chat,
    mixed_rows,
    only,
    options_of,
    picked,
    quiz,
    run_twins,
    said,
    twins_of,
    write_source,
)


@pytest.fixture
def run(tmp_path):
    def run_rows(rows, *assignments):
        return run_twins(write_source(tmp_path / "in", rows), tmp_path / "out", "share=1", *assignments)

    return run_rows


def names(row):
    return [Path(image).stem for image in row["images"]]


def many(make, *arguments, count=30, **fields):
    return [make(f"q{number}", *arguments, **fields) for number in range(count)]


@pytest.mark.parametrize(
    ("question", "expected", "left", "missing"),
    [
        (
            "<image><image><image>What is in the third image?",
            "<image><image>What is in the third image?",
            "12",
            "third",
        ),
        (
            "<image><image><image>What is in the second image?",
            "<image><image>What is in the third image?",
            "13",
            "third",
        ),
        (
            "<image><image><image>첫 번째 사진을 설명해 줘.",
            "<image><image>세 번째 사진을 설명해 줘.",
            "23",
            "세 번째|2장",
        ),
        (
            "Image A: <image>\nImage B: <image>\nImage C: <image>\nDescribe Image A.",
            "Image A: <image>\nImage B: <image>\nDescribe Image C.",
            "23",
            "mage C",
        ),
        ("<image><image><image>사진 2를 설명해 줘.", "<image><image>사진 3을 설명해 줘.", "13", "이미지 3"),
        (
            "(image 1: <image>) (image 2: <image>) (image 3: <image>) Describe image 1.",
            "(image 1: <image>) (image 2: <image>) Describe image 3.",
            "23",
            "mage 3",
        ),
        ("<image><image>\nIs it in <image> too?", "<image><image>\nIs it in image 3 too?", "12", "mage 3"),
    ],
)
def test_a_removed_image_is_the_one_that_its_references_no_longer_find(run, question, expected, left, missing):
    twin = twins_of(run([chat("a", question, "A boat.", images=3)], *only("remove_image")))["a"]
    assert said(twin)[0] == expected and names(twin) == [f"a-{number}" for number in left]
    assert re.search(missing, said(twin)[1])


def test_other_references_follow_their_pictures_after_a_removal(run):
    rows = []
    for number in range(60):
        rng = random.Random(number)
        count = rng.randint(2, 6)
        one, other = rng.sample(range(1, count + 1), 2)
        question = "<image>" * count + f"Is image {one} older than image {other}?"
        rows.append(chat(f"q{number}", question, f"{one} {other}", images=count))
    twins = twins_of(run(rows, *only("remove_image")))
    for row in rows:
        twin = twins[row["id"]]
        shown = [*names(twin), f"{row['id']}-{twin['changed_image']}"]
        meant = [f"{row['id']}-{number}" for number in row["conversations"][1]["value"].split()]
        assert [shown[int(number) - 1] for number in re.findall(r"image (\d)", said(twin)[0])] == meant
        assert shown[-1] in meant and len(shown) == len(row["images"]) == said(twin)[0].count("<image>") + 1


@pytest.mark.parametrize(
    ("question", "method"),
    [
        ("What do these have in common?", "replace_image"),
        ("What do these have in common?", "remove_image"),
        ("Describe the second image.", "replace_image"),
        ("Is the dog in the second image?", "replace_image"),
        ("Does the dog appear in image 2?", "replace_image"),
        ("두 번째 사진에서 강아지가 보이나요?", "replace_image"),
        ("Is there a dog in the first image or the second image?", "remove_image"),
        ("Which image is darker than image 1? Answer 2 or 3.", "remove_image"),
        ("What is the dog in the last photo doing?", "remove_image"),
        ("Is image 1 older than the third one?", "remove_image"),
        ("Who is the man in the second to last image?", "replace_image"),
        ("Who is the man in image 0 and the dog in image 1?", "replace_image"),
        ("图片 image 2 里的猫是什么颜色的呢？", "remove_image"),
    ],
)
def test_no_image_twin_is_made_in_doubt(run, question, method):
    result = run([chat("a", "<image>" * 3 + question, "So.", images=3), *mixed_rows(4)], *only(method))
    assert "a" not in twins_of(result) and result.reasons["a#twin"][0] == "twin" and "a" in result.kept_ids


@pytest.mark.parametrize(
    ("question", "methods"),
    [
        ("<image><image>Ignore the first image. What is the dog in image 2 doing?", METHODS[:2]),
        ("<image><image>첫 번째 사진은 무시하고 두 번째 사진의 강아지 품종을 알려줘", METHODS[:2]),
        ("Here is image 1: <image> And here is image 2: <image> What is the dog in image 2 doing?", METHODS[:1]),
        ("첫 번째 사진입니다. <image>\n두 번째 사진입니다. <image>\n두 번째 사진의 강아지는 뭘 하나요?", METHODS[:1]),
        ("<image> (Image 1)\n<image> (Image 2)\nWhat is the dog in Image 2 doing?", METHODS[:1]),
        ("Before: <image>\nAfter: <image>\nWhat is the dog in image 2 doing?", METHODS[:1]),
    ],
)
def test_an_image_that_is_only_captioned_or_set_aside_is_not_needed(run, question, methods):
    twins = twins_of(run(many(chat, question, "So.", count=16))).values()
    assert {(twin["method"], twin["changed_image"]) for twin in twins} == {(method, 2) for method in methods}


def test_a_mark_that_becomes_words_gets_the_particle_that_fits(run):
    twins = twins_of(run(many(chat, "<image>과 <image>의 차이는 무엇인가요?", "색.", count=12), *only("remove_image")))
    assert {said(twin)[0].partition("의 ")[0] for twin in twins.values()} == {
        "<image>과 이미지 2",
        "이미지 2와 <image>",
    }


def test_a_twin_of_a_later_turn_spaces_its_marks_as_the_source_does(run):
    turns = "<image> <image> Hello.", "Hello.", "What color is the car in image 2?", "Red."
    twins = twins_of(run(many(chat, *turns, count=3), *only("replace_image")))
    assert {said(twin)[0] for twin in twins.values()} == {"<image> <image> What color is the car in image 2?"}


def test_a_number_that_equals_the_right_one_goes_with_it(run):
    twins = twins_of(run(many(quiz, ["1/2", "0.5", "2", "3", "4"], "A", "What is the ratio?", count=10)))
    assert twins and not any({"1/2", "0.5"} & set(options_of(twin).values()) for twin in twins.values())


def test_a_korean_none_is_not_offered_twice(run):
    result = run(many(quiz, ["개", "소", "말", "위 보기 중 없음"], "A", "무엇이 있나요?", count=10))
    assert {picked(twin) for twin in twins_of(result).values()} == {"위 보기 중 없음"}
    assert {said(row)[0].count("없음") for row in result.kept} == {1}


def test_an_option_that_the_instruction_names_keeps_its_letter(run):
    question = "<image><image>Which animal is it?\nA. cat\nB. dog\nC. cow\nD. Unclear\nIf unsure, answer D."
    assert {options_of(row)["D"] for row in run(many(chat, question, "A", count=10)).kept} == {"Unclear"}


def test_an_image_that_the_row_shows_twice_is_not_taken(run):
    row = chat("a", "<image><image>What is the dog in image 2 doing?", "So.") | {"images": ["x.jpg", "x.jpg"]}
    assert run([row, *mixed_rows(4)]).reasons == {"a#twin": ("twin", "no_needed_image")}


def test_a_twin_leaves_out_the_turns_that_would_give_its_answer_away(run):
    turns = "<image><image>What are these?", "A cat and a red car.", "What color is the car in image 2?", "Red."
    later = "And why did you mention the car in image 2?", "It is new."
    result = run([row | {"system": "Be brief."} for row in many(chat, *turns, *later)])
    for id, twin in twins_of(result).items():
        assert [message["role"] for message in twin["messages"]] == ["system", "user", "assistant"]
        assert said(twin)[0].endswith("<image>What color is the car in image 2?") and f"{id}-2" not in names(twin)
        assert (twin["turn"], twin["changed_image"]) == (2, 2)
    assert {len(row["messages"]) for row in result.kept if row["answerable"]} == {7} and len(twins_of(result)) == 30


def test_refusals_vary_and_keep_to_the_language(run):
    korean = [
        chat(f"k{number}", "<image><image>두 번째 사진의 강아지는 몇 살인가요?", "세 살.") for number in range(40)
    ]
    twins = twins_of(run(korean + many(chat, "<image><image>How old is the dog in image 2?", "Three.", count=40)))
    for language, prefix in (("ko", "k"), ("en", "q")):
        refusals = {said(twin)[1] for id, twin in twins.items() if id[0] == prefix and twin["language"] == language}
        assert len(refusals) >= 8 and {text.isascii() for text in refusals} == {language == "en"}
    for twin in twins.values():
        says_missing = re.search(r"missing|only|provided|attach|come through|없이는|만 |뿐|빠진", said(twin)[1])
        assert bool(says_missing) == (twin["method"] == "remove_image")


def test_a_replacement_is_no_copy_of_an_own_image_nor_from_a_row_that_shares_one(run, tmp_path):
    question = "<image><image>What is the dog in image 2 doing?"
    rows = [chat(id, question, "So.") for id in ("a", "copy")] + [chat("b", question, "So.")]
    rows[2]["images"][0] = "a-1.jpg"
    source = write_source(tmp_path / "in", rows)
    for number in (1, 2):
        Image.open(source / f"a-{number}.jpg").resize((64, 48)).save(source / f"copy-{number}.jpg", quality=70)
    assert run(rows, *only("replace_image")).reasons["a#twin"] == ("twin", "no_replacement")
    twin = twins_of(run([*rows, chat("far", question, "So.")], *only("replace_image")))["a"]
    assert names(twin)[0] == "a-1" and names(twin)[1].startswith("far")


def test_images_move_with_their_options(run):
    result = run(many(quiz, ["<image>"] * 4, "C", "<image> Which shows this bridge?", 5, count=60))
    for row in result.kept:
        id, options = row["id"].removesuffix("#twin"), options_of(row)
        shown = dict(zip([key for key, text in options.items() if text == "<image>"], names(row)[1:], strict=True))
        assert names(row)[0] == f"{id}-1"
        if row["answerable"]:
            assert shown[said(row)[1]] == f"{id}-4"
        else:
            assert f"{id}-4" not in names(row) and (picked(row) is None or NONE.match(picked(row)))
    assert {twin["method"] for twin in twins_of(result).values()} == set(METHODS) - {"remove_image"}


@pytest.mark.parametrize("seed", range(3))
def test_originals_keep_their_answer_and_twins_lose_it(run, seed):
    rows, rights = [], {}
    for number in range(200):
        rng = random.Random(f"{seed}/{number}")
        options = rng.sample(ANIMALS, rng.randint(2, 8))
        right = rng.randrange(len(options))
        rights[f"q{number}"] = options[right]
        extras = [options[right].upper() + ".", "All of the above", "None of the above", "Cannot be determined"]
        options += [extra for extra in extras if rng.random() < 0.2]
        rows.append(quiz(f"q{number}", options, "ABCDEFGH"[right]))
    result = run(rows, f"seed={seed}")
    assert {twin["method"] for twin in twins_of(result).values()} == set(METHODS)
    for row in result.kept:
        options, right = list(options_of(row).values()), rights[row["id"].removesuffix("#twin")]
        assert "".join(options_of(row)) == "ABCDEFGHIJKLM"[: len(options)] and len(options) >= 2
        assert sum(bool(NONE.match(option)) for option in options) <= 1
        if "All of the above" in options:
            above = options[: options.index("All of the above")]
            assert len(above) >= 2 and not any(map(NONE.match, above)) and set(options) & set(ANIMALS) <= set(above)
        if row["answerable"]:
            assert picked(row) == right
        elif row["method"].endswith("option"):
            assert right not in [option.lower().rstrip(".") for option in options]
            assert picked(row) == next(filter(NONE.match, options), None)
        else:
            assert (
                picked(row) == "Cannot be determined" if "Cannot be determined" in options else NONE.match(picked(row))
            )


@pytest.mark.parametrize(
    ("options", "answer", "question"),
    [
        (["cat", "dog", "cow", "All of the above"], "D", "What is there?"),
        (["cat", "dog", "cow", "None of the above"], "D", "What is there?"),
        (["cat", "dog", "cow", "Both A and B"], "D", "What is there?"),
        (["cat", "dog", "cow", "A and B"], "A", "What is there?"),
        (["cat", "dog", "Neither"], "A", "What is there?"),
        (["cat", "dog", "cow", "All the above options"], "D", "What is there?"),
        (["cat", "dog", "cow", "All of the above animals"], "D", "What is there?"),
        (["cat", "dog", "cow", "A, B and C are all correct"], "D", "What is there?"),
        (["cat", "dog", "cow", "(a) and (b)"], "D", "What is there?"),
        (["고양이", "개", "소", "위의 것 모두"], "D", "무엇이 있나요?"),
        (["at least 5", "at least 3", "zero"], "A", "How many dogs are there?"),
        (["Yes", "No", "Maybe"], "A", "Is there a cat?"),
        (["고양이", "개", "소", "모두 정답"], "D", "무엇이 있나요?"),
        (["True", "False"], "A", "Is there a cat?"),
        (["cat", "dog", "cow"], "C", "Which of these animals is the largest?"),
    ],
)
def test_no_option_twin_is_made_where_another_option_would_be_right(run, options, answer, question):
    result = run(many(quiz, options, answer, question, count=10))
    assert not twins_of(result) and {picked(row) for row in result.kept} == {options["ABCD".index(answer)]}


def test_options_that_others_name_keep_their_letters(run):
    result = run(many(quiz, ["cat", "dog", "cow", "A and B", "All of the above"], "C"))
    for row in result.kept:
        options = options_of(row)
        assert (options["A"], options["B"]) == ("cat", "dog")
        assert picked(row) == "cow" if row["answerable"] else NONE.match(picked(row))
    assert len(twins_of(result)) == 30


def test_an_explanation_stays_true_and_never_reaches_a_twin(run):
    question = "<image><image>Which animal is in image 2?\n(A) cat\n(B) dog\n(C) cow\n(D) hen\nGive the letter."
    naming = [chat(f"n{number}", question, "(B) dog. Option C has horns.") for number in range(20)]
    result = run(naming + many(chat, question, "It barks, so the answer is B."))
    letters = set()
    for row in result.kept:
        options, answer = dict(re.findall(r"\((.)\) (.*)", said(row)[0])), said(row)[1]
        assert said(row)[0].endswith("\nGive the letter.")
        if not row["answerable"]:
            assert not re.search("barks|horns|dog", answer)
            assert row["method"] == "delete_option" or NONE.match(options[answer[1]])
        elif row["id"][0] == "n":
            assert (options["B"], options["C"], answer) == ("dog", "cow", "(B) dog. Option C has horns.")
        else:
            assert options[answer[-2]] == "dog"
            letters.add(answer[-2])
    assert len(letters) == 4


def test_a_pair_from_the_source_stays_as_it_is(run):
    options = ["cat", "None of the choices provided", "dog"]
    result = run([quiz("1", options, "A") | {"counterpart_idx": 2}, quiz("2", options, "B") | {"counterpart_idx": "1"}])
    found = [(row["id"], row["counterpart"], row["answerable"], row["method"]) for row in result.kept]
    assert found == [("1", "2", True, None), ("2", "1", False, None)]
    assert all(list(options_of(row).values()) == options for row in result.kept)


def guessers(rows):
    """Chance, and the scores of "none when offered" and "always the last"."""
    chance = none = last = 0
    for row in rows:
        options, right = list(options_of(row).values()), picked(row)
        offered = [option for option in options if NONE.match(option)]
        chance += 1 / len(options)
        none += right == offered[0] if offered else bool(right) / len(options)
        last += bool(right) and said(row)[1][0] == max(options_of(row))
    return [score / len(rows) for score in (chance, none, last)]


def test_the_options_alone_tell_nothing_even_if_the_source_always_picks_the_last(tmp_path):
    rows = [quiz(f"q{number}", ANIMALS[:4], "D") | {"image_list": ["1.jpg", "2.jpg"]} for number in range(3000)]
    source = write_source(tmp_path / "in", rows)
    result = run_twins(source, tmp_path / "out")
    chance, none, last = guessers(result.kept)
    assert max(none, last) < chance + 0.03 and not result.manifest.warnings
    short = Counter(row["answerable"] for row in result.kept if len(options_of(row)) == 3)
    assert 0.15 < short[False] / short.total() < 0.33
    assert f"{none:.1%}" in (tmp_path / "out" / result.manifest.report).read_text()

    bare = run_twins(source, tmp_path / "out", "options.disguise=false", "options.shuffle=false", "share=0.3")
    assert sum("give answers away" in warning for warning in bare.manifest.warnings) >= 2


def test_the_mantis_rows_get_image_twins(shared, tmp_path):
    result = run_twins(shared / "data/multi_image/mantis", tmp_path / "out", "share=1")
    originals, twins = {row["id"]: row for row in result.kept}, twins_of(result)
    assert len(twins) == 15 and {twin["method"] for twin in twins.values()} == {"replace_image", "remove_image"}
    for id, twin in twins.items():
        before = originals[id]["images"]
        assert set(before) - set(twin["images"]) == {before[twin["changed_image"] - 1]}
        assert len(twin["images"]) == len(before) - (twin["method"] == "remove_image") == said(twin)[0].count("<image>")


def test_mmmu_pro_yields_option_twins_without_the_right_answer_and_no_clue_for_guessers(shared, tmp_path):
    lines = (shared / "data/multi_image/mmmu_pro_replies.jsonl").read_text().splitlines()
    rows, rights = list(map(json.loads, lines)), {}
    for row in rows:
        numbers = re.findall(r"<image (\d)>", row["question"] + row["options"])
        row |= {f"image_{number}": f"{row['id']}-{number}.jpg" for number in numbers}
        rights[row["id"]] = ast.literal_eval(row["options"])[ord(row["answer"]) - ord("A")].strip()
    source, option_twins = write_source(tmp_path / "in", rows), 0
    kept = []
    for seed in range(12):
        result = run_twins(source, tmp_path / "out", f"seed={seed}")
        kept += result.kept
        assert len(result.kept) - len(twins_of(result)) == len(rows)
        for id, twin in twins_of(result).items():
            if twin["method"].endswith("option"):
                option_twins += 1
                image = re.fullmatch(r"<image (\d)>", rights[id])
                assert f"{id}-{image[1]}" not in names(twin) if image else rights[id] not in options_of(twin).values()
    chance, *scores = guessers(kept)
    assert option_twins >= 200 and max(scores) <= chance + 0.05
