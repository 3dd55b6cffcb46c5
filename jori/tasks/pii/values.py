"""Walks carried fields, and offers every key, string and long number in them for replacement."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from jori.tasks.pii.names import Name, name_under
from jori.tasks.pii.references import Reference
from jori.tasks.readers.jsonl import parse_json
from jori.tasks.readers.records import BadRow

# Takes a label, which is None for a reference, and a text. Returns the masked text, or None if it stays.
Replace = Callable[[str | None, str], str | None]

_SHORTEST_NUMBER = 10**5
_MAX_JSON_IN_JSON = 8
_JSON_START = re.compile(r'\s*[{\["]')
_JSON_TOKEN = re.compile(r'("(?:[^"\\]++|\\.)*+")(\s*:)?|-?\d[\d.eE+-]*|[{}\[\]]', re.DOTALL)
_URL_OR_PATH = re.compile(r"(?:https?://|s3://|/).*|[^\s@:]*\.[A-Za-z]\w{1,4}")
# People sign up with their mobile number as their name.
_LOGIN_KEY = re.compile(r"(?:kakao|user|login|member|author|writer|customer|sender|seller|buyer) ?id$|아이디$")
_MOBILE = re.compile(r"010[1-9]\d{7}")
# Stored as a number, a Korean phone has lost its leading zero.
_PHONE_WITHOUT_ZERO = re.compile(r"(?:1[016789]|2|[3-6][1-5]|[78]0|50\d)\d{7,8}")


def replaced(value: Any, name: Name, replace: Replace, depth: int = 0) -> Any:
    """The value in JSON's types. `replace` is called in the same order whatever it returns."""
    if isinstance(value, dict):
        result: dict[str, Any] = {}
        for key, inner in value.items():
            shown = _replaced_key(str(key), replace)
            unique = f"{shown} {len(result)}" if shown in result else shown
            result[unique] = replaced(inner, name_under(name, str(key)), replace, depth)
        return result
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str):  # an entry of a Parquet map
        return [_replaced_key(value[0], replace), replaced(value[1], name_under(name, value[0]), replace, depth)]
    if isinstance(value, list | tuple):
        return [replaced(inner, name, replace, depth) for inner in value]
    if isinstance(value, bytes):
        return f"[{len(value)} bytes]"  # they cannot be searched, so they cannot be kept
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float):
        if abs(value) < _SHORTEST_NUMBER or not math.isfinite(value) or value != int(value):
            return value
        return _replaced_digits(str(int(value)), name, replace, value)
    text = value.isoformat() if hasattr(value, "isoformat") else str(value)
    if isinstance(value, Reference) or (name.is_reference and _URL_OR_PATH.fullmatch(text)):
        masked = replace(None, text)
        return text if masked is None else masked
    if text.isdigit():
        return _replaced_digits(text, name, replace, text)
    if depth < _MAX_JSON_IN_JSON and _JSON_START.match(text) and not isinstance(parse_json(text.encode()), BadRow):
        return _replaced_json(text, name, replace, depth + 1)
    masked = replace(name.label(is_number=False), text)
    return text if masked is None else masked


def _replaced_key(key: str, replace: Replace) -> str:
    masked = replace("", key)
    return key if masked is None else masked


def _replaced_digits(digits: str, name: Name, replace: Replace, original: Any) -> Any:
    if _MOBILE.fullmatch(digits) and _LOGIN_KEY.search(name.words):
        name = Name(kind="phone")
    if name.kind == "phone" and _PHONE_WITHOUT_ZERO.fullmatch(digits):
        digits = f"0{digits}"
    elif name.kind in ("resident", "foreigner") and len(digits) >= 10:
        digits = digits.zfill(13)
    masked = replace(name.label(is_number=True), digits)
    return original if masked is None else masked


def _replaced_json(text: str, name: Name, replace: Replace, depth: int) -> str:
    """Rewrites valid JSON token by token, so that its spacing, NaN, long numbers and repeated keys survive."""
    outer: list[Name] = []

    def rewritten(token: re.Match[str]) -> str:
        nonlocal name
        written, colon = token[1] or token[0], token[2] or ""
        if written in ("{", "["):
            outer.append(name)
            return written
        if written in ("}", "]"):
            name = outer.pop()
            return written
        value = parse_json(written.encode())
        if isinstance(value, BadRow):
            return token[0]
        if colon:
            name = name_under(outer[-1], value)
        masked = _replaced_key(value, replace) if colon else replaced(value, name, replace, depth)
        return token[0] if masked == value else json.dumps(masked, ensure_ascii=False) + colon

    return _JSON_TOKEN.sub(rewritten, text)
