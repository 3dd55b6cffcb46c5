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


def mark(*texts):
    return hashlib.sha1("".join(texts).encode()).hexdigest()[:12]


def pages_shown(call):
    return [int(number) for number in re.findall(r"^\[(?:Page )?(\d+)쪽?\]$", call.text, re.MULTILINE)]


def verification(call, **changes):
    passing = {"check": "맞습니다.", "correct": True, "evidence_pages": pages_shown(call)[:1], "confidence": 0.9}
    return passing | {"difficulty": "medium", "standalone": True} | changes


def _question(call, **fields):
    return fields | {"question": f"질문 {mark(call.text)}?", "answer": f"답 {mark(*call.urls)}"}


_USUAL = {
    "markdown": lambda call: article(mark(*call.urls), 2),
    "Metadata": lambda call: {"expected_reader": "세금을 내는 자영업자", "domain": "세무", "author_expertise": "세법"},
    "EduLabel": lambda call: {"score": 3},
    "ReasoningQuestion": lambda call: _question(call, type="comparison"),
    "BasicQuestion": lambda call: _question(call, type="specific_text"),
    "Item": lambda call: _question(call, possible=True),
    "Verification": verification,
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
    return run_flow(flow, source, output, *servers(server), "render.longest_side=400", *assignments)
