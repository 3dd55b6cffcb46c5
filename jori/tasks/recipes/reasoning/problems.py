"""Writes questions about an image's objects, thins out their near-duplicates, and composes chains of them."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence

from pydantic import BaseModel, Field

from jori.infra.concurrency import together
from jori.infra.models.service import BadReply
from jori.infra.runner import by_turns
from jori.tasks.data.text.normal import nfc
from jori.tasks.engine.rules import Verdict
from jori.tasks.recipes.reasoning.context import (
    LETTERS,
    ImageContext,
    Object,
    Problem,
    Spread,
    with_boxes,
)
from jori.tasks.recipes.reasoning.leaks import leak_in
from jori.tasks.recipes.reasoning.options import imbalance, rotated

_LETTERED = re.compile(r"^(?:\([A-D]\)|[A-D][.)])\s+")
_NAMES_OTHER_OPTIONS = re.compile(
    r"(?i:\b(?:all|none|both|neither) of (?:the above|the options|these)\b|위의? (?:모두|보기)|정답 ?없음)"
    r"|(?<![\w.])\(?[A-D]\)?(?: and | or | nor |[와과] )\(?[A-D]\)?(?![\w.])"
)
_LISTS_OPTIONS = re.compile(r"(?<!\w)\(?A[.)] .{1,300}\s\(?B[.)] ", re.DOTALL)
_USUAL_SIMILARITY = 0.9  # for the report's measure, where dedup is off
_MAX_OBJECTS = 50  # that a prompt lists
_MIN_PARTS, _MAX_ANSWER_WORDS = 2, 8
_ARTICLE = re.compile(r"^(?:an?|the) ", re.IGNORECASE)


class Written(BaseModel):
    """The writer names no letter, since it would favour some."""

    question: str
    answer: str
    wrong_options: list[str] = Field(min_length=len(LETTERS) - 1, max_length=len(LETTERS) - 1)


class Questions(BaseModel):
    questions: list[Written]


class Step(BaseModel):
    number: int  # of a known question, or 0 for a step that links two of them
    question: str
    answer: str


class Chain(BaseModel):
    """The steps come first, so that the question is written from them."""

    steps: list[Step]
    question: str
    answer: str
    wrong_options: list[str] = Field(min_length=len(LETTERS) - 1, max_length=len(LETTERS) - 1)


class Chains(BaseModel):
    problems: list[Chain]


class Shortcut(BaseModel):
    quickest_way: str
    has_shortcut: bool


def usable_objects(objects: Sequence[Object], extent: tuple[int, int], min_area: float) -> list[Object]:
    """With boxes from 0 to 1, largest first. `extent` is what the far corner of the image counts."""

    def scaled(box: list[float]) -> list[float]:
        return [round(min(max(value / extent[index % 2], 0), 1), 3) for index, value in enumerate(box)]

    def area(object: Object) -> float:
        left, top, right, bottom = object.box
        return (right - left) * (bottom - top)

    normalised = [Object(tag=object.tag, box=scaled(object.box)) for object in objects]
    large = [object for object in normalised if area(object) > 0 and area(object) >= min_area]
    return sorted(large, key=area, reverse=True)[:_MAX_OBJECTS]


def _draft_problem(name: str, level: str, written: Written) -> Problem:
    options = [" ".join(nfc(option).split()) for option in (written.answer, *written.wrong_options)]
    if all(map(_LETTERED.match, options)):
        options = [_LETTERED.sub("", option) for option in options]
    problem = Problem(name=name, level=level, question=nfc(written.question.strip()), options=options)
    different = {option.casefold().rstrip(".") for option in options} - {""}
    goes_by_letters = _LISTS_OPTIONS.search(problem.question) or any(map(_NAMES_OTHER_OPTIONS.search, options))
    if not problem.question or len(different) < len(options) or goes_by_letters:
        detail = "It needs a question and four different options that stand on their own."
        problem.verdict = Verdict(stage="questions", reason="bad_options", detail=detail)
    elif leak := leak_in(problem.text):
        problem.verdict = Verdict(stage="questions", reason=leak, detail="It speaks of what the student will not see.")
    elif fault := imbalance(options):
        problem.verdict = Verdict(stage="questions", reason="unbalanced_options", detail=fault)
    return problem


def _failed_problem(name: str, level: str, bad: BadReply) -> Problem:
    return Problem(name=name, level=level, verdict=Verdict(stage="questions", reason=bad.reason, detail=bad.detail))


async def write_questions(context: ImageContext) -> list[Problem]:
    count = context.settings.questions.per_object

    async def ask_about(index: int, object: Object) -> list[Problem]:
        names = [f"q{index * count + number + 1}" for number in range(count)]
        try:
            prompt = context.prompt("questions", object=with_boxes([object]), count=str(count))
            written = (await context.write("questions", prompt, Questions)).questions
            problems = [_draft_problem(name, "single", draft) for name, draft in zip(names, written, strict=False)]
            context.count_dropped("questions", "surplus", len(written) - count)
            if not problems:
                raise BadReply("declined", "The caption says too little about this object.")
        except BadReply as bad:
            problems = [_failed_problem(names[0], "single", bad)]
        return [problem.model_copy(update={"object": object}) for problem in problems]

    # Each tag gets its first object before any gets a second.
    by_tag = defaultdict(list)
    for object in context.result.objects:
        by_tag[object.tag].append(object)
    chosen = by_turns(by_tag.values())[: context.settings.objects.per_image]
    return list(itertools.chain(*await together(itertools.starmap(ask_about, enumerate(chosen)))))


def passing(problems: Sequence[Problem]) -> list[Problem]:
    return [problem for problem in problems if not problem.verdict]


async def drop_near_duplicates(context: ImageContext, problems: Sequence[Problem], settled: int = 0) -> None:
    """Only questions on one image can repeat each other, so no others are compared. The first `settled` stay."""
    if context.settings.dedup.max_similarity is None or len(problems) < max(2, settled + 1):
        return
    similarities = await context.similarities([problem.with_answer for problem in problems])
    staying = list(range(max(settled, 1)))
    for index in range(len(staying), len(problems)):
        nearest, problem = max(staying, key=similarities[index].__getitem__), problems[index]
        problem.similarity = similarities[index][nearest]
        context.apply_thresholds(problem)
        if problem.verdict:
            problem.verdict.duplicate_of = problems[nearest].name
        else:
            staying.append(index)


async def compose(context: ImageContext, singles: Sequence[Problem]) -> list[Problem]:
    """The writer chooses the questions that form a chain. Where none do, one rejected problem records that."""
    settings = context.settings.compose
    if not settings.per_image or len(singles) < _MIN_PARTS:
        return []
    known = (f"{number}. {part.question} -> {part.options[part.right]}" for number, part in enumerate(singles, 1))
    prompt = context.prompt("compose", steps="\n".join(known), count=str(settings.per_image), parts=str(settings.parts))
    try:
        chains = (await context.write("compose", prompt, Chains)).problems
    except BadReply as bad:
        return [_failed_problem("c1", "composed", bad)]
    if not chains:
        verdict = Verdict(stage="compose", reason="declined", detail="The writer found no chain among its questions.")
        return [Problem(name="c1", level="composed", verdict=verdict)]
    context.count_dropped("compose", "surplus", len(chains) - settings.per_image)
    composed = [
        _composed_problem(f"c{number}", chain, singles, settings.parts)
        for number, chain in enumerate(chains[: settings.per_image], 1)
    ]
    await together(_reject_if_shortcut(context, problem) for problem in passing(composed))
    return composed


async def _reject_if_shortcut(context: ImageContext, problem: Problem) -> None:
    """A request of its own, without the steps: a writer that has just made a chain takes it for one."""
    shown = rotated(problem, context.rng("shortcut", problem.name).randrange(len(LETTERS)))
    try:
        found = await context.write("shortcut", context.prompt("shortcut", problem=shown.text), Shortcut, 0)
    except BadReply as bad:
        problem.verdict = Verdict(stage="compose", reason=bad.reason, detail=bad.detail)
        return
    if found.has_shortcut:
        problem.verdict = Verdict(stage="compose", reason="has_shortcut", detail=found.quickest_way[:300])


def _composed_problem(name: str, chain: Chain, singles: Sequence[Problem], max_parts: int) -> Problem:
    problem = _draft_problem(name, "composed", Written(**chain.model_dump(exclude={"steps"})))
    numbers = list(dict.fromkeys(step.number for step in chain.steps if 1 <= step.number <= len(singles)))
    problem.parts = [singles[number - 1].name for number in numbers]
    problem.steps = [nfc(f"{step.question.strip()} {step.answer.strip()}") for step in chain.steps]
    fault = None
    if len(chain.steps) < _MIN_PARTS or not 1 <= len(numbers) <= max_parts:
        fault = f"It needs two or more steps, of which 1 to {max_parts} are known questions."
    elif problem.question.count("?") > 1 or any(map(_is_a_list, problem.options)):
        fault = "It asks for several things instead of one short answer."
    elif any(_contains(problem.question, step.answer) for step in chain.steps[:-1]):
        fault = "Its question gives away the answer to one of its steps."
    if fault and not problem.verdict:
        problem.verdict = Verdict(stage="compose", reason="not_a_chain", detail=fault)
    return problem


def _is_a_list(option: str) -> bool:
    return ";" in option or len(option.split()) > _MAX_ANSWER_WORDS


def _contains(text: str, answer: str) -> bool:
    """Answers such as "left" or "two" turn up in a question in other roles, so it takes a phrase."""
    phrase = _ARTICLE.sub("", nfc(answer).strip(" .")).casefold()
    return " " in phrase and phrase in text.casefold()


async def measure_spread(context: ImageContext, grounded: Sequence[Problem]) -> None:
    """As many questions from the caption alone, asked for in the same batches, are the baseline."""
    count = context.settings.questions.per_object
    prompt = context.prompt("caption_questions", count=str(count))

    async def batch(sample: int) -> list[Problem]:
        try:
            reply = await context.write("measure", prompt, Questions, sample=sample)
        except BadReply as bad:
            context.count_dropped("measure", bad.reason)
            return []
        return [_draft_problem("", "single", draft) for draft in reply.questions[:count]]

    if len(grounded) > 1:
        texts = [problem.with_answer for problem in grounded]
        plain = passing(list(itertools.chain(*await together(map(batch, range(-(-len(texts) // count)))))))
        if (size := min(len(texts), len(plain))) > 1:
            context.result.grounded_spread = await _spread(context, texts[:size])
            context.result.caption_spread = await _spread(context, [problem.with_answer for problem in plain[:size]])


async def _spread(context: ImageContext, texts: list[str]) -> Spread:
    similarities, limit = await context.similarities(texts), context.settings.dedup.max_similarity or _USUAL_SIMILARITY
    earlier = [row[:index] for index, row in enumerate(similarities) if index]
    pairs = list(itertools.chain(*earlier))
    repeats = sum(max(row) > limit for row in earlier) / len(texts)
    return Spread(questions=len(texts), distance=1 - sum(pairs) / len(pairs), repeats=repeats)
