"""Open answers: what a judge model is asked about a reply, and how its verdict is read."""

import re
from collections.abc import Callable
from typing import NamedTuple

from jori.infra.models.requests import Picture, Request
from jori.infra.models.service import BadReply
from jori.tasks.data.prompts import Prompts, fill
from jori.tasks.data.questions.wording import language_of_question
from jori.tasks.evaluation.items import Item, Terms

_MAX_TOKENS = 1024
_NUMBER = r"(\d{1,3}(?:\.\d{1,6})?|\.\d{1,6})"
_ALONE = re.compile(rf"(?:[a-z ]{{1,30}}: ?)?{_NUMBER}(?:\.$|(?!\S)(?! ?(?:/|out of)))", re.IGNORECASE)
_PAIR = re.compile(rf"{_NUMBER}[, ]+{_NUMBER}\.?")
_JSON_SCORE = re.compile(r'"score"\s*:\s*"?([01])(?:\.0)?"?\s*[,}]')
_TOTAL = re.compile(rf"total score:\s*{_NUMBER}\s*/\s*{_NUMBER}", re.IGNORECASE)
_LAST_NUMBER = re.compile(rf"(?<![\d.]){_NUMBER}(?:점?\s*(?:/|out of)\s*10)?\D*\Z")
_LABELLED = re.compile(rf"(?:score|점수):\s*{_NUMBER}(?!\.?\d)(?!\s*(?:/|out of)(?!\s*10\b))", re.IGNORECASE)
_SEARCHED_CHARS = 400


def _share(found: re.Match[str] | None, most: float, group: int = 1) -> float:
    if not found or not 0 <= float(found[group]) <= most or not most:
        raise BadReply("no_verdict", "The judge's reply has no score in the form and the range that were asked for.")
    return float(found[group]) / most


def _opening_share(verdict: str) -> Terms:
    return {"score": (_share(_ALONE.match(verdict), 1), 1)}


def _against_reference(verdict: str) -> Terms:
    """LLaVA-Bench divides the model's total by the reference's, so `relative` can pass 1."""
    pair = _PAIR.fullmatch(verdict.partition("\n")[0].strip())
    reference, score = _share(pair, 10), _share(pair, 10, 2)
    return {"relative": (score, reference), "score": (score, 1)}


def _right_or_wrong(verdict: str) -> Terms:
    return {"accuracy": (_share(_JSON_SCORE.search(verdict), 1), 1)}


def _total(verdict: str) -> Terms:
    found = _TOTAL.search(verdict)
    return {"score": (_share(found, float(found[2]) if found else 0), 1)}


def _labelled_points(verdict: str) -> Terms:
    """The last label counts, since the judge may quote one from the reply."""
    return {"score": (_share([None, *_LABELLED.finditer(verdict)][-1], 10), 1)}


def _closing_points(verdict: str) -> Terms:
    return {"score": (_share(_LAST_NUMBER.search(verdict[-_SEARCHED_CHARS:]), 10), 1)}


class Judging(NamedTuple):
    read: Callable[[str], Terms]
    metrics: tuple[str, ...] = ("score",)
    with_images: bool = False
    opens_with_score: bool = False  # so a verdict that was cut off is still of use


# By an item's kind. Each has the prompt judge_KIND.
JUDGED = {
    "open_answer": Judging(_labelled_points),
    "mm_vet": Judging(_opening_share, opens_with_score=True),
    "llava_bench": Judging(_against_reference, ("relative", "score"), opens_with_score=True),
    "charxiv": Judging(_right_or_wrong, ("accuracy",)),
    "mia_bench": Judging(_total, with_images=True, opens_with_score=True),
    "koffvqa": Judging(_closing_points),
}


def read_verdict(kind: str, verdict: str) -> Terms:
    """Raises BadReply if it has none."""
    return JUDGED[kind].read(verdict.replace("*", "").replace("`", "").strip())


def judge_request(prompts: Prompts, item: Item, said: str, pictures: list[Picture]) -> Request:
    judging = JUDGED[item.kind]
    if item.kind == "charxiv" and item.for_judge:  # VLMEvalKit's copy has the official prompt in each row
        text = item.for_judge.replace("{PREDICTION}", said)
    else:
        blanks = {"question": item.question, "reference": " <OR> ".join(item.answers), "context": item.for_judge}
        text = fill(prompts, f"judge_{item.kind}", language_of_question(item.question), answer=said, **blanks)
    parts: list[str | Picture] = [*pictures, text] if judging.with_images else [text]
    return Request("judgement", parts, _MAX_TOKENS, start_will_do=judging.opens_with_score, must_be_unhindered=True)
