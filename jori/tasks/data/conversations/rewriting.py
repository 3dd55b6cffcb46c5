"""Writes what a conversation holds beside its text into that text: boxes, and tools for a template that has none."""

import itertools
import re
from collections.abc import Callable, Sequence

from jori.tasks.data.conversations.conversation import BOX_MARK, REF_MARK, Conversation, Message, Objects, Part, to_json
from jori.tasks.data.conversations.messages import joined, unsupported
from jori.tasks.data.coordinates.conventions import Convention

Size = tuple[int, int]
_PLACEHOLDER = re.compile(f"{REF_MARK}|{BOX_MARK}")
_BEFORE_A_VALUE = re.compile(r"""(?:["']\s?:|=)\s?["']?$""")  # as in "bbox_2d": <bbox>, or click(start_box='<bbox>')
_OVERHANG = 0.01
_TOOLS_PROMPT = (
    "# Tools\n\nYou may call these functions:\n<tools>\n{}\n</tools>\n\n"
    'Write each call as:\n<tool_call>\n{{"name": <function-name>, "arguments": <args-json-object>}}\n</tool_call>'
)


def with_objects_filled_in(
    conversation: Conversation, sizes: Sequence[Size], convention: Convention, frame: Callable[[int, int], Size]
) -> Conversation:
    """`sizes` are those of its images, and `frame` gives the size at which the model sees one."""
    if not (objects := conversation.objects):
        return conversation
    refs = iter(objects.ref)
    boxes = iter(zip(_normalised(objects, sizes), objects.image_id, strict=True))

    def filled(found: re.Match[str]) -> str:
        if found[0] == REF_MARK:
            return next(refs)
        box, image = next(boxes)
        size = frame(*sizes[image])
        if _BEFORE_A_VALUE.search(found.string[max(found.start() - 5, 0) : found.start()]):
            return to_json(convention.numbers(box, *size))
        return convention.spelled(box, *size)

    def rewritten(text: str) -> str:
        result = _PLACEHOLDER.sub(filled, text)
        if convention.name == "0-1" or text.replace(BOX_MARK, ""):
            return result
        return "[" + result.replace("}{", "}, {") + "]"  # Qwen answers with a list of what it found

    messages = [
        message._replace(parts=[part and rewritten(part) for part in message.parts])
        for message in conversation.messages
    ]
    return conversation._replace(messages=messages, objects=None)


def _normalised(objects: Objects, sizes: Sequence[Size]) -> list[list[float]]:
    in_pixels = objects.bbox_type == "real"
    numbers = list(itertools.chain(*objects.bbox))
    if in_pixels and all(number <= 1 for number in numbers) and any(number % 1 for number in numbers):
        raise unsupported("objects", "with boxes from 0 to 1, but without the `bbox_type` norm1")
    boxes = []
    for box, image in zip(objects.bbox, objects.image_id, strict=True):
        box = [number / (sizes[image][index % 2] if in_pixels else 1) for index, number in enumerate(box)]
        if box[0] > box[-2] or box[1] > box[-1] or not -_OVERHANG <= min(box) <= max(box) <= 1 + _OVERHANG:
            raise unsupported("objects", "with a `bbox` that is not a point or two corners within its image")
        boxes.append([min(max(number, 0), 1) for number in box])
    return boxes


def separator_before_calls(text: str) -> str:
    return "\n" if text and not text.endswith("</think>\n\n") else ""


def with_tools_as_text(conversation: Conversation) -> Conversation:
    """In the Hermes form that Qwen's templates use, and that vLLM parses."""
    messages: list[Message] = []
    for role, group in itertools.groupby(conversation.messages, lambda message: message.role):
        if role != "tool":
            messages += map(_with_calls_as_text, group)
            continue
        parts: list[Part] = []
        for result in group:
            parts += ["\n" * bool(parts) + "<tool_response>\n", *result.parts, "\n</tool_response>"]
        messages.append(Message("user", joined(parts)))
    if conversation.tools:
        prompt = _TOOLS_PROMPT.format("\n".join(map(to_json, conversation.tools)))
        system = f"{messages.pop(0).text}\n\n" if messages[0].role == "system" else ""
        messages.insert(0, Message("system", [system + prompt]))
    return conversation._replace(messages=messages, tools=())


def _with_calls_as_text(message: Message) -> Message:
    if not message.tool_calls:
        return message
    calls = "\n".join(f"<tool_call>\n{call.as_json()}\n</tool_call>" for call in message.tool_calls)
    return message._replace(parts=[message.text + separator_before_calls(message.text) + calls], tool_calls=())
