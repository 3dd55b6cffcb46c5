"""Scores an item's reply, as a row of the table `replies`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from jori.schemas.conversations import IMAGE_MARK
from jori.tasks.data.prompts import Prompts
from jori.tasks.data.questions.choices import comparable
from jori.tasks.data.questions.wording import language_of_question
from jori.tasks.data.text.normal import nfc
from jori.tasks.evaluation import answers
from jori.tasks.evaluation.answers import NOT_ANSWERABLE, document_score
from jori.tasks.evaluation.items import Item, Target, Terms
from jori.tasks.evaluation.judging import JUDGED, read_verdict
from jori.tasks.evaluation.pointing import Pointer, read_reply
from jori.tasks.evaluation.short_answers import SCORERS, short_answer, yes_or_no
from jori.tasks.training.rewards import outside_thinking

_COORDINATE_DIGITS = 9  # a point on an edge must survive the way to fractions and back


def in_space(place: Sequence[float], size: Sequence[float]) -> list[float]:
    return [round(value * size[index % 2], _COORDINATE_DIGITS) for index, value in enumerate(place)]


def hits(place: Sequence[float], target: Target) -> bool:
    """A box counts by its centre."""
    x, y = (place[0] + place[-2]) / 2, (place[1] + place[-1]) / 2
    if target.shape == "refusal":
        return x < 0 and y < 0
    if target.shape == "box":
        left, top, right, bottom = target.numbers
        return left <= x <= right and top <= y <= bottom
    corners = list(zip(target.numbers[::2], target.numbers[1::2], strict=True))
    crossings = sum(
        (y1 > y) != (y2 > y) and x < x1 + (x2 - x1) * (y - y1) / (y2 - y1)
        for (x1, y1), (x2, y2) in zip(corners, corners[1:] + corners[:1], strict=True)
    )
    return crossings % 2 == 1


def _area(box: Sequence[float]) -> float:
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def box_scores(box: Sequence[float], true: Sequence[float]) -> dict[str, float]:
    """UI-Vision's scorer divides precision by the true area and recall by the predicted one, and so does this."""
    shared = _area([*map(max, box[:2], true[:2]), *map(min, box[2:], true[2:])])
    wholes = {"iou": _area(box) + _area(true) - shared, "precision": _area(true), "recall": _area(box)}
    return {metric: shared / whole if shared else 0.0 for metric, whole in wholes.items()}


Read = tuple[str | None, Terms]  # None if nothing could be read


class Answered(NamedTuple):
    reply: str
    problem: str | None = None
    extracted: str | None = None
    judgement: str | None = None  # the judge's reply, or all of its tries if it failed
    judge_failed: bool = False
    translation: str = ""


def reply_row(pointer: Pointer | None, prompts: Prompts, item: Item, answered: Answered) -> dict[str, Any]:
    reply = "" if answered.problem else answered.reply
    if item.target and pointer:
        read, terms = _place(item, read_reply(pointer, prompts, item.shown[0], reply, item.kind))
    elif item.kind == "choices":
        read, terms = _pick_several(item, reply)
    elif item.kind in ("choice", "twin"):
        read, terms = _pick(item, reply if answered.extracted is None else answered.extracted)
    elif item.kind in SCORERS:
        read, terms = _short(item, reply)
    elif item.kind == "yes-no":
        read, terms = _yes_no(item, reply)
    elif item.kind in JUDGED:
        read, terms = _judged(item, reply, answered)
    else:
        read, terms = _words(item, answers.final_answer(reply if answered.extracted is None else answered.extracted))
    if read is None:
        terms = {metric: (0, weight) for metric, (_, weight) in terms.items()}
    score = next(iter(terms.values()))[0]
    if item.kind in JUDGED:
        terms["judge_failed"] = answered.judge_failed, 1
    if item.answerable is not None:
        terms["answerable" if item.answerable else "unanswerable"] = score, 1
    return {
        **{name: getattr(item, name) for name in ("benchmark", "id", "subject", "groups", "source_file", "source_row")},
        "question": _asked(item) if item.choices else answered.translation or item.question,
        "expected": _expected(item),
        "reply": answered.reply,
        "read": read,
        "parsed": read is not None,
        "problem": answered.problem
        or ("unparsable" if read is None else "judge_failed" if answered.judge_failed else None),
        "judgement": answered.judgement,
        "score": float(score),
        "scores": listed(terms | {"unparsed": (read is None, 1)}),
    }


def _asked(item: Item) -> str:
    """With its options. The official prompts have no line break after their images, so their marks are taken off."""
    return item.text if item.prompt is None else re.sub(f"^(?:{IMAGE_MARK})+", "", item.text)


