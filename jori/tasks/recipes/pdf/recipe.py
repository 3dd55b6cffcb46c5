"""Turns PDFs or page images into Markdown and verified questions."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Coroutine, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import pyarrow as pa

from jori.infra import cache, storage, versions
from jori.infra.models.client import Bill
from jori.infra.models.roles import identities
from jori.infra.models.service import BadReply
from jori.infra.plurals import agreeing, count_of
from jori.infra.runner import InProcess
from jori.schemas.lineage import Lineage
from jori.schemas.manifest import Estimate, Manifest, Scoring, TableTraits, Usage
from jori.schemas.pdf import DocumentSettings, PdfSettings
from jori.schemas.tables import REJECTED
from jori.tasks.data.pdf import render
from jori.tasks.data.readers.sources import Source
from jori.tasks.engine.earlier import entries_in, find_earlier, sign_earlier
from jori.tasks.engine.models import check_servers
from jori.tasks.engine.recipe import Recipe
from jori.tasks.engine.rules import Rule, Verdict
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import Measured
from jori.tasks.engine.tables import TableSpec, Written
from jori.tasks.engine.tune import Forecast, refuse_changes
from jori.tasks.engine.usage import estimate
from jori.tasks.recipes.pdf.asking import Asker, are_far_apart, write_question
from jori.tasks.recipes.pdf.edu import check_edu_files, choose_scoring, edu_file_stamps
from jori.tasks.recipes.pdf.filters import (
    Group,
    benchmark_pages,
    filter_documents,
    load_documents,
    minhash,
    page_digests,
    sign_documents,
)
from jori.tasks.recipes.pdf.originals import list_originals
from jori.tasks.recipes.pdf.personal_data import clean_kinds, purge_rejected, shown_numbers
from jori.tasks.recipes.pdf.questions import ask_questions, with_outcomes
from jori.tasks.recipes.pdf.reading import count_pages, has_unread, read_documents, read_downloads, sampled
from jori.tasks.recipes.pdf.records import (
    CROSS_PAGE,
    PAGES_STEP,
    QUESTIONS_STEP,
    TWIN_SUFFIX,
    UNANSWERABLE,
    Attempt,
    Document,
    Outcome,
    Topic,
    spread_sets,
)
from jori.tasks.recipes.pdf.replies import ModelReplies, Replies, StoredReplies
from jori.tasks.recipes.pdf.scorer import score_texts
from jori.tasks.recipes.pdf.sources import find_documents
from jori.tasks.recipes.pdf.tables import (
    CHUNKS,
    PAGES,
    PDF_DOCUMENTS,
    PDF_QUESTIONS,
    PDF_SIGNALS,
    TRACES,
    Row,
    document_verdict_rows,
    question_row,
    question_signals,
    required_pages,
    trace_row,
    verdict_rows,
    without_rows,
)

if TYPE_CHECKING:
    from jori.tasks.engine.report.page import Report

SettingsType = TypeVar("SettingsType", bound=DocumentSettings)
DOCUMENT_STAGES = {"read": "documents", "pii": "documents", "pages": "pages"} | dict.fromkeys(
    ("markdown", "exclude", "dedup"), "documents"
)
ABOUT_DOCUMENTS = TableTraits(kind="conversations", group_by="document", documents_table="documents")
_DOCUMENTS_TO_COUNT = 500
_FONT_FOLDERS = ("/usr/share/fonts", "/usr/local/share/fonts")  # where PDFium looks for those that a PDF lacks
_FAILURES = {
    "disagrees": "The verifier came to another answer before it saw this one.",
    "nearby": "The verifier needs no pages that are far apart.",
    "incorrect": "The verifier finds the answer wrong.",
    "no_evidence": "The verifier names no page as evidence.",
    "evidence_outside": "The verifier names a page that it was not shown.",
    "not_standalone": "The answer would change with the whole document.",
}


class DocumentRecipe(Recipe[SettingsType]):
    """Reads, filters and deduplicates documents. A subclass says which questions are asked about those that stay."""

    prompt_folder = Path(__file__).with_name("prompts")
    revisions = {PAGES_STEP: 2, QUESTIONS_STEP: 2, "tables": 3}
    unknowns: ClassVar[Mapping[str, str]]  # what `jori tune` says of each kind of `StoredReplies.missing`

    @property
    def roles(self) -> Sequence[str]:
        return "reader", "writer", "verifier"

    def rules(self) -> list[Rule]:
        return [
            self.rule("markdown.max_unread_share", "unread_share", "unread_pages"),
            self.rule("questions.min_confidence", "confidence", "low_confidence"),
        ]

    def find(self, source: str, output: str) -> Source:
        return find_documents(source, output, self.settings)

    def check(self, run: Run[SettingsType]) -> None:
        benchmark_pages(self.settings.exclude)
        # A run that has nothing to read may need no server at all, and checks each when it first does.
        if has_unread(run):
            check_servers(run, self.models)

    @staticmethod
    def warm_up() -> None:
        render.warm_up()
        shown_numbers("900101-1234567", ["resident"], "")
        minhash("가 a")

    def steps(self, run: Run[SettingsType]) -> Manifest:
        excluded = benchmark_pages(self.settings.exclude)
        fonts = sorted(str(path) for folder in _FONT_FOLDERS for path in Path(folder).rglob("*"))
        earlier = find_earlier(self, run.output)
        inputs = page_digests(excluded), fonts, self.load_other_inputs(run.output), *earlier.version_inputs
        originals, archive_entries = run.step(list_originals, run)
        read = partial(run.step, read_documents, run, originals)
        downloads = any(original.may_be_downloaded(self.settings.download) for original in originals)
        was_clean_of = clean_kinds(run, will_ask=downloads)
        # The rows depend on which downloads fail, and only trying them tells.
        version = self.version_id(run, *inputs, *(run.step(read_downloads, run, originals) if downloads else ()))
        if made := versions.finished(run.output, version):
            read(True)
        else:
            clean_kinds(run, will_ask=True)
        while not made:  # again if a question gives a personal number away
            entries = read(False)
            signed = sign_earlier(run.runner, run.output, run.output, earlier, sign_documents, self.revisions)
            filters = self.settings, excluded, signed, run.benchmarks
            groups = run.step(filter_documents, run.runner, run.output, run.scratch, entries, *filters)
            bill: Bill = Counter()
            fields = self.prepare_questions(run, version, groups, bill)
            if written := run.step(ask_questions, self, run, version, groups):
                written.bill.update(bill)
                written.entries += [*entries_in(run.output, signed), *archive_entries]
                made = run.step(self.seal_version, run, version, written, fields)
        purge_rejected(run, made, was_clean_of)
        return made

    def seal_version(self, run: Run[SettingsType], version: str, written: Written, fields: dict[str, Any]) -> Manifest:
        if lacking := written.reasons["pages"]["pages", "missing_font"]:
            pages = f"{count_of(lacking, 'pages')} {agreeing(lacking, 'uses', 'use')}"
            run.warnings.append(
                f"{pages} a font that neither the PDF nor this machine has. "
                "Install one that covers the script, such as fonts-noto-cjk, and run again."
            )
        return self.seal(run, version, written, **fields)

    def earlier_table(self, manifest: Manifest) -> str | None:
        return "pages" if "pages" in manifest.tables and manifest.traits["pages"].documents_table else None

    # What a subclass fills in.

    def load_other_inputs(self, output: str) -> Any:
        """Returns all that its rows depend on, besides the documents, the settings and the models."""
        raise NotImplementedError

    def prepare_questions(self, run: Run[SettingsType], version: str, groups: Sequence[Group], bill: Bill) -> dict:
        """Once the documents that stay are known. Returns fields of the manifest, and adds its requests to `bill`."""
        return {}

    def topics(self, document: Document, stored: StoredReplies | None = None) -> list[Topic]:
        """`stored` is given in `jori tune`."""
        raise NotImplementedError

    def question_thresholds(self) -> Any:
        """The settings that `ask` goes by."""
        return self.settings.questions

    async def ask(self, replies: Replies, topic: Topic) -> list[Outcome]:
        raise NotImplementedError

    async def write_question(
        self, models: ModelReplies, attempt: Attempt, pages: list[int], earlier: Sequence[Attempt]
    ) -> None:
        """Has the writer fill in the question and its answer. Raises BadReply."""
        raise NotImplementedError

    def question_rows(self, document: Document, outcomes: Iterable[tuple[Topic, Outcome]]) -> Iterator[Row]:
        raise NotImplementedError

    def problem_of(self, verified: Attempt, pages: list[int]) -> str | None:
        problems = {
            "disagrees": not verified.agrees,
            "incorrect": not verified.correct,
            "no_evidence": not verified.evidence_pages and verified.kind != UNANSWERABLE,
            "evidence_outside": not set(verified.evidence_pages or ()) <= set(pages),
            "low_confidence": (verified.confidence or 0) < (self.settings.questions.min_confidence or 0),
        }
        return next((name for name, holds in problems.items() if holds), None)

    def usage_factor(self, usage: Usage, by_documents: float, by_pages: float) -> float:
        """How many times a trial's calls of this kind the whole source takes."""
        return by_documents if usage.purpose == "metadata" else by_pages

    async def try_question(
        self, replies: Replies, attempt: Attempt, pages: list[int], earlier: Sequence[Attempt] = ()
    ) -> Verdict | None:
        """Completes the attempt, and returns why it fails."""
        verdict = await self.try_writing(replies, attempt, pages, earlier)
        return verdict or await self.try_verifying(replies, attempt, pages)

    async def try_writing(
        self, replies: Replies, attempt: Attempt, pages: list[int], earlier: Sequence[Attempt]
    ) -> Verdict | None:
        try:
            await replies.write(attempt, pages, earlier)
        except BadReply as bad:
            return _failed(attempt, bad.reason, bad.detail)
        if attempt.wording in [other.wording for other in earlier]:
            return _failed(attempt, "repeated", "An earlier question about these pages asks the same.")
        return None

    async def try_verifying(self, replies: Replies, attempt: Attempt, pages: list[int]) -> Verdict | None:
        try:
            await replies.verify(attempt, pages)
        except BadReply as bad:
            return _failed(attempt, bad.reason, bad.detail)
        attempt.problem = self.problem_of(attempt, pages)
        if attempt.problem is None:
            return None
        verdict = Verdict(stage="questions", reason=attempt.problem, detail=_FAILURES.get(attempt.problem))
        if attempt.problem == "low_confidence":
            verdict.value, verdict.threshold = attempt.confidence, self.settings.questions.min_confidence
        return verdict

    def report(self, run: Run[SettingsType], manifest: Manifest) -> "Report":
        from jori.tasks.recipes.pdf.report import documents_report

        return documents_report(run, manifest)

    def estimate(self, run: Run[SettingsType], trial: Manifest, measured: Measured | None) -> Estimate:
        """Most of the work goes by pages, which are counted in a larger sample than was tried."""
        (originals, _), limit = list_originals(run), self.settings.limit
        if not all(original.is_in_source for original in originals):  # counting would take a download of each
            factor = len(originals) / len(sampled(originals, limit))
            return estimate(len(originals), trial.usage, lambda usage: self.usage_factor(usage, factor, factor))
        counted = sampled(originals, max(_DOCUMENTS_TO_COUNT, limit or 0))
        counts = run.runner.map("count pages", partial(count_pages, self.settings), [each.part for each in counted])
        pages = {each.name: count for each, count in zip(counted, counts, strict=True)}
        tried = [pages[each.name] for each in sampled(originals, limit)]
        to_whole = len(originals) / len(counted)
        by_documents = to_whole * sum(map(bool, counts)) / max(sum(map(bool, tried)), 1)
        by_pages = to_whole * sum(counts) / max(sum(tried), 1)
        return estimate(len(originals), trial.usage, lambda usage: self.usage_factor(usage, by_documents, by_pages))

    def forecast(self, forecast: Forecast) -> None:
        self.decide_again(forecast)

    def decide_again(self, forecast: Forecast) -> dict[str, int]:
        """Returns the chunks that stay before or after, in each language where other documents now stay."""
        refuse_changes(type(self)(forecast.before)._model_identities(), self._model_identities())
        tunable = "dedup", "exclude", "shard_mb", "models"
        forecast.allow_only(*tunable, *(rule.setting for rule in self.rules()))
        missing, chunks, changed = Counter[str](), Counter[str](), set()
        with forecast.lineage() as lineage:
            for documents, signals in self._filter_again(forecast, lineage):
                rows: list[Row] = []
                for document in documents:
                    before, *parts = signals[document.id]
                    rows += document_verdict_rows(document)
                    forecast.reasons["pages"][None, None] += len(document.read_pages)
                    if not document.verdict:
                        stored = StoredReplies(document, [row for row in parts if row["unit"] != "pages"])
                        topics = self.topics(document, stored)
                        outcomes = [_result(self.ask(stored, topic)) for topic in topics if not topic.verdict]
                        rows += self.question_rows(document, with_outcomes(topics, outcomes))
                        missing += stored.missing
                    if not (before["stage"] and document.verdict):
                        chunks[document.language] += len(document.chunks(self.settings.chunks.max_pages))
                    if bool(before["stage"]) != bool(document.verdict):
                        changed.add(document.language)
                schema = pa.schema(dict.fromkeys(("id", "unit", "stage", "reason"), pa.string()))
                forecast.add(pa.Table.from_pylist([row for table, row in rows if table == "signals"], schema))
        forecast.unknown += [text.format(missing[name]) for name, text in self.unknowns.items() if missing[name]]
        return {language: chunks[language] for language in changed}

    def _model_identities(self) -> dict[str, object]:
        models = {f"{role} model": identity for role, identity in identities(self.models).items()}
        return {**models, "models.attempts": self.settings.models.attempts}

    def _filter_again(self, forecast: Forecast, lineage: Lineage) -> Iterator[tuple[list[Document], dict[str, list]]]:
        """File by file: the documents with their new verdicts, and their rows in `signals`, a document's own first."""
        from jori.tasks.evaluation.benchmark_images import read_benchmarks_to_tune  # which workers need not import

        output = forecast.output
        ids = [row["id"] for rows in forecast.signals("unit") for row in rows.to_pylist() if row["unit"] == "documents"]
        # The lineage lists documents in the order of the tables, and the same entries make the same groups.
        finished = cache.finished(output, PAGES_STEP)
        keys = [cache.key_of(name) for name in lineage.entries if name.startswith(f"cache/{PAGES_STEP}/")]
        if gone := set(keys) - finished.keys():
            raise FileNotFoundError(min(gone))
        entries = {id: finished[key] for id, key in zip(ids, keys, strict=True)}
        excluded = benchmark_pages(self.settings.exclude)
        with tempfile.TemporaryDirectory(prefix="jori") as scratch:
            earlier = find_earlier(self, output)
            signed = sign_earlier(InProcess(), output, scratch, earlier, sign_documents, self.revisions)
            benchmarks = read_benchmarks_to_tune(self.settings.exclude.benchmarks, output, scratch)
            groups = filter_documents(
                InProcess(), output, scratch, entries, self.settings, excluded, signed, benchmarks
            )
            for group, signals in zip(groups, forecast.signals(*StoredReplies.COLUMNS), strict=True):
                by_document = defaultdict(list)
                for row in signals.to_pylist():
                    by_document[row["document"]].append(row)
                yield load_documents(output, group), by_document


