"""Masks a record as a whole, in one scan: a value found in its text or in any field goes from all of them."""

import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from jori.schemas.recipe import PiiTokens
from jori.tasks.data.pii.labels import FieldName, field_name
from jori.tasks.data.pii.mask import Tokens, find_spans, mask, mask_together
from jori.tasks.data.pii.references import MaskedValues, Reference, mask_reference
from jori.tasks.data.readers.jsonl import parse_json
from jori.tasks.data.readers.records import BadRow
from jori.tasks.data.text.normal import nfc

# Takes a label, which is None for a reference, and a text. Returns the masked text, or None if it stays.
Replace = Callable[[str | None, str], str | None]

_SHORTEST_NUMBER = 10**5
_MAX_JSON_IN_JSON = 8
_JSON_START = re.compile(r'\s*[{\["]')
_JSON_TOKEN = re.compile(r'("(?:[^"\\]++|\\.)*+")(\s*:)?|-?\d[\d.eE+-]*|[{}\[\]]', re.DOTALL)
_URL_OR_PATH = re.compile(r"(?:(?:https?|s3|gs|az|hf)://|/).*|[^\s@:]*\.[A-Za-z]\w{1,4}")
# People sign up with their mobile number as their name.
_LOGIN_KEY = re.compile(r"(?:kakao|user|login|member|author|writer|customer|sender|seller|buyer) ?id$|아이디$")
_MOBILE = re.compile(r"010[1-9]\d{7}")
# Stored as a number, a Korean phone has lost its leading zero.
_PHONE_WITHOUT_ZERO = re.compile(r"(?:1[016789]|2|[3-6][1-5]|[78]0|50\d)\d{7,8}")


def replaced(value: Any, name: FieldName, replace: Replace, depth: int = 0) -> Any:
    """The value in JSON's types. `replace` is called in the same order whatever it returns."""
    if isinstance(value, dict):
        result: dict[str, Any] = {}
        for key, inner in value.items():
            shown = _replaced_key(str(key), replace)
            unique = f"{shown} {len(result)}" if shown in result else shown
            result[unique] = replaced(inner, field_name(name, str(key)), replace, depth)
        return result
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str):  # an entry of a Parquet map
        return [_replaced_key(value[0], replace), replaced(value[1], field_name(name, value[0]), replace, depth)]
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
    masked = replace(name.label(text), text)
    return text if masked is None else masked


def _replaced_key(key: str, replace: Replace) -> str:
    masked = replace("", key)
    return key if masked is None else masked


def _replaced_digits(digits: str, name: FieldName, replace: Replace, original: Any) -> Any:
    if _MOBILE.fullmatch(digits) and _LOGIN_KEY.search(name.words):
        name = FieldName(kind="phone")
    if name.kind == "phone" and _PHONE_WITHOUT_ZERO.fullmatch(digits):
        digits = f"0{digits}"
    elif name.kind in ("resident", "foreigner") and len(digits) >= 10:
        digits = digits.zfill(13)
    masked = replace(name.label(digits.lstrip("-")), digits)
    return original if masked is None else masked


def _replaced_json(text: str, name: FieldName, replace: Replace, depth: int) -> str:
    """Rewrites valid JSON token by token, so that its spacing, NaN, long numbers and repeated keys survive."""
    outer: list[FieldName] = []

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
            name = field_name(outer[-1], value)
        masked = _replaced_key(value, replace) if colon else replaced(value, name, replace, depth)
        return token[0] if masked == value else json.dumps(masked, ensure_ascii=False) + colon

    return _JSON_TOKEN.sub(rewritten, text)


EXCERPT_CHARS = 300
_WINDOW_CHARS = 1000
DEFAULT_TOKENS = PiiTokens().model_dump()
# Whatever could be a value, once the rest of the record has given it away.
_SUSPECT = re.compile(
    r"[@＠]|\d([\W_]{0,3}\d){5}|\d\.\d+\.\d+\.\d|[동층호길로리읍면가산하],?\s?\d|[공영일이삼사오육칠팔구]{3}"
    r"|\d[A-Za-z]\d{4}|&#?\w+;|%[0-9A-Fa-f]{2}|\\[uxnrt]"
)


def mask_record(texts: Sequence[str], fields: Any, tokens: Tokens) -> tuple[list[bytes], Any]:
    """`texts` are the NFC texts between images. `fields` is its metadata, nested in any way."""
    # One line break stands for an image, so that a label reaches the number after it.
    cores = [text.strip() for text in texts]
    pieces = [(b"\n", core.encode()) for core in cores]
    references: list[str] = []

    def collect(label: str | None, text: str) -> None:
        if label is None:
            references.append(text)
        else:
            pieces.append((f"\n\n{label}".encode(), nfc(text).encode()))

    plain = replaced(fields, FieldName(), collect)
    masked, found = mask_together(pieces, tokens)
    known = MaskedValues.of(found)
    masked_references = [mask_reference(reference, tokens, known) for reference in references]
    if found or masked_references != references:
        pairs = zip(pieces[len(texts) :], masked[len(texts) :], strict=True)
        new_values = (None if after == before else after.decode() for (_, before), after in pairs)
        new_references = iter(masked_references)
        plain = replaced(fields, FieldName(), lambda label, _: next(new_references if label is None else new_values))
    return list(map(_with_margins, texts, cores, masked)), plain


def _with_margins(text: str, core: str, masked: bytes) -> bytes:
    if len(core) == len(text):
        return masked
    start = len(text) - len(text.lstrip())
    return text[:start].encode() + masked + text[start + len(core) :].encode()


def excerpt(texts: Sequence[str], fields: Sequence[Any] | None, tokens: Tokens) -> str:
    """Masks before it cuts, since half a number is no longer recognised."""
    head = "\n\n".join([text[:_WINDOW_CHARS] for text in texts])[:_WINDOW_CHARS]
    if len(texts) == 1 and len(head) < _WINDOW_CHARS and not any(fields or ()):  # the head is the whole record
        needs_masking = bool(find_spans(b"\n" + head.strip().encode()))
    else:  # if nothing up here could be a value, the rest of the record cannot matter
        needs_masking = bool(_SUSPECT.search(head, 0, 2 * EXCERPT_CHARS) or mask(head.encode(), tokens)[1])
    if needs_masking:
        head = b"\n\n".join(mask_record(texts, fields, tokens)[0]).decode()
    return head if len(head) <= EXCERPT_CHARS else head[:EXCERPT_CHARS] + "…"


def default_excerpt(texts: Sequence[str]) -> str:
    """For the flows that mask nothing else, and so have no tokens of their own."""
    return excerpt(texts, None, DEFAULT_TOKENS)
