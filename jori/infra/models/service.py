"""Gets one role's requests answered, and tells a server's faults from a request's."""

import asyncio
import base64
import io
import itertools
import random
import re
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any

import orjson
from PIL import Image

from jori.infra.errors import RunError, UserError
from jori.infra.gates import together
from jori.infra.models.replicas import SECONDS_TO_CONNECT, UNREACHABLE, Answer, HttpReplica, Replica
from jori.infra.models.replies import Reply
from jori.infra.progress import console
from jori.schemas.models import Role

_TOO_LONG = re.compile(
    r"context.(length|window|size)|maximum model length|cannot be greater than|too (long|large)", re.I
)
_OF_THE_REQUEST = (400, 413, 422)
_FIRST_WAIT, _LONGEST_WAIT, _LONGEST_RETRY_AFTER = 0.25, 8, 300
_ROUNDS_TO_BLAME = 3
_BUSIER_BY = 4  # requests; beyond that, sharing a prefix is not worth the queue


class BadReply(Exception):
    """Costs only the record that was asked about."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail


class Service:
    def __init__(
        self, name: str, role: Role, replicas: Sequence[Replica], limits: Sequence[asyncio.Semaphore], patience: float
    ) -> None:
        self.name, self.role, self.replicas, self.limits, self.patience = name, role, replicas, limits, patience
        self.calls = 0
        self._down_since: float | None = None
        self._sound_shapes: set[bytes] = set()
        self._trying_shape = asyncio.Lock()

    async def check(self) -> None:
        """Say within seconds which of the URL, the key and the model's name is wrong."""
        await together(self._check(replica) for replica in self.replicas if isinstance(replica, HttpReplica))

    async def _check(self, replica: HttpReplica) -> None:
        answer = await replica.list_models()
        listed = answer.content.get("data") if isinstance(answer.content, dict) else None
        served = [str(model.get("id")) for model in listed or () if isinstance(model, dict)]
        if answer.status == 200 and self.role.name in served:
            return
        # Not every API lists its models, or all their names; a busy one is left to the run's patience.
        if answer.status not in (UNREACHABLE, 401):
            hello = {"model": self.role.name, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
            try:
                answer = await asyncio.wait_for(replica.chat(orjson.dumps(hello)), SECONDS_TO_CONNECT)
            except TimeoutError:
                return
            of_the_model = answer.status == 400 and (served or re.search("model", answer.message, re.I))
            if _reply(answer) or (answer.status in (400, 422, 429) and not of_the_model) or answer.status >= 500:
                return
        raise UserError(self._fault(replica, answer, served))

    def _fault(self, replica: Replica, answer: Answer, served: Sequence[str] = ()) -> str:
        server, said = f"The {self.name}'s server at {replica.url}", f"({answer.message})"
        if answer.status == UNREACHABLE:
            return f"{server} cannot be reached {said}. Check its url, and that it is running."
        if answer.status in (401, 403):
            if self.role.api_key_env:
                return f"{server} refuses the API key in ${self.role.api_key_env} {said}."
            return (
                f"{server} wants an API key {said}. Name its variable with --set models.{self.name}.api_key_env=NAME."
            )
        if served or re.search("model", answer.message, re.I):
            serves = f" It serves: {', '.join(served[:20])}." if served else ""
            return f"{server} has no model with the name {self.role.name!r} {said}.{serves}"
        return f"{server} does not answer as a chat API does {said}. Check its url, which usually ends in /v1."

    async def send(self, body: dict[str, Any], topic: str) -> Reply:
        """A request keeps its slot while it backs off, which is what eases the load."""
        async with AsyncExitStack() as held:
            for limit in self.limits:
                await held.enter_async_context(limit)
            replica, answer = await self._persist(body, topic, may_be_to_blame=True)
            if reply := _reply(answer):
                return reply
            if answer.status in _OF_THE_REQUEST:
                await self._check_shape(body, topic)
                too_long = answer.status == 413 or _TOO_LONG.search(answer.message)
                raise BadReply("too_long" if too_long else "refused", answer.message)
            raise RunError(self._fault(replica, answer))

    async def _persist(self, body: dict[str, Any], topic: str, may_be_to_blame: bool) -> tuple[Replica, Answer]:
        """Tries until the answer is one that waiting cannot change."""
        content, first_sent, blamed = orjson.dumps(body), time.monotonic(), 0
        for tries in itertools.count():
            replica = self._choose(topic)
            answer = await self._chat(replica, content)
            if _reply(answer) or (300 <= answer.status < 500 and answer.status not in (408, 409, 429)):
                return replica, answer
            # A request that alone makes a sound server fail must not hold up every run for ever.
            if may_be_to_blame and answer.status == 500 and time.monotonic() - first_sent > self.patience:
                if blamed == _ROUNDS_TO_BLAME:
                    raise BadReply("server_error", answer.message)
                if _reply(await self._chat(replica, orjson.dumps(_control(body)))):
                    blamed += 1
                    continue
            blamed = 0
            await self._back_off(replica, answer, tries)
        raise AssertionError

    async def _chat(self, replica: Replica, content: bytes) -> Answer:
        self.calls += 1
        answer = await replica.chat(content)
        if _reply(answer):
            self._down_since = None
        return answer

    def _choose(self, topic: str) -> Replica:
        """Requests about the same images go to one replica, whose prefix cache holds them."""
        now = time.monotonic()
        sound = [replica for replica in self.replicas if replica.shunned_until <= now] or self.replicas
        usual, idlest = sound[int(topic[:8], 16) % len(sound)], min(sound, key=lambda one: len(one.in_flight))
        even_share = -(-(self.role.concurrency or 1) // len(sound))
        return usual if len(usual.in_flight) < min(len(idlest.in_flight) + _BUSIER_BY, even_share) else idlest

    async def _back_off(self, replica: Replica, answer: Answer, tries: int) -> None:
        now = time.monotonic()
        at_work = answer.status == 429 and any(now - sent > SECONDS_TO_CONNECT for sent in replica.in_flight)
        if self._down_since is None or at_work:
            self._down_since = now
        if now - self._down_since > self.patience:
            raise RunError(
                f"The {self.name}'s server at {replica.url} has not answered for {self.patience:g} seconds "
                f"({answer.message}). Nothing was rejected for it; the same command goes on from here."
            )
        if answer.status == UNREACHABLE and now > replica.shunned_until + 60:
            console.print(f"Waiting for the {self.name}'s server at {replica.url}: {answer.message}")
        wait = min(_FIRST_WAIT * 2 ** min(tries, 10), _LONGEST_WAIT, self.patience / 4) * random.uniform(0.5, 1)
        asked_for = min(answer.retry_after, _LONGEST_RETRY_AFTER)
        replica.shunned_until = now + max(asked_for, _LONGEST_WAIT)
        if all(other.shunned_until > now for other in self.replicas):
            await asyncio.sleep(asked_for + wait)

    async def _check_shape(self, body: dict[str, Any], topic: str) -> None:
        """A refusal is the record's fault only if the server takes the same request with harmless content."""
        control = _control(body)
        async with self._trying_shape:
            if (shape := orjson.dumps(control)) in self._sound_shapes:
                return
            replica, answer = await self._persist(control, topic, may_be_to_blame=False)
            if not _reply(answer):
                raise RunError(
                    f"The {self.name}'s server at {replica.url} refuses this kind of request, whatever the data "
                    f"({answer.message}). Change the server's limits, or the request with models.{self.name}.extra."
                )
            self._sound_shapes.add(shape)


def _control(body: dict[str, Any]) -> dict[str, Any]:
    """The same fields and number of images, with nothing of the record."""
    Image.new("RGB", (64, 64), "white").save(file := io.BytesIO(), "PNG")
    white = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"

    def harmless(content: str | list[dict[str, Any]]) -> Any:
        if isinstance(content, str):
            return "Reply briefly."
        images = [part | {"image_url": {"url": white}} for part in content if "image_url" in part]
        return [*images, {"type": "text", "text": "Reply briefly."}]

    messages = [message | {"content": harmless(message["content"])} for message in body["messages"]]
    return body | {"messages": messages} | ({"seed": 0} if "seed" in body else {})


def _reply(answer: Answer) -> Reply | None:
    """None for an error, for what a proxy sends in a server's place, and for a reply that the server gave up on."""
    try:
        choice, usage = answer.content["choices"][0], answer.content.get("usage") or {}
        text, finish = choice["message"].get("content") or "", str(choice.get("finish_reason"))
        tokens = int(usage.get("prompt_tokens") or 0), int(usage.get("completion_tokens") or 0)
    except (TypeError, LookupError, AttributeError, ValueError):
        return None
    usable = answer.status == 200 and isinstance(text, str) and finish not in ("abort", "error")
    return Reply(text, finish, *tokens) if usable else None
