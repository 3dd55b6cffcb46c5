import json

import pytest

from jori.infra.errors import RunError, UserError
from jori.infra.models.service import BadReply
from jori.tasks.data.prompts import default_prompts
from jori.tasks.evaluation.compare import compare
from jori.tasks.evaluation.judging import judge_request, read_verdict
from jori.tasks.evaluation.scoring import Answered, reply_row
from jori.tasks.evaluation.setup import PROMPTS
from tests.helpers import read_table, write_jsonl
from tests.model_server import ModelServer, error
from tests.tasks.evaluation.test_flow import echo, evaluate, prepare, scores, served
from tests.tasks.evaluation.test_public_benchmarks import ASKED, items_of, with_images, write_table


def role(name, server):
    return f"models.{name}.url={server.url}", f"models.{name}.name=large"


def mm_vet(folder, *verdicts):
    """The judge finds its verdict in the question."""
    with_images(folder, "images/a.png")
    row = {"imagename": "a.png", "answer": "a<AND>b", "capability": ["ocr", "math"]}
    rows = {f"v1_{n}": row | {"question": f"Why {n}? «{verdict}»"} for n, verdict in enumerate(verdicts)}
    (folder / "mm-vet.json").write_text(json.dumps(rows, indent=1))
    return folder


def test_a_judges_failures_are_counted_and_no_reply_is_paid_for_twice(tmp_path):
    source, out = mm_vet(tmp_path / "in", "1.0", "0.5", "0.0", "Hard to say"), tmp_path / "out"
    with ModelServer(lambda call: "<think>Hm</think>Because {{ reference }}") as server, ModelServer(echo) as judge:
        with pytest.raises(UserError, match="mm-vet needs a judge model"):
            prepare(source, out, *served(server))
        settings = *served(server), *role("judge", judge)
        with pytest.raises(RunError, match=r"no verdict on 1 of the 4 items of mm-vet.*Hard to say"):
            evaluate(source, out, *settings)
        assert (len(server.calls), len(judge.calls)) == (4, 6)
        manifest = evaluate(source, out, *settings, "max_judge_failures=0.25")
    assert manifest.work.model_calls == 0
    assert "no verdict on 1 of the 4" in manifest.warnings[0]
    wanted = {"score": 0.5, "judge_failed": 0.25, "unparsed": 0}
    assert scores(out, "capability=ocr") == {("mm-vet", metric): value for metric, value in wanted.items()}
    assert "a <AND> b\n\n[Reply]\nBecause {{ reference }}\n" in judge.calls[0].text
    assert [(row["id"], row["problem"]) for row in read_table(out, "replies")][2:] == [
        ("v1_2", None),
        ("v1_3", "judge_failed"),
    ]
    assert all(text in (out / manifest.report).read_text() for text in ("No verdict", "rated by large", "<h5>Judge"))


def test_a_request_that_the_judges_server_refuses_gives_no_score(tmp_path):
    refusing = ModelServer(
        lambda call: error(400, "This model's maximum context length is 8") if echo(call) == "x" else "1"
    )
    with ModelServer(echo) as server, refusing as judge, pytest.raises(RunError, match="the judge failed"):
        evaluate(mm_vet(tmp_path / "in", "1", "x"), tmp_path / "out", *served(server), *role("judge", judge))


