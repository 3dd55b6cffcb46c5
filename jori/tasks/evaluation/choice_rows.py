"""The options, the key and the context of a question, in the many forms that benchmark rows give them."""

import re
import string
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from jori.tasks.data.documents import normalised
from jori.tasks.data.fields import is_blank, parsed
from jori.tasks.data.questions.choices import comparable, find_pick, read_choices
from jori.tasks.data.questions.question import ALPHABETS, Choices, Turn, answered, listed_labels, read_turn
from jori.tasks.data.readers.records import BadRow
from jori.tasks.evaluation.items import Fields, Item, as_list

# Stands for an empty option that others follow, so that they keep their letters. It is never shown.
GAP = "\ufdd0\ufdd0"
# Fields that belong to what is asked, by their name in lower case. ScienceQA's `lecture` and `solution`, MMMU's
# `explanation` and the like give the answer away.
_BEFORE_QUESTION = (
    *("instruction", "task_description", "background", "scenario", "premise", "information", "article", "passage"),
    *("paragraph", "context", "transcript", "subtitles", "table", "outside_knowledge_text", "hint", "hints"),
    *("question_context", "problem", "input", "지문", "제시문"),
)
_AFTER_QUESTION = ("question_prompt",)
# Fields whose sentences are not missed: they give the answer away, describe the item, or are read elsewhere.
_NOT_ASKED = re.compile(
    r"answer|solution|explanation|lecture|rationale|reasoning|thinking|analysis|comment|response|prediction|해설|정답|풀이|解析"
    r"|^cot_|skill|source|url|path|categor|topic|subject|field|task|type|title|licen[cs]e|citation|meta|original"
    r"|^(?:.|question(?:_[a-z]{2})?|(?:options?|choices?).*|prompt|system(?:_prompt)?|messages|conversations?|texts)$"
    r"|^(?:decoded_)?images?(?:_list|_\d+)?$",
    re.IGNORECASE,
)
_UNSPACED = r"[\u3040-\u30ff\u4e00-\u9fff\u0e00-\u0e7f]"  # Japanese, Chinese and Thai
_SENTENCE = re.compile(
    r"(?:\S++\s++){8}\S"  # nine words
    r"|(?:\S++\s++){2}\S*[^\W\d][.?!](?:\s|$)"  # or three that end as a sentence does
    rf"|{_UNSPACED}{{4}}(?:[，。？！、]|{_UNSPACED}{{12}})"
)
_TEXT_ONLY = ("question", "answer", "options", "choices", *string.ascii_uppercase)  # where a file's name is only text
_SEARCHED_CHARS = 400
_IMAGE_FILE = re.compile(r"\.(?:jpe?g|png|webp|gif|bmp|tiff?)$", re.IGNORECASE)


def _texts_in(fields: Fields, names: Sequence[str]) -> list[str]:
    given = {name.lower(): value for name, value in fields.items()}
    texts = []
    for name in names:
        values = given.get(name)
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, dict | list | bytes):
                raise BadRow("wrong_type", f"`{name}` belongs to the question, but is not text.")
            if not is_blank(value) and not isinstance(value, bool):
                texts.append(str(value).strip())
    return texts


def with_context(fields: Fields, question: str) -> str:
    """The question with every other field that is part of it, and that it does not hold already."""
    before, after = (_texts_in(fields, names) for names in (_BEFORE_QUESTION, _AFTER_QUESTION))
    parts = [text for text in before if text not in question], [text for text in after if text not in question]
    return "\n".join(dict.fromkeys([*parts[0], question, *parts[1]]))


def system_of(fields: Fields) -> str | None:
    return "\n".join(_texts_in(fields, ("system", "system_prompt"))) or None


def prompt_before_options(fields: Fields, question: str) -> str:
    """BLINK and others have a `prompt` that repeats the question and its options, and says more."""
    prompt = "\n".join(_texts_in(fields, ("prompt",)))
    if labels := _labels(prompt):
        prompt = prompt[: labels[0].start()].rstrip()
    if not prompt or prompt in question:
        return question
    return prompt if question.strip() in prompt else f"{prompt}\n{question}"


def refuse_unasked(fields: Fields, item: Item) -> None:
    """Without its passage or its picture, a question would be scored as another one."""
    for name, value in fields.items():
        if (
            not item.references
            and not name.startswith("meta")
            and name not in _TEXT_ONLY
            and any(_IMAGE_FILE.search(text[-6:]) for text in _strings(value))
        ):
            raise BadRow(
                "unasked_field", f"`{name}` names an image, and the model would get none. Rename it to `image`."
            )
        if name.lower() in (*_BEFORE_QUESTION, *_AFTER_QUESTION) or _NOT_ASKED.search(name):
            continue
        for text in _strings(value):
            is_asked = text.strip() in item.text or (len(item.question) > 10 and item.question.strip() in text)
            if not is_asked and _SENTENCE.search(text, 0, _SEARCHED_CHARS):
                raise BadRow(
                    "unasked_field",
                    f"`{name}` holds text that the model would not see. If it is part of the question, rename it to "
                    f"`context`, and if not, to `meta_{name}`.",
                )


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)


