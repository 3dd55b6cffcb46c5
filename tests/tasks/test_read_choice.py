import ast
import json
import random
import string

import pytest

from jori.tasks.choices import read_choice

OPTIONS = ["red", "dark red", "a blue cup", "파란 컵"]


def letter(reply, options=OPTIONS):
    choice = read_choice(reply, options)
    return None if choice is None else string.ascii_uppercase[choice]


@pytest.mark.parametrize(
    "reply",
    [
        *"C|c|(C)|**C**|C.|Ｃ|C. a blue cup|(C) A blue cup.|Option C|A blue cup.|It is a blue cup.".split("|"),
        *"C입니다|C입니다.|정답은 C|정답은 C예요.|답: (C)|C번이요|C가 정답입니다.|컵이 파랗다. 따라서 C입니다.".split(
            "|"
        ),
        "정답은 B가 아니라 C입니다.",
        "<answer>C</answer>",
        "<ANSWER> (C) a blue cup </ANSWER>",
        "<answer>a blue cup</answer>",
        "<answer>C",
        "The answer is A. <answer>C</answer> The answer is B.",
        "I put it between <answer> and </answer>: <answer>C</answer>",
        "<think>The answer is A. <answer>A</answer></think> C",
        "so the answer is A.</think>\n\nC. a blue cup",
        "<think>It may be A. <answer>C</answer>",
        "Not (A) but (C).",
        "The answer is not A but C.",
        "(A) is wrong. It must be (C).",
        "The answer is C, not A.",
        "The answer is A. Wait, the answer is C.",
        "The answer is A. Looking again, the answer is a blue cup.",
        "The answer is C. This option is the best, as red is missing.",
        "I can't see it well, but the answer is C.",
        "C. Option A is too bright.",
        r"C. \(R_A = 3\)",
        "- A: 5\n- D: 7\n\nConclusion:\n\nC. a blue cup",
        "C\n\nThe red one is a plate.",
        "A. too bright\nB. too dark\nC. fits\n\nSo it is (C).",
        "A. too bright\nB. too dark\n\n**Answer:** C",
        "The closest is:\n\n**C. the cup**",
        r"Hence $\boxed{C}$",
    ],
)
def test_the_pick_is_read(reply):
    assert letter(reply) == "C"


@pytest.mark.parametrize(
    "reply",
    [
        *"| |E|<answer>E</answer>|AB|A and C|A, C|(A) or (B)|A 또는 B|A와 B입니다|red or a blue cup".split("|"),
        "A cat sits there",
        "I think so.",
        "The answer is A or B.",
        "The answer is (A) or maybe (B).",
        "Answer: A. red or B. dark red",
        "It is (A) or (B).",
        "<answer>A</answer> <answer>B</answer>",
        "<answer></answer> The answer is B.",
        "<answer>none of them</answer>",
        "<think>The answer is B.",
        "<think>Is it <answer>B</answer>? Let me",
        "<think>The answer is B.</think>",
        "The answer is not B.",
        "(A) is wrong.",
        "It is not red.",
        "Is it red?",
        "파란 컵이 아닙니다.",
        "파란 컵인지 알 수 없습니다.",
        "I don't think the answer is A.",
        "I cannot tell whether the answer is A.",
        "I'm sorry, I can't say if it is red.",
        "A. red\nB. dark red\nC. a blue cup\nD. 파란 컵",
        "(A) red (B) dark red (C) a blue cup",
        "The plate is red. Next I look at the",
        "A is what I would like to",
    ],
)
def test_no_single_pick_gives_none(reply):
    assert letter(reply) is None


def test_text_resolves_to_the_option_that_it_is():
    assert [letter(f"<answer>{option}</answer>") for option in OPTIONS] == list("ABCD")
    assert letter("파란 컵입니다.") == "D"
    assert letter("1,000", ["10", "1000.0"]) == "B"
    assert letter("It is not there.", ["there", "not there"]) == "B"
    assert letter("red", ["red", "blue", "Red."]) is None
    assert letter("A", []) is None


def test_a_label_counts_before_an_option_that_looks_like_one():
    options = ["C", "A and B", "Not A"]
    assert [letter(reply, options) for reply in ("C", "A. C", "B. A and B", "Not A")] == list("CABC")


def test_thinking_never_changes_the_answer():
    rng = random.Random(0)
    forms = ["{}", "({})", "The answer is {}.", "정답은 {}입니다.", "<answer>{}</answer>", "**Answer:** {}"]
    for _ in range(500):
        options = [f"thing {number}" for number in rng.sample(range(100), rng.randint(2, 10))]
        names = list(zip(string.ascii_uppercase, options, strict=False))
        thinking = " ".join(rng.choice(forms).format(rng.choice(rng.choice(names))) for _ in range(rng.randint(1, 5)))
        right = rng.randrange(len(options))
        answer = rng.choice(forms).format(rng.choice(names[right]))
        assert read_choice(f"<think>{thinking}</think>\n{answer}", options) == right, answer
        assert read_choice(f"<think>{thinking}</think>", options) is None


def test_any_text_gives_none_or_an_option_that_it_names():
    rng = random.Random(1)
    pieces = (
        "<think>|</think>|<answer>|</answer>|answer is |not |(|)|**|.|\n| |,| or |B|D|Z|red|정답은 |입니다|İ|\ud800"
    )
    picks = set()
    for _ in range(3000):
        picks.add(letter("".join(rng.choices(pieces.split("|"), k=rng.randint(1, 9)))))
    assert picks == {None, "A", "B", "D"}


def test_real_replies(shared):
    """The benchmark's scorer takes a letter from the option's text or the working, and guesses at a refusal."""
    differing = {}
    for number, line in enumerate((shared / "data/multi_image/mmmu_pro_replies.jsonl").read_text().splitlines()):
        row = json.loads(line)
        if (ours := letter(row["response"], ast.literal_eval(row["options"]))) != row["pred_indexs"]:
            differing[number] = ours
    rows = [29, 52, 53, 60, 103, 106, 115, 124, 153, 156, 162, 176, 179, 186, 191, 218, 236, 238, 268, 276, 278]
    assert differing == dict(zip(rows, "FFEHDFICJFCCACCACBGFJ", strict=True)) | dict.fromkeys([158, 189, 211, 286])
