"""MMLongBench-Doc's score of a short answer."""

import math
import re

from jori.tasks.evaluation.answers import similarity
from jori.tasks.evaluation.items import as_list

NOT_ANSWERABLE = "Not answerable"
# Addresses, file names, pages, times, telephone numbers and dates, in which one character is the whole difference.
_EXACT = re.compile(
    r"(?s).*(?:https://|[ap]\.m\.).*|.*(?:\.py|ipynb)|page.*|\d+(?:[-\s]\d+)?|\d{4}[-\s]\d\d[-\s]\d\d"
    r"|[a-z0-9._%+-]+@[a-z0-9.-]+\.[a-z]{2,}"
)


def document_score(answer: str, reference: str, format: str) -> float:
    if format == "Int":
        said, wanted = _number(answer), _number(reference)
        return float(said is not None and int(said) == wanted)
    if format == "Float":
        said, wanted = _number(_cleaned(answer)), _number(_cleaned(reference))
        if said is None or wanted is None:
            return 0.0
        return float(any(_is_near(said, one) for one in (wanted / 100, wanted, wanted * 100)))
    if format == "List":
        return _list_score(*(sorted(_cleaned(str(one)) for one in as_list(text)) for text in (answer, reference)))
    answer, reference = _cleaned(answer), _cleaned(reference)
    return float(answer == reference) if _EXACT.fullmatch(reference) else _above_half(answer, reference)


def _list_score(said: list[str], wanted: list[str]) -> float:
    if len(said) != len(wanted):
        return 0.0
    if not wanted or _number(wanted[0]) is not None or _EXACT.fullmatch(wanted[0]):
        return float(said == wanted)
    return min(map(_above_half, said, wanted))


def _above_half(answer: str, reference: str) -> float:
    return score if (score := similarity(answer, reference)) > 0.5 else 0.0


def _cleaned(text: str) -> str:
    text = re.sub(r"\s{0,99}\([^)]{0,999}\)", "", text.lower()).strip()
    return re.sub(r"\A['\"]|['\"]\Z", "", text).strip().lstrip("$").strip().rstrip("%").strip()


def _number(text: str) -> float | None:
    try:
        return number if math.isfinite(number := float(text)) else None
    except ValueError:
        return None


def _is_near(said: float, wanted: float) -> bool:
    """Within 1%, or equal to the decimals of the coarser one, and at least two."""
    decimals = max(min(len(str(one).partition(".")[2]) or 3 for one in (said, wanted)), 2)
    return math.isclose(said, wanted, rel_tol=0.01) or round(said, decimals) == round(wanted, decimals)
