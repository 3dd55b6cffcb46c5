"""VLMEvalKit's TSV, short answers and column mapping. benchmarks/scorers.py has the official scorers' side."""

import base64
import csv
import json
import random

import pytest

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.runner import InProcess
from jori.schemas.benchmarks import Benchmark
from jori.schemas.evaluate import EvaluateSettings
from jori.tasks.evaluation.benchmark_images import _list_files
from jori.tasks.evaluation.compare import compare
from jori.tasks.evaluation.reading import read_suite
from jori.tasks.evaluation.scoring import Answered, reply_row
from jori.tasks.evaluation.short_answers import SCORERS, short_answer
from jori.tasks.evaluation.sources import find_input
from tests.helpers import photo, read_table, write_jsonl
from tests.model_server import ModelServer
from tests.pictures import encoded, scene
from tests.tasks.evaluation.test_flow import echo, evaluate, scores, served

PHOTOS = [photo(32 + 8 * n, 24) for n in range(3)]
FIRST, SECOND, THIRD = (base64.b64encode(content).decode() for content in PHOTOS)


def write_table(path, rows, delimiter="\t"):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list({name: None for row in rows for name in row}), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    return path


def items_of(source, limit=None, **given):
    settings = EvaluateSettings(limit=limit)
    found = find_input(Benchmark(source=str(source), **given), "/nowhere", settings)
    return read_suite(InProcess(), [found], settings, None).items


def with_images(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(PHOTOS[0])


def circular_rows():
    """The model always says A. Only the last question has A as its key in both passes."""
    keys = {1_000_001: "B", 1: "A", 2: "B", 1_000_002: "A", 3: "A", 1_000_003: "A"}
    images = {1: FIRST, 2: SECOND, 3: "2"}
    return [
        {"index": index, "question": f'Which "{index % 10}"?', "hint": "Look\nclosely." * (index % 10 == 1)}
        | {
            "A": "None",
            "B": "dog",
            "C": "",
            "answer": key,
            "image": images.get(index, min(index % 10, 2)),
            "split": "dev",
        }
        for index, key in keys.items()
    ]


def test_a_circular_tsv_is_asked_in_vlmevalkits_words_and_counts_whole_questions(tmp_path):
    source, out = write_table(tmp_path / "MMBench_DEV_EN.tsv", circular_rows()), tmp_path / "out"
    with ModelServer(lambda call: "A") as server:
        evaluate(source, out, *served(server))
        evaluate(source, tmp_path / "less", *served(server), "leave_out=[1000001]")
    wanted = {"circular": 1 / 3, "accuracy": 4 / 6, "unparsed": 0}
    assert scores(out, "split=dev") == pytest.approx(
        {("MMBench_DEV_EN", name): value for name, value in wanted.items()}
    )
    assert [(row["metric"], row["items"]) for row in read_table(out, "scores")[:2]] == [
        ("circular", 3),
        ("accuracy", 6),
    ]
    asked = 'Hint: Look\nclosely.\nQuestion: Which "1"?\nOptions:\nA. None\nB. dog\n'
    call = next(call for call in server.calls if "Hint" in call.text)
    assert call.text.strip() == f"{asked}Please select the correct answer from the options above."
    assert base64.b64decode(call.urls[0].partition(",")[2]) == PHOTOS[0]
    assert [row["id"] for row in read_table(tmp_path / "less", "replies")] == ["2", "1000002", "3", "1000003"]
    sample = items_of(source, limit=2)
    assert (len(sample), len({item.subject for item in sample})) == (4, 2)


def test_an_extractor_reads_only_the_replies_that_name_no_option(tmp_path):
    rows = [
        {"index": n, "question": f"«{said}»", "A": "cat", "B": "dog", "answer": "B"}
        for n, said in enumerate(["B", "Woof"])
    ]
    with ModelServer(echo) as server, ModelServer(lambda call: "B") as extractor:
        roles = f"models.extractor.url={extractor.url}", "models.extractor.name=large"
        evaluate(write_table(tmp_path / "Pets.tsv", rows), tmp_path / "out", *served(server), *roles)
    assert ["Reply: Woof" in call.text for call in extractor.calls] == [True]
    assert scores(tmp_path / "out")["Pets", "accuracy"] == 1


def test_a_tsv_may_list_images_name_them_in_its_text_and_lack_them(tmp_path):
    row = {"index": 0, "question": "Is <image 2> like <image 1>?", "A": "<image 2>", "B": "no", "answer": "A"}
    rows = [row | {"image": repr([FIRST, SECOND])}, row | {"index": 1, "image": ""}]
    rows += [{"index": 2, "question": "How many?", "answer": "4", "image": THIRD}]
    several, open_question = items_of(write_table(tmp_path / "MMMU_DEV_VAL.tsv", rows))
    assert several.text == "Question: Is <image> like <image>?\nOptions:\nA. <image>\nB. no"
    assert [file.size for file in several.files] == [len(PHOTOS[n]) for n in (1, 0, 1)]
    assert (open_question.kind, open_question.id) == ("open", "2")
    assert items_of(write_table(tmp_path / "BLINK.tsv", rows[:1]))[0].text.startswith(
        "<image><image>Question: Is <image 2>"
    )


def test_slidevqas_tsv_is_scored_by_its_own_rules(tmp_path):
    row = {"index": 0, "question": "Which?", "answer": "two", "image": repr([FIRST, SECOND])}
    (item,) = items_of(write_table(tmp_path / "SLIDEVQA_MINI.tsv", [row]))
    assert (len(item.files), reply_row(None, {}, item, Answered("It is 2"))["score"]) == (2, 1)


def test_a_question_whose_right_option_was_lost_counts_as_wrong(tmp_path):
    row = {"index": 0, "question": "Which?", "A": "cat", "B": "", "C": "dog", "answer": "B"}
    (item,) = items_of(write_table(tmp_path / "Pets.tsv", [row]))
    assert item.text.endswith("A. cat\nC. dog")
    assert [reply_row(None, {}, item, Answered(letter))["score"] for letter in "ABC"] == [0, 0, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"image": "7"}, "no row with that index"), ({"image": FIRST[:301]}, "image"), ({"answer": ""}, "test split")],
)
def test_a_flawed_row_of_a_tsv_is_named(tmp_path, change, message):
    first, *others = circular_rows()
    with pytest.raises(UserError, match=f"1 row that cannot be read as vlmevalkit. Row 2: .*{message}"):
        items_of(write_table(tmp_path / "MMBench.tsv", [first | change, *others]))


