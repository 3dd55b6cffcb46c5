"""Reads answers out of replies, and compares them with references as each benchmark's scorer does."""

import math
import re
import string
from collections import Counter
from collections.abc import Sequence

import numpy as np

from jori.tasks.data.questions.choices import asserts, find_pick, read_choice, read_choices, without_markup
from jori.tasks.data.questions.question import ALPHABETS, Choices
from jori.tasks.data.text.normal import nfc
from jori.tasks.evaluation.items import as_list
from jori.tasks.training import rewards

_REFUSAL = re.compile(
    r"(?i)\b(?:can ?not|can['’]t|unable to|impossible to) (?:be )?(?:answer|determine|tell|pick|choose|say)"
    r"|\bnone of (?:these(?! \w)|(?:the|these) (?:\w+ )?(?:above|options|choices|answers|images|pictures))"
    r"|\bnot (?:among the|answerable|enough information)|\bunanswerable|\bmissing (?:image|picture|photo)"
    r"|\b(?:image|picture|photo)s?(?: \w+)? (?:is|are|seems? to be|appears? to be) missing\b"
    r"|\b(?:wasn['’]t|was not) provided|\bdo(?:es)?n['’]t (?:see what|seem to match)"
    r"|\bunrelated to the question|\bcould you send|\bonly guess|\byou sent only|\bneeds more than the"
    r"|(?:답|답변|판단|확인)(?:할|드릴) 수 없|(?:찾을|고를|알) 수 없|(?:정답|답)[이은]? 없|판단하기 어렵"
    r"|관련 없는|보내 주시|있어야 답할|첨부된 이미지는|필요한 내용이 없"
)
_GUESS = re.compile(
    r"(?i)\b(?:but|however|though|so),? (?:my (?:best )?guess|i(?:['’]d| would)? (?:guess|think|say)|probably"
    r"|it(?:['’]s| is) (?:probably|(?:most )?likely)|it (?:looks|appears|seems) (?:like|to be))|지만,? 아마"
)
_IMAGE_NUMBER = re.compile(r"(?i)(?:image|picture|photo|이미지|사진) ?\d{1,3}|\d{1,3}번째")
_NUMBER = re.compile(r"-?(?=\.?\d)(?:\d{1,3}(?:,\d{3}){1,6}|\d{1,30})?(?:\.\d{1,30})?(?<=\d)(?:[eE][-+]?\d{1,2})?")
_ARTICLE = re.compile(r"(?:\ba|(?:^|(?<=[.!?] ))A) (?!is |or |because )(?=\w)", re.MULTILINE)
_MOST_NUMBERS = 100
_LEADS_TO_ANSWER = ("could be ", "so ", "is ", "thus ", "therefore ", "final ", "answer ", "result ")
_NUMBER_WORDS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
DIGITS = {word: str(number) for number, word in enumerate(_NUMBER_WORDS.split())}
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


def read_options(reply: str, choices: Choices) -> frozenset[int]:
    """For a question that may have several right options."""
    if choices.alphabet == ALPHABETS[0]:
        return read_choices(reply, choices.options)
    answer = final_answer(reply)
    pick = find_pick(answer, choices.alphabet[: len(choices.options)], choices.options)
    return frozenset(pick.options if pick and " or " not in answer else ())


def is_refusal(answer: str) -> bool:
    """A refusal that goes on to guess counts as an answer."""
    return bool(_REFUSAL.search(answer)) and not _GUESS.search(answer)


def states(answer: str, reference: str) -> bool:
    """Whether a free answer has the reference's words, without denying them or offering a rival to them."""
    answer, reference = (without_markup(text).casefold().rstrip(".!") for text in (answer, reference))
    if _NUMBER.fullmatch(reference):
        answer = _IMAGE_NUMBER.sub("it", answer)
        return len(set(_NUMBER.findall(answer))) == 1 and asserts(answer, reference)
    if reference in ("yes", "no") and asserts(answer, "yes") and asserts(answer, "no"):
        return False
    if reference in answer:
        return asserts(answer, reference)
    wanted = words(reference).strip()  # the same but for punctuation
    return not any(map(str.isdigit, wanted[:1])) and asserts(words(answer), wanted)


