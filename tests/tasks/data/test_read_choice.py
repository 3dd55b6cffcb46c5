import ast
import json
import random
import string

import pytest

from jori.tasks.data.questions.choices import comparable, read_choice, read_choices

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


WRAPPERS = [
    *[r"\( @ \)", r"\[@\]", "$@$", "$$ @ $$", r"\text{@}", r"\textbf{@}", r"\mathrm{@}", r"\mathbf {@}", r"\boxed{@}"],
    *[
        r"\fbox{@}",
        r"{\bf @}",
        r"\color{red}{@}",
        r"\displaystyle @",
        r"\\(@\\)",
        "**@**",
        "*@*",
        "__@__",
        "_@_",
        "`@`",
    ],
    *["```\n@\n```", "<b>@</b>", "<strong>@</strong>", "<|begin_of_box|>@<|end_of_box|>"],
]
LEADS = [
    "@",
    "Answer: @",
    "**Answer:** @",
    "__Final answer__: @.",
    "### Answer\n@",
    "> The answer is @.",
    "정답은 @입니다.",
]
LEADS += ["The red one is a plate.\n\nAnswer:\n@", "<answer>@</answer>", '{"answer": "@"}', "答案：@。"]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_markup_never_changes_the_pick(wrapper):
    rng = random.Random(wrapper)
    for lead in LEADS if "\n" not in wrapper else LEADS[:3]:
        right = rng.choice("ABCD")
        for label in (right, f"({right})", rf"\text{{{right}}}", f"{right}. {OPTIONS['ABCD'.index(right)]}"):
            reply = lead.replace("@", wrapper.replace("@", label))
            assert letter(reply) == right, reply


@pytest.mark.parametrize(
    "reply",
    [
        r"\boxed{B} or \boxed{C}",
        r"\boxed{A} \boxed{B}",
        r"Answer: \( A \) or \( B \)",
        "The answer is B. Or C.",
        "Answer:\nB\nC",
        "A: no, B: no, C: yes",
        "The answer is B. Final answer: none of the above",
        "Answer: B (wrong)",
        "B번은 틀렸습니다",
        "A tempting answer is B.",
        "Eliminate option: B",
        "Anything but red.",
        "I would rule out red.",
        "red is wrong",
        "It is red or green.",
        "E. red",
        "Answer: B. a blue cup",
        "A.I. models cannot see",
        "Answer: A(x) = 3",
        "~~B~~",
    ],
)
def test_a_hedge_or_a_denial_is_no_hit(reply):
    assert letter(reply) is None


def test_a_correction_counts():
    replies = ["The answer is B. Actually, C.", "Answer: A\nWait, it's C", "~~A~~ C", r"\boxed{red} so \boxed{C}"]
    assert [letter(reply) for reply in replies] == ["C"] * 4


def test_an_option_is_not_found_within_something_else():
    for reply in ("-5", "It is 1/5", "It is 10^5", "more than 5", "5 or 6", "It is 5 000", "It is .5", "At 5:30"):
        assert letter(reply, ["5", "7"]) is None, reply
    assert letter("Of the 15 cats, 5 are black.", ["5", "7"]) == "A"
    assert letter("I have no idea", ["yes", "no"]) is None
    assert letter("I, as a model, cannot see", list("abcdefghij")) is None


def test_only_equal_numbers_compare_equal():
    different = [("10³", "103"), ("1 2", "12"), ("1, 234", "1234"), ("12345678901234567", "12345678901234568")]
    assert all(comparable(first) != comparable(second) for first, second in different)
    equal = [("1,000", "1000.0"), ("1 000", "1000"), ("−5", "-5"), ("-0", "0"), ("$ 5", "5."), ("1, 2", "1,2")]
    assert all(comparable(first) == comparable(second) for first, second in equal)


@pytest.mark.parametrize(
    ("reply", "picked"),
    [
        *[
            (reply, "AC")
            for reply in ("AC", "CA", "A,C", "a, c", "A and C", "(A) (C)", "A、C", '["A", "C"]', "A와 C입니다")
        ],
        ("A. red\nC. a blue cup", "AC"),
        ("B is too dark.\n\nThe correct options are **A** and **C**.", "AC"),
        (r"Answer: \( \boxed{A} \), \( \boxed{C} \)", "AC"),
        ("Answer: A, C\n\nB is too dark.", "AC"),
        ("<think>A, B</think><answer>A C</answer>", "AC"),
        ("It is a blue cup.", "C"),
        *[(reply, "") for reply in ("A or C", "A/C", "AE", "I don't think the answers are A and C", "A: no\nB: yes")],
    ],
)
def test_several_picks_are_read_as_a_set(reply, picked):
    assert read_choices(reply, OPTIONS) == set(map("ABCD".index, picked))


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
