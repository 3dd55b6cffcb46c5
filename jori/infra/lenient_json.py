"""JSON as programs really write it."""

import json
from typing import Any

import orjson


def exact_integer(digits: str) -> int | str:
    """JSON writers stop at 64 bits, so a longer integer is kept as its digits."""
    return number if len(digits) <= 20 and -(2**63) <= (number := int(digits)) < 2**64 else digits


def parse_leniently(content: bytes) -> Any:
    """Python's own encoder writes NaN and unpaired surrogates, which become null and U+FFFD."""
    value = json.loads(content.decode(), strict=False, parse_int=exact_integer, parse_constant=lambda _: None)
    return orjson.loads(without_surrogates(json.dumps(value, ensure_ascii=False)))


def without_surrogates(text: str) -> str:
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
