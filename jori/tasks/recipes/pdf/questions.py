"""Write a question, verify it from the pixels, and fall back to a simpler one."""

from typing import Annotated, Literal, NamedTuple, get_args

from pydantic import AfterValidator, BaseModel, Field

from jori.infra.models.client import Bill, Client
from jori.infra.models.requests import Picture, Request
from jori.infra.models.service import BadReply
from jori.schemas.pdf import BasicType, ReasoningType
from jori.tasks.data.conversations.conversation import page_label
from jori.tasks.data.prompts import fill
from jori.tasks.data.text.normal import nfc
from jori.tasks.engine.rules import Verdict
from jori.tasks.recipes.pdf.chunks import even_chunks, excerpt, tagged
from jori.tasks.recipes.pdf.records import Attempt, Document, Outcome, Topic
from jori.tasks.recipes.pdf.setup import Setup

_WRITING_TEMPERATURE = 0.7
_UNKNOWN = {"ko": "알 수 없음", "en": "unknown"}
_FAILURES = {
    "incorrect": "The verifier finds the answer wrong.",
    "no_evidence": "The verifier names no page as evidence.",
    "evidence_outside": "The verifier names a page that it was not shown.",
    "not_standalone": "The answer would change with the whole document.",
}


def _said(text: str) -> str:
    if not text.strip():
        raise ValueError("it is empty")
    return nfc(text.strip())


Said = Annotated[str, AfterValidator(_said)]


class EduLabel(BaseModel):
    score: Literal[0, 1, 2, 3, 4, 5]


class ReasoningQuestion(BaseModel):
    type: ReasoningType
    question: Said
    answer: Said


class BasicQuestion(BaseModel):
    type: BasicType
    question: Said
    answer: Said


class Verification(BaseModel):
    check: str = ""  # first, so that the verifier works it out before it decides
    correct: bool
    evidence_pages: list[Annotated[int, Field(ge=-1_000_000, le=1_000_000)]]
    confidence: float = Field(ge=0, le=1)
    difficulty: Literal["easy", "medium", "hard"]
    standalone: bool


def kind_of(type: str) -> str:
    return "basic" if type in get_args(BasicType) else "reasoning"


async def label(client: Client, bill: Bill, setup: Setup, language: str, text: str) -> int:
    request = Request("label", [fill(setup.prompts, "label", language, text=text)], setup.settings.questions.max_tokens)
    return (await client.ask_for(bill, "writer", request, EduLabel)).score


class Sitting(NamedTuple):
    """The writer and the verifier, at one document."""

    client: Client
    setup: Setup
    output: str
    document: Document
    bill: Bill
    said: list[str]  # all that they said

    def shown(self, pages: list[int]) -> list[str | Picture]:
        return [
            part
            for page in self.document.at(pages)
            for part in (page_label(page.number, self.document.language), Picture.stored(f"{self.output}/{page.image}"))
        ]

    def to_write(self, shown: list[str | Picture], pages: list[int], name: str, **values: str) -> Request:
        language, metadata = self.document.language, self.document.metadata
        unknown = dict.fromkeys(("expected_reader", "domain", "author_expertise"), _UNKNOWN.get(language, "unknown"))
        values |= (metadata.model_dump() if metadata else unknown) | {"markdown": tagged(self.document.at(pages))}
        prompt = fill(self.setup.prompts, name, language, **values)
        max_tokens = self.setup.settings.questions.max_tokens
        return Request("question", [*shown, prompt], max_tokens, _WRITING_TEMPERATURE, transcript=self.said)

    async def verify(self, shown: list[str | Picture], pages: list[int], attempt: Attempt) -> Attempt:
        """The verifier never sees the Markdown, so it cannot repeat the reader's mistakes."""
        settings, question, answer = self.setup.settings, attempt.question or "", attempt.answer or ""
        prompt = fill(self.setup.prompts, "verify", self.document.language, question=question, answer=answer)
        request = Request("verify", [*shown, prompt], settings.questions.max_tokens, transcript=self.said)
        verdict = await self.client.ask_for(self.bill, "verifier", request, Verification)
        verdict.evidence_pages = sorted(set(verdict.evidence_pages))
        attempt = attempt.model_copy(update=verdict.model_dump())
        return attempt.model_copy(update={"problem": first_problem(attempt, pages, settings.questions.min_confidence)})

    def failure(self, attempt: Attempt, detail: str | None = None) -> Verdict:
        verdict = Verdict(
            stage="questions", reason=str(attempt.problem), detail=detail or _FAILURES.get(str(attempt.problem))
        )
        if attempt.problem == "low_confidence":
            verdict.value, verdict.threshold = attempt.confidence, self.setup.settings.questions.min_confidence
        return verdict


def first_problem(verified: Attempt, pages: list[int], min_confidence: float | None) -> str | None:
    problems = {
        "incorrect": not verified.correct,
        "no_evidence": not verified.evidence_pages,
        "evidence_outside": not set(verified.evidence_pages or ()) <= set(pages),
        "low_confidence": (verified.confidence or 0) < (min_confidence or 0),
    }
    return next((name for name, holds in problems.items() if holds), None)


def falls_back(kind: str, problem: str | None) -> bool:
    """Whether a basic question is to follow this one. Pages that are too long would be so for it too."""
    return kind == "reasoning" and problem not in (None, "too_long")


def too_low(score: float, least: float | None) -> Verdict | None:
    if least is not None and score < least:
        return Verdict(stage="edu", reason="low_score", value=score, threshold=least)
    return None


async def question_chunk(min_score: float | None, sitting: Sitting, topic: Topic) -> list[Outcome]:
    score = None
    if topic.needs_label:
        text = excerpt(sitting.document.at(topic.pages))
        try:
            score = await label(sitting.client, sitting.bill, sitting.setup, sitting.document.language, text)
            verdict = too_low(score, min_score)
        except BadReply as bad:
            verdict = Verdict(stage="edu", reason=bad.reason, detail=bad.detail)
        if verdict:
            return [Outcome(pages=topic.pages, label=score, verdict=verdict)]
    return [outcome.model_copy(update={"label": score}) for outcome in await _question(sitting, topic.pages)]


async def _question(sitting: Sitting, pages: list[int]) -> list[Outcome]:
    shown, outcome = sitting.shown(pages), Outcome(pages=pages)
    schemas: dict[str, type[ReasoningQuestion | BasicQuestion]] = {
        "reasoning": ReasoningQuestion,
        "basic": BasicQuestion,
    }
    for kind, schema in schemas.items():
        attempt, detail = Attempt(kind=kind), None
        try:
            written = await sitting.client.ask_for(sitting.bill, "writer", sitting.to_write(shown, pages, kind), schema)
            attempt = Attempt(kind=kind, **written.model_dump())
            attempt = await sitting.verify(shown, pages, attempt)
        except BadReply as bad:
            if bad.reason == "too_long" and len(pages) > 1:
                halves = even_chunks(pages, -(-len(pages) // 2))
                return [outcome for half in halves for outcome in await _question(sitting, half)]
            attempt.problem, detail = bad.reason, bad.detail
        outcome.attempts.append(attempt)
        outcome.verdict = sitting.failure(attempt, detail) if attempt.problem else None
        if not falls_back(kind, attempt.problem):
            break
    return [outcome]
