"""The one way that recipes ask models. It lives in one event loop, so its limits hold for the whole run."""

import asyncio
import re
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

import aiohttp
from pydantic import BaseModel, ValidationError

from jori.infra.concurrency import together
from jori.infra.errors import RunError
from jori.infra.hashing import fingerprint
from jori.infra.lenient_json import parse_leniently
from jori.infra.models.hosting import Hosting
from jori.infra.models.loops import is_looping
from jori.infra.models.provenance import Kind, Provenance, Refusal, RefusalSampler, file_weights, served_weights
from jori.infra.models.replies import Reply, ReplyLogs
from jori.infra.models.requests import Request, chat_body, reply_key
from jori.infra.models.roles import api_key, identity
from jori.infra.models.service import (
    SECONDS_TO_CONNECT,
    UNREACHABLE,
    BadReply,
    EmbeddedReplica,
    HttpReplica,
    Replica,
    Service,
    reply_in,
)
from jori.infra.runner import Hosted, Runner
from jori.schemas.models import DEFAULT_CONCURRENCY, EMBEDDED, VLLM, Models, Role

Result = TypeVar("Result")
Schema = TypeVar("Schema", bound=BaseModel)
Bill = Counter[str]  # by role/purpose/what is counted
# A template may have opened the thinking in the prompt. A text that only speaks of the tags opens them further on.
_THINKING = re.compile(r"\A\s*+(?:<think>)?+(?:(?!<think>).)*?</think>", re.DOTALL)
COUNTED = ("calls", "input_tokens", "output_tokens")
_CUT = ("length", "max_tokens", "model_length")
_ORDINARY_ENDS = (
    *_CUT,
    "stop",
    "none",
    "",
    "eos",
    "eos_token",
    "end_turn",
    "stop_sequence",
    "tool_calls",
    "repetition",
)
# Each provider has its own finish reasons for a reply that it held back.
_FILTERED = re.compile("filter|safety|sensitive|refus|prohibit|block|recitation|spii|guardrail|moderat|toxic|censor")
_SMALLEST_CONTEXT = 512  # tokens; a server that reports fewer has not counted them
_EMBEDDED = "jori.infra.models.embedded:EmbeddedModel"
_SECONDS_TO_KEEP_ALIVE = 4  # uvicorn drops an idle connection after 5


