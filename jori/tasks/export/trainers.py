"""Documents and conversations as the rows that LLaMA-Factory and ms-swift train on."""

import itertools
from collections.abc import Iterator

import orjson

from jori.infra.placeholders import as_text
from jori.schemas.conversations import IMAGE_MARK
from jori.tasks.export.table import Kind, Row
from jori.tasks.interleaved.documents import joined

LLAMA_FACTORY_DATASET = "jori"


class Unfit(Exception):
    """A row that the trainer would skip or stop at. The message completes "rows ..."."""


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _runs(document: Row) -> Iterator[tuple[bool, str]]:
    """Texts and runs of image marks by turns, each with whether it is text."""
    places = itertools.zip_longest(document["texts"] or (), document["images"] or ())
    for is_text, run in itertools.groupby(places, key=lambda place: not place[1]):
        texts = [text or "" for text, _ in run]
        yield is_text, as_text(joined(texts)) if is_text else IMAGE_MARK * len(texts)


def _from_document(document: Row, messages: list[dict[str, str]]) -> Row:
    return {"id": document["id"], "messages": messages, "images": list(filter(None, document["images"] or ()))}


def _from_conversation(conversation: Row) -> Row:
    messages, images = conversation["messages"], list(filter(None, conversation["images"] or ()))
    if not messages or not all(message and message["role"] and message["content"] is not None for message in messages):
        raise Unfit("with a missing message, role or content")
    if sum(message["content"].count(IMAGE_MARK) for message in messages) != len(images):
        raise Unfit("whose image marks and images differ in number")
    messages = [
        _message(message["role"], IMAGE_MARK.join(map(as_text, message["content"].split(IMAGE_MARK))))
        for message in messages
    ]
    return conversation | {"messages": messages, "images": images}


def ms_swift_row(kind: Kind, row: Row) -> Row:
    if kind == "conversations":
        return _from_conversation(row)
    # Its form for pre-training: it learns the whole message, except for the images' tokens.
    return _from_document(row, [_message("assistant", "\n".join(content for _, content in _runs(row)))])


def llama_factory_row(kind: Kind, row: Row) -> Row:
    if kind == "documents":
        row = _from_document(row, _alternating(row))
    else:
        row = _from_conversation({name: row[name] for name in ("id", "messages", "images")})
    roles = [message["role"] for message in row["messages"]]
    turns = roles[1:] if roles[:1] == ["system"] else roles
    if not turns or turns != ["user", "assistant"] * (len(turns) // 2):
        raise Unfit("that are not pairs of a user's and an assistant's turn")
    return row


def _alternating(document: Row) -> list[dict[str, str]]:
    """Its pre-training stage ignores images, and fine-tuning would learn the tokens of an image in a reply.

    So images go in the user's turns, and all text in the assistant's.
    """
    messages = [_message("assistant" if is_text else "user", content) for is_text, content in _runs(document)]
    if messages and messages[0]["role"] == "assistant":
        messages.insert(0, _message("user", ""))
    if len(messages) % 2:
        messages.append(_message("assistant", ""))
    return messages


def llama_factory_index(data_folder: str) -> bytes:
    entry = {
        "file_name": data_folder,
        "formatting": "sharegpt",
        "columns": {"messages": "messages", "images": "images"},
        "tags": {"role_tag": "role", "content_tag": "content"}
        | {f"{role}_tag": role for role in ("user", "assistant", "system")},
    }
    return orjson.dumps({LLAMA_FACTORY_DATASET: entry}, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)