def test_a_test_split_is_excluded_from_training_though_it_cannot_be_scored(tmp_path):
    rows = [{"index": n, "question": "Who?", "image": image} for n, image in enumerate([FIRST, SECOND, 0])]
    source = write_table(tmp_path / "DocVQA_TEST.tsv", rows)
    with pytest.raises(UserError, match="no answer"):
        items_of(source)
    files = _list_files(InProcess(), [str(source)], f"{tmp_path}/out", f"{tmp_path}/scratch", [])
    assert [storage.read(entry.file.path) for entry in files] == PHOTOS[:2]


ASKED = {"question": "Which?", "image": "a.png"}
NEEDLE = {"id": 0, "images_list": ["a.png"], "context": "A <image> here.", "question": "Which?"}
STAR = "Which?\nOptions: A: a cat, B: a dog, or two, C: nan, D: nan"
# The file's name and content, its layout, a reply and its score.
PUBLISHED_FORMS = [
    ("test_human.json", [{"imgname": "b.png", "query": "Which?", "label": "40"}], "chartqa", "41.9", 1),
    ("x.json", [ASKED | {"answer": "[1, 2]", "type": "human_test"}], "chartqa", "1", 0),
    ("val.json", {"data": [ASKED | {"questionId": 1, "docId": 2, "answers": ["x", "Hello"]}]}, "docvqa", "hallo", 0.8),
    (
        "val.json",
        {"data": [{"questionId": 1, "question": "?", "image_local_name": "a.png", "answers": ["ab"]}]},
        "infovqa",
        "ac",
        0.5,
    ),
    (
        "val.json",
        {"data": [{"questionId": 1, "question": "?", "page_ids": ["c", "c"], "answers": ["ab"]}]},
        "mp-docvqa",
        "AB",
        1,
    ),
    ("docvqa/val.json", [ASKED | {"answer": "['ab']"}], "docvqa", "<think>x</think><answer>ab</answer>", 1),
    ("ChartQAPro.json", [ASKED | {"answer": "40"}], "short", "41", 0),
    (
        "v.json",
        {"data": [{"question": "?", "image_id": "c", "image_classes": [], "answers": ["two"] * 2 + ["3"] * 8}]},
        "textvqa",
        "2.",
        0.6,
    ),
    (
        "o.json",
        [ASKED | {"dataset": "SVT", "question_type": "Regular", "answer": ["Exit"]}],
        "ocrbench",
        "It says EXIT.",
        1,
    ),
    (
        "OCRBench.json",
        [ASKED | {"category": "Handwritten Mathematical Expression Recognition", "answer": "['x + Y']"}],
        "ocrbench",
        "x+y",
        0,
    ),
    ("p.json", [{"question_id": 1, "image": "a.png", "text": "A cat?", "label": "no"}], "yes-no", "No, a dog.", 1),
    ("n.json", [NEEDLE | {"answer": [1, 2], "meta": {}}], "mm-niah", '{"cats": [1, 3]}', 0.5),
    ("n.json", [NEEDLE | {"answer": 1, "meta": {"choices_image_path": ["a.png", "a.png"]}}], "mm-niah", "B.", 1),
    (
        "MM_NIAH_VAL.json",
        [ASKED | {"question": "['A <image>', 'Which?']", "multi-choice options": "[None, None]", "answer": "oak"}],
        "mm-niah",
        "An oak.",
        1,
    ),
    (
        "m.json",
        [ASKED | {"question": STAR, "answer": "B", "category": "c", "l2_category": "d"}],
        "mmstar",
        "a dog, or two",
        1,
    ),
    ("ai2d/test.json", [ASKED | {"options": ["1", "2"], "answer": "1"}], "ai2d", "B", 1),
    ("k.json", [ASKED | {"id_": "Food.1", "options": ["떡", "밥"], "answer": 0}], "k-viscuit", "A", 1),
    ("k.json", [ASKED | {"choice_a": "표", "choice_b": "차트", "answer": "B"}], "k-choice", "정답은 B입니다.", 1),
    (
        "v.json",
        [
            {
                "question_id": "0",
                "image": "a.png",
                "category": "c",
                "label": "B",
                "text": "Which?\n(A) red\n(B) blue\nAnswer with the letter.",
            }
        ],
        "vstar",
        "blue",
        1,
    ),
    (
        "blink.json",
        [
            {
                "idx": "v1",
                "question": "Which?",
                "prompt": "Which?\n(A) 1\n(B) 2",
                "choices": ["1", "2"],
                "answer": "(B)",
                "sub_task": "Counting",
                "image_1": "a.png",
                "image_2": None,
            }
        ],
        "choice",
        "(B)",
        1,
    ),
    (
        "cv.json",
        [
            ASKED
            | {"idx": 0, "choices": ["1", "2"], "answer": "(A)", "filename": "img/a.png", "bbox": None, "task": "Count"}
        ],
        "choice",
        "A",
        1,
    ),
]


