"""A scripted reader, writer and verifier, and the pdf and benchmark flows run in process."""

import hashlib
import re

from jori.flows.catalog import load
from jori.flows.checks import prepare
from jori.infra.runner import InProcess
from jori.infra.settings import load_settings
from jori.tasks.engine.run import working
from tests.helpers import article, read_result
from tests.pdfs import make_pdf

ONE_PER_CHUNK = "questions.per_chunk=1", "questions.unanswerable=0", "cross_page.questions=0"


def mark(*texts):
    return hashlib.sha1("".join(texts).encode()).hexdigest()[:12]


def pages_shown(call):
    return [int(number) for number in re.findall(r"^\[(?:Page )?(\d+)쪽?\]$", call.text, re.MULTILINE)]


def _ends(call):
    """The first page shown, and for a question across pages the last one too."""
    shown = pages_shown(call)
    return [shown[0], shown[-1]] if "멀리" in call.text else shown[:1]


def solution(call, **changes):
    is_answerable = "없는 질문" not in call.text
    return {
        "work": "찾았습니다.",
        "answerable": is_answerable,
        "answer": "풀이",
        "evidence_pages": _ends(call),
    } | changes


def allowed_types(call):
    return call.body["response_format"]["json_schema"]["schema"]["properties"]["type"]["enum"]


def _of_a_type(call, preferred):
    return _question(call, type=preferred if preferred in allowed_types(call) else allowed_types(call)[0])


def verification(call, **changes):
    passing = {"check": "맞습니다.", "agrees": True, "correct": True, "evidence_pages": _ends(call), "confidence": 0.9}
    return passing | {"difficulty": "medium", "standalone": True} | changes


def _question(call, **fields):
    return fields | {"question": f"질문 {mark(call.text)}?", "answer": f"답 {mark(*call.urls)}"}


_USUAL = {
    "markdown": lambda call: article(mark(*call.urls), 2),
    "Metadata": lambda call: {"expected_reader": "세금을 내는 자영업자", "domain": "세무", "author_expertise": "세법"},
    "EduLabel": lambda call: {"score": 3},
    "ReasoningQuestion": lambda call: _of_a_type(call, "comparison"),
    "BasicQuestion": lambda call: _of_a_type(call, "specific_text"),
    "Item": lambda call: _question(call, possible=True),
    "CrossPageQuestion": lambda call: _of_a_type(call, "integration") | {"question": f"멀리 {mark(call.text)}?"},
    "Twin": lambda call: {"possible": True, "question": f"없는 질문 {mark(call.text)}?", "answer": "알 수 없습니다."},
    "Solution": solution,
    "Verification": verification,
    "TwinVerification": lambda call: verification(call, evidence_pages=[]),
    "TraceVerification": lambda call: {"agrees": True, "correct": True, "mentions_instructions": False},
}


def script(**own):
    """By the name of the reply's schema. Where one of these gives None, the usual reply is sent."""

    def answer(call):
        name = call.schema or "markdown"
        given = own[name](call) if name in own else None
        return _USUAL[name](call) if given is None else given

    return answer


def servers(writing, verifying=None):
    return [
        f"models.default.url={writing.url}",
        "models.default.name=small",
        f"models.verifier.url={(verifying or writing).url}",
        "models.verifier.name=large",
    ]


def write_pdfs(folder, **page_counts):
    folder.mkdir(parents=True, exist_ok=True)
    for name, count in page_counts.items():
        (folder / f"{name}.pdf").write_bytes(make_pdf([f"{name} 문서의 {page + 1}쪽" for page in range(count)]))
    return folder


def run_flow(flow, source, output, *assignments, runner=None):
    settings = load_settings(load(flow, "settings"), None, assignments)
    run = prepare(flow, str(source), str(output), settings)
    run.recipe.check(run)
    with working(run, runner or InProcess(2)):
        return read_result(output, load(flow, "make_version")(run))


def run_pdf(source, output, server, *assignments, flow="pdf"):
    assignments = (*ONE_PER_CHUNK, *assignments) if flow == "pdf" else assignments
    return run_flow(flow, source, output, *servers(server), "render.longest_side=400", *assignments)
