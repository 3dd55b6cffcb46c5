"""The questions of the pdf flow about one set of pages: several of different types, their twins and their traces."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, get_args

from jori.infra.hashing import fingerprint
from jori.infra.models.service import BadReply
from jori.schemas.pdf import BasicType, CrossPageType, ReasoningType
from jori.tasks.engine.rules import Verdict
from jori.tasks.recipes.pdf.records import (
    CROSS_PAGE,
    TWIN_SUFFIX,
    UNANSWERABLE,
    Attempt,
    Outcome,
    even_chunks,
    spread_sets,
)
from jori.tasks.recipes.pdf.replies import (
    BasicQuestion,
    ModelReplies,
    ReasoningQuestion,
    Replies,
    Twin,
    declinable_question,
    take_draft,
)

if TYPE_CHECKING:
    from jori.tasks.recipes.pdf.recipe import Pdf

_TYPES = {"reasoning": get_args(ReasoningType), "basic": get_args(BasicType), CROSS_PAGE: get_args(CrossPageType)}
_FIRST_SCHEMAS = {"reasoning": ReasoningQuestion, "basic": BasicQuestion}


def are_far_apart(pages: Sequence[int] | None, min_distance: int) -> bool:
    return bool(pages and max(pages) - min(pages) >= min_distance)


class Asker:
    """Asks about one topic, in a run and in `jori tune` alike."""

    def __init__(self, recipe: "Pdf", replies: Replies) -> None:
        self.recipe, self.settings, self.replies = recipe, recipe.settings, replies

    async def about_chunk(self, pages: list[int]) -> list[Outcome]:
        """Reasoning questions, and a basic one for each that fails. A chunk that is too long for a model is halved."""
        outcomes = await self._series("reasoning", self.settings.questions.per_chunk, pages)
        if not _is_too_long(outcomes):
            failed = [outcome for outcome in outcomes if outcome.verdict]
            fallbacks = await self._series("basic", len(failed), pages, [outcome.last for outcome in outcomes])
            for outcome, fallback in zip(failed, fallbacks, strict=True):
                outcome.attempts.append(fallback.last)
                outcome.verdict = fallback.verdict
        if _is_too_long(outcomes) and len(pages) > 1:
            halves = even_chunks(pages, -(-len(pages) // 2))
            return _joined(await self.replies.each(map(self.about_chunk, halves)))
        return await self._with_twins_and_traces(outcomes, "question")

    async def across_pages(self, pages: list[int]) -> list[Outcome]:
        """Pages that are too long for a model are dealt into sets of half the size, which still lie far apart."""
        settings = self.settings.cross_page
        outcomes = await self._series(CROSS_PAGE, settings.questions, pages)
        if _is_too_long(outcomes):
            smaller = spread_sets(pages, -(-len(pages) // 2))
            if far_apart := [part for part in smaller if are_far_apart(part, settings.min_distance)]:
                return _joined(await self.replies.each(map(self.across_pages, far_apart)))
        return await self._with_twins_and_traces(outcomes, CROSS_PAGE)

    async def _series(self, kind: str, count: int, pages: list[int], others: Sequence[Attempt] = ()) -> list[Outcome]:
        """Each question is written in view of the earlier ones, and then all are verified.

        No request depends on a verdict, so other thresholds find the same stored replies.
        """
        outcomes: list[Outcome] = []
        verdict: Verdict | None = None
        for number in range(1, count + 1):
            attempt = Attempt(kind=kind, number=number)
            if verdict:  # the writer would be asked the same again
                attempt.problem = verdict.reason
            else:
                earlier = [other for other in (*others, *(outcome.last for outcome in outcomes)) if other.question]
                verdict = await self.recipe.try_writing(self.replies, attempt, pages, earlier)
            outcomes.append(Outcome(pages=pages, attempts=[attempt], verdict=verdict))

        async def verify(outcome: Outcome) -> None:
            outcome.verdict = await self.recipe.try_verifying(self.replies, outcome.last, pages)

        await self.replies.each([verify(outcome) for outcome in outcomes if not outcome.verdict])
        return outcomes

    async def _with_twins_and_traces(self, outcomes: list[Outcome], name: str) -> list[Outcome]:
        async def extend(number: int, outcome: Outcome) -> list[Outcome]:
            outcome.name = f"{name}={number}"
            if outcome.verdict:
                return [outcome]
            _, twin = await self.replies.each([self._think(outcome), self._twin(outcome)])
            return [outcome, twin] if twin else [outcome]

        return _joined(await self.replies.each([extend(*numbered) for numbered in enumerate(outcomes, 1)]))

    async def _twin(self, original: Outcome) -> Outcome | None:
        """The draw goes by the pixels, so a larger share keeps the twins of a smaller one."""
        pages = original.pages
        draw = int(fingerprint([page.image for page in self.replies.document.at(pages)], original.name)[:8], 16) / 2**32
        if draw >= self.settings.questions.unanswerable:
            return None
        attempt = Attempt(kind=UNANSWERABLE, type=original.last.type)
        verdict = await self.recipe.try_question(self.replies, attempt, pages, [original.last])
        twin = Outcome(pages=pages, name=f"{original.name}{TWIN_SUFFIX}", attempts=[attempt], verdict=verdict)
        await self._think(twin)
        return twin

    async def _think(self, outcome: Outcome) -> None:
        """A question stays whether or not its trace passes."""
        if self.settings.thinking.enabled and not outcome.verdict:
            try:
                await self.replies.think(outcome.last, outcome.pages, self.settings.thinking.max_tokens)
                outcome.last.trace = "kept"
            except BadReply as bad:
                outcome.last.trace = bad.reason


def _is_too_long(outcomes: Sequence[Outcome]) -> bool:
    return any(outcome.last.problem == "too_long" for outcome in outcomes)


def _joined(lists: Sequence[list[Outcome]]) -> list[Outcome]:
    return [outcome for outcomes in lists for outcome in outcomes]


async def write_question(
    models: ModelReplies, attempt: Attempt, pages: list[int], earlier: Sequence[Attempt], min_distance: int
) -> None:
    """Of a type that none of the earlier questions has."""
    if attempt.kind == UNANSWERABLE:
        take_draft(attempt, await models.ask_writer(pages, ["twin"], Twin, question=str(earlier[0].question)))
        return
    types = tuple(name for name in _TYPES[attempt.kind] if name not in {other.type for other in earlier})
    # A chunk's only question, or the one that replaces it, may be about anything on its pages.
    is_alone = attempt.number == 1 and len(earlier) <= 1
    if is_alone and attempt.kind in _FIRST_SCHEMAS:
        draft = await models.ask_writer(pages, [attempt.kind], _FIRST_SCHEMAS[attempt.kind])
    else:
        name = f"{attempt.kind.title().replace('_', '')}Question"
        draft = await models.ask_writer(
            pages,
            [attempt.kind] if is_alone else [attempt.kind, "further"],
            declinable_question(name, types),
            earlier="\n".join(f"- {other.question}" for other in earlier),
            types=", ".join(types),
            distance=str(min_distance),
            shown_pages=str(len(pages)),
            page_count=str(len(models.document.pages)),
        )
    take_draft(attempt, draft)
    attempt.type = draft.type
