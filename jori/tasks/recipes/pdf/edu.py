"""The filter on educational value: who scores the chunks of each language, and training a scorer where that pays."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import xxhash
from pydantic import BaseModel

from jori.infra import storage
from jori.infra.models.client import Bill, Client
from jori.infra.models.requests import Request
from jori.infra.models.service import BadReply
from jori.schemas.manifest import Scoring
from jori.schemas.pdf import EduSettings, PdfSettings
from jori.tasks.data.prompts import fill
from jori.tasks.data.text.prompt_language import language_of
from jori.tasks.engine.models import ModelStep, ask_groups
from jori.tasks.engine.recipe import Recipe
from jori.tasks.engine.run import Run
from jori.tasks.recipes.pdf.filters import Group, load_documents
from jori.tasks.recipes.pdf.scorer import Labelled, load_scorer, read_labels, train_scorer

MAX_SCORE = 5


class EduLabel(BaseModel):
    score: Literal[0, 1, 2, 3, 4, 5]


async def ask_label(recipe: Recipe, client: Client, bill: Bill, language: str, text: str) -> int:
    prompt = fill(recipe.prompts, "label", language, text=text)
    request = Request("label", [prompt], recipe.settings.questions.max_tokens)
    return (await client.ask_for(bill, "writer", request, EduLabel)).score


def _given_scorers(settings: EduSettings) -> dict[str, str]:
    return {language: storage.absolute(path) for language, path in settings.scorer.model_dump().items() if path}


def check_edu_files(settings: EduSettings) -> None:
    for path in _given_scorers(settings).values():
        load_scorer(path)
    if settings.labels:
        read_labels(storage.absolute(settings.labels))


def edu_file_stamps(settings: EduSettings) -> Any:
    paths = [*_given_scorers(settings).values(), *([storage.absolute(settings.labels)] if settings.labels else [])]
    return [(file := storage.stat(path)) and file.stamp for path in paths]


def choose_scoring(run: Run[PdfSettings], version: str, groups: Sequence[Group], bill: Bill) -> list[Scoring]:
    """For each language that has chunks. The labels that it asks for are added to `bill`."""
    settings, max_pages = run.settings.edu, run.settings.chunks.max_pages
    if settings.min_score is None:
        return []
    group_counts = run.runner.map("chunks", partial(_count_chunks, run.output, max_pages), groups)
    counts, given = sum(group_counts, Counter()), _given_scorers(settings)
    rows: dict[str, list[Labelled]] = {language: [] for language in sorted(counts.keys() - given.keys())}
    for row in read_labels(storage.absolute(settings.labels)) if settings.labels else ():
        rows.get(language_of(row.text), []).append(row)
    sources = {language: "edu.labels" for language in rows if rows[language]}

    # Up to the size of a sample, labelling every chunk costs no more and is more exact.
    unlabelled = [language for language in rows if not rows[language] and counts[language] > settings.samples]
    if shares := {language: settings.samples / counts[language] for language in unlabelled}:
        sizes = {group.name: count.total() for group, count in zip(groups, group_counts, strict=True)}
        sample, ask = partial(_sample_chunks, run.output, max_pages, shares), partial(_label_chunk, run.recipe, bill)
        step = ModelStep("labels", "chunks", lambda group: sizes[group.name], sample, ask, _labelled_chunks)
        for labelled in ask_groups(run, run.recipe.models, step, groups):
            for chunk in labelled:
                rows[chunk.language].append(Labelled(chunk.text, chunk.label, chunk.document))
        sources |= dict.fromkeys(shares, "the writer's labels")

    trained = run.runner.map("scorer", train_scorer, [rows[language] for language in sources])
    trainings, scorings = dict(zip(sources, trained, strict=True)), []
    for language in sorted(counts):
        why = f"There are too few to train a scorer: {counts[language]:,}."
        scorings.append(scoring := Scoring(language=language, scored_by="writer", why=why))
        if language in given:
            scoring.scorer, scoring.why = given[language], f"edu.scorer.{language} names it."
        elif training := trainings.get(language):
            model, scoring.trained_on, scoring.held_out, scoring.agreement, scoring.commonest_agreement = training
            verb = "beats" if model else "does not clearly beat"
            scoring.why = f"A scorer trained on {sources[language]} {verb} always guessing the commonest label."
            if model:
                scoring.scorer = f"versions/{version}/scorer-{language}.bin"
                storage.write(f"{run.output}/{scoring.scorer}", model)
        if scoring.scorer:
            scoring.scored_by = "scorer"
    return scorings


class _Chunk(NamedTuple):
    language: str
    document: str
    text: str
    label: int = 0


def _count_chunks(output: str, max_pages: int, group: Group) -> Counter[str]:
    documents = [document for document in load_documents(output, group) if not document.verdict]
    return Counter(document.language for document in documents for _ in document.chunks(max_pages))


def _sample_chunks(output: str, max_pages: int, shares: Mapping[str, float], group: Group) -> list[_Chunk]:
    """Drawn by hash, so that a growing source keeps most of its sample, whose labels are paid for."""
    chunks = [
        _Chunk(document.language, document.id, document.excerpt(pages))
        for document in load_documents(output, group)
        if not document.verdict and document.language in shares
        for pages in document.chunks(max_pages)
    ]
    return [chunk for chunk in chunks if xxhash.xxh32_intdigest(chunk.text.encode()) < shares[chunk.language] * 2**32]


async def _label_chunk(recipe: Recipe, bill: Bill, client: Client, chunk: _Chunk) -> _Chunk | None:
    try:
        return chunk._replace(label=await ask_label(recipe, client, bill, chunk.language, chunk.text))
    except BadReply:
        return None


def _labelled_chunks(_: Group, chunks: list[_Chunk | None]) -> list[_Chunk]:
    return [chunk for chunk in chunks if chunk]
