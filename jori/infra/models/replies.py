"""Every reply that was paid for, under OUTPUT/cache/replies.

Requests about the same images share one log. So a reply is found again however its record was renamed, moved or
sharded, without an index of all replies.
"""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import orjson

from jori.infra import storage
from jori.infra.concurrency import in_store, together
from jori.infra.storage import local

LOG_NAME = r"[0-9a-f]{2}/[0-9a-f]{32}\.jsonl"
FLUSH_SECONDS = 5
_IDLE_LOGS = 256


class Reply(NamedTuple):
    text: str
    finish: str
    input_tokens: int
    output_tokens: int
    thinking: str = ""  # where the server sets it apart
    cap: int = 0  # on its tokens

    @property
    def whole_text(self) -> str:
        return f"{self.thinking}\n\n{self.text}"


class _Log:
    def __init__(self, path: str) -> None:
        self.path, self.users = path, 0
        self.replies: dict[str, Reply] | None = None
        self.turns: dict[str | None, asyncio.Lock] = {}

    def turn(self, key: str | None) -> asyncio.Lock:
        return self.turns.setdefault(key, asyncio.Lock())


def _line(key: str, reply: Reply) -> bytes:
    """The break comes first, to end a line that a kill cut short."""
    return b"\n" + orjson.dumps({"key": key, **reply._asdict()})


def _read(path: str) -> dict[str, Reply]:
    try:
        return _parse(storage.read(path))
    except FileNotFoundError:
        return {}


def _parse(content: bytes) -> dict[str, Reply]:
    replies: dict[str, Reply] = {}
    for line in content.split(b"\n"):
        with suppress(orjson.JSONDecodeError):
            fields = orjson.loads(line)
            key = fields.pop("key")
            replies.setdefault(key, Reply(**fields))
    return replies


def log_path(output: str, topic: str) -> str:
    return f"{output}/cache/replies/{topic[:2]}/{topic}.jsonl"


def remove_replies(is_unwanted: Callable[[Reply], bool], path: str) -> None:
    """For a log that no client has open. A line that a kill cut short goes too, since it cannot be judged."""
    with suppress(FileNotFoundError):
        content = storage.read(path)
        wanted = b"".join(_line(key, reply) for key, reply in _parse(content).items() if not is_unwanted(reply))
        if not wanted:
            storage.delete([path])
        elif wanted != content:
            storage.write(path, wanted)


class ReplyLogs:
    def __init__(self, output: str) -> None:
        self._output = output
        self._open: dict[str, _Log] = {}
        self._idle: OrderedDict[str, _Log] = OrderedDict()
        self._unwritten: dict[str, _Log] = {}  # each counts as a user of its log

    async def once(self, topic: str, key: str, send: Callable[[], Awaitable[Reply]]) -> Reply:
        """The stored reply, or else a new one. Equal requests wait for each other."""
        log = self._take(topic)
        try:
            async with log.turn(None):
                if log.replies is None:
                    log.replies = await in_store(log.path, _read, log.path)
            async with log.turn(key):
                if key not in log.replies:
                    log.replies[key] = reply = await send()
                    if not storage.is_remote(log.path):
                        local.append(log.path, _line(key, reply))
                    elif topic not in self._unwritten:
                        self._unwritten[topic] = self._take(topic)
                return log.replies[key]
        finally:
            self._leave(topic)

    def _take(self, topic: str) -> _Log:
        if topic not in self._open:
            path = log_path(self._output, topic)
            self._open[topic] = self._idle.pop(topic) if topic in self._idle else _Log(path)
        self._open[topic].users += 1
        return self._open[topic]

    def _leave(self, topic: str) -> None:
        self._open[topic].users -= 1
        if not self._open[topic].users:
            self._idle[topic] = self._open.pop(topic)
            if len(self._idle) > _IDLE_LOGS:
                self._idle.popitem(last=False)

    async def _flush(self) -> None:
        """S3 cannot append, so a log is written whole."""

        async def write(topic: str, log: _Log) -> None:
            content = b"".join(_line(*pair) for pair in (log.replies or {}).items())
            await in_store(log.path, storage.write, log.path, content)
            self._leave(topic)

        logs, self._unwritten = self._unwritten, {}
        await together(write(*pair) for pair in logs.items())

    @asynccontextmanager
    async def flushing(self) -> AsyncIterator[None]:
        """What has come in is written however the block ends."""
        done = asyncio.Event()

        async def keep_flushing() -> None:
            while not done.is_set() or self._unwritten:
                with suppress(TimeoutError):
                    await asyncio.wait_for(done.wait(), FLUSH_SECONDS)
                await self._flush()

        owner = asyncio.current_task()
        flusher = asyncio.create_task(keep_flushing())
        # Without a place to keep replies, no more should be paid for.
        flusher.add_done_callback(lambda _: done.is_set() or (owner and owner.cancel()))
        try:
            yield
        finally:
            done.set()
            await flusher
