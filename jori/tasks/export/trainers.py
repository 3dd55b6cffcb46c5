"""Converts conversations to the rows that LLaMA-Factory, ms-swift, TRL and verl train on."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import orjson
import pyarrow as pa

from jori.infra.escaping import escaped_for_trainer
from jori.schemas.conversations import CONVERSATIONS, IMAGE_MARK, MESSAGE, TOOL_CALL
from jori.tasks.data.conversations.conversation import Conversation, Message, count_images, to_json
from jori.tasks.data.conversations.reader import place_images, read_unplaced
from jori.tasks.data.conversations.rewriting import separator_before_calls
from jori.tasks.data.documents import joined
from jori.tasks.data.readers.records import BadRow
from jori.tasks.export.folder import DATA, REWARD_MODULE
from jori.tasks.export.table import Kind, Method, Row, Table

LLAMA_FACTORY_DATASET = "jori"
PAIR = ("chosen", "rejected")
Escape = Callable[[str], str]
_LLAMA_FACTORY_ESCAPE = partial(escaped_for_trainer, marks=(IMAGE_MARK, "<video>", "<audio>"))
_MS_SWIFT_MARKS = (IMAGE_MARK, "<start-image>")  # it leaves <video> and <audio> alone in a row that has none
_MS_SWIFT_MESSAGE = pa.struct([*MESSAGE, ("loss", pa.bool_()), ("loss_scale", pa.float64())])


class Unfit(Exception):
    """A row that the trainer would skip, stop at or learn wrongly. The message completes "rows ..."."""


def _message(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def plain_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    return [_message(message.role, message.text) for message in messages]


def checked(method: Method, row: Row, escape: Escape) -> tuple[Row, Conversation]:
    """The row's other columns and its conversation, both escaped, if it is fit for the method."""
    messages, images = row["messages"], list(filter(None, row["images"] or ()))
    if not messages or not all(message and message["role"] and message["content"] is not None for message in messages):
        raise Unfit("with a missing message, role or content")
    try:
        conversation = read_unplaced(
            {name: row.get(name) for name in ("messages", "tools", "objects")} | {"images": images}
        )
        if count_images(conversation.messages) < len(images):
            raise BadRow("image_count_mismatch", "")
        conversation = place_images(conversation, {})
    except BadRow as problem:
        is_mismatch = problem.reason == "image_count_mismatch"
        raise Unfit("whose image marks and images differ in number" if is_mismatch else "that cannot be read") from None
    last = conversation.messages[-1].role if conversation.messages else None
    if method == "sft" and last != "assistant":
        raise Unfit("that do not end in a reply to learn")
    if method == "sft" and not any(turn.weight for turn in conversation.messages if turn.role == "assistant"):
        raise Unfit("whose `weight` leaves no reply to learn")
    if method != "sft" and last != "user":
        raise Unfit("whose prompt does not end in a user's turn")
    escaped = [_escaped(message, escape) for message in conversation.messages]
    tools = orjson.loads(escape(to_json(conversation.tools))) if conversation.tools else ()
    pair = {name: _one_reply(row[name], escape) for name in PAIR if method == "dpo"}
    return row | {"images": images} | pair, conversation._replace(messages=escaped, tools=tools)


def _escaped(message: Message, escape: Escape) -> Message:
    calls = [call._replace(arguments=orjson.loads(escape(to_json(call.arguments)))) for call in message.tool_calls]
    return message._replace(parts=[part and escape(part) for part in message.parts], tool_calls=calls)


def refuse_fields(conversation: Conversation, *fields: str) -> None:
    """Leaves out a row with any of these fields, which the format cannot express."""
    if field := next((field for field in conversation.special_fields if field in fields), None):
        raise Unfit(f"with `{field}`, which only " + ("ms-swift has" if field == "objects" else "other formats have"))


def whole_turns(messages: Sequence[Message]) -> list[Message]:
    """Joins adjacent assistant messages, for a format with one message per turn."""
    turns: list[Message] = []
    for message in messages:
        if not turns or not turns[-1].role == message.role == "assistant":
            turns.append(message)
        elif turns[-1].weight == message.weight and not turns[-1].tool_calls:
            turns[-1] = message._replace(parts=[turns[-1].text + message.text])
        else:
            raise Unfit("with a `weight` on part of a reply, which only ms-swift has")
    return turns


def _one_reply(messages: list[dict[str, str]] | None, escape: Escape) -> list[dict[str, str]]:
    if not messages or len(messages) > 1 or not messages[0]["content"]:
        raise Unfit("without one chosen and one rejected reply")
    if messages[0].get("tool_calls"):
        raise Unfit("with `tool_calls` in a chosen or rejected reply")
    return [_message("assistant", escape(messages[0]["content"]))]


def _runs(document: Row, escape: Escape) -> Iterator[tuple[bool, str]]:
    """Texts and runs of image marks by turns, each with whether it is text."""
    places = itertools.zip_longest(document["texts"] or (), document["images"] or ())
    for is_text, run in itertools.groupby(places, key=lambda place: not place[1]):
        texts = [text or "" for text, _ in run]
        yield is_text, escape(joined(texts)) if is_text else IMAGE_MARK * len(texts)