def with_circular_scores(items: Sequence[Item], rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """A circular question is right if all its passes are. That counts once, in the row of its first pass."""
    missed = {(item.benchmark, item.first_pass) for item, row in zip(items, rows, strict=True) if row["score"] < 1}

    def scored(item: Item, row: dict[str, Any]) -> dict[str, Any]:
        is_first = item.first_pass == item.id
        term = is_first and (item.benchmark, item.id) not in missed, is_first
        return row | {"scores": listed({"circular": term}) + row["scores"]}

    return [scored(item, row) if item.first_pass else row for item, row in zip(items, rows, strict=True)]


def listed(terms: Terms) -> list[dict[str, Any]]:
    return [{"metric": metric, "sum": float(sum), "weight": float(weight)} for metric, (sum, weight) in terms.items()]


def _means(scores: Mapping[str, float]) -> Terms:
    return {metric: (score, 1) for metric, score in scores.items()}


def _expected(item: Item) -> str:
    if item.target:
        return " ".join([item.target.shape, *(f"{number:g}" for number in item.target.numbers)])
    if item.choices and item.right_options:
        return "".join(item.choices.alphabet[index] for index in item.right_options)
    if item.choices and item.choices.right >= 0:
        return item.choices.alphabet[item.choices.right]
    return " | ".join(item.answers)


def _place(item: Item, place: list[float] | None) -> Read:
    assert item.target
    place = place and in_space(place, item.target.size or (item.shown[0].width, item.shown[0].height))
    if item.kind == "box":
        place = place if place and len(place) == 4 else None
        scores = box_scores(place or [0] * 4, item.target.numbers)
    else:
        scores = {"accuracy": bool(place and hits(place, item.target))}
    return " ".join(f"{number:g}" for number in place) if place else None, _means(scores)


def _pick(item: Item, reply: str) -> Read:
    said, read, right = answers.final_answer(reply), None, False
    if item.choices and (picked := answers.read_option(reply, item.choices)) is not None:
        read, right = item.choices.alphabet[picked], picked == item.choices.right
    elif item.kind == "twin" and said:
        reference = answers.final_answer(item.answers[0]) or item.answers[0]
        is_the_reference = comparable(said) == comparable(reference)
        if not item.answerable if is_the_reference else answers.is_refusal(said):
            read, right = "refusal", not item.answerable
        elif not item.choices:
            read, right = said, bool(item.answerable) and (is_the_reference or answers.states(said, reference))
    return read, _means({"accuracy": right})


def _pick_several(item: Item, reply: str) -> Read:
    """A reply is correct if it picks every right option and no other."""
    assert item.choices
    picked = answers.read_options(reply, item.choices)
    read = "".join(item.choices.alphabet[index] for index in sorted(picked))
    return read or None, _means({"accuracy": picked == set(item.right_options)})


def _short(item: Item, reply: str) -> Read:
    # A formula may itself hold \boxed, and OCRBench searches the whole reply anyway.
    said = nfc(outside_thinking(reply)).strip() if item.kind.startswith("ocr") else short_answer(reply)
    return said or None, _means({metric: score(said, item.answers) for metric, score in SCORERS[item.kind].items()})


def _yes_no(item: Item, reply: str) -> Read:
    """F1 is of the answer yes: twice the right ones, over those that are wanted plus those that are said."""
    said, wanted = yes_or_no(short_answer(reply)), item.answers[0]
    f1 = 2 * (said == wanted == "yes"), (said == "yes") + (wanted == "yes")
    return said, {"accuracy": (said == wanted, 1), "f1": f1}


def _judged(item: Item, reply: str, answered: Answered) -> Read:
    """An item without a verdict has no weight, since the judge's failure says nothing about the model."""
    said = outside_thinking(reply).strip()
    if answered.judgement is None or answered.judge_failed:
        terms: Terms = dict.fromkeys(JUDGED[item.kind].metrics, (0, not answered.judge_failed))
        return "no verdict" if said else None, terms
    terms = read_verdict(item.kind, answered.judgement)
    if item.kind == "koffvqa" and any(map(str.isalpha, said)) and language_of_question(said) != "ko":
        return "not in Korean", {"score": (0, 1)}
    return f"{next(iter(terms.values()))[0]:g}" if said else None, terms


def _words(item: Item, said: str) -> Read:
    references = [answers.final_answer(text) or text for text in item.answers]  # without markup, as the reply is
    reference = references[0]
    if item.kind == "document":
        said = NOT_ANSWERABLE if comparable(said) == comparable(NOT_ANSWERABLE) else said
        score, answerable = document_score(said, reference, item.answer_format), reference != NOT_ANSWERABLE
        # The harmonic mean of S / answerable and S / answered is 2S / (answerable + answered).
        return said or None, {
            "score": (score, 1),
            "f1": (2 * score * answerable, answerable + (said != NOT_ANSWERABLE)),
        }
    if item.kind == "open":
        return said or None, _means({"accuracy": answers.open_match(said, references)})
    anls = answers.anls(said, references)
    if item.kind == "slides":
        return said or None, _means(answers.slide_scores(said, reference, item.question) | {"anls": anls})
    return said or None, _means({"anls": anls, "exact_match": answers.exact_match(said, references)})


SCORES = pa.schema(
    {
        "benchmark": pa.string(),
        "group": pa.string(),
        "metric": pa.string(),
        "value": pa.float64(),
        "low": pa.float64(),
        "high": pa.float64(),
        "items": pa.int64(),
    }
)
# A metric is the total of its items' sums over the total of their weights.
TERM = pa.struct({"metric": pa.string(), "sum": pa.float64(), "weight": pa.float64()})
REPLIES = pa.schema(
    {
        "benchmark": pa.string(),
        "id": pa.string(),
        "subject": pa.string(),  # twins, circular passes, and the questions on one document or image share one
        "groups": pa.list_(pa.string()),
        "question": pa.string(),
        "expected": pa.string(),
        "reply": pa.string(),
        "read": pa.string(),
        "parsed": pa.bool_(),
        "problem": pa.string(),
        "judgement": pa.string(),
        "score": pa.float64(),  # by the benchmark's first metric
        "scores": pa.list_(TERM),
        "overlap": pa.string(),  # question, image or null
        "source_file": pa.string(),
        "source_row": pa.int64(),
    }
)
TABLES = {"scores": SCORES, "replies": REPLIES}
