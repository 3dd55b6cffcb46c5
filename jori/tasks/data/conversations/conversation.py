"""A conversation, whatever layout it was read from, and the form in which jori's tables store it."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from jori.schemas.conversations import IMAGE_MARK
from jori.tasks.data.documents import Picture
from jori.tasks.data.readers.records import BadRow

REF_MARK, BOX_MARK = "<ref-object>", "<bbox>"
Part = str | None  # None stands for the conversation's next image


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]

    def as_json(self) -> str:
        return to_json(self._asdict())

    def stored(self) -> dict[str, Any]:
        return {"type": "function", "function": {"name": self.name, "arguments": to_json(self.arguments)}}


class Message(NamedTuple):
    """Adjacent messages of the assistant are one turn, whose segments weigh differently."""

    role: str  # system, user, assistant or tool
    parts: list[Part]  # thinking is in the text, between <think> tags
    weight: float = 1.0  # of the assistant's tokens in the loss; at 0 they are only context
    tool_calls: Sequence[ToolCall] = ()

    @property
    def text(self) -> str:
        """With a mark for each image."""
        return "".join([IMAGE_MARK if part is None else part for part in self.parts])


class Objects(NamedTuple):
    """What ms-swift's placeholders stand for, in the order of their appearance."""

    ref: list[str]
    bbox: list[list[float]]  # a point, or two corners
    bbox_type: str  # "real" counts pixels, and "norm1" from 0 to 1
    image_id: list[int]  # per box, the index of its image


class Conversation(NamedTuple):
    messages: list[Message]
    images: list[Picture]
    tools: Sequence[dict[str, Any]] = ()  # each is {"type": "function", "function": {...}}
    objects: Objects | None = None

    @property
    def special_fields(self) -> list[str]:
        """The names of what it has beyond plain turns that are all learned alike."""
        present = {
            "tools": self.tools,
            "tool_calls": any(message.tool_calls or message.role == "tool" for message in self.messages),
            "objects": self.objects,
            "weight": any(message.weight != 1 for message in self.messages),
        }
        return [name for name, value in present.items() if value]

    def first(self, count: int) -> "Conversation":
        """Its first messages, with their images."""
        messages = self.messages[:count]
        return self._replace(messages=messages, images=self.images[: count_images(messages)])


def to_json(value: Any) -> str:
    """Spelled as chat templates spell it."""
    return json.dumps(value, ensure_ascii=False, default=str)


def split_at_marks(text: str) -> list[Part]:
    if IMAGE_MARK not in text:
        return [text] if text else []
    return [part for piece in text.split(IMAGE_MARK) for part in (None, piece) if part != ""][1:]


def count_images(messages: Sequence[Message]) -> int:
    return sum(message.parts.count(None) for message in messages)


def without_marks(text: str) -> str:
    """For text that goes where a mark would stand for an image."""
    return text.replace(IMAGE_MARK, "< image>")


def check_turns(messages: Sequence[Message]) -> None:
    """Refuses a conversation that no chat template could show, or that has an empty turn."""
    may_follow = {
        None: ("system", "user"),
        "system": ("user",),
        "user": ("assistant",),
        "assistant": ("assistant", "user", "tool"),
        "tool": ("tool", "assistant", "user"),
    }
    for previous, message in zip([None, *messages], messages, strict=False):
        if message.role not in may_follow[previous.role if previous else None]:
            raise BadRow("bad_turns", "The turns are not a user's and an assistant's by turns.")
        if previous and previous.tool_calls and message.role == "assistant":
            raise BadRow("bad_turns", "A reply goes on after its `tool_calls`, with no tool's answer between.")
        if message.role in ("system", "assistant") and None in message.parts:
            raise BadRow("image_in_answer", "An image is in a reply or in the system turn.")
        if message.role == "user" and not message.parts:
            raise BadRow("empty_text", "A question is empty.")
        if message.role == "assistant" and not message.tool_calls and not message.text.strip():
            raise BadRow("empty_text", "An answer is empty.")


def stored_columns(conversation: Conversation) -> dict[str, Any]:
    """`messages`, `tools` and `objects`, as FULL_CONVERSATIONS has them. `read_conversation` reads them back."""
    return {
        "messages": list(map(_stored_message, conversation.messages)),
        "tools": to_json(conversation.tools) if conversation.tools else None,
        "objects": conversation.objects._asdict() if conversation.objects else None,
    }


def _stored_message(message: Message) -> dict[str, Any]:
    if message.role != "assistant":
        parts = [IMAGE_MARK if part is None else without_marks(part) for part in message.parts]
        return {"role": message.role, "content": "".join(parts)}
    stored: dict[str, Any] = {"role": message.role, "content": message.text}
    if message.weight != 1:
        stored["weight"] = message.weight
    if message.tool_calls:
        stored["tool_calls"] = [call.stored() for call in message.tool_calls]
    return stored


def page_label(number: int, language: str) -> str:
    return f"[{number}쪽]" if language == "ko" else f"[Page {number}]"


def exchange(marks: Sequence[str], question: str, answer: str) -> list[dict[str, str]]:
    """A user's turn that opens with these lines, and its answer."""
    return [
        {"role": "user", "content": "\n".join([*marks, without_marks(question)])},
        {"role": "assistant", "content": without_marks(answer)},
    ]
