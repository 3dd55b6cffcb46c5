"""The one reader of conversations. A field that changes what is learned is read, or its row is refused by name.

docs/conversations.md lists the layouts and the fields.
"""

import ast
import math
import re
import string
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

from jori.schemas.conversations import IMAGE_MARK
from jori.tasks.data.conversations.conversation import (
    BOX_MARK,
    REF_MARK,
    Conversation,
    Message,
    Objects,
    Part,
    count_images,
    split_at_marks,
)
from jori.tasks.data.conversations.messages import (
    WEIGHT_FIELDS,
    is_assistants,
    joined,
    read_messages,
    read_tools,
    role_of,
    unsupported,
)
from jori.tasks.data.documents import holds_images, read_picture
from jori.tasks.data.fields import Fields, first_filled, first_of, is_blank, parsed
from jori.tasks.data.readers.records import BadRow

MAX_MESSAGES, MAX_IMAGES = 10_000, 10_000
_LISTS = ("messages", "conversations", "conversation")
QUESTION_FIELDS = ("instruction", "prompt", "query", "question", "problem", "input")  # in the order of their joining
_ANSWERS = ("completion", "response", "output")
# Where a list holds exchanges instead of messages: FineVision, ms-swift and XTuner.
_EXCHANGES = (("user", "assistant"), ("human", "assistant"), ("input", "output"))
PASSAGES = ("passage", "context", "hint")
_THINKING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_CHOSEN = ("chosen", "chosen_messages", "preferred_output")
_REJECTED = ("rejected", "rejected_response", "rejected_messages", "non_preferred_output")
_STRUCTURED = frozenset((*_LISTS, *_CHOSEN, *_REJECTED, "tools", "functions", "history"))
# Each of these may be part of the turns, or only stand beside them.
_TEXT_FIELDS = frozenset(
    (*QUESTION_FIELDS, *_ANSWERS, *_THINKING_FIELDS, "system", "system_prompt", "answer", "solution")
)
_LONGEST_TAG = 20  # characters; some sets have "on" or "spatial" in `reasoning`
_KTO_LABELS = ("label", "kto_tag")
# What a row says about how it is learned.
LEARNING_FIELDS = frozenset((*_KTO_LABELS, *WEIGHT_FIELDS))
_OTHER_MEDIA = frozenset(("videos", "video", "audios", "audio"))
_THINKING_SWITCHES = {"enable_thinking", "preserve_thinking"}  # they act only when a model generates
_IMAGE_COLUMN = re.compile(r"image_?(\d{1,3})")
# Beside another image, these only say where that one came from.
_OTHER_IMAGE_COLUMN = re.compile(
    r"(?:image|img|screenshot)s?(?:_?(?:url|path|file|file_?name|bytes)s?)?|decoded_image", re.I
)
_MARK_OR_SPACE = re.compile(r"\s+|<image[ _]?\d*>")
_MARK_ON_ITS_OWN = re.compile(rf"^[ \t]*{IMAGE_MARK}|{IMAGE_MARK}[ \t\r]*$", re.MULTILINE)
_QWEN_VL_IMAGE = re.compile(r"<img>([^<>\n]{1,2000}\.(?:jpe?g|png|webp|gif|bmp|tiff?))</img>", re.IGNORECASE)


def has_conversation(row: Fields) -> bool:
    """Whether it lists its turns. A row with only a question and an answer may be something else."""
    return first_filled(row, *_LISTS) is not None or _has_exchanges(row.get("texts"))


def is_pair(row: Fields) -> bool:
    return first_filled(row, *_REJECTED) is not None and not isinstance(row.get("rejected"), bool | int | float)


def unread_fields(row: Fields, conversation: Conversation, text: str) -> dict[str, Any]:
    """The fields that are no part of the conversation that was read from the row. `text` is that of its turns."""
    sources, unread = [picture.source for picture in conversation.images], {}
    for name, value in row.items():
        is_read = name in _STRUCTURED or (name == "texts" and _has_exchanges(value))
        is_read = is_read or (name == "objects" and bool(conversation.objects)) or holds_images(parsed(value), sources)
        if name in _TEXT_FIELDS and not is_read:
            is_read = (isinstance(value, list | dict) and not has_conversation(row)) or _is_within(value, text)
        if value is not None and not is_read and not (value == [] and name in ("images", "image")):
            unread[name] = value
    inner = parsed(unread.get("metadata"))
    if isinstance(inner, dict) and inner.keys() & unread.keys() <= {"metadata"}:  # as jori's own exports have it
        del unread["metadata"]
        unread |= inner
    return unread


