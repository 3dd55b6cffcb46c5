"""Gets one role's requests answered by its replicas, and tells a server's faults from a request's."""

import asyncio
import base64
import io
import ipaddress
import itertools
import math
import random
import re
import time
import urllib.request
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, NamedTuple

import aiohttp
import orjson
from PIL import Image
from yarl import URL

from jori.infra.concurrency import together
from jori.infra.errors import RunError, UserError
from jori.infra.lenient_json import parse_leniently
from jori.infra.models.dialect import LLAMA_CPP, VLLM, Body, Dialect, completion_body, new_turn
from jori.infra.models.replies import Reply
from jori.infra.models.requests import white_image
from jori.infra.models.truncation import Size, TruncationCheck
from jori.infra.progress import console
from jori.infra.runner import Hosted
from jori.schemas.models import EMBEDDED_BATCH, Role

UNREACHABLE = 0
SECONDS_TO_CONNECT = 5
_MESSAGE_CHARS = 300


class Answer(NamedTuple):
    status: int
    content: Any  # its JSON, if it has any
    message: str  # what went wrong, in a line
    retry_after: float = 0


def _answer(status: int, body: bytes, retry_after: float = 0, secret: str | None = None) -> Answer:
    try:
        content = parse_leniently(body)
    except (ValueError, RecursionError):
        return Answer(status, None, f"HTTP {status}, without JSON", retry_after)
    said = content[0] if isinstance(content, list) and content else content
    for name in ("error", "message", "detail"):
        said = said.get(name) or said if isinstance(said, dict) else said
    words = " ".join(said.split()) if isinstance(said, str) else ""
    words = "".join(filter(str.isprintable, words.replace(secret, "[key]") if secret else words))[:_MESSAGE_CHARS]
    return Answer(status, content, f"HTTP {status}{': ' * bool(words)}{words}", retry_after)


class Replica:
    def __init__(self, url: str) -> None:
        self.url = url
        self.in_flight: list[float] = []  # when each was sent
        self.shunned_until = 0.0
        self.software: str | None = None  # as its list of models says

    async def chat(self, body: Body) -> Answer:
        self.in_flight.append(sent := time.monotonic())
        try:
            return await self._chat(body)
        finally:
            self.in_flight.remove(sent)

    async def _chat(self, body: Body) -> Answer:
        raise NotImplementedError


class EmbeddedReplica(Replica):
    """Hands the model the oldest requests until they are answered. The roles of one model share it."""

    def __init__(self, model: Hosted) -> None:
        super().__init__("embedded")
        self._model = model
        self._feeding: asyncio.Task[None] | None = None
        self._waiting: dict[int, tuple[bytes, asyncio.Future[tuple[int, bytes]]]] = {}

    async def _chat(self, body: Body) -> Answer:
        ticket, answered = uuid.uuid4().int, asyncio.get_running_loop().create_future()
        self._waiting[ticket] = orjson.dumps(body), answered
        if not self._feeding or self._feeding.done():
            self._feeding = asyncio.create_task(self._feed())
        try:
            return _answer(*await answered)
        finally:
            self._waiting.pop(ticket, None)

    async def _feed(self) -> None:
        while oldest := dict(itertools.islice(self._waiting.items(), EMBEDDED_BATCH)):
            try:
                ended = await self._model.call("advance", {ticket: body for ticket, (body, _) in oldest.items()})
            except Exception as error:
                ended = dict.fromkeys(oldest, error)
            for ticket, result in ended.items():
                self._waiting.pop(ticket, None)
                if (answered := oldest[ticket][1]).done():  # cancelled
                    continue
                if isinstance(result, Exception):
                    answered.set_exception(result)
                else:
                    answered.set_result(result)


