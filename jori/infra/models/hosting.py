"""The models that a run starts itself. Each starts when it is first needed, and stays until the run ends."""

import asyncio
import importlib.util
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack

from jori.infra.errors import UserError
from jori.infra.models.vllm import check_vllm, vllm_servers
from jori.infra.progress import console
from jori.infra.runner import Hosted, Runner
from jori.schemas.models import EMBEDDED, VLLM, Role


def check_installed(roles: Mapping[str, Role]) -> None:
    urls = [role.url for role in roles.values()]
    if EMBEDDED in urls and not all(map(importlib.util.find_spec, ("torch", "transformers", "llguidance"))):
        raise UserError("url=embedded needs torch and transformers. In jori's checkout, run: pip install '.[all]'")
    if VLLM in urls:
        check_vllm()


class Hosting(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._embedded: dict[tuple[str | None, str | None], Hosted] = {}
        self._vllm: Future[dict[str, tuple[str, str]]] | None = None

    async def embedded(self, runner: Runner, role: Role) -> Hosted:
        if (model := (role.name, role.revision)) not in self._embedded:
            console.print(f"Loading {role.name}")
            self._embedded[model] = runner.host("jori.infra.models.embedded:EmbeddedModel", *model)
            self.callback(self._embedded[model].close)
        await self._embedded[model].call("__repr__")
        return self._embedded[model]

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
