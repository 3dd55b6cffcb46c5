"""What can be wrong with an answer or a caption, as far as its text alone shows."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jori.infra.models.loops import is_looping
from jori.schemas.conversations import IMAGE_MARK

Turn = Mapping[str, Any]  # as a table stores it

_THINKING = re.compile(r"\A\s*<think>.*?(?:</think>|\Z)", re.DOTALL)
_LETTER = re.compile(r"[^\W\d_]")

_SHORT_TEXT_CHARS, _MIN_LOOP_SHARE = 2000, 0.6
_REPEATED = re.compile(r"(.{3,200}?)\1{3,}", re.DOTALL)
_PHRASE_CHARS, _WORD_REPEATS = 10, 7

_OPENING_CHARS, _LONGEST_REFUSAL = 200, 800  # a longer reply goes on to answer after its disclaimer
_CANNOT = r"(?:i(?: really| just| actually| currently)? (?:can ?not|can't|won't|will not|do not have the \w+ to|"
_CANNOT += r"don't have the \w+ to|must decline to)|i(?:'m| am) (?:currently )?(?:unable|not able|not allowed) to)"
_APOLOGY = r"(?:(?:i(?:'m| am) (?:\w+ )?)?(?:sorry|afraid)|i apologi[sz]e|apologies|unfortunately)\b"
_PICTURE = r"(?:images?|photos?|pictures?|visual content)"
_ENDS_THERE = r"(?: (?:you|that you|directly|provided|attached|at th|as |because|since|or |right now)|\s*(?:[.,;!]|$))"
# "I can't see a dog in the image" and "I can't tell from the image" are answers, which teach not to hallucinate.
_REFUSAL = re.compile(
    "|".join(
        (
            rf"\A(?:{_APOLOGY}[^\n]{{0,60}}?)?{_CANNOT} (?:help|assist|comply|fulfil+|do (?:that|this)|continue with"
            r"|provide (?:assistance|help|that|this)|answer (?:that|this)(?: question| request)?\s*(?:\.|$))(?! but)",
            rf"\A{_APOLOGY}[^\n]{{0,60}}?{_CANNOT} (?:provide|describe|generate|create|discuss|engage)\b",
            rf"{_CANNOT} (?:directly )?"
            r"(?:(?:see|view|access|open|process|analy[sz]e|interpret|describe)(?:,| or)? ){1,3}"
            rf"(?:the |this |that |these |your |any |an )?(?:attached |provided |uploaded )?{_PICTURE}{_ENDS_THERE}",
            rf"\A(?=.{{0,{_OPENING_CHARS - 1}}}\Z)(?:{_APOLOGY}[, ]*(?:but )?)?"  # a longer one goes on to answer
            r"as an? (?:ai\b|artificial|(?:large )?language model|text-based)"
            r"[^\n]{0,80}?\bi(?: can ?not| can't| do not| don't|'m unable| am unable|'m not| am not)",
            rf"\bno {_PICTURE} (?:was |is |has been )?(?:provided|attached|uploaded)",
            r"\b(?:haven't|have not|didn't|did not|forgot to) (?:provided?|attach(?:ed)?|upload(?:ed)?) "
            rf"(?:an|any|the) {_PICTURE}",
            r"\A(?:죄송|미안|유감)[^\n]{0,80}?(?:도와\s?드|도움을\s?드|답변(?:을|해)?\s?(?:드|할)|제공(?:할|해)|처리할|응할)"
            r"[^\n]{0,6}(?:수\s?(?:가|는)?\s?없|어렵)",
            r"(?:이미지|사진|그림)[을를] (?:직접 )?(?:볼|보거나|확인할|인식할|분석할|처리할)"
            r"[^\n.]{0,12}수\s?(?:가|는)?\s?없",
            r"\A(?:저는 )?(?:ai|인공지능)\s?(?:언어\s?)?모델(?:로서|이기|이므로|이라)[^\n]{0,60}?(?:없|못)",
            r"\A(?:很|非常|十分)?(?:抱歉|对不起)[^\n]{0,30}?(?:无法|不能)(?:帮|协助|回答|提供|处理|查看)",
            r"\A申し訳[^\n]{0,40}?(?:お手伝い|お答え|対応)[^\n]{0,8}できません",
        )
    )
)
_REFUSAL_HINTS = re.compile(
    r"i(?: can| won| will| do| must| am|'m| \w+ly | just)|no |n't|not |forgot|없|어렵|못|无法|不能|申し訳"
)

_IMAGE_FILE = re.compile(r"[^\n]{1,200}\.(?:jpe?g|png|gif|webp|bmp|tiff?|heic|avif|svg)(?:\?\S*)?", re.IGNORECASE)
_CAMERA_NAME = re.compile(
    r"(?:img|dsc[fn]?|dcim|pxl|pict|gopr|dji|mvimg|kakaotalk|screen ?shot|whatsapp image|스크린샷)"
    r"[ _-]*\d{3}[\w .:()-]{0,40}"
    r"|(?:image|photo|pic|untitled)[_-]?\d{3,}|p\d{7}|[\da-f]{32,64}|[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}",
    re.IGNORECASE,
)
_ASKS_FOR_A_NAME = re.compile(
    r"file|name|url|link|path|text|written|say|read|ocr|transcri|title|label|select|tab\b|파일|이름|주소|글자|텍스트|적혀|文件",
    re.I,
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
            lengths.append(len(text.strip("\u200b\ufeff")))
        if answer.is_learned:
            looping += loops(answer.text)
            refusals += not has_tools and is_refusal(text)
            file_names += is_file_name(text, answer.question)
    return AnswerSignals(min(lengths, default=None), looping, refusals, file_names)


def loops(text: str) -> bool:
    """A caption is too short for the limits of `is_looping`, but must not be mostly one phrase either."""
    return _is_mostly_one_phrase(text) or (len(text) >= 200 and is_looping(text))


def _is_mostly_one_phrase(text: str) -> bool:
    middle = len(text) // 2
    # A run that covers over half of a text passes through its middle.
    if not 20 <= len(text) <= _SHORT_TEXT_CHARS or text.count(text[middle : middle + 3]) < 3:
        return False
    for run in _REPEATED.finditer(f"{' '.join(text.lower().split())} "):
        unit, length = run[1], len(run[0])
        is_repeated_enough = len(unit) >= _PHRASE_CHARS or length >= _WORD_REPEATS * len(unit)
        if length >= _MIN_LOOP_SHARE * len(text) and is_repeated_enough and _is_prose(unit):
            return True
    return False


def _is_prose(unit: str) -> bool:
    """Tables, markup and lists of letters repeat themselves for good reason."""
    return len(set(_LETTER.findall(unit))) >= 2 and not re.search(r"[|<>\\&{}\[\]\"]", unit)


def is_refusal(text: str) -> bool:
    opening = text[:_OPENING_CHARS].lower().replace("’", "'")
    return len(text) <= _LONGEST_REFUSAL and bool(_REFUSAL_HINTS.search(opening) and _REFUSAL.search(opening))


def is_file_name(text: str, question: str) -> bool:
    """A question about a screenshot may well have a file's name as its answer."""
    if len(text) > 400 or not (_CAMERA_NAME.fullmatch(text) or _IMAGE_FILE.fullmatch(text)):
        return False
    if asks_for_description(question):
        return text.count(" ") < 8
    return " " not in text and not _ASKS_FOR_A_NAME.search(question)


def asks_for_description(question: str) -> bool:
    """Whether its answer is a caption of the whole image."""
    request = question.replace(IMAGE_MARK, "").strip()
    is_plain = len(request) <= _LONGEST_REQUEST and not _REGION.search(request)
    return is_plain and bool(_ASKS_FOR_A_DESCRIPTION.search(request))
