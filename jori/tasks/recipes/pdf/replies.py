"""What the writer, the verifier and the thinker say about a document: asked in a run, or looked up in `jori tune`."""

import functools
import re
from collections import Counter
from collections.abc import Coroutine, Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Protocol, Self, TypeVar

from pydantic import AfterValidator, BaseModel, Field, WithJsonSchema, create_model, model_validator

from jori.infra.concurrency import together
from jori.infra.models.client import Bill, Client
from jori.infra.models.requests import Picture, Request
from jori.infra.models.service import BadReply
from jori.schemas.pdf import BasicType, ReasoningType
from jori.tasks.data.conversations.conversation import page_label
from jori.tasks.data.prompts import fill
from jori.tasks.data.text.normal import nfc
from jori.tasks.recipes.pdf.edu import MAX_SCORE, ask_label
from jori.tasks.recipes.pdf.records import (
    CROSS_PAGE,
    UNANSWERABLE,
    Attempt,
    Document,
    Metadata,
    Topic,
    cross_page_subject,
)

if TYPE_CHECKING:
    from jori.tasks.recipes.pdf.recipe import DocumentRecipe

Result = TypeVar("Result")
_WRITING_TEMPERATURE, _THINKING_TEMPERATURE = 0.7, 0.6
_UNKNOWN = {"ko": "알 수 없음", "en": "unknown", "other": "unknown"}
_END_OF_THINKING = re.compile(r"</think(?:ing)?>", re.IGNORECASE)
_THINK_TAG = re.compile(r"</?think(?:ing)?>", re.IGNORECASE)
_ANSWER_LINE = re.compile(r"^[ #*>]{0,8}(?:final answer|answer|(?:최종 )?정?답)[ *]{0,3}[:：]", re.I | re.MULTILINE)
_MIN_TRACE_CHARS = 20


def _not_empty(text: str) -> str:
    if not text.strip():
        raise ValueError("it is empty")
    return nfc(text.strip())


NonEmptyText = Annotated[str, AfterValidator(_not_empty)]
PageNumbers = Annotated[
    list[Annotated[int, Field(ge=-1_000_000, le=1_000_000)]], AfterValidator(lambda pages: sorted(set(pages)))
]


# The names and docstrings of reply schemas are sent to the model, and so are part of the keys of stored replies.
class ReasoningQuestion(BaseModel):
    type: ReasoningType
    question: NonEmptyText
    answer: NonEmptyText


class BasicQuestion(BaseModel):
    type: BasicType
    question: NonEmptyText
    answer: NonEmptyText


class Twin(BaseModel):
    possible: bool = True
    question: str = ""
    answer: str = ""


@functools.cache
def declinable_question(name: str, types: tuple[str, ...]) -> type[BaseModel]:
    """The schema of a question of one of these types. A writer that declines need not name a type."""

    class Question(BaseModel):
        possible: bool = True
        type: Annotated[str | None, WithJsonSchema({"type": "string", "enum": list(types)})] = None
        question: str = ""
        answer: str = ""

        @model_validator(mode="after")
        def _has_wanted_type(self) -> Self:
            if self.possible and self.type not in types:
                raise ValueError(f"its type is none of {', '.join(types)}")
            return self

    return create_model(name, __base__=Question)


# In each of the verifier's schemas the working comes first, so that it is done before anything is decided.
class Solution(BaseModel):
    work: str = ""
    answerable: bool
    answer: str
    evidence_pages: PageNumbers

    @model_validator(mode="after")
    def _has_something_to_compare(self) -> Self:
        if self.answerable and not self.answer.strip():
            raise ValueError("its answer is empty")
        return self


class Verification(BaseModel):
    check: str = ""
    agrees: bool
    correct: bool
    evidence_pages: PageNumbers
    confidence: float = Field(ge=0, le=1)
    difficulty: Literal["easy", "medium", "hard"]
    standalone: bool


class TwinVerification(BaseModel):
    check: str = ""
    correct: bool
    evidence_pages: PageNumbers
    confidence: float = Field(ge=0, le=1)
    difficulty: Literal["easy", "medium", "hard"]


class TraceVerification(BaseModel):
    check: str = ""
    agrees: bool
    correct: bool
    mentions_instructions: bool


def thinking_in(reply: str) -> str:
    """A reasoning model's own thinking, or else all that another wrote before its line with the answer."""
    end = _END_OF_THINKING.search(reply)
    if not end or not _THINK_TAG.sub("", reply[: end.start()]).strip():
        end = next(reversed(list(_ANSWER_LINE.finditer(reply))), None)
    thinking = _THINK_TAG.sub("", reply[: end.start()]).strip().removesuffix("---").strip() if end else ""
    if len(thinking) < _MIN_TRACE_CHARS:
        raise BadReply("no_thinking", "The reply has no thinking that ends in an answer.")
    return nfc(thinking)