def _from_document(document: Row, messages: list[dict[str, str]]) -> Row:
    return {"id": document["id"], "messages": messages, "images": list(filter(None, document["images"] or ()))}


def ms_swift_schema(table: Table) -> pa.Schema:
    if table.kind == "documents":
        return CONVERSATIONS
    if table.method == "dpo":
        others = [field for field in table.schema if field.name not in PAIR]
        return pa.schema([*others, pa.field("rejected_response", pa.string())])
    if table.has_full_messages:
        messages = pa.field("messages", pa.list_(_MS_SWIFT_MESSAGE))
        return table.schema.set(table.schema.get_field_index("messages"), messages)
    return table.schema.append(pa.field("solution", pa.string())) if table.method == "grpo" else table.schema


def ms_swift_rows(kind: Kind, method: Method, row: Row) -> Iterator[Row]:
    # In a row without images it takes <img>PATH</img> for one.
    marks = _MS_SWIFT_MARKS if any(row["images"] or ()) else (*_MS_SWIFT_MARKS, "</img>")
    escape = partial(escaped_for_trainer, marks=marks)
    if kind == "documents":
        # Its form for pre-training: it learns the whole message, except for the images' tokens.
        yield _from_document(row, [_message("assistant", "\n".join(content for _, content in _runs(row, escape)))])
        return
    row, conversation = checked(method, row, escape)
    row["messages"] = [written for message in conversation.messages for written in _ms_swift_messages(message)]
    if conversation.tools:
        row["tools"] = to_json(conversation.tools)
    if method == "dpo":
        row["messages"] += row.pop("chosen")
        row["rejected_response"] = row.pop("rejected")[0]["content"]
    yield row | {"solution": row["answer"]} if method == "grpo" else row


def _ms_swift_messages(message: Message) -> Iterator[dict[str, Any]]:
    weight = {} if message.weight == 1 else {"loss_scale": message.weight} if message.weight else {"loss": False}
    if message.parts or not message.tool_calls:
        yield _message(message.role, message.text) | weight
    yield from (_message("tool_call", call.as_json()) | weight for call in message.tool_calls)


def llama_factory_schema(table: Table) -> pa.Schema:
    pair = [pa.field(name, MESSAGE) for name in PAIR if table.method == "dpo"]
    return pa.schema([*CONVERSATIONS, *pair, *[pa.field("tools", pa.string())] * table.has_full_messages])


