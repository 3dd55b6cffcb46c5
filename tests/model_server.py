"""A scripted OpenAI-style server on loopback, which records what it was asked."""

import asyncio
import base64
import hashlib
import inspect
import io
import json
import threading
import time
import traceback
from dataclasses import dataclass

import orjson
from aiohttp import web
from PIL import Image

from jori.infra.models.truncation import SHORT_PROMPT


@dataclass
class Call:
    body: dict
    key: str | None
    digest: str
    arrived: float
    started: float | None = None
    answered: float | None = None

    @property
    def model(self):
        return self.body["model"]

    @property
    def parts(self):
        contents = [message["content"] for message in self.body["messages"]]
        return [part for own in contents for part in ([{"text": own}] if isinstance(own, str) else own)]

    @property
    def text(self):
        return "\n".join(part["text"] for part in self.parts if "text" in part)

    @property
    def urls(self):
        return [part["image_url"]["url"] for part in self.parts if "image_url" in part]

    @property
    def images(self):
        return [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in self.urls]

    @property
    def size(self):
        """Of its first image, from the header alone."""
        return Image.open(io.BytesIO(base64.b64decode(self.urls[0][:9000].partition(",")[2][:8192]))).size

    @property
    def schema(self):
        return self.body.get("response_format", {}).get("json_schema", {}).get("name")


def reply(content, finish="stop", tokens=(100, 10)):
    text = content if isinstance(content, str | None) else json.dumps(content)
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": finish}
    usage = {"prompt_tokens": tokens[0], "completion_tokens": tokens[1]}
    return web.json_response({"choices": [choice], "usage": usage})


def error(status, message="", **headers):
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)


class ModelServer:
    """`script` takes a Call, and gives text, a dict to send as JSON, or a whole response."""

    def __init__(self, script, models=("small", "large"), slots=10_000, seconds=0, key=None, keep_bodies=True):
        self.script, self.models, self.slots, self.seconds, self.key = script, models, slots, seconds, key
        self.keep_bodies = keep_bodies
        self.counts_tokens = False  # whether the script is also given the requests that try the server's `usage`
        self.cards, self.native = {}, {}  # further fields in the list of models, by name; other routes, by path
        self.calls, self.in_flight, self.most_in_flight, self.port = [], 0, 0, 0

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/v1"

    def of(self, schema):
        return [call for call in self.calls if call.schema == schema]

    def _refusal(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": "Unauthorized"}, status=401)

    async def _list(self, request):
        listed = web.json_response({"data": [{"id": name} | self.cards.get(name, {}) for name in self.models]})
        return listed if (refusal := self._refusal(request)) is None else refusal

    async def _native(self, request):
        return web.json_response(self.native[request.path]) if request.path in self.native else error(404)

    async def _post_native(self, request):
        handle = self.native.get(request.path)
        return web.json_response(handle(await request.json())) if handle else error(404)

    async def _chat(self, request):
        if (refusal := self._refusal(request)) is not None:
            return refusal
        content = await request.read()
        body = orjson.loads(content)
        if body["model"] not in self.models:
            return error(404, f"The model `{body['model']}` does not exist.")
        call = Call(body, request.headers.get("Authorization"), hashlib.sha1(content).hexdigest(), time.monotonic())
        if not self.counts_tokens and SHORT_PROMPT in call.text:
            return reply("yes")
        self.calls.append(call)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            async with self._slots:
                call.started = time.monotonic()
                answer = await self._answer(call)
                await asyncio.sleep(self.seconds)
                call.answered = time.monotonic()
        finally:
            self.in_flight -= 1
        if not self.keep_bodies:
            call.body = {name: value for name, value in body.items() if name != "messages"}
        return answer if isinstance(answer, web.StreamResponse) else reply(answer)

    async def _answer(self, call):
        try:
            answer = self.script(call)
            return await answer if inspect.isawaitable(answer) else answer
        except Exception:  # as a 500, the client would be patient with it
            return error(418, traceback.format_exc()[-280:])

    async def _start(self):
        self._slots = asyncio.Semaphore(self.slots)
        app = web.Application(client_max_size=1 << 28)
        app.add_routes([web.get("/v1/models", self._list), web.post("/v1/chat/completions", self._chat)])
        app.add_routes([web.get("/{path:(?!v1/).*}", self._native)])
        app.add_routes([web.post("/{path:tokenize|detokenize|v1/completions}", self._post_native)])
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=2048).start()
        self.port = self._runner.addresses[0][1]

    def start(self):
        """After `stop`, it comes back on the same port."""
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def stop(self):
        if self._loop:
            asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
        self._loop = None

    __enter__ = start

    def __exit__(self, *_):
        self.stop()