class HttpReplica(Replica):
    def __init__(self, session: aiohttp.ClientSession, url: str, key: str | None, patience: float) -> None:
        super().__init__(url)
        self._session, self._key, self._patience, self._proxy = session, key, patience, _proxy_for(URL(url))
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._root, self._heard = url.removesuffix("/v1"), 0.0
        self.last_reply_at = time.monotonic()  # or minus infinity after a failure

    async def lists_for_anyone(self) -> bool:
        """Whether its list of models says nothing about a key that it may well need."""
        if self._key:
            return (await self.list_models(with_key=False)).status == 200
        return self.url.startswith("https:")

    async def list_models(self, with_key: bool = True) -> Answer:
        answer = await self._get(f"{self.url}/models", self._headers if with_key else {})
        with suppress(TypeError, LookupError):
            self.software = str(answer.content["data"][0]["owned_by"])
        return answer

    async def get_native(self, path: str) -> dict[str, Any]:
        """From the server's own API, beside /v1. Empty if it has no such route."""
        answer = await self._get(f"{self._root}/{path}", self._headers)
        return answer.content if answer.status == 200 and isinstance(answer.content, dict) else {}

    async def _get(self, url: str, headers: dict[str, str]) -> Answer:
        try:
            return await asyncio.wait_for(self._send("GET", url, headers, None), SECONDS_TO_CONNECT)
        except TimeoutError:
            return Answer(UNREACHABLE, None, f"no answer in {SECONDS_TO_CONNECT} seconds")

    async def _chat(self, body: Body) -> Answer:
        sending = asyncio.create_task(self._exchange(body))
        try:
            # A frozen server keeps its connections open, so silence is told from a slow reply by asking.
            while not (await asyncio.wait([sending], timeout=self._patience))[0]:
                silent = time.monotonic() - self._heard > self._patience
                if silent and (sign := await self.list_models()).status == UNREACHABLE and not sending.done():
                    return sign
            return sending.result()
        finally:
            sending.cancel()

    async def _exchange(self, body: Body) -> Answer:
        """A turn is continued as plain text where the server can render the prompt up to it."""
        is_text = all(isinstance(message["content"], str) for message in body["messages"])
        if body.get("continue_final_message") and is_text and self.software in (VLLM, LLAMA_CPP):
            rendered = await self._render(new_turn(body))
            if isinstance(prompt := _field(rendered, "prompt"), str):
                return await self._post(f"{self.url}/completions", completion_body(body, prompt))
            if rendered.status == UNREACHABLE or rendered.status in _TRANSIENT_STATUSES or rendered.status >= 500:
                return rendered
        return await self._post(f"{self.url}/chat/completions", body)

    async def _render(self, body: Body) -> Answer:
        if self.software == LLAMA_CPP:
            return await self._post(f"{self._root}/apply-template", body)
        answer = await self._post(f"{self._root}/tokenize", body)
        if tokens := _field(answer, "tokens"):
            return await self._post(f"{self._root}/detokenize", {"model": body.get("model"), "tokens": tokens})
        return answer

    async def _post(self, url: str, body: Body) -> Answer:
        return await self._send("POST", url, self._headers, orjson.dumps(body))

    async def _send(self, method: str, url: str, headers: dict[str, str], body: bytes | None) -> Answer:
        try:
            async with self._session.request(
                method, url, data=body, headers=headers, proxy=self._proxy, allow_redirects=False
            ) as response:
                content = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            return Answer(UNREACHABLE, None, str(error) or "no reply within models.timeout")
        self._heard = time.monotonic()
        return _answer(response.status, content, _seconds(response.headers.get("Retry-After", "")), self._key)


def _field(answer: Answer, name: str) -> Any:
    return answer.content.get(name) if answer.status == 200 and isinstance(answer.content, dict) else None


def _seconds(retry_after: str) -> float:
    with suppress(ValueError):
        return max(0.0, float(retry_after))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0.0


def _proxy_for(url: URL) -> str | None:
    host = url.host or ""
    with suppress(ValueError):
        if host == "localhost" or ipaddress.ip_address(host).is_loopback:
            return None
    return None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(url.scheme)


_TOO_LONG = re.compile(
    r"context.(length|window|size)|maximum model length|cannot be greater than|too (long|large)"
    r"|at most \d+ image|too many images",
    re.I,
)
_REQUEST_ERROR_STATUSES = (400, 403, 413, 422)
_TRANSIENT_STATUSES = (408, 409, 429)
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS, _MAX_RETRY_AFTER_SECONDS = 0.25, 8, 300
_SECONDS_TO_RESTART = 10
_ROUNDS_TO_BLAME, _MAX_RETRY_AFTERS = 3, 5
_PREFILL_PROBE = "<think>\nFirst I count to ten: one, two, three, four, five, six, sev"  # no new turn goes on from that
_COUNTING = "Count to ten."
_MAX_EXTRA_QUEUE = 4  # requests; beyond that, sharing a prefix is not worth the queue


