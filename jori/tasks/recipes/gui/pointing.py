"""Asks the verifiers where an instruction points, a screenshot at a time."""

import asyncio
from collections import Counter
from functools import partial

from jori.infra import storage
from jori.infra.concurrency import together
from jori.infra.hashing import fingerprint
from jori.infra.models.client import COUNTED, Bill, Client
from jori.infra.models.requests import Picture
from jori.infra.models.service import BadReply
from jori.tasks.data.coordinates.conventions import Point
from jori.tasks.data.coordinates.profiles import point_request, read_point
from jori.tasks.recipes.gui.memory import Known, Pointed
from jori.tasks.recipes.gui.screens import Question, Screen
from jori.tasks.recipes.gui.screenshot import Seen, examine
from jori.tasks.recipes.gui.setup import Setup

Frames = dict[tuple[int, int], bytes]


def _open(path: str, profiles: list, least: tuple[float, float]) -> tuple[Seen, Frames]:
    return examine(storage.read(path), profiles, least)


class Viewing:
    """One decoding gives a screenshot's statistics and both verifiers' frames. Stored replies need none."""

    def __init__(self, client: Client, setup: Setup, screen: Screen) -> None:
        self.client, self.setup, self.screen = client, setup, screen
        self.frames: Frames | None = None
        self._opening = asyncio.Lock()
        self._pictures: dict[tuple[int, int], Picture] = {}

    async def _decode(self) -> Frames:
        screen, limits = self.screen, self.setup.settings.screenshot
        async with self._opening:
            if self.frames is None:
                checked = not all(question.unchecked for question in screen.questions)
                profiles = [self.setup.profiles[name] for name in self.setup.live if checked]
                least = limits.min_std or 0, limits.min_entropy or 0
                seen, self.frames = await self.client.compute(_open, screen.path, profiles, least)
                screen.known = screen.known or Known(screen.bucket, seen, {})
        return self.frames

    async def _frame(self, size: tuple[int, int]) -> bytes:
        if size not in (frames := await self._decode()):
            raise OSError(f"{self.screen.path} changed during the run. Run the flow again.")
        return frames[size]

    async def is_sound(self) -> bool:
        if self.screen.known is None:
            await self._decode()
        return self.screen.flaw(self.setup) is None

    async def point(self, question: Question, verifier: str) -> Point:
        setup, screen, profile = self.setup, self.screen, self.setup.profiles[verifier]
        if screen.point(setup, question, verifier) is None and screen.known and profile:
            frame = screen.frame(setup, verifier)
            if frame not in self._pictures:
                self._pictures[frame] = Picture(fingerprint(screen.seen.hash, frame), partial(self._frame, frame))
            request = point_request(profile, setup.prompts, self._pictures[frame], frame, question.instruction)
            bill: Bill = Counter()
            point = problem = None
            try:
                point = await self.client.ask(bill, verifier, request, lambda reply: read_point(profile, reply, frame))
            except BadReply as bad:
                problem = None if bad.said else bad.reason
            calls, read, written = (bill[f"{verifier}/{request.purpose}/{what}"] for what in COUNTED)
            pointed = Pointed(list(point or ()), calls, read, written, problem)
            screen.known.points[question.asked_of(setup, verifier)] = pointed
        return screen.point(setup, question, verifier)

    async def ask_all(self) -> None:
        async def ask(question: Question) -> None:
            while verifiers := self.screen.to_ask(self.setup, question):
                await together(self.point(question, verifier) for verifier in verifiers)

        if await self.is_sound():
            await together(map(ask, self.screen.questions))
        self._pictures.clear()  # they refer back to this, which would leave the frames to the cycle collector
