"""Stable names for content, settings and the code itself."""

import functools
from pathlib import Path
from typing import Any

import orjson
import xxhash
from pydantic import BaseModel


def _plain(value: Any) -> Any:
    return value.model_dump(mode="json") if isinstance(value, BaseModel) else list(value)


def fingerprint(*values: Any) -> str:
    return xxhash.xxh3_128_hexdigest(orjson.dumps(values, default=_plain, option=orjson.OPT_SORT_KEYS))


@functools.cache
def code_version() -> str:
    """Changes with any source file, so that no cached result outlives the code that made it."""
    package = Path(__file__).parents[1]
    files = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".jinja", ".ftz"))
    return fingerprint([xxhash.xxh3_128_hexdigest(path.read_bytes()) for path in files])
