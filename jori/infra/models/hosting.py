"""The models that a run starts itself. Each starts when it is first needed, and stays until the run ends."""

import asyncio
import os
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from jori.infra import storage
from jori.infra.extras import check_torch
from jori.infra.gates import together
from jori.infra.models.vllm import check_vllm, vllm_servers
from jori.infra.progress import console
from jori.infra.runner import Hosted, Runner
from jori.schemas.models import EMBEDDED, VLLM, Role


def check_installed(roles: Mapping[str, Role]) -> None:
    urls = [role.url for role in roles.values()]
    if EMBEDDED in urls:
        check_torch("url=embedded", "llguidance")
    if VLLM in urls:
        check_vllm()


class _Copies:
    """Each call goes to the copy with the fewest waiting."""

    def __init__(self, copies: list[Hosted]) -> None:
        self.copies, self.loaded, self._waiting = copies, False, [0] * len(copies)

    async def call(self, method: str, *arguments: Any) -> Any:
        place = self._waiting.index(min(self._waiting))
        self._waiting[place] += 1
        try:
            return await self.copies[place].call(method, *arguments)
        finally:
            self._waiting[place] -= 1

    def close(self) -> None:
        for copy in self.copies:
            copy.close()


class Hosting(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._local: dict[tuple[Any, ...], _Copies] = {}
        self._vllm: Future[dict[str, tuple[str, str]]] | None = None

    async def local(self, runner: Runner, copies: int, class_name: str, name: str, *arguments: Any) -> Hosted:
        """A transformers model in actors, once it has loaded."""
        if os.path.isdir(name):  # noqa: PTH112  an actor has another working folder
            name = storage.absolute(name)
        if (model := (class_name, name, *arguments)) not in self._local:
            check_torch(f"The model {name}", "llguidance")
            console.print(f"Loading {name}")
            self._local[model] = _Copies([runner.host(*model) for _ in range(copies)])
            self.callback(self._local[model].close)
        if not (hosted := self._local[model]).loaded:
            await together(copy.call("__repr__") for copy in hosted.copies)
            hosted.loaded = True
        return hosted

    async def vllm(self, roles: Mapping[str, Role], name: str) -> tuple[str, str]:
        """The URL and key of a role's server. All start together, since they may have to share out a GPU."""
        if self._vllm is None:
            started: Future[dict[str, tuple[str, str]]] = Future()
            self._vllm = started
            started.set_running_or_notify_cancel()
            servers = vllm_servers({name: role for name, role in roles.items() if role.url == VLLM})

            def start() -> None:
                try:
                    started.set_result(self.enter_context(servers))
                except Exception as error:
                    started.set_exception(error)

            threading.Thread(target=start, daemon=True).start()  # Ctrl-C must not wait minutes for it
        return (await asyncio.wrap_future(self._vllm))[name]
