"""What a plugin's code is given and returns: samples, their images, the models that it may ask, and results."""

import asyncio
import io
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, overload

from pydantic import BaseModel

from jori.infra import storage
from jori.infra.errors import UserError
from jori.schemas.conversations import IMAGE_MARK

if TYPE_CHECKING:
    from PIL.Image import Image

    from jori.infra.models.client import Client
    from jori.infra.models.requests import Picture

Schema = TypeVar("Schema", bound=BaseModel)
Function = TypeVar("Function", bound=Callable[..., Any])


class Reject(Exception):
    """Raise it in a recipe's `parse` or `process` to send the record to `rejected`, with this reason."""

    def __init__(self, reason: str, detail: str | None = None) -> None:
        if not isinstance(reason, str) or not reason:
            raise TypeError(f"the reason of a jori.Reject is a short name, such as 'no_image', not {reason!r}")
        self.reason, self.detail = reason, None if detail is None else str(detail)
        super().__init__(self.reason, self.detail)


class Images(Sequence["Image"]):
    """A sample's images. Each is read and decoded, upright and in RGB, whenever it is taken out; `len` opens none."""

    def __init__(self, paths: Sequence[str] = (), hashes: Sequence[str] = ()) -> None:
        self.paths, self.hashes = paths, hashes

    def __len__(self) -> int:
        return len(self.paths)

    @overload
    def __getitem__(self, index: int) -> "Image": ...

    @overload
    def __getitem__(self, index: slice) -> "Images": ...

    def __getitem__(self, index: int | slice) -> "Image | Images":
        if isinstance(index, slice):
            return Images(self.paths[index], self.hashes[index])
        from jori.tasks.data.images.load import load_image

        return _decoded(load_image, self.paths[index])

    def reduced(self, index: int, shorter_side: int) -> "Image":
        """For a model that takes small images: a JPEG is decoded at a fraction of its size, but no less than this."""
        from jori.tasks.data.images.load import load_image

        return _decoded(partial(load_image, shorter_side=shorter_side), self.paths[index])

    def __repr__(self) -> str:
        return f"Images({list(self.paths)})"


def read_jpeg(path: str, longest_side: int) -> bytes:
    from jori.tasks.data.images.load import thumbnail

    return _decoded(partial(thumbnail, side=longest_side), path)


def _decoded(decode: Callable[[bytes], Any], path: str) -> Any:
    """The check of a file's structure does not find every flaw."""
    content = storage.read(path)
    try:
        return decode(content)
    except MemoryError:
        raise
    except Exception:  # Pillow's plugins raise a dozen unrelated types on bad data.
        raise Reject("broken_image", "One of its images cannot be decoded.") from None


@dataclass(frozen=True, slots=True)
class Sample:
    """One record, whatever layout it was read from."""

    id: str
    text: str = ""
    """A document's text, or the turns of a conversation without their image marks."""
    messages: list[dict[str, Any]] = field(default_factory=list)
    """A conversation's turns, each with `role` and `content`. A document has none."""
    images: Images = field(default_factory=Images)
    url: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    """Its other fields."""


def text_of_messages(messages: Sequence[Mapping[str, Any]]) -> str:
    return "\n\n".join(message["content"].replace(IMAGE_MARK, "").strip() for message in messages)


