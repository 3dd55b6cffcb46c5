"""Reads a row: a conversation in any layout, or a question with options as MuirBench and MMMU have it."""

import itertools
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from jori.schemas.conversations import IMAGE_MARK
from jori.tasks.data.conversations import reader
from jori.tasks.data.conversations.conversation import Conversation, check_turns, stored_columns, without_marks
from jori.tasks.data.conversations.messages import unsupported
from jori.tasks.data.documents import Picture, normalised, read_picture
from jori.tasks.data.fields import as_id, first_filled, first_of, is_blank, parsed
from jori.tasks.data.questions.question import ALPHABETS, Choices, Sample, Turn, answered, listed_labels, read_turn
from jori.tasks.data.questions.references import renumbered
from jori.tasks.data.questions.wording import language_of_question, numbered_image
from jori.tasks.data.readers.records import BadRow

Image = TypeVar("Image")
_MARK = re.compile(r"<image(?:[ _]?(\d{1,4}))?>", re.IGNORECASE)


def has_numbered_marks(questions: Sequence[str]) -> bool:
    return any(number for question in questions for number in _MARK.findall(question))


def has_plain_mark(text: str) -> bool:
    return "" in _MARK.findall(text)


def place_images(
    questions: Sequence[str], answers: Sequence[str], images: Mapping[int, Image], may_lack_marks: bool
) -> tuple[list[str], list[str], list[Image]]:
    """`images` go by their number, from 1. A numbered mark that repeats becomes a reference in words."""
    numbers = [number for question in questions for number in _MARK.findall(question)]
    plain = numbers.count("")
    by_number = bool(numbers) and not plain
    order = list(dict.fromkeys(map(int, numbers))) if by_number else sorted(images)
    marks = len(order) if by_number else plain
    lacking = len(images) - marks if not numbers or (may_lack_marks and plain) else 0
    named = {int(number) for number in numbers if number}
    if marks + max(lacking, 0) != len(images) or not named <= images.keys():
        raise BadRow(
            "image_count_mismatch",
            f"The row's image marks ({len(named) or marks}) and images ({len(images)}) differ in number.",
        )
    if any(map(has_plain_mark, answers)):
        raise BadRow("image_in_answer", "An answer holds an image mark.")

    new_indexes = {number: index for index, number in enumerate(order)}
    unplaced = set(order) if by_number else set()

    def rewritten(text: str, mark: re.Match[str]) -> str:
        if not mark[1] or int(mark[1]) in unplaced:
            unplaced.discard(int(mark[1] or 0))
            return IMAGE_MARK
        number = int(mark[1])
        return numbered_image(new_indexes.get(number, number - 1) + 1, language_of_question(text[:1000]))

    def placed(text: str) -> str:
        if order != sorted(order):
            text = renumbered(text, len(order), lambda index: new_indexes.get(index + 1, index))
        return _MARK.sub(partial(rewritten, text), text)

    questions = [placed(question) for question in questions]
    questions[0] = f"{IMAGE_MARK}\n" * lacking + questions[0]
    return questions, [placed(answer) for answer in answers], [images[number] for number in order]


MAX_CHARS, MAX_IMAGES, MAX_QUESTIONS = 200_000, 256, 500
_LETTERS = ALPHABETS[0]
_LEADING_LETTER = re.compile(r"\(?([A-Z])[.):] ")


def read_id(fields: dict[str, Any]) -> str | None:
    return as_id(first_of(fields, "id", "idx"))


def read_sample(fields: dict[str, Any]) -> tuple[Sample, list[Picture]]:
    has_options = first_of(fields, "options", "choices") is not None or reader.letter_columns(fields)
    if has_options and fields.get("question") is not None and not reader.has_conversation(fields):
        sample, images = _question(fields)
    else:
        sample, images = _conversation(fields)
    answerable, method = fields.get("answerable"), fields.get("method")
    if counterpart := as_id(first_of(fields, "counterpart_idx", "counterpart")):
        sample = sample._replace(counterpart=counterpart, method=method if isinstance(method, str) else None)
    return sample._replace(answerable=answerable if isinstance(answerable, bool) else None), images


def _check_image_count(count: int) -> None:
    if count > MAX_IMAGES:
        raise BadRow("too_large", f"The row is over the limit of {MAX_IMAGES} images.")


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str | int | float | None):
        raise BadRow("wrong_type", f"{what} is of type {type(value).__name__}, not text.")
    if value is None or not (text := str(value).strip()):
        raise BadRow("empty_text", f"{what} is empty.")
    return normalised(text).replace("\xa0", " ")  # which would hide labels and references


def _check_length(*texts: str) -> None:
    if sum(map(len, texts)) > MAX_CHARS:
        raise BadRow("too_large", f"The text is over the limit of {MAX_CHARS:,} characters.")