def read_conversation(row: Fields) -> Conversation:
    """With a place for each image. It may end without a reply, and `check_turns` judges the order of its turns."""
    return place_images(read_unplaced(row), row)


def read_unplaced(row: Fields) -> Conversation:
    """For a flow that has its own rules for images without marks. Marks and images may differ in number."""
    return _conversation(row, _listed_messages(row))


def read_prompt(row: Fields) -> Conversation:
    """Without its last reply, if it has one."""
    given = _listed_messages(row)
    return place_images(_conversation(row, given[: _start_of_last_reply(given)]), row)


def read_pair(row: Fields) -> tuple[Conversation, Conversation]:
    """The chosen and the rejected conversation. Only what follows their common prompt has any weight."""
    if isinstance(row.get("input"), dict):  # OpenAI
        row = {**row, **row["input"]}
    chosen = _as_messages(first_of(row, *_CHOSEN), "assistant")
    rejected = first_of(row, *_REJECTED)
    if not (rejected := _as_messages(rejected, "assistant")):
        field = "rejected_images" if row.get("rejected_images") else "rejected"
        raise BadRow("no_pair", f"The row has no `rejected` or `rejected_response`; `{field}` alone makes no pair.")
    for field in ("images", "tools", "objects"):
        if row.get(f"rejected_{field}") not in (None, [], row.get(field)):
            raise unsupported(f"rejected_{field}", "and jori compares two replies to one prompt")
    if row.get("margin"):
        raise unsupported("margin", "which jori's DPO does not have")

    whole = chosen if _holds_a_prompt(chosen) else _listed_messages(row)
    if chosen and not _holds_a_prompt(chosen):
        prompt = whole[: _start_of_last_reply(whole)]
    else:  # the rejected side replaces all that follows the user's last turn
        end = max((index + 1 for index, message in enumerate(whole) if role_of(message) == "user"), default=0)
        prompt, chosen = whole[:end], whole[end:]
    if not chosen:
        raise BadRow("no_pair", "The row's prompt is not followed by a chosen reply.")
    sides = [*prompt, *chosen], rejected if _holds_a_prompt(rejected) else [*prompt, *rejected]
    return _after_common_prompt(*(place_images(_conversation(row, side), row) for side in sides))


def _holds_a_prompt(messages: Sequence[Fields]) -> bool:
    return any(role_of(message) == "user" for message in messages)


def _start_of_last_reply(messages: Sequence[Fields]) -> int:
    end = len(messages)
    while end and is_assistants(messages[end - 1]):
        end -= 1
    return end


def _after_common_prompt(chosen: Conversation, rejected: Conversation) -> tuple[Conversation, Conversation]:
    if chosen.messages == rejected.messages:
        raise BadRow("no_pair", "The chosen and the rejected reply are the same.")
    pairs = list(zip(chosen.messages, rejected.messages, strict=False))
    common = next((index for index, (first, second) in enumerate(pairs) if first != second), len(pairs))
    replies = [side.messages[common:] for side in (chosen, rejected)]
    if chosen.images != rejected.images or any(
        message.role in ("user", "system") for side in replies for message in side
    ):
        raise BadRow("no_pair", "The chosen and the rejected reply answer different questions.")
    if not all(side and side[-1].role == "assistant" for side in replies):
        raise BadRow("no_pair", "The chosen or the rejected side does not end in a reply of its own.")
    if any(message.weight not in (0, 1) for side in replies for message in side):
        raise unsupported("weight", "between 0 and 1 or above 1, which DPO cannot use")
    prompt = [_as_context(message) for message in chosen.messages[:common]]
    return chosen._replace(messages=prompt + replies[0]), rejected._replace(messages=prompt + replies[1])


