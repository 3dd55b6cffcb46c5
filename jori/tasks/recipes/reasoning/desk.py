"""The models at work on one image."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import orjson
from pydantic import BaseModel

from jori.infra.hashing import fingerprint
from jori.infra.models.client import Client
from jori.infra.models.requests import Picture, Request
from jori.tasks.data.prompts import fill
from jori.tasks.recipes.reasoning.objects import worded
from jori.tasks.recipes.reasoning.records import Study
from jori.tasks.recipes.reasoning.setup import Setup

Schema = TypeVar("Schema", bound=BaseModel)
DETECTOR = "jori.infra.models.detector:Detector"
EMBEDDER = "jori.infra.models.embedder:Embedder"
WRITING_TEMPERATURE = 0.7


class Desk(NamedTuple):
    client: Client
    setup: Setup
    study: Study
    picture: Picture
    is_measured: bool

    def rng(self, *purpose: Any) -> random.Random:
        """By the image's content, so that no renaming changes a request."""
        return random.Random(fingerprint(self.setup.settings.seed, self.study.hash, purpose))

    def prompt(self, name: str, **values: str) -> str:
        scene = {"caption": self.study.caption or "", "objects": worded(self.study.objects)}
        return fill(self.setup.prompts, name, self.study.language, **scene, **values)

    def request(self, purpose: str, parts: Sequence[str | Picture], max_tokens: int, temperature: float = 0) -> Request:
        return Request(purpose, parts, max_tokens, temperature, about=self.study.hash)

    async def write(
        self, purpose: str, prompt: str, schema: type[Schema], temperature: float = WRITING_TEMPERATURE
    ) -> Schema:
        request = self.request(purpose, [prompt], self.setup.settings.questions.max_tokens, temperature)
        return await self.client.ask_for(self.study.bill, "writer", request, schema)

    async def similarities(self, texts: list[str]) -> list[list[float]]:
        embedder = self.setup.settings.embedder
        model = EMBEDDER, embedder.name, embedder.revision
        return await self._stored(model, embedder.actors, texts, "similarities", texts)

    async def detect(self, jpeg: bytes) -> list[dict[str, Any]]:
        detector = self.setup.settings.detector
        model = DETECTOR, detector.name, detector.revision, tuple(detector.labels)
        return await self._stored(model, detector.actors, self.picture.hash, "detect", jpeg)

    async def _stored(self, model: tuple[Any, ...], actors: int, about: Any, method: str, argument: Any) -> Any:
        """Kept like a reply: floats that differed on another machine would change the requests that follow."""

        async def compute() -> str:
            return orjson.dumps(await (await self.client.local(actors, *model)).call(method, argument)).decode()

        return orjson.loads(await self.client.stored(str(self.study.hash), fingerprint(model, about), compute))
