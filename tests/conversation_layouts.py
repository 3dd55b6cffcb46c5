"""Random conversations, and each as the files of other tools spell it. A writer gives None if it cannot."""

import base64
import itertools
import json

from jori.tasks.data.conversations.conversation import ToolCall

_WORDS = ["wall", "벽", "<img>", "<video controls>", "a\nb", "42", "{x}", "<b>bold</b>", "é", '"quoted"', "<audio>"]
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}


def random_conversation(rng, images):
    """A dict of `system`, `tools` and `turns`. Each special feature is in about a third of them."""

    def text():
        return " ".join(rng.choices(_WORDS, k=rng.randint(1, 4)))

    def reply(**fields):
        thinking = text() if thinks and rng.random() < 0.7 else None
        return {"role": "assistant", "text": text(), "thinking": thinking, "calls": [], "weight": 1} | fields

    uses_tools, thinks, masks = (rng.random() < 0.35 for _ in range(3))
    turns = []
    for _ in range(rng.randint(1, 3)):
        parts = [text(), *rng.choices([{"image": name} for name in images], k=rng.choice([0, 0, 1, 2]))]
        turns.append({"role": "user", "parts": rng.sample(parts, len(parts))})
        if uses_tools and rng.random() < 0.7:
            calls = [ToolCall("get_weather", {"city": text()}) for _ in range(rng.randint(1, 2))]
            turns.append(reply(calls=calls, text=rng.choice(["", text()])))
            turns += [{"role": "tool", "parts": [text()]} for _ in calls]
        turns.append(reply())
    for turn in turns[:-1]:
        if turn["role"] == "assistant" and masks and rng.random() < 0.6:
            turn["weight"] = 0
    tools = [{"name": "get_weather", "description": text(), "parameters": _PARAMETERS}] * uses_tools
    return {"system": rng.choice([None, text()]), "tools": tools, "turns": turns}


def _images(conversation):
    return [part["image"] for turn in conversation["turns"] for part in turn.get("parts", ()) if isinstance(part, dict)]


def _marked(turn):
    if turn["role"] != "assistant":
        return "".join("<image>" if isinstance(part, dict) else part for part in turn["parts"])
    return (f"<think>\n{turn['thinking']}\n</think>\n\n" if turn["thinking"] else "") + turn["text"]


def _is_masked(conversation):
    return any(turn.get("weight") == 0 for turn in conversation["turns"])


def _is_plain(conversation):
    return not conversation["tools"] and not _is_masked(conversation)


def _system(conversation, role="system"):
    return [{"role": role, "content": conversation["system"]}] if conversation["system"] else []


def _wrapped_tools(conversation):
    return [{"type": "function", "function": tool} for tool in conversation["tools"]]


def _parts(turn, image, text=lambda text: {"type": "text", "text": text}):
    return [image(part["image"]) if isinstance(part, dict) else text(part) for part in turn["parts"]]


def _openai_messages(conversation, image, arguments=json.dumps):
    messages = []
    for turn in conversation["turns"]:
        if turn["role"] != "assistant":
            messages.append({"role": turn["role"], "content": _parts(turn, image)})
            continue
        calls = [
            {"type": "function", "function": {"name": name, "arguments": arguments(given)}}
            for name, given in turn["calls"]
        ]
        message = {"content": turn["text"] or None, "reasoning_content": turn["thinking"], "tool_calls": calls or None}
        messages.append({"role": "assistant", "weight": turn["weight"]} | message)
    return messages


def openai(conversation, folder):
    def image(name):
        data = base64.b64encode((folder / name).read_bytes()).decode()
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}", "detail": "high"}}

    messages = _system(conversation, "developer") + _openai_messages(conversation, image)
    return {"messages": messages, "tools": _wrapped_tools(conversation)}


def qwen_parts(conversation, folder):
    messages = _system(conversation) + _openai_messages(conversation, lambda name: {"image": name}, dict)
    return {"messages": messages, "functions": conversation["tools"]}


def trl(conversation, folder):
    messages = _system(conversation) + _openai_messages(conversation, lambda _: {"type": "image", "text": None}, dict)
    return {"messages": messages, "images": _images(conversation), "tools": json.dumps(_wrapped_tools(conversation))}


def trl_completion(conversation, folder):
    if any(turn.get("weight") for turn in conversation["turns"][:-1]):
        return None
    row = trl(conversation, folder)
    messages = [{name: value for name, value in message.items() if name != "weight"} for message in row.pop("messages")]
    return row | {"prompt": messages[:-1], "completion": messages[-1:]}


