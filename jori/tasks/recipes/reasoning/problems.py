"""Writes questions about an image's objects, thins out their near-duplicates, and composes harder ones of them."""

import itertools
import re
from collections.abc import Sequence
from contextlib import suppress

from pydantic import BaseModel, Field

from jori.infra.concurrency import together
from jori.infra.models.service import BadReply
from jori.tasks.data.questions.choices import read_choice
from jori.tasks.data.text.normal import nfc
from jori.tasks.engine.rules import Verdict
from jori.tasks.recipes.reasoning.desk import WRITING_TEMPERATURE, Desk
from jori.tasks.recipes.reasoning.leaks import leak_in
from jori.tasks.recipes.reasoning.objects import to_ask_about, worded
from jori.tasks.recipes.reasoning.records import LETTERS, Object, Problem, Spread

_LETTERED = re.compile(r"^(?:\([A-D]\)|[A-D][.)])\s+")
_NEEDS_ITS_PLACE = re.compile(
    r"(?i:\b(?:all|none|both|neither) of (?:the above|the options|these)\b|위의? (?:모두|보기)|정답 ?없음)"
    r"|(?<![\w.])\(?[A-D]\)?(?: and | or | nor |[와과] )\(?[A-D]\)?(?![\w.])"
)
_OWN_LIST = re.compile(r"(?<!\w)\(?A[.)] .{1,300}\s\(?B[.)] ", re.DOTALL)
_USUAL_SIMILARITY = 0.9  # for the report's measure, where dedup is off


class Written(BaseModel):
    """The writer names no letter, since it would favour some."""

    question: str
    answer: str
    wrong_options: list[str] = Field(min_length=len(LETTERS) - 1, max_length=len(LETTERS) - 1)


class Questions(BaseModel):
    questions: list[Written] = Field(min_length=1)


def _drafted(name: str, level: str, written: Written) -> Problem:
    options = [" ".join(nfc(one).split()) for one in (written.answer, *written.wrong_options)]
    if all(map(_LETTERED.match, options)):
        options = [_LETTERED.sub("", option) for option in options]
    problem = Problem(name=name, level=level, question=nfc(written.question.strip()), options=options)
    different = {option.casefold().rstrip(".") for option in options} - {""}
    goes_by_letters = _OWN_LIST.search(problem.question) or any(map(_NEEDS_ITS_PLACE.search, options))
    if not problem.question or len(different) < len(options) or goes_by_letters:
        detail = "It needs a question and four different options that stand on their own."
        problem.verdict = Verdict(stage="questions", reason="bad_options", detail=detail)
    elif leak := leak_in(problem.text):
        problem.verdict = Verdict(stage="questions", reason=leak, detail="It speaks of what the student will not see.")
    return problem


def _unwritten(name: str, level: str, bad: BadReply) -> Problem:
    return Problem(name=name, level=level, verdict=Verdict(stage="questions", reason=bad.reason, detail=bad.detail))


async def write_questions(desk: Desk) -> list[Problem]:
    count = desk.setup.settings.questions.per_object

    async def about(place: int, one: Object) -> list[Problem]:
        names = [f"q{place * count + number + 1}" for number in range(count)]
        try:
            prompt = desk.prompt("questions", object=worded([one]), count=str(count))
            written = (await desk.write("questions", prompt, Questions)).questions
            problems = [_drafted(name, "single", draft) for name, draft in zip(names, written, strict=False)]
        except BadReply as bad:
            problems = [_unwritten(names[0], "single", bad)]
        return [problem.model_copy(update={"object": one}) for problem in problems]

    chosen = to_ask_about(desk.study.objects, desk.setup.settings.objects)
    return list(itertools.chain(*await together(itertools.starmap(about, enumerate(chosen)))))


def standing(problems: Sequence[Problem]) -> list[Problem]:
    return [problem for problem in problems if not problem.verdict]


async def drop_near_duplicates(desk: Desk, problems: Sequence[Problem], settled: int = 0) -> None:
    """Only questions on one image can repeat each other, so no more than those are compared."""
    limit = desk.setup.settings.dedup.max_similarity
    if limit is None or len(problems) < max(2, settled + 1):
        return
    alike = await desk.similarities([problem.with_answer for problem in problems])
    staying = list(range(max(settled, 1)))
    for place in range(len(staying), len(problems)):
        nearest, problem = max(staying, key=alike[place].__getitem__), problems[place]
        problem.similarity = value = alike[place][nearest]
        if value > limit:
            original = problems[nearest].name
            problem.verdict = Verdict(
                stage="dedup", reason="near_duplicate", value=value, threshold=limit, duplicate_of=original
            )
        else:
            staying.append(place)


