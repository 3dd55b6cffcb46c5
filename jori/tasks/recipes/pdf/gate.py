"""Chooses how the chunks of each language get their educational score, and trains a scorer where that pays."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import xxhash

from jori.infra import storage
from jori.infra.concurrency import Limiter
from jori.infra.models.client import Bill, Client
from jori.infra.models.service import BadReply
from jori.infra.progress import progress
from jori.schemas.manifest import Scoring
from jori.schemas.pdf import EduSettings, PdfSettings
from jori.tasks.data.text.prompt_language import language_of
from jori.tasks.engine.models import with_client
from jori.tasks.engine.run import Run
from jori.tasks.recipes.pdf.chunks import chunks_of, excerpt
from jori.tasks.recipes.pdf.judge import Group, judged_documents
from jori.tasks.recipes.pdf.questions import label, too_low
from jori.tasks.recipes.pdf.records import Document, Topic
from jori.tasks.recipes.pdf.scorer import Labelled, check_scorer, read_labels, score_texts, train_scorer
from jori.tasks.recipes.pdf.setup import Setup


class Gates(NamedTuple):
    by_language: dict[str, Scoring]
    bill: Bill


def _given_scorers(settings: EduSettings) -> dict[str, str]:
    return {language: storage.absolute(path) for language, path in settings.scorer.model_dump().items() if path}


def check_gate_files(settings: EduSettings) -> None:
    for path in _given_scorers(settings).values():
        check_scorer(path)
    if settings.labels:
        read_labels(storage.absolute(settings.labels))


def gate_stamps(settings: EduSettings) -> Any:
    paths = [*_given_scorers(settings).values(), *([storage.absolute(settings.labels)] if settings.labels else [])]
    return [(file := storage.stat(path)) and file.stamp for path in paths]


def choose_gates(run: Run[PdfSettings], setup: Setup, version: str, groups: Sequence[Group]) -> Gates:
    settings, chosen = run.settings.edu, Gates({}, Counter())
    if settings.min_score is None:
        return chosen
    most = run.settings.chunks.max_pages
    counts = sum(run.runner.map("chunks", partial(_count, run.output, most), groups), Counter())
    given = _given_scorers(settings)
    rows: dict[str, list[Labelled]] = {language: [] for language in sorted(counts.keys() - given.keys())}
    for row in read_labels(storage.absolute(settings.labels)) if settings.labels else ():
        rows.get(language_of(row.text), []).append(row)
    sources = {language: "edu.labels" for language in rows if rows[language]}

    # Up to the size of a sample, labelling every chunk costs no more and is more exact.
    shares = {
        name: settings.samples / counts[name] for name in rows if not rows[name] and counts[name] > settings.samples
    }
    if shares:
        samples = [
            one for own in run.runner.map("sample", partial(_sample, run.output, most, shares), groups) for one in own
        ]
        for sample, score in zip(
            samples, with_client(run, setup.roles, partial(_label_all, setup, chosen.bill, samples)), strict=True
        ):
            if score is not None:
                rows[sample.language].append(Labelled(sample.text, score, sample.document))
        sources |= dict.fromkeys(shares, "the writer's labels")

    trainings = dict(
        zip(sources, run.runner.map("scorer", train_scorer, [rows[name] for name in sources]), strict=True)
    )
    for language in sorted(counts):
        gate = Scoring(
            language=language, scored_by="writer", why=f"There are too few to train a scorer: {counts[language]:,}."
        )
        if language in given:
            gate.scored_by, gate.scorer, gate.why = "scorer", given[language], f"edu.scorer.{language} names it."
        elif language in trainings:
            model, gate.trained_on, gate.held_out, gate.agreement, gate.commonest_agreement = trainings[language]
            verb = "beats" if model else "does not clearly beat"
            gate.why = f"A scorer trained on {sources[language]} {verb} always guessing the commonest label."
            if model:
                gate.scored_by, gate.scorer = "scorer", f"versions/{version}/scorer-{language}.bin"
                storage.write(f"{run.output}/{gate.scorer}", model)
        chosen.by_language[language] = gate
    return chosen


class _Sample(NamedTuple):
    language: str
    document: str
    text: str


def _count(output: str, most: int, group: Group) -> Counter[str]:
    documents = [document for document in judged_documents(output, group) if not document.verdict]
    return Counter(document.language for document in documents for _ in chunks_of(document, most))


def _sample(output: str, most: int, shares: Mapping[str, float], group: Group) -> list[_Sample]:
    """Drawn by hash, so that a growing source keeps most of its sample, whose labels are paid for."""
    documents = [one for one in judged_documents(output, group) if not one.verdict and one.language in shares]
    samples = [
        _Sample(one.language, one.id, excerpt(one.at(pages))) for one in documents for pages in chunks_of(one, most)
    ]
    return [one for one in samples if xxhash.xxh32_intdigest(one.text.encode()) < shares[one.language] * 2**32]


async def _label_all(setup: Setup, bill: Bill, samples: list[_Sample], client: Client) -> list[int | None]:
    async def one(sample: _Sample) -> int | None:
        try:
            return await label(client, bill, setup, sample.language, sample.text)
        except BadReply:
            return None
        finally:
            advance()

    with progress("labels", len(samples), "chunks") as advance:
        return await Limiter(client.window).map(one, samples)


def gated_topics(
    output: str, settings: PdfSettings, by_language: Mapping[str, Scoring], document: Document
) -> list[Topic]:
    chunks, least = chunks_of(document, settings.chunks.max_pages), settings.edu.min_score
    gate = by_language.get(document.language)
    if gate is None or gate.scorer is None:
        return [Topic(pages, needs_label=least is not None) for pages in chunks]
    scores = score_texts(storage.resolve(output, gate.scorer), [excerpt(document.at(pages)) for pages in chunks])
    return [
        Topic(pages, edu_score=score, verdict=too_low(score, least))
        for pages, score in zip(chunks, scores, strict=True)
    ]
