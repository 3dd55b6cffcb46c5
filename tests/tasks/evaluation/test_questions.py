"""What `evaluate` asks for a row with options, and how it reads the row's key."""

import json

import pytest

from jori.infra.errors import UserError
from jori.tasks.evaluation.question_layouts import choice
from tests.helpers import photo, read_table
from tests.model_server import ModelServer
from tests.pdf_runs import write_pdfs
from tests.tasks.evaluation.test_flow import echo, evaluate, served

COLOURS = ["red", "green", "blue"]
NAN = float("nan")


@pytest.fixture
def ask(tmp_path):
    """Gives the prompts, the rows of `replies` and the manifest."""
    (tmp_path / "a.jpg").write_bytes(photo(40, 30))
    with ModelServer(echo) as server:

        def ask(*rows):
            (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"image": "a.jpg"} | row) + "\n" for row in rows))
            server.calls.clear()
            manifest = evaluate(tmp_path / "rows.jsonl", tmp_path / "out", *served(server), "models.concurrency=1")
            return [call.text for call in server.calls], read_table(tmp_path / "out", "replies"), manifest

        yield ask


def row(reply="B", **fields):
    return {"question": f"Which? «{reply}»", "answer": "B"} | fields


def test_every_field_of_the_question_is_asked_and_none_that_answers_it(ask):
    told = {name: f"Text of {name}." for name in ("hint", "context", "passage", "Paragraph", "question_prompt")}
    hidden = {
        name: f"The {name} says that it is the second of them." for name in ("lecture", "solution", "explanation")
    }
    (prompt,), _, manifest = ask(row(options=COLOURS, system_prompt="Be brief.", **told, **hidden))
    assert all(prompt.count(text) == 1 for text in told.values())
    assert not any(text in prompt for text in hidden.values())
    assert not manifest.warnings
    plain = ask(row(options=COLOURS))[0]
    for empty in (None, "", "nan", NAN, []):
        assert ask(row(options=COLOURS, hint=empty))[0] == plain


def test_a_prompt_that_says_more_than_the_question_is_asked(ask):
    (prompt,), _, _ = ask(row(choices=["x", "y"], prompt="Two points are circled. Which? «B»\n(A) x\n(B) y"))
    assert "Two points are circled. Which? «B»\nA. x\nB. y\n" in prompt


PASSAGE = "Mina put the red box in the garage before she left."


@pytest.mark.parametrize(
    "field",
    [
        {"story": PASSAGE},
        {"caption": "A red box."},
        {"statements": [PASSAGE, PASSAGE]},
        {"본문": "민아는 빨간 상자를 차고에 두었다."},
        {"material": "小明把红色的箱子放在车库里，然后离开了家。"},
        {"figure": "a.jpg", "image": None},
    ],
)
def test_a_field_that_the_model_would_not_see_refuses_the_benchmark(ask, field):
    name = next(iter(field))
    with pytest.raises(UserError, match=f"`{name}`"):
        ask(row(options=COLOURS, **field))
    assert ask(row(options=COLOURS, **{f"meta_{name}": field[name]}, label=0, level="Grade 3, easy"))[1][0]["score"]


def test_a_passage_or_a_picture_under_another_name_is_asked(ask, tmp_path):
    for name in ("question_context", "지문", "input"):
        assert ask(row(options=COLOURS, **{name: PASSAGE}))[0][0].count(PASSAGE) == 1
    turns = [{"from": "human", "value": "<image>Which?\nA. red\nB. green"}, {"from": "gpt", "value": "B"}]
    assert PASSAGE in choice({"image": "a.jpg", "hint": PASSAGE, "conversations": turns}, "").text
    for name in ("img_path", "image_url", "image_file"):
        item = choice(row(options=COLOURS, **{name: "a.jpg"}), "")
        assert (item.references, item.text.count("<image>")) == (["a.jpg"], 1)


def test_other_layouts_ask_their_context_too(ask, tmp_path):
    write_pdfs(tmp_path, report=1)
    for fields in (
        {"image": None, "image_1": "a.jpg", "question_type": "open"},
        {"deck_name": "d", "images": ["a.jpg"]},
        {"doc_id": "report.pdf", "answer_format": "Str"},
    ):
        assert "It is 2020.\nWhich?" in ask(row(context="It is 2020.", **fields))[0][0]


