"""Recognises a row's layout from its fields: LLaVA, ShareGPT and Mantis conversations, MuirBench and MMMU."""

import ast
import re
import warnings
from typing import Any

from jori.schemas.conversations import IMAGE_MARK
from jori.tasks.interleaved.columns import parsed
from jori.tasks.interleaved.documents import Picture, normalised
from jori.tasks.interleaved.layouts import as_id, read_picture
from jori.tasks.multi_image.marks import defused, has_numbered_marks, place_images
from jori.tasks.multi_image.prose import answered, read_turn
from jori.tasks.multi_image.samples import ALPHABETS, Choices, Sample, Turn
from jori.tasks.readers.records import BadRow

MAX_CHARS, MAX_IMAGES, MAX_QUESTIONS = 200_000, 256, 500
_LETTERS = ALPHABETS[0]
_ROLES = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant", "system": "system"}
_IMAGE_COLUMN = re.compile(r"image_(\d{1,3})")
_OWN_LETTER = re.compile(r"\(?([A-Z])[.):] ")


def read_id(fields: dict[str, Any]) -> str | None:
    return as_id(_first(fields, "id", "idx"))


def read_sample(fields: dict[str, Any]) -> tuple[Sample, list[Picture]]:
    if (messages := _first(fields, "conversations", "conversation", "messages")) is not None:
        sample, images = _conversation(fields, parsed(messages))
    elif fields.get("question") is not None:
        sample, images = _question(fields)
    else:
        raise BadRow(
            "unknown_layout", "The row has none of the fields conversations, conversation, messages, question."
        )
    answerable, method = fields.get("answerable"), fields.get("method")
    if counterpart := as_id(_first(fields, "counterpart_idx", "counterpart")):
        sample = sample._replace(counterpart=counterpart, method=method if isinstance(method, str) else None)
    return sample._replace(answerable=answerable if isinstance(answerable, bool) else None), images


def _first(fields: dict[str, Any], *names: str) -> Any:
    """Parquet gives every row every column, so a null must mean the same as no field."""
    for name in names:
        if (value := fields.get(name)) is not None:
            return value
    return None


def _images(fields: dict[str, Any]) -> dict[int, Picture]:
    listed = parsed(_first(fields, "images", "image_list", "image")) or []
    images = dict(enumerate(listed if isinstance(listed, list) else [listed], 1)) or {
        int(column[1]): value for name, value in fields.items() if value and (column := _IMAGE_COLUMN.fullmatch(name))
    }
    if len(images) > MAX_IMAGES:
        raise BadRow("too_large", f"The row is over the limit of {MAX_IMAGES} images.")
    return {number: read_picture(image or "") for number, image in images.items()}


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str | int | float | None):
        raise BadRow("wrong_type", f"{what} is of type {type(value).__name__}, not text.")
    if value is None or not (text := str(value).strip()):
        raise BadRow("empty_text", f"{what} is empty.")
    return normalised(text).replace("\xa0", " ")  # which would hide labels and references


def _check_length(*texts: str) -> None:
    if sum(map(len, texts)) > MAX_CHARS:
        raise BadRow("too_large", f"The text is over the limit of {MAX_CHARS:,} characters.")


def _conversation(fields: dict[str, Any], messages: Any) -> tuple[Sample, list[Picture]]:
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise BadRow("wrong_type", "The conversation is not a list of objects.")
    roles = [_ROLES.get(str(_first(message, "from", "role")).lower()) for message in messages]
    contents = [_joined(_first(message, "value", "content")) for message in messages]
    system = fields.get("system")
    if roles[:1] == ["system"]:
        system, roles, contents = contents[0], roles[1:], contents[1:]
    if not roles or roles != ["user", "assistant"] * (len(roles) // 2):
        raise BadRow("bad_turns", "The turns are not pairs of a user's and an assistant's.")
    if len(roles) > 2 * MAX_QUESTIONS:
        raise BadRow("too_large", f"The row is over the limit of {MAX_QUESTIONS} questions.")
    texts = [_text(content, "A turn") for content in contents]
    system = defused(normalised(system)) if isinstance(system, str) and system.strip() else None
    _check_length(system or "", *texts)
    # Mantis's own loader puts the marks that are missing before the first turn.
    is_mantis = fields.get("conversation") is not None
    questions, answers, images = place_images(texts[::2], texts[1::2], _images(fields), is_mantis)
    return Sample(list(map(read_turn, questions, answers)), system, has_numbered_marks(texts[::2])), images


def _joined(content: Any) -> Any:
    """Chat templates take a turn as a list of parts."""
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        return content
    return "\n".join(IMAGE_MARK if part.get("type") == "image" else str(part.get("text") or "") for part in content)


def _question(fields: dict[str, Any]) -> tuple[Sample, list[Picture]]:
    given = [_text(fields["question"], "The question"), *_options(_first(fields, "options", "choices"))]
    answer = _text(fields.get("answer"), "The answer")
    _check_length(*given, answer)
    (stem, *options), (answer,), images = place_images(given, [answer], _images(fields), False)
    turn = _multiple_choice(stem, options, answer) if options else read_turn(stem, answer)
    return Sample([turn], numbered=has_numbered_marks(given)), images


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
        value = _python_list(value) if value.strip() else []
    if isinstance(value, dict):
        value = [value[letter] for letter in sorted(value) if value[letter] is not None]
    if not isinstance(value, list | None):
        raise BadRow("bad_options", "The options are not a list, nor a string that holds one.")
    options = [_text(option, "An option") for option in value or ()]
    if len(options) == 1 or len(options) >= len(_LETTERS):
        raise BadRow("bad_options", f"The row has {len(options)} option(s), not 2 to {len(_LETTERS) - 1}.")
    letters = [_OWN_LETTER.match(option) for option in options]
    if "".join(letter[1] if letter else "?" for letter in letters) == _LETTERS[: len(options)]:
        return [option.partition(" ")[2].strip() for option in options]
    return options


def _python_list(text: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # of LaTeX's backslashes
            return ast.literal_eval(text.strip())
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text