def _failed(attempt: Attempt, reason: str, detail: str) -> Verdict:
    attempt.problem = reason
    return Verdict(stage="questions", reason=reason, detail=detail)


def _result(asking: Coroutine[Any, Any, list[Outcome]]) -> list[Outcome]:
    """Stored replies never wait, so this needs no event loop, and works inside a notebook's."""
    try:
        asking.send(None)
    except StopIteration as finished:
        return finished.value
    raise RuntimeError("a recipe's `ask` may wait for nothing but its replies")


class Pdf(DocumentRecipe[PdfSettings]):
    """Asks verified questions about each chunk that is educational enough, and about pages far apart."""

    name = "pdf"
    Settings = PdfSettings
    stages = DOCUMENT_STAGES | {"edu": "chunks", "questions": "questions"}
    tables = {
        "kept": TableSpec(PDF_QUESTIONS, ABOUT_DOCUMENTS),
        "rejected": TableSpec(REJECTED),
        "signals": TableSpec(PDF_SIGNALS),
        "documents": TableSpec(PDF_DOCUMENTS),
        "pages": TableSpec(PAGES, ABOUT_DOCUMENTS),
        "chunks": TableSpec(CHUNKS),
        "traces": TableSpec(TRACES, ABOUT_DOCUMENTS),
    }
    unknowns = {
        "new": "Documents that now stay, but were never asked about: {:,}. Their questions are counted as kept, unless "
        "a scorer gates them.",
        "unscored": "Chunks that have no score, since the gate was off: {:,}. They are counted as passing it.",
        "unasked": "Questions not yet written, for chunks that now pass the gate or as twins: {:,}. They are counted "
        "as kept.",
        "fallback": "Questions that would now need a basic question in their place, not yet written: {:,}. They are "
        "counted as kept.",
    }
    scorers: Mapping[str, str] = {}  # the file that scores each language, unless the writer does

    @property
    def roles(self) -> Sequence[str]:
        return [*super().roles, *["thinker"] * self.settings.thinking.enabled]

    def rules(self) -> list[Rule]:
        unread, confidence = super().rules()
        return [unread, self.rule("edu.min_score", "edu_score", "low_score"), confidence]

    def check(self, run: Run[PdfSettings]) -> None:
        check_edu_files(self.settings.edu)
        super().check(run)

    def load_other_inputs(self, output: str) -> Any:
        return edu_file_stamps(self.settings.edu)

    def prepare_questions(self, run: Run[PdfSettings], version: str, groups: Sequence[Group], bill: Bill) -> dict:
        scorings = run.step(choose_scoring, run, version, groups, bill)
        self._use_scorers(run.output, scorings)
        return {"gates": scorings}

    def _use_scorers(self, output: str, scorings: Sequence[Scoring]) -> None:
        self.scorers = {each.language: storage.resolve(output, each.scorer) for each in scorings if each.scorer}

    def topics(self, document: Document, stored: StoredReplies | None = None) -> list[Topic]:
        chunks, settings = self._chunk_topics(document, stored), self.settings.cross_page
        passing = {page for chunk in chunks if not chunk.verdict for page in chunk.pages}
        sets = spread_sets([page.number for page in document.written_pages], settings.max_pages)
        return chunks + [
            Topic(pages, needs_label=chunks[0].needs_label, is_cross_page=True)
            for pages in sets
            if settings.questions and are_far_apart(pages, settings.min_distance) and passing.intersection(pages)
        ]

    def _chunk_topics(self, document: Document, stored: StoredReplies | None) -> list[Topic]:
        chunks = document.chunks(self.settings.chunks.max_pages)
        if document.language not in self.scorers:
            return [Topic(pages, needs_label=self.settings.edu.min_score is not None) for pages in chunks]
        if stored and stored.rows:
            scores = list(map(stored.score, chunks))
        else:
            scores = score_texts(self.scorers[document.language], list(map(document.excerpt, chunks)))
        return [
            Topic(pages, edu_score=score, verdict=self._edu_verdict(score))
            for pages, score in zip(chunks, scores, strict=True)
        ]

    def _edu_verdict(self, score: float) -> Verdict | None:
        min_score = self.settings.edu.min_score
        if min_score is not None and score < min_score:
            return Verdict(stage="edu", reason="low_score", value=score, threshold=min_score)
        return None

    def question_thresholds(self) -> Any:
        settings = self.settings
        return settings.questions, settings.edu.min_score, settings.cross_page, settings.thinking, settings.chunks

    async def ask(self, replies: Replies, topic: Topic) -> list[Outcome]:
        asker = Asker(self, replies)
        if topic.is_cross_page:
            is_worth_asking = not topic.needs_label or await self._any_chunk_passes(replies, topic.pages)
            return await asker.across_pages(topic.pages) if is_worth_asking else []
        label, verdict = await self._label(replies, topic.pages) if topic.needs_label else (None, None)
        outcomes = [] if verdict else await asker.about_chunk(topic.pages)
        outcomes = outcomes or [Outcome(pages=topic.pages, verdict=verdict)]
        return [outcome.model_copy(update={"label": label}) for outcome in outcomes]

    async def _label(
        self, replies: Replies, pages: list[int], is_counted: bool = True
    ) -> tuple[int | None, Verdict | None]:
        try:
            label = await replies.label(pages, is_counted)
        except BadReply as bad:
            return None, Verdict(stage="edu", reason=bad.reason, detail=bad.detail)
        return label, self._edu_verdict(label)

    async def _any_chunk_passes(self, replies: Replies, pages: list[int]) -> bool:
        """Each chunk's own topic sends the same request, so this costs none."""
        for chunk in replies.document.chunks(self.settings.chunks.max_pages):
            if not set(chunk).isdisjoint(pages) and not (await self._label(replies, chunk, is_counted=False))[1]:
                return True
        return False

    async def write_question(
        self, models: ModelReplies, attempt: Attempt, pages: list[int], earlier: Sequence[Attempt]
    ) -> None:
        await write_question(models, attempt, pages, earlier, self.settings.cross_page.min_distance)

    def problem_of(self, verified: Attempt, pages: list[int]) -> str | None:
        if (problem := super().problem_of(verified, pages)) or verified.kind != CROSS_PAGE:
            return problem
        # The pages that the verifier needed before it saw the answer, and those that the answer rests on.
        named = [page for page in verified.solution_pages or () if page in pages], verified.evidence_pages
        return None if all(are_far_apart(each, self.settings.cross_page.min_distance) for each in named) else "nearby"

    def question_rows(self, document: Document, outcomes: Iterable[tuple[Topic, Outcome]]) -> Iterator[Row]:
        listed = set()
        for topic, outcome in outcomes:
            id, pages = document.chunk_id(outcome.pages), document.at(outcome.pages)
            if not topic.is_cross_page and id not in listed:
                listed.add(id)
                score = outcome.label if topic.needs_label else topic.edu_score
                scored_by = None if score is None else "writer" if topic.needs_label else "scorer"
                chunk = {"id": id, "document": document.id, "pages": outcome.pages}
                yield "chunks", chunk | {"edu_score": score, "scored_by": scored_by}
                verdict = None if outcome.name else outcome.verdict
                yield from verdict_rows(id, "chunks", document, pages, verdict, edu_score=score)
            if not outcome.name:
                continue
            id = f"{id}&{outcome.name}"
            yield from verdict_rows(id, "questions", document, pages, outcome.verdict, **question_signals(outcome))
            if not outcome.verdict:
                row = question_row(self, id, document, outcome, pages)
                row["twin_of"] = id.removesuffix(TWIN_SUFFIX) if outcome.last.kind == UNANSWERABLE else None
                row["required_pages"] = required_pages(outcome) if topic.is_cross_page else None
                yield "kept", row
                if outcome.last.trace == "kept":
                    yield "traces", trace_row(self, row)

    def drop_dependents(self, tables: dict[str, pa.Table], rejected: pa.Table) -> dict[str, pa.Table]:
        return without_rows(tables, "traces", rejected)

    def usage_factor(self, usage: Usage, by_documents: float, by_pages: float) -> float:
        if usage.purpose == "label":  # a scorer takes over
            return min(by_pages, max(self.settings.edu.samples / usage.calls, 1))
        return super().usage_factor(usage, by_documents, by_pages)

    def forecast(self, forecast: Forecast) -> None:
        self._use_scorers(forecast.output, forecast.manifest.gates)
        edu, chunks = self.settings.edu, self.decide_again(forecast)
        given = edu.scorer.model_dump(exclude_none=True)
        resampled = [name for name, count in chunks.items() if count > edu.samples and name not in given]
        if resampled and edu.min_score is not None:
            forecast.unknown.append(
                f"Languages whose scorer would be trained on another sample: {len(resampled)}. "
                "Stored scores are used for them."
            )
