"""Masking for what surrounds a text: excerpts of it, and the fields carried beside it."""

import functools
import math
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import orjson

from jori.tasks.pii.mask import mask

EXCERPT_CHARS = 300
_WINDOW_CHARS = 1000
_SUSPECT = re.compile(r"[@＠]|\d(\W{0,3}\d){5}|\d\.\d+\.\d+\.\d|[동층호길로] ?\d|[공영일이삼사오육칠팔구]{3}")
_SHORTEST_NUMBER = 10**6
_PHONE_NAME = re.compile("phone|mobile|tel|fax|contact|전화|휴대|연락|핸드폰", re.IGNORECASE)
_REFERENCE_NAME = re.compile("(url|uri|src|path|filename)s?$", re.IGNORECASE)


def mask_text(text: str, tokens: Mapping[str, str]) -> str:
    return mask(unicodedata.normalize("NFC", text).encode(), tokens)[0].decode()


def excerpt(text: str, tokens: Mapping[str, str]) -> str:
    """Masks before it cuts, since half a number is no longer recognised."""
    masked = mask_text(text[:_WINDOW_CHARS], tokens)
    # A label further on can give away a number or an address up here; short of that, the rest cannot matter.
    if len(text) > _WINDOW_CHARS and (len(masked) < 2 * EXCERPT_CHARS or _SUSPECT.search(masked[: 2 * EXCERPT_CHARS])):
        masked = mask_text(text, tokens)
    return masked if len(masked) <= EXCERPT_CHARS else masked[:EXCERPT_CHARS] + "…"


def masked_json(value: Any, tokens: Mapping[str, str]) -> bytes | None:
    return orjson.dumps(_masked(value, "", tokens)) if value else None


def _masked(value: Any, name: str, tokens: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        result: dict[str, Any] = {}
        for key, inner in value.items():
            shown = _masked_name(str(key), tuple(tokens.items()))
            result[f"{shown} {len(result)}" if shown in result else shown] = _masked(inner, str(key), tokens)
        return result
    if isinstance(value, list | tuple):
        return [_masked(inner, name, tokens) for inner in value]
    if isinstance(value, bytes):
        return f"[{len(value)} bytes]"  # they cannot be searched, so they cannot be kept
    if value is None or isinstance(value, bool) or (isinstance(value, int | float) and abs(value) < _SHORTEST_NUMBER):
        return value
    if isinstance(value, int | float):
        return _masked_number(value, name, tokens)
    text = value.isoformat() if hasattr(value, "isoformat") else str(value)
    if _is_reference(name, text):
        return text
    if text.startswith(("{", "[")) and "\\" in text:  # escapes in JSON inside a string would hide its values
        with suppress(orjson.JSONDecodeError, RecursionError):
            return orjson.dumps(_masked(orjson.loads(text), name, tokens)).decode()
    return _mask_labelled(text, name, tokens)


@functools.lru_cache(4096)
def _masked_name(name: str, tokens: tuple[tuple[str, str], ...]) -> str:
    return mask_text(name, dict(tokens))


def _mask_labelled(text: str, name: str, tokens: Mapping[str, str]) -> str:
    """A field's name is its value's label: it tells an account number from any other number."""
    label = _masked_name(name.replace("_", " "), tuple(tokens.items())) + ": "
    masked = mask_text(label + text, tokens)
    return masked.removeprefix(label) if masked.startswith(label) else mask_text(text, tokens)


def _masked_number(value: float, name: str, tokens: Mapping[str, str]) -> Any:
    if not math.isfinite(value) or value != int(value):
        return value
    digits = str(int(value))
    # Stored as a number, a phone has lost its leading zero. Without a label it is just as likely a time or a size.
    spellings = (digits, f"0{digits}") if _PHONE_NAME.search(name) else (digits,)
    masked = ((spelling, _mask_labelled(spelling, name, tokens)) for spelling in spellings)
    return next((after for before, after in masked if after != before), value)


def _is_reference(name: str, text: str) -> bool:
    return bool(_REFERENCE_NAME.search(name)) and text.startswith(("http://", "https://", "s3://", "/"))
