"""Reads a list of messages, in the spellings of OpenAI, Anthropic, TRL, LLaVA, LLaMA-Factory, ms-swift and Axolotl."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jori.tasks.data.conversations.conversation import Message, Part, ToolCall, split_at_marks, to_json
from jori.tasks.data.fields import Fields, first_filled, first_of, parsed
from jori.tasks.data.readers.records import BadRow

_CALL = "tool_call"  # the role of a message that holds only the assistant's calls, as JSON
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "tool_response", "observation", "function", "function_response"), "tool"),
    **dict.fromkeys(("tool_call", "function_call"), _CALL),
}
# Each is a factor on the loss of its message. False counts as 0.
WEIGHT_FIELDS = ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "train", "training")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_THINKING_PARTS = ("reasoning", "thinking")
_OTHER_MEDIA = ("video", "video_url", "audio", "audio_url", "input_audio", "file", "input_file", "document")
_IMAGE_SIZES = ("min_pixels", "max_pixels", "resized_height", "resized_width")
_IMAGES_OF_A_MESSAGE = ("images", "image", "image_url")
_BASE64_IMAGE = ("/9j/", "iVBORw0K", "UklGR", "R0lGOD")  # how JPEG, PNG, WebP and GIF begin
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


KeepsNulls = Callable[[], bool]  # whether a null in a row's tools and calls is its author's, and not padding


def unsupported(field: str, why: str) -> BadRow:
    return BadRow("unsupported_field", f"The row has `{field}`, {why}.")


def role_of(message: Fields) -> str | None:
    role = first_of(message, "role", "from")
    return (_ROLES.get(role) or _ROLES.get(role.strip().lower())) if isinstance(role, str) else None


def is_assistants(message: Fields) -> bool:
    return role_of(message) in ("assistant", _CALL)


def read_messages(given: Iterable[Any], inline_images: list[Any], keeps_nulls: KeepsNulls) -> list[Message]:
    """Adds to `inline_images` an entry per image part: what the part names, or None."""
    messages: list[Message] = []
    for fields in _with_results_in_order(list(given)):
        role, content = role_of(fields), first_of(fields, "content", "value")
        if role is None:
            # Passing over it could pair a reply with the wrong question.
            raise BadRow("unknown_role", "A turn is not from the system, the user, the assistant or a tool.")
        if role != _CALL and isinstance(content, str) and len(fields) == 2:  # nearly every message
            messages.append(Message(role, split_at_marks(content)))
        elif role in ("assistant", _CALL):
            messages.append(_reply(fields, role, content, keeps_nulls))
        else:
            messages += _prompt(fields, role, content, inline_images)
    return messages


def _with_results_in_order(messages: list[Any]) -> list[Fields]:
    """Templates show no ids, so the results of parallel calls must stand in the order of the calls."""
    for index, message in enumerate(messages):
        if not isinstance(message, dict):
            raise BadRow("wrong_type", "The conversation is not a list of objects.")
        if isinstance(calls := message.get("tool_calls"), list) and len(calls) > 1:
            ids = [str(call.get("id")) for call in calls if isinstance(call, dict)]
            following = slice(index + 1, index + 1 + len(calls))
            results = {
                str(result.get("tool_call_id")): result for result in messages[following] if type(result) is dict
            }
            if len(results) == len(calls) and results.keys() == set(ids):
                messages[following] = [results[id] for id in ids]
    return messages


def _content_parts(content: Any) -> list[Fields]:
    if isinstance(content, list) and all(isinstance(part, dict | str) for part in content):
        return [{"text": part} if isinstance(part, str) else part for part in content]
    if content is None or isinstance(content, dict):
        return [content] if content else []
    raise BadRow("wrong_type", "A turn is neither text nor a list of parts.")


def _kind(part: Fields) -> Any:
    """Qwen's own examples leave out `type`."""
    names = (*_TEXT_PARTS, *_IMAGE_PARTS, *_OTHER_MEDIA)
    return part.get("type") or next((name for name in names if part.get(name) is not None), None)


def _text_of(part: Fields) -> str:
    text = first_of(part, "text", "value", "content", "refusal", *_THINKING_PARTS)
    if not isinstance(text, str | None):
        raise BadRow("wrong_type", "A text part holds no text.")
    return text or ""