def place_options(desk: Desk, problems: Sequence[Problem], purpose: str) -> None:
    """The right option takes each place once in every four problems, in an order that cannot be learnt."""
    rng = desk.rng("places", purpose)
    places: list[int] = []
    for problem in problems:
        places = places or rng.sample(range(len(LETTERS)), len(LETTERS))
        right, *wrong = problem.options
        rng.shuffle(wrong)
        problem.right = places.pop()
        problem.options = [*wrong[: problem.right], right, *wrong[problem.right :]]


async def compose(desk: Desk, singles: Sequence[Problem]) -> list[Problem]:
    async def one(number: int, parts: Sequence[Problem]) -> Problem:
        steps = "\n".join(f"- {part.question} -> {part.options[part.right]}" for part in parts)
        try:
            problem = _drafted(
                f"c{number}", "composed", await desk.write("compose", desk.prompt("compose", steps=steps), Written)
            )
        except BadReply as bad:
            problem = _unwritten(f"c{number}", "composed", bad)
        return problem.model_copy(update={"parts": [part.name for part in parts]})

    return await together(itertools.starmap(one, enumerate(_combinations(desk, singles), 1)))


def _combinations(desk: Desk, singles: Sequence[Problem]) -> list[list[Problem]]:
    """Different sets of questions, each on as many objects as it can be."""
    settings, rng = desk.setup.settings.compose, desk.rng("parts")
    chosen: dict[frozenset[str], list[Problem]] = {}
    for _ in range(8 * settings.per_image if len(singles) > 1 else 0):
        shuffled = rng.sample(list(singles), len(singles))
        firsts = {str(problem.object): problem for problem in shuffled}.values()
        parts = [*firsts, *(problem for problem in shuffled if problem not in firsts)][: settings.parts]
        chosen.setdefault(frozenset(part.name for part in parts), parts)
        if len(chosen) == settings.per_image:
            break
    return list(chosen.values())


async def check_consistency(desk: Desk, problem: Problem) -> None:
    """The writer solves it afresh from the caption, without its parts or its answer. No answer is no agreement."""
    settings = desk.setup.settings
    prompt = desk.prompt("check", problem=problem.text)
    request = desk.request("check", [prompt], settings.questions.max_tokens, WRITING_TEMPERATURE)

    refusals: list[BadReply] = []

    async def agrees(sample: int) -> bool:
        try:
            reply = await desk.client.ask(desk.study.bill, "writer", request._replace(sample=sample), str)
            return read_choice(reply, problem.options) == problem.right
        except BadReply as bad:
            refusals.extend([bad] if bad.is_the_servers else [])
            return False

    least = settings.compose.min_agreement
    agreed = sum(await together(map(agrees, range(settings.compose.checks))))
    if len(refusals) == settings.compose.checks:
        problem.verdict = Verdict(stage="compose", reason=refusals[0].reason, detail=refusals[0].detail)
        return
    problem.agreement = agreed / (settings.compose.checks - len(refusals))
    if problem.agreement < least:
        problem.verdict = Verdict(stage="compose", reason="inconsistent", value=problem.agreement, threshold=least)


async def measure_spread(desk: Desk, grounded: Sequence[Problem]) -> None:
    """As many questions from the caption alone, asked for in the same batches, are the yardstick."""
    count = desk.setup.settings.questions.per_object
    prompt = desk.prompt("caption_questions", count=str(count))
    request = desk.request("measure", [prompt], desk.setup.settings.questions.max_tokens, WRITING_TEMPERATURE)

    async def batch(sample: int) -> list[Problem]:
        with suppress(BadReply):
            reply = await desk.client.ask_for(desk.study.bill, "writer", request._replace(sample=sample), Questions)
            return [_drafted("", "single", draft) for draft in reply.questions[:count]]
        return []

    if len(grounded) > 1:
        texts = [problem.with_answer for problem in grounded]
        plain = standing(list(itertools.chain(*await together(map(batch, range(-(-len(texts) // count)))))))
        if (size := min(len(texts), len(plain))) > 1:
            desk.study.grounded_spread = await _spread(desk, texts[:size])
            desk.study.caption_spread = await _spread(desk, [problem.with_answer for problem in plain[:size]])


async def _spread(desk: Desk, texts: list[str]) -> Spread:
    alike, limit = await desk.similarities(texts), desk.setup.settings.dedup.max_similarity or _USUAL_SIMILARITY
    earlier = [row[:place] for place, row in enumerate(alike) if place]
    pairs = list(itertools.chain(*earlier))
    repeats = sum(max(row) > limit for row in earlier) / len(texts)
    return Spread(questions=len(texts), distance=1 - sum(pairs) / len(pairs), repeats=repeats)
