"""From an item and its reply to a row of `replies`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jori.tasks.data.prompts import Prompts
from jori.tasks.data.questions.choices import comparable
from jori.tasks.evaluation import answers, places
from jori.tasks.evaluation.items import Item
from jori.tasks.evaluation.long_documents import NOT_ANSWERABLE, document_score
from jori.tasks.evaluation.pointing import Pointer, read_reply

Terms = dict[str, tuple[float, float]]  # by metric, the sum and the weight
Read = tuple[str | None, Terms]  # None if nothing could be read


class Answered(NamedTuple):
    reply: str
    problem: str | None = None
    extracted: str | None = None


def reply_row(pointer: Pointer | None, prompts: Prompts, item: Item, answered: Answered) -> dict[str, Any]:
    reply = "" if answered.problem else answered.reply
    if item.target and pointer:
        read, terms = _place(item, read_reply(pointer, prompts, item.shown[0], reply, item.kind))
    elif item.kind == "choices":
        read, terms = _pick_several(item, reply)
    elif item.kind in ("choice", "twin"):
        read, terms = _pick(item, reply)
    else:
        read, terms = _words(item, answers.final_answer(reply if answered.extracted is None else answered.extracted))
    if read is None:
        terms = {metric: (0, weight) for metric, (_, weight) in terms.items()}
    score = next(iter(terms.values()))[0]
    if item.answerable is not None:
        terms["answerable" if item.answerable else "unanswerable"] = score, 1
    return {
        **{name: getattr(item, name) for name in ("benchmark", "id", "subject", "groups", "source_file", "source_row")},
        "question": item.text if item.choices else item.question,
        "expected": _expected(item),
        "reply": answered.reply,
        "read": read,
        "parsed": read is not None,
        "problem": answered.problem or ("unparsable" if read is None else None),
        "score": float(score),
        "scores": listed(terms | {"unparsed": (read is None, 1)}),
    }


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
    place = place and places.in_space(place, item.target.size or (item.shown[0].width, item.shown[0].height))
    if item.kind == "box":
        place = place if place and len(place) == 4 else None
        scores = places.box_scores(place or [0] * 4, item.target.numbers)
    else:
        scores = {"accuracy": bool(place and places.hits(place, item.target))}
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
    """Right is every right option and no other."""
    assert item.choices
    picked = answers.read_options(reply, item.choices)
    read = "".join(item.choices.alphabet[index] for index in sorted(picked))
    return read or None, _means({"accuracy": picked == set(item.right_options)})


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