class Replies(Protocol):
    """What the models say about one document. A recipe decides from it, in a run and in `jori tune` alike."""

    document: Document

    async def label(self, pages: list[int], is_counted: bool = True) -> int:
        """The chunk's educational score, which only the chunk's own topic counts. Raises BadReply."""

    async def write(self, attempt: Attempt, pages: list[int], earlier: Sequence[Attempt]) -> None:
        """Fills in a question unlike the `earlier` ones, or the twin of the only one. Raises BadReply."""

    async def verify(self, attempt: Attempt, pages: list[int]) -> None:
        """Fills in the verifier's findings, as far as they get before a BadReply is raised."""

    async def think(self, attempt: Attempt, pages: list[int], max_tokens: int) -> None:
        """Fills in a thinking trace. Raises BadReply if there is none, or if it fails its check."""

    async def each(self, calls: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
        """Awaits them all, side by side if there are servers to keep busy."""


class ModelReplies:
    """Asks the models about one topic. A document's topics share their bill and their transcript."""

    def __init__(
        self,
        recipe: "DocumentRecipe",
        client: Client,
        output: str,
        document: Document,
        bill: Bill,
        transcript: list[str],
        topic: Topic,
    ) -> None:
        self.recipe, self.client, self.document = recipe, client, document
        self.bill, self.transcript = bill, transcript
        self._picture = functools.cache(lambda image: Picture.stored(f"{output}/{image}"))  # each is encoded once
        self._subject = None
        if topic.is_cross_page:
            self._subject = cross_page_subject([str(page.image) for page in document.written_pages])

    async def label(self, pages: list[int], is_counted: bool = True) -> int:
        bill = self.bill if is_counted else Counter[str]()
        return await ask_label(self.recipe, self.client, bill, self.document.language, self.document.excerpt(pages))

    async def write(self, attempt: Attempt, pages: list[int], earlier: Sequence[Attempt]) -> None:
        await self.recipe.write_question(self, attempt, pages, earlier)

    async def verify(self, attempt: Attempt, pages: list[int]) -> None:
        """The verifier never sees the Markdown, so it cannot repeat the reader's mistakes.

        It first solves the question in a request without the answer, since a model that is shown one tends to agree.
        That request is the same for a twin, so nothing hints that there may be no answer.
        """
        request = self._request("solve", pages, [self.prompt("solve", question=attempt.question)])
        solved = await self.client.ask_for(self.bill, "verifier", request, Solution)
        attempt.solution, attempt.solution_pages = nfc(solved.answer.strip()), solved.evidence_pages
        if attempt.kind == UNANSWERABLE and solved.answerable:
            raise BadReply("answerable", "The verifier finds an answer on the pages.")
        if attempt.kind != UNANSWERABLE and not solved.answerable:
            raise BadReply("not_answerable", "The verifier finds no answer on the pages.")

        pair = {"question": attempt.question, "answer": attempt.answer}
        if attempt.kind == UNANSWERABLE:
            request = self._request("verify", pages, [self.prompt("verify_twin", **pair)])
            _fill_in(attempt, await self.client.ask_for(self.bill, "verifier", request, TwinVerification))
            # A page that the verifier did not see may hold the answer.
            attempt.agrees, attempt.standalone = True, len(pages) == len(self.document.written_pages)
        else:
            prompts = self.prompt("verify", **pair), self.prompt("compare", solution=attempt.solution)
            request = self._request("verify", pages, prompts)
            _fill_in(attempt, await self.client.ask_for(self.bill, "verifier", request, Verification))

    async def think(self, attempt: Attempt, pages: list[int], max_tokens: int) -> None:
        """The thinker sees neither the answer nor the Markdown, so its thinking cannot lean on them."""
        request = self._request("think", pages, [self.prompt("think", question=attempt.question)])
        # Trying again after a reply that was cut off would favour short traces.
        request = request._replace(
            max_tokens=max_tokens, temperature=_THINKING_TEMPERATURE, with_thinking=True, attempts=1
        )
        attempt.think = await self.client.ask(self.bill, "thinker", request, thinking_in)
        prompt = self.prompt("verify_trace", question=attempt.question, answer=attempt.answer, trace=attempt.think)
        request = self._request("verify trace", pages, [prompt])
        found = await self.client.ask_for(self.bill, "verifier", request, TraceVerification)
        flaws = {
            "disagrees": not found.agrees,
            "incorrect": not found.correct,
            "mentions_instructions": found.mentions_instructions,
        }
        if flaw := next((name for name, holds in flaws.items() if holds), None):
            raise BadReply(flaw, found.check)

    async def each(self, calls: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
        return await together(calls)

    def prompt(self, name: str, /, **blanks: Any) -> str:
        return fill(self.recipe.prompts, name, self.document.language, **blanks)

    async def ask_writer(self, pages: list[int], prompts: Sequence[str], schema: type[BaseModel], **blanks: str) -> Any:
        document = self.document
        unknown = dict.fromkeys(Metadata.model_fields, _UNKNOWN[document.language])
        blanks |= document.metadata.model_dump() if document.metadata else unknown
        tagged = [f'<page number="{page.number}">\n{page.markdown}\n</page>' for page in document.at(pages)]
        texts = [self.prompt(name, markdown="\n\n".join(tagged), **blanks) for name in prompts]
        request = self._request("question", pages, texts)._replace(temperature=_WRITING_TEMPERATURE)
        return await self.client.ask_for(self.bill, "writer", request, schema)

    def _request(self, purpose: str, pages: list[int], prompts: Sequence[str]) -> Request:
        document = self.document
        parts: list[str | Picture] = []
        for page in document.at(pages):
            parts += page_label(page.number, document.language), self._picture(page.image)
        return Request(
            purpose,
            [*parts, "\n\n".join(prompts)],
            self.recipe.settings.questions.max_tokens,
            about=self._subject,
            transcript=self.transcript,
            can_be_split=self._subject is not None,
        )


def take_draft(attempt: Attempt, draft: Any) -> None:
    """Takes the question and the answer from a reply in which the writer may have declined."""
    if not (getattr(draft, "possible", True) and draft.question.strip() and draft.answer.strip()):
        raise BadReply("not_possible", "The writer finds nothing in these pages for a question of this type.")
    attempt.question, attempt.answer = nfc(draft.question.strip()), nfc(draft.answer.strip())


def _fill_in(attempt: Attempt, other: BaseModel) -> None:
    for name, value in other:
        setattr(attempt, name, value)


class StoredReplies:
    """Answers from a document's rows in a version's signals. What was never asked passes, and is counted."""

    COLUMNS = ("document", "unit", "pages", "edu_score", "attempts")

    def __init__(self, document: Document, rows: Sequence[dict[str, Any]]) -> None:
        self.document, self.rows = document, rows
        self.missing: Counter[str] = Counter()
        # A chunk that was too long has a row for each of its parts.
        self._chunks = {row["pages"][0]: row for row in rows if row["unit"] == "chunks"}
        attempts = [(Attempt(**attempt), row["pages"]) for row in rows for attempt in row["attempts"] or ()]
        self._attempts = {_key(attempt, pages): attempt for attempt, pages in attempts}
        self._asked = {(attempt.kind == CROSS_PAGE, frozenset(pages)) for attempt, pages in attempts}

    def score(self, pages: list[int]) -> float:
        return self._chunks[pages[0]]["edu_score"]

    async def label(self, pages: list[int], is_counted: bool = True) -> int:
        if not self.rows:
            return MAX_SCORE
        if (row := self._chunks[pages[0]])["edu_score"] is not None:
            return int(row["edu_score"])
        if row["stage"] == "edu":
            raise BadReply(row["reason"], "")
        self.missing["unscored"] += is_counted
        return MAX_SCORE

    async def write(self, attempt: Attempt, pages: list[int], earlier: Sequence[Attempt]) -> None:
        if stored := self._attempts.get(_key(attempt, pages)):
            _fill_in(attempt, stored)
            if attempt.question is None:
                raise BadReply(str(stored.problem), "")
            return
        asked = [its_pages for is_cross_page, its_pages in self._asked if is_cross_page == (attempt.kind == CROSS_PAGE)]
        if not self.rows:
            self.missing["new"] = 1
        elif attempt.kind != UNANSWERABLE and any(its_pages < set(pages) for its_pages in asked):
            raise BadReply("too_long", "")
        else:
            self.missing["fallback" if attempt.kind == "basic" else "unasked"] += 1
        attempt.type = attempt.type or f"{attempt.kind} {attempt.number}"
        attempt.question = attempt.answer = str(_key(attempt, pages))  # unlike any other question
        attempt.agrees = attempt.correct = attempt.standalone = True
        attempt.evidence_pages, attempt.solution_pages, attempt.confidence = pages, pages, 1

    async def verify(self, attempt: Attempt, pages: list[int]) -> None:
        if attempt.confidence is None:  # it never got a verdict
            raise BadReply(str(attempt.problem), "")

    async def think(self, attempt: Attempt, pages: list[int], max_tokens: int) -> None:
        """A trace decides nothing about its question."""

    async def each(self, calls: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
        return [await call for call in calls]


def _key(attempt: Attempt, pages: list[int]) -> tuple[Any, ...]:
    """An item and a twin have no number. Their type tells them apart, and is known before they are written."""
    return attempt.kind, attempt.number or attempt.type, *pages
