"""The one reader of conversations. A field that changes what is learned is read, or its row is refused by name.

docs/conversations.md lists the layouts and the fields.
"""

import math
import re
from collections.abc import Sequence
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
    is_assistants,
    joined,
    read_messages,
    read_tools,
    role_of,
    unsupported,
)
from jori.tasks.data.documents import read_picture
from jori.tasks.data.fields import Fields, first_of, is_blank, parsed
from jori.tasks.data.readers.records import BadRow

MAX_MESSAGES, MAX_IMAGES = 10_000, 10_000
_LISTS = ("messages", "conversations", "conversation")
_QUESTIONS = ("prompt", "query", "instruction", "question", "problem", "input")
_ANSWERS = ("completion", "response", "output")
# Where a list holds exchanges instead of messages: FineVision, ms-swift and XTuner.
_EXCHANGES = (("user", "assistant"), ("human", "assistant"), ("input", "output"))
PASSAGES = ("passage", "context", "hint")
_BESIDE_A_QUESTION = ("options", "choices", *PASSAGES)
_OTHER_MEDIA = frozenset(("videos", "video", "audios", "audio"))
_THINKING_SWITCHES = {"enable_thinking", "preserve_thinking"}  # they act only when a model generates
_IMAGE_COLUMN = re.compile(r"image_(\d{1,3})")
_QWEN_VL_IMAGE = re.compile(r"<img>([^<>\n]{1,2000}\.(?:jpe?g|png|webp|gif|bmp|tiff?))</img>", re.IGNORECASE)


def has_conversation(row: Fields) -> bool:
    """Whether it lists its turns. A row with only a question and an answer may be something else."""
    return first_of(row, *_LISTS) is not None or _has_exchanges(row.get("texts"))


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
    chosen = _as_messages(first_of(row, "chosen", "chosen_messages", "preferred_output"), "assistant")
    rejected = first_of(row, "rejected", "rejected_response", "rejected_messages", "non_preferred_output")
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
    listed = parsed(first_of(row, *_LISTS))
    if listed is None and _has_exchanges(row.get("texts")):
        listed = row["texts"]
    if listed is None:
        return _question_and_answer(row)
    if not isinstance(listed, list) or not all(isinstance(message, dict) for message in listed):
        raise BadRow("wrong_type", "The conversation is not a list of objects.")
    if _has_exchanges(listed):
        return [message for exchange in listed for message in _exchange(exchange)]
    if row.get("completion") is not None and listed and not is_assistants(listed[-1]):
        return _with_completion(listed, row["completion"])
    return listed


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
    if (question := first_of(row, *_QUESTIONS)) is None:
        raise BadRow("unknown_layout", "The row has no `messages`, `conversations`, `prompt`, `query` or `question`.")
    # Beside a `problem`, `answer` is only the result of the worked `solution`.
    answer = first_of(row, *_ANSWERS, *["solution"] * (question is row.get("problem")), "answer", "solution")
    if isinstance(question, list):
        return _with_completion(_as_messages(question, "user"), answer)
    if question is row.get("instruction") and row.get("input"):
        question = "\n".join(str(text) for text in (question, row["input"]) if text)
    for field in _BESIDE_A_QUESTION if row.get("prompt") is None else ():
        texts = value if isinstance(value := parsed(row.get(field)) or [], list) else [value]
        if not all(is_blank(text) or str(text) in str(question) for text in texts):
            raise unsupported(field, "which is not part of its question, so the answer would be learned without it")
    history = parsed(row.get("history")) or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise unsupported("history", "which is not a list of pairs of a question and an answer")
    earlier = [message for pair in history for message in _exchange(dict(zip(_EXCHANGES[0], pair, strict=True)))]
    thinking = {"reasoning_content": first_of(row, "reasoning_content", "reasoning", "thinking")}
    reply = [thinking | dict(message) for message in _as_messages(answer, "assistant")]
    return [*earlier, *_as_messages(question, "user"), *reply]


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
    messages = read_messages(given, inline_images)
    system = first_of(row, "system", "system_prompt")
    if system and not (messages and messages[0].role == "system"):
        messages[:0] = read_messages([{"role": "system", "content": system}], inline_images)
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
    tools = read_tools(first_of(row, "tools", "functions")) or ()
    return Conversation(_merged(messages), pictures, tools, _objects(row.get("objects"), messages, len(images)))


def refuse_unsupported(row: Fields) -> None:
    for field in _OTHER_MEDIA.intersection(row):
        if row[field]:
            raise unsupported(field, "and jori reads only text and images")
    for field in ("label", "kto_tag"):
        if row.get(field) is False:
            raise unsupported(field, "set to false, which marks its reply as one not to learn")
    if options := parsed(row.get("chat_template_kwargs")):
        given = {name for name, value in options.items() if value is not None} if isinstance(options, dict) else {""}
        if given - _THINKING_SWITCHES:
            raise unsupported("chat_template_kwargs", "and jori renders all rows of a run alike")


def listed_images(row: Fields) -> dict[int, Any]:
    """Those that the row's own fields hold, by their numbers from 1."""
    listed = parsed(row.get("images") or row.get("image") or row.get("image_list") or row.get("image_path"))
    if listed:
        return dict(enumerate(listed if isinstance(listed, list) else [listed], 1))
    columns = ((_IMAGE_COLUMN.fullmatch(name), value) for name, value in row.items() if value)
    return dict(sorted((int(column[1]), value) for column, value in columns if column))


def _images(row: Fields, inline_images: list[Any]) -> list[Any]:
    listed = list(listed_images(row).values())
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
    if outside_replies != count_images(messages) and count_images(messages) != count:
        # The images have their places, so a reply only speaks of the mark, as one about SVG might.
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


def _objects(given: Any, messages: Sequence[Message], images: int) -> Objects | None:
    given = parsed(given)
    if not isinstance(given, dict):
        return None
    text = "".join(message.text for message in messages)
    refs, boxes = text.count(REF_MARK), text.count(BOX_MARK)
    if any(
        mark in call.as_json() for message in messages for call in message.tool_calls for mark in (REF_MARK, BOX_MARK)
    ):
        raise unsupported("objects", "whose placeholders stand within a tool call")
    if not refs and not boxes:  # detection sets have a column of this name too
        return None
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
