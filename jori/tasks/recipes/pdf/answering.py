"""Takes each group of documents through its questions and into the version's tables."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from jori.infra import cache, storage, versions
from jori.infra.concurrency import Limiter, in_store
from jori.infra.hashing import fingerprint
from jori.infra.models.client import Client
from jori.infra.models.roles import identities
from jori.infra.progress import progress
from jori.tasks.engine.models import with_client
from jori.tasks.engine.run import Run
from jori.tasks.engine.tables import FileSlot, Written, file_slots, join_written, write_tables
from jori.tasks.recipes.pdf.judge import Group, judged_documents
from jori.tasks.recipes.pdf.numbers import shown_numbers
from jori.tasks.recipes.pdf.pii_verdicts import StoredVerdict, VerdictStore, verdict_store
from jori.tasks.recipes.pdf.questions import Sitting
from jori.tasks.recipes.pdf.records import Answers, Document, Outcome, Topic
from jori.tasks.recipes.pdf.rows import Row, count_rows, document_rows
from jori.tasks.recipes.pdf.setup import Setup

STEP = "questions"


class Questioning(NamedTuple):
    """What differs between the pdf and benchmark flows."""

    topics: Callable[[Document], list[Topic]]
    settle: Callable[[Sitting, Topic], Awaitable[list[Outcome]]]
    rows: Callable[[Document, list[tuple[Topic, Outcome]]], Iterable[Row]]
    depends_on: Any  # what `settle` does, besides the setup's models and prompts
    schemas: Mapping[str, pa.Schema]


class _Job(NamedTuple):
    document: str  # its cache entry
    topics: list[Topic]
    key: str

    @property
    def entry(self) -> str:
        return cache.entry_name(STEP, self.key, "0")


def ask_questions(
    run: Run, setup: Setup, version: str, groups: Sequence[Group], questioning: Questioning
) -> Written | None:
    """None if a question gave a personal number away, since the documents must then be judged again."""
    settings = setup.settings
    verdicts = verdict_store(run.output, setup.roles, settings.pii.reject, with_stored=False)
    how = fingerprint(
        run.recipe.revisions[STEP],
        identities(setup.roles),
        settings.models.retry_key,
        settings.questions,
        setup.prompts,
        questioning.depends_on,
    )
    jobs = list(zip(groups, file_slots(run, version, [group.name for group in groups]), strict=True))

    async def ask_all(client: Client) -> list[Written | None]:
        documents, topics = Limiter(client.window), Limiter(client.window)

        async def ask_document(job: _Job) -> bool:
            document = await in_store(run.output, cache.get_record, run.output, job.document, Document)
            sitting = Sitting(client, setup, run.output, document, Counter(), [])
            answers = Answers(
                outcomes=await topics.map(partial(questioning.settle, sitting), job.topics), bill=sitting.bill
            )
            is_stored = await client.compute(_store_unless_personal, verdicts, job, answers, sitting.said)
            advance()
            return is_stored

        async def ask_group(job: tuple[Group, FileSlot]) -> Written | None:
            unanswered = await client.compute(_unanswered, run.output, how, questioning, job[0])
            advance(len(job[0].entries) - len(unanswered))
            if not all(await documents.map(ask_document, unanswered)):
                return None
            return await client.compute(_write, setup, how, questioning, *job)

        with progress("questions", sum(len(group.entries) for group in groups), "documents") as advance:
            return await Limiter(client.window).map(ask_group, jobs)

    pieces = [piece for piece in with_client(run, setup.roles, ask_all) if piece]
    if len(pieces) < len(jobs):
        return None
    written = join_written(run.output, version, pieces, run.recipe.tables)
    # An earlier pass, in which more documents stayed, may have filled more files.
    listed = {name for table in written.tables.values() for name in table.files}
    unlisted = [name for name in versions.files_of(run.output, version) - listed if name.endswith(".parquet")]
    storage.delete([f"{run.output}/{name}" for name in unlisted])
    return written


def _store_unless_personal(verdicts: VerdictStore, job: _Job, answers: Answers, said: list[str]) -> bool:
    """The writer or the verifier may read a number that the reader missed."""
    attempts = (attempt for outcomes in answers.outcomes for outcome in outcomes for attempt in outcome.attempts)
    parsed = [text for attempt in attempts for text in (attempt.question, attempt.answer, attempt.check) if text]
    # Replies come in any order, which must not decide the kind.
    if verdict := shown_numbers("\n\n".join([*parsed, *sorted(said)]), verdicts.kinds, "A question on it"):
        document = cache.get_record(verdicts.output, job.document, Document)
        verdicts.write(document, StoredVerdict(verdict=verdict, bill=document.bill + answers.bill), in_question=True)
        return False
    cache.put_record(verdicts.output, STEP, job.key, "0", answers)
    return True


def _job(how: str, entry: str, topics: list[Topic]) -> _Job | None:
    """A scorer's scores are no part of the key, so a new scorer redoes only the documents where it decides anew."""
    asked = [topic._replace(edu_score=None) for topic in topics if topic.verdict is None]
    return _Job(entry, asked, fingerprint(how, entry, asked)) if asked else None


def _unanswered(output: str, how: str, questioning: Questioning, group: Group) -> list[_Job]:
    pairs = zip(group.entries, judged_documents(output, group), strict=True)
    jobs = [job for entry, one in pairs if not one.verdict and (job := _job(how, entry, questioning.topics(one)))]
    found = storage.overlapped(output, lambda job: storage.stat(f"{output}/{job.entry}"), jobs)
    return [job for job, file in zip(jobs, found, strict=True) if file is None]


def _write(setup: Setup, how: str, questioning: Questioning, group: Group, place: FileSlot) -> Written:
    documents = judged_documents(place.output, group)
    topics = [[] if document.verdict else questioning.topics(document) for document in documents]
    jobs = [_job(how, *pair) for pair in zip(group.entries, topics, strict=True)]

    def load(job: _Job | None) -> Answers:
        return cache.get_record(place.output, job.entry, Answers) if job else Answers(outcomes=[], bill=Counter())

    rows: dict[str, list[dict[str, Any]]] = {name: [] for name in questioning.schemas}
    bill: Counter[str] = Counter()
    for document, own, answers in zip(documents, topics, storage.overlapped(place.output, load, jobs), strict=True):
        bill += document.bill + answers.bill
        asked = iter(answers.outcomes)
        settled = [
            (topic, outcome)
            for topic in own
            for outcome in ([Outcome(pages=topic.pages, verdict=topic.verdict)] if topic.verdict else next(asked))
        ]
        for table, row in [*document_rows(setup, document), *questioning.rows(document, settled)]:
            rows[table].append(row)

    tables = {name: pa.Table.from_pylist(rows[name], schema) for name, schema in questioning.schemas.items()}
    entries = [*group.entries, *(job.entry for job in jobs if job)]
    written = write_tables(place, tables, bill, entries)
    written.reasons = count_rows(rows["signals"])
    return written
