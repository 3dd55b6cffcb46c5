"""The official scorers of benchmarks with short answers. Their quirks are kept, so that scores compare with published
ones. `python -m benchmarks.scorers` checks each against its original."""

import json
import re
from collections.abc import Callable, Sequence

from jori.tasks.data.text.normal import nfc
from jori.tasks.evaluation.answers import DIGITS, edit_distance, exact_match, final_answer
from jori.tasks.training.rewards import outside_thinking

Scorer = Callable[[str, Sequence[str]], float]
_CONTRACTIONS = (
    "ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't haven't he'd "
    "he'd've he's how'd how'll how's isn't it'd it'd've it'll ma'am mightn't mightn't've might've mustn't must've "
    "needn't not've o'clock oughtn't 'ow's'at shan't she'd've should've shouldn't shouldn't've somebody'd've "
    "somebody'll somebody's someone'd someone'd've someone'll someone's something'd something'd've something'll "
    "that's there'd there'd've there're there's they'd they'd've they'll they're they've 'twas wasn't we'd've we've "
    "weren't what'll what're what's what've when's where'd where's where've who'd who'd've who'll who's who've why'll "
    "why're why's won't would've wouldn't wouldn't've y'all y'all'll y'all'd've you'd you'd've you'll you're you've"
)
# By its spelling with one apostrophe missing.
_CONTRACTION_OF = {
    word[:place] + word[place + 1 :]: word
    for word in _CONTRACTIONS.split()
    for place, letter in enumerate(word)
    if letter == "'"
}
_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_VQA_DIGITS = {"none": "0"} | {word: digits for word, digits in DIGITS.items() if int(digits) <= 10}
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_NEEDLE_DIGITS = DIGITS | {word: str(10 * tens) for tens, word in enumerate(_TENS, 2)}
_PERIODS_REMOVED = 32  # the official code passes a flag of this value where a count is meant


def short_answer(reply: str) -> str:
    """The official scorers take a reply as it is. Only thinking, and the tags that GRPO teaches, are taken off."""
    said = outside_thinking(reply)
    is_marked = any(mark in said for mark in ("<answer>", "\\boxed{", "<|begin_of_box|>"))
    return final_answer(reply) if is_marked else nfc(said).strip()


def docvqa_anls(answer: str, references: Sequence[str]) -> float:
    """https://arxiv.org/abs/1905.13648. Lengths are taken before spaces are collapsed."""

    def similarity(reference: str) -> float:
        distance = edit_distance(*(" ".join(text.lower().split()) for text in (answer, reference)))
        return 1 - distance / max(len(answer.upper()), len(reference.upper()), 1)

    return best if (best := max(map(similarity, references))) >= 0.5 else 0.0


def relaxed_accuracy(answer: str, references: Sequence[str]) -> float:
    """https://arxiv.org/abs/2203.10244: a number may be off by 5%, even a year. Zero and text must match."""

    def is_right(reference: str) -> bool:
        said, wanted = _chart_number(answer), _chart_number(reference)
        if said is None or not wanted:
            return answer.lower() == reference.lower()
        return abs(said - wanted) / abs(wanted) <= 0.05

    return float(any(map(is_right, references)))


def _chart_number(text: str) -> float | None:
    try:
        return float(text.rstrip("%")) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return None


def vqa_accuracy(answer: str, references: Sequence[str]) -> float:
    """https://arxiv.org/abs/1505.00468: a third per annotator who agrees, averaged over leaving each one out."""
    said = _textvqa_form(answer)
    agrees = [_textvqa_form(reference) == said for reference in references]
    return sum(min((sum(agrees) - left_out) / 3, 1) for left_out in agrees) / len(agrees)


def _textvqa_form(text: str) -> str:
    return _vqa_form(text.lower().replace(",", "").replace("?", "").replace("'s", " 's"), _VQA_DIGITS)


def _without_punctuation(text: str) -> str:
    has_thousands = re.search(r"\d,\d", text)
    spaces = {mark: "" if has_thousands or f"{mark} " in text or f" {mark}" in text else " " for mark in _PUNCTUATION}
    return re.sub(r"\.(?!\d)", "", text.translate(str.maketrans(spaces)), count=_PERIODS_REMOVED)


