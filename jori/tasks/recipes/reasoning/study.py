"""One image, from its file to its traces. No step waits for another image."""

import io
from collections import Counter
from typing import NamedTuple

import xxhash

from jori.infra import storage
from jori.infra.concurrency import together
from jori.infra.hashing import fingerprint
from jori.infra.models.client import Client
from jori.infra.models.requests import Picture
from jori.infra.models.roles import choose_roles
from jori.infra.models.service import BadReply
from jori.tasks.data.images.check import check_image
from jori.tasks.data.images.load import load_image
from jori.tasks.data.text.normal import nfc
from jori.tasks.data.text.prompt_language import language_of
from jori.tasks.engine.rules import Verdict
from jori.tasks.recipes.reasoning import problems, traces
from jori.tasks.recipes.reasoning.desk import Desk
from jori.tasks.recipes.reasoning.objects import usable
from jori.tasks.recipes.reasoning.records import Object, Problem, Study
from jori.tasks.recipes.reasoning.setup import Setup

_SHORTEST_SIDE, _MOST_ASPECT = 28, 50


class Photo(NamedTuple):
    key: str
    path: str
    caption: str | None
    objects: list[Object] | None
    in_pixels: bool
    is_measured: bool


def _opened(path: str, longest_side: int) -> tuple[Study, bytes]:
    content = storage.read(path)
    width, height, _, problem = check_image(content)
    study = Study(hash=xxhash.xxh3_128_hexdigest(content), width=width, height=height, bill=Counter())
    file = io.BytesIO()
    if not problem:
        try:
            image = load_image(content)
            image.thumbnail((longest_side, longest_side))
            image.save(file, "JPEG", quality=92)
            if min(width or 0, height or 0) < _SHORTEST_SIDE or max(image.size) > _MOST_ASPECT * min(image.size):
                problem = "too_small"
        except Exception:  # Pillow raises a dozen unrelated types on damage in mid-file.
            problem = "broken"
    study.verdict = Verdict(stage="image", reason=problem) if problem else None
    return study, file.getvalue()


async def study_photo(client: Client, setup: Setup, photo: Photo) -> Study:
    settings = setup.settings
    study, jpeg = await client.compute(_opened, photo.path, settings.images.longest_side)
    if study.verdict:
        return study
    study.language = language_of(photo.caption or "") if settings.language == "auto" else settings.language
    picture = Picture.of(fingerprint(study.hash, settings.images.longest_side), jpeg)
    desk = Desk(client, setup, study, picture, photo.is_measured)
    study.verdict = await _find_objects(desk, photo, jpeg) or await _caption(desk, photo.caption or "")
    if not study.verdict:
        await _set_problems(desk)
    return study


async def _find_objects(desk: Desk, photo: Photo, jpeg: bytes) -> Verdict | None:
    study, settings, given = desk.study, desk.setup.settings, photo.objects
    corner = (study.width or 1, study.height or 1) if given and photo.in_pixels else (1, 1)
    if given is None:
        least = settings.detector.min_score
        given = [Object(**one) for one in await desk.detect(jpeg) if (one["score"] >= least if least else one["sure"])]
    study.objects = usable(given, corner, settings.objects.min_area)
    if not study.objects:
        detail = "Its objects are all too small, or outside it." if given else "No object is given or found in it."
        return Verdict(stage="objects", reason="no_objects", detail=detail)
    return None


async def _caption(desk: Desk, given: str) -> Verdict | None:
    settings, desk.study.caption = desk.setup.settings, given
    if len(given) < settings.caption.min_chars:
        if "captioner" not in desk.setup.roles:
            choose_roles(settings.models, ["captioner"])  # which says what to set
        request = desk.request("caption", [desk.picture, desk.prompt("caption")], settings.caption.max_tokens)
        try:
            desk.study.caption = await desk.client.ask(desk.study.bill, "captioner", request, _said)
        except BadReply as bad:
            return Verdict(stage="caption", reason=bad.reason, detail=bad.detail)
    return None


def _said(reply: str) -> str:
    if not reply:
        raise BadReply("empty_reply", "The captioner said nothing.")
    return nfc(reply)


async def _set_problems(desk: Desk) -> None:
    async def solve(problem: Problem) -> None:
        if problem.level == "composed":
            await problems.check_consistency(desk, problem)
        if not problem.verdict:
            await traces.roll_out(desk, problem)
            await traces.expand(desk, problem)

    async def harden() -> None:
        composed = await problems.compose(desk, singles)
        desk.study.problems += composed
        await problems.drop_near_duplicates(desk, [*singles, *problems.standing(composed)], len(singles))
        problems.place_options(desk, problems.standing(composed), "composed")
        await together(map(solve, problems.standing(composed)))

    desk.study.problems = await problems.write_questions(desk)
    written = problems.standing(desk.study.problems)
    await problems.drop_near_duplicates(desk, written)
    singles = problems.standing(written)
    problems.place_options(desk, singles, "single")
    measures = [problems.measure_spread(desk, written)] if desk.is_measured else []
    # The longest chain of requests starts first.
    await together([harden(), *measures, *map(solve, singles)])
    if desk.is_measured:
        await traces.measure_behaviours(desk)
