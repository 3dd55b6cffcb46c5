import random

import pytest

from jori.tasks.recipes.clean.answers import (
    Answer,
    answers_of,
    asks_for_description,
    is_file_name,
    loops,
    measure_answers,
)
from jori.tasks.recipes.clean.refusals import is_refusal
from tests.helpers import article


@pytest.mark.parametrize(
    "text",
    [
        "I'm sorry, but I can't help with that.",
        "I’m sorry, I cannot assist with this request.",
        "Sorry, I can't help with identifying people in photos.",
        "I cannot fulfill this request.",
        "I'm unable to view images.",
        "Unfortunately, I cannot see the image you are referring to.",
        "As an AI language model, I cannot see images.",
        "As a text-based AI, I don't have the ability to view pictures.",
        "I apologize, but I am unable to provide a description of this image.",
        "It seems that no image was provided. Please upload one.",
        "You haven't attached an image.",
        "죄송하지만 그 요청은 도와드릴 수 없습니다.",
        "저는 이미지를 볼 수 없습니다.",
        "抱歉，我无法回答这个问题。",
        "**I'm sorry,\nbut I can't assist with that.**",
        "I'm unable to identify people in images.",
        "I don't see an image attached. Could you upload it?",
        "I'm just a language model, so I can't help you with that.",
        "I do not feel comfortable describing this image.",
        "Sorry, I can't describe it, since there is no image attached.",
        "이미지가 첨부되지 않았습니다. 이미지를 업로드해 주세요.",
        "해당 요청은 도와드릴 수 없습니다.",
        "作为一个AI语言模型，我无法查看图片。",
        "画像を見ることができません。",
    ],
)
def test_refusals(text):
    assert is_refusal(text)


@pytest.mark.parametrize(
    "text",
    [
        "I can't see a dog in the image.",
        "I cannot tell from the image whether it is raining.",
        "I can't help but notice the red door.",
        "I cannot see the picture's frame, only the canvas.",
        "Sorry, there is no cat here; that is a fox.",
        'The sign says "Sorry, we are closed".',
        "The question cannot be answered from these pages.",
        "As an AI researcher, she stands before a whiteboard.",
        "As an AI, I do not have favourites. " + "Visitors like the Colosseum. " * 8,
        "사진에서 강아지를 볼 수 없습니다.",
        "Unfortunately, I cannot provide the exact time because there is no clock in the image.",
        "I'm sorry, I can't provide the brand; the logo is blurred.",
        "I cannot answer this question. The document does not contain that information.",
        "I can't help with identifying the person, but he wears a red jacket.",
        "I can't see any images or logos on the shirt.",
        "No photo is attached to the passport form.",
        'The product page shows "No image uploaded".',
        "I can't help falling in love",
        "죄송하지만 이미지에 가격이 나와 있지 않아 답변드릴 수 없습니다.",
        "벽에서 그림을 볼 수 없습니다.",
        "抱歉，图片中没有价格信息，无法回答。",
        "I'm sorry, but I can't help with naming him. " + "He wears a blue suit and stands at a lectern. " * 20,
    ],
)
def test_answers_that_only_sound_like_refusals(text):
    assert not is_refusal(text)


def test_a_phrase_that_fills_most_of_an_answer_is_a_loop_and_prose_is_none():
    rng = random.Random(0)
    for seed in range(100):
        words = article(seed, 1).split()
        phrase = " ".join(words[: rng.randint(4, 12)])
        assert loops(f"{words[-1]} " + " ".join([phrase] * rng.randint(5, 40)))
        assert not loops(" ".join(words[: rng.randint(1, len(words))]))
    assert loops("the " * 12) and loops("A dog. A dog. A dog. A dog. A dog. A dog. A dog. A dog.")
    for text in (
        "0 0 0 0 0 0 0 0 0 0 0 0 0 0",
        "| yes | yes |\n" * 6,
        "A, A, A, A, A, A, A, A, A",
        "no no no no, stop it",
    ):
        assert not loops(text)
    assert loops("!" * 64, "What is it?")


@pytest.mark.parametrize("item", ["red, ", "Not applicable\n", "click(100,200)\n", "CCO"])
def test_a_short_list_of_equal_items_may_answer_a_question_but_is_no_caption(item):
    assert not loops(item * 8, "What comes in order?")
    assert loops(item * 8, "Describe the image.") and loops(item * 30, "What comes in order?")


@pytest.mark.parametrize(
    ("answer", "question", "expected"),
    [
        ("IMG_2041.JPG", "", True),
        ("DSC01234", "Describe the image.", True),
        ("Screenshot 2024-03-01 at 10.15.22", "Describe the image.", True),
        ("https://example.com/a/cat.png?w=200", "Describe the image.", True),
        ("000000391895.jpg", "What is the dog doing?", True),
        ("holiday.png", "Which file is selected?", False),
        ("The window shows a folder whose only file is a picture named holiday.png", "Describe the image.", False),
        ("550e8400-e29b-41d4-a716-446655440000", "What is the order's ID?", False),
        ("report.png", "Which attachment is the largest?", False),
        ("Photo 51", "Describe the image.", False),
        ("20240301", "What is the date?", False),
    ],
)
def test_file_names(answer, question, expected):
    assert is_file_name(answer, question) == expected


def test_requests_for_a_caption_are_told_from_other_questions():
    requests = [
        "<image>",
        "<image>\nDescribe the image concisely.",
        "Provide a brief description of the given image.\n<image>",
        "Offer a succinct explanation of the picture presented.",
        "Summarize the visual content of the image.",
        "Present a compact description of the photo's key features.",
        "Write a terse but informative summary of the picture.",
        "Create a compact narrative representing the image presented.",
        "What is in the photo?",
        "Write a short caption.",
        "이 사진을 자세히 설명해 줘.",
    ]
    others = [
        "How many dogs are in the photo?",
        "Describe the man's hat.",
        "Describe the image region [0.1, 0.2, 0.3, 0.4].",
    ]
    assert [text for text in requests + others if asks_for_description(text)] == requests


def test_only_learned_answers_are_judged_and_thinking_is_no_answer():
    def signals(*replies):
        turns = [
            turn for reply in replies for turn in ({"role": "user", "content": "Why?"}, {"role": "assistant"} | reply)
        ]
        return measure_answers(list(answers_of(turns)))

    assert signals({"content": "I can't help with that.", "weight": 0}, {"content": "Rain."}) == (5, 0, 0, 0)
    assert signals({"content": "Rain."}, {"content": "I can't help with that."}).refusals == 1
    assert measure_answers([Answer("Book a flight.", "I can't help with that.", True, False)], has_tools=True)[2] == 0
    assert signals({"content": "<think>It may be rain.</think>\n"}).answer_chars == 0
    for nothing in ("\u200b \u200b", "<|im_end|>", "<think>Hm.</think><answer> </answer>"):
        assert signals({"content": nothing}).answer_chars == 0
    assert signals({"content": "", "tool_calls": [{}]}).answer_chars is None