def _vqa_form(text: str, digits: dict[str, str]) -> str:
    words = _without_punctuation(text.replace("\n", " ").replace("\t", " ").strip()).lower().split()
    return " ".join(
        digits.get(word) or _CONTRACTION_OF.get(word, word) for word in words if word not in ("a", "an", "the")
    )


def holds_text(answer: str, references: Sequence[str]) -> float:
    """OCRBench: the reference is anywhere in the reply, in any case."""
    said, *wanted = (text.lower().strip().replace("\n", " ") for text in (answer, *references))
    return float(any(reference in said for reference in wanted))


def holds_formula(answer: str, references: Sequence[str]) -> float:
    """OCRBench's handwritten formulas: case counts, and spaces do not."""
    said, *wanted = (text.strip().replace("\n", "").replace(" ", "") for text in (answer, *references))
    return float(any(reference in said for reference in wanted))


def yes_or_no(answer: str) -> str | None:
    """As in VLMEvalKit: the reply has one of the two words, and not the other."""
    said = {"yes", "no"}.intersection(_without_punctuation(answer.lower()).split())
    return said.pop() if len(said) == 1 else None


def needle_text(answer: str, references: Sequence[str]) -> float:
    """MM-NIAH (https://arxiv.org/abs/2406.07230): the reference's words are in the reply."""
    said, wanted = (_vqa_form(text, _NEEDLE_DIGITS) for text in (answer.strip("."), references[0]))
    return float(bool(re.search(rf"\b{re.escape(wanted)}\b", said)))


def needle_option(answer: str, references: Sequence[str]) -> float:
    """The reference is the option's number from 0. A reply is that number, or opens with a sentence of one letter."""
    said = answer.strip(".")
    if said.isdecimal():
        return float(said.lstrip("0") == references[0].lstrip("0"))
    said, period, _ = said.lower().replace("the answer is", "").replace("*", "").partition(".")
    said = (said.replace(",", "") if period else said).strip()
    said = "a" if "the camera is moving left" in said else "b" if "the camera is moving right" in said else said
    return float(said == chr(ord("a") + int(references[0])))


def needle_counts(answer: str, references: Sequence[str]) -> float:
    """The share of the reference's counts that a JSON list, or an object of lists, has in the same places."""
    wanted = json.loads(references[0])
    try:
        said = json.loads(answer.strip(".").replace("json", "").replace("```", ""))
    except (ValueError, RecursionError):
        return 0.0
    if isinstance(said, dict) and all(isinstance(counts, list) for counts in said.values()):
        said = [count for counts in said.values() for count in counts]
    return sum(map(lambda count, true: count == true, said, wanted)) / len(wanted) if isinstance(said, list) else 0.0


def _ignoring_full_stop(scorer: Scorer) -> Scorer:
    """For users' own benchmarks, which have no official scorer to follow. Most models end "Cat." with one."""

    def score(answer: str, references: Sequence[str]) -> float:
        said, *wanted = (text.strip().rstrip(".。") or text for text in (answer, *references))
        return scorer(said, wanted)

    return score


# By an item's kind, its metrics with the main one first.
SCORERS: dict[str, dict[str, Scorer]] = {
    "phrase": {
        "exact_match": _ignoring_full_stop(exact_match),
        "anls": _ignoring_full_stop(docvqa_anls),
        "relaxed_accuracy": _ignoring_full_stop(relaxed_accuracy),
    },
    "docvqa": {"anls": docvqa_anls, "exact_match": exact_match},
    "chartqa": {"relaxed_accuracy": relaxed_accuracy, "exact_match": exact_match},
    "textvqa": {"vqa_accuracy": vqa_accuracy},
    "ocr-text": {"accuracy": holds_text},
    "ocr-formula": {"accuracy": holds_formula},
    "needle-text": {"accuracy": needle_text},
    "needle-option": {"accuracy": needle_option},
    "needle-counts": {"accuracy": needle_counts},
}
