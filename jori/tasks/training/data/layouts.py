"""Conversations from rows: jori's own, and users' in the messages, LLaVA and ShareGPT layouts."""

from typing import Any, NamedTuple

from jori.schemas.conversations import IMAGE_MARK
from jori.tasks.interleaved.columns import parsed
from jori.tasks.interleaved.layouts import read_picture
from jori.tasks.readers.records import BadRow

_ROLES = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant", "system": "system"}


class Unfit(Exception):
    """A row that is no conversation to learn from."""


class Turn(NamedTuple):
    role: str
    parts: list[str | None]  # None stands for the conversation's next image
    unlearned: tuple[int, int] = (0, 0)  # characters of an answer


class Conversation(NamedTuple):
    turns: list[Turn]
    images: list[str | bytes]


def marked(text: str) -> list[str | None]:
    return [part for piece in text.split(IMAGE_MARK) for part in (None, piece) if part != ""][1:]


def own_conversation(row: dict[str, Any], *more: dict[str, str]) -> Conversation:
    turns = [Turn(one["role"], marked(one["content"])) for one in (*row["messages"], *more)]
    return _checked(turns, row["images"] or [])


def users_conversation(row: dict[str, Any] | BadRow) -> Conversation:
    if isinstance(row, BadRow):
        raise Unfit(row.detail)
    try:
        return _users_conversation(row)
    except BadRow as problem:
        raise Unfit(problem.detail) from None


def first_of(fields: dict[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def messages_of(row: dict[str, Any]) -> list[dict[str, Any]]:
    messages = parsed(first_of(row, "messages", "conversations", "conversation"))
    messages = as_messages(row.get("prompt"), "user") or None if messages is None else messages
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise Unfit("A row has no list of turns in `messages`, `conversations` or `prompt`.")
    return messages


def as_messages(given: Any, role: str) -> list[dict[str, Any]]:
    """From a text, a message or a list of them."""
    listed = [] if given is None else given if isinstance(given, list) else [given]
    return [one if isinstance(one, dict) else {"role": role, "content": one} for one in listed]


def role_of(message: dict[str, Any]) -> str:
    return _ROLES.get(str(first_of(message, "role", "from")).lower(), "")


def _users_conversation(row: dict[str, Any]) -> Conversation:
    messages = [*messages_of(row), *as_messages(row.get("completion"), "assistant")]
    listed = parsed(first_of(row, "images", "image")) or []
    images = listed if isinstance(listed, list) else [listed]
    inline: list[Any] = []
    turns = [Turn(role_of(one), _parts(first_of(one, "content", "value"), inline)) for one in messages]
    images = inline or images
    if turns and images and not any(None in turn.parts for turn in turns):  # as LLaVA's loaders do
        next((turn for turn in turns if turn.role == "user"), turns[0]).parts[:0] = [None] * len(images)
    if isinstance(system := row.get("system"), str) and system and turns and turns[0].role != "system":
        turns.insert(0, Turn("system", [system]))
    return _checked(turns, [read_picture(image or "").source for image in images])


def _parts(content: Any, inline: list[Any]) -> list[str | None]:
    """Adds to `inline` the images that the parts themselves name."""
    if isinstance(content, str):
        return marked(content)
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise Unfit("A turn is neither text nor a list of parts.")
    parts: list[str | None] = []
    for part in content:
        if part.get("type") in ("image", "image_url"):
            parts.append(None)
            inline += filter(None, [first_of(part, "image", "image_url", "url", "path")])
        elif isinstance(part.get("text"), str):
            parts.append(part["text"])
        else:
            raise Unfit("A part of a turn is neither text nor an image.")
    return parts


def _checked(turns: list[Turn], images: list[str | bytes]) -> Conversation:
    roles = [turn.role for turn in turns]
    spoken = roles[1:] if roles[:1] == ["system"] else roles
    if len(spoken) < 2 or spoken != (["user", "assistant"] * len(spoken))[: len(spoken)]:
        raise Unfit("The turns of a row are not a user's and an assistant's by turns.")
    if (marks := sum(turn.parts.count(None) for turn in turns)) != len(images):
        raise Unfit(f"The text of a row marks {marks} image(s), and the row has {len(images)}.")
    if any(None in turn.parts for turn in turns if turn.role != "user"):
        raise Unfit("An image is in a turn that is not the user's.")
    if not all(turn.parts for turn in turns if turn.role == "user"):
        raise Unfit("A question is empty.")
    answers = {number: "".join(map(str, turn.parts)) for number, turn in enumerate(turns) if turn.role == "assistant"}
    if not all(answer.strip() for answer in answers.values()):
        raise Unfit("An answer is empty.")
    # A last question without its answer teaches nothing.
    turns = [
        turn._replace(parts=[answers[number]]) if number in answers else turn
        for number, turn in enumerate(turns[: max(answers) + 1])
        if turn.parts
    ]
    return Conversation(turns, images[: sum(turn.parts.count(None) for turn in turns)])
