"""Conversations as the rows that TRL trains on, and the code that trains on them."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from jori.schemas.conversations import IMAGE_MARK
from jori.tasks.export.folder import REWARD_MODULE
from jori.tasks.export.table import Method, Row, Table
from jori.tasks.export.trainers import Unfit, checked

_PART = pa.struct({"type": pa.string(), "text": pa.string()})
_MESSAGES = pa.list_(pa.struct({"role": pa.string(), "content": pa.list_(_PART)}))
_REPLIES = {"sft": ("completion",), "dpo": ("chosen", "rejected"), "grpo": ()}
_TRAIN = """import os

from datasets import load_dataset
from trl import {name}Config, {name}Trainer
{imports}
rows = load_dataset(os.getcwd(), split="train")
settings = {name}Config("../trained", {length})
{name}Trainer("MODEL", {rewards}args=settings, train_dataset=rows).train()"""


def trl_schema(table: Table) -> pa.Schema:
    own = ("prompt", *_REPLIES[table.method])
    others = [field for field in table.schema if field.name not in ("messages", *own)]
    return pa.schema([*others, *(pa.field(name, _MESSAGES) for name in own)])


def trl_usage(method: Method) -> str:
    if method == "grpo":
        imports, length = f"\nfrom {REWARD_MODULE} import accuracy\n", "max_completion_length=4096"
        return _TRAIN.format(name="GRPO", imports=imports, length=length, rewards="reward_funcs=accuracy, ")
    # A limit could cut into an image's tokens.
    return _TRAIN.format(name=method.upper(), imports="", length="max_length=None", rewards="")


def trl_rows(method: Method, row: Row) -> Iterator[Row]:
    """TRL learns only the completion, so a conversation gives a row for each of its replies."""
    row = checked(method, row)
    messages = row.pop("messages")
    if any(IMAGE_MARK in message["content"] for message in messages if message["role"] != "user"):
        raise Unfit("with an image outside the user's turns")
    if method != "sft":
        yield row | {"prompt": _in_parts(messages)} | {name: _in_parts(row[name]) for name in _REPLIES[method]}
        return
    for turn, message in enumerate(messages):
        if message["role"] == "assistant":
            seen = sum(earlier["content"].count(IMAGE_MARK) for earlier in messages[:turn])
            turns = {"prompt": _in_parts(messages[:turn]), "completion": _in_parts([message])}
            yield row | turns | {"images": row["images"][:seen]}


def _in_parts(messages: list[dict[str, str]]) -> list[dict[str, Any]]:
    return [{"role": message["role"], "content": list(_parts(message["content"]))} for message in messages]


def _parts(content: str) -> Iterator[dict[str, str]]:
    for place, text in enumerate(content.split(IMAGE_MARK)):
        if place:
            yield {"type": "image"}
        if text or not content:
            yield {"type": "text", "text": text}
