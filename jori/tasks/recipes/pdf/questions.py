"""Questions about a document's pages: writing one, verifying it from the pixels, and the step that does so for all."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Protocol

from pydantic import AfterValidator, BaseModel, Field

from jori.infra import cache, storage, versions
from jori.infra.concurrency import Limiter, in_store
from jori.infra.hashing import fingerprint
from jori.infra.models.client import Bill, Client
from jori.infra.models.requests import Picture, Request
from jori.infra.models.service import BadReply
from jori.schemas.pdf import BasicType, ReasoningType
from jori.tasks.data.conversations.conversation import page_label
from jori.tasks.data.prompts import fill
from jori.tasks.data.text.normal import nfc
from jori.tasks.engine.models import ModelStep, ask_groups
from jori.tasks.engine.run import Run
from jori.tasks.engine.tables import FileSlot, Written, file_slots, join_written, tables_from_rows, write_tables
from jori.tasks.recipes.pdf.edu import MAX_SCORE, ask_label
from jori.tasks.recipes.pdf.filters import Group, load_documents
from jori.tasks.recipes.pdf.personal_data import StoredVerdict, VerdictStore, shown_numbers, verdict_store
from jori.tasks.recipes.pdf.records import QUESTIONS_STEP, Answers, Attempt, Document, Metadata, Outcome, Topic
from jori.tasks.recipes.pdf.tables import Row, document_rows, document_verdict_rows

if TYPE_CHECKING:
    from jori.tasks.recipes.pdf.recipe import DocumentRecipe

_WRITING_TEMPERATURE = 0.7
_UNKNOWN = {"ko": "알 수 없음", "en": "unknown", "other": "unknown"}


def _not_empty(text: str) -> str:
    if not text.strip():
        raise ValueError("it is empty")
    return nfc(text.strip())


NonEmptyText = Annotated[str, AfterValidator(_not_empty)]


# The names and docstrings of reply schemas are sent to the model, and so are part of the keys of stored replies.
class ReasoningQuestion(BaseModel):
    type: ReasoningType
    question: NonEmptyText
    answer: NonEmptyText


class BasicQuestion(BaseModel):
    type: BasicType
    question: NonEmptyText
    answer: NonEmptyText


class Verification(BaseModel):
    check: str = ""  # first, so that the verifier works it out before it decides
    correct: bool
    evidence_pages: list[Annotated[int, Field(ge=-1_000_000, le=1_000_000)]]
    confidence: float = Field(ge=0, le=1)
    difficulty: Literal["easy", "medium", "hard"]
    standalone: bool


class Replies(Protocol):
    """What the models say about one document. A recipe decides from it, in a run and in `jori tune` alike."""

    async def label(self, pages: list[int]) -> int:
        """The chunk's educational score. Raises BadReply."""

    async def complete(self, attempt: Attempt, pages: list[int]) -> None:
        """Fills in the question and the verifier's findings, as far as they get before a BadReply is raised."""


class ModelReplies:
    """Asks the writer and the verifier about one topic. A document's topics share their bill and their transcript."""

    def __init__(
        self,
        recipe: "DocumentRecipe",
        client: Client,
        output: str,
        document: Document,
        bill: Bill,
        transcript: list[str],
    ) -> None:
        self.recipe, self.client, self.document = recipe, client, document
        self.bill, self.transcript = bill, transcript
        self._picture = functools.cache(lambda image: Picture.stored(f"{output}/{image}"))  # each is encoded once

    async def label(self, pages: list[int]) -> int:
        return await ask_label(
            self.recipe, self.client, self.bill, self.document.language, self.document.excerpt(pages)
        )

    async def complete(self, attempt: Attempt, pages: list[int]) -> None:
        await self.recipe.write_question(self, attempt, pages)
        # The verifier never sees the Markdown, so it cannot repeat the reader's mistakes.
        request = self._request("verify", pages, "verify", 0.0, question=attempt.question, answer=attempt.answer)
        found = await self.client.ask_for(self.bill, "verifier", request, Verification)
        found.evidence_pages = sorted(set(found.evidence_pages))
        _fill_in(attempt, found)

    async def ask_writer(self, pages: list[int], prompt: str, schema: type[BaseModel], **blanks: str) -> Any:
        document = self.document
        unknown = dict.fromkeys(Metadata.model_fields, _UNKNOWN[document.language])
        blanks |= document.metadata.model_dump() if document.metadata else unknown
        tagged = [f'<page number="{page.number}">\n{page.markdown}\n</page>' for page in document.at(pages)]
        request = self._request("question", pages, prompt, _WRITING_TEMPERATURE, markdown="\n\n".join(tagged), **blanks)
        return await self.client.ask_for(self.bill, "writer", request, schema)

    def _request(self, purpose: str, pages: list[int], prompt: str, temperature: float, /, **blanks: Any) -> Request:
        language = self.document.language
        parts: list[str | Picture] = []
        for page in self.document.at(pages):
            parts += page_label(page.number, language), self._picture(page.image)
        parts.append(fill(self.recipe.prompts, prompt, language, **blanks))
        max_tokens = self.recipe.settings.questions.max_tokens
        return Request(purpose, parts, max_tokens, temperature, transcript=self.transcript)


