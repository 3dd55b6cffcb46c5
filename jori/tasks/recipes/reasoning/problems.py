"""Writes questions about an image's objects, thins out their near-duplicates, and composes harder ones of them."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from pydantic import BaseModel, Field

from jori.infra.concurrency import together
from jori.infra.models.service import BadReply
from jori.infra.runner import by_turns
from jori.tasks.data.questions.choices import read_choice
from jori.tasks.data.text.normal import nfc
from jori.tasks.engine.rules import Verdict
from jori.tasks.recipes.reasoning.context import (
    LETTERS,
    WRITING_TEMPERATURE,
    ImageContext,
    Object,
    Problem,
    Spread,
    describe_objects,
)

_LETTERED = re.compile(r"^(?:\([A-D]\)|[A-D][.)])\s+")
_NAMES_OTHER_OPTIONS = re.compile(
    r"(?i:\b(?:all|none|both|neither) of (?:the above|the options|these)\b|위의? (?:모두|보기)|정답 ?없음)"
    r"|(?<![\w.])\(?[A-D]\)?(?: and | or | nor |[와과] )\(?[A-D]\)?(?![\w.])"
)
_LISTS_OPTIONS = re.compile(r"(?<!\w)\(?A[.)] .{1,300}\s\(?B[.)] ", re.DOTALL)
_USUAL_SIMILARITY = 0.9  # for the report's measure, where dedup is off
_MAX_OBJECTS = 50  # that a prompt lists

# Where a text speaks of what the student will not see: an object's box, or the caption.
_NUMBER = r"\d{1,5}(?:\.\d{1,6})?"
_COORDINATES = re.compile(
    rf"[\[(] ?{_NUMBER}(?:, ?{_NUMBER}){{3}} ?[\])]|[\[(] ?0?\.\d{{1,6}}, ?0?\.\d{{1,6}} ?[\])]"
    r"|\b[xy][12]? ?(?:[=≈]|from|is|of) ?0?\.\d|\b0\.\d{1,3}(?: to | ?[-–~] ?|에서 |부터 )0\.\d"
    r"|\b(?:bounding[ -]?box(?:es)?|b-?box(?:es)?|coordinates|(?:given|provided|marked|highlighted) (?:box|region)"
    r"|(?:its|their) box(?:es)? (?:spans?|covers?|starts?|overlaps?|extends?))\b"
    r"|바운딩|경계 ?(?:상자|박스)|좌표|(?:주어진|표시된|제공된) (?:상자|박스|영역)",
    re.IGNORECASE,
)
_CAPTION = re.compile(
    r"\b(?:caption(?:s|ed)?|descriptions?|describe[sd]|mention(?:s|ed)?|(?:as|is|was) (?:stated|specified)"
    r"|(?:i am|i['’]m|we are|we['’]re) told|the user (?:said|says|states?d?|gave|provided|wrote|told)"
    r"|(?:object|given|provided) (?:list|tags?|information|details|text)|annotations?"
    r"|(?:information|details|text) (?:provided|given)"
    r"|(?:can(?:no|['’])t|do(?:n['’]t| not)|unable to) (?:actually |really )?(?:see|view) the "
    r"(?:image|picture|photo))\b"
    r"|캡션|설명(?:문|글|에|을|대로|되어|된| 속)|묘사(?:에|되|된|하고)|언급|(?:주어진|제공된) (?:정보|목록|내용)",
    re.IGNORECASE,
)
# The same words, said of the question, its options or the thinking so far.
_INNOCENT = re.compile(
    r"\b(?:best|correctly|accurately|which|that) describes|\bbest description"
    r"|\b(?:question|options?|choices?|option \(?[A-D]\)?|I|we) (?:also |only |just )?(?:mention(?:s|ed)?|describe[sd])"
    r"|\b(?:mentioned|described|stated|specified) (?:in (?:the )?(?:question|options?)|earlier|before|above)"
    r"|(?:문제|질문|보기|앞)(?:에서|서|에|가|이) (?:언급|묘사|설명)|설명(?:으로|한 것)",
    re.IGNORECASE,
)
# These may also be about writing that is in the image.
_OF_A_TEXT = re.compile(
    r"\b(?:the (?:text|passage|prompt)|it) (?:also |only )?(?:says|states|specifies|indicates|notes)\b"
    r"|\b(?:according to|in|from) the (?:text|passage)\b|(?<![가-힣])(?:글|텍스트|지문)에(?:는|서| 따르면)",
    re.IGNORECASE,
)
_ABOUT_WRITING = re.compile(
    r"\b(?:text|words?|letters?|written|writing|says?|reads?|printed)\b|글자|글씨|문구|적[힌혀]|쓰[인여]", re.IGNORECASE
)


class Written(BaseModel):
    """The writer names no letter, since it would favour some."""

    question: str
    answer: str
    wrong_options: list[str] = Field(min_length=len(LETTERS) - 1, max_length=len(LETTERS) - 1)


class Questions(BaseModel):
    questions: list[Written] = Field(min_length=1)


def leak_in(text: str, question: str = "") -> str | None:
    """Whole words only, since a texture is no text and a box of apples no bounding box."""
    if _COORDINATES.search(text):
        return "mentions_box"
    rest = _INNOCENT.sub(" ", text)
    if _CAPTION.search(rest) or (_OF_A_TEXT.search(rest) and not _ABOUT_WRITING.search(question or text)):
        return "mentions_caption"
    return None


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
    return problem


def _failed_problem(name: str, level: str, bad: BadReply) -> Problem:
    return Problem(name=name, level=level, verdict=Verdict(stage="questions", reason=bad.reason, detail=bad.detail))


async def write_questions(context: ImageContext) -> list[Problem]:
    count = context.settings.questions.per_object

    async def ask_about(index: int, object: Object) -> list[Problem]:
        names = [f"q{index * count + number + 1}" for number in range(count)]
        try:
            prompt = context.prompt("questions", object=describe_objects([object]), count=str(count))
            written = (await context.write("questions", prompt, Questions)).questions
            problems = [_draft_problem(name, "single", draft) for name, draft in zip(names, written, strict=False)]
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


def shuffle_options(context: ImageContext, problems: Sequence[Problem], purpose: str) -> None:
    """The right option takes each place once in every four problems, in an order that cannot be learnt."""
    rng = context.rng("places", purpose)
    places: list[int] = []
    for problem in problems:
        places = places or rng.sample(range(len(LETTERS)), len(LETTERS))
        right, *wrong = problem.options
        rng.shuffle(wrong)
        problem.right = places.pop()
        problem.options = [*wrong[: problem.right], right, *wrong[problem.right :]]


async def compose(context: ImageContext, singles: Sequence[Problem]) -> list[Problem]:
    async def write(number: int, parts: Sequence[Problem]) -> Problem:
        steps = "\n".join(f"- {part.question} -> {part.options[part.right]}" for part in parts)
        try:
            problem = _draft_problem(
                f"c{number}",
                "composed",
                await context.write("compose", context.prompt("compose", steps=steps), Written),
            )
        except BadReply as bad:
            problem = _failed_problem(f"c{number}", "composed", bad)
        return problem.model_copy(update={"parts": [part.name for part in parts]})

    return await together(itertools.starmap(write, enumerate(_combinations(context, singles), 1)))


def _combinations(context: ImageContext, singles: Sequence[Problem]) -> list[list[Problem]]:
    """Different sets of questions, each on as many objects as it can be."""
    settings, rng = context.settings.compose, context.rng("parts")
    chosen: dict[frozenset[str], list[Problem]] = {}
    for _ in range(8 * settings.per_image if len(singles) > 1 else 0):
        shuffled = rng.sample(list(singles), len(singles))
        firsts = {str(problem.object): problem for problem in shuffled}.values()
        parts = [*firsts, *(problem for problem in shuffled if problem not in firsts)][: settings.parts]
        chosen.setdefault(frozenset(part.name for part in parts), parts)
        if len(chosen) == settings.per_image:
            break
    return list(chosen.values())


async def check_consistency(context: ImageContext, problem: Problem) -> None:
    """The writer solves it afresh from the caption, without its parts or its answer. No answer is no agreement."""
    settings = context.settings
    prompt = context.prompt("check", problem=problem.text)
    request = context.request("check", [prompt], settings.questions.max_tokens, WRITING_TEMPERATURE)
    refusals: list[BadReply] = []

    async def agrees(sample: int) -> bool:
        try:
            reply = await context.client.ask(context.result.bill, "writer", request._replace(sample=sample), str)
            return read_choice(reply, problem.options) == problem.right
        except BadReply as bad:
            refusals.extend([bad] if bad.is_the_servers else [])
            return False

    agreed = sum(await together(map(agrees, range(settings.compose.checks))))
    if len(refusals) == settings.compose.checks:
        problem.verdict = Verdict(stage="compose", reason=refusals[0].reason, detail=refusals[0].detail)
        return
    problem.agreement = agreed / (settings.compose.checks - len(refusals))
    context.apply_thresholds(problem)


async def measure_spread(context: ImageContext, grounded: Sequence[Problem]) -> None:
    """As many questions from the caption alone, asked for in the same batches, are the baseline."""
    count = context.settings.questions.per_object
    prompt = context.prompt("caption_questions", count=str(count))

    async def batch(sample: int) -> list[Problem]:
        with suppress(BadReply):
            reply = await context.write("measure", prompt, Questions, sample=sample)
            return [_draft_problem("", "single", draft) for draft in reply.questions[:count]]
        return []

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
