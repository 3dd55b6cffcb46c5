"""Turns records of any layout into the rows that `kept` will have, masked."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import orjson
import pyarrow as pa

from jori.schemas.captions import CaptionColumns
from jori.schemas.conversations import FULL_CONVERSATIONS, FULL_MESSAGE, IMAGE_MARK
from jori.schemas.manifest import TableTraits
from jori.schemas.tables import DOCUMENTS, extended
from jori.tasks.data.captions import Caption, caption_id, read_caption
from jori.tasks.data.conversations.conversation import (
    Conversation,
    Message,
    check_turns,
    split_at_marks,
    stored_columns,
)
from jori.tasks.data.conversations.reader import is_pair, read_conversation, read_pair, unread_fields
from jori.tasks.data.documents import Document, Picture
from jori.tasks.data.fields import parsed
from jori.tasks.data.pii.mask import Tokens
from jori.tasks.data.pii.record import mask_record
from jori.tasks.data.pii.references import Reference
from jori.tasks.data.readers.records import BadRow, Record
from jori.tasks.data.text.normal import nfc
from jori.tasks.data.text.prompt_language import language_of
from jori.tasks.engine.privacy import masked_id
from jori.tasks.engine.samples import text_of_row

Kind = Literal["conversations", "preferences", "documents"]
CAPTION_PROMPTS = {"en": "Describe the image.", "ko": "이 이미지를 설명해 주세요."}
CONVERSATIONS = extended(FULL_CONVERSATIONS, url=pa.string(), metadata=pa.string())
_REPLIES = pa.list_(FULL_MESSAGE)
_SCHEMAS = {
    "conversations": CONVERSATIONS,
    "preferences": extended(CONVERSATIONS, chosen=_REPLIES, rejected=_REPLIES),
    "documents": DOCUMENTS,
}
TRAIN_SPLITS, _TEST_SPLITS = ("train", "restval"), ("test", "val", "valid", "validation", "dev")
_TURN_COLUMNS = ("messages", "chosen", "rejected", "original_messages")


class Layout(NamedTuple):
    """What all rows of a run have in common."""

    kind: Kind = "conversations"
    of_output: bool = False  # whether they are another flow's `kept`
    carried: pa.Schema = pa.schema([])  # that table's further columns
    traits: TableTraits = TableTraits()  # that table's
    output: str = ""  # which its images' locations are relative to
    drops_test_rows: bool = False  # for one file that holds all splits, as Karpathy's do

    @property
    def schema(self) -> pa.Schema:
        standard = _SCHEMAS[self.kind]
        return pa.schema([*standard, *(field for field in self.carried if field.name not in standard.names)])


class Reading(NamedTuple):
    """All that a row depends on, besides its record."""

    layout: Layout
    columns: CaptionColumns
    caption_prompt: str | None
    tokens: Tokens

    @property
    def masks(self) -> bool:
        return any(token is not None for token in self.tokens.values())


class Row(NamedTuple):
    id: str | None
    id_suffix: str | None  # for a record with several captions
    columns: dict[str, Any]  # those of `kept`, but for the id and the images
    pictures: Sequence[Picture]


def read_rows(reading: Reading, record: Record) -> list[Row]:
    """A BadRow that it raises has the record's masked id."""
    fields = record.fields
    id = fields.id if isinstance(fields, BadRow) else caption_id(fields, reading.columns)
    try:
        if isinstance(fields, BadRow):
            raise fields
        if reading.layout.drops_test_rows and split_of(fields) in _TEST_SPLITS:
            raise BadRow("test_split", "The row is in a test or validation split. To keep those, set keep_test_rows.")
        found = list(_unmasked(reading, fields))
        id = _safe_id(id, record.file, *found[0]) if reading.masks else id
        suffixes = [f"#{number}" if len(found) > 1 else None for number in range(1, len(found) + 1)]
        rows = [
            Row(id, suffix, masked(columns, reading.tokens), pictures)
            for suffix, (columns, pictures) in zip(suffixes, found, strict=True)
        ]
        if reading.layout.kind == "preferences" and rows[0].columns["chosen"] == rows[0].columns["rejected"]:
            raise BadRow("no_pair", "The chosen and the rejected reply are equal once they are masked.")
        return rows
    except BadRow as bad:
        replaced = masked_id(id, record.file, None, "") if reading.masks else None
        raise BadRow(bad.reason, bad.detail, replaced[0] if replaced else id) from None


def split_of(fields: Mapping[str, Any]) -> str:
    return split.lower() if isinstance(split := fields.get("split"), str) else ""


def pictures_of(reading: Reading, record: Record) -> list[str | bytes]:
    assert isinstance(record.fields, dict)
    return [picture.source for picture in next(_unmasked(reading, record.fields))[1]]


def _safe_id(id: str | None, file: str, columns: Mapping[str, Any], pictures: Sequence[Picture]) -> str | None:
    text = text_of_row(columns)
    replaced = masked_id(id, file, Document([text, *pictures], columns["url"], columns["metadata"] or {}), text)
    return replaced[0] if replaced else id