def _fill_in(attempt: Attempt, other: BaseModel) -> None:
    for name, value in other:
        setattr(attempt, name, value)


class StoredReplies:
    """Answers from a document's rows in a version's signals. What was never asked passes, and is counted."""

    COLUMNS = ("document", "unit", "pages", "edu_score", "attempts")

    def __init__(self, rows: Sequence[dict[str, Any]]) -> None:
        self.rows = rows
        self.missing: Counter[str] = Counter()
        # A chunk that was too long has a row for each of its parts.
        self._by_first_page = {row["pages"][0]: row for row in rows}
        self._asked = {tuple(row["pages"]) for row in rows}
        self._attempts = {
            (key, *row["pages"]): attempt
            for row in rows
            for attempt in row["attempts"]
            for key in (attempt["kind"], attempt["type"])
        }

    def score(self, pages: list[int]) -> float:
        return self._by_first_page[pages[0]]["edu_score"]

    async def label(self, pages: list[int]) -> int:
        if not self.rows:
            return MAX_SCORE
        if (row := self._by_first_page[pages[0]])["edu_score"] is not None:
            return int(row["edu_score"])
        if row["stage"] == "edu":
            raise BadReply(row["reason"], "")
        self.missing["unscored"] += 1
        return MAX_SCORE

    async def complete(self, attempt: Attempt, pages: list[int]) -> None:
        if stored := self._attempts.get((attempt.type or attempt.kind, *pages)):
            _fill_in(attempt, Attempt(**stored))
            if attempt.confidence is None:  # it never got a verdict
                raise BadReply(stored["problem"], "")
            return
        if not self.rows:
            self.missing["new"] = 1
        elif tuple(pages) not in self._asked:
            raise BadReply("too_long", "")
        else:
            self.missing["fallback" if self._by_first_page[pages[0]]["attempts"] else "unasked"] += 1
        attempt.question = attempt.answer = f"{attempt.type} {pages}"  # unlike any other question
        attempt.correct, attempt.evidence_pages, attempt.confidence, attempt.standalone = True, pages, 1, True


def with_outcomes(topics: list[Topic], outcomes: list[list[Outcome]]) -> Iterator[tuple[Topic, Outcome]]:
    """`outcomes` are those of the topics without a verdict."""
    asked = iter(outcomes)
    for topic in topics:
        for outcome in [Outcome(pages=topic.pages, verdict=topic.verdict)] if topic.verdict else next(asked):
            yield topic, outcome


class _Job(NamedTuple):
    """The questions about one document."""

    document: str  # its cache entry
    topics: list[Topic]
    key: str

    @property
    def entry(self) -> str:
        return cache.entry_name(QUESTIONS_STEP, self.key, "0")