@pytest.mark.parametrize(
    "options",
    [
        *({"A": "red", "B": "None", "C": empty, "D": empty} for empty in ("", " ", None, NAN, "nan")),
        {"options": ["red", "None", None, ""]},
        {"options": "['red', 'None', nan]"},
        {"options": "[['red', 'None']]"},
        {"options": [["red"], ["None"]]},
        {"options": "{'A': 'red', 'B': 'None', 'C': None}"},
        {"options": NAN, "choices": '["red", "None"]'},
        {"options": [], "A": "red", "B": "None"},
    ],
)
def test_empty_options_are_left_out_and_none_is_an_option(ask, options):
    prompts, replies, _ = ask(row("B", **options), row("None", **options), row("A", **options), row("C", **options))
    assert all("»\nA. red\nB. None\nAnswer with the letter" in prompt for prompt in prompts)
    assert [reply["score"] for reply in replies] == [1, 1, 0, 0]


def test_options_after_an_empty_one_keep_their_letters(ask):
    options = {"A": "red", "B": "", "C": "blue", "answer": "C"}
    prompts, replies, _ = ask(row("C", **options), row("B", **options))
    assert "\nA. red\nC. blue\n" in prompts[0]
    assert [reply["score"] for reply in replies] == [1, 0]
    with pytest.raises(UserError, match="an option that is empty"):
        ask(row(**options | {"answer": "B"}))


@pytest.mark.parametrize("key", ["AC", "A,C", "C, A", "A C", "A and C", ["A", "C"], "['A', 'C']", ["red", "blue"]])
def test_a_key_of_several_letters_is_scored_as_a_set(ask, key):
    rows = [row(reply, options=COLOURS, answer=key) for reply in ("C, A", "A", "ABC", "A or C")]
    prompts, replies, _ = ask(*rows, row("B", options=COLOURS), row("AB", options=COLOURS))
    assert [reply["score"] for reply in replies] == [1, 0, 0, 0, 1, 0]
    assert replies[0]["expected"] == "AC"
    assert all("all the right options" in prompt for prompt in prompts)


def test_other_keys(ask):
    assert ask(row("B", options=["AB", "AC", "BC"], answer="AC"))[1][0]["expected"] == "B"
    assert ask(row("B", options=COLOURS, answer=["B"]))[1][0]["expected"] == "B"
    assert ask(row("B", choices=COLOURS, answer=1, lecture=""))[1][0]["expected"] == "B"
    for key in ("A or C", "AD", 1, None, NAN, []):
        with pytest.raises(UserError, match="cannot be read as choice"):
            ask(row(options=COLOURS, answer=key))


@pytest.mark.parametrize(
    "options",
    [
        "Options: A: red, B: gray, C: blue",
        "Choices:\n(A) red\n(B) gray\n(C) blue",
        "Options: A: red, or pink, B: gray, C: Is it blue?",
        "A. red\nand wide\nB. gray\nC. blue",
    ],
)
def test_options_in_the_question(ask, options):
    rows = [{"question": f"What? «{reply}»\n{options}", "answer": "B", "hint": "Look."} for reply in ("B", "gray", "A")]
    prompts, replies, _ = ask(*rows)
    assert all(prompt.count(options) == 1 and "Look." in prompt for prompt in prompts)
    assert [reply["score"] for reply in replies] == [1, 1, 0]


@pytest.mark.parametrize(
    ("name", "reply"),
    [("hint", "A"), ("empty_options", "A"), ("mmmu_nested_options", "B"), ("mmstar_inline_options", "B")],
)
def test_the_shared_cases(shared, tmp_path, name, reply):
    with ModelServer(lambda call: reply) as server:
        evaluate(shared / f"cases/benchmarks/{name}.jsonl", tmp_path, *served(server))
    assert {found["score"] for found in read_table(tmp_path, "replies")} == {1}
    assert (name == "hint") == ("Mina put the red box" in server.calls[0].text)