def _as_context(message: Message) -> Message:
    return message._replace(weight=0.0) if message.role == "assistant" else message


def _listed_messages(row: Fields) -> list[Fields]:
    """Any layout as a list of messages, still in the file's spelling."""
    listed = parsed(first_filled(row, *_LISTS))
    if listed is None and _has_exchanges(row.get("texts")):
        listed = row["texts"]
    if listed is None:
        return _question_and_answer(row)
    if not isinstance(listed, list) or not all(isinstance(message, dict) for message in listed):
        raise BadRow("wrong_type", "The conversation is not a list of objects.")
    if _has_exchanges(listed):
        listed = [message for exchange in listed for message in _exchange(exchange)]
    elif row.get("completion") is not None and listed and not is_assistants(listed[-1]):
        listed = _with_completion(listed, row["completion"])
    return _with_thinking(row, listed)


def thinking_of(row: Fields) -> str | None:
    """The reasoning that a row keeps in a field beside its conversation or its options."""
    thinking = first_filled(row, *_THINKING_FIELDS)
    is_text = isinstance(thinking, str) and (thinking is row.get("reasoning_content") or len(thinking) > _LONGEST_TAG)
    return thinking if is_text else None


def _with_thinking(row: Fields, messages: list[Fields]) -> list[Fields]:
    if not (thinking := thinking_of(row)):
        return messages
    replies = [message for message in messages if is_assistants(message)]
    written = [first_of(reply, "content", "value") for reply in replies]
    existing = list(filter(None, (first_filled(reply, *_THINKING_FIELDS) for reply in replies)))
    if not replies or _is_within(thinking, _all_text([written, existing])):
        return messages
    if existing or len(replies) > 1:
        field = next(name for name in _THINKING_FIELDS if row.get(name) is thinking)
        raise unsupported(field, "beside its conversation, and it is unclear which reply that belongs to")
    return [{**message, "reasoning_content": thinking} if message is replies[0] else message for message in messages]


def _has_exchanges(listed: Any) -> bool:
    first = listed[0] if isinstance(listed, list) and listed else None
    return isinstance(first, dict) and any(first.get(question) is not None for question, _ in _EXCHANGES)


def _exchange(exchange: Fields) -> list[Fields]:
    question, answer = next((names for names in _EXCHANGES if exchange.get(names[0]) is not None), _EXCHANGES[0])
    system = _as_messages(exchange.get("system") or None, "system")
    others = {name: value for name, value in exchange.items() if name not in (question, answer, "system")}
    reply = [others | {"role": "assistant", "content": exchange[answer]}] if exchange.get(answer) is not None else []
    return [*system, {"role": "user", "content": exchange.get(question)}, *reply]


def _question_and_answer(row: Fields) -> list[Fields]:
    """TRL's prompt and completion, ms-swift's query and response, and Alpaca."""
    if (question := question_of(row)) is None:
        if first_of(row, *_LISTS) is not None:
            return []
        raise BadRow("unknown_layout", "The row has no `messages`, `conversations`, `prompt`, `query` or `question`.")
    # Beside a `problem`, `answer` is only the result of the worked `solution`.
    is_problem = first_filled(row, "prompt", "query", "instruction", "question") is None and "problem" in row
    answer = first_of(row, *_ANSWERS, *["solution"] * is_problem, "answer", "solution")
    for field in ("options", "choices", *PASSAGES, "A"):
        value = letter_columns(row) if field == "A" else row.get(field)
        if value and not is_in_question(value, question):
            raise unsupported(field, "which is not part of its question, so the answer would be learned without it")
    if isinstance(question, list):
        return _with_thinking(row, _with_completion(_as_messages(question, "user"), answer))
    history = parsed(row.get("history")) or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise unsupported("history", "which is not a list of pairs of a question and an answer")
    earlier = [message for pair in history for message in _exchange(dict(zip(_EXCHANGES[0], pair, strict=True)))]
    thinking = {"reasoning_content": first_filled(row, *_THINKING_FIELDS)}
    reply = [thinking | dict(message) for message in _as_messages(answer, "assistant")]
    return [*earlier, *_as_messages(question, "user"), *reply]