def ask_questions(recipe: "DocumentRecipe", run: Run, version: str, groups: Sequence[Group]) -> Written | None:
    """Writes the version's tables. None if a question gave a personal number away, which changes the verdicts."""
    verdicts = verdict_store(run, with_stored=False)
    step_key = fingerprint(recipe.revisions[QUESTIONS_STEP], recipe.model_key, recipe.question_thresholds())
    asking: Limiter

    async def prepare(client: Client) -> None:
        nonlocal asking
        asking = Limiter(client.window)

    async def ask(client: Client, job: _Job) -> bool:
        document = await in_store(run.output, cache.get_record, run.output, job.document, Document)
        bill, transcript = Counter[str](), list[str]()
        replies = partial(ModelReplies, recipe, client, run.output, document, bill, transcript)
        outcomes = await asking.map(lambda topic: recipe.ask(replies(), topic), job.topics)
        answers = Answers(outcomes=outcomes, bill=bill)
        return await client.compute(_store_unless_personal, verdicts, job, answers, transcript)

    pending, finish = partial(_unanswered, recipe, step_key), partial(_write, recipe, step_key)
    step = ModelStep("questions", "documents", _document_count, pending, ask, finish, prepare)
    slots = file_slots(run, version, [group.name for group in groups])
    results = ask_groups(run, recipe.models, step, list(zip(groups, slots, strict=True)))
    if None in results:
        return None
    written = join_written(run.output, version, filter(None, results), recipe.tables)
    # An earlier pass, in which more documents stayed, may have filled more files.
    listed = {name for table in written.tables.values() for name in table.files}
    unlisted = [name for name in versions.files_of(run.output, version) - listed if name.endswith(".parquet")]
    storage.delete([f"{run.output}/{name}" for name in unlisted])
    return written


def _document_count(target: tuple[Group, FileSlot]) -> int:
    return len(target[0].entries)


def _store_unless_personal(verdicts: VerdictStore, job: _Job, answers: Answers, transcript: list[str]) -> bool:
    """The writer or the verifier may read a number that the reader missed."""
    attempts = (attempt for outcomes in answers.outcomes for outcome in outcomes for attempt in outcome.attempts)
    parsed = [text for attempt in attempts for text in (attempt.question, attempt.answer, attempt.check) if text]
    # Replies come in any order, which must not decide the kind.
    if verdict := shown_numbers("\n\n".join([*parsed, *sorted(transcript)]), verdicts.kinds, "A question on it"):
        document = cache.get_record(verdicts.output, job.document, Document)
        verdicts.write(document, StoredVerdict(verdict=verdict, bill=document.bill + answers.bill), in_question=True)
        return False
    cache.put_record(verdicts.output, QUESTIONS_STEP, job.key, "0", answers)
    return True


def _plan(
    recipe: "DocumentRecipe", step_key: str, output: str, group: Group
) -> Iterator[tuple[Document, list[Topic], _Job | None]]:
    """A scorer's scores are no part of a key, so a new scorer redoes only the documents where it decides anew."""
    for entry, document in zip(group.entries, load_documents(output, group), strict=True):
        topics = [] if document.verdict else recipe.topics(document)
        asked = [topic._replace(edu_score=None) for topic in topics if topic.verdict is None]
        yield document, topics, _Job(entry, asked, fingerprint(step_key, entry, asked)) if asked else None


def _unanswered(recipe: "DocumentRecipe", step_key: str, target: tuple[Group, FileSlot]) -> list[_Job]:
    group, output = target[0], target[1].output
    jobs = [job for _, _, job in _plan(recipe, step_key, output, group) if job]
    found = storage.overlapped(output, lambda job: storage.stat(f"{output}/{job.entry}"), jobs)
    return [job for job, file in zip(jobs, found, strict=True) if file is None]


def _write(
    recipe: "DocumentRecipe", step_key: str, target: tuple[Group, FileSlot], are_stored: list[bool]
) -> Written | None:
    if not all(are_stored):
        return None
    group, slot = target
    documents, topics, jobs = zip(*_plan(recipe, step_key, slot.output, group), strict=True)

    def load(job: _Job | None) -> Answers:
        return cache.get_record(slot.output, job.entry, Answers) if job else Answers(outcomes=[], bill=Counter())

    rows: list[Row] = []
    bill: Bill = Counter()
    for document, its_topics, answers in zip(
        documents, topics, storage.overlapped(slot.output, load, jobs), strict=True
    ):
        bill += document.bill + answers.bill
        rows += document_verdict_rows(document)
        if not document.verdict:
            rows += document_rows(recipe, document)
            rows += recipe.question_rows(document, with_outcomes(its_topics, answers.outcomes))
    entries = [*group.entries, *(job.entry for job in jobs if job)]
    written = write_tables(slot, tables_from_rows(rows, recipe.tables), bill, entries)
    # A page that was read has no row in `signals`.
    written.reasons["pages"][None, None] += sum(len(document.read_pages) for document in documents)
    return written