def _unmasked(reading: Reading, fields: dict[str, Any]) -> Iterator[tuple[dict[str, Any], Sequence[Picture]]]:
    layout = reading.layout
    if layout.of_output:
        yield _from_output(layout, fields)
    elif layout.kind == "conversations" and (caption := read_caption(fields, reading.columns)):
        for index, text in enumerate(caption.texts):
            messages = _caption_turns(caption, text, reading.caption_prompt)
            yield {"messages": messages, "url": caption.url, "metadata": caption.metadata_of(index)}, caption.pictures
    else:
        conversation, columns = _read_turns(layout.kind, fields)
        metadata = unread_fields(fields, conversation, text_of_row(columns))
        url = metadata.pop("url") if isinstance(metadata.get("url"), str) else None
        metadata.pop(reading.columns.id or "id", None)
        yield columns | {"url": url, "metadata": metadata}, conversation.images


def _caption_turns(caption: Caption, text: str, prompt: str | None) -> list[dict[str, Any]]:
    if caption.question is not None:
        turns = [{"role": "user", "content": caption.question}, {"role": "assistant", "content": text}]
        return _read_turns("conversations", {"messages": turns, "images": ["-"] * len(caption.pictures)})[1]["messages"]
    prompt = prompt or CAPTION_PROMPTS["en" if text.isascii() or language_of(text) != "ko" else "ko"]
    request = "\n".join([*[IMAGE_MARK] * len(caption.pictures), prompt.replace(IMAGE_MARK, "").strip()])
    return [{"role": "user", "content": request}, {"role": "assistant", "content": text}]


def _read_turns(kind: Kind, fields: Mapping[str, Any]) -> tuple[Conversation, dict[str, Any]]:
    if kind == "preferences":
        return _read_pair(fields)
    if is_pair(fields):
        raise BadRow("preference_pair", "The row is a preference pair, and most are not. Clean the pairs on their own.")
    conversation = read_conversation(fields)
    _check(conversation.messages)
    return conversation, stored_columns(conversation)


def _read_pair(fields: Mapping[str, Any]) -> tuple[Conversation, dict[str, Any]]:
    chosen, rejected = read_pair(fields)
    _check(chosen.messages)
    check_turns(rejected.messages)
    pairs = zip(chosen.messages, rejected.messages, strict=False)
    common = next(index for index, (first, second) in enumerate([*pairs, (0, 1)]) if first != second)
    # `read_pair` makes the prompt's replies context each time that it reads them.
    prompt = [message._replace(weight=1.0) for message in chosen.messages[:common]]
    sides = {"chosen": chosen, "rejected": rejected}
    replies = {name: stored_columns(side)["messages"][common:] for name, side in sides.items()}
    return chosen, stored_columns(chosen._replace(messages=prompt)) | replies


def _check(messages: Sequence[Message]) -> None:
    """Refuses what could not be trained on, but leaves empty answers to the stage `text`."""
    check_turns([turn._replace(parts=[*turn.parts, "-"]) if turn.role == "assistant" else turn for turn in messages])
    if not messages or messages[-1].role != "assistant":
        raise BadRow("no_answer", "The conversation does not end with an answer.")
    if not any(message.weight for message in messages if message.role == "assistant"):
        raise BadRow("no_answer", "Every answer is marked as not to be learned.")


def _from_output(layout: Layout, fields: dict[str, Any]) -> tuple[dict[str, Any], list[Picture]]:
    """A row that jori wrote keeps all its columns."""
    located = (image if "://" in image or image[0] == "/" else f"{layout.output}/{image}" for image in _images(fields))
    columns = {name: fields.get(name) for name in layout.schema.names if name not in ("id", "images")}
    return columns | {"metadata": parsed(columns["metadata"])}, list(map(Picture, located))


def _images(fields: Mapping[str, Any]) -> Iterator[str]:
    return filter(None, fields["images"] or ())


def masked(columns: Mapping[str, Any], tokens: Tokens) -> dict[str, Any]:
    """A value that is found in any turn or field goes from all of them. A text without any stays byte for byte."""
    turns = {name: columns[name] for name in _TURN_COLUMNS if columns.get(name)}
    every_turn = [turn for listed in turns.values() for turn in listed]
    texts = [part for turn in every_turn for part in split_at_marks(turn["content"]) if part]
    texts += filter(None, columns.get("texts", ()))
    others = {name: value for name, value in columns.items() if value and name not in (*_TURN_COLUMNS, "texts")}
    if "url" in others:
        others["url"] = Reference(others["url"])
    calls = [turn.get("tool_calls") for turn in every_turn]
    normal = list(map(nfc, texts))
    try:
        after, (*values, calls) = mask_record(normal, [*others.values(), calls], tokens)
        result = {**columns, **dict(zip(others, values, strict=True))}
        if "metadata" in result:
            result["metadata"] = orjson.dumps(result["metadata"]).decode() if result["metadata"] else None
    except (RecursionError, UnicodeEncodeError, orjson.JSONEncodeError):
        raise BadRow("invalid_value", "A field is nested too deeply, or holds what JSON cannot.") from None

    new_texts = (
        old if (new := text.decode()) == same else new for old, same, text in zip(texts, normal, after, strict=True)
    )
    new_calls = iter(calls)
    for name, listed in turns.items():
        result[name] = [
            {**turn, "content": _refilled(turn["content"], new_texts)} | ({"tool_calls": made} if made else {})
            for turn, made in zip(listed, new_calls, strict=False)
        ]
    if "texts" in columns:
        result["texts"] = [text and next(new_texts) for text in columns["texts"]]
    return result


def _refilled(content: str, texts: Iterator[str]) -> str:
    return "".join([next(texts) if part else IMAGE_MARK for part in split_at_marks(content)])
