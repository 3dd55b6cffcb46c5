"""The step that asks the questions about every document that stays, and writes the tables."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from jori.infra import cache, storage, versions
from jori.infra.concurrency import Limiter, in_store
from jori.infra.hashing import fingerprint
from jori.infra.models.client import Bill, Client
from jori.tasks.engine.models import ModelStep, ask_groups
from jori.tasks.engine.run import Run
from jori.tasks.engine.tables import FileSlot, Written, file_slots, join_written, tables_from_rows, write_tables
from jori.tasks.recipes.pdf.filters import Group, load_documents
from jori.tasks.recipes.pdf.personal_data import StoredVerdict, VerdictStore, shown_numbers, verdict_store
from jori.tasks.recipes.pdf.records import QUESTIONS_STEP, Answers, Document, Outcome, Topic
from jori.tasks.recipes.pdf.replies import ModelReplies
from jori.tasks.recipes.pdf.tables import Row, document_rows, document_verdict_rows

if TYPE_CHECKING:
    from jori.tasks.recipes.pdf.recipe import DocumentRecipe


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
        outcomes = await asking.map(lambda topic: recipe.ask(replies(topic), topic), job.topics)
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
    """The writer, the verifier or the thinker may read a number that the reader missed."""
    attempts = (attempt for outcomes in answers.outcomes for outcome in outcomes for attempt in outcome.attempts)
    parsed = [text for attempt in attempts for _, text in attempt if isinstance(text, str)]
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
