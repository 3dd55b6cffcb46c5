"""The educational gate: the writer's labels, or a scorer that has earned its place."""

import csv
import random

import pytest

from jori.infra.errors import UserError
from tests.helpers import article, read_table
from tests.model_server import ModelServer
from tests.pdf_runs import mark, run_pdf, script, write_pdfs

ADVERT, LESSON = "특가 할인 쿠폰 지금 구매 무료 배송", "원리 정의 증명 예제 개념 따라서 설명"


def page(seed):
    return f"{random.Random(seed).choice([ADVERT, LESSON])} {article(seed, 1)}"


def honest(call):
    return {"score": 0 if ADVERT in call.text else 4}


def run(tmp_path, documents, label, *assignments):
    source = write_pdfs(tmp_path / "in", **{f"d{number}": 3 for number in range(documents)})
    with ModelServer(script(markdown=lambda call: page(mark(*call.urls)), EduLabel=label)) as server:
        return run_pdf(source, tmp_path / "out", server, "chunks.max_pages=1", *assignments), server


def assert_only_lessons_kept(output, result, scored_by):
    lessons = {
        f"{row['document']}#pages={row['page']}-{row['page']}&question=1"
        for row in read_table(output, "pages")
        if LESSON in row["markdown"]
    }
    assert lessons and set(result.kept_ids) == lessons
    assert set(result.reasons.values()) == {("edu", "low_score")}
    assert {chunk["scored_by"] for chunk in read_table(output, "chunks")} == {scored_by}


def test_with_few_chunks_the_writer_labels_each(tmp_path):
    result, server = run(tmp_path, 4, honest)
    assert_only_lessons_kept(tmp_path / "out", result, "writer")
    assert len(server.of("EduLabel")) == 12 and len(server.of("ReasoningQuestion")) == len(result.kept)
    assert "too few" in result.manifest.gates[0].why


def test_a_chunk_that_gets_no_label_does_not_pass(tmp_path):
    result, _ = run(tmp_path, 1, lambda call: {"score": 9})
    assert not result.kept and set(result.reasons.values()) == {("edu", "off_schema")}


def test_only_the_user_turns_the_gate_off(tmp_path):
    result, server = run(tmp_path, 2, honest, "edu.min_score=null")
    assert len(result.kept) == 6 and not server.of("EduLabel")


def test_a_scorer_trained_on_a_sample_gates_the_rest_and_can_be_reused(tmp_path):
    result, server = run(tmp_path, 100, honest, "edu.samples=200")
    (gate,) = result.manifest.gates
    assert gate.agreement > gate.commonest_agreement and 160 < len(server.of("EduLabel")) < 240
    assert_only_lessons_kept(tmp_path / "out", result, "scorer")

    reused, server = run(tmp_path / "again", 3, honest, f"edu.scorer.ko={tmp_path}/out/{gate.scorer}")
    assert_only_lessons_kept(tmp_path / "again/out", reused, "scorer")
    assert not server.of("EduLabel")
    # An English scorer never scores Korean.
    other, _ = run(tmp_path / "other", 3, honest, f"edu.scorer.en={tmp_path}/out/{gate.scorer}")
    assert_only_lessons_kept(tmp_path / "other/out", other, "writer")


def test_a_scorer_that_does_not_beat_the_guess_is_not_used(tmp_path):
    result, server = run(
        tmp_path, 50, lambda call: {"score": random.Random(call.text).choice([0, 4, 4])}, "edu.samples=100"
    )
    (gate,) = result.manifest.gates
    assert (gate.scored_by, gate.scorer) == ("writer", None) and "does not clearly beat" in gate.why
    assert len(server.of("EduLabel")) == 150 and 0 < len(result.kept) < 150


def test_a_users_labels_train_the_scorer(tmp_path):
    with (tmp_path / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "score"), *((page(n), 4 * (LESSON in page(n))) for n in range(200))])
    result, server = run(tmp_path, 4, honest, f"edu.labels={tmp_path}/labels.csv")
    assert_only_lessons_kept(tmp_path / "out", result, "scorer")
    assert not server.of("EduLabel") and result.manifest.gates[0].held_out == 40


def test_the_real_labels_report_their_agreement_beside_the_guess(shared, tmp_path):
    english = "The committee met in the spring, and it agreed that the budget for the schools would rise."
    with ModelServer(script(markdown=lambda call: english)) as server:
        labels = f"edu.labels={shared}/data/edu/english_scores.csv"
        (gate,) = run_pdf(write_pdfs(tmp_path / "in", a=1), tmp_path / "out", server, labels).manifest.gates
    assert gate.trained_on + gate.held_out > 140 and 0 < gate.agreement <= gate.commonest_agreement
    assert gate.scored_by == "writer" and len(server.of("EduLabel")) == 1


@pytest.mark.parametrize("setting", ["edu.labels", "edu.scorer.ko"])
def test_a_wrong_file_is_refused_before_any_work(tmp_path, setting):
    (tmp_path / "file").write_text("neither\n")
    with pytest.raises(UserError, match="file"):
        run(tmp_path, 1, honest, f"{setting}={tmp_path}/file")
    assert not (tmp_path / "out").exists()
