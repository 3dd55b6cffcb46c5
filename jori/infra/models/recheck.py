"""Before a run takes anything stored for its models' work: are these the same weights, and do they still refuse?

A server that cannot be reached is passed over, so a rerun that needs no server still needs none.
"""

from collections.abc import Collection
from contextlib import suppress

from pydantic import BaseModel

from jori.infra.concurrency import run_loop, together
from jori.infra.errors import UserError
from jori.infra.hashing import fingerprint
from jori.infra.models.client import Client, model_client
from jori.infra.models.hosting import Hosting
from jori.infra.models.provenance import (
    Kind,
    Provenance,
    Refusal,
    file_weights,
    note_server_fixed,
    served_weights,
    stored_refusals,
)
from jori.infra.models.roles import choose_roles, identity
from jori.infra.models.service import HttpReplica
from jori.infra.progress import console
from jori.infra.runner import InProcess
from jori.schemas.models import EMBEDDED, ModelFlowSettings, Role


def recheck_models(output: str, settings: ModelFlowSettings, used_before: Collection[str]) -> int:
    """Returns the number of requests sent.

    `used_before` names the models behind the current version. Where nothing is recorded about one, as in an OUTPUT of
    release 0.1.0, its replies are taken to be those of the weights that stand behind it now.
    """
    provenance, roles = Provenance(output, settings.models), _roles(settings)
    refusals = [
        refusal
        for _, refusal in stored_refusals(output)
        if refusal.role in roles and refusal.model == fingerprint(identity(roles[refusal.role]))
    ]

    async def check_weights(client: Client, name: str) -> None:
        role = roles[name]
        kind: Kind = "served" if isinstance(role.url, list) else "files"
        is_local_tool = used_before and not hasattr(settings.models, name)  # the usage does not list these
        if role.name in used_before or is_local_tool or provenance.recorded(name, role, kind):
            served = await together(served_weights(replica, role.name or "") for replica in _replicas(client, name))
            found = served if kind == "served" else [file_weights(role.name or "", role.revision)]
            provenance.check(name, role, kind, found, record=True)

    async def is_answered_now(client: Client, refusal: Refusal) -> bool:
        role = roles[refusal.role]
        if not isinstance(role.url, list):  # starting a model takes minutes, and only its arguments set its limits
            return role.vllm_args != refusal.vllm_args
        return any(await together(client.resend(replica, refusal) for replica in _replicas(client, refusal.role)[:1]))

    async def main() -> int:
        async with model_client(output, settings.models, roles, InProcess(), Hosting()) as client:
            await together(check_weights(client, name) for name in roles)
            if any(await together(is_answered_now(client, refusal) for refusal in refusals)):
                console.print("A model's server has changed since it refused some requests, so those are sent again.")
                note_server_fixed(output)
            return client.calls

    return run_loop(main())


def _replicas(client: Client, name: str) -> list[HttpReplica]:
    with suppress(UserError):  # a key that is not set matters only once a request has to be sent
        return client.http_replicas(name)
    return []


def _roles(settings: ModelFlowSettings) -> dict[str, Role]:
    """Every role that is filled, whether or not the run will use it, and the local models such as a detector."""
    roles: dict[str, Role] = {}
    for name in (name for name, value in settings.models if isinstance(value, Role)):
        with suppress(UserError):
            roles |= choose_roles(settings.models, [name])
    for name, section in settings:
        if isinstance(section, BaseModel) and {"name", "revision"} <= (fields := dict(section)).keys():
            roles[name] = Role(url=EMBEDDED, name=fields["name"], revision=fields["revision"])
    return roles
