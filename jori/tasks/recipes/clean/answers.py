"""What can be wrong with an answer or a caption, as far as its text alone shows."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jori.infra.models.loops import is_looping
from jori.schemas.conversations import IMAGE_MARK
from jori.tasks.recipes.clean.refusals import is_refusal

Turn = Mapping[str, Any]  # as a table stores it

_THINKING = re.compile(r"\A\s*<think>.*?(?:</think>|\Z)", re.DOTALL)
_NOTHING = re.compile(r"(?:[\s\u200b-\u200f\u2060\ufeff\0]|</?answer>|</s>|<eos>|<pad>|<\|\w+\|>)*+")
_LETTER = re.compile(r"[^\W\d_]")

_SHORT_TEXT_CHARS, _MIN_LOOP_SHARE = 2000, 0.6
_REPEATED = re.compile(r"(.{3,200}?)\1{3,}", re.DOTALL)
_PHRASE_CHARS, _WORD_REPEATS, _ITEM_REPEATS, _ITEM_WORDS = 10, 7, 20, 3

_IMAGE_FILE = re.compile(r"[^\n]{1,200}\.(?:jpe?g|png|gif|webp|bmp|tiff?|heic|avif|svg)(?:\?\S*)?", re.IGNORECASE)
_CAMERA_NAME = re.compile(
    r"(?:img|dsc[fn]?|dcim|pxl|pict|gopr|dji|mvimg|kakaotalk|screen ?shot|whatsapp image|스크린샷)"
    r"[ _-]*\d{3}[\w .:()-]{0,40}"
    r"|(?:image|photo|pic|untitled)[_-]?\d{3,}|p\d{7}|20\d{6}_\d{6}"
    r"|[\da-f]{32,64}|[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}",
    re.IGNORECASE,
)
_ASKS_FOR_A_NAME = re.compile(
    r"file|name|url|link|path|text|written|say|read|ocr|transcri|title|label|select|tab\b"
    r"|attach|highlight|download|upload|folder|파일|이름|주소|글자|텍스트|적혀|첨부|선택|文件",
    re.IGNORECASE,
)
_ASKS_FOR_A_CODE = re.compile(
    r"id\b|number|code|hash|sum\b|key|token|model|serial|value|번호|코드|아이디|모델", re.IGNORECASE
)
_ASKS_FOR_A_DESCRIPTION = re.compile(
    r"(?:\b(?:describe|caption|summari[sz]e|explain)|(?:description|caption|summary|explanation|interpretation|account|"
    r"narrative|content) (?:of|for|representing))(?: in detail)?(?: the (?:visual )?content of)? "
    r"(?:the|this)(?: \w+)? (?:image|photo|picture|scene)(?!'s (?!key))"
    r"|\Awhat(?: is|'s| do you see)(?: shown| depicted| happening)? in (?:the|this) (?:image|photo|picture)\W*\Z"
    r"|\A(?:what is this|describe(?: (?:it|this))?|caption(?: this)?)?\W*\Z"
    r"|\A(?:write|generate|provide|give)(?: me)? an? (?:[\w-]+ ){0,2}(?:caption|description)\W*\Z"
    r"|(?:이미지|사진|그림)(?:[을를]|에 대해(?:서)?)? ?(?:\w+ ){0,2}(?:설명|묘사)"
    r"|描述(?:一下)?(?:这张|这幅)?(?:图|照片)",
    re.IGNORECASE,
)
_LONGEST_REQUEST = 300
_REGION = re.compile(r"\d\s*,\s*\d|<bbox>|<ref")


class Answer(NamedTuple):
    question: str
    text: str  # with its thinking
    is_learned: bool
    calls_a_tool: bool


class AnswerSignals(NamedTuple):
    answer_chars: int | None
    looping_answers: int
    refusals: int
    file_names: int


def answers_of(turns: Sequence[Turn]) -> Iterator[Answer]:
    """Adjacent messages of the assistant are one answer."""
    question = ""
    for is_answer, grouped in itertools.groupby(turns, lambda turn: turn["role"] == "assistant"):
        group = list(grouped)
        if is_answer:
            text = "".join([turn["content"] for turn in group])
            is_learned = any(turn.get("weight") != 0 for turn in group)
            yield Answer(question, text, is_learned, any(turn.get("tool_calls") for turn in group))
        else:
            question = group[-1]["content"]


def without_thinking(text: str) -> str:
    return (_THINKING.sub("", text) if "<think>" in text else text).strip()


def measure_answers(answers: Sequence[Answer], has_tools: bool = False) -> AnswerSignals:
    """An answer that is only context may be wrong on purpose, so it need only not be empty.

    With tools, to decline what none of them can do is the lesson.
    """
    lengths, looping, refusals, file_names = [], 0, 0, 0
    for answer in answers:
        text = without_thinking(answer.text)
        if not answer.calls_a_tool:
            lengths.append(0 if _NOTHING.fullmatch(text) else len(text))
        if answer.is_learned:
            looping += loops(answer.text, answer.question)
            refusals += not has_tools and is_refusal(text)
            file_names += is_file_name(text, answer.question)
    return AnswerSignals(min(lengths, default=None), looping, refusals, file_names)


def loops(text: str, question: str = "") -> bool:
    """A caption is too short for the limits of `is_looping`, but must not be mostly one phrase either."""
    return _is_mostly_one_phrase(text, question) or (len(text) >= 200 and is_looping(text))


def _is_mostly_one_phrase(text: str, question: str) -> bool:
    middle = len(text) // 2
    # A run that covers over half of a text passes through its middle.
    if not 20 <= len(text) <= _SHORT_TEXT_CHARS or text.count(text[middle : middle + 3]) < 3:
        return False
    if len(set(text)) == 1 and not text.isdigit():  # a model whose logits overflowed writes "!!!!"
        return True
    lines = [" ".join(words) for line in text.lower().splitlines() if (words := line.split())]
    for run in _REPEATED.finditer("\n".join(lines) + ("\n" if len(lines) > 1 else " ")):
        unit, length = run[1], len(run[0])
        is_repeated_enough = len(unit) >= _PHRASE_CHARS or length >= _WORD_REPEATS * len(unit)
        if length >= _MIN_LOOP_SHARE * len(text) and is_repeated_enough and _is_prose(unit):
            return length >= _ITEM_REPEATS * len(unit) or not _is_item(unit) or asks_for_description(question)
    return False


def _is_item(unit: str) -> bool:
    """Of a list, a plan or a formula. "Red, red, red" is a poor caption, but may well name the colours in a row."""
    if unit.isascii() and unit.isalnum():
        return True
    return len(unit.split()) <= _ITEM_WORDS and bool(re.search(r"[,\n(]", unit)) and not re.search(r"[.!?]\s", unit * 2)


def _is_prose(unit: str) -> bool:
    """Tables, markup and lists of letters repeat themselves for good reason."""
    return len(set(_LETTER.findall(unit))) >= 2 and not re.search(r"[|<>\\&{}\[\]\"]", unit)


def is_file_name(text: str, question: str) -> bool:
    """A question about a screenshot may well have a file's name as its answer."""
    if len(text) > 400 or not (_CAMERA_NAME.fullmatch(text) or _IMAGE_FILE.fullmatch(text)):
        return False
    if asks_for_description(question):
        return text.count(" ") < 8 or text.startswith("File:")
    if "." not in text and _ASKS_FOR_A_CODE.search(question):
        return False
    return " " not in text and not _ASKS_FOR_A_NAME.search(question)


def asks_for_description(question: str) -> bool:
    """Whether its answer is a caption of the whole image."""
    request = question.replace(IMAGE_MARK, "").strip()
    is_plain = len(request) <= _LONGEST_REQUEST and not _REGION.search(request)
    return is_plain and bool(_ASKS_FOR_A_DESCRIPTION.search(request))
