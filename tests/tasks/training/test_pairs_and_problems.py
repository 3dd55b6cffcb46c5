"""Pairs and problems from rows, and the rewards of replies."""

import random

import pytest

from jori.infra.errors import UserError
from jori.schemas.train import Rewards
from jori.tasks.data.conversations.conversation import Message
from jori.tasks.data.conversations.reader import read_pair
from jori.tasks.data.coordinates.conventions import Convention
from jori.tasks.data.readers.records import BadRow
from jori.tasks.training.data.lanes import Packer
from jori.tasks.training.data.samples import users_problem
from jori.tasks.training.rewards import Problem, judge
from tests.helpers import write_jsonl
from tests.tasks.training.data_inputs import chat, encoder_of, packs_of, picture, plan_of, text_of, write_output


def turn(role, text):
    return {"role": role, "content": text}


ASKED, GOOD, BAD = turn("user", "<image>Why?"), turn("assistant", "Rain."), turn("assistant", "Sun.")
PAIRS = [
    {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
    {"prompt": "Why?", "chosen": "Rain.", "rejected": "Sun."},
    {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
    {"prompt": "<image>Why?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD], "messages": [ASKED, GOOD]},
    {"messages": [ASKED, GOOD], "rejected_response": "Sun."},
    {"messages": [ASKED, GOOD], "rejected_messages": [ASKED, BAD]},
    {"chosen_messages": [ASKED, GOOD], "rejected_messages": [ASKED, BAD]},
    {"input": {"messages": [ASKED]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    {"instruction": "<image>Why?", "input": "", "chosen": "Rain.", "rejected": "Sun."},
    {"messages": [ASKED, GOOD], "rejected_messages": [ASKED, BAD], "rejected_images": ["a.png"]},
    {
        "conversations": [{"from": "human", "value": "<image>Why?"}],
        "chosen": {"from": "gpt", "value": "Rain."},
        "rejected": {"from": "gpt", "value": "Sun."},
    },
]


@pytest.mark.parametrize("row", PAIRS)
def test_every_trainers_layout_gives_the_same_pair(row):
    better, worse = read_pair(row | {"images": ["a.png"]})
    assert better.messages == [Message("user", [None, "Why?"]), Message("assistant", ["Rain."])]
    assert worse.messages == [better.messages[0], Message("assistant", ["Sun."])]
    assert [[image.source for image in side.images] for side in (better, worse)] == [["a.png"]] * 2


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Why?", "chosen": "Rain."}, "no `rejected`"),
        ({"prompt": "Why?", "rejected": "Rain."}, "not followed by a chosen reply"),
        ({"prompt": "Why?", "chosen": "Rain.", "rejected": "Rain."}, "the same"),
        ({"chosen": [turn("user", "Why?"), GOOD], "rejected": [turn("user", "How?"), BAD]}, "different questions"),
        ({"prompt": "Why?", "chosen": True, "rejected": "Rain."}, "neither text"),
        ({"prompt": "Why?", "chosen": "Rain.", "rejected": "Sun.", "rejected_images": ["b.png"]}, "`rejected_images`"),
        ({"prompt": "Why?", "chosen": "Rain.", "rejected": "Sun.", "margin": 2.0}, "`margin`"),
    ],
)
def test_a_row_that_is_no_pair_says_why(row, cause):
    with pytest.raises(BadRow, match=cause):
        read_pair(row)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "2+2?", "answer": 4}, ("4", [])),
        ({"prompt": "2-2?", "answer": 0}, ("0", [])),
        ({"messages": [turn("user", "2+2?")], "solution": "<answer> 4 </answer>"}, ("4", [])),
        ({"messages": [turn("user", "2+2?"), turn("assistant", r"So it is \boxed{4}.")]}, ("4", [])),
        ({"prompt": "A cat or a dog?", "options": '["cat", "dog"]', "answer": "dog"}, ("B", ["cat", "dog"])),
        ({"prompt": "Which?\nA. cat\nB. dog", "answer": "B"}, ("B", ["cat", "dog"])),
        (
            {"prompt": "Which?", "reward_model": {"ground_truth": "A"}, "extra_info": {"options": ["cat", "dog"]}},
            ("A", ["cat", "dog"]),
        ),
    ],
)
def test_problems_in_every_layout(row, expected):
    asked, problem = users_problem(row)
    assert (problem.answer, list(problem.options)) == expected and [one.role for one in asked.messages] == ["user"]


@pytest.mark.parametrize("box", [[10, 20, 30, 40], [0.5, 0.5, 0.2, 0.9], [0.1, 0.2, 0.3], ["a", "b"]])
def test_a_target_that_is_not_from_0_to_1_is_unfit(box):
    with pytest.raises(BadRow, match="from 0 to 1"):
        users_problem({"prompt": "Click", "image": "a.png", "box": box})


TAGGED = [Message("user", ["Think in <think></think>, and answer in <answer></answer>."])]
CHOICE, NUMBER = Problem(TAGGED, "B", ["cat", "dog"]), Problem([Message("user", ["How many?"])], "1,000")
BOX = Problem([], target=[0.2, 0.2, 0.4, 0.3], frame=(560, 280))


