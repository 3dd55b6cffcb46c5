"""Notices from `usage` that a server has read only part of a request, as Ollama does with one that is too long.

What an image costs depends on the model, so no count can be judged alone. But a request that was read whole counts
more tokens with a few words before it, and another number without its first image.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from jori.infra.models.dialect import Body
from jori.infra.models.requests import white_image
from jori.infra.progress import console

SHORT_PROMPT = "Reply with the word yes and nothing else, since this only tries how the server counts tokens."
_PADDING = "Here is a request.\n"
_PROBE_TOKENS = 16  # the least that every API takes
_SHAPING = ("response_format", "continue_final_message", "add_generation_prompt")
Count = Callable[[Body], Awaitable[int | None]]  # a request's prompt tokens, or None if it is refused


class Size(NamedTuple):
    images: int = 0
    pixels: int = 0
    text_bytes: int = 0
    tokens: int = 0


class TruncationCheck:
    """Until a server has cut a request short, it tries only those that are larger than any that was read whole."""

    def __init__(self, name: str, count_small: Count, count: Count) -> None:
        self._name, self._count_small, self._count = name, count_small, count
        self._whole: list[Size] = []
        self._truncates = False
        self._counts_text: bool | None = None
        self._counts_images: bool | None = None
        self._trying = asyncio.Lock()

    async def is_whole(self, body: Body, size: Size) -> bool:
        if not self._truncates:
            if self._is_trusted(size):
                return True
            async with self._trying:
                if not self._truncates:
                    return self._is_trusted(size) or await self._try(body, size)
        return await self._try(body, size)

    def _is_trusted(self, size: Size) -> bool:
        return self._counts_text is False or any(_fits(size, whole) for whole in self._whole)

    async def _try(self, body: Body, size: Size) -> bool:
        await self._calibrate(body, size)
        if not self._counts_text:
            return True
        content = next(message["content"] for message in body["messages"] if message["role"] == "user")
        padded = await self._count(_probe(body, _PADDING + content if isinstance(content, str) else _padded(content)))
        is_whole = padded is None or padded > size.tokens
        if is_whole and size.images and self._counts_images:
            first = next(index for index, part in enumerate(content) if "image_url" in part)
            # Fewer images may count more, where a model shares a budget among them.
            is_whole = await self._count(_probe(body, content[:first] + content[first + 1 :])) != size.tokens
        if is_whole:
            self._whole = [*(whole for whole in self._whole if not _fits(whole, size)), size]
        self._truncates |= not is_whole
        return is_whole

    async def _calibrate(self, body: Body, size: Size) -> None:
        async def count(content: Any) -> int:
            plain = {name: value for name, value in body.items() if name not in _SHAPING}
            return await self._count_small(_probe(plain | {"messages": [{"role": "user"}]}, content)) or 0

        if self._counts_text is None:
            # The second shares most of the first, so a server that leaves cached tokens out does not pass.
            self._counts_text = 0 < await count(SHORT_PROMPT) < await count(f"{SHORT_PROMPT} Thank you.")
        if self._counts_text and size.images and self._counts_images is None:
            text = {"type": "text", "text": SHORT_PROMPT}
            self._counts_images = await count([white_image((64, 64)), text]) != await count([text])
            if not self._counts_images:
                console.print(f"The {self._name}'s server counts no tokens for an image. Check that it reads images.")


def _fits(size: Size, other: Size) -> bool:
    return all(own <= others for own, others in zip(size, other, strict=True))


def _padded(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"type": "text", "text": _PADDING}, *parts]


def _probe(body: Body, content: Any) -> Body:
    """The request with other content from the user, and a short reply."""
    messages = [
        message | {"content": content} if message["role"] == "user" else message for message in body["messages"]
    ]
    caps = {name: _PROBE_TOKENS for name in ("max_completion_tokens", "max_tokens") if name in body}
    return body | caps | {"messages": messages}