def llama_factory_rows(kind: Kind, method: Method, row: Row) -> Iterator[Row]:
    if kind == "documents":
        if not (messages := _alternating(row)):
            raise Unfit("that are empty")
        yield _from_document(row, messages)
        return
    row, conversation = checked(method, row, _LLAMA_FACTORY_ESCAPE)
    refuse_fields(conversation, "weight", "objects")
    messages = list(_llama_factory_messages(whole_turns(conversation.messages)))
    pair = {name: row[name][0] for name in PAIR if method == "dpo"}
    is_reply = [turn["role"] in ("assistant", "function_call") for turn in messages[messages[0]["role"] == "system" :]]
    is_reply += [True] * bool(pair)
    if is_reply != [False, True] * (len(is_reply) // 2) or any(turn["role"] == "system" for turn in messages[1:]):
        raise Unfit("that are not pairs of a user's and an assistant's turn")
    # Never null, since its loader takes a column's type from the first rows.
    tools = {"tools": to_json(conversation.tools) if conversation.tools else ""} if "tools" in row else {}
    yield {"id": row["id"], "messages": messages, "images": row["images"]} | pair | tools


def _llama_factory_messages(messages: Sequence[Message]) -> Iterator[dict[str, Any]]:
    for role, group in itertools.groupby(messages, lambda message: message.role):
        if role == "tool":  # joined as its own converter of OpenAI's format does
            yield _message("observation", "\n</tool_response>\n<tool_response>\n".join(turn.text for turn in group))
            continue
        for message in group:
            if not message.tool_calls:
                yield _message(role, message.text)
                continue
            calls = to_json([call._asdict() for call in message.tool_calls])
            text = message.text + separator_before_calls(message.text)
            yield _message("function_call", f"{text}<tool_call>{calls}</tool_call>" if text else calls)


def _alternating(document: Row) -> list[dict[str, str]]:
    """Its pre-training stage ignores images, and fine-tuning would learn the tokens of an image in a reply.

    So images go in the user's turns, and all text in the assistant's.
    """
    runs = _runs(document, _LLAMA_FACTORY_ESCAPE)
    messages = [_message("assistant" if is_text else "user", content) for is_text, content in runs]
    if messages and messages[0]["role"] == "assistant":
        messages.insert(0, _message("user", ""))
    if len(messages) % 2:
        messages.append(_message("assistant", ""))
    return messages


def llama_factory_index(data_folder: str, table: Table) -> bytes:
    entry = {
        "file_name": data_folder,
        "formatting": "sharegpt",
        **({"ranking": True} if table.method == "dpo" else {}),
        "columns": {name: name for name in llama_factory_schema(table).names if name != "id"},
        "tags": {"role_tag": "role", "content_tag": "content"}
        | {f"{role}_tag": role for role in ("user", "assistant", "system")}
        | ({"function_tag": "function_call", "observation_tag": "observation"} if table.has_full_messages else {}),
    }
    return orjson.dumps({LLAMA_FACTORY_DATASET: entry}, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)


_TRL_ESCAPE = partial(escaped_for_trainer, marks=(IMAGE_MARK,))  # the image token of SmolVLM's and LLaVA's processors
_TRL_PART = pa.struct({"type": pa.string(), "text": pa.string()})
_TRL_MESSAGE = pa.struct({"role": pa.string(), "content": pa.list_(_TRL_PART)})
_TRL_MESSAGE_WITH_CALLS = pa.struct([*_TRL_MESSAGE, ("tool_calls", pa.list_(TOOL_CALL))])
_TRL_REPLIES = {"sft": ("completion",), "dpo": ("chosen", "rejected"), "grpo": ()}
_TRL_TRAIN = """import os

from datasets import load_dataset
from trl import {name}Config, {name}Trainer
{imports}
rows = load_dataset(os.getcwd(), split="train")
settings = {name}Config("../trained", {length})
{name}Trainer("MODEL", {rewards}args=settings, train_dataset=rows).train()"""


def trl_schema(table: Table) -> pa.Schema:
    written = ("prompt", *_TRL_REPLIES[table.method])
    others = [field for field in table.schema if field.name not in ("messages", "objects", *written)]
    messages = pa.list_(_TRL_MESSAGE_WITH_CALLS if table.has_full_messages else _TRL_MESSAGE)
    return pa.schema([*others, *(pa.field(name, messages) for name in written)])


def trl_usage(method: Method) -> str:
    if method == "grpo":
        imports, length = f"\nfrom {REWARD_MODULE} import accuracy\n", "max_completion_length=4096"
        return _TRL_TRAIN.format(name="GRPO", imports=imports, length=length, rewards="reward_funcs=accuracy, ")
    # A limit could cut into an image's tokens.
    return _TRL_TRAIN.format(name=method.upper(), imports="", length="max_length=None", rewards="")


def trl_rows(method: Method, row: Row) -> Iterator[Row]:
    """TRL learns only the completion, so a conversation gives a row for each reply that is to be learned."""
    row, conversation = checked(method, row, _TRL_ESCAPE)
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
        replies = {name: _in_parts([Message("assistant", [row[name][0]["content"]])]) for name in _TRL_REPLIES[method]}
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


_VERL_ESCAPE = partial(escaped_for_trainer, marks=(IMAGE_MARK, "<video>", "<audio>"))
_VERL_PROMPTS = pa.schema(
    {
        "data_source": pa.string(),
        "prompt": pa.list_(MESSAGE),
        "images": pa.list_(pa.string()),
        "ability": pa.string(),
        "reward_model": pa.struct({"style": pa.string(), "ground_truth": pa.string()}),
        "extra_info": pa.struct({"split": pa.string(), "index": pa.string(), "options": pa.list_(pa.string())}),
    }
)
VERL_SCHEMAS = {"sft": CONVERSATIONS, "grpo": _VERL_PROMPTS}

# It takes a list of files, and no pattern.
_VERL_FILES = f'FILES="[$(ls {DATA}/*.parquet | paste -sd, -)]"\n'
VERL_USAGES = {
    "sft": _VERL_FILES + "torchrun --standalone --nproc_per_node gpu -m verl.trainer.sft_trainer \\\n"
    '    data.train_files="$FILES" data.max_length=8192 model.path=MODEL trainer.default_local_dir=../trained',
    "grpo": _VERL_FILES + "python -m verl.trainer.main_ppo algorithm.adv_estimator=grpo \\\n"
    '    data.train_files="$FILES" data.val_files="$FILES" trainer.val_before_train=False \\\n'
    "    data.max_prompt_length=4096 data.max_response_length=4096 \\\n"
    f'    custom_reward_function.path="$PWD/{REWARD_MODULE}.py" trainer.default_local_dir=../trained \\\n'
    "    actor_rollout_ref.model.path=MODEL actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.n=8",
}


def verl_rows(method: Method, row: Row) -> Iterator[Row]:
    row, conversation = checked(method, row, _VERL_ESCAPE)
    refuse_fields(conversation, "tools", "tool_calls", "objects", "weight")
    row["messages"] = plain_messages(whole_turns(conversation.messages))
    if method == "sft":
        yield {name: row[name] for name in CONVERSATIONS.names}
        return
    yield {
        "data_source": "jori",
        "prompt": row["messages"],
        "images": row["images"],
        "ability": "visual reasoning",
        "reward_model": {"style": "rule", "ground_truth": row["answer"]},
        "extra_info": {"split": "train", "index": row["id"], "options": row["options"]},
    }
