"""Reads answers out of replies, and compares them with references."""

import re
import string
from collections import Counter
from collections.abc import Sequence

import numpy as np

from jori.tasks.choices import find_pick, read_choice
from jori.tasks.multi_image.samples import ALPHABETS, Choices
from jori.tasks.text.normal import nfc
from jori.tasks.training import rewards

_REFUSAL = re.compile(
    r"(?i)\b(?:can ?not|can['’]t|unable to|impossible to) (?:be )?(?:answer|determine|tell|pick|choose|say)"
    r"|\bnone of (?:the|these)\b|\bnot (?:among the|answerable|enough information)|\bunanswerable"
    r"|\b(?:is|be|a) missing\b|\b(?:wasn['’]t|was not) provided|\bdo(?:es)?n['’]t (?:see what|seem to match)"
    r"|\bunrelated to the question|\bcould you send|\bonly guess|\byou sent only|\bneeds more than the"
    r"|(?:답|답변|판단|확인)(?:할|드릴) 수 없|(?:찾을|고를|알) 수 없|(?:정답|답)[이은]? 없|판단하기 어렵"
    r"|관련 없는|보내 주시|있어야 답할|첨부된 이미지는|필요한 내용이 없"
)
_NUMBER = re.compile(r"-?(?:\d{1,3}(?:,\d{3}){1,6}|\d{1,30})?(?:\.\d{1,30})?(?<=\d)(?:[eE][-+]?\d{1,2})?")
_LEADS_TO_ANSWER = ("could be ", "so ", "is ", "thus ", "therefore ", "final ", "answer ", "result ")
_NUMBER_WORDS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBER_WORDS.split())}
# In the order, and with the spelling, of SlideVQA's scorer.
_SLIDE_REWRITES = {"this is ": "", "it is ": "", "&": ",", "and": ",", "percent": "", "organisation": "organization"}
_SLIDE_REWRITES |= {"because of": "", "because": "", "due to": "", "hours": "hrs", "minites": "min"}
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def final_answer(reply: str) -> str:
    """As GRPO rewards it; empty if it has none."""
    return nfc(rewards.final_answer(reply) or "")


def read_option(reply: str, choices: Choices) -> int | None:
    if choices.alphabet == ALPHABETS[0]:
        return read_choice(reply, choices.options)
    pick = find_pick(final_answer(reply), choices.alphabet[: len(choices.options)], choices.options)
    return pick.options[0] if pick and len(pick.options) == 1 else None


def is_refusal(answer: str) -> bool:
    return bool(_REFUSAL.search(answer))


def words(text: str) -> str:
    """Lower-case words, with a space on either side of each."""
    return " ".join(["", *re.findall(r"[^\W_]+", nfc(text).casefold()), ""])


def edit_distance(one: str, other: str) -> int:
    shorter, longer = sorted((one, other), key=len)
    letters, steps = np.fromiter(map(ord, longer), np.int64, len(longer)), np.arange(len(longer) + 1)
    row = steps
    for letter in shorter:
        row = np.concatenate([[row[0] + 1], np.minimum(row[1:] + 1, row[:-1] + (letters != ord(letter)))])
        row = np.minimum.accumulate(row - steps) + steps  # insertions
    return int(row[-1])


def similarity(one: str, other: str) -> float:
    return 1 - edit_distance(one, other) / max(len(one), len(other), 1)


def anls(answer: str, references: Sequence[str]) -> float:
    said, *wanted = (" ".join(nfc(text).lower().split()) for text in (answer, *references))
    best = max(similarity(said, one) for one in wanted)
    return best if best >= 0.5 else 0.0


def exact_match(answer: str, references: Sequence[str]) -> float:
    return float(nfc(answer).lower().strip() in [nfc(one).lower().strip() for one in references])


def _slide_tokens(text: str, question: str) -> list[str]:
    text = text.lower()
    for old, new in _SLIDE_REWRITES.items():
        text = text.replace(old, new)
    for asking in ("how many", "which"):  # in lower case only, as there
        for unit in question.partition(asking)[2].split()[:1]:
            text = text.replace(unit, "")
    text = re.sub(r"\b(a|an|the)\b", " ", text.translate(_NO_PUNCTUATION))
    return [_DIGITS.get(token, token) for token in text.split()[: 1 if text.startswith(("yes", "no")) else None]]


def slide_scores(answer: str, reference: str, question: str) -> dict[str, float]:
    said, wanted = _slide_tokens(answer, question), _slide_tokens(reference, question)
    shared = (Counter(said) & Counter(wanted)).total()
    return {"exact_match": float(shared > 0 and said == wanted), "f1": 2 * shared / (len(said) + len(wanted) or 1)}


def _rounded(text: str) -> float | None:
    return round(float(text.replace(",", "")), 2) if _NUMBER.fullmatch(text) else None


def open_match(answer: str, references: Sequence[str]) -> bool:
    """MMMU's open questions: what each line concludes must hold the text, or the number to two decimals."""
    answer, conclusions = answer.strip(".").lower(), []
    lines = answer.split("\n")
    for place, line in enumerate(lines, 1):
        leads = (*_LEADS_TO_ANSWER, *["="] * (place == len(lines)))
        ends = [line.rpartition(lead)[2].strip() for lead in leads if lead in line]
        conclusions += [end for end in [min(ends, key=len, default="")] if end.strip(":,.!?;'")]
    conclusions = conclusions or [answer]
    numbers = {_rounded(number) for text in conclusions for number in _NUMBER.findall(text)}
    for reference in (one.strip().lower() for one in references):
        if (number := _rounded(reference)) is not None:
            found = number in numbers
        else:  # a single letter must not match within a word
            forms = [f" {reference}", f"{reference} "] if len(reference) == 1 else [reference]
            found = any(form in (f" {text} " if len(text) == 1 else text) for form in forms for text in conclusions)
        if found:
            return True
    return False