def _visible(content: Any, inline_images: list[Any]) -> list[Part]:
    """Its text and images. In a list of parts, a mark within a text is only text."""
    if type(content) in (str, int, float):
        return split_at_marks(str(content))
    parts: list[Part] = []
    for part in _content_parts(content):
        if (kind := _kind(part)) in _TEXT_PARTS:
            parts.append(_text_of(part))
        elif kind in _IMAGE_PARTS:
            parts.append(None)
            inline_images.append(_image_of(part))
        elif kind in _OTHER_MEDIA:
            raise unsupported(kind, "and jori reads only text and images")
        else:
            raise BadRow("wrong_type", "A part of a turn has a `type` that is neither text nor an image.")
    return joined(parts)


def joined(parts: Iterable[Part]) -> list[Part]:
    """With adjacent texts as one, and no empty text."""
    result: list[Part] = []
    for part in parts:
        if part and result and result[-1] is not None:
            result[-1] += part
        elif part != "":
            result.append(part)
    return result


def _image_of(part: Fields) -> Any:
    if size := next((name for name in _IMAGE_SIZES if part.get(name) is not None), None):
        raise unsupported(size, "which sizes one image, and jori sizes all images by images.max_pixels")
    if isinstance(source := part.get("source"), dict):
        return {"bytes": source.get("data"), "url": source.get("url")}
    image = first_of(part, "image", "image_url", "url", "path", "value")
    image = image["url"] if isinstance(image, dict) and image.get("url") and not image.get("bytes") else image
    if isinstance(image, str):
        return image.removeprefix("file://") or None
    return image or ({"bytes": part["base64"]} if part.get("base64") else None)


def _prompt(fields: Fields, role: str, content: Any, inline_images: list[Any]) -> Iterator[Message]:
    if field := next((name for name in ("train", "training") if fields.get(name) is True), None):
        raise unsupported(field, "on a turn that is not the assistant's, and jori learns only replies")
    if role == "tool" and not _is_text_or_parts(content):
        content = to_json(content)
    if not isinstance(content, list):
        yield Message(role, _with_attached_images(fields, content, inline_images))
        return
    # Anthropic puts the results of tools into the user's turn, before anything else.
    parts = _content_parts(content)
    results = [part for part in parts if part.get("type") == "tool_result"]
    yield from (Message("tool", _visible(result.get("content"), inline_images)) for result in results)
    if len(results) < len(parts) or not results:
        others = [part for part in parts if part.get("type") != "tool_result"]
        yield Message(role, _with_attached_images(fields, others, inline_images))


def _with_attached_images(fields: Fields, content: Any, inline_images: list[Any]) -> list[Part]:
    """Ollama lists a message's images beside its content, as paths or in Base64."""
    if not (attached := first_filled(fields, *_IMAGES_OF_A_MESSAGE)):
        return _visible(content, inline_images)
    images = attached if isinstance(attached, list) else [attached]
    named: list[Any] = []
    parts = _visible(content, named)
    if parts.count(None) not in (0, len(images)) or (any(named) and named != images):
        raise unsupported("images", "on a message whose content has other images")
    inline_images += [
        {"bytes": image} if isinstance(image, str) and image.startswith(_BASE64_IMAGE) else image for image in images
    ]
    return parts if None in parts else [*[None] * len(images), *parts]


def _is_text_or_parts(content: Any) -> bool:
    if isinstance(content, list):
        return all(isinstance(part, dict) and part.get("type") in (*_TEXT_PARTS, *_IMAGE_PARTS) for part in content)
    return isinstance(content, str | None)


def _reply(fields: Fields, role: str, content: Any, keeps_nulls: KeepsNulls) -> Message:
    calls = list(_calls(first_filled(fields, "tool_calls", "function_call"), keeps_nulls))
    thinking = first_filled(fields, "reasoning_content", *_THINKING_PARTS) or ""
    if not isinstance(thinking, str):
        raise unsupported("reasoning", "which is not text")
    if role == _CALL:
        content, written = _text_and_calls(content, keeps_nulls)
        calls += written
    elif isinstance(content, list):
        others = []
        for part in _content_parts(content):
            _refuse_weights_within(part)
            if (kind := part.get("type")) in _THINKING_PARTS:
                thinking += _text_of(part)
            elif kind in ("tool_call", "tool_use"):
                calls += _calls(first_of(part, "value", "tool_call") or part, keeps_nulls)
            else:
                others.append(part)
        content = others
    images: list[Any] = []
    parts = _visible(content, images) or _visible(fields.get("refusal"), images)
    if images or first_filled(fields, *_IMAGES_OF_A_MESSAGE):
        raise BadRow("image_in_answer", "An image is in a reply.")
    if thinking.strip():
        if parts and (parts[0] or "").lstrip().startswith("<think>"):
            raise unsupported("reasoning_content", "beside a reply that has its own <think> part")
        parts = joined(["<think>\n" + thinking.strip("\n") + "\n</think>\n\n", *parts])
    return Message("assistant", parts, _weight(fields), tuple(calls))