def messages_of_row(row: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Of a row of `kept`. A preference pair gives its prompt and its chosen reply."""
    return [*row.get("messages", ()), *row.get("chosen", ())]


def text_of_row(row: Mapping[str, Any]) -> str:
    return "\n\n".join(filter(None, row["texts"])) if "texts" in row else text_of_messages(messages_of_row(row))


@dataclass(frozen=True)
class Result:
    """What a recipe's `process` makes of a sample. The row keeps the sample's id, images, URL and metadata."""

    messages: Sequence[Mapping[str, Any]] | None = None
    """The conversation to train on; None keeps the sample's. Images without an `<image>` mark open the first turn."""
    signals: Mapping[str, float | None] = field(default_factory=dict)
    """The values that the recipe's rules judge."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """Added to the sample's."""

    def __post_init__(self) -> None:
        if self.messages is not None and not isinstance(self.messages, list | tuple):
            raise TypeError(f"the messages of a jori.Result are a list of turns, not {type(self.messages).__name__}")
        for name in ("signals", "metadata"):
            if not isinstance(value := getattr(self, name), Mapping):
                raise TypeError(f"the {name} of a jori.Result are a dict, not {type(value).__name__}")
            object.__setattr__(self, name, dict(value))


class Models:
    """The models that a step may ask about one sample. Every reply is stored, and is not paid for again."""

    def __init__(self, client: "Client", roles: Sequence[str], purpose: str) -> None:
        self._client, self._roles, self._purpose = client, roles, purpose
        self.bill: Counter[str] = Counter()

    @overload
    async def ask(
        self,
        prompt: str,
        images: Sequence["Image"] = (),
        *,
        schema: None = None,
        role: str | None = None,
        system: str | None = None,
        max_tokens: int = 1024,
        temperature: float = 0.0,
        seed: int = 0,
        longest_side: int = 1024,
    ) -> str: ...

    @overload
    async def ask(
        self,
        prompt: str,
        images: Sequence["Image"] = (),
        *,
        schema: type[Schema],
        role: str | None = None,
        system: str | None = None,
        max_tokens: int = 1024,
        temperature: float = 0.0,
        seed: int = 0,
        longest_side: int = 1024,
    ) -> Schema: ...

    async def ask(
        self,
        prompt: str,
        images: Sequence["Image"] = (),
        *,
        schema: type[BaseModel] | None = None,
        role: str | None = None,
        system: str | None = None,
        max_tokens: int = 1024,
        temperature: float = 0.0,
        seed: int = 0,
        longest_side: int = 1024,
    ) -> Any:
        """Returns the reply's text, or with `schema` an instance of that pydantic class.

        `role` is the step's first unless given. Another `seed` gives another reply to the same request. A reply that
        is empty, cut off, looping or off schema is asked for again, and in the end the sample is rejected.
        """
        from jori.infra.models.requests import Request

        role = role or next(iter(self._roles), "")
        if role not in self._roles:
            raise UserError(f"{self._purpose} asks the role {role!r}, but declares {list(self._roles) or 'none'}.")
        parts: list[str | Picture] = [*await self._pictures(images, longest_side), prompt]
        request = Request(self._purpose, parts, max_tokens, temperature, system, sample=seed)
        if schema:
            return await self._client.ask_for(self.bill, role, request, schema)
        return await self._client.ask(self.bill, role, request, _not_empty)

    async def compute(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Has a worker call a function. Slow code in an async step would hold up every other request."""
        return await self._client.compute(function, *arguments)

    async def _pictures(self, images: Sequence["Image"], longest_side: int) -> list["Picture"]:
        from jori.infra.models.requests import Picture
        from jori.tasks.data.image_hashes import content_hash

        if isinstance(images, Images):  # which workers decode, and only if a request has to be sent
            return [
                Picture(f"{hash}-{longest_side}", partial(self.compute, read_jpeg, path, longest_side))
                for path, hash in zip(images.paths, images.hashes, strict=True)
            ]
        if not isinstance(images, Iterable):
            raise TypeError("models.ask takes a list of images, such as sample.images[:1]")
        contents = [await asyncio.to_thread(_as_jpeg, image, longest_side) for image in images]
        return [Picture.of(content_hash(content), content) for content in contents]


def _as_jpeg(image: "Image", longest_side: int) -> bytes:
    image = image.convert("RGB")
    image.thumbnail((longest_side, longest_side))
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def _not_empty(text: str) -> str:
    from jori.infra.models.service import BadReply

    if not text:
        raise BadReply("empty_reply", "The reply is empty.")
    return text


class SignalSpec(NamedTuple):
    min: float | None
    max: float | None
    batch: int | None
    role: str
    revision: str | int | None
    gpu: bool


@overload
def signal(function: Function, /) -> Function: ...


@overload
def signal(
    *,
    min: float | None = None,
    max: float | None = None,
    batch: int | None = None,
    role: str = "judge",
    revision: str | int | None = None,
    gpu: bool = False,
) -> Callable[[Function], Function]: ...


def signal(
    function: Any = None,
    /,
    *,
    min: float | None = None,
    max: float | None = None,
    batch: int | None = None,
    role: str = "judge",
    revision: str | int | None = None,
    gpu: bool = False,
) -> Any:
    """Marks a function of a `Sample` as a signal: a number that is stored per kept row, and rejects it out of bounds.

    `min` and `max` are the defaults of the settings `signals.NAME.min` and `.max`. With `batch`, it takes a list of up
    to that many samples and returns as many numbers. A class is made once per worker, and its instance is called.
    With `gpu`, it runs in a few actors, which each see one GPU if the cluster has any. An async function takes `Models`
    as a second argument, and asks the model `role`. Values are computed again when the function's source changes;
    change `revision` when something else does, such as a model's weights.
    """

    if function is not None and not callable(function):
        raise TypeError(f"jori.signal takes its bounds by name, as in max={function!r}")
    if not all(bound is None or (isinstance(bound, Real) and not math.isnan(bound)) for bound in (min, max)):
        raise TypeError("min and max are numbers, or None")
    if batch is not None and (type(batch) is not int or batch < 1):
        raise TypeError("batch is a number of samples, at least 1")

    def mark(marked: Any) -> Any:
        marked.jori_signal = SignalSpec(min, max, batch, role, revision, gpu)
        return marked

    return mark if function is None else mark(function)