def question_of(row: Fields) -> Any:
    """The row's fields that ask something, joined. One that another repeats counts once."""
    given = {name: value for name in QUESTION_FIELDS if (value := row.get(name)) != [] and not is_blank(value)}
    if len(given) < 2:
        return next(iter(given.values()), first_of(row, *QUESTION_FIELDS))
    if structured := next((value for value in given.values() if isinstance(value, list | dict)), None):
        if field := next((name for name, value in given.items() if not _is_within(value, structured)), None):
            raise unsupported(field, "beside a prompt that is not plain text and does not contain it")
        return structured
    kept: dict[str, str] = {}
    for name in sorted(given, key=lambda name: -len(str(given[name]))):
        text = str(given[name])
        # Alpaca's `input` may well be a word of its `instruction`, or the other way round.
        holders = [other for other in kept if other in ("prompt", "query") or "input" not in (name, other)]
        is_copy = any(kept[other] == text for other in kept if other != "instruction")
        if not is_copy and not any(_is_within(text, kept[other]) for other in holders):
            kept[name] = text
    return "\n".join(kept[name] for name in given if name in kept)


def letter_columns(row: Fields) -> dict[str, Any]:
    """Options in the columns A, B and so on, as MMBench has them."""
    if is_blank(row.get("A")) or is_blank(row.get("B")):
        return {}
    return {letter: row[letter] for letter in string.ascii_uppercase if not is_blank(row.get(letter))}


def is_in_question(value: Any, question: Any) -> bool:
    """For a text, or for each of a list or a mapping of texts, which may itself be written as text."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        value = python_literal(value) if isinstance(listed := parsed(value), str) else listed
    texts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    return all(is_blank(text) or _is_within(text, question) for text in texts)


def python_literal(text: str) -> Any:
    """The text itself if it is none."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of LaTeX's backslashes
            return ast.literal_eval(text.strip())
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text


def _is_within(part: Any, whole: Any) -> bool:
    """Apart from white space and image marks."""
    return _MARK_OR_SPACE.sub("", _all_text(part)) in _MARK_OR_SPACE.sub("", _all_text(whole))


def _all_text(value: Any) -> str:
    if isinstance(value, dict):
        return _all_text(list(value.values()))
    if isinstance(value, list):
        return "\n".join(map(_all_text, value))
    return "" if isinstance(value, bytes | None) else str(value)


def _with_completion(prompt: Sequence[Fields], completion: Any) -> list[Fields]:
    """As in TRL, only the completion is learned."""
    if completion is None:
        return list(prompt)
    context = [{**message, "weight": 0} if is_assistants(message) else message for message in prompt]
    return [*context, *_as_messages(completion, "assistant")]


def _as_messages(given: Any, role: str) -> list[Fields]:
    """From a text, a message or a list of them."""
    listed = [] if given is None else given if isinstance(given, list) else [given]
    if listed and all(isinstance(entry, dict) and (role_of(entry) or "type" not in entry) for entry in listed):
        return listed
    if len(listed) > 1 and not any(isinstance(entry, dict) for entry in listed):
        raise BadRow("wrong_type", "A question or an answer is a list of several texts.")
    return [{"role": role, "content": given}] if listed else []


def _conversation(row: Fields, given: Sequence[Fields]) -> Conversation:
    refuse_unsupported(row)
    if len(given) > MAX_MESSAGES:
        raise BadRow("too_large", f"The row is over the limit of {MAX_MESSAGES:,} messages.")
    inline_images: list[Any] = []
    keeps_nulls = partial(_is_free_form, row)
    messages = read_messages(given, inline_images, keeps_nulls)
    system = first_filled(row, "system", "system_prompt")
    if system and not (messages and messages[0].role == "system"):
        messages[:0] = read_messages([{"role": "system", "content": system}], inline_images, keeps_nulls)
    if messages and messages[0].role == "system" and not messages[0].text.strip():
        del messages[0]
    images = _images(row, inline_images)
    if not images:
        messages, images = _with_qwen_vl_images(messages)
    elif not count_images(messages):  # some files keep the marks within their text parts
        messages = [message._replace(parts=split_at_marks(message.text)) for message in messages]
    if len(images) > MAX_IMAGES:
        raise BadRow("too_large", f"The row is over the limit of {MAX_IMAGES:,} images.")
    pictures = [read_picture(image or "") for image in images]
    tools = read_tools(first_filled(row, "tools", "functions"), keeps_nulls) or ()
    return Conversation(_merged(messages), pictures, tools, _objects(row.get("objects"), messages, len(images)))