def words(text: str) -> str:
    """Lower-case words, with a space on either side of each."""
    return " ".join(["", *re.findall(r"[^\W_]+", nfc(text).casefold()), ""])


def edit_distance(first: str, other: str) -> int:
    shorter, longer = sorted((first, other), key=len)
    letters, steps = np.fromiter(map(ord, longer), np.int64, len(longer)), np.arange(len(longer) + 1)
    row = steps
    for letter in shorter:
        row = np.concatenate([[row[0] + 1], np.minimum(row[1:] + 1, row[:-1] + (letters != ord(letter)))])
        row = np.minimum.accumulate(row - steps) + steps  # insertions
    return int(row[-1])


def similarity(first: str, other: str) -> float:
    return 1 - edit_distance(first, other) / max(len(first), len(other), 1)


def anls(answer: str, references: Sequence[str]) -> float:
    said, *wanted = (" ".join(nfc(text).lower().split()) for text in (answer, *references))
    best = max(similarity(said, reference) for reference in wanted)
    return best if best >= 0.5 else 0.0


def exact_match(answer: str, references: Sequence[str]) -> float:
    return float(nfc(answer).lower().strip() in [nfc(reference).lower().strip() for reference in references])


def _slide_tokens(text: str, question: str) -> list[str]:
    text = text.lower()
    for old, new in _SLIDE_REWRITES.items():
        text = text.replace(old, new)
    for asking in ("how many", "which"):  # in lower case only, as there
        for unit in question.partition(asking)[2].split()[:1]:
            text = text.replace(unit, "")
    text = re.sub(r"\b(a|an|the)\b", " ", text.translate(_NO_PUNCTUATION))
    return [DIGITS.get(token, token) for token in text.split()[: 1 if text.startswith(("yes", "no")) else None]]


def slide_scores(answer: str, reference: str, question: str) -> dict[str, float]:
    said, wanted = _slide_tokens(answer, question), _slide_tokens(reference, question)
    shared = (Counter(said) & Counter(wanted)).total()
    return {"exact_match": float(shared > 0 and said == wanted), "f1": 2 * shared / (len(said) + len(wanted) or 1)}


def _rounded(text: str) -> float | None:
    return round(float(text.replace(",", "")), 2) if _NUMBER.fullmatch(text) else None


def open_match(answer: str, references: Sequence[str]) -> bool:
    """MMMU's open questions: what each line concludes must hold the text, or the number to two decimals.

    MMMU's own scorer also counts a text within a longer word, and an answer that is denied or one of several.
    """
    if "A" in references or "a" in references:
        answer = _ARTICLE.sub("", answer)
    answer, conclusions = without_markup(answer).strip(".").lower(), []
    lines = answer.split("\n")
    for place, line in enumerate(lines, 1):
        leads = (*_LEADS_TO_ANSWER, *["="] * (place == len(lines)))
        ends = [line.rpartition(lead)[2].strip() for lead in leads if lead in line]
        conclusions += [end for end in [min(ends, key=len, default="")] if end.strip(":,.!?;'")]
    conclusions = conclusions or [answer]
    spaced = (re.sub(r"(?<=\d)(?=[a-z])(?!e[-+]?\d)", " ", text) for text in conclusions)  # 12kg
    numbers = {(number, text) for text in spaced for number in _NUMBER.findall(text)[-_MOST_NUMBERS:]}
    for reference in (without_markup(text).lower() for text in references):
        if (wanted := _rounded(reference)) is not None:
            found = any(_rounded(number) == wanted and asserts(text, number) for number, text in numbers)
        else:
            found = any(asserts(text, reference) for text in conclusions)
        if found:
            return True
    return False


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
        return float(any(_is_near(said, scaled) for scaled in (wanted / 100, wanted, wanted * 100)))
    if format == "List":
        return _list_score(
            *(sorted(_cleaned(str(element)) for element in as_list(text)) for text in (answer, reference))
        )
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
    decimals = max(min(len(str(number).partition(".")[2]) or 3 for number in (said, wanted)), 2)
    return math.isclose(said, wanted, rel_tol=0.01) or round(said, decimals) == round(wanted, decimals)
