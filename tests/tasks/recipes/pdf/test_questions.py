"""Several questions per chunk, questions across pages, twins, traces, and the verifier's own solution."""

import random

import pytest

from jori.flows.catalog import load
from jori.infra import storage
from jori.infra.models.service import BadReply
from jori.infra.runner import InProcess
from jori.infra.settings import load_settings
from jori.tasks.export.write import prepare_export, write_export
from jori.tasks.recipes.pdf.records import spread_sets
from jori.tasks.recipes.pdf.replies import thinking_in
from tests.helpers import forecast, photo, read_table
from tests.model_server import ModelServer, error
from tests.pdf_runs import mark, pages_shown, run_pdf, script, solution, verification
from tests.plugin_runs import write_plugin

THOUGHT = "1쪽의 표에서 두 값을 찾아 서로 빼면 된다."
EVERYTHING = "questions.per_chunk=2", "questions.unanswerable=1", "cross_page.questions=1", "thinking.enabled=true"
ONLY_ACROSS = "questions.per_chunk=0", "cross_page.questions=1"


def run(tmp_path, *assignments, pages=2, documents=1, thinker=lambda call: f"<think>{THOUGHT}</think>7", **replies):
    for document in range(documents):
        (folder := tmp_path / "in" / ("a" * (document + 1))).mkdir(parents=True, exist_ok=True)
        for page in range(1, pages + 1):
            if not (path := folder / f"{page}.png").exists():
                path.write_bytes(photo(64, 64, "PNG", seed=f"{document} {page}"))
    replies["markdown"] = lambda call: thinker(call) if pages_shown(call) else None
    with ModelServer(script(**replies)) as server:
        return run_pdf(tmp_path / "in", tmp_path / "out", server, *assignments), server


def problems(result):
    return [[attempt["problem"] for attempt in row["attempts"]] for row in result.signals if row["attempts"]]


def test_the_verifier_solves_before_it_sees_the_answer(tmp_path):
    result, server = run(tmp_path, Solution=lambda call: solution(call, answer="내가 푼 값"))
    (row,), (solved,), (verified,) = result.kept, server.of("Solution"), server.of("Verification")
    assert solved.model == "large" and len(solved.urls) == 2 and solved.answered <= verified.arrived
    assert row["question"] in solved.text and row["answer"] not in solved.text
    assert row["answer"] in verified.text and row["solution"] == "내가 푼 값" and "내가 푼 값" in verified.text


@pytest.mark.parametrize(("answerable", "problem"), [(False, "not_answerable"), (True, "off_schema")])
def test_a_question_that_the_verifier_cannot_solve_is_never_shown_with_its_answer(tmp_path, answerable, problem):
    result, server = run(tmp_path, Solution=lambda call: solution(call, answerable=answerable, answer=" "))
    assert problems(result) == [[problem] * 2] and not server.of("Verification")


def test_a_chunk_gets_questions_of_different_types_and_more_reuse_the_earlier_ones(tmp_path):
    first, _ = run(tmp_path, "questions.per_chunk=2")
    result, server = run(tmp_path, "questions.per_chunk=4")
    assert result.kept[:2] == first.kept and len({row["type"] for row in result.kept}) == 4
    assert result.kept_ids == [f"a#pages=1-2&question={number}" for number in (1, 2, 3, 4)]
    _, last = server.of("ReasoningQuestion")
    assert all(row["question"] in last.text for row in result.kept[:3])


@pytest.mark.parametrize(
    ("second", "problem"),
    [
        ({"possible": False, "type": None, "question": "", "answer": ""}, "not_possible"),
        ({"type": "cause", "question": "다른 질문", "answer": "답"}, "off_schema"),
        ({"type": "comparison", "question": " 왜  그런가? ", "answer": "답"}, "repeated"),
    ],
)
def test_basic_questions_take_the_places_that_the_writer_cannot_fill(tmp_path, second, problem):
    first = {"type": "cause", "question": "왜 그런가?", "answer": "답"}
    result, _ = run(
        tmp_path, "questions.per_chunk=3", ReasoningQuestion=lambda call: second if "그런가" in call.text else first
    )
    assert problems(result) == [[None], [problem, None], [problem, None]]
    assert len({row["type"] for row in result.kept}) == 3


