"""The layouts of multi-image rows, options in prose, and references to images."""

import random

import pytest

from jori.tasks.data.questions import references
from jori.tasks.data.questions.choices import find_pick
from jori.tasks.data.questions.question import ALPHABETS, Sample, read_turn
from jori.tasks.data.questions.reader import read_sample
from jori.tasks.data.readers.records import BadRow
from jori.tasks.recipes.multi_image.questions import presupposes
from tests.multi_image_runs import ANIMALS, chat, quiz


def read(fields):
    sample, pictures = read_sample(fields)
    return [(turn.question, turn.answer) for turn in sample.turns], [picture.source for picture in pictures]


def test_conversations_are_read_in_each_spelling():
    expected = [("<image>\n<image>\nWhy?", "Because.")], ["a.jpg", b"bytes"]
    images = [{"path": "a.jpg", "bytes": None}, {"path": "b.jpg", "bytes": b"bytes"}]
    parts = [{"type": "image"}, {"type": "text", "text": "\n"}, {"type": "image"}, {"type": "text", "text": "\nWhy?"}]
    for field, speaker, said, question in (
        ("conversations", "from", "value", "<image>\r\n<image>\r\nWhy?"),
        ("conversations", "from", "value", "Why?"),
        ("conversation", "role", "content", "<image>\nWhy?"),
        ("messages", "role", "content", parts),
    ):
        turns = [{speaker: "user", said: question}, {speaker: "assistant", said: "Because."}]
        assert read({field: turns, "images": images, "question": None}) == expected


def test_numbered_marks_order_the_images_and_a_repeat_becomes_words():
    row = {"question": "Is <image 2> like <image 1>? See <image 2>.", "options": "['<image 3>', 'No']", "answer": "B"}
    turns, images = read(row | {"image_1": "1.jpg", "image_2": "2.jpg", "image_3": "3.jpg", "image_4": None})
    assert turns == [("Is <image> like <image>? See image 1.\nA. <image>\nB. No", "B. No")]
    assert images == ["2.jpg", "1.jpg", "3.jpg"]


def test_no_break_spaces_hide_no_options():
    sample, _ = read_sample(chat("a", "<image><image>Which?\nA.\xa0cat\nB.\xa0dog", "B"))
    assert sample.turns[0].choices.options == ["cat", "dog"]


def test_other_placeholders_stay_as_they_are():
    assert read(chat("a", "<image>Is <video> a tag?", "<|im_end|>", images=1))[0] == [
        ("<image>Is <video> a tag?", "<|im_end|>")
    ]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (chat("a", "<image>Why?", "So."), "image_count_mismatch"),
        (chat("a", "<image><image><image>Why?", "So."), "image_count_mismatch"),
        ({"question": "<image 2>?", "answer": "x", "image_1": "a.jpg"}, "image_count_mismatch"),
        (chat("a", "<image>Why?", "<image>"), "image_in_answer"),
        (chat("a", "<image><image>Why?"), "bad_turns"),
        (chat("a", "<image><image>Why?", " "), "empty_text"),
        (chat("a", "<image><image>Why?", [["So."]]), "wrong_type"),
        (chat("a", "<image><image>" + "?" * 200_000, "So."), "too_large"),
        (chat("a", "<image><image>Which?\nA. cat\nB. dog", "C"), "answer_not_in_options"),
        (quiz("a", ["cat", "dog"], "C"), "answer_not_in_options"),
        (quiz("a", ["cat", "dog"], "a horse"), "answer_not_in_options"),
        (quiz("a", ["cat"], "A"), "bad_options"),
        (quiz("a", ["cat", "dog"], "A") | {"options": "[cat, dog]"}, "bad_options"),
        ({"text": "Hello"}, "unknown_layout"),
    ],
)
def test_a_row_that_cannot_be_used_says_why(row, reason):
    with pytest.raises(BadRow) as raised:
        read_sample(row)
    assert raised.value.reason == reason


