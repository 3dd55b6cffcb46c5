"""Takes a version's stored scores and verdicts through other thresholds, and counts where a run would ask anew."""

from collections import Counter, defaultdict

from pydantic import BaseModel

from jori.schemas.manifest import Manifest
from jori.schemas.pdf import BenchmarkSettings, DocumentSettings, PdfSettings
from jori.tasks.engine.rules import Reasons, Verdict
from jori.tasks.recipes.benchmark.items import item_rows, item_topics, needs_its_chunk
from jori.tasks.recipes.benchmark.reviews import read_reviews
from jori.tasks.recipes.pdf.chunks import chunks_of
from jori.tasks.recipes.pdf.gate import gated_topics
from jori.tasks.recipes.pdf.questions import falls_back, first_problem, too_low
from jori.tasks.recipes.pdf.records import Attempt, Document, Outcome
from jori.tasks.recipes.pdf.setup import Setup, roles_of

_UNKNOWN = {
    "new": "Documents that now stay, but were never asked about: {count:,}. Their {unit} are counted as {passing}.",
    "unscored": "Chunks that have no score, since the gate was off: {count:,}. They are counted as passing it.",
    "unasked": "Chunks that now pass the gate, but have no question yet: {count:,}. They are counted as kept.",
    "fallback": "Chunks that would now need a basic question, not yet written: {count:,}. They are counted as kept.",
    "pii": "Documents with personal data in a question that may no longer be asked: {count:,}. They are counted as "
    "rejected still.",
    "scorer": "Languages whose scorer would be trained on another sample: {count:,}. Stored scores are used for them.",
}


class Stored(BaseModel):
    """A row of the signals table."""

    unit: str
    stage: str | None
    reason: str | None
    pages: list[int]
    edu_score: float | None
    attempts: list[Attempt] | None


class Replay:
    def __init__(self, output: str, manifest: Manifest, before: DocumentSettings, after: DocumentSettings) -> None:
        self.reasons: dict[str, Reasons] = defaultdict(Counter)
        self._output, self._before, self._after, self._unit = output, before, after, manifest.stages[-1].unit
        self._gates = {gate.language: gate for gate in manifest.gates}
        self._reviews = read_reviews(output) if isinstance(after, BenchmarkSettings) else {}
        self._setup = Setup(after, roles_of(after), {}, ())
        self._unknown: Counter[str] = Counter()
        # By language: the chunks that stay before or after, and whether the two differ.
        self._chunks: Counter[str] = Counter()
        self._resampled: set[str] = set()

    def add(self, document: Document, stored: list[Stored]) -> None:
        own, asked = stored[0], [row for row in stored if row.unit == self._unit]
        stayed, stays = own.stage is None or (own.stage == "pii" and bool(document.pages)), not document.verdict
        if stayed or stays:
            self._chunks[document.language] += len(chunks_of(document, self._after.chunks.max_pages))
        if stayed != stays:
            self._resampled.add(document.language)
        if stays and own.stage == "pii":  # an earlier jori kept the pages of such a document in its cache
            self.reasons["documents"][own.stage, own.reason] += 1
            self._unknown["pii"] += _asking(self._before) != _asking(self._after)
            return
        self._count("documents", document.verdict)
        for page in document.pages:
            self._count("pages", page.verdict)
        if stays and isinstance(self._after, PdfSettings):
            self._add_chunks(self._after, document, asked)
        elif stays and isinstance(self._after, BenchmarkSettings):
            self._add_items(self._after, document, asked)

    def unknown(self) -> list[str]:
        counts = self._unknown.copy()
        if isinstance(self._after, PdfSettings) and (edu := self._after.edu).min_score is not None:
            trained = [name for name in self._resampled if not getattr(edu.scorer, name, None)]
            counts["scorer"] = sum(self._chunks[name] > edu.samples for name in trained)
        passing = (
            "awaiting review" if isinstance(self._after, BenchmarkSettings) else "kept, unless a scorer gates them"
        )
        return [
            sentence.format(count=counts[name], unit=self._unit, passing=passing)
            for name, sentence in _UNKNOWN.items()
            if counts[name]
        ]

    def _count(self, unit: str, verdict: Verdict | None) -> None:
        self.reasons[unit][(verdict.stage, verdict.reason) if verdict else (None, None)] += 1

    def _add_chunks(self, settings: PdfSettings, document: Document, rows: list[Stored]) -> None:
        if not rows:
            topics = gated_topics(self._output, settings, self._gates, document)
            self._unknown["new"] += any(topic.verdict is None for topic in topics)
            for topic in topics:
                self._count("chunks", topic.verdict)
            return
        for pages in chunks_of(document, settings.chunks.max_pages):
            # A chunk that was too long has a row for each of its parts.
            parts = [row for row in rows if row.pages[0] in pages]
            for verdict in self._chunk_verdicts(settings.edu.min_score, parts):
                self._count("chunks", verdict)

    def _chunk_verdicts(self, least: float | None, parts: list[Stored]) -> list[Verdict | None]:
        score, gated = parts[0].edu_score, parts[0].stage == "edu"
        if score is not None and (verdict := too_low(score, least)):
            return [verdict]
        if score is None and least is not None:
            if gated:  # the writer gave it no label
                return [Verdict(stage="edu", reason=str(parts[0].reason))]
            self._unknown["unscored"] += 1
        if gated:
            self._unknown["unasked"] += 1
            return [None]
        return [self._question_verdict(part) for part in parts]

    def _question_verdict(self, row: Stored) -> Verdict | None:
        attempts = row.attempts or []
        problems = [self._problem(attempt, row.pages) for attempt in attempts]
        if None in problems:
            return None
        if falls_back(attempts[-1].kind, problems[-1]):
            self._unknown["fallback"] += 1
            return None
        return Verdict(stage="questions", reason=str(problems[-1]))

    def _problem(self, attempt: Attempt, pages: list[int]) -> str | None:
        if attempt.confidence is None:  # it never got a verdict
            return attempt.problem
        return first_problem(attempt, pages, self._after.questions.min_confidence)

    def _add_items(self, settings: BenchmarkSettings, document: Document, rows: list[Stored]) -> None:
        topics = item_topics(settings, document)
        if not rows:
            self._unknown["new"] += 1
            self.reasons["items"]["review", "awaiting_review"] += len(topics)
            return
        settled = [(topic, self._item_outcome(row)) for topic, row in zip(topics, rows, strict=True)]
        for table, row in item_rows(self._setup, self._reviews, document, settled):
            if table == "signals":
                self.reasons["items"][row["stage"], row["reason"]] += 1

    def _item_outcome(self, row: Stored) -> Outcome:
        (attempt,) = row.attempts or []
        problem = self._problem(attempt, row.pages) or needs_its_chunk(attempt)
        verdict = Verdict(stage="questions", reason=problem) if problem else None
        return Outcome(pages=row.pages, attempts=[attempt], verdict=verdict)


def _asking(settings: DocumentSettings) -> object:
    """The thresholds that decide which questions are written."""
    return isinstance(settings, PdfSettings) and (settings.edu.min_score, settings.questions.min_confidence)