def test_a_question_across_pages_is_asked_with_the_whole_document(tmp_path):
    result, server = run(tmp_path, *ONLY_ACROSS, pages=6)
    (row,) = result.kept
    assert (row["id"], row["kind"], row["evidence_pages"]) == ("a#pages=1-6&cross_page=1", "cross_page", [1, 6])
    assert row["required_pages"] == [1, 6]
    assert len(row["images"]) == len(server.of("Solution")[0].urls) == 6
    assert len(server.of("EduLabel")) == 2 == next(one.calls for one in result.manifest.usage if one.purpose == "label")


@pytest.mark.parametrize(
    "replies",
    [
        {"Solution": lambda call: solution(call, evidence_pages=[1, 5, 99])},
        {"Verification": lambda call: verification(call, evidence_pages=[6])},
    ],
)
def test_one_that_nearby_pages_answer_is_rejected(tmp_path, replies):
    assert problems(run(tmp_path, *ONLY_ACROSS, pages=6, **replies)[0]) == [["nearby"]]


@pytest.mark.parametrize(("pages", "score"), [(5, 3), (6, 0)])
def test_a_short_or_worthless_document_gets_none(tmp_path, pages, score):
    _, server = run(tmp_path, *ONLY_ACROSS, pages=pages, EduLabel=lambda call: {"score": score})
    assert not server.of("CrossPageQuestion")


def test_a_server_that_takes_few_images_gets_smaller_sets_that_are_still_far_apart(tmp_path):
    def limited(call):
        return error(400, "At most 4 image(s) may be provided in one prompt.") if len(call.urls) > 4 else None

    flags = *ONLY_ACROSS, "models.give_up_after=2"
    result, _ = run(tmp_path, *flags, pages=8, documents=2, CrossPageQuestion=limited)
    assert [row["pages"] for row in result.kept] == [[1, 3, 5, 7], [2, 4, 6, 8]] * 2
    assert not result.rejected