def listed_options(fields: Fields) -> list[Any]:
    """From `options`, `choices` or a column per letter. Empty if the row has them nowhere but in its question."""
    value = next((fields[name] for name in ("options", "choices") if not is_blank(fields.get(name))), None)
    if isinstance(value, str):
        value = _parsed_options(value.strip())
    if not value:
        value = {letter: fields[letter] for letter in string.ascii_uppercase if letter in fields}
    if isinstance(value, dict):
        by_letter = {str(name).upper(): option for name, option in value.items()}
        are_letters = by_letter.keys() <= set(string.ascii_uppercase)
        value = [by_letter.get(name) for name in (string.ascii_uppercase if are_letters else sorted(by_letter))]
    while isinstance(value, list) and len(value) == 1 and (inner := as_list(value[0])) != value:
        value = inner
    if not isinstance(value, list):
        raise BadRow("bad_options", "The options are not a list, nor a string that holds one.")
    options = [_option(option) for option in value]
    # pandas writes "nan" for an empty cell, but the key may show that it is an option.
    key = fields.get("answer")
    for index, (letter, option) in enumerate(zip(string.ascii_uppercase, value, strict=False)):
        if option == "nan" and key == letter:
            options[index] = option
    while options and options[-1] == GAP:
        options.pop()
    return options


def _parsed_options(text: str) -> Any:
    if isinstance(value := parsed(text), list | dict):
        return value
    literal = f"[{text[1:-1]}]" if text[0] + text[-1] == "()" else text
    if (listed := as_list(literal)) == [literal]:  # Python has no literal for the nan that it prints
        listed = as_list(literal := re.sub(r"(?<=, )nan(?=,|\])", "None", literal))
    if listed == [literal] and text.startswith("{"):
        return as_list(f"[{text}]")[0]
    return text if listed == [literal] else listed


def _option(option: Any) -> Any:
    if isinstance(option, list):
        return GAP if not option else _option(option[0]) if len(option) == 1 else ", ".join(map(str, option))
    return GAP if is_blank(option) else option


def _labels(text: str) -> list[re.Match[str]]:
    """Of its lettered options. Numbered lines are as often steps, or parts of the question."""
    labels, alphabet = listed_labels(text)
    return labels if alphabet[:1] in ("A", "a", "①") else []


def has_inline_options(fields: Fields) -> bool:
    question = fields.get("question")
    return "answer" in fields and isinstance(question, str) and bool(_labels(question))


def inline_options(question: str) -> Turn:
    """The options that are written in a question. They are found by way of an answer that would pick the first."""
    for alphabet in ALPHABETS:
        with suppress(BadRow):
            if (turn := read_turn(question, alphabet[0])).choices:
                return turn
    return Turn(question, "")


def loose_options(question: str) -> Turn:
    """Options whose ends are unclear cannot be moved, but their labels are enough to score by."""
    labels, alphabet = listed_labels(question)
    if not labels:
        raise BadRow("bad_options", "It has no options, in `options`, `choices`, `A`, `B` and so on, or its question.")
    ends = [label.start() for label in labels[1:]] + [len(question)]
    options = [question[label.end() : end].strip().rstrip(",;") or GAP for label, end in zip(labels, ends, strict=True)]
    return Turn(question[: labels[0].start()], "", Choices(options, 0, (), alphabet))


def right_options(fields: Fields, choices: Choices) -> list[int]:
    """The key: a label, an option's text, several labels, or a list of these."""
    key = fields.get("answer")
    if isinstance(key, str) and comparable(key) not in map(comparable, choices.options):
        key = as_list(key.strip())
    parts = key if isinstance(key, list) else [key]
    right = sorted({index for part in parts for index in _keyed(fields, part, choices)})
    if not right or any(choices.options[index] == GAP for index in right):
        raise BadRow("bad_answer", "Its answer is empty, as in a test split, or is an option that is empty.")
    return right


def _keyed(fields: Fields, key: Any, choices: Choices) -> Sequence[int]:
    if type(key) is int:
        if "lecture" in fields and 0 <= key < len(choices.options):  # ScienceQA counts from 0
            return [key]
        raise BadRow("bad_answer", "Its answer is a number, which could count from 0 or 1. Set first_option to 0 or 1.")
    if is_blank(key) or isinstance(key, list | dict):
        return []
    key, labels = normalised(str(key)).strip(), choices.alphabet[: len(choices.options)]
    if choices.alphabet == ALPHABETS[0] and len(several := read_choices(key, choices.options)) > 1:
        return list(several)
    pick = find_pick(key, labels, choices.options)
    if pick and len(pick.options) > 1 and " or " not in key:
        return pick.options
    if single := answered("", choices, key).choices:
        return [single.right]
    raise BadRow("bad_answer", "Its answer could mean more than one option.")