class Client:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        logs: ReplyLogs,
        settings: Models,
        roles: Mapping[str, Role],
        runner: Runner,
        hosting: Hosting,
        provenance: Provenance,
    ) -> None:
        self._provenance, self._refusals, self._resent = provenance, RefusalSampler(provenance.output), 0
        self._unrecorded: dict[str, tuple[Kind, list[str | None]]] = {}  # by role, until it is first asked
        self._checked_files: set[tuple[str, str | None]] = set()
        self.settings, self.roles, self.runner = settings, roles, runner
        self._session, self._logs, self._hosting = session, logs, hosting
        self._services: dict[str, Service] = {}
        self._embedded: dict[Hosted, EmbeddedReplica] = {}
        self._starting = {name: asyncio.Lock() for name in roles}
        self._computing = asyncio.Semaphore(runner.in_flight)

        # Roles on the same servers share their slots.
        self._sizes = sizes = {
            place: min(
                (role.concurrency for role in roles.values() if role.concurrency and _place(role) == place),
                default=settings.concurrency or DEFAULT_CONCURRENCY,
            )
            for place in map(_place, roles.values())
        }
        # By role and purpose: the records that it has failed on, or None once it has succeeded.
        self._failures: dict[tuple[str, str], list[Bill] | None] = {}
        self._slots = {place: asyncio.Semaphore(size) for place, size in sizes.items()}
        self._whole_run = [asyncio.Semaphore(settings.concurrency)] if settings.concurrency else []
        # Images are loaded a little ahead of a free slot, and no further.
        self._loading = {place: asyncio.Semaphore(2 * size) for place, size in sizes.items()}
        # How many records a step should have under way.
        self.window = 2 * max(min(sum(sizes.values()), settings.concurrency or sum(sizes.values())), 1)

    @property
    def calls(self) -> int:
        return self._resent + sum(service.calls for service in self._services.values())

    async def compute(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Have a worker do what would hold up the event loop."""
        async with self._computing:
            return await self.runner.call(function, *arguments)

    async def local(self, copies: int, class_name: str, name: str, revision: str | None, *arguments: Any) -> Hosted:
        """A model that has no role, such as a detector."""
        hosted = await self._hosting.local(self.runner, copies, class_name, name, revision, *arguments)
        if (name, revision) not in self._checked_files:
            self._checked_files.add((name, revision))
            section = class_name.partition(":")[0].rpartition(".")[2]  # its settings are named like its module
            role = Role(name=name, revision=revision)
            self._provenance.check(section, role, "files", [file_weights(name, revision)], record=True)
        return hosted

    async def stored(self, about: str, key: str, compute: Callable[[], Awaitable[str]]) -> str:
        """Keeps what a local model gave with the replies about the same thing."""

        async def as_reply() -> Reply:
            return Reply(await compute(), "stop", 0, 0)

        return (await self._logs.once(fingerprint(about), key, as_reply)).text

    async def ready(self, *names: str) -> None:
        """Start and check these roles' servers now, rather than at their first request."""
        await together(map(self._service, names))

    async def _service(self, name: str) -> Service:
        async with self._starting[name]:
            if name not in self._services:
                role = self.roles[name].model_copy(update={"concurrency": self._sizes[_place(self.roles[name])]})
                limits = [self._slots[_place(role)], *self._whole_run]
                service = Service(name, role, await self._replicas(name, role), limits, self.settings.patience)
                await service.check()
                await self._check_weights(service)
                self._services[name] = service
        return self._services[name]

    async def _check_weights(self, service: Service) -> None:
        name, role, model = service.name, service.role, service.role.name or ""

        async def check_replica(replica: HttpReplica) -> None:
            self._provenance.check(name, role, "served", [await served_weights(replica, model)], record=True)

        kind: Kind = "served" if isinstance(role.url, list) else "files"
        if kind == "served":
            found = await together(served_weights(replica, model) for replica in self.http_replicas(name))
            service.check_weights = check_replica if any(found) else None
        else:
            found = [file_weights(model, role.revision)]
        self._provenance.check(name, role, kind, found, record=False)
        self._unrecorded[name] = kind, found

    def http_replicas(self, name: str) -> list[HttpReplica]:
        """Of a role whose servers the user runs."""
        role = self.roles[name]
        urls = role.url if isinstance(role.url, list) else []
        return [HttpReplica(self._session, url, api_key(name, role), self.settings.patience) for url in urls]

    async def resend(self, replica: HttpReplica, refusal: Refusal) -> bool:
        """Tries a refused request once more. A reply is stored, and so is not paid for again."""
        service = Service(refusal.role, self.roles[refusal.role], [replica], [], self.settings.patience)
        await replica.list_models()  # which says what kind of server it is
        answer = await replica.chat(refusal.body)
        reply = reply_in(answer)
        is_answered = reply is not None and await service.read_whole(refusal.body, reply, 0)
        self._resent += (answer.status != UNREACHABLE) + service.calls
        if reply and is_answered:
            stored = reply._replace(cap=refusal.max_tokens)
            await self._logs.once(refusal.topic, refusal.key, lambda: asyncio.sleep(0, stored))
        return is_answered

    async def _replicas(self, name: str, role: Role) -> Sequence[Replica]:
        if role.url == EMBEDDED:
            hosted = await self._hosting.local(self.runner, 1, _EMBEDDED, role.name or "", role.revision)
            return [self._embedded.setdefault(hosted, EmbeddedReplica(hosted))]
        if role.url == VLLM:
            return [HttpReplica(self._session, *await self._hosting.vllm(self.roles, name), self.settings.patience)]
        return self.http_replicas(name)

    async def ask(self, bill: Bill, name: str, request: Request, parse: Callable[[str], Result]) -> Result:
        """`parse` raises BadReply for text that will not do. After the last attempt, so does this."""
        purpose = name, request.purpose
        try:
            result = await self._attempts(bill, name, request, parse)
        except BadReply as bad:
            if not (request.can_be_split and bad.reason == "too_long"):
                self._note_failure(purpose, bill, bad)
            raise
        self._failures[purpose] = None
        return result

    async def _attempts(self, bill: Bill, name: str, request: Request, parse: Callable[[str], Result]) -> Result:
        topic, said = request.topic, []
        for attempt in range(request.attempts or self.settings.attempts):
            key = reply_key(self.roles[name], request, attempt)
            send = partial(self._send, name, request, attempt, key, topic)
            reply = await self._logs.once(topic, key, partial(send, key))
            if reply.finish in _CUT and reply.cap < request.max_tokens:
                longer_key = fingerprint(key, request.max_tokens)
                reply = await self._logs.once(topic, longer_key, partial(send, longer_key))
            if _hindrance(reply, request):  # stored by an earlier release
                reply = await self._logs.once(topic, fingerprint(key, "unhindered"), send)
            if request.transcript is not None:
                request.transcript.append(reply.whole_text)
            counted = zip(COUNTED, (1, reply.input_tokens, reply.output_tokens), strict=True)
            bill.update({f"{name}/{request.purpose}/{what}": count for what, count in counted})
            try:
                return parse(_whole_text(reply, request))
            except BadReply as bad:
                last = bad.reason, bad.detail
                said.append(reply.text)
        raise BadReply(*last, "\n\n".join(said))

    def _note_failure(self, purpose: tuple[str, str], bill: Bill, bad: BadReply) -> None:
        """A model that cannot do its job at all is no fault of the data. Each record has a bill of its own."""
        failed, most = self._failures.setdefault(purpose, []), self.settings.give_up_after
        if most and failed is not None and not any(bill is other for other in failed):
            failed.append(bill)
            if len(failed) >= most:
                name = purpose[0]
                raise RunError(
                    f"The {name} has given no usable reply for its first {most} records ({bad.reason}: {bad.detail}) "
                    f"Check the model and its server. If you then change the server, set models.{name}.revision, so "
                    "that it is asked again; models.give_up_after=null goes on as things are."
                )

    async def ask_for(self, bill: Bill, name: str, request: Request, schema: type[Schema]) -> Schema:
        return await self.ask(bill, name, request._replace(schema=schema), partial(_validated, schema))

    async def _send(self, name: str, request: Request, attempt: int, key: str, topic: str, log_key: str) -> Reply:
        service = await self._service(name)
        role = service.role
        if name in self._unrecorded:
            self._provenance.check(name, role, *self._unrecorded.pop(name), record=True)
        async with self._loading[_place(role)]:
            body = await chat_body(role, request, attempt, key)
            try:
                pixels = sum(picture.pixels for picture in request.pictures)
                reply = await service.send(body, topic, pixels, request.can_be_split)
            except BadReply as bad:
                if name != "default":  # an evaluation, which has no result until every request is answered
                    sender = {"role": name, "model": fingerprint(identity(role)), "vllm_args": role.vllm_args}
                    body = service.dialect.adapt(body)
                    sent = {"topic": topic, "key": log_key, "max_tokens": request.max_tokens, "body": body}
                    await self._refusals.add(request.purpose, bad.reason, **sender, **sent)
                raise
        reply = reply._replace(cap=request.max_tokens)
        if hindrance := _hindrance(reply, request):
            raise hindrance
        return reply


def _is_filtered(reply: Reply) -> bool:
    """Without any text, so is a reply that ended for a reason unknown here."""
    return reply.finish not in _ORDINARY_ENDS and (not reply.text.strip() or bool(_FILTERED.search(reply.finish)))


def _hindrance(reply: Reply, request: Request) -> BadReply | None:
    if not request.must_be_unhindered:
        return None
    if _is_filtered(reply):
        return BadReply("refused", "The server's content filter stopped the reply.")
    total = reply.input_tokens + reply.output_tokens
    stopped_early = reply.finish in _CUT and reply.output_tokens < reply.cap and total >= _SMALLEST_CONTEXT
    if stopped_early and not request.start_will_do:
        return BadReply("too_long", f"The server's limit of {total:,} tokens left no room for the whole reply.")
    return None


def _place(role: Role) -> str:
    return " ".join(role.url) if isinstance(role.url, list) else f"{role.url} {role.name} {role.revision}"


def _whole_text(reply: Reply, request: Request) -> str:
    text = f"{reply.thinking}</think>{reply.text}" if request.with_thinking and reply.thinking else reply.text
    if reply.finish == "repetition" or is_looping(text):
        raise BadReply("loop", "The reply repeats itself.")
    if _is_filtered(reply):
        raise BadReply("refused", "The server's content filter stopped the reply.")
    if reply.finish in _CUT and not request.start_will_do:
        raise BadReply("cut_off", f"The reply stopped short, after {reply.output_tokens:,} tokens.")
    if request.with_thinking:
        return text
    return (_THINKING.sub("", text) if "</think>" in text else text).strip()


def unfenced(text: str, *languages: str) -> str:
    """Models like to wrap a whole reply in a code fence."""
    opening, _, rest = text.partition("\n")
    wrapped = opening.strip().lower() in [f"```{language}" for language in languages] and rest.endswith("```")
    return rest.removesuffix("```").strip() if wrapped else text


def _validated(schema: type[Schema], text: str) -> Schema:
    try:
        return schema.model_validate(parse_leniently(unfenced(text, "json", "").encode()))
    except ValidationError as error:
        first = error.errors()[0]
        raise BadReply("off_schema", f"{'.'.join(map(str, first['loc'])) or 'The reply'}: {first['msg']}.") from None
    except (ValueError, RecursionError):
        raise BadReply("off_schema", "The reply is not JSON.") from None


@asynccontextmanager
async def model_client(
    output: str, settings: Models, roles: Mapping[str, Role], runner: Runner, hosting: Hosting, scope: str = ""
) -> AsyncIterator[Client]:
    logs = ReplyLogs(output)
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_SECONDS_TO_KEEP_ALIVE)
    timeout = aiohttp.ClientTimeout(total=settings.timeout, sock_connect=SECONDS_TO_CONNECT)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session, logs.flushing():
        yield Client(session, logs, settings, roles, runner, hosting, Provenance(output, settings, scope))