@pytest.mark.parametrize(
    ("problem", "reply", "convention", "reward"),
    [
        (CHOICE, "<think>It barks.</think> <answer>B</answer>", "0-1", 1.1),
        (CHOICE, "It barks.</think><answer>dog</answer>", "0-1", 1.1),
        (CHOICE, "<think>It purrs.</think><answer>cat</answer>", "0-1", 0.1),
        (CHOICE, "B", "0-1", 1),
        (CHOICE, "<think></think><answer>A</answer><answer>B</answer>", "0-1", 0),
        (CHOICE, "<think>The answer is B", "0-1", 0),
        (NUMBER, " 1000.", "0-1", 1.1),
        (NUMBER, r"<answer>\boxed{1000}</answer>", "0-1", 1.1),
        (NUMBER, "100", "0-1", 0.1),
        (NUMBER, r"\boxed{1} or \boxed{1000}", "0-1", 0),
        (NUMBER, "", "0-1", 0),
        (BOX, "<point>0.4, 0.2</point>", "0-1", 1.1),
        (BOX, "<point>0.31, 0.31</point>", "0-1", 0.1),
        (BOX, '[{"point_2d": [300, 250]}]', "qwen3-vl", 1.1),
        (BOX, '[{"point_2d": [300, 250]}]', "qwen2.5-vl", 0.1),
        (BOX, '[{"bbox_2d": [100, 60, 200, 80]}]', "qwen2.5-vl", 1.1),
        (BOX, "the button", "0-1", 0),
        (BOX._replace(target=[0.3, 0.3]), "click(x=0.35, y=0.3)", "0-1", 1.1),
        (BOX._replace(target=[0.3, 0.3]), "click(x=0.36, y=0.3)", "0-1", 0.1),
    ],
)
def test_rewards(problem, reply, convention, reward):
    assert judge(problem, reply, Convention(convention), Rewards()) == (pytest.approx(reward), reward >= 1)


def test_no_reply_breaks_the_rewards():
    rng = random.Random(0)
    words = ["<think>", "</think>", "<answer>", "</answer>", r"\boxed{", "}", "<point>", "</point>", "1", ",", "e", "B"]
    for _ in range(1000):
        reply = "".join(rng.choices(words, k=rng.randint(0, 12)))
        for problem in (CHOICE, NUMBER, BOX):
            assert judge(problem, reply, Convention("0-1"), Rewards()).reward in (0, 0.1, 1, 1.1)


def test_a_pair_shares_a_pack_and_only_its_last_replies_are_learned(tmp_path):
    before = [turn("user", "Hi"), turn("assistant", "Hello")]
    rows = [
        {"prompt": [*before, turn("user", "Why?" * size)], "chosen": "Rain.", "rejected": "Sun."}
        for size in range(1, 40)
    ]
    plan = plan_of(write_jsonl(tmp_path / "pairs.jsonl", rows), method="dpo")
    for pack in packs_of(plan, 12):
        assert [text_of(one, learned=True).strip() for one in pack] == [
            "Rain.<end_of_utterance>",
            "Sun.<end_of_utterance>",
        ] * (len(pack) // 2)
        assert [one.id for one in pack[::2]] == [one.id for one in pack[1::2]]
        assert sum(len(one.tokens) for one in pack) <= 256
    assert Packer(plan, 0, 0, encoder_of()).next_pack()[1]["too_long"]


def test_each_method_takes_its_own_table_of_an_output(tmp_path):
    asked = chat("a", "<image>Which?", images=[picture(tmp_path / "a.png")], options=["cat", "dog"], answer="B")
    tables = {"problems": [asked], "preferences": [asked | {"chosen": [GOOD], "rejected": [BAD]}]}
    output = write_output(tmp_path / "out", "reasoning", [chat("a", "Q", "A", kind="confirmed")], **tables)
    pair = packs_of(plan_of(output, method="dpo"), 1)[0]
    assert "Rain." in text_of(pair[0]) and "Sun." in text_of(pair[1])
    prompt = packs_of(plan_of(output, method="grpo", grpo={"max_tokens": 8}), 1)[0][0]
    assert text_of(prompt).endswith("Which?<end_of_utterance>\nAssistant:") and prompt.problem.answer == "B"
    with pytest.raises(UserError, match=r"no table `kept` of preference pairs\. Use preferences"):
        plan_of(mixture=[{"source": output, "table": "kept"}], method="dpo")
    with pytest.raises(UserError, match="holds no preference pairs"):
        plan_of(write_output(tmp_path / "gui", "gui", [asked]), method="dpo")
    with pytest.raises(UserError, match="no room for a prompt"):
        plan_of(output, method="grpo")


def test_a_gui_sample_is_clicked_in_the_frame_that_the_model_sees(tmp_path):
    screen = {"images": [picture(tmp_path / "a.png", 400, 200)], "width": 400, "height": 200, "task": "grounding"}
    output = write_output(
        tmp_path / "out", "gui", [chat("a", "<image>OK", "<point>0.5, 0.5</point>", target=[0.5, 0.5], **screen)]
    )
    problem = packs_of(plan_of(output, method="grpo", grpo={"max_tokens": 8}), 1, family="qwen2_5_vl")[0][0].problem
    convention = encoder_of("qwen2_5_vl").vision.convention
    assert problem.frame == (140, 56) and judge(problem, '{"point_2d": [70, 28]}', convention, Rewards()).right
