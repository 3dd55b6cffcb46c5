"""Conversations as the rows that TRL trains on, and the code that trains on them."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from jori.infra.escaping import escaped_for_trainer
from jori.schemas.conversations import IMAGE_MARK, TOOL_CALL
from jori.tasks.data.conversations.conversation import Message, count_images, to_json
from jori.tasks.export.folder import REWARD_MODULE
from jori.tasks.export.table import Method, Row, Table
from jori.tasks.export.trainers import Unfit, checked, refuse_fields, whole_turns

_ESCAPE = partial(escaped_for_trainer, marks=(IMAGE_MARK,))  # the image token of SmolVLM's and LLaVA's processors
_PART = pa.struct({"type": pa.string(), "text": pa.string()})
_MESSAGE = pa.struct({"role": pa.string(), "content": pa.list_(_PART)})
_MESSAGE_WITH_CALLS = pa.struct([*_MESSAGE, ("tool_calls", pa.list_(TOOL_CALL))])
_REPLIES = {"sft": ("completion",), "dpo": ("chosen", "rejected"), "grpo": ()}
_TRAIN = """import os

from datasets import load_dataset
from trl import {name}Config, {name}Trainer
{imports}
rows = load_dataset(os.getcwd(), split="train")
settings = {name}Config("../trained", {length})
{name}Trainer("MODEL", {rewards}args=settings, train_dataset=rows).train()"""


def trl_schema(table: Table) -> pa.Schema:
    written = ("prompt", *_REPLIES[table.method])
    others = [field for field in table.schema if field.name not in ("messages", "objects", *written)]
    messages = pa.list_(_MESSAGE_WITH_CALLS if table.has_full_messages else _MESSAGE)
    return pa.schema([*others, *(pa.field(name, messages) for name in written)])


def trl_usage(method: Method) -> str:
    if method == "grpo":
        imports, length = f"\nfrom {REWARD_MODULE} import accuracy\n", "max_completion_length=4096"
        return _TRAIN.format(name="GRPO", imports=imports, length=length, rewards="reward_funcs=accuracy, ")
    # A limit could cut into an image's tokens.
    return _TRAIN.format(name=method.upper(), imports="", length="max_length=None", rewards="")


def trl_rows(method: Method, row: Row) -> Iterator[Row]:
    """TRL learns only the completion, so a conversation gives a row for each reply that is to be learned."""
    row, conversation = checked(method, row, _ESCAPE)
    refuse_fields(conversation, "objects")
    messages = whole_turns(conversation.messages)
    if any(None in message.parts for message in messages if message.role != "user"):
        raise Unfit("with an image outside the user's turns")
    if any(message.weight not in (0, 1) for message in messages):
        raise Unfit("with a `weight` other than 0 and 1, which only ms-swift has")
    row = {name: value for name, value in row.items() if name not in ("messages", "objects")}
    if conversation.tools:
        row["tools"] = to_json(conversation.tools)
    if method != "sft":
        replies = {name: _in_parts([Message("assistant", [row[name][0]["content"]])]) for name in _REPLIES[method]}
        yield row | {"prompt": _in_parts(messages)} | replies
        return
    for index, message in enumerate(messages):
        if message.role == "assistant" and message.weight:
            turns = {"prompt": _in_parts(messages[:index]), "completion": _in_parts([message])}
            yield row | turns | {"images": row["images"][: count_images(messages[:index])]}


def _in_parts(messages: Sequence[Message]) -> list[dict[str, Any]]:
    written = []
    for message in messages:
        parts = message.parts or ([] if message.tool_calls else [""])
        content = [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts]
        calls = {"tool_calls": [call.stored() for call in message.tool_calls]} if message.tool_calls else {}
        written.append({"role": message.role, "content": content} | calls)
    return written