def anthropic(conversation, folder):
    if _is_masked(conversation):
        return None
    messages = []
    for role, turns in itertools.groupby(conversation["turns"], lambda turn: turn["role"]):
        turns = list(turns)
        if role == "tool":
            content = [{"type": "tool_result", "content": turn["parts"][0]} for turn in turns]
        elif role == "user":
            content = _parts(turns[0], lambda name: {"type": "image", "source": {"type": "url", "url": name}})
        else:
            content = [{"type": "thinking", "thinking": turns[0]["thinking"]}] * bool(turns[0]["thinking"])
            content += [{"type": "text", "text": turns[0]["text"]}]
            content += [{"type": "tool_use", "name": name, "input": given} for name, given in turns[0]["calls"]]
        messages.append({"role": "assistant" if role == "assistant" else "user", "content": content})
    tools = [
        {"name": tool["name"], "description": tool["description"], "input_schema": _PARAMETERS}
        for tool in conversation["tools"]
    ]
    return {"system": conversation["system"], "messages": messages, "tools": tools}


def ms_swift(conversation, folder):
    messages = _system(conversation)
    for turn in conversation["turns"]:
        loss = {"loss": False} if turn.get("weight") == 0 else {}
        if _marked(turn):
            messages.append({"role": turn["role"].replace("tool", "tool_response"), "content": _marked(turn)} | loss)
        messages += [{"role": "tool_call", "content": call.as_json()} | loss for call in turn.get("calls", ())]
    return {"messages": messages, "images": _images(conversation), "tools": json.dumps(_wrapped_tools(conversation))}


def llama_factory(conversation, folder):
    if _is_masked(conversation):
        return None
    turns = []
    for turn in conversation["turns"]:
        role, value = {"user": "human", "assistant": "gpt", "tool": "observation"}[turn["role"]], _marked(turn)
        if turn.get("calls"):
            calls = json.dumps([call._asdict() for call in turn["calls"]])
            role, value = "function_call", f"{value}\n<tool_call>{calls}</tool_call>" if turn["text"] else value + calls
        turns.append({"from": role, "value": value})
    row = {"conversations": turns, "system": conversation["system"] or "", "images": _images(conversation)}
    return row | {"tools": json.dumps(conversation["tools"])}


def llama_factory_v1(conversation, folder):
    def part(kind):
        return lambda value: {"type": kind, "value": value}

    messages = [{"role": "system", "content": [part("text")(conversation["system"])]}] * bool(conversation["system"])
    for turn in conversation["turns"]:
        if turn["role"] == "assistant":
            content = [part("reasoning")(turn["thinking"])] * bool(turn["thinking"]) + [part("text")(turn["text"])]
            content += [part("tool_call")(call.as_json()) for call in turn["calls"]]
        else:
            content = _parts(turn, part("image_url"), part("text"))
        messages.append({"role": turn["role"], "content": content, "loss_weight": float(turn.get("weight", 0))})
    return {"messages": messages, "tools": json.dumps(_wrapped_tools(conversation))}


def _exchanges(conversation):
    texts = list(map(_marked, conversation["turns"]))
    return list(zip(texts[::2], texts[1::2], strict=True))


def _of_plain(write):
    def writer(conversation, folder):
        return write(conversation) | {"system": conversation["system"]} if _is_plain(conversation) else None

    return writer


def llava(conversation):
    images = _images(conversation)
    turns = [
        {"from": {"user": "human"}.get(turn["role"], "gpt"), "value": _marked(turn)} for turn in conversation["turns"]
    ]
    return {"conversations": turns, "image": images[0] if len(images) == 1 else images}


def qwen_vl(conversation):
    row, names = llava(conversation), iter(_images(conversation))
    for turn in row["conversations"]:
        first, *rest = turn["value"].split("<image>")
        turn["value"] = first + "".join(f"<img>{next(names)}</img>{text}" for text in rest)
    return {"conversations": row["conversations"]}


def finevision(conversation):
    texts = [{"user": question, "assistant": answer, "source": "x"} for question, answer in _exchanges(conversation)]
    return {"texts": texts, "images": [{"path": name, "bytes": None} for name in _images(conversation)]}


def sharegpt_pairs(conversation):
    pairs = [{"human": question, "assistant": answer} for question, answer in _exchanges(conversation)]
    return {"conversation": pairs, "images": _images(conversation)}


def query_response(conversation):
    *history, (query, response) = _exchanges(conversation)
    return {"query": query, "response": response, "history": list(map(list, history)), "images": _images(conversation)}


def alpaca(conversation):
    row = query_response(conversation)
    instruction, _, rest = row.pop("query").partition("\n")
    return row | {"instruction": instruction, "input": rest, "output": row.pop("response"), "response": None}


WRITERS = {
    write.__name__: write
    for write in (openai, qwen_parts, trl, trl_completion, anthropic, ms_swift, llama_factory, llama_factory_v1)
} | {write.__name__: _of_plain(write) for write in (llava, qwen_vl, finevision, sharegpt_pairs, query_response, alpaca)}