class BadReply(Exception):
    """Costs only the record that was asked about."""

    def __init__(self, reason: str, detail: str, said: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail, self.said = reason, detail, said

    @property
    def is_the_servers(self) -> bool:
        """Whether the server kept the model from answering, so that this says nothing about the model."""
        return self.reason in ("too_long", "refused", "server_error")


class ServerFault(RunError):
    """The server fails on a request, and on a harmless one with as many images."""

    def __init__(self, message: str, answer: Answer) -> None:
        super().__init__(message)
        self.answer = answer

    def __reduce__(self) -> tuple[type[RunError], tuple[str]]:
        """Outside the event loop, only its message matters."""
        return RunError, (str(self),)


class Service:
    def __init__(
        self, name: str, role: Role, replicas: Sequence[Replica], limits: Sequence[asyncio.Semaphore], patience: float
    ) -> None:
        self.name, self.role, self.replicas, self.limits, self.patience = name, role, replicas, limits, patience
        self.calls = 0
        self.check_weights: Callable[[HttpReplica], Awaitable[None]] | None = None  # after what may be a restart
        self._down_since: float | None = None
        self._sound_at: dict[bytes, float] = {}  # when each control request that passed was sent
        self._continues = False
        self.dialect = Dialect(role.extra)
        self._truncation = TruncationCheck(name, partial(self._prompt_tokens, counted=False), self._prompt_tokens)
        self._trying = asyncio.Lock()

    async def check(self) -> None:
        """Say within seconds which of the URL, the key and the model's name is wrong."""
        await together(self._check(replica) for replica in self.replicas if isinstance(replica, HttpReplica))
        if len(software := {replica.software for replica in self.replicas}) == 1:
            self.dialect = self.dialect._replace(software=software.pop())

    async def _check(self, replica: HttpReplica) -> None:
        answer = await replica.list_models()
        listed = answer.content.get("data") if isinstance(answer.content, dict) else None
        served = [str(model.get("id")) for model in listed or () if isinstance(model, dict)]
        is_listed = answer.status == 200 and self.role.name in served
        if is_listed and not await replica.lists_for_anyone():
            return
        # Not every API lists its models, or all their names; a busy one is left to the run's patience.
        if answer.status not in (UNREACHABLE, 401):
            try:
                answer = await asyncio.wait_for(replica.chat(self._small("Hi")), SECONDS_TO_CONNECT)
            except TimeoutError:
                return
            if reply_in(answer) or answer.status in _TRANSIENT_STATUSES or answer.status >= 500:
                return
        raise UserError(self._fault(replica, answer, () if is_listed else served))

    def _small(self, question: str, *turns: dict[str, str], **fields: Any) -> Body:
        messages = [{"role": "user", "content": question}, *turns]
        body = {"model": self.role.name, "messages": messages, "max_completion_tokens": 16, **fields} | self.role.extra
        return {name: value for name, value in body.items() if value is not None}

    def _fault(self, replica: Replica, answer: Answer, served: Sequence[str] = ()) -> str:
        server, said = f"The {self.name}'s server at {replica.url}", f"({answer.message})"
        if answer.status == UNREACHABLE:
            return f"{server} cannot be reached {said}. Check its url, and that it is running."
        if answer.status in (401, 403) or re.search("api.?key", answer.message, re.I):
            if self.role.api_key_env:
                return f"{server} refuses the API key in ${self.role.api_key_env} {said}."
            return (
                f"{server} wants an API key {said}. Name its variable with --set models.{self.name}.api_key_env=NAME."
            )
        if served or re.search(
            "model.*(exist|found|unknown|invalid)|(unknown|invalid|no such).*model", answer.message, re.I
        ):
            serves = f" It serves: {', '.join(served[:20])}." if served else ""
            return f"{server} has no model with the name {self.role.name!r} {said}.{serves}"
        if answer.status in _REQUEST_ERROR_STATUSES:
            return (
                f"{server} refuses this kind of request, whatever the data {said}. "
                f"Change the server's limits, or the request with models.{self.name}.extra."
            )
        return f"{server} does not answer as a chat API does {said}. Check its url, which usually ends in /v1."

    async def send(self, body: Body, topic: str, pixels: int, can_be_split: bool = False) -> Reply:
        """A request keeps its slot while it backs off, which is what eases the load."""
        async with AsyncExitStack() as held:
            for limit in self.limits:
                await held.enter_async_context(limit)
            if body.get("continue_final_message") and not self._continues:
                await self._check_continuing(topic)
            while True:
                sent_as = self.dialect
                replica, answer = await self._persist(body, topic, of_a_record=True)
                if not (reply := reply_in(answer)):
                    if answer.status not in _REQUEST_ERROR_STATUSES:
                        raise RunError(self._fault(replica, answer))
                    too_long = answer.status == 413 or _TOO_LONG.search(answer.message)
                    if not (too_long and can_be_split):
                        await self._check_shape(body, topic)
                    if self.dialect == sent_as:
                        raise BadReply("too_long" if too_long else "refused", answer.message)
                elif sent_as.after_reply(body, reply.output_tokens) == sent_as:  # or else its cap was ignored
                    if await self.read_whole(body, reply, pixels):
                        return reply
                    raise BadReply(
                        "too_long",
                        f"The server read only {reply.input_tokens:,} tokens of the request, and left out its start. "
                        "Give it a longer context; for Ollama that is OLLAMA_CONTEXT_LENGTH.",
                    )

    async def read_whole(self, body: Body, reply: Reply, pixels: int) -> bool:
        """Servers that refuse a request that is too long are not tried."""
        if all(not isinstance(one, HttpReplica) or one.software in (VLLM, LLAMA_CPP) for one in self.replicas):
            return True
        contents = [message["content"] for message in body["messages"]]
        parts = [part for own in contents for part in ([{"text": own}] if isinstance(own, str) else own)]
        images = sum("image_url" in part for part in parts)
        text_bytes = sum(len(part.get("text", "").encode()) for part in parts)
        return await self._truncation.is_whole(body, Size(images, pixels, text_bytes, reply.input_tokens))

    async def _prompt_tokens(self, body: Body, counted: bool = True) -> int | None:
        reply = reply_in((await self._persist(body, "0", counted=counted))[1])
        return reply.input_tokens if reply else None

    async def _persist(
        self, body: Body, topic: str, of_a_record: bool = False, counted: bool = True
    ) -> tuple[Replica, Answer]:
        """Tries until the answer is one that waiting cannot change."""
        first_sent, blamed = time.monotonic(), 0
        for tries in itertools.count():
            replica = self._choose(topic)
            answer = await self._chat(replica, body, counted)
            if reply_in(answer) or (300 <= answer.status < 500 and answer.status not in _TRANSIENT_STATUSES):
                return replica, answer
            # A request that alone makes a sound server fail must not hold up every run for ever.
            overdue = time.monotonic() - min(first_sent, self._down_since or first_sent) > self.patience
            if of_a_record and overdue and answer.status != 429:
                if blamed == _ROUNDS_TO_BLAME:
                    raise BadReply("server_error", answer.message)
                if reply_in(await self._chat(replica, _control(body, full_size=True))):
                    blamed += 1
                    continue
            blamed = 0
            await self._back_off(replica, answer, tries)
        raise AssertionError

    async def _chat(self, replica: Replica, body: Body, counted: bool = True) -> Answer:
        self.calls += counted
        answer = await replica.chat(self.dialect.adapt(body))
        if reply := reply_in(answer):
            self._down_since, self.dialect = None, self.dialect.after_reply(body, reply.output_tokens)
        if self.check_weights and isinstance(replica, HttpReplica):
            if reply_in(answer):
                if time.monotonic() - replica.last_reply_at > _SECONDS_TO_RESTART:
                    await self.check_weights(replica)
                replica.last_reply_at = time.monotonic()
            elif answer.status == UNREACHABLE or answer.status >= 500:
                replica.last_reply_at = -math.inf
        return answer

    def _choose(self, topic: str) -> Replica:
        """Requests about the same images go to one replica, whose prefix cache holds them."""
        now = time.monotonic()
        sound = [replica for replica in self.replicas if replica.shunned_until <= now] or self.replicas
        usual, idlest = sound[int(topic[:8], 16) % len(sound)], min(sound, key=lambda replica: len(replica.in_flight))
        even_share = -(-(self.role.concurrency or 1) // len(sound))
        return usual if len(usual.in_flight) < min(len(idlest.in_flight) + _MAX_EXTRA_QUEUE, even_share) else idlest

    async def _back_off(self, replica: Replica, answer: Answer, tries: int) -> None:
        now = time.monotonic()
        at_work = answer.status == 429 and any(now - sent > SECONDS_TO_CONNECT for sent in replica.in_flight)
        if self._down_since is None or at_work:
            self._down_since = now
        asked_for = min(answer.retry_after, _MAX_RETRY_AFTER_SECONDS)
        if now - self._down_since > self.patience + _MAX_RETRY_AFTERS * asked_for:
            raise ServerFault(
                f"The {self.name}'s server at {replica.url} has not answered for {self.patience:g} seconds "
                f"({answer.message}). Nothing was rejected for it; the same command goes on from here.",
                answer,
            )
        if answer.status == UNREACHABLE and now > replica.shunned_until + 60:
            console.print(f"Waiting for the {self.name}'s server at {replica.url}: {answer.message}")
        wait = min(
            _MIN_BACKOFF_SECONDS * 2 ** min(tries, 10), _MAX_BACKOFF_SECONDS, self.patience / 4
        ) * random.uniform(0.5, 1)
        replica.shunned_until = now + max(asked_for, _MAX_BACKOFF_SECONDS)
        if all(other.shunned_until > now for other in self.replicas):
            await asyncio.sleep(asked_for + wait)

    async def _check_shape(self, body: Body, topic: str) -> None:
        """A refusal is the record's fault only if the server then takes the same request with harmless content.

        If it refuses that too, and names a field that a request can do without, the field is left out from now on.
        """
        control, refused_at = _control(body, full_size=False), time.monotonic()
        async with self._trying:
            if self._sound_at.get(shape := orjson.dumps(control), 0) < refused_at:
                sent, tried = time.monotonic(), self.dialect
                while not reply_in(answer := (result := await self._persist(tried.adapt(control), topic))[1]):
                    if tried.after_refusal(answer.content) == tried:
                        raise ServerFault(self._fault(*result), answer)
                    tried = tried.after_refusal(answer.content)
                if refused := sorted(tried.refused - self.dialect.refused):
                    console.print(f"The {self.name}'s server refuses {' and '.join(refused)}, so requests go without.")
                self.dialect, self._sound_at[shape] = self.dialect._replace(refused=tried.refused), sent

    async def _check_continuing(self, topic: str) -> None:
        """A server may begin a new turn without a word, and a template may close the thinking before the prefill."""

        async def ask(question: str, *turns: dict[str, str], **fields: Any) -> Reply:
            replica, answer = await self._persist(self._small(question, *turns, **fields), topic)
            if reply := reply_in(answer):
                return reply
            raise RunError(cannot(answer.message) if answer.status in (400, 422) else self._fault(replica, answer))

        def cannot(why: str) -> str:
            return (
                f"The {self.name}'s server at {self.replicas[0].url} cannot continue a turn ({why}). Name a vLLM or "
                "llama.cpp server itself, and not a gateway before it. Any other must honour continue_final_message, "
                "with a chat template that keeps an open <think>."
            )

        async with self._trying:
            if not self._continues:
                fields = {"continue_final_message": True, "add_generation_prompt": False, "temperature": 0}
                continued = await ask(_COUNTING, {"role": "assistant", "content": _PREFILL_PROBE}, **fields)
                if (continued.thinking + continued.text).strip().startswith("<think>"):
                    raise RunError(cannot("it begins a new one"))
                # A weak model need not count well, but the prefill takes about as many tokens in either turn.
                bare, quoted = await ask(_COUNTING), await ask(_COUNTING + _PREFILL_PROBE)
                if continued.input_tokens <= bare.input_tokens < quoted.input_tokens:
                    raise RunError(cannot("it ignores the request to"))
                if bare.input_tokens < quoted.input_tokens < continued.input_tokens - 1:
                    raise RunError(cannot("it puts a closed <think> before the prefill, or a new turn after it"))
                self._continues = True


def _control(body: Body, full_size: bool) -> Body:
    """The same fields and as many images, with nothing of the record."""

    def white(url: str) -> dict[str, Any]:
        return white_image(
            Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).size if full_size else (64, 64)
        )

    def harmless(parts: str | list[dict[str, Any]]) -> Any:
        if isinstance(parts, str):
            return "Reply briefly."
        return [
            *(white(part["image_url"]["url"]) for part in parts if "image_url" in part),
            {"type": "text", "text": "Reply briefly."},
        ]

    decoded = orjson.loads(orjson.dumps(body["messages"]))  # images are held as JSON already
    messages = [message | {"content": harmless(message["content"])} for message in decoded]
    return body | {"messages": messages} | ({"seed": 0} if "seed" in body else {})


def reply_in(answer: Answer) -> Reply | None:
    """None for an error, for what a proxy sends in a server's place, and for a reply that the server gave up on."""
    try:
        choice, usage = answer.content["choices"][0], answer.content.get("usage") or {}
        message = choice["message"] if "message" in choice else {"content": choice["text"]}
        text, thinking = (
            message.get("content") or "",
            message.get("reasoning") or message.get("reasoning_content") or "",
        )
        finish = "content_filter" if message.get("refusal") else str(choice.get("finish_reason")).lower()
        tokens = int(usage.get("prompt_tokens") or 0), int(usage.get("completion_tokens") or 0)
    except (TypeError, LookupError, AttributeError, ValueError):
        return None
    usable = answer.status == 200 and isinstance(text, str) and finish not in ("abort", "error")
    return Reply(text, finish, *tokens, str(thinking)) if usable else None