def _conversation(fields: dict[str, Any]) -> tuple[Sample, list[Picture]]:
    conversation = reader.read_unplaced(fields)
    messages = conversation.messages
    _check_image_count(len(conversation.images))
    _check_length(*(message.text for message in messages))
    if len(messages) > 2 * MAX_QUESTIONS + 1:
        raise BadRow("too_large", f"The row is over the limit of {MAX_QUESTIONS} questions.")
    if _must_stay_unchanged(conversation):
        return _unchanged(reader.place_images(conversation, fields))
    has_system = bool(messages) and messages[0].role == "system"
    system, messages = messages[0].text if has_system else None, messages[has_system:]
    if not messages or [message.role for message in messages] != ["user", "assistant"] * (len(messages) // 2):
        raise BadRow("bad_turns", "The turns are not pairs of a user's and an assistant's.")
    texts = [_text(message["content"], "A turn") for message in stored_columns(conversation)["messages"][has_system:]]
    # Columns such as image_1 and image_3 keep their numbers, which the marks use.
    numbers = list(reader.listed_images(fields))
    numbers = numbers if len(numbers) == len(conversation.images) else list(range(1, len(conversation.images) + 1))
    pictures = dict(zip(numbers, conversation.images, strict=True))
    is_mantis = fields.get("conversation") is not None  # its loader puts the marks that are missing first
    questions, answers, images = place_images(texts[::2], texts[1::2], pictures, is_mantis)
    return Sample(list(map(read_turn, questions, answers)), _system(system), has_numbered_marks(texts[::2])), images


def _system(text: Any) -> str | None:
    return without_marks(normalised(text)) if isinstance(text, str) and text.strip() else None


def _must_stay_unchanged(conversation: Conversation) -> bool:
    """A twin or a shuffle could contradict its thinking, its boxes or its calls, or build on an unlearned answer."""
    roles = [message.role for message in conversation.messages]
    answers = [message.text for message in conversation.messages if message.role == "assistant"]
    return (
        bool(conversation.special_fields)
        or ("assistant", "assistant") in itertools.pairwise(roles)
        or any(answer.lstrip().startswith("<think>") or has_plain_mark(answer) for answer in answers)
    )


def _unchanged(conversation: Conversation) -> tuple[Sample, list[Picture]]:
    check_turns(conversation.messages)
    if not any(message.role == "assistant" for message in conversation.messages):
        raise BadRow("bad_turns", "The row has no reply.")
    question = next(message.text for message in conversation.messages if message.role == "user")
    return Sample([Turn(question, "")], unchanged=stored_columns(conversation)), conversation.images


def _question(fields: dict[str, Any]) -> tuple[Sample, list[Picture]]:
    reader.refuse_unsupported(fields)
    if field := next((name for name in ("history", "tools") if first_filled(fields, name)), None):
        raise unsupported(field, "beside `options`. Write the row as a conversation")
    question = _text(reader.question_of(fields), "The question")
    options = _options(first_filled(fields, "options", "choices") or reader.letter_columns(fields))
    if (
        first_filled(fields, "prompt", "query")
        and listed_labels(question)[0]
        and reader.is_in_question(options, question)
    ):
        options = []  # BLINK's `prompt` lists them already
    passages = [text.strip() for name in reader.PASSAGES if isinstance(text := fields.get(name), str)]
    question = "\n".join(
        [*(normalised(text) for text in passages if not is_blank(text) and text not in question), question]
    )
    given = [question, *options]
    answer = _text(fields.get("answer"), "The answer")
    _check_length(*given, answer)
    _check_image_count(len(listed := reader.listed_images(fields)))
    pictures = {number: read_picture(image or "") for number, image in listed.items()}
    (stem, *options), (answer,), images = place_images(given, [answer], pictures, False)
    turn = _multiple_choice(stem, options, answer) if options else read_turn(stem, answer)
    system = _system(first_filled(fields, "system", "system_prompt"))
    if thinking := reader.thinking_of(fields):
        row = {"system": system, "question": turn.question, "reasoning_content": thinking, "answer": turn.answer}
        return _unchanged(reader.read_unplaced(row)._replace(images=images))
    return Sample([turn], system, has_numbered_marks(given)), images


def _multiple_choice(stem: str, options: list[str], answer: str) -> Turn:
    turn = answered(f"{stem}\n", Choices(options, 0, ()), answer)
    if turn.choices is None:
        return turn
    letter, option = _LETTERS[turn.choices.right], options[turn.choices.right]
    return Turn(turn.stem, letter if IMAGE_MARK in option else f"{letter}. {option}", turn.choices._replace(places=[0]))


def _options(value: Any) -> list[str]:
    value = parsed(value)
    if isinstance(value, str):
        _check_length(value)
        value = reader.python_literal(value) if value.strip() else []
    if isinstance(value, dict):
        keys = "".join(sorted(str(name).upper() for name, option in value.items() if option is not None))
        if keys.startswith("A") and len(keys) <= len(value) and not _LETTERS.startswith(keys):
            raise BadRow("bad_options", "An option is empty, so those after it would get other letters.")
        value = [value[letter] for letter in sorted(value) if value[letter] is not None]
    if not isinstance(value, list | None):
        raise BadRow("bad_options", "The options are not a list, nor a string that holds one.")
    options = [_text(option, "An option") for option in value or ()]
    if len(options) == 1 or len(options) >= len(_LETTERS):
        raise BadRow("bad_options", f"A question needs 2 to {len(_LETTERS) - 1} options, and this has {len(options)}.")
    letters = [_LEADING_LETTER.match(option) for option in options]
    if "".join(letter[1] if letter else "?" for letter in letters) == _LETTERS[: len(options)]:
        return [option.partition(" ")[2].strip() for option in options]
    return options