def _refuse_weights_within(part: Fields) -> None:
    if field := next((name for name in WEIGHT_FIELDS if part.get(name) not in (None, 1)), None):
        raise unsupported(field, "on a part of a reply. Give each segment a message of its own")


def _weight(fields: Fields) -> float:
    if field := next((name for name in ("train_detail", "training_detail") if fields.get(name)), None):
        raise unsupported(field, "which masks by character. Give each segment a message of its own, with `loss`")
    if fields.get("label") is False:
        raise unsupported("label", "set to false on a reply, which marks it as one not to learn")
    weight = 0.0 if fields.get("masked") else 1.0
    for name in WEIGHT_FIELDS:
        if (factor := fields.get(name)) is not None:
            if not isinstance(factor, int | float) or not 0 <= factor < math.inf:
                raise unsupported(name, "which is neither true, false nor a number from 0 up")
            weight *= factor
    return weight


def _text_and_calls(content: Any, keeps_nulls: KeepsNulls) -> tuple[str, list[ToolCall]]:
    """LLaMA-Factory lets thinking precede the JSON, or any text if the JSON is between tags."""
    if not isinstance(content, str):
        return "", list(_calls(content, keeps_nulls))
    thinking, end, rest = content.partition("</think>") if content.lstrip().startswith("<think>") else ("", "", content)
    if "</tool_call>" not in rest or not isinstance(parsed(rest.lstrip()), str):
        return thinking + end + rest[: len(rest) - len(rest.lstrip())] * bool(end), list(_calls(rest, keeps_nulls))
    text, *pieces = _TAGGED_CALL.split(rest[: rest.rindex("</tool_call>") + len("</tool_call>")])
    if "".join(pieces[1::2]).strip() or not rest.rstrip().endswith("</tool_call>"):
        raise unsupported("function_call", "with text after a call")
    # The template puts the line break between a text and its first call.
    return thinking + end + text.rstrip("\n") * bool(text.strip()), [
        call for text in pieces[::2] for call in _calls(text, keeps_nulls)
    ]


def _calls(given: Any, keeps_nulls: KeepsNulls) -> Iterator[ToolCall]:
    for call in _listed_json(given, "tool_calls", keeps_nulls):
        call = call.get("function") or call if isinstance(call, dict) else None
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            raise unsupported("tool_calls", "with a call that has no name")
        arguments = first_filled(call, "arguments", "args", "input", "parameters", "params") or {}
        if not arguments and any(value and isinstance(value, dict) for value in call.values()):
            raise unsupported("tool_calls", "with a call whose arguments are not in `arguments`")
        arguments = _from_json(arguments, "tool_calls") if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict):
            raise unsupported("tool_calls", "with arguments that are not a JSON object")
        yield ToolCall(call["name"], arguments)


def _listed_json(given: Any, field: str, keeps_nulls: KeepsNulls) -> list[Any]:
    """From one object or a list of them, either of which may be JSON in a string."""
    if not given:
        return []
    if isinstance(given, str) or not keeps_nulls():
        given = _from_json(given, field)
    listed = given if isinstance(given, list) else [given]
    return [_from_json(entry, field) if isinstance(entry, str) else entry for entry in listed]


def _from_json(value: Any, field: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else _without_nulls(value)
    except (ValueError, RecursionError):
        raise unsupported(field, "which is not valid JSON") from None


def _without_nulls(value: Any) -> Any:
    """Parquet and `datasets` give each tool the parameters of all others, as nulls. JSON in a string keeps its own."""
    if isinstance(value, dict):
        return {name: _without_nulls(inner) for name, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def read_tools(given: Any, keeps_nulls: KeepsNulls) -> list[dict[str, Any]]:
    """In OpenAI's form, which chat templates expect."""
    tools = []
    for tool in _listed_json(given, "tools", keeps_nulls):
        function = tool.get("function") or tool if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise unsupported("tools", "with a tool that has no name")
        renamed = {"parameters" if name == "input_schema" else name: value for name, value in function.items()}
        if renamed.get("type") == "function":
            del renamed["type"]
        tools.append({"type": "function", "function": renamed})
    return tools