def test_sets_hold_each_page_once_and_reach_across_the_document():
    rng = random.Random(0)
    for _ in range(300):
        numbers, most = list(range(1, rng.randint(2, 400))), rng.randint(2, 64)
        sets = spread_sets(numbers, most)
        assert sorted(page for pages in sets for page in pages) == numbers and len(sets) == -(-len(numbers) // most)
        assert all(pages == sorted(pages) and 0 < len(pages) <= most for pages in sets)
        assert most < 16 or all(pages[-1] - pages[0] >= len(numbers) // 2 - 2 for pages in sets)


def test_a_twin_is_verified_as_unanswerable_and_trains_only_with_the_pages_that_were_searched(tmp_path):
    result, server = run(tmp_path, "questions.unanswerable=1", "cross_page.questions=1", pages=6)
    twins = [row for row in result.kept if row["kind"] == "unanswerable"]
    assert [row["twin_of"] for row in twins] == [row["id"] for row in result.kept if row not in twins]
    assert len(twins) == 3
    assert [row["standalone"] for row in twins] == [False, False, True]
    assert twins[0]["images"] == result.kept[0]["images"] and twins[0]["answer"] == "알 수 없습니다."
    prompts = {call.text.partition("</question>")[2] for call in server.of("Solution")}
    assert len(prompts) == 1


@pytest.mark.parametrize(
    ("replies", "reason"),
    [
        ({"Solution": lambda call: solution(call, answerable=True)}, "answerable"),
        ({"TwinVerification": lambda call: verification(call, correct=False)}, "incorrect"),
        ({"Twin": lambda call: {"possible": False}}, "not_possible"),
    ],
)
def test_a_twin_that_fails_leaves_its_original(tmp_path, replies, reason):
    result, _ = run(tmp_path, "questions.unanswerable=1", **replies)
    assert len(result.kept) == 1 and result.reasons == {"a#pages=1-2&question=1&twin": ("questions", reason)}


def test_traces_are_a_table_that_exports_and_follows_kept(tmp_path):
    plugin = write_plugin(tmp_path / "p.py", "@jori.signal(max=0)\ndef twin(row):\n    return row.id.count('twin')")
    result, server = run(tmp_path, *EVERYTHING, f"plugins={plugin}")
    traces = read_table(tmp_path / "out", "traces")
    assert [row["id"] for row in traces] == result.kept_ids and len(traces) == 2
    assert traces[0]["messages"][1]["content"] == f"<think>\n{THOUGHT}\n</think>\n\n{result.kept[0]['answer']}"
    assert not any(result.kept[0]["answer"] in call.text for call in server.of(None))
    export = prepare_export(str(tmp_path / "out"), "llama-factory", str(tmp_path / "to"), "traces")
    assert write_export(InProcess(), export).rows == 2


def test_a_trace_requires_the_pages_that_it_names(tmp_path):
    thought = "3쪽에는 없고 [Page 4]에는 2.5%와 15가 있다. 그 둘을 견주면 된다.\n답: 7"
    run(tmp_path, *ONLY_ACROSS, "thinking.enabled=true", pages=6, thinker=lambda call: thought)
    assert read_table(tmp_path / "out", "traces")[0]["required_pages"] == [1, 3, 4, 6]


@pytest.mark.parametrize("flaw", ["disagrees", "incorrect", "mentions_instructions", "no_thinking"])
def test_a_trace_that_fails_is_counted_and_its_question_stays(tmp_path, flaw):
    found = {"agrees": flaw != "disagrees", "correct": flaw != "incorrect", "mentions_instructions": "_ins" in flaw}
    thinker = {"thinker": lambda call: "7"} if flaw == "no_thinking" else {}
    result, _ = run(tmp_path, "thinking.enabled=true", TraceVerification=lambda call: found, **thinker)
    assert len(result.kept) == 1 and not read_table(tmp_path / "out", "traces")
    assert result.signals[-1]["attempts"][0]["trace"] == flaw
    assert f'<td>{flaw}<td class="n">1' in (tmp_path / "out" / result.manifest.report).read_text()


@pytest.mark.parametrize(
    "reply",
    [
        f"<think>\n{THOUGHT}\n</think>\n\n풀이입니다.\n답: 7",
        f"{THOUGHT}</think>7",
        f"<thinking>{THOUGHT}</thinking>\nAnswer: 7",
        f"<think>\n\n</think>\n\n{THOUGHT}\n\n**Final Answer:** 7",
        f"{THOUGHT}\n\n---\n\n### **답**: 7",
    ],
)
def test_thinking_is_found_however_it_is_marked(reply):
    assert thinking_in(reply) == THOUGHT


@pytest.mark.parametrize("reply", ["", "Answer: 7", f"<think>{THOUGHT}", f"<think></think>답: 7\n{THOUGHT}"])
def test_a_reply_without_finished_thinking_gives_no_trace(reply):
    with pytest.raises(BadReply):
        thinking_in(reply)


NUMBER = "900101-1234567"


@pytest.mark.parametrize(
    "replies",
    [
        {"Solution": lambda call: solution(call, work=NUMBER) if "멀리" in call.text else None},
        {"Twin": lambda call: {"question": "없는 질문", "answer": NUMBER}},
        {"thinker": lambda call: f"<think>{THOUGHT} {NUMBER}</think>7"},
    ],
)
def test_a_personal_number_in_any_reply_rejects_the_document_and_is_purged(tmp_path, replies):
    result, _ = run(tmp_path, *EVERYTHING, "cross_page.max_pages=4", pages=8, **replies)
    assert result.reasons == {"a": ("pii", "resident")}
    assert not any(NUMBER.encode() in storage.read(file.path) for file in storage.list_files(str(tmp_path / "out")))


def test_tune_foresees_every_kind_of_question(tmp_path):
    def verdict(call):
        return verification(call, confidence=random.Random(mark(call.text)).choice([0.3, 0.6, 0.95]))

    replies = {"Verification": verdict, "TwinVerification": verdict, "pages": 12}
    flags = "questions.per_chunk=3", "cross_page.questions=2", "cross_page.max_pages=8", "questions.unanswerable=0.5"
    before = run(tmp_path, *flags, "questions.min_confidence=0.9", **replies)[0].manifest

    def tune(*assignments):
        settings = load_settings(load("pdf", "settings"), None, assignments, before.settings)
        return forecast(tmp_path / "out", before, settings)

    assert tune() == (before.stages, [])
    stages, unknown = tune("questions.min_confidence=null")
    assert "as twins" in unknown[0]
    assert (
        stages == run(tmp_path, *flags, "questions.min_confidence=null", **replies)[0].manifest.stages != before.stages
    )