@pytest.mark.parametrize("seed", range(300))
def test_options_in_prose_are_found_and_written_back_as_they_were(seed):
    rng = random.Random(seed)
    alphabet, options = rng.choice(ALPHABETS), rng.sample([*ANIMALS, "3.5 kg", "Dr. No", "고양이", "<image>"], 4)
    label = "{} " if alphabet[0] == "①" else rng.choice(["{}. ", "({}) ", "{}) ", "{}: "])
    listed = rng.choice(["\n", " ", ", ", "\n\n"]).join(map(str.__add__, map(label.format, alphabet), options))
    stem = rng.choice(["<image>\nWhat is at point B?\n", "Look at image 2. Options: ", "무엇인가요?\n보기:\n"])
    question, right = stem + listed + rng.choice(["", "\nAnswer with a letter."]), rng.randrange(4)
    answer = rng.choice(["{}", "({})", "{}. It has fur.", "The answer is {}.", "정답은 {}입니다."]).format(
        alphabet[right]
    )
    turn = read_turn(question, answer)
    assert (turn.choices.options, turn.choices.right, turn.question) == (options, right, question)
    assert Sample.load(Sample([turn]).dump()).turns[0].question == question


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("Image A: <image> Image B: <image> Which is brighter?", "B"),
        ("A: <image> B: <image> Which is brighter?", "B"),
        ("Is it (A) a cat or (B) a dog?", "B"),
        ("Tell me (a) its name (b) its age", "(a) Tom (b) four"),
        ("Do this:\n1. Look.\n2. Describe.", "There is a long road that leads to a farm."),
        ("Which?\nA. cat\nB. dog\nC. cow", "A and C"),
        ("How many?\n1) 2\n2) 4\n3) 6", "2"),
    ],
)
def test_what_only_looks_like_a_single_choice_is_left_whole(question, answer):
    turn = read_turn(question, answer)
    assert turn.choices is None and turn.question == question


@pytest.mark.parametrize(
    ("answer", "options"),
    [
        ("b", (1,)),
        ("**C**", (2,)),
        ("A dark red one.", (1,)),
        ("Red.", (0,)),
        ("A is too pale, so the answer is (C).", (2,)),
        ("A, C", (0, 2)),
        ("Red or blue.", None),
        ("Bored", None),
    ],
)
def test_an_answer_picks_by_label_or_by_text(answer, options):
    pick = find_pick(answer, "ABC", ["red", "dark red", "blue"])
    assert (pick and pick.options) == options


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("the second image", [2]),
        ("Image 2, or image_3?", [2, 3]),
        ("Image B", [2]),
        ("picture two", [2]),
        ("the last photo", [4]),
        ("images 1, 2 and 4", [1, 2, 4]),
        ("the first and the 3rd pictures", [1, 3]),
        ("두 번째 사진과 세번째 그림", [2, 3]),
        ("첫 번째와 마지막 이미지", [1, 4]),
        ("2번 이미지, 사진 3의", [2, 3]),
        ("이미지 A와 B", [1, 2]),
        ("사진 2장을 보고", []),
        ("In the image one can see", []),
        ("an image 2.5 cm wide, the image I sent, <image> A cat", []),
    ],
)
def test_references_are_found(text, numbers):
    assert [one.image + 1 for one in references.find_references(text, 4)] == numbers


@pytest.mark.parametrize("seed", range(100))
def test_renumbered_references_name_the_new_places(seed):
    rng = random.Random(seed)
    styles = [
        lambda n: f"the {references.ordinal(n, 'en')} image",
        lambda n: f"{references.ordinal(n, 'ko')} 사진",
        lambda n: f"Image {'ABCDEFGH'[n - 1]}",
        *(text.format for text in ("image {}", "{}번 이미지", "사진 {}")),
    ]
    places, order = rng.choices(range(8), k=4), rng.sample(range(8), 8)
    written = rng.choices(styles, k=4)

    def text(numbers):
        return "; ".join(style(place + 1) for style, place in zip(written, numbers, strict=True))

    assert references.renumbered(text(places), 8, order.__getitem__) == text(order[place] for place in places)


@pytest.mark.parametrize(
    ("text", "count", "expected"),
    [
        ("both images", 2, True),
        ("both images", 3, False),
        ("all three photos", 3, True),
        ("두 장의 사진을", 2, True),
        ("Which two images match?", 2, False),
        ("Which of the two images has a dog?", 2, False),
        ("두 사진 중 개가 있는 것은?", 2, False),
    ],
)
def test_every_image_is_named_only_with_the_right_count(text, count, expected):
    assert bool(references.names_every_image(text, count)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("What color is the car in the second image?", True),
        ("What is the man doing in image 2?", True),
        ("In image 2, how old is the bridge?", True),
        ("두 번째 사진 속 강아지는 무슨 색인가요?", True),
        ("Describe the second image.", False),
        ("What is the main object in image 2?", False),
        ("What is the importance of contrast in image 2?", False),
        ("How many dogs are in image 2?", False),
        ("두 번째 사진의 전체적인 분위기는 어떤가요?", False),
        ("두 번째 사진에서 무엇이 보이나요?", False),
    ],
)
def test_a_question_that_fits_any_picture_presupposes_nothing(text, expected):
    (reference,) = references.find_references(text, 2)
    assert presupposes(text, *reference.phrase) == expected