@pytest.mark.parametrize(("name", "content", "layout", "reply", "score"), PUBLISHED_FORMS)
def test_each_published_form_is_recognised_and_scored(tmp_path, name, content, layout, reply, score):
    path = tmp_path / "in" / name
    with_images(path.parent, "a.png", "png/b.png", "images/c.jpg")
    path.write_text(json.dumps(content))
    (item,) = items_of(path)
    assert (item.layout, item.text.count("<image>")) == (layout, len(item.files))
    assert item.files
    assert reply_row(None, {}, item, Answered(reply))["score"] == pytest.approx(score)


def test_fractional_scores_are_paired_reported_and_searched_for_in_training_data(tmp_path):
    seen, unseen = (encoded(scene(seed)) for seed in (1, 2))
    rows = [
        {"index": n, "question": f"Who signed {n}?", "answer": "['hello']", "image": base64.b64encode(image).decode()}
        for n, image in enumerate([seen, seen, unseen])
    ]
    source = write_table(tmp_path / "DocVQA_VAL.tsv", rows)
    (tmp_path / "seen.jpg").write_bytes(seen)
    turns = [{"role": "user", "content": "<image>Who signed 0?"}, {"role": "assistant", "content": "hello"}]
    write_jsonl(tmp_path / "train.jsonl", [{"messages": turns, "images": ["seen.jpg"]}])
    for name, more in (("hallo", [f"trained_on=[{tmp_path}/train.jsonl]"]), ("hello", [])):
        with ModelServer(lambda call, said=name: said) as server:
            manifest = evaluate(source, tmp_path / name, *served(server), *more)
    assert server.calls[0].text.endswith("?\nAnswer the question using a single word or phrase.")
    assert "by the layout docvqa" in manifest.evaluation.notes[0]
    replies = read_table(tmp_path / "hallo", "replies")
    assert [row["overlap"] for row in replies] == ["question", "image", None]
    assert replies[0]["subject"] == replies[1]["subject"] != replies[2]["subject"]
    assert "Partly right" in next((tmp_path / "hallo").glob("versions/*/report.html")).read_text()
    paired = compare([f"{tmp_path}/hello"], [f"{tmp_path}/hallo"])[0]
    assert (paired["metric"], paired["difference"]) == ("anls", pytest.approx(0.2))


