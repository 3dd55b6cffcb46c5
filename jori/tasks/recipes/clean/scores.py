"""The stage `signals`: how well a caption matches its image, image classifiers, and a judge model's ratings."""

import functools
import itertools
import re
import statistics
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel

from jori.infra import storage
from jori.infra.hashing import fingerprint
from jori.infra.runner import batches
from jori.schemas.clean import MATCH, Classifier, CleanSettings
from jori.schemas.conversations import IMAGE_MARK
from jori.tasks.data.prompts import Prompts, fill
from jori.tasks.engine.per_sample import as_number
from jori.tasks.engine.samples import Models, Sample
from jori.tasks.engine.user_steps import UserStep
from jori.tasks.recipes.clean.answers import asks_for_description, without_thinking

REVISION = 1
_BATCH = 64
_JUDGED_IMAGES, _JUDGED_CHARS = 8, 16_000
_OF_SEVERAL = {"max": max, "min": min, "mean": statistics.fmean}
Rating = Literal[1, 2, 3, 4, 5]


class Ratings(BaseModel):
    correctness: Rating
    relevance: Rating
    image_dependence: Rating
    writing: Rating


_RATED = {
    "correctness": "The judge's rating of whether the answers are true to the images.",
    "relevance": "The judge's rating of whether the answers do what was asked.",
    "image_dependence": "The judge's rating of how much the answers need the images.",
    "writing": "The judge's rating of the answers' language and formatting.",
}


def score_steps(settings: CleanSettings, prompts: Prompts) -> list[UserStep]:
    scores, steps = settings.scores, []
    if scores.image_text_match:
        model, weights = _located(scores.match_model)
        key = fingerprint(REVISION, weights, scores.match_revision, settings.caption_prompt)
        match = functools.partial(_match, model, scores.match_revision, settings.caption_prompt)
        described = {MATCH: f"The cosine of a caption and its image, by {scores.match_model}."}
        steps.append(UserStep(MATCH, key, match, as_number, _BATCH, gpu=True, signals=described))
    for name, classifier in scores.classifiers.items():
        model, weights = _located(classifier.model)
        key = fingerprint(REVISION, weights, classifier.model_dump(exclude={"model"}))
        classify = functools.partial(_classify, classifier.model_copy(update={"model": model}))
        described = {name: f"The score for {' or '.join(classifier.labels) or 'an image'}, by {classifier.model}."}
        steps.append(UserStep(name, key, classify, as_number, _BATCH, gpu=True, signals=described))
    if scores.judge:
        key, judge = fingerprint(REVISION, prompts["judge.en.txt"]), functools.partial(_judge, prompts)
        steps.append(UserStep("judge", key, judge, lambda _, ratings: ratings, roles=["judge"], signals=_RATED))
    return steps


def _located(model: str) -> tuple[str, Any]:
    """A name that means the same in every worker, and what tells its weights from others."""
    files = storage.list_files(folder := storage.absolute(model), depth=1)
    return (folder, [(file.path.rpartition("/")[2], file.stamp) for file in files]) if files else (model, model)


def caption_of(messages: Sequence[dict[str, Any]], caption_prompt: str | None) -> int | None:
    """The index of the answer that describes the whole image, if the conversation opens by asking for that."""
    start = int(bool(messages) and messages[0]["role"] == "system")
    if len(messages) < start + 2:
        return None
    question = messages[start]["content"]
    is_asked = question.replace(IMAGE_MARK, "").strip() == caption_prompt or asks_for_description(question)
    return start + 1 if is_asked and IMAGE_MARK in question and messages[start + 1].get("weight") != 0 else None


@functools.cache
def _loaded(class_name: str, *arguments: Any) -> Any:
    from jori.infra.models import scorers  # only actors need torch

    return getattr(scorers, class_name)(*arguments)


def _match(model: str, revision: str | None, caption_prompt: str | None, samples: list[Sample]) -> list[float | None]:
    """The answer to any other question, such as "Three", says too little to be matched with an image."""
    captions = {
        place: without_thinking(sample.messages[index]["content"])
        for place, sample in enumerate(samples)
        if len(sample.images) == 1 and (index := caption_of(sample.messages, caption_prompt))
    }
    if not captions:
        return [None] * len(samples)
    images = [samples[place].images for place in captions]
    scorer = _loaded("ImageTextScorer", model, revision)
    pixels = scorer.prepare([(image.paths[0], functools.partial(image.reduced, 0)) for image in images])
    cosines = dict(zip(captions, scorer.cosines(pixels, list(captions.values())), strict=True))
    return [cosines.get(place) for place in range(len(samples))]


def _classify(classifier: Classifier, samples: list[Sample]) -> list[float | None]:
    scorer = _loaded("ImageClassifier", classifier.model, classifier.revision, tuple(classifier.labels))
    images = [
        (path, functools.partial(sample.images.reduced, index))
        for sample in samples
        for index, path in enumerate(sample.images.paths)
    ]
    scores = (score for some in batches(images, lambda _: 1, _BATCH) for score in scorer.scores(scorer.prepare(some)))
    combine: Any = _OF_SEVERAL[classifier.of_several]
    return [combine([next(scores) for _ in sample.images.paths]) if sample.images else None for sample in samples]


async def _judge(prompts: Prompts, sample: Sample, models: Models) -> dict[str, int]:
    """A row that the judge could see only part of is not rated, since its answers may rest on the rest."""
    text = _transcript(sample.messages) or sample.text
    if len(sample.images) > _JUDGED_IMAGES or len(text) > _JUDGED_CHARS:
        return {}
    ratings = await models.ask(
        fill(prompts, "judge", "en", text=quoted(text)), sample.images, schema=Ratings, max_tokens=200
    )
    return ratings.model_dump(exclude=set() if sample.images else {"image_dependence"})


def quoted(text: str) -> str:
    """So that a row cannot end the part of a prompt that holds it."""
    return text.replace("</sample-text", "< /sample-text")


def _transcript(messages: Sequence[dict[str, Any]]) -> str:
    turns, numbers = [], itertools.count(1)
    for message in messages:
        content = message["content"]
        if message["role"] != "assistant":
            content = re.sub(IMAGE_MARK, lambda _: f"[image {next(numbers)}]", content)
        calls = "".join(f"\n[calls {call['function']}]" for call in message.get("tool_calls") or ())
        is_context = " (context, do not rate)" * (message.get("weight") == 0)
        turns.append(f"{message['role'].capitalize()}{is_context}: {content}{calls}")
    return "\n\n".join(turns)