def _is_free_form(row: Fields) -> bool:
    """Whether its messages differ in shape. Parquet and `datasets` would have padded them to one, with nulls."""
    for name in (*_LISTS, "prompt", "completion", "chosen", "rejected"):
        if isinstance(listed := row.get(name), str) and name in _LISTS:
            return True
        messages = [message for message in listed if isinstance(message, dict)] if isinstance(listed, list) else []
        contents = [content for message in messages if (content := first_of(message, "content", "value")) is not None]
        parts = [part for content in contents if isinstance(content, list) for part in content if type(part) is dict]
        if (
            any(len(set(map(frozenset, objects))) > 1 for objects in (messages, parts))
            or len(set(map(type, contents))) > 1
        ):
            return True
    return False


def refuse_unsupported(row: Fields) -> None:
    for field in _OTHER_MEDIA.intersection(row):
        if row[field]:
            raise unsupported(field, "and jori reads only text and images")
    for field in sorted(LEARNING_FIELDS.intersection(row)):
        value = row[field]
        is_off = value in (False, "false", "False")
        if field in _KTO_LABELS:
            # Beside options, a label of 0 is the index of the right one.
            if is_off and (value is False or not first_filled(row, "options", "choices")):
                raise unsupported(field, "set to false or 0, which marks its reply as one not to learn")
        # Sets also record a model's `loss` on a row, or the split that it is in.
        elif is_off or not (field in ("loss", "train", "training") or value in (1, "default") or is_blank(value)):
            raise unsupported(field, "beside its conversation. jori reads weights only on the replies themselves")
    if options := parsed(row.get("chat_template_kwargs")):
        given = {name for name, value in options.items() if value is not None} if isinstance(options, dict) else {""}
        if given - _THINKING_SWITCHES:
            raise unsupported("chat_template_kwargs", "and jori renders all rows of a run alike")


def listed_images(row: Fields, has_inline_images: bool = False) -> dict[int, Any]:
    """Those that the row's own fields hold, by their numbers from 1."""
    listed = parsed(first_filled(row, "images", "image", "image_list", "image_path"))
    if not listed or (row.get("image_2") and not row.get("image_1") and not isinstance(listed, list)):
        columns = ((_IMAGE_COLUMN.fullmatch(name), value) for name, value in row.items() if value)
        if numbered := {int(column[1]): value for column, value in columns if column and not is_blank(value)}:
            return dict(sorted((({1: listed} if listed else {}) | numbered).items()))
    if not listed and not has_inline_images:
        others = [name for name in row if _OTHER_IMAGE_COLUMN.fullmatch(name) and type(row[name]) not in (bool, int)]
        listed = parsed(first_filled(row, *sorted(others, key=lambda name: "url" in name.lower())))
    return dict(enumerate(listed if isinstance(listed, list) else [listed], 1)) if listed else {}


def _images(row: Fields, inline_images: list[Any]) -> list[Any]:
    listed = list(listed_images(row, any(inline_images)).values())
    if not any(inline_images):
        return listed
    if all(inline_images) and len(listed) in (0, len(inline_images)):
        return inline_images
    if len(listed) != inline_images.count(None):
        raise BadRow("image_count_mismatch", "The row's `images` do not match the image parts of its turns.")
    remaining = iter(listed)
    return [image or next(remaining) for image in inline_images]


def _with_qwen_vl_images(messages: list[Message]) -> tuple[list[Message], list[str]]:
    """The first Qwen-VL names each image within the question."""
    images: list[str] = []
    for index, message in enumerate(messages):
        if message.role == "user" and (named := _QWEN_VL_IMAGE.findall(message.text)):
            images += named
            messages[index] = message._replace(parts=split_at_marks(_QWEN_VL_IMAGE.sub(IMAGE_MARK, message.text)))
    return messages, images


