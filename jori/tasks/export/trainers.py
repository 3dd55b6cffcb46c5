"""What any trainer needs of a conversation, and the rows that LLaMA-Factory and ms-swift train on."""

import itertools
from collections.abc import Iterator

import orjson
import pyarrow as pa

from jori.infra.placeholders import as_text
from jori.schemas.conversations import CONVERSATIONS, IMAGE_MARK, MESSAGE
from jori.tasks.export.table import Kind, Method, Row, Table
from jori.tasks.interleaved.documents import joined

LLAMA_FACTORY_DATASET = "jori"
_PAIR = ("chosen", "rejected")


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


def checked(method: Method, conversation: Row) -> Row:
    """With its placeholders made harmless, if it is fit for the method."""
    messages, images = conversation["messages"], list(filter(None, conversation["images"] or ()))
    if not messages or not all(message and message["role"] and message["content"] is not None for message in messages):
        raise Unfit("with a missing message, role or content")
    if sum(message["content"].count(IMAGE_MARK) for message in messages) != len(images):
        raise Unfit("whose image marks and images differ in number")
    roles = [message["role"] for message in messages]
    if method == "sft" and roles[-1] != "assistant":
        raise Unfit("that do not end in a reply to learn")
    if method != "sft" and roles[-1] != "user":
        raise Unfit("whose prompt does not end in a user's turn")
    messages = [
        _message(message["role"], IMAGE_MARK.join(map(as_text, message["content"].split(IMAGE_MARK))))
        for message in messages
    ]
    pair = {name: _one_reply(conversation[name]) for name in _PAIR if method == "dpo"}
    return conversation | {"messages": messages, "images": images} | pair


def _one_reply(messages: list[dict[str, str]] | None) -> list[dict[str, str]]:
    if not messages or len(messages) > 1 or not messages[0]["content"]:
        raise Unfit("without one chosen and one rejected reply")
    return [_message("assistant", as_text(messages[0]["content"]))]


def ms_swift_schema(table: Table) -> pa.Schema:
    if table.kind == "documents":
        return CONVERSATIONS
    if table.method == "dpo":
        others = [field for field in table.schema if field.name not in _PAIR]
        return pa.schema([*others, pa.field("rejected_response", pa.string())])
    return table.schema.append(pa.field("solution", pa.string())) if table.method == "grpo" else table.schema


def ms_swift_rows(kind: Kind, method: Method, row: Row) -> Iterator[Row]:
    if kind == "documents":
        # Its form for pre-training: it learns the whole message, except for the images' tokens.
        yield _from_document(row, [_message("assistant", "\n".join(content for _, content in _runs(row)))])
        return
    row = checked(method, row)
    if method == "dpo":
        row["messages"] += row.pop("chosen")
        row["rejected_response"] = row.pop("rejected")[0]["content"]
    yield row | {"solution": row["answer"]} if method == "grpo" else row


def llama_factory_schema(method: Method) -> pa.Schema:
    return pa.schema([*CONVERSATIONS, *(pa.field(name, MESSAGE) for name in _PAIR if method == "dpo")])


def llama_factory_rows(kind: Kind, method: Method, row: Row) -> Iterator[Row]:
    row = _from_document(row, _alternating(row)) if kind == "documents" else checked(method, row)
    pair = {name: row[name][0] for name in _PAIR if method == "dpo"}
    roles = [message["role"] for message in row["messages"]] + ["assistant"] * bool(pair)
    turns = roles[1:] if roles[:1] == ["system"] else roles
    if not turns or turns != ["user", "assistant"] * (len(turns) // 2):
        raise Unfit("that are not pairs of a user's and an assistant's turn")
    yield {name: row[name] for name in CONVERSATIONS.names} | pair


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


def llama_factory_index(data_folder: str, method: Method) -> bytes:
    entry = {
        "file_name": data_folder,
        "formatting": "sharegpt",
        **({"ranking": True} if method == "dpo" else {}),
        "columns": {name: name for name in llama_factory_schema(method).names if name != "id"},
        "tags": {"role_tag": "role", "content_tag": "content"}
        | {f"{role}_tag": role for role in ("user", "assistant", "system")},
    }
    return orjson.dumps({LLAMA_FACTORY_DATASET: entry}, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)