def test_llava_bench_joins_its_three_files_and_divides_by_the_references_total(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    with_images(source, "images/a.png")
    asked = ["«5 10\nGood.»", "«5 8»", "Silent «2 1»"]
    write_jsonl(
        source / "questions.jsonl", [{"question_id": n, "image": "a.png", "text": text} for n, text in enumerate(asked)]
    )
    write_jsonl(source / "answers_gpt4.jsonl", [{"question_id": n, "text": f"Model answer {n}"} for n in range(3)])
    write_jsonl(source / "context.jsonl", [{"id": "a", "image": "a.png", "caption": "A beach."}])
    with ModelServer(lambda call: "<think>" if "Silent" in call.text else "Sand") as server, ModelServer(echo) as judge:
        evaluate(source / "questions.jsonl", out, *served(server), *role("judge", judge))
    assert all("A beach." in call.text and "Model answer" in call.text and not call.urls for call in judge.calls)
    relative = compare([str(out)], [str(out)])[0]
    assert (relative["metric"], relative["value"], relative["difference"]) == ("relative", pytest.approx(18 / 12), 0)
    assert relative["low"] < 1.5 < relative["high"]


@pytest.mark.parametrize(
    ("name", "row", "shown", "verdict", "score"),
    [
        (
            "c.json",
            ASKED | {"answer": "7", "grading_query": "Is {PREDICTION} 7?"},
            "Is 일곱 7?",
            '```json\n{"score": 1}```',
            1,
        ),
        ("c.json", {"figure_id": 3, "query": "?", "answer": "0.25", "inst_category": 4}, "0.25", '{"score": 0}', 0),
        (
            "m.json",
            {"image": "http://host/x/a.png", "instruction": "Rhyme", "components": ["x"], "component_weight": [10]},
            "(10 points): x",
            "**Total score: 7/10**.",
            0.7,
        ),
        ("KOFFVQA.json", ASKED | {"answer": "일곱이면 10점"}, "일곱이면 10점", "1. 맞음\nScore: 8/10", 0.8),
        (
            "k.json",
            ASKED | {"question": "무엇인가요?", "gpt_answer": "칠", "caption": "숫자"},
            "[어시스턴트 2]\n일곱",
            "8, 6",
            0.6,
        ),
    ],
)
def test_each_judged_layout_shows_the_judge_what_it_needs(tmp_path, name, row, shown, verdict, score):
    with_images(tmp_path, "a.png", "3.jpg", "host/x/a.png")
    (tmp_path / name).write_text(json.dumps([row]))
    (item,) = items_of(tmp_path / name)
    *pictures, text = judge_request(default_prompts(PROMPTS), item, "일곱", ["picture"]).parts
    assert shown in text
    assert bool(pictures) == (item.layout == "mia-bench")
    assert reply_row(None, {}, item, Answered("일곱", judgement=verdict))["score"] == score
    in_english = reply_row(None, {}, item, Answered("Seven", judgement=verdict))["score"]
    assert in_english == (0 if item.layout == "koffvqa" else score)


@pytest.mark.parametrize(
    ("kind", "verdict"),
    [
        *[("mm_vet", text) for text in ("7", "1 out of 10", "1/10", "-1", "1. The reply has", "")],
        *[("llava_bench", text) for text in ("8", "8 11", "Assistant 1 is better")],
        *[
            ("open_answer", text)
            for text in ("Score: 85", "Score: 4/5", "Good", "The reply says 3, and so it is wrong.")
        ],
        ("charxiv", '{"score": 10}'),
        ("mia_bench", "total score: 0/0"),
    ],
)
def test_a_verdict_in_another_form_or_range_is_no_score(kind, verdict):
    with pytest.raises(BadReply):
        read_verdict(kind, verdict)


def test_a_gui_benchmark_is_translated_once_and_its_translations_can_be_reused_and_corrected(tmp_path):
    source, out = tmp_path / "screenspot_web_v2.jsonl", tmp_path / "out"
    with_images(tmp_path, "a.png")
    korean = {"close the tab": "탭 닫기", "open page 12": "12쪽 열기"}
    write_jsonl(source, [{"img_filename": "a.png", "bbox": [2, 2, 8, 8], "instruction": text} for text in korean])
    tries = {"close the tab": iter(["close the tab", "탭 닫기"]), "open page 12": iter(["쪽 열기", "12쪽 열기"])}
    translating = ModelServer(lambda call: next(tries[call.text.rpartition("Instruction: ")[2]]))
    with ModelServer(lambda call: "[0.2, 0.2]" if "탭 닫기" in call.text else "[0.9, 0.9]") as server, translating:
        settings = *served(server), "gui.coordinates=0-1", "translate=ko"
        with pytest.raises(UserError, match="needs a translator model"):
            prepare(source, out, *settings)
        evaluate(source, out, *settings, *role("translator", translating))
        assert scores(out, "platform=web")["screenspot-v2-ko", "accuracy"] == 0.5
        table = read_table(out, "translations")
        assert {row["original"]: row["translation"] for row in table} == korean
        assert not any(call.urls for call in translating.calls)

        evaluate(source, tmp_path / "again", *settings, f"translations={out}")
        assert read_table(tmp_path / "again", "translations") == table
        corrected = write_table(tmp_path / "fixed.csv", [table[0] | {"translation": "탭을 닫으세요"}, table[1]], ",")
        evaluate(source, tmp_path / "again", *settings, f"translations={corrected}")
    assert scores(tmp_path / "again")["screenspot-v2-ko", "accuracy"] == 0
    assert len(translating.calls) == 4
    with pytest.raises(UserError, match="Only a GUI benchmark"):
        items_of(mm_vet(tmp_path / "in", "1"), translate="ko")