def test_columns_are_mapped_in_any_layout(tmp_path):
    with_images(tmp_path, "a.png")
    row = {
        "문제": "무엇?",
        "보기1": "고양이",
        "보기2": "개",
        "정답": "2",
        "사진": "a.png",
        "지문 글": "잘 보고 답하세요.",
    }
    source = write_table(tmp_path / "exam.csv", [row], ";")
    columns = {
        "question": "문제",
        "options": ["보기1", "보기2"],
        "answer": "정답",
        "image": "사진",
        "context": "지문 글",
    }
    (item,) = items_of(source, columns=columns, first_option=1)
    assert (item.text, item.choices.right) == ("<image>\n잘 보고 답하세요.\n무엇?\nA. 고양이\nB. 개", 1)
    with pytest.raises(UserError, match=r"no field 답, which columns.answer names. Its fields are: 문제"):
        items_of(source, columns=columns | {"answer": "답"})

    row = {"instruction": "Close", "text": {"cn": "关闭"}, "shot": "a.png", "target": [2, 2, 9, 9]}
    write_jsonl(tmp_path / "gui.jsonl", [row])
    (item,) = items_of(tmp_path / "gui.jsonl", columns={"question": "text.cn", "image": "shot", "bbox": "target"})
    assert (item.question, item.target.numbers) == ("关闭", [2, 2, 9, 9])


def test_answers_in_sentences_are_not_taken_for_short_ones(tmp_path):
    with_images(tmp_path, "a.png")
    write_jsonl(tmp_path / "ours.jsonl", [ASKED | {"answer": "word " * 20}])
    with pytest.raises(UserError, match="layout=open"):
        items_of(tmp_path / "ours.jsonl")


def test_any_reply_scores_from_0_to_1_and_a_reference_scores_1():
    rng, pieces = random.Random(0), [*"aB 7.,%-\n[]{}'\"²한", "nan", "inf", "1e999", "the ", "dont", "json", "9" * 5000]
    references = {"needle-option": ["1"], "needle-counts": ["[1, 2]"]}
    for kind, metrics in SCORERS.items():
        keys = references.get(kind, ["Seoul 25"] * 10)
        for score in metrics.values():
            assert score(keys[0], keys) == 1
            assert all(0 <= score(short_answer("".join(rng.choices(pieces, k=3))), keys) <= 1 for _ in range(30))
