"""What a recipe asks, and the chat request that says it."""

import asyncio
import base64
import functools
import io
import math
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import orjson
from PIL import Image
from pydantic import BaseModel

from jori.infra import storage
from jori.infra.concurrency import in_store
from jori.infra.escaping import as_text
from jori.infra.hashing import fingerprint
from jori.infra.models.roles import identity
from jori.schemas.models import Role

_TEMPERATURE_PER_RETRY = 0.3
_MEDIA_TYPES = {b"\xff": b"jpeg", b"\x89": b"png", b"R": b"webp"}


class Picture:
    """An image that is known by its hash. It is loaded and encoded once, and only if a request has to be sent."""

    def __init__(self, hash: str, load: Callable[[], Awaitable[bytes]]) -> None:
        self.hash, self._load, self._loading = hash, load, asyncio.Lock()
        self._url: orjson.Fragment | None = None
        self.pixels = 0  # once it is loaded

    @classmethod
    def stored(cls, path: str) -> "Picture":
        """For a file that is named by its hash."""
        return cls(re.split(r"[/.]", path)[-2], lambda: in_store(path, storage.read, path))

    @classmethod
    def of(cls, hash: str, content: bytes) -> "Picture":
        return cls(hash, lambda: asyncio.sleep(0, content))

    async def data_url(self) -> orjson.Fragment:
        async with self._loading:
            if self._url is None:
                content = await self._load()
                kind = _MEDIA_TYPES[content[:1]]
                with suppress(OSError, Image.DecompressionBombError):  # that is for the server to refuse
                    self.pixels = math.prod(Image.open(io.BytesIO(content)).size)
                self._url = orjson.Fragment(b'"data:image/%s;base64,%s"' % (kind, base64.b64encode(content)))
        return self._url


class Request(NamedTuple):
    purpose: str  # what its tokens are counted under
    parts: Sequence[str | Picture]  # pictures early, so that requests about the same ones share a prefix
    max_tokens: int
    temperature: float = 0.0
    system: str | None = None
    schema: type[BaseModel] | None = None
    sample: int = 0  # tells apart requests that are sent several times over
    prefill: str | None = None  # the start of the model's turn, for it to continue
    with_thinking: bool = False  # whether the reply is wanted with its <think> part
    start_will_do: bool = False  # whether a reply that was cut off is still of use
    must_be_unhindered: bool = False  # a reply that the server filtered or had no room for is refused, and not stored
    can_be_split: bool = False  # if it is too long, smaller ones follow, so that is no failure of the model
    attempts: int | None = None  # in place of models.attempts
    about: str | None = None  # requests about one thing share a log and a replica; by default, their pictures
    transcript: list[str] | None = None  # collects the whole text of each reply, also of those that will not do

    @property
    def pictures(self) -> list[Picture]:
        return [part for part in self.parts if isinstance(part, Picture)]

    @property
    def topic(self) -> str:
        return fingerprint(self.about or [picture.hash for picture in self.pictures] or self.parts)


def reply_key(role: Role, request: Request, attempt: int) -> str:
    """The cap on tokens is no part of it, since a reply that ended by itself is the same under any."""
    content = [[part.hash] if isinstance(part, Picture) else part for part in request.parts]
    return fingerprint(
        identity(role), content, request.system, request.prefill, _options(request, attempt), request.sample, attempt
    )


async def chat_body(role: Role, request: Request, attempt: int, key: str) -> dict[str, Any]:
    content: list[dict[str, Any]] = []
    for part in request.parts:
        if isinstance(part, Picture):
            content.append({"type": "image_url", "image_url": {"url": await part.data_url()}})
        else:
            content.append({"type": "text", "text": as_text(part)})
    messages = [{"role": "system", "content": request.system}] if request.system else []
    # Templates of text-only models may not take a list of parts.
    user = content if request.pictures else "\n".join(part["text"] for part in content)
    seed = int(key[:8], 16) >> 1  # some APIs stop at 31 bits
    turns: list[dict[str, Any]] = [*messages, {"role": "user", "content": user}]
    body = {"model": role.name, "messages": turns, "seed": seed, "max_completion_tokens": request.max_tokens}
    if request.prefill:
        turns.append({"role": "assistant", "content": as_text(request.prefill)})
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    return {
        name: value for name, value in (body | _options(request, attempt) | role.extra).items() if value is not None
    }


def white_image(size: tuple[int, int]) -> dict[str, Any]:
    """A part of a message, for trying a server."""
    Image.new("RGB", size, "white").save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _options(request: Request, attempt: int) -> dict[str, Any]:
    """A bad reply would come back the same at the same temperature."""
    warmer = min(request.temperature + _TEMPERATURE_PER_RETRY * attempt, max(request.temperature, 1.0))
    return {
        "temperature": round(warmer, 2),
        "response_format": request.schema and _response_format(request.schema),
    }


@functools.cache
def _response_format(schema: type[BaseModel]) -> dict[str, Any]:
    """Strict mode wants every property required, and none with a default."""
    described = schema.model_json_schema()
    for definition in (described, *described.get("$defs", {}).values()):
        properties = {
            name: {word: value for word, value in field.items() if word not in ("title", "default")}
            for name, field in definition["properties"].items()
        }
        definition.update(properties=properties, required=list(properties), additionalProperties=False)
    return {"type": "json_schema", "json_schema": {"name": schema.__name__, "schema": described, "strict": True}}