def _merged(messages: list[Message]) -> list[Message]:
    """ms-swift gives each call a message of its own, and weighs a turn's calls as the first of them."""
    merged: list[Message] = []
    for message in messages:
        last = merged[-1] if merged and merged[-1].role == message.role == "assistant" else None
        if last and message.tool_calls and not message.parts and (last.tool_calls or last.weight == message.weight):
            merged[-1] = last._replace(tool_calls=(*last.tool_calls, *message.tool_calls))
        else:
            merged.append(message)
    return merged


def place_images(conversation: Conversation, row: Fields) -> Conversation:
    messages, count = conversation.messages, len(conversation.images)
    outside_replies = count_images([message for message in messages if message.role != "assistant"])
    if outside_replies != count_images(messages) and not _reply_shows_an_image(messages, count):
        # A reply only speaks of the mark, as one about SVG might.
        messages = [
            message._replace(parts=[message.text]) if message.role == "assistant" and any(message.parts) else message
            for message in messages
        ]
    marks = count_images(messages)
    # LLaVA's loaders put images without any mark first, and Mantis's all those that lack one.
    first = next((index for index, message in enumerate(messages) if message.role == "user"), None)
    if marks < count and first is not None and (not marks or row.get("conversation") is not None):
        lacking: list[Part] = [None] * (count - marks)
        messages = [*messages]
        messages[first] = messages[first]._replace(parts=joined([*lacking, *messages[first].parts]))
    elif marks != count:
        raise BadRow("image_count_mismatch", f"The row's image marks ({marks}) and images ({count}) differ in number.")
    return conversation._replace(messages=messages)


def _reply_shows_an_image(messages: Sequence[Message], images: int) -> bool:
    """Whether there is an image for each mark, and a reply's mark is not within a sentence."""
    replies = (message.text for message in messages if message.role == "assistant")
    return count_images(messages) == images and any(map(_MARK_ON_ITS_OWN.search, replies))


def _objects(given: Any, messages: Sequence[Message], images: int) -> Objects | None:
    if is_blank(given := parsed(given)):
        return None
    text = "".join(message.text for message in messages)
    refs, boxes = text.count(REF_MARK), text.count(BOX_MARK)
    if any(
        mark in call.as_json() for message in messages for call in message.tool_calls for mark in (REF_MARK, BOX_MARK)
    ):
        raise unsupported("objects", "whose placeholders stand within a tool call")
    if not refs and not boxes:  # detection sets have a column of this name too
        return None
    if not isinstance(given, dict):
        raise unsupported("objects", "which is not one object with the lists `ref` and `bbox`, as ms-swift 3 has it")
    ref, bbox, image_id = (given.get(name) or [] for name in ("ref", "bbox", "image_id"))
    if not all(isinstance(listed, list) for listed in (ref, bbox, image_id)) or len(ref) < refs or len(bbox) < boxes:
        raise unsupported("objects", f"with fewer entries than the text has {REF_MARK} or {BOX_MARK} placeholders")
    ref, bbox, image_id = ref[:refs], bbox[:boxes], [*image_id, *[0] * boxes][:boxes]
    kind = given.get("bbox_type") or "real"
    if not all(isinstance(name, str) for name in ref) or not all(map(_is_point_or_box, bbox)):
        raise unsupported("objects", "with a `ref` that is not text, or a `bbox` that is not 2 or 4 numbers")
    if kind not in ("real", "norm1") or not all(type(index) is int and 0 <= index < images for index in image_id):
        raise unsupported("objects", "whose `bbox_type` is not real or norm1, or whose `image_id` names no image")
    return Objects(ref, [list(map(float, box)) for box in bbox], kind, image_id)


def _is_point_or_box(value: Any) -> bool:
    numbers = value if isinstance(value, list) else []
    return len(numbers) in (2, 4) and all(type(number) in (int, float) and math.isfinite(number) for number in numbers)
